"""What a rule is, and the usual way to write one: list the axes that run in step, like the letters of an einsum."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, NamedTuple, Optional, Sequence

from ..nodes import Node, Value
from ..rows import Resize, Rows, Split

Rule = Callable[[Node, int, Rows], Optional[Split]]
"""From the rows of one array, the node's Split. Arrays are numbered inputs first, so a rule serves both directions.

A rule need not check that the rows it gives divide their axes, or that sparse arrays stay whole: its caller does.
"""


def value_at(node: Node, at: int) -> Value:
    return node.inputs[at] if at < len(node.inputs) else node.outputs[at - len(node.inputs)]


class Axes(NamedTuple):
    """An axis of each array, such that cutting all of them alike cuts the operator's work."""

    inputs: Sequence[int | None]  # None: read whole
    outputs: Sequence[int]
    reduction: str | None = None
    # Where lengths differ, it is `inner` that differs, as in (B,) and (B * heads,). End to end it is `outer`.
    end_to_end: bool = False


Alignments = Callable[[Node], Iterable[Axes]]


def aligned(alignments: Alignments, resize: Resize | None = None) -> Rule:
    """The rule that allows just those cuts."""

    def rule(node: Node, at: int, rows: Rows) -> Split | None:
        for option in alignments(node):
            axes = (*option.inputs, *option.outputs)
            if at < len(axes) and axes[at] == rows.axis:
                return _cut(node, option, rows, value_at(node, at).shape[rows.axis] // rows.outer, resize)
        return None

    return rule


def _cut(node: Node, option: Axes, rows: Rows, period: int, resize: Resize | None) -> Split | None:
    """`period` is count x inner."""
    if len(option.inputs) != len(node.inputs) or len(option.outputs) != (0 if option.reduction else len(node.outputs)):
        return None

    def rows_of(value: Value, axis: int) -> Rows:
        outer = rows.outer
        if option.end_to_end:
            outer = 0 if value.shape[axis] % period else value.shape[axis] // period
        return Rows(axis, outer, rows.count)

    inputs = tuple(None if axis is None else rows_of(value, axis) for value, axis in zip(node.inputs, option.inputs))
    return Split(inputs, tuple(map(rows_of, node.outputs, option.outputs)), option.reduction, resize)


def ndim(node: Node) -> int:
    """Of the first input."""
    return len(node.inputs[0].shape)


def in_place(node: Node, axes: Iterable[int], data: int = 1) -> Iterator[Axes]:
    """Axes that keep their number in the first `data` inputs and in all outputs. The other inputs are weights."""
    weights = [None] * (len(node.inputs) - data)
    return (Axes([*[axis] * data, *weights], [axis] * len(node.outputs)) for axis in axes)


def all_but(node: Node, *coupled: int) -> list[int]:
    """The other axes of the first input."""
    return [axis for axis in range(ndim(node)) if axis not in coupled]


def broadcast_axis(value: Value, result: Value, axis: int) -> int | None:
    """The axis that broadcasting lines up with that one of the result. None where the value is repeated along it."""
    own = axis - len(result.shape) + len(value.shape)
    return own if own >= 0 and value.shape[own] == result.shape[axis] else None


def broadcasting(node: Node) -> Iterator[Axes]:
    result = node.outputs[0]
    for axis in range(len(result.shape)):
        yield Axes([broadcast_axis(value, result, axis) for value in node.inputs], [axis])


def either(*rules: Rule) -> Rule:
    return lambda node, at, rows: next(filter(None, (rule(node, at, rows) for rule in rules)), None)


def coupled(alignments: Alignments) -> Rule:
    """For the axes over which an operator takes a statistic."""
    rule = aligned(alignments)

    def with_the_mark(node: Node, at: int, rows: Rows) -> Split | None:
        split = rule(node, at, rows) if len(node.outputs) == 1 and rows.outer == 1 else None
        return split and split._replace(is_coupled=True)

    return with_the_mark
