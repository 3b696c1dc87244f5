"""A net's graph with the shape of every array at any batch size. No array is allocated.

The net runs dry at two small batch sizes. Each axis is taken to be linear in the batch size, so that the cost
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
from ..internals.dry_arrays import NeedsValues
from ..internals.dry_run import running_dry
from ..internals.nesting import fill, flatten
from ..tracing.tracer import untraced
from .inputs import Inputs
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
        twins = {value: Value(specs[value]) for value in low.inputs}

        def sized(values: Sequence[Value]) -> list[Value]:
            return [twins.get(value, value) for value in values]

        for node in low.nodes:
            nodes.append(node.on(sized(node.inputs), [specs[value] for value in node.outputs]))
            twins.update(zip(node.outputs, nodes[-1].outputs))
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


def _run_dry(step: Step, inputs: Inputs, rows: int, training: bool) -> StepGraph:
    shapes = ", ".join(str(one.shape) for one in inputs.each)
    home = parameters.home_of(list(step.collect_params().values())) or mx.cpu()
    mode = mx.autograd.record() if training else mx.autograd.pause()
    try:  # MXNet prints the shapes that it cannot infer, as it does for a wrong guess at the batch axis
        with untraced(), running_dry(step, home) as recording, mode:
            arrays = [
                recording.leaf(one.shape_at(rows), one.dtype, "csr" if one.nonzeros else "default")
                for one in inputs.each
            ]
            args = fill(inputs.skeleton, arrays)
            result = step.outputs(args)
            if not (outputs := flatten(result)[0]):
                raise NeedsValues("it returns no array")
            recording.blocks.append("loss")
            losses = step.losses(result, args, lambda array: recording.dry(array).value.requires_grad)
            ends = ([recording.dry(array).value for array in each] for each in (arrays, outputs, losses))
            weights = [weight_of(param, array.shape, array.dtype) for param, array in recording.params.items()]
            return StepGraph(recording.nodes, next(ends), next(ends), next(ends), weights)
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
    low, high = (_run_dry(step, inputs, rows, training) for rows in (_LOW, _HIGH))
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
