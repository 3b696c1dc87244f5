"""cuDNN's workspace for a convolution depends on the algorithm that it picks by timing, so a model can only guess it.

A step that runs as written gets the figure from a trial. A planned step tells cuDNN what it may take.
"""

from __future__ import annotations

import os
from typing import Iterator

import mxnet as mx

from ..devices import recovery
from ..graph.nodes import Node, Operator
from ..graph.traits import is_tuned
from ..internals import graphs, invoking, native
from ..internals.arrays import context_of, zeros
from ..planning.program import Program
from ..planning.strategies import MicroBatches
from ..sizes import MIB

_COPIES_IN_A_TRIAL = 3  # of each input and output: itself, its gradient, and the one that cuDNN times on


def key_of(node: Node) -> str:
    return repr((node.op, [(value.shape, value.spec.dtype.name) for value in node.inputs]))


def trial_bytes(node: Node) -> int:
    return _COPIES_IN_A_TRIAL * sum(value.nbytes for value in (*node.inputs, *node.outputs))


def can_measure() -> bool:
    """A trial frees workspaces, and while a SyncBatchNorm waits for its twins, nothing can wait for their users."""
    return not recovery.record.is_meeting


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
            outputs = invoking.invoke(node.op, inputs)
        read()
        if grad_req:
            graphs.backward(outputs, [None], retain=False, train_mode=True)
        del inputs, outputs
        read()
    return found[1], found[2]


def _within(op: Operator, nbytes: int, searches: bool) -> Operator:
    """Convolution keeps to its limit in every mode but "limited_workspace", and Deconvolution in that one alone."""
    is_wanted = op.get("cudnn_tune") != "off" and os.environ.get("MXNET_CUDNN_AUTOTUNE_DEFAULT") != "0"
    mode = "limited_workspace" if op.name == "Deconvolution" else "fastest" if searches and is_wanted else "off"
    return op.with_attrs(workspace=max(1, min(nbytes // MIB, op.get("workspace", 1024))), cudnn_tune=mode)


def _can_do_without_workspace(node: Node) -> bool:
    """Where no algorithm keeps to the limit, MXNet fails for good. A failed allocation can at least be survived."""
    is_plain = len(node.inputs[0].shape) <= 4 and (node.op.get("layout") or "NC").startswith("NC")
    return is_plain and os.environ.get("MXNET_ENFORCE_DETERMINISM", "0").lower() in ("0", "false")


def _convolutions(program: Program, is_usual: bool = True) -> Iterator[tuple[Node, bool]]:
    """Each with whether it has its stage's usual size, and not that of a short last part."""
    for stage in program.stages:
        if isinstance(stage, MicroBatches):
            for part in stage.parts.values():
                yield from _convolutions(part.program, is_usual and part.size == max(stage.sizes))
        else:
            yield from ((node, is_usual) for node in stage.nodes if is_tuned(node))


def confine(program: Program, room: int) -> None:
    """Holds the convolutions to the program's workspace. cuDNN searches now, while there is room for that."""
    workspace, tried = program.demand.workspace, {}
    for node, is_usual in _convolutions(program):
        if not _can_do_without_workspace(node):
            continue
        op = node.op
        node.op = _within(op, workspace, is_usual and can_measure() and trial_bytes(node) + workspace <= room)
        if node.op.get("cudnn_tune") == "off":
            continue
        if (key := key_of(node)) not in tried:
            grad_req = ("add" if node.inputs[1] in program.setting.adding else "write") if program.graph.heads else None
            try:
                tried[key] = bool(measure(node, grad_req))
            except recovery.AllocationFailed:
                tried[key] = False
        node.op = _within(op, workspace, tried[key])
