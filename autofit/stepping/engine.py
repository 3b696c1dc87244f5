"""Decides when the tape runs, and by which of the two ways: as written where that fits, and otherwise by a plan."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..errors import SplitError
from ..execution import batchnorm
from ..execution.check import Status
from ..execution.machine import record_once
from ..execution.masks import Mask
from ..graph import traits
from ..graph.nodes import Operator
from ..internals import blocks, casts, graphs, invoking, native, nesting
from ..internals.arrays import allocated, computing_device, spec_of, unallocated
from ..internals.hooks import BackwardRequest, Original
from ..tracing.tape import Call, Invocation, State, Tape, Tensor, calls_behind
from ..tracing.templates import expand, facts_of
from ..tracing.tracer import untraced
from . import explanations
from .as_written import AsWritten, saved_statistics
from .context import Context
from .planned import Planned, clear
from .work import Backward, owes_statistics

T = TypeVar("T")
_INITIALISATION_TRIES = 4
_STREAMED_SHARE = 0.25  # of the budget; a larger value goes to the host in parts when it is read
_MOST_UNSETTLED = 8  # calls outside `record` that wait for a read


class Engine:
    def __init__(self, context: Context, covers: Callable[[Block, Sequence[Any], bool], Any]) -> None:
        self.context, self.tape, self.covers = context, context.tape, covers
        self.lock = threading.RLock()
        self.as_written = AsWritten(context, self._protect)
        self.planned = Planned(context, self._protect)
        self._failures_seen = recovery.record.count
        self._unsettled: list[tuple[int, str]] = []  # blocks called since the last step ended, and on which device
        self._was_seeded = False
        self._standings: dict[str, int] = {}

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self.lock, untraced(), mx.autograd.pause(mx.autograd.is_training()):
            if self._failures_seen != recovery.record.count:  # the script has met it, so what has run is in doubt
                self._take_back()
            try:
                yield
            finally:
                self._failures_seen = recovery.record.count

    # Calls

    def begin_call(self, block: Block, invocation: Invocation, device: str) -> None:
        tape, device = self.tape, computing_device(device)
        if invocation.recording:
            recovery.begin_training_call()
            if invocation.fitting is not None:
                invocation.fitting.note_training_call(invocation.is_net)
        with self._working():
            native.workspaces(self.context.books.account(device).ctx)
            calls = [*tape.run, *tape.pending]
            is_recording = any(tensor.in_graph and tensor.is_named for call in calls for tensor in call.living_outputs)
            is_repeated = (id(block), device) in self._unsettled
            if is_repeated and (
                not is_recording
                or (
                    not invocation.recording
                    and len(self._unsettled) > _MOST_UNSETTLED
                    and not mx.autograd.is_training()
                )
            ):
                self.settle()
            if not self._unsettled:
                self._review(invocation, device)
            self._unsettled.append((id(block), device))

    def _review(self, invocation: Invocation, device: str) -> None:
        """Before a step: notices what has changed since the last."""
        context, books = self.context, self.context.books
        account, standing = books.account(device), books.standing(device)
        if self._standings.get(device) != (total := standing.trained + standing.other_nets):
            self._standings[device] = total
            context.replan()
        was_lowered = account.granted is not None
        if account.ceilings[invocation.recording].note_step():
            context.replan(explanations.RELIEVED)
        if not self.tape.may_have_run or not self.tape.run:
            if account.review(lambda: books.budget(device).present):
                context.replan(explanations.RELIEVED if was_lowered else None)
        limit = invocation.fitting and invocation.recording and invocation.fitting.options.memory_limit
        if limit and standing.trained >= limit and not invocation.fitting.options.micro_batch:
            raise explanations.nothing_is_left(books.budget(device, own_limit=limit))

    def end_call(self) -> None:
        """Each thread has its own random generators and workspaces, so a worker runs its own calls."""
        if self.tape.pending and threading.current_thread() is not threading.main_thread():
            with self._working():
                self.as_written.flush(own_only=True)

    def noted(self, call: Call) -> None:
        """Under the lock."""
        with untraced():
            if self._failures_seen != recovery.record.count:
                with self._working():
                    return
            self.as_written.run_if_known(call)
        if call.state is State.PENDING and call.is_random and self._was_seeded:
            self.before_draw(is_seed=True)
        if call.state is State.PENDING and call.body is not None and facts_of(call).is_urgent:
            self._run_urgent(call)

    def _run_urgent(self, call: Call) -> None:
        with self._working():
            if not self.as_written.flush():
                self._take_back()
                for each in expand(call):
                    if (traits.samples(each.op, each.training) or each.op.name == "Custom") and each.living_outputs:
                        self.planned.run(each.living_outputs)

    # The two ways

    def _take_back(self) -> None:
        tape = self.tape
        calls = [call for call in (*tape.run, *tape.pending) if facts_of(call).statistics]
        if tape.may_have_run and tape.run:
            self.as_written.refuse_from_now()
        tape.detach()
        self.planned.owed += [each for call in calls for each in expand(call) if owes_statistics(each)]
        self.as_written.forecast = None
        casts.forget_casts()

    def _step_back(self) -> None:
        """After a failed allocation in calls that ran as written."""
        forecast = self.as_written.forecast
        self._take_back()
        self._failures_seen = recovery.record.count
        for share in forecast.shares if forecast else ():
            self.context.step_back(
                self.context.books.account(share.device), share.need.total, forecast.is_training, True
            )  # type: ignore[union-attr]

    def _succeeds(self, action: Callable[[], object] = lambda: None) -> bool:
        """Waits for what has run as written. If that has failed, it is taken back."""
        if not any(not call.is_view for call in self.tape.run):
            action()
            return True
        try:
            with recovery.attempt():
                action()
            return True
        except AllocationFailed as failure:
            failure.__traceback__ = None
        except mx.MXNetError:  # a plan meets it again, and can tell whose it is
            self._take_back()
            return False
        self._step_back()
        return False

    def _commit(self, heads: Sequence[Tensor] = ()) -> bool:
        """Runs all as written, and leaves it to MXNet. False if it does not fit, and has been taken back."""
        tape = self.tape
        if not (self.as_written.flush(heads) and self._succeeds()):
            self._take_back()
            return False
        run, forecast = tape.run, self.as_written.forecast
        if forecast is not None and any(tensor.in_graph for call in run for tensor in call.living_outputs):
            for share in forecast.shares:
                self.context.books.account(share.device).committed += share.held
        tape.commit(run)
        return True

    def _is_planned(self, tensor: Tensor) -> bool:
        return not tensor.is_leaf and (tensor.call is None or tensor.call.state is State.DETACHED)

    def _compute(self, tensor: Tensor) -> NDArray:
        """By a plan. A view is made from its base, so that the two share memory."""
        if tensor.data is None:
            call = tensor.producer
            if call is not None and call.is_view:
                (view,) = invoking.apply(call.op, True, [self._compute(call.inputs[0])], tensor.spec)
                self.tape.store(tensor, view.detach())
                if not tensor.requires_grad:
                    tensor.call = tensor.producer = None
            else:
                self.planned.run([tensor])
        return tensor.array

    def read(self, tensor: Tensor) -> np.ndarray:
        with self._working():
            if not self._is_planned(tensor):
                found: list[np.ndarray] = []
                if self.as_written.flush() and self._succeeds(lambda: found.append(tensor.array.asnumpy())):
                    if tensor.in_graph or self.as_written.forecast and self.as_written.forecast.is_training:
                        if any(call.is_random for call in calls_behind([tensor])):  # what has been seen must stand
                            self._commit()
                    else:
                        self._commit()
                        self.context.journal.close()
                    return found[0]
            if tensor.data is None or not self._is_planned(tensor):
                self._take_back()
                budget = self.context.books.budget(computing_device(tensor.spec.device))
                if tensor.spec.nbytes > _STREAMED_SHARE * budget.total and _base_of(tensor).data is None:
                    return self.planned.run([tensor], is_streamed=True)
            return self._compute(tensor).asnumpy()

    def expose(self, tensor: Tensor) -> NDArray:
        if tensor.is_leaf:
            return tensor.array
        with self._working():
            if self._is_planned(tensor):
                if tensor.data is None:
                    self._take_back()
            elif self._commit([tensor]):
                return tensor.array
            array = self._compute(tensor)
            if tensor.requires_grad and not native.graph_node(array).address:
                tensor.data = graphs.as_variable(array, unallocated(tensor.spec))
                self.planned.tripwires.add(graphs.node_name(tensor.data))
            return tensor.array

    def run_barrier(self, op: Operator, run: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Call | None]:
        arrays = [self.expose(tensor) for tensor in inputs]
        if not (mx.autograd.is_recording() and any(tensor.requires_grad and not tensor.is_leaf for tensor in inputs)):
            with untraced():
                return run(
                    *(array if tensor.is_leaf else array.detach() for array, tensor in zip(arrays, inputs))
                ), None
        results = []

        def flat(*given: NDArray) -> list[NDArray]:
            results.append(run(*given))
            return nesting.flatten(results[0])[0]

        call = Call(op, inputs, True, mx.autograd.is_training())
        with untraced():
            call.result = record_once(flat, arrays, [at for at, tensor in enumerate(inputs) if tensor.requires_grad])
        outputs = list(call.result.outputs.values())
        if any(array.stype != "default" for array in outputs):
            raise SplitError(
                f"{op.name} gives a sparse array, through which no gradient passes in a step that does not fit. Keep it dense."
            )
        tensors = [Tensor(spec_of(array)) for array in outputs]
        for tensor, array in zip(tensors, outputs):
            tensor.call = tensor.producer = call
            tensor.in_graph = tensor.requires_grad = graphs.is_in_graph(array)
            self.tape.store(tensor, array.detach())
            self.tape.detached.add(tensor)
        call.state, call.result.is_reusable, call.result.tensors = State.DETACHED, True, tensors
        call.set_outputs(tensors, [tensor.spec for tensor in tensors])
        return results[0], call

    # Backward

    def backward(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
        context = self.context
        head_grads = [each if each is None else graphs.twin(each) for each in request.head_grads]
        request = request._replace(head_grads=head_grads)
        try:
            with contextlib.nullcontext() if request.variables else recovery.gradient_at_stake():
                recovery.refuse_if_unanswered()
                with self._working():
                    self._backward(request, heads)
        finally:
            casts.forget_casts()
            if not request.retain:
                with self._working():
                    self._end_step()
            context.cause = None

    def _backward(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
        if all(head.is_leaf for head in heads):
            self.planned.refuse_if_tripped(heads)
            return self._left_to_mxnet(request, heads)
        if request.create_graph:
            return self._with_a_graph(request, heads)
        is_own = threading.current_thread() is not threading.main_thread()
        if not any(map(self._is_planned, heads)) and self.as_written.flush(heads, is_final=True, own_only=is_own):
            if self._as_written(request, heads):
                return None
        self._take_back()
        backward = Backward(request, heads)
        backward.refuse_if_cleared()
        return self.planned.run(backward=backward)

    def _left_to_mxnet(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
        with mx.autograd.record(request.train_mode) if request.create_graph else contextlib.nullcontext():
            request.run([head.array for head in heads], request.head_grads)
        recovery.wait()

    def _as_written(self, request: BackwardRequest, heads: Sequence[Tensor]) -> bool:
        """False if it has failed and can be redone."""
        tape, backward = self.tape, Backward(request, heads)
        can_be_redone = all(tensor.param is not None and tensor.grad_req == "write" for tensor in backward.leaves)
        statistics = [
            call.inputs[at]
            for call in backward.calls
            for at in facts_of(call).statistics
            if not batchnorm.moves_in_forward(Operator("BatchNorm"), call.specs[0].device)
        ]
        if not can_be_redone and not self._succeeds():
            return False
        self.planned.refuse_if_tripped(backward.leaves)
        self._protect(statistics)
        restore, arrays = saved_statistics(statistics), [head.array for head in heads]
        try:
            with recovery.attempt():
                request.run(arrays, request.head_grads)
        except mx.MXNetError as error:
            error.__traceback__ = None
            del arrays
            if restore is not None:
                restore()
            self._step_back() if isinstance(error, AllocationFailed) else self._take_back()
            if not can_be_redone:
                raise
            return False
        if not request.retain:
            clear(backward.calls)
        others = [call for call in tape.run if call.recording and any(each.in_graph for each in call.living_outputs)]
        if request.retain:
            self._commit()
        else:
            tape.commit(backward.calls if others else tape.run)
        return True

    def _with_a_graph(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
        """A gradient that is itself differentiated needs MXNet's own graph, so all that leads to it runs whole."""
        tape = self.tape
        planned = [tensor for call in tape.pending for tensor in call.inputs if self._is_planned(tensor)]
        if any(tensor.requires_grad for tensor in planned) or any(map(self._is_planned, heads)):
            raise SplitError(
                "create_graph cannot go through values that have been computed in parts. Ask for the gradient penalty "
                "before reading a value of this step, or give the batch enough memory."
            )
        pending, tape.pending = tape.pending, []
        for tensor in planned:
            self._compute(tensor)
        tape.pending, tape.is_mixed = pending, False
        if not self.as_written.flush(heads) and not self.as_written.force(heads):
            self.context.reporter.warn(
                "create_graph",
                "autograd.grad with create_graph runs whole, whatever the budget. Give it fewer rows if memory runs out.",
            )
        tape.commit(tape.run)
        self._left_to_mxnet(request, heads)

    # The end of a step

    def _end_step(self) -> None:
        self.tape.step += 1
        self.tape.forget_leaves()
        self.as_written.end_step()
        self._unsettled, self._was_seeded = [], False
        self.context.journal.close()
        for account in self.context.books.accounts.values():
            account.committed = 0

    def settle(self) -> None:
        """Ends all that is open: what the script holds is computed, or kept as a recipe where that is smaller."""
        with self._working():
            tape = self.tape
            if tape.pending or (tape.may_have_run and tape.run):
                self._commit()
            self._decide_on_held()
            self._end_step()

    def _decide_on_held(self) -> None:
        held = (each for each in self.tape.detached if each.is_held and each.data is None and not each.is_leaf)
        if any(not (each.requires_grad or each.is_recipe) for each in held) or any(
            map(owes_statistics, self.planned.owed)
        ):
            self.planned.run()

    def before_waiting(self) -> None:
        if self.tape.pending or self.tape.may_have_run:
            with self._working():
                if self.as_written.flush():
                    self._succeeds()

    def preview(self) -> None:
        """Gives the nets their plans for calls whose backward pass has not been asked for yet."""
        with self._working():
            tensors = [tensor for call in (*self.tape.run, *self.tape.pending) for tensor in call.living_outputs]
            heads = [tensor for tensor in (*tensors, *self.tape.detached) if tensor.is_named and tensor.requires_grad]
            if heads and (any(map(self._is_planned, heads)) or not self.as_written.preview(heads)):
                self.planned.preview(Backward(BackwardRequest(heads, [None] * len(heads), False, True), heads))

    # What the script does around the tape

    def before_draw(self, is_seed: bool = False) -> None:
        """Pending calls draw first, as they would have. In a step that does not fit, only a new seed makes them."""
        if not any(call.is_random for call in self.tape.pending) and not (is_seed and self._unsettled):
            return
        with self._working():
            self._was_seeded |= is_seed
            pending = [call for call in self.tape.pending if call.is_random]
            if not pending or self.as_written.flush() or not is_seed:
                return
            self._take_back()
            for call in (
                each for outer in pending for each in expand(outer) if traits.drops_out(each.op, each.training)
            ):
                call.mask = Mask(call.op, call.specs[0])
                call.mask.draw_all()

    def before_write(self, storages: Iterable[int] | None) -> None:
        """None: any array but a parameter may be written to."""
        tape = self.tape

        def at_stake() -> list[Tensor]:
            found = (
                [each for each in tape.stored if each.param is None] if storages is None else tape.stored_in(storages)
            )
            return [tensor for tensor in found if (tensor.readers or not tensor.is_leaf) and tensor.rewritten is None]

        if not at_stake():
            return
        with self._working():
            if tape.pending or (tape.may_have_run and tape.run):
                self._commit()
            if any(tensor.param is not None for tensor in at_stake()):
                self._decide_on_held()
            for tensor in at_stake():
                if tensor.is_leaf or storages is not None:
                    self._preserve(tensor)

    def _protect(self, tensors: Sequence[Tensor]) -> None:
        """Before autofit's own writes to running statistics, which only calls in predict mode can see."""
        for tensor in self.tape.stored_in({each.storage for each in tensors}):
            if (
                tensor.is_detached
                and tensor.is_leaf
                and tensor.rewritten is None
                and tensor.readers > tensors.count(tensor)
            ):
                self._preserve(tensor)

    def _preserve(self, tensor: Tensor) -> None:
        """Keeps, for the calls that have read it, what it was before the write."""
        tape, array = self.tape, tensor.array
        if tensor.is_leaf:
            copy = (
                array.copy()
                if array.stype != "default"
                else invoking.invoke(Operator("_copy"), [array], allocated(tensor.spec))[0]
            )
            tape.store(tensor, copy)
            tensor.rewritten = array
            return
        tensor.data = None
        if tensor.producer is None or not tensor.producer.is_view:
            tensor.is_overwritten, tensor.successor = True, _in_place_of(tensor, array, tape)

    def initialise(self, original: Original, param: Parameter) -> None:
        self.before_draw()
        with self._working():
            self._succeeds()
            recovery.wait()
            blocks.initialise_again_on(AllocationFailed, _INITIALISATION_TRIES, recovery.attempt, original, param)
            self.context.books.recount()

    def distrust(self, param: Parameter) -> None:
        self.context.distrusted.add(param)
        if param.grad_req == "add":
            self.context.reporter.verdicts({param.name: Status.FAULTY})

    def isolate(self) -> None:
        """Before the patches go: nothing on the tape may depend on arrays that the script can write to."""
        self.settle()
        with self._working():
            for tensor in self.tape.stored:
                if tensor.is_leaf and tensor.readers and tensor.rewritten is None:
                    self._preserve(tensor)


def _base_of(tensor: Tensor) -> Tensor:
    while tensor.producer is not None and tensor.producer.is_view:
        tensor = tensor.producer.inputs[0]
    return tensor


def _in_place_of(old: Tensor, array: NDArray, tape: Tape) -> Tensor:
    """`array + (old - old.detach())`: what has been written, with the old one's place in the graph."""

    def made(name: str, *inputs: Tensor) -> Tensor:
        tensor, call = Tensor(old.spec), Call(Operator(name), inputs, True, False)
        tensor.call = tensor.producer = call
        tensor.in_graph, tensor.requires_grad, call.state = True, name != "BlockGrad", State.DETACHED
        call.set_outputs([tensor], [old.spec])
        return tensor

    written = Tensor(old.spec)
    tape.store(written, array.detach())
    new = made("elemwise_add", written, made("elemwise_sub", old, made("BlockGrad", old)))
    tape.store(new, array)
    tape.detached.add(new)
    return new
