"""Parameters as the variables of a program's passes, whose gradients add up in the parameters' own buffers.

`grad_req` is never changed, which would replace a buffer. Each pass gets another variable on the same memory.
"""

from __future__ import annotations

from typing import AbstractSet, Iterable, Mapping

import mxnet as mx
from mxnet.ndarray import NDArray

from ..graph.nodes import Value
from ..internals import blocks, graphs
from ..internals.arrays import reshaped, set_to_zero, zeros
from ..tracing.tape import Tensor
from .parts import InMemory, Span


def is_sparse(tensor: Tensor) -> bool:
    return tensor.param is not None and blocks.has_sparse_gradient(tensor.param)


class ParameterSums:
    def __init__(
        self, leaves: Mapping[Value, Tensor], adding: AbstractSet[Value], by_hand: AbstractSet[int | None]
    ) -> None:
        self._leaves, self._adding, self._by_hand = leaves, adding, by_hand
        self._buffers = {value: tensor.array.grad for value, tensor in leaves.items()}
        self._variables: dict[Value, NDArray] = {}
        self._sparse: dict[Value, NDArray] = {}
        self.has_begun = False

    def __contains__(self, value: Value) -> bool:
        return value in self._leaves

    @property
    def has_overwritten(self) -> bool:
        return self.has_begun and any(tensor.grad_req == "add" for tensor in self._leaves.values())

    def buffers(self, values: Iterable[Value]) -> list[NDArray]:
        """Where the sums of those that are parameters grow."""
        return [self._sparse.get(value, self._buffers[value]) for value in values if value in self]

    def variable(self, value: Value, array: NDArray, is_own: bool) -> tuple[NDArray, NDArray | None]:
        """While recording. Also gives a buffer if the gradient lands there, to be passed to `add`."""
        if is_sparse(self._leaves[value]):
            buffer = zeros(value.spec._replace(stype="row_sparse"))
            return graphs.as_variable(array, buffer), buffer
        if not is_own or value not in self._variables:
            variable = graphs.as_variable(array, self._buffers[value], "add" if value in self._adding else "write")
            if not is_own:
                return self._guarded(value, variable), None
            self._variables[value] = variable
        return self._guarded(value, self._variables[value]), None

    def _guarded(self, value: Value, variable: NDArray) -> NDArray:
        """Behind a view, the operator writes the gradient afresh, and the view's backward pass adds it."""
        return reshaped(variable, value.shape) if value in self._adding and value.origin in self._by_hand else variable

    def begin(self) -> None:
        """Before each backward pass."""
        if not self.has_begun:
            self.has_begun = True
            stale: dict[tuple[str, object], list[NDArray]] = {}
            for value, tensor in self._leaves.items():
                if value in self._adding and tensor.grad_req == "write" and not is_sparse(tensor):
                    stale.setdefault((value.spec.device, value.spec.dtype), []).append(self._buffers[value])
            for buffers in stale.values():
                set_to_zero(buffers)

    def add(self, value: Value, gradient: NDArray, span: Span | None = None) -> None:
        """With a span, of a parameter that is itself cut, as positions are with the time axis."""
        buffer = self._buffers[value]
        if span is not None and not is_sparse(self._leaves[value]):
            InMemory(value.spec, buffer).add(gradient, span)
        elif span is not None:
            padded = InMemory(value.spec, zeros(value.spec))
            padded.write(gradient, span)
            self.add(value, padded.read())
        elif is_sparse(self._leaves[value]):
            is_first = value not in self._sparse
            self._sparse[value] = gradient if is_first else mx.nd.elemwise_add(self._sparse[value], gradient)
        elif value in self._adding:
            mx.nd.elemwise_add(buffer, gradient, out=buffer)
        else:
            gradient.copyto(buffer)

    def finish(self) -> None:
        for value, total in self._sparse.items():
            buffer = self._buffers[value]
            total = total.tostype("row_sparse") if total.stype == "default" else total
            (mx.nd.elemwise_add(total, buffer) if self._leaves[value].grad_req == "add" else total).copyto(buffer)
