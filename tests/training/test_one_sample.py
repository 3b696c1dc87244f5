"""Cuts within one sample give plain Gluon's result: pictures with halos, statistics, attention and scans."""

import os
import random

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from tests.support import card, nets, regions

pytestmark = pytest.mark.filterwarnings("ignore:To keep BatchNorm exact", "ignore:MXNet accumulates")
SEEDS = int(os.environ.get("AUTOFIT_TEST_SEEDS", 24))
WIDTH = 8


def results(build, inputs, options=None, dtype="float32", is_added=False):
    """The loss with the running statistics, and all gradients, in a second step."""
    net = nets.ready(build)
    net.cast(dtype)
    xs = [each.astype(dtype) for each in inputs]
    for x in xs:
        x.attach_grad()
    for param in nets.trained(net) if is_added and options else ():
        param.grad_req = "add"
    _trainer = options and autofit.Trainer(net, "sgd", **options)
    for _ in range(2):
        with autograd.record():
            outputs = net(*xs)
            outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
            loss = sum(nd.sin(each + 0.5).sum() for each in outputs)
        loss.backward()
    gradients = [each.grad.asnumpy().ravel() for each in xs] + [nets.gradient(net) / (1 + is_added)]
    state = [param.data().asnumpy().ravel() for param in net.collect_params(".*running").values()]
    return np.concatenate([loss.asnumpy(), *state]), np.concatenate(gradients)


def compared(build, inputs, seed=0, dtype="float32", is_offloaded=False, across=1, is_added=False):
    """The error, and the operators that were cut, with "tiles" if some were cut along two axes."""
    want = results(build, inputs, None, dtype)
    with regions.forced(seed, is_offloaded, across) as stages:
        got = results(build, inputs, {"recompute": True}, dtype, is_added)
    tiles = {"tiles" for stage in stages if "tiles" in stage.describe()}
    return max(map(nets.error, got, want)), regions.cut_operators(stages) | tiles


def function(forward, **blocks):
    class Function(nn.Block):
        def __init__(self):
            super().__init__()
            for name, make in blocks.items():
                setattr(self, name, make())

    Function.forward = forward
    return Function


# Pictures


def conv(draw, stride=1, **options):
    size, dilation = draw.choice([1, 2, 3, 3, 5]), draw.choice([1, 1, 2])
    return nn.Conv2D(WIDTH, size, stride, draw.randint(0, size), dilation, in_channels=WIDTH, **options)


def like(a, b):
    """Both, cropped to one size."""
    height, width = (min(each.shape[axis] for each in (a, b)) for axis in (2, 3))
    return [each[:, :, each.shape[2] - height :, :width] for each in (a, b)]


class Random(nn.Block):
    """Windows, skips and statistics in any order."""

    def __init__(self, seed, is_wide):
        super().__init__()
        draw, self.blocks, self.sources = random.Random(seed), nn.Sequential(), []
        pad = {"mode": draw.choice(["edge", "reflect"]), "pad_width": (0, 0, 0, 0, 2, 1, 1, 1)}
        layers = [
            lambda: conv(draw, activation="tanh"),
            lambda: conv(draw, groups=WIDTH),
            lambda: nets.stack(
                conv(draw, 2), nn.HybridLambda(lambda F, x: F.UpSampling(x, scale=2, sample_type="nearest"))
            ),
            lambda: nets.stack(nn.AvgPool2D(3, 2, 1, ceil_mode=True), nn.HybridLambda(lambda F, x: F.sin(x))),
            lambda: nn.MaxPool2D(3, 1, 1),
            lambda: nn.HybridLambda(lambda F, x: F.pad(x, **pad)),
            lambda: nn.HybridLambda(lambda F, x: F.reverse(x, 2)),
            lambda: nn.HybridLambda(lambda F, x: F.broadcast_mul(x, F.sigmoid(F.contrib.AdaptiveAvgPooling2D(x, 1)))),
            lambda: nn.BatchNorm(in_channels=WIDTH, use_global_stats=draw.random() < 0.3),
            lambda: nn.GroupNorm(2),
            # Among other layers, MKLDNN's own backward pass crashes.
            *[lambda: nn.Conv2DTranspose(WIDTH, draw.randint(2, 4), 2, draw.randint(0, 1), in_channels=WIDTH)]
            * is_wide,
        ]
        self.first = nn.Conv2D(WIDTH, 1, in_channels=WIDTH)
        for at in range(7):
            self.blocks.add(draw.choice(layers)())
            self.sources.append(draw.randint(0, at) if draw.random() < 0.4 else None)

    def forward(self, x):
        values = [x := self.first(x)]
        for block, source in zip(self.blocks, self.sources):
            x = block(x) if min(x.shape[2:]) > 8 else x + 0 * block(values[0]).mean()
            values.append(x := x if source is None else nd.add(*like(x, values[source])))
        return x, values[3]


def random_picture(seed, dtype, is_offloaded, across):
    """In float32 a near tie in a max pooling may fall either way, so plain Gluon's own error there is allowed for."""
    build, x = lambda: Random(seed, dtype == "float64"), nets.numbers(1 + seed % 3 // 2, WIDTH, 41 + seed % 5, 17)
    error, cut = compared(build, [x], seed, dtype, is_offloaded, across)
    floor = max(map(nets.error, results(build, [x], None, dtype), results(build, [x], None, "float64")))
    return error - 3 * floor, cut


@pytest.mark.parametrize("seed, across", [(seed, 3 if seed % 5 > 2 else 1) for seed in range(SEEDS)])
def test_a_random_net_of_pictures_keeps_its_gradient(seed, across):
    dtype, tolerance = ("float64", 1e-9) if seed % 2 else ("float32", 3e-4)
    error, cut = random_picture(seed, dtype, seed % 4 > 1, across)
    assert error < tolerance and cut


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 37, 21), (3, 3, 37, 2)], ids=["by width", "by sample"])
def test_strips_are_cut_into_tiles(shape, is_offloaded):
    def build():
        first = nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), nn.Activation("tanh")
        return nets.stack(*first, nn.Conv2D(4, 3, 2, 1), nn.Conv2DTranspose(2, 3, 2), nn.GlobalAvgPool2D())

    error, cut = compared(build, [nets.numbers(*shape)], 0, "float64", is_offloaded, across=3)
    assert error < 1e-7 and "tiles" in cut  # MXNet's momentum is in float32


def on_a_card(function, *args):
    with mx.gpu():
        return function(*args)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_a_random_net_of_pictures_keeps_its_gradient_on_a_card(seed):
    error, cut = card.on_card(on_a_card, random_picture, seed, "float32", seed % 3 > 0, 1 + seed % 2)
    assert error < 3e-4 and cut


@pytest.mark.parametrize("dims", [1, 3])
def test_signals_and_volumes_are_cut_too(dims):
    def build():
        conv, pool, up = (getattr(nn, name.format(dims)) for name in ("Conv{}D", "MaxPool{}D", "Conv{}DTranspose"))
        return nets.stack(conv(4, 3, padding=1), nn.BatchNorm(), pool(), up(2, 4, 2, 1))

    error, cut = compared(build, [nets.numbers(1, 3, *[23, 6, 4][:dims])], 1)
    assert error < 1e-4 and {"Convolution", "Pooling", "Deconvolution"} <= cut


def test_dropout_has_one_mask_for_all_the_strips_that_see_a_pixel():
    """The net is linear in its input, so the input's gradient shows the mask that the output must have."""
    layers = nn.Dropout(0.5), nn.Conv2D(2, 5, padding=2, use_bias=False), nn.Dropout(0.3), nn.AvgPool2D(3, 2)
    net, x = nets.ready(lambda: nets.stack(*layers)), nets.numbers(1, 2, 37, 9)
    x.attach_grad()
    for seed in range(4):
        with regions.forced(seed) as stages, autofit.Trainer(net, "sgd", recompute=True):
            with autograd.record():
                loss = net(x).square().sum()
            loss.backward()
            dropped = float((x.grad == 0).mean().asscalar())
            assert (x.grad * x).sum().asscalar() == pytest.approx(2 * loss.asscalar(), rel=1e-4)
        assert 0.42 < dropped < 0.58 and "Dropout" in regions.cut_operators(stages)


# Statistics

STATISTICS = {
    "BatchNorm": lambda: nn.BatchNorm(),
    "InstanceNorm": lambda: nn.InstanceNorm(scale=True),
    "GroupNorm": lambda: nn.GroupNorm(2),
    "LayerNorm": lambda: nn.LayerNorm(axis=2),
    "L2Normalization": lambda: nn.HybridLambda(lambda F, x: F.L2Normalization(x)),
    "softmax": lambda: nn.HybridLambda(lambda F, x: F.softmax(40 * x, axis=2, temperature=2)),
    "log_softmax": lambda: nn.HybridLambda(lambda F, x: F.log_softmax(x, axis=2)),
}


def with_a_statistic(name, samples):
    def build():
        layers = [nn.Conv2D(4, 3, padding=1, activation="tanh") for _ in range(4)]
        return nets.stack(*layers[:2], STATISTICS[name](), *layers[2:])

    return compared(build, [3 + nets.numbers(samples, 3, 300, 3)], is_added=samples == 2)


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_over_the_cut_is_the_wholes(name, samples):
    error, cut = with_a_statistic(name, samples)
    assert error < 1e-4 and cut & {"_moments", "mean", "sum"} and name not in cut - {"BatchNorm"}


@pytest.mark.parametrize("name", ["InstanceNorm", "GroupNorm"])
def test_a_statistic_over_the_cut_is_the_wholes_on_a_card(name):
    error, cut = card.on_card(on_a_card, with_a_statistic, name, 2)
    assert error < 1e-4 and "_moments" in cut


# Attention


def attention(form, mask):
    def attend(project, x, lengths):
        both, steps = project(x), len(x)
        if form == "fused":
            scores = nd.contrib.interleaved_matmul_selfatt_qk(both, heads=2)
        else:
            q, k, v = (each.reshape((0, -1, 3)).swapaxes(0, 1) for each in both.split(3, axis=2))
            scores = nd.batch_dot(q, k, transpose_b=True)
        if mask == "causal":
            places = nd.arange(steps)
            scores = scores - 1e9 * nd.broadcast_lesser(places.reshape((1, -1, 1)), places.reshape((1, 1, -1)))
        elif mask == "padding":
            scores = scores - 1e9 * (lengths[:, 0, 0] > 1).reshape((1, 1, -1))
        if mask == "lengths":
            weights = nd.softmax(scores, nd.full((2, steps), steps - 5, dtype="int32"), use_length=True)
        else:
            weights = nd.softmax(scores)
        if form == "fused":
            return x + nd.contrib.interleaved_matmul_selfatt_valatt(both, weights, heads=2)
        return x + nd.batch_dot(weights, v).swapaxes(0, 1).reshape((0, 1, -1))

    def forward(self, x):
        return attend(self.second, attend(self.first, x, x), x)

    return function(forward, **dict.fromkeys(("first", "second"), lambda: nn.Dense(18, flatten=False)))


@pytest.mark.parametrize("mask", [None, "causal", "padding", "lengths"])
@pytest.mark.parametrize("form", ["plain", "fused"])
def test_attention_runs_by_queries_and_its_scores_never_leave_a_stage(form, mask):
    build, x = attention(form, mask), nets.numbers(61, 1, 6)
    want = results(build, [x])
    with regions.forced() as stages:
        assert max(map(nets.error, results(build, [x], {"recompute": True}), want)) < 1e-4
    assert "softmax" in regions.cut_operators(stages)
    assert not any(value.shape == (2, 61, 61) for stage in stages for value in stage.inputs)


def test_a_triangular_mask_is_made_part_by_part():
    def gradient():
        with autograd.record():
            scores = mx.np.dot(net(x), x.T)
            loss = mx.np.sin(mx.np.tril(scores, -1) + mx.np.flip(scores, 0)).sum()
        loss.backward()
        return net.weight.grad().asnumpy()

    with mx.util.np_shape(), mx.util.np_array():
        net, x = nets.ready(lambda: nn.Dense(4, in_units=4)), nets.numbers(33, 4).as_np_ndarray()
        want = gradient()
        with regions.forced() as stages, autofit.Trainer(net, "sgd", recompute=True):
            assert nets.error(gradient(), want) < 1e-5
    assert {"where", "_npi_flip"} <= regions.cut_operators(stages)


# Scans


def recurrent(kind, layers, is_bidirectional, has_states, seed=0):
    def forward(self, x, *states):
        made = self.rnn(nd.tanh(self.first(x)), *[list(states)] * has_states)
        return [self.last(made[0]), *made[1]] if has_states else self.last(made)

    build = function(
        forward,
        first=lambda: nn.Dense(5, flatten=False),
        rnn=lambda: getattr(gluon.rnn, kind)(6, layers, bidirectional=is_bidirectional, input_size=5),
        last=lambda: nn.Dense(3, flatten=False),
    )
    states = [nets.numbers(layers * (1 + is_bidirectional), 2, 6, seed=at) for at in range(1 + (kind == "LSTM"))]
    return compared(
        build, [nets.numbers(45, 2, 4), *states * has_states], seed, is_offloaded=layers == 3, is_added=layers == 2
    )


@pytest.mark.parametrize("has_states", [False, True], ids=["", "states"])
@pytest.mark.parametrize("is_bidirectional", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("kind, layers", [("LSTM", 1), ("LSTM", 3), ("GRU", 2), ("RNN", 2)])
def test_an_rnn_is_cut_along_time(kind, layers, is_bidirectional, has_states):
    error, cut = recurrent(kind, layers, is_bidirectional, has_states)
    assert error < 1e-4 and "RNN" in cut


@pytest.mark.parametrize("kind, is_bidirectional", [("LSTM", True), ("GRU", False)])
def test_an_rnn_is_cut_along_time_on_a_card(kind, is_bidirectional):
    error, cut = card.on_card(on_a_card, recurrent, kind, 3, is_bidirectional, True)
    assert error < 1e-4 and "RNN" in cut


def with_dropout_inside():
    """Without biases an RNN of ReLUs is homogeneous in its input, whatever its masks."""
    net = nets.ready(
        lambda: gluon.rnn.RNN(6, 3, dropout=0.5, input_size=4, h2h_weight_initializer=mx.init.Uniform(0.1))
    )
    x, losses = nets.numbers(45, 2, 4), []
    x.attach_grad()
    with regions.forced() as stages, autofit.Trainer(net, "sgd", recompute=True):
        for _ in range(2):
            with autograd.record():
                loss = net(x).square().sum()
            loss.backward()
            losses.append(loss.asscalar())
            assert (x.grad * x).sum().asscalar() == pytest.approx(2 * losses[-1], rel=1e-4)
    return losses, regions.cut_operators(stages)


def test_the_dropout_between_an_rnns_layers_is_kept_for_backward():
    (first, second), cut = card.on_card(on_a_card, with_dropout_inside)
    assert first != second and {"RNN", "Dropout"} <= cut


# Detectors and segmenters


def test_resizing_pooling_and_boxes_go_through():
    def forward(self, x):
        features = nd.tanh(self.first(x))
        context = nd.contrib.BilinearResize2D(nd.contrib.AdaptiveAvgPooling2D(features, 3), features, mode="like")
        bent = self.bent(nd.concat(features, context))
        boxes = nd.array([[0, at % 5, at, 8, at + 9] for at in range(20)])
        heads = self.head(nd.contrib.ROIAlign(bent, boxes, (3, 3), 1))
        return heads, nd.contrib.BilinearResize2D(bent, height=50, width=20), nd.Pooling(bent, global_pool=True)

    blocks = {
        "first": lambda: nn.Conv2D(6, 3),
        "bent": lambda: gluon.contrib.cnn.DeformableConvolution(4, (3, 3), offset_weight_initializer=mx.init.Normal()),
        "head": lambda: nn.Dense(5),
    }
    error, cut = compared(function(forward, **blocks), [nets.numbers(1, 3, 37, 15)])
    names = "BilinearResize2D", "AdaptiveAvgPooling2D", "ROIAlign", "DeformableConvolution"
    assert error < 1e-4 and {f"_contrib_{name}" for name in names} <= cut


def with_padded_boxes(options):
    """As FPN pools each box from every level, and pads those of the other levels."""
    net, x = nets.ready(lambda: nn.Conv2D(4, 3, in_channels=3)), nets.numbers(1, 3, 37, 15)
    real = nd.array([[0, at % 5, at, 8, at + 9] for at in range(20)])
    is_odd = (nd.arange(20) % 2).reshape((-1, 1))
    _trainer = options and autofit.Trainer(net, "sgd", **options)
    with autograd.record():
        features = nd.exp(net(x))
        levels = [real * mask - (1 - mask) for mask in (is_odd, 1 - is_odd)] if options is not None else [real]
        loss = nd.sin(sum(nd.contrib.ROIAlign(features, boxes, (3, 3), 1) for boxes in levels)).sum()
    loss.backward()
    return nets.gradient(net)


def test_a_padded_box_gives_zeros_in_a_plan_as_on_a_card():
    want = with_padded_boxes(None)
    with regions.forced():
        assert nets.error(with_padded_boxes({"recompute": True}), want) < 1e-5
    assert nets.error(card.on_card(on_a_card, with_padded_boxes, {}), want) < 1e-5


@pytest.mark.parametrize("normalization", ["valid", "batch"])
def test_a_loss_layer_over_pixels_divides_by_the_whole_pictures_count(normalization):
    labels = nets.labels(4, 1, 37, 15) - 1
    settings = {"multi_output": True, "use_ignore": True, "ignore_label": -1, "normalization": normalization}

    def forward(self, x):
        return nd.SoftmaxOutput(self.conv(x), labels, grad_scale=2, **settings)

    error, cut = compared(function(forward, conv=lambda: nn.Conv2D(3, 3, padding=1)), [nets.numbers(1, 3, 37, 15)])
    assert error < 1e-5 and "SoftmaxOutput" in cut


def frozen(net):
    """And without dropout."""
    net.apply(lambda block: isinstance(block, nn.BatchNorm) and block._kwargs.update(use_global_stats=True))
    net.apply(lambda block: isinstance(block, nn.Dropout) and setattr(block, "_rate", 0))
    return net


GLUONCV = {
    "resnest14": {},
    "mobilenetv3_small": {},
    "squeezenet1.1": {},
    "fastscnn_citys": {"height": 160, "width": 64, "aux": False},
}


@pytest.mark.parametrize("name", GLUONCV)
@pytest.mark.filterwarnings("ignore:Parameter .* is already initialized")
@pytest.mark.sampled(2)
def test_gluoncvs_models_go_through(name):
    zoo = pytest.importorskip("gluoncv.model_zoo")
    shape = (1, 3, 224, 224) if "squeeze" in name else (1, 3, 160, 64)
    error, cut = compared(lambda: frozen(zoo.get_model(name, **GLUONCV[name])), [nets.numbers(*shape)], 2)
    assert error < 1e-3 and "Convolution" in cut
