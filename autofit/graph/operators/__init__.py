"""The table of operators: one `Record` for each, with its effects, gradients, cuts, memory and work.

An operator that the table lacks may do anything. So it runs whole and once, at the script's line, which is never wrong.
`graph.traits` puts the questions to the table.
"""

from __future__ import annotations

from ..nodes import Operator
from . import effects, elementwise, indexing, layers, own, products, reductions, shapes
from .record import ALL, Effect, Record

BODY = "__body__"  # the attribute that holds a loop or a branch, as JSON

TABLE: dict[str, Record] = {
    name: record
    for family in (elementwise, shapes, indexing, reductions, products, layers, effects, own)
    for names, record in family.RECORDS.items()
    for name in names.split()
}

_UNKNOWN = Record(effect=Effect.UNKNOWN, writes=ALL)
_WITH_A_BODY = Record(effect=Effect.HAS_STATE)


def record_of(op: Operator) -> Record:
    return _WITH_A_BODY if BODY in op.attrs else TABLE.get(op.name, _UNKNOWN)
