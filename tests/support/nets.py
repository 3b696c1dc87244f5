"""Small nets, and the plain Gluon runs that autofit's must equal."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

MODES = ("imperative", "hybrid", "static")
WORKLOADS = ("conv", "mlp", "lstm")
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()


def in_mode(net, mode):
    net.hybridize(mode != "imperative", static_alloc=mode == "static", static_shape=mode == "static")
    return net


def stack(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def ready(build, mode="imperative", *sample, seed=0):
    """The same weights at each call. With a sample, deferred parameters are initialised too."""
    mx.random.seed(seed)
    net = build()
    net.initialize(mx.init.Xavier())
    if sample:
        net.forward(*sample)
    return in_mode(net, mode)


def numbers(*shape, seed=0):
    return nd.array(np.random.RandomState(seed).standard_normal(shape))


def labels(classes, *shape, seed=0):
    return nd.array(np.random.RandomState(seed).randint(classes, size=shape))


def small_mlp():
    return stack(nn.Dense(12, "tanh"), nn.Dense(8, "relu"), nn.Dense(4))


def conv(live=False):
    layers = [
        layer
        for width in (16, 32, 32)
        for layer in (nn.Conv2D(width, 3, padding=1), nn.BatchNorm(use_global_stats=not live), nn.Activation("relu"))
    ]
    return stack(*layers, nn.GlobalAvgPool2D(), nn.Dense(10))


def uncuttable():
    """Its pooling has no rule, and so needs a whole picture."""
    pooling = nn.HybridLambda(lambda F, x: F.Pooling_v1(x, kernel=(3, 3), pad=(1, 1), pool_type="avg"))
    return stack(nn.Conv2D(32, 3, padding=1), pooling, nn.GlobalAvgPool2D(), nn.Dense(10))


def mlp():
    layers = [
        layer for _ in range(3) for layer in (nn.Dense(128, flatten=False), nn.LayerNorm(), nn.Activation("relu"))
    ]
    return stack(*layers, nn.GlobalAvgPool1D(), nn.Dense(10))


def lstm():
    return stack(nn.Embedding(500, 64), gluon.rnn.LSTM(128, 2, layout="NTC"), nn.GlobalAvgPool1D(), nn.Dense(10))


def workload(name, rows=64):
    """A net whose activations dwarf its weights, with a batch."""
    y = labels(10, rows)
    if name == "conv":
        return conv, numbers(rows, 3, 48, 48), y
    if name == "mlp":
        return mlp, numbers(rows, 256, 32), y
    return lstm, labels(500, rows, 100), y


def trained(net):
    return [param for param in net.collect_params().values() if param.grad_req != "null"]


def gradient(*nets):
    return np.concatenate([param.grad().asnumpy().ravel() for net in nets for param in trained(net)])


def weights(net):
    return np.concatenate([param.data().asnumpy().ravel() for param in net.collect_params().values()])


def error(got, want):
    return float(np.linalg.norm(np.asarray(got, float) - want) / np.linalg.norm(want))


def backward(net, x, y):
    with autograd.record():
        loss = cross_entropy(net(x), y)
    loss.backward()
    return loss


def summed_gradient(net, x, y, size):
    """The batch's gradient, summed by hand, so that the whole batch never runs."""
    total = 0
    for start in range(0, len(x), size):
        backward(net, x[start : start + size], y[start : start + size])
        total = total + gradient(net).astype(float)
    return total
