"""What MKLDNN's layouts cost.

It convolves in blocks of 8 or 16 channels. Other operators pass that layout on or need the plain one, and each change
of layout is a copy. The rules follow `src/operator/nn/mkldnn`.
"""

from __future__ import annotations

import math
from typing import Callable, Hashable, Iterable, NamedTuple, Sequence

from ...sizes import KIB
from ..nodes import Node
from .backend import Backend
from .calls import BLOCKS_FIRST, PLAIN, Array, Backward, Cost, unless_in
from .convolutions import kernels

_FOR_KERNELS = 400 * KIB  # generated code
_FOR_MATRIX_PRODUCTS = 750 * KIB  # more of it on Intel's processors, once a convolution falls back to one
_FOR_EACH_CONVOLUTION = {8: (64 * KIB, 126 * KIB), 16: (190 * KIB, 0)}  # forward and backward, by instruction set


class Primitive(NamedTuple):
    """How MKLDNN runs an operator in float32. A cost of None leaves that pass to MXNet's own kernel."""

    forward: Callable[[Node, Sequence[Array], Backend, bool], Cost | None]  # the flag is for training
    backward: Callable[[Backward, Backend], Cost | None] = lambda *_: None
    may_give_blocks: bool = False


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


def generated_code(primitives: Iterable[tuple[Node, object]], backend: Backend) -> dict[Hashable, int]:
    """What a process makes once, by its kind, given each node's `Primitive`."""
    falls_back = any(each is CONVOLUTION and not kernels(node, backend).forward.target for node, each in primitives)
    return {"kernels": _FOR_KERNELS, "matrix products": _FOR_MATRIX_PRODUCTS * falls_back}


def _in_the_same_layout(node: Node, inputs: Sequence[Array], backend: Backend, training: bool) -> Cost:
    return Cost(inputs[0].layout)


def _in_the_datas_layout(call: Backward, backend: Backend, block: int | None = None) -> Cost:
    data = call.inputs[0]
    block = data.layout or call.gradient.layout if block is None else block
    return Cost(block, unless_in(block, call.gradient, data) + (0 in call.added) * data.nbytes)


def _activation_backward(call: Backward, backend: Backend) -> Cost:
    data, layout = call.inputs[0], call.gradient.layout
    return Cost(layout, unless_in(layout, data) + (call.in_place or 0 in call.added) * data.nbytes)


def _pooling(node: Node, inputs: Sequence[Array], backend: Backend, training: bool) -> Cost:
    has_indices = training and node.op.get("pool_type", "max") == "max"
    return Cost(inputs[0].layout, hidden=has_indices * node.outputs[0].nbytes)


def _pooling_backward(call: Backward, backend: Backend) -> Cost:
    if call.node.op.get("pool_type") == "avg" and not call.gradient.layout:
        return Cost()
    return _in_the_datas_layout(call, backend, call.inputs[0].layout)


def _product_backward(call: Backward, backend: Backend) -> Cost:
    added = sum(call.inputs[at].nbytes for at in call.added)
    return Cost(reordered=unless_in(PLAIN, call.inputs[0]) + added, temporary=_packed(call.node))


def _softmax_backward(call: Backward, backend: Backend) -> Cost | None:
    """It cannot work in place."""
    nbytes = call.inputs[0].nbytes
    return Cost(reordered=nbytes, temporary=nbytes) if call.in_place and len(call.inputs) == 1 else None


CONVOLUTION = Primitive(_convolution, _convolution_backward, True)
IN_ANY_LAYOUT = Primitive(_in_the_same_layout, _in_the_datas_layout, True)
ACTIVATION = Primitive(_in_the_same_layout, _activation_backward, True)
POOLING = Primitive(_pooling, _pooling_backward, True)
LRN = Primitive(
    lambda node, inputs, *_: Cost(inputs[0].layout, hidden=node.outputs[0].nbytes),
    lambda call, backend: _in_the_datas_layout(call, backend)._replace(temporary=call.inputs[0].nbytes),
    True,
)
MOMENTS = Primitive(
    _in_the_same_layout, lambda call, _: Cost(call.inputs[0].layout, temporary=call.inputs[0].nbytes), True
)
CONCAT = Primitive(lambda node, inputs, *_: Cost(_joined_layout(node, inputs)), lambda *_: Cost(), True)
PRODUCT = Primitive(
    lambda node, inputs, *_: Cost(reordered=unless_in(PLAIN, inputs[0]), temporary=_packed(node)), _product_backward
)
REORDER = Primitive(lambda node, *_: Cost() if len(node.inputs[0].shape) <= 4 else None)
RESHAPE = Primitive(
    lambda node, inputs, *_: Cost(workspace=unless_in(PLAIN, inputs[0])),
    lambda call, _: Cost(workspace=unless_in(PLAIN, call.gradient)),
)
COPY = Primitive(_in_the_same_layout, RESHAPE.backward, True)
SOFTMAX = Primitive(lambda *_: None, _softmax_backward)
