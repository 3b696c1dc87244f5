"""Operators that combine or compare the elements along some axes, and leave the other axes free."""

from __future__ import annotations

from typing import Collection, Iterable, Iterator

from ...graph.nodes import Node
from . import attributes
from .axes import Axes, Rule, aligned, all_but, in_place, ndim


def _reduced_axes(node: Node) -> Collection[int]:
    axes = attributes.axes(node.op, "axis", ndim(node))
    if axes:
        return all_but(node, *axes) if attributes.flag(node.op, "exclude") else axes
    # An empty tuple means no axis to numpy's operators, and all of them to the classic ones, even with `exclude`.
    return () if node.op.name.startswith("_np") and node.op.get("axis") is not None else range(ndim(node))


def _reducing(reduction: str | None = None) -> Rule:
    """`reduction` is how the results of parts combine, where the rows themselves are reduced."""

    def alignments(node: Node) -> Iterator[Axes]:
        reduced, result = _reduced_axes(node), node.outputs[0].spec
        for at, axis in enumerate(all_but(node, *reduced)):
            yield Axes([axis], [axis if len(result.shape) == ndim(node) else at])
        # A mean of integers is rounded in each part, and `initial` would be counted in each.
        kinds = "f" if reduction == "mean" else "fiu"
        if reduction and result.dtype.kind in kinds and node.op.get("initial") is None:
            yield from (Axes([axis], [], reduction) for axis in reduced)

    return aligned(alignments)


def _along_one_axis(node: Node) -> Iterator[Axes]:
    return in_place(node, all_but(node, attributes.axis(node.op, ndim(node), -1)))


def _softmax(node: Node) -> Iterable[Axes]:
    if len(node.inputs) == 1:
        return _along_one_axis(node)
    along = attributes.axis(node.op, ndim(node), -1)
    if node.op.get("axis", -1) not in (-1, along):  # MXNet gets the lengths' shape wrong for other negative axes
        return ()
    return (Axes([axis, at], [axis]) for at, axis in enumerate(all_but(node, along)))


RULES = {
    "sum nansum _np_sum": _reducing("sum"),
    "mean _npi_mean": _reducing("mean"),
    "max min prod nanprod norm argmax argmin _np_max _np_min _np_prod _npi_argmax _npi_argmin": _reducing(),
    "topk sort argsort": aligned(_along_one_axis),
    "softmax log_softmax softmin": aligned(_softmax),
    "softmax_cross_entropy": aligned(lambda node: [Axes([0, 0], [], "sum")]),
}
