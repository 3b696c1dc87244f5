"""Steps that go straight through to MXNet, untraced, because they repeat one that has room to spare.

Tracing costs milliseconds, which a short step feels. So once a step has fitted twice over for a while, its calls are
logged with their shapes. Later steps are only checked against that log, and are traced from the first call that it
lacks. They cannot be taken back: so the device is asked before each, and any failed allocation ends all routines.
"""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from typing import Hashable, Sequence

from ..devices import recovery
from ..planning.plan import Plan
from ..tracing.results import LARGE
from ..tracing.threads import thread
from .as_written import Forecast, Share
from .context import Context
from .fitting import Fitting

CALM_STEPS = 8  # traced, before one goes straight through
_ROOM_TO_SPARE = 2  # times the need
_DRIFT = 0.05  # of the limit
_MOST_ROUTINES = 256


@dataclass
class Routine:
    """All that steps with the same first call have done."""

    calm_steps: int = 0
    patience: int = CALM_STEPS
    most_in_use: dict[str, int] = field(default_factory=dict)  # by device: a little more than when tracing stopped
    results: int = 0  # the bytes of those that the script held when the calm began
    leaves_a_graph: bool = False  # for a later backward pass, as a GAN's generator does
    calls: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    shares: dict[str, Share] = field(default_factory=dict)  # the largest, by device
    plans: weakref.WeakKeyDictionary[Fitting, Plan | None] = field(default_factory=weakref.WeakKeyDictionary)


def _has_room_to_spare(share: Share) -> bool:
    return _ROOM_TO_SPARE * share.need.total + share.budget.held <= share.budget.room


class Routines:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._routines: dict[Hashable, Routine] = {}  # by the first call's signature
        self._circumstances: object = None
        self._first: Hashable = None  # of the open step, while that may add to a routine
        self._calls_before: dict[int, int] = {}
        self.end_step()  # an estimate has an engine of its own, and must be traced

    def _refresh(self) -> None:
        circumstances = self._context.version, recovery.record.count
        if self._circumstances != circumstances or len(self._routines) > _MOST_ROUTINES:
            self._routines, self._circumstances, self._first = {}, circumstances, None

    def forget(self) -> None:
        self._routines = {}

    def ready(self, first: Hashable) -> Routine | None:
        routine = self._routines.get(first)
        return routine if routine is not None and routine.calm_steps >= routine.patience else None

    # A step that goes straight through

    def follow(self, first: Hashable) -> bool:
        """False if the step that begins with this call must be traced after all."""
        self._refresh()
        context, routine = self._context, self.ready(first)
        if routine is None or any(tensor.readers for tensor in context.tape.stored):
            return False
        if self._has_piled_up(routine):
            routine.calm_steps, routine.patience = 0, routine.patience * CALM_STEPS
            return False
        for device, share in routine.shares.items():
            if not context.admit(context.books.account(device), share.need, share.budget, can_redo=False):
                return False
        for fitting, plan in routine.plans.items():
            fitting.plan, fitting.training_calls = plan, fitting.training_calls + 1
        self._first, thread.expected = first, dict(routine.calls)
        return True

    def _has_piled_up(self, routine: Routine) -> bool:
        """Untraced results are not counted, so the device is watched. Without a limit, asking it for room does that."""
        for device, share in routine.shares.items():
            account, limit = self._context.books.account(device), share.budget.limit
            in_use = account.device.in_use
            if not limit or (device in routine.most_in_use and in_use() <= routine.most_in_use[device]):
                continue
            recovery.settle(account.ctx)  # the last step may still be running
            if in_use() > routine.most_in_use.setdefault(device, in_use() + max(LARGE, int(_DRIFT * limit))):
                return True
        return False

    def depart(self) -> None:
        """What has run stays MXNet's, and holds its memory until backward."""
        routine = self._routines.get(self._first, Routine())
        for device, share in routine.shares.items():
            self._context.books.account(device).committed += share.held
        routine.calm_steps, self._first, thread.expected, thread.is_open = 0, None, None, True

    # A step that is traced

    def watch(self, first: Hashable) -> None:
        self._refresh()
        self._first, thread.log = first, None
        if (routine := self._routines.get(first, Routine())).calm_steps >= routine.patience - 1:
            self._calls_before = {id(each): each.training_calls for each in self._context.fittings()}
            thread.log = collections.Counter([first])

    def rule_out(self) -> None:
        """The open step, and any that it may carry on: what ran untraced can be neither counted nor split."""
        self._routines.pop(self._first, None)
        self._routines = {first: each for first, each in self._routines.items() if not each.leaves_a_graph}
        self._first = None

    def learn(self, forecasts: Sequence[Forecast]) -> None:
        """After a backward pass. The step has run as written by these."""
        self._refresh()
        shares = sorted((share for each in forecasts for share in each.shares), key=lambda share: share.need.total)
        is_roomy = all(map(_has_room_to_spare, shares))
        if self._first is None and is_roomy:
            return None
        if not shares or self._context.by_hand or not is_roomy:
            return self.rule_out()
        routine = self._routines.setdefault(self._first, Routine())
        results = sum(
            sum(self._context.tape.held_sizes(device).values()) for device in {each.device for each in shares}
        )
        if routine.calm_steps <= 1 or results > routine.results + LARGE:  # untraced, nothing would see them pile up
            routine.calm_steps, routine.results = min(routine.calm_steps, 1), results
        routine.calm_steps += 1
        routine.most_in_use.clear()
        routine.leaves_a_graph |= any(each.in_graph for call in self._context.tape.run for each in call.living_outputs)
        for share in shares:
            if share.need.total >= routine.shares.get(share.device, share).need.total:
                routine.shares[share.device] = share
        if thread.log is not None:
            routine.calls |= thread.log
            called = (each for each in self._context.fittings() if each.training_calls != self._calls_before[id(each)])
            routine.plans.update({each: each.plan for each in called})
        return None

    def end_step(self) -> None:
        self._first = thread.log = thread.expected = None
