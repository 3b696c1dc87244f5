"""Puts stages in order, and adds up what that takes.

A stage goes forward early only if a later one needs its values for a gradient. The last needs none, so a loss that is a
sum over rows takes one pass. So does a sum that is then scaled, as by a count: see `_scaled_sums`.
"""

from __future__ import annotations

import collections
from dataclasses import replace
from functools import cached_property
from typing import AbstractSet, Any, Hashable, Iterable, Iterator, NamedTuple, Sequence

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.operators import record_of
from . import costs
from .program import Action, Configuration, Demand, Program, Stage, Step

_MASK_BITS = 32  # a kept mask has one bit for each float


def _is_affine(nodes: Sequence[Node], unknown: AbstractSet[Value]) -> bool:
    unknown = set(unknown)
    for node in nodes:
        flags = [value in unknown for value in node.inputs]
        if any(flags):
            if not record_of(node.op).is_affine(flags):
                return False
            unknown.update(node.outputs)
    return True


def _needed_by(stages: Sequence[Stage], wanted: Sequence[Stage], but: AbstractSet[Value] = frozenset()) -> set[Stage]:
    """The stages whose outputs those read, however indirectly."""
    values, found = {value for stage in wanted for value in stage.reads if value not in but}, set()
    for stage in reversed(stages):
        if not values.isdisjoint(stage.outputs):
            found.add(stage)
            values.update(stage.reads)
    return found


def _scaled_sums(stages: Sequence[Stage], differentiated: Sequence[Stage], graph: Graph) -> list[Value]:
    """Outputs of split stages in which the last stage is affine. Their gradient is known before their values are."""
    if not differentiated or not (tail := differentiated[-1]).holds or not graph.unrepeatable.isdisjoint(tail.nodes):
        return []
    read = {value.node: None for value in tail.reads}
    others = _needed_by(stages, differentiated[:-1])
    others |= _needed_by(stages, [stage for stage in stages if any(node in read for node in stage.nodes)])
    nodes = {
        node
        for stage in differentiated
        if stage.sizes and not (stage.goes_forward_first or stage in others)
        for node in stage.nodes
    }
    sums = [value for value in tail.reads if value.node in nodes]
    is_repeatable = not any(traits.is_random(node.op, node.training) for node in tail.nodes)
    return sums if is_repeatable and _is_affine(tail.nodes, set(sums)) else []


def _steps(graph: Graph, stages: Sequence[Stage]) -> list[Step]:
    crossing = {value for stage in stages for value in stage.inputs}
    variables = {}
    for stage in stages:
        flowing = {value for node in stage.nodes for value in graph.flowing.get(node, ())}
        variables[stage] = [value for value in stage.inputs if value in flowing]
    arriving = {head for head in graph.heads if head in graph.differentiated}.union(*variables.values())
    wanted = crossing.union(graph.targets, graph.extras)
    heads = {stage: [value for value in stage.outputs if value in arriving] for stage in stages}
    differentiated = [stage for stage in stages if heads[stage]]
    ran: set[Stage] = set()

    def step(stage: Stage, action: Action, but: Sequence[Value] = ()) -> Step:
        is_first = stage not in ran
        makes = [value for value in stage.outputs if is_first and value in wanted]
        ran.add(stage)
        if action is Action.FORWARD:
            return Step(stage, action, makes, is_first=is_first)
        own = [value for value in variables[stage] if value not in but]
        return Step(stage, action, makes, heads[stage], own, is_first=is_first)

    sums = _scaled_sums(stages, differentiated, graph)
    early = _needed_by(stages, differentiated, but=set(sums)).union(
        stage for stage in differentiated if stage.goes_forward_first
    )
    held = {stage for stage in early if stage.holds and heads[stage]}
    steps = [step(stage, Action.RECORD if stage in held else Action.FORWARD) for stage in stages if stage in early]
    if sums:
        tail, producers = differentiated.pop(), {value.node for value in sums}
        steps.append(Step(tail, Action.REPLAY, (), heads[tail], [v for v in sums if v in arriving], zeros=sums))
        summed = [stage for stage in differentiated if not producers.isdisjoint(stage.nodes)]
        steps += [step(stage, Action.REPLAY) for stage in summed]
        last = step(tail, Action.REPLAY, but=sums)
        steps.append(last if last.variables else replace(last, action=Action.FORWARD, heads=()))
        differentiated = [stage for stage in differentiated if stage not in summed]
    recordings = {each.stage: each for each in steps if each.action is Action.RECORD}
    for stage in reversed(differentiated):
        steps.append(step(stage, Action.BACKWARD if stage in held else Action.REPLAY))
        steps[-1].recorded_by = recordings.get(stage)
    late = [stage for stage in stages if stage not in ran]
    asked = {*graph.targets, *graph.extras}
    late_wanted = [
        stage
        for stage in late
        if not asked.isdisjoint(stage.outputs) or any(node.origin in graph.effects for node in stage.nodes)
    ]
    needed = _needed_by(stages, late_wanted).union(late_wanted)
    return steps + [step(stage, Action.FORWARD) for stage in late if stage in needed]


def _mark_last_uses(graph: Graph, steps: Sequence[Step]) -> None:
    seen: set[Value] = {*graph.targets, *graph.extras}
    ran: set[Stage] = set()
    for step in reversed(steps):
        # A held stage saves what it reads and makes.
        saved = [*step.stage.reads, *step.heads] if step.action is Action.BACKWARD else []
        step.makes = [value for value in step.makes if value in seen]
        step.releases = [value for value in dict.fromkeys((*step.reads, *saved)) if value not in seen and value.node]
        seen.update(step.releases)
        if step.action is not Action.BACKWARD:
            step.is_last = step.stage not in ran
            ran.add(step.stage)


def _wanted_next(step: Step, following: Step, graph: Graph, config: Configuration) -> list[Value]:
    """What is offloaded, and may be on the device before the following step begins. Beside parts, that is weights."""
    is_whole = not (step.stage.sizes or following.stage.sizes)
    return [v for v in following.reads_whole if v in config.offloaded and (is_whole or v in graph.fetched_weights)]


def _parted(steps: Sequence[Step]) -> set[Node]:
    return {node for step in steps if step.stage.sizes for node in step.stage.nodes}


def _sent(step: Step, graph: Graph, config: Configuration, parted: AbstractSet[Node]) -> list[Value]:
    """The values whose gradients a step sends to the host, if it runs whole and has weights that are away."""
    if step.stage.sizes or not step.differentiates or graph.away.isdisjoint(step.variables):
        return []
    return [value for value in step.variables if is_spilled(value, config, parted) and value not in graph.direct]


def _mark_transfers(graph: Graph, steps: Sequence[Step], config: Configuration, fetching: AbstractSet[int]) -> None:
    """An offloaded value stays on the device while steps go on reading it whole. Those in `fetching` bring the rest."""
    parted = _parted(steps) if fetching else set()
    for at, (step, following) in enumerate(zip(steps, steps[1:]) if config.offloaded else ()):
        wanted = _wanted_next(step, following, graph, config)
        own = {*(() if step.stage.sizes else step.makes), *step.reads_whole}
        step.hands_on = [
            each for each in wanted if (each in own or at in fetching) and (each in own or each not in step.makes)
        ]
        if not (step.stage.sizes or following.stage.sizes):
            leaving = {each for each in step.makes if each in config.offloaded}
            step.downloads_go_on = config.backend.gpu and not step.differentiates and leaving.issubset(wanted)
            if at in fetching and not leaving and (sent := _sent(step, graph, config, parted)):
                step.downloads_go_on, following.lingering = True, sent


def gradient_bytes(leaf: Value, graph: Graph) -> int:
    """A sparse gradient has only the rows that were looked up, each with its index."""
    return min(leaf.nbytes, sum(traits.gradient_bytes(node, at) for node, at in graph.readers.get(leaf, ())))


def is_spilled(gradient_of: Value, config: Configuration, parted: AbstractSet[Node]) -> bool:
    """Whether a gradient is offloaded with its value. A stage that runs whole needs it whole at once anyway."""
    return gradient_of in config.offloaded and (gradient_of.node is None or gradient_of.node in parted)


def _steps_on(device: str, graph: Graph, steps: Sequence[Step]) -> list[Step]:
    shares = {stage: stage.on(device) for stage in {step.stage for step in steps}}
    return [step if (share := shares[step.stage]) is step.stage else step.on(device, share, graph) for step in steps]


class Charge(NamedTuple):
    """What one step of a program takes."""

    step: Step
    peak: int  # of all arrays
    stored: int  # of those, what other steps have left
    seconds: float


class Draft:
    """A program whose need is worked out only as far as a question about it calls for.

    The memory model is what takes time, and most plans that are tried do not fit. What is stored between the steps
    often shows that, and otherwise one of the largest steps does.
    """

    def __init__(
        self, graph: Graph, stages: Sequence[Stage], config: Configuration, fetching: AbstractSet[int] = frozenset()
    ) -> None:
        """`fetching` numbers the steps during which a card fetches what the next one reads."""
        self._graph, self._stages, self.steps = graph, stages, _steps(graph, stages)
        _mark_last_uses(graph, self.steps)
        _mark_transfers(graph, self.steps, config, fetching)
        self._fetching = fetching
        self._uses: collections.Counter[Value] = collections.Counter()
        for step in self.steps:
            for value in step.variables if step.differentiates else ():
                self._uses[value] += len(step.stage.sizes or "1")
        adding = {value for value, count in self._uses.items() if count > 1 and value in graph.direct}
        has_blocks = config.has_blocked_layouts or (config.backend.mkldnn and graph.may_have_blocked_layouts)
        self._config = replace(config, adding=adding.union(config.adding), has_blocked_layouts=has_blocks)
        self._ledger = _ledger(graph, self.steps, self._config, self._uses)
        self._demands: dict[Step, Demand] = {}
        self.floor, self._floors = 0, self._rising_floors()  # it needs at least this

    @property
    def stored(self) -> int:
        """The most that lies between the steps, which no size of parts changes."""
        return max(self._ledger.stored, default=0) if len(self._graph.busy_devices) == 1 else 0

    def _demand(self, step: Step) -> Demand:
        if step not in self._demands:
            self._demands[step] = step.stage.demand(step, self._graph, self._config)
        return self._demands[step]

    def _rising_floors(self) -> Iterator[int]:
        """The last is the need. The ledger is of all devices together, so it is no floor for the fullest of several."""
        steps, ledger = self.steps, self._ledger
        if len(self._graph.busy_devices) == 1:
            demands = [step.stage.least_demand(step, self._graph, self._config) for step in steps]
            yield _add_up(steps, demands, ledger, self._config).need
            waiting, count = sorted(range(len(steps)), key=lambda at: -ledger.stored[at] - _bulk(steps[at])), 1
            while len(waiting) > count:
                for at in waiting[:count]:
                    demands[at] = self._demand(steps[at])
                yield _add_up(steps, demands, ledger, self._config).need
                waiting, count = waiting[count:], 2 * count
        yield self.program.need

    def refine(self) -> bool:
        """False if the floor is the need already."""
        floor = next(self._floors, None)
        self.floor = self.floor if floor is None else floor
        return floor is not None

    def fits(self, room: int) -> bool:
        while self.floor <= room and self.refine():
            pass
        return self.floor <= room

    @cached_property
    def program(self) -> Program:
        graph, config = self._graph, self._config
        demand = _add_up(self.steps, list(map(self._demand, self.steps)), self._ledger, config)
        if len(graph.busy_devices) > 1:
            fullest = max(map(self._demand_on, graph.busy_devices), key=lambda each: each.need)
            demand = fullest._replace(cost=demand.cost, host=demand.host, moved=demand.moved)
        return Program(graph, self._stages, self.steps, config, demand, self._ledger.spilled, self._fetching)

    def spare_and_own(self, room: int) -> list[tuple[int, int]]:
        """For each step, the bytes of the room that it leaves, and those that it takes beside what is stored."""
        demands, program = list(map(self._demand, self.steps)), self.program
        for_arrays = room - (program.need - program.demand.peak)
        return [(for_arrays - peak, own.peak) for peak, own in zip(_peaks(self.steps, demands, self._ledger), demands)]

    def charges(self) -> list[Charge]:
        demands, backend = list(map(self._demand, self.steps)), self._config.backend
        peaks, seconds = _peaks(self.steps, demands, self._ledger), _with_transfers(self.steps, demands, self._config)
        return [
            Charge(step, peak, peak - own.peak, costs.together(device, own.host, backend))
            for step, own, peak, (device, _) in zip(self.steps, demands, peaks, seconds)
        ]

    def fetching_ahead(self, room: int) -> Draft:
        """The same, but where there is room a step fetches what the next one reads, and does not wait for downloads."""
        graph, config, steps, fetching = self._graph, self._config, self.steps, set()
        spares, parted = [spare for spare, _ in self.spare_and_own(room)], _parted(steps)
        for at, (step, following) in enumerate(zip(steps, steps[1:])):
            wanted = [value for value in _wanted_next(step, following, graph, config) if value not in step.hands_on]
            coming, going = (
                sum(config.backend.allocated(v.nbytes) for v in each)
                for each in (wanted, _sent(step, graph, config, parted))
            )
            if coming + going > 0 and coming <= spares[at] and going <= spares[at + 1]:
                fetching.add(at)
                spares[at + 1] -= going
        return Draft(self._graph, self._stages, self._config, fetching) if fetching else self

    def _demand_on(self, device: str) -> Demand:
        graph, config, steps = self._graph, self._config, _steps_on(device, self._graph, self.steps)
        demands = [step.stage.demand(step, graph, config) for step in steps]
        return _add_up(steps, demands, _ledger(graph, steps, config, self._uses), config)


def leanest(drafts: Sequence[Draft]) -> Draft:
    while (lowest := min(drafts, key=lambda draft: draft.floor)).refine():
        pass
    return lowest


def _bulk(step: Step) -> int:
    """A guess at its peak, which decides only the order of the questions."""
    sizes = [value.nbytes for value in step.stage.outputs]
    saved = 0 if step.action is Action.FORWARD else sum(sizes) + 2 * max(sizes, default=0)
    return (saved + 2 * max(sizes, default=0)) // len(step.stage.sizes or "1")


def schedule(graph: Graph, stages: Sequence[Stage], config: Configuration) -> Program:
    return Draft(graph, stages, config).program


def rescheduled(program: Program, **changes: Any) -> Program:
    """The same stages, with those changes to the configuration."""
    return Draft(program.graph, program.stages, replace(program.config, **changes), program.fetching).program


def charges_of(program: Program) -> list[Charge]:
    return Draft(program.graph, program.stages, program.config, program.fetching).charges()


class _Ledger(NamedTuple):
    """The bytes of whole values and gradients, and of masks."""

    stored: Sequence[int]  # on the device, during each step
    left: int  # after the last
    spilled: int  # the most that is offloaded at one time


def _ledger(graph: Graph, steps: Sequence[Step], config: Configuration, uses: collections.Counter[Value]) -> _Ledger:
    size = config.backend.allocated
    parted = _parted(steps)
    repeated = {node for step in steps if not step.is_last for node in step.stage.nodes}
    live = sum(
        size(node.inputs[0].nbytes // _MASK_BITS)
        for node in graph.dropouts
        if node in repeated or node.origin in graph.lasting
    )
    sparse = [n for each in uses if each in graph.direct and (n := gradient_bytes(each, graph)) < each.nbytes]
    live += sum(sparse) + max(sparse, default=0)  # their running sums, and the next of one
    live += 0 if config.is_of_a_part else sum(map(size, config.beside_buffers()))
    away = spilled = 0
    during = []
    stored: set[Value] = set()
    gradients: dict[Value, int] = {}
    for step in steps:
        passing = sum(size(value.nbytes) for value in (*step.fetches_ahead, *step.lingering))
        for value in step.variables if step.differentiates else ():
            if value in graph.direct:
                continue
            # Sums of several half-precision gradients are made in float32.
            nbytes = size(value.nbytes * (2 if value.spec.dtype.itemsize == 2 and uses[value] > 1 else 1))
            is_new, is_away = value not in gradients, is_spilled(value, config, parted)
            passing += nbytes * (not step.stage.sizes and (is_away or not is_new))
            if is_new:
                gradients[value] = nbytes
                live, away = live + nbytes * (not is_away), away + nbytes * (is_away and value not in graph.away)
        ones = [head for head in step.heads if head not in gradients] if step.differentiates else []
        passing += sum(size(head.nbytes) for head in ones if not step.stage.sizes)
        during.append(live + passing)
        made = sum(size(value.nbytes) for value in step.makes if value in config.offloaded)
        live += sum(size(value.nbytes) for value in step.makes) - made
        away += made
        spilled = max(spilled, away)
        stored.update(step.makes)
        for value in stored.intersection(step.releases):
            is_away = value in config.offloaded
            live, away = live - size(value.nbytes) * (not is_away), away - size(value.nbytes) * is_away
        for value in step.heads if step.differentiates and not step.zeros else ():
            nbytes, is_away = gradients.pop(value, 0), is_spilled(value, config, parted)
            live, away = live - nbytes * (not is_away), away - nbytes * is_away
    return _Ledger(during, live, spilled)


def _peaks(steps: Sequence[Step], demands: Sequence[Demand], ledger: _Ledger) -> Iterator[int]:
    """The bytes of arrays during each step, and at last those that are left."""
    live = 0
    held: dict[Stage, int] = {}
    for step, found, stored in zip(steps, demands, ledger.stored):
        yield stored + live + found.peak
        live += found.held - (held.get(step.stage, 0) if step.differentiates else 0)
        held[step.stage] = found.held
    yield ledger.left + live


def _with_transfers(
    steps: Sequence[Step], demands: Sequence[Demand], config: Configuration
) -> Iterator[tuple[float, int]]:
    """For each step, the device's seconds and the bytes that are moved. A step in parts has counted its own."""
    leaving = 0
    at_hand: Sequence[Value] = ()

    def away(values: Iterable[Value]) -> int:
        return sum(value.nbytes for value in values if value in config.offloaded)

    for step, found in zip(steps, demands):
        fetched = ahead = sent = 0
        if config.offloaded and not step.stage.sizes:
            fetched, ahead = away(value for value in step.reads if value not in at_hand), away(step.fetches_ahead)
            sent = away(step.makes)
            sent += away(value for value in step.variables if value.node is None and step.differentiates)
        seconds = costs.of_moving(fetched + sent * (not step.downloads_go_on), config.backend)
        seconds += max(found.cost, costs.of_moving(max(ahead, leaving), config.backend))
        yield seconds, found.moved + fetched + ahead + sent
        leaving, at_hand = sent * step.downloads_go_on, step.hands_on


def _add_up(steps: Sequence[Step], demands: Sequence[Demand], ledger: _Ledger, config: Configuration) -> Demand:
    *peaks, left = _peaks(steps, demands, ledger)
    caches: dict[Hashable, int] = {}
    for found in demands:
        for key, nbytes in found.caches.items():
            caches[key] = max(nbytes, caches.get(key, 0))
    workspace, host = max((each.workspace for each in demands), default=0), sum(each.host for each in demands)
    transfers = list(_with_transfers(steps, demands, config))
    seconds, moved = sum(each[0] for each in transfers), sum(each[1] for each in transfers)
    return Demand(max([0, *peaks]), left, workspace, caches, seconds, host, moved)
