"""Several simulated cards work at the same time, and end with one device's weights."""

import concurrent.futures
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

import autofit
from autofit.execution import pacing
from autofit.execution.executor import Executor
from autofit.internals import graphs, hooks
from tests.support import nets
from tests.support.card import on_card

SGD, ROWS, STEPS = ("sgd", {"learning_rate": 0.1, "momentum": 0.9}), 13, 3


def forward(net, x, y):
    with autograd.record():
        return nets.cross_entropy(net(x), y)


def backward_for_each(net, shares):
    for loss in [forward(net, *share) for share in shares]:
        loss.backward()


def in_turn(net, shares):
    for share in shares:
        forward(net, *share).backward()


def in_threads(net, shares):
    with concurrent.futures.ThreadPoolExecutor(len(shares)) as threads:
        list(threads.map(lambda share: forward(net, *share).backward(), shares))


def prepared(cards, mode, options):
    devices, x, y = [mx.gpu(at) for at in range(cards)], nets.numbers(ROWS, 6), nets.labels(4, ROWS)
    net = nets.ready(nets.small_mlp, mode, x)
    net.collect_params().reset_ctx(devices)
    trainer = gluon.Trainer(net.collect_params(), *SGD) if options is None else autofit.Trainer(net, *SGD, **options)
    return net, trainer, list(zip(*(gluon.utils.split_and_load(each, devices, 0, False) for each in (x, y))))


def train(cards, loop, mode, options):
    """The weights, and for the last step the devices whose backward passes were queued between two waits."""
    net, trainer, shares = prepared(cards, mode, options)
    backward, wait, queued = graphs._mxnet_backward, hooks.wait_for_all, []

    def noting(count, heads, *rest):
        queued[-1].update(str(graphs.from_handle(head).context) for head in heads)
        return backward(count, heads, *rest)

    with mock.patch.object(graphs, "_mxnet_backward", noting), mock.patch.object(
        hooks, "wait_for_all", lambda: (queued.append(set()), wait())
    ):
        for step in range(STEPS):
            queued[:] = [set()]
            (loop if step else in_turn)(net, shares)  # Gluon's threads would race to build the graph
            trainer.step(ROWS)
    weights = [param.list_data()[-1].asnumpy().ravel() for param in net.collect_params().values()]
    return np.concatenate(weights), list(filter(None, queued))


def against_one_card(*args):
    return train(1, in_turn, "imperative", None)[0], *train(*args)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}], ids=["whole", "split"])
@pytest.mark.parametrize(
    "cards, loop, mode", [(2, backward_for_each, "static"), (4, in_turn, "imperative"), (2, in_threads, "hybrid")]
)
def test_all_cards_have_work_before_any_is_waited_for(cards, loop, mode, options):
    want, got, queued = on_card(against_one_card, cards, loop, mode, options, cards=cards)
    assert nets.error(got, want) < 1e-5
    assert queued[0] == {f"gpu({at})" for at in range(cards)}


LOOKS = {
    "grad()": lambda param, held: param.grad(mx.gpu(0)).asnumpy(),
    "a held gradient": lambda param, held: held.asnumpy(),
    "an operator": lambda param, held: (held * 1).asnumpy(),
    "a copy to another card": lambda param, held: held.as_in_context(mx.gpu(1)).asnumpy(),
    "a write": lambda param, held: held.__setitem__(slice(None), np.ones(held.shape, "float32")),
}


def looking_between_passes(options):
    found = []
    for look in LOOKS.values():
        net, _trainer, shares = prepared(2, "hybrid", options)
        held = net[0].weight.grad(mx.gpu(0))
        first, second = (forward(net, *share) for share in shares)
        first.backward()
        seen = look(net[0].weight, held)
        second.backward()
        found.append(held.asnumpy() if seen is None else seen)
    return np.array(found)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}], ids=["whole", "split"])
def test_a_script_that_looks_between_two_passes_sees_the_first_done(options):
    got, want = (on_card(looking_between_passes, each, cards=2) for each in (options, None))
    assert nets.error(got, want) < 1e-5


def parts_between_waits():
    devices, norm = [mx.gpu(0), mx.gpu(1)], gluon.contrib.nn.SyncBatchNorm(6, num_devices=2)
    net = nets.stack(gluon.nn.Dense(6, "tanh", in_units=6), norm, gluon.nn.Dense(4, in_units=6))
    net.initialize(ctx=devices)
    _trainer = autofit.Trainer(net, *SGD, micro_batch=2)
    shares = zip(*(gluon.utils.split_and_load(each, devices) for each in (nets.numbers(12, 6), nets.labels(4, 12))))
    _part, wait, queued = Executor._for_a_part, pacing.wait_for, [set()]

    def noting(executor, within):
        queued[-1].add(within.step.stage.nodes[0].outputs[0].spec.device)
        return _part(executor, within)

    with mock.patch.object(Executor, "_for_a_part", noting), mock.patch.object(
        pacing, "wait_for", lambda awaited: (queued.append(set()), wait(awaited))
    ):
        backward_for_each(net, list(shares))
    return list(filter(None, queued))


def test_cards_that_a_sync_batchnorm_joins_run_their_parts_side_by_side():
    queued = on_card(parts_between_waits, cards=2)
    assert len(queued) >= 9 and all(each == {"gpu(0)", "gpu(1)"} for each in queued)
