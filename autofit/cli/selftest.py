"""`autofit selftest`."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..selftest import CHECKS


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "selftest",
        help="check gradients, fitting and recovery on this machine's GPU",
        description="Run each check in a process of its own, and print a report. Exits with 1 if one fails.\n"
        "The last two fill the card for some seconds, so choose one that nothing else is using.",
        epilog="checks:\n" + "\n".join(f"  {name:<16}{promise}" for name, promise in CHECKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="the checks to run (default: all)")
    device = parser.add_mutually_exclusive_group()
    device.add_argument("--gpu", type=int, metavar="N", help="the card, as in mx.gpu(N) (default: 0)")
    device.add_argument("--cpu", action="store_true", help="on the CPU instead")
    parser.add_argument("--timeout", type=float, default=600, metavar="S", help="seconds for each check (default: 600)")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also save the report, with its peaks and times")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ..selftest.report import as_json, report
    from ..selftest.runner import describe_device, run_check

    if unknown := [name for name in args.checks if name not in CHECKS]:
        raise UsageError(f"There is no check {unknown[0]!r}. Choose from {', '.join(CHECKS)}.")
    if not 0 < args.timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {args.timeout:g}.")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        raise UsageError(f"--json needs a file in a folder that can be written to, not {str(args.json)!r}.")
    gpu = None if args.cpu else args.gpu or 0
    device = describe_device(gpu, args.timeout)
    print(device, end="\n\n", flush=True)
    outcomes = report(run_check(name, gpu, args.timeout) for name in dict.fromkeys(args.checks or CHECKS))
    if args.json:
        try:
            args.json.write_text(as_json(device, outcomes))
        except OSError as error:
            raise UsageError(f"The report cannot be saved to {str(args.json)!r} ({error.strerror}).") from error
    return int(any(each.passed is False for each in outcomes))
