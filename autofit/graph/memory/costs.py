"""What operators take beside their inputs and outputs: workspace, temporary copies and hidden state."""

from __future__ import annotations

import math
from typing import Sequence

from ..nodes import Node
from . import mkldnn, recurrent
from .backend import Backend
from .calls import PLAIN, Array, Backward, Cost, unless_in


def _reserve(node: Node, backend: Backend, training: bool) -> recurrent.Reserve:
    by_mkldnn = backend.mkldnn and backend.mkldnn_rnn
    rule = (
        recurrent.cudnn_reserve if backend.gpu else recurrent.mkldnn_reserve if by_mkldnn else recurrent.native_reserve
    )
    return rule(node, training)


def _workspace(node: Node, backend: Backend, is_backward: bool) -> int:
    if backend.measured_workspace and (measured := backend.measured_workspace(node, is_backward)) is not None:
        return measured
    if node.op.name in mkldnn.CONVOLUTIONS:
        data, weight, out = *node.inputs[:2], node.outputs[0]
        if backend.gpu:
            return int(2.25 * (data.nbytes + out.nbytes)) + 4 * weight.nbytes
        return out.nbytes * math.prod(weight.shape[1:]) // (weight.shape[0] * data.shape[0])
    return 2 * node.inputs[0].nbytes if is_backward and node.op.name in ("LayerNorm", "GroupNorm") else 0


def forward_cost(node: Node, inputs: Sequence[Array], backend: Backend, saves: bool) -> Cost:
    if node.op.name == "RNN":
        reserve = _reserve(node, backend, saves or node.training)
        return Cost(workspace=4 * reserve.workspace, hidden=4 * reserve.forward)
    if backend.mkldnn and inputs and (cost := mkldnn.forward(node, inputs, backend, node.training or saves)):
        return cost
    hidden = node.outputs[0].nbytes if node.op.name == "Dropout" and node.training else 0
    return Cost(workspace=_workspace(node, backend, False), temporary=unless_in(PLAIN, *inputs), hidden=hidden)


def backward_cost(call: Backward, backend: Backend) -> Cost:
    if call.node.op.name == "RNN":
        return Cost(hidden=4 * _reserve(call.node, backend, True).backward)
    if backend.mkldnn and (cost := mkldnn.backward(call, backend)):
        return cost
    return Cost(workspace=_workspace(call.node, backend, True), temporary=unless_in(PLAIN, call.gradient, *call.saved))
