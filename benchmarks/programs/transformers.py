"""GluonNLP's BERT, and a GPT-2, which its package lacks. The loop has a mean loss, global clipping and `update`."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.nets import cross_entropy, labels, stack, trained

from .common import Program, ready

WIDTH, HEADS, LAYERS, LENGTH, WORDS, MASKED = 32, 4, 2, 64, 4000, 10
INIT = mx.init.Normal(0.05)


def dense(units: int) -> nn.Dense:
    return nn.Dense(units, flatten=False)


def feed_forward() -> nn.HybridSequential:
    return stack(dense(4 * WIDTH), nn.GELU(), dense(WIDTH))


def clipped_update(net: gluon.Block, trainer: gluon.Trainer) -> float:
    trainer.allreduce_grads()
    norm = gluon.utils.clip_global_norm([param.grad() for param in trained(net)], 1)
    trainer.update(1)
    return norm


def adam(net: gluon.Block) -> gluon.Trainer:
    settings = {"learning_rate": 1e-4, "epsilon": 1e-6}
    return gluon.Trainer(net.collect_params(), "adam", settings, update_on_kvstore=False)


def bert(**heads: bool) -> gluon.HybridBlock:
    import gluonnlp as nlp

    sizes = {"units": WIDTH, "hidden_size": 4 * WIDTH, "max_length": LENGTH, "num_heads": HEADS, "num_layers": LAYERS}
    encoder = nlp.model.BERTEncoder(**sizes, dropout=0.0)
    return nlp.model.BERTModel(encoder, WORDS, 2, units=WIDTH, embed_size=WIDTH, **heads)


class BertForPretraining(nn.HybridBlock):
    """As in GluonNLP's pre-training script, which its package lacks: the net takes the labels, and gives the losses."""

    def __init__(self) -> None:
        super().__init__()
        self.bert, self.loss = bert(), gluon.loss.SoftmaxCELoss()

    def hybrid_forward(
        self, F: Any, words: Any, segments: Any, lengths: Any, places: Any, hidden: Any, counts: Any, follows: Any
    ) -> Any:
        _, _, classified, decoded = self.bert(words, segments, lengths, places)
        of_words = self.loss(decoded.reshape((-1, WORDS)), hidden.reshape(-1), counts.reshape((-1, 1))).sum()
        return classified, decoded, of_words / (counts.sum() + 1e-8), self.loss(classified, follows).mean()


def sentences(batch: int, seed: int) -> tuple[nd.NDArray, ...]:
    lengths = labels(LENGTH // 2, batch, seed=seed) + LENGTH // 2
    return labels(WORDS, batch, LENGTH, seed=seed), labels(2, batch, LENGTH, seed=seed), lengths


def fine_tune_bert(scale: int) -> Program:
    import gluonnlp as nlp

    net = ready(nlp.model.BERTClassifier(bert(use_decoder=False, use_classifier=False), 3, dropout=0.0), INIT)
    batch, accuracy = 96 * scale, mx.metric.Accuracy()
    trainer = adam(net)

    def step(number: int) -> list[float]:
        inputs, y = sentences(batch, number), labels(3, batch, seed=number)
        with autograd.record():
            out = net(*inputs)
            loss = cross_entropy(out, y).mean()
        loss.backward()
        norm = clipped_update(net, trainer)
        accuracy.update([y], [out])
        return [loss.asscalar(), norm, accuracy.get()[1]]

    return Program([net], step)


def pre_train_bert(scale: int) -> Program:
    batch, net = 64 * scale, ready(BertForPretraining(), INIT)
    trainer = adam(net)

    def step(number: int) -> list[float]:
        inputs, places = sentences(batch, number), labels(LENGTH // 2, batch, MASKED, seed=number)
        hidden, follows = labels(WORDS, batch, MASKED, seed=number), labels(2, batch, seed=number)
        counts = labels(6, batch, MASKED, seed=number) > 0
        with autograd.record():
            *_, of_words, of_order = net(*inputs, places, hidden, counts, follows)
            loss = of_words + of_order
        loss.backward()
        norm = clipped_update(net, trainer)
        return [of_words.asscalar(), of_order.asscalar(), norm]

    return Program([net], step)


class GptLayer(nn.Block):
    """Imperative, with the batch's size written into its reshapes."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.project, self.feed_forward = dense(3 * WIDTH), dense(WIDTH), feed_forward()
        self.first_norm, self.second_norm = nn.LayerNorm(), nn.LayerNorm()

    def forward(self, x: nd.NDArray) -> nd.NDArray:
        batch, length, _ = x.shape
        query, key, value = (
            each.reshape(batch, length, HEADS, -1).swapaxes(1, 2).reshape(batch * HEADS, length, -1)
            for each in self.qkv(self.first_norm(x)).split(3, axis=2)
        )
        scores = nd.batch_dot(query, key, transpose_b=True) / (WIDTH / HEADS) ** 0.5
        is_past = nd.array(np.tri(length)).expand_dims(0).broadcast_axes(axis=0, size=batch * HEADS)
        mixed = nd.batch_dot(nd.where(is_past, scores, -1e9 * nd.ones_like(scores)).softmax(), value)
        x = x + self.project(mixed.reshape(batch, HEADS, length, -1).swapaxes(1, 2).reshape(batch, length, WIDTH))
        return x + self.feed_forward(self.second_norm(x))


class Gpt2(nn.Block):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential()
        self.layers.add(*(GptLayer() for _ in range(LAYERS)), nn.LayerNorm())
        self.decode = nn.Dense(WORDS, in_units=WIDTH, use_bias=False, flatten=False, params=self.words.params)

    def forward(self, words: nd.NDArray) -> nd.NDArray:
        places = nd.arange(words.shape[1]).expand_dims(0).broadcast_like(words)
        return self.decode(self.layers(self.words(words) + self.positions(places)))


def train_gpt2(scale: int) -> Program:
    batch, net = 24 * scale, Gpt2()
    net.initialize(INIT)
    trainer = adam(net)

    def step(number: int) -> list[float]:
        text = labels(WORDS, batch, LENGTH + 1, seed=number)
        with autograd.record():
            loss = cross_entropy(net(text[:, :-1]), text[:, 1:]).mean()
        loss.backward()
        norm = clipped_update(net, trainer)
        return [loss.asscalar(), norm]

    return Program([net], step)
