"""A weak reference to an array's memory, which an NDArray does not allow and its views and graphs share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import PYFUNCTYPE, c_int, c_void_p
from typing import Callable

import mxnet as mx

from . import layouts

_WEAK_COUNT_OFFSET, _DESTROY = 12, 3  # in libstdc++'s `_Sp_counted_base`, and in its virtual table
is_available = layouts.knows_storage_counts


@functools.lru_cache(maxsize=None)
def _add_atomically() -> Callable[[int, int], int]:
    return PYFUNCTYPE(c_int, c_void_p, c_int)(("_ZN9__gnu_cxx18__exchange_and_addEPVii", ctypes.CDLL("libstdc++.so.6")))


class WeakStorage:
    """A `std::weak_ptr` to an array's memory: it tells whether anything still holds that, and does not hold it.

    While it lives, no other array gets the same `storage_id`. It needs `is_available()`.
    """

    __slots__ = ("_block", "_owners")

    def __init__(self, array: mx.nd.NDArray) -> None:
        block = c_void_p.from_address(array.handle.value + layouts.WORD).value or 0
        self._owners = c_int.from_address(block + layouts.WORD)
        _add_atomically()(block + _WEAK_COUNT_OFFSET, 1)
        self._block = block

    def __bool__(self) -> bool:
        return self._owners.value > 0

    @property
    def owners(self) -> int:
        """Arrays, views, graphs, and operators in the engine's queue."""
        return self._owners.value

    def __del__(self) -> None:
        # At the interpreter's exit the module's names may be gone.
        with contextlib.suppress(AttributeError, TypeError):
            if _add_atomically()(self._block + _WEAK_COUNT_OFFSET, -1) == 1:
                PYFUNCTYPE(None, c_void_p)(layouts.virtual(self._block, _DESTROY))(self._block)
