"""One run of the planner for a traced step, and what the user is to be told of its result."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Iterator

from ..devices import recovery
from ..execution import workspaces
from ..execution.check import Status
from ..internals.storage import without_collecting
from ..planning.drafting import is_live
from ..planning.plan import Plan
from ..planning.planner import Planner, upgraded
from ..planning.pooling import pooled_need
from ..planning.program import Program, is_widened
from ..planning.request import Request
from ..planning.residents import is_worth_moving
from ..planning.scheduling import rescheduled
from ..planning.validation import validate
from ..sizes import MIB
from ..splitting.assignment import assign_rows
from ..splitting.rewrites import simplified
from . import explanations, settling
from .decisions import CompiledPlan
from .describing import NOTABLY_SLOW, Solution, plan_of, sizes_of
from .outlook import Outlook
from .reporting import SLOW
from .situations import Situation

_HOPELESS = 1.1  # times the room
_EASING = 0.1  # of the budget, or of the need
_MANY_PARTS = 256


def spilled_by(program: Program) -> int:
    return program.spilled - sum(value.nbytes for value in program.graph.streamed)


class Search:
    def __init__(self, situation: Situation) -> None:
        runtime, budget, traced = situation.runtime, situation.budget, situation.graph
        self._situation, self._runtime, self._budget, self._room = situation, runtime, budget, budget.allowed
        self._account, self._snapshot, self._options = situation.account, situation.snapshot, situation.options
        self._as_written = runtime.too_much.get(situation.device) if traced.heads else None
        self._graph = simplified(traced.residing(settling.away_among(situation.leaves)))
        self._rows, self._is_training = assign_rows(self._graph), bool(traced.heads)
        self._has_failed = self._account.ceilings[self._is_training].nbytes is not None
        self.fixed = situation.fixed_sizes(self._rows.batches)
        self._lacks_room_outside, self._easing = "", 0
        self._planner: Planner | None = None
        with runtime.reporter.progress(self._progress), without_collecting():  # it would walk each tried graph
            self._program, self._request = self._checked_program()
        self.excess = self._program.need - budget.free
        self.fits = self.excess <= 0

    @property
    def wants_room(self) -> bool:
        """Whether weights or state had better leave a card: nothing fits, or the little room costs more than that."""
        if not self.fits:
            return True
        is_free = not (self._has_failed or self.fixed)
        return is_free and is_worth_moving(self._program, self._graph, self._budget.persistent.total, self._room)

    @property
    def _has_batchnorm(self) -> bool:
        return any(map(is_live, self._rows.splits))

    def _progress(self) -> str:
        if (planner := self._planner) is None:
            return "checking how MXNet adds up gradients"
        return f"planning a step of {len(self._graph.nodes):,} operators, {planner.tries} plans tried"

    def _pool_room(self) -> int:
        """The next batch comes before the last goes. A pool that cannot be held to a limit has the whole card."""
        budget = self._budget
        beyond_limit = 0 if self._account.device.can_confine else budget.capacity - budget.total
        return (budget.room + beyond_limit - budget.inputs) * len(self._graph.busy_devices)

    def _easing_for(self, leanest: Program) -> int:
        """A step that will miss its room all the same gets a little more, since the very leanest plan is very slow.

        That is one whose room earlier results have taken, one that only predicts, and one that fits its budget.
        """
        budget, need = self._budget, leanest.need
        if budget.free < need <= budget.free + budget.held and not self._has_failed:
            easing = int(_EASING * budget.total)
        else:
            easing = max(MIB, int(_EASING * need))
            will_run = not self._is_training or need + easing <= budget.free
            easing *= will_run and any(len(stage.sizes or ()) > _MANY_PARTS for stage in leanest.stages)
        return easing if budget.present + 2 * (need + easing) <= budget.capacity else 0

    def _checked_program(self) -> tuple[Program, Request]:
        graph, runtime = self._graph, self._runtime
        direct = {value: self._snapshot.tensor_of(value) for value in graph.direct if value in graph.differentiated}
        request = self._situation.request(graph, self._room, self._pool_room(), self.fixed)
        while True:
            self._planner = Planner(graph, self._rows, request)
            program, self._planner = self._planner.choose(), None
            more = spilled_by(program) - (spill := runtime.spill(self._account.name)).nbytes
            if more > 0 and request.may_offload and more > (outside := runtime.claims.room_for(spill)).free:
                self._lacks_room_outside = explanations.lacks_room_outside(more, outside)
                request = replace(request, may_offload=False)
                continue
            if program.need > request.room and not self._easing and (easing := self._easing_for(program)):
                self._easing, request = easing, replace(request, room=program.need + easing)
                continue
            if program.need > request.room * _HOPELESS:  # the check would find no room either, so it trusts nothing
                program.config = replace(program.config, by_hand={value.origin for value in direct})
                return program, request
            is_parted = any(stage.sizes for stage in program.stages)
            added_to = {
                value: direct[value]
                for value in (direct if is_parted else program.config.adding)
                if not is_widened(value)
            }
            statuses = runtime.judge(graph, added_to, self._snapshot)
            by_hand = frozenset(value.origin for value, status in statuses.items() if status is not Status.SOUND)
            if by_hand <= request.config.by_hand:
                return upgraded(program, request), request
            request = replace(request, config=replace(request.config, by_hand=by_hand | request.config.by_hand))
            checked = rescheduled(program, by_hand=request.config.by_hand)
            if checked.need <= max(request.room, program.need):  # it still fits, or is still the leanest
                return upgraded(checked, request), request

    def _outlook(self) -> Outlook:
        return replace(self._situation.outlook(self._request), as_written=self._as_written)

    def choice(self, circumstances: object) -> CompiledPlan:
        has_died = self._room == self._situation.history.fatal
        program, budget, batches = self._program, self._budget, self._rows.batches
        self._refuse_if_too_large(has_died)
        if program.config.backend.gpu:
            spare = self._room - program.need
            workspaces.widen(program, min(spare, (self._request.pool_room or 1 << 62) - pooled_need(program)))
        solution = Solution(
            program, self._graph, self._request, budget, *self._runtime.bytes_away(self._account.name), self._as_written
        )
        is_asked = self._options.recompute is True and self._is_training
        why = explanations.reason(solution, bool(self.fixed), is_asked, self._has_failed, has_died)
        plan = plan_of(solution, why, max(batches.values(), default=1))
        plans = {
            number: replace(
                plan,
                sizes=sizes_of(program, batch, list(batches.values())),
                net=self._snapshot.invocations[number].name,
            )
            for number, batch in batches.items()
        }
        warnings = dict(self._warnings(plan))
        limits = workspaces.confine(program, self._room) if program.config.backend.gpu else {}
        program.config.memo.clear()
        may_exceed = "exceeded" in warnings or (bool(self.fixed) and not budget.limit)
        validate(program, None if may_exceed else budget.free, self._options.batchnorm == "per_micro_batch")
        return CompiledPlan(
            program, self._room, circumstances, plans, warnings, bool(self.fixed), limits, solution.plain_seconds
        )

    def _refuse_if_too_large(self, has_died: bool) -> None:
        """Prediction, and memory that is not the trained nets' own, may pass the user's limit with a warning.

        So may a step after a death, since it might have run eagerly.
        """
        budget, options = self._budget, self._options
        if self.fits or self.fixed:
            return
        is_fitted = any(each.fitting is not None for each in self._snapshot.invocations)
        breaks_limit = (
            self._is_training and is_fitted and self.excess > budget.incidental + self._easing and not has_died
        )
        if breaks_limit or budget.present + self._program.need > budget.capacity + budget.reserve:
            batch = next(iter(self._rows.batches.values()), 1)
            remedy = self._lacks_room_outside + explanations.other_remedy(options, self._graph)
            with self._runtime.reporter.progress(lambda: "looking for the least limit that works"):
                least = self._outlook().least(budget.total, self._program.need)
            if recovery.record.count and least.budget.total > budget.capacity:
                remedy += explanations.after_a_failure()
            raise explanations.nothing_fits(least, budget, batch, remedy)

    def _warnings(self, plan: Plan) -> Iterator[tuple[str, Callable[[], str]]]:
        program, budget, reporter, is_fixed = self._program, self._budget, self._runtime.reporter, bool(self.fixed)
        if not self.fits and (not is_fixed or budget.limit):
            exceeded = explanations.exceeded(program, budget, is_fixed)
            yield "exceeded", lambda: exceeded
        is_exact = self._is_training and self._has_batchnorm and not program.splits_batchnorm
        for_batchnorm = is_exact and bool(program.is_layer_by_layer or program.demand.moved)
        key = "slow for BatchNorm" if for_batchnorm else SLOW
        if plan.slowdown > NOTABLY_SLOW and not plan.is_plain and not reporter.has_said(key):
            outlook, backend = self._outlook(), self._account.backend

            def is_slow() -> str:
                with reporter.progress(lambda: "looking for a limit at which a step is fast"), without_collecting():
                    ending = None if is_fixed else outlook.fast_enough(budget.total)
                return explanations.is_slow(plan, backend, ending, budget.capacity, is_fixed, for_batchnorm)

            yield key, is_slow
