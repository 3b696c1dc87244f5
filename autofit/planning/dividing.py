"""Where a stretch that is cut with halos ends one stage and begins the next.

A longer stage stores less between stages, and does more work twice, since each window widens the halo of all before it.
A dynamic program weighs the two by a rough model, and the search then sizes the parts by the true one.
"""

from __future__ import annotations

import itertools
import math
from typing import Iterator, NamedTuple, Sequence

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.nodes import Node
from ..graph.operators import record_of
from ..splitting.assignment import Splits
from . import timing
from .program import MOST_ELEMENTS

_MOST_PLACES = 48  # for the end of a stage
_AT_WORK = 2  # times an operator's inputs and outputs, for their gradients and copies
_TOO_LARGE = 1e3  # seconds, for a stage that cannot keep to the room


class Division(NamedTuple):
    nodes: list[Node]
    parts: int  # a first guess


class _Operator(NamedTuple):
    """Bytes and seconds are those of all its rows."""

    rows: int
    sources: Sequence[int]  # in the stretch
    stride: float
    margin: float
    saved: int
    at_work: int
    seconds: float
    is_a_window: bool
    is_a_scan: bool
    runs_once: bool  # on each row, so no halo may reach it


class Divider:
    """For one stretch."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], splits: Splits) -> None:
        self._nodes, self._speeds = nodes, timing.speeds_of(device_of(nodes[0]))
        self._passes = 4 if graph.heads else 1  # forward twice, and backward at twice the cost
        places = {node: at for at, node in enumerate(nodes)}
        self._operators = [self._operator(node, splits, places, bool(graph.heads)) for node in nodes]
        kept = {*graph.heads, *graph.targets, *graph.extras}
        self._outputs = [
            [
                (max((places.get(reader, len(nodes)) for reader, _ in graph.readers.get(value, ())), default=0), value)
                for value in node.outputs
                if value not in kept
            ]
            for node in nodes
        ]
        self._places = self._thinned()

    def _operator(self, node: Node, splits: Splits, places: dict[Node, int], trains: bool) -> _Operator:
        split, is_a_view = splits[node], traits.runs_as_view(node)
        cut = [value for value, rows in zip(node.inputs, split.inputs) if rows]
        made = sum(value.nbytes for value in node.outputs[: len(split.outputs)]) * (not is_a_view)
        return _Operator(
            split.count,
            [places[value.node] for value in cut if value.node in places],
            split.window.stride if split.window else 1,
            split.window.margin if split.window else 0,
            made * trains,
            (made + sum(value.nbytes for value in cut)) * (_AT_WORK if trains else 1),
            timing.seconds(node)[0] * self._passes,
            split.window is not None,
            bool(split.carried),
            record_of(node.op).is_loss_layer,
        )

    def _thinned(self) -> list[int]:
        """In each run of places, that which the fewest bytes cross. A scan can always be set apart."""
        if not any(each.is_a_window or each.is_a_scan for each in self._operators):
            return [0, len(self._nodes)]
        count, changes = len(self._nodes), [0] * (len(self._nodes) + 2)
        for at, outputs in enumerate(self._outputs):
            for last_read, value in outputs:
                changes[at + 1] += value.nbytes
                changes[max(at, last_read) + 1] -= value.nbytes
        crossing, run = list(itertools.accumulate(changes)), math.ceil(count / _MOST_PLACES)
        best = (min(range(at, min(count, at + run)), key=crossing.__getitem__) for at in range(1, count, run))
        apart = (
            at + side for at, each in enumerate(self._operators) if each.is_a_scan or each.runs_once for side in (0, 1)
        )
        return sorted({0, count, *best, *apart})

    def divided(self, room: float) -> list[Division]:
        """With that room for one part."""
        best: dict[int, tuple[float, int, int]] = {0: (0.0, 0, 0)}  # by the end: the seconds, the last start, its parts
        for end in self._places[1:]:
            options = ((best[start][0] + seconds, start, parts) for start, seconds, parts in self._ending_at(end, room))
            best[end] = min(options)
        found, end = [], len(self._nodes)
        while end:
            _, start, parts = best[end]
            found.append(Division(list(self._nodes[start:end]), parts))
            end = start
        return found[::-1]

    def _ending_at(self, end: int, room: float) -> Iterator[tuple[int, float, int]]:
        """Ever longer stages: the start of each, its seconds beyond the work itself, and its parts."""
        halos, starts, speeds = [0.0] * end, set(self._places), self._speeds
        saved = at_work = saved_in_halos = at_work_in_halo = seconds_in_halos = stored = 0.0
        fewest, has_a_window, has_a_scan, is_shortest = math.inf, False, False, True
        for at in reversed(range(end)):
            each = self._operators[at]
            if (has_a_window and (each.is_a_scan or each.runs_once)) or (has_a_scan and each.is_a_window):
                return
            has_a_window, has_a_scan = has_a_window or each.is_a_window, has_a_scan or each.is_a_scan
            for source in each.sources:
                halos[source] = max(halos[source], halos[at] * each.stride + each.margin)
            share = min(1, (halos[at] + each.margin / each.stride) / each.rows)
            saved, saved_in_halos = saved + each.saved, saved_in_halos + share * each.saved
            at_work, at_work_in_halo = max(at_work, each.at_work), max(at_work_in_halo, share * each.at_work)
            seconds_in_halos += each.seconds * min(1, halos[at] / each.rows)
            fewest = min(fewest, each.rows)
            for value in (value for last_read, value in self._outputs[at] if last_read >= end):
                stored += self._passes * value.nbytes / speeds.transfers
                stored += _TOO_LARGE * (math.prod(value.shape) > MOST_ELEMENTS)
            if at not in starts:
                continue
            left = room - saved_in_halos - at_work_in_halo
            parts = 1 if saved + at_work <= room else math.ceil((saved + at_work) / left) if left > 0 else math.inf
            if parts > fewest and not is_shortest:
                return
            is_shortest, is_too_large, parts = False, parts > fewest, int(min(parts, fewest))
            launches = self._passes * (timing.HOST_PART + timing.HOST_STEP + (end - at) * speeds.kernel)
            yield at, stored + (parts - 1) * seconds_in_halos + parts * launches + _TOO_LARGE * is_too_large, parts
