"""Seeded random graphs of operators, with split rules and without, against plain Gluon in values and gradients."""

import os
import random

import pytest
from mxnet import autograd, gluon

from tests.support import differential
from tests.support.differential import ROWS, STRATEGIES
from tests.support.nets import MODES, numbers

# MXNet's own backward pass crashes on a few.
SEEDS = [seed for seed in range(int(os.environ.get("AUTOFIT_TEST_SEEDS", 32))) if seed not in (34, 116, 152)]
WIDTH = 6
# Each takes two arrays of shape (ROWS, WIDTH) and a square weight, and gives another such array.
ROW_BY_ROW = [
    lambda F, a, b, w: F.FullyConnected(a, w, no_bias=True, num_hidden=WIDTH),
    lambda F, a, b, w: F.dot(a, w),
    lambda F, a, b, w: F.dot(w, a, transpose_b=True).transpose(),
    lambda F, a, b, w: a + b,
    lambda F, a, b, w: F.tanh(a * b),
    lambda F, a, b, w: F.add_n(a, b, a) / 3,
    lambda F, a, b, w: F.sin(a * 2),
    lambda F, a, b, w: F.softmax(a) * 3,
    lambda F, a, b, w: F.L2Normalization(a + 3),
    lambda F, a, b, w: F.LayerNorm(a + F.arange(WIDTH).reshape((1, -1)).broadcast_like(a), w.sum(0), w.mean(1)) / 2,
    lambda F, a, b, w: F.broadcast_mul(a, b.mean(axis=1, keepdims=True)),
    lambda F, a, b, w: F.broadcast_add(a, F.clip(w, -0.3, 0.3).slice_axis(0, 0, 1)),
    lambda F, a, b, w: F.concat(a, b, dim=1).slice_axis(1, 3, 9),
    lambda F, a, b, w: F.concat(F.split(a, 3, axis=1)[1], b, dim=1).slice_axis(1, 0, 6),
    lambda F, a, b, w: F.stack(a, b, axis=0).sum(axis=0) / 2,
    lambda F, a, b, w: F.sin(a.transpose().reshape(-1)).reshape((WIDTH, -1)).transpose(),
    lambda F, a, b, w: F.softmax(a.reshape((-1, 3))).reshape_like(b),
    lambda F, a, b, w: (
        F.batch_dot(a.reshape((0, 2, 3)).swapaxes(1, 2), b.reshape((0, 2, 3))).flatten().slice_axis(1, 1, 7)
    ),
    lambda F, a, b, w: F.BlockGrad(a) * b,
    lambda F, a, b, w: F.where(F.cumsum(F.ones_like(a), axis=1) > 2, a, b),
    lambda F, a, b, w: F.flip(a, axis=1) + F.zeros_like(b),
    lambda F, a, b, w: F.identity(a),
    lambda F, a, b, w: F.cast(F.cast(a, "float64").sigmoid(), "float32"),
    lambda F, a, b, w: F.Convolution(
        a.expand_dims(2), w.expand_dims(2), kernel=1, num_filter=WIDTH, no_bias=True
    ).flatten(),
]
ACROSS_ROWS = [
    lambda F, a, b, w: F.broadcast_sub(a, b.mean(axis=0, keepdims=True)),
    lambda F, a, b, w: F.broadcast_div(a, b.square().sum().reshape((1, 1)) / 50 + 1),
    lambda F, a, b, w: F.broadcast_mul(a, b.norm().reshape((1, 1)) / 9),
    lambda F, a, b, w: F.softmax(a, axis=0) * 7,
    lambda F, a, b, w: F.flip(a, axis=0) + b,
    lambda F, a, b, w: F.cumsum(a, axis=0) / 4,
    lambda F, a, b, w: F.dot(F.dot(a, b, transpose_b=True).softmax(), a),
    lambda F, a, b, w: F.tanh(F.dot(a, F.dot(a, b, transpose_a=True) / ROWS + w)),
    lambda F, a, b, w: F.concat(a, b, dim=0).slice_axis(0, 3, 3 + ROWS),
    lambda F, a, b, w: F.take(a, F.arange(ROWS) * 3 % 5),
    lambda F, a, b, w: a.reshape((WIDTH, ROWS)).transpose(),
    lambda F, a, b, w: F.softmax(a.reshape((7, -1))).reshape((ROWS, WIDTH)) * 5,
    lambda F, a, b, w: F.broadcast_add(a, b.slice_axis(0, 4, 5)),
    lambda F, a, b, w: F.linalg.gemm2(a, w),
    lambda F, a, b, w: F.tile(a.slice_axis(0, 0, 7), (2, 1)),
    lambda F, a, b, w: F.SequenceReverse(a.expand_dims(2)).flatten(),
]
HEADS = [
    lambda out: out,
    lambda out: out.square().mean(axis=1),
    lambda out: out.sin().sum(),
    lambda out: out.mean(axis=0).square() * 9,
    lambda out: out.square().sum() / (out.detach().sigmoid().sum() / 50),
    lambda out: out.square().sum().sqrt() * 3,
    lambda out: out[3:9].cos(),
]


class RandomNet(gluon.HybridBlock):
    def __init__(self, seed):
        super().__init__()
        draw, self.steps = random.Random(seed), []
        self.first = gluon.nn.Dense(WIDTH, in_units=WIDTH)
        self.square, self.other = (self.params.get(name, shape=(WIDTH, WIDTH)) for name in ("square", "other"))
        for made in range(3, draw.randint(7, 15)):
            operator = draw.choice(ACROSS_ROWS if draw.random() < 0.25 else ROW_BY_ROW)
            self.steps.append((operator, draw.randrange(made - 2, made), draw.randrange(made), draw.randrange(2)))
        self.returned = draw.sample(range(2, len(self.steps) + 2), 2)

    def hybrid_forward(self, F, x, z, square, other):
        values = [z, F.tanh(x), self.first(x)]
        for operator, a, b, w in self.steps:
            values.append(operator(F, values[a], values[b], (square, other)[w]))
        return [values[2] + values[-1], *(values[at] for at in self.returned)]


def script_of(seed):
    def step(s):
        draw, z = random.Random(-seed - 1), numbers(ROWS, WIDTH, seed=9)
        net = s.trained(lambda: RandomNet(seed), settings={"learning_rate": 0.05}, batch_axis=0)
        for each in (s.x, z):
            each.attach_grad()
        with autograd.record():
            outs = net(s.x, z)
            heads = [draw.choice(HEADS)(out) for out in outs[: draw.randint(1, 3)]]
        held, early = draw.choice([*outs, *heads]), draw.random() < 0.3
        s.see(*[held] * early)
        autograd.backward(heads, [numbers(*head.shape) for head in heads] if draw.random() < 0.3 else None)
        s.see(s.x.grad, z.grad, *(param.grad() for param in net.collect_params().values()))
        s.step(ignore_stale_grad=True)
        s.see(*outs, *heads)

    return step


@pytest.mark.filterwarnings("ignore:MXNet accumulates the gradient", "ignore:.*not used by any computation")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    step, mode = script_of(seed), MODES[seed % 2]
    for strategy in ("split", list(STRATEGIES)[(0, 2, 3)[seed % 3]]):
        script = differential.compare(step, mode, strategy, steps=2, is_planned=False)
        assert bool(script.ran) == (strategy != "fits")
        if strategy == "split":
            differential.assert_ran_as_asked(script)
