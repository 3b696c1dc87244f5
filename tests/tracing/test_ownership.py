"""What is the script's stays its own: its head gradients, buffers, modes and hooks, and the process's globals."""

import ctypes
import sys
import warnings
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.internals.arrays import memory_of
from autofit.stepping.fast_paths import CALM_STEPS
from autofit.stepping.planned import Planned
from tests.support import differential, nets
from tests.support.differential import CLASSES, FEATURES, PART, ROWS, deep_mlp, idiom
from tests.support.nets import cross_entropy, numbers

pytestmark = pytest.mark.filterwarnings("ignore:To keep BatchNorm exact")


def normalised():
    return deep_mlp(nn.BatchNorm(momentum=0.5))


class EachLayer(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layers = nets.stack(*(nn.Dense(FEATURES, "tanh") for _ in range(6)))

    def hybrid_forward(self, F, x):
        return [x := layer(x) for layer in self.layers]


@pytest.mark.parametrize("strategy", differential.STRATEGIES)
def test_head_gradients_are_never_written_to(strategy):
    def step(s):
        given = s.once(lambda: [numbers(ROWS, FEATURES, seed=at) for at in range(6)])
        with autograd.record():
            outs = s.trained(lambda: EachLayer())(s.x)
        autograd.backward(outs, given)
        s.step()
        s.see(*given)

    differential.compare(step, "imperative", strategy)


@idiom
def test_of_a_head_that_is_given_twice_the_last_gradient_counts(s):
    loss = s.loss()
    autograd.backward([loss, loss.as_np_ndarray().as_nd_ndarray(), loss], [numbers(ROWS, seed=at) for at in range(3)])
    s.step()


@pytest.mark.parametrize("strategy", [*differential.STRATEGIES, differential.REDONE])
@pytest.mark.parametrize(("mode", "trains"), [("imperative", False), ("hybrid", False), ("hybrid", True)])
def test_backward_in_another_mode(mode, trains, strategy):
    def step(s):
        with autograd.record(train_mode=trains or not s.number):
            loss = cross_entropy(s.trained(normalised)(s.x), s.y)
        loss.backward(train_mode=not (trains and s.number))
        s.step()

    differential.compare(step, mode, strategy)


def test_a_prediction_before_backward_in_a_repeated_step():
    def step(s):
        loss = s.loss(net := s.trained(normalised))
        predicted = net(s.x * 3 + 1) if s.number >= CALM_STEPS + 2 else loss
        s.step(loss)
        s.see(predicted)

    differential.compare(step, "imperative", "fits", steps=CALM_STEPS + 5)


@idiom
def test_a_prediction_between_a_sample_and_backward(s):
    with autograd.record():
        out = s.trained(normalised)(s.x)
        loss = cross_entropy(out + nd.random.normal_like(out.detach()), s.y)
    predicted = s.nets[0](s.x * 3 + 1)
    s.step(loss)
    s.see(predicted)


def from_numpy(values):
    array = nd.from_numpy(values)
    values.setflags(write=True)
    return array, values


def through_dlpack(values):
    array = nd.array(values)
    array.to_dlpack_for_write()
    return array, np.ctypeslib.as_array(ctypes.cast(memory_of(array), ctypes.POINTER(ctypes.c_float)), values.shape)


WAITS = {
    "wait_to_read": lambda out: out.wait_to_read(),
    "waitall": lambda out: nd.waitall(),
    "a read": lambda out: out.sum().asscalar(),
}


@pytest.mark.parametrize("share", [from_numpy, through_dlpack])
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("strategy", ["fits", "split"])
def test_a_shared_buffer_may_be_refilled_after_a_wait(strategy, wait, share):
    def step(s):
        net = s.net
        x, memory = share(s.x.asnumpy())
        with autograd.record() if s.number else autograd.pause():
            out = net(x)
        WAITS[wait](out)
        memory[:] = memory[::-1] * 2
        if s.number:
            s.step(out)
        s.see(out)

    differential.compare(step, "imperative", strategy)


def hooked(mode, options, sees_inputs):
    net, seen = nets.ready(lambda: nets.stack(normalised(), nn.HybridLambda(lambda F, x: x + x)), mode), []

    def note(name, operator, handle):
        if is_forward and not name.endswith((b"_fwd_mean", b"_fwd_var")):
            values = nd.NDArray(ctypes.cast(handle, mx.base.NDArrayHandle)).asnumpy()
            seen.append((name.decode().rpartition("_")[2], operator, values))

    net.register_op_hook(note, sees_inputs)
    trainer = gluon.Trainer(net.collect_params(), "sgd") if options is None else autofit.Trainer(net, "sgd", **options)
    for step in range(2):
        with autograd.record():
            is_forward = True
            out = net(numbers(2000, FEATURES, seed=step))
            is_forward = False
            seen.append(("the line after", b"", np.ones(1)))
            loss = cross_entropy(out, nets.labels(CLASSES, 2000))
        loss.backward()
        trainer.step(2000)
    return seen, nets.weights(net)


@pytest.mark.filterwarnings("ignore:register_op_hook is experimental")
@pytest.mark.parametrize("sees_inputs", [False, True])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 700}, {"recompute": True}], ids=str)
def test_an_operator_hook_sees_each_operator_once_with_all_rows_and_at_the_scripts_line(options, sees_inputs):
    (want, plain_weights), (got, weights) = (hooked("hybrid", each, sees_inputs) for each in (None, options))
    assert [each[:2] for each in got] == [each[:2] for each in want]
    assert all(np.allclose(ours[2], theirs[2], atol=1e-4) for ours, theirs in zip(got, want))
    assert nets.error(weights, plain_weights) < 1e-5


def test_stdout_and_the_warning_filters_are_never_swapped():
    net, swaps = nets.ready(deep_mlp, "imperative", numbers(1, FEATURES)), []
    autofit.estimate(net, (8, FEATURES), method="shapes")  # whatever it imports may add filters of its own
    usual = sys.stdout, warnings.filters

    def watch(*_):
        swaps.extend([True] * (sys.stdout is not usual[0] or warnings.filters is not usual[1]))

    with autofit.Trainer(net, "sgd", micro_batch=PART):
        sys.setprofile(watch)
        try:
            nets.backward(net, numbers(23, FEATURES), nets.labels(CLASSES, 23))
            autofit.estimate(net, (8, FEATURES), method="shapes")
        finally:
            sys.setprofile(None)
    assert not swaps


def test_closing_copies_the_inputs_even_if_settling_fails():
    net, x = nets.ready(deep_mlp), numbers(ROWS, FEATURES)
    want = net(x).asnumpy()
    with mock.patch.object(Planned, "run", side_effect=autofit.DoesNotFitError), autofit.Trainer(
        net, "sgd", micro_batch=PART
    ):
        out = net(x)
    x[:] = 0
    assert np.allclose(out.asnumpy(), want, atol=1e-6)


@idiom
def test_an_assignment_by_index_arrays(s):
    target = s.net(s.x)
    target[nd.arange(ROWS), s.y] = s.net(s.x * 2).max(axis=1)
    with autograd.record():
        loss = (s.net(s.x) - target).square()
    s.step(loss)
    s.see(target)
