"""Nets that are hard to cut into segments train as they do whole."""

import itertools
import re
from collections import namedtuple

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn, rnn

import autofit
from autofit.internals.nesting import flatten

from ..support.isolation import isolated

WIDTH = 8


def dense(**options):
    return nn.Dense(WIDTH, "tanh", in_units=WIDTH, flatten=False, **options)


def stack(depth=8, kind=nn.HybridSequential, layer=dense):
    net = kind()
    net.add(*[layer() for _ in range(depth)])
    return net


def data(*shape):
    return mx.nd.array(np.random.RandomState(len(shape)).randn(*shape))


def train(net, args):
    """The outputs' nesting; then the outputs, gradients and statistics."""
    inputs, params = flatten(args)[0], net.collect_params().values()
    for array in inputs:
        array.attach_grad()
    np.random.seed(0)
    with autograd.record():
        outputs, nesting = flatten(net(*args))
        loss = sum(mx.nd.sin(array).sum() for array in outputs)
    loss.backward()
    state = [param.data() if param.grad_req == "null" else param.grad() for param in params]
    return nesting, [array.asnumpy() for array in (*outputs, *(each.grad for each in inputs), *state)]


def assert_same(build, inputs, hybridize=False, least_segments=1):
    def ready():
        mx.random.seed(0), np.random.seed(0)
        net = build()
        net.initialize(mx.init.Uniform(0.5))
        net.hybridize(hybridize)
        return net

    nesting, expected = train(ready(), inputs())
    net = ready()
    with autofit.Trainer(net, "sgd", recompute=True) as trainer:
        got_nesting, got = train(net, inputs())
    assert got_nesting == nesting
    counts = re.findall(r"recomputed: (?:(\d+) stages)?", str(trainer.plan))
    assert sum(int(count or 1) for count in counts) >= least_segments
    floor = 0.01 * max(np.linalg.norm(value) for value in expected)
    for ours, theirs in zip(got, expected):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * max(np.linalg.norm(theirs), floor)


class Awkward(nn.HybridBlock):
    """A shared and transposed weight, a split, an input used late, and outputs of every odd kind."""

    def __init__(self):
        super().__init__()
        self.layers, self.norm = stack(12), nn.BatchNorm(in_channels=WIDTH)
        self.weight = self.params.get("weight", shape=(WIDTH, WIDTH))

    def hybrid_forward(self, F, x, others, weight):
        turned = F.transpose(weight)
        early = h = self.norm(F.dot(x, turned))
        left, right = F.split(early, 2, axis=1)
        for layer in self.layers:
            h = h + layer(F.dot(h, turned))
        return h * others[0], (early, F.concat(right, left, dim=1), others[1]), turned * 2, early


class Unrolled(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.cell = rnn.HybridSequentialRNNCell()
        self.cell.add(rnn.LSTMCell(WIDTH, input_size=WIDTH))
        self.cell.add(rnn.GRUCell(WIDTH, input_size=WIDTH))

    def hybrid_forward(self, F, x):
        return self.cell.unroll(10, x, merge_outputs=True)


def imported():
    net, x = stack(), mx.sym.var("data")
    return gluon.SymbolBlock(net(x), x, net.collect_params())


GRAPHS = {
    "awkward": (Awkward, lambda n: (data(n, WIDTH), [data(n, WIDTH) + 1, data(n, 3)])),
    "unrolled": (Unrolled, lambda n: (data(n, 10, WIDTH),)),
    "fused": (lambda: stack(5, layer=lambda: rnn.GRU(WIDTH, input_size=WIDTH)), lambda n: (data(n + 2, n, WIDTH),)),
    "symbol": (imported, lambda n: (data(n, WIDTH),)),
}


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_cut_graph_trains_as_the_net_does(name, hybridize):
    build, inputs = GRAPHS[name]
    assert_same(build, lambda: inputs(5), hybridize)


def test_an_unrolled_cell_is_cut_between_time_steps():
    class Long(Unrolled):
        def hybrid_forward(self, F, x):
            return self.cell.unroll(64, x, merge_outputs=False)[0][-1]

    assert_same(Long, lambda: (data(2, 64, WIDTH),), hybridize=True, least_segments=4)


class Around(nn.HybridBlock):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body, self.scale = stack(), stack(), body, 1.0

    def hybrid_forward(self, F, x):
        return self.second(self.body(self, F, self.first(x)))


def test_a_random_mask_is_drawn_once():
    class Masked(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            mask = F.Dropout(F.ones((1, 64)), 0.5, mode="always")
            early = F.broadcast_mul(F.ones_like(x), mask)
            x = x + early
            for _ in range(20):
                x = F.tanh(x)
            return early, F.broadcast_mul(F.ones_like(x), mask), x

    net = stack(1, nn.Sequential, lambda: nn.Dense(64))
    net.add(Masked())
    net.initialize()
    with autofit.Trainer(net, "sgd", recompute=True) as trainer:
        early, late, *_ = train(net, (data(2, WIDTH),))[1]
    assert trainer.plan.recompute and 0 < early.mean() < 2
    np.testing.assert_array_equal(early, late)


@pytest.mark.parametrize(
    "body",
    [
        lambda block, F, x: x / x.shape[0],
        lambda block, F, x: F.broadcast_mul(x, x[0].reshape((-1, WIDTH))),
        lambda block, F, x: x * np.random.rand(),
        lambda block, F, x: x + F.mean(x, axis=0, keepdims=True),
        lambda block, F, x: x * block.scale,
        lambda block, F, x: F.contrib.boolean_mask(x, F.ones_like(F.sum(x, axis=1))) * 1,
    ],
    ids=["shape", "row", "numpy", "broadcast", "attribute", "dynamic"],
)
def test_imperative_habits_are_followed(body):
    assert_same(lambda: Around(body), lambda: (data(4, WIDTH),))


class Residual(nn.Block):
    def __init__(self):
        super().__init__()
        self.body, self.norm = stack(2), nn.BatchNorm(in_channels=WIDTH)

    def forward(self, x):
        return x + self.norm(self.body(x))


Result = namedtuple("Result", "outputs steps")


class Stepping(nn.Block):
    def __init__(self):
        super().__init__()
        self.cell = rnn.LSTMCell(WIDTH, input_size=WIDTH)

    def forward(self, x, factor):
        state, outputs = self.cell.begin_state(x.shape[1]), []
        for step in range(len(x)):
            output, state = self.cell(x[step] * factor, state)
            outputs.append(output)
        return {"result": Result(outputs, len(x))}


class Leaking(nn.Block):
    def __init__(self):
        super().__init__()
        self.body = stack(3)

    def forward(self, x):
        self.penalty = self.body(x)
        return x + self.penalty


class Collecting(nn.Block):
    def __init__(self):
        super().__init__()
        self.layers, self.tapped, self.taps = stack(4, nn.Sequential, Leaking), stack(), []
        self.tapped[2].register_forward_hook(lambda block, inputs, output: self.taps.append(output))
        self.last = stack()

    def forward(self, x):
        self.taps.clear()
        return self.last(self.tapped(self.layers(x))), [layer.penalty for layer in self.layers], list(self.taps)


def test_nested_sequentials_are_cut_into_groups():
    def build():
        return stack(3, nn.Sequential, lambda: stack(5, nn.Sequential, Residual))

    assert_same(build, lambda: (data(5, WIDTH),), least_segments=3)


def test_calls_of_a_cell_are_cut():
    assert_same(Stepping, lambda: (data(20, 3, WIDTH), 2), least_segments=4)


def test_a_hybridized_child_is_cut_inside():
    assert_same(lambda: stack(1, nn.Sequential, lambda: stack(30)), lambda: (data(3, WIDTH),), True, least_segments=4)


def test_arrays_that_leave_by_attribute_or_hook_keep_their_gradient():
    assert_same(Collecting, lambda: (data(3, WIDTH),))


def casts_under_amp():
    from mxnet.contrib import amp

    amp.init(target_precision_ops=["elemwise_mul"])
    layer = nn.HybridLambda(lambda F, x: F.tanh(F.cast(F.elemwise_mul(x, x + 1), "float32")))
    assert "amp_cast" in layer(mx.sym.var("x")).tojson(remove_amp_cast=False)
    assert_same(
        lambda: stack(12, layer=itertools.chain([dense()], [layer] * 11).__next__),
        lambda: (data(3, WIDTH),),
        hybridize=True,
    )


def test_amp_casts_survive():
    isolated(casts_under_amp)
