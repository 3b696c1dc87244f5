"""Hands what a program has made to the tape and to MXNet's variables: all of it, or nothing."""

from __future__ import annotations

from typing import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..execution import batchnorm
from ..execution.gradients import is_sparse
from ..execution.machine import Machine, Run
from ..execution.offloading import InNumpy
from ..internals import graphs, native
from ..internals.arrays import set_to_zero, zeros
from ..tracing.tape import Call, Tape, Tensor, next_serial
from ..tracing.writes import protect, protect_all_state
from .work import Backward, Work


class Delivery:
    """Making one takes all the memory that it will need, and may fail as the program may. `commit` cannot fail."""

    def __init__(
        self, tape: Tape, work: Work, run: Run, machines: Sequence[Machine], backward: Backward | None
    ) -> None:
        self._tape, self._work, self._run, self._backward = tape, work, run, backward
        self.streamed: dict[Tensor, np.ndarray] = {}
        self._results: dict[Tensor, NDArray] = {}
        self._collect(machines)
        calls = {origin: work.snapshot.calls[origin] for origin in work.moving}
        self._moved = {origin: call for origin, call in calls.items() if all(each.is_leaf for each in call.inputs[3:5])}
        self._updates = run.statistics.updates(
            [
                (origin, call.op, *(each.array if each.source is None else each.source for each in call.inputs[3:5]))  # type: ignore[misc]
                for origin, call in self._moved.items()
            ]
        )
        protect(tape, [each for call in self._moved.values() for each in call.inputs[3:5]])
        if backward is not None:
            self._finish_backward(machines, backward)

    def _collect(self, machines: Sequence[Machine]) -> None:
        taken = {tensor.storage for tensor in self._tape.stored}
        for machine in machines:
            for value in (*machine.program.graph.targets, *machine.program.graph.extras):
                stored, tensor = machine.values.get(value), self._work.snapshot.tensors[value.origin or 0]
                if isinstance(stored, InNumpy) and tensor is not None:
                    self.streamed[tensor] = stored.array
                elif stored is not None and tensor is not None and tensor.data is None and tensor not in self._results:
                    array = stored.read()
                    # An operator that copies may have run as a view.
                    array = mx.nd.identity(array) if native.storage_id(array.handle.value) in taken else array
                    self._results[tensor] = array
                    taken.add(native.storage_id(array.handle.value))

    def _finish_backward(self, machines: Sequence[Machine], backward: Backward) -> None:
        if backward.leaves_the_tape:
            protect_all_state(self._tape)
        heads, head_grads = _left_to_mxnet(self._work, machines, backward)
        if heads or backward.request.variables:
            merged = graphs.merged(heads, head_grads)
            recovery.wait()
            self._run.has_left_the_plan = not backward.can_be_redone
            if backward.leaves_the_tape:  # it is past redoing, and MXNet's graph may move the same statistics next
                self._move_statistics()
            backward.request.run(*merged)

    def _move_statistics(self) -> None:
        updates, self._updates = self._updates, []
        batchnorm.apply(updates)

    def commit(self) -> None:
        work, run = self._work, self._run
        for origin in work.graph.lasting:
            call = work.snapshot.calls[origin]
            call.mask, call.result = call.mask or run.masks.get(origin), call.result or run.results.get(origin)
        for origin, call in self._moved.items():
            call.has_moved_statistics |= run.statistics.has_seen(origin)
        self._move_statistics()
        if self._backward is not None and not self._backward.request.retain:
            clear(self._backward.calls)
        for tensor, array in self._results.items():
            self._tape.store(tensor, array)
        for tensor in filter(None, work.snapshot.tensors):
            if tensor.data is not None and not tensor.is_leaf and not tensor.requires_grad:
                self._tape.make_leaf(tensor, tensor.data)
        for tensor in work.held:
            if not tensor.in_graph and tensor.producer is not None:
                tensor.call, tensor.is_recipe = None, True  # a compiled graph's other inputs can go


def _left_to_mxnet(work: Work, machines: Sequence[Machine], backward: Backward) -> tuple[list[NDArray], list[NDArray]]:
    """The heads of a last pass of MXNet's own, and their gradients. With it, every variable that a plain pass would
    have reached gets its gradient, if only zeros.
    """
    snapshot = work.snapshot
    found = {value.origin: stored for machine in machines for value, stored in machine.gradients.items()}
    written = {value.origin for machine in machines for step in machine.program.steps for value in step.variables}
    heads, head_grads, untouched = [], [], []
    for tensor in backward.leaves:
        value = snapshot.value_of(tensor)
        seeds = [gradient for each, gradient in work.seeds if each is value]
        if value in work.graph.direct and not seeds:
            graphs.set_fresh(tensor.array)
            untouched += [tensor] * (value.origin not in written and tensor.grad_req == "write")
        elif value.requires_grad and graphs.is_in_graph(tensor.array):
            gradient = (
                found[value.origin].read().astype(tensor.spec.dtype, copy=False)
                if value.origin in found
                else zeros(tensor.spec)
            )
            heads.append(tensor.array)
            head_grads.append(sum(seeds, gradient) if value.origin not in found else gradient)
    for tensor in untouched:
        buffer = tensor.array.grad
        zeros(tensor.spec._replace(stype="row_sparse")).copyto(buffer) if is_sparse(tensor) else set_to_zero([buffer])
    return heads, head_grads


def clear(calls: Sequence[Call]) -> None:
    """What a backward pass does to the graph that it has gone through."""
    now = next_serial()
    for call in calls:
        for each in (call, *call.inner):
            for tensor in each.living_outputs:
                tensor.cleared_at = now * tensor.in_graph
                tensor.requires_grad = tensor.in_graph = False
