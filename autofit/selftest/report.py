"""The checks' outcomes as text, and as JSON."""

from __future__ import annotations

import json
import textwrap
from typing import Iterable, Sequence

from . import CHECKS
from .runner import Outcome

_LAST_LINES = 30
_STATUSES = {True: "ok", False: "FAILED", None: "skipped"}


def _last_lines(outcome: Outcome) -> list[str]:
    return outcome.output.splitlines()[-_LAST_LINES:] if outcome.passed is False else []


def report(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Prints each outcome as it arrives, and returns them all."""
    done = []
    for outcome in outcomes:
        done.append(outcome)
        lines = [outcome.text, *(f"| {line}" for line in _last_lines(outcome))]
        print(f"{_STATUSES[outcome.passed]:<8}{outcome.name}: {CHECKS[outcome.name]}")
        print(textwrap.indent("\n".join(lines), " " * 8), flush=True)
    passed, skipped, failed = ([each.name for each in done if each.passed is kind] for kind in (True, None, False))
    rest = (f" {label}: {', '.join(names)}." for label, names in (("Skipped", skipped), ("Failed", failed)) if names)
    print(f"\n{len(passed)} of {len(passed) + len(failed)} passed." + "".join(rest))
    return done


def as_json(device: str, outcomes: Sequence[Outcome]) -> str:
    checks = {
        each.name: {
            "status": _STATUSES[each.passed].lower(),
            "text": each.text,
            "figures": each.figures,
            "output": _last_lines(each),
        }
        for each in outcomes
    }
    return json.dumps({"format": 1, "device": device, "checks": checks}, indent=2) + "\n"
