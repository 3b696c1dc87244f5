"""Decides when the tape runs: at a read, a write, a draw or a backward pass, and when a step is left open."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any, Callable, Hashable, Iterable, Protocol, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..execution.check import Status
from ..execution.masks import Mask
from ..graph import traits
from ..graph.nodes import Operator
from ..internals import blocks, casts, graphs, native, pools
from ..internals.arrays import computing_device
from ..internals.hooks import BackwardRequest, Original
from ..internals.interrupts import held
from ..internals.monitors import Monitor
from ..tracing.expansion import expand, facts_of
from ..tracing.tape import Call, Invocation, State, Tensor, next_serial
from ..tracing.threads import thread, untraced
from ..tracing.writes import preserve
from . import explanations, graph_breaks, monitoring
from .coverage import Coverage
from .passes import Passes
from .phases import Event, Phase, StepState
from .prospects import Prospect, prospects
from .runner import Runner
from .runtime import Runtime
from .work import Backward

_INITIALISATION_TRIES = 4
_STREAMED_SHARE = 0.25  # of the budget; a larger value goes to the host in parts when it is read
_MOST_UNSETTLED = 8  # calls outside `record` that wait for a read


class Watcher(Protocol):
    """Sees what the script asks for before any of it runs."""

    def before_backward(self, backward: Backward) -> None: ...

    def before_read(self, tensors: Sequence[Tensor]) -> None: ...


class Dispatcher:
    def __init__(self, runtime: Runtime, coverage: Coverage) -> None:
        self.runtime, self.tape = runtime, runtime.tape
        self.covers, self.covers_bare = coverage.covers, coverage.covers_bare
        self._runner = Runner(runtime)
        self.calls = 0  # of outermost blocks
        self.eager, self.planned = self._runner.eager, self._runner.planned
        self.collectives, self.fast_paths, self.state = self._runner.collectives, self._runner.fast_paths, StepState()
        self.passes = Passes(self._runner, self.state, self._end_step)
        self._runner.catch_up, self.land = self.passes.catch_up, self.passes.land
        self._persistent: dict[str, int] = {}
        self._has_updated = False
        self.watcher: Watcher | None = None

    @property
    def lock(self) -> Any:
        return self._runner.lock

    @lock.setter
    def lock(self, lock: Any) -> None:
        self._runner.lock = lock

    # Calls

    def begin_call(self, block: Block | None, invocation: Invocation, device: str, signature: Hashable) -> None:
        tape, device = self.tape, computing_device(device)
        if invocation.recording:
            recovery.begin_training_call()
        with self._runner.working([device]):
            if block is not None:
                self.runtime.tracker.note_net(block)
            native.workspaces(self.runtime.tracker.account(device).ctx)
            calls = itertools.chain(reversed(tape.pending), tape.latest_run())
            is_recording = any(tensor.in_graph and tensor.is_named for call in calls for tensor in call.living_outputs)
            is_repeated = (id(block), device) in self.state.calls
            if is_repeated and (
                not is_recording
                or (
                    not invocation.recording
                    and len(self.state.calls) > _MOST_UNSETTLED
                    and not mx.autograd.is_training()
                )
            ):
                self.settle()
            if not self.state.calls:
                tape.results.large.clear()
                self.runtime.arrivals.forget_rooms()
                for each in {device, *(name for name in self.runtime.tracker.accounts if name[:3] == device[:3])}:
                    self._review(each, invocation.recording)
                options = invocation.fitting and invocation.recording and invocation.fitting.options
                if options and options.memory_limit and not options.micro_batch and not self.watcher:
                    self.runtime.make_room_for_weights(device, options.memory_limit)
                self.fast_paths.watch(signature)
            else:  # one net after another may predict, and no step ever end
                self._review_weights(device)
            if threading.current_thread() is not threading.main_thread():
                self.fast_paths.rule_out()
            self.state.calls.append((id(block), device))
            self.state.on(Event.TRACE)
            self.calls += 1

    def _review(self, device: str, is_training: bool) -> None:
        """Before a step: notices what has changed since the last."""
        runtime, tracker = self.runtime, self.runtime.tracker
        account = tracker.account(device)
        self._review_weights(device)
        was_lowered = account.granted is not None
        if account.ceilings[is_training].note_step():
            runtime.replan(explanations.RELIEVED)
        if not self.tape.run and account.review(lambda: tracker.budget(device).present):
            runtime.keeper.reconsider(device)
            runtime.replan(explanations.RELIEVED if was_lowered else None)
        runtime.keeper.watch(device)

    def _review_weights(self, device: str) -> None:
        if self._persistent.get(device) != (total := self.runtime.tracker.persistent(device).total):
            self._persistent[device] = total
            self.runtime.replan()

    def default_batch_axis(self) -> Any:
        """For blocks that nothing trains. Beside fitted nets those are losses and teachers, with axes of their own."""
        return None if self.runtime.fittings() else self.runtime.tracker.defaults.batch_axis

    def end_call(self) -> None:
        """Each thread has its own random generators and workspaces, so a worker runs its own calls."""
        if self.tape.pending and threading.current_thread() is not threading.main_thread():
            with self._runner.working(()):
                self.eager.flush(own_only=True)

    def noted(self, call: Call) -> None:
        """Under the lock."""
        if self.collectives.note(call):
            self.fast_paths.rule_out()
        self.eager.tell_of_mending(call)
        with untraced():
            if self._runner.has_missed_a_failure:
                with self._runner.working():  # which rolls this call back too
                    pass
            else:
                self.eager.run_if_known(call)
        if call.state is State.PENDING and call.is_random and self.state.was_seeded:
            self.before_draw(is_seed=True)
        if call.body is not None and call.body.monitor is not None and call.state is not State.RUN:
            self._run_monitored(call, call.body.monitor)
        if call.body is not None and facts_of(call).is_urgent:
            self._run_urgent(call)

    def _run_monitored(self, call: Call, monitor: Monitor) -> None:
        with self._runner.working():
            if call.state is not State.PENDING or not self.eager.flush(call.living_outputs):
                self._runner.roll_back()
                monitoring.show(self._runner, call, monitor)

    def _run_urgent(self, call: Call) -> None:
        """Samplers and Python's operators run at the script's line, and never again: so they are not rolled back."""
        with self._runner.working():
            if call.state is not State.DETACHED and self._runner.commit(call.living_outputs):
                return
            for each in expand(call):
                if traits.is_urgent(each.op, each.training) and each.living_outputs:
                    self.planned.run(each.living_outputs)

    # The fast path

    def begin_fast_path(self, signature: Hashable) -> bool:
        path, tape = self.fast_paths.ready(signature), self.tape
        if path is None or self.state.calls or tape.pending or tape.run:
            return False
        if threading.current_thread() is not threading.main_thread():
            return False
        with self._runner.working():
            # As when gradients add up: the engine would run all queued forward passes at once.
            if self.state.phase is Phase.AHEAD:
                self.state.on(Event.WAIT)
                recovery.wait()
            tape.results.large.clear()
            for device in path.decisions:
                self._review(device, True)
            if not self.fast_paths.follow(signature):
                return False
            recovery.begin_training_call()
            self.calls += 1
            self.state.on(Event.FOLLOW)
            return True

    def leave_fast_path(self) -> None:
        with held(self.lock):
            self.fast_paths.depart()
            self.runtime.keeper.lend(self.tape.params)
            self.state.calls.append((0, ""))
            self.state.on(Event.TRACE)

    def backward_on_fast_path(self, request: BackwardRequest, is_last: bool) -> None:
        try:
            with recovery.gradient_at_stake():
                recovery.refuse_if_unanswered()
                request.run(request.heads, request.head_grads)
        finally:
            casts.forget_casts()
            if is_last:
                self.state.on(Event.QUEUE)
                self.fast_paths.end_step()

    # Values and gradients

    def read(self, tensor: Tensor) -> np.ndarray:
        if self.watcher:
            self.watcher.before_read([tensor])
        values = self._read(tensor)
        self._hand_back()
        return values

    def _read(self, tensor: Tensor) -> np.ndarray:
        if recovery.is_an_operators_thread():
            return self.materialize(tensor).asnumpy()
        self.collectives.wait_for_other_threads()
        with self._runner.working(), self._runner.leaving_no_workspace():
            if not tensor.is_planned:
                found: list[np.ndarray] = []
                if self.eager.flush() and self._runner.succeeds(lambda: found.append(tensor.array.asnumpy())):
                    if tensor.in_graph or (self.eager.forecast and self.eager.forecast.is_training):
                        if tensor.is_drawn:  # what has been seen must stand
                            self._runner.commit()
                    else:
                        self._runner.commit()
                        self.runtime.journal.close()
                    return found[0]
            if tensor.data is None or not tensor.is_planned:
                self._runner.roll_back()
                budget = self.runtime.tracker.budget(computing_device(tensor.spec.device))
                if tensor.spec.nbytes > _STREAMED_SHARE * budget.total and tensor.base.data is None:
                    return self.planned.run([tensor], is_streamed=True)[tensor]
            return self._runner.compute(tensor).asnumpy()

    def materialize(self, tensor: Tensor) -> NDArray:
        if self.watcher:
            self.watcher.before_read([tensor])
        array = graph_breaks.materialize(self._runner, tensor)
        self._hand_back()
        return array

    def run_graph_break(
        self, op: Operator, run: Callable[..., Any], inputs: Sequence[Tensor]
    ) -> tuple[Any, Call | None]:
        result = graph_breaks.run(self._runner, op, run, inputs)
        self._hand_back()
        return result

    def _hand_back(self) -> None:
        """After a wait the script may refill a buffer that it shares with numpy or another process, and unseen."""
        if self.tape.shared and not recovery.is_an_operators_thread():
            self.before_write([tensor.storage for tensor in list(self.tape.shared)])

    def backward(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
        head_grads = [each if each is None else graphs.twin(each) for each in request.head_grads]
        if request.variables:
            self.require(request.variables)
        backward = Backward(request._replace(head_grads=head_grads), heads)
        if self.watcher and not request.create_graph:
            self.watcher.before_backward(backward)
        self.passes.begin(backward)
        if self.collectives.early:
            self.collectives.wait_for_other_threads()
        self._hand_back()

    def update(self, trainer: Trainer, update: Callable[[], None], note: Callable[[], None], may_queue: bool) -> None:
        """Makes the trainer's update, which no incomplete gradient reaches. `note` is called once that is whole."""
        keeper, self._has_updated = self.runtime.keeper, True
        is_sliced = keeper.slices(trainer)
        keeper.lent.clear()
        if may_queue and not is_sliced and self.passes.try_to_queue(trainer, update):
            return note()
        self.finish_gradients()
        note()
        return keeper.update_in_slices(trainer, update) if is_sliced else update()

    def finish_gradients(self) -> None:
        """Before they are applied, or sent to other workers. Raises unless they are whole."""
        self.passes.catch_up()
        recovery.record.is_in_collective = False
        with held(self.lock):
            if self.collectives.early:
                self.collectives.early.clear()
                raise explanations.lacks_devices()
            self.before_waiting()
            self.state.on(Event.WAIT)
            recovery.wait()
            recovery.refuse_if_spoiled()

    # The end of a step

    def note_interrupt(self) -> None:
        """Any of the step's notes may be half made. The graph itself is sound, so a plan can still compute from it."""
        self._runner.doubt()
        self.runtime.replan()
        self.runtime.tracker.recount()
        self.passes.drop()
        self._end_step()

    def _end_step(self) -> None:
        self.tape.step = next_serial()
        self.tape.forget_leaves()
        self.eager.end_step()
        self.fast_paths.end_step()
        self.state.on(Event.END)
        self.runtime.journal.close()
        for account in self.runtime.tracker.accounts.values():
            account.committed = 0

    def settle(self) -> None:
        """Ends all that is open: what the script holds is computed, unless it takes less to rematerialize it."""
        with self._runner.working():
            tape = self.tape
            if not all(collective.is_complete for collective in self.collectives.of(tape.pending)):
                self._runner.roll_back()  # eagerly, such a SyncBatchNorm would block the engine for ever
            if tape.pending or tape.has_run:
                self._runner.commit()
            self._runner.decide_on_held()
            self._end_step()

    def before_waiting(self) -> None:
        if self.watcher:
            self.watcher.before_read([t for call in self.tape.pending for t in call.living_outputs if t.is_named])
        self.passes.catch_up()
        if self.tape.pending or self.tape.has_run:
            with self._runner.working():
                if self.eager.flush():
                    self._runner.succeeds()
        self._hand_back()

    def preview(self) -> None:
        """Gives the nets their plans for calls whose backward pass has not been asked for yet."""
        with self._runner.working():
            tensors = [tensor for call in (*self.tape.run, *self.tape.pending) for tensor in call.living_outputs]
            heads = [tensor for tensor in (*tensors, *self.tape.detached) if tensor.is_named and tensor.requires_grad]
            if heads and (any(head.is_planned for head in heads) or not self.eager.preview(heads)):
                self.planned.preview(Backward(BackwardRequest(heads, [None] * len(heads), False, True), heads))

    def prospects(self, targets: Sequence[Tensor], backward: Backward | None) -> list[Prospect]:
        with self._runner.working():
            return prospects(self._runner, targets, backward)

    # What the script does around the tape

    def before_draw(self, device: str | None = None, is_seed: bool = False) -> None:
        """Pending calls draw first, as they would have. In a step that does not fit, only a new seed makes them."""
        if not (self.tape.pending and self._drawing(device)) and not (is_seed and self.state.calls):
            return
        with self._runner.working():
            self.state.was_seeded |= is_seed
            pending = self._drawing(device)
            if not pending or self.eager.flush() or not is_seed:
                return
            self._runner.roll_back()
            for call in (
                each for outer in pending for each in expand(outer) if traits.drops_out(each.op, each.training)
            ):
                call.mask = Mask(call.op, call.specs[0])
                call.mask.draw_all()

    def _drawing(self, device: str | None) -> list[Call]:
        """The pending calls that will use the device's generators, or any device's. All CPUs have the same."""
        calls = [call for call in self.tape.pending if call.is_random and facts_of(call).draws]
        prefix = "cpu" if device and device.startswith("cpu") else device or ""
        return [call for call in calls if call.specs[0].device.startswith(prefix)]

    def before_write(self, storages: Iterable[int] | None) -> None:
        """None: any array but a parameter may be written to."""
        tape = self.tape
        self.land()

        def at_stake() -> list[Tensor]:
            found = (
                [each for each in tape.stored if each.param is None] if storages is None else tape.stored_in(storages)
            )
            return [tensor for tensor in found if (tensor.readers or not tensor.is_leaf) and tensor.rewritten is None]

        if not at_stake():
            return
        with self._runner.working():
            if tape.pending or tape.has_run:
                self._runner.commit()
            if any(tensor.param is not None or tensor.is_variable for tensor in at_stake()):
                self._runner.decide_on_held()
            for tensor in at_stake():
                if tensor.is_leaf or storages is not None:
                    preserve(self.tape, tensor)

    def before_marking(self) -> None:
        """A parameter's grad_req may have become "add", which only a traced step checks."""
        self.land()
        self.tape.forget_leaves()
        self.fast_paths.forget()
        if thread.expected is not None:
            self.leave_fast_path()

    def beneath_the_tape(self, original: Original, arrays: Sequence[NDArray], out: Any) -> Original:
        keeper = self.runtime.keeper
        reads_a_weight = not self._has_updated and arrays and id(arrays[0]) in self.tape.owners and out is not arrays[0]
        if reads_a_weight and not (thread.is_off or thread.blocks or mx.autograd.is_recording()):
            self.runtime.arrivals.before_copying(arrays[0], out if isinstance(out, NDArray) else None)
        return functools.partial(keeper.operators.invoke, original) if keeper.operators.has_work else original

    def compiled_beneath_the_tape(self, original: Original) -> Original:
        operators = self.runtime.keeper.operators
        return functools.partial(operators.call_compiled, original) if operators.has_work else original

    def require(self, arrays: Sequence[NDArray]) -> None:
        self.runtime.keeper.require(arrays)

    def initialise(self, original: Original, param: Parameter) -> None:
        self.before_draw("cpu")  # where Gluon runs all initialisers
        with self._runner.working():
            self._runner.succeeds()
            recovery.wait()
            blocks.initialise_again_on(AllocationFailed, _INITIALISATION_TRIES, recovery.attempt, original, param)
            self.runtime.tracker.recount()

    def distrust(self, param: Parameter) -> None:
        self.runtime.distrusted.add(param)
        if param.grad_req == "add":
            self.runtime.reporter.verdicts({param.name: Status.FAULTY})

    def isolate(self) -> None:
        """Before the patches go: nothing on the tape may depend on arrays that the script can write to."""
        try:
            self.settle()
        finally:  # what could not be computed now may be later, from copies
            pools.restore_reserves()
            with self._runner.working():
                self._runner.roll_back()
                for tensor in self.tape.stored:
                    if tensor.is_leaf and tensor.readers and tensor.rewritten is None:
                        preserve(self.tape, tensor)
