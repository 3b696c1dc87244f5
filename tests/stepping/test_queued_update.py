"""On the simulated card the update is queued behind the gradient, and a failed allocation never reaches the weights."""

import contextlib
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.execution.executor import Executor
from autofit.internals import graphs, hooks, storage
from autofit.stepping.fast_paths import CALM_STEPS
from tests.support import card, nets

WAYS = {"eager": ({}, 3), "planned": ({"recompute": True}, 3), "fast path": ({}, CALM_STEPS + 2)}


def build():
    first = nn.Dense(8, "tanh"), nn.Dense(1024), nn.BatchNorm(), nn.Activation("tanh")
    return nets.stack(*first, nn.Dense(8), nn.Dense(2048, "tanh"), nn.Dense(4))


def prepared(options, optimizer):
    net, schedule = (
        nets.ready(build, "hybrid", nets.numbers(2, 6)),
        mx.lr_scheduler.FactorScheduler(1, 0.9, base_lr=0.003),
    )
    arguments = optimizer, {"lr_scheduler": schedule, "learning_rate": 0.003}
    if options is None:
        return net, gluon.Trainer(net.collect_params(), *arguments)
    return net, autofit.Trainer(net, *arguments, **options)


def step(net, trainer, number, between=lambda loss: None):
    x, y = nets.numbers(512, 6, seed=number), nets.labels(4, 512, seed=number)
    between(loss := nets.backward(net, x, y))
    trainer.step(512)
    return loss.asnumpy()


def events_of_a_steady_step(way):
    options, steps = WAYS[way]
    events = []

    def noting(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: (events.append(name), original(*args))[1])

    with mx.gpu():
        net, trainer = prepared(options, "adam")
        for number in range(steps):
            step(net, trainer, number)
        with noting(hooks, "wait_for_all"), noting(graphs, "_mxnet_backward"), noting(mx.optimizer.Updater, "__call__"):
            step(net, trainer, 0)
    return events[len(events) - events[::-1].index("_mxnet_backward") :]


@pytest.mark.parametrize("way", WAYS)
def test_nothing_waits_between_the_gradient_and_the_update(way):
    assert card.on_card(events_of_a_steady_step, way)[:2] == ["__call__", "wait_for_all"]


@contextlib.contextmanager
def card_fills_before_backward():
    """Once, and until the failure has been seen."""
    drain, has_filled = hooks.drain, []

    def filling_before(owner, name):
        original = getattr(owner, name)

        def filling(*args):
            if not has_filled:
                has_filled.append(True)
                drain()
                storage.empty_pool(mx.gpu())
                card.others_hold(card.read().free)
            return original(*args)

        return mock.patch.object(owner, name, filling)

    def relieving():
        drain()
        card.others_hold(0)

    relief = mock.patch.object(hooks, "drain", relieving)
    with filling_before(graphs, "_mxnet_backward"), filling_before(Executor, "_backward"), relief:
        yield


def trained_through_a_failure(way, optimizer, between):
    """The weights and the losses, and whether the batch that met the failure was lost."""
    options, steps = WAYS[way]
    reads = {"nothing": lambda loss: None, "the loss": lambda loss: loss.asnumpy()}[between]
    with mx.gpu():
        (net, trainer), (plain, plain_trainer) = prepared(options, optimizer), prepared(None, optimizer)
        losses = [step(net, trainer, number) for number in range(steps)]
        before = [param.data().asnumpy() for param in nets.trained(net)]
        try:
            with card_fills_before_backward():
                losses.append(step(net, trainer, steps, reads))
            numbers = [*range(steps + 1)]
        except autofit.OutOfMemoryError:
            assert all(np.array_equal(param.data().asnumpy(), old) for param, old in zip(nets.trained(net), before))
            numbers = [*range(steps)]
        losses.append(step(net, trainer, 99))
        trainer.close()
        want = [step(plain, plain_trainer, number) for number in (*numbers, 99)]
        assert trainer.optimizer.num_update == plain_trainer.optimizer.num_update
        assert trainer.learning_rate == plain_trainer.learning_rate
        got, expected = (
            np.concatenate([p.data().asnumpy().ravel() for p in nets.trained(each)]) for each in (net, plain)
        )
        is_lost = len(numbers) == steps
        assert is_lost or nets.error(nets.weights(net), nets.weights(plain)) < 1e-4
        return max(nets.error(got, expected), nets.error(losses, np.array(want))), is_lost, card.read().refusals


@pytest.mark.parametrize("optimizer, between", [("sgd", "nothing"), ("nag", "nothing"), ("sgd", "the loss")])
@pytest.mark.parametrize("way", WAYS)
def test_a_failure_in_backward_is_redone_or_leaves_the_weights_and_the_optimizer_alone(way, optimizer, between):
    error, is_lost, refusals = card.on_card(trained_through_a_failure, way, optimizer, between)
    assert refusals and error < 1e-5 and is_lost == (way == "fast path")


def seen_between_backward_and_step(options):
    with mx.gpu():
        net, trainer = prepared(options, "sgd")
        gradient, mean, seen = None, net[2].running_mean.data(), []
        looks = [
            lambda loss: None,
            lambda loss: None,
            lambda loss: seen.append(mean.asnumpy()),
            lambda loss: seen.append((loss * 2).asnumpy()),
            lambda loss: seen.append(loss.detach().asnumpy()),
            lambda loss: nd.elemwise_add(gradient, gradient, out=gradient),
            lambda loss: seen.append(net(nets.numbers(4, 6)).asnumpy().ravel()),
            lambda loss: net[0].weight.set_data(nets.numbers(8, 6)),
        ]
        for number, look in enumerate(looks):
            seen.append(step(net, trainer, number, look))
            gradient = net[0].weight.grad()
        return np.concatenate([*seen, nets.weights(net)])


@pytest.mark.parametrize("way", ["eager", "planned"])
def test_the_script_sees_a_finished_pass_whatever_it_does_before_the_update(way):
    got, want = (card.on_card(seen_between_backward_and_step, each) for each in (WAYS[way][0], None))
    assert nets.error(got, want) < 1e-5
