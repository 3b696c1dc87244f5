"""cuDNN's workspace for a convolution depends on the algorithm that it picks by timing, so a model can only guess it.

A step that runs eagerly gets the figure from a trial. A planned step tells cuDNN what it may take.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Dict, Iterator

import mxnet as mx

from ..devices import recovery
from ..graph.kernels.backend import SLAB, Backend
from ..graph.nodes import Node, Operator
from ..graph.operators import record_of
from ..graph.traits import is_tuned, workspace
from ..internals import calling, graphs, native
from ..internals.arrays import context_of, zeros
from ..planning.micro_batches import tilings_of
from ..planning.program import Program
from ..sizes import MIB

_WORKSPACE_SHARE, _LEAST_WORKSPACE = 1 / 8, 8 * MIB
_COPIES_IN_A_TRIAL = 3  # of each input and output: itself, its gradient, and the one that cuDNN times on

Limits = Dict[Node, Operator]
"""The convolutions that a plan has confined, with their operators as they were."""


def key_of(node: Node) -> str:
    return repr((node.op, [(value.shape, value.spec.dtype.name) for value in node.inputs]))


def trial_bytes(node: Node, backend: Backend) -> int:
    return _COPIES_IN_A_TRIAL * sum(backend.allocated(value.nbytes) for value in (*node.inputs, *node.outputs))


def can_measure() -> bool:
    """A trial frees workspaces, and while a SyncBatchNorm waits for its peers, nothing can wait for their users."""
    return not recovery.record.is_in_collective


def measure(node: Node, grad_req: str | None = "write") -> tuple[int, int]:
    """In forward, and in backward. It runs the one operator on zeros, so cuDNN's choice is made for the step too."""
    ctx = context_of(node.outputs[0].spec.device)
    workspaces, found = native.workspaces(ctx), []

    def read() -> None:
        recovery.settle(ctx)
        found.append(workspaces.nbytes())
        native.release_workspaces()

    read()
    with recovery.attempt():
        inputs = [zeros(value.spec) for value in node.inputs]
        if grad_req:
            inputs = [graphs.as_variable(array, mx.nd.zeros_like(array), grad_req) for array in inputs]
        with (mx.autograd.record if grad_req else mx.autograd.pause)():
            outputs = calling.invoke(node.op, inputs)
        read()
        if grad_req:
            graphs.backward(outputs, [None], retain=False, train_mode=True)
        del inputs, outputs
        read()
    return found[1], found[2]


def _may_search(op: Operator) -> bool:
    return op.get("cudnn_tune") != "off" and os.environ.get("MXNET_CUDNN_AUTOTUNE_DEFAULT") != "0"


def _within(op: Operator, nbytes: int, searches: bool) -> Operator:
    """Convolution keeps to its limit in every mode but "limited_workspace", and Deconvolution in that one alone."""
    mode = "limited_workspace" if op.name == "Deconvolution" else "fastest" if searches and _may_search(op) else "off"
    return op.with_attrs(workspace=max(1, min(nbytes // MIB, op.get("workspace", 1024))), cudnn_tune=mode)


def _can_be_confined(node: Node) -> bool:
    """Whether some algorithm is likely to do without a workspace, and MXNet can be told to take that."""
    if not is_tuned(node):
        return False
    is_plain = len(node.inputs[0].shape) <= 4 and node.op.is_channels_first
    is_free = os.environ.get("MXNET_ENFORCE_DETERMINISM", "0").lower() in ("0", "false")
    return is_plain and is_free and (node.op.name != "Deconvolution" or _may_search(node.op))


def _for_tensor_cores(node: Node) -> int:
    """cuDNN reaches them from NCHW by converting the input, the weight and the output."""
    return MIB + sum(value.nbytes for value in (*node.inputs[:2], node.outputs[0]))


@dataclass(frozen=True)
class _Allowance:
    """Equal ones make equal backends, so that searches can share what they have worked out."""

    backend: Backend
    most: int

    def __call__(self, node: Node, is_backward: bool) -> int | None:
        if not _can_be_confined(node):
            return None
        wanted = _for_tensor_cores(node) if node.inputs[0].spec.dtype.itemsize == 2 else MIB
        return min(self.most, max(wanted, workspace(node, self.backend, is_backward)))


def confined(backend: Backend, room: int) -> Backend:
    """A plan decides what cuDNN may take, and gives it no more than a share of the room."""
    allowance = _Allowance(backend, max(_LEAST_WORKSPACE, int(room * _WORKSPACE_SHARE)))
    return replace(backend, measured_workspace=allowance) if backend.gpu else backend


def for_one_run(node: Node) -> Operator:
    """Neither a search for cuDNN's best algorithm nor room for it is worth having."""
    if _can_be_confined(node):
        return _within(node.op, _LEAST_WORKSPACE, searches=False)
    return node.op.with_attrs(cudnn_tune="off") if record_of(node.op).is_tuned else node.op


def widen(program: Program, spare: int) -> None:
    """Adds to the program's workspace, so that float32 can reach the tensor cores too. Half the spare room stays."""
    wanted = max((_for_tensor_cores(node) for node, _ in _convolutions(program)), default=0)
    demand, size = program.demand, program.config.backend.allocated
    if (wider := min(size(wanted), demand.workspace + spare // 2 - SLAB)) > demand.workspace:
        program.demand = demand._replace(workspace=wider)


def _convolutions(program: Program, is_usual: bool = True) -> Iterator[tuple[Node, bool]]:
    """Each with whether it has its stage's usual size, and not that of a short last part."""
    for tiling in tilings_of(program):
        for part in tiling.kinds:
            yield from _convolutions(part.program, is_usual and part is tiling.usual)
    whole = (node for stage in program.stages if not stage.sizes for node in stage.nodes)
    yield from ((node, is_usual) for node in whole if is_tuned(node))


def confine(program: Program, room: int) -> Limits:
    """Holds the convolutions to the program's workspace. cuDNN searches now, while there is room for that."""
    most, tried, limits = program.demand.workspace, {}, {}
    for node, is_usual in _convolutions(program):
        if not _can_be_confined(node) or node in limits:
            continue
        op = limits[node] = node.op
        node.op = _within(
            op, most, is_usual and can_measure() and trial_bytes(node, program.config.backend) + most <= room
        )
        if node.op.get("cudnn_tune") == "off":
            continue
        if (key := key_of(node)) not in tried:
            weight, config = node.inputs[1], program.config
            is_added = weight in config.adding and config.is_added_in_place(weight)
            try:
                tried[key] = bool(measure(node, ("add" if is_added else "write") if program.graph.heads else None))
            except recovery.AllocationFailed:
                tried[key] = False
        node.op = _within(op, most, tried[key])
    return limits


def lift(limits: Limits) -> bool:
    """Gives the convolutions the script's own workspace back, and no search. False if they have it already."""
    for node, op in limits.items():
        node.op = _within(op, 1 << 62, searches=False)
    was_limited = bool(limits)
    limits.clear()
    return was_limited
