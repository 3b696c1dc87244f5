"""Narrow BERT and GPT-2, in GluonNLP's kind of loop: a mean loss, clipping by the global norm, and `update`."""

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


class BertLayer(nn.HybridBlock):
    """Time comes first, as MXNet's fused attention operators want it."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.project, self.feed_forward = dense(3 * WIDTH), dense(WIDTH), feed_forward()
        self.first_norm, self.second_norm = nn.LayerNorm(), nn.LayerNorm()

    def hybrid_forward(self, F: Any, x: Any, lengths: Any) -> Any:
        qkv = self.qkv(x)
        scores = F.contrib.interleaved_matmul_selfatt_qk(qkv, heads=HEADS)
        weights = F.softmax(scores, lengths, use_length=True)
        x = self.first_norm(x + self.project(F.contrib.interleaved_matmul_selfatt_valatt(qkv, weights, heads=HEADS)))
        return self.second_norm(x + self.feed_forward(x))


class Bert(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.segments, self.norm = nn.Embedding(WORDS, WIDTH), nn.Embedding(2, WIDTH), nn.LayerNorm()
        self.positions = self.params.get("position_weight", shape=(LENGTH, 1, WIDTH))
        self.layers, self.pool = stack(*(BertLayer() for _ in range(LAYERS))), nn.Dense(WIDTH, "tanh")

    def hybrid_forward(self, F: Any, words: Any, segments: Any, lengths: Any, positions: Any) -> Any:
        x = self.norm(F.broadcast_add((self.words(words) + self.segments(segments)).swapaxes(0, 1), positions))
        lengths = F.broadcast_axes(lengths.reshape((-1, 1, 1)), axis=(1, 2), size=(HEADS, LENGTH))
        lengths = lengths.reshape((-3, 0)).astype("int32")
        for layer in self.layers:
            x = layer(x, lengths)
        x = x.swapaxes(0, 1)
        return x, self.pool(x.slice_axis(axis=1, begin=0, end=1))


class BertClassifier(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.bert, self.classify = Bert(), nn.Dense(3)

    def hybrid_forward(self, F: Any, words: Any, segments: Any, lengths: Any) -> Any:
        return self.classify(self.bert(words, segments, lengths)[1])


class BertForPretraining(nn.HybridBlock):
    """Gathers the masked positions by (row, position), and decodes them with the embedding's own weight."""

    def __init__(self) -> None:
        super().__init__()
        self.bert, self.follows = Bert(), nn.Dense(2)
        self.transform = stack(dense(WIDTH), nn.GELU(), nn.LayerNorm())
        self.decode = nn.Dense(WORDS, in_units=WIDTH, flatten=False, params=self.bert.words.params)

    def hybrid_forward(self, F: Any, words: Any, segments: Any, lengths: Any, places: Any) -> Any:
        sequence, pooled = self.bert(words, segments, lengths)
        places = places.reshape((1, -1))
        rows = F.floor(F.contrib.arange_like(places) / MASKED)
        chosen = F.gather_nd(sequence, F.concat(rows, places, dim=0)).reshape((-1, MASKED, WIDTH))
        return self.decode(self.transform(chosen)), self.follows(pooled)


def sentences(batch: int, seed: int) -> tuple[nd.NDArray, ...]:
    lengths = labels(LENGTH // 2, batch, seed=seed) + LENGTH // 2
    return labels(WORDS, batch, LENGTH, seed=seed), labels(2, batch, LENGTH, seed=seed), lengths


def fine_tune_bert(scale: int) -> Program:
    batch, net, accuracy = 96 * scale, ready(BertClassifier(), INIT), mx.metric.Accuracy()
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
        hidden, follows = labels(WORDS, batch * MASKED, seed=number), labels(2, batch, seed=number)
        counts = labels(6, batch * MASKED, 1, seed=number) > 0
        with autograd.record():
            decoded, classified = net(*inputs, places)
            of_words = cross_entropy(decoded.reshape((-1, WORDS)), hidden, counts).sum() / (counts.sum() + 1e-8)
            of_order = cross_entropy(classified, follows).mean()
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
