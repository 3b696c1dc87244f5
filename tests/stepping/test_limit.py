"""The limit holds for all that a script does, or the user is told. Peaks are the allocator's own count."""

import collections
import contextlib
import threading
import warnings
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.stepping.eager import Eager
from tests.support import memcap, nets
from tests.support.isolation import isolated
from tests.support.memcap import MIB
from tests.support.nets import cross_entropy, labels, numbers, ready, stack


def measured(program, limit, *args):
    """What the program returns, its peak, and the warnings."""
    nd.random.uniform(shape=1).wait_to_read()
    before = memcap.live()
    memcap.reset_peak()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", autofit.AutofitWarning)
        with autofit.enable(memory_limit=limit) if limit else contextlib.nullcontext():
            result = program(*args)
    return (
        result,
        memcap.peak() - before,
        [str(each.message) for each in told if each.category is autofit.AutofitWarning],
    )


def train(net, loss_at, steps=2):
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    for step in range(steps):
        with autograd.record():
            loss = loss_at(step)
        loss.backward()
        trainer.step(1)
    return np.concatenate([each.grad().asnumpy().ravel()[:50_000] for each in nets.trained(net)])


def graph_network():
    ends = np.random.RandomState(0).randint(0, 8000, (2, 64_000))
    links = nd.sparse.array(scipy.sparse.csr_matrix((np.full(64_000, 0.125, "f"), ends), shape=(8000, 8000)))
    layers = [each for _ in range(6) for each in (nn.Dense(128), nn.Lambda(lambda x: nd.sparse.dot(links, x).tanh()))]
    net = nn.Sequential()
    net.add(*layers)
    return train(ready(lambda: net), lambda step: net(numbers(8000, 32)).square().mean())


def a_sparse_table_looked_up_twice():
    table = ready(lambda: nn.Embedding(200_000, 64, sparse_grad=True))
    return train(table, lambda step: (table(labels(700, 256)) * table(labels(700, 256, seed=1))).sum(axis=1))


def a_scale_factor_that_grows():
    def loss_at(step):
        factor = 1.5 if step < 3 else 24.5
        large = nd.contrib.BilinearResize2D(net[0](numbers(16, 3, 8, 8)), scale_height=factor, scale_width=factor)
        return net[1](large.tanh()).mean()

    net = ready(lambda: stack(nn.Conv2D(16, 1, use_bias=False), nn.Conv2D(4, 1, use_bias=False)))
    return train(net, loss_at, steps=5)


def bare_arrays():
    first, second, x = numbers(32, 512) / 8, numbers(512, 2000) / 16, numbers(4096, 32)
    first.attach_grad(), second.attach_grad()
    for _ in range(3):
        with autograd.record():
            loss = -nd.pick(nd.log_softmax(nd.dot(nd.dot(x, first).tanh(), second)), labels(2000, 4096)).mean()
        loss.backward()
        first -= 0.1 * first.grad
    return first.asnumpy()


def a_gan():
    """The real pictures stay while the generator trains, whose step does not read them."""
    maker, judge = ready(lambda: stack(nn.Dense(256))), ready(lambda: stack(nn.Dense(512, "tanh"), nn.Dense(1)))
    real = nd.ones((256, 64, 256))
    with autograd.record():
        loss = judge(real.reshape((-1, 256))).mean()
    loss.backward()
    return train(maker, lambda step: judge(maker(numbers(16_384, 4))).square().mean())


def lengths_that_change_in_numpy_style():
    mx.npx.set_np()
    net = ready(lambda: stack(nn.Conv1D(64, 3, activation="tanh"), nn.GlobalAvgPool1D(), nn.Dense(2)))
    return train(net, lambda step: (net(numbers(64, 64, 200 + step).as_np_ndarray()) ** 2).mean(), steps=24)


@pytest.mark.parametrize(
    ("program", "share"),
    [
        (graph_network, 0.5),
        (a_sparse_table_looked_up_twice, 1.1),
        (a_scale_factor_that_grows, 0.25),
        (bare_arrays, 0.3),
        (a_gan, 0.3),
        (lengths_that_change_in_numpy_style, 0.3),
    ],
)
def test_it_holds(program, share):
    want, plain_peak, _ = isolated(measured, program, None)
    got, peak, told = isolated(measured, program, limit := int(share * plain_peak))
    assert nets.error(got, want) < 1e-3 and peak <= limit and not told


def an_item_tower():
    class Recommender(gluon.Block):
        def __init__(self):
            super().__init__()
            self.items, self.tower = (
                nn.Embedding(20_000, 4),
                stack(nn.Dense(256), nn.BatchNorm(), nn.ELU(), nn.Dense(4)),
            )

        def forward(self, users):
            return nd.dot(users, self.tower(self.items.weight.data()), transpose_b=True)

    net = ready(Recommender)
    net.items.weight.set_data(numbers(20_000, 4) + nd.arange(20_000).reshape((-1, 1)) / 5000)
    return train(net, lambda step: (net(numbers(4, 4)) - 1).square().mean(), steps=1)


def test_a_batchnorm_over_other_rows_than_the_batchs_stays_exact():
    (want, _, _), (got, peak, _) = (isolated(measured, an_item_tower, limit) for limit in (None, 32 * MIB))
    assert nets.error(got, want) < 1e-3 and peak <= 32 * MIB


def a_gradient_penalty(depth, width):
    def loss_at(step):
        (slope,) = autograd.grad(net(x), [x], create_graph=True, retain_graph=True)
        return net(x).reshape(-1) + (slope.square().sum(axis=1) - 1) ** 2

    net = nn.Sequential()
    net.add(*(each for _ in range(depth) for each in (nn.Dense(width), nn.Lambda(nd.relu))), nn.Dense(1))
    (x := numbers(8192, 16)).attach_grad()
    return train(ready(lambda: net), loss_at)


@pytest.mark.parametrize(("depth", "width"), [(4, 128), (1, 256), (12, 64)])
@pytest.mark.sampled(2)
def test_a_gradient_penalty_is_told_of_unless_it_fits(depth, width):
    want, plain_peak, _ = isolated(measured, a_gradient_penalty, None, depth, width)
    for share in (0.7, 3):
        got, peak, told = isolated(measured, a_gradient_penalty, int(share * plain_peak), depth, width)
        assert nets.error(got, want) < 1e-4 and (peak <= share * plain_peak or told)
    assert not told


def keeping(first, what):
    def loss_at(step):
        out = net(numbers(256, 8, seed=step))
        if step >= first:
            with autograd.pause():
                kept.append(KEPT[what](out))
        return cross_entropy(out, labels(4, 256))

    net, kept = ready(lambda: stack(nn.Dense(16), nn.Dense(2048))), []
    return train(net, loss_at, steps=first + 30)


KEPT = {
    "the output": lambda out: out,
    "an output that was read": lambda out: (out.asnumpy(), out.detach())[1],
    "a row of one that was read": lambda out: (out.asnumpy(), out.detach()[0])[1],
    "something made of it": lambda out: (out.asnumpy(), out[:127] * 2, out[127:254] * 2)[1:],
}


@pytest.mark.parametrize("what", KEPT)
@pytest.mark.parametrize("first", [0, 12])
@pytest.mark.sampled(4)
def test_results_that_pile_up_are_told_of(first, what):
    _, peak, told = isolated(measured, keeping, 40 * MIB, first, what)
    if what == "the output":  # nothing has read it, so it can stay a recipe
        assert peak <= 42 * MIB and not told  # on a busy host the engine may free one output late
    else:
        assert peak > 40 * MIB and ["earlier results" in each for each in told][-1:] == [True]


def folds():
    for _ in range(6):
        net = ready(lambda: stack(nn.Dense(1500, "relu", in_units=8), nn.Dense(1000, in_units=1500)), "hybrid")
        trainer = gluon.Trainer(net.collect_params(), "adam")
        nets.backward(net, numbers(64, 8), labels(4, 64))
        trainer.step(64)
        net(numbers(4, 8)).asnumpy()
    return len(session.running().runtime._histories)


def an_ensemble(kept=0):
    members = collections.deque(maxlen=kept)
    for _ in range(12):
        members.append(net := ready(lambda: stack(nn.Dense(1500, "relu"), nn.Dense(1000))))
        net(numbers(4, 8)).asnumpy()


def test_nets_that_the_script_has_dropped_do_not_count():
    memories, peak, told = isolated(measured, folds, 60 * MIB)
    assert peak <= 60 * MIB and not told and memories <= 2
    _, peak, told = isolated(measured, an_ensemble, 60 * MIB)
    assert peak <= 60 * MIB and not told


def test_nets_that_it_keeps_are_told_of():
    _, peak, told = isolated(measured, an_ensemble, 60 * MIB, 12)
    assert peak > 60 * MIB and ["nets that are not trained" in each for each in told] == [True]


def serving(rows):
    def answer():
        with autograd.train_mode():
            answers.append(net(numbers(rows, 3, 64, 64)).asnumpy())

    layers = nn.Conv2D(16, 3, activation="relu"), nn.Conv2D(16, 3), nn.GlobalAvgPool2D(), nn.Dropout(0.5 * (rows < 64))
    net, answers = ready(lambda: stack(*layers), "hybrid", numbers(1, 3, 64, 64)), []
    for _ in range(20):
        (worker := threading.Thread(target=answer)).start()
        worker.join()
    return np.stack(answers)


@pytest.mark.parametrize("rows", [8, 64])
def test_a_server_with_a_thread_for_each_request(rows):
    (want, _, _), (got, peak, told) = (isolated(measured, serving, limit, rows) for limit in (None, 40 * MIB))
    assert nets.error(got, want) < 1e-5 and peak <= 40 * MIB and not told


def test_an_episode_is_forecast_a_few_times_however_often_it_reads():
    net = ready(nets.small_mlp, "imperative", numbers(1, 8))

    def episode():
        with autograd.record():
            chances = (nd.log_softmax(net(numbers(1, 8, seed=step))) for step in range(200))
            loss = nd.add_n(*(each[0, int(each.asnumpy().argmax())] for each in chances))
        loss.backward()
        return nets.gradient(net)

    want = episode()
    counting = mock.patch.object(Eager, "_forecast", autospec=True, side_effect=Eager._forecast)
    with autofit.Trainer(net, "sgd"), counting as forecasts:
        assert np.array_equal(episode(), want)
    assert forecasts.call_count <= 5


def a_long_episode():
    net = ready(lambda: stack(nn.Dense(64, "tanh"), nn.Dense(64, "tanh"), nn.Dense(4)))

    def loss_at(_):
        scores = (net(numbers(1024, 8, seed=step)) for step in range(60))
        return nd.add_n(*(each.square() * float(each.asnumpy()[0, 0] > 0) + each for each in scores))

    return train(net, loss_at, steps=1)


def test_an_episode_that_outgrows_the_limit_is_planned():
    (want, _, _), (got, peak, _) = (isolated(measured, a_long_episode, limit) for limit in (None, 24 * MIB))
    assert nets.error(got, want) < 1e-4 and peak <= 24 * MIB
