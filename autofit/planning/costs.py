"""Time, in multiplications. It only ranks plans and words a warning: no result depends on it."""

from __future__ import annotations

from typing import Mapping, Sequence

from ..graph.graph import Graph
from ..graph.kernels.backend import SLAB
from ..graph.memory import Backend
from ..graph.nodes import Node
from ..graph.operators import record_of
from ..graph.traits import work
from .program import Action, Program, Step

_BACKWARD = 2  # times forward
_PASSES = {Action.FORWARD: (1, 0), Action.RECORD: (1, 0), Action.BACKWARD: (0, 1), Action.REPLAY: (1, 1)}
# By whether it is a GPU. A core does some 30 multiplications in a nanosecond, and a card 3,000; starting an operator
# takes 40 microseconds, a file takes a byte in a nanosecond, and PCIe ten.
_FOR_EACH_OPERATOR = {False: 1.2e6, True: 1.2e8}
_FOR_EACH_BYTE_MOVED = {False: 30, True: 300}
_FOR_EACH_BYTE_OF_WEIGHTS = 5
_FOR_EACH_SLAB_REFILLED = 1.5e9  # cudaFree and cudaMalloc, half a millisecond


def _forward(nodes: Sequence[Node], backend: Backend) -> float:
    weights = sum(value.nbytes for node in nodes for value in node.inputs if value.name)
    starts = len(nodes) + sum(more(node) for node in nodes if backend.gpu and (more := record_of(node.op).launches))
    return sum(map(work, nodes)) + starts * _FOR_EACH_OPERATOR[backend.gpu] + weights * _FOR_EACH_BYTE_OF_WEIGHTS


def of_step(step: Step, backend: Backend) -> float:
    forward, backward = _PASSES[step.action]
    return (forward + _BACKWARD * backward) * _forward(step.stage.nodes, backend)


def of_moving(nbytes: int, backend: Backend) -> float:
    return nbytes * _FOR_EACH_BYTE_MOVED[backend.gpu]


def of_refilling(program: Program, blocks: Mapping[int, int]) -> float:
    """Of a pool that is too small, and is emptied about twice for each part. Small blocks share the driver's slabs."""
    slabs = sum(count * min(1, size / SLAB) for size, count in blocks.items())
    return 2 * max(len(stage.sizes or "1") for stage in program.stages) * slabs * _FOR_EACH_SLAB_REFILLED


def of_plain_gluon(graph: Graph, backend: Backend) -> float:
    differentiated = [node for node in graph.nodes if not graph.differentiated.isdisjoint(node.outputs)]
    return _forward(graph.nodes, backend) + _BACKWARD * _forward(differentiated, backend)
