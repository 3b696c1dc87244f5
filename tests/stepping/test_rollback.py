"""A step that is redone is all or nothing. AUTOFIT_TEST_ALL_WAYS refuses every request in turn, in every way."""

import itertools
import pickle
import time

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.devices import recovery
from autofit.internals import arrays, hooks, storage
from autofit.stepping.rollback import saved_statistics
from autofit.tracing.tape import Tensor
from tests.support import card, memcap, nets, scenarios
from tests.support.card import on_card
from tests.support.isolation import isolated
from tests.support.sampling import ALL_WAYS

ROWS, SGD = 2048, ("sgd", {"learning_rate": 0.05, "momentum": 0.9})
STRATEGIES = {
    "fits": {},
    "layer by layer": {"micro_batch": 1024},
    "recomputed": {"recompute": True},
    "limited": {"memory_limit": "5800KiB"},
}
WAYS = list(itertools.product(nets.MODES, STRATEGIES))


def build():
    return nets.stack(nn.Dense(32, "tanh"), nn.BatchNorm(), nn.Dense(32, "tanh"), nn.BatchNorm(), nn.Dense(4))


def state_of(net, trainer):
    params = net.collect_params().values()
    momenta = pickle.loads(trainer._updaters[0].get_states())  # as `save_states` has them, wherever they reside
    return {
        "weights": np.concatenate([each.data().asnumpy().ravel() for each in nets.trained(net)]),
        "statistics": np.concatenate([each.data().asnumpy() for each in params if each.grad_req == "null"]),
        "momenta": np.concatenate(
            [momenta[trainer._param2idx[each.name]].asnumpy().ravel() for each in nets.trained(net)]
        ),
    }


def trained(mode, options, step_to_fail, nth=0):
    """All state after three steps, and how many requests forward and backward made in that one."""
    x, y = nets.numbers(ROWS, 8), nets.labels(4, ROWS)
    net = nets.ready(build, mode, x)
    trainer = gluon.Trainer(net.collect_params(), *SGD) if options is None else autofit.Trainer(net, *SGD, **options)
    x.attach_grad()
    for step in range(3):
        nd.waitall()
        before = memcap.requests()
        memcap.refuse_nth(nth * (step == step_to_fail))
        loss = nets.backward(net, x, y)
        memcap.refuse_nth(0)
        if step == step_to_fail:
            requests, seen = memcap.requests() - before, np.concatenate([loss.asnumpy(), x.grad.asnumpy().ravel()])
        trainer.step(ROWS)
    found = {**state_of(net, trainer), "loss and input gradient": seen}
    if options is not None:
        trainer.close()
    return found, requests


def sweep(mode, strategy, step):
    scenarios.quiet()
    memcap.count_from(32 << 10)
    options, faults = {**STRATEGIES[strategy], "remember": False}, []
    want, _ = trained(mode, None, step)
    _, requests = trained(mode, options, step)
    for nth in range(1, requests + 1, 1 if ALL_WAYS else 1 + requests // 12):
        try:
            got, _ = trained(mode, options, step, nth)
            faults += [f"{nth}: {name}" for name in want if not nets.error(got[name], want[name]) < 1e-4]
        except autofit.AutofitError as error:
            faults.append(f"{nth}: {error}")
    return faults, memcap.refusals()


@pytest.mark.timeout(4000 if ALL_WAYS else 400)
@pytest.mark.parametrize("step", [0, 2] if ALL_WAYS else [2])
@pytest.mark.parametrize(("mode", "strategy"), WAYS if ALL_WAYS else [*WAYS[::4], *WAYS[1::5]])
def test_after_any_refused_request_all_state_is_plain_gluons(mode, strategy, step):
    faults, refusals = isolated(sweep, mode, strategy, step, seconds=3600 if ALL_WAYS else 240)
    assert not faults, "\n".join(faults)
    assert refusals >= 6  # all the requests of a static graph


def first_step_after_refusals():
    scenarios.quiet()
    memcap.count_from(32 << 10)
    options, (want, _) = {"recompute": True, "remember": False}, trained("hybrid", None, 0)
    trained("hybrid", options, 0)
    tries = [trained("hybrid", options, 0, nth)[0] for nth in range(1, 8)]
    return max(nets.error(got[name], want[name]) for got in tries for name in want), memcap.refusals()


def test_a_refused_array_that_nobody_reads_costs_no_step():
    """A first step begins with samples of the optimizer's state, and with arrays that only drain the engine."""
    error, refusals = isolated(first_step_after_refusals)
    assert error < 1e-4 and refusals == 7


class Towers(gluon.Block):
    def __init__(self):
        super().__init__()
        self.before = self.after = lambda: None
        self.first, self.second, self.third = (
            nets.stack(nn.BatchNorm(), nn.Dense(width, "tanh"), nn.BatchNorm(), nn.Dense(8)) for width in (8, 512, 8)
        )

    def forward(self, x):
        x = self.first(x)
        self.before()
        x = self.third(self.second(x))
        self.after()
        return x


def losing_the_card_halfway(mode, is_fitted):
    """cuDNN moves statistics in forward. The second tower fails, and the copy of the third's comes after that."""
    scenarios.quiet()

    def take_memory():
        nd.waitall()
        storage.empty_pool(mx.gpu())
        card.others_hold(card.read().free - (16 << 20))

    def return_memory():
        while not card.read().refusals:
            time.sleep(0.01)
        card.others_hold(0)

    with mx.gpu():
        x, y = nets.numbers(8 * ROWS, 8), nets.labels(4, 8 * ROWS)
        net = nets.ready(Towers, mode, x[:2])
        trainer = autofit.Trainer(net, *SGD) if is_fitted else gluon.Trainer(net.collect_params(), *SGD)
        for step in range(3):
            if step == 2 and is_fitted:
                net.before, net.after = take_memory, return_memory
            nets.backward(net, x, y)
            trainer.step(len(x))
        return state_of(net, trainer)


@pytest.mark.parametrize("mode", nets.MODES[:2])
@pytest.mark.sampled(1)
def test_on_a_card_that_loses_its_memory_in_forward(mode):
    got, want = (on_card(losing_the_card_halfway, mode, is_fitted, seconds=60) for is_fitted in (True, False))
    assert all(nets.error(got[name], want[name]) < 1e-3 for name in want)


def restored_after_a_refusal(dtype, has_older_copy):
    """CUDA's last error fails every later operator, so the copy is not made. Its memory has held other things."""
    statistics = nd.ones(8, mx.gpu(), dtype)
    tensor = Tensor(arrays.spec_of(statistics))
    tensor.data = statistics
    older = saved_statistics([tensor]) if has_older_copy else None
    statistics += 1
    nd.waitall()
    for _ in range(8):  # each of the engine's threads has its own last error
        with pytest.raises(mx.MXNetError, match="out of memory"):
            nd.ones(1 << 30, mx.gpu()).wait_to_read()
    del older
    hooks.drain()
    restore = saved_statistics([tensor])
    hooks.drain()
    restore()
    return statistics.asnumpy().tolist()


@pytest.mark.parametrize(("dtype", "has_older_copy"), [("float32", True), ("float32", False), ("float16", True)])
def test_a_copy_that_was_not_made_is_not_put_back(dtype, has_older_copy):
    assert on_card(restored_after_a_refusal, dtype, has_older_copy) == [2] * 8


def refused_in_nested_attempts(has_earlier_failure):
    def fail():
        memcap.refuse_nth(1)
        nd.zeros(1 << 20)
        recovery.wait()

    memcap.count_from(32 << 10)
    if has_earlier_failure:
        with pytest.raises(recovery.AllocationFailed):
            fail()
    with pytest.raises(recovery.AllocationFailed), recovery.attempt(), recovery.attempt():
        fail()
    recovery.refuse_if_unanswered()


def test_nested_attempts_answer_for_their_own_failure_and_no_other():
    isolated(refused_in_nested_attempts, False)
    with pytest.raises(AssertionError, match="the script went on after it"):
        isolated(refused_in_nested_attempts, True)
