"""Operators that choose elements by an array of indices or lengths."""

from __future__ import annotations

from typing import Iterator

from ...graph.nodes import Node
from . import attributes
from .axes import Axes, aligned, all_but, in_place, ndim


def _take(node: Node) -> Iterator[Axes]:
    along, index_ndim = attributes.axis(node.op, ndim(node), 0), len(node.inputs[1].shape)
    for axis in range(index_ndim):
        yield Axes([None, axis], [along + axis])
    for axis in all_but(node, along):
        yield Axes([axis, None], [axis if axis < along else axis + index_ndim - 1])


def _pick(node: Node) -> Iterator[Axes]:
    """The index may keep the picked axis at length 1, and so may the result, each whatever the other does."""
    along = attributes.axis(node.op, ndim(node), -1)
    for axis in all_but(node, along):
        index, result = (
            axis - (axis > along and len(value.shape) < ndim(node)) for value in (node.inputs[1], node.outputs[0])
        )
        yield Axes([axis, index], [result])


def _gather_nd(node: Node) -> Iterator[Axes]:
    return (Axes([None, axis], [axis - 1]) for axis in range(1, len(node.inputs[1].shape)))


def _sequence(node: Node) -> Iterator[Axes]:
    """`axis` is time, and the other of the first two is the batch."""
    if node.op.name == "SequenceLast" and len(node.inputs) == 1:
        return  # its backward takes the lengths from a workspace that it never fills
    time = attributes.axis(node.op, ndim(node), 0)
    if time < 2 <= ndim(node):
        lengths = [0] * (len(node.inputs) - 1)
        yield Axes([1 - time, *lengths], [0 if node.op.name == "SequenceLast" else 1 - time])


RULES = {
    "Embedding one_hot": aligned(lambda node: in_place(node, all_but(node))),
    "take": aligned(_take),
    "pick": aligned(_pick),
    "batch_take": aligned(lambda node: in_place(node, [0] if ndim(node) == 2 else [], data=2)),
    "gather_nd": aligned(_gather_nd),
    "SequenceMask SequenceLast SequenceReverse": aligned(_sequence),
}
