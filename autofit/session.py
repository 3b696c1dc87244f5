"""The process's state, in one object: the fitted nets, the tape, the dispatcher, and the patches of MXNet."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
from typing import Any, Hashable, Iterator, Mapping, Sequence

from mxnet.gluon import Block

from .devices import recovery
from .errors import AutofitError
from .internals import blocks, chunks, hooks, housing, interrupts, jobs, mirror, native, threads
from .internals.interrupts import held
from .internals.patching import patched
from .options import Options
from .planning.plan import Plan
from .stepping.coverage import Coverage
from .stepping.dispatcher import Dispatcher
from .stepping.fitting import Fitting, Member
from .stepping.reporting import Reporter
from .stepping.runtime import Runtime
from .tracing.tape import Tape
from .tracing.threads import thread
from .tracing.tracer import Tracer, untraced


class Session:
    """It lasts from the first net that is fitted until the last is released."""

    def __init__(self) -> None:
        chunks.is_available()  # later its probe might meet a failed allocation of the script's
        self.coverage = Coverage()
        self.runtime = Runtime(Tape(), self.coverage)
        self.dispatcher = Dispatcher(self.runtime, self.coverage)
        self.tracer = Tracer(self.runtime.tape, self.dispatcher)
        self.finder: Any = None  # of plain trainers' nets, while `autofit.enable` is on
        self.guests = 0  # calls of `apart` that need the patches
        self.measured_peak = 0  # of all steps that were measured
        self._patches, self._watches_horovod = contextlib.ExitStack(), False
        for patch in (
            self.tracer.hooked(),
            housing.housed_by(self.runtime.arrivals),
            interrupts.answered_by(self.dispatcher.note_interrupt),
            hooks.translating_errors(recovery.translate),
            threads.interrupting_stranded_waits(AutofitError),
            jobs.listening_to_peers(self.tracer.before_write, untraced),
        ):
            self._patches.enter_context(patch)
        recovery.start_afresh()

    def fittings(self) -> Sequence[Fitting]:
        return self.coverage.fittings()

    def join(self, net: Block, member: Member) -> Fitting:
        if self.coverage.nets:
            gc.collect()  # a net that the script has dropped must not go on taking a share of the budget
        with held(self.dispatcher.lock):
            if hooks.is_horovod_loaded() and not self._watches_horovod:  # it may be imported after the session begins
                self._watches_horovod = True
                self._patches.enter_context(hooks.before_horovod_writes(self.tracer.before_write))
            fitting = self.coverage.nets.setdefault(id(net), Fitting(net))
            self.set_members(fitting, [*fitting.members, member])
            if member.trainer is None:  # a plain trainer may train it, and calls of a net are not shown to `find`
                self.coverage.find(net)
            for ctx in blocks.devices_of_net(fitting.blocks):
                self.runtime.arrivals.review(str(ctx))
            return fitting

    def leave(self, fitting: Fitting, member: Member) -> None:
        with held(self.dispatcher.lock):
            self.set_members(fitting, [each for each in fitting.members if each is not member])
        self.close_if_idle()

    def set_members(self, fitting: Fitting, members: Sequence[Member]) -> None:
        fitting.set_members(members, {})
        if not members:
            self.coverage.nets.pop(id(fitting.net), None)
        self.coverage.note_nets()
        self.runtime.tracker.recount()
        self.runtime.replan()

    def set_defaults(self, options: Mapping[str, Any] | None) -> None:
        """With options, every block is fitted, with a Trainer or without."""
        self.coverage.is_total = options is not None
        self.runtime.tracker.defaults = Options(**(options or {}), splits=True)
        self.runtime.replan()

    def close_if_idle(self) -> None:
        global _session
        if self.coverage.nets or self.coverage.is_total or self.guests or _session is not self:
            return
        mirror.restore()
        with contextlib.suppress(AutofitError):
            self.dispatcher.isolate()
        if any(tensor.is_named and tensor.requires_grad for tensor in self.runtime.tape.detached):
            return  # its backward pass is still to come, and operators on it must be traced
        if not self.runtime.keeper.close():
            return  # operators on what is still away need the patches
        _session = None
        self._patches.close()
        self.dispatcher.planned.spill.cache_clear()
        native.share_one_workspace(False)


_session: Session | None = None
_lock = threading.RLock()


def current() -> Session:
    """The session, which starts here if there is none."""
    global _session
    with held(_lock):
        if _session is not None and not _session.fittings() and not _session.coverage.is_total:
            gc.collect()
            _session.close_if_idle()
        if _session is None:
            _session = Session()
            _session.set_defaults(None)
        return _session


def running() -> Session | None:
    return _session


class _Silent(Reporter):
    def plan(self, plan: Plan, is_training: bool, device: str, cause: str | None) -> None:
        pass

    def warn(self, key: Hashable, message: str) -> None:
        pass


class _ByThread:
    """Stands for `usual` on the other threads that exist now, and for `own` on this one and on any that it starts."""

    def __init__(self, own: Any, usual: Any) -> None:
        self._own, self._usual, self._others = own, usual, set(threading.enumerate()) - {threading.current_thread()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual if threading.current_thread() in self._others else self._own, name)


@contextlib.contextmanager
def apart(net: Block) -> Iterator[tuple[Tracer, Runtime, Fitting]]:
    """Fits the net for this thread alone, in silence and on a tape of its own. Trainers notice nothing of it."""
    coverage, fitting = Coverage(), Fitting(net)
    coverage.nets[id(net)] = fitting
    coverage.note_nets()
    runtime = Runtime(Tape(), coverage)
    runtime.reporter = _Silent()
    dispatcher, record = Dispatcher(runtime, coverage), recovery.record
    with held(_lock):
        session = current()
        session.guests += 1
    was_spoiled = record.is_spoiled
    try:
        with patched(session.tracer, "tape", lambda usual: _ByThread(runtime.tape, usual)), patched(
            session.tracer, "dispatcher", lambda usual: _ByThread(dispatcher, usual)
        ):
            yield session.tracer, runtime, fitting
    finally:
        runtime.journal.close()
        record.callers.discard(threading.get_ident())
        record.is_spoiled = was_spoiled
        session.guests -= 1
        session.close_if_idle()


def _after_fork() -> None:
    if _session is not None:
        _session.dispatcher.lock = threading.RLock()
        thread.is_off = True


def _at_exit() -> None:
    if _session is not None:
        _session.runtime.journal.close()
    with untraced():
        jobs.leave(getattr(sys, "last_value", None))


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
