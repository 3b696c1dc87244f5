"""Where a program's memory and time go."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from ..graph import traits
from ..graph.memory import footprint
from ..graph.nodes import Node, Value
from .micro_batches import MicroBatches
from .program import Action, Program, Step
from .scheduling import Charge, charges_of, gradient_bytes


class Bulk(NamedTuple):
    """What takes the memory at a program's peak."""

    node: Node | None  # the operator that takes the most
    nbytes: int  # its results, what it keeps for backward, its workspace, and the gradients that it makes
    stored: int  # what other stages have left
    largest_stored: Value | None


def _running(program: Program, step: Step) -> Iterator[tuple[Node, Program]]:
    """The step's operators, each at the size of one part, with the program that it belongs to."""
    if not isinstance(step.stage, MicroBatches):
        yield from ((node, program) for node in step.nodes)
        return
    inner = step.stage.tilings[step].usual.program
    for each in inner.steps:
        yield from _running(inner, each)


def _bytes_of(node: Node, program: Program, differentiates: bool) -> int:
    graph, config = program.graph, program.config
    heads = [each for each in node.outputs if differentiates and each in graph.differentiated]
    found = footprint([node], config.backend, outputs=node.outputs, heads=heads, record=bool(heads))
    weights = (each for each in node.inputs if heads and each.name and each in graph.differentiated)
    copies = (each for each in weights if each not in graph.direct or config.is_behind_a_view(each))
    return max(found.forward, found.backward) + found.workspace + sum(gradient_bytes(each, graph) for each in copies)


def bulk_of(program: Program) -> Bulk:
    if not program.steps:
        return Bulk(None, 0, 0, None)
    fullest: Charge = max(charges_of(program), key=lambda each: each.peak)
    running = [each for each in _running(program, fullest.step) if not traits.runs_as_view(each[0])]
    sizes = {node: _bytes_of(node, inner, fullest.step.differentiates) for node, inner in running}
    node = max(sizes, key=sizes.__getitem__, default=None)
    left = (
        value
        for step in program.steps
        for value in (step.stage.outputs if step.action is Action.RECORD else step.makes)
    )
    stored = (value for value in left if value.node and not value.node.is_view)
    largest = max(stored, key=lambda value: value.nbytes, default=None)
    return Bulk(node, 0 if node is None else min(sizes[node], program.need), fullest.stored, largest)
