"""Operators that combine or compare the elements along some axes, and leave the other axes free."""

from __future__ import annotations

from typing import Collection, Iterable, Iterator

from ..kernels import mkldnn, workspaces
from ..nodes import Node
from .cutting import Axes, Rule, aligned, all_but, coupled, in_place, ndim
from .record import ALL, EVERYTHING, INPUTS, NONE, NOTHING, OUTPUTS, Record, always, like_the_output


def _reduced_axes(node: Node) -> Collection[int]:
    axes = node.op.axes("axis", ndim(node))
    if axes:
        return all_but(node, *axes) if node.op.flag("exclude") else axes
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


def _largest(node: Node) -> Iterator[Axes]:
    """Each part's own maximum would get a gradient."""
    return (Axes([axis], [], "max") for axis in _reduced_axes(node) if not node.outputs[0].requires_grad)


def _over_the_softmax(node: Node) -> Iterator[Axes]:
    is_plain = len(node.inputs) == 1 and node.outputs[0].spec.dtype == node.inputs[0].spec.dtype
    return in_place(node, [node.op.axis(ndim(node), -1)] * is_plain)


def _along_one_axis(node: Node) -> Iterator[Axes]:
    return in_place(node, all_but(node, node.op.axis(ndim(node), -1)))


def _softmax(node: Node) -> Iterable[Axes]:
    if len(node.inputs) == 1:
        return _along_one_axis(node)
    along = node.op.axis(ndim(node), -1)
    if node.op.get("axis", -1) not in (-1, along):  # MXNet gets the lengths' shape wrong for other negative axes
        return ()
    return (Axes([axis, at], [axis]) for at, axis in enumerate(all_but(node, along)))


def _norm(node: Node) -> Iterator[Axes]:
    """Over two axes it is a norm of matrices, which may be their singular values'."""
    return _each_output(node) if len(node.op.integers("axis")) == 1 else iter(())


def _each_output(node: Node, name: str = "axis") -> Iterator[Axes]:
    """Of a reduction of the first input, with any number of outputs."""
    for at, axis in enumerate(all_but(node, *node.op.axes(name, ndim(node)) or range(ndim(node)))):
        yield Axes([axis], [axis if len(value.shape) == ndim(node) else at for value in node.outputs])


def _scan(node: Node) -> Iterator[Axes]:
    """Without an axis it flattens the array."""
    return in_place(node, all_but(node, node.op.axis(ndim(node))))


def _average(node: Node) -> Iterator[Axes]:
    if len(node.inputs) == 1:
        return _each_output(node)
    is_alike = node.inputs[0].shape == node.inputs[1].shape
    return (each._replace(inputs=[*each.inputs, each.inputs[0] if is_alike else None]) for each in _each_output(node))


_REDUCTION = Record(cut=_reducing(), workspace=workspaces.FORWARD_ONLY)
_TOTAL = _REDUCTION.but(saves=NOTHING, is_affine=always)
_SORT = Record(saves=OUTPUTS, cut=aligned(_along_one_axis), workspace=workspaces.SORTING)
_SOFTMAX = Record(
    saves=lambda op: EVERYTHING if op.get("use_length") or op.get("dtype") else OUTPUTS,
    cut=aligned(_softmax),
    numbers=("temperature",),
)

RECORDS = {
    "sum _np_sum": _TOTAL.but(cut=_reducing("sum")),
    "mean _npi_mean": _TOTAL.but(cut=_reducing("mean")),
    "nansum": Record(cut=_reducing("sum")),
    "max": _REDUCTION.but(region=aligned(_largest)),
    "min _np_max _np_min": _REDUCTION,
    "prod nanprod _np_prod": Record(cut=_reducing()),
    "norm": _REDUCTION.but(workspace=workspaces.BOTH),
    "_npi_norm": Record(cut=aligned(_norm), workspace=workspaces.BOTH),
    "argmax argmin _npi_argmax _npi_argmin _np_all _np_any": Record(gradient=NONE, cut=_reducing()),
    "_npi_var _npi_std": _REDUCTION.but(gradient=NONE, workspace=workspaces.LIKE_THE_INPUT),
    "moments": Record(cut=aligned(lambda node: _each_output(node, "axes")), workspace=workspaces.LIKE_THE_INPUT),
    "_npi_average": Record(cut=aligned(_average), workspace=workspaces.LIKE_THE_INPUT_IN_BOTH),
    "_np_cumsum": Record(saves=NOTHING, cut=aligned(_scan)),
    "_npi_diff": Record(saves=NOTHING, cut=aligned(_along_one_axis), workspace=workspaces.BOTH),
    "sort": _SORT.but(hidden=like_the_output),
    "argsort": _SORT.but(gradient=NONE, saves=NOTHING),
    "topk": _SORT.but(
        gradient=lambda op: ALL if op.get("ret_typ") in ("value", "both") else NONE,
        hidden=lambda node: like_the_output(node) * (node.op.get("ret_typ") in ("value", "mask")),
    ),
    "softmax log_softmax": _SOFTMAX.but(region=coupled(_over_the_softmax), overwrites=True, mkldnn=mkldnn.SOFTMAX),
    "softmin": _SOFTMAX,
    "softmax_cross_entropy": Record(
        saves=INPUTS, cut=aligned(lambda node: [Axes([0, 0], [], "sum")]), workspace=workspaces.LIKE_THE_INPUT_IN_BOTH
    ),
    "_histogram": Record(workspace=workspaces.HISTOGRAM),
    "argmax_channel _npi_percentile": Record(gradient=NONE),
    "_square_sum _npi_ediff1d _contrib_allclose _contrib_getnnz multi_sum_sq multi_lars": Record(),
}
