"""A backward pass: MXNet's own where forward has run eagerly, and otherwise a plan's."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Sequence

import mxnet as mx

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..errors import SplitError
from ..execution import batchnorm
from ..internals import graphs
from ..internals.arrays import computing_device
from ..internals.hooks import BackwardRequest
from ..tracing.expansion import expand, facts_of
from ..tracing.tape import Call, State, Tape, Tensor, calls_behind
from ..tracing.writes import protect, protect_all_state, protect_gradients
from . import explanations
from .delivery import clear
from .in_flight import Pass, are_the_only_readers, flying
from .rollback import saved_statistics
from .runner import Runner
from .work import Backward

_FREED_LATE = 8  # arrays


def run(runner: Runner, backward: Backward, may_fly: bool) -> Pass[None]:
    """Only if it `may_fly` can it yield, and leave its wait for later."""
    request, heads = backward.request, backward.heads
    protect_gradients(runner.tape, backward.leaves, backward.leaves_the_tape)
    if all(head.is_leaf for head in heads):
        runner.planned.refuse_if_tripped(heads)
        if not runner.eager.flush(own_only=True):  # a prediction must not see the statistics that this pass moves
            runner.roll_back()
        return _left_to_mxnet(runner, request, heads)
    if request.create_graph:
        return _with_a_graph(runner, request, heads)
    threads = {call.thread for call in backward.calls}
    is_own = threading.current_thread() is not threading.main_thread() and threads == {threading.get_ident()}
    fits = not any(head.is_planned for head in heads) and runner.eager.flush(heads, is_final=True, own_only=is_own)
    collectives = runner.collectives.of(backward.calls)
    if not fits and any(collective.has_begun_backward for collective in collectives):
        runner.eager.force(heads)
        fits = True
    if fits and not runner.collectives.early:
        for collective in collectives:
            collective.has_begun_backward = True
        if (yield from _eagerly(runner, backward, may_fly and not collectives)):
            return None
    if (together := runner.collectives.for_all_devices(backward)) is not None:
        runner.roll_back()
        yield from runner.planned.backward(together, may_fly and not collectives and not fits)
    return None


def _left_to_mxnet(runner: Runner, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
    protect_all_state(runner.tape)
    with mx.autograd.record(request.train_mode) if request.create_graph else contextlib.nullcontext():
        request.run([head.array for head in heads], request.head_grads)
    recovery.wait()


def _eagerly(runner: Runner, backward: Backward, may_fly: bool) -> Pass[bool]:
    """False if it has failed and can be redone."""
    tape, request, heads = runner.tape, backward.request, backward.heads
    can_be_redone, restore = backward.can_be_redone, None
    on_cpu = (call for call in backward.calls if not batchnorm.has_cudnn(call.specs[0].device))
    statistics = [call.inputs[at] for call in on_cpu for at in facts_of(call).statistics]
    if not can_be_redone and not runner.succeeds():
        return False
    runner.planned.refuse_if_tripped(backward.leaves)
    arrays = [head.array for head in heads]
    try:
        with recovery.attempt(waits=False):
            protect_all_state(tape) if backward.leaves_the_tape else protect(tape, statistics, statistics)
            restore = saved_statistics(statistics)
            request.run(arrays, request.head_grads)
        if may_fly and not (tape.pending or _other_graphs(tape, backward)) and are_the_only_readers(tape, tape.run):
            made = [each.data for call in tape.run for each in call.living_outputs if each.data is not None]
            made += [graphs.gradient_of(tensor.array) for tensor in backward.leaves]
            made += [call.inputs[at].array for call in tape.run for at in facts_of(call).statistics]
            yield from flying(heads[0].spec.device, made)
        with recovery.attempt():
            pass
    except mx.MXNetError as error:
        error.__traceback__ = None
        arrays = made = []
        if restore is not None:
            restore()
        runner.step_back() if isinstance(error, AllocationFailed) else runner.roll_back()
        if not can_be_redone:
            raise
        return False
    if not request.retain:
        clear(backward.calls)
    if request.retain:
        runner.commit()
    else:
        tape.commit(backward.calls if _other_graphs(tape, backward) else tape.run)
    return True


def _other_graphs(tape: Tape, backward: Backward) -> bool:
    """Whether calls have run whose own backward pass is still to come."""
    others = (call for call in set(tape.run).difference(backward.calls) if call.recording)
    return any(tensor.in_graph for call in others for tensor in call.living_outputs)


def _can_run_again(call: Call) -> bool:
    """Eagerly, with the result that a plan has given."""
    is_kept = any(each.mask or each.result or each.has_moved_statistics or each.reads_ahead for each in expand(call))
    return not is_kept and not any(each.rewritten is not None or each.is_overwritten for each in call.inputs)


def _with_a_graph(runner: Runner, request: BackwardRequest, heads: Sequence[Tensor]) -> None:
    """A gradient that is itself differentiated needs MXNet's own graph, so all that leads to it runs whole."""
    tape = runner.tape
    roots = [*heads, *(tensor for call in tape.pending for tensor in call.inputs)]
    detached = [call for call in calls_behind(roots, lambda each: each.requires_grad) if call.state is State.DETACHED]
    if not all(map(_can_run_again, detached)):
        raise SplitError(
            "create_graph cannot go through dropout, SyncBatchNorm, a custom operator or a write that has been "
            "computed in parts. Ask for the gradient penalty before reading a value of this step, or give the batch "
            "enough memory."
        )
    tape.attach(detached)
    planned = [tensor for call in tape.pending for tensor in call.inputs if tensor.is_planned]
    pending, tape.pending = tape.pending, []
    for tensor in planned:
        runner.compute(tensor)
    tape.pending, tape.is_mixed = pending, False
    fits = runner.eager.flush(heads) or runner.eager.force(heads)
    if not (_claim_room_for_a_graph(runner, calls_behind(heads, lambda each: each.in_graph)) and fits):
        runner.runtime.reporter.warn("create_graph", explanations.GRAPH_OF_A_GRADIENT)
    tape.commit(tape.run)
    _left_to_mxnet(runner, request, heads)


def _claim_room_for_a_graph(runner: Runner, calls: Sequence[Call]) -> bool:
    """Until the step's last backward pass. False if a budget lacks it."""
    tracker, fits = runner.runtime.tracker, True
    sizes: dict[str, list[int]] = collections.defaultdict(list)
    for each in (each for call in calls for each in expand(call) if not each.is_view):
        sizes[computing_device(each.specs[0].device)] += [spec.nbytes for spec in each.specs]
    for device, its_sizes in sizes.items():
        # Each value and its gradient are kept, and the second pass frees nothing within a bulk of operators.
        tracker.account(device).committed += 2 * sum(its_sizes) + sum(sorted(its_sizes)[-_FREED_LATE:])
        fits &= tracker.budget(device).free >= 0
    return fits
