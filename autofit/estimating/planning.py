"""The plan that `autofit.Trainer` would choose within a limit, from the same planner and the graph of an estimate.

Limits: the device is taken to grant the whole limit, and the host or the disk whatever is offloaded.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, replace
from typing import Callable, Mapping

from ..execution import workspaces
from ..graph.graph import Entry, Graph
from ..graph.memory import Backend
from ..graph.nodes import inputs_of
from ..graph.rematerialization import TRIFLE
from ..internals.native import GENERATOR_BYTES
from ..options import Options
from ..planning import costs
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.program import Configuration, Program
from ..planning.request import Request
from ..planning.residents import Tenant, share_card
from ..planning.scheduling import schedule
from ..planning.strategies import Whole
from ..planning.validation import validate
from ..sizes import format_size
from ..splitting.assignment import assign_rows
from ..splitting.rewrites import simplified
from ..stepping import explanations
from ..stepping.budget import MARGIN_SHARE, Budget, Persistent
from .inputs import Inputs
from .simulation import Simulation
from .weights import Held

_BOUNDLESS = 1 << 62


@dataclass(frozen=True)
class PlanWithCost(Plan):
    strategy: str = "whole"
    slowdown: float = 1.0  # a step's time over plain Gluon's with enough memory, by the planner's model
    moved: int = 0  # to and from the host or the disk, in each step
    offloaded: int = 0  # the most that lies there at one time

    def __str__(self) -> str:
        lines = {
            "expected time": f"{self.slowdown:.1f} times plain Gluon's",
            "moved a step": format_size(self.moved),
            "offloaded": format_size(self.offloaded),
        }
        return "\n".join([super().__str__(), *(f"{label + ':':16}{text}" for label, text in lines.items())])


def _budget(limit: int, held: Mapping[str, Held], inputs: int, backend: Backend) -> Budget:
    parameters, gradients, state = map(sum, zip(Held(0, 0, 0), *held.values()))
    update = max((each.optimizer_state for each in held.values()), default=0)
    persistent = Persistent(parameters, gradients, state, 0, update, 0)
    return Budget(limit, limit, _BOUNDLESS, 0, persistent, inputs, 0, GENERATOR_BYTES, MARGIN_SHARE[backend.gpu])


def _graph(simulation: Simulation, inputs: Inputs, rows: int) -> Graph:
    step, loop = simulation.step(rows), simulation.loop
    for origin, node in enumerate(step.nodes):
        node.origin, node.compiled = origin, node.compiled and node.compiled._replace(is_static=False)
    kept = step.losses + (step.outputs if loop.keep_outputs or not loop.training else [])
    entries = {value: Entry((0,), axis) for value, axis in zip(step.inputs, inputs.axes)}
    direct = {value for value in inputs_of(step.nodes) if value.requires_grad}
    heads = step.losses if loop.training else []
    return Graph(step.nodes, list(dict.fromkeys(kept)), heads, (), entries, direct)


def _strategy(program: Program) -> str:
    is_parted = any(stage.sizes for stage in program.stages)
    if program.is_layer_by_layer:
        return "layer by layer"
    return " and ".join(["micro-batches"] * is_parted + ["checkpoints"] * program.recomputes) or "whole"


def _on_a_crowded_card(
    graph: Graph, held: Mapping[str, Held], budget: Budget, request_for: Callable[[int], Request]
) -> tuple[Program, Budget, int]:
    """With the budget that is left, and the bytes that an update moves."""
    leaves = collections.defaultdict(set)
    for value in inputs_of(graph.nodes):
        leaves[value.name].add(value)
    large = {name: each for name, each in held.items() if each.parameters > TRIFLE}
    trains = bool(graph.heads)
    units = [(name, Held(each.parameters, each.gradients * trains, 0)) for name, each in large.items()]
    units += [("", Held(0, 0, each.optimizer_state)) for each in large.values() if each.optimizer_state]
    tenants = [
        Tenant(
            sum(each), sum(each) * bool(each.gradients or not name), frozenset(leaves[name] if name else ()), not name
        )
        for name, each in units
    ]
    spare = budget._replace(total=budget.total + sum(map(sum, large.values()))).room
    sharing = share_card(graph, tenants, max(1, spare), 0, request_for)
    here = [*(each for name, each in held.items() if name not in large), *(units[at][1] for at in sharing.staying)]
    parameters, gradients, state = map(sum, zip(Held(0, 0, 0), *here))
    persistent = budget.persistent._replace(parameters=parameters, gradients=gradients, optimizer=state)
    moved = sum(2 * each.updated for at, each in enumerate(tenants) if at not in sharing.staying)
    return sharing.program, budget._replace(persistent=persistent), moved


def plan_within(
    limit: int, rows: int, simulation: Simulation, inputs: Inputs, held: Mapping[str, Held]
) -> PlanWithCost:
    backend, is_asked = simulation.backend, simulation.loop.recompute
    budget = _budget(limit, held, backend.allocated(inputs.nbytes(rows)), backend)
    usage = simulation.usage(rows)
    sharing_a_workspace = usage.peak - usage.workspace + usage.workspace // simulation.copies
    for need in () if is_asked else (usage.peak, sharing_a_workspace):
        if need <= budget.room:
            return PlanWithCost((rows,), False, budget.taken + need, limit, "the whole batch fits")

    graph = simplified(traced := _graph(simulation, inputs, rows))

    def request_for(room: int) -> Request:
        return Request(Configuration(workspaces.confined(backend, room)), room, recompute=is_asked or "auto")

    program, moved = Planner(graph, assign_rows(graph), request_for(budget.room)).choose(), 0
    excess, persistent = program.need - budget.free, budget.persistent
    if excess > 0 and backend.gpu:
        program, budget, moved = _on_a_crowded_card(traced, held, budget, request_for)
    elif excess > 0 and max(excess, persistent.update - budget.room) < persistent.optimizer:
        budget, moved = budget._replace(persistent=persistent._replace(optimizer=0)), 2 * persistent.optimizer
        program = Planner(graph, assign_rows(graph), request_for(budget.room)).choose()
    away = persistent.total - budget.persistent.total
    if program.need > budget.free:
        raise explanations.nothing_fits(program, budget, rows, explanations.other_remedy(Options(splits=True), graph))
    validate(program, budget.free)

    whole = schedule(graph, [Whole(graph.nodes)], replace(program.config, offloaded=frozenset())).need
    reason = explanations.reason(program, whole, budget, False, is_asked, False, False)
    return PlanWithCost(
        explanations.sizes_of(program, rows, [rows]),
        program.recomputes,
        budget.taken + program.need,
        limit,
        reason + (explanations.residence(away) if backend.gpu else "; the optimizer's state is offloaded" * bool(away)),
        stages=tuple(explanations.stages_of(program)),
        largest_whole=explanations.largest_whole(program),
        strategy=_strategy(program),
        slowdown=(costs.of_program(program) + costs.of_moving(moved // (1 + backend.gpu), backend))
        / costs.of_plain_gluon(graph, backend),
        moved=program.demand.moved + moved,
        offloaded=program.spilled + away,
    )
