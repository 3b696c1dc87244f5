"""Each device's books: how much it lets training hold, and what MXNet keeps on it from earlier steps."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable, Hashable, NamedTuple

from ..internals import native
from ..internals.arrays import context_of
from ..planning.ceilings import Ceiling
from ..sizes import MIB
from . import device_of, recovery
from .backends import backend_of
from .kernels import KernelCache

_USABLE_SHARE = {False: 0.93, True: 0.995}  # of the free memory; a card's pool is modelled, a CPU's heap is not
_NOTABLE_CHANGE = 0.1
_MOST_WARM = 48
_TRIFLING_CACHES = 32 * MIB
_REGROWTH = 1.15
_LOOK_FOR_RELIEF_EVERY = {False: 1, True: 8}  # steps; on a card a look empties the pool


class Need(NamedTuple):
    """What one way of running a step takes, beside what exists before it."""

    key: Hashable
    arrays: int
    workspace: int
    resident: int  # what stays between steps, the workspace apart: kernels, and static_alloc's buffers

    @property
    def total(self) -> int:
        return self.arrays + self.workspace + self.resident


class Account:
    def __init__(self, name: str, shed: Callable[[], None]) -> None:
        self.name, self.ctx, self._shed = name, context_of(name), shed
        self.device, self.kernels = device_of(self.ctx), KernelCache()
        backend = backend_of(self.ctx)
        self.backend = replace(backend, backward_bulk=1 if native.can_unbulk() else backend.eager_bulks[1])
        self.granted: int | None = None  # a budget that the device has been found to enforce
        self.ceilings = {True: Ceiling(), False: Ceiling()}  # for training, and for evaluation
        self.committed = 0  # held for backward by graphs that were left to MXNet
        self.warm: dict[Hashable, Need] = {}
        self._capacity: int | None = None
        self._read_at = 0.0
        self._steps = 0

    def _resident(self) -> int:
        return sum(need.resident for need in self.warm.values()) + native.workspaces(self.ctx).nbytes()

    def _read_capacity(self, present: int, roughly: bool = False) -> int:
        recovery.wait()
        self._read_at = time.monotonic()
        room = self.device.rough_room() if roughly else self.device.room()
        return present + self._resident() + int(room * _USABLE_SHARE[self.backend.gpu])

    def capacity(self, present: int) -> int:
        """The most that the device lets training hold, the pool's reserve apart. `present` is what it holds now."""
        if self._capacity is None:
            self._capacity = self._read_capacity(present)
        return self._capacity

    @property
    def known_capacity(self) -> int | None:
        return self._capacity

    def forget_capacity(self) -> None:
        self._capacity = None

    def review(self, present: Callable[[], int]) -> bool:
        """Between steps, notices memory that others have taken or returned. True if plans may no longer hold."""
        self._steps += 1
        has_changed = False
        if self.granted is not None and self._steps % _LOOK_FOR_RELIEF_EVERY[self.backend.gpu] == 0:
            free = self.granted - present() - self._resident()
            if self.device.grants(free + int(self.granted * (_REGROWTH - 1)) + 8 * MIB):
                self.granted, self._capacity, has_changed = None, None, True
        if self._capacity is not None and time.monotonic() - self._read_at > self.device.review_seconds:
            before, now = self._capacity, present()
            for roughly in (True, False):
                if abs(self._read_capacity(now, roughly) - before) <= _NOTABLE_CHANGE * before:
                    return has_changed
            # It is read again for the next plan, when the script has let go of the last step's graph.
            self._capacity, has_changed = None, True
        return has_changed

    def warm_up(self, need: Need, spare: int, budget: int) -> None:
        """Frees what MXNet keeps from other kinds of step, where that would eat into this one's room."""
        is_new = need.key not in self.warm
        if is_new and not self.backend.gpu:
            if self.kernels.is_full(budget):
                self._shed()
                self.kernels.empty()
                self._shed()
            self.kernels.note(need.key, need.resident)
        others = sum(each.resident for key, each in self.warm.items() if key != need.key)
        if others or is_new:
            excess = others + max(0, native.workspaces(self.ctx).nbytes() - need.workspace)
            largest = max(each.total for each in (need, *self.warm.values()))
            if excess > min(spare, max(_TRIFLING_CACHES, 2 * largest)) or len(self.warm) > _MOST_WARM:
                self._shed()
        self.warm[need.key] = need

    def confine(self, need: Need, room: int | None, was_warm: bool) -> None:
        """`room` is what the limit leaves for the step, and for what MXNet keeps from earlier ones."""
        if self.device.can_confine:
            resident = self._resident() - need.resident * (not was_warm)
            self.device.confine(None if room is None else room - resident, need.total - resident)

    def grants(self, need: Need, is_sure: bool, was_warm: bool) -> bool:
        """Asks the device before a step: a refusal there harms nothing.

        Where the user has set the budget, only a refusal that the step itself would meet is worth having.
        """
        asked = 0.85 * need.total if is_sure else 1.02 * need.total + MIB
        asked -= was_warm * need.resident + min(need.workspace, native.workspaces(self.ctx).nbytes())
        if need.total < MIB or asked < MIB:
            return True
        asked -= self.device.reserve
        if self.device.grants(int(asked)):
            return True
        recovery.settle(self.ctx)
        return self.device.grants(int(asked))

    def find_granted(self, present: int, at_most: int) -> bool:
        """Lowers the budget to what the device would give now, found by asking. False if it gives `at_most`."""
        self._shed()
        low, high = 0, max(1, at_most)
        if self.device.grants(high):
            return False
        while high - low > max(high // 200, 4096):
            middle = (low + high) // 2
            low, high = (middle, high) if self.device.grants(middle) else (low, middle)
        self.granted = max(1, present + low)
        return True
