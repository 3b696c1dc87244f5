"""Leaving a thread as it was found, even if Ctrl-C strikes between a change and the line that undoes it.

`finally` cannot promise that, since the interrupt may land in it. So what undoes a change is first put on the thread's
stack, and each way into autofit unwinds that stack when an interrupt passes. Undoing must be harmless twice.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from typing import Any, Callable, Iterator, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Thread(threading.local):
    def __init__(self) -> None:
        self.undoings: list[Callable[[], object]] = []


_thread = _Thread()
_answers: list[Callable[[], None]] = []


class undoing:
    """Calls `undo` at the end of the `with` block, which makes the change."""

    __slots__ = ("_undo",)

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        _thread.undoings.append(self._undo)

    def __exit__(self, *exception: object) -> None:
        self._undo()
        undoings = _thread.undoings
        for at in reversed(range(len(undoings))):  # generators may end out of turn
            if undoings[at] is self._undo:
                del undoings[at]
                break


class held(undoing):
    """`with lock`, for a `threading.RLock`."""

    __slots__ = ("_lock", "_was_owned")

    def __init__(self, lock: Any) -> None:
        self._lock, self._was_owned, self._undo = lock, lock._is_owned(), self._release

    def __enter__(self) -> None:
        _thread.undoings.append(self._undo)
        if not self._was_owned:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        del self._undo  # which refers to this object

    def _release(self) -> None:
        if not self._was_owned and self._lock._is_owned():
            self._lock.release()


def _unwind(interrupt: BaseException, to_depth: int) -> None:
    """The frames that it has passed may hold open generators, whose own `finally` would otherwise run much later."""
    for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))[1:]):
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("autofit", "contextlib"):
            frame.clear()
    while len(_thread.undoings) > to_depth:
        _thread.undoings.pop()()
    for answer in _answers:
        answer()


@contextlib.contextmanager
def answered_by(answer: Callable[[], None]) -> Iterator[None]:
    """Inside, `answer` is called after each unwinding."""
    _answers.append(answer)
    try:
        yield
    finally:
        _answers.remove(answer)


def interruptible(function: F, *first: Any) -> F:
    """For each way into autofit. `first` go before the caller's arguments."""

    def entry(*args: Any, **options: Any) -> Any:
        before = len(_thread.undoings)
        try:
            return function(*first, *args, **options)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            _unwind(interrupt, before)
            raise

    return cast(F, entry if first else functools.wraps(function)(entry))
