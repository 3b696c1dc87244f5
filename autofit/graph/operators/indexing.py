"""Operators that choose elements by an array of indices or lengths."""

from __future__ import annotations

from typing import Iterator

from ..kernels import workspaces
from ..nodes import Node
from .cutting import Axes, aligned, all_but, in_place, ndim
from .record import FIRST, NONE, NOTHING, REST, Record, Saves, always, spelled


def _take(node: Node) -> Iterator[Axes]:
    along, index_ndim = node.op.axis(ndim(node), 0), len(node.inputs[1].shape)
    for axis in range(index_ndim):
        yield Axes([None, axis], [along + axis])
    for axis in all_but(node, along):
        yield Axes([axis, None], [axis if axis < along else axis + index_ndim - 1])


def _pick(node: Node) -> Iterator[Axes]:
    """The index may keep the picked axis at length 1, and so may the result, each whatever the other does."""
    along = node.op.axis(ndim(node), -1)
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
    time = node.op.axis(ndim(node), 0)
    if time < 2 <= ndim(node):
        lengths = [0] * (len(node.inputs) - 1)
        yield Axes([1 - time, *lengths], [0 if node.op.name == "SequenceLast" else 1 - time])


def _rows_looked_up(node: Node) -> int | None:
    """Each with its index."""
    return node.outputs[0].nbytes + 2 * node.inputs[0].nbytes if node.op.get("sparse_grad") else None


_BY_INDEX = Record(gradient=FIRST, saves=Saves(REST), gathers=True)
_EACH_INDEX = aligned(lambda node: in_place(node, all_but(node)))
_EMBEDDING = Record(gradient=REST, saves=Saves(FIRST), workspace=workspaces.LOOKUP, sparse_gradient=_rows_looked_up)

RECORDS = {
    "Embedding": _EMBEDDING.but(cut=_EACH_INDEX, reads_sparse=always, grows=True, gathers=True),
    "_contrib_SparseEmbedding": _EMBEDDING.but(gives_sparse=True),
    "one_hot": Record(gradient=NONE, saves=NOTHING, cut=_EACH_INDEX, numbers=("on_value", "off_value"), grows=True),
    "take": _BY_INDEX.but(cut=aligned(_take), workspace=workspaces.LOOKUP),
    "pick": _BY_INDEX.but(cut=aligned(_pick)),
    "gather_nd": _BY_INDEX.but(cut=aligned(_gather_nd)),
    "scatter_nd": _BY_INDEX.but(gathers=False),
    "batch_take": Record(cut=aligned(lambda node: in_place(node, [0] if ndim(node) == 2 else [], data=2))),
    "SequenceLast SequenceReverse": Record(saves=Saves(REST), cut=aligned(_sequence)),
    "SequenceMask": Record(saves=Saves(REST), cut=aligned(_sequence), numbers=("value",)),
    "_contrib_boolean_mask _contrib_index_copy _slice_assign _slice_assign_scalar fill_element_0index": Record(),
    spelled("_npi_{}", "delete insert_scalar insert_slice insert_tensor"): Record(),
    "_contrib_index_array _ravel_multi_index _unravel_index _npi_diag_indices_from": Record(gradient=NONE),
    "_npi_bincount _npi_unique _npx_nonzero": Record(gradient=NONE),
    "cast_storage _sparse_retain": Record(gives_sparse=True),
}
