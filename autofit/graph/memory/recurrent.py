"""What a fused RNN keeps beside its outputs. For an LSTM on the CPU that is some 60 times its output."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..nodes import Node
from .backend import round_up

_MERGED_BELOW = 128  # rows; under this, MKLDNN's forward pass multiplies all time steps at once


class Reserve(NamedTuple):
    """In elements."""

    forward: int  # from the forward pass until the end of the backward pass
    backward: int = 0
    workspace: int = 0


class _Cell(NamedTuple):
    """Values for each hidden unit, read off the allocations of MKLDNN in MXNet 1.9.1."""

    states: int  # for each layer and time step, and one more of each
    inference_states: int
    gates: int  # for each layer and time step
    scratch: int  # for each time step


_CELLS = {"lstm": _Cell(2, 4, 5, 20), "gru": _Cell(0, 3, 8, 15)}
_PLAIN_CELL = _Cell(0, 3, 2, 5)
_WIDE_STATES = 5  # further states, as wide as the wider of the input and the hidden state
_GATES = {"lstm": 4, "gru": 3}


def native_reserve(node: Node, training: bool) -> Reserve:
    values = {"lstm": 7, "gru": 6}.get(node.op.attrs["mode"], 2)
    return Reserve(training * node.inputs[0].shape[0] * math.prod(node.inputs[2].shape) * values)


def cudnn_reserve(node: Node, training: bool) -> Reserve:
    """cuDNN does not document its sizes. It needs the gates and two states for each layer and time step."""
    layers = node.op.get("num_layers")
    values = node.inputs[0].shape[0] * math.prod(node.inputs[2].shape) * (_GATES.get(node.op.attrs["mode"], 1) + 2)
    return Reserve(training * values, 0, values // layers)


def mkldnn_reserve(node: Node, training: bool) -> Reserve:
    (steps, rows, width), (weights,), (cells, _, hidden) = (value.shape for value in node.inputs[:3])
    mode, layers = node.op.attrs["mode"], node.op.get("num_layers")
    cell, directions = _CELLS.get(mode, _PLAIN_CELL), cells // layers
    if directions == 2:
        groups = [(1, width)] + [(1, 2 * hidden)] * (layers - 1)
    else:
        groups = [(layers, width)] if width == hidden or layers == 1 else [(1, width), (layers - 1, hidden)]
    hidden = round_up(hidden, 16)  # rows are aligned
    merged = steps if rows < _MERGED_BELOW else 1
    forward = backward = 0
    for depth, inputs in groups:  # each is one primitive
        places, wide = (depth + 1) * directions * (steps + 1), max(inputs, hidden)
        forward += places * (2 * wide + (cell.inference_states - 2) * hidden)
        forward += hidden * (cell.scratch + 5 + (mode == "gru") * cell.scratch * merged)
        if training:
            forward += places * (_WIDE_STATES * wide + cell.states * hidden)
            forward += hidden * (depth * directions * steps * cell.gates + cell.scratch * merged + 10)
            backward += hidden * (cell.scratch * steps + 10)
    forward += (len(groups) - 1) * steps * directions * hidden
    return Reserve(forward * rows + (3 if training else 2) * weights, backward * rows + 3 * weights)
