"""Operators whose output rows each read a window of input rows. Their rules state that geometry, and nothing else.

Away from the edges a part runs without padding, on exactly what it needs. At an edge it keeps the operator's own
padding, which is on both sides, and what has seen the false one is cropped by the driver.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Optional

from ..nodes import Node, Shape
from ..rows import Interval, Reach, Rows, Split, Window
from .cutting import Rule, ndim, value_at


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _with(items: tuple, at: int, item: object) -> tuple:
    return (*items[:at], item, *items[at + 1 :])


@dataclass(frozen=True)
class Sliding:
    """Convolution and pooling."""

    rows: int  # of the input
    stride: int
    width: int
    pads: Shape
    at: int  # among the axes of the kernel
    convention: str

    @property
    def margin(self) -> int:
        return max(0, self.width - self.stride)

    def reach(self, wanted: Interval) -> Reach:
        stride, pad = self.stride, self.pads[self.at]
        start, stop = wanted.start * stride - pad, (wanted.stop - 1) * stride - pad + self.width
        if start >= 0 and stop <= self.rows:
            read, first, pad = Interval(start, stop), wanted.start, 0
        else:  # it must begin on the stride's grid, and hold one whole window
            first = max(0, min(start, self.rows - max(1, self.width - 2 * pad)) // stride)
            read = Interval(first * stride, min(self.rows, max(stop, first * stride + 1)))
        spare = read.length + 2 * pad - self.width
        counts = {"valid": spare // stride + 1, "full": _ceil(spare, stride) + 1, "same": _ceil(read.length, stride)}
        return Reach(read, Interval(first, first + counts[self.convention]), (("pad", _with(self.pads, self.at, pad)),))


@dataclass(frozen=True)
class Spreading:
    """Deconvolution, whose padding only crops its output."""

    rows: int
    step: int
    width: int
    pads: Shape
    adjustments: Shape
    at: int

    @property
    def stride(self) -> float:
        return 1 / self.step

    @property
    def margin(self) -> float:
        return max(0, self.width / self.step - 1)

    def reach(self, wanted: Interval) -> Reach:
        step, width, pad = self.step, self.width, self.pads[self.at]
        low, high = wanted.start + pad, wanted.stop + pad
        start = max(0, min(_ceil(low - width + 1, step), low // step, self.rows - 1))
        stop = min(self.rows, max(_ceil(high, step), _ceil(high - width, step) + 1))
        beyond = self.adjustments[self.at] * (stop == self.rows)
        pads, adjustments = _with(self.pads, self.at, 0), _with(self.adjustments, self.at, beyond)
        attrs = ("pad", pads), ("adj", adjustments), ("target_shape", ())
        return Reach(
            Interval(start, stop), Interval(start * step - pad, (stop - 1) * step - pad + width + beyond), attrs
        )


@dataclass(frozen=True)
class Scaling:
    """`down` rows of the input become `up` of the output, which also see `halo` more on each side."""

    rows: int
    up: int = 1
    down: int = 1
    halo: int = 0

    @property
    def stride(self) -> float:
        return self.down / self.up

    @property
    def margin(self) -> int:
        return 2 * self.halo

    def reach(self, wanted: Interval) -> Reach:
        start = max(0, wanted.start // self.up - self.halo)
        stop = min(self.rows // self.down, _ceil(wanted.stop, self.up) + self.halo)
        return Reach(Interval(start * self.down, stop * self.down), Interval(start * self.up, stop * self.up))


@dataclass(frozen=True)
class Padding:
    rows: int
    widths: Shape  # before and after each axis
    axis: int
    stride = 1
    margin = 0

    def reach(self, wanted: Interval) -> Reach:
        before, after = self.widths[2 * self.axis : 2 * self.axis + 2]
        start, stop = wanted.start - before, wanted.stop - before
        own = before * (start < 0), after * (stop > self.rows)
        # A reflection reads as many rows as it adds, beside the last one.
        start = max(0, min(start, self.rows - 1 - own[1]))
        stop = min(self.rows, max(stop, own[0] + 1))
        widths = (*self.widths[: 2 * self.axis], *own, *self.widths[2 * self.axis + 2 :])
        made = Interval(start + before - own[0], stop + before + own[1])
        return Reach(Interval(start, stop), made, (("pad_width", widths),))


@dataclass(frozen=True)
class Cropping:
    first: int
    stride: int
    attrs: tuple[tuple[str, object], ...]  # which take all rows that they are given
    margin = 0

    def reach(self, wanted: Interval) -> Reach:
        read = Interval(self.first + wanted.start * self.stride, self.first + (wanted.stop - 1) * self.stride + 1)
        return Reach(read, wanted, self.attrs)


@dataclass(frozen=True)
class Mirroring:
    rows: int
    stride = 1
    margin = 0

    def reach(self, wanted: Interval) -> Reach:
        return Reach(Interval(self.rows - wanted.stop, self.rows - wanted.start), wanted)


Geometry = Callable[[Node, int], Optional[Window]]
"""Along that axis of the first input, and of the output."""


def windowed(geometry: Geometry) -> Rule:
    """The other inputs are weights."""

    def rule(node: Node, at: int, rows: Rows) -> Split | None:
        source, result, axis = node.inputs[0].shape, node.outputs[0].shape, rows.axis
        is_by_element = rows.count == value_at(node, at).shape[axis]
        if at not in (0, len(node.inputs)) or len(node.outputs) > 1 or not is_by_element:
            return None
        if (window := geometry(node, axis)) is None:
            return None
        weights = [None] * (len(node.inputs) - 1)
        return Split((Rows(axis, 1, source[axis]), *weights), (Rows(axis, 1, result[axis]),), window=window)

    return rule


def spatial_axes(node: Node) -> range:
    first = 2 if node.op.is_channels_first else 1
    return range(first, first + ndim(node) - 2)


def _along_each(node: Node, name: str, default: int) -> Shape:
    return node.op.integers(name) or (default,) * (ndim(node) - 2)


def _widths(node: Node) -> Shape:
    return tuple(
        (size - 1) * step + 1 for size, step in zip(_along_each(node, "kernel", 1), _along_each(node, "dilate", 1))
    )


def sliding(node: Node, axis: int) -> Window | None:
    if axis not in spatial_axes(node) or node.op.flag("global_pool"):
        return None
    at, convention = spatial_axes(node).index(axis), node.op.get("pooling_convention", "valid")
    stride, pads = _along_each(node, "stride", 1)[at], _along_each(node, "pad", 0)
    return Sliding(node.inputs[0].shape[axis], stride, _widths(node)[at], pads, at, convention)


def spreading(node: Node, axis: int) -> Window | None:
    if axis not in (axes := spatial_axes(node)):
        return None
    steps, widths, source, at = _along_each(node, "stride", 1), _widths(node), node.inputs[0].shape, axes.index(axis)
    if steps[at] > 1 and _along_each(node, "dilate", 1)[at] > 1:  # MXNet's own kernel then depends on the position
        return None
    pads, adjustments = _along_each(node, "pad", 0), _along_each(node, "adj", 0)
    if any(targets := node.op.integers("target_shape")):
        excess = [s * (source[a] - 1) + width - target for a, s, width, target in zip(axes, steps, widths, targets)]
        pads, adjustments = tuple((each + 1) // 2 for each in excess), tuple(each % 2 for each in excess)
    return Spreading(source[axis], steps[at], widths[at], pads, adjustments, at)


def upsampling(node: Node, axis: int) -> Window | None:
    is_nearest = node.op.get("sample_type") == "nearest"
    if axis < 2 or (is_nearest and len(node.inputs) > 1):
        return None
    return Scaling(node.inputs[0].shape[axis], node.op.get("scale"), halo=0 if is_nearest else 1)


def shuffling(node: Node, axis: int) -> Window | None:
    """Between depth and space."""
    factor = {"up" if node.op.name == "depth_to_space" else "down": node.op.get("block_size")}
    return Scaling(node.inputs[0].shape[axis], **factor) if axis > 1 else None


def padding(node: Node, axis: int) -> Window | None:
    return Padding(node.inputs[0].shape[axis], node.op.integers("pad_width"), axis) if axis > 1 else None


def cropping(node: Node, axis: int) -> Window | None:
    rows = node.inputs[0].shape[axis]
    attrs: dict[str, object]
    if node.op.name == "slice_axis":
        (begin,), step, attrs = node.op.integers("begin") or (0,), 1, {"begin": 0, "end": None}
        if axis != node.op.axis(ndim(node)):
            return None
    else:
        begins, ends, steps = (node.op.integers(name) for name in ("begin", "end", "step"))
        if axis >= len(begins):
            return None
        begin, step = begins[axis] or 0, (steps[axis] if axis < len(steps) else None) or 1
        attrs = {"begin": _with(begins, axis, 0), "end": _with(ends, axis, None)}
    return Cropping(begin + rows * (begin < 0), step, tuple(attrs.items())) if step > 0 and begin >= -rows else None


def mirroring(node: Node, axis: int) -> Window | None:
    return Mirroring(node.inputs[0].shape[axis]) if axis in node.op.axes("axis", ndim(node)) else None
