"""Telling the user: plans through `logging`, and departures from the script as warnings, each once."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import time
import warnings
from typing import Callable, Hashable, Iterator, Mapping

from ..errors import AutofitWarning
from ..execution.check import Status
from ..internals.interrupts import undoing
from ..planning.plan import Plan
from .explanations import some_of

logger = logging.getLogger("autofit")
SLOW = "slow"  # the key of a notice that goes with the plans, since it tells of no departure from the script
_SMALL_STACK = 512 << 10
_PATIENCE, _BETWEEN_REPORTS = 2, 5  # seconds


class _UnlessConfigured(logging.Handler):
    """Prints where the script has set up no logging, which would hide all below WARNING."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class Reporter:
    def __init__(self) -> None:
        self._said: set[Hashable] = set()
        self._trained: set[str] = set()
        self.plans: dict[str, Plan] = {}  # the latest of each net, for the summary
        self.fullest: Plan | None = None  # the plan with the highest peak
        self.is_exact = True
        self._doing: list[Callable[[], str]] = []

    def has_said(self, key: Hashable) -> bool:
        return key in self._said

    def _is_new(self, key: Hashable) -> bool:
        is_new = key not in self._said
        self._said.add(key)
        return is_new

    def plan(self, plan: Plan, is_training: bool, device: str, cause: str | None) -> None:
        """A plan that merely recurs, as with changing lengths, is not told again."""
        self.fullest = plan if self.fullest is None or plan.peak > self.fullest.peak else self.fullest
        self.is_exact &= plan.is_exact
        if not is_training and plan.is_plain:
            if plan.net not in self._trained and plan.peak >= self.plans.get(plan.net, plan).peak:
                self.plans[plan.net] = plan
            return
        self._trained.update([plan.net] * is_training)
        where = device if is_training else f"{device}, evaluation"
        self.plans[plan.net if is_training else f"{plan.net}, evaluation"] = plan
        shape = plan.micro_batch * (len(plan.sizes) > 1), len(plan.sizes), plan.strategy, bool(plan.moved)
        if self._is_new((plan.net, where, shape)) or cause:
            logger.info("autofit (%s, %s): %s%s", plan.net, where, plan.one_line(), f" ({cause})" if cause else "")

    @contextlib.contextmanager
    def progress(self, doing: Callable[[], str]) -> Iterator[None]:
        """Says what is being done, every few seconds, once it has taken long. The innermost speaks."""
        is_outermost = not self._doing
        self._doing.append(doing)
        with undoing(
            functools.partial(self._doing.remove, doing)
        ), self._telling() if is_outermost else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _telling(self) -> Iterator[None]:
        done, start = threading.Event(), time.monotonic()

        def tell() -> None:
            seconds = _PATIENCE
            while not done.wait(seconds):
                for doing in self._doing[-1:]:
                    logger.info("autofit: %s (%.0f s)", doing(), time.monotonic() - start)
                seconds = _BETWEEN_REPORTS

        with undoing(done.set):
            # Under a resource limit, the usual stack of 8 MiB would come off the budget.
            with undoing(functools.partial(threading.stack_size, threading.stack_size(_SMALL_STACK))):
                threading.Thread(target=tell, name="autofit-progress", daemon=True).start()
            yield

    def warn(self, key: Hashable, message: str) -> None:
        if not self._is_new(key):
            return
        if key == SLOW:
            logger.info("autofit: %s", message)
        else:
            warnings.warn(message, AutofitWarning, stacklevel=2)

    def verdicts(self, statuses: Mapping[str, Status]) -> None:
        for status, why in (
            (Status.FAULTY, 'MXNet accumulates the gradient of {} wrongly under grad_req="add".'),
            (Status.SPARSE, 'MXNet cannot be trusted to accumulate the sparse gradient of {} under grad_req="add".'),
        ):
            if names := [name for name, each in statuses.items() if each is status and self._is_new((status, name))]:
                self.warn(
                    tuple(names), why.format(some_of(names)) + " autofit sums it by hand, which keeps training right."
                )
