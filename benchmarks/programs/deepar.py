"""DeepAR in GluonTS's manner: unrolled LSTM cells, and a net that returns its own Student-t loss."""

from __future__ import annotations

import math
from typing import Any

from mxnet import autograd, gluon
from mxnet.gluon import nn, rnn

from tests.support.nets import labels, numbers

from .common import Program, ready

STEPS, LAGS, CELLS, SERIES = 12, (1, 2, 3, 7, 14), 40, 300
HISTORY = STEPS + max(LAGS)


class DeepAr(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Embedding(SERIES, 8), nn.Dense(3, flatten=False)
        self.cells = rnn.HybridSequentialRNNCell()
        self.cells.add(rnn.LSTMCell(CELLS))
        self.cells.add(rnn.ResidualCell(rnn.LSTMCell(CELLS)))

    def hybrid_forward(self, F: Any, series: Any, dates: Any, values: Any, observed: Any) -> Any:
        level = (values.abs() * observed).sum(axis=1, keepdims=True) / F.maximum(observed.sum(1, keepdims=True), 1)
        scaled = F.broadcast_div(values, level)
        lagged = F.stack(*(scaled.slice_axis(axis=1, begin=-STEPS - lag, end=-lag) for lag in LAGS), axis=2)
        static = F.concat(self.embed(series), level.log()).expand_dims(1).repeat(STEPS, axis=1)
        hidden, _ = self.cells.unroll(STEPS, F.concat(lagged, dates, static, dim=2), merge_outputs=True)
        mean, spread, freedom = self.project(hidden).split(3, axis=2, squeeze_axis=True)
        spread, freedom = F.Activation(spread, "softrelu"), 2 + F.Activation(freedom, "softrelu")
        target, weights = (each.slice_axis(axis=1, begin=-STEPS, end=None) for each in (scaled, observed))
        constant = F.gammaln((freedom + 1) / 2) - F.gammaln(freedom / 2) - F.log(math.pi * freedom) / 2 - spread.log()
        losses = (freedom + 1) / 2 * F.log1p(((target - mean) / spread).square() / freedom) - constant
        return (losses * weights).sum(axis=1) / F.maximum(weights.sum(axis=1), 1), losses


def forecast(scale: int) -> Program:
    batch, net = 1280 * scale, ready(DeepAr())
    net.hybridize(static_alloc=True, static_shape=True)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-3, "wd": 1e-8, "clip_gradient": 10})

    def step(number: int) -> list[float]:
        series, dates = labels(SERIES, batch, seed=number), numbers(batch, STEPS, 4, seed=number)
        values, observed = numbers(batch, HISTORY, seed=number).exp(), labels(10, batch, HISTORY, seed=number) > 0
        with autograd.record():
            loss, _ = net(series, dates, values, observed)
        loss.backward()
        trainer.step(batch)
        return [loss.asnumpy().mean()]

    return Program([net], step)
