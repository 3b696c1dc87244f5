"""PReLU gets the gradient of the imperative net. Hybridized, plain MXNet gets its slope's wrong in some graphs."""

import os
import random
import warnings
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import autofit
from autofit.internals import in_place
from autofit.stepping.fast_paths import CALM_STEPS
from tests.support.card import on_card
from tests.support.nets import error, gradient, in_mode, numbers, ready, stack

WIDTH = 4
JOINS = [
    lambda F, new, old: new,
    lambda F, new, old: new,
    lambda F, new, old: new + old,
    lambda F, new, old: old + new,
    lambda F, new, old: new * F.tanh(old),
    lambda F, new, old: F.add_n(new, old),
    lambda F, new, old: F.broadcast_add(new, old),
    lambda F, new, old: new.reshape((0, 0, -1)).reshape_like(old) + old,
]


class Faces(nn.HybridBlock):
    """Convolutions and PReLUs, with skips wherever the seed puts them."""

    def __init__(self, seed):
        super().__init__()
        draw, self.layers = random.Random(seed), nn.HybridSequential()
        for _ in range(draw.randint(1, 3)):
            layers = [nn.Conv2D(WIDTH, 1, in_channels=WIDTH), nn.PReLU(in_channels=draw.choice([1, WIDTH]))]
            self.layers.add(stack(*draw.sample(layers, 2)))
        self.joins = [(draw.choice(JOINS), draw.randrange(at + 1)) for at in range(len(self.layers))]
        self.head = nn.Dense(3, in_units=WIDTH * 9) if draw.random() < 0.8 else nn.HybridLambda(lambda F, x: x)

    def hybrid_forward(self, F, x):
        values = [x]
        for layer, (join, earlier) in zip(self.layers, self.joins):
            values.append(join(F, layer(values[-1]), values[earlier]))
        return self.head(values[-1])


def gradient_of(net):
    with autograd.record():
        loss = net(numbers(8, WIDTH, 3, 3)).square()
    loss.backward()
    return gradient(net)


def fitted(net, steps=1, **options):
    with autofit.Trainer(net, "sgd", {"learning_rate": 0}, **options) as trainer, warnings.catch_warnings(
        record=True
    ) as told:
        warnings.simplefilter("always", autofit.AutofitWarning)
        for _ in range(steps):
            found = gradient_of(net)
            trainer.step(1)
    return found, [str(each.message) for each in told if each.category is autofit.AutofitWarning]


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOFIT_TEST_SEEDS", 40))))
def test_it_is_true_in_every_plan_and_the_user_is_told_only_where_mxnet_is_wrong(seed):
    mode = ("hybrid", "static")[seed % 2]
    true, plain = (gradient_of(ready(lambda: Faces(seed), each)) for each in ("imperative", mode))
    is_wrong = error(plain, true) > 1e-5
    for options in ({}, ({"micro_batch": 3}, {"recompute": True})[seed // 2 % 2]):
        found, told = fitted(ready(lambda: Faces(seed), mode), **options)
        assert error(found, true) < 1e-5
        assert ["PReLU" in each for each in told] == [True] * int(is_wrong)
        assert options or is_wrong or np.array_equal(found, plain)


def chain():
    return stack(nn.Conv2D(WIDTH, 1), nn.PReLU(in_channels=WIDTH), nn.Dense(3))


def errors_around_a_trainer():
    """Before it, under it once its steps are no longer traced, and after it."""
    true, net = gradient_of(ready(chain)), ready(chain, "hybrid")
    before, (under, told) = gradient_of(net), fitted(net, steps=CALM_STEPS + 3)
    return [error(each, true) > 1e-3 for each in (before, under, gradient_of(in_mode(net, "hybrid")))], len(told)


def test_a_graph_that_has_run_before_is_mended_and_mxnet_is_left_as_it_was():
    assert errors_around_a_trainer() == ([True, False, True], 1)


def on_the_card():

    with mx.gpu():
        return errors_around_a_trainer()


def test_on_the_card():
    assert on_card(on_the_card) == ([True, False, True], 1)


def test_on_an_unknown_build_the_operators_run_one_by_one():
    with mock.patch.object(in_place, "can_forbid", lambda: False):
        assert errors_around_a_trainer() == ([True, False, True], 1)


class Looped(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = stack(nn.Conv1D(WIDTH, 1, in_channels=WIDTH), nn.PReLU(), nn.Conv1D(2, 1, in_channels=WIDTH))

    def hybrid_forward(self, F, x):
        return F.contrib.foreach(lambda row, _: (self.body(row), []), x.transpose((2, 0, 1, 3)), [])[0]


@pytest.mark.parametrize("options", [{}, {"micro_batch": 3}])
def test_inside_a_loop(options):
    true = gradient_of(ready(Looped))
    assert error(gradient_of(ready(Looped, "hybrid")), true) > 1e-3
    assert error(fitted(ready(Looped, "hybrid"), **options)[0], true) < 1e-5
