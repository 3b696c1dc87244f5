"""Divides the operators of one step into segments: runs that are compiled as one graph, and operators that run alone.

A compiled graph is recorded or not as a whole, and has one mode and one device. It copies a view of its input, and a
view that is its output, so large views at its edges stay outside.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import AbstractSet, Hashable, Iterator, Sequence

from ..graph import traits
from ..graph.graph import device_of
from ..graph.nodes import Node, Value, inputs_of
from ..graph.operators import record_of
from ..graph.rematerialization import TRIFLE
from .program import Configuration, Step
from .timing import bulk_size


@dataclass(eq=False)
class Segment:
    nodes: Sequence[Node]  # in the order in which MXNet runs them
    is_recorded: bool
    bulk: int = 0  # the operators in each of the engine's tasks; 0 for an operator that runs alone
    outputs: Sequence[Value] = ()
    unneeded: Sequence[Value] = ()  # after it
    inputs: Sequence[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = inputs_of(self.nodes)


def segments_of(step: Step, config: Configuration, alone: AbstractSet[int] = frozenset()) -> list[Segment]:
    """`alone` has the origins of nodes that must not be compiled."""
    inside, recorded, compiles = set(step.nodes), step.recorded, config.compiles

    def kind(node: Node) -> Hashable:
        # MXNet takes the inputs that an operator may write to for state, which must come from outside the graph.
        state = node.inputs[record_of(node.op).writes]
        is_alone = node.origin in alone or any(value.requires_grad or value.node in inside for value in state)
        # In a graph, a reshape reorders a blocked array in place, under the eyes of its other readers.
        is_alone |= config.has_blocked_layouts and _reshapes_blocks(node)
        # In a graph, the product that makes its gradient plain would run in place, and keep the layout.
        is_alone |= config.backend.mkldnn and traits.may_misread_blocks(node)
        is_compiled = compiles and not is_alone and traits.can_be_compiled(node)
        return (node in recorded, node.training, device_of(node)) if is_compiled else node

    runs = [list(run) for _, run in itertools.groupby(_grouped(step) if compiles else step.nodes, kind)]
    needed, found = {*step.makes, *step.heads}, []
    for nodes in reversed([each for run in runs for each in _without_edge_views(run)]):
        read = set(inputs := inputs_of(nodes)).union(*(node.inputs for node in nodes))
        segment = Segment(nodes, nodes[0] in recorded, outputs=nodes[0].outputs)
        if len(nodes) > 1:
            outputs = [value for node in nodes for value in node.outputs if value in needed or _is_idle(value, read)]
            segment = Segment(
                _depth_first(outputs, set(nodes)), segment.is_recorded, bulk_size(nodes, config.bulk_scale), outputs
            )
        segment.unneeded = list({*inputs, *segment.outputs} - needed)
        needed.update(inputs)
        found.append(segment)
    return found[::-1]


def _reshapes_blocks(node: Node) -> bool:
    shapes = {value.shape for value in (*node.inputs[:1], *node.outputs)}
    return record_of(node.op).is_reshape and len(shapes) > 1 and max(map(len, shapes)) > 2


def _is_idle(value: Value, read: AbstractSet[Value]) -> bool:
    """Whether it must be an output for its node to run. cuDNN's BatchNorm also insists on writing its first."""
    node = value.node
    assert node is not None
    others = node.outputs[:1] if record_of(node.op).has_statistics else node.outputs
    return value is node.outputs[0] and read.isdisjoint(others)


def _grouped(step: Step) -> list[Node]:
    """What is not recorded goes before or after all that is, where it can."""
    nodes, recorded = step.nodes, step.recorded
    follows, leads = set(recorded), set(recorded)
    for node in nodes if recorded else ():
        if any(value.node in follows for value in node.inputs):
            follows.add(node)
    for node in reversed(nodes) if recorded else ():
        if node in leads:
            leads.update(value.node for value in node.inputs if value.node)
    return sorted(nodes, key=lambda node: 2 if node not in leads else node in follows)


def _without_edge_views(run: list[Node]) -> Iterator[list[Node]]:
    inside = dict.fromkeys(run)
    views = [node for node in run if traits.runs_as_view(node) and node.outputs[0].nbytes > TRIFLE]
    for node in views:
        if node.inputs[0].node not in inside:
            del inside[node]
            yield [node]
    read: set[Value] = set()
    last = []
    for node in reversed(list(inside)):
        if node.outputs[0] not in read and traits.runs_as_view(node) and node.outputs[0].nbytes > TRIFLE:
            del inside[node]
            last.append([node])
        else:
            read.update(node.inputs)
    has_data = any(value.node not in inside and math.prod(value.shape) for node in inside for value in node.inputs)
    yield from [list(inside)] if has_data else ([node] for node in inside)  # a compiled graph needs an input
    yield from reversed(last)


def _depth_first(outputs: Sequence[Value], nodes: AbstractSet[Node]) -> list[Node]:
    ordered: list[Node] = []
    unseen = set(nodes)
    stack: list[tuple[Node | None, Iterator[Value]]] = [(None, iter(outputs))]
    while stack:
        if (node := next((each.node for each in stack[-1][1] if each.node in unseen), None)) is not None:
            unseen.remove(node)
            stack.append((node, iter(node.inputs)))
        elif (done := stack.pop()[0]) is not None:
            ordered.append(done)
    return ordered
