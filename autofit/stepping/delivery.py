"""Hands what a program has made to the tape and to MXNet's variables, once all of it has succeeded."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import mxnet as mx

from ..devices import recovery
from ..execution import batchnorm
from ..execution.gradients import is_sparse
from ..execution.machine import Machine, Run
from ..execution.offloading import InNumpy
from ..internals import graphs, native
from ..internals.arrays import set_to_zero, zeros
from ..tracing.tape import Call, Tape, Tensor, next_serial
from .work import Backward, Work

Protect = Callable[[Sequence[Tensor]], None]


def deliver(
    tape: Tape, work: Work, run: Run, machines: Sequence[Machine], backward: Backward | None, protect: Protect
) -> Any:
    """Returns the target that was streamed, if one was."""
    snapshot, streamed = work.snapshot, None
    for origin in work.graph.lasting:
        call = snapshot.calls[origin]
        call.mask, call.result = call.mask or run.masks.get(origin), call.result or run.results.get(origin)
    _move_statistics(work, run, protect)
    if backward is not None:
        _finish_backward(work, run, machines, backward)
    taken = {tensor.storage for tensor in tape.stored}
    for machine in machines:
        for value in (*machine.program.graph.targets, *machine.program.graph.extras):
            stored, tensor = machine.values.get(value), snapshot.tensors[value.origin or 0]
            if isinstance(stored, InNumpy):
                streamed = stored.array
            elif stored is not None and tensor is not None and tensor.data is None:
                array = stored.read()
                # An operator that copies may have run as a view.
                is_shared = native.storage_id(array.handle.value) in taken
                tape.store(tensor, mx.nd.identity(array) if is_shared else array)
                taken.add(tensor.storage)
    for tensor in filter(None, snapshot.tensors):
        if tensor.data is not None and not tensor.is_leaf and not tensor.requires_grad:
            tensor.call = tensor.producer = None
    for tensor in work.held:
        if not tensor.in_graph and tensor.producer is not None:
            tensor.call, tensor.is_recipe = None, True  # a compiled graph's other inputs can go
    return streamed


def _move_statistics(work: Work, run: Run, protect: Protect) -> None:
    calls = {origin: work.snapshot.calls[origin] for origin in work.moving}
    calls = {origin: call for origin, call in calls.items() if all(each.is_leaf for each in call.inputs[3:5])}
    moving = [
        (origin, call.op, *(each.array if each.source is None else each.source for each in call.inputs[3:5]))
        for origin, call in calls.items()
    ]
    updates = run.statistics.updates(moving)  # type: ignore[arg-type]
    for origin, call in calls.items():
        call.has_moved_statistics |= run.statistics.has_seen(origin)
    protect([each for call in calls.values() for each in call.inputs[3:5]])
    batchnorm.apply(updates)


def _finish_backward(work: Work, run: Run, machines: Sequence[Machine], backward: Backward) -> None:
    """Gives every variable that MXNet's own pass would have reached its gradient, if only zeros."""
    snapshot, request = work.snapshot, backward.request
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
    if heads or request.variables:
        request.run(*graphs.merged(heads, head_grads))
        recovery.wait()
    if not request.retain:
        clear(backward.calls)


def clear(calls: Sequence[Call]) -> None:
    """What a backward pass does to the graph that it has gone through."""
    now = next_serial()
    for call in calls:
        for each in (call, *call.inner):
            for tensor in each.living_outputs:
                tensor.cleared_at = now * tensor.in_graph
                tensor.requires_grad = tensor.in_graph = False
