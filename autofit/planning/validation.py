"""What must hold of every program before it runs, whatever search has made it.

The checks read only the program's stages and steps, and share no reasoning with the planner.
"""

from __future__ import annotations

import collections
from typing import Iterator

from ..errors import SplitError
from ..graph import traits
from ..graph.nodes import Value
from ..graph.operators import record_of
from ..graph.operators.own import MOMENTS
from .micro_batches import MicroBatches, Tiling, tilings_of
from .program import Action, Program
from .regions import are_a_partition
from .strategies import NotReplayable


def validate(program: Program, room: int | None, may_split_batchnorm: bool = False) -> None:
    """Raises unless the program gives the whole batch's result within `room`. None: the user is told that it cannot."""
    if (fault := next(_faults(program, room, may_split_batchnorm), None)) is not None:
        raise SplitError(
            f"autofit has made a plan in which {fault}, and has run nothing of it. This is a fault of autofit's: "
            "please report it. Another memory_limit or micro_batch leads to another plan."
        )


def _faults(program: Program, room: int | None, may_split_batchnorm: bool) -> Iterator[str]:
    for each in _with_its_parts(program):
        yield from _of_values(each)
        yield from _of_gradients(each)
    yield from _of_effects(program)
    for node in program.graph.nodes:
        if node.op.name == MOMENTS and node not in program.parted:
            yield f"no gradient passes through the statistics of {node.label}"
    for step in (step for each in _with_its_parts(program) for step in each.steps):
        if isinstance(stage := step.stage, MicroBatches):
            yield from _of_parts(stage, may_split_batchnorm)
            yield from _of_regions(stage, stage.tilings[step], {*step.makes, *step.heads})
            if stage.goes_forward_first and step.differentiates and step.is_first:
                yield f"the states of {stage.nodes[0].label} are read before they exist"
    if room is not None and program.need > room:
        yield f"the peak of {program.need:,} bytes passes the room of {room:,}"


def _with_its_parts(program: Program) -> Iterator[Program]:
    yield program
    for part in {part for tiling in tilings_of(program) for part in tiling.kinds}:
        yield from _with_its_parts(part.program)


def _of_values(program: Program) -> Iterator[str]:
    """Each exists when it is read, and is made once. The script's own arrays are only read."""
    graph = program.graph
    stored: set[Value] = set()
    made: set[Value] = set()
    if collections.Counter(node for stage in program.stages for node in stage.nodes) != dict.fromkeys(graph.nodes, 1):
        yield "an operator is in no stage, or in two"
    for step in program.steps:
        yield from (f"{value} is read before it exists" for value in step.reads if value.node and value not in stored)
        yield from (f"{value} is made twice" for value in step.makes if value in made)
        made.update(step.makes)
        stored.update(step.makes)
        stored.difference_update(step.releases)
    for value in (*graph.targets, *graph.extras):
        if value.node and value not in stored:
            yield f"{value} is asked for, and not kept"
    moved = () if program.config.is_of_a_part else program.config.offloaded - graph.away  # a part's stay where they are
    if missing := next(iter(graph.away - program.config.offloaded), None):
        yield f"{missing} is taken to be on the card, and is not"
    if theirs := next((value for value in (*made, *moved) if value.node is None), None):
        yield f"the script's array {theirs} is written to"


def _of_gradients(program: Program) -> Iterator[str]:
    """Each stage hands each of its inputs its share once, and only when its own gradient is complete."""
    owed: dict[Value, set[object]] = collections.defaultdict(set)
    for stage in program.stages:
        for value in {each for node in stage.nodes for each in program.graph.flowing.get(node, ())}.intersection(
            stage.inputs
        ):
            owed[value].add(stage)
    for step in (each for each in program.steps if each.differentiates):
        yield from (f"the gradient of {value} is used before it is complete" for value in step.heads if owed[value])
        for value in step.variables:
            if step.stage not in owed[value]:
                yield f"a gradient is added to {value} twice"
            owed[value].discard(step.stage)
    yield from (f"{value} lacks a share of its gradient" for value, stages in owed.items() if stages)


def _runs(program: Program) -> collections.Counter[int]:
    """How often each row of the operators that cannot be replayed runs, by their origin."""
    found: collections.Counter[int] = collections.Counter()
    for step in program.steps:
        if isinstance(stage := step.stage, MicroBatches):
            found += _runs(stage.tilings[step].usual.program)
        elif step.action is not Action.BACKWARD and not isinstance(stage, NotReplayable):  # which keeps its first run
            found.update(node.origin for node in stage.nodes if program.graph.runs_once(node))
    return found


def _of_effects(program: Program) -> Iterator[str]:
    graph, runs = program.graph, _runs(program)
    for node in (each for each in graph.nodes if each.origin in runs and graph.runs_once(each)):
        if runs[node.origin] > 1 or node.origin in graph.lasting or node.origin in graph.done:
            yield f"{node.label} may run twice"
        elif not traits.may_be_cut(node):
            yield f"the effects of {node.label} are not kept"
    for node in graph.nodes:
        record = record_of(node.op)
        if node.inputs[record.writes] and not (record.has_statistics or graph.runs_once(node)):
            yield f"{node.label} writes to an array of the script's"


def _of_parts(stage: MicroBatches, may_split_batchnorm: bool) -> Iterator[str]:
    inside = set(stage.nodes)
    for node in stage.nodes:
        split = stage.splits[node]
        if not traits.may_be_cut(node):
            yield f"{node.label} is cut, although it must run whole"
        if split.is_coupled or (traits.is_live_batchnorm(node.op, node.training) and not may_split_batchnorm):
            yield f"{node.label} takes its statistics from a part alone"
        for value, rows in zip(node.inputs, split.inputs):
            if value.node is not None and value.node in inside:
                given = stage.splits[value.node].made(value.node.outputs.index(value))
                if given is None or given != rows:
                    yield f"{node.label} reads more of {value} than its part has made"


def _of_regions(stage: MicroBatches, tiling: Tiling, results: set[Value]) -> Iterator[str]:
    """Without halos all nodes of a part have the same rows, so its first stands for them."""
    regions, inside = [region for region, _ in tiling.tiles], set(stage.nodes)
    for node in stage.nodes:
        split, record = stage.splits[node], record_of(node.op)
        if not stage.has_halos and node is not stage.nodes[0] and split.count == regions[0].grid.cells:
            continue
        made = [region.reach(node).made for region in regions]
        is_once = (
            not split.outputs
            or split.carried
            or record.is_loss_layer
            or not traits.is_replayable(node.op, node.training)
        )
        owned = made if is_once or not stage.has_halos else [region.owned(split.outputs[0]) for region in regions]
        if min(stage.sizes) < 1 or not are_a_partition(owned, split.count) or (split.carried and made != sorted(made)):
            yield f"the parts of {node.label} do not cover its rows once"
        if not results.isdisjoint(node.outputs) and any(own.hull(each) != each for own, each in zip(owned, made)):
            yield f"a part of {node.label} lacks rows that it owns"
        for value, rows in ((value, rows) for value, rows in zip(node.inputs, split.inputs) if rows):
            for region in regions:
                has = region.reach(value.node).made if value.node in inside else region.read(value, rows)
                if region.reach(node).read.hull(has) != has:
                    yield f"{node.label} reads more of {value} than its part has"
