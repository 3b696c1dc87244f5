"""A net's graph with the shape of every array at any batch size. No array is allocated.

The net is traced at two small batch sizes. Each axis is taken to be linear in the batch size, so that the cost
does not depend on it.
"""

from __future__ import annotations

import math
import re
from typing import Iterator, NamedTuple, Sequence

import mxnet as mx

from ..errors import UsageError
from ..graph.nodes import Node, Shape, Value
from ..internals import parameters
from ..internals.nesting import fill, flatten
from ..tracing.snapshots import eager_snapshot
from ..tracing.threads import thread
from .inputs import Inputs
from .shape_tracer import NeedsValues, tracing_shapes
from .step import Step
from .weights import Weight, weight_of

_LOW, _HIGH = 2, 4


class NoGraphError(UsageError):
    """The net's arrays cannot be known without running it."""


class StepGraph(NamedTuple):
    nodes: Sequence[Node]
    inputs: list[Value]
    outputs: list[Value]  # the net's
    losses: list[Value]
    weights: Sequence[Weight]

    def made(self) -> Iterator[Value]:
        return (value for node in self.nodes for value in node.outputs)


def _shape_at(low: Shape, high: Shape, rows: int) -> Shape:
    return tuple(max(1, a + (b - a) * (rows - _LOW) // (_HIGH - _LOW)) for a, b in zip(low, high))


class SizedGraph:
    def __init__(self, low: StepGraph, high: StepGraph) -> None:
        self._low, self.weights = low, low.weights
        self._high = {a: b.shape for a, b in zip((*low.inputs, *low.made()), (*high.inputs, *high.made()))}
        self._shapes = {(value.shape, self._high[value]) for value in low.made()}

    def at(self, rows: int) -> StepGraph:
        low, nodes = self._low, []
        specs = {each: each.spec._replace(shape=_shape_at(each.shape, high, rows)) for each, high in self._high.items()}
        peers = {value: Value(specs[value]) for value in low.inputs}

        def sized(values: Sequence[Value]) -> list[Value]:
            return [peers.get(value, value) for value in values]

        for node in low.nodes:
            nodes.append(node.on(sized(node.inputs), [specs[value] for value in node.outputs]))
            peers.update(zip(node.outputs, nodes[-1].outputs))
        return StepGraph(nodes, sized(low.inputs), sized(low.outputs), sized(low.losses), low.weights)

    def largest_array(self, rows: int) -> int:
        return max((math.prod(_shape_at(low, high, rows)) for low, high in self._shapes), default=0)

    def has_independent_rows(self) -> bool:
        """Along time, an RNN's length would change, and attention would grow with the square."""
        sequences = (node.inputs[0] for node in self._low.nodes if node.op.name == "RNN")
        return all(each.shape[0] == self._high.get(each, each.shape)[0] for each in sequences) and all(
            math.prod(high) * _LOW <= math.prod(low) * _HIGH for low, high in self._shapes
        )


def brief(error: BaseException) -> str:
    """An error's cause in one line, without MXNet's stack."""
    lines = [line.strip() for line in str(error).split("Stack trace")[0].splitlines()]
    text = " ".join(line for line in lines if line and not re.match(r'Traceback|File "|\[bt\]', line))
    return re.sub(r"MXNetError: |\[[\d:]+\] \S+: ", "", text)[:300].rstrip(".") or type(error).__name__


def _trace(step: Step, inputs: Inputs, rows: int, training: bool) -> StepGraph:
    home = parameters.home_of(list(step.collect_params().values())) or mx.cpu()
    with tracing_shapes(step, home) as tracer, mx.autograd.record() if training else mx.autograd.pause():
        arrays = [tracer.placeholder(one.shape_at(rows), one.dtype) for one in inputs.each]
        given, args = list(map(tracer.tensor_of, arrays)), fill(inputs.skeleton, arrays)
        result = step.outputs(args)
        if not (outputs := flatten(result)[0]):
            raise NeedsValues("it returns no array")
        thread.blocks += ("loss",)
        losses = step.losses(result, args, lambda array: tracer.tensor_of(array).requires_grad)
        ends = given, list(map(tracer.tensor_of, outputs)), list(map(tracer.tensor_of, losses))
        weights = [weight_of(param, tensor.spec.shape, tensor.spec.dtype) for param, tensor in tracer.params.items()]
    snapshot = eager_snapshot(tracer.tape.pending)
    of_inputs, of_outputs, of_losses = (list(map(snapshot.value_of, each)) for each in ends)
    for value, one in zip(of_inputs, inputs.each):
        value.spec = value.spec._replace(stype="csr" if one.nonzeros else "default")
    return StepGraph(snapshot.nodes, of_inputs, of_outputs, of_losses, weights)


def _graph_at(step: Step, inputs: Inputs, rows: int, training: bool) -> StepGraph:
    shapes = ", ".join(str(one.shape) for one in inputs.each)
    try:
        return _trace(step, inputs, rows, training)
    except UsageError:
        raise
    except NeedsValues as error:
        raise NoGraphError(
            f"Shapes alone do not tell what the {step.subject} does with inputs of shape {shapes}: {error}. Check "
            "them, or use the measured method."
        ) from error
    except Exception as error:  # the user's code may fail in any way
        raise NoGraphError(
            f"The {step.subject} fails on inputs of shape {shapes} at batch sizes {_LOW} and {_HIGH}: {brief(error)}. "
            "Check them, and the batch axis."
        ) from error


def _sized(step: Step, inputs: Inputs, training: bool) -> SizedGraph:
    low, high = (_graph_at(step, inputs, rows, training) for rows in (_LOW, _HIGH))
    first, second = ([(node.op.name, len(node.outputs)) for node in each.nodes] for each in (low, high))
    if first != second:
        raise NoGraphError(
            "The net runs other operators at each batch size. Check the batch axis, or use the measured method."
        )
    for weight, other in zip(low.weights, high.weights):
        if weight.shape != other.shape:
            raise NoGraphError(f"The shape of {weight.name} follows the batch size. Check the batch axis.")
    return SizedGraph(low, high)


def along_the_batch(step: Step, readings: Sequence[Inputs], training: bool) -> tuple[Inputs, SizedGraph]:
    """The first reading of the inputs that the graph bears out; failing that, the first that it takes at all."""
    taken, errors = [], []
    for inputs in readings:
        try:
            taken.append((inputs, _sized(step, inputs, training)))
        except NoGraphError as error:
            errors.append(error)
            continue
        if taken[-1][1].has_independent_rows():
            return taken[-1]
    if not taken:
        raise errors[0]
    return taken[0]
