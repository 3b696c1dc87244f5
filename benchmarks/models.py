"""The nets on which speed is measured, each with a batch and its loss."""

from typing import Callable, NamedTuple

from mxnet import gluon
from mxnet.gluon import nn, rnn

from tests.support.nets import cross_entropy, labels, numbers, ready, stack


class Model(NamedTuple):
    net: gluon.Block
    x: object
    y: object
    loss: Callable = cross_entropy


def resnet18(times=1, mode="hybrid"):
    net = ready(lambda: gluon.model_zoo.vision.resnet18_v1(classes=10, thumbnail=True), mode)
    return Model(net, numbers(16 * times, 3, 32, 32), labels(10, 16 * times))


def word_model(times=1, mode="hybrid"):
    def build():
        return stack(nn.Embedding(5000, 200), rnn.LSTM(200, 2, "NTC", dropout=0.2), nn.Dense(5000, flatten=False))

    return Model(ready(build, mode), labels(5000, 32 * times, 35), labels(5000, 32 * times, 35, seed=1))


def mlp(times=1, mode="hybrid"):
    net = ready(lambda: stack(nn.Dense(512, "relu"), nn.Dense(512, "relu"), nn.Dense(10)), mode)
    return Model(net, numbers(4096 * times, 128), labels(10, 4096 * times))


def tiny_mlp(times=1, mode="hybrid"):
    net = ready(lambda: stack(nn.Dense(256, "relu"), nn.Dense(128, "relu"), nn.Dense(10)), mode)
    return Model(net, numbers(64 * times, 784), labels(10, 64 * times))


class EncoderLayer(gluon.HybridBlock):
    UNITS, HEADS = 128, 4

    def __init__(self):
        super().__init__()
        self.project = stack(nn.LayerNorm(), nn.Dense(3 * self.UNITS, flatten=False))
        self.mix = nn.Dense(self.UNITS, flatten=False)
        widths = (nn.Dense(4 * self.UNITS, "relu", flatten=False), nn.Dense(self.UNITS, flatten=False))
        self.feed = stack(nn.LayerNorm(), *widths)

    def hybrid_forward(self, F, x):
        heads = (each.reshape((0, 0, self.HEADS, -1)) for each in F.split(self.project(x), 3, axis=2))
        query, key, value = (each.transpose((0, 2, 1, 3)).reshape((-3, 0, 0)) for each in heads)
        weights = F.softmax(F.batch_dot(query, key, transpose_b=True) / (self.UNITS / self.HEADS) ** 0.5)
        found = F.batch_dot(weights, value).reshape((-4, -1, self.HEADS, 0, 0))
        x = x + self.mix(found.transpose((0, 2, 1, 3)).reshape((0, 0, -1)))
        return x + self.feed(x)


def transformer(times=1, mode="hybrid"):
    def build():
        return stack(
            nn.Embedding(1000, EncoderLayer.UNITS), EncoderLayer(), EncoderLayer(), nn.Dense(1000, flatten=False)
        )

    return Model(ready(build, mode), labels(1000, 32 * times, 64), labels(1000, 32 * times, 64, seed=1))


class Unrolled(gluon.HybridBlock):
    def __init__(self, cell, length):
        super().__init__()
        self.cell, self.length, self.decoder = cell, length, nn.Dense(10)

    def hybrid_forward(self, F, x):
        return self.decoder(self.cell.unroll(self.length, x, merge_outputs=False)[0][-1])


def unrolled_lstm(length=100, rows=256, units=256):
    net = ready(lambda: Unrolled(rnn.LSTMCell(units), length), "hybrid")
    return Model(net, numbers(rows, length, 32), labels(10, rows))


MODELS = (resnet18, word_model, mlp, transformer)
