"""Products of matrices, and attention's fused ones. No rule cuts a contracted axis."""

from __future__ import annotations

import collections
import math
from typing import Iterable, Iterator, Sequence

from ..kernels import mkldnn, workspaces
from ..nodes import Node
from .cutting import Axes, aligned, broadcast_axis, in_place, ndim
from .record import INPUTS, NONE, NOTHING, Record, always, spelled


def _outer(left: Sequence[int], right: Sequence[int]) -> Iterator[Axes]:
    """The result has those axes of the first input, and then those of the second."""
    yield from (Axes([axis, None], [at]) for at, axis in enumerate(left))
    yield from (Axes([None, axis], [at]) for at, axis in enumerate(right, len(left)))


def _dot(node: Node) -> Iterator[Axes]:
    """Beyond two dimensions, transposing only moves the contracted axis to the other end."""
    left, right = (len(value.shape) for value in node.inputs)
    return _outer(
        range(1, left) if node.op.flag("transpose_a") else range(left - 1),
        range(right - 1) if node.op.flag("transpose_b") else range(1, right),
    )


def _batched(node: Node) -> Iterator[Axes]:
    left, right = (len(value.shape) for value in node.inputs)
    result = node.outputs[0]
    row = len(result.shape) - 2
    if min(left, right) < 2 or node.op.axis(row + 2, -2) != row:
        return
    # matmul's backward sums a broadcast operand as if the repeats came first, so it is right only when they do.
    if any(value.shape[:-2] != result.shape[-len(value.shape) : -2] for value in node.inputs):
        return
    for axis in range(row):
        yield Axes([broadcast_axis(value, result, axis) for value in node.inputs], [axis])
    yield Axes([left - 2 + node.op.flag("transpose_a"), None], [row])
    yield Axes([None, right - 1 - node.op.flag("transpose_b")], [row + 1])


def _fully_connected(node: Node) -> Iterator[Axes]:
    return in_place(node, [0] if node.op.flag("flatten", True) else range(ndim(node) - 1))


def _by_unit(node: Node) -> list[Axes]:
    return [Axes([None, 0, 0][: len(node.inputs)], [len(node.outputs[0].shape) - 1])]


def _free(node: Node, left: Iterable[int], right: Iterable[int]) -> Iterator[Axes]:
    """Of a product that sums over these axes of its two inputs."""
    summed = set(left), set(right)
    return _outer(*([at for at in range(len(each.shape)) if at not in its] for each, its in zip(node.inputs, summed)))


def _numpy_dot(node: Node) -> Iterator[Axes]:
    left, right = (len(value.shape) for value in node.inputs)
    return _free(node, [left - 1], [max(0, right - 2)]) if left and right else _free(node, (), ())


def _tensordot(node: Node) -> Iterator[Axes]:
    left, right = (len(value.shape) for value in node.inputs)
    if "axes" in node.op.attrs:
        (count,) = node.op.integers("axes")
        return _free(node, range(left - count, left), range(count))
    return _free(node, node.op.axes("a_axes_summed", left), node.op.axes("b_axes_summed", right))


def _letters(node: Node) -> list[list[str | int]]:
    """Of each input of an einsum, and last of its output. An ellipsis gives numbers, counted from its end."""
    given, arrow, wanted = node.op.attrs["subscripts"].replace(" ", "").partition("->")
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, given))
        wanted = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    found: list[list[str | int]] = []
    for term, value in zip((*given.split(","), wanted), (*node.inputs, *node.outputs)):
        before, _, after = term.partition("...")
        found.append([*before, *range(len(before) + len(after) - len(value.shape), 0), *after])
    return found


def _einsum(node: Node) -> Iterator[Axes]:
    *terms, result = _letters(node)
    for at, letter in enumerate(result):
        axes = [term.index(letter) if letter in term else None for term in terms]
        lengths = {value.shape[axis] for value, axis in zip(node.inputs, axes) if axis is not None}
        if len(lengths) == 1 and all(term.count(letter) <= 1 for term in terms):  # neither broadcast nor a diagonal
            yield Axes(axes, [at])


def _einsum_products(node: Node) -> int:
    lengths = {each: size for term, value in zip(_letters(node), node.inputs) for each, size in zip(term, value.shape)}
    return math.prod(lengths.values())


def _rows_by_columns(node: Node) -> int:
    return math.prod(node.outputs[0].shape) * math.prod(node.inputs[0].shape[-1:])


def _contracted(node: Node) -> int:
    """The summed axes are in both inputs, and each of the others in one input and the output."""
    return math.isqrt(math.prod(size for value in (*node.inputs, *node.outputs) for size in value.shape))


def _rows_with_entries(node: Node) -> int | None:
    """At most one for each entry of a csr matrix, which takes 12 bytes or more."""
    matrix, weight = node.inputs
    is_sparse = matrix.spec.stype == "csr" and weight.has_sparse_gradient
    return matrix.nbytes // 12 * (weight.nbytes // weight.shape[0] + 8) if is_sparse else None


def _attention_products(node: Node) -> int:
    """One for each score and each element of a head. The first input interleaves one, two or three projections."""
    scores = node.inputs[1] if node.op.name.endswith("valatt") else node.outputs[0]
    projections = 3 if "selfatt" in node.op.name else 2 if node.op.name.endswith("valatt") else 1
    return math.prod(scores.shape) * (node.inputs[0].shape[2] // projections // node.op.get("heads"))


_FUSED = Record(saves=INPUTS, products=_attention_products)
_PRODUCT = Record(saves=INPUTS, grows=True, workspace=workspaces.BOTH, products=_rows_by_columns)
_ATTENTION = "_contrib_interleaved_matmul_{}".format

RECORDS = {
    "FullyConnected": _PRODUCT.but(
        cut=aligned(_fully_connected),
        columns=aligned(_by_unit, lambda op, inputs, _: op.with_attrs(num_hidden=inputs[1][0])),
        grows=False,
        mkldnn=mkldnn.PRODUCT,
        reads_sparse=always,
        products=lambda node: math.prod(node.outputs[0].shape) * node.inputs[1].shape[1],
    ),
    "dot": _PRODUCT.but(
        cut=aligned(_dot), reads_sparse=lambda op: not op.get("transpose_a"), sparse_gradient=_rows_with_entries
    ),
    "batch_dot": _PRODUCT.but(cut=aligned(_batched)),
    "_linalg_gemm2": _PRODUCT.but(cut=aligned(_batched), workspace=workspaces.NONE),
    "_npi_matmul": _PRODUCT.but(cut=aligned(_batched), workspace=workspaces.MATMUL),
    "_np_dot": _PRODUCT.but(cut=aligned(_numpy_dot), workspace=workspaces.DOT),
    "_npi_tensordot": _PRODUCT.but(cut=aligned(_tensordot), workspace=workspaces.TENSORDOT, products=_contracted),
    "_npi_tensordot_int_axes": _PRODUCT.but(cut=aligned(_tensordot), products=_contracted),
    "_npi_einsum": _PRODUCT.but(cut=aligned(_einsum), workspace=workspaces.EINSUM, products=_einsum_products),
    # Projections are (T, B, ...) and scores are (B * heads, T, T).
    _ATTENTION("selfatt_qk"): _FUSED.but(cut=aligned(lambda node: [Axes([1], [0])])),
    _ATTENTION("selfatt_valatt"): _FUSED.but(cut=aligned(lambda node: [Axes([1, 0], [1])])),
    _ATTENTION("encdec_qk"): _FUSED.but(
        cut=aligned(lambda node: [Axes([1, 1], [0])]), region=aligned(lambda node: [Axes([0, None], [1])])
    ),
    _ATTENTION("encdec_valatt"): _FUSED.but(
        cut=aligned(lambda node: [Axes([1, 0], [1])]), region=aligned(lambda node: [Axes([None, 1], [0])])
    ),
    "_contrib_box_iou": Record(
        cut=aligned(lambda node: _outer(*(range(len(value.shape) - 1) for value in node.inputs))), grows=True
    ),
    # The rest of linear algebra
    "_linalg_gemm": Record(saves=INPUTS),
    spelled("_linalg_{}", "det gelqf inverse potrf potri slogdet sumlogdiag syevd syrk trmm trsm"): Record(),
    spelled("_linalg_{0}diag _linalg_{0}trian", "extract make"): Record(),
    spelled("_npi_{}", "cholesky solve svd tensorinv tensorsolve") + " khatri_rao": Record(),
    spelled("_npi_{}", "eig eigh eigvals eigvalsh pinv pinv_scalar_rcond"): Record(gradient=NONE, saves=NOTHING),
    "_contrib_fft _contrib_ifft _contrib_count_sketch": Record(),
}
