"""Small versions of the benchmark's programs keep a limit, by the allocator's count, with plain Gluon's result."""

import functools

import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from benchmarks.programs import PROGRAMS
from benchmarks.programs.measuring import Gauge, errors, run
from tests.support import memcap, sampling
from tests.support.isolation import isolated
from tests.support.memcap import MIB
from tests.support.nets import error, labels, ready, stack

STEPS, TOLERANCE = 2, 1e-3
CASES = sampling.pairs(PROGRAMS, (4, 2))


@functools.lru_cache(maxsize=1)
def plain(name):
    return run(name, 1, STEPS)


@pytest.mark.parametrize(("name", "divisor"), CASES)
def test_a_program_keeps_its_result_in_part_of_the_memory(name, divisor):
    limit = plain(name).peak // divisor
    fitted = run(name, 1, STEPS, limit)
    assert fitted.peak <= limit
    assert {key: each for key, each in errors(fitted, plain(name)).items() if not each <= TOLERANCE} == {}
    assert not [message for message in fitted.warnings if "exceeded" in message]


ROWS, WIDTH = 250_000, 64
TABLE = ROWS * WIDTH * 4
TABLES = {
    "dense": lambda: nn.Embedding(ROWS, WIDTH),
    "sparse gradient": lambda: nn.Embedding(ROWS, WIDTH, sparse_grad=True),
    "sparse weight": lambda: gluon.contrib.nn.SparseEmbedding(ROWS, WIDTH),
}


def looked_up(kind, limit):
    """Gives the peak, and the loss of one batch at each step."""
    gauge, net, losses = Gauge(False), nn.Sequential(), []
    net.add(TABLES[kind](), stack(*(nn.Dense(units, "tanh", flatten=False) for units in (512, 512, 1))))
    ready(lambda: net)
    nd.waitall()
    memcap.reset_peak()  # Gluon holds a parameter twice while it initialises it
    net[1].collect_params().setattr("lr_mult", 0)  # so that only the table can lower the loss
    settings = "sgd", {"learning_rate": 1.0}
    trainer = (
        autofit.Trainer(net, *settings, memory_limit=limit) if limit else gluon.Trainer(net.collect_params(), *settings)
    )
    for _ in range(3):
        with autograd.record():
            loss = (net(labels(ROWS, 256, 32)) - 1).square().mean(axis=(1, 2))
        loss.backward()
        trainer.step(1)
        losses.append(loss.mean().asscalar())
    return gauge.peak, losses


def test_a_sparse_gradient_is_counted_as_sparse():
    limit = TABLE + 32 * MIB
    (peak, losses), (plain_peak, wanted) = (isolated(looked_up, "sparse gradient", each) for each in (limit, None))
    assert peak <= limit < plain_peak
    assert error(losses, wanted) < 1e-5 and wanted[-1] < 0.9 * wanted[0]
    with pytest.raises(AssertionError, match=r"DoesNotFitError: No micro-batch can help.*gradients 6\d"):
        isolated(looked_up, "dense", limit)


def test_a_row_sparse_weight_trains_within_a_limit():
    limit = 2 * TABLE + 48 * MIB  # the kvstore has a copy
    (peak, losses), (plain_peak, wanted) = (isolated(looked_up, "sparse weight", each) for each in (limit, None))
    assert peak <= limit < plain_peak
    assert error(losses, wanted) < 1e-5 and wanted[-1] < 0.9 * wanted[0]
