"""The workspace and the hidden outputs of MXNet's own operators, from their source, and a guess at cuDNN's."""

from __future__ import annotations

import functools
import math
import re
from typing import Callable

from ...sizes import MIB
from ..nodes import Node, Value
from .backend import Backend

_INDEX = 4  # bytes
_ASKS_IN_BOTH = (
    r"(Batch|Group|Layer|Instance)Norm|Concat|Convolution|Deconvolution|Embedding|FullyConnected|UpSampling|add_n|take|"
    r"(batch_)?dot|norm|topk|softmax_cross_entropy|elemwise_mul|_(mul|div)_scalar|_contrib_SyncBatchNorm"
)
_ASKS = (
    re.compile(_ASKS_IN_BOTH + r"|Dropout|_\w+_scalar|elemwise_(add|sub)|(arg)?sort|max|mean|min|sum|slice"),
    re.compile(_ASKS_IN_BOTH + r"|Activation|LeakyReLU|Pooling|broadcast_\w+|abs|relu|sigmoid|square|repeat|tile"),
)


@functools.lru_cache(maxsize=None)
def asks_for_workspace(name: str, is_backward: bool) -> bool:
    """Even if it then takes none. Operators that ask for the same one run in the order in which they were pushed."""
    return bool(_ASKS[is_backward].fullmatch(name))


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _convolution(node: Node, backend: Backend) -> int:
    data, weight, out = *node.inputs[:2], node.outputs[0]
    is_transposed, stride = node.op.name == "Deconvolution", node.op.get("stride") or 1
    limit = node.op.get("workspace", 512 if is_transposed else 1024) * MIB
    if backend.gpu and not node.op.get("cudnn_off"):
        # cuDNN chooses by timing, within the limit. Winograd's tiles of 6x6 for 4x4 are the usual hungriest choice.
        is_tiled = weight.shape[1] > 1 and max(weight.shape[2:]) > 1 and stride in (1, (1,), (1, 1), (1, 1, 1), [1, 1])
        return min(limit, 9 * (data.nbytes + out.nbytes) // 4 + 4 * weight.nbytes if is_tiled else weight.nbytes)
    small, large = (data, out) if is_transposed else (out, data)
    rows = data.shape[0]
    columns = small.nbytes // (rows * small.shape[1]) * large.shape[1] * math.prod(weight.shape[2:])
    if not is_transposed:
        return columns
    each = columns + small.nbytes // rows
    return each * max(1, min(rows, limit // each))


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


_Rule = Callable[[Node, Backend], int]
_FORWARD: dict[str, _Rule] = {
    **dict.fromkeys(["Convolution", "Deconvolution"], _convolution),
    **dict.fromkeys(["topk", "sort", "argsort"], _sorting),
    **dict.fromkeys(["moments", "softmax_cross_entropy", "_contrib_MultiBoxDetection"], _input_sized),
    "CTCLoss": _alignments,
    "_histogram": lambda node, _: _INDEX * _size(node.inputs[0]),
    "_contrib_box_nms": lambda node, on: (6 + 4 * on.gpu) * node.inputs[0].nbytes // node.inputs[0].shape[-1],
    "_contrib_bipartite_matching": lambda node, on: (2 + 2 * on.gpu) * node.inputs[0].nbytes,
    "_contrib_MultiBoxTarget": lambda node, _: 11 * node.inputs[0].nbytes // 4 * math.prod(node.inputs[1].shape[:2]),
}
_BACKWARD: dict[str, _Rule] = {
    **dict.fromkeys(["Convolution", "Deconvolution"], _convolution),
    **dict.fromkeys(["Embedding", "take"], _lookup_backward),
    **dict.fromkeys(["LayerNorm", "GroupNorm"], _normalisation_backward),
    **dict.fromkeys(["broadcast_add", "broadcast_sub"], _broadcast_backward),
    **dict.fromkeys(["topk", "sort"], lambda node, _: _INDEX * _size(node.outputs[0])),
    "softmax_cross_entropy": _input_sized,
}


def workspace(node: Node, backend: Backend, is_backward: bool) -> int:
    if backend.measured_workspace and (measured := backend.measured_workspace(node, is_backward)) is not None:
        return measured
    rule = (_BACKWARD if is_backward else _FORWARD).get(node.op.name)
    return rule(node, backend) if rule else 0


def hidden_outputs(node: Node) -> int:
    """What the operator writes for its backward pass beside its visible outputs, even when none follows."""
    name = node.op.name
    if name == "Dropout":
        return node.outputs[0].nbytes // math.prod(node.outputs[0].shape[axis] for axis in node.op.get("axes", ()))
    if name == "Pooling":  # MKLDNN's indices, which a build that has it allocates on any device
        return node.outputs[0].nbytes if node.op.get("pool_type", "max") == "max" else 0
    if name in ("LRN", "ROIPooling", "sort") or (name == "topk" and node.op.get("ret_typ") in ("value", "mask")):
        return node.outputs[0].nbytes
    if name in ("LayerNorm", "_contrib_box_nms"):  # means and deviations; where each box came from
        return (
            (2 if name == "LayerNorm" else 1) * node.inputs[0].nbytes // node.inputs[0].shape[node.op.get("axis", -1)]
        )
    return node.inputs[0].nbytes if name == "CTCLoss" else 0
