"""`autofit.estimate`: what it reports, what it leaves alone, and what it refuses."""

import json
import random

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit
from autofit.estimating.inputs import MOST_ELEMENTS
from autofit.sizes import GIB, MIB
from tests.support import memcap
from tests.support.isolation import isolated
from tests.support.nets import MODES, cross_entropy, in_mode, numbers, ready, small_mlp, stack

METHODS = ("measured", "shapes")
IMAGE = (2, 3, 8, 8)


def noisy():
    return stack(nn.Conv2D(16, 3), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(4))


class Forward(gluon.Block):
    """A plain Block around one Dense layer."""

    def __init__(self, function):
        super().__init__()
        self.function, self.dense = function, nn.Dense(50, flatten=False)

    def forward(self, *inputs):
        return self.function(self.dense, *inputs)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("optimizer", "options", "copies"), [(None, None, 0), ("sgd", {"momentum": 0.9}, 1), ("adam", {}, 2)]
)
def test_the_breakdown(method, optimizer, options, copies):
    net = stack(nn.Dense(1000, prefix="wide_"), nn.Dense(10, prefix="frozen_"))
    net[1].collect_params().setattr("grad_req", "null")
    found = autofit.estimate(net, (1, 100), optimizer=optimizer, optimizer_params=options, method=method)
    parts, wide, frozen = found.breakdown(64), 4 * 101 * 1000, 4 * 1001 * 10
    assert found.method == method and parts.total == found.peak_bytes(64)
    assert (parts.parameters, parts.gradients, parts.optimizer_state) == (wide + frozen, wide, copies * wide)
    assert parts.inputs == 4 * 64 * 100 and parts.activations >= 4 * 64 * 1000
    assert [name for name, _ in parts.layers[:2]] == ["wide", "frozen"]


@pytest.mark.parametrize("mode", MODES)
def test_training_is_the_same_after_an_estimate(mode):
    def trained(with_estimate):
        random.seed(0), np.random.seed(0)
        net, x = ready(noisy, mode), numbers(*IMAGE)
        net.collect_params().setattr("grad_req", "add")
        for options in ({}, {"training": False}, {"recompute": True}):  # later ones find a gradient waiting
            if with_estimate:
                autofit.estimate(net, x, **options)
            with autograd.record():
                loss = cross_entropy(net(x), nd.zeros(2))
            loss.backward()
        nd.waitall()  # under static_alloc, reading a running statistic does not wait for backward
        params = net.collect_params().values()
        arrays = [*(p.data() for p in params), *(p.grad() for p in params if p.grad_req != "null"), nd.random.uniform()]
        return [each.asnumpy().tolist() for each in arrays], random.random(), np.random.rand()

    assert trained(True) == trained(False)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", MODES)
def test_an_uninitialised_net_stays_so(method, mode):
    net = in_mode(noisy(), mode)
    before = repr(net), repr(net.collect_params())
    autofit.estimate(net, IMAGE, method=method)
    assert (repr(net), repr(net.collect_params())) == before
    assert net._active == (mode != "imperative") and not net._cached_graph
    with pytest.raises(RuntimeError, match="has not been initialized"):
        net[0].bias.data()
    net.initialize()
    assert net(nd.ones((2, 5, 6, 6))).asnumpy().any()  # another number of channels


def test_a_net_under_a_trainer():
    net = ready(small_mlp)
    alone = autofit.estimate(net, (1, 6), method="shapes").peak_bytes(64)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        assert autofit.estimate(net, (1, 6), method="shapes").peak_bytes(64) == alone
        assert autofit.estimate(net, (1, 6)).peak_bytes(64) == pytest.approx(alone, abs=MIB)


def _larger_than_the_machine():
    net = stack(*(nn.Dense(40_000) for _ in range(20)))
    found = [autofit.estimate(net, (32, 40_000), optimizer="adam", method=method) for method in ("shapes", None)]
    with pytest.raises(autofit.DoesNotFitError, match='"shapes"'):
        autofit.estimate(net, (32, 40_000), method="measured")
    return [(each.method, each.peak_bytes(32), each.max_batch("80GiB")) for each in found], memcap.peak()


def test_a_model_larger_than_the_machine():
    found, allocated = isolated(_larger_than_the_machine)
    assert found == [("shapes", pytest.approx(4 * 4 * 20 * 40_000**2, rel=0.01), 0)] * 2
    assert allocated < MIB


def test_the_batch_size_of_the_sample_does_not_matter():
    peaks = {autofit.estimate(noisy(), (rows, 3, 8, 8), method="shapes").peak_bytes(10**8) for rows in (1, 7, 10**6)}
    assert len(peaks) == 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("layout", "shape", "axis"), [("TNC", (9, 3, 5), 1), ("NTC", (3, 9, 5), 0), ("TNC", (9, 1, 5), 1)]
)
def test_a_sequences_batch_axis_is_found(method, layout, shape, axis):
    assert autofit.estimate(rnn.LSTM(8, layout=layout), shape, method=method).batch_axes == (axis,)


def test_nested_inputs():
    found = autofit.estimate(rnn.LSTM(8, 2), (9, 3, 5), [(2, 3, 8), (2, 3, 8)])
    assert found.batch_axes == (1, 1, 1) and found.breakdown(10).inputs == 4 * 10 * (45 + 32)


def _written_into_a_buffer(dense, x):
    with autograd.pause():
        buffer = nd.zeros(x.shape)
        nd.relu(x, out=buffer)
    return dense(buffer)


def _assigned_and_printed(dense, x):
    with autograd.pause():
        buffer, doubled = nd.zeros(x.shape), x * 2
        buffer[:, 0], doubled[0] = x[:, 1], 0
    print(doubled)
    return dense(buffer + doubled)


@pytest.mark.parametrize(
    "function",
    [
        lambda dense, x: dense(x.reshape((x.shape[0] * 6, -1))),
        lambda dense, x: nd.stack(*(dense(x[:, step]) for step in range(x.shape[1])), axis=1),
        lambda dense, x: nd.stack(*map(dense, x.swapaxes(0, 1)), axis=1),
        lambda dense, x: dense(x.astype("int32").astype("float32").detach().copy() + nd.arange(7, ctx=x.context)),
        lambda dense, x: dense(nd.maximum(x, nd.random.normal(shape=x.shape))[..., :3]),
        _written_into_a_buffer,
        _assigned_and_printed,
        lambda dense, x: dense(mx.np.tanh(x.as_np_ndarray()).as_nd_ndarray()),
    ],
)
def test_shapes_follow_code_that_is_written_for_arrays(function):
    outputs = 4 * 1000 * 6 * 50
    activations = autofit.estimate(Forward(function), (2, 6, 7), method="shapes").breakdown(1000).activations
    assert 3 * outputs <= activations <= 5 * outputs  # the softmax and two gradients, and at most two copies


def test_a_net_that_reads_values_is_only_measured():
    net = Forward(lambda dense, x: dense(x * (1 + x.max().asscalar())))
    with pytest.raises(autofit.UsageError, match=r"reads an array's values.*measured"):
        autofit.estimate(net, (2, 6000, 7), method="shapes")
    twin = autofit.estimate(Forward(lambda dense, x: dense(x * 2)), (2, 6000, 7), method="shapes")
    assert autofit.estimate(net, (2, 6000, 7)).peak_bytes(200) == pytest.approx(twin.peak_bytes(200), rel=0.4)


@pytest.mark.parametrize("mode", MODES)
def test_a_shape_that_depends_on_values_is_named_as_the_cause(mode):
    chosen = nn.HybridLambda(lambda F, x: F.contrib.boolean_mask(x, x.sum(axis=1)))
    with pytest.raises(autofit.UsageError, match=r"is not settled.*measured"):
        autofit.estimate(in_mode(stack(chosen, nn.Dense(4)), mode), (2, 7), method="shapes")


class Masked(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.dense, self.scale = nn.Dense(50, flatten=False), self.params.get("scale", shape=(1,))

    def hybrid_forward(self, F, words, types=None, lengths=None, scale=None):
        out = F.broadcast_mul(self.dense(words if types is None else words + types), scale)
        return out if lengths is None else F.SequenceMask(out, lengths, True, axis=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", MODES)
def test_named_inputs(method, mode):
    found = autofit.estimate(in_mode(Masked(), mode), named={"lengths": (1,), "words": (1, 6, 7)}, method=method)
    assert found.batch_axes == (0, 0) and found.breakdown(10).inputs == 4 * 10 * (42 + 1)


def test_named_inputs_of_a_net_with_its_own_call():
    found = autofit.estimate(rnn.LSTM(8, 2), (9, 3, 5), named={"states": [(2, 3, 8), (2, 3, 8)]}, method="shapes")
    assert found.batch_axes == (1, 1, 1)


@pytest.mark.parametrize("method", METHODS)
def test_the_loss_and_its_labels_are_counted(method):
    def pairs(out, labels):
        return nd.square(out.expand_dims(1) - labels.expand_dims(2)).mean(axis=0, exclude=True)

    parts = autofit.estimate(nn.Dense(100), (1, 5), loss=pairs, labels=(1, 100), method=method).breakdown(1000)
    assert parts.inputs == 4 * 1000 * 105 and parts.layers[0][0] == "loss"
    assert 3 <= parts.activations / (4 * 1000 * 100 * 100) < 3.5  # the differences, and two gradients


def test_a_loss_that_is_a_block_is_left_as_it_was():
    judge = Forward(lambda dense, out, labels: dense(out - labels).sum(axis=1))
    found = autofit.estimate(nn.Dense(10), (1, 5), loss=judge, labels=[(1, 10)])
    assert found.breakdown(1).parameters == 4 * (6 * 10 + 11 * 50) and judge.dense.weight.shape == (50, 0)


def test_a_loss_that_reads_values_is_measured():
    found = autofit.estimate(nn.Dense(1000), (1, 5), loss=lambda out: nd.square(out) / (1 + out.max().asscalar()))
    assert found.method == "measured" and found.breakdown(10_000).activations >= 3 * 4 * 10_000 * 1000


class Factors(gluon.HybridBlock):
    def __init__(self, features):
        super().__init__()
        self.weight = self.params.get("weight", shape=(features, 16), grad_stype="row_sparse")

    def hybrid_forward(self, F, x, weight):
        return F.sparse.dot(x, weight)


@pytest.mark.parametrize("method", METHODS)
def test_a_sparse_input_counts_by_its_non_zeros(method):
    parts = autofit.estimate(Factors(10**5), (10, 10**5), nonzeros=300, method=method).breakdown(1000)
    assert parts.inputs == 30_000 * (4 + 8) + 1001 * 8
    assert parts.gradients == 30_000 * (16 * 4 + 8) and parts.activations < 4 * MIB


def test_a_sparse_sample():
    sample = nd.eye(4, 1000).tostype("csr")
    assert autofit.estimate(Factors(1000), sample).breakdown(100).inputs == 100 * (4 + 8) + 101 * 8


def test_max_batch_stays_within_the_limit_and_within_mxnets_arrays():
    found = autofit.estimate(stack(nn.Dense(1000)), (1, 10), method="shapes")
    assert 0.9 * GIB < found.peak_bytes(found.max_batch("1GiB")) < GIB
    assert found.max_batch(1000) == 0
    assert found.max_batch(2**62) <= found.batch_ceiling == MOST_ELEMENTS // 1000


def test_a_gpu_that_is_not_here():
    assert autofit.estimate(noisy(), IMAGE, method="shapes", ctx=mx.gpu(99)).peak_bytes(8) > 0
    with pytest.raises(autofit.UsageError, match="sees no gpu"):
        autofit.estimate(noisy(), IMAGE, ctx=mx.gpu(99))


def test_the_reports_agree():
    found = autofit.estimate(noisy(), IMAGE, method="shapes")
    report = json.loads(found.to_json([4, 16], "1GiB"))
    assert [batch["peak_bytes"] for batch in report["batches"]] == [found.peak_bytes(4), found.peak_bytes(16)]
    assert report["max_batch"] == found.max_batch(GIB) and f"{report['max_batch']:,}" in found.table([4], GIB)
    assert "from shapes" in str(found)
    (limit,) = found.plot(memory_limit="1GiB").axes[0].lines
    assert list(limit.get_ydata()) == [1024, 1024]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "needs the net's inputs"),
        ([np.zeros(IMAGE)], {}, "NDArrays"),
        ([(2, 0, 8, 8)], {}, "no shape"),
        ([(2, 3.5, 8, 8)], {}, "no shape"),
        ([(2, 3, 10**10, 10**10)], {}, f"allows {MOST_ELEMENTS:,}"),
        ([(2, 3)], {}, "fails on inputs of shape"),
        ([(2, 3)], {"method": "shapes"}, r"inputs of shape \(2, 3\)"),
        ([IMAGE, IMAGE], {}, "fails on inputs"),
        ([IMAGE], {"method": "guess"}, "method must be"),
        ([IMAGE], {"optimizer": "adan"}, "adam"),
        ([IMAGE], {"optimizer_params": {"speed": 1}}, "speed"),
        ([IMAGE], {"dtype": "float31"}, "no data type"),
        ([IMAGE], {"nonzeros": 5}, "non-zeros"),
        ([IMAGE], {"batch_axis": 4}, "no axis"),
        ([IMAGE], {"ctx": [mx.cpu()]}, "one device"),
        ([IMAGE], {"training": False, "recompute": True}, "one or the other"),
        ([IMAGE], {"named": {"mask": IMAGE}}, "no further input named 'mask'"),
        ([IMAGE], {"named": [IMAGE]}, "must be a dict"),
        ([IMAGE], {"labels": (2,)}, "loss must be a function"),
        ([IMAGE], {"loss": lambda out: out.detach()}, "Nothing that the loss returns"),
        ([IMAGE], {"loss": gluon.loss.L2Loss()}, "net or the loss fails"),
    ],
)
def test_bad_arguments(inputs, options, message):
    with pytest.raises(autofit.UsageError, match=message):
        autofit.estimate(noisy(), *inputs, **options)


@pytest.mark.parametrize("bad", [0, -1, True, "many", None, float("nan")])
def test_bad_sizes(bad):
    found = autofit.estimate(noisy(), IMAGE, method="shapes")
    for method in (found.peak_bytes, found.max_batch):
        with pytest.raises(autofit.UsageError):
            method(bad)
