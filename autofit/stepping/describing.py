"""From a program to the plan that the user sees."""

from __future__ import annotations

import collections
import re
from dataclasses import replace
from typing import NamedTuple, Sequence

from ..graph.graph import Graph
from ..graph.memory import Backend
from ..graph.nodes import Node
from ..graph.operators.own import COEFFICIENTS, STATISTICS
from ..planning import costs
from ..planning.micro_batches import MicroBatches
from ..planning.plan import Plan, equal_sizes
from ..planning.pooling import driver_calls
from ..planning.program import Program, Stage
from ..planning.request import Request
from ..planning.scheduling import charges_of
from ..planning.timing import DRIVER_CALL
from ..residence.slices import Traffic
from ..sizes import format_size
from .budget import Budget

NOTABLY_SLOW = 2  # times plain Gluon's step
_UNHIDDEN = 0.15  # of the transfers of a card's plan with strips, beyond the model's; fitted on the pace benchmark
_FEW_GROUPS = 12
_CUTS = {"strips": "has_halos", "stretches of time": "is_a_scan", "columns": "is_by_columns"}


class Solution(NamedTuple):
    """A program, with all that its cost depends on."""

    program: Program
    graph: Graph  # before the planner's rewrites
    request: Request
    budget: Budget
    away: int = 0  # the weights, gradients and optimizer state that reside on the host, or for a CPU in a file
    updated: int = 0  # of those, what an update fetches and sends back
    as_written: int | None = None  # the step's need without a plan, where that is known

    @property
    def fits(self) -> bool:
        return self.program.need <= self.budget.free

    @property
    def seconds(self) -> float:
        """Of forward and backward. The planner also fears refills within each part, which seldom come about."""
        program, backend = self.program, self.program.config.backend
        refills = driver_calls(program, self.request.pool_room).between_stages * DRIVER_CALL
        has_strips = backend.gpu and any(isinstance(each, MicroBatches) and each.has_halos for each in program.stages)
        unhidden = _UNHIDDEN * costs.of_moving(program.demand.moved, backend) * has_strips
        return costs.of_program(program) + refills + unhidden

    @property
    def plain_seconds(self) -> float:
        """Of plain Gluon's step, with its update."""
        backend = self.program.config.backend
        return costs.of_plain_gluon(self.graph, backend) + _of_the_update(backend, self.budget, self.away)

    @property
    def slowdown(self) -> float:
        backend = self.program.config.backend
        plain = costs.of_plain_gluon(self.graph, backend)
        return slowdown(self.seconds, plain, backend, self.budget, self.away, self.updated * bool(self.graph.heads))


def _of_the_update(backend: Backend, budget: Budget, away: int) -> float:
    return costs.of_adding(budget.persistent.trained + away, backend)


def slowdown(seconds: float, plain: float, backend: Backend, budget: Budget, away: int, updated: int) -> float:
    """From the seconds of forward and backward. A card updates beside its transfers, which go both ways at once."""
    update = _of_the_update(backend, budget, away)
    moving = costs.of_moving(updated * (1 if backend.gpu else 2), backend)
    return max(1.0, (seconds + max(update, moving)) / (plain + update))


def with_traffic(plan: Plan, traffic: Traffic, plain: float, backend: Backend) -> Plan:
    """Plain Gluon, whose step takes `plain` seconds without them, runs the script's operators too, but in place."""
    moved = traffic.up + traffic.down
    in_place = costs.of_operators(traffic.operators, moved, backend)
    # Uploads, downloads and the operators go on at once.
    ours = max(in_place, costs.of_moving(max(traffic.up, traffic.down), backend))
    return replace(plan, slowdown=(plan.slowdown * plain + ours) / (plain + in_place), moved=plan.moved + moved)


def sizes_of(program: Program, batch: int, other_batches: Sequence[int]) -> tuple[int, ...]:
    """Those of the most finely cut stage, in rows of the batch."""
    cut = [sizes for stage in program.stages if (sizes := stage.sizes) and not stage.nodes[0].columns]
    own = [sizes for sizes in cut if sum(sizes) == batch]
    finer = [equal_sizes(batch, min(batch, len(sizes))) for sizes in cut if sum(sizes) not in (batch, *other_batches)]
    return max(own or finer or [(batch,)], key=len)


def _cut_of(stage: MicroBatches, batch: int) -> str:
    kinds = (name for name, flag in _CUTS.items() if getattr(stage, flag))
    return next(kinds, "micro-batches" if batch > 1 else "blocks")


def strategy_of(program: Program, batch: int) -> str:
    cuts = {_cut_of(stage, batch) for stage in program.stages if isinstance(stage, MicroBatches)}
    if "strips" in cuts:
        cuts.discard("blocks")  # they are strips that need no halo
    elif program.is_layer_by_layer:
        return "layer by layer"
    named = [name for name in ("micro-batches", "blocks", *_CUTS) if name in cuts]
    return " and ".join(named + ["checkpoints"] * any(stage.recomputes for stage in program.stages)) or "whole"


def _parts_of(program: Program) -> str:
    cut = [stage for stage in program.stages if isinstance(stage, MicroBatches) and len(stage.sizes) > 1]
    if not cut:
        return ""
    finest = max(cut, key=lambda stage: len(stage.sizes))
    parts = f"{len(finest.sizes)} {'strips' if finest.has_halos else 'parts'}"
    return f"1 stage in {parts}" if len(cut) == 1 else f"{len(cut)} stages in up to {parts}"


def largest_whole(program: Program) -> str:
    nodes = (node for stage in program.stages if not stage.sizes for node in stage.nodes if not node.is_view)
    node = max(nodes, key=lambda each: each.outputs[0].nbytes, default=None)
    return "" if node is None else f"{node.label}, {format_size(node.outputs[0].nbytes)}"


def _section(node: Node) -> str:
    """Gluon names a layer after the blocks around it. This is the net, or one of its children that has children."""
    return "_".join(node.block.split("_")[:-1][:2])


def _describe(stage: Stage, program: Program) -> str:
    return stage.describe() + ", offloaded" * (not program.config.offloaded.isdisjoint(stage.outputs))


def _groups(program: Program) -> list[list[Stage]]:
    """Stages of one block that run in the same way, whatever its numbers."""
    found: dict[tuple[str, str], list[Stage]] = {}
    group = None
    for stage in program.stages:
        if group is None or not all(node.op.name in (COEFFICIENTS, STATISTICS) for node in stage.nodes):
            way = re.sub(r"\d+", "", _describe(stage, program))
            section = _section(next((node for node in stage.nodes if node.block), stage.nodes[0]))
            group = found.setdefault((section, way), [])
        group.append(stage)
    if len(found) <= _FEW_GROUPS:
        return list(found.values())
    merged: dict[str, list[Stage]] = {}
    for (_, way), stages in found.items():
        merged.setdefault(way, []).extend(stages)
    return list(merged.values())


def _where(nodes: Sequence[Node], net: str) -> str:
    """Without the net's own name, which all its layers begin with."""
    names = [re.sub(f"^{re.escape(net)}_(?!fwd$|_)|_fwd$|__.*", "", node.block) for node in nodes if node.block]
    names = names or [node.label for node in nodes]
    return names[0] if names[0] == names[-1] else f"{names[0]} to {names[-1]}"


def _lines(solution: Solution) -> tuple[str, ...]:
    program, order = solution.program, {stage: at for at, stage in enumerate(solution.program.stages)}
    peaks: dict[Stage, int] = collections.defaultdict(int)
    seconds: dict[Stage, float] = collections.defaultdict(float)
    for charge in charges_of(program):
        peaks[charge.step.stage] = max(peaks[charge.step.stage], charge.peak)
        seconds[charge.step.stage] += charge.seconds
    beside = solution.budget.taken + program.need - program.demand.peak
    total, step, lines = sum(seconds.values()) or 1, solution.seconds, []
    net = next((node.block for node in program.graph.nodes if node.block), "").partition("_")[0]
    for group in _groups(program):
        stages = sorted(group, key=order.__getitem__)
        finest = max(stages, key=lambda stage: len(stage.sizes or ()))
        is_uneven = len({len(stage.sizes) for stage in stages if stage.sizes}) > 1
        count = f"{len(stages)} stages, " * (len(stages) > 1)
        share = sum(seconds[stage] for stage in stages) / total
        peak = beside + min(program.demand.peak, max(peaks[stage] for stage in stages))
        lines.append(
            f"{'up to ' * is_uneven}{_describe(finest, program)}: {count}"
            f"{_where([node for stage in stages for node in stage.nodes], net)}; "
            f"{format_size(peak)}, {1000 * share * step:,.1f} ms ({share:.0%})"
        )
    return tuple(lines)


def plan_of(solution: Solution, reason: str, batch: int) -> Plan:
    """For no net yet."""
    program, trains = solution.program, bool(solution.graph.heads)
    return Plan(
        sizes_of(program, batch, [batch]),
        program.recomputes,
        solution.budget.taken + program.need,
        solution.budget.total,
        reason,
        stages=_lines(solution),
        parts=_parts_of(program),
        largest_whole=largest_whole(program),
        is_exact=not program.splits_batchnorm,
        strategy=strategy_of(program, batch),
        slowdown=solution.slowdown,
        moved=program.demand.moved + 2 * solution.updated * trains,
        offloaded=program.spilled + solution.away,
    )
