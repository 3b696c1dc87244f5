"""Evidence that a process was asked to stop, so that its end is not taken for a death by memory.

A handler in Python would wait for MXNet's current call to return, could be set only by the main thread, and would show
in `signal.getsignal`. `faulthandler` has none of these faults: in C, it writes to a file and passes the signal on.
A handler that the script sets meanwhile replaces it, and stays.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import signal
from pathlib import Path
from typing import IO, Iterator

_REQUESTS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_IGNORED = int(signal.SIG_IGN)
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))


@functools.lru_cache(maxsize=None)
def _faulthandlers_own() -> int:
    """The address of its handler, which only using it tells."""
    faulthandler.register(signal.SIGRTMAX, 2)
    address = _get_handler(signal.SIGRTMAX)
    faulthandler.unregister(signal.SIGRTMAX)
    return int(address)


@contextlib.contextmanager
def _dumping(number: int, file: IO[bytes]) -> Iterator[None]:
    faulthandler.register(number, file, all_threads=False, chain=True)
    signal.siginterrupt(number, True)  # as Python's handlers do, or Ctrl-C would not end a wait for a lock
    try:
        yield
    finally:
        latest = _get_handler(number)
        faulthandler.unregister(number)
        if latest != _faulthandlers_own():
            _set_handler(number, latest)


@contextlib.contextmanager
def noting_stops(path: Path) -> Iterator[None]:
    """If the process ends in here after SIGHUP, SIGINT or SIGTERM, `was_stopped(path)` is true from then on."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # it exists if an outer call is at work
            file = stack.enter_context(path.open("xb"))
            stack.callback(path.unlink, missing_ok=True)
            for number in _REQUESTS:
                if _get_handler(number) not in (_IGNORED, _faulthandlers_own()):  # the script's own choices stand
                    stack.enter_context(_dumping(number, file))
        yield


def was_stopped(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_size > 0
    return False
