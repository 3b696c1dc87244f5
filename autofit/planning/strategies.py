"""The ways to run a stage. Each gives what it takes."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Iterator, Mapping, Sequence

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.memory import Footprint, footprint
from ..graph.memory.allocation import BULK
from ..graph.nodes import Compiled, Node, Value
from ..graph.rows import Rows, Split
from ..splitting.rewrites import off_views
from . import costs, pooling, timing
from .checkpoints import segments_in
from .cuts import Fate, Layout
from .program import MOST_ELEMENTS, Action, Configuration, Demand, Program, Stage, Step
from .scheduling import gradient_bytes, schedule
from .segments import segments_of

IMPOSSIBLE = 1 << 60


class Whole(Stage):
    """All rows at once, as plain Gluon would."""

    holds = True

    def _lets_go(self, step: Step, config: Configuration) -> bool:
        return step.lets_go(config.backend)

    def _counted_twice(self, step: Step, graph: Graph, config: Configuration) -> list[Value]:
        """Gradients that count as stored all through the step, and that its model counts again, while they last."""
        own = (each for each in step.variables if each not in graph.direct)
        return [*step.heads, *own] if self._lets_go(step, config) else []

    def _model(self, step: Step, graph: Graph, config: Configuration) -> tuple[Footprint, tuple[float, float]]:
        """Its memory, and the seconds of the device and of the host."""
        adding = frozenset(each for each in step.variables if each in config.adding and config.is_added_in_place(each))
        forward = step.recorded_by or step
        own = frozenset(step.variables) - graph.direct if self._lets_go(step, config) else None
        role = step.action, forward.is_first, *map(tuple, (forward.makes, step.heads, step.variables)), adding, own

        def work_out() -> tuple[Footprint, tuple[float, float]]:
            segments = segments_of(forward, config)
            nodes = [node for segment in segments for node in segment.nodes]
            compiled = {
                node: Compiled(number, False, segment.bulk)
                for number, segment in enumerate(segments)
                for node in (segment.nodes if segment.bulk else ())
            }
            # A stage that is held keeps its heads, since it cannot know yet when their gradients come.
            outputs = [*step.makes, *(step.heads if step.action is Action.RECORD else ())]
            if step.action is Action.BACKWARD:  # those that it has not saved are there too, and counted already
                outputs += [each for each in step.heads if each.node and not traits.saves_outputs(each.node)]
            heads, record = step.heads if step.differentiates else (), step.action is not Action.FORWARD
            found = footprint(
                nodes,
                config.backend,
                outputs=outputs,
                heads=heads,
                record=record,
                adding=adding,
                compiled=compiled,
                variables=own,
            )
            return found, costs.of_step(step, segments, config.backend)

        return config.recall((footprint, config.backend, config.manner, self.nodes, role), work_out)

    def least_demand(self, step: Step, graph: Graph, config: Configuration) -> Demand:
        """A view counts as a stored value, and what is held makes up for that."""
        size = config.backend.allocated
        views = (each for each in step.makes if each.node and traits.runs_as_view(each.node))
        twice = sum(size(each.nbytes) for each in self._counted_twice(step, graph, config))
        return Demand(-twice, -sum(size(each.nbytes) for each in views))

    def blocks(self, step: Step, graph: Graph, config: Configuration) -> collections.Counter[int]:
        fetched = [each for each in step.reads if each in config.offloaded]
        found = self._model(step, graph, config)[0].blocks + pooling.sizes_of([*fetched, *step.zeros], config)
        if self._lets_go(step, config):
            return found - pooling.sizes_of(step.heads, config)
        return found + pooling.sizes_of(set(step.variables if step.differentiates else ()) - graph.direct, config)

    def demand(self, step: Step, graph: Graph, config: Configuration) -> Demand:
        if any(each.nbytes > MOST_ELEMENTS and math.prod(each.shape) > MOST_ELEMENTS for each in self.outputs):
            return Demand(IMPOSSIBLE)
        backend, action = config.backend, step.action
        found, (device, host) = self._model(step, graph, config)
        fetched = [each for each in step.reads if each in config.offloaded]
        extra = sum(backend.allocated(each.nbytes) for each in (*fetched, *step.zeros))
        if graph.dropouts and (not step.is_last or action is Action.REPLAY or graph.lasting):
            # A kept mask is unpacked beside its input.
            masks = (node.inputs[0].nbytes for node in self.nodes if traits.drops_out(node.op, node.training))
            extra += max(masks, default=0)
        if step.differentiates:
            # Gradients that are summed by hand wait for their sum, as many as the engine runs as one task.
            apart = [gradient_bytes(each, graph) for each in step.variables if config.is_behind_a_view(each)]
            window = BULK if config.compiles else 1
            extra += max((sum(apart[at : at + window]) for at in range(len(apart))), default=0)
            device += len(apart) * timing.speeds_of(device_of(self.nodes[0])).kernel * 1.5 if apart else 0
            extra -= sum(backend.allocated(each.nbytes) for each in self._counted_twice(step, graph, config))
        peak = found.backward - found.held if action is Action.BACKWARD else max(found.forward, found.backward)
        stored = sum(backend.allocated(each.nbytes) for each in set(step.makes) - config.offloaded)
        held = found.held - stored + extra if action is Action.RECORD else 0
        if step.differentiates and config.adding:
            device += costs.of_adding(sum(each.nbytes for each in step.variables if each in config.adding), backend)
        return Demand(peak + extra, held, found.workspace, found.caches, device, host)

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


class NotReplayable(Whole):
    """One node that cannot run again. What its backward pass needs stays for as long as the script may ask for that."""

    def __init__(self, node: Node, is_done: bool) -> None:
        super().__init__([node])
        self._is_done = is_done
        self.reads = () if is_done else self.inputs

    def _lets_go(self, step: Step, config: Configuration) -> bool:
        return False

    def demand(self, step: Step, graph: Graph, config: Configuration) -> Demand:
        if step.action is Action.FORWARD and self.nodes[0].outputs[0].requires_grad:
            step = replace(step, action=Action.RECORD)
        found = super().demand(step, graph, replace(config, adding=frozenset(), compiles=False))
        if self._is_done and not step.differentiates:
            return Demand()
        own_buffers = sum(each.nbytes for each in step.variables if each in graph.direct) * step.differentiates
        return found._replace(peak=found.peak + own_buffers)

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

    @functools.cached_property
    def cut(self) -> Mapping[Value, tuple[Value, Rows | None]]:
        """The inputs that are not the script's own arrays, whole."""
        return {own: source for own, source in self.inputs.items() if own is not source[0]}


def stages_in(nodes: Sequence[Node], layout: Layout | None) -> list[Stage]:
    if layout is None:
        return [Whole(nodes)]
    return [(Whole if fate is Fate.KEPT else Checkpoint)(segment) for segment, fate in segments_in(nodes, layout)]


def _copied(part: Part, config: Configuration) -> Iterator[Value]:
    """The arrays at a part's edges that are no views of the whole, each as often as it can exist at one time."""
    graph, twice = part.program.graph, 1 + config.backend.gpu
    edges = [
        *((own, *source) for own, source in part.cut.items()),
        *((own, *part.outputs[own][:2]) for own in graph.heads),
    ]
    for own, value, rows in edges:
        if value in config.offloaded:  # a card fetches the next part's too
            yield from [own] * (twice if rows else 1)
        elif rows is not None and not rows.is_view_of(value.spec):
            yield own
    if config.backend.gpu:  # the last part's results may still be on their way to the host
        yield from (own for own in graph.targets if part.outputs[own][0] in config.offloaded)
        for own, (value, _) in part.cut.items():
            yield from [own] * 2 * (value in config.offloaded and own in graph.differentiated)


class MicroBatches(Stage):
    """A few rows at a time. Each part goes forward and backward before the next begins."""

    def __init__(
        self, nodes: Sequence[Node], splits: Mapping[Node, Split], sizes: tuple[int, ...], inner: Layout | None = None
    ) -> None:
        """`inner` cuts each part into segments."""
        super().__init__(nodes)
        self.splits, self._sizes, self.inner = splits, sizes, inner
        self.parts: dict[tuple[Step, int], Part] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._sizes

    @property
    def recomputes(self) -> bool:
        return any(part.program.recomputes for part in self.parts.values())

    def size_at(self, row: int) -> int:
        """Of the part that begins there."""
        return self._sizes[bisect.bisect_left(self.starts, row)]

    @functools.cached_property
    def starts(self) -> list[int]:
        return list(itertools.accumulate((0, *self._sizes[:-1])))

    def on(self, device: str) -> Stage:
        return self if any(device_of(node) == device for node in self.nodes) else Whole([])

    def _part(self, step: Step, size: int, graph: Graph, within: Configuration) -> Part:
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
            nodes += off_views(node.on(list(map(read, node.inputs, self.splits[node].inputs)), specs, op))
            made.update(zip(node.outputs, nodes[-1].outputs))
        outputs = {}
        for value in (*step.makes, *step.heads):
            assert value.node is not None
            split = self.splits[value.node]
            rows = split.outputs[value.node.outputs.index(value)] if split.outputs else None
            outputs[made[value]] = value, rows, size / count if split.reduction == "mean" else 1.0
        targets, heads = [made[each] for each in step.makes], [made[each] for each in step.heads]
        inner = replace(graph, nodes=nodes, targets=targets, heads=heads, extras=(), streamed=frozenset())
        program = schedule(inner, stages_in(nodes, self.inner if step.heads else None), within)
        masked = (node for node in self.nodes if traits.drops_out(node.op, node.training))
        dropouts = {node.origin: self.splits[node].outputs[0] for node in masked}
        return Part(size, count, program, {value: key for key, value in cut.items()}, outputs, dropouts)

    def demand(self, step: Step, graph: Graph, config: Configuration) -> Demand:
        backend = config.backend
        cut = graph, self.nodes, tuple(map(self.splits.__getitem__, self.nodes)), self.inner, config.manner
        adding = frozenset(each for each in self.inputs if each in config.adding)
        role = backend, tuple(step.makes), tuple(step.heads), adding, frozenset(config.by_hand)
        for size in set(self._sizes):
            within = replace(config, offloaded=frozenset(), adding=adding, is_of_a_part=True, memo={})
            work_out = functools.partial(self._part, step, size, graph, within)
            self.parts[step, size] = config.recall((Part, cut, role, size), work_out)
        part, parts = self.parts[step, max(self._sizes)], [self.parts[step, size] for size in set(self._sizes)]
        found, copies = part.program.demand, sum(backend.allocated(own.nbytes) for own in _copied(part, config))
        # Joining a part converts it from MKLDNN's layout, and adding to a strided cut copies that.
        joined = [own for own, (_, rows) in part.inputs.items() if rows and own.requires_grad and step.heads]
        joining = max((backend.allocated(own.nbytes) for own in (*joined, *part.program.graph.targets)), default=0)
        stored = sum(backend.allocated(each.nbytes) for each in set(step.makes) if each not in config.offloaded)
        return Demand(
            stored + copies + max(found.peak, found.held + joining),
            0,
            max(each.program.demand.workspace for each in parts),
            {key: nbytes for each in parts for key, nbytes in each.program.demand.caches.items()},
            *self._seconds(step, parts, config),
        )

    def _seconds(self, step: Step, parts: Sequence[Part], config: Configuration) -> tuple[float, float, int]:
        """With the bytes that it moves. A card's transfers overlap with all parts but the first and the last."""
        backend, count, device = config.backend, len(self._sizes), device_of(self.nodes[0])
        gradients = (step.heads, step.variables) if step.differentiates else ((), ())
        up, down = (
            sum(each.nbytes for each in values if each in config.offloaded)
            for values in ((*step.reads, *gradients[0]), (*step.makes, *gradients[1]))
        )
        joined = sum(each.nbytes for each in (*step.makes, *gradients[1]) if each.node and each not in config.offloaded)
        work = costs.of_adding(joined, backend) + sum(
            part.program.demand.cost * self._sizes.count(part.size) * timing.unevenness(part.size, device)
            for part in parts
        )
        host = sum((part.program.demand.host + timing.HOST_PART) * self._sizes.count(part.size) for part in parts)
        moving = costs.of_moving(up + down, backend)
        if backend.gpu:
            return max(work, costs.of_moving(max(up, down), backend), host) + moving / count, host, up + down
        return work + moving, host, up + down

    def blocks(self, step: Step, graph: Graph, config: Configuration) -> collections.Counter[int]:
        found: collections.Counter[int] = collections.Counter()
        for part in (self.parts[step, size] for size in set(self._sizes)):
            own = config.recall((pooling.blocks_of, part), functools.partial(pooling.blocks_of, part.program))
            found |= own + pooling.sizes_of(_copied(part, config), config)
        return found + pooling.sizes_of(set(step.makes) - config.offloaded, config)

    def describe(self) -> str:
        shape = f"{len(self._sizes)} parts of {max(self._sizes)} of {sum(self._sizes)} rows"
        return shape + (", each recomputed" if self.recomputes else "")
