"""Asks an operator's rule how it runs on part of the rows, and checks what every rule must keep to.

A Split promises values and gradients for any unequal parts, down to one row: the parts' outputs join to the whole
result, the gradients of cut inputs join, and those of uncut inputs add up. So a rule in doubt gives None.

With a window the parts overlap, and the gradients of their inputs add up there. Live BatchNorm, dropout's masks and
coupled splits are the exceptions: their rules say where the rows lie, and leave the rest to the caller.
"""

from __future__ import annotations

from ..graph import traits
from ..graph.attributes import UnreadableAttribute
from ..graph.nodes import Node
from ..graph.operators import record_of
from ..graph.operators.cutting import Rule, value_at
from ..graph.rows import Rows, Split


def split_from_input(node: Node, position: int, rows: Rows, in_regions: bool = False) -> Split | None:
    """How the node runs in parts when that input is cut by `rows`."""
    return _split(node, position, rows, in_regions)


def split_for_output(node: Node, position: int, rows: Rows, in_regions: bool = False) -> Split | None:
    """How the node runs in parts so that that output comes cut by `rows`. It may cut no input at all."""
    return _split(node, len(node.inputs) + position, rows, in_regions)


def split_by_columns(node: Node, at: int, rows: Rows) -> Split | None:
    """As in regions, or through a weight. Arrays are numbered inputs first."""
    return _split(node, at, rows, True) or (
        _by(record_of(node.op).columns, node, at, rows) if traits.may_be_cut(node) else None
    )


def _split(node: Node, at: int, rows: Rows, in_regions: bool) -> Split | None:
    if not traits.may_be_cut(node):
        return None
    record = record_of(node.op)
    return _by(record.cut, node, at, rows) or (_by(record.region, node, at, rows) if in_regions else None)


def _by(rule: Rule | None, node: Node, at: int, rows: Rows) -> Split | None:
    values = *node.inputs, *node.outputs
    # Attributes give 0 meanings of its own, so an empty array's shape cannot be spelled out.
    if rule is None or not _factors(node, at, rows) or any(0 in value.shape for value in values):
        return None
    try:
        split = rule(node, at, rows)
    except UnreadableAttribute:
        return None
    if split is None:
        return None
    cuts = (*split.inputs, *split.outputs)
    is_sound = all(
        cut is None or (_factors(node, each, cut) and _can_cut(node, each, cut)) for each, cut in enumerate(cuts)
    )
    return split if is_sound and cuts[at : at + 1] == (rows,) else None


def _factors(node: Node, at: int, rows: Rows) -> bool:
    shape = value_at(node, at).shape
    return 0 <= rows.axis < len(shape) and rows.outer > 0 and shape[rows.axis] % (rows.outer * rows.count) == 0


def _can_cut(node: Node, at: int, rows: Rows) -> bool:
    """MXNet slices one kind of sparse array in one way: a csr matrix by a run of its rows."""
    stype = value_at(node, at).spec.stype
    if stype == "default":
        return True
    if (stype, at, rows.axis, rows.outer) != ("csr", 0, 0, 1):
        return False
    return record_of(node.op).reads_sparse(node.op)
