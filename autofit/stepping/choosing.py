"""Chooses a program for each group of devices, and remembers the choice for steps with the same graph."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import Hashable

from ..devices.accounts import Need
from ..internals.arrays import computing_device
from ..sizes import MIB
from . import settling
from .decisions import CompiledPlan, Decision
from .outlook import Outlook
from .runtime import Runtime
from .searching import Search, outlook_of, request_for, spilled_by
from .work import Work

_MOST_CHOICES = 128
_NOTABLY_MORE = 1.1  # room, for which a plan is made anew
_EXTRAS_SHARE = 1 / 16  # of the budget, for held values that may push weights off the card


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

    def outlook(self, work: Work, group: frozenset[str]) -> tuple[str, Outlook]:
        """With the device that it is for."""
        runtime, snapshot, graph = self._runtime, work.snapshot, work.graph.on_devices(group)
        leaves, limit = (
            list(map(snapshot.tensor_of, snapshot.leaves)),
            runtime.options_of(snapshot.invocations).memory_limit,
        )
        budgets = {each: runtime.tracker.budget(each, leaves, limit, _kept_bytes(work)) for each in _devices_of(group)}
        devices = sorted(budgets, key=lambda device: budgets[device].room)
        request = request_for(runtime, snapshot, graph, runtime.tracker.account(devices[0]), 0)
        return devices[0], outlook_of(runtime, snapshot, graph, devices, budgets[devices[0]], request)

    def _decision(self, work: Work, group: frozenset[str]) -> Decision | None:
        runtime, snapshot, is_training = self._runtime, work.snapshot, bool(work.graph.heads)
        leaves = {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        limit = runtime.options_of(snapshot.invocations).memory_limit
        devices, kept = _devices_of(group), _kept_bytes(work)
        settling.prepare(runtime.keeper, leaves.values(), is_training)
        budgets = {device: runtime.tracker.budget(device, leaves.values(), limit, kept) for device in devices}
        in_order = sorted(devices, key=lambda device: budgets[device].room)
        tightest = in_order[0]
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
                with runtime.reporter.progress(lambda: "sharing the card between the weights and the step"):
                    return settling.settle(
                        keeper,
                        traced,
                        own,
                        in_order,
                        lambda: runtime.chastened(
                            runtime.tracker.budget(tightest, leaves.values(), limit, kept), account, history
                        ),
                        lambda room: replace(
                            request_for(runtime, snapshot, traced, account, room),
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
            search = Search(runtime, snapshot, traced, in_order, budget)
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
        runtime.claims.claim(runtime.spill(tightest), spilled_by(choice.program))
        self._choices[key] = choice
        if len(self._choices) > _MOST_CHOICES:
            self._choices.popitem(last=False)
        demand = choice.program.demand
        return Decision(devices, Need(choice, demand.peak, demand.workspace, demand.cached), budget, history, choice)


def _devices_of(group: frozenset[str]) -> list[str]:
    """Those whose memory counts."""
    devices = sorted({computing_device(device) for device in group})
    return [device for device in devices if device.startswith("gpu")] or devices


def _kept_bytes(work: Work) -> int:
    """Of masks, and of nodes that have run once and hold what their backward pass needs."""
    done = (work.snapshot.nodes[origin] for origin in work.graph.done)
    masks = sum(call.mask.nbytes for call in work.snapshot.calls if call.mask)
    return masks + sum(value.nbytes for node in done for value in (*node.inputs, *node.outputs) if not value.name)
