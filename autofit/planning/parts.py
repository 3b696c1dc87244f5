"""The graph of one part of a stage: its operators on the part's rows, with a crop wherever a reader needs fewer."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import AbstractSet, Callable, Hashable, Mapping, NamedTuple, Sequence

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.rows import Interval, Rows, Split
from ..splitting.building import Builder
from ..splitting.rewrites import off_views
from .program import Program, Step
from .regions import Region

Schedule = Callable[[Graph, Mapping[Value, Rows]], Program]
"""Given a part's graph, and how its inputs and outputs are cut."""


class Carry(NamedTuple):
    """A scan's state, which each part hands to the next."""

    first: Value  # the stage's input
    last: Value  # and its output
    given: Value  # the part's input
    left: Value  # and its output


@dataclass(eq=False)
class Part:
    """A stage's work on one shape of region, as a program of its own."""

    size: int  # in cells
    program: Program
    inputs: Mapping[Value, tuple[Value, Rows | None]]  # from the part's values to the stage's, and how those are cut
    outputs: Mapping[Value, tuple[Value, Rows | None, float]]  # with the part's weight in a reduction
    dropouts: Mapping[Hashable, tuple[Node, Rows]]  # the stage's, by their masks
    carries: Sequence[Carry]

    @functools.cached_property
    def cut(self) -> Mapping[Value, tuple[Value, Rows | None]]:
        """The inputs that are not the script's own arrays, whole."""
        return {own: source for own, source in self.inputs.items() if own is not source[0]}

    @property
    def tiled(self) -> AbstractSet[Value]:
        """Inputs and outputs that its program cuts along a second axis, and that stay in the whole arrays."""
        return self.program.config.offloaded


class _Maker:
    def __init__(self, region: Region, is_nested: bool, away: AbstractSet[Value]) -> None:
        self._region, self._is_nested, self._away = region, is_nested, away
        self.nodes: list[Node] = []
        self.made: dict[Value, tuple[Value, Interval]] = {}
        self.cut: dict[tuple[Value, Rows | None], Value] = {}
        self._crops: dict[tuple[Value, Interval], Value] = {}

    def read(self, reader: Node, value: Value, rows: Rows | None, wanted: Interval) -> Value:
        own, run = self.made.get(value) or self._input(value, rows)
        if rows is None or run == wanted:
            return own
        if (own, wanted) not in self._crops:
            build = Builder(replace(reader, recording=reader.recording or own.requires_grad))
            self._crops[own, wanted] = _cropped(build, own, rows, run, wanted)
            self.nodes += build.nodes
        return self._crops[own, wanted]

    def _input(self, value: Value, rows: Rows | None) -> tuple[Value, Interval]:
        run = self._region.read(value, rows) if rows else self._region.cells
        if (value, rows) not in self.cut:
            is_a_parts = value in self._away or (self._is_nested and value.origin is None and not value.name)
            spec = value.spec._replace(shape=rows.of_part(value.shape, run.length)) if rows else value.spec
            self.cut[value, rows] = (
                Value(spec, None, value.requires_grad) if rows or value.node or is_a_parts else value
            )
        return self.cut[value, rows], run

    def add(self, node: Node, split: Split) -> list[Carry]:
        reach, carried = self._region.reach(node), dict(split.carried)
        inputs = [
            Value(value.spec, None, node.outputs[0].requires_grad)
            if at in carried
            else self.read(node, value, split.inputs[at], reach.read)
            for at, value in enumerate(node.inputs)
        ]
        op, specs = split.of_part(node, reach)
        self.nodes += off_views(node.on(inputs, specs, op))
        own = self.nodes[-1]
        self.made.update({value: (each, reach.made) for value, each in zip(node.outputs, own.outputs)})
        return [Carry(node.inputs[at], node.outputs[to], inputs[at], own.outputs[to]) for at, to in split.carried]


def _cropped(build: Builder, value: Value, rows: Rows, run: Interval, wanted: Interval) -> Value:
    shape, begin = value.shape, wanted.start - run.start
    inner = shape[rows.axis] // (rows.outer * run.length)
    if rows.outer == 1:
        return build.slice(value, rows.axis, begin * inner, (begin + wanted.length) * inner)
    folded = build.reshape(
        value, (math.prod(shape[: rows.axis]) * rows.outer, run.length, inner * math.prod(shape[rows.axis + 1 :]))
    )
    kept = (*shape[: rows.axis], rows.outer * wanted.length * inner, *shape[rows.axis + 1 :])
    return build.reshape(build.slice(folded, 1, begin, begin + wanted.length), kept)


def part_of(
    step: Step, splits: Mapping[Node, Split], region: Region, graph: Graph, is_nested: bool, schedule: Schedule
) -> Part:
    maker = _Maker(region, is_nested, graph.away)
    carries = [carry for node in step.stage.nodes for carry in maker.add(node, splits[node])]
    states, outputs, own = {carry.last for carry in carries}, {}, {}
    for value in (each for each in dict.fromkeys((*step.makes, *step.heads)) if each not in states):
        assert value.node is not None
        split = splits[value.node]
        rows, made = split.made(value.node.outputs.index(value)), region.reach(value.node).made
        own[value] = maker.read(value.node, value, rows, region.owned(rows) if rows else made)
        outputs[own[value]] = value, rows, made.length / split.count if split.reduction == "mean" else 1.0
    targets, heads = ([own[each] for each in values if each in own] for values in (step.makes, step.heads))
    if step.differentiates:
        heads += [carry.left for carry in carries if carry.last.node in graph.flowing and carry.left.requires_grad]
    if step.is_first:
        targets += [carry.left for carry in carries]
    inner = replace(
        graph, nodes=maker.nodes, targets=targets, heads=heads, extras=(), streamed=frozenset(), away=frozenset()
    )
    masked = (node for node in step.stage.nodes if traits.drops_out(node.op, node.training))
    dropouts = {traits.mask_key(node): (node, splits[node].outputs[0]) for node in masked}
    inputs = {value: key for key, value in maker.cut.items()}
    cuts = {**inputs, **{own: (value, rows) for own, (value, rows, _) in outputs.items()}}
    edges = {own: rows for own, (value, rows) in cuts.items() if rows and not value.name}
    return Part(region.cells.length, schedule(inner, edges), inputs, outputs, dropouts, carries)
