"""MKLDNN's LRN misreads a gradient from a convolution, and its max pooling the indices that a view never got."""

import mxnet as mx
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn

import autofit
from tests.support import nets

pytestmark = pytest.mark.skipif(not mx.runtime.Features().is_enabled("MKLDNN"), reason="the fault is MKLDNN's")
ALPHA = 1.0


def by_operator(F, x):
    return F.LRN(x, nsize=3, alpha=ALPHA)


def by_formula(F, x):
    squares = F.Pooling(F.square(x).expand_dims(1), kernel=(3, 1, 1), pad=(1, 0, 0), pool_type="avg").squeeze(1)
    return x * (2 + ALPHA * squares) ** -0.75


def gradient(normalise, mode="imperative", options=None):
    def make():
        first, second = (nn.Conv2D(16, 3, padding=1, in_channels=16) for _ in range(2))
        return nets.stack(first, nn.HybridLambda(normalise), second)

    net = nets.ready(make, mode)
    _trainer = options is not None and autofit.Trainer(net, "sgd", **options)
    for _ in range(3):
        with autograd.record():
            loss = nd.sin(net(3 * nets.numbers(4, 16, 8, 8))).sum()
        loss.backward()
    return nets.gradient(net)


def test_plain_mxnet_is_wrong():
    assert nets.error(gradient(by_operator), gradient(by_formula)) > 1e-3


@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}, {"recompute": True}], ids=str)
def test_the_gradient_is_the_formulas(mode, options):
    with pytest.warns(UserWarning, match="gives LRN.* a wrong gradient"):
        assert nets.error(gradient(by_operator, mode, options), gradient(by_formula)) < 1e-5


def pooled(before, dtype, mode="imperative", options=None):
    """The input's gradient. MKLDNN does not run float64."""
    net = nets.ready(
        lambda: nets.stack(nn.HybridLambda(before), nn.MaxPool2D(3, 1, 1), nn.Dense(3, in_units=288)), mode
    )
    net.cast(dtype)
    x = nets.numbers(4, 8, 6, 6).astype(dtype)
    x.attach_grad()
    _trainer = options is not None and autofit.Trainer(net, "sgd", **options)
    with autograd.record():
        loss = nd.sin(net(x)).sum()
    loss.backward()
    return x.grad.asnumpy()


def as_it_is(F, x):
    return x


def folded(F, x):
    return x.reshape((0, 4, 12, 6))


@pytest.mark.parametrize("before, mode", [(as_it_is, "imperative"), (as_it_is, "hybrid"), (folded, "hybrid")])
@pytest.mark.parametrize(
    "options", [{"micro_batch": 2}, {"micro_batch": 3, "recompute": True}, {"recompute": True}], ids=str
)
def test_a_plans_own_views_never_reach_a_max_pooling(before, mode, options):
    assert nets.error(pooled(before, "float32", mode, options), pooled(before, "float64")) < 1e-5


def test_max_pooling_of_the_scripts_own_view_is_mended():
    with pytest.warns(UserWarning, match="gives Pooling.* a wrong gradient if its input is a view"):
        assert nets.error(pooled(folded, "float32", options={}), pooled(folded, "float64")) < 1e-5
