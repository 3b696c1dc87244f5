"""The models of `models.py` as they are written under `npx.set_np()`, with that interface's own operators."""

from mxnet import gluon, np

from tests.support import models, nets
from tests.support.differential import ROWS, deep_mlp
from tests.support.models import HEADS, TIME, UNITS, WORDS, convolutional

mlp = models.mlp


def numbers(*shape, seed=0):
    return nets.numbers(*shape, seed=seed).as_np_ndarray()


def words(*shape, seed=0):
    return nets.labels(WORDS, *shape, seed=seed).as_np_ndarray()


def frozen_batchnorm(s):
    return s.trained(lambda: convolutional(False))(numbers(ROWS, 3, 6, 6, seed=s.number)), s.y


def live_batchnorm(s):
    return s.trained(lambda: convolutional(True))(numbers(ROWS, 3, 6, 6, seed=s.number)), s.y


def word_model(s):
    net = s.trained(lambda: models.WordModel())
    state = s.once(lambda: [np.zeros((2, ROWS, UNITS)) for _ in range(2)])
    out, state[:] = net(words(TIME, ROWS, seed=s.number), [each.detach() for each in state])
    return out, words(TIME, ROWS, seed=9).reshape(-1)


class Transformer(models.Transformer):
    def attend(self, F, x):
        query, key, value = (F.npx.reshape(each, (-2, -2, HEADS, -1)) for each in F.np.split(self.projection(x), 3, 2))
        queries, keys = ("qn", "kn") if self.layout == "TN" else ("nq", "nk")
        weights = F.npx.softmax(F.np.einsum(f"{queries}hd,{keys}hd->nhqk", query, key) / 2)
        return self.mix(F.npx.reshape(F.np.einsum(f"nhqk,{keys}hd->{queries}hd", weights, value), (-2, -2, -1)))

    def hybrid_forward(self, F, words, positions):
        x = self.embedding(words) + F.np.expand_dims(positions, self.layout.index("N"))
        x = x + self.attend(F, x / F.np.sqrt(1 + F.np.mean(x**2, axis=2, keepdims=True)))
        return self.decoder(x + self.feed(x))


def transformer(s, layout):
    shape = (TIME, ROWS) if layout == "TN" else (ROWS, TIME)
    out = s.trained(lambda: Transformer(layout))(words(*shape, seed=s.number))
    return out.reshape(-1, WORDS), words(*shape, seed=9).reshape(-1)


def batch_major_transformer(s):
    return transformer(s, "NT")


def time_major_transformer(s):
    return transformer(s, "TN")


class Unrolled(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.out = gluon.nn.Dense(UNITS, flatten=False), gluon.nn.Dense(4)
        self.recurrent = self.params.get("recurrent", shape=(UNITS, UNITS))

    def hybrid_forward(self, F, x, state, recurrent):
        states = [state := F.np.tanh(F.np.dot(state, recurrent) + each.squeeze(1)) for each in self.steps(F, x)]
        return self.out(F.np.concatenate([F.np.stack(states, 1).mean(axis=1), state], 1))

    def steps(self, F, x):
        return F.np.split(self.first(x), 3, 1)


def unrolled_cell(s):
    return s.trained(lambda: Unrolled())(numbers(ROWS, 3, 7, seed=s.number), np.zeros((ROWS, UNITS))), s.y


def two_towers(s):
    towers = s.trained(deep_mlp)(s.x), s.trained(lambda: deep_mlp())(numbers(ROWS, 7, seed=s.number))
    left, right = (each / np.sqrt((each**2).sum(axis=1, keepdims=True)) for each in towers)
    return np.dot(left, right.T) * 2, np.arange(ROWS)
