"""Where the rows lie in an array, and how an operator runs on some of them."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Protocol, Sequence

from .nodes import Node, Operator, Shape, Spec

_ALIGNMENT = 16  # bytes


class Rows(NamedTuple):
    """The axis factors as outer x count x inner, and a part is a run along `count`.

    So (T, B, H) has Rows(1, 1, B), its reshape to (T * B, H) has Rows(0, T, B), and (B * heads, T, T) Rows(0, 1, B).
    """

    axis: int
    outer: int
    count: int  # type: ignore[assignment]

    def of_part(self, shape: Shape, size: int) -> Shape:
        return (*shape[: self.axis], shape[self.axis] // self.count * size, *shape[self.axis + 1 :])

    def is_view_of(self, spec: Spec) -> bool:
        """Whether a part can be a view of the whole. cuDNN does not say what it does with unaligned half precision."""
        is_half_on_a_card = spec.dtype.itemsize == 2 and spec.device.startswith("gpu")
        is_aligned = not (is_half_on_a_card and spec.dense_bytes // self.count % _ALIGNMENT)
        return is_aligned and math.prod(spec.shape[: self.axis]) * self.outer == 1


Resize = Callable[[Operator, Sequence[Shape], Sequence[Shape]], Operator]
"""From the operator and the shapes of a part's inputs and outputs, the operator for that part."""


class Interval(NamedTuple):
    """A run of rows."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def hull(self, other: Interval | None) -> Interval:
        return self if other is None else Interval(min(self.start, other.start), max(self.stop, other.stop))


class Reach(NamedTuple):
    """One run of an operator on part of its rows."""

    read: Interval
    made: Interval  # rows beyond those that were asked for may have seen a false edge, and must be cropped
    attrs: tuple[tuple[str, Any], ...] = ()  # that differ from the whole's


class Window(Protocol):
    """Which rows of its input an operator needs for some rows of its output."""

    @property
    def stride(self) -> float:
        """The input's rows for each of the output's."""

    @property
    def margin(self) -> float:
        """About how many more it reads."""

    def reach(self, wanted: Interval) -> Reach: ...


class Split(NamedTuple):
    """How a node runs on a part. The Rows of its inputs have one count, and without a window its outputs have that."""

    inputs: tuple[Rows | None, ...]  # None: each part reads all of it, and the parts' gradients add up
    outputs: tuple[Rows, ...]  # of its first outputs; empty for a reduction
    reduction: str | None = None  # the result is the parts' "sum", "max" or LOGSUMEXP, or their "mean" weighted by size
    resize: Resize | None = None  # where attributes spell out a size
    window: Window | None = None
    carried: tuple[tuple[int, int], ...] = ()  # of a scan: inputs that are those outputs of the part before
    is_coupled: bool = False  # by a statistic over the rows, so it holds only once `splitting.statistics` has run

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of its outputs, or of what it reduces."""
        return next(rows.count for rows in (*self.outputs, *self.inputs) if rows)

    def made(self, position: int) -> Rows | None:
        """None for an output that is whole only after the last part."""
        return self.outputs[position] if position < len(self.outputs) else None

    def reach(self, wanted: Interval) -> Reach:
        return Reach(wanted, wanted) if self.window is None else self.window.reach(wanted)

    def of_part(self, node: Node, reach: Reach) -> tuple[Operator, list[Spec]]:
        """The operator and its outputs."""
        op = node.op.with_attrs(**dict(reach.attrs)) if reach.attrs else node.op
        specs = [value.spec for value in node.outputs]
        for at, rows in enumerate(self.outputs):
            specs[at] = specs[at]._replace(shape=rows.of_part(specs[at].shape, reach.made.length))
        if self.resize is None:
            return op, specs
        size = reach.read.length
        shapes = [
            rows.of_part(each.shape, size) if rows else each.shape for each, rows in zip(node.inputs, self.inputs)
        ]
        return self.resize(op, shapes, [spec.shape for spec in specs]), specs
