"""Handing real arrays to code that is not traced, and taking its results back into the graph."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..errors import SplitError, UsageError
from ..execution.run import record_once
from ..graph.nodes import Operator
from ..internals import graphs, native, nesting
from ..internals.arrays import spec_of, unallocated
from ..tracing.tape import Call, State, Tensor
from ..tracing.threads import untraced
from .runner import Runner


def materialize(runner: Runner, tensor: Tensor) -> NDArray:
    if tensor.is_leaf:
        return tensor.array
    if recovery.is_an_operators_thread():  # the script's thread may hold the lock, and be waiting for this one
        if tensor.data is None:
            raise UsageError(
                "A custom operator or an autograd.Function has reached for an array of this step that has not been "
                "computed. Pass it as an input, or keep it in an attribute of the Function."
            )
        return tensor.array
    with runner.working(), runner.leaving_no_workspace():
        if tensor.is_planned:
            if tensor.data is None:
                runner.roll_back()
        elif runner.commit([tensor]):
            return tensor.array
        array = runner.compute(tensor)
        if tensor.requires_grad and not native.graph_node(array).address:
            tensor.data = graphs.as_variable(array, unallocated(tensor.spec))
            runner.planned.tripwires.add(graphs.node_name(tensor.data))
        return tensor.array


def run(
    runner: Runner, op: Operator, function: Callable[..., Any], inputs: Sequence[Tensor]
) -> tuple[Any, Call | None]:
    arrays = [materialize(runner, tensor) for tensor in inputs]
    if not (mx.autograd.is_recording() and any(tensor.requires_grad and not tensor.is_leaf for tensor in inputs)):
        with untraced():
            return function(
                *(array if tensor.is_leaf else array.detach() for array, tensor in zip(arrays, inputs))
            ), None
    results = []

    def flat(*given: NDArray) -> list[NDArray]:
        results.append(function(*given))
        return nesting.flatten(results[0])[0]

    call = Call(op, inputs, True, mx.autograd.is_training())
    with untraced():
        call.result = record_once(flat, arrays, [at for at, tensor in enumerate(inputs) if tensor.requires_grad])
    outputs = list(call.result.outputs.values())
    if any(array.stype != "default" for array in outputs):
        raise SplitError(
            f"{op.name} gives a sparse array, through which no gradient passes in a step that does not fit. "
            "Keep it dense."
        )
    tensors = [Tensor(spec_of(array)) for array in outputs]
    for tensor, array in zip(tensors, outputs):
        tensor.call = tensor.producer = call
        tensor.in_graph = tensor.requires_grad = graphs.is_in_graph(array)
        runner.tape.store(tensor, array.detach())
        runner.tape.detached.add(tensor)
    call.state, call.result.is_reusable, call.result.tensors = State.DETACHED, True, tensors
    call.set_outputs(tensors, [tensor.spec for tensor in tensors])
    return results[0], call
