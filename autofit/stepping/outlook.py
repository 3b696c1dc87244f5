"""What one step would do under other limits. Nothing runs and nothing moves.

The device is taken to grant any limit, and the host or the disk whatever is offloaded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Iterator, Sequence

from ..execution import workspaces
from ..graph.graph import Graph
from ..graph.memory import Backend, footprint
from ..internals.native import GENERATOR_BYTES
from ..planning.plan import Plan
from ..planning.planner import Planner, upgraded
from ..planning.pooling import is_pooled
from ..planning.program import MOST_ELEMENTS
from ..planning.request import Request
from ..planning.residents import Tenant, is_worth_moving, share_card
from ..planning.strategies import is_impossible
from ..sizes import MIB
from ..splitting.assignment import assign_rows
from ..splitting.rewrites import simplified
from . import explanations
from .budget import BOUNDLESS, Budget
from .describing import NOTABLY_SLOW, Solution, plan_of

_LEAST_RISE = 1.02  # from one limit that is tried for the least to the next
_NEARLY_THE_LEAST = 1.08  # between the limit that is named and one that does not work
_NEAR_ENOUGH = 1.2  # between a limit that is slow and one that is not


def _in_mebibytes(nbytes: float) -> int:
    return math.ceil(nbytes / MIB) * MIB


def _just_below(limit: int) -> int:
    return min(_in_mebibytes(limit / _NEARLY_THE_LEAST), limit - MIB)


@dataclass(frozen=True)
class Outlook:
    graph: Graph  # as traced
    backend: Backend
    request: Request  # for any room
    budget: Budget  # without the tenants
    tenants: Sequence[Tenant]  # all that can leave the device: on a CPU, the optimizer's state
    as_written: int | None = None  # the step's need without a plan, where that is known

    @cached_property
    def _simplified(self) -> Graph:
        return simplified(self.graph)

    @property
    def _must_recompute(self) -> bool:
        return self.request.recompute is True and bool(self.graph.heads)

    @cached_property
    def _is_forced(self) -> bool:
        """Whether the step runs by a plan in any room."""
        values = (value for node in self.graph.nodes for value in node.outputs)
        is_asked = bool(self.request.micro_batches) or self._must_recompute
        return is_asked or any(math.prod(value.shape) > MOST_ELEMENTS for value in values)

    @cached_property
    def _need_as_written(self) -> int:
        if self.as_written is not None:
            return self.as_written
        graph = self.graph
        outputs = [value for value in (*graph.targets, *graph.extras, *graph.heads) if value.node is not None]
        heads = [value for value in graph.heads if value.node is not None]
        found = footprint(graph.nodes, self.backend, outputs=outputs, heads=heads, eager=True)
        return found.peak_with(heads) + found.workspace + found.cached

    def _budget(self, limit: int, staying: Sequence[Tenant]) -> Budget:
        here = self.budget.persistent
        states = sum(each.nbytes for each in staying if each.is_state)
        gradients = sum(each.nbytes // 2 for each in staying if each.updated and not each.is_state)
        weights = sum(each.nbytes for each in staying) - states - gradients
        persistent = here._replace(
            parameters=here.parameters + weights,
            gradients=here.gradients + gradients,
            optimizer=here.optimizer + states,
        )
        margin = max(self.budget.fixed_margin, GENERATOR_BYTES)
        return self.budget._replace(
            total=limit, limit=limit, capacity=BOUNDLESS, persistent=persistent, fixed_margin=margin, ceiling=None
        )

    def _request(self, room: int) -> Request:
        backend, pool_room = self.backend, (room - self.budget.inputs) * len(self.graph.busy_devices)
        return replace(
            self.request,
            config=replace(self.request.config, backend=workspaces.confined(backend, room)),
            room=room,
            pool_room=pool_room if is_pooled(self.graph, backend) else None,
            lean_backend=workspaces.confined(backend, 0),
        )

    def _in_place(self, budget: Budget, away: int = 0) -> Solution:
        graph, request = self._simplified, self._request(budget.allowed)
        request = replace(request, config=replace(request.config, adding=request.config.adding & graph.direct))
        program = Planner(graph, assign_rows(graph), request).choose()
        return Solution(program, graph, request, budget, away, away)

    def _sharing_the_card(self, limit: int, least_need: int) -> Solution:
        tenants = self.tenants
        sharing = share_card(self.graph, tenants, max(1, self._budget(limit, ()).allowed), least_need, self._request)
        leaving = [each for at, each in enumerate(tenants) if at not in sharing.staying]
        budget = self._budget(limit, [tenants[at] for at in sharing.staying])
        away, updated = sum(each.nbytes for each in leaving), sum(each.updated for each in leaving)
        return Solution(sharing.program, self._simplified, self._request(sharing.room), budget, away, updated)

    def _lacks_room_to_update(self, solution: Solution) -> bool:
        """From a file, each parameter's state comes back whole."""
        return not self.backend.gpu and solution.away > 0 and solution.budget.persistent.update >= solution.budget.room

    def solve(self, limit: int, least_need: int = 0) -> Solution:
        """As a Trainer would, if the step does not run as written. If nothing fits, the leanest.

        `least_need` spares the searches in less room than that, which would find nothing.
        """
        budget = self._budget(limit, self.tenants)
        found = self._in_place(budget) if budget.free > least_need or not self.tenants else None
        if found is None or (self.tenants and not found.fits):
            state = sum(each.nbytes for each in self.tenants)
            found = (
                self._sharing_the_card(limit, least_need)
                if self.backend.gpu
                else self._in_place(self._budget(limit, ()), state)
            )
        elif self.tenants and is_worth_moving(found.program, found.graph, budget.persistent.total, budget.allowed):
            found = self._sharing_the_card(limit, least_need)
        return found._replace(program=upgraded(found.program, found.request), as_written=self.as_written)

    def works(self, solution: Solution) -> bool:
        return solution.fits and not self._lacks_room_to_update(solution)

    def least(self, above: int = 0, need: int = 0) -> Solution:
        """At the least limit that works, given one that does not and the leanest need there. Its budget is that limit.

        It does not fit if no limit works, since an array is too large for MXNet.
        """
        bare = self._budget(0, ())
        low = max(above, bare.taken + bare.fixed_margin)
        limit = _in_mebibytes(max(above + 1, bare.enough_for(need * (not is_impossible(need)))))
        while not self.works(found := self.solve(limit, limit)):
            if is_impossible(found.program.need):
                return found
            need = max(found.program.need, found.budget.persistent.update * self._lacks_room_to_update(found))
            low, limit = limit, _in_mebibytes(max(_LEAST_RISE * limit, bare.enough_for(need + bare.unforeseen)))
        # In far too little room the planner may miss its leanest plans, so the need that it gave may be too high.
        lower = _just_below(limit)
        while low < lower < limit:
            if self.works(other := self.solve(lower, lower)):
                found, limit = other, lower
            else:
                low = lower
            lower = min(_in_mebibytes(math.sqrt(low * limit)), _just_below(limit))
        return found

    @cached_property
    def ample(self) -> int:
        """The limit from which the step runs as written, or from which more memory gains nothing."""
        budget = self._budget(0, self.tenants)
        return _in_mebibytes(budget.enough_for(self._need_as_written + budget.unforeseen))

    def fast_enough(self, slow: int) -> int | None:
        """A limit above that one, at which the step is no longer notably slow."""
        fast, hasty = self.ample, replace(self, request=replace(self.request, most_slowdown=NOTABLY_SLOW))
        if fast <= slow or (self._is_forced and hasty.solve(fast).slowdown > NOTABLY_SLOW):
            return None
        while fast > _NEAR_ENOUGH * slow and (middle := _in_mebibytes(math.sqrt(slow * fast))) < fast:
            is_fast = self.works(found := hasty.solve(middle)) and found.slowdown <= NOTABLY_SLOW
            slow, fast = (slow, middle) if is_fast else (middle, fast)
        return fast

    def untouched(self, limit: int, rows: int) -> Plan | None:
        budget = self._budget(limit, self.tenants)
        if self._is_forced or self._need_as_written > budget.allowed:
            return None
        return Plan((rows,), False, budget.taken + self._need_as_written, limit, explanations.FITS)

    def describe(self, solution: Solution, rows: int) -> Plan:
        why = explanations.reason(solution, bool(self.request.micro_batches), self._must_recompute)
        return plan_of(solution, why, rows)

    def curve(self, rows: int, points: int) -> Iterator[Plan]:
        """From the least limit that works to the ample one, in equal ratios. Empty if none works."""
        if not self.works(least := self.least()):
            return
        low, high = least.budget.total, self.ample
        limits = {_in_mebibytes(low * (high / low) ** (at / (points - 1))) for at in range(1, points - 1)} | {high}
        yield (plan := self.untouched(low, rows) or self.describe(least, rows))
        for limit in sorted(each for each in limits if low < each <= high):
            if plan.is_untouched:
                return
            if (untouched := self.untouched(limit, rows)) is not None:
                yield (plan := untouched)
            elif self.works(found := self.solve(limit, least.program.need)):
                yield (plan := self.describe(found, rows))
