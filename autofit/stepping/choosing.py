"""Chooses a program for each group of devices, and remembers the choice for steps with the same graph."""

from __future__ import annotations

import collections
from typing import Hashable, Sequence

from ..devices.accounts import Need
from ..graph.graph import Graph
from ..graph.nodes import ancestors
from ..sizes import MIB
from . import settling
from .budget import Budget
from .decisions import CompiledPlan, Decision
from .runtime import Runtime
from .searching import Search, spilled_by
from .situations import Situation
from .work import Work

_MOST_CHOICES = 128
_NOTABLY_MORE = 1.1  # room, for which a plan is made anew
_EXTRAS_SHARE = 1 / 16  # of the budget, for held values that may push weights off the card


def _suits(choice: CompiledPlan, room: int, circumstances: object) -> bool:
    most = max(choice.room, 0) * _NOTABLY_MORE + MIB
    return choice.circumstances == circumstances and min(choice.program.need, choice.room) <= room <= most


def _may_displace_weights(work: Work, budget: Budget) -> bool:
    return sum(value.nbytes for value in work.graph.extras) <= _EXTRAS_SHARE * budget.total


def _taken_by_extras(graph: Graph) -> int:
    """They themselves, and all that is computed for them alone."""
    needed = ancestors((*graph.heads, *graph.targets))
    own = {value for node in graph.nodes if node not in needed for value in node.outputs}
    return sum(value.nbytes for value in own.union(graph.extras))


def _key(work: Work, group: frozenset[str], situation: Situation) -> Hashable:
    adding = frozenset(value.origin for value, tensor in situation.leaves.items() if tensor.grad_req == "add")
    invocations = work.snapshot.invocations
    calls = tuple((each.fitting and each.fitting.serial, each.recording, each.is_net) for each in invocations)
    return work.key, group, adding, calls, frozenset(value.origin for value in settling.away_among(situation.leaves))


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
        """None if there is no room for the work's extras."""
        runtime = self._runtime
        while True:
            situation = Situation(runtime, work, group)
            budget, key = situation.budget, _key(work, group, situation)
            choice = self._choices.pop(key, None)
            if self._too_large.get(key, (-1, 0)) >= (runtime.version, budget.allowed):
                return None
            circumstances = self._circumstances(situation)
            # A graph without weights, such as a random draw, would let them fill the room that the next one needs.
            is_unsettled = situation.has_weights and not runtime.keeper.unsettled.isdisjoint(situation.devices)
            if not is_unsettled and choice is not None and _suits(choice, budget.allowed, circumstances):
                return self._adopted(situation, key, choice)
            self.searches += 1
            if self._releases_idle_gradients(situation.devices):
                continue
            if is_unsettled:
                if not _may_displace_weights(work, budget):
                    return None
                situation.settle(must_grow=False)
                runtime.keeper.unsettled.difference_update(situation.devices)
                continue
            search = Search(situation)
            if not search.fits and not search.fixed and work.graph.extras:
                # A search that finds nothing is the longest, so none is repeated for a gain that cannot be enough.
                is_in_vain = search.excess > _taken_by_extras(situation.graph) and _may_displace_weights(work, budget)
                if is_in_vain and self._makes_room(situation, search):
                    continue
                recent = list(self._too_large.items())[-_MOST_CHOICES:]
                self._too_large = dict([*recent, (key, (runtime.version, budget.allowed))])
                return None
            if not self._makes_room(situation, search):
                return self._adopted(situation, key, search.choice(circumstances))

    def _circumstances(self, situation: Situation) -> object:
        """What a plan depends on, beside its graph and its room."""
        runtime, budget, invocations = self._runtime, situation.budget, situation.snapshot.invocations
        options = [each.fitting.options for each in invocations if each.fitting] or runtime.tracker.defaults
        return options, len(runtime.fittings()), situation.has_failed, budget.total, budget.persistent.trained

    def _releases_idle_gradients(self, devices: Sequence[str]) -> bool:
        keeper = self._runtime.keeper
        released = [keeper.release_gradients(each, lambda param: not keeper.is_trained(param)) for each in devices]
        return any(released)

    def _makes_room(self, situation: Situation, search: Search) -> bool:
        """By moving weights or state off the device, if the search calls for that."""
        budget = situation.budget
        if self._runtime.keeper.serves(situation.device):
            return search.wants_room and situation.options.splits and situation.settle(must_grow=True)
        if search.fits or search.fixed or not situation.is_training:
            return False
        lacking = max(search.excess, budget.persistent.update - budget.room)
        return lacking < budget.persistent.optimizer and self._runtime.offload_states(situation.device)

    def _adopted(self, situation: Situation, key: Hashable, choice: CompiledPlan) -> Decision:
        self._runtime.claims.claim(self._runtime.spill(situation.device), spilled_by(choice.program))
        self._choices[key] = choice
        if len(self._choices) > _MOST_CHOICES:
            self._choices.popitem(last=False)
        demand = choice.program.demand
        need = Need(choice, demand.peak, demand.workspace, demand.cached)
        return Decision(situation.devices, need, situation.budget, situation.history, choice)
