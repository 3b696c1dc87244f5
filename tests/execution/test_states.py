"""Optimizer state that is offloaded: the weights, and the files of states, are plain Gluon's."""

import mxnet as mx
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.sizes import MIB
from benchmarks.programs.measuring import UNPOOLED, Gauge
from tests.support import nets
from tests.support.card import on_card
from tests.support.isolation import isolated

LAYERS, WIDTH = 12, 1024  # 4 MiB each
WEIGHTS = LAYERS * 4 * MIB


class Smoothed(mx.optimizer.Optimizer):
    """A user's own, with nested state and temporaries."""

    def create_state(self, index, weight):
        return nd.zeros_like(weight), [nd.ones_like(weight), None]

    def update(self, index, weight, grad, state):
        self._update_count(index)
        mean, (scale, _) = state
        mean[:] = 0.5 * mean + grad * self.rescale_grad
        scale *= 0.5
        weight -= self._get_lr(index) * mean * scale


OPTIMIZERS = {
    "adam": lambda: mx.optimizer.Adam(1e-3, epsilon=1e-3),
    "momentum": lambda: mx.optimizer.SGD(0.9, learning_rate=0.1),
    "own": lambda: Smoothed(learning_rate=0.1),
    "multi_precision": lambda: mx.optimizer.SGD(0.9, learning_rate=0.1, multi_precision=True),
}


def train(name, limit, is_on_card, load=None, save=None):
    """Two steps. Gives the peak, and how far the weights have moved."""
    with mx.gpu() if is_on_card else mx.cpu():
        gauge, dtype = Gauge(is_on_card), "float16" if name == "multi_precision" else "float32"
        net = nets.stack(*(nn.Dense(WIDTH, "tanh", False, in_units=WIDTH, dtype=dtype) for _ in range(LAYERS)))
        nets.ready(lambda: net, "hybrid")
        before, optimizer = nets.weights(net).astype(float), OPTIMIZERS[name]()
        params = net.collect_params()
        trainer = autofit.Trainer(net, optimizer, memory_limit=limit) if limit else gluon.Trainer(params, optimizer)
        if load:
            trainer.load_states(load)
        for _ in range(2):
            nets.backward(net, nets.numbers(8, WIDTH).astype(dtype), nets.labels(WIDTH, 8).astype(dtype))
            trainer.step(8)
        nd.waitall()
        peak = gauge.peak
        if save:
            trainer.save_states(save)
        return peak, nets.weights(net) - before


def run(name, limit, is_on_card, **files):
    if is_on_card:
        return on_card(train, name, limit, True, env=UNPOOLED, **files)
    return isolated(train, name, limit, False, **files)


@pytest.mark.parametrize(
    "name, share, is_on_card",
    [("adam", 2.7, False), ("momentum", 2.7, True), ("own", 2.9, False), ("multi_precision", 1.7, True)],
)
@pytest.mark.sampled(2)
def test_it_keeps_the_limit_and_its_files_go_both_ways(name, share, is_on_card, tmp_path):
    limit, (plain_file, own_file) = int(share * WEIGHTS), (str(tmp_path / each) for each in ("plain", "own"))
    plain_peak, want = run(name, None, is_on_card, save=plain_file)
    peak, got = run(name, limit, is_on_card, save=own_file)
    assert peak <= limit < plain_peak and nets.error(got, want) < 1e-4
    _, resumed = run(name, None, is_on_card, load=own_file)
    _, got = run(name, limit, is_on_card, load=plain_file)
    assert nets.error(got, resumed) < 1e-4 < 0.1 < nets.error(resumed, want)
