"""Running one check in a fresh process, which it may crash, hang, or leave with a GPU that no longer answers."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Mapping, NamedTuple

from ..errors import UsageError

DEVICE = "device"  # not a check: says what the checks will run on


class Verdict(NamedTuple):
    """What a check's process reports."""

    passed: bool | None  # None if it does not apply to this machine
    text: str  # what was measured, or what went wrong
    figures: Mapping[str, float] = {}  # in bytes and seconds


class Outcome(NamedTuple):
    name: str
    passed: bool | None
    text: str
    output: str  # all that the process has printed
    figures: Mapping[str, float] = {}


def _command(name: str, gpu: int | None, verdict: Path) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.process", name, json.dumps(gpu), str(verdict)]


def _ending(status: int) -> str:
    return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def run_check(name: str, gpu: int | None, seconds: float) -> Outcome:
    """A check passes only if its process also ends cleanly: damage to MXNet often shows at exit."""
    with tempfile.TemporaryDirectory() as folder:
        verdict = Path(folder, "verdict.json")
        path = os.pathsep.join(filter(None, sys.path))
        try:
            done = subprocess.run(
                _command(name, gpu, verdict),
                env={**os.environ, "PYTHONPATH": path, "XDG_CACHE_HOME": folder},
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            output = (late.output or b"").decode(errors="replace")
            return Outcome(name, False, f"It did not finish within {seconds:g} s (see --timeout).", output)
        output = done.stdout.decode(errors="replace")
        if not verdict.exists():
            return Outcome(name, False, f"Its process {_ending(done.returncode)}.", output)
        passed, text, figures = Verdict(*json.loads(verdict.read_text()))
        if done.returncode:
            return Outcome(name, False, f"{text}\nThen its process {_ending(done.returncode)}.", output)
        return Outcome(name, passed, text, output, figures)


def describe_device(gpu: int | None, seconds: float) -> str:
    outcome = run_check(DEVICE, gpu, seconds)
    if not outcome.passed:
        raise UsageError(f"The checks cannot start. {outcome.text} `autofit doctor` examines the installation.")
    return outcome.text
