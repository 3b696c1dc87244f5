"""Takes each backward pass to its end: at once, together with the other cards', or after the update has been queued.

A pass ends with a wait, since a failure must show while the step can be redone. Under `for loss in losses:
loss.backward()` the cards would then take turns, so each pass is postponed until the last, and all run as one. And one
card would idle while Python queues the update, so there the pass is left in flight. Either way, all is caught up with
before the script does anything that could tell.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterable

from mxnet.gluon import Trainer

from ..devices import recovery
from ..internals import blocks, casts, hooks
from ..internals.interrupts import held
from ..internals.storage import without_collecting
from ..tracing.threads import thread, untraced
from . import backward, queued_update
from .in_flight import InFlight, Pass
from .phases import Event, Phase, StepState
from .runner import Runner
from .work import Backward, as_one


def _devices(backward: Backward) -> set[str]:
    return {tensor.spec.device for tensor in (*backward.heads, *backward.leaves)}


def _all_cards(backward: Backward) -> set[str]:
    param = next((tensor.param for tensor in backward.leaves if tensor.param is not None), None)
    return {str(ctx) for ctx in blocks.devices_of(param) if ctx.device_type == "gpu"} if param else set()


class Passes:
    def __init__(self, runner: Runner, state: StepState, end_step: Callable[[], None]) -> None:
        self._runner, self._state, self._end_step = runner, state, end_step
        self._postponed: list[Backward] = []
        self._flying: tuple[Backward, Pass[None], InFlight] | None = None
        self._devices: set[str] = set()  # of either
        self._watching = contextlib.ExitStack()
        self._can_queue_update = False  # as far as the last update has shown

    def begin(self, asked: Backward) -> None:
        request, cards = asked.request, _all_cards(asked)
        devices = _devices(asked) if cards else set()
        is_usual = not (request.variables or request.create_graph or request.retain) and request.train_mode
        if is_usual and devices and devices < cards:
            return self._postpone(asked, devices, cards)
        self.catch_up()
        may_fly = (
            self._can_queue_update
            and is_usual
            and len(devices) == 1
            and self._state.phase is Phase.TRACED
            and threading.current_thread() is threading.main_thread()
            and asked.can_be_redone
            and not asked.leaves_the_tape
        )
        return self._start(asked, may_fly)

    def _postpone(self, asked: Backward, devices: set[str], cards: set[str]) -> None:
        with held(self._runner.lock):
            self.land()
            self.catch_up(devices)
            self._postponed.append(asked)
            self._watch(Event.POSTPONE, devices)
            if cards <= self._devices:
                self.catch_up()

    def _start(self, asked: Backward, may_fly: bool) -> None:
        self._advance(asked, backward.run(self._runner, asked, may_fly), None)

    def _advance(self, asked: Backward, work: Pass[None], is_sound: bool | None) -> None:
        """Runs the pass on, from its start if `is_sound` is None, until it ends or is in flight."""
        runner, request, flight = self._runner, asked.request, None
        runtime, is_new = runner.runtime, is_sound is None
        try:
            if is_new:
                asked.refuse_if_cleared()  # which leaves the gradients as they are
            with contextlib.nullcontext() if request.variables else recovery.gradient_at_stake():
                if is_new:
                    recovery.refuse_if_unanswered()
                # A full collection takes Python a fifth of a second, and a pass makes many objects that soon go.
                with runner.working(
                    heeds_failures=is_new
                ), runtime.overruns.while_the_script_waits(), without_collecting():
                    with contextlib.suppress(StopIteration):
                        flight = next(work) if is_sound is None else work.send(is_sound)
                    if flight is not None:
                        self._flying = asked, work, flight
                        self._watch(Event.QUEUE, {flight.device})
                    elif not request.retain:
                        runner.fast_paths.learn(runner.eager.forecasts)
        finally:
            casts.forget_casts()
            if flight is None:
                if not request.retain and not runner.collectives.early:
                    with runner.working():
                        self._end_step()
                runtime.cause = None
                runner.collectives.announce()

    # Catching up

    def _watch(self, event: Event, devices: set[str]) -> None:
        if not self._devices:
            self._watching.enter_context(hooks.before_using_arrays(self._before_use))
        self._devices |= devices
        self._state.on(event)

    def _resume(self) -> None:
        self._postponed, self._flying, self._devices = [], None, set()
        self._watching.close()
        self._state.on(Event.RESUME)

    def _before_use(self, devices: Iterable[str] | None) -> None:
        if not thread.is_off:
            self.catch_up(devices)

    def catch_up(self, devices: Iterable[str] | None = None) -> None:
        """Ends the passes that are postponed or in flight, if one is on any of these devices. None stands for all."""
        if not self._devices:
            return
        with held(self._runner.lock):
            self.land()
            if (passes := self._postponed) and (devices is None or not self._devices.isdisjoint(devices)):
                self._resume()
                self._start(as_one(passes), may_fly=False)

    def land(self) -> None:
        """Ends the pass that is in flight."""
        if self._flying is not None:
            with held(self._runner.lock):
                if (flying := self._flying) is not None:
                    self._resume()
                    self._advance(*flying[:2], is_sound=False)

    def drop(self) -> None:
        """After an interrupt. Their gradients are then in doubt, so no update may follow."""
        recovery.record.is_spoiled |= bool(self._devices)
        flying = self._flying
        self._resume()
        if flying is not None:
            flying[1].close()

    # The update

    def try_to_queue(self, trainer: Trainer, update: Callable[[], None]) -> bool:
        """Makes the update without first waiting for the gradient. False if it is still to be made."""
        runner, phase = self._runner, self._state.phase
        self._can_queue_update = queued_update.is_possible(trainer)
        with held(runner.lock):
            if not self._can_queue_update or phase not in (Phase.IN_FLIGHT, Phase.FAST_PATH, Phase.AHEAD):
                return False
            if (flying := self._flying) is None:
                return phase is not Phase.IN_FLIGHT and self._behind_the_fast_path(trainer, update)
            recovery.refuse_if_spoiled()
            self._resume()
            is_sound = True
            try:
                with untraced():
                    queued_update.run(trainer, update, runner.lock, flying[2].arrays)
            except queued_update.Skipped as skipped:
                is_sound = False
                if not isinstance(skipped.failure, recovery.AllocationFailed):
                    flying[1].close()
                    self._end_step()
                    recovery.record.is_spoiled = True
                    raise skipped.failure from None
                skipped.failure.__traceback__ = None
            except Exception:
                self._advance(*flying[:2], is_sound=True)
                raise
            asked, work, _ = flying
            del flying
            self._advance(asked, work, is_sound)
            return is_sound

    def _behind_the_fast_path(self, trainer: Trainer, update: Callable[[], None]) -> bool:
        tape = self._runner.tape
        if tape.pending or tape.has_run or any(tensor.readers for tensor in tape.stored):
            return False
        recovery.refuse_if_spoiled()
        try:
            with untraced():
                queued_update.run(trainer, update, self._runner.lock)
        except queued_update.Skipped as skipped:
            raise skipped.failure from None
        finally:
            self._state.on(Event.WAIT)
        return True
