"""Tiny models of each family. Each takes a `Script`, and gives logits for ROWS rows with their labels."""

from mxnet import gluon, nd
from mxnet.gluon import nn

from tests.support.differential import CLASSES, ROWS, deep_mlp
from tests.support.nets import labels, numbers, stack

TIME, WORDS, UNITS, HEADS = 6, 23, 8, 2


def mlp(s):
    return s.trained(deep_mlp)(s.x), s.y


def convolutional(live):
    def layers(width):
        return nn.Conv2D(width, 3, padding=1), nn.BatchNorm(use_global_stats=not live), nn.Activation("tanh")

    return stack(*layers(7), nn.MaxPool2D(), *layers(8), *layers(9), nn.GlobalAvgPool2D(), nn.Dense(CLASSES))


def frozen_batchnorm(s):
    return s.trained(lambda: convolutional(False))(numbers(ROWS, 3, 6, 6, seed=s.number)), s.y


def live_batchnorm(s):
    return s.trained(lambda: convolutional(True))(numbers(ROWS, 3, 6, 6, seed=s.number)), s.y


class WordModel(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.encoder, self.rnn = nn.Embedding(WORDS, UNITS), gluon.rnn.LSTM(UNITS, 2, input_size=UNITS)
        self.decoder = nn.Dense(WORDS, in_units=UNITS, params=self.encoder.params)

    def hybrid_forward(self, F, words, state):
        out, state = self.rnn(self.encoder(words), state)
        return self.decoder(out.reshape((-1, UNITS))), state


def word_model(s):
    net = s.trained(lambda: WordModel())
    state = s.once(lambda: net.rnn.begin_state(ROWS, func=nd.zeros))
    out, state[:] = net(labels(WORDS, TIME, ROWS, seed=s.number), [each.detach() for each in state])
    return out, labels(WORDS, TIME, ROWS, seed=9).reshape(-1)


class Transformer(gluon.HybridBlock):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.embedding = layout, nn.Embedding(WORDS, UNITS)
        self.positions = self.params.get("positions", shape=(TIME, UNITS))
        self.projection, self.mix = nn.Dense(3 * UNITS, flatten=False), nn.Dense(UNITS, flatten=False)
        self.feed = stack(nn.LayerNorm(), nn.Dense(11, flatten=False), nn.GELU(), nn.Dense(UNITS, flatten=False))
        self.decoder = stack(nn.LayerNorm(), nn.Dense(WORDS, flatten=False))

    def attend(self, F, x):
        is_time_major = self.layout == "TN"
        heads = (each.reshape((0, 0, HEADS, -1)) for each in F.split(self.projection(x), 3, axis=2))
        order = (1, 2, 0, 3) if is_time_major else (0, 2, 1, 3)
        query, key, value = (each.transpose(order).reshape((-3, 0, 0)) for each in heads)
        weights = F.softmax(F.batch_dot(query, key, transpose_b=True) / 2)
        out = F.batch_dot(weights, value).reshape((-4, -1, HEADS, 0, 0))
        return self.mix(out.transpose((2, 0, 1, 3) if is_time_major else (0, 2, 1, 3)).reshape((0, 0, -1)))

    def hybrid_forward(self, F, words, positions):
        x = F.broadcast_add(self.embedding(words), positions.expand_dims(self.layout.index("N")))
        x = x + self.attend(F, x)
        return self.decoder(x + self.feed(x))


def transformer(s, layout):
    shape = (TIME, ROWS) if layout == "TN" else (ROWS, TIME)
    out = s.trained(lambda: Transformer(layout))(labels(WORDS, *shape, seed=s.number))
    return out.reshape((-3, 0)), labels(WORDS, *shape, seed=9).reshape(-1)


def batch_major_transformer(s):
    return transformer(s, "NT")


def time_major_transformer(s):
    return transformer(s, "TN")


class Unrolled(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.cell, self.out = gluon.rnn.GRUCell(UNITS), nn.Dense(CLASSES)

    def hybrid_forward(self, F, x, state):
        return self.out(self.cell.unroll(3, x, [state], merge_outputs=True)[0])


def unrolled_cell(s):
    return s.trained(lambda: Unrolled())(numbers(ROWS, 3, 7, seed=s.number), nd.zeros((ROWS, UNITS))), s.y


def two_towers(s):
    """Each row's class is its own partner among all rows."""
    left, right = s.trained(deep_mlp)(s.x), s.trained(lambda: deep_mlp())(numbers(ROWS, 7, seed=s.number))
    return nd.dot(nd.L2Normalization(left), nd.L2Normalization(right).T) * 2, nd.arange(ROWS)
