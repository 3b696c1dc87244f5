"""One run of the planner for a traced step, and what the user is to be told of its result."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ..devices.accounts import Account
from ..execution import workspaces
from ..execution.check import Status
from ..graph.graph import Graph
from ..internals.storage import without_collecting
from ..planning.drafting import is_live
from ..planning.plan import Plan
from ..planning.planner import Planner, upgraded
from ..planning.pooling import pooled_need
from ..planning.program import Configuration, Program, is_widened
from ..planning.request import Request
from ..planning.residents import Tenant, is_worth_moving
from ..planning.scheduling import rescheduled
from ..planning.validation import validate
from ..sizes import MIB
from ..splitting.assignment import assign_rows
from ..splitting.rewrites import simplified
from ..tracing.snapshots import Snapshot
from . import explanations, settling
from .budget import Budget
from .decisions import CompiledPlan
from .describing import NOTABLY_SLOW, Solution, plan_of, sizes_of
from .outlook import Outlook
from .reporting import SLOW
from .runtime import Runtime

_HOPELESS = 1.1  # times the room
_EASING = 0.1  # of the budget, or of the need
_MANY_PARTS = 256


def spilled_by(program: Program) -> int:
    return program.spilled - sum(value.nbytes for value in program.graph.streamed)


def _fixed_sizes(runtime: Runtime, snapshot: Snapshot, batches: Mapping[int, int]) -> dict[int, int]:
    return {rows: size for rows, size in runtime.micro_batches(snapshot.invocations, batches).items() if size < rows}


def request_for(
    runtime: Runtime,
    snapshot: Snapshot,
    graph: Graph,
    account: Account,
    room: int,
    fixed: Mapping[int, int] | None = None,
) -> Request:
    options = runtime.options_of(snapshot.invocations)
    adding = {v for v in graph.direct if v in graph.differentiated and snapshot.tensor_of(v).grad_req == "add"}
    return Request(
        Configuration(workspaces.confined(account.backend, room), adding=adding),
        room,
        may_split=options.splits,
        recompute=options.recompute,
        spares_time=options.recompute is not True or options.memory_limit is not None,
        batchnorm=options.batchnorm,
        micro_batches=_fixed_sizes(runtime, snapshot, assign_rows(graph).batches) if fixed is None else fixed,
        may_lower=account.ceilings[bool(graph.heads)].nbytes is not None,
        may_offload=options.splits,
        lean_backend=workspaces.confined(account.backend, 0),
    )


def outlook_of(
    runtime: Runtime, snapshot: Snapshot, traced: Graph, devices: Sequence[str], budget: Budget, request: Request
) -> Outlook:
    """For the first of the devices."""
    device = devices[0]
    tenants: list[Tenant] = []
    if runtime.keeper.serves(device) and request.may_split:
        leaves = {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        traced, budget, tenants = settling.apart_from_tenants(runtime.keeper, traced, leaves, devices, budget)
    elif traced.heads and not device.startswith("gpu"):
        movable = budget.persistent.optimizer * bool(runtime.movable_states(device))
        if state := movable + runtime.bytes_away(device)[0]:
            persistent = budget.persistent._replace(optimizer=budget.persistent.optimizer - movable)
            budget, tenants = budget._replace(persistent=persistent), [Tenant(state, state, is_state=True)]
    return Outlook(traced, runtime.tracker.account(device).backend, request, budget, tenants)


class Search:
    def __init__(
        self, runtime: Runtime, snapshot: Snapshot, traced: Graph, devices: Sequence[str], budget: Budget
    ) -> None:
        """`devices` have the fullest first, and the budget is that one's."""
        self._account = account = runtime.tracker.account(devices[0])
        self._traced, self._devices = traced, devices
        self._as_written = runtime.too_much.get(devices[0]) if traced.heads else None
        traced = traced.residing(settling.away_among({value: snapshot.tensor_of(value) for value in snapshot.leaves}))
        self._runtime, self._snapshot, self._budget, self._room = runtime, snapshot, budget, budget.allowed
        self._graph, self._options = simplified(traced), runtime.options_of(snapshot.invocations)
        self._rows, self._is_training = assign_rows(self._graph), bool(traced.heads)
        self._has_failed = account.ceilings[self._is_training].nbytes is not None
        self.fixed = _fixed_sizes(runtime, snapshot, self._rows.batches)
        self._lacks_room_outside, self._easing = "", 0
        self._for_the_pool = self._pool_room(account)
        self._planner: Planner | None = None
        with runtime.reporter.progress(self._progress), without_collecting():  # it would walk each tried graph
            self._program, self._request = self._checked_program(account)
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

    def _pool_room(self, account: Account) -> int | None:
        """The next batch comes before the last goes. A pool that cannot be held to a limit has the whole card."""
        budget, backend = self._budget, account.backend
        if not (backend.gpu and backend.pool != "Unpooled" and self._is_training):
            return None
        beyond_limit = 0 if account.device.can_confine else budget.capacity - budget.total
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

    def _checked_program(self, account: Account) -> tuple[Program, Request]:
        graph, runtime = self._graph, self._runtime
        direct = {value: self._snapshot.tensor_of(value) for value in graph.direct if value in graph.differentiated}
        request = request_for(runtime, self._snapshot, graph, account, self._room, self.fixed)
        request = replace(request, pool_room=self._for_the_pool)
        while True:
            self._planner = Planner(graph, self._rows, request)
            program, self._planner = self._planner.choose(), None
            more = spilled_by(program) - (spill := runtime.spill(account.name)).nbytes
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
        request = self._request
        adding = request_for(self._runtime, self._snapshot, self._traced, self._account, 0, self.fixed).config.adding
        request = replace(request, config=replace(request.config, adding=adding))
        found = outlook_of(self._runtime, self._snapshot, self._traced, self._devices, self._budget, request)
        return replace(found, as_written=self._as_written)

    def choice(self, circumstances: object, has_died: bool) -> CompiledPlan:
        program, budget, batches = self._program, self._budget, self._rows.batches
        self._refuse_if_too_large(has_died)
        if program.config.backend.gpu:
            spare = self._room - program.need
            workspaces.widen(program, min(spare, (self._for_the_pool or 1 << 62) - pooled_need(program)))
        solution = Solution(
            program, self._graph, self._request, budget, *self._runtime.bytes_away(self._devices[0]), self._as_written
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
        warnings = list(self._warnings(plan, solution))
        limits = workspaces.confine(program, self._room) if program.config.backend.gpu else {}
        program.config.memo.clear()
        may_exceed = "exceeded" in dict(warnings) or (bool(self.fixed) and not budget.limit)
        validate(program, None if may_exceed else budget.free, self._options.batchnorm == "per_micro_batch")
        return CompiledPlan(program, self._room, circumstances, plans, warnings, bool(self.fixed), limits)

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
            raise explanations.nothing_fits(least, budget, batch, remedy)

    def _warnings(self, plan: Plan, solution: Solution) -> Iterator[tuple[str, str]]:
        program, budget, reporter = self._program, self._budget, self._runtime.reporter
        if not self.fits and (not self.fixed or budget.limit):
            yield "exceeded", explanations.exceeded(program, budget, bool(self.fixed))
        is_exact = self._is_training and self._has_batchnorm and not program.splits_batchnorm
        for_batchnorm = is_exact and bool(program.is_layer_by_layer or program.demand.moved)
        key = "slow for BatchNorm" if for_batchnorm else SLOW
        if plan.slowdown > NOTABLY_SLOW and not plan.is_plain and not reporter.has_said(key):
            with reporter.progress(lambda: "looking for a limit at which a step is fast"), without_collecting():
                ending = None if self.fixed else self._outlook().fast_enough(budget.total)
            yield (
                key,
                explanations.is_slow(
                    plan, self._account.backend, ending, budget.capacity, bool(self.fixed), for_batchnorm
                ),
            )
