"""What a fused RNN keeps beside its outputs. For an LSTM on the CPU that is some 60 times its output."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..nodes import Node
from .backend import Backend, round_up

_MERGED_BELOW = 128  # rows; under this, MKLDNN's forward pass multiplies all time steps at once


class Reserve(NamedTuple):
    """In elements; `reserve` gives bytes."""

    forward: int  # from the forward pass until the end of the backward pass
    backward: int = 0
    workspace: int = 0


class _Cell(NamedTuple):
    """Values for each hidden unit, read off the allocations of MKLDNN in MXNet 1.9.1."""

    states: int  # for each layer and time step, and one more of each
    inference_states: int
    gates: int  # for each layer and time step


_CELLS = {"lstm": _Cell(2, 4, 5), "gru": _Cell(0, 3, 8)}
_PLAIN_CELL = _Cell(0, 3, 2)
_WIDE_STATES = 5  # further states, as wide as the wider of the input and the hidden state
GATES = {"lstm": 4, "gru": 3}


def _native(node: Node, training: bool) -> Reserve:
    """`GetRNNWorkspaceSize` and `GetRNNReserveSpaceSize`, rounded up. The operator owns both."""
    layers, (steps, rows, _) = node.op.get("num_layers"), node.inputs[0].shape
    layer = steps * rows * node.op.get("state_size") * (node.inputs[2].shape[0] // layers)
    scratch, each, once = {"lstm": (6, 7, -1), "gru": (5, 9, 7)}.get(node.op.attrs["mode"], (3, 6, 2))
    return Reserve(layer * (scratch + training * (each * layers + once)))


def _cudnn(node: Node) -> Reserve:
    """cuDNN does not document its sizes. It needs the gates and two states for each layer and time step.

    MXNet allocates that reserve for inference too.
    """
    layers = node.op.get("num_layers")
    # With a projection the state is narrower, but the gates keep the width of `state_size`.
    units = math.prod(node.inputs[2].shape[:2]) * node.op.get("state_size")
    values = node.inputs[0].shape[0] * units * (GATES.get(node.op.attrs["mode"], 1) + 2)
    return Reserve(values, 0, values // layers)


def _row(count: int) -> int:
    """Rows are aligned, and kept off multiples of 256 for the cache's sake."""
    count = round_up(count, 16)
    return count + 16 * (count % 256 == 0)


def _mkldnn(node: Node, training: bool, has_avx512: bool) -> Reserve:
    (steps, rows, width), (weights,), (cells, _, _) = (value.shape for value in node.inputs[:3])
    mode, layers, hidden = node.op.attrs["mode"], node.op.get("num_layers"), node.op.get("state_size")
    cell, directions = _CELLS.get(mode, _PLAIN_CELL), cells // layers
    if directions == 2:
        groups = [(1, width)] + [(1, 2 * hidden)] * (layers - 1)
    else:
        groups = [(layers, width)] if width == hidden or layers == 1 else [(1, width), (layers - 1, hidden)]
    scratch = 5 * _row(GATES.get(mode, 1) * hidden)  # for each time step
    hidden = _row(hidden)
    merged = steps if rows < _MERGED_BELOW else 1
    # For inference the primitive is made in training too. With AVX-512 most cells then go step by step.
    merged_in_inference = merged if mode == "gru" or not has_avx512 else 0
    forward = backward = 0
    for depth, inputs in groups:  # each is one primitive
        places, wide = (depth + 1) * directions * (steps + 1), max(_row(inputs), hidden)
        forward += places * (2 * wide + (cell.inference_states - 2) * hidden)
        forward += scratch * (1 + merged_in_inference) + 5 * hidden
        if training:
            forward += places * (_WIDE_STATES * wide + cell.states * hidden)
            forward += hidden * (depth * directions * steps * cell.gates + 10) + scratch * merged
            backward += scratch * steps + 10 * hidden
    forward += (len(groups) - 1) * steps * directions * hidden
    return Reserve(forward * rows + (3 if training else 2) * weights, backward * rows + 3 * weights)


def reserve(node: Node, backend: Backend, training: bool) -> Reserve:
    if backend.mkldnn and backend.mkldnn_rnn and not node.op.get("projection_size"):
        found = _mkldnn(node, training, 16 in backend.channel_blocks)
    else:
        found = _cudnn(node) if backend.gpu else _native(node, training)
    return Reserve(*(count * node.inputs[0].spec.dtype.itemsize for count in found))
