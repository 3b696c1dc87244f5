"""What MKLDNN's layouts cost.

It convolves in blocks of 8 or 16 channels. Other operators pass that layout on or need the plain one, and each change
of layout is a copy. The rules follow `src/operator/nn/mkldnn`.
"""

from __future__ import annotations

import math
from typing import Sequence

from ...sizes import KIB
from ..nodes import Node
from .backend import Backend
from .calls import BLOCKS_FIRST, PLAIN, Array, Backward, Cost, unless_in
from .convolutions import CONVOLUTIONS, kernels
from .operators import RESHAPES

FOR_KERNELS = 400 * KIB  # generated code
_FOR_EACH_CONVOLUTION = {8: (64 * KIB, 126 * KIB), 16: (190 * KIB, 0)}  # forward and backward, by instruction set
_KEEP_LAYOUT = {"Activation", "BatchNorm", "Pooling", "elemwise_add", "add_n", "LeakyReLU", "LRN", "_copy", "_moments"}


def _runs(node: Node) -> bool:
    return bool(node.inputs) and node.inputs[0].spec.dtype == "float32"


def _keeps_layout(node: Node) -> bool:
    return node.op.name in _KEEP_LAYOUT and node.op.attrs.get("act_type") not in ("prelu", "selu", "rrelu")


def may_be_in_blocks(node: Node) -> bool:
    return len(node.outputs[0].shape) > 2 and (node.op.name in (*CONVOLUTIONS, "Concat") or _keeps_layout(node))


def _joined_layout(node: Node, inputs: Sequence[Array]) -> int:
    """That of the first input in blocks. If that is one block wide, MKLDNN sorts the first two axes by their length."""
    shapes = [value.shape for value in node.inputs]
    block, shape = next(((each.layout, shape) for each, shape in zip(inputs, shapes) if each.layout > 0), (0, ()))
    if not block or len(shape) != 4 or any(each[1] % block for each in shapes):
        return PLAIN
    return BLOCKS_FIRST if shape[1] == block and shape[0] * block < sum(each[1] for each in shapes) else block


def _convolution(node: Node, inputs: Sequence[Array], backend: Backend, training: bool) -> Cost:
    source, target, cached = kernels(node, backend).forward
    is_copied = inputs[0].layout != source or (target == 16 and not source and not training)  # it takes no plain input
    reordered = is_copied * inputs[0].nbytes + bool(target) * inputs[1].nbytes
    cached += _FOR_EACH_CONVOLUTION[backend.channel_blocks[0]][0]
    if node.op.name == "Deconvolution" and len(inputs) > 2:
        # A buffer for adding the bias; inference makes a second kernel once it has reordered the weights.
        cached += (1 if training else 2) * node.outputs[0].nbytes
    return Cost(target, reordered, cached=cached)


def _packed(node: Node) -> int:
    """A matrix product copies a panel of each factor."""
    units, width = node.inputs[1].shape
    rows = node.outputs[0].nbytes // (4 * units)
    return 4 * min(width, 256) * (min(units, 10_000) + min(rows, 384))


def _packed_for_data(node: Node) -> int:
    """So does a convolution's backward pass, where it falls back to one: for each pixel, a panel of the channels."""
    _, channels, *pixels = node.outputs[0].shape
    return 4 * min(max(channels, 128), 384) * min(math.prod(pixels), 10_000)


def forward(node: Node, inputs: Sequence[Array], backend: Backend, training: bool) -> Cost | None:
    """None for an operator that MKLDNN does not run."""
    name = node.op.name
    if not _runs(node):
        return None
    if name in CONVOLUTIONS:
        return _convolution(node, inputs, backend, training)
    if _keeps_layout(node):
        has_indices = training and name == "Pooling" and node.op.get("pool_type", "max") == "max"
        return Cost(inputs[0].layout, hidden=node.outputs[0].nbytes if has_indices or name == "LRN" else 0)
    if name == "FullyConnected":
        return Cost(reordered=unless_in(PLAIN, inputs[0]), temporary=_packed(node))
    if name in ("transpose", "slice") and len(node.inputs[0].shape) <= 4:
        return Cost()
    if name in RESHAPES:
        return Cost(workspace=unless_in(PLAIN, inputs[0]))
    return Cost(_joined_layout(node, inputs)) if name == "Concat" else None


def _convolution_backward(call: Backward, backend: Backend) -> Cost:
    (data, weight, *_), gradient = call.inputs, call.gradient
    _, for_data, for_weights = kernels(call.node, backend)
    # The gradient is put in the layout of the kernel for the data, whether or not that kernel runs.
    reordered = unless_in(for_data.target, gradient) + (weight.nbytes if for_data.target and 0 in call.wanted else 0)
    if call.wanted[-1] > 0:
        reordered += (for_weights.target != for_data.target) * unless_in(for_weights.target, gradient)
        # A gradient is added from a temporary, and from a second one if that is in blocks.
        reordered += unless_in(for_weights.source, data) + weight.nbytes * (
            bool(for_weights.target) + (1 in call.added)
        )
    reordered += data.nbytes * (1 + bool(for_data.source)) if 0 in call.added else 0
    code = _FOR_EACH_CONVOLUTION[backend.channel_blocks[0]][1]
    packed = 0 if for_data.target else _packed_for_data(call.node)
    return Cost(for_data.source, reordered, temporary=packed, cached=code + for_data.cached + for_weights.cached)


def backward(call: Backward, backend: Backend) -> Cost | None:
    node, name, data, gradient = call.node, call.node.op.name, call.inputs[0], call.gradient
    if not _runs(node):
        return None
    if name in CONVOLUTIONS:
        return _convolution_backward(call, backend)
    if name == "FullyConnected":
        added = sum(call.inputs[at].nbytes for at in call.added)
        return Cost(reordered=unless_in(PLAIN, data) + added, temporary=_packed(node))
    if name in RESHAPES:
        return Cost(workspace=unless_in(PLAIN, gradient))
    if name == "Concat":
        return Cost()
    if name in ("softmax", "log_softmax") and call.in_place and len(node.inputs) == 1:  # it cannot work in place
        return Cost(reordered=data.nbytes, temporary=data.nbytes)
    if name == "_moments":
        return Cost(data.layout, temporary=data.nbytes)
    if not _keeps_layout(node):
        return None
    if name in ("Activation", "LeakyReLU"):
        return Cost(
            gradient.layout, unless_in(gradient.layout, data) + (call.in_place or 0 in call.added) * data.nbytes
        )
    if name == "Pooling" and node.op.get("pool_type") == "avg" and not gradient.layout:
        return Cost()
    block = data.layout if name == "Pooling" else data.layout or gradient.layout
    return Cost(
        block,
        unless_in(block, gradient, data) + (0 in call.added) * data.nbytes,
        temporary=data.nbytes if name == "LRN" else 0,
    )
