"""Where the rows lie in an array, and how an operator runs on some of them."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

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


class Split(NamedTuple):
    """How a node runs on a part. All its Rows have one count."""

    inputs: tuple[Rows | None, ...]  # None: each part reads all of it, and the parts' gradients add up
    outputs: tuple[Rows, ...]  # empty for a reduction
    reduction: str | None = None  # the result is the parts' "sum", or their "mean" weighted by size
    resize: Resize | None = None  # where attributes spell out a size

    @property
    def count(self) -> int:  # type: ignore[override]
        return next(rows.count for rows in (*self.inputs, *self.outputs) if rows)

    def of_part(self, node: Node, size: int) -> tuple[Operator, list[Spec]]:
        """The operator and its outputs for a part of `size` rows."""
        specs = [value.spec for value in node.outputs]
        for at, rows in enumerate(self.outputs):
            specs[at] = specs[at]._replace(shape=rows.of_part(specs[at].shape, size))
        if self.resize is None:
            return node.op, specs
        shapes = [
            rows.of_part(each.shape, size) if rows else each.shape for each, rows in zip(node.inputs, self.inputs)
        ]
        return self.resize(node.op, shapes, [spec.shape for spec in specs]), specs
