"""The two ways to run the tape, as written where that fits and otherwise by a plan, and the passage between them."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Callable, Iterator, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..internals import casts, invoking, native
from ..internals.graphs import keeping_modes
from ..internals.interrupts import held
from ..tracing.tape import Tensor
from ..tracing.templates import expand, facts_of
from ..tracing.threads import thread, untraced
from ..tracing.writes import protect
from .as_written import AsWritten
from .context import Context
from .meetings import Meetings
from .planned import Planned
from .routines import Routines
from .work import owes_statistics


class Runner:
    def __init__(self, context: Context) -> None:
        self.context, self.tape = context, context.tape
        self.lock = threading.RLock()
        self.as_written = AsWritten(context, functools.partial(protect, self.tape), self.step_back)
        self.planned = Planned(context)
        self.meetings, self.routines = Meetings(), Routines(context)
        self.catch_up: Callable[[Sequence[str] | None], None] = lambda _: None  # runs postponed backward passes
        self._failures_seen = recovery.record.count

    def doubt(self) -> None:
        """What has run is taken back before anything else is done."""
        self._failures_seen = -1

    @property
    def has_missed_a_failure(self) -> bool:
        """The script has met it, so what has run is in doubt."""
        return self._failures_seen != recovery.record.count

    @contextlib.contextmanager
    def working(self, devices: Sequence[str] | None = None) -> Iterator[None]:
        """On these devices, or on any."""
        self.catch_up(devices)
        # The script may have left the scope in which its calls had scalars.
        shapes = mx.np_shape() if self.tape.numpy_style and not mx.is_np_shape() else contextlib.nullcontext()
        with held(self.lock), untraced(), shapes, keeping_modes():
            mx.autograd.set_recording(False)
            if self.has_missed_a_failure:
                self.take_back()
                self._failures_seen = recovery.record.count
            try:
                yield
            finally:
                self._failures_seen = recovery.record.count if self._failures_seen >= 0 else -1

    @contextlib.contextmanager
    def leaving_no_workspace(self) -> Iterator[None]:
        """For a thread that only reads, as GluonCV's metrics do. MXNet never frees the workspace of one that ends."""
        is_visiting = thread.step < 0 and threading.current_thread() is not threading.main_thread()
        yield
        if is_visiting and not recovery.record.is_meeting:
            recovery.wait()
            native.release_own_workspaces()

    def take_back(self) -> None:
        tape, meetings = self.tape, self.meetings
        self.routines.rule_out()
        if meetings.are_kept_waiting(tape.pending):
            self.as_written.force(())
        recovery.record.is_meeting &= not all(meeting.is_complete for meeting in meetings.of(tape.run))
        meetings.join_graphs((*tape.run, *tape.pending))
        calls = [call for call in (*tape.run, *tape.pending) if facts_of(call).statistics]
        if tape.has_run:
            self.as_written.refuse_from_now()
        tape.detach()
        self.planned.owed += [each for call in calls for each in expand(call) if owes_statistics(each)]
        self.as_written.forecast = None
        casts.forget_casts()

    def step_back(self) -> None:
        """After a failed allocation in calls that ran as written."""
        forecast = self.as_written.forecast
        self.take_back()
        self._failures_seen = recovery.record.count
        for share in forecast.shares if forecast else ():
            account = self.context.books.account(share.device)
            self.context.step_back(account, share.need.total, bool(forecast and forecast.is_training), True)

    def succeeds(self, action: Callable[[], object] = lambda: None) -> bool:
        """Waits for what has run as written. If that has failed, it is taken back."""
        if all(call.is_view for call in self.tape.latest_run()):
            action()
            return True
        try:
            with recovery.attempt():
                action()
            return True
        except AllocationFailed as failure:
            failure.__traceback__ = None
        except mx.MXNetError:  # a plan meets it again, and can tell whose it is
            self.take_back()
            return False
        self.step_back()
        return False

    def commit(self, heads: Sequence[Tensor] = ()) -> bool:
        """Runs all as written, and leaves it to MXNet. False if it does not fit, and has been taken back."""
        tape = self.tape
        if not (self.as_written.flush(heads) and self.succeeds()):
            self.take_back()
            return False
        run = tape.run
        if any(tensor.in_graph for call in run for tensor in call.living_outputs):
            self.as_written.claim_for_mxnet(run)
        tape.commit(run)
        return True

    def compute(self, tensor: Tensor) -> NDArray:
        """By a plan. A view is made from its base, so that the two share memory."""
        if tensor.data is None:
            call = tensor.producer
            if call is not None and call.is_view:
                (view,) = invoking.apply(call.op, True, [self.compute(call.inputs[0])], tensor.spec)
                self.tape.store(tensor, view.detach())
                if not tensor.requires_grad:
                    tensor.call = tensor.producer = None
            else:
                self.planned.run([tensor])
        return tensor.array

    def decide_on_held(self) -> None:
        unread = (each for each in self.tape.detached if each.is_held and each.data is None and not each.is_leaf)
        is_undecided = any(not (each.requires_grad or each.is_recipe) for each in unread)
        if is_undecided or any(map(owes_statistics, self.planned.owed)):
            self.planned.run()
