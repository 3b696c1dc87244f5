"""Prints what a step costs under autofit on small simulated cards, over plain Gluon's step on a large one.

A share is the card's room for arrays, over plain Gluon's need. The times are wall-clock, so use an idle machine. The
exit status is 1 if autofit fails, misses a target or has an allocation refused.
"""

import argparse
import math
import sys

from tabulate import tabulate

from autofit.sizes import MIB
from tests.support.isolation import Crashed

from ..batchnorm.training import failure
from .measuring import run
from .programs import PROGRAMS

MOST_MISPREDICTED = 0.25
HEADERS = (
    *(
        "Program",
        "Plain, ms",
        "Share",
        "Room, MiB",
        "Step over plain",
        "Expected",
        "Target",
        "Card busy",
        "Over its lanes",
    ),
    *("Allocations a step", "Refused", "First step adds, s", "By hand", "Faults"),
)


def faults(fitted, ratio, over_lanes, case):
    found = {
        "target missed": ratio > (case.target or math.inf) or over_lanes > (case.lane_target or math.inf),
        "mispredicted": abs(fitted.expected / ratio - 1) > MOST_MISPREDICTED,
        "allocation refused": fitted.refusals,
    }
    return ", ".join(fault for fault, is_found in found.items() if is_found)


def under_autofit(program, case, plain):
    try:
        fitted = run(program, len(plain.steps), case.share * plain.need, is_fitted=True)
    except (AssertionError, Crashed) as error:
        return {"Faults": failure(error)}
    steady = fitted.steady
    ratio = steady.seconds / plain.steady.seconds
    over_lanes = steady.seconds / max(steady.busy_seconds, steady.transfer_seconds)
    return {
        "Step over plain": f"{ratio:.2f}",
        "Expected": f"{fitted.expected:.2f}",
        "Card busy": f"{steady.busy_seconds / steady.seconds:.0%}",
        "Over its lanes": f"{over_lanes:.2f}",
        "Allocations a step": steady.allocations,
        "Refused": fitted.refusals,
        "First step adds, s": f"{fitted.steps[0].seconds - plain.steps[0].seconds:.1f}",
        "Faults": faults(fitted, ratio, over_lanes, case),
    }


def by_hand(program, case, plain):
    try:
        found = run(program, len(plain.steps), case.share * plain.need, loop=case.by_hand.loop)
    except (AssertionError, Crashed) as error:
        return f"{case.by_hand.label}: {failure(error)}"
    refused = f", {found.refusals} refused" if found.refusals else ""
    return f"{found.steady.seconds / plain.steady.seconds:.2f} with {case.by_hand.label}{refused}"


def rows(name, steps):
    program = PROGRAMS[name]
    plain = run(program, steps)
    for case in program.cases:
        print(f"{name} at {case.share}", file=sys.stderr, flush=True)
        yield {
            "Program": name,
            "Plain, ms": f"{1000 * plain.steady.seconds:.0f}",
            "Share": f"{case.share:.3g}",
            "Room, MiB": f"{case.share * plain.need / MIB:.0f}",
            "Target": case.target and f"{case.target:.2f}",
            **under_autofit(program, case, plain),
            "By hand": case.by_hand and by_hand(program, case, plain),
        }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pace", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PROGRAMS)} (default: all)")
    parser.add_argument("--steps", type=int, default=12, help="2 or more; the last three are steady (default: 12)")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PROGRAMS):
        parser.error(f"there is no program {min(unknown)!r}")
    if args.steps < 2:
        parser.error("it takes two steps or more, since the first is never steady")
    table = [row for name in args.names or PROGRAMS for row in rows(name, args.steps)]
    print(tabulate([map(row.get, HEADERS) for row in table], HEADERS, "github", disable_numparse=True))
    return any(row["Faults"] for row in table)


if __name__ == "__main__":
    sys.exit(main())
