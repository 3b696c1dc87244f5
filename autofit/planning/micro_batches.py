"""A stage that runs in parts, and what that takes."""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass, replace
from typing import AbstractSet, Callable, Hashable, Iterator, Mapping, Sequence

from ..graph.graph import Graph, device_of
from ..graph.nodes import Node, Value
from ..graph.operators.own import LOGSUMEXP
from ..graph.rows import Rows, Split
from ..splitting.assignment import assign_across
from . import costs, pooling, timing
from .cuts import Layout
from .parts import Part, part_of
from .plan import fixed_sizes
from .program import Configuration, Demand, Program, Stage, Step
from .regions import Cut, Region, are_a_partition, grid_of, regions_of
from .scheduling import schedule
from .strategies import Whole, stages_in


@dataclass(eq=False)
class Tiling:
    """The parts of one step. A search tries plans of a million parts, whose regions it never needs."""

    regions: Callable[[], Sequence[Region]]
    parts: Mapping[Hashable, Part]  # by their shape
    kinds: Mapping[Part, int]  # how many there are of each
    untidy: AbstractSet[Cut] = frozenset()  # inputs of which the parts read some rows twice, or not at all

    @functools.cached_property
    def tiles(self) -> Sequence[tuple[Region, Part]]:
        return [(region, self.parts[region.shape]) for region in self.regions()]

    @property
    def usual(self) -> Part:
        return max(self.kinds, key=lambda part: (part.size, self.kinds[part]))


def _copied(part: Part, config: Configuration, untidy: AbstractSet[Cut]) -> Iterator[Value]:
    """The arrays at a part's edges that are no views of the whole, each as often as it can exist at one time."""
    graph, twice = part.program.graph, 1 + config.backend.gpu
    edges = [
        *((own, *source) for own, source in part.cut.items()),
        *((own, *part.outputs[own][:2]) for own in graph.heads if own in part.outputs),
    ]
    if part.tiled:  # its own program counts those
        edges = [each for each in edges if each[0] not in part.tiled]
        return (yield from (own for own, value, _ in edges if value in config.offloaded))
    for own, value, rows in edges:
        if value in config.offloaded:  # a card fetches the next part's too
            yield from [own] * (twice if rows else 1)
        if rows and not rows.is_view_of(value.spec) and (config.backend.gpu or value not in config.offloaded):
            yield own
    if config.backend.gpu:  # the last part's results may still be on their way to the host
        yield from (own for own in graph.targets if own in part.outputs and part.outputs[own][0] in config.offloaded)
        for own, (value, _) in part.cut.items():
            yield from [own] * 2 * (value in config.offloaded and own in graph.differentiated)
    yield from (own for own, source in part.cut.items() if source in untidy and own in graph.differentiated)


def _in_halos(tiling: Tiling, values: AbstractSet[Value]) -> dict[Value, int]:
    """The bytes of each that the parts read beyond its own size."""
    read: collections.Counter[Value] = collections.Counter()
    for part, times in tiling.kinds.items():
        for own, (value, rows) in part.cut.items():
            if rows and value in values:
                read[value] += times * own.nbytes
    return {value: max(0, nbytes - value.nbytes) for value, nbytes in read.items()}


class MicroBatches(Stage):
    """A few rows at a time, of the batch or of one sample. Each part goes forward and backward before the next."""

    def __init__(
        self,
        nodes: Sequence[Node],
        splits: Mapping[Node, Split],
        sizes: tuple[int, ...],
        inner: Layout | None = None,
        across: int = 1,
    ) -> None:
        """`sizes` are in the cells of its grid. `inner` cuts each part into segments, and `across` into tiles."""
        super().__init__(nodes)
        self.splits, self._sizes, self.inner, self.across = splits, sizes, inner, across
        self._own_splits = tuple(map(splits.__getitem__, self.nodes))
        self.cut = {
            v for node, split in zip(self.nodes, self._own_splits) for v, rows in zip(node.inputs, split.inputs) if rows
        }
        self.has_halos = any(split.window for split in self._own_splits)
        self.is_a_scan = any(split.carried for split in self._own_splits)
        self.is_by_columns = bool(self.nodes[0].columns)
        self.logsumexps = [node.outputs[0] for node in self.nodes if splits[node].reduction == LOGSUMEXP]
        self.goes_forward_first = self.is_a_scan or bool(self.logsumexps)
        self.tilings: dict[Step, Tiling] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._sizes

    @property
    def recomputes(self) -> bool:
        return self.inner is not None and any(step.heads for step in self.tilings)

    def axes(self) -> Iterator[tuple[Value, int]]:
        for node, split in zip(self.nodes, self._own_splits):
            yield from ((value, rows.axis) for value, rows in zip(node.outputs, split.outputs))

    def on(self, device: str) -> Stage:
        return self if any(device_of(node) == device for node in self.nodes) else Whole([])

    def _tiling(self, step: Step, graph: Graph, config: Configuration) -> Tiling:
        adding = frozenset(each for each in self.inputs if each in config.adding)
        results, cut = frozenset((*step.makes, *step.heads)), (self.nodes, self._own_splits)
        role = config.backend, config.manner, tuple(step.makes), tuple(step.heads), adding, frozenset(config.by_hand)
        key = Part, graph, cut, self.inner, self.across, role, self.is_a_scan and step.is_first

        def scheduled(inner: Graph, edges: Mapping[Value, Rows]) -> Program:
            within = replace(config, offloaded=frozenset(), adding=adding, is_of_a_part=True, memo={})
            if self.across > 1 and (splits := assign_across(inner, edges)):
                cells = grid_of(map(splits.__getitem__, inner.nodes)).cells
                tiles = MicroBatches(inner.nodes, splits, fixed_sizes(cells, -(-cells // self.across)))
                return schedule(inner, [tiles], replace(within, offloaded=frozenset(edges)))
            return schedule(inner, stages_in(inner.nodes, self.inner if step.heads else None), within)

        def work_out() -> Tiling:
            where = functools.partial(regions_of, self.nodes, self.splits, grid_of(self._own_splits), results=results)
            if self.has_halos:
                regions = config.recall((regions_of, cut, self._sizes, results), lambda: where(self._sizes))
                counts = collections.Counter(region.shape for region in regions)
            else:
                counts = collections.Counter(self._sizes)
                regions = [where([size])[0] for size in set(self._sizes)]
            parts: dict[Hashable, Part] = config.recall(key, dict)
            for region in (each for each in regions if each.shape not in parts):
                parts[region.shape] = part_of(step, self.splits, region, graph, config.is_of_a_part, scheduled)
            read = regions[0].inputs
            untidy = {each for each in read if not are_a_partition((r.inputs[each] for r in regions), each[1].count)}
            kinds = {parts[shape]: count for shape, count in counts.items()}
            return Tiling(lambda: regions if self.has_halos else where(self._sizes), parts, kinds, untidy)

        return config.recall((key, self._sizes), work_out)

    def demand(self, step: Step, graph: Graph, config: Configuration) -> Demand:
        tiling = self.tilings[step] = self._tiling(step, graph, config)
        size, demands = config.backend.allocated, [part.program.demand for part in tiling.kinds]
        stored = sum(size(each.nbytes) for each in set(step.makes) if each not in config.offloaded)
        states = sum(size(carry.given.nbytes) for carry in tiling.usual.carries)
        terms = sum(size(value.nbytes) for value in self.logsumexps)
        kept = (states + terms) * len(self._sizes) * (not step.is_last)
        return Demand(
            stored + kept + states + max(self._peak(step, part, config) for part in tiling.kinds),
            kept,
            max(each.workspace for each in demands),
            {key: nbytes for each in demands for key, nbytes in each.caches.items()},
            *self._seconds(step, tiling, config),
        )

    def _peak(self, step: Step, part: Part, config: Configuration) -> int:
        size, found = config.backend.allocated, part.program.demand
        copies = sum(size(own.nbytes) for own in _copied(part, config, self.tilings[step].untidy))
        # Joining a part converts it from MKLDNN's layout, and adding to a strided cut copies that.
        joined = [own for own, (_, rows) in part.inputs.items() if rows and own.requires_grad and step.heads]
        joining = max((size(own.nbytes) for own in {*joined, *part.program.graph.targets} - part.tiled), default=0)
        return copies + max(found.peak, found.held + joining)

    def _seconds(self, step: Step, tiling: Tiling, config: Configuration) -> tuple[float, float, int]:
        """With the bytes that it moves. A card's transfers overlap with all parts but the first and the last."""
        backend, count, device = config.backend, len(self._sizes), device_of(self.nodes[0])
        gradients = (step.heads, step.variables) if step.differentiates else ((), ())
        up, down = (
            sum(each.nbytes for each in values if each in config.offloaded)
            for values in ((*step.reads, *gradients[0]), (*step.makes, *gradients[1]))
        )
        for value, twice in _in_halos(tiling, config.offloaded).items() if self.has_halos else ():
            # Where the gradients of two parts overlap, the first comes back to be added to.
            up, down = up + twice * (1 + (value in gradients[1])), down + twice * (value in gradients[1])
        joined = sum(each.nbytes for each in (*step.makes, *gradients[1]) if each.node and each not in config.offloaded)
        for value in (value for value, rows in tiling.usual.cut.values() if rows is None):  # each part has all of it
            joined += (count - 1) * value.nbytes * (value in gradients[1])
        work, host = costs.of_adding(joined, backend), 0.0
        for part, times in tiling.kinds.items():
            work += times * part.program.demand.cost * (1 if self.has_halos else timing.unevenness(part.size, device))
            host += times * (part.program.demand.host + timing.HOST_PART)
        moving = costs.of_moving(up + down, backend)
        if backend.gpu:
            # A weight's gradient leaves after the last part.
            work += costs.of_moving(
                sum(v.nbytes for v in gradients[1] if v.name and v in config.offloaded and v not in self.cut), backend
            )
            return max(work, costs.of_moving(max(up, down), backend), host) + moving / count, host, up + down
        return work + moving, host, up + down

    def blocks(self, step: Step, graph: Graph, config: Configuration) -> collections.Counter[int]:
        found: collections.Counter[int] = collections.Counter()
        for part in self.tilings[step].kinds:
            own = config.recall((pooling.blocks_of, part), functools.partial(pooling.blocks_of, part.program))
            found |= own + pooling.sizes_of(_copied(part, config, self.tilings[step].untidy), config)
        return found + pooling.sizes_of(set(step.makes) - config.offloaded, config)

    def describe(self) -> str:
        count, largest = len(self._sizes), max(self._sizes)
        if count == 1:
            shape = "1 part"
        elif self.has_halos:
            shape = f"{count} strips with halos"
        else:
            unit = "steps in time" if self.is_a_scan else "columns" if self.is_by_columns else "rows"
            shape = f"{count} parts of {largest} of {sum(self._sizes)} {unit}"
        tiles = {len(inner) for tiling in self.tilings.values() if (inner := tiling.usual.program.stages[0].sizes)}
        return (
            shape
            + "".join(f", each in {count} tiles" for count in tiles)
            + (", each recomputed" if self.recomputes else "")
        )


def tilings_of(program: Program) -> Iterator[Tiling]:
    return (step.stage.tilings[step] for step in program.steps if isinstance(step.stage, MicroBatches))
