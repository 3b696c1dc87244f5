"""Worker threads without an exception handler, such as those of GluonCV's `Parallel`.

When one dies, the main thread waits for its result for ever.
"""

from __future__ import annotations

import queue
import signal
import sys
import threading
import time
from typing import Any, Callable, ContextManager

from .patching import patched

_GLANCE_SECONDS = 0.1
_GLANCES_IN_A_ROW = 10
_WATCH_SECONDS = 60


def _waits_on_a_queue(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and frame.f_back is not None and frame.f_back.f_code is queue.Queue.get.__code__


def _interrupt_if_stranded(worker: str) -> None:
    main, stranded = threading.main_thread(), 0
    for _ in range(int(_WATCH_SECONDS / _GLANCE_SECONDS)):
        time.sleep(_GLANCE_SECONDS)
        stranded = stranded + 1 if _waits_on_a_queue(main) else 0
        if stranded == _GLANCES_IN_A_ROW:
            print(f"autofit: {worker} died of the error above, so the wait for it is interrupted.", file=sys.stderr)
            is_deaf = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # as a shell's background job is
            signal.pthread_kill(main.ident or 0, signal.SIGTERM if is_deaf else signal.SIGINT)
            return


def interrupting_stranded_waits(fatal: type[BaseException]) -> ContextManager[None]:
    """If a thread dies of `fatal` and the main thread is left waiting on a queue, that gets a KeyboardInterrupt."""
    watchers: list[threading.Thread] = []

    def wrap(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def hook(death: Any) -> None:
            original(death)
            if isinstance(death.exc_value, fatal) and not any(each.is_alive() for each in watchers):
                name = threading.current_thread().name
                watchers[:] = [threading.Thread(target=_interrupt_if_stranded, args=(name,), daemon=True)]
                watchers[0].start()

        return hook

    return patched(threading, "excepthook", wrap)
