"""A backward pass is taken for an earlier one only where that gives plain Gluon's result."""

from unittest import mock

import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.stepping import planned
from tests.support import nets


def two_nets():
    def build(activation):
        return nets.stack(nn.Dense(6, activation), nn.BatchNorm(), nn.Dense(6))

    return nets.stack(build("tanh"), build("sigmoid"))


def loss_of(net, x):
    return nd.sin(net(x)).sum(axis=1)


# In each, steps that look alike differ in one thing. They give the heads, their gradients, and what is read later.
def other_net(pair, x, odd):
    return loss_of(pair[odd], x), None, []


def other_order(pair, x, odd):
    first, second = pair[0](x), pair[1](x)
    return (first - second if odd else second - first).sum(axis=1), None, []


def other_slice(pair, x, odd):
    return nd.sin(pair[0](x)[4 * odd : 4 + 4 * odd]).sum(axis=1), None, []


def other_head_gradient(pair, x, odd):
    return loss_of(pair[0], x), nd.arange(8) if odd else None, []


def other_output_held(pair, x, odd):
    outputs = [pair[0](x), pair[1](x)]
    return (outputs[0] * outputs[1]).sum(axis=1), None, [outputs[odd]]


def other_mode(pair, x, odd):
    with autograd.predict_mode() if odd else autograd.train_mode():
        first = pair[0](x).detach()
    return loss_of(pair[1], first), None, []


def trained(script, is_fitted, after_warming_up=lambda: None):
    pair, seen = nets.ready(two_nets, "imperative", nets.numbers(8, 6)), []
    for net in pair:
        net.hybridize()
    trainer = autofit.Trainer(pair, "sgd", recompute=True) if is_fitted else gluon.Trainer(pair.collect_params(), "sgd")
    for step in range(8):
        if step == 4:
            after_warming_up()
        with autograd.record():
            head, gradient, held = script(pair, nets.numbers(8, 6, seed=step), step % 2)
        head.backward(gradient)
        trainer.step(1, ignore_stale_grad=True)
        seen += [each.asnumpy().ravel() for each in (head, *held)]
        del head, held
    return np.concatenate([*seen, nets.weights(pair)])


@pytest.mark.parametrize(
    "script", [other_net, other_order, other_slice, other_head_gradient, other_output_held, other_mode]
)
def test_steps_that_look_alike_are_told_apart_and_no_steady_one_is_gathered(script):
    want = trained(script, False)
    with mock.patch.object(planned, "gather", wraps=planned.gather) as gather:
        assert nets.error(trained(script, True, gather.reset_mock), want) < 1e-5
    assert not any(call.args[3] is not None for call in gather.call_args_list)
