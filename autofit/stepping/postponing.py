"""Backward passes that wait for those of the other cards.

A pass ends with a wait, since a failure must show while the step can be redone. Under `for loss in losses:
loss.backward()` the cards would then take turns. So each pass waits for the last, and all run as one, unless the
script does anything before that which could tell.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterable

from ..devices import recovery
from ..internals import blocks, hooks
from ..internals.interrupts import held
from ..tracing.threads import thread
from .work import Backward, as_one


def _devices(backward: Backward) -> set[str]:
    return {tensor.spec.device for tensor in (*backward.heads, *backward.leaves)}


def _all_cards(backward: Backward) -> set[str]:
    param = next((tensor.param for tensor in backward.leaves if tensor.param is not None), None)
    return {str(ctx) for ctx in blocks.devices_of(param) if ctx.device_type == "gpu"} if param else set()


class Postponed:
    def __init__(self, run: Callable[[Backward], None], lock: Callable[[], contextlib.AbstractContextManager]) -> None:
        self._run, self._lock = run, lock
        self._passes: list[Backward] = []
        self._covered: set[str] = set()
        self._watching = contextlib.ExitStack()

    def backward(self, backward: Backward) -> None:
        request, cards = backward.request, _all_cards(backward)
        devices = _devices(backward) if len(cards) > 1 else set()
        is_usual = not (request.variables or request.create_graph or request.retain) and request.train_mode
        if not (is_usual and devices and devices < cards):
            self.flush()
            return self._run(backward)
        with held(self._lock()):
            self.flush(devices)
            if not self._passes:
                self._watching.enter_context(hooks.before_using_arrays(self._before_use))
            self._passes.append(backward)
            self._covered |= devices
            return self.flush() if cards <= self._covered else None

    def drop(self) -> None:
        """Their gradients are then missing, so no update may follow."""
        recovery.record.is_spoiled |= bool(self._passes)
        self._passes, self._covered = [], set()
        self._watching.close()

    def _before_use(self, devices: Iterable[str] | None) -> None:
        if not thread.is_off:
            self.flush(devices)

    def flush(self, devices: Iterable[str] | None = None) -> None:
        """Runs them, if one is on any of these devices. None stands for all."""
        if not self._passes:
            return
        with held(self._lock()):
            if self._passes and (devices is None or not self._covered.isdisjoint(devices)):
                passes, self._passes, self._covered = self._passes, [], set()
                self._watching.close()
                self._run(as_one(passes))
