"""Compiled graphs give what their operators give one by one, for a cost in Python that does not grow with them."""

import cProfile
import os
import pstats
import random
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.execution.lowering import lower
from autofit.graph import traits
from autofit.graph.nodes import Node, Operator, Value
from autofit.graph.operators import record_of
from autofit.internals import compiling, graphs
from autofit.planning.segments import Segment
from tests.graph.operators.cut_cases import CASES
from tests.graph.operators.cut_checks import assert_close, draw_heads, run
from tests.graph.operators.whole_cases import WHOLE_CASES
from tests.support import nets


def is_comparable(case):
    try:
        node = case.node()
    except (TypeError, mx.MXNetError):  # its shapes depend on its data, so no plan has it
        return False
    is_plain = not traits.is_random(node.op, node.training) and not traits.is_live_batchnorm(node.op, node.training)
    return is_plain and node.inputs and traits.can_be_compiled(node)


def between_others(node):
    """A graph in which the operator's arrays and gradients are MXNet's own, so that it runs in place where it may."""

    def same(value):
        made = Node(Operator("_plus_scalar", {"scalar": 0}), (value,))
        made.outputs = (Value(value.spec, made, value.requires_grad),)
        return made

    state = node.inputs[record_of(node.op).writes]
    before = {value: same(value) for value in node.inputs if value.spec.dtype.kind == "f" and value not in state}
    inner = node.on([before[value].outputs[0] if value in before else value for value in node.inputs])
    after = [same(value) for value in inner.outputs if value.spec.dtype.kind == "f"]
    outputs = [each.outputs[0] for each in after] if len(after) == len(inner.outputs) else inner.outputs
    segment = Segment([*before.values(), inner, *after], True, 15, outputs)
    segment.inputs = node.inputs
    return lower(segment, set(), False, lambda node: node.op).graph


def compiled_run(graph, node, arrays, heads):
    inputs = [nd.array(array, dtype=array.dtype) for array in arrays]
    flowing = traits.flowing_inputs(node)
    for at in flowing:
        inputs[at].attach_grad()
    with autograd.record(train_mode=node.training):
        outputs = graph(inputs)
    values = [output.asnumpy() for output in outputs]
    if flowing:
        graphs.backward(outputs, [nd.array(head, dtype=head.dtype) for head in heads], False, node.training)
    return values, {at: inputs[at].grad.asnumpy() for at in flowing}


@pytest.mark.parametrize("cases", [CASES, WHOLE_CASES], ids=["cut", "whole"])
def test_each_operator_gives_the_same_in_a_graph(cases):
    compared = 0
    for case in filter(is_comparable, cases):
        if record_of((node := case.node()).op).is_wrong_in_place(node.op):
            continue
        if node.op.name == "Deconvolution":  # MKLDNN's fails on a computed weight, in plain Gluon too
            continue
        arrays, heads = case.draw(), draw_heads(node, np.random.RandomState(1))
        with case.semantics():
            try:
                graph = between_others(node)
            except mx.MXNetError:  # it has no gradient, and so runs alone
                continue
            values, gradients = run(node, node.op, arrays, heads)
            got, got_gradients = compiled_run(graph, node, arrays, heads)
        for own, value in zip(got, values):
            assert_close(own, value, f"output of {case}")
        for at, gradient in gradients.items():
            assert_close(got_gradients[at], gradient, f"gradient {at} of {case}")
        compared += 1
    assert compared > len(cases) / 3


SIDE, CHANNELS = 8, 16
# Each takes the net and two pictures, and gives a third. MKLDNN keeps a convolution's result in blocks of channels.
# Concat and Deconvolution are left out: among such layers, plain MXNet crashes in their backward passes.
ON_PICTURES = [
    lambda net, a, b: net.convs[0](a),
    lambda net, a, b: nd.Activation(net.convs[1](a), "softrelu") + b,
    lambda net, a, b: nd.Activation(net.convs[2](a * b), "tanh"),
    lambda net, a, b: nd.Activation(a + b, "sigmoid"),
    lambda net, a, b: net.frozen(a) * b,
    lambda net, a, b: net.live(a) + nd.identity(b),
    lambda net, a, b: nd.UpSampling(nd.Pooling(a, kernel=(2, 2), stride=(2, 2)), scale=2, sample_type="nearest") - b,
    lambda net, a, b: (
        nd.Pooling(a, kernel=(3, 3), pad=(1, 1), pool_type="max") + nd.sin(a.reshape((0, 0, -1))).reshape(b.shape)
    ),
    lambda net, a, b: nd.add_n(a, b, nd.flatten(a).reshape_like(b)),
    lambda net, a, b: nd.softmax(a, axis=1) + nd.expand_dims(b, 1).mean(axis=1),
    lambda net, a, b: nd.LeakyReLU(a, act_type="elu") + nd.BlockGrad(b),
    lambda net, a, b: nd.LRN(a, nsize=3) * 1 + b.transpose((0, 1, 3, 2)),
    lambda net, a, b: nd.reverse(a, axis=1) + nd.cast(b, "float32"),
    lambda net, a, b: net.slopes(a) + net.instance(b),
]


class Pictures(nn.Block):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.convs = nets.stack(*(nn.Conv2D(CHANNELS, 3, padding=1, in_channels=CHANNELS) for _ in range(3)))
        self.frozen, self.live = (nn.BatchNorm(in_channels=CHANNELS, use_global_stats=each) for each in (True, False))
        self.slopes = nn.PReLU()
        self.instance = nn.InstanceNorm(in_channels=CHANNELS)
        self.layers = [(draw.choice(ON_PICTURES), draw.randint(max(0, at - 2), at)) for at in range(8)]

    def forward(self, x):
        values = [self.convs[0](x)]
        for layer, earlier in self.layers:
            values.append(layer(self, values[-1], values[earlier]))
        return values[-1]


@pytest.mark.filterwarnings("ignore:To keep BatchNorm exact", "ignore:MXNet accumulates", "ignore:With MKLDNN")
@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOFIT_TEST_SEEDS", 16))))
def test_a_random_graph_of_pictures_keeps_its_gradient(seed):
    net, x = nets.ready(lambda: Pictures(seed)), nets.numbers(4, CHANNELS, SIDE, SIDE)

    def gradient():
        with autograd.record():
            loss = nd.sin(net(x)).sum()
        loss.backward()
        return nets.gradient(net)

    want = gradient()
    with autofit.Trainer(net, "sgd", **({"micro_batch": 2} if seed % 2 else {"recompute": True})):
        assert nets.error(gradient(), want) < 1e-4


class Summing(nn.HybridBlock):
    """Weights whose gradient is that of a sum, which has no backward operator."""

    def __init__(self, ends_with_the_sum):
        super().__init__()
        self.first, self.second = (self.params.get(name, shape=(6, 6)) for name in ("first_weight", "second_weight"))
        self.third, self.ends_with_the_sum = self.params.get("third_weight", shape=(6, 6)), ends_with_the_sum

    def hybrid_forward(self, F, x, first, second, third):
        weight = F.elemwise_add(F.elemwise_add(first, second), F.tanh(third))
        for _ in range(4):
            x = F.elemwise_add(x, F.tanh(F.dot(x, weight if self.ends_with_the_sum else F.sin(weight))))
        return x


@pytest.mark.parametrize("options", [{"micro_batch": 3}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("ends_with_the_sum", [False, True])
def test_a_gradient_that_a_sum_hands_on_reaches_its_buffer(options, grad_req, ends_with_the_sum):
    def gradients(is_fitted):
        net, x = nets.ready(lambda: Summing(ends_with_the_sum), "imperative"), nets.numbers(8, 6)
        net.collect_params().setattr("grad_req", grad_req if is_fitted else "write")  # plain "add" is wrong here
        x.attach_grad()
        _trainer = is_fitted and autofit.Trainer(net, "sgd", **options)
        for _ in range(3):
            nets.backward(net, x, nets.labels(6, 8))
        return np.concatenate(
            [nets.gradient(net) / (3 if is_fitted and grad_req == "add" else 1), x.grad.asnumpy().ravel()]
        )

    assert nets.error(gradients(True), gradients(False)) < 1e-5


def python_calls_in_a_steady_step(depth, parts):
    layer = nn.Dense(8, "tanh", in_units=8)
    net, x, y = nets.ready(lambda: nets.stack(*[layer] * depth), "hybrid"), nets.numbers(24, 8), nets.labels(8, 24)
    with autofit.Trainer(net, "sgd", micro_batch=24 // parts) as trainer:
        for _ in range(3):
            with cProfile.Profile() as profile:
                nets.backward(net, x, y)
                trainer.step(24)
    return pstats.Stats(profile).total_calls


def test_pythons_work_grows_with_the_parts_and_not_with_their_operators():
    few = python_calls_in_a_steady_step(5, 4)
    assert python_calls_in_a_steady_step(100, 4) < 1.1 * few < 0.9 * python_calls_in_a_steady_step(5, 12)


def test_batches_of_changing_length_share_their_graphs_and_idle_ones_go():
    layers = nn.Embedding(500, 8), gluon.rnn.LSTM(8, layout="NTC"), nn.Dense(10, flatten=False)
    net = nets.ready(lambda: nets.stack(*layers), "hybrid")
    with autofit.Trainer(net, "sgd", micro_batch=2), mock.patch.object(
        compiling, "CompiledGraph", wraps=compiling.CompiledGraph
    ) as compile_graph:
        counts = []
        for length in range(3, 15):
            nets.backward(net, nets.labels(500, 4, length), nets.labels(10, 4, length))
            counts.append(compile_graph.call_count)
    assert 0 < counts[-1] == counts[1]
    compiling.drop_idle()
    compiling.drop_idle(most=0)
    assert not compiling._graphs


def test_a_number_that_changes_is_compiled_in_only_once():
    net, x = nets.ready(nets.small_mlp, "imperative"), nets.numbers(8, 5)

    def gradients():
        for factor in (1.0, 2.0, 2.0, 3.0, 0.5):
            with autograd.record():
                loss = nd.tanh(net(x) * factor).sum()
            loss.backward()
            yield nets.gradient(net)

    want, counts = list(gradients()), []
    with autofit.Trainer(net, "sgd", micro_batch=4), mock.patch.object(
        compiling, "CompiledGraph", wraps=compiling.CompiledGraph
    ) as compile_graph:
        for got, expected in zip(gradients(), want):
            assert nets.error(got, expected) < 1e-5
            counts.append(compile_graph.call_count)
    assert counts[1] == counts[-1]


def test_a_graph_that_mxnet_cannot_run_gives_way_to_its_operators():
    net, x, y = nets.ready(nets.small_mlp, "hybrid"), nets.numbers(8, 5), nets.labels(4, 8)
    nets.backward(net, x, y)
    want = nets.gradient(net)
    with autofit.Trainer(net, "sgd", micro_batch=4), mock.patch.object(
        compiling.CompiledGraph, "__call__", side_effect=mx.MXNetError("a fault of the fusion pass")
    ) as failing:
        for _ in range(2):
            net.collect_params().zero_grad()
            nets.backward(net, x, y)
            assert nets.error(nets.gradient(net), want) < 1e-5
    assert failing.call_count == 1
