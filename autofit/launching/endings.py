"""In the script's process: noting how it ends, and making sure that it does end when memory has run out."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import Any

from .. import session
from ..devices import recovery
from ..errors import AutofitError, DoesNotFitError
from ..history import notes
from ..internals import hooks
from . import say
from .summary import summary

_GRACE_SECONDS = 3
_patches = contextlib.ExitStack()


def _note_failed_allocation(error: Exception) -> Exception:
    if recovery.is_out_of_memory(error):
        notes.note("allocation failed")
    return error


def _note_uncaught(error: BaseException | None) -> bool:
    """Whether the error is autofit's or memory's."""
    is_memory = isinstance(error, MemoryError) or (error is not None and recovery.is_out_of_memory(error))
    if is_memory and not isinstance(error, DoesNotFitError):  # that one is a verdict, which a new process would repeat
        notes.note("out of memory")
    return is_memory or isinstance(error, AutofitError)


def _end_if_held_up() -> None:
    """Python waits for the script's worker threads, and those of GluonCV's `Parallel` wait for work for ever."""
    threading.main_thread().join()
    time.sleep(_GRACE_SECONDS)
    if any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
        say("the script has failed, and its worker threads do not end by themselves. Ending it.")
        sys.stdout.flush()
        os._exit(1)


def _on_uncaught(error: BaseException | None) -> None:
    if _note_uncaught(error):
        threading.Thread(target=_end_if_held_up, name="autofit-ending", daemon=True).start()


def _note_summary(pid: int) -> None:
    if pid == os.getpid() and (running := session.running()) is not None:  # a fork would repeat its parent's
        notes.note("summary", *summary(running))
        if not running.runtime.reporter.is_exact:
            notes.note("inexact")


def watch() -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def in_main_thread(kind: Any, error: BaseException, traceback: Any) -> None:
        main_hook(kind, error, traceback)
        _on_uncaught(error)

    def in_worker(death: Any) -> None:
        thread_hook(death)
        _on_uncaught(death.exc_value)

    sys.excepthook, threading.excepthook = in_main_thread, in_worker
    atexit.register(lambda: _note_uncaught(getattr(sys, "last_value", None)))  # the script may set a hook of its own
    atexit.register(_note_summary, os.getpid())
    _patches.enter_context(hooks.translating_errors(_note_failed_allocation))
