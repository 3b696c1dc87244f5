"""Calling one of MXNet's operators by name, past every patch."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, Sequence

import mxnet as mx
from mxnet.base import _LIB, c_str, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray._internal import _imperative_invoke

from ..graph.nodes import Operator

LIST_FLAG = (False,) * (mx.__version__ >= "1.7")  # `output_is_list`


@functools.lru_cache(maxsize=None)
def operator_handle(name: str) -> int:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(c_str(name), ctypes.byref(handle)))
    return handle.value or 0


def invoke(op: Operator, inputs: Sequence[NDArray], out: Any = None) -> list[NDArray]:
    """The operator's visible outputs, as classic NDArrays."""
    attrs = op.attrs
    made = _imperative_invoke(operator_handle(op.name), inputs, list(attrs), attrs.values(), out, False, *LIST_FLAG)
    return made if isinstance(made, list) else [made]
