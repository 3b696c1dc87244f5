"""What the programs share."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, TypeVar

import mxnet as mx
from mxnet.gluon import Block, nn

from tests.support.nets import stack

Net = TypeVar("Net", bound=Block)


class Program(NamedTuple):
    nets: Sequence[Block]  # those that are trained
    step: Callable[[int], Sequence[float]]  # takes the step's number, and gives what the script would log


def ready(net: Net, init: mx.init.Initializer | None = None) -> Net:
    net.initialize(init or mx.init.Xavier(magnitude=6))
    net.hybridize()
    return net


def conv_bn(width: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.HybridSequential:
    conv = nn.Conv2D(width, kernel, stride, kernel // 2 * dilation, dilation, use_bias=False)
    return stack(conv, nn.BatchNorm(), nn.ELU())
