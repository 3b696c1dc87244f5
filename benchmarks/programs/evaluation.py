"""The validation of a classifier with 100,000 classes. Nothing is trained, and the scores are only reduced."""

from __future__ import annotations

import mxnet as mx
from mxnet import nd
from mxnet.gluon import nn

from tests.support.nets import cross_entropy, numbers, stack

from .common import Program, ready

CLASSES = 100_000


def evaluate(scale: int) -> Program:
    batch, net = 48 * scale, ready(stack(nn.Dense(64, "relu"), nn.Dense(16, "relu"), nn.Dense(CLASSES, in_units=16)))

    def step(number: int) -> list[float]:
        x, accuracy = 100 * numbers(batch, 32, seed=number), mx.metric.Accuracy()
        y = nd.where(nd.arange(batch) % 2, net(x).argmax(axis=1), nd.zeros(batch))  # so that half are right
        scores = net(x)
        accuracy.update([y], [scores])
        in_top_five = (scores.topk(k=5) == y.expand_dims(1)).sum(axis=1)
        return [cross_entropy(scores, y).mean().asscalar(), accuracy.get()[1], in_top_five.mean().asscalar()]

    return Program([], step)
