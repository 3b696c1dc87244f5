"""Plans rest on a model of memory. So the first step near a limit is measured too."""

from __future__ import annotations

import collections
import contextlib
from typing import Callable, ContextManager, Iterator

from ..devices.accounts import Account
from ..devices.base import Meter
from ..internals import native
from ..sizes import MIB
from . import explanations
from .budget import Budget

_NEAR = 0.6  # of the limit
_NOISE_SHARE, _NOISE = 0.03, 2 * MIB  # the heap also has Python's objects, and other threads'


class Overruns:
    def __init__(self, on_overrun: Callable[[str], None]) -> None:
        self._on_overrun = on_overrun
        self._meters: contextlib.ExitStack | None = None
        self.unforeseen: collections.Counter[str] = collections.Counter()  # bytes, by device

    @contextlib.contextmanager
    def while_the_script_waits(self) -> Iterator[None]:
        """At any other time its own arrays would be measured too."""
        with contextlib.ExitStack() as self._meters:
            try:
                yield
            finally:
                self._meters = None

    def measure(self, account: Account, budget: Budget, need: int, is_typical: bool) -> None:
        """Later steps allow for what a typical one has taken beyond its need."""
        if self._meters is None or budget.is_the_devices:
            return
        if _NEAR * budget.total < budget.taken + need <= budget.total and (meter := account.device.limit_meter()):
            self._meters.enter_context(self._measured(account, meter, budget, need, is_typical))

    @contextlib.contextmanager
    def _measured(
        self, account: Account, metering: ContextManager[Meter], budget: Budget, need: int, is_typical: bool
    ) -> Iterator[None]:
        before = native.workspaces(account.ctx).nbytes()
        with metering as meter:
            yield
            used = before + meter.peak()
        if (peak := budget.present + used) > budget.total * (1 + _NOISE_SHARE) + _NOISE:
            self.unforeseen[account.name] += (used - need) * is_typical
            self._on_overrun(explanations.overrun(peak, need, used, budget))
