"""Operators that move, join, repeat or make up elements and compute nothing."""

from __future__ import annotations

import math
from typing import Iterable, Iterator, Sequence

from ..kernels import mkldnn, workspaces
from ..nodes import Node, Operator, Shape
from ..rows import Rows, Split
from . import shape_inputs, windows
from .cutting import Axes, aligned, all_but, broadcasting, in_place, ndim, value_at
from .record import FIRST, INPUTS, NONE, NOTHING, Record, always, spelled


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
    return _permuted(node.op.axes("axes", ndim(node)) or reversed(range(ndim(node))))


def _swap_axes(node: Node) -> Iterator[Axes]:
    one, other = (node.op.axis(ndim(node), 0, name) for name in ("dim1", "dim2"))
    return _permuted({one: other, other: one}.get(axis, axis) for axis in range(ndim(node)))


def _unsliced(op: Operator, source: Shape, result: Shape) -> list[int]:
    steps = dict(enumerate(op.integers("step")))
    return [axis for axis, length in enumerate(source) if length == result[axis] and steps.get(axis) in (None, 1)]


def _slice(node: Node) -> Iterator[Axes]:
    for name in ("begin", "end"):
        node.op.integers(name)  # a resize is too late to find them unreadable
    return in_place(node, _unsliced(node.op, node.inputs[0].shape, node.outputs[0].shape))


def _resize_slice(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    whole = _unsliced(op, inputs[0], outputs[0])
    begin = tuple(0 if axis in whole else at for axis, at in enumerate(op.integers("begin")))
    end = tuple(inputs[0][axis] if axis in whole else at for axis, at in enumerate(op.integers("end")))
    return op.with_attrs(begin=begin, end=end)


def _resize_slice_axis(op: Operator, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Operator:
    return op.with_attrs(begin=0, end=None) if inputs[0] == outputs[0] else op


def _split(node: Node) -> Iterator[Axes]:
    along, count = node.op.axis(ndim(node), 1), len(node.outputs)
    squeezes = node.op.flag("squeeze_axis")
    for axis in all_but(node, along):
        yield Axes([axis], [axis - (squeezes and axis > along)] * count)
    if node.op.name == "SliceChannel" and not squeezes:
        yield Axes([along], [along] * count, end_to_end=True)


def _concat(node: Node) -> Iterator[Axes]:
    name, default = ("dim", 1) if node.op.name == "Concat" else ("axis", None)
    along = node.op.axis(ndim(node), default, name)
    return (Axes([axis] * len(node.inputs), [axis], end_to_end=axis == along) for axis in range(ndim(node)))


def _stack(node: Node) -> Iterator[Axes]:
    new = node.op.axis(ndim(node) + 1, 0)
    return (Axes([axis] * len(node.inputs), [axis + (axis >= new)]) for axis in range(ndim(node)))


def _reverse(node: Node) -> Iterable[Axes]:
    flipped = node.op.axes("axis", ndim(node))
    return in_place(node, all_but(node, *flipped)) if flipped else ()


def _repeat(node: Node) -> Iterator[Axes]:
    along = node.op.axis(ndim(node))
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


def _move_axes(node: Node) -> Iterator[Axes]:
    sources, targets = (node.op.axes(name, ndim(node)) for name in ("source", "destination"))
    order = all_but(node, *sources)
    for target, source in sorted(zip(targets, sources)):
        order.insert(target, source)
    return _permuted(order)


def _rotate(node: Node) -> Iterator[Axes]:
    return in_place(node, all_but(node, *node.op.axes("axes", ndim(node)) or (0, 1)))


def _unchanged(node: Node) -> Iterator[Axes]:
    """For an operator that shows in its shapes which axes it works on: it pads, joins or splits along those."""
    values = (*node.inputs, *node.outputs)
    if len({len(value.shape) for value in values}) == 1:
        axes = [axis for axis in all_but(node) if len({value.shape[axis] for value in values}) == 1]
        yield from in_place(node, axes, data=len(node.inputs))


def _diagonal(node: Node) -> Iterator[Axes]:
    """The other axes come first."""
    square = (node.op.axis(ndim(node), default, name) for default, name in enumerate(("axis1", "axis2")))
    return (Axes([axis], [at]) for at, axis in enumerate(all_but(node, *square)))


_MOVE = Record(saves=NOTHING)
_LINEAR = _MOVE.but(is_affine=always)
_CONCAT = _LINEAR.but(cut=aligned(_concat), workspace=workspaces.BOTH)
_REPEATED = _MOVE.but(grows=True, workspace=workspaces.BACKWARD_ONLY)
_MADE = Record(cut=aligned(broadcasting, _with_shape), fills=True)
_BY_SAMPLE = _MOVE.but(cut=aligned(lambda node: in_place(node, [0])))
_SLICE = _LINEAR.but(region=windows.windowed(windows.cropping), gathers=True)
_LIKE = _MOVE.but(gradient=NONE)

RECORDS = {
    "Reshape Flatten expand_dims squeeze _np_reshape _npx_reshape _np_squeeze": _LINEAR.but(
        cut=_reshape, is_reshape=True, mkldnn=mkldnn.RESHAPE
    ),
    spelled("_np_atleast_{}d", "1 2 3"): Record(gradient=NONE),
    "transpose": _LINEAR.but(cut=aligned(_transpose), mkldnn=mkldnn.REORDER),
    "_np_transpose": _LINEAR.but(cut=aligned(_transpose)),
    "SwapAxis": _MOVE.but(cut=aligned(_swap_axes)),
    "_np_moveaxis": _MOVE.but(cut=aligned(_move_axes)),
    "reverse _npi_flip": _MOVE.but(cut=aligned(_reverse), region=windows.windowed(windows.mirroring)),
    "_np_roll": _MOVE.but(cut=aligned(_reverse)),
    "_npi_rot90": _MOVE.but(cut=aligned(_rotate)),
    "depth_to_space space_to_depth": _BY_SAMPLE.but(region=windows.windowed(windows.shuffling)),
    "Pad": _BY_SAMPLE.but(region=windows.windowed(windows.padding)),
    "_npi_tril": _MOVE.but(cut=aligned(lambda node: in_place(node, range(ndim(node) - 2)))),
    "_np_diagonal _np_trace": _MOVE.but(cut=aligned(_diagonal)),
    "diag _np_diag _np_diagflat": _MOVE,
    "Crop": _MOVE.but(gradient=FIRST, without_shape_input=shape_inputs.CROP),
    # Cutting and joining
    "slice": _SLICE.but(cut=aligned(_slice, _resize_slice), workspace=workspaces.FORWARD_ONLY, mkldnn=mkldnn.REORDER),
    "slice_axis": _SLICE.but(cut=aligned(_slice, _resize_slice_axis)),
    "SliceChannel _split_v2": _MOVE.but(cut=aligned(_split)),
    "Concat": _CONCAT.but(saves=INPUTS, mkldnn=mkldnn.CONCAT),
    "_npi_concatenate": _CONCAT,
    "_rnn_param_concat": Record(saves=INPUTS),
    "stack _npi_stack": _LINEAR.but(cut=aligned(_stack)),
    spelled("_npi_{}", "hstack vstack dstack column_stack hsplit dsplit pad"): _MOVE.but(cut=aligned(_unchanged)),
    # Repeating
    "repeat": _REPEATED.but(cut=aligned(_repeat, _resize_repeat)),
    "tile": _REPEATED.but(cut=aligned(_tile, _resize_tile)),
    "broadcast_to _npi_broadcast_to": _REPEATED.but(cut=aligned(broadcasting, _with_shape), is_affine=always),
    "broadcast_axis": _REPEATED.but(cut=aligned(broadcasting, _as_broadcast_to), is_affine=always),
    # Making up
    "_zeros _ones _npi_zeros _npi_ones": _MADE,
    "_full": _MADE.but(numbers=("value",)),
    "_arange _eye _linspace _zeros_without_dtype": Record(),
    spelled("_npi_{}", "arange eye identity indices logspace blackman hamming hanning"): Record(),
    # Reading another array's shape
    "reshape_like": _MOVE.but(
        gradient=FIRST, without_shape_input=shape_inputs.RESHAPE, is_reshape=True, mkldnn=mkldnn.RESHAPE
    ),
    "broadcast_like": _REPEATED.but(gradient=FIRST, without_shape_input=shape_inputs.BROADCAST),
    "slice_like": _MOVE.but(gradient=FIRST, without_shape_input=shape_inputs.SLICE),
    "zeros_like": _LIKE.but(without_shape_input=shape_inputs.ZEROS),
    "ones_like": _LIKE.but(without_shape_input=shape_inputs.ONES),
    "_npi_full_like": _LIKE.but(without_shape_input=shape_inputs.FULL, numbers=("fill_value",)),
    "_contrib_arange_like": _LIKE.but(without_shape_input=shape_inputs.ARANGE),
    "shape_array size_array": _LIKE,
}
