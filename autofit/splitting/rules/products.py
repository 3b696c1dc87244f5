"""Products of matrices, and attention's fused ones. No rule cuts a contracted axis."""

from __future__ import annotations

from typing import Iterator

from ...graph.nodes import Node
from . import attributes
from .axes import Axes, aligned, broadcast_axis, in_place, ndim


def _outer(left: range, right: range) -> Iterator[Axes]:
    """The result has those axes of the first input, and then those of the second."""
    yield from (Axes([axis, None], [at]) for at, axis in enumerate(left))
    yield from (Axes([None, axis], [at]) for at, axis in enumerate(right, len(left)))


def _dot(node: Node) -> Iterator[Axes]:
    """Beyond two dimensions, transposing only moves the contracted axis to the other end."""
    left, right = (len(value.shape) for value in node.inputs)
    return _outer(
        range(1, left) if attributes.flag(node.op, "transpose_a") else range(left - 1),
        range(right - 1) if attributes.flag(node.op, "transpose_b") else range(1, right),
    )


def _batched(node: Node) -> Iterator[Axes]:
    left, right = (len(value.shape) for value in node.inputs)
    result = node.outputs[0]
    row = len(result.shape) - 2
    if min(left, right) < 2 or attributes.axis(node.op, row + 2, -2) != row:
        return
    # matmul's backward sums a broadcast operand as if the repeats came first, so it is right only when they do.
    if any(value.shape[:-2] != result.shape[-len(value.shape) : -2] for value in node.inputs):
        return
    for axis in range(row):
        yield Axes([broadcast_axis(value, result, axis) for value in node.inputs], [axis])
    yield Axes([left - 2 + attributes.flag(node.op, "transpose_a"), None], [row])
    yield Axes([None, right - 1 - attributes.flag(node.op, "transpose_b")], [row + 1])


def _fully_connected(node: Node) -> Iterator[Axes]:
    flattens = "flatten" not in node.op.attrs or attributes.flag(node.op, "flatten")
    return in_place(node, [0] if flattens else range(ndim(node) - 1))


RULES = {
    "FullyConnected": aligned(_fully_connected),
    "dot": aligned(_dot),
    "batch_dot _linalg_gemm2 _npi_matmul": aligned(_batched),
    # Projections are (T, B, ...) and scores are (B * heads, T, T).
    "_contrib_interleaved_matmul_selfatt_qk": aligned(lambda node: [Axes([1], [0])]),
    "_contrib_interleaved_matmul_encdec_qk": aligned(lambda node: [Axes([1, 1], [0])]),
    "_contrib_interleaved_matmul_selfatt_valatt": aligned(lambda node: [Axes([1, 0], [1])]),
    "_contrib_interleaved_matmul_encdec_valatt": aligned(lambda node: [Axes([1, 0], [1])]),
    "_contrib_box_iou": aligned(lambda node: _outer(*(range(len(value.shape) - 1) for value in node.inputs))),
}
