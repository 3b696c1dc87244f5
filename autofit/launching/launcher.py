"""Runs the script, and again with a smaller plan when it dies of memory."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import stat
import sys
import tempfile
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from ..history import notes
from ..history.notes import Notes
from . import curves, say
from .processes import Child

_MXNETS_SEGFAULT = 255  # its handler exits with this status
_CRASHES = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, _MXNETS_SEGFAULT)
_SET_FOR_WORKERS = ("DMLC_ROLE", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_NOT_EXACT = "live BatchNorm has normalised micro-batches, and not the whole batch"


class DryRun(NamedTuple):
    plot: str | None


class Restarts(NamedTuple):
    most: int
    after_update: bool


def death_by_memory(status: int, run: Notes) -> str | None:
    """How the script ended, if that was for want of memory."""
    if status == -signal.SIGKILL:
        return "was killed, as the kernel does when memory runs out"
    if status != 0 and "out of memory" in run.events:
        return "ran out of memory"
    if status in _CRASHES and "allocation failed" in run.events:
        return "crashed after an allocation had failed"
    if status in _CRASHES and run.under_way:  # an allocation that fails on one of MXNet's threads may abort at once
        return "crashed at a size that it had not run before"
    return None


def reason_to_stay_down(run: Notes, restarts: Restarts, done: int) -> str | None:
    if any(name in os.environ for name in _SET_FOR_WORKERS):
        return "One worker cannot start again without the others: restart the job with a lower --memory-limit."
    if "update" in run.events and not restarts.after_update:
        return (
            "It had begun to update its weights, so it is not started again. Lower --memory-limit, or pass "
            "--restart-after-update if the script resumes from its checkpoints."
        )
    if done >= restarts.most:
        return f"Giving up after {done} restarts. Free some memory, or set a lower --memory-limit."
    if done and run.halved() == run.ceilings:
        return "No smaller plan can help: the memory goes to something other than the batch's size."
    return None


def _verdict(status: int, run: Notes) -> str:
    has_updated, is_exact = "update" in run.events, "inexact" not in run.events
    if status != 0:
        when = f", {'after' if has_updated else 'before'} its first update" * ("trainer" in run.events)
        return f"the script did not finish{when}." + f" Until then {_NOT_EXACT}." * (has_updated and not is_exact)
    if "trainer" in run.events and not has_updated:
        return "no Trainer made an update."
    return (
        "the result is exact: it is the whole batch's, to rounding."
        if is_exact
        else f"the result is not exact: {_NOT_EXACT}."
    )


def _show_prospects(run: Notes, plot_path: str | None) -> None:
    found = curves.without_repeats([curves.Curve.from_note(each) for each in run.prospects])
    print("\n\n\n".join(map(str, found)) or "The first step reads no batch, so there is nothing to plan.", flush=True)
    say("this was a dry run: nothing was trained or saved. Times are the planner's estimates.")
    if plot_path is not None and found:
        curves.plot(found, plot_path)


def _sum_up(status: int, run: Notes) -> None:
    if "dry run" in run.events and status == 0:
        say("the script ended before any backward pass, and before it read a prediction twice.")
    for line in (*run.summary, _verdict(status, run)) if run.summary else ():
        say(line)
    is_idle = not run.tried and not run.summary and run.events.isdisjoint(("trainer", "module"))
    if status == 0 and is_idle and os.environ.get("DMLC_ROLE", "worker") == "worker":
        say("the script made no gluon.Trainer, so nothing was fitted.")


def _environment(notes_path: Path) -> dict[str, str]:
    folders = filter(None, (str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")))
    own = {"PYTHONPATH": os.pathsep.join(folders), "AUTOFIT_RUN_PREFIX": sys.prefix, notes.VARIABLE: str(notes_path)}
    return {**os.environ, **own}


def _input_position() -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(0, 0, os.SEEK_CUR)
    return None


def _rewind_input(position: int | None) -> None:
    with contextlib.suppress(OSError):
        if position is not None:
            os.lseek(0, position, os.SEEK_SET)
        elif stat.S_ISFIFO(os.fstat(0).st_mode):
            say("standard input is a pipe, so whatever the script has read from it will not come again.")


def launch(
    arguments: Sequence[str], options: Mapping[str, Any], restarts: Restarts, dry_run: DryRun | None = None
) -> int:
    """Runs Python with these arguments. Returns the last run's status, which is negative for a signal."""
    ceilings: notes.Needs = {}
    position = _input_position()
    with tempfile.TemporaryDirectory(prefix="autofit-run-") as folder:
        path = Path(folder) / "notes"
        for done in itertools.count():
            notes.begin(path, options, ceilings, dry_run is not None)
            child = Child([sys.executable, *arguments], _environment(path))
            if not path.exists():  # a cleaner of temporary files has been here
                break
            run = Notes(path)
            if dry_run is not None and "rehearsed" in run.events:
                child.end_orphans()
                _show_prospects(run, dry_run.plot)
                return 0
            if child.was_told_to_stop or (death := death_by_memory(child.status, run)) is None:
                _sum_up(child.status, run)
                break
            child.end_orphans()
            if (reason := reason_to_stay_down(run, restarts, done)) is not None:
                say(f"the script {death}. {reason}")
                break
            ceilings = run.halved()
            how = " with a smaller plan" if ceilings != run.ceilings else ""
            say(f"the script {death}. Starting it again{how} (restart {done + 1} of at most {restarts.most}).")
            _rewind_input(position)
    return child.status
