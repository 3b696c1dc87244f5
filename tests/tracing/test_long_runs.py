"""Steady steps decide nothing anew, and leave nothing behind."""

import contextlib
import gc
import weakref

import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.tracing import deferred
from autofit.tracing.tape import Call, Tensor
from tests.support import differential
from tests.support.differential import FEATURES, ROWS, STRATEGIES, deep_mlp
from tests.support.nets import cross_entropy, numbers, ready, stack


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_number_on_a_schedule_causes_no_new_search_or_check(strategy):
    def step(s):
        with autograd.record():
            out = (s.net(s.x) * (s.number - 2)).softmax(temperature=1 + s.number / 2).clip(0, 1 - s.number / 20)
            loss = cross_entropy(out, s.y) / (s.number + 1) + 0.5**s.number * s.net[0].weight.data().square().sum()
        s.step(loss)
        dispatcher = session.running().dispatcher
        s.see((dispatcher.planned.searches, dispatcher.runtime.check.runs))

    counts = differential.fitted(step, "hybrid", STRATEGIES[strategy], steps=7).seen
    assert len(set(counts[1:])) == 1, counts
    assert (counts[0][0] > 0) == (strategy != "fits")


def test_a_batch_is_freed_without_the_garbage_collector():
    net = ready(deep_mlp, "hybrid")
    with autofit.Trainer(net, "sgd"), contextlib.ExitStack() as stack:
        gc.disable(), stack.callback(gc.enable)
        for _ in range(4):
            net(nd.ones((20_000, FEATURES))).asnumpy()
        assert session.running().runtime.tracker.budget("cpu(0)").held < 2 * 4 * 20_000 * FEATURES


def living():
    gc.collect()
    kinds = [type(each) for each in gc.get_objects()]
    return [kinds.count(Tensor), kinds.count(Call), kinds.count(nd.NDArray), len(deferred._aliases)]


def totals_and_state(s):
    kept = s.once(lambda: [0, nd.zeros((ROWS, 2))])
    with autograd.record():
        out = s.trained(lambda: stack(nn.Dense(3, "tanh"), nn.Dropout(0.1), nn.Dense(2)))(s.x) + kept[1].detach() / 9
        loss = out.square().sum(axis=1)
    s.step(loss)
    kept[:] = kept[0] + loss.mean(), out


def unread_predictions(s):
    kept = s.once(lambda: [0])
    kept[0] = kept[0] + s.trained(lambda: nn.Dense(2))(s.x).sum()


def forward_passes_without_backward(s):
    s.loss(s.trained(lambda: nn.Dense(4)))


@pytest.mark.parametrize("strategy", ["fits", "both"])
@pytest.mark.parametrize("script", [totals_and_state, unread_predictions, forward_passes_without_backward])
def test_nothing_piles_up(script, strategy):
    def step(s):
        script(s)
        s.see(*[living()] if s.number in (19, 199) else ())

    early, late = differential.fitted(step, "hybrid", STRATEGIES[strategy], steps=200).seen
    assert all(after <= before + 20 for before, after in zip(early, late)), (early, late)


@pytest.mark.parametrize("strategy", ["fits", "both"])
def test_a_dropped_net_is_freed(strategy):
    def train():
        net = ready(deep_mlp, "hybrid")
        trainer = autofit.Trainer(net, "sgd", **STRATEGIES[strategy])
        for _ in range(2):
            with autograd.record():
                loss = net(numbers(ROWS, FEATURES)).square().sum(axis=1)
            loss.backward()
            trainer.step(ROWS)
        return loss, [weakref.ref(each) for each in (net, trainer, net[0].weight)]

    other = ready(deep_mlp)
    with autofit.Trainer(other, "sgd"):
        loss, references = train()
        while gc.collect():  # one cycle's finalisers may free another
            pass
        assert [reference() for reference in references] == [None] * 3
        assert (loss.asnumpy() > 0).all()
