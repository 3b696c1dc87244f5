"""What NDArray's own methods do slowly, or not at all."""

from __future__ import annotations

import ctypes
import math
from typing import Sequence

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray.ndarray import _DTYPE_NP_TO_MX, _SIGNED_INT32_UPPER_LIMIT, _new_alloc_handle

from ..graph.nodes import Shape, Spec

_create = _LIB["MXNDArrayCreateEx"]
_SPARSE_INDEX = 8  # bytes
_names: dict[tuple[int, int], str] = {}


def context_of(device: str) -> mx.Context:
    """A new one each time: `with` on one that is entered already would never restore the default."""
    kind, _, number = device.partition("(")
    return mx.Context(kind, int(number[:-1]))


def spec_of(array: NDArray) -> Spec:
    kind, number = ctypes.c_int(), ctypes.c_int()
    check_call(_LIB.MXNDArrayGetContext(array.handle, ctypes.byref(kind), ctypes.byref(number)))
    if (key := (kind.value, number.value)) not in _names:
        _names[key] = str(array.ctx)
    spec = Spec(array.shape, np.dtype(array.dtype), _names[key], "default" if type(array) is NDArray else array.stype)
    if spec.stype != "csr":
        return spec
    nbytes = array.indices.size * (spec.dtype.itemsize + _SPARSE_INDEX) + (spec.shape[0] + 1) * _SPARSE_INDEX
    return spec._replace(stored=1 << (nbytes - 1).bit_length())


def computing_device(device: str) -> str:
    """Where an operator on arrays in shared or pinned memory puts its result."""
    return "cpu(0)" if device.startswith("cpu_") else device


def _new(spec: Spec, is_delayed: bool) -> NDArray:
    """Past the patch that puts the script's new arrays on the host."""
    shape, ctx, handle = spec.shape, context_of(spec.device), NDArrayHandle()
    if math.prod(shape) > _SIGNED_INT32_UPPER_LIMIT:  # which few builds allow
        return NDArray(_new_alloc_handle(shape, ctx, is_delayed, spec.dtype))
    dtype = _DTYPE_NP_TO_MX[spec.dtype if spec.dtype.names else spec.dtype.type]
    where = ctx.device_typeid, ctx.device_id
    check_call(
        _create((ctypes.c_uint * len(shape))(*shape), len(shape), *where, is_delayed, dtype, ctypes.byref(handle))
    )
    return NDArray(handle)


def unallocated(spec: Spec) -> NDArray:
    """It takes memory when it is first written."""
    return _new(spec, True)


def allocated(spec: Spec) -> NDArray:
    return _new(spec, False)


def zeros(spec: Spec) -> NDArray:
    return mx.nd.zeros(spec.shape, context_of(spec.device), spec.dtype, stype=spec.stype)


def reshaped(array: NDArray, shape: Shape) -> NDArray:
    """A classic view, recorded as `reshape` is. The size is not checked."""
    handle = NDArrayHandle()
    check_call(
        _LIB.MXNDArrayReshape64(
            array.handle, len(shape), (ctypes.c_int64 * len(shape))(*shape), 0, ctypes.byref(handle)
        )
    )
    return NDArray(handle)


def memory_of(array: NDArray) -> int:
    """The address of a dense array's elements. One in MKLDNN's blocked layout is made plain, in place."""
    address = ctypes.c_void_p()
    array.wait_to_read()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value or 0


def set_to_zero(arrays: Sequence[NDArray]) -> None:
    """For dense arrays on one device. `array[:] = 0` takes a quarter of a millisecond for each."""
    if arrays:
        mx.nd.reset_arrays(*arrays, num_arrays=len(arrays))


def set_values(array: NDArray, values: np.ndarray) -> None:
    array._sync_copyfrom(values)
