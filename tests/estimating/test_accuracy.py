"""Estimates against the allocator's true peak, on the quickest of the benchmark's nets."""

import mxnet as mx
import pytest
from mxnet.gluon import nn

import autofit
from benchmarks import estimates
from tests.support import memcap
from tests.support.isolation import isolated


@pytest.mark.parametrize("name", ["U-Net", "word model, plain Block"])
@pytest.mark.sampled(1)
def test_training_and_the_largest_batch(name):
    case = estimates.NETS[name]
    truth = isolated(estimates.true_peak, name, case.rows)
    (measured, largest), (from_shapes, _) = (
        isolated(estimates.estimated, name, method, truth) for method in ("measured", "shapes")
    )
    assert measured == pytest.approx(truth, rel=0.05) and from_shapes == pytest.approx(truth, rel=0.1)
    assert largest >= 0.9 * case.rows and isolated(estimates.true_peak, name, largest, cap=truth)


@pytest.mark.parametrize(
    ("name", "options"), [("resnet18_v1", {"training": False}), ("resnet18_v1", {"recompute": True})]
)
@pytest.mark.sampled(1)
def test_inference_and_recomputation(name, options):
    truth = isolated(estimates.true_peak, name, estimates.NETS[name].rows, **options)
    assert isolated(estimates.estimated, name, "measured", truth, **options)[0] == pytest.approx(truth, rel=0.05)


def _peak_in_updates(optimizer):
    net = nn.Dense(2000, in_units=2000)
    expected = autofit.estimate(net, (1, 2000), optimizer=optimizer, method="shapes").peak_bytes(1)
    net.initialize()
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer)
    for _ in range(2):
        with mx.autograd.record():
            out = net(mx.nd.ones((1, 2000)))
        out.backward()
        trainer.step(1)
        mx.nd.waitall()
    return expected, memcap.peak()


def test_an_optimizers_temporaries_are_counted():
    expected, truth = isolated(_peak_in_updates, "adagrad")
    assert expected == pytest.approx(truth, rel=0.05)
