"""Operators that cannot be deferred, or not as others are: custom, sparse, of unknown shape, or not in the table."""

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from autofit.graph.operators import TABLE
from tests.support import differential
from tests.support.differential import CLASSES, FEATURES, ROWS, deep_mlp, idiom
from tests.support.nets import cross_entropy, in_mode, labels, stack

CALLS = []


class Centre(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        CALLS.append(("forward", len(in_data[0])))
        self.assign(out_data[0], req[0], in_data[0] - in_data[0].asnumpy().mean())

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        CALLS.append(("backward", len(in_data[0])))
        self.assign(in_grad[0], req[0], out_grad[0] - out_grad[0].mean())


@mx.operator.register("centre_for_tracing")
class CentreProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Centre()


def between_layers(function):
    return deep_mlp(nn.HybridLambda(function))


@idiom
def test_a_custom_operator_runs_once_and_whole(s):
    CALLS.clear()
    loss = s.loss(s.trained(lambda: between_layers(lambda F, x: F.Custom(x, op_type="centre_for_tracing"))))
    s.see(*[loss] * (s.number == 1))
    s.step(loss)
    nd.waitall()
    s.see(loss, list(CALLS))


@idiom(modes=["imperative", "hybrid"])  # with `static_alloc` it fails in plain Gluon
def test_foreach(s):
    def running_sum(F, x):
        return F.contrib.foreach(lambda row, total: (F.tanh(row + total), (row + total) / 2), x, x.mean(axis=0))[0]

    s.step(s.loss(s.trained(lambda: between_layers(running_sum))))


@idiom(is_planned=False)  # a compiled graph of unknown shapes runs whole
def test_cond(s):
    def branch(F, x):
        # In a symbol, MXNet leaves the gradient for the branch that is not taken undefined.
        given = x if F is nd else F.stop_gradient(x)
        return x * F.contrib.cond(given.sum() > 0, lambda: given * 2, lambda: F.sin(given))

    net = s.trained(lambda: between_layers(branch))
    s.once(lambda: [net.hybridize(False), net(s.x), in_mode(net, s.mode)])  # no shape is inferred through a branch
    s.step(s.loss(net))


@idiom
def test_boolean_mask_in_the_loss(s):
    with autograd.record():
        loss = nd.contrib.boolean_mask(cross_entropy(s.net(s.x), s.y), s.y > 0)
    s.step(loss)
    s.see(loss)


@idiom(is_planned=False, modes=["imperative", "hybrid"])
def test_boolean_mask_in_the_net(s):
    net = s.trained(lambda: stack(nn.Dense(5, in_units=FEATURES), nn.HybridLambda(positive_rows)))
    with autograd.record():
        out = net(s.x)
    s.step(out)
    s.see(out)


def positive_rows(F, x):
    return F.contrib.boolean_mask(x, F.sum(x, axis=1) > 0)


@idiom
def test_operators_with_several_outputs(s):
    with autograd.record():
        out = s.net(s.x)
        (values, indices), (mean, variance) = out.topk(k=2, ret_typ="both"), nd.moments(out, axes=0)
        loss = values.sum(axis=1) * indices.sum(axis=1) + (mean * variance).sum()
    s.step(loss)
    s.see(indices, variance, out.shape_array(), out.size_array())


@idiom(is_planned=False, modes=["imperative"])
def test_a_csr_input(s):
    class Sparse(gluon.Block):
        def __init__(self):
            super().__init__()
            self.weight, self.body = self.params.get("weight", shape=(FEATURES, 7)), deep_mlp()

        def forward(self, x):
            s.see(x.stype, type(x).__name__)
            return self.body(nd.sparse.dot(x, self.weight.data()))

    s.x = s.x.relu().tostype("csr")
    s.step(s.loss(s.trained(lambda: Sparse())))


@pytest.mark.filterwarnings("ignore:.*accumulate the sparse gradient")
@idiom
def test_a_sparse_gradient(s):
    net = s.trained(lambda: stack(nn.Embedding(30, 6, sparse_grad=True), deep_mlp()), "adam", {"epsilon": 0.1})
    s.x = labels(30, ROWS, 2, seed=s.number)
    s.loss(net).backward()
    s.see(net[0].weight.grad().stype, net[0].weight.grad().indices)
    s.step()


@pytest.mark.filterwarnings("ignore:.*accumulate the sparse gradient")
@idiom(modes=["imperative"])
def test_a_row_sparse_weight(s):
    def build():
        net = nn.Sequential()
        net.add(gluon.contrib.nn.SparseEmbedding(30, 6), deep_mlp())
        return net

    net = s.trained(build)
    s.x = labels(30, ROWS, 2, seed=s.number)
    loss = s.loss(net)
    s.step(loss)
    s.see(loss)


@idiom
def test_a_sparse_array_in_the_loss(s):
    with autograd.record():
        out = s.net(s.x)
        loss = (out * s.y.one_hot(CLASSES).tostype("row_sparse")).tostype("default") + out.square()
    s.step(loss)


@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
def test_an_operator_that_the_table_lacks_runs_whole_and_once(mode, monkeypatch):
    monkeypatch.delitem(TABLE, "arcsinh")

    def step(s):
        s.step(s.loss(s.trained(lambda: differential.deep_mlp(nn.HybridLambda("arcsinh")))))

    ran = differential.compare(step, mode, "both").ran
    rows = [shapes[0][0] for name, shapes in ran if name == "arcsinh"]
    assert rows == [ROWS] * differential.STEPS * (mode == "hybrid")  # a lone call has run before any plan
