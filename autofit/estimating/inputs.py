"""The inputs of an estimate, described by shape, type and batch axis, whether they came as arrays or as shapes."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..devices.backends import FEATURES
from ..errors import UsageError
from ..graph.nodes import Shape
from ..internals.nesting import fill, flatten
from ..tracing.arguments import Axes, given_axes, rows_of
from .axes import candidate_axes

MOST_ELEMENTS = (1 << (63 if "INT64_TENSOR_SIZE" in FEATURES else 31)) - 2
INDEX_BYTES = 8
_DTYPES = ("float32", "float64", "float16", "uint8", "int8", "int32", "int64", "bool")


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def check_elements(count: int, what: str) -> None:
    if count > MOST_ELEMENTS:
        raise UsageError(
            f"{what} has {count:,} elements, and this build of MXNet allows {MOST_ELEMENTS:,}. Make it smaller."
        )


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: np.dtype
    axis: int | None
    nonzeros: int | None  # of a CSR matrix of this shape
    array: NDArray | None

    def shape_at(self, rows: int) -> Shape:
        return tuple(rows if axis == self.axis else size for axis, size in enumerate(self.shape))

    def elements(self, rows: int) -> int:
        if self.nonzeros is None:
            return math.prod(self.shape_at(rows))
        return self.nonzeros if self.axis is None else -(-self.nonzeros * rows // self.shape[self.axis])

    def nbytes(self, rows: int) -> int:
        indices = 0 if self.nonzeros is None else self.elements(rows) + self.shape_at(rows)[0] + 1
        return self.elements(rows) * self.dtype.itemsize + indices * INDEX_BYTES

    def example(self, order: Sequence[int], ctx: mx.Context) -> NDArray:
        """With the sample's rows in this order. They are spread over it, as it may be sorted; more are repeated."""
        rows, shape = len(order), self.shape_at(len(order))
        if self.nonzeros is None and self.array is not None:
            if self.axis is None:
                return mx.nd.identity(self.array).as_in_context(ctx)
            places = [row * (self.shape[self.axis] - 1) // (rows - 1) for row in order]
            return mx.nd.take(self.array, mx.nd.array(places, self.array.context, "int32"), self.axis).as_in_context(
                ctx
            )
        if self.nonzeros is None:
            return mx.nd.zeros(shape, ctx, self.dtype.type)  # valid as pixels, words and labels alike
        each = -(-self.elements(rows) // shape[0])
        parts = np.ones(each * shape[0]), np.arange(each * shape[0]) % each, np.arange(shape[0] + 1) * each
        return mx.nd.sparse.csr_matrix(parts, shape, ctx, self.dtype.type)


@dataclass(frozen=True)
class Inputs:
    each: Sequence[Input]
    skeleton: Any

    @property
    def rows(self) -> int:
        return rows_of([one.shape for one in self.each], self.axes)

    @property
    def axes(self) -> Axes:
        return tuple(one.axis for one in self.each)

    def batch(self, order: Sequence[int], ctx: mx.Context) -> Any:
        return fill(self.skeleton, [one.example(order, ctx) for one in self.each])

    def without_arrays(self) -> Inputs:
        return replace(self, each=[replace(one, array=None) for one in self.each])

    def nbytes(self, rows: int) -> int:
        return sum(one.nbytes(rows) for one in self.each)


class _Shaped(NDArray):
    """A shape in the place of an array, so that the code for nested arrays reads both."""

    shape: Shape = ()
    stype = "default"

    def __init__(self, shape: Shape) -> None:
        super().__init__(None)
        self.shape = shape

    def as_nd_ndarray(self) -> NDArray:
        return self


class _NumpyShaped(_Shaped, mx.np.ndarray):
    """The same under `npx.set_np()`, where blocks take no other arrays."""


def is_shape(tree: Any) -> bool:
    return isinstance(tree, (list, tuple)) and bool(tree) and all(isinstance(item, numbers.Real) for item in tree)


def _with_shapes_as_arrays(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _with_shapes_as_arrays(item) for name, item in tree.items()}
    if not isinstance(tree, (list, tuple)):
        return tree
    if is_shape(tree):
        if not all(map(is_count, tree)):
            raise UsageError(
                f"{tree} is no shape: give whole numbers from 1 up, with any batch size on the batch axis."
            )
        return (_NumpyShaped if mx.is_np_array() else _Shaped)(tuple(map(int, tree)))
    items = [_with_shapes_as_arrays(item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise UsageError(f"{name} has {len(values)} values for {count} inputs: give one for all, or one for each.")
    return values


def _input(array: NDArray, axis: int | None, dtype: Any, nonzeros: int | None) -> Input:
    if nonzeros is None and array.stype == "csr":
        nonzeros = max(1, array.data.size)
    if nonzeros is not None and not (is_count(nonzeros) and array.ndim == 2 and nonzeros <= math.prod(array.shape)):
        raise UsageError(f"A matrix of shape {array.shape} cannot have {nonzeros!r} non-zeros: give a count that fits.")
    check_elements(nonzeros or math.prod(array.shape), f"An input of shape {array.shape}")
    check_elements(max(array.shape, default=1), f"An axis of the shape {array.shape}")
    try:
        found = np.dtype(dtype if isinstance(array, _Shaped) else array.dtype)
        if found.name not in _DTYPES:
            raise TypeError(found)
    except TypeError as error:
        raise UsageError(f"{dtype!r} is no data type that MXNet has: give one of {', '.join(_DTYPES)}.") from error
    return Input(array.shape, found, axis, nonzeros, None if isinstance(array, _Shaped) else array)


def readings_of(args: Sequence[Any], batch_axis: Any, dtype: Any, nonzeros: Any) -> list[Inputs]:
    """The inputs with each possible choice of batch axes, the likeliest first."""
    args = tuple(_with_shapes_as_arrays(item) for item in args)
    arrays, skeleton = flatten(args)
    if not arrays:
        raise UsageError("An estimate needs the net's inputs: give NDArrays, or shapes such as (1, 3, 224, 224).")
    shapes = [array.shape for array in arrays]
    if batch_axis is not None:
        choices = [given_axes(batch_axis, args)]
    else:  # unlike a real batch, a sample often has one row
        choices = candidate_axes([tuple(MOST_ELEMENTS if size == 1 else size for size in shape) for shape in shapes])
    if not choices or all(axis is None for axis in choices[0]):
        raise UsageError(f"No batch axis is found in the shapes {shapes}: pass batch_axis.")
    rows_of(shapes, choices[0])  # refuses batch sizes that disagree
    described = _for_each("dtype", dtype, len(arrays)), _for_each("nonzeros", nonzeros, len(arrays))
    return [Inputs(list(map(_input, arrays, axes, *described)), skeleton) for axes in choices]
