"""The plan that `autofit.Trainer` would choose within a limit, from the same planner and the graph of an estimate."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import Mapping

from ..graph.graph import Entry, Graph
from ..graph.nodes import inputs_of
from ..graph.rematerialization import TRIFLE
from ..internals.native import GENERATOR_BYTES
from ..options import Options
from ..planning.plan import Plan
from ..planning.program import Configuration
from ..planning.request import Request
from ..planning.residents import Tenant
from ..planning.validation import validate
from ..stepping import explanations
from ..stepping.budget import BOUNDLESS, MARGIN_SHARE, Budget, Persistent
from ..stepping.outlook import Outlook
from .graph import StepGraph
from .inputs import Inputs
from .simulation import Simulation
from .weights import Held


def _on_a_card(step: StepGraph) -> StepGraph:
    """A net may be traced on the CPU for a card, and an operator's time follows the device of its result."""
    leaves = {value: replace(value) for value in (*step.inputs, *inputs_of(step.nodes))}
    for node in step.nodes:
        node.inputs = tuple(leaves.get(value, value) for value in node.inputs)
    for value in (*leaves.values(), *step.made()):
        value.spec = value.spec._replace(device="gpu(0)")
    inputs, outputs, losses = ([leaves.get(v, v) for v in each] for each in (step.inputs, step.outputs, step.losses))
    return step._replace(inputs=inputs, outputs=outputs, losses=losses)


def _graph(simulation: Simulation, inputs: Inputs, rows: int) -> Graph:
    step, loop = simulation.step(rows), simulation.loop
    step = _on_a_card(step) if simulation.backend.gpu else step
    for origin, node in enumerate(step.nodes):
        node.origin, node.compiled = origin, node.compiled and node.compiled._replace(is_static=False)
    kept = step.losses + (step.outputs if loop.keep_outputs or not loop.training else [])
    entries = {value: Entry((0,), axis) for value, axis in zip(step.inputs, inputs.axes)}
    direct = {value for value in inputs_of(step.nodes) if value.requires_grad}
    heads = step.losses if loop.training else []
    return Graph(step.nodes, list(dict.fromkeys(kept)), heads, (), entries, direct)


def _tenants(graph: Graph, held: Mapping[str, Held], is_a_card: bool) -> tuple[list[Tenant], Persistent]:
    """What can leave the device, and what cannot."""
    leaves = collections.defaultdict(set)
    for value in inputs_of(graph.nodes):
        leaves[value.name].add(value)
    weights, states, fixed = [], [], [Held(0, 0, 0)]
    for name, each in held.items():
        moves = is_a_card and each.parameters > TRIFLE
        if moves:
            nbytes = each.parameters + each.gradients * bool(graph.heads)
            weights.append(Tenant(nbytes, nbytes * (nbytes > each.parameters), frozenset(leaves[name])))
        else:
            fixed.append(Held(each.parameters, each.gradients, each.optimizer_state * is_a_card))
        if each.optimizer_state and (moves or not is_a_card):
            states.append(Tenant(each.optimizer_state, each.optimizer_state, is_state=True))
    parameters, gradients, state = map(sum, zip(*fixed))
    update = max((each.optimizer_state for each in held.values()), default=0)
    return weights + states, Persistent(parameters, gradients, state, 0, update, 0)


def plan_within(limit: int, rows: int, simulation: Simulation, inputs: Inputs, held: Mapping[str, Held]) -> Plan:
    backend, graph, usage = simulation.backend, _graph(simulation, inputs, rows), simulation.usage(rows)
    tenants, persistent = _tenants(graph, held, backend.gpu)
    batch = backend.allocated(inputs.nbytes(rows))
    budget = Budget(limit, limit, BOUNDLESS, 0, persistent, batch, 0, GENERATOR_BYTES, MARGIN_SHARE[backend.gpu])
    request = Request(Configuration(backend), 0, recompute=simulation.loop.recompute or "auto")
    sharing_a_workspace = usage.peak - usage.workspace + usage.workspace // simulation.copies
    for need in usage.peak, sharing_a_workspace:
        outlook = Outlook(graph, backend, request, budget, tenants, need)
        if (plan := outlook.untouched(limit, rows)) is not None:
            return plan
    if not outlook.works(found := outlook.solve(limit)):
        remedy = explanations.other_remedy(Options(splits=True), graph)
        raise explanations.nothing_fits(outlook.least(limit, found.program.need), budget, rows, remedy)
    validate(found.program, found.budget.free)
    return outlook.describe(found, rows)
