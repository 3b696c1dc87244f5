"""Chooses a program for each group of devices, and remembers the choice for steps with the same graph."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import Hashable, Iterator, Mapping

from ..devices.accounts import Account, Need
from ..execution import workspaces
from ..execution.check import Status
from ..graph.graph import Graph
from ..internals.arrays import computing_device
from ..internals.storage import without_collecting
from ..planning import costs
from ..planning.drafting import is_live
from ..planning.plan import Plan
from ..planning.planner import Planner, upgraded
from ..planning.pooling import pooled_need
from ..planning.program import Configuration, Program, is_widened
from ..planning.request import Request
from ..planning.scheduling import rescheduled, schedule
from ..planning.strategies import Whole
from ..planning.validation import validate
from ..sizes import MIB
from ..splitting.assignment import assign_rows
from ..splitting.rewrites import simplified
from ..tracing.snapshots import Snapshot
from . import explanations, settling
from .budget import Budget
from .decisions import CompiledPlan, Decision
from .runtime import Runtime
from .work import Work

_MOST_CHOICES = 128
_NOTABLY_MORE = 1.1  # room, for which a plan is made anew
_HOPELESS = 1.1  # times the room
_EASING = 0.1  # of the budget, or of the need
_MANY_PARTS = 256
_EXTRAS_SHARE = 1 / 16  # of the budget, for held values that may push weights off the card
_WORTH_MOVING = 3  # times plain Gluon's step and the transfers of all that stays, for a plan that fits
_NOTABLY_SLOW = 2  # times plain Gluon's step


def _suits(choice: CompiledPlan, room: int, circumstances: object) -> bool:
    most = max(choice.room, 0) * _NOTABLY_MORE + MIB
    return choice.circumstances == circumstances and min(choice.program.need, choice.room) <= room <= most


class Chooser:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._choices: collections.OrderedDict[Hashable, CompiledPlan] = collections.OrderedDict()
        self._too_large: dict[Hashable, tuple[int, int]] = {}  # with their extras: under which version, in what room
        self.searches = 0

    def decisions(self, work: Work) -> tuple[Work, list[Decision]]:
        """Held values are kept only if there is room for them, so the work may come back without its extras."""
        version, found = self._runtime.version, [self._decision(work, group) for group in work.device_groups]
        if not all(found):
            lesser, decisions = self.decisions(work.with_fewer_extras())
            # Offloading the optimizer's state may have made room for them after all.
            return (lesser, decisions) if version == self._runtime.version else self.decisions(work)
        return work, list(filter(None, found))

    def _decision(self, work: Work, group: frozenset[str]) -> Decision | None:
        runtime, snapshot, is_training = self._runtime, work.snapshot, bool(work.graph.heads)
        leaves = {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        limit = runtime.options_of(snapshot.invocations).memory_limit
        devices = sorted({computing_device(device) for device in group})
        devices = [device for device in devices if device.startswith("gpu")] or devices
        kept = _kept_bytes(work)
        settling.prepare(runtime.keeper, leaves.values(), is_training)
        budgets = {device: runtime.tracker.budget(device, leaves.values(), limit, kept) for device in devices}
        tightest = min(devices, key=lambda device: budgets[device].room)
        account, budget = runtime.tracker.account(tightest), budgets[tightest]
        history = runtime.history(snapshot.invocations, account, budget, is_training)
        budget = runtime.chastened(budget, account, history)
        room = budget.allowed
        adding = frozenset(value.origin for value, tensor in leaves.items() if tensor.grad_req == "add")
        calls = tuple(
            (each.fitting and each.fitting.serial, each.recording, each.is_net) for each in snapshot.invocations
        )
        away = settling.away_among(leaves)
        key = work.key, group, adding, calls, frozenset(value.origin for value in away)
        choice = self._choices.pop(key, None)
        if self._too_large.get(key, (-1, 0)) >= (runtime.version, room):
            return None
        options = [each.fitting.options for each in snapshot.invocations if each.fitting] or runtime.tracker.defaults
        has_failed = account.ceilings[is_training].nbytes is not None
        circumstances = options, len(runtime.fittings()), has_failed, budget.total, budget.persistent.trained
        is_unsettled = not runtime.keeper.unsettled.isdisjoint(devices)
        if is_unsettled or choice is None or not _suits(choice, room, circumstances):
            self.searches += 1
            traced, keeper = work.graph.on_devices(group), runtime.keeper
            if any([keeper.release_gradients(each, lambda param: not keeper.is_trained(param)) for each in devices]):  # noqa: C419
                return self._decision(work, group)

            def settle(must_grow: bool) -> bool:
                keeper.lend(tensor.param for call in snapshot.calls if call.result for tensor in call.inputs)
                own = {value: tensor for value, tensor in leaves.items() if value.spec.device in group}
                return settling.settle(
                    keeper,
                    traced,
                    own,
                    sorted(devices, key=lambda device: budgets[device].room),
                    lambda: runtime.chastened(
                        runtime.tracker.budget(tightest, leaves.values(), limit, kept), account, history
                    ),
                    lambda room: replace(
                        _request(runtime, snapshot, traced, account, room),
                        pool_room=room if is_training and account.backend.pool != "Unpooled" else None,
                    ),
                    must_grow,
                )

            if is_unsettled:
                if sum(value.nbytes for value in work.graph.extras) > _EXTRAS_SHARE * budget.total:
                    return None
                settle(must_grow=False)
                keeper.unsettled.difference_update(devices)
                return self._decision(work, group)
            search = _Search(runtime, snapshot, traced.residing(away), account, budget)
            if not search.fits and not search.fixed and work.graph.extras:
                self._too_large = {**dict(list(self._too_large.items())[-_MOST_CHOICES:]), key: (runtime.version, room)}
                return None
            if keeper.serves(tightest):
                if search.wants_room and runtime.options_of(snapshot.invocations).splits and settle(must_grow=True):
                    return self._decision(work, group)
            elif not search.fits and not search.fixed:
                lacking = max(search.excess, budget.persistent.update - budget.room)
                if is_training and lacking < budget.persistent.optimizer and runtime.offload_states(tightest):
                    return self._decision(work, group)
            choice = search.choice(circumstances, has_died=room == history.fatal)
        runtime.claims.claim(runtime.spill(tightest), _spilled(choice.program))
        self._choices[key] = choice
        if len(self._choices) > _MOST_CHOICES:
            self._choices.popitem(last=False)
        demand = choice.program.demand
        return Decision(devices, Need(choice, demand.peak, demand.workspace, demand.cached), budget, history, choice)


def _spilled(program: Program) -> int:
    return program.spilled - sum(value.nbytes for value in program.graph.streamed)


def _kept_bytes(work: Work) -> int:
    """Of masks, and of nodes that have run once and hold what their backward pass needs."""
    done = (work.snapshot.nodes[origin] for origin in work.graph.done)
    masks = sum(call.mask.nbytes for call in work.snapshot.calls if call.mask)
    return masks + sum(value.nbytes for node in done for value in (*node.inputs, *node.outputs) if not value.name)


def _fixed_sizes(runtime: Runtime, snapshot: Snapshot, batches: Mapping[int, int]) -> dict[int, int]:
    return {rows: size for rows, size in runtime.micro_batches(snapshot.invocations, batches).items() if size < rows}


def _request(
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


class _Search:
    """One run of the planner, and what the user is to be told of its result."""

    def __init__(self, runtime: Runtime, snapshot: Snapshot, traced: Graph, account: Account, budget: Budget) -> None:
        self._runtime, self._snapshot, self._budget, self._room = runtime, snapshot, budget, budget.allowed
        self._graph, self._options = simplified(traced), runtime.options_of(snapshot.invocations)
        self._device = account.name
        self._rows, self._is_training = assign_rows(self._graph), bool(traced.heads)
        self._has_failed = account.ceilings[self._is_training].nbytes is not None
        self.fixed = _fixed_sizes(runtime, snapshot, self._rows.batches)
        self._lacks_room_outside, self._easing = "", 0
        self._for_the_pool = self._pool_room(account)
        self._planner: Planner | None = None
        with runtime.reporter.progress(self._progress), without_collecting():  # it would walk each tried graph
            self._program = self._checked_program(account)
        self.excess = self._program.need - budget.free
        self.fits = self.excess <= 0

    @property
    def wants_room(self) -> bool:
        """Whether weights or state had better leave a card: nothing fits, or the little room costs more than that."""
        program, staying = self._program, self._budget.persistent.total
        if not self.fits:
            return True
        if self._has_failed or self.fixed or staying < self._room:
            return False
        moving = costs.of_moving(2 * staying + program.demand.moved * bool(program.graph.away), program.config.backend)
        return costs.of_program(program) > _WORTH_MOVING * (
            costs.of_plain_gluon(self._graph, program.config.backend) + moving
        )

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

    def _checked_program(self, account: Account) -> Program:
        graph, runtime = self._graph, self._runtime
        direct = {value: self._snapshot.tensor_of(value) for value in graph.direct if value in graph.differentiated}
        request = _request(runtime, self._snapshot, graph, account, self._room, self.fixed)
        request = replace(request, pool_room=self._for_the_pool)
        while True:
            self._planner = Planner(graph, self._rows, request)
            program, self._planner = self._planner.choose(), None
            more = _spilled(program) - (spill := runtime.spill(account.name)).nbytes
            if more > 0 and request.may_offload and more > (outside := runtime.claims.room_for(spill)).free:
                self._lacks_room_outside = explanations.lacks_room_outside(more, outside)
                request = replace(request, may_offload=False)
                continue
            if program.need > request.room and not self._easing and (easing := self._easing_for(program)):
                self._easing, request = easing, replace(request, room=program.need + easing)
                continue
            if program.need > request.room * _HOPELESS:  # the check would find no room either, so it trusts nothing
                program.config = replace(program.config, by_hand={value.origin for value in direct})
                return program
            is_parted = any(stage.sizes for stage in program.stages)
            added_to = {
                value: direct[value]
                for value in (direct if is_parted else program.config.adding)
                if not is_widened(value)
            }
            statuses = runtime.judge(graph, added_to, self._snapshot)
            by_hand = frozenset(value.origin for value, status in statuses.items() if status is not Status.SOUND)
            if by_hand <= request.config.by_hand:
                return upgraded(program, request)
            request = replace(request, config=replace(request.config, by_hand=by_hand | request.config.by_hand))
            checked = rescheduled(program, by_hand=request.config.by_hand)
            if checked.need <= max(request.room, program.need):  # it still fits, or is still the leanest
                return upgraded(checked, request)

    def choice(self, circumstances: object, has_died: bool) -> CompiledPlan:
        program, budget, graph, batches = self._program, self._budget, self._graph, self._rows.batches
        self._refuse_if_too_large(has_died)
        limits = {}
        if program.config.backend.gpu:
            spare = self._room - program.need
            workspaces.widen(program, min(spare, (self._for_the_pool or 1 << 62) - pooled_need(program)))
            limits = workspaces.confine(program, self._room)
        whole = schedule(graph, [Whole(graph.nodes)], replace(program.config, offloaded=frozenset())).need
        program.config.memo.clear()
        is_asked = self._options.recompute is True and self._is_training
        why = explanations.reason(program, whole, budget, bool(self.fixed), is_asked, self._has_failed, has_died)
        why += explanations.residence(self._runtime.keeper.bytes_away(self._device))
        stages, largest = tuple(explanations.stages_of(program)), explanations.largest_whole(program)
        plans = {
            number: Plan(
                explanations.sizes_of(program, batch, list(batches.values())),
                program.recomputes,
                budget.taken + program.need,
                budget.total,
                why,
                self._snapshot.invocations[number].name,
                stages,
                largest,
                not program.splits_batchnorm,
            )
            for number, batch in batches.items()
        }
        warnings = list(self._warnings())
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
            raise explanations.nothing_fits(self._program, budget, batch, remedy)

    def _warnings(self) -> Iterator[tuple[str, str]]:
        program, budget = self._program, self._budget
        if not self.fits and (not self.fixed or budget.limit):
            yield "exceeded", explanations.exceeded(program, budget)
        as_traced = replace(program, graph=self._graph)
        is_for_batchnorm = self._is_training and self._has_batchnorm and not program.splits_batchnorm
        is_dear = program.is_layer_by_layer or program.demand.moved
        if is_for_batchnorm and is_dear and explanations.slowdown(as_traced) > _NOTABLY_SLOW:
            yield "slow", explanations.is_slow(as_traced, bool(self.fixed))
