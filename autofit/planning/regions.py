"""Which rows of each array each part of a stage has.

A part owns a run of each of the stage's results, and one walk backward gives every other array the run that those
need. Without windows all runs are the same, as for the rows of a batch.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Hashable, Iterable, Mapping, NamedTuple, Sequence, Tuple

from ..graph.nodes import Node, Value
from ..graph.rows import Interval, Reach, Rows, Split

Cut = Tuple[Value, Rows]


class Grid(NamedTuple):
    """A stage is cut between cells, so that parts begin alike on every stride's grid, and have few shapes."""

    cells: int
    units: Mapping[int, int]  # the rows in a cell, by the rows of the array

    def owned(self, cells: Interval, count: int) -> Interval:
        unit = self.units[count]
        return Interval(cells.start * unit, count if cells.stop == self.cells else cells.stop * unit)


def grid_of(splits: Iterable[Split]) -> Grid:
    pitches: dict[int, float] = {}  # the size of a row, by the rows of the array
    for split in splits:
        source = next((rows.count for rows in split.inputs if rows), split.count)
        stride = split.window.stride if split.window else 1
        if source not in pitches:
            known = next(iter(pitches), source)
            pitches[source] = pitches.get(split.count, 0) / stride or pitches.get(known, 1) * known / source
        pitches.setdefault(split.count, pitches[source] * stride)
    units = {count: max(1, round(max(pitches.values()) / pitch)) for count, pitch in pitches.items()}
    return Grid(min(math.ceil(count / unit) for count, unit in units.items()), units)


class Region(NamedTuple):
    """Where one part lies. What its mappings lack has the rows of its cells."""

    cells: Interval
    grid: Grid
    shape: Hashable  # parts of one shape differ only in where they lie
    reaches: Mapping[Node, Reach] = {}
    inputs: Mapping[Cut, Interval] = {}

    def owned(self, rows: Rows) -> Interval:
        return self.grid.owned(self.cells, rows.count)

    def reach(self, node: Node) -> Reach:
        return self.reaches.get(node) or Reach(self.cells, self.cells)

    def read(self, value: Value, rows: Rows) -> Interval:
        return self.inputs.get((value, rows), self.cells)


def regions_of(
    nodes: Sequence[Node], splits: Mapping[Node, Split], grid: Grid, sizes: Sequence[int], results: Iterable[Value]
) -> list[Region]:
    """`sizes` are in cells."""
    edges = list(itertools.accumulate((0, *sizes)))
    parts = list(map(Interval, edges, edges[1:]))
    if not any(splits[node].window for node in nodes):
        return [Region(cells, grid, cells.length) for cells in parts]
    walk = _Walk(nodes, splits, {value.node for value in results})
    return [walk.region(cells, grid) for cells in parts]


class _Walk:
    def __init__(self, nodes: Sequence[Node], splits: Mapping[Node, Split], makers: set[Node | None]) -> None:
        inside = set(nodes)
        self._steps: list[tuple[Node, Split, int, bool, list[Any]]] = [
            (
                node,
                split,
                split.count,
                node in makers or not split.outputs,
                [v.node if v.node in inside else (v, rows) for v, rows in zip(node.inputs, split.inputs) if rows],
            )
            for node in reversed(nodes)
            for split in [splits[node]]
        ]

    def region(self, cells: Interval, grid: Grid) -> Region:
        owned = {count: grid.owned(cells, count) for count in grid.units}
        wanted: dict = {}  # by a node of the stage, or by a cut of one of its inputs
        reaches = {}
        for node, split, count, is_a_result, sources in self._steps:
            own = wanted.pop(node, None)
            own = owned[count].hull(own) if is_a_result or own is None else own
            reach = reaches[node] = split.reach(own)
            for source in sources:
                wanted[source] = reach.read.hull(wanted.get(source))
        shape: list[Hashable] = [each.length for each in wanted.values()]
        for node, _, count, is_a_result, sources in self._steps:
            read, made, attrs = reaches[node]
            shape += (
                read.length,
                made.length,
                attrs,
                is_a_result and (owned[count].start - made.start, owned[count].length),
            )
            shape += [read.start - (wanted.get(source) or reaches[source].made).start for source in sources]
        return Region(cells, grid, tuple(shape), reaches, wanted)


def are_a_partition(runs: Iterable[Interval], count: int) -> bool:
    edges = [edge for run in sorted(runs) for edge in run]
    return [*edges[::2], count] == [0, *edges[1::2]]
