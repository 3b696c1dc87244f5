"""Operators that move, join, repeat or make up elements and compute nothing."""

from __future__ import annotations

import math
from typing import Iterable, Iterator, Sequence

from ...graph.nodes import Node, Operator, Shape
from ..rows import Rows, Split
from . import attributes
from .axes import Axes, aligned, all_but, broadcasting, in_place, ndim, value_at


def _reshape(node: Node, at: int, rows: Rows) -> Split | None:
    """The elements keep their order, so the rows lie wherever as many blocks of them come before."""
    if node.op.get("order", "C") != "C":
        return None
    blocks = math.prod(value_at(node, at).shape[: rows.axis]) * rows.outer
    other = _find_rows(value_at(node, 1 - at).shape, blocks, rows.count)
    if other is None:
        return None
    source, result = (other, rows) if at else (rows, other)
    return Split((source,), (result,), resize=_as_reshape)


def _find_rows(shape: Shape, blocks: int, count: int) -> Rows | None:
    for axis, length in enumerate(shape):
        if length % (blocks * count) == 0:
            return Rows(axis, blocks, count)
        if blocks % length:
            break
        blocks //= length
    return None


def _as_reshape(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    """Spelled out, since Reshape's codes and a bare `squeeze` would read a part's shape in another way."""
    return Operator("Reshape", {"shape": outputs[0]})


def _permuted(order: Iterable[int]) -> Iterator[Axes]:
    return (Axes([source], [axis]) for axis, source in enumerate(order))


def _transpose(node: Node) -> Iterator[Axes]:
    return _permuted(attributes.axes(node.op, "axes", ndim(node)) or reversed(range(ndim(node))))


def _swap_axes(node: Node) -> Iterator[Axes]:
    one, other = (attributes.axis(node.op, ndim(node), 0, name) for name in ("dim1", "dim2"))
    return _permuted({one: other, other: one}.get(axis, axis) for axis in range(ndim(node)))


def _unsliced(op: Operator, source: Shape, result: Shape) -> list[int]:
    steps = dict(enumerate(attributes.integers(op, "step")))
    return [axis for axis, length in enumerate(source) if length == result[axis] and steps.get(axis) in (None, 1)]


def _slice(node: Node) -> Iterator[Axes]:
    for name in ("begin", "end"):
        attributes.integers(node.op, name)  # a resize is too late to find them unreadable
    return in_place(node, _unsliced(node.op, node.inputs[0].shape, node.outputs[0].shape))


def _resize_slice(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    whole = _unsliced(op, inputs[0], outputs[0])
    begin = tuple(0 if axis in whole else at for axis, at in enumerate(attributes.integers(op, "begin")))
    end = tuple(inputs[0][axis] if axis in whole else at for axis, at in enumerate(attributes.integers(op, "end")))
    return op.with_attrs(begin=begin, end=end)


def _resize_slice_axis(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    return op.with_attrs(begin=0, end=None) if inputs[0] == outputs[0] else op


def _split(node: Node) -> Iterator[Axes]:
    along, count = attributes.axis(node.op, ndim(node), 1), len(node.outputs)
    squeezes = attributes.flag(node.op, "squeeze_axis")
    for axis in all_but(node, along):
        yield Axes([axis], [axis - (squeezes and axis > along)] * count)
    if node.op.name == "SliceChannel" and not squeezes:
        yield Axes([along], [along] * count, end_to_end=True)


def _concat(node: Node) -> Iterator[Axes]:
    name, default = ("dim", 1) if node.op.name == "Concat" else ("axis", None)
    along = attributes.axis(node.op, ndim(node), default, name)
    return (Axes([axis] * len(node.inputs), [axis], end_to_end=axis == along) for axis in range(ndim(node)))


def _stack(node: Node) -> Iterator[Axes]:
    new = attributes.axis(node.op, ndim(node) + 1, 0)
    return (Axes([axis] * len(node.inputs), [axis + (axis >= new)]) for axis in range(ndim(node)))


def _reverse(node: Node) -> Iterable[Axes]:
    flipped = attributes.axes(node.op, "axis", ndim(node))
    return in_place(node, all_but(node, *flipped)) if flipped else ()


def _repeat(node: Node) -> Iterator[Axes]:
    along = attributes.axis(node.op, ndim(node))
    for axis, length in enumerate(node.inputs[0].shape):
        yield Axes([None if axis == along and length == 1 else axis], [axis])


def _resize_repeat(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    return op.with_attrs(repeats=math.prod(outputs[0]) // math.prod(inputs[0]))


def _tile(node: Node) -> Iterator[Axes]:
    source, result = node.inputs[0].shape, node.outputs[0].shape
    for axis in range(len(result)):
        own = axis - len(result) + len(source)
        yield Axes([own if own >= 0 and source[own] > 1 else None], [axis], end_to_end=True)


def _resize_tile(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    source = (1,) * (len(outputs[0]) - len(inputs[0])) + inputs[0]
    return op.with_attrs(reps=tuple(length // own for length, own in zip(outputs[0], source)))


def _with_shape(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    return op.with_attrs(shape=outputs[0])


def _as_broadcast_to(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    return Operator("broadcast_to", {"shape": outputs[0]})


RULES = {
    "Reshape Flatten expand_dims squeeze _np_reshape _npx_reshape _np_squeeze": _reshape,
    "transpose _np_transpose": aligned(_transpose),
    "SwapAxis": aligned(_swap_axes),
    "slice": aligned(_slice, _resize_slice),
    "slice_axis": aligned(_slice, _resize_slice_axis),
    "SliceChannel _split_v2": aligned(_split),
    "Concat _npi_concatenate": aligned(_concat),
    "stack _npi_stack": aligned(_stack),
    "reverse": aligned(_reverse),
    "repeat": aligned(_repeat, _resize_repeat),
    "tile": aligned(_tile, _resize_tile),
    "broadcast_to _npi_broadcast_to _zeros _ones _full _npi_zeros _npi_ones": aligned(broadcasting, _with_shape),
    "broadcast_axis": aligned(broadcasting, _as_broadcast_to),
    "Pad depth_to_space space_to_depth": aligned(lambda node: in_place(node, [0])),
}
