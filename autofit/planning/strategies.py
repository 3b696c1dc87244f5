"""The ways to run a stage. Each gives what it takes, and runs itself."""

from __future__ import annotations

import collections
import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator, Mapping, Sequence

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.memory import Footprint, footprint
from ..graph.nodes import Node, Value
from ..graph.rows import Rows, Split
from . import costs, pooling
from .program import MOST_ELEMENTS, Action, Demand, Machine, Program, Setting, Stage, Step
from .scheduling import gradient_bytes, schedule

IMPOSSIBLE = 1 << 60


class Whole(Stage):
    """All rows at once, as plain Gluon would."""

    holds = True

    def _footprint(self, step: Step, setting: Setting) -> Footprint:
        adding = frozenset(
            each for each in step.variables if each in setting.adding and each.origin not in setting.by_hand
        )
        # A stage that is held keeps its heads, since it cannot know yet when their gradients come.
        outputs = *step.makes, *(step.heads if step.action is Action.RECORD else ())
        if step.action is Action.BACKWARD:  # those that it has not saved are there all the same, and counted already
            outputs += tuple(each for each in step.heads if each.node and not traits.saves_outputs(each.node))
        heads, record = tuple(step.heads if step.differentiates else ()), step.action is not Action.FORWARD
        return setting.recall(
            (footprint, setting.backend, self.nodes, outputs, heads, record, adding),
            lambda: footprint(self.nodes, setting.backend, outputs=outputs, heads=heads, record=record, adding=adding),
        )

    def least_demand(self, step: Step, setting: Setting) -> Demand:
        """A view counts as a stored value, and what is held makes up for that."""
        views = (each for each in step.makes if each.node and traits.runs_as_view(each.node))
        return Demand(held=-sum(setting.backend.allocated(each.nbytes) for each in views))

    def blocks(self, step: Step, graph: Graph, setting: Setting) -> collections.Counter[int]:
        fetched = [each for each in (*step.reads, *step.heads) if each in setting.offloaded]
        return self._footprint(step, setting).blocks + pooling.sizes_of([*fetched, *step.zeros], setting)

    def demand(self, step: Step, graph: Graph, setting: Setting) -> Demand:
        if any(each.nbytes > MOST_ELEMENTS and math.prod(each.shape) > MOST_ELEMENTS for each in self.outputs):
            return Demand(IMPOSSIBLE)
        backend, action = setting.backend, step.action
        heads = step.heads if step.differentiates else ()
        found = self._footprint(step, setting)
        fetched = [each for each in (*step.reads, *heads) if each in setting.offloaded]
        extra = sum(backend.allocated(each.nbytes) for each in (*fetched, *step.zeros))
        if graph.dropouts and (not step.is_last or action is Action.REPLAY or graph.lasting):
            # A kept mask is unpacked beside its input.
            masks = (node.inputs[0].nbytes for node in self.nodes if traits.drops_out(node.op, node.training))
            extra += max(masks, default=0)
        if step.differentiates:
            apart = (each for each in step.variables if each.origin in setting.by_hand)
            extra += max((gradient_bytes(each, graph) for each in apart), default=0)
        peak = found.backward - found.held if action is Action.BACKWARD else max(found.forward, found.backward)
        stored = sum(backend.allocated(each.nbytes) for each in set(step.makes) - setting.offloaded)
        held = found.held - stored + extra if action is Action.RECORD else 0
        moved = sum(each.nbytes for each in (*step.reads, *step.makes) if each in setting.offloaded)
        return Demand(peak + extra, held, found.workspace, found.caches, costs.of_step(step, backend), moved)

    def run(self, step: Step, machine: Machine) -> Iterator[Any]:
        recording = machine.held(self) if step.action is Action.BACKWARD else machine.forward(step)
        if step.action is Action.RECORD:
            machine.hold(self, recording)
        elif step.differentiates:
            machine.backward(step, recording)
        yield None

    def describe(self) -> str:
        return "whole"


class Checkpoint(Whole):
    """Only its inputs are kept, and backward runs it again."""

    holds = False

    @property
    def recomputes(self) -> bool:
        return True

    def describe(self) -> str:
        return "whole, recomputed"


class Once(Whole):
    """One node that cannot run again. What its backward pass needs stays for as long as the script may ask for that."""

    def __init__(self, node: Node, is_done: bool) -> None:
        super().__init__([node])
        self._is_done = is_done
        self.reads = () if is_done else self.inputs

    def demand(self, step: Step, graph: Graph, setting: Setting) -> Demand:
        if step.action is Action.FORWARD and self.nodes[0].outputs[0].requires_grad:
            step = replace(step, action=Action.RECORD)
        found = super().demand(step, graph, replace(setting, adding=frozenset()))
        if self._is_done and not step.differentiates:
            return Demand()
        own_buffers = sum(each.nbytes for each in step.variables if each in graph.direct) * step.differentiates
        return found._replace(peak=found.peak + own_buffers)

    def run(self, step: Step, machine: Machine) -> Iterator[Any]:
        recording = machine.forward_once(step)
        if step.differentiates:
            machine.backward(step, recording)
        yield None

    def describe(self) -> str:
        return "whole, once"


@dataclass(eq=False)
class Part:
    """A stage's work on `size` rows, as a program of its own."""

    size: int
    count: int
    program: Program
    inputs: Mapping[Value, tuple[Value, Rows | None]]  # from the part's values to the stage's, and how those are cut
    outputs: Mapping[Value, tuple[Value, Rows | None, float]]  # with the part's weight in a reduction
    rows: Mapping[int, Rows]  # of each dropout, by its origin


Inner = Callable[[Graph], Sequence[Stage]]


def in_one_piece(graph: Graph) -> list[Stage]:
    return [Whole(graph.nodes)]


def _copied(part: Part, setting: Setting) -> Iterator[Value]:
    """The inputs and heads whose rows cannot be a view of the whole."""
    edges = [(own, *part.inputs[own]) for own in part.inputs]
    edges += [(own, *part.outputs[own][:2]) for own in part.program.graph.heads]
    for own, value, rows in edges:
        is_view = rows is None or (math.prod(value.shape[: rows.axis]) * rows.outer == 1)
        fetched = (value in setting.offloaded) * (2 if setting.backend.gpu and rows else 1)  # the next part's too
        yield from [own] * (fetched or not is_view)


class MicroBatches(Stage):
    """A few rows at a time. Each part goes forward and backward before the next begins."""

    def __init__(
        self, nodes: Sequence[Node], splits: Mapping[Node, Split], sizes: tuple[int, ...], inner: Inner = in_one_piece
    ) -> None:
        super().__init__(nodes)
        self.splits, self._sizes, self._inner = splits, sizes, inner
        self.parts: dict[tuple[Step, int], Part] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._sizes

    @property
    def recomputes(self) -> bool:
        return any(part.program.recomputes for part in self.parts.values())

    def on(self, device: str) -> Stage:
        return self if any(device_of(node) == device for node in self.nodes) else Whole([])

    def _part(self, step: Step, size: int, graph: Graph, within: Setting) -> Part:
        count, nodes = sum(self._sizes), []
        made: dict[Value, Value] = {}
        cut: dict[tuple[Value, Rows | None], Value] = {}

        def read(value: Value, rows: Rows | None) -> Value:
            if value in made:
                return made[value]
            if (value, rows) not in cut:
                spec = value.spec._replace(shape=rows.of_part(value.shape, size)) if rows else value.spec
                cut[value, rows] = Value(spec, None, value.requires_grad) if rows or value.node else value
            return cut[value, rows]

        for node in self.nodes:
            op, specs = self.splits[node].of_part(node, size)
            nodes.append(node.on(list(map(read, node.inputs, self.splits[node].inputs)), specs, op))
            made.update(zip(node.outputs, nodes[-1].outputs))
        outputs = {}
        for value in (*step.makes, *step.heads):
            assert value.node is not None
            split = self.splits[value.node]
            rows = split.outputs[value.node.outputs.index(value)] if split.outputs else None
            outputs[made[value]] = value, rows, size / count if split.reduction == "mean" else 1.0
        targets, heads = [made[each] for each in step.makes], [made[each] for each in step.heads]
        inner = replace(graph, nodes=nodes, targets=targets, heads=heads, extras=(), streamed=frozenset())
        program = schedule(inner, self._inner(inner) if step.heads else in_one_piece(inner), within)
        masked = (node for node in self.nodes if traits.drops_out(node.op, node.training))
        dropouts = {node.origin: self.splits[node].outputs[0] for node in masked}
        return Part(size, count, program, {value: key for key, value in cut.items()}, outputs, dropouts)

    def demand(self, step: Step, graph: Graph, setting: Setting) -> Demand:
        backend = setting.backend
        cut = graph, self.nodes, tuple(map(self.splits.__getitem__, self.nodes)), self._inner
        adding = frozenset(each for each in self.inputs if each in setting.adding)
        role = backend, tuple(step.makes), tuple(step.heads), adding, frozenset(setting.by_hand)
        for size in set(self._sizes):
            work_out = functools.partial(
                self._part, step, size, graph, Setting(backend, adding=adding, by_hand=setting.by_hand)
            )
            self.parts[step, size] = setting.recall((Part, cut, role, size), work_out)
        part, parts = self.parts[step, max(self._sizes)], [self.parts[step, size] for size in set(self._sizes)]
        found, copies = part.program.demand, sum(backend.allocated(own.nbytes) for own in _copied(part, setting))
        # Joining a part converts it from MKLDNN's layout, and adding to a strided cut copies that.
        joined = [own for own, (_, rows) in part.inputs.items() if rows and own.requires_grad and step.heads]
        joining = max((backend.allocated(own.nbytes) for own in (*joined, *part.program.graph.targets)), default=0)
        stored = sum(backend.allocated(each.nbytes) for each in set(step.makes) if each not in setting.offloaded)
        moved = [*step.reads, *step.makes, *step.heads, *step.variables]
        return Demand(
            stored + copies + max(found.peak, found.held + joining),
            0,
            max(each.program.demand.workspace for each in parts),
            {key: nbytes for each in parts for key, nbytes in each.program.demand.caches.items()},
            sum(each.program.demand.cost * self._sizes.count(each.size) for each in parts),
            sum(each.nbytes for each in moved if each in setting.offloaded),
        )

    def blocks(self, step: Step, graph: Graph, setting: Setting) -> collections.Counter[int]:
        found: collections.Counter[int] = collections.Counter()
        for part in (self.parts[step, size] for size in set(self._sizes)):
            own = setting.recall((pooling.blocks_of, part), functools.partial(pooling.blocks_of, part.program))
            found |= own + pooling.sizes_of(_copied(part, setting), setting)
        return found + pooling.sizes_of(set(step.makes) - setting.offloaded, setting)

    def run(self, step: Step, machine: Machine) -> Iterator[Any]:
        start = 0
        for size, next_size in zip(self._sizes, (*self._sizes[1:], 0)):
            yield from machine.run_part(step, self.parts[step, size], start, next_size)
            start += size

    def describe(self) -> str:
        shape = f"{len(self._sizes)} parts of {max(self._sizes)} of {sum(self._sizes)} rows"
        return shape + (", each recomputed" if self.recomputes else "")
