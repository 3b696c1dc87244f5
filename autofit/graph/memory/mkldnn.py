"""What MKLDNN's layouts cost.

It convolves in blocks of 8 or 16 channels. Other operators pass that layout on or need the plain one, and each change
of layout is a copy. The rules follow `src/operator/nn/mkldnn`.
"""

from __future__ import annotations

from typing import Sequence

from ...sizes import KIB
from ..nodes import Node
from .backend import Backend
from .calls import BLOCKS_FIRST, PLAIN, Array, Backward, Cost, unless_in
from .operators import RESHAPES

CONVOLUTIONS = ("Convolution", "Deconvolution")
FOR_KERNELS, _FOR_EACH_CONVOLUTION = 400 * KIB, 190 * KIB  # generated code
_KEEP_LAYOUT = {"Activation", "BatchNorm", "Pooling", "elemwise_add", "add_n", "LeakyReLU", "LRN", "_copy", "_moments"}


def _keeps_layout(node: Node) -> bool:
    return node.op.name in _KEEP_LAYOUT and node.op.attrs.get("act_type") not in ("prelu", "selu", "rrelu")


def _kernel(node: Node, backend: Backend, plain_below: int) -> tuple[int, int]:
    """The layouts of a convolution's input and output. An input with few channels may stay plain.

    MXNet passes over the kernels that would pad the channels.
    """
    groups, inputs, outputs = node.op.get("num_group", 1), node.inputs[0].shape[1], node.outputs[0].shape[1]
    if not groups == inputs == outputs:
        inputs, outputs = inputs // groups, outputs // groups
    for block in backend.channel_blocks:
        if outputs % block == 0 and inputs % block == 0:
            return block, block
        if outputs % block == 0 and groups == 1 and inputs < min(block, plain_below):
            return PLAIN, block
    return PLAIN, PLAIN


def _joined_layout(node: Node, inputs: Sequence[Array]) -> int:
    """That of the first input in blocks. If that is one block wide, MKLDNN sorts the first two axes by their length."""
    shapes = [value.shape for value in node.inputs]
    block, shape = next(((each.layout, shape) for each, shape in zip(inputs, shapes) if each.layout > 0), (0, ()))
    if not block or len(shape) != 4 or any(each[1] % block for each in shapes):
        return PLAIN
    return BLOCKS_FIRST if shape[1] == block and shape[0] * block < sum(each[1] for each in shapes) else block


def _convolution(node: Node, inputs: Sequence[Array], backend: Backend, training: bool) -> Cost:
    source, target = _kernel(node, backend, plain_below=16)
    is_copied = inputs[0].layout != source or (target > source and not training)  # inference takes no plain input
    reordered = is_copied * inputs[0].nbytes + bool(target) * inputs[1].nbytes
    cached = _FOR_EACH_CONVOLUTION + (3 * inputs[1].nbytes if training and not target else 0)
    if node.op.name == "Deconvolution" and len(inputs) > 2:
        # A buffer for adding the bias; inference makes a second kernel once it has reordered the weights.
        cached += (1 if training else 2) * node.outputs[0].nbytes
    return Cost(target, reordered, cached=cached)


def forward(node: Node, inputs: Sequence[Array], backend: Backend, training: bool) -> Cost | None:
    """None for an operator that MKLDNN does not run."""
    name = node.op.name
    if name in CONVOLUTIONS:
        return _convolution(node, inputs, backend, training)
    if _keeps_layout(node):
        has_indices = training and name == "Pooling" and node.op.get("pool_type", "max") == "max"
        return Cost(inputs[0].layout, hidden=node.outputs[0].nbytes if has_indices else 0)
    if name == "FullyConnected":
        return Cost(reordered=unless_in(PLAIN, inputs[0]))
    if name in RESHAPES:
        return Cost(workspace=unless_in(PLAIN, inputs[0]))
    return Cost(_joined_layout(node, inputs)) if name == "Concat" else None


def _convolution_backward(call: Backward, backend: Backend) -> Cost:
    (data, weight, *_), gradient = call.inputs, call.gradient
    block, _ = _kernel(call.node, backend, plain_below=0)
    source, target = _kernel(call.node, backend, plain_below=4)
    # The gradient is put in the layout of the kernel for the data, whether or not that kernel runs.
    reordered = unless_in(block, gradient) + (weight.nbytes if block and 0 in call.wanted else 0)
    if 1 in call.wanted:
        reordered += (target != block) * unless_in(target, gradient) + unless_in(source, data)
        reordered += weight.nbytes if target or 1 in call.added else 0
    return Cost(block, reordered + (data.nbytes if 0 in call.added else 0))


def backward(call: Backward, backend: Backend) -> Cost | None:
    node, name, data, gradient = call.node, call.node.op.name, call.inputs[0], call.gradient
    if name in CONVOLUTIONS:
        return _convolution_backward(call, backend)
    if name == "FullyConnected":
        return Cost(reordered=unless_in(PLAIN, data) + sum(call.inputs[at].nbytes for at in call.added))
    if name in RESHAPES:
        return Cost(workspace=unless_in(PLAIN, gradient))
    if name == "Concat":
        return Cost()
    if name == "_moments":
        return Cost(data.layout, temporary=data.nbytes)
    if not _keeps_layout(node):
        return None
    if name in ("Activation", "LeakyReLU"):
        return Cost(gradient.layout, unless_in(gradient.layout, data) + call.in_place * data.nbytes)
    if name == "Pooling" and node.op.get("pool_type") == "avg" and not gradient.layout:
        return Cost()
    block = data.layout if name == "Pooling" else data.layout or gradient.layout
    return Cost(block, unless_in(block, gradient, data))
