"""Tasks that do nothing but order the work in MXNet's engine, or hold it up."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from ctypes import byref, c_int, c_void_p
from typing import Iterable, Iterator, Mapping

import mxnet as mx
from mxnet.base import _LIB, check_call

from . import layouts
from .interrupts import undoing
from .layouts import Context, knows_storage_ids
from .native import storage_id

_libc = ctypes.CDLL(None)
_libc.malloc.restype = _libc.fopen.restype = c_void_p
_PRIORITISED = c_int(3)  # FnProperty::kCPUPrioritized, which has threads of its own
_SEMAPHORE_BYTES = 32
_DO_NOTHING = _libc.getpid  # as a task for the engine
_HOST = Context(1, 0)


def can_fence() -> bool:
    return layouts.knows_engine() and knows_storage_ids()


def variables(arrays: Iterable[mx.nd.NDArray]) -> dict[int, c_void_p]:
    """Their handles by their storage, since the engine refuses a variable twice. The arrays must outlive these."""
    return {storage_id(array.handle.value): array.handle for array in arrays}


def fence(written: Mapping[int, c_void_p], read: Mapping[int, c_void_p] = {}, ctx: mx.Context | None = None) -> None:
    """A task that does nothing, on the threads of `ctx` or the host's. It orders the operators on these `variables`.

    If one of them carries an error, it passes that on to all that are written, whose later operators are skipped.
    """
    _push_nothing(written, read, ctx, None, None)


def _push_nothing(
    written: Mapping[int, c_void_p], read: Mapping[int, c_void_p], ctx: mx.Context | None, *cleanup: object
) -> None:
    """`cleanup` is an argument, and a C function that gets it when the task has run or been skipped."""
    where = byref(Context(ctx.device_typeid, ctx.device_id) if ctx else _HOST)
    if not read.keys().isdisjoint(written):
        read = {storage: handle for storage, handle in read.items() if storage not in written}
    lists = (c_void_p * len(read))(*read.values()), len(read), (c_void_p * len(written))(*written.values())
    check_call(_LIB.MXEnginePushSyncND(_DO_NOTHING, *cleanup, where, *lists, len(written), None, 0, None))


class Signal:
    """A fence that can be waited for, once.

    MXNet's own waits clear the error that they meet, and the operators that are still queued then run on arrays that
    were never computed. This one leaves the error, so that they are skipped.
    """

    def __init__(self, written: Mapping[int, c_void_p], read: Mapping[int, c_void_p], ctx: mx.Context) -> None:
        self._semaphore = c_void_p(_libc.malloc(_SEMAPHORE_BYTES))  # the task may outlive this object
        _libc.sem_init(self._semaphore, 0, 0)
        _push_nothing(written, read, ctx, self._semaphore, _libc.sem_post)

    def wait(self) -> None:
        while _libc.sem_wait(self._semaphore):  # a signal has come, and Python has run its handler
            pass
        _libc.free(self._semaphore)


@functools.lru_cache(maxsize=None)
def _lockable(pid: int) -> c_void_p:
    return c_void_p(_libc.fopen(os.devnull.encode(), b"w"))


@contextlib.contextmanager
def gate(written: Mapping[int, c_void_p]) -> Iterator[None]:
    """The engine starts nothing that uses these `variables` before the block has ended. Nothing in it may wait.

    A task is a C function of the engine's context and one argument. `fputs` is one that waits for a lock on the second.
    """
    file, handles = _lockable(os.getpid()), (c_void_p * len(written))(*written.values())
    with undoing(functools.partial(_libc.funlockfile, file)):
        _libc.flockfile(file)
        lists = None, 0, handles, len(written)
        check_call(_LIB.MXEnginePushSyncND(_libc.fputs, file, None, byref(_HOST), *lists, byref(_PRIORITISED), 0, None))
        yield
