"""Dense has no float16 kernel on a CPU, so gradients are checked with AMP told to cast `broadcast_mul`."""

import contextlib
import json
import threading
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp
from mxnet.gluon import nn, rnn

from autofit.internals.casts import forget_casts, sharing_casts
from tests.support import memcap
from tests.support.isolation import isolated

WIDTH = 16
FORMS = ["imperative", "cell", "static cell", "unrolled", "static unrolled", "nested"]


class Cell(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(1, WIDTH))

    def hybrid_forward(self, F, x, h, weight):
        product = F.cast(F.broadcast_mul(F.broadcast_add(x, h), weight), "float32")
        return F.tanh(F.mean(product, axis=1, keepdims=True))


class Steps(nn.HybridBlock):
    def __init__(self, cell, steps):
        super().__init__()
        self.cell, self.steps = cell, steps

    def hybrid_forward(self, F, x, h):
        outputs = []
        for _ in range(self.steps):
            h = self.cell(x, h)
            outputs.append(h)
        return F.mean(F.concat(*outputs, dim=1), axis=1, keepdims=True)


def init():
    amp.lists.symbol_fp16.WIDEST_TYPE_CASTS.remove("broadcast_mul")  # it is to be treated as Dense is
    amp.init(target_precision_ops=["broadcast_mul"])


def build(form, steps):
    cell = Cell()
    cell.initialize(mx.init.Constant(mx.nd.array(np.random.RandomState(0).rand(1, WIDTH))))
    inner = Steps(cell, 2) if form == "nested" else cell
    net = Steps(inner, steps // 2 if form == "nested" else steps)
    if form != "imperative":
        static = form.startswith("static")
        (net if form.endswith("unrolled") else inner).hybridize(static_alloc=static, static_shape=static)
    return net, cell.weight


def run(net, ctx=None):
    return net(mx.nd.array(np.random.RandomState(1).rand(3, WIDTH), ctx), mx.nd.zeros((3, 1), ctx))


def gradient(net, weight, ctx=None):
    with autograd.record():
        output = run(net, ctx)
    output.backward()
    return weight.grad(ctx).asnumpy()


def casts_of_variables(symbol, named):
    nodes = json.loads(symbol.tojson(remove_amp_cast=False))["nodes"]
    return sum(node["op"] == "amp_cast" and named(nodes[node["inputs"][0][0]]["name"]) for node in nodes)


def recorded_casts(net):
    with autograd.record():
        output = run(net)
    return casts_of_variables(autograd.get_symbol(output), lambda name: name.startswith("var"))


def compare_with_stock(form, grad_req):
    init()
    expected = gradient(*build(form, 30))
    with sharing_casts():
        net, weight = build(form, 30)
        weight.grad_req = grad_req
        for _ in range(2):
            found = gradient(net, weight)
        # A sum in half precision would be off by 1e-3.
        np.testing.assert_allclose(found, expected * (2 if grad_req == "add" else 1), rtol=2e-6)
        assert [recorded_casts(build(form, steps)[0]) for steps in (2, 20)] == [1, 1]


@pytest.mark.parametrize(("form", "grad_req"), [*((form, "write") for form in FORMS), ("cell", "add")])
def test_one_cast_gives_the_gradient_of_a_cast_for_each_use(form, grad_req):
    isolated(compare_with_stock, form, grad_req)


class Wide(nn.HybridBlock):
    """Its activations are nothing beside its weight."""

    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(1, 1 << 13), init="ones")

    def hybrid_forward(self, F, x, weight):
        return F.mean(F.cast(F.broadcast_mul(x, weight), "float32"), axis=1, keepdims=True)


def peak_in_half_copies(hybridize, steps):
    layers = [Wide() for _ in range(3)]
    for layer in layers:
        layer.initialize()
        layer.hybridize(hybridize)
    x = mx.nd.ones((1, 1))
    mx.nd.waitall()
    before = memcap.live()
    memcap.reset_peak()
    with autograd.record():
        for layer in layers * steps:
            x = layer(x)
    x.backward()
    mx.nd.waitall()
    return (memcap.peak() - before) / (2 * layers[0].weight.data().size)


def copies_for_each_use(hybridize):
    def growth():
        return (peak_in_half_copies(hybridize, 50) - peak_in_half_copies(hybridize, 10)) / (3 * 40)

    init()
    stock = growth()
    with sharing_casts():
        return stock, growth()


@pytest.mark.parametrize("hybridize", [False, True])
def test_neither_forward_nor_backward_keeps_a_copy_for_each_use(hybridize):
    stock, shared = isolated(copies_for_each_use, hybridize)
    assert stock > 0.8
    assert shared < 0.25


def lstm_gradients_in_bfloat16(hybridize):
    def gradients():
        mx.random.seed(0)
        cell = rnn.LSTMCell(8, input_size=8)
        cell.initialize()
        cell.h2h_bias.grad_req = "null"
        cell.hybridize(hybridize)
        with autograd.record():
            outputs, _ = cell.unroll(12, mx.nd.random.normal(shape=(3, 12, 8)), merge_outputs=True)
        outputs.backward()
        return [param.grad().asnumpy() for param in cell.collect_params().values() if param.grad_req != "null"]

    amp.init("bfloat16")
    stock = gradients()
    with sharing_casts():
        return stock, gradients()


@pytest.mark.skipif("avx512_bf16" not in Path("/proc/cpuinfo").read_text(), reason="this CPU has no bfloat16")
@pytest.mark.parametrize("hybridize", [False, True])
def test_an_lstm_in_bfloat16_has_the_same_gradient_bit_for_bit(hybridize):
    for stock, shared in zip(*isolated(lstm_gradients_in_bfloat16, hybridize)):
        assert stock.any()
        np.testing.assert_array_equal(shared, stock)


def count_in_unrolled_lstm():
    def count(steps):
        cell = rnn.LSTMCell(4, input_size=4)
        outputs, _ = cell.unroll(steps, mx.sym.var("x"), merge_outputs=True)
        return casts_of_variables(outputs, lambda name: name in cell.collect_params())

    with sharing_casts():
        amp.init()
        shared = [count(5), count(50)]
    return shared, count(50)


def test_an_lstm_has_one_cast_for_each_weight_and_bias():
    assert isolated(count_in_unrolled_lstm) == ([4, 4], 200)


def write_in_every_way(form, folder):
    init()
    with sharing_casts():
        net, weight = build(form, 6)
        net.save_parameters(folder + "/net.params")
        trainer = gluon.Trainer([weight], "sgd", {"learning_rate": 5})
        view = weight.data()[0]
        writes = [
            lambda: weight.set_data(weight.data() * 2),
            lambda: net.load_parameters(folder + "/net.params"),
            lambda: weight.data().__imul__(0.5),
            lambda: view.__setitem__(slice(2, 9), 3),
            lambda: weight.data().__setitem__(slice(None), np.full(weight.shape, 0.1)),
            lambda: trainer.step(1),
            lambda: weight.initialize(mx.init.Constant(0.7), force_reinit=True),
        ]
        for write in writes:
            before = gradient(net, weight), run(net).asnumpy()
            write()
            fresh, its_weight = build(form, 6)
            its_weight.set_data(weight.data())
            np.testing.assert_array_equal(run(net).asnumpy(), run(fresh).asnumpy())
            np.testing.assert_array_equal(gradient(net, weight), gradient(fresh, its_weight))
            assert not np.allclose(run(net).asnumpy(), before[1])


@pytest.mark.parametrize("form", ["imperative", "cell", "unrolled"])
def test_a_cast_is_never_stale(form, tmp_path):
    isolated(write_in_every_way, form, str(tmp_path))


def reuse_across_graphs():
    init()
    expected = gradient(*build("cell", 6))
    with sharing_casts():
        net, weight = build("cell", 6)
        run(net)  # cast while nothing is recorded
        for _ in range(2):  # the second time, backward has freed the graph of the first
            np.testing.assert_allclose(gradient(net, weight), expected, rtol=1e-6)

        with autograd.record():
            outputs = [run(net), run(net)]
        for output in outputs:
            output.backward()
            np.testing.assert_allclose(weight.grad().asnumpy(), expected, rtol=1e-6)

        with autograd.record():
            earlier = run(net)
        weight.set_data(weight.data() * 3)
        run(net)
        forget_casts()
        earlier.backward()
        np.testing.assert_allclose(weight.grad().asnumpy(), expected, rtol=1e-6)

        net, weight = build("cell", 6)
        weight.reset_ctx([mx.cpu(0), mx.cpu(1)])
        gradient(net, weight, mx.cpu(0))
        worker = threading.Thread(target=gradient, args=(net, weight, mx.cpu(1)))
        worker.start()
        worker.join()
        for grad in weight.list_grad():
            np.testing.assert_allclose(grad.asnumpy(), expected, rtol=1e-6)


def test_each_graph_gets_its_own_gradient_from_a_shared_cast():
    isolated(reuse_across_graphs)


def enter_late_and_leave(form):
    init()
    net, weight = build(form, 8)
    expected = gradient(net, weight)
    stock = recorded_casts(net)
    with sharing_casts():
        assert recorded_casts(net) == 1 != stock
        np.testing.assert_allclose(gradient(net, weight), expected, rtol=1e-6)
    assert recorded_casts(net) == stock


@pytest.mark.parametrize("form", ["cell", "unrolled"])
def test_a_net_that_was_compiled_before_shares_too(form):
    isolated(enter_late_and_leave, form)


def run_loop_and_export(folder):
    class Looping(Steps):
        def hybrid_forward(self, F, x, h):
            _, h = F.contrib.foreach(lambda x, h: ([], self.cell(x, h)), F.stack(x, x), self.cell(x, h))
            return self.cell(x, h)

    init()
    results = []
    for scope in (contextlib.nullcontext, sharing_casts):
        with scope():
            net = Looping(build("imperative", 1)[0].cell, 0)
            net.hybridize()
            results.append(gradient(net, net.cell.weight))
    np.testing.assert_allclose(*results, rtol=1e-6)

    with sharing_casts():
        net, _ = build("unrolled", 8)
        expected = run(net).asnumpy()
        net.export(folder + "/net", remove_amp_cast=False)
    loaded = gluon.SymbolBlock.imports(folder + "/net-symbol.json", ["data0", "data1"], folder + "/net-0000.params")
    np.testing.assert_array_equal(run(loaded).asnumpy(), expected)


def test_loops_and_export_work_as_before(tmp_path):
    isolated(run_loop_and_export, str(tmp_path))


def test_nothing_is_patched_without_amp():
    def hot_paths():
        return gluon.Parameter.data, mx.nd.CachedOp, amp.amp._cast_symbol_NDArray

    before = hot_paths()
    with sharing_casts():
        assert hot_paths() == before
