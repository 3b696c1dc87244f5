"""Keeping what an array held before a write, for the calls on the tape that have read it."""

from __future__ import annotations

import collections
from typing import Iterable, Sequence

from mxnet.ndarray import NDArray

from ..devices import recovery
from ..graph.nodes import Operator
from ..internals import blocks, native
from .tape import Call, State, Tape, Tensor


def protect(tape: Tape, tensors: Iterable[Tensor], harmless_reads: Iterable[Tensor]) -> None:
    """Before autofit's own writes to running statistics, which only calls in predict mode can see."""
    harmless = collections.Counter(harmless_reads)
    for tensor in tape.stored_in({each.storage for each in tensors}):
        is_read = tensor.readers > harmless[tensor] and (tensor.is_detached or not tensor.waiting)
        if is_read and tensor.is_leaf and tensor.rewritten is None:
            preserve(tape, tensor)


def protect_all_state(tape: Tape) -> None:
    """Before a backward pass through a graph that the tape does not show, and which may move any statistics."""
    for tensor in tape.stored:
        if tensor.is_state and tensor.readers and tensor.rewritten is None and not tensor.waiting:
            preserve(tape, tensor)


def protect_gradients(tape: Tape, leaves: Sequence[Tensor], of_all_params: bool) -> None:
    """Before a backward pass writes the gradients of these leaves, which the script may have computed with."""
    buffers = [tensor.array.grad for tensor in leaves if tensor.param is None]
    for param in {tensor.param for tensor in leaves}.union(tape.params if of_all_params else ()):
        buffers += blocks.gradients_of(param) if param is not None else ()
    for tensor in tape.stored_in({native.storage_id(each.handle.value) for each in buffers if each is not None}):
        if tensor.is_leaf and tensor.readers and tensor.rewritten is None and not tensor.in_graph:
            preserve(tape, tensor)


def preserve(tape: Tape, tensor: Tensor) -> None:
    """Keeps, for the calls that have read it, what it was before the write."""
    array = tensor.array
    if tensor.is_leaf:
        is_a_weight = tensor.param is not None
        copy = array.copy() if array.stype != "default" else tape.copy_of(array, tensor.spec, is_a_weight)
        # The engine does not order writes from outside, and a pass that has failed may have left its error on state.
        if (tensor in tape.shared or tensor.is_state) and not recovery.record.is_in_collective:
            copy.wait_to_read()
        tape.store(tensor, copy)
        tensor.rewritten = array
        return
    tensor.data = None
    if tensor.producer is None or not tensor.producer.is_view:
        tensor.is_overwritten, tensor.successor = True, _in_place_of(tensor, array, tape)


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
