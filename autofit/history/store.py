"""Remembered measurements, and the note that a process leaves before a try that may kill it.

One JSON file for each key; docs/reference.md gives the format. Nothing here may stop a training run: a cache that
cannot be used costs one warning.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import filelock
import platformdirs
import psutil

from ..errors import AutofitWarning
from . import notes
from .stops import noting_stops, was_stopped

FORMAT = 2
_MOST_WORKSPACES = 4000
FATAL_DAYS = 7
_FATAL_SECONDS = FATAL_DAYS * 86400
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_warned: set[Path] = set()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("autofit")


def _is_running(process: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return _identity(int(process.partition("@")[0])) == process
    return False


@functools.lru_cache(maxsize=None)
def _own_identity(pid: int) -> str:
    return _identity(pid)


def _identity(pid: int) -> str:
    process = psutil.Process(pid)
    return (
        "" if process.status() == psutil.STATUS_ZOMBIE else f"{pid}@{round(process.create_time() - psutil.boot_time())}"
    )


def _stop_file(process: str) -> Path:
    return cache_folder() / f"{process}.stop"


def _sweep_stop_files() -> None:
    """Once the deaths that they excuse would have expired."""
    for path in cache_folder().glob("*.stop"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _FATAL_SECONDS:
                path.unlink()


class Entry:
    """What is remembered under one key."""

    def __init__(self, document: dict[str, Any] | None = None) -> None:
        document = document or {"workspaces": {}, "fatal": None, "trying": {}}
        self.workspaces = {name: (int(forward), int(back)) for name, (forward, back) in document["workspaces"].items()}
        self.trying = {process: (int(need), float(since)) for process, (need, since) in document["trying"].items()}
        deaths = [(int(document["fatal"][0]), float(document["fatal"][1]))] if document["fatal"] else []
        if min([0, *(size for pair in (*self.workspaces.values(), *self.trying.values(), *deaths) for size in pair)]):
            raise ValueError("a size is negative")
        for process in [process for process in self.trying if not _is_running(process)]:
            need, since = self.trying.pop(process)
            if not was_stopped(_stop_file(process)):
                deaths.append((need // 2, since))
        self._fatal = min((each for each in deaths if time.time() - each[1] < _FATAL_SECONDS), default=None)

    @property
    def fatal(self) -> int | None:
        """The most bytes that a plan may need, after a death."""
        return self._fatal[0] if self._fatal else None

    def document(self) -> dict[str, Any]:
        workspaces = dict(list(self.workspaces.items())[-_MOST_WORKSPACES:])
        return {"format": FORMAT, "workspaces": workspaces, "fatal": self._fatal, "trying": self.trying}


class Store:
    def __init__(self, key: object, enabled: bool = True) -> None:
        self._enabled = enabled and os.environ.get("AUTOFIT_CACHE") != "0"
        self.path = cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"

    def _warn(self, problem: str) -> None:
        if self.path.parent not in _warned:
            _warned.add(self.path.parent)
            warnings.warn(
                f"The remembered plans in {self.path.parent} {problem}. Training is not affected, but may search "
                "again. Set XDG_CACHE_HOME to another folder, or AUTOFIT_CACHE=0 to remember nothing.",
                AutofitWarning,
                stacklevel=2,
            )

    def load(self) -> Entry:
        if not self._enabled:
            return Entry()
        try:
            document = json.loads(self.path.read_bytes())
            if document["format"] == FORMAT:
                return Entry(document)
            self._warn(f"have format {document['format']}, which this autofit does not read")
            self._enabled = False  # the file is another release's to keep
        except FileNotFoundError:
            pass
        except OSError as error:
            self._enabled = False
            self._warn(f"cannot be read ({error.strerror})")
        except _DAMAGE:
            self._warn("are damaged, and will be replaced")
        return Entry()

    def bound(self) -> int | None:
        """The most bytes that a plan may need, after the deaths that the cache or the launcher knows of."""
        return min(
            (each for each in (self.load().fatal, notes.ceiling(self.path.stem)) if each is not None), default=None
        )

    def _update(self, change: Callable[[Entry], object]) -> None:
        if not self._enabled:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path.with_suffix(".lock"), timeout=5):
                entry = self.load()
                if self._enabled:
                    change(entry)
                    draft = self.path.with_suffix(".draft")
                    draft.write_text(json.dumps(entry.document()))
                    draft.replace(self.path)
        except OSError as error:
            self._enabled = False
            self._warn(f"cannot be written ({error.strerror or error})")

    def remember(self, workspaces: Mapping[str, tuple[int, int]]) -> None:
        self._update(lambda entry: entry.workspaces.update(workspaces))

    @contextlib.contextmanager
    def risking(self, need: int, is_memory_short: bool = True) -> Iterator[None]:
        """If the process is killed or crashes in here, later ones stay under half of this many bytes.

        With memory to spare, that is so only for the restarts of this launch.
        """
        process = _own_identity(os.getpid())
        with contextlib.ExitStack() as stack:
            if self._enabled and is_memory_short:  # before the note is written, and until it is gone
                with contextlib.suppress(OSError):
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    _sweep_stop_files()
                stack.enter_context(noting_stops(_stop_file(process)))
                stack.callback(self._update, lambda entry: entry.trying.pop(process, None))
                self._update(lambda entry: entry.trying.update({process: (need, time.time())}))
            with notes.risking(self.path.stem, need):
                yield
