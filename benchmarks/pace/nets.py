"""The nets that no model zoo has. The targets were set for exactly these operators."""

import itertools

from mxnet.gluon import nn, rnn

from tests.support.nets import stack


class WordModel(nn.Block):
    """From words (T, B) to logits (T * B, vocabulary). Like most word models, it is not hybridizable as a whole."""

    def __init__(self, vocabulary, width, dropout, layers=2):
        super().__init__()
        self.embed, self.drop = nn.Embedding(vocabulary, width), nn.Dropout(dropout)
        self.lstm = rnn.LSTM(width, layers, dropout=dropout, input_size=width)
        self.decode = nn.Dense(vocabulary, in_units=width)

    def forward(self, words):
        return self.decode(self.drop(self.lstm(self.drop(self.embed(words)))).reshape((-3, 0)))


class TransformerLayer(nn.HybridBlock):
    """It is time-major, and its attention uses plain products, because the clock counts none in the fused operators."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, (width / heads) ** 0.5
        self.project, self.mix = nn.Dense(3 * width, flatten=False), nn.Dense(width, flatten=False)
        self.up, self.down = nn.Dense(4 * width, "relu", flatten=False), nn.Dense(width, flatten=False)
        self.first, self.second = nn.LayerNorm(), nn.LayerNorm()

    def hybrid_forward(self, F, x):
        heads = (each.reshape((0, 0, self.heads, -1)) for each in F.split(self.project(x), 3, axis=2))
        query, key, value = (each.reshape((0, -3, 0)).swapaxes(0, 1) for each in heads)
        weights = F.softmax(F.batch_dot(query, key, transpose_b=True) / self.scale)
        found = F.batch_dot(weights, value).swapaxes(0, 1).reshape((0, -4, -1, self.heads, 0)).reshape((0, 0, -3))
        x = self.first(x + self.mix(found))
        return self.second(x + self.down(self.up(x)))


def transformer(vocabulary, width, layers, heads):
    """From words (T, B) to two logits for each of them."""
    encoder = (TransformerLayer(width, heads) for _ in range(layers))
    return stack(nn.Embedding(vocabulary, width), *encoder, nn.Dense(2, flatten=False))


class UNet(nn.HybridBlock):
    """For pictures or volumes, with three classes."""

    def __init__(self, width, depth, norm, dims=2):
        super().__init__()
        conv, pool, up = (getattr(nn, name.format(dims)) for name in ("Conv{}D", "MaxPool{}D", "Conv{}DTranspose"))

        def twice(level):
            layers = (
                (conv(width << level, 3, padding=1, use_bias=False), norm(), nn.Activation("relu")) for _ in range(2)
            )
            return stack(*itertools.chain(*layers))

        self.downs, self.pool, self.last = stack(*map(twice, range(depth + 1))), pool(), conv(3, 1)
        self.ups = stack(*(up(width << level, 2, 2) for level in reversed(range(depth))))
        self.joins = stack(*map(twice, reversed(range(depth))))

    def hybrid_forward(self, F, x):
        skips = []
        for down in self.downs:
            skips.append(x := down(self.pool(x) if skips else x))
        for up, join, skip in zip(self.ups, self.joins, skips[-2::-1]):
            x = join(F.concat(skip, up(x)))
        return self.last(x)
