"""Each of MXNet's optimizers updates weights that outgrow the card as it would on a large one."""

import functools
import signal
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.contrib import amp
from mxnet.gluon import nn

import autofit
from autofit.residence import slices
from autofit.sizes import MIB
from tests.support import card, memcap, nets
from tests.support.isolation import isolated

from .judging import deep, fitted, initialised, judge, of_deep, sample, sampled_weights, train


class Smoothed(mx.optimizer.Optimizer):
    """A user's own, with nested state, a statistic of the whole gradient, and a number read from it."""

    def create_state(self, index, weight):
        return nd.zeros_like(weight), [nd.ones(weight.shape, weight.context), None]

    def update(self, index, weight, grad, state):
        self._update_count(index)
        mean, (scale, _) = state
        centred = grad - grad.mean(axis=0, keepdims=True)
        mean[:] = 0.5 * mean + centred / grad.abs().max().asscalar()
        scale *= 0.5
        weight -= self._get_lr(index) * mean * scale


class Decoupled(mx.optimizer.Adam):
    """As GluonNLP's BERTAdam."""

    def update(self, index, weight, grad, state):
        one = nd.ones(1, weight.context)
        nd.contrib.adamw_update(
            weight, grad, *state, out=weight, lr=1, wd=0.1, eta=0.01, epsilon=1e-3, rescale_grad=one
        )


def _made(name, **options):
    return functools.partial(mx.optimizer.create, name, **{"learning_rate": 0.05, "wd": 0.01, **options})


OPTIMIZERS = {
    "sgd": _made("sgd"),
    "momentum": _made("sgd", momentum=0.9, clip_gradient=0.5),
    "signum": _made("signum", wd_lh=0.1),
    "ftml": _made("ftml"),
    "lars": _made("lars", momentum=0.9, eta=0.1),
    "lbsgd": _made("lbsgd", momentum=0.9, warmup_strategy="lars"),
    "lamb": _made("lamb", upper_bound=50),
    "dcasgd": _made("dcasgd"),
    "nag": _made("nag", momentum=0.9),
    "adam": _made("adam"),
    "adagrad": _made("adagrad"),
    "rmsprop": _made("rmsprop", centered=True),
    "adadelta": _made("adadelta"),
    "ftrl": _made("ftrl"),
    "adamax": _made("adamax"),
    "nadam": _made("nadam"),
    "groupadagrad": _made("groupadagrad", wd=0),
    "own": functools.partial(Smoothed, learning_rate=0.1),
    "adamw": Decoupled,
}
HALF = ("sgd", "momentum", "lars", "lamb", "nag", "adam", "adagrad")


def updated(name, dtype):
    """A table that is larger than the card and a weight that is not, with gradients that are given."""
    params = [gluon.Parameter(f"{rows}_weight", shape=(rows, 50), dtype=dtype) for rows in (70_001, 900)]
    optimizer = OPTIMIZERS[name]()
    optimizer.multi_precision, optimizer.lr_scheduler = (
        dtype == "float16",
        mx.lr_scheduler.FactorScheduler(1, 0.5, 0, 0.05),
    )
    for param in params:
        param.initialize(mx.init.Uniform(1))
    trainer, before = gluon.Trainer(params, optimizer), [sample(param.data()) for param in params]
    for step in range(2):
        for param in params:
            param.grad()[:] = np.random.RandomState(step).rand(*param.shape).astype(dtype) - 0.3
            param.data()._fresh_grad = True
        trainer.step(2)
    return np.concatenate([sample(param.data()) - old for param, old in zip(params, before)])


def updated_by_each(names, dtype):
    return {name: updated(name, dtype) for name in names}


BY_NORMS = ("lars", "lamb")  # the card's stand-in sums a whole table's squares in float32, one by one
OTHERS = [name for name in OPTIMIZERS if name not in BY_NORMS]


@pytest.mark.parametrize(("names", "tolerance"), [(OTHERS[::2], 2e-5), (OTHERS[1::2], 2e-5), (BY_NORMS, 1e-3)], ids=str)
def test_each_optimizer_makes_its_own_update(names, tolerance):
    judge(updated_by_each, names, "float32", room=12 * MIB, tolerance=tolerance)


def test_and_so_with_a_master_copy():
    judge(updated_by_each, HALF, "float16", room=12 * MIB, tolerance=1e-2)


def test_none_of_mxnets_optimizers_is_left_out():
    tested = {type(make()) for make in OPTIMIZERS.values()}
    own = {kind for kind in mx.optimizer.Optimizer.opt_registry.values() if kind.__module__.startswith("mxnet.")}
    assert {kind.__name__ for kind in own - tested} == {"SGLD", "ccSGD", "Test"}


def with_noise():
    param = gluon.Parameter("weight", shape=(70_000, 50), init=mx.init.Zero())
    param.initialize()
    param.data()._fresh_grad = True
    gluon.Trainer([param], "sgld", {"learning_rate": 0.04}).step(1)
    return param.data().asnumpy()


def test_langevin_noise_is_drawn_anew_for_each_slice():
    noise, _ = fitted(with_noise, room=12 * MIB)
    assert abs(noise.std() - 0.2) < 1e-3 and len(np.unique(noise[:, :2], axis=0)) == len(noise)


def under_amp():
    amp.init()
    net = initialised(deep())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    amp.init_trainer(trainer)
    first, scales, have_moved = sampled_weights(net), [], []
    trainer._amp_loss_scaler._next_loss_scale = trainer._amp_loss_scaler._loss_scale = 64
    for step in range(3):
        before = sampled_weights(net)
        with mx.autograd.record(), amp.scale_loss(of_deep(net, step), trainer) as scaled:
            mx.autograd.backward(scaled)
        if step == 1:
            net[3].weight.grad()[-1, -1] = np.inf
        trainer.step(1)
        scales.append(trainer._amp_loss_scaler._next_loss_scale)
        have_moved.append((sampled_weights(net) != before).any())
    assert have_moved == [True, False, True]
    return {"scales": scales, "moved": sampled_weights(net) - first}


def test_amp_skips_the_step_whose_gradient_overflows_on_the_host():
    judge(under_amp, tolerance=2e-2)


def cut_short(how):
    net = initialised(deep())
    trainer = gluon.Trainer(net.collect_params(), "adam")
    train(net, of_deep, trainer=trainer, steps=1)
    run, runs = slices.Batch.run, iter(range(1000))
    taken = []

    def disturbed(batch):
        if next(runs) == 5 and how == "interrupt":
            signal.raise_signal(signal.SIGINT)
        elif how == "memory" and batch.written:
            nd.waitall()
            mx.gpu().empty_cache()
            taken.append(card.read().free)  # the engine may have freed more since the last time
            card.others_hold(sum(taken))
        return run(batch)

    def disturb():
        slices.Batch.run = disturbed

    with pytest.raises((autofit.OutOfMemoryError, autofit.AutofitWarning), match="some rows of one, may have had it"):
        train(net, of_deep, trainer=trainer, steps=1, between=disturb)


@pytest.mark.parametrize("how", ["memory", "interrupt"])
def test_an_update_that_is_cut_short_says_so(how):
    card.on_card(_enabled, cut_short, how, mib=card.card_with(24 * MIB))


def _enabled(program, *args):
    warnings.simplefilter("error", autofit.AutofitWarning)
    autofit.enable()
    with mx.gpu():
        program(*args)


def with_temporaries(limit):
    """The weights, their gradient and the state take 61 MiB, and Nadam's arithmetic as much again."""
    nd.random.uniform(shape=1).wait_to_read()
    before = memcap.live()
    net = nets.ready(lambda: nets.stack(nn.Embedding(80_000, 50), nn.Dense(4, in_units=50)))
    trainer = (
        autofit.Trainer(net, "nadam", memory_limit=limit) if limit else gluon.Trainer(net.collect_params(), "nadam")
    )
    memcap.reset_peak()
    for _ in range(2):
        nets.backward(net, nets.labels(80_000, 16), nets.labels(4, 16))
        trainer.step(16)
    nd.waitall()
    return memcap.peak() - before, nets.weights(net)


def test_on_a_cpu_an_optimizers_temporaries_keep_to_the_limit():
    (plain_peak, want), (peak, got) = (isolated(with_temporaries, limit) for limit in (None, 80 * MIB))
    assert peak <= 80 * MIB < plain_peak and np.array_equal(got, want)
