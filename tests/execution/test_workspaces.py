"""What a plan asks of cuDNN and the driver, in matters that only a real card would be slowed by."""

import warnings

import mxnet as mx
import pytest
from mxnet import nd
from mxnet.gluon import nn

import autofit
from autofit.execution import parts
from autofit.graph.rows import Rows
from autofit.internals.arrays import spec_of
from autofit.internals.native import storage_id
from autofit.sizes import MIB
from tests.support import card, nets, ran

VALUELESS = {"SIMGPU_VALUES_MIB": 0.01}


def separable():
    layers = (nn.Conv2D(32, 1), nn.Conv2D(32, 3, padding=1, groups=32), nn.Conv2D(64, 1), nn.Conv2DTranspose(8, 2, 2))
    return nets.stack(*layers, nn.GlobalAvgPool2D(), nn.Dense(10))


def operators(build, shape, steps=1, **options):
    """The nodes that have run, and the plan."""
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    seen = []
    with mx.gpu(), ran.before_each(seen.append):
        net = nets.ready(build, "hybrid")
        trainer = autofit.Trainer(net, "sgd", **options)
        for _ in range(steps):
            nets.backward(net, nd.zeros(shape), nd.zeros(shape[0]))
            trainer.step(1)
    return (
        [(node.op.name, node.op.attrs, [each.nbytes for each in (*node.inputs[:2], *node.outputs)]) for node in seen],
        trainer.plan,
        card.read(),
    )


def test_spare_room_goes_to_the_workspace_that_tensor_cores_need():
    nodes, _, _ = card.on_card(operators, separable, (64, 3, 64, 64), micro_batch=32, env=VALUELESS)
    convolutions = [(attrs, sum(sizes)) for name, attrs, sizes in nodes if name == "Convolution"]
    assert max(nbytes for _, nbytes in convolutions) > 40 * MIB
    assert all(int(attrs["workspace"]) * MIB >= nbytes for attrs, nbytes in convolutions)


def test_cudnn_never_searches_where_the_user_has_forbidden_that():
    env = {**VALUELESS, "MXNET_CUDNN_AUTOTUNE_DEFAULT": 0}
    nodes, _, figures = card.on_card(operators, separable, (8, 3, 16, 16), micro_batch=4, env=env)
    assert "Deconvolution" in {name for name, _, _ in nodes} and not figures.searches


def gradient_with(options):
    with mx.gpu():
        net = nets.ready(nets.conv, "hybrid")
        _trainer = options and autofit.Trainer(net, "sgd", **options)
        for _ in range(2):
            nets.backward(net, nets.numbers(4, 3, 8, 8), nets.labels(10, 4))
        return nets.gradient(net)


@pytest.mark.parametrize("autotune", [0, 1])
def test_a_limit_that_leaves_no_algorithm_is_lifted(autotune):
    env = {"SIMGPU_LEAST_WORKSPACE_MIB": 20, "MXNET_CUDNN_AUTOTUNE_DEFAULT": autotune}
    got, want = (card.on_card(gradient_with, each, env=env) for each in ({"micro_batch": 2}, None))
    assert nets.error(got, want) < 1e-5


def live():
    return nets.conv(live=True)


def test_layer_by_layer_keeps_off_the_frozen_batchnorm_kernel():
    nodes, plan, _ = card.on_card(operators, live, (16, 3, 16, 16), micro_batch=4, env=VALUELESS)
    assert "layer by layer" in plan.reason and not any("use_global_stats" in attrs for _, attrs, _ in nodes)


def test_parts_are_multiples_of_eight_where_the_batch_has_no_such_divisor():
    _, plan, _ = card.on_card(operators, nets.conv, (94, 3, 64, 64), memory_limit="200MiB", env=VALUELESS)
    assert plan.micro_batch > 8 and len(plan.sizes) > 1 and not any(size % 8 for size in plan.sizes[:-1])


def shares_memory(row_length):
    whole = nd.zeros((4, row_length), mx.gpu(), "float16")
    part = parts.InMemory(spec_of(whole), whole).read(parts.Span(Rows(0, 1, 4), 1, 3))
    return storage_id(part.handle.value) == storage_id(whole.handle.value)


def test_a_part_in_half_precision_is_a_view_only_where_it_is_aligned():
    assert card.on_card(shares_memory, 8) and not card.on_card(shares_memory, 9)


def pinnings_in_each_step():
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    counts = []
    with mx.gpu():
        layers = [each for _ in range(4) for each in (nn.Dense(256, flatten=False), nn.BatchNorm(axis=2))]
        net = nets.ready(lambda: nets.stack(*layers), "hybrid")
        trainer = autofit.Trainer(net, "sgd", memory_limit="48MiB", batch_axis=1)
        for _ in range(3):
            before = card.pinnings()
            with mx.autograd.record():
                loss = net(nd.zeros((4, 8192, 8))).square().mean()
            loss.backward()
            trainer.step(1)
            counts.append(card.pinnings() - before)
    return counts


def test_a_steady_step_pins_no_memory_even_where_parts_are_strided():
    first, *later = card.on_card(pinnings_in_each_step, env=VALUELESS)
    assert first and not any(later)
