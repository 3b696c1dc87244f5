"""Gluon's other ways to train: Estimator, AMP's loss scaling, several devices, other trainers."""

import os
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon.contrib import estimator

import autofit
from autofit.execution.executor import Executor
from tests.support import nets
from tests.support.isolation import isolated

SGD = "sgd", {"learning_rate": 0.05, "momentum": 0.9}
DEVICES = [mx.cpu(0), mx.cpu(1)]
X, Y = nets.numbers(11, 6), nets.labels(4, 11)


def small(mode="imperative"):
    return nets.ready(nets.small_mlp, mode, X)


def plain_trainer(net, **options):
    return gluon.Trainer(net.collect_params(), *SGD, **options)


def train(net, trainer, x=X, y=Y, devices=DEVICES[:1], steps=3, rows=None):
    for _ in range(steps):
        shares = [gluon.utils.split_and_load(each, devices, even_split=False) for each in (x, y)]
        with autograd.record():
            losses = [nets.cross_entropy(net(data), label) for data, label in zip(*shares)]
        autograd.backward(losses)
        trainer.step(rows or len(x))
    return weights(net)


def weights(net):
    return np.concatenate([param.list_data()[-1].asnumpy().ravel() for param in net.collect_params().values()])


def on_devices(net):
    net.collect_params().reset_ctx(DEVICES)
    return net


@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
def test_estimator_trains_validates_and_checkpoints(mode, tmp_path):
    def fit(net, trainer, folder):
        data = gluon.data.DataLoader(gluon.data.ArrayDataset(X, Y), batch_size=7)
        fitter = estimator.Estimator(net, nets.cross_entropy, trainer=trainer, context=mx.cpu())
        fitter.fit(data, data, epochs=2, event_handlers=[estimator.CheckpointHandler(str(folder))])
        metrics = [metric.get()[1] for metric in (*fitter.train_metrics, *fitter.val_metrics)]
        return weights(net), metrics, sorted(os.listdir(folder))

    plain, net = small(mode), small(mode)
    want = fit(plain, plain_trainer(plain), tmp_path / "plain")
    with autofit.Trainer(net, *SGD, micro_batch=3) as trainer:
        got = fit(net, trainer, tmp_path / "fitted")
    assert trainer.plan.sizes == (3, 1)
    assert nets.error(got[0], want[0]) < 1e-6 and got[1] == pytest.approx(want[1], rel=1e-5) and got[2] == want[2]


def scaled_training():
    """The weights after each step, in Gluon and split. The CPU has no half-precision Dense, so that is left out."""
    from mxnet.contrib import amp
    from mxnet.contrib.amp.lists import symbol_fp16

    symbol_fp16.FP16_FUNCS.remove("FullyConnected")
    amp.init()

    def history(net, trainer):
        amp.init_trainer(trainer)
        seen = [weights(net)]
        for factor in (1, 1e38, 1, 1):
            with autograd.record():
                loss = nets.cross_entropy(net(X), Y) * factor
                with amp.scale_loss(loss, trainer) as scaled:
                    autograd.backward(scaled)
            amp.unscale(trainer)
            gluon.utils.clip_global_norm([param.grad() for param in nets.trained(net)], 3, check_isfinite=False)
            trainer.step(len(X))
            seen.append(weights(net))
        return seen

    plain, net = small(), small()
    want = history(plain, plain_trainer(plain, update_on_kvstore=False))
    trainer = autofit.Trainer(net, *SGD, update_on_kvstore=False, micro_batch=4)
    return history(net, trainer), want, trainer.plan.sizes


def test_amp_scales_the_loss_and_skips_a_step_that_overflows():
    got, want, sizes = isolated(scaled_training)
    assert sizes == (4, 4, 3)
    assert [np.array_equal(*pair) for pair in zip(got, got[1:])] == [False, True, False, False]
    assert nets.error(got, np.array(want)) < 1e-6


class TestSeveralDevices:
    @pytest.mark.parametrize("mode", nets.MODES)
    @pytest.mark.parametrize("rows, micro_batch", [(10, 1), (11, 4), (11, 5)])
    def test_even_and_uneven_shares_give_one_devices_weights(self, mode, rows, micro_batch):
        plain, net, batch = small(), on_devices(small(mode)), (X[:rows], Y[:rows])
        with autofit.Trainer(net, *SGD, micro_batch=micro_batch) as trainer:
            got = train(net, trainer, *batch, DEVICES)
        assert trainer.plan.micro_batch == micro_batch
        assert nets.error(got, train(plain, plain_trainer(plain), *batch)) < 1e-6

    def test_deferred_weights_are_the_same_on_all_devices(self):
        def deferred():
            mx.random.seed(0)
            net = nets.small_mlp()
            net.initialize(mx.init.Xavier(), ctx=DEVICES)
            return net

        want = train(plain := deferred(), plain_trainer(plain), devices=DEVICES)
        with autofit.Trainer(net := deferred(), *SGD, micro_batch=2) as trainer:
            assert nets.error(train(net, trainer, devices=DEVICES), want) < 1e-6

    def test_forward_backward_once_for_each_device(self):
        plain, net = small(), on_devices(small())
        with autofit.Trainer(net, *SGD, micro_batch=2) as trainer:
            for share in zip(*(gluon.utils.split_and_load(each, DEVICES, even_split=False) for each in (X, Y))):
                trainer.forward_backward(lambda x, y: nets.cross_entropy(net(x), y), *share)
            trainer.step(len(X))
        assert nets.error(weights(net), train(plain, plain_trainer(plain), steps=1)) < 1e-6

    def test_each_device_has_the_whole_limit_and_a_plan_of_its_own(self):
        build, x, y = nets.workload("mlp", 44)
        plain, net, plans = nets.ready(build, "hybrid", x[:1]), on_devices(nets.ready(build, "hybrid", x[:1])), []
        with autofit.Trainer(net, *SGD, memory_limit="32MiB") as trainer:
            losses = []
            with autograd.record():
                for device, rows in zip(DEVICES, (slice(0, 40), slice(40, 44))):
                    data, label = (each[rows].as_in_context(device) for each in (x, y))
                    losses.append(nets.cross_entropy(net(data), label))
                    plans.append(trainer.plan)
            autograd.backward(losses)
            trainer.step(44)
        assert [plan.budget for plan in plans] == [32 << 20] * 2
        assert len(plans[0].sizes) > 1 and plans[1].sizes == (4,)
        assert nets.error(weights(net), train(plain, plain_trainer(plain), x, y, steps=1)) < 1e-5


class Averaging(gluon.Trainer):
    """Like Horovod's trainer: no store, its own constructor, a scale, and an exchange of its own."""

    def __init__(self, params, workers):
        super().__init__(params, *SGD, kvstore=None)
        self._scale /= workers
        self.workers, self.exchanges = workers, 0

    def _allreduce_grads(self):
        self.exchanges += 1
        for param in self._params:
            param.grad()[:] *= self.workers


def test_attach_fits_a_trainer_of_another_class():
    plain, net = small(), small()
    with autofit.attach(Averaging(net.collect_params(), workers=4), net, micro_batch=4) as trainer:
        got = train(net, trainer)
    assert isinstance(trainer, Averaging) and (trainer.exchanges, trainer.plan.sizes) == (3, (4, 4, 3))
    assert nets.error(got, train(plain, plain_trainer(plain))) < 1e-6


@pytest.mark.parametrize("is_attached", [True, False])
def test_an_incomplete_gradient_is_not_sent_to_other_workers(is_attached):
    net = small()
    trainer = Averaging(net.collect_params(), workers=2)
    with autofit.attach(trainer, net, micro_batch=4) if is_attached else autofit.enable(micro_batch=4):
        with mock.patch.object(Executor, "_backward", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            nets.backward(net, X, Y)
        with pytest.raises(autofit.UsageError, match="incomplete"):
            trainer.allreduce_grads()
        nets.backward(net, X, Y)
        trainer.allreduce_grads()
    assert trainer.exchanges == 1
