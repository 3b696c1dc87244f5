"""Which weights, gradients and optimizer state stay on a card that cannot hold them all beside a step.

What stays is not moved in each step, and takes room from the step. A few ways to share the card are planned, from the
one that keeps the most, and the fastest is taken.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import AbstractSet, Callable, NamedTuple, Sequence

from ..graph.graph import Graph
from ..graph.nodes import Value
from ..sizes import MIB
from ..splitting.assignment import assign_rows
from ..splitting.rewrites import looked_up, simplified
from . import costs, pooling
from .planner import Planner, seconds_of
from .program import Program
from .request import Request

_STEP_SHARES = (1 / 4, 1 / 2, 1)  # of the card
_LEAST_SHARE, _ENOUGH_FOR_SLICES = 1 / 8, 512 * MIB  # for the update, and for the script's own work on the weights
_FAST_ENOUGH = 1.15  # times the longer of plain Gluon's step and the transfers, so that more room is not worth a search
_SLACK = 1.1
_WORTH_MOVING = 3  # times plain Gluon's step and the transfers of all that stays, for a plan that fits


class Tenant(NamedTuple):
    """What stays or goes as one: a weight with its gradient, or a weight's optimizer state."""

    nbytes: int
    updated: int  # the bytes that an update fetches if it is away
    leaves: AbstractSet[Value] = frozenset()  # of the graph
    is_state: bool = False


class Sharing(NamedTuple):
    staying: AbstractSet[int]  # of the tenants
    room: int  # for the step
    program: Program
    seconds: float  # of the step and the update; infinite if it does not fit


def is_worth_moving(program: Program, graph: Graph, staying: int, room: int) -> bool:
    """Whether the little room that so many staying bytes leave on a card costs more than moving them would."""
    backend = program.config.backend
    if not backend.gpu or staying < room:
        return False
    moving = costs.of_moving(2 * staying + program.demand.moved * bool(program.graph.away), backend)
    return costs.of_program(program) > _WORTH_MOVING * (costs.of_plain_gluon(graph, backend) + moving)


def _claim(tenant: Tenant, graph: Graph) -> tuple[int, int]:
    """Lower ones stay first. A weight that each pass reads saves the most, and small ones save the most calls."""
    is_read = any(not looked_up(reader) for value in tenant.leaves for reader, _ in graph.readers.get(value, ()))
    return 0 if is_read else 2 if tenant.is_state else 1 if tenant.updated else 3, tenant.nbytes


def _staying(tenants: Sequence[Tenant], order: Sequence[int], nbytes: int) -> set[int]:
    found = set()
    for at in order:
        if tenants[at].nbytes <= nbytes:
            found.add(at)
            nbytes -= tenants[at].nbytes
    return found


def share_card(
    graph: Graph, tenants: Sequence[Tenant], spare: int, least_room: int, request_for: Callable[[int], Request]
) -> Sharing:
    """`spare` is the room if all are away. `graph` is as traced, with those leaves away that are so for good."""
    order = sorted(range(len(tenants)), key=lambda at: _claim(tenants[at], graph))
    weights = sum(tenant.nbytes for tenant in tenants if tenant.leaves)
    least = max(least_room, min(int(_LEAST_SHARE * spare), _ENOUGH_FOR_SLICES))
    rooms = {spare - weights, *(int(share * spare) for share in _STEP_SHARES)}
    tries: list[Sharing] = []
    for room in sorted(each for each in rooms if each >= min(least, spare)):
        staying = _staying(tenants, order, spare - room)
        room = spare - sum(tenants[at].nbytes for at in staying)
        if tries and math.isinf(tries[-1].seconds) and room < min(spare, tries[-1].program.need):
            continue  # a search that finds nothing is the longest
        if tries and room < _SLACK * tries[-1].room and (room < spare or room == tries[-1].room):
            continue
        leaving = [tenant for at, tenant in enumerate(tenants) if at not in staying]
        away = {value for tenant in leaving for value in tenant.leaves}
        planned = simplified(graph.residing(away))
        request = request_for(room)
        adding = request.config.adding & planned.direct
        request = replace(request, config=replace(request.config, adding=adding))
        program, backend = Planner(planned, assign_rows(planned), request).choose(), request.config.backend
        update = costs.of_moving(sum(tenant.updated for tenant in leaving), backend) * bool(graph.heads)
        seconds = seconds_of(program, request) + update if program.need <= room else math.inf
        tries.append(Sharing(staying, room, program, seconds))
        fetching = costs.of_moving(
            sum(v.nbytes for v in away if v in planned.readers) * (1 + bool(graph.heads)), backend
        )
        is_fast = seconds <= _FAST_ENOUGH * (max(costs.of_plain_gluon(planned, backend), fetching) + update)
        if is_fast or seconds > min(each.seconds for each in tries):
            break
    best = min(reversed(tries), key=lambda each: each.seconds)
    if math.isinf(best.seconds) or best.program.graph.away:  # a plan's portions of the weights follow from its room
        return best
    room = min(best.room, max(least, int(_SLACK * max(best.program.need, pooling.pooled_need(best.program)))))
    return best._replace(staying=_staying(tenants, order, spare - room), room=room)
