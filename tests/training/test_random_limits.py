"""Seeded random graphs that reach their plan through `memory_limit` alone, against plain Gluon.

They have live BatchNorm, samplers, a sparse input, and numbers that change from step to step.
"""

import gc
import os
import random

import numpy as np
import pytest
import scipy.sparse
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.internals.native import GENERATOR_BYTES
from tests.support import differential
from tests.support.nets import MODES, numbers

ROWS, WIDTH, WORDS, ITEMS = 1024, 192, 300, 768
SEEDS = range(int(os.environ.get("AUTOFIT_TEST_SEEDS", 12)))


# Each takes the net, two arrays of shape (ROWS, WIDTH) and this step's number, and gives another such array.
LAYERS = [
    lambda F, net, a, b, n: F.tanh(net.dense(a)),
    lambda F, net, a, b, n: F.tanh(net.other(a)) + b,
    lambda F, net, a, b, n: net.norm(a + F.sin(b)),
    lambda F, net, a, b, n: F.tanh(net.other_norm(a.reshape((0, 4, -1)))).flatten(),
    lambda F, net, a, b, n: F.softmax(a, temperature=1 + n) * 9 + b * n,
    lambda F, net, a, b, n: F.smooth_l1(a, scalar=1 + n) - F.sigmoid(b),
    lambda F, net, a, b, n: a * (1 + F.random.normal(scale=n, shape=(ROWS, WIDTH))),
    lambda F, net, a, b, n: a + F.random.uniform_like(F.BlockGrad(b)) * F.tanh(b),
    lambda F, net, a, b, n: F.sin(a * F.np.random.rayleigh(n, (ROWS, WIDTH)).as_nd_ndarray()),
    lambda F, net, a, b, n: F.tanh(a - F.np.full_like(F.BlockGrad(b).as_np_ndarray(), n).as_nd_ndarray()),
    lambda F, net, a, b, n: F.sin(F.broadcast_add(a, F.contrib.arange_like(b, axis=1, step=n / 99).reshape((1, -1)))),
    lambda F, net, a, b, n: F.broadcast_sub(a, b.mean(axis=0, keepdims=True)),
    lambda F, net, a, b, n: F.tanh(F.broadcast_add(a, F.tanh(net.tower(F.sin(net.table))).mean(axis=0, keepdims=True))),
]


class RandomNet(gluon.HybridBlock):
    def __init__(self, seed):
        super().__init__()
        draw, self.number = random.Random(seed), 0.5
        self.dense, self.other = (nn.Dense(WIDTH, in_units=WIDTH) for _ in range(2))
        self.norm, self.other_norm = nn.BatchNorm(in_channels=WIDTH), nn.BatchNorm(in_channels=4)
        self.tower = nn.BatchNorm(in_channels=WIDTH)
        self.words, self.items = (
            self.params.get(name, shape=(rows, WIDTH)) for name, rows in (("w", WORDS), ("i", ITEMS))
        )
        self.layers = [(draw.choice(LAYERS), draw.randrange(at + 1)) for at in range(draw.randint(7, 11))]

    def hybrid_forward(self, F, x, bag, words, items):
        object.__setattr__(self, "table", items * 30)
        values = [x + F.dot(bag, words)]
        for layer, earlier in self.layers:
            values.append(layer(F, self, values[-1], values[earlier], self.number))
        object.__setattr__(self, "table", None)
        return values[-1]


def script_of(seed):
    def step(s):
        net = s.trained(lambda: RandomNet(seed), settings={"learning_rate": 1})
        net.number = 0.5 / (1 + s.number)
        if seed % 5 == 0 and not s.number:
            net.collect_params(".*(weight|bias|gamma|beta)$").setattr("grad_req", "add")
        bag = scipy.sparse.random(ROWS, WORDS, 0.02, "csr", np.float32, random_state=s.number)
        with autograd.record():
            out = net(numbers(ROWS, WIDTH, seed=s.number), nd.sparse.array(bag))
            target = numbers(ROWS, WIDTH, seed=9) * net.number
            loss = (nd.clip(out, -9 - s.number / 3, 9) - target).square().mean(axis=1)
        s.see(*[loss] * (seed % 3 == 0))
        loss.backward()
        for names in (".*(weight|_w|_i)$", ".*(gamma|beta)$"):
            s.see(np.concatenate([each.grad().asnumpy().ravel() for each in net.collect_params(names).values()]))
        s.trainers[0].step(ROWS, ignore_stale_grad=True)
        s.see(loss)

    return step


def under(limit, step, mode):
    """The run, or the limit that its refusal names."""
    try:
        return differential.fitted(step, mode, {"memory_limit": limit})
    except autofit.DoesNotFitError as refusal:
        return str(refusal).split('memory_limit="')[1].partition('"')[0]


# What has run before a sampler of an imperative net stands, and may leave the first step too little of its budget.
@pytest.mark.filterwarnings("ignore:To keep BatchNorm exact", "ignore:The budget of", "ignore:.*not used by any")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_under_a_limit(seed):
    # Under static_alloc plain MXNet is no judge: it gets the gradient of a sum with one frozen input wrong.
    step, mode = script_of(seed), MODES[seed % 2]
    want, (whole,) = differential.plain(step, mode), differential.fitted(step, mode, {}, steps=1).plans
    limit = int(GENERATOR_BYTES + whole.peak * random.Random(seed).uniform(0.35, 0.7))
    got = under(limit, step, mode)
    if isinstance(got, str):
        gc.collect()
        got = under(limit := got, step, mode)
    assert not isinstance(got, str), "the limit that the refusal names does not do"
    assert got.ran, "no plan ran"
    assert len(got.plans[0].sizes) < ROWS // 8 or isinstance(limit, str), "the first step has spoiled the later ones"
    differential.assert_same(got, want, 1e-3)
