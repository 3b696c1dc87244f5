"""A Horovod worker that trains in each way twice, plainly and fitted, and compares the weights."""

import horovod.mxnet as hvd
import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn

import autofit

from ..support import nets


def train(prefix, fit, loss_of, num_groups=0):
    """Each worker draws other weights, and gets the first one's when they are initialised."""
    mx.random.seed(hvd.rank())
    net, x = nets.stack(*(nn.Dense(16, "tanh") for _ in range(6))), nets.numbers(8, 4, seed=hvd.rank())
    net.initialize(mx.init.Xavier())
    hvd.broadcast_parameters(net._collect_params_with_prefix(), prefix=prefix)
    if num_groups:
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(momentum=0.9), num_groups=num_groups)
        trainer = gluon.Trainer(net.collect_params(), optimizer, kvstore=None)
    else:
        trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1}, prefix=prefix)
    fit(trainer, net, x)
    for _ in range(2):
        with autograd.record():
            loss = loss_of(net(x))
        loss.backward()
        trainer.step(8)
    getattr(trainer, "close", int)()
    return nets.weights(net)


def split(trainer, net, x):
    autofit.attach(trainer, net, micro_batch=3 + hvd.rank())


def verified_by_one_worker(trainer, net, x):
    split(trainer, net, x)
    assert hvd.rank() or autofit.verify(net, x).ok


def asked_to_offload_by_one_worker(trainer, net, x):
    net(x)
    split(trainer, net, x)
    if hvd.rank():
        autofit.session.running().runtime.offload_states("cpu(0)")


def with_a_mean_over_workers(outputs):
    mean = (outputs + 1).mean(axis=0)
    hvd.allreduce_(mean, name="mean")
    return mean * mean


if __name__ == "__main__":
    hvd.init()
    for fit, loss_of, groups in (
        (verified_by_one_worker, mx.nd.square, 0),
        (split, with_a_mean_over_workers, 0),
        (asked_to_offload_by_one_worker, mx.nd.square, 1),
    ):
        want = train(f"plain {fit.__name__}", lambda *_: None, loss_of, num_groups=groups)
        assert nets.error(train(fit.__name__, fit, loss_of, num_groups=groups), want) < 1e-6, fit.__name__
        print(fit.__name__, "is the same")
