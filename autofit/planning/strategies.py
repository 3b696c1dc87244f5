"""The ways to run a stage whole. Each gives what it takes."""

from __future__ import annotations

import collections
import math
from dataclasses import replace
from typing import Sequence

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.memory import Footprint, footprint
from ..graph.memory.allocation import BULK
from ..graph.nodes import Compiled, Node, Value
from . import costs, pooling, timing
from .checkpoints import segments_in
from .cuts import Fate, Layout
from .program import MOST_ELEMENTS, Action, Configuration, Demand, Stage, Step
from .scheduling import gradient_bytes
from .segments import segments_of

IMPOSSIBLE = 1 << 60  # the need of a step with an array that MXNet cannot index


def is_impossible(need: int) -> bool:
    return need > IMPOSSIBLE // 2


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


def stages_in(nodes: Sequence[Node], layout: Layout | None) -> list[Stage]:
    if layout is None:
        return [Whole(nodes)]
    return [(Whole if fate is Fate.KEPT else Checkpoint)(segment) for segment, fate in segments_in(nodes, layout)]
