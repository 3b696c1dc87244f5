"""The lock of MXNet's GPU pools, which `Context.empty_cache` forgets to take.

`waitall` is no substitute: the engine's threads free arrays just after it returns, and the script's threads at any
time. A build that fails the probe in `layouts.py` goes without the lock.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import operator
from ctypes import PYFUNCTYPE, c_int, c_void_p
from typing import Callable, Iterator

import mxnet as mx
from mxnet.base import _LIB, check_call

from . import layouts
from .interrupts import undoing

_libc = ctypes.CDLL(None)
_lock, _try_lock, _unlock = (
    PYFUNCTYPE(c_int, c_void_p)((f"pthread_mutex_{verb}", _libc)) for verb in ("lock", "trylock", "unlock")
)
_empty_cache = PYFUNCTYPE(c_int, c_int, c_int)(("MXStorageEmptyCache", _LIB))


@functools.lru_cache(maxsize=None)
def _mutex() -> int | None:
    return layouts.singleton("Storage") + layouts.GPU_MUTEX_OFFSET if layouts.knows_pool_lock() else None


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    with undoing(gc.enable if gc.isenabled() else gc.disable):
        gc.disable()
        yield


def _without_python(calls: Iterator[int]) -> list[int]:
    """Drains an iterator of C calls. Python code between them might free an array, and wait for the lock for ever."""
    with without_collecting():
        return list(calls)


def empty_pool(ctx: mx.Context) -> None:
    """Returns the pool's idle blocks to the driver. The pool must exist."""
    if (mutex := _mutex()) is None:
        ctx.empty_cache()
        return
    steps: list[Callable[[], int]] = [
        functools.partial(_lock, mutex),
        functools.partial(_empty_cache, ctx.device_typeid, ctx.device_id),
        functools.partial(_unlock, mutex),
    ]
    check_call(_without_python(map(operator.methodcaller("__call__"), steps))[1])


def pools_are_locked() -> bool:
    """True all through cuDNN's autotuning, and for a moment in each allocation."""
    if (mutex := _mutex()) is None:
        return False
    return not _without_python(map(_unlock, itertools.filterfalse(_try_lock, [mutex])))
