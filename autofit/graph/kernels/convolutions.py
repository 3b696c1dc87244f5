"""Which kernels MKLDNN picks for a convolution, and what it keeps for them.

Each of the three passes has a kernel for channels in blocks, or falls back to a matrix product on plain arrays, which
keeps its buffers for good. The conditions are those of oneDNN 2.4, which MXNet 1.9.1 bundles.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ...sizes import GIB, KIB
from ..nodes import Node, Shape
from .backend import Backend
from .calls import PLAIN

_AVX2 = 8  # its block
_COLUMNS_IN_CACHE = 512 * KIB  # the forward pass unfolds the image piece by piece


class Kernel(NamedTuple):
    """The layouts that it takes."""

    source: int
    target: int
    cached: int = 0


class Kernels(NamedTuple):
    forward: Kernel
    data: Kernel
    weights: Kernel


class _Geometry(NamedTuple):
    source: Shape
    target: Shape
    weight: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    @property
    def groups(self) -> int:
        return self.source[1] // self.weight[1]

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.source[1] == self.target[1]

    @property
    def reach(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.weight[2:], self.dilate))


def _runs_forward(shape: _Geometry, block: int) -> bool:
    is_wide = shape.weight[-1] > 7 and max(shape.pad) > 0 and max(shape.stride) > 1
    return block != _AVX2 or shape.is_depthwise or not (shape.pad[-1] > 3 or is_wide)


def _runs_for_data(shape: _Geometry, block: int) -> bool:
    if max(shape.dilate) > 1 and max(shape.stride) > 1:
        return False
    return block != _AVX2 or shape.is_depthwise or shape.pad[-1] <= min(4, shape.source[-1])


def _runs_for_weights(shape: _Geometry, block: int) -> bool:
    is_dilated, fits = max(shape.dilate) > 1, all(a <= b for a, b in zip(shape.reach, shape.source[2:]))
    if shape.is_depthwise:
        return not is_dilated and shape.weight[-1] <= 3
    if block == _AVX2:
        return fits and not is_dilated and shape.weight[-1] < 14 and (shape.source[1] >= block or shape.source[1] == 3)
    return not is_dilated or (fits and max(shape.stride) == 1)


def _columns(shape: _Geometry, threads: int) -> int:
    """The unfolded image of one row and one group."""
    if math.prod(shape.weight[2:]) == 1 and shape.source[2:] == shape.target[2:]:
        return 0
    columns = 4 * math.prod(shape.weight[1:]) * math.prod(shape.target[2:][-2:])
    most = min(GIB, 15 * threads * 4 * sum(map(math.prod, shape[:3])))
    return columns if columns <= most else most // 8  # it then goes in pieces


@functools.lru_cache(maxsize=4096)
def _kernels(shape: _Geometry, blocks: tuple[int, ...], threads: int) -> Kernels:
    """MXNet passes over the kernels that would pad the channels. A source with few channels may stay plain."""
    sources, targets = (each[1] // (1 if shape.is_depthwise else shape.groups) for each in shape[:2])
    # With small images each thread takes rows of its own, and buffers for them.
    copies = threads if math.prod(shape.target[2:]) < 256 * threads and (shape.source[0] > 1 or shape.groups > 2) else 1
    columns = _columns(shape, threads)
    passes = (
        (_runs_forward, 16, threads * min(columns, _COLUMNS_IN_CACHE)),
        (_runs_for_data, 0, threads * columns),
        (_runs_for_weights, 4, copies * (columns + 16 * math.prod(shape.weight))),
    )
    found = []
    for runs, plain_below, cached in passes:
        choices = (
            Kernel(PLAIN if sources % block else block, block)
            for block in blocks
            if targets % block == 0 and runs(shape, block)
            if sources % block == 0 or (shape.groups == 1 and sources < min(block, plain_below))
        )
        found.append(next(choices, Kernel(PLAIN, PLAIN, cached)))
    return Kernels(*found)


def kernels(node: Node, backend: Backend) -> Kernels:
    source, target, weight = node.inputs[0].shape, node.outputs[0].shape, node.inputs[1].shape
    defaults = {"stride": 1, "dilate": 1, "pad": 0}
    steps = [node.op.integers(name) or (default,) * (len(source) - 2) for name, default in defaults.items()]
    if node.op.name == "Convolution":
        return _kernels(_Geometry(source, target, weight, *steps), backend.channel_blocks, backend.threads)
    # A deconvolution is a convolution run backward.
    found = _kernels(_Geometry(target, source, weight, *steps), backend.channel_blocks, backend.threads)
    return Kernels(
        *(Kernel(each.target, each.source, each.cached) for each in (found.data, found.forward, found.weights))
    )
