"""Horovod broadcasts a deferred parameter from a hook, which a retry on one worker must not run twice."""

import numpy as np
import pytest
from mxnet.gluon import nn

import autofit
from benchmarks import recovery

from ..support import memcap, nets
from ..support.isolation import isolated


def refuse_nth_in(block, n):
    memcap.count_from(recovery.BUFFER_BYTES)
    block.register_forward_pre_hook(lambda *_: memcap.refusals() or memcap.refuse_nth(n))


def wide():
    return nets.stack(*(nn.Dense(128, use_bias=False) for _ in range(2)))


def broadcasts_despite_a_refusal(n):
    net, sent = nets.ready(wide), []

    def hook(param):
        original = param._init_impl

        def init_impl(*args):
            original(*args)
            sent.append(param.name)
            param.data()[:] = 0.5

        param._init_impl = init_impl
        return init_impl

    hooks = {param: hook(param) for param in net.collect_params().values()}
    refuse_nth_in(net[0], n)
    with autofit.Trainer(net, "sgd"):
        nets.backward(net, nets.numbers(8, 128), nets.labels(4, 8))
    assert memcap.refusals() == 1
    assert np.all(nets.weights(net) == 0.5)
    assert all(param._init_impl is each for param, each in hooks.items())
    return sent, list(net.collect_params())


@pytest.mark.parametrize("n", [2, 3, 4])
def test_each_parameter_is_broadcast_once_whichever_allocation_fails(n):
    sent, names = isolated(broadcasts_despite_a_refusal, n)
    assert sent == names
