"""Parameters, and what training keeps for each: its gradient and the optimizer's state."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Constant, Parameter

from ..graph.memory import Backend
from ..graph.nodes import Shape
from ..internals import blocks, invoking, optimizers
from .inputs import INDEX_BYTES, check_elements


class Weight(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    trained: bool = True
    has_sparse_gradient: bool = False
    copies: int = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Held(NamedTuple):
    parameters: int
    gradients: int
    optimizer_state: int


def weight_of(param: Parameter, shape: Shape, dtype: Any) -> Weight:
    check_elements(math.prod(shape), f"The parameter {param.name}")
    copies = 2 if isinstance(param, Constant) else 1  # it keeps the value that it was made from
    is_sparse = blocks.has_sparse_gradient(param)
    return Weight(param.name, shape, np.dtype(dtype), param.grad_req != "null", is_sparse, copies)


def known_weights(params: Sequence[Parameter]) -> list[Weight]:
    return [weight_of(param, param.shape, param.dtype) for param in params if invoking.is_known(param.shape)]


class Weights:
    def __init__(self, each: Sequence[Weight], optimizer: mx.optimizer.Optimizer, backend: Backend) -> None:
        self._each, self.backend = each, backend
        self._least_state_itemsize = 4 if optimizer.multi_precision else 1
        dense = (weight.nbytes for weight in each if weight.trained and not weight.has_sparse_gradient)
        self.during_update = optimizers.temporaries(optimizer) * backend.allocated(max(dense, default=0))
        dtypes = {weight.dtype for weight in each if weight.trained}
        self._state_per_element = {dtype: optimizers.state_bytes(optimizer, [(1, dtype.type)]) for dtype in dtypes}

    def _state(self, weight: Weight) -> int:
        """It consists of arrays of the weight's shape, which a card's pool rounds one by one."""
        itemsize = max(weight.dtype.itemsize, self._least_state_itemsize)
        one = self.backend.allocated(math.prod(weight.shape) * itemsize)
        return one * self._state_per_element[weight.dtype] // itemsize

    def held(self, training: bool, indices: int) -> dict[str, Held]:
        """By parameter, for a batch that looks up at most this many rows of a table."""
        found, allocated = {}, self.backend.allocated
        for weight in self._each:
            gradient = weight.nbytes * weight.trained  # Gluon allocates it for inference too
            if gradient and weight.has_sparse_gradient:
                gradient = training * min(indices, weight.shape[0]) * (gradient // weight.shape[0] + INDEX_BYTES)
            state = self._state(weight) if training and weight.trained else 0
            found[weight.name] = Held(allocated(weight.nbytes) * weight.copies, allocated(gradient), state)
        return found
