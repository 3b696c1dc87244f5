"""The one loop over a stage's parts: it cuts their inputs, hands on a scan's states, and joins their results."""

from __future__ import annotations

import collections
from typing import Callable, Hashable, Iterator, NamedTuple, Protocol

import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Value
from ..graph.rows import Rows
from ..internals.compiling import compiled
from ..planning.micro_batches import MicroBatches
from ..planning.parts import Part
from ..planning.program import Step
from ..planning.regions import Region
from . import softmax
from .pacing import Awaited, Lane
from .parts import Borrowed, Filled, InMemory, Narrowed, Span, Stored, added, cast, scaled
from .run import Run
from .values import Values


class Within(NamedTuple):
    """Where a part's program stands in the program around it."""

    step: Step
    part: Part
    region: Region
    outer: Within | None  # if that is a part too

    @property
    def is_first(self) -> bool:
        return self.step.is_first and (self.outer is None or self.outer.is_first)

    @property
    def place(self) -> Hashable:
        return self.region.cells.start, self.outer and self.outer.place


class Inner(Protocol):
    """The executor of one part."""

    values: Values

    def run(self) -> Iterator[Awaited]: ...


def _read(region: Region, value: Value, rows: Rows | None) -> Span | None:
    return rows and Span(rows, *region.read(value, rows))


def _owned(region: Region, rows: Rows | None) -> Span | None:
    return rows and Span(rows, *region.owned(rows))


class Driver:
    """For one step."""

    def __init__(self, step: Step, stage: MicroBatches, values: Values, run: Run, lane: Lane) -> None:
        self._step, self._stage, self._values, self._run, self._lane = step, stage, values, run, lane
        self._tiling, self._differentiates = stage.tilings[step], step.differentiates and not run.is_forward_only
        self._of_states: dict[Value, NDArray] = {}  # the gradients that the part after has handed back
        # What each part reads whole is fetched once, and its gradient leaves the device once.
        self._whole: dict[Value, NDArray] = {}
        self._of_whole: dict[Value, NDArray] = {}

    def run(self, executor_of: Callable[[Within], Inner], outer: Within | None) -> Iterator[Awaited]:
        """A scan's gradient goes from its last part to its first."""
        tiles = self._tiling.tiles[:: -1 if self._stage.is_a_scan and not self._step.is_first else 1]
        for at, (region, part) in enumerate(tiles):
            if at:
                yield self._lane.end_piece(downloads_go_on=True)
            following = tiles[at + 1][0] if at + 1 < len(tiles) else None
            inner = executor_of(Within(self._step, part, region, outer))
            self._give(inner.values, part, region, following)
            if not at:
                self._values.fetch_ahead(self._step, self._whole)
            self._give_states(inner.values, part, region)
            yield from inner.run()
            states = self._take_states(inner.values, part, region, following)
            self._take(inner.values, part, region, following is None, states)
            del inner, states

    def _give(self, inner: Values, part: Part, region: Region, following: Region | None) -> None:
        values, graph = self._values, part.program.graph
        heads = [(own, *part.outputs[own]) for own in graph.heads if self._differentiates and own in part.outputs]
        sources: list[Stored] = [values[value] for value, _ in part.cut.values()]
        sources += [values.gradients[value] for _, value, _, _ in heads]
        self._lane.hold_back([stored.array for stored in sources if stored.array is not None] + [*self._whole.values()])
        self._give_strips(inner, part, region)
        cut = {own: source for own, source in part.cut.items() if own not in part.tiled}
        heads = [each for each in heads if each[0] not in part.tiled]
        for own, (value, rows) in cut.items():
            if (span := _read(region, value, rows)) is None and value not in self._whole:
                self._whole[value] = values.whole(value)
            inner.stored[own] = InMemory(own.spec, values[value].read(span) if span else self._whole[value])
            if value in values.rewritten:
                inner.rewritten[own] = InMemory(own.spec, values.rewritten[value].read(span))
        for own, value, rows, weight in heads:
            gradient = cast(values.gradients[value].read(_owned(region, rows)), own.spec.dtype)
            if value in self._stage.logsumexps:
                terms = (self._run.terms[value, at] for at in (region.cells.start, None))
                (gradient,) = compiled(softmax.logsumexp_gradient(), copy=value.spec)([gradient, *terms])
            inner.gradients[own] = Borrowed(own.spec, gradient if weight == 1 else scaled(gradient, weight))
            del gradient
        if following is not None:
            for value, rows in (each for each in cut.values() if each[1]):
                values[value].fetch_ahead(_read(following, value, rows))
            for _, value, rows, _ in (each for each in heads if each[2]):
                values.gradients[value].fetch_ahead(_owned(following, rows))

    def _give_strips(self, inner: Values, part: Part, region: Region) -> None:
        """A part that is cut again reads and writes the whole arrays, tile by tile."""
        values, graph = self._values, part.program.graph
        for own in part.tiled:
            value, rows = (part.cut.get(own) or part.outputs[own])[:2]
            assert rows is not None
            strip = Span(rows, *(region.read(value, rows) if own in part.cut else region.owned(rows)))
            if own in part.cut or own in graph.targets:
                whole = values[value] if own in part.cut else values.place_of(value)
                inner.stored[own] = Narrowed(own.spec, whole, strip)
            if value in values.rewritten:
                inner.rewritten[own] = Narrowed(own.spec, values.rewritten[value], strip)
            if self._differentiates and own in (graph.differentiated if own in part.cut else graph.heads):
                whole = values.sum_of(value) if own in part.cut else values.gradients[value]
                inner.gradients[own] = Narrowed(own.spec, whole, strip)

    def _take(self, inner: Values, part: Part, region: Region, is_last: bool, states: list[NDArray]) -> None:
        values = self._values
        for own in (each for each in part.program.graph.targets if each in part.outputs and each not in part.tiled):
            value, rows, weight = part.outputs[own]
            assert value.node is not None
            array = inner.stored.pop(own).read()
            if value in self._stage.logsumexps and not self._step.is_last:
                self._run.terms[value, region.cells.start] = array
            if rows is None:
                values.reduce(value, array, self._stage.splits[value.node].reduction, weight, is_last)
            else:
                values.join(value, array, Span(rows, *region.owned(rows)))
            del array
        arrived = [(own, *part.inputs[own]) for own in inner.gradients if own in part.inputs]
        cuts = collections.Counter(value for _, value, _ in arrived)
        for own, value, rows in (each for each in arrived if each[0] not in part.tiled):
            gradient, span = inner.gradients.pop(own).read(), _read(region, value, rows)
            if span is None and values.spills_gradient(value):
                gradient, total = cast(gradient, np.promote_types(own.spec.dtype, "float32")), self._of_whole.get(value)
                gradient = self._of_whole[value] = gradient if total is None else added(gradient, total, total)
                if not is_last:
                    continue
            values.add_gradient(value, gradient, span, cuts[value] > 1, (value, rows) in self._tiling.untidy)
            del gradient
        if is_last:
            values.end_parts()
        made = *values.on_device(self._step.makes, cuts), *self._run.sums.buffers(cuts), *self._of_whole.values()
        self._lane.end([*made, *states])

    # Scans

    def _give_states(self, inner: Values, part: Part, region: Region) -> None:
        values, kept = self._values, self._run.states
        for first, last, given, left in part.carries:
            key = last, region.cells.start
            if not region.cells.start:
                state = values[first].read()
            else:
                state = kept.pop(key) if self._step.is_last else kept[key]
            inner.stored[given] = InMemory(given.spec, state)
            if self._differentiates and left in part.program.graph.heads:
                if last in self._of_states:
                    inner.gradients[left] = Borrowed(left.spec, self._of_states.pop(last))
                elif last in self._step.heads:
                    inner.gradients[left] = Borrowed(left.spec, cast(values.gradients[last].read(), left.spec.dtype))
                else:
                    inner.gradients[left] = Filled(left.spec, 0, self._lane)

    def _take_states(self, inner: Values, part: Part, region: Region, following: Region | None) -> list[NDArray]:
        taken = []
        for first, last, given, left in part.carries:
            if self._step.is_first:
                taken.append(inner.stored.pop(left).read())
                if following is not None:
                    self._run.states[last, following.cells.start] = taken[-1]
                elif last in self._step.makes:
                    self._values.keep(last, taken[-1])
            elif given in inner.gradients:
                taken.append(inner.gradients.pop(given).read())
                if following is not None:
                    self._of_states[last] = taken[-1]
                elif first in self._step.variables:
                    self._values.add_gradient(first, taken[-1])
        return taken
