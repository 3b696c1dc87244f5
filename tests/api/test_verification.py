"""`autofit.verify`."""

import logging
import random
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit
from autofit import session
from autofit.execution.gradients import ParameterSums
from tests.execution.test_check import FAULTY, WORDS, Scaled
from tests.support import ran
from tests.support.nets import (
    MODES,
    backward,
    conv,
    cross_entropy,
    gradient,
    labels,
    numbers,
    ready,
    small_mlp,
    stack,
    weights,
)


def name_of(net):
    (name,) = net.collect_params()
    return name


@pytest.mark.parametrize("fault", FAULTY)
def test_verify_reports_the_fault(fault):
    net = ready(FAULTY[fault])
    report = autofit.verify(net, WORDS, loss=lambda out: (out - 0.5) ** 2)
    assert not report and report.split_problem is None
    assert [(row.name, row.ok) for row in report] == [(name_of(net), False)]
    assert name_of(net) in str(report)


def test_verify_passes_a_healthy_net_and_leaves_it_uninitialised():
    net = ready(small_mlp, "hybrid")
    report = autofit.verify(net, numbers(5, 6), labels(4, 5), loss=gluon.loss.SoftmaxCrossEntropyLoss())
    assert report and [row.name for row in report] == list(net.collect_params())
    assert all(row.status == "sound" and max(row.add_error, row.split_error) < 1e-5 for row in report)
    assert net(numbers(2, 9)).shape == (2, 4)


class Wrapped(gluon.Block):
    def __init__(self, function):
        super().__init__()
        self.dense, self.function = nn.Dense(4), function

    def forward(self, x):
        return self.function(self.dense(x))


COUPLED = {
    "centred": lambda h: h - h.mean(axis=0, keepdims=True),
    "similarities": lambda h: nd.dot(h, h.T),
    "divided by the rows": lambda h: h / len(h),
    "largest": lambda h: h.max(axis=0),
    "in the gradient alone": lambda h: h + (h.mean(axis=0) - h.mean(axis=0).detach()),
    "softmax over the rows": lambda h: h.softmax(axis=0),
}


@pytest.mark.parametrize("coupling", COUPLED)
def test_coupled_rows_run_whole_between_stages_and_are_exact(coupling):
    with ran.shapes() as seen:
        report = autofit.verify(ready(lambda: Wrapped(COUPLED[coupling])), numbers(8, 6))
    assert report.split_problem is None and report.rows[0].split_error < 1e-5
    assert {4, 8} <= {shapes[0][0] for name, shapes in seen if name == "FullyConnected"}


def test_live_batchnorm_is_a_problem():
    report = autofit.verify(ready(lambda: conv(live=True)), numbers(4, 3, 8, 8), labels(10, 4), loss=cross_entropy)
    assert not report and "live BatchNorm" in str(report) and report.rows[0].split_error > 1e-2


def test_a_net_in_which_nothing_splits_is_a_problem():
    net = ready(lambda: Scaled(lambda F, w: w))
    net.hybrid_forward = lambda F, x, w: F.linalg.trmm(F.linalg.potrf(x), w)
    report = autofit.verify(net, nd.eye(4))
    assert "must run whole" in report.split_problem and report.rows[0].split_error is None


def test_parts_that_give_another_gradient_are_a_problem():
    def forgetting(sums):
        sums.has_begun = False
        begin(sums)

    begin = ParameterSums.begin
    with mock.patch.object(ParameterSums, "begin", forgetting):
        report = autofit.verify(ready(small_mlp), numbers(6, 5))
    assert "differs" in report.split_problem and report.rows[0].split_error > 0.1


def test_time_major_rows_and_an_unused_layer():
    net = ready(lambda: rnn.LSTM(4, input_size=5))
    net.spare = nn.Dense(2)
    net.spare.initialize()
    report = autofit.verify(net, numbers(3, 6, 5), batch_axis=1)
    assert report and [row.status for row in report][-2:] == ["unused"] * 2
    assert all(row.split_error < 1e-5 for row in report.rows[:-2])


def test_dropout_has_one_mask_and_the_python_runs_once():
    net, calls = ready(lambda: stack(nn.Dense(30), nn.Dropout(0.5), nn.Dense(3))), []
    net[0].register_forward_hook(lambda *_: calls.append(1))
    report = autofit.verify(net, numbers(6, 5))
    assert report and len(calls) == 1 and max(row.split_error for row in report) < 1e-5


@pytest.mark.parametrize("mode", MODES)
def test_the_net_the_loss_and_the_random_streams_stay_as_they_were(mode):
    def state(verifies):
        net = ready(lambda: stack(conv(live=True), nn.Dropout(0.5)), mode)
        head, x, y = ready(lambda: nn.Dense(3, in_units=10)), numbers(4, 3, 8, 8), labels(10, 4)
        np.random.seed(1), random.seed(1), x.attach_grad()
        backward(net, x, y)
        mx.nd.waitall()  # a static graph does not tell the engine that backward writes the statistics
        if verifies:
            autofit.verify(net, x, loss=lambda out: head(out) * np.random.rand() * random.random())
        draws = [mx.nd.random.normal(shape=3).asnumpy(), np.random.rand(3), [random.random()]]
        return np.concatenate([weights(net), gradient(net, head), x.grad.asnumpy().ravel(), *draws])

    assert np.array_equal(state(True), state(False))
    assert session.running() is None


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}])
def test_a_trainer_notices_nothing_even_in_the_middle_of_a_step(options, caplog):
    def trained(verifies):
        net, x, y = ready(small_mlp), numbers(7, 5), labels(4, 7)
        caplog.clear()
        with autofit.Trainer(net, "sgd", **options) as trainer, caplog.at_level(logging.INFO, "autofit"):
            for _ in range(2):
                with autograd.record():
                    loss = cross_entropy(net(x), y)
                assert not verifies or autofit.verify(net, x[:6], y[:6], loss=cross_entropy)
                loss.backward()
                trainer.step(7)
        return weights(net).tolist(), trainer.plan.sizes, len(caplog.records)

    assert trained(True) == trained(False)


@pytest.mark.parametrize("inputs", [(), ([1, 2],), (WORDS,)], ids=["nothing", "no array", "labels alone"])
def test_inputs_that_are_no_batch(inputs):
    with pytest.raises(autofit.UsageError, match="a few rows"):
        autofit.verify(ready(small_mlp), *inputs, loss=cross_entropy)
