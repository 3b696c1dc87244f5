"""Hands what a program has made to the tape and to MXNet's variables: all of it, or nothing."""

from __future__ import annotations

from typing import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..execution.batchnorm import Moving
from ..execution.executor import Executor
from ..execution.gradients import is_sparse
from ..execution.offloading import InNumpy
from ..execution.run import Run
from ..graph.nodes import Value
from ..internals import graphs, native, places
from ..internals.arrays import set_to_zero, zeros
from ..tracing.snapshots import Snapshot
from ..tracing.tape import Call, Tape, Tensor, next_serial
from ..tracing.writes import protect, protect_all_state
from .work import Backward, Work


class Delivery:
    """Making one takes all the memory that it will need, and may fail as the program may. `commit` cannot fail."""

    def __init__(
        self, tape: Tape, work: Work, run: Run, executors: Sequence[Executor], backward: Backward | None
    ) -> None:
        self._tape, self._work, self._run, self._backward = tape, work, run, backward
        self.streamed: dict[Tensor, np.ndarray] = {}
        self._results: dict[Tensor, NDArray] = {}
        self._collect(executors)
        snapshot = work.snapshot
        running = {origin: snapshot.nodes[origin].inputs[3:5] for origin in work.moving}
        self._moved = {
            origin: list(map(snapshot.tensor_of, values))
            for origin, values in running.items()
            if all(value.node is None for value in values)
        }
        self._update = run.statistics.update([_moving(snapshot, *each) for each in self._moved.items()])
        # The operators read them in training mode, and so do the compiled calls that have those operators.
        moved = {tensor for tensors in self._moved.values() for tensor in tensors}
        readers = [snapshot.calls[origin] for origin in self._moved]
        readers += [call for call in (backward.calls if backward else ()) if call.body and call.training]
        protect(tape, moved, [tensor for call in readers for tensor in call.inputs if tensor in moved])
        if backward is not None:
            self._finish_backward(executors, backward)

    def _collect(self, executors: Sequence[Executor]) -> None:
        taken = {tensor.storage for tensor in self._tape.stored}
        for executor in executors:
            for value in (*executor.program.graph.targets, *executor.program.graph.extras):
                stored, tensor = executor.values.stored.get(value), self._work.snapshot.tensors[value.origin or 0]
                if isinstance(stored, InNumpy) and tensor is not None:
                    self.streamed[tensor] = stored.values
                elif stored is not None and tensor is not None and tensor.data is None and tensor not in self._results:
                    array = stored.read()
                    # An operator that copies may have run as a view.
                    array = mx.nd.identity(array) if native.storage_id(array.handle.value) in taken else array
                    self._results[tensor] = array
                    taken.add(native.storage_id(array.handle.value))

    def _finish_backward(self, executors: Sequence[Executor], backward: Backward) -> None:
        if backward.leaves_the_tape:
            protect_all_state(self._tape)
        heads, head_grads = _left_to_mxnet(self._work, self._run, executors, backward)
        if heads or backward.request.variables:
            merged = graphs.merged(heads, head_grads)
            recovery.wait()
            self._run.has_left_the_plan = not backward.can_be_redone
            if backward.leaves_the_tape:  # it is past redoing, and MXNet's graph may move the same statistics next
                self._update.apply()
            backward.request.run(*merged)

    def commit(self) -> None:
        work, run = self._work, self._run
        for origin in work.graph.lasting:
            call = work.snapshot.calls[origin]
            call.mask, call.result = call.mask or run.masks.get(origin), call.result or run.results.get(origin)
        for origin in self._moved:
            work.snapshot.calls[origin].has_moved_statistics |= origin in run.statistics.origins
        self._update.apply()
        if self._backward is not None and not self._backward.request.retain:
            clear(self._backward.calls)
        for tensor, array in self._results.items():
            self._tape.store(tensor, array)
        for tensor in filter(None, work.snapshot.tensors):
            if tensor.data is not None and not tensor.is_leaf and not tensor.requires_grad:
                self._tape.make_leaf(tensor, tensor.data)
        for tensor in work.held:
            if not tensor.in_graph and tensor.producer is not None:
                tensor.call, tensor.is_rematerialized = None, True  # a compiled graph's other inputs can go


def _moving(snapshot: Snapshot, origin: int, running: Sequence[Tensor]) -> Moving:
    arrays = [each.array if each.source is None else each.source for each in running]
    return Moving(origin, snapshot.calls[origin].op, arrays, running[0].spec)


def mark_gradients(work: Work, run: Run, executors: Sequence[Executor], backward: Backward) -> None:
    """Leaves the plan's parameters as MXNet's own pass would: fresh, and zero if nothing has arrived."""
    written = {value.origin for each in executors for step in each.program.steps for value in step.variables}
    for tensor, value in _direct(work, run, backward).items():
        graphs.set_fresh(tensor.array)
        if value.origin not in written and tensor.grad_req == "write":
            buffer = tensor.array.grad
            zeros(tensor.spec._replace(stype="row_sparse")).copyto(buffer) if is_sparse(tensor) else set_to_zero(
                [buffer]
            )


def _direct(work: Work, run: Run, backward: Backward) -> dict[Tensor, Value]:
    values, seeded = map(work.snapshot.value_of, backward.leaves), {value for value, _ in work.seeds}
    apart = run.on_host.buffers.keys() - run.on_host.in_own_buffer
    direct = (each for each in zip(backward.leaves, values) if each[1] in work.graph.direct)
    return {tensor: value for tensor, value in direct if value not in seeded and value.origin not in apart}


def _left_to_mxnet(
    work: Work, run: Run, executors: Sequence[Executor], backward: Backward
) -> tuple[list[NDArray], list[NDArray]]:
    """The heads of a last pass of MXNet's own, and their gradients. With it, every variable that a plain pass would
    have reached gets its gradient, if only zeros.
    """
    snapshot = work.snapshot
    found = {value.origin: stored for executor in executors for value, stored in executor.values.gradients.items()}
    heads, head_grads, direct = [], [], _direct(work, run, backward)
    for tensor in (each for each in backward.leaves if each not in direct):
        value = snapshot.value_of(tensor)
        seeds = [gradient for each, gradient in work.seeds if each is value]
        if value in run.on_host and graphs.is_in_graph(tensor.array):
            run.on_host.clear(value.origin, run.lane(tensor.spec.device))
            gradient = run.on_host.buffers[value.origin]
            # MXNet's pass runs where the variable truly is.
            is_away = places.is_away(tensor.array)
            heads.append(tensor.array)
            head_grads.append(
                places.copy_on_host(sum(seeds, gradient)) if is_away else places.on_its_device(sum(seeds, gradient))
            )
        elif value.requires_grad and graphs.is_in_graph(tensor.array):
            gradient = (
                found[value.origin].read().astype(tensor.spec.dtype, copy=False)
                if value.origin in found
                else zeros(tensor.spec)
            )
            heads.append(tensor.array)
            head_grads.append(sum(seeds, gradient) if value.origin not in found else gradient)
    return heads, head_grads


def clear(calls: Sequence[Call]) -> None:
    """What a backward pass does to the graph that it has gone through."""
    now = next_serial()
    for call in calls:
        for each in (call, *call.inner):
            for tensor in each.living_outputs:
                tensor.cleared_at = now * tensor.in_graph
                tensor.requires_grad = tensor.in_graph = False
