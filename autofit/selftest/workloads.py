"""The checks' nets, and the plain Gluon steps that autofit's must equal.

Activations are smooth: with ReLU, rounding alone flips units, and moves a gradient more than some faults do.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

MODES = ("imperative", "hybridized", "static")
FORMS = ("loop", "forward_backward")
_CLASSES = 10


def stack(*layers: gluon.Block) -> gluon.Block:
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def convolutional(live_batchnorm: bool = False) -> gluon.Block:
    def stage() -> gluon.Block:
        convolution = nn.Conv2D(16, 3, padding=1, use_bias=False)
        return stack(convolution, nn.BatchNorm(use_global_stats=not live_batchnorm), nn.Activation("tanh"))

    return stack(stage(), stage(), stage(), nn.GlobalAvgPool2D(), nn.Dense(_CLASSES))


def deep(live_batchnorm: bool) -> gluon.Block:
    """With enough layers that each strategy is the best at some limit."""

    def stage(kernel: int) -> gluon.Block:
        convolution = nn.Conv2D(8, kernel, padding=kernel // 2, use_bias=False)
        return stack(convolution, nn.BatchNorm(use_global_stats=not live_batchnorm), nn.Activation("tanh"))

    return stack(*map(stage, (3, 1, 1) * 4), nn.GlobalAvgPool2D(), nn.Dense(_CLASSES))


def dense() -> gluon.Block:
    return stack(nn.Dense(32, "tanh"), nn.LayerNorm(), nn.Dense(32, "tanh"), nn.Dense(_CLASSES))


def recurrent() -> gluon.Block:
    return stack(gluon.rnn.LSTM(16, 2, layout="NTC"), nn.Dense(_CLASSES))


def in_mode(net: gluon.Block, mode: str) -> gluon.Block:
    net.hybridize(mode != "imperative", static_alloc=mode == "static", static_shape=mode == "static")
    return net


class Workload(NamedTuple):
    net: gluon.Block
    x: nd.NDArray
    y: nd.NDArray

    @staticmethod
    def of(build: Callable[[], gluon.Block], shape: tuple[int, ...], mode: str = "imperative") -> Workload:
        """The same weights and batch at each call, on the default device."""
        numbers = np.random.RandomState(0)
        x, y = nd.array(numbers.standard_normal(shape) + 0.5), nd.array(numbers.randint(_CLASSES, size=shape[0]))
        mx.random.seed(0)
        net = build()
        net.initialize(mx.init.Xavier(), x.context)
        net(x[:2]).wait_to_read()
        return Workload(in_mode(net, mode), x, y)

    def loss(self, x: nd.NDArray, y: nd.NDArray) -> nd.NDArray:
        return -nd.pick(nd.log_softmax(self.net(x)), y)

    def gradients(self, trainer: Any = None, form: str = "loop") -> list[np.ndarray]:
        """Of one step, which a trainer also completes."""
        if form == "loop":
            with autograd.record():
                loss = self.loss(self.x, self.y)
            loss.backward()
        else:
            trainer.forward_backward(self.loss, self.x, self.y)
        found = [param.grad().asnumpy() for param in self.net.collect_params().values() if param.grad_req != "null"]
        if trainer is not None:
            trainer.step(len(self.x))
        return found

    def statistics(self) -> list[np.ndarray]:
        """Each BatchNorm's running mean and variance, in the net's order."""
        return [param.data().asnumpy() for param in self.net.collect_params(".*running_").values()]
