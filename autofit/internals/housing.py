"""Stepping in wherever Gluon gives a parameter or an optimizer its arrays."""

from __future__ import annotations

import contextlib
import inspect
import math
import struct
from typing import Any, ContextManager, Iterator, Protocol, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, ParameterDict, Trainer
from mxnet.ndarray import NDArray

from . import places
from .arrays import spec_of
from .hooks import Original, through
from .patching import patched

_FORMATS = (0xF993FAC9, 0xF993FACA)  # the magic numbers of `NDArray::Save`
_HEADER, _AXIS, _HOST = struct.Struct("<Iii"), 8, struct.pack("<ii", 1, 0)


class Landlord(Protocol):
    def before_drawing(self, sizes: Sequence[int], devices: Sequence[mx.Context]) -> None: ...

    def making_weights(
        self, param: Parameter, size: int, dtype: Any, devices: Sequence[mx.Context]
    ) -> ContextManager[None]:
        """Around the making of a parameter's arrays, of so many elements."""

    def wants_blank_gradient(self, param: Parameter, weight: NDArray) -> bool: ...

    def before_store(self, trainer: Trainer) -> None: ...

    def after_loading_states(self, trainer: Trainer) -> None: ...


def _bytes_of(param: Parameter) -> int:
    """0 while its shape is not known."""
    return math.prod(max(0, size) for size in param.shape or (0,)) * np.dtype(param.dtype).itemsize


def _for_the_host(saved: bytearray) -> bytearray:
    """A dense array is saved with its device, on which loading would allocate it."""
    magic, stype, ndim = _HEADER.unpack_from(saved)
    if magic in _FORMATS and stype == 0 and ndim >= 0 and len(saved) > (at := _HEADER.size + ndim * _AXIS):
        saved[at : at + len(_HOST)] = _HOST
    return saved


def _loading_onto_the_host(original: Original, array: NDArray, state: dict[str, Any]) -> None:
    original(array, {**state, "handle": state["handle"] and _for_the_host(state["handle"])})


@contextlib.contextmanager
def housed_by(landlord: Landlord) -> Iterator[None]:
    def initialise_all(original: Original, params: ParameterDict, *args: Any, **options: Any) -> None:
        given = inspect.signature(original).bind(params, *args, **options).arguments
        devices = given.get("ctx") or mx.current_context()
        new = [each for each in params.values() if each._data is None]
        landlord.before_drawing(list(map(_bytes_of, new)), [devices] if isinstance(devices, mx.Context) else devices)
        original(params, *args, **options)

    def draw(original: Original, param: Parameter) -> None:
        if param._deferred_init and param._deferred_init[3] is None:
            landlord.before_drawing([_bytes_of(param)], param._deferred_init[1])
        original(param)

    def make_weights(original: Original, param: Parameter, data: NDArray, devices: Sequence[mx.Context]) -> None:
        with landlord.making_weights(param, math.prod(data.shape), data.dtype, devices):
            original(param, data, devices)

    def cast(original: Original, param: Parameter, dtype: Any) -> None:
        if param._data is None:
            return original(param, dtype)
        with landlord.making_weights(param, math.prod(param._data[0].shape), dtype, param._ctx_list):
            is_untouched = param._grad is not None and all(
                places.is_blank(g) and places.is_zero(g) for g in param._grad
            )
            param._grad = None if is_untouched else param._grad
            original(param, dtype)
            if is_untouched:
                param._init_grad()
        return None

    def make_gradients(original: Original, param: Parameter) -> None:
        is_dense = param.grad_req != "null" and param._grad_stype == "default"
        are_blank = [is_dense and landlord.wants_blank_gradient(param, each) for each in param._data]
        if not any(are_blank):
            return original(param)
        made = [places.blank(spec_of(each)) for each in param._data]
        param._grad = [each.as_np_ndarray() if mx.is_np_array() else each for each in made]
        return mx.autograd.mark_variables(param._data, param._grad, param.grad_req)

    def set_up_store(original: Original, trainer: Trainer) -> None:
        landlord.before_store(trainer)
        original(trainer)

    def load_states(original: Original, trainer: Trainer, name: str) -> None:
        with patched(NDArray, "__setstate__", through(_loading_onto_the_host)):
            original(trainer, name)
        landlord.after_loading_states(trainer)

    with contextlib.ExitStack() as stack:
        for owner, name, method in (
            (ParameterDict, "initialize", initialise_all),
            (Parameter, "_finish_deferred_init", draw),
            (Parameter, "_init_impl", make_weights),
            (Parameter, "cast", cast),
            (Parameter, "_init_grad", make_gradients),
            (Trainer, "_init_kvstore", set_up_store),
            (Trainer, "load_states", load_states),
        ):
            stack.enter_context(patched(owner, name, through(method)))
        yield
