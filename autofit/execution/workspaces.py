"""The workspace that cuDNN takes for a convolution, which depends on the algorithm that it picks, found by a trial."""

from __future__ import annotations

import mxnet as mx

from ..devices import recovery
from ..graph.nodes import Node
from ..internals import graphs, invoking, native
from ..internals.arrays import context_of, unallocated, zeros

TRIED = ("Convolution", "Deconvolution")


def key_of(node: Node) -> str:
    return repr((node.op, [(value.shape, value.spec.dtype.name) for value in node.inputs]))


def measure(node: Node) -> tuple[int, int]:
    """In forward, and in backward. It runs the one operator on zeros, so cuDNN's choice is made for the step too."""
    ctx = context_of(node.outputs[0].spec.device)
    workspaces, found = native.workspaces(ctx), []

    def read() -> None:
        recovery.settle(ctx)
        found.append(workspaces.nbytes())
        native.release_workspaces()

    read()
    with recovery.attempt():
        inputs = [graphs.as_variable(zeros(value.spec), unallocated(value.spec)) for value in node.inputs]
        with mx.autograd.record():
            outputs = invoking.invoke(node.op, inputs)
        read()
        graphs.backward(outputs, [None], retain=False, train_mode=True)
        read()
    return found[1], found[2]
