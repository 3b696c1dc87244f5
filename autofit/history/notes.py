"""What a process under `autofit run` tells its launcher, and what the launcher tells the next process.

The notes are lines of JSON in a temporary file, so they outlive a kill and owe nothing to the user's cache folder.
Without a launcher nothing is noted.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Dict, Iterator, Mapping, Sequence

VARIABLE = "AUTOFIT_RUN_NOTES"

Needs = Dict[str, int]  # a plan's need in bytes, by the key of its remembered plans


class Notes:
    """One run of the script."""

    def __init__(self, path: Path) -> None:
        self.options: dict[str, Any] = {}
        self.ceilings: Needs = {}
        self.events: set[str] = set()
        self.tried: Needs = {}  # the latest under each key
        self.under_way: Needs = {}
        self.summary: list[str] = []
        self.prospects: list[Sequence[Any]] = []  # of a dry run
        for line in path.read_text().split("\n")[:-1]:
            self._read(*json.loads(line))

    def _read(self, event: str, *details: Any) -> None:
        self.events.add(event)
        if event == "begun":
            self.options, self.ceilings = details
        elif event == "trying":
            key, need = details
            self.tried[key] = self.under_way[key] = need
        elif event == "survived":
            self.under_way.pop(details[0], None)
        elif event == "summary":
            self.summary += details
        elif event == "prospect":
            self.prospects.append(details)

    def halved(self) -> Needs:
        """The ceilings for the next run: half of what was under way or, failing that, of all that was tried."""
        halves = {key: need // 2 for key, need in (self.under_way or self.tried).items()}
        return {**self.ceilings, **{key: min(half, self.ceilings.get(key, half)) for key, half in halves.items()}}


def begin(path: Path, options: Mapping[str, Any], ceilings: Needs, is_dry: bool = False) -> None:
    lines = [["begun", options, ceilings], *[["dry run"]] * is_dry]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def current() -> Notes | None:
    with contextlib.suppress(KeyError, OSError):  # no launcher, or this process has outlived it
        return Notes(Path(os.environ[VARIABLE]))
    return None


def note(event: str, *details: Any) -> None:
    with contextlib.suppress(KeyError, OSError), open(os.environ[VARIABLE], "a") as file:
        file.write(json.dumps([event, *details]) + "\n")


@contextlib.contextmanager
def risking(key: str, need: int) -> Iterator[None]:
    note("trying", key, need)
    try:
        yield
    finally:
        note("survived", key)


def ceiling(key: str) -> int | None:
    """The most bytes that a plan may need, after the deaths of this launch's earlier runs."""
    notes = current()
    return notes.ceilings.get(key) if notes else None
