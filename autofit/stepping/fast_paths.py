"""Steps that take a guarded fast path to MXNet, untraced, because they repeat one that has room to spare.

Tracing costs milliseconds, which a short step feels. So once a step has fitted twice over for a while, its calls are
logged with their shapes. Later steps are only checked against that log, and are traced from the first call that it
lacks. They cannot be rolled back: so the device is asked before each, and any failed allocation ends all fast paths.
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
from .decisions import Decision
from .eager import Forecast
from .fitting import Fitting
from .runtime import Runtime

CALM_STEPS = 8  # traced, before one takes the fast path
_ROOM_TO_SPARE = 2  # times the need
_DRIFT = 0.05  # of the limit
_MOST_PATHS = 256


@dataclass
class FastPath:
    """All that steps with the same first call have done."""

    calm_steps: int = 0
    patience: int = CALM_STEPS
    most_in_use: dict[str, int] = field(default_factory=dict)  # by device: a little more than when tracing stopped
    results: int = 0  # the bytes of those that the script held when the calm began
    leaves_a_graph: bool = False  # for a later backward pass, as a GAN's generator does
    calls: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    decisions: dict[str, Decision] = field(default_factory=dict)  # the largest, by device
    plans: weakref.WeakKeyDictionary[Fitting, Plan | None] = field(default_factory=weakref.WeakKeyDictionary)


def _has_room_to_spare(decision: Decision) -> bool:
    """A card's pool keeps what a step has taken, so no other process can take that from the next."""
    factor = 1 if decision.is_pooled else _ROOM_TO_SPARE
    return factor * decision.need.total + decision.budget.held <= decision.budget.room


class FastPaths:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._paths: dict[Hashable, FastPath] = {}  # by the first call's signature
        self._circumstances: object = None
        self._first: Hashable = None  # of the open step, while that may add to a routine
        self._calls_before: dict[int, int] = {}
        self.end_step()  # an estimate has a dispatcher of its own, and must be traced

    def _refresh(self) -> None:
        circumstances = self._runtime.version, recovery.record.count
        if self._circumstances != circumstances or len(self._paths) > _MOST_PATHS:
            self._paths, self._circumstances, self._first = {}, circumstances, None

    def forget(self) -> None:
        self._paths = {}

    def ready(self, first: Hashable) -> FastPath | None:
        path = self._paths.get(first)
        return path if path is not None and path.calm_steps >= path.patience else None

    # A step that takes the fast path

    def follow(self, first: Hashable) -> bool:
        """False if the step that begins with this call must be traced after all."""
        self._refresh()
        runtime, path = self._runtime, self.ready(first)
        if path is None or any(tensor.readers for tensor in runtime.tape.stored):
            return False
        if self._has_piled_up(path):
            path.calm_steps, path.patience = 0, path.patience * CALM_STEPS
            return False
        if not all(runtime.admit(decision, can_redo=False) for decision in path.decisions.values()):
            return False
        for fitting, plan in path.plans.items():
            fitting.plan, fitting.training_calls = plan, fitting.training_calls + 1
        self._first, thread.expected = first, dict(path.calls)
        return True

    def _has_piled_up(self, path: FastPath) -> bool:
        """Untraced results are not counted, so the device is watched. Without a limit, asking it for room does that."""
        for device, decision in path.decisions.items():
            account, limit = self._runtime.tracker.account(device), decision.budget.limit
            in_use = account.device.in_use
            if not limit or (device in path.most_in_use and in_use() <= path.most_in_use[device]):
                continue
            recovery.settle(account.ctx)  # the last step may still be running
            if in_use() > path.most_in_use.setdefault(device, in_use() + max(LARGE, int(_DRIFT * limit))):
                return True
        return False

    def depart(self) -> None:
        """What has run stays MXNet's, and holds its memory until backward."""
        path = self._paths.get(self._first, FastPath())
        for device, decision in path.decisions.items():
            self._runtime.tracker.account(device).committed += decision.held
        path.calm_steps, self._first, thread.expected, thread.is_open = 0, None, None, True

    # A step that is traced

    def watch(self, first: Hashable) -> None:
        self._refresh()
        self._first, thread.log = first, None
        if (path := self._paths.get(first, FastPath())).calm_steps >= path.patience - 1:
            self._calls_before = {id(each): each.training_calls for each in self._runtime.fittings()}
            thread.log = collections.Counter([first])

    def rule_out(self) -> None:
        """The open step, and any that it may carry on: what ran untraced can be neither counted nor split."""
        self._paths.pop(self._first, None)
        self._paths = {first: each for first, each in self._paths.items() if not each.leaves_a_graph}
        self._first = None

    def learn(self, forecasts: Sequence[Forecast]) -> None:
        """After a backward pass. The step has run eagerly by these."""
        self._refresh()
        decisions = sorted(
            (decision for each in forecasts for decision in each.decisions), key=lambda decision: decision.need.total
        )
        is_roomy = all(map(_has_room_to_spare, decisions))
        if self._first is None and is_roomy:
            return None
        if not decisions or self._runtime.by_hand or not is_roomy:
            return self.rule_out()
        path = self._paths.setdefault(self._first, FastPath())
        results = sum(
            sum(self._runtime.tape.held_sizes(device).values()) for device in {each.device for each in decisions}
        )
        if path.calm_steps <= 1 or results > path.results + LARGE:  # untraced, nothing would see them pile up
            path.calm_steps, path.results = min(path.calm_steps, 1), results
        path.calm_steps += 1
        path.most_in_use.clear()
        path.leaves_a_graph |= any(each.in_graph for call in self._runtime.tape.run for each in call.living_outputs)
        for decision in decisions:
            if decision.need.total >= path.decisions.get(decision.device, decision).need.total:
                path.decisions[decision.device] = decision
        if thread.log is not None:
            path.calls |= thread.log
            called = (each for each in self._runtime.fittings() if each.training_calls != self._calls_before[id(each)])
            path.plans.update({each: each.plan for each in called})
        return None

    def end_step(self) -> None:
        self._first = thread.log = thread.expected = None
