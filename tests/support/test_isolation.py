"""Other tests take an isolated process's exit status as a verdict on autofit, so the harness must add no crash."""

import atexit
import os

import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

from tests.support.isolation import Crashed, isolated


def leave_a_long_graph_to_the_engine():
    net = nn.Dense(4, in_units=4)
    net.initialize()
    net.hybridize()
    state, square = nd.ones((2, 4)), nd.ones((1500, 1500))
    with autograd.record():
        for _ in range(4000):
            state = net(state)
        nd.broadcast_add(nd.dot(square, square), state.sum())  # still waiting when Python lets go of the graph
    return "returned"


def test_a_process_exits_cleanly_while_the_engine_frees_a_graph():
    assert [isolated(leave_a_long_graph_to_the_engine, seconds=60) for _ in range(4)] == ["returned"] * 4


def crash_at_exit():
    atexit.register(os._exit, 3)


def test_a_crash_after_the_result_counts():
    with pytest.raises(Crashed, match="exit status 3"):
        isolated(crash_at_exit)
