"""Parameters as the variables of a program's passes, whose gradients add up in the parameters' own buffers.

`grad_req` is never changed, which would replace a buffer. Each pass gets another variable on the same memory.
"""

from __future__ import annotations

from ctypes import c_void_p
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Value
from ..internals import blocks, fences, graphs
from ..internals.arrays import set_to_zero, unallocated, zeros
from ..internals.calling import invoke
from ..internals.compiling import compiled
from ..planning.program import Configuration, Step, is_widened
from ..tracing.tape import Tensor
from . import batched
from .parts import InMemory, Span

_WIDE = np.dtype("float32")
_MOST_IN_A_KERNEL = 60


def is_sparse(tensor: Tensor) -> bool:
    return tensor.param is not None and blocks.has_sparse_gradient(tensor.param)


class _Written(NamedTuple):
    """What one step's backward pass writes."""

    variables: Mapping[int, c_void_p]  # the engine's, of the buffers
    widened: Sequence[Sequence[Value]]
    additions: Sequence[tuple[Operator, list[NDArray], list[NDArray]]]  # with their inputs and outputs


class ParameterSums:
    """The gradients of the `leaves`, of which those in `adding` get more than one term.

    MXNet adds each term to the buffer, unless it cannot be trusted with that. For half precision it writes the term
    there, and the sum grows in float32.
    """

    def __init__(self, leaves: Mapping[Value, Tensor], configs: Sequence[Configuration]) -> None:
        adding = {value: config for config in configs for value in config.adding}
        self._leaves, self._adding = leaves, adding
        self._is_sparse = {value for value in leaves if value.has_sparse_gradient}
        self._widened = set(filter(is_widened, adding))
        by_hand = [each for each, config in adding.items() if each.origin in config.by_hand]
        self._terms = {each: unallocated(each.spec) for each in by_hand if adding[each].has_a_term_buffer(each)}
        self.behind_views = set(by_hand) - self._is_sparse - self._widened - self._terms.keys()
        self._buffers = {value: graphs.gradient_of(tensor.array) for value, tensor in leaves.items()}
        self._variables: dict[Value, NDArray] = {}
        self._totals: dict[Value, NDArray] = {}  # of those that are sparse or widened
        self._written: dict[Step, _Written] = {}
        self.has_begun = False

    def __contains__(self, value: Value) -> bool:
        return value in self._leaves

    def __iter__(self) -> Iterator[Value]:
        return iter(self._leaves)

    @property
    def has_overwritten(self) -> bool:
        return self.has_begun and any(tensor.grad_req == "add" for tensor in self._leaves.values())

    def buffers(self, values: Iterable[Value]) -> list[NDArray]:
        """Where the sums of those that are parameters grow."""
        return [self._totals.get(value, self._buffers[value]) for value in values if value in self]

    def variable(self, value: Value, array: NDArray, is_own: bool) -> tuple[NDArray, NDArray | None]:
        """A variable on the array. Also gives a buffer if the gradient lands there, to be passed to `add`."""
        if value in self._is_sparse:
            buffer = zeros(value.spec._replace(stype="row_sparse"))
            return graphs.as_variable(array, buffer), buffer
        if is_own and value in self._variables:
            return self._variables[value], None
        is_added = value in self._adding and value not in self._widened and value not in self._terms
        variable = graphs.as_variable(
            array, self._terms.get(value, self._buffers[value]), "add" if is_added else "write"
        )
        if is_own:
            self._variables[value] = variable
        return variable, None

    def begin(self) -> None:
        """Before each backward pass."""
        if self.has_begun:
            return
        self.has_begun = True
        dense = [value for value in self._leaves if value in self._adding and value not in self._is_sparse]
        earlier = {value for value in dense if self._leaves[value].grad_req == "add"}
        for values in _by_kind(value for value in dense if value not in earlier and value not in self._widened):
            set_to_zero([self._buffers[value] for value in values])
        for values in _by_kind(value for value in dense if value in earlier and value in self._widened):
            self._widen(values)

    def collect(self, step: Step) -> Mapping[int, c_void_p]:
        """After the step's backward pass. Gives the engine's variables of the buffers that it has written."""
        if step not in self._written:
            own = [value for value in step.variables if value in self._leaves and value not in self._is_sparse]
            widened = _by_kind(value for value in own if value in self._widened)
            additions = [
                each for values in _by_kind(filter(self._terms.__contains__, own)) for each in self._additions(values)
            ]
            self._written[step] = _Written(fences.variables(self._buffers[each] for each in own), widened, additions)
        written = self._written[step]
        for values in written.widened:
            self._widen(values)
        for addition in written.additions:
            invoke(*addition)
        return written.variables

    def _additions(self, values: Sequence[Value]) -> Iterator[tuple[Operator, list[NDArray], list[NDArray]]]:
        """A step of gradient descent at the rate of -1 is MXNet's only addition of many arrays in one kernel."""
        for start in range(0, len(values), _MOST_IN_A_KERNEL):
            some = values[start : start + _MOST_IN_A_KERNEL]
            attrs = {"lrs": (-1,) * len(some), "wds": (0,) * len(some), "num_weights": len(some)}
            pairs = [array for value in some for array in (self._buffers[value], self._terms[value])]
            yield Operator("multi_sgd_update", attrs), pairs, pairs[::2]

    def _widen(self, values: Sequence[Value]) -> None:
        """Adds what their buffers hold to their totals."""
        old, new = ([value for value in values if (value in self._totals) == is_old] for is_old in (True, False))
        if new:
            made = compiled(batched.casting(len(new), "float32"), copy=new[0].origin)(
                [self._buffers[value] for value in new]
            )
            self._totals.update(zip(new, made))
        if old:
            totals = [self._totals[value] for value in old]
            adding = compiled(batched.adding(len(old), "float32"), copy=old[0].origin)
            adding([*totals, *(self._buffers[value] for value in old)], totals)

    def add(self, value: Value, gradient: NDArray, span: Span | None = None) -> None:
        """With a span, of a parameter that is itself cut, as positions are with the time axis."""
        spec, buffer = value.spec, self._buffers[value]
        if value in self._widened:
            if value not in self._totals:
                self._totals[value] = zeros(spec._replace(dtype=_WIDE))
            InMemory(spec._replace(dtype=_WIDE), self._totals[value]).add(gradient, span)
        elif value not in self._is_sparse:
            total = InMemory(spec, buffer)
            if span or value in self._adding:
                total.add(gradient, span)
            else:
                gradient.copyto(buffer)
        elif span is not None:
            padded = InMemory(spec, zeros(spec))
            padded.write(gradient, span)
            self.add(value, padded.read())
        else:
            is_first = value not in self._totals
            self._totals[value] = gradient if is_first else mx.nd.elemwise_add(self._totals[value], gradient)

    def finish(self) -> None:
        for values in _by_kind(value for value in self._totals if value in self._widened):
            narrowing = compiled(batched.casting(len(values), "float16"))
            narrowing([self._totals.pop(value) for value in values], [self._buffers[value] for value in values])
        for value, total in self._totals.items():
            buffer = self._buffers[value]
            total = total.tostype("row_sparse") if total.stype == "default" else total
            (mx.nd.elemwise_add(total, buffer) if self._leaves[value].grad_req == "add" else total).copyto(buffer)


def _by_kind(values: Iterable[Value]) -> list[list[Value]]:
    """Those that one operator or graph can take together."""
    groups: dict[tuple[str, object], list[Value]] = {}
    for value in values:
        groups.setdefault((value.spec.device, value.spec.dtype), []).append(value)
    return list(groups.values())
