"""From a sketch, which says what is cut and how, to the stages of a draft."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Hashable, Mapping, NamedTuple, Sequence, Tuple

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.operators.own import MOMENTS
from ..splitting.assignment import Splits
from ..splitting.stretches import stretches_of
from .checkpoints import layouts_of, segments_in
from .cuts import Fate, Layout
from .micro_batches import MicroBatches
from .program import Configuration, Stage
from .scheduling import Draft
from .strategies import NotReplayable, stages_in
from .weights import Portions

_WORTH_OFFLOADING = 256 << 10  # bytes
_WORTH_CHECKPOINTS = 1 / 8  # of the room, in a stretch's outputs

Sizes = Callable[[int], Tuple[int, ...]]
"""The sizes of the parts of so many rows."""


def is_live(node: Node) -> bool:
    return traits.is_live_batchnorm(node.op, node.training)


class Sketch(NamedTuple):
    """Stretches are named by their first node."""

    graph: Graph
    splits: Splits
    sizes: Sizes = lambda count: (count,)
    own_sizes: Mapping[Node, tuple[int, ...]] = {}  # of stretches that depart from those
    across: Mapping[Node, int] = {}  # of stretches whose parts are cut again: into how many
    layouts: Mapping[Node, Layout] = {}  # of stretches that have checkpoints
    offloaded: float = 0.0  # the share of what goes into and out of parts that leaves the device, the earliest first
    stretches: Sequence[list[Node]] = ()  # where they are shorter than they could be; those in parts have own sizes


class Drafter:
    """Different ways, and the same way in less room, often arrive at the same stages. They then get the same draft."""

    def __init__(self, config: Configuration, portions: Portions) -> None:
        self._portions = portions
        self._recall, self._backend = config.recall, replace(config.backend, measured_workspace=None)
        self._drafts: dict[Hashable, Draft] = {}
        self._sketches: dict[Draft, Sketch] = {}

    @property
    def tries(self) -> int:
        return len(self._drafts)

    def sketch_of(self, draft: Draft) -> Sketch:
        return self._sketches[draft]

    def stretches(self, graph: Graph, splits: Splits) -> list[list[Node]]:
        found = self._recall(key := (stretches_of, graph, *splits.items()), lambda: stretches_of(graph, splits))
        if not graph.away:
            return found
        return self._recall((self._portions, key), lambda: self._portions.stretches(graph, found, splits))

    def large_stretches(self, sketch: Sketch, room: int, in_parts: bool) -> list[list[Node]]:
        """Those that run whole, or else those in parts, whose activations matter."""
        stretches = [each for each in self.stretches(sketch.graph, sketch.splits) if not each[0].columns]
        stretches = [each for each in stretches if (each[0] in sketch.splits) == in_parts and len(each) > 1]
        sizes = [sum(value.nbytes for node in nodes for value in node.outputs) for nodes in stretches]
        least = min(_WORTH_CHECKPOINTS * room, max(sizes, default=0))
        return [nodes for nodes, size in zip(stretches, sizes) if size >= least]

    def layouts(
        self, sketch: Sketch, room: int, may_offload: bool = False, in_parts: bool = False
    ) -> dict[Node, Sequence[Layout]]:
        """Those to choose from, for each of the `large_stretches`."""
        stretches = self.large_stretches(sketch, room, in_parts)
        return {nodes[0]: self._layouts_of(sketch.graph, nodes, may_offload) for nodes in stretches}

    def _layouts_of(self, graph: Graph, nodes: Sequence[Node], may_offload: bool) -> Sequence[Layout]:
        key = layouts_of, self._backend, graph, may_offload, *nodes
        return self._recall(key, lambda: layouts_of(nodes, _outputs(graph, nodes), self._backend, may_offload))

    def draft(self, sketch: Sketch, config: Configuration) -> Draft:
        graph, sizes = sketch.graph, sketch.sizes
        splits = {n: split for n, split in sketch.splits.items() if len(sizes(split.count)) > 1 or n.op.name == MOMENTS}
        splits = sketch.splits if sketch.stretches else splits
        while True:
            draft = self._ordered(sketch, splits, config)
            repeated = {node for step in draft.steps if not step.is_last for node in step.stage.nodes}
            twice = {
                node
                for node in graph.unrepeatable
                if node in splits and (node in repeated or node.origin in graph.lasting or self._has_inner(draft, node))
            }
            if not twice:
                self._sketches[draft] = sketch
                return draft
            splits = {node: split for node, split in splits.items() if node not in twice}

    @staticmethod
    def _has_inner(draft: Draft, node: Node) -> bool:
        """Whether the node's parts have checkpoints."""
        stages = (step.stage for step in draft.steps if isinstance(step.stage, MicroBatches))
        return any(stage.inner is not None and node in stage.nodes for stage in stages)

    def _ordered(self, sketch: Sketch, splits: Splits, config: Configuration) -> Draft:
        graph, is_as_sketched = sketch.graph, len(splits) == len(sketch.splits)
        stages: list[Stage] = []
        leaving: set[Node] = set()
        for nodes in sketch.stretches or self.stretches(graph, splits):
            layout = sketch.layouts.get(first := nodes[0])
            if sketch.layouts and not is_as_sketched and not first.columns:
                layout = self._refitted(sketch, nodes, first in splits)
            if first.columns:
                own = {node: node.columns for node in nodes}
                stages.append(MicroBatches(nodes, own, self._portions.columns(graph, nodes)))
            elif first in splits:
                sizes = sketch.own_sizes.get(first) or sketch.sizes(splits[first].count)
                stages.append(MicroBatches(nodes, splits, sizes, layout, sketch.across.get(first, 1)))
            elif first in graph.unrepeatable:
                stages.append(NotReplayable(first, first.origin in graph.done))
            else:
                stages += [each for stage in stages_in(nodes, layout) for each in self._portions.stages(graph, stage)]
                for segment, fate in segments_in(nodes, layout) if layout else ():
                    leaving.update(segment if fate is Fate.OFFLOADED else ())
        offloaded = _offloaded(graph, stages, leaving, sketch.offloaded)
        kinds = ((type(stage), stage.nodes, stage.sizes, getattr(stage, "inner", None)) for stage in stages)
        if (
            key := (graph, config.backend, config.manner, offloaded, *splits.items(), *sketch.across.items(), *kinds)
        ) not in self._drafts:
            self._drafts[key] = Draft(graph, stages, replace(config, offloaded=offloaded))
        return self._drafts[key]

    def _refitted(self, sketch: Sketch, nodes: list[Node], in_parts: bool) -> Layout | None:
        """Some operators are not cut after all, so a stretch may not be the one whose layout the sketch has."""
        former = {each[0]: each for each in self.stretches(sketch.graph, sketch.splits)}
        if former.get(nodes[0]) == nodes and (nodes[0] in sketch.splits) == in_parts:
            return sketch.layouts.get(nodes[0])
        covered = {node for first in sketch.layouts if (first in sketch.splits) == in_parts for node in former[first]}
        if len(nodes) == 1 or covered.isdisjoint(nodes):
            return None
        return self._layouts_of(sketch.graph, nodes, False)[0]


def _outputs(graph: Graph, nodes: Sequence[Node]) -> set[Value]:
    inside, kept = set(nodes), {*graph.heads, *graph.targets, *graph.extras}
    return {
        value
        for node in nodes
        for value in node.outputs
        if value in kept or any(reader not in inside for reader, _ in graph.readers.get(value, ()))
    }


def _offloaded(graph: Graph, stages: Sequence[Stage], leaving: set[Node], share: float) -> frozenset[Value]:
    """Weights that are away, the outputs of the `leaving` nodes, and a share of what stages in parts make or read."""
    if not (share or leaving or graph.away):
        return frozenset(graph.streamed)
    kept = {*graph.targets, *graph.extras}
    read = {value for stage in stages for value in stage.reads if value.nbytes >= _WORTH_OFFLOADING} - kept
    by_parts = {value for stage in stages if stage.sizes for value in (*stage.reads, *stage.outputs)} & read
    crossing = [value for stage in stages for value in stage.outputs if value in by_parts]
    found = {*graph.streamed, *graph.away, *(v for v in read if v.node in leaving or v in graph.fetched_weights)}
    left = share * sum(value.nbytes for value in crossing)
    for value in crossing:
        if left > 0:
            found.add(value)
            left -= value.nbytes
    return frozenset(found)
