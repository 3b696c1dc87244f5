"""Scripts in the numpy interface. The grid has its models and losses."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support import differential
from tests.support.differential import CLASSES, PART, ROWS, deep_mlp, idiom, in_numpy_style
from tests.support.nets import cross_entropy, numbers


@pytest.fixture
def numpy_semantics():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.mark.usefixtures("numpy_semantics")
@idiom
def test_mxnet_numpy(s):
    x, y = s.x.as_np_ndarray(), s.y.as_np_ndarray()
    with autograd.record():
        out = s.net(x)
        loss = cross_entropy(out, y).mean() + (out[:, 1:] ** 2).sum() / 50 + mx.np.tanh(out.T @ out).reshape(-1)[3]
        loss = loss + mx.np.concatenate([out, out * 2], axis=1).max() + out[out > 0].sum() / 9 + out[2].sum()
    s.step(loss)
    s.see(isinstance(out, mx.np.ndarray), loss.shape, float(loss), loss.item())
    s.see(out.argmax(axis=1) == y.astype("int64"), out.astype("float64"), out.detach().copy(), repr(out > 0))


@pytest.mark.usefixtures("numpy_semantics")
@idiom
def test_views_in_mxnet_numpy(s):
    s.x, s.y = s.x.as_np_ndarray(), s.y.as_np_ndarray()
    s.step(s.loss())
    out = s.net(s.x)
    rows, doubled = out[2:5], out * 2
    rows += 1
    out[0] = 3
    out[out < 0] = 0
    s.see(out, rows, doubled, np.asarray(out.tolist()))


@idiom
def test_mxnet_numpy_in_a_classic_loss(s):
    with autograd.record():
        loss = mx.np.square(s.net(s.x).as_np_ndarray()).sum(axis=1).as_nd_ndarray()
    s.step(loss)
    s.see(loss)


@mx.util.use_np
class Scoped(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = deep_mlp()

    def hybrid_forward(self, F, x):
        out = self.body(x)
        return (out * out.mean()).sum(axis=1), F.np.square(out).sum()


@idiom
def test_reading_outside_the_scope_of_numpy_semantics(s):
    with mx.util.np_shape(True), mx.util.np_array(True):
        net = s.trained(lambda: Scoped(), "adam", {"epsilon": 0.1})
        with autograd.record():
            rows, total = net(s.x.as_np_ndarray())
        s.see(total.shape, total)
        s.step(rows)
        predicted = net(s.x.as_np_ndarray())[0]
    s.see(predicted, rows)


@idiom
@in_numpy_style
def test_casts_and_copies_of_an_output(s):
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out.astype("float64").astype("float32", copy=False), s.y) + out.copyto(mx.cpu()).sum(1)
    into = mx.np.zeros(out.shape)
    out.copyto(into)
    s.step(loss)
    s.see(into, out.as_in_ctx(mx.cpu(1)), out.astype(bool), out.argmax(axis=1).astype(s.y.dtype), out.astype(int))


@idiom
@in_numpy_style
def test_batches_of_changing_length(s):
    net = s.trained(lambda: deep_mlp())
    with autograd.record():
        out = net(numbers(ROWS * (2 + s.number), 6).as_np_ndarray())
        loss = (out.reshape(ROWS, -1, CLASSES) ** 2).mean(axis=(1, 2))
    s.step(loss)
    s.see(loss)


BY_ROWS = {
    "dot": lambda out: mx.np.dot(out, mx.np.ones((CLASSES, 3))),
    "einsum": lambda out: mx.np.einsum("ni,nj->nij", out, out),
    "var": lambda out: out.var(axis=1),
    "std": lambda out: out.std(axis=1),
    "slices": lambda out: out[:, 1:3] * out[:, ::2],
    "a column": lambda out: out[:, 0],
    "a new axis": lambda out: out[:, None, :] * out[..., None],
    "where": lambda out: mx.np.where(out > 0, out, out * out),
    "cumsum": lambda out: mx.np.cumsum(out, axis=1),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_an_operator_is_split_with_the_net(name):
    @in_numpy_style
    def step(s):
        with autograd.record():
            loss = mx.np.tanh(BY_ROWS[name](s.net(s.x))).sum()
        s.step(loss)

    ran = differential.compare(step, "imperative", "split", steps=2).ran
    assert max(shapes[0][0] for operator, shapes in ran if operator == "_npi_tanh") <= PART


SAMPLERS = {
    "uniform": lambda F, size: F.np.random.uniform(size=size),
    "normal": lambda F, size: F.np.random.normal(size=size),
    "exponential": lambda F, size: F.np.random.exponential(size=size),
    "gamma": lambda F, size: F.np.random.gamma(2.0, size=size),
    "gumbel": lambda F, size: F.np.random.gumbel(size=size),
    "logistic": lambda F, size: F.np.random.logistic(size=size),
    "pareto": lambda F, size: F.np.random.pareto(5.0, size=size),
    "power": lambda F, size: F.np.random.power(2.0, size=size),
    "rayleigh": lambda F, size: F.np.random.rayleigh(size=size),
    "weibull": lambda F, size: F.np.random.weibull(2.0, size=size),
    "bernoulli": lambda F, size: F.npx.random.bernoulli(0.5, size=size),
}


@pytest.mark.parametrize("strategy", ["split", "recomputed"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_in_a_hybridized_net_is_drawn_once(name, strategy):
    @in_numpy_style
    def step(s):
        noise = nn.HybridLambda(lambda F, x: x * SAMPLERS[name](F, (ROWS, 10)))
        s.step(loss := s.loss(s.trained(lambda: deep_mlp(noise))))
        s.see(loss, nd.random.uniform(shape=2))

    differential.compare(step, "hybrid", strategy, steps=2)
