"""The memory behind a dense array, which all its views and graphs share: `NDArray::Chunk` of `include/mxnet/ndarray.h`.

Everything here needs `is_available()`.
"""

from __future__ import annotations

import ctypes
from typing import Any

from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray

from ..graph.nodes import Spec
from . import layouts
from .arrays import spec_of, unallocated
from .native import graph_node, storage_id

is_available = layouts.knows_chunks
_get_data = _LIB["MXNDArrayGetData"]
_AFTER_THE_VECTOR = ctypes.sizeof(layouts.Handle) + 3 * layouts.WORD  # MKLDNN's memory lies from here to the variable


class _Flags(ctypes.Structure):
    _fields_ = (("is_foreign", ctypes.c_bool), ("is_unallocated", ctypes.c_bool))


def storage_of(array: NDArray) -> int:
    return storage_id(array.handle.value)


def _handle(array: NDArray) -> layouts.Handle:
    return layouts.Handle.from_address(storage_of(array))


def _flags(array: NDArray) -> _Flags:
    return _Flags.from_address(storage_of(array) + layouts.variable_offset() + layouts.WORD)


def size_of(array: NDArray) -> int:
    """In bytes. That of a view is its base's."""
    return int(_handle(array).size)


def is_allocated(array: NDArray) -> bool:
    return not _flags(array).is_unallocated


def is_pinned(array: NDArray) -> bool:
    return bool(_handle(array).ctx.dev_type == layouts.CPU_PINNED)


def _memory_fields(array: NDArray) -> list[Any]:
    chunk, variable = storage_of(array), layouts.variable_offset()
    runs = (
        (0, ctypes.sizeof(layouts.Handle)),
        (_AFTER_THE_VECTOR, variable - _AFTER_THE_VECTOR),
        (variable + layouts.WORD, ctypes.sizeof(_Flags)),
    )
    return [(ctypes.c_char * length).from_address(chunk + start) for start, length in runs]


def exchange(first: NDArray, second: NDArray) -> None:
    """Each gets the other's memory, and with that its device. No operator on either may be in the engine."""
    ours, theirs = _memory_fields(first), _memory_fields(second)
    # One C-level chain, so that no interrupt leaves a block with two owners.
    list(map(setattr, [*ours, *theirs], ["raw"] * 6, [each.raw for each in (*theirs, *ours)]))


def tell_graph(array: NDArray) -> None:
    """After an exchange. A variable's node, and those of its recorded views, say on which device backward runs."""
    address, true = graph_node(array).address, _handle(array).ctx
    while address and (node := layouts.Node.from_address(address)).info_type:
        noted = layouts.Context.from_address(node.info)
        if (noted.dev_type == layouts.GPU) == (true.dev_type == layouts.GPU):
            return
        noted.dev_type, noted.dev_id = true.dev_type, true.dev_id
        address = node.first_input[0] if node.first_input else 0


def on_memory(address: int, spec: Spec) -> NDArray:
    """A new array on memory that it does not own. The engine knows nothing of that memory's other arrays."""
    array = unallocated(spec)
    flags = _flags(array)
    flags.is_foreign, flags.is_unallocated, _handle(array).dptr = True, False, address
    return array


def alias(array: NDArray) -> NDArray:
    """Of an allocated array in the host's memory. Reads of one and writes to the other then run side by side."""
    address = ctypes.c_void_p()
    check_call(_get_data(array.handle, ctypes.byref(address)))
    return on_memory(address.value or 0, spec_of(array)._replace(device="cpu(0)"))
