"""How an operator outside a plan runs on slices of its arrays: runs of their first axis."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

from ..graph import traits
from ..graph.nodes import Node, Operator, Spec, Value
from ..graph.operators import record_of
from ..graph.operators.record import Effect
from ..graph.rows import Interval, Rows
from ..splitting.cuts import split_from_input

SUM_OF_SQUARES = Operator("multi_sum_sq", {"num_arrays": 1})
_LEADING_OF_AN_UPDATE = 2  # the weight and the gradient, which it only reads


class Slicing(NamedTuple):
    rows: int
    is_cut: Sequence[bool]  # for each input; all outputs are, unless it reduces
    operator: Callable[[int], Operator]  # for a slice of so many rows
    written: Sequence[int] = ()  # the inputs that it changes
    reduction: str | None = None  # "sum", "mean", "max", "min" or "norm"


def _alike(op: Operator, inputs: Sequence[Spec], reduction: str | None = None) -> Slicing:
    """Cuts all inputs that have the rows of the first."""
    shape = inputs[0].shape
    is_cut = [len(each.shape) == len(shape) and each.shape[0] == shape[0] for each in inputs]
    return Slicing(shape[0], is_cut, lambda _: op, (), reduction)


def _of_an_update(op: Operator, inputs: Sequence[Spec]) -> Slicing:
    found = _alike(op, inputs)
    return found._replace(written=[at for at, is_cut in enumerate(found.is_cut) if is_cut][_LEADING_OF_AN_UPDATE:])


def _of_a_source(op: Operator, output: Spec) -> Slicing | None:
    def operator(rows: int) -> Operator:
        return op.with_attrs(shape=(rows, *output.shape[1:]))

    return Slicing(output.shape[0], (), operator) if op.get("shape") else None


def _over_all(op: Operator, inputs: Sequence[Spec]) -> Slicing | None:
    """The reductions that the table does not cut, since a plan would need their gradient."""
    if op.name == SUM_OF_SQUARES.name or (
        op.name in ("dot", "_np_dot") and {len(each.shape) for each in inputs} == {1}
    ):
        return _alike(op, inputs, "sum")
    is_of_all = op.get("axis") in (None, ()) and not op.get("exclude")
    reductions = {"max": "max", "min": "min", "_np_max": "max", "_np_min": "min", "all_finite": "min"}
    if op.name == "norm" and is_of_all:
        return _alike(op, inputs, "sum" if op.get("ord") == 1 else "norm")
    return _alike(op, inputs, reductions[op.name]) if op.name in reductions and is_of_all else None


def _by_the_table(op: Operator, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Slicing | None:
    node = Node(op, tuple(map(Value, inputs)), (), False, False)
    node.outputs = tuple(Value(spec, node) for spec in outputs)
    at = max(range(len(inputs)), key=lambda each: inputs[each].nbytes)
    rows = Rows(0, 1, inputs[at].shape[0])
    split = split_from_input(node, at, rows, in_regions=True)
    if split is None or split.window or split.is_coupled or split.carried:
        return None
    if not {*split.inputs, *split.outputs} <= {rows, None} or len(split.outputs) not in (0, len(outputs)):
        return None
    cut = [spec for spec, its_rows in zip((*inputs, *outputs), (*split.inputs, *split.outputs)) if its_rows]
    if any(spec.shape[0] != rows.count for spec in cut):
        return None
    operator = functools.lru_cache(maxsize=None)(lambda size: split.of_part(node, split.reach(Interval(0, size)))[0])
    return Slicing(rows.count, list(map(bool, split.inputs)), operator, (), split.reduction)


def slicing_of(op: Operator, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Slicing | None:
    """None unless the operator can be cut. All its arrays are dense."""
    if not all(spec.shape for spec in inputs or outputs):
        return None
    if not inputs:
        return _of_a_source(op, outputs[0]) if record_of(op).fills else None
    if record_of(op).is_update and op.get("num_weights", 1) == 1:
        return _of_an_update(op, inputs)
    if op.name == "_copyto" or (op.name.endswith("_like") and record_of(op).fills):
        return _alike(op, inputs)
    is_pure = traits.effect(op, True) is Effect.PURE
    return _over_all(op, inputs) or (_by_the_table(op, inputs, outputs) if is_pure else None)


def whole(op: Operator, inputs: Sequence[Spec]) -> Slicing:
    """One slice, which has all of each array."""
    return Slicing(1, [True] * len(inputs), lambda _: op, range(len(inputs))[record_of(op).writes])
