"""GluonTS's DeepAR: unrolled LSTM cells in a net that returns its own Student-t loss."""

from __future__ import annotations

from mxnet import autograd, gluon, nd

from tests.support.nets import labels, numbers

from .common import Program, ready

CONTEXT, AHEAD, LAGS, SERIES = 8, 4, [1, 2, 3, 7, 14], 300
HISTORY = CONTEXT + max(LAGS)


def forecast(scale: int) -> Program:
    from gluonts.mx.distribution import StudentTOutput
    from gluonts.mx.model.deepar._network import DeepARTrainingNetwork

    net = DeepARTrainingNetwork(
        num_layers=2,
        num_cells=40,
        cell_type="lstm",
        history_length=HISTORY,
        context_length=CONTEXT,
        prediction_length=AHEAD,
        distr_output=StudentTOutput(),
        dropout_rate=0.0,
        cardinality=[SERIES],
        embedding_dimension=[8],
        lags_seq=LAGS,
    )
    batch = 1280 * scale
    ready(net).hybridize(static_alloc=True, static_shape=True)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-3, "wd": 1e-8, "clip_gradient": 10})

    def window(length: int, seed: int) -> tuple[nd.NDArray, ...]:
        """Features of the dates, the values, and which of those were observed."""
        observed = labels(10, batch, length, seed=seed) > 0
        return numbers(batch, length, 4, seed=seed), numbers(batch, length, seed=seed + 1).exp(), observed

    def step(number: int) -> list[float]:
        static = labels(SERIES, batch, 1, seed=number), nd.zeros((batch, 1))
        past, future = window(HISTORY, number), window(AHEAD, number + 100)
        with autograd.record():
            loss, _ = net(*static, *past, nd.zeros((batch, HISTORY)), *future)
        loss.backward()
        trainer.step(batch)
        return [loss.asnumpy().mean()]

    return Program([net], step)
