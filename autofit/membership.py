"""A trainer's share in a net's fitting, whatever class the trainer has."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, Sequence

import mxnet as mx
from mxnet.gluon import Block, ParameterDict, Trainer
from mxnet.ndarray import NDArray

from . import session
from .devices import recovery
from .errors import OutOfMemoryError, UsageError
from .internals import casts, mirror, nesting, optimizers
from .internals.interrupts import held, interruptible
from .options import checked, checked_axis
from .planning.plan import Plan
from .profile import Profile
from .tracing.tracer import is_inside_a_block, untraced

_STATE_TRIES = 3


def require_net(net: Any, usage: str) -> None:
    if isinstance(net, (ParameterDict, dict, list, tuple)):
        raise UsageError(
            f"autofit needs the net itself, not a {type(net).__name__} of parameters, because it splits the net's "
            f"calls. Write {usage}."
        )
    if not isinstance(net, Block):
        raise UsageError(f"autofit needs a gluon.Block, not a {type(net).__name__}. Write {usage}.")


@interruptible
def before_exchange(trainer: Trainer) -> None:
    """For an `allreduce_grads` that the script calls by itself."""
    if (running := session.running()) is not None:
        running.dispatcher.finish_gradients()
    optimizers.set_up_store(trainer)


@interruptible
def guarded_update(
    trainer: Trainer, memberships: Sequence[Membership], batch_size: float, update: Callable[[], None]
) -> None:
    """Makes the trainer's update, if the gradients are sound."""

    def before_update() -> None:
        for membership in memberships:
            membership.before_update(batch_size)

    may_queue = not any(each.fitting.gauge for each in memberships)  # which is read before the update
    (memberships[0].session if memberships else session.current()).dispatcher.update(
        trainer, update, before_update, may_queue
    )
    for membership in memberships:
        membership.after_update()


def _with_mirror(options: Mapping[str, Any]) -> Mapping[str, Any]:
    is_asked_for = mirror.take_over() and options.get("recompute", "auto") == "auto"
    return {**options, "recompute": True} if is_asked_for else options


class Membership:
    def __init__(self, net: Block, trainer: Trainer | None, **options: Any) -> None:
        options = checked(**options)
        self.trainer = trainer
        self.session = session.current()
        self.options: Mapping[str, Any] = _with_mirror(options)
        self.profile = Profile()
        self.fitting = self.session.join(net, self)
        self._calls_at_last_step = self.fitting.training_calls, -1
        self._has_updated = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the net, and a pickle, are free of autofit."""
        return bool, ()

    def set_options(self, options: Mapping[str, Any]) -> None:
        self.options = _with_mirror(options)
        self.session.set_members(self.fitting, self.fitting.members)

    @property
    @interruptible
    def plan(self) -> Plan | None:
        self.session.dispatcher.preview()
        return self.fitting.plan

    @interruptible
    def forward_backward(self, function: Callable[..., Any], batch: tuple[Any, ...], batch_axis: Any) -> Any:
        if not callable(function):
            raise UsageError("forward_backward takes the function first, then the batch: forward_backward(fn, x, y).")
        if mx.autograd.is_recording() or is_inside_a_block():
            raise UsageError(
                "forward_backward records by itself: call it outside autograd.record() and outside the net."
            )
        if not nesting.flatten(batch)[0]:
            raise UsageError(
                "forward_backward found no NDArray in the batch: pass the rows as NDArrays, after the function."
            )
        with mx.autograd.record():
            result = self.session.tracer.enter_function(self.fitting, function, batch, checked_axis(batch_axis))
        loss = next((each for each in nesting.leaves(result) if isinstance(each, NDArray)), None)
        if loss is None:
            raise UsageError("forward_backward's function must return a loss, or a tuple that begins with one.")
        loss.backward()
        return result

    def before_update(self, batch_size: float) -> None:
        """Gives the optimizer its state, so that the update can run to its end."""
        fitting, dispatcher = self.fitting, self.session.dispatcher
        with held(dispatcher.lock):
            casts.forget_casts()
            if (
                fitting.training_calls == self._calls_at_last_step[0]
                and dispatcher.calls != self._calls_at_last_step[1]
            ):
                dispatcher.runtime.reporter.warn(
                    ("unfitted step", fitting.serial),
                    "This step follows no call of the net itself, so micro_batch and batch_axis did not apply, and "
                    "only the blocks that were called were fitted. Call net(x), not net.forward(x).",
                )
            self._calls_at_last_step = fitting.training_calls, dispatcher.calls
            if not self._has_updated:
                self._create_states(batch_size)
            if fitting.plan is not None:
                measured = fitting.gauge.read() if fitting.gauge else None
                self.profile._record(fitting.plan, measured, fitting.cause)
                self.session.measured_peak = max(self.session.measured_peak, measured or 0)
                fitting.cause = None

    def after_update(self) -> None:
        recovery.note_update()
        if not self._has_updated:
            self._has_updated = True
            self.session.runtime.tracker.recount()

    def _create_states(self, batch_size: float) -> None:
        keeper = self.session.runtime.keeper
        for _ in range(_STATE_TRIES):
            try:
                with mx.autograd.pause(), recovery.attempt():
                    missing = optimizers.missing_states(self.trainer, batch_size)
                    with keeper.operators.pinning():
                        optimizers.create_states(missing)
                    keeper.after_making_states(self.trainer)
                return
            except recovery.AllocationFailed as failure:
                cause = failure.cause
            with untraced():
                self.session.runtime.tracker.shed()
        raise OutOfMemoryError(
            f"There is no memory for the optimizer's state ({cause}). No weight has been updated. Free the device, or "
            "use an optimizer with less state, such as SGD."
        )

    def close(self) -> None:
        self.session.leave(self.fitting, self)


@contextlib.contextmanager
def recomputing(net: Block) -> Iterator[None]:
    """`autofit.recompute(net)`, for a while."""
    membership = Membership(net, None, recompute=True, remember=False)
    try:
        yield
    finally:
        membership.close()
