"""The search for a plan that cuts within a sample: pictures into strips, attention by queries, an RNN along time."""

from __future__ import annotations

import functools
import math
from typing import Iterator, Mapping

from ..graph.graph import Graph
from ..graph.nodes import Node
from ..sizes import MIB
from ..splitting.assignment import Splits, assign_regions
from ..splitting.statistics import is_coupled, layer_by_layer
from ..splitting.unfusing import unfused
from . import costs
from .dividing import Divider
from .drafting import Drafter, Sketch
from .plan import fixed_sizes
from .regions import Grid, grid_of
from .request import Request
from .scheduling import Draft

_PART_SHARES = (0.8, 0.4, 0.1)  # of the room, which one part may take
_OFFLOADED_SHARES = (0.75, 0.5, 0.25)
_MOST_PARTS, _MOST_ACROSS = 4096, 64
_AT_ONCE = 4  # times as many parts or tiles, where nothing tells how many
_MOST_ROUNDS = 10
_MOST_AT_FIRST = 256  # parts
_SLACK = 0.1  # of the least need
_NEARLY = 0.8  # of a size, for one that divides the rows
_MARGIN = 0.02  # of the room, by which a new size aims below it
_NOTABLY_LARGER, _MOST_AT_ONCE = 1.2, 8  # times a size


class Samples:
    def __init__(self, graph: Graph, request: Request, drafter: Drafter) -> None:
        self._request, self._drafter, self._room = request, drafter, request.room
        self._recall = request.config.recall
        self._graph, self._splits = self._recall((Samples, graph), lambda: self._cut(graph))

    def _cut(self, graph: Graph) -> tuple[Graph, Splits]:
        graph = unfused(graph, self._request.config.backend)
        splits = assign_regions(graph)
        if self._request.recompute is False:
            splits = {node: split for node, split in splits.items() if not (is_coupled(node, split) or split.carried)}
        return layer_by_layer(graph, splits)

    def drafts(self, is_offloaded: bool) -> Iterator[Draft]:
        """Shorter stages are tried until some fit."""
        tried = []
        for share in _PART_SHARES if self._splits else ():
            sketch, parts = self._divided(share * self._room)
            if sketch.stretches in tried:
                continue
            tried.append(sketch.stretches)
            draft, parts = self._sized(sketch._replace(offloaded=float(is_offloaded)), parts)
            yield draft
            if draft.fits(self._room):
                yield from self._with_less_offloaded(sketch, parts, draft) if is_offloaded else ()
                return

    def _with_less_offloaded(self, sketch: Sketch, parts: Mapping[Node, int], best: Draft) -> Iterator[Draft]:
        for share in _OFFLOADED_SHARES if self._request.spares_time else ():
            draft, parts = self._sized(sketch._replace(offloaded=share), parts)
            if not draft.fits(self._room) or _seconds(draft) >= _seconds(best):
                return
            yield (best := draft)

    def _divided(self, room: float) -> tuple[Sketch, Mapping[Node, int]]:
        """With a first guess at each stage's parts."""
        graph, splits, stretches, parts = self._graph, self._splits, [], {}
        for nodes in self._drafter.stretches(graph, splits):
            if nodes[0] not in splits:
                stretches.append(nodes)
                continue
            divider = self._recall((Divider, graph, nodes[0]), functools.partial(Divider, graph, nodes, splits))
            for division in divider.divided(room):
                stretches.append(division.nodes)
                parts[division.nodes[0]] = division.parts
        sketch = Sketch(graph, splits, stretches=stretches)
        if graph.heads and self._request.recompute is not False:
            options = self._drafter.layouts(sketch, self._room)
            large = {first: each[0] for first, each in options.items() if each[-1].need > self._room / 8}
            sketch = sketch._replace(layouts=large)
        return sketch, parts

    def _sized(self, sketch: Sketch, parts: Mapping[Node, int]) -> tuple[Draft, Mapping[Node, int]]:
        """Each stage gets the fewest parts that fit. If that cannot be, the result shows what would."""
        stretches = (nodes for nodes in sketch.stretches if nodes[0] in parts)
        grids = {nodes[0]: grid_of(self._splits[node] for node in nodes) for nodes in stretches}
        sizings = {first: _Sizing(grid.cells, parts[first]) for first, grid in grids.items()}
        tries: list[tuple[Draft, Mapping[Node, int]]] = []
        have_all_shrunk = False
        for _ in range(_MOST_ROUNDS):
            sizes = {first: fixed_sizes(each.cells, each.size) for first, each in sizings.items()}
            across = {first: each.across for first, each in sizings.items() if each.across > 1}
            draft = self._drafter.draft(sketch._replace(own_sizes=sizes, across=across), self._request.config)
            tries.append((draft, {first: len(each) * across.get(first, 1) for first, each in sizes.items()}))
            if draft.stored > self._room:
                return self._beside_what_is_stored(sketch, grids, draft.stored), parts
            spares: dict[Node, int] = {}
            for step, (spare, _) in zip(draft.steps, draft.spare_and_own(self._room)):
                spares[step.stage.nodes[0]] = min(spare, spares.get(step.stage.nodes[0], spare))
            need = draft.program.need
            is_stalled = need > self._room and len(tries) > 1 and need > (1 - _MARGIN) * tries[-2][0].program.need
            if have_all_shrunk and (is_stalled or need <= self._room):
                break
            # The largest workspace and all kernels count in every step, so one stage's parts may be in another's way.
            have_all_shrunk |= is_stalled or any(spare < 0 for first, spare in spares.items() if first not in sizings)
            changes = [
                each.shrink(each.size / _AT_ONCE) if have_all_shrunk else each.adjust(spares.get(first, 0), self._room)
                for first, each in sizings.items()
            ]
            if not any(changes):
                break
        # A need is named to the user, and must be one that the search will reach with room to spare.
        most = min(draft.program.need for draft, _ in tries)
        most = self._room if most <= self._room else int(most * (1 + _SLACK))
        return min((each for each in tries if each[0].fits(most)), key=lambda each: _seconds(each[0]))

    def _beside_what_is_stored(self, sketch: Sketch, grids: Mapping[Node, Grid], stored: int) -> Draft:
        """It cannot fit. Its parts add little to what it needs, and the model is spared until someone asks."""
        sizes = {}
        for nodes in (each for each in sketch.stretches if each[0] in grids):
            nbytes, cells = sum(value.nbytes for node in nodes for value in node.outputs), grids[nodes[0]].cells
            sizes[nodes[0]] = fixed_sizes(cells, _Sizing(cells, math.ceil(nbytes / (_SLACK * max(stored, MIB)))).size)
        return self._drafter.draft(sketch._replace(own_sizes=sizes), self._request.config)


def _seconds(draft: Draft) -> float:
    return costs.of_program(draft.program)


class _Sizing:
    """Finds the size of one stage's parts. The room that they leave falls nearly on a line as they grow."""

    def __init__(self, cells: int, parts: int) -> None:
        self.cells, self._least = cells, math.ceil(cells / _MOST_PARTS)
        self.size = self._evened(math.ceil(cells / min(parts, _MOST_AT_FIRST)))
        self.across = math.ceil(parts / cells)  # the tiles in each part
        self._spares: dict[int, int] = {}

    def _evened(self, size: float) -> int:
        """No larger. A last part of another size costs a graph, and blocks that a card's pool cannot use again."""
        most = max(self._least, min(self.cells, int(size)))
        divisors = (each for each in range(most, int(_NEARLY * most), -1) if self.cells % each == 0)
        return next(divisors, math.ceil(self.cells / math.ceil(self.cells / most)))

    def shrink(self, size: float) -> bool:
        """False if neither the parts nor their tiles can be smaller."""
        before = self.size, self.across
        if self.size > self._least:
            self.size = self._evened(min(self.size - 1, size))
        else:
            self.across = min(_MOST_ACROSS, self.across * _AT_ONCE)
        return (self.size, self.across) != before

    def adjust(self, spare: int, room: int) -> bool:
        """After a try that has left so much of the room. False if the size stays."""
        size, spares = self.size, self._spares
        spares[size] = spare
        nearest = min((each for each in spares if each != size), key=lambda each: abs(each - size), default=0)
        slope = (spares.get(nearest, room) - spare) / (size - nearest)
        wanted = size + (spare - _MARGIN * room) / slope if slope > 0 else size * (2 if spare >= 0 else 0.5)
        if spare < 0:
            return self.shrink(max(size / _MOST_AT_ONCE, wanted))
        too_large = min((each for each, left in spares.items() if left < 0), default=math.inf)
        larger = self._evened(min(wanted, too_large - 1, _MOST_AT_ONCE * size))
        self.size = larger if self.across == 1 and larger >= _NOTABLY_LARGER * size else size
        return self.size != size
