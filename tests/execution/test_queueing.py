"""The next part is queued while one runs, and takes no memory until its turn."""

from unittest import mock

import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

import autofit
from autofit.internals import fences, hooks
from tests.support import memcap, nets
from tests.support.isolation import isolated


def wide_output():
    return nets.stack(nn.Dense(64, "tanh", flatten=False), nn.Dropout(0.1), nn.Dense(2048, flatten=False))


def third_step(name, parts, may_queue):
    """Its peak, its waits for the whole engine, and its gradient."""
    build, x, y = nets.workload(name) if name != "wide" else (wide_output, nets.numbers(64, 128, 16), None)
    net = nets.ready(build, "hybrid", x[:1])
    _trainer = autofit.Trainer(net, "sgd", micro_batch=64 // parts)
    with mock.patch.object(fences, "can_fence", lambda: may_queue):
        for _ in range(3):
            nd.waitall()
            memcap.reset_peak()
            with mock.patch.object(hooks, "wait_for_all", wraps=hooks.wait_for_all) as wait:
                with autograd.record():
                    loss = net(x).square().sum(axis=(1, 2)) if y is None else nets.cross_entropy(net(x), y)
                loss.backward()
    return memcap.peak(), wait.call_count, nets.gradient(net)


@pytest.mark.parametrize("name", ["conv", "lstm", "wide"])
@pytest.mark.sampled(2)
def test_queued_parts_take_the_memory_of_one_and_are_not_waited_for(name):
    (peak, waits, got), (peak_in_turn, waits_in_turn, want) = (isolated(third_step, name, 8, each) for each in (1, 0))
    assert peak < 1.05 * peak_in_turn and waits <= waits_in_turn - 6 and nets.error(got, want) < 1e-6
