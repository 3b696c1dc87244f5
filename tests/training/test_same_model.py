"""Ordinary Gluon programs with state and habits of their own, whose result must not depend on autofit."""

import collections

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.differential import idiom
from tests.support.nets import cross_entropy, numbers, stack

Y = np.arange(32) % 4
when_it_fits, when_split, when_recomputed = (
    idiom(steps=1, modes=["imperative"], strategies=[strategy]) for strategy in ("fits", "split", "recomputed")
)


def train(s, trainer, loss_at, steps=3):
    for step in range(steps):
        with autograd.record():
            loss = loss_at(step)
        loss.backward()
        trainer.step(len(loss), ignore_stale_grad=True)
        s.see(loss)


def classify(s, net, trainer, steps=3):
    train(s, trainer, lambda step: cross_entropy(net(numbers(32, 8, seed=step)), nd.array(Y)), steps)


class Head(nn.Block):
    """Two dense layers; subclasses put an idiom between them."""

    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Dense(16, "tanh", in_units=8), nn.Dense(4, in_units=16)


# The batch fits, so nothing at all may differ.


class SpectralNorm(Head):
    def __init__(self):
        super().__init__()
        self.u = self.params.get("u", shape=(1, 4), init=mx.init.Normal(1))

    def forward(self, x):
        w = self.out.weight.data()
        with autograd.pause():
            v = nd.L2Normalization(nd.dot(self.u.data(), w))
            self.u.data()[:] = nd.L2Normalization(nd.dot(v, w.T))
        return self.out(self.body(x)) / (nd.dot(self.u.data().copy(), w) * v).sum()


class MomentumEncoder(Head):
    def __init__(self):
        super().__init__()
        self.key = nn.Dense(16, "tanh", in_units=8)

    def forward(self, x):
        with autograd.pause():
            self.key.weight.data()[:] = 0.9 * self.key.weight.data() + 0.1 * self.body.weight.data()
            key = self.key(x)
        return self.out(self.body(x) + key)


class NumpyNoise(Head):
    def __init__(self):
        super().__init__()
        self.numbers, self.recent = np.random.RandomState(5), collections.deque(maxlen=50)

    def forward(self, x):
        self.recent.append(len(x))
        return self.out(self.body(x) * self.numbers.uniform(0.5, 1.5))


class Groups(Head):
    def forward(self, x):
        return self.out(self.body(x)) * (4 / (len(x) // 8))


@when_it_fits
def test_fits_with_spectral_norm(s):
    net = s.ready(SpectralNorm())
    classify(s, net, s.fit(net))


@when_it_fits
def test_fits_with_a_momentum_encoder(s):
    net = s.ready(MomentumEncoder())
    classify(s, net, s.fit(net))


@when_it_fits
def test_fits_with_its_own_python_state(s):
    net = s.ready(NumpyNoise())
    classify(s, net, s.fit(net))
    s.see(list(net.recent))


@when_it_fits
def test_fits_with_a_hook_on_a_child(s):
    net, seen = s.ready(stack(nn.Dense(16, "tanh"), nn.Dense(4))), []
    net[0].register_forward_hook(lambda block, inputs, output: seen.append(len(output)))
    classify(s, net, s.fit(net))
    s.see(seen)


@when_it_fits
def test_fits_but_needs_eight_rows(s):
    net = s.ready(Groups())
    classify(s, net, s.fit(net))


@when_it_fits
def test_fits_with_a_row_sparse_weight(s):
    net = nn.Sequential()
    net.add(gluon.contrib.nn.SparseEmbedding(100, 8), nn.Dense(4))
    trainer = s.fit(s.ready(net))
    for _ in range(2):
        with autograd.record():
            loss = cross_entropy(net(nd.arange(32)), nd.array(Y))
        loss.backward()
        trainer.step(32)
    s.see(loss)


# Split or recomputed.


class FrozenBackbone(Head):
    def __init__(self):
        super().__init__()
        self.backbone = stack(nn.Dense(8, in_units=8), nn.BatchNorm(in_channels=8))

    def forward(self, x):
        with autograd.pause():
            x = self.backbone(x)
        return self.out(self.body(x))


class Scaled(Head):
    scale = 1.0

    def forward(self, x):
        hidden = self.body(x)
        return self.out(hidden * self.scale + (hidden * (1 - self.scale)).detach())


class Tasks(Head):
    def forward(self, x, task):
        hidden = self.body(x)
        return self.out(hidden - hidden.mean(axis=0 if task == "by batch" else 1, keepdims=True))


class MaskedMean(Head):
    """Returns its own loss, a mean over the rows that count."""

    def forward(self, x, y, mask):
        return (cross_entropy(self.out(self.body(x)), y) * mask).sum() / mask.sum()


class RunningCentre(Head):
    def __init__(self):
        super().__init__()
        self.centre = self.params.get("centre", shape=(16,), init="zeros", grad_req="null")

    def forward(self, x):
        hidden = self.body(x)
        with autograd.pause():
            self.centre.set_data(0.9 * self.centre.data() + 0.1 * hidden.mean(axis=0))
        return self.out(hidden)


class HardExamples(Head):
    def forward(self, x, y):
        loss = cross_entropy(self.out(self.body(x)), y)
        return loss * nd.topk(loss.detach(), k=min(8, len(x)), ret_typ="mask")


class StopsGradient(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.rest = (
            nn.Dense(16, "tanh", in_units=8),
            stack(*[nn.Dense(16, "tanh", in_units=16) for _ in range(6)]),
        )

    def hybrid_forward(self, F, x):
        with autograd.pause():
            x = self.first(x)
        return self.rest(x)


@when_split
def test_split_with_a_frozen_backbone(s):
    net = s.ready(FrozenBackbone())
    classify(s, net, s.fit(net))


@when_split
def test_split_with_an_attribute_set_between_calls(s):
    net = s.ready(Scaled())

    def loss_at(step):
        net.scale = 1.0
        first = net(numbers(32, 8, seed=step))
        net.scale = -0.5
        return cross_entropy(first + net(numbers(32, 8, seed=9)), nd.array(Y))

    train(s, s.fit(net), loss_at)


@when_split
def test_split_with_a_task_named_by_a_string(s):
    net = s.ready(Tasks())
    train(
        s,
        s.fit(net),
        lambda step: cross_entropy(net(numbers(32, 8, seed=step), "by batch" if step == 3 else "by row"), nd.array(Y)),
        4,
    )


@when_split
def test_split_with_a_mean_over_valid_rows(s):
    net, mask = s.ready(MaskedMean()), nd.array(np.arange(32) % 7 < 3)
    train(s, s.fit(net), lambda step: net(numbers(32, 8, seed=step), nd.array(Y), mask))


@when_split
def test_split_where_padding_appears_later(s):
    net = s.ready(MaskedMean())
    train(
        s,
        s.fit(net),
        lambda step: net(numbers(32, 8, seed=step), nd.array(Y), nd.arange(32) < (32 if step < 4 else 26)),
        6,
    )


@when_split
def test_split_with_state_that_forward_moves(s):
    net = s.ready(RunningCentre())
    classify(s, net, s.fit(net))


@when_split
def test_split_with_hard_example_mining(s):
    net = s.ready(HardExamples())
    train(s, s.fit(net), lambda step: net(numbers(32, 8, seed=step), nd.array(Y)))


@when_recomputed
def test_recomputed_with_a_pause_inside(s):
    net = s.ready(StopsGradient())
    classify(s, net, s.fit(net))


@idiom(steps=1, modes=["hybrid"], strategies=["recomputed"])
def test_recomputed_and_grown_by_a_layer(s):
    net = s.ready(stack(*[nn.Dense(8, "tanh", in_units=8) for _ in range(7)], nn.Dense(4, in_units=8)))
    trainer = s.fit(net)
    classify(s, net, trainer, steps=2)
    net.add(s.ready(nn.Dense(4, in_units=4)))
    classify(s, net, trainer)
