"""The two ways to run the tape, eagerly where that fits and otherwise by a plan, and the passage between them."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..execution.batchnorm import has_cudnn
from ..internals import casts, invoking, native
from ..internals.graphs import keeping_modes
from ..internals.interrupts import held
from ..tracing.expansion import facts_of
from ..tracing.tape import Tensor
from ..tracing.threads import thread, untraced
from .collectives import Collectives
from .eager import Eager
from .fast_paths import FastPaths
from .planned import Planned
from .runtime import Runtime
from .work import still_owing


class Runner:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.tape = runtime, runtime.tape
        self.lock = threading.RLock()
        self.eager = Eager(runtime, self.step_back)
        self.planned = Planned(runtime)
        self.collectives, self.fast_paths = Collectives(), FastPaths(runtime)
        self.catch_up: Callable[[Sequence[str] | None], None] = lambda _: None  # runs postponed backward passes
        self._failures_seen = recovery.record.count

    def doubt(self) -> None:
        """What has run is rolled back before anything else is done."""
        self._failures_seen = -1

    @property
    def has_missed_a_failure(self) -> bool:
        """The script has met it, so what has run is in doubt."""
        return self._failures_seen != recovery.record.count

    @contextlib.contextmanager
    def working(self, devices: Sequence[str] | None = None, heeds_failures: bool = True) -> Iterator[None]:
        """On these devices, or on any. A pass that was in flight answers for the failures meanwhile by itself."""
        self.catch_up(devices)
        self.runtime.keeper.operators.flush()
        # The script may have left the scope in which its calls had scalars.
        shapes = mx.np_shape() if self.tape.numpy_style and not mx.is_np_shape() else contextlib.nullcontext()
        with held(self.lock), untraced(), shapes, keeping_modes():
            mx.autograd.set_recording(False)
            if heeds_failures and self.has_missed_a_failure:
                self.roll_back()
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
        if is_visiting and not recovery.record.is_in_collective:
            recovery.wait()
            native.release_own_workspaces()

    def roll_back(self) -> None:
        tape, collectives = self.tape, self.collectives
        self.fast_paths.rule_out()
        if collectives.are_kept_waiting(tape.pending):
            self.eager.force(())
        recovery.record.is_in_collective &= not all(collective.is_complete for collective in collectives.of(tape.run))
        collectives.join_graphs((*tape.run, *tape.pending))
        calls = [call for call in (*tape.run, *tape.pending) if facts_of(call).statistics]
        if tape.has_run:
            self.eager.refuse_from_now()
        tape.detach()
        self.planned.owed += [call for call in calls if has_cudnn(call.specs[0].device)]
        self.eager.forecast = None
        casts.forget_casts()

    def step_back(self) -> None:
        """After a failed allocation in calls that ran eagerly."""
        forecast = self.eager.forecast
        self.roll_back()
        self._failures_seen = recovery.record.count
        for decision in forecast.decisions if forecast else ():
            self.runtime.step_back(decision)

    def succeeds(self, action: Callable[[], object] = lambda: None) -> bool:
        """Waits for what has run eagerly. If that has failed, it is rolled back."""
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
            self.roll_back()
            return False
        self.step_back()
        return False

    def commit(self, heads: Sequence[Tensor] = ()) -> bool:
        """Runs all eagerly, and leaves it to MXNet. False if it does not fit, and has been rolled back."""
        tape = self.tape
        if not (self.eager.flush(heads) and self.succeeds()):
            self.roll_back()
            return False
        run = tape.run
        if any(tensor.in_graph for call in run for tensor in call.living_outputs):
            self.eager.claim_for_mxnet(run)
            self.runtime.keeper.lend(tensor.param for call in run for tensor in call.inputs)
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
        is_undecided = any(not (each.requires_grad or each.is_rematerialized) for each in unread)
        if is_undecided or still_owing(self.planned.owed):
            self.planned.run()
