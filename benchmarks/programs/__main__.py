"""Prints the table of programs, each at a half and at a quarter of plain Gluon's peak.

The error is the largest relative one among the first step's gradient and BatchNorm statistics, the weights' movement
in the later steps, and the values that the script logs. Times are of the fastest step after the first. The simulated
card runs without its clock here, and computes no sparse operator.
"""

from __future__ import annotations

import argparse
from typing import Iterator

from tabulate import tabulate

from autofit.sizes import MIB
from tests.support.isolation import Crashed

from . import PROGRAMS
from .measuring import Run, errors, run

HEADERS = "Program", "Plain peak, MiB", "Limit, MiB", "True peak, MiB", "Plan", "Error", "Time against plain"


def described(fitted: Run) -> str:
    plan = max(fitted.plans.values(), key=lambda each: len(each.sizes))
    ways = {
        "whole" if len(plan.sizes) == 1 else f"{len(plan.sizes)} parts of {plan.micro_batch}": True,
        "BatchNorm layer by layer": "layer by layer" in plan.reason,
        "recomputed": plan.recompute,
        "offloaded": any("offloaded" in stage for stage in plan.stages),
        "BatchNorm per part": not plan.is_exact,
    }
    return ", ".join(way for way, is_taken in ways.items() if is_taken)


def rows(name: str, scale: int, steps: int, is_on_card: bool) -> Iterator[list[str]]:
    plain = run(name, scale, steps, None, is_on_card)
    for limit in (plain.peak // 2, plain.peak // 4):
        row = [name, f"{plain.peak / MIB:.0f}", f"{limit / MIB:.0f}"]
        try:
            fitted = run(name, scale, steps, limit, is_on_card)
        except (AssertionError, Crashed) as end:
            yield [*row, "", str(end).strip().splitlines()[-1][:100], "", ""]
            continue
        peak = f"{fitted.peak / MIB:.0f}{' (over)' * (fitted.peak > limit)}"
        time = "" if is_on_card else f"{min(fitted.seconds[1:]) / min(plain.seconds[1:]):.2f}"
        yield [*row, peak, described(fitted), f"{max(errors(fitted, plain).values()):.0e}", time]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"of {', '.join(PROGRAMS)} (default: all)")
    parser.add_argument("--scale", type=int, default=2, help="times the batch of the tests (default: 2)")
    parser.add_argument("--steps", type=int, default=3, help="2 or more (default: 3)")
    parser.add_argument("--card", action="store_true", help="run on the simulated card")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PROGRAMS):
        parser.error(f"there is no program {min(unknown)!r}")
    if args.steps < 2 or args.scale < 1:
        parser.error("it takes two steps or more, at a scale of one or more")
    names = args.names or [name for name in PROGRAMS if not (args.card and name == "recommender")]
    table = [row for name in names for row in rows(name, args.scale, args.steps, args.card)]
    print(tabulate(table, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
