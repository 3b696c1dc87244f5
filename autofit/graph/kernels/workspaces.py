"""The workspace and the hidden outputs of MXNet's own operators, from their source, and a guess at cuDNN's."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from ...sizes import MIB
from ..nodes import Node, Value
from .backend import Backend

_INDEX = 4  # bytes
Bytes = Callable[[Node, Backend], int]


class Workspace(NamedTuple):
    """None for a pass that asks for none. Operators that ask, if only for nothing, run in the order of their calls."""

    forward: Bytes | None = None
    backward: Bytes | None = None


def nothing(node: Node, backend: Backend) -> int:
    return 0


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _convolution(node: Node, backend: Backend) -> int:
    data, weight, out = *node.inputs[:2], node.outputs[0]
    is_transposed, stride = node.op.name == "Deconvolution", max(node.op.integers("stride"), default=1)
    limit = node.op.get("workspace", 512 if is_transposed else 1024) * MIB
    if backend.gpu and not node.op.get("cudnn_off"):
        # cuDNN chooses by timing, within the limit. Winograd's tiles of 6x6 for 4x4 are the usual hungriest choice.
        is_tiled = weight.shape[1] > 1 and max(weight.shape[2:]) > 1 and stride == 1
        return min(limit, 9 * (data.nbytes + out.nbytes) // 4 + 4 * weight.nbytes if is_tiled else weight.nbytes)
    small, large = (data, out) if is_transposed else (out, data)
    rows = data.shape[0]
    columns = small.nbytes // (rows * small.shape[1]) * large.shape[1] * math.prod(weight.shape[2:])
    if not is_transposed:
        return columns
    each = columns + small.nbytes // rows
    return each * max(1, min(rows, limit // each))


def _unfolded(node: Node, backend: Backend) -> int:
    """A deformable convolution unfolds one picture at a time, and a modulated one many."""
    data, out = node.inputs[0], node.outputs[0]
    columns = out.nbytes // math.prod(out.shape[:2]) * data.shape[1] * math.prod(node.op.integers("kernel"))
    if "Modulated" not in node.op.name:
        return columns
    return columns * min(data.shape[0], node.op.get("im2col_step", 64)) + out.nbytes


def _sorting(node: Node, backend: Backend) -> int:
    """The values, their indices and their rows. A GPU's radix sort takes two more of each pair, and its counts."""
    data = node.inputs[0]
    rows = _size(data) // data.shape[node.op.get("axis", -1)]
    mask = _INDEX * node.op.get("k", 1) * rows if node.op.get("ret_typ") == "mask" else 0
    pairs = data.nbytes + _INDEX * _size(data)
    return pairs + _INDEX * _size(data) + mask + backend.gpu * (2 * pairs + pairs // 8)


def _lookup_backward(node: Node, backend: Backend) -> int:
    """A GPU sorts the indices."""
    table, indices = node.inputs[::-1] if node.op.name == "Embedding" else node.inputs
    if node.op.get("sparse_grad"):  # a flag for each row of the table
        return 2 * _INDEX * (table.shape[0] + 4 * _size(indices) * backend.gpu)
    return _INDEX * (4 * _size(indices) + max(table.shape)) if backend.gpu or node.op.get("axis", 0) else 0


def _normalisation_backward(node: Node, backend: Backend) -> int:
    data = node.inputs[0]
    if node.op.name == "GroupNorm":
        return 2 * data.nbytes
    is_fused = backend.gpu and node.op.get("axis", -1) in (-1, len(data.shape) - 1)
    return 0 if is_fused else 2 * data.nbytes + data.nbytes // _size(node.inputs[1])


def _broadcast_backward(node: Node, backend: Backend) -> int:
    return _INDEX * _size(node.outputs[0]) if node.inputs[0].shape != node.inputs[1].shape else 0


def _alignments(node: Node, backend: Backend) -> int:
    (steps, rows, _), states = node.inputs[0].shape, 2 * node.inputs[1].shape[1] + 1
    return node.inputs[0].nbytes + 4 * rows * (steps + 5) * states


def _input_sized(node: Node, backend: Backend) -> int:
    return node.inputs[0].nbytes


def _output_indices(node: Node, backend: Backend) -> int:
    return _INDEX * _size(node.outputs[0])


def _operands(node: Node, backend: Backend) -> int:
    """numpy's products bring their operands into the order of a plain matrix product."""
    return sum(value.nbytes for value in node.inputs)


def _is_plain_product(node: Node) -> bool:
    return len(node.inputs[1].shape) <= 2


def _broadcast_operands(node: Node, backend: Backend) -> int:
    (left, right), batch = node.inputs, math.prod(node.outputs[0].shape[:-2])
    return batch * left.spec.dtype.itemsize * (math.prod(left.shape[-2:]) + math.prod(right.shape[-2:]))


def _is_broadcast(node: Node) -> bool:
    return node.inputs[0].shape[:-2] != node.inputs[1].shape[:-2]


def _contraction(node: Node, backend: Backend) -> int:
    """An optimised einsum is a row of tensordots, and keeps what lies between them."""
    return 2 * (_operands(node, backend) + node.outputs[0].nbytes) if node.op.get("optimize") else 0


NONE, FORWARD_ONLY, BACKWARD_ONLY = Workspace(), Workspace(nothing), Workspace(None, nothing)
BOTH = Workspace(nothing, nothing)
CONVOLUTION = Workspace(_convolution, _convolution)
UNFOLDED = Workspace(_unfolded, _unfolded)
SORTING = Workspace(_sorting, _output_indices)
LOOKUP = Workspace(nothing, _lookup_backward)
NORMALISATION = Workspace(nothing, _normalisation_backward)
BROADCAST_SUM = Workspace(None, _broadcast_backward)
LIKE_THE_INPUT = Workspace(_input_sized)
LIKE_THE_INPUT_IN_BOTH = Workspace(_input_sized, _input_sized)
ALIGNMENTS = Workspace(_alignments)
HISTOGRAM = Workspace(lambda node, _: _INDEX * _size(node.inputs[0]))
SUPPRESSION = Workspace(lambda node, on: (6 + 4 * on.gpu) * node.inputs[0].nbytes // node.inputs[0].shape[-1])
MATCHING = Workspace(lambda node, on: (2 + 2 * on.gpu) * node.inputs[0].nbytes)
BOX_TARGETS = Workspace(lambda node, _: 11 * node.inputs[0].nbytes // 4 * math.prod(node.inputs[1].shape[:2]))
TENSORDOT = Workspace(_operands, lambda node, on: 2 * _operands(node, on))
DOT = Workspace(
    lambda node, on: 0 if _is_plain_product(node) else _operands(node, on),
    lambda node, on: 0 if _is_plain_product(node) else 2 * _operands(node, on),
)
MATMUL = Workspace(
    lambda node, on: _is_broadcast(node) * _broadcast_operands(node, on),
    lambda node, on: _is_broadcast(node) * 2 * (_broadcast_operands(node, on) + node.outputs[0].nbytes),
)
EINSUM = Workspace(_contraction, _contraction)
