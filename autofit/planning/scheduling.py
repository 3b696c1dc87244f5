"""Puts stages in order, and adds up what that takes.

A stage goes forward early only if a later one needs its values for a gradient. The last needs none, so a loss that is a
sum over rows takes one pass. So does a sum that is then scaled, as by a count: see `_scaled_sums`.
"""

from __future__ import annotations

import collections
import re
from dataclasses import replace
from typing import AbstractSet, Hashable, Sequence

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from . import costs
from .program import Action, Demand, Program, Setting, Stage, Step

_LINEAR = re.compile(
    r"(elemwise|broadcast)_(add|sub)|_(plus|r?minus|mul|div)_scalar|add_n|negative|sum|mean|Concat|stack|Reshape|"
    r"Flatten|expand_dims|squeeze|_copy|_copyto|Cast|amp_(multi)?cast|slice|slice_axis|broadcast_(to|axis)|transpose"
)
_MASK_BITS = 32  # a kept mask has one bit for each float


def _is_affine(nodes: Sequence[Node], unknown: AbstractSet[Value]) -> bool:
    unknown = set(unknown)
    for node in nodes:
        flags = [value in unknown for value in node.inputs]
        if any(flags):
            kind = node.op.name.replace("elemwise_", "broadcast_")
            scales = (kind == "broadcast_mul" and not all(flags)) or (kind == "broadcast_div" and not flags[1])
            if not (scales or _LINEAR.fullmatch(node.op.name)):
                return False
            unknown.update(node.outputs)
    return True


def _needed_by(stages: Sequence[Stage], wanted: Sequence[Stage], but: AbstractSet[Value] = frozenset()) -> set[Stage]:
    """The stages whose outputs those read, however indirectly."""
    values, found = {value for stage in wanted for value in stage.reads if value not in but}, set()
    for stage in reversed(stages):
        if any(value in values for node in stage.nodes for value in node.outputs):
            found.add(stage)
            values.update(stage.reads)
    return found


def _scaled_sums(stages: Sequence[Stage], differentiated: Sequence[Stage], graph: Graph) -> list[Value]:
    """Outputs of split stages in which the last stage is affine. Their gradient is known before their values are."""
    if not differentiated or not (tail := differentiated[-1]).holds or any(map(graph.runs_once, tail.nodes)):
        return []
    read = {value.node: None for value in tail.reads}
    others = _needed_by(stages, differentiated[:-1])
    others |= _needed_by(stages, [stage for stage in stages if any(node in read for node in stage.nodes)])
    nodes = {node for stage in differentiated if stage.sizes and stage not in others for node in stage.nodes}
    sums = [value for value in tail.reads if value.node in nodes]
    is_repeatable = not any(traits.is_random(node.op, node.training) for node in tail.nodes)
    return sums if is_repeatable and _is_affine(tail.nodes, set(sums)) else []


def _steps(graph: Graph, stages: Sequence[Stage]) -> list[Step]:
    crossing = {value for stage in stages for value in stage.inputs}
    arriving = {*graph.heads}
    for stage in stages:
        inside = set(stage.nodes)
        for node in stage.nodes:
            if not graph.differentiated.isdisjoint(node.outputs):
                arriving.update(
                    each for at in traits.flowing_inputs(node) if (each := node.inputs[at]).node not in inside
                )
    arriving &= graph.differentiated
    wanted = crossing.union(graph.targets, graph.extras)
    outputs = {stage: [value for node in stage.nodes for value in node.outputs] for stage in stages}
    heads = {stage: [value for value in outputs[stage] if value in arriving] for stage in stages}
    differentiated = [stage for stage in stages if heads[stage]]
    ran: set[Stage] = set()

    def step(stage: Stage, action: Action, but: Sequence[Value] = ()) -> Step:
        is_first = stage not in ran
        makes = [value for value in outputs[stage] if is_first and value in wanted]
        ran.add(stage)
        if action is Action.FORWARD:
            return Step(stage, action, makes, is_first=is_first)
        flowing = {
            node.inputs[at]
            for node in stage.nodes
            if not graph.differentiated.isdisjoint(node.outputs)
            for at in traits.flowing_inputs(node)
        }
        variables = [value for value in stage.inputs if value in flowing and value not in but]
        return Step(stage, action, makes, heads[stage], variables, is_first=is_first)

    sums = _scaled_sums(stages, differentiated, graph)
    early = _needed_by(stages, differentiated, but=set(sums))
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
    steps += [step(stage, Action.BACKWARD if stage in held else Action.REPLAY) for stage in reversed(differentiated)]
    late = [stage for stage in stages if stage not in ran]
    asked = {*graph.targets, *graph.extras}
    late_wanted = [
        stage
        for stage in late
        if not asked.isdisjoint(outputs[stage]) or any(node.origin in graph.effects for node in stage.nodes)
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


def _mark_fetches(steps: Sequence[Step], setting: Setting) -> None:
    """A card copies the next checkpoint back while it works on this one."""
    for step, following in zip(steps, steps[1:]) if setting.backend.gpu else ():
        if step.differentiates and not step.stage.sizes and not following.stage.sizes:
            step.fetches_ahead = [
                each for each in following.reads if each in setting.offloaded and each not in step.makes
            ]


def gradient_bytes(leaf: Value, graph: Graph) -> int:
    """A sparse gradient has only the rows that were looked up, each with its index."""
    readers = [node for node, _ in graph.readers.get(leaf, ())]
    if not all(node.op.name.endswith("Embedding") and node.op.get("sparse_grad") for node in readers):
        return leaf.nbytes
    return min(leaf.nbytes, sum(node.outputs[0].nbytes + 2 * node.inputs[0].nbytes for node in readers))


def is_spilled(gradient_of: Value, setting: Setting, parted: AbstractSet[Node]) -> bool:
    """Whether a gradient is offloaded with its value. A stage that runs whole needs it whole at once anyway."""
    return gradient_of in setting.offloaded and gradient_of.node in parted


def _steps_on(device: str, graph: Graph, steps: Sequence[Step]) -> list[Step]:
    shares = {stage: stage.on(device) for stage in {step.stage for step in steps}}
    return [step if (share := shares[step.stage]) is step.stage else step.on(device, share, graph) for step in steps]


def schedule(graph: Graph, stages: Sequence[Stage], setting: Setting) -> Program:
    steps = _steps(graph, stages)
    _mark_last_uses(graph, steps)
    _mark_fetches(steps, setting)
    uses: collections.Counter[Value] = collections.Counter()
    for step in steps:
        if step.differentiates:
            uses.update(dict.fromkeys(step.variables, len(step.stage.sizes or "1")))
    adding = {value for value, count in uses.items() if count > 1 and value in graph.direct}
    setting = replace(setting, adding=adding.union(setting.adding))
    demand, spilled = _add_up(graph, steps, setting, uses)
    if len(graph.busy_devices) > 1:
        shares = (_add_up(graph, _steps_on(each, graph, steps), setting, uses)[0] for each in graph.busy_devices)
        fullest = max(shares, key=lambda each: each.peak + each.workspace + each.cached)
        demand = fullest._replace(cost=demand.cost, moved=demand.moved)
    return Program(graph, stages, steps, setting, demand, spilled)


def rescheduled(program: Program, by_hand: AbstractSet[int | None]) -> Program:
    """The same stages, once the check has said what is summed by hand."""
    again = schedule(program.graph, program.stages, replace(program.setting, by_hand=by_hand))
    return replace(again, is_layer_by_layer=program.is_layer_by_layer, splits_batchnorm=program.splits_batchnorm)


def _add_up(
    graph: Graph, steps: Sequence[Step], setting: Setting, uses: collections.Counter[Value]
) -> tuple[Demand, int]:
    backend, size = setting.backend, setting.backend.allocated
    parted = {node for step in steps if step.stage.sizes for node in step.stage.nodes}
    repeated = {node for step in steps if not step.is_last for node in step.stage.nodes}
    live = sum(
        size(node.inputs[0].nbytes // _MASK_BITS)
        for node in graph.nodes
        if traits.drops_out(node.op, node.training) and (node in repeated or node.origin in graph.lasting)
    )
    sparse = [n for each in uses if each in graph.direct and (n := gradient_bytes(each, graph)) < each.nbytes]
    live += sum(sparse) + max(sparse, default=0)  # their running sums, and the next of one
    peak = workspace = moved = away = spilled = 0
    cost = 0.0
    stored: set[Value] = set()
    held: dict[Stage, int] = {}
    caches: dict[Hashable, int] = {}
    gradients: dict[Value, int] = {}
    for step in steps:
        found = step.stage.demand(step, graph, setting)
        passing = sum(size(value.nbytes) for value in step.fetches_ahead)
        for value in step.variables if step.differentiates else ():
            if value in graph.direct:
                continue
            # Sums of several half-precision gradients are made in float32.
            nbytes = size(value.nbytes * (2 if value.spec.dtype.itemsize == 2 and uses[value] > 1 else 1))
            is_new, is_away = value not in gradients, is_spilled(value, setting, parted)
            passing += nbytes * (not step.stage.sizes and (is_away or not is_new))
            if is_new:
                gradients[value] = nbytes
                live, away = live + nbytes * (not is_away), away + nbytes * is_away
        ones = [head for head in step.heads if head not in gradients] if step.differentiates else []
        passing += sum(size(head.nbytes) for head in ones if not step.stage.sizes)
        peak = max(peak, live + passing + found.peak)
        made = sum(size(value.nbytes) for value in step.makes if value in setting.offloaded)
        live += sum(size(value.nbytes) for value in step.makes) - made + found.held
        away += made
        spilled = max(spilled, away)
        stored.update(step.makes)
        if step.differentiates:
            live -= held.pop(step.stage, 0)
        held[step.stage] = found.held
        for value in stored.intersection(step.releases):
            is_away = value in setting.offloaded
            live, away = live - size(value.nbytes) * (not is_away), away - size(value.nbytes) * is_away
        for value in step.heads if step.differentiates and not step.zeros else ():
            nbytes, is_away = gradients.pop(value, 0), is_spilled(value, setting, parted)
            live, away = live - nbytes * (not is_away), away - nbytes * is_away
        workspace, moved, cost = max(workspace, found.workspace), moved + found.moved, cost + found.cost
        caches.update({key: max(nbytes, caches.get(key, 0)) for key, nbytes in found.caches.items()})
    total = Demand(peak, live, workspace, caches, cost + costs.of_moving(moved, backend), moved)
    return total, spilled
