"""`autofit run`."""

from __future__ import annotations

import argparse
import os
from typing import Any, Callable

from ..errors import UsageError
from ..sizes import parse_size

_RECOMPUTE = {"auto": None, "always": True, "never": False}


def _whole_number(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"give a whole number, {least} or more, not {text!r}")
        return int(text)

    return read


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run an unedited Gluon script with fitting on",
        usage="%(prog)s [options] (script.py | -m package.module) [the script's arguments]",
        description="Run a Gluon script that trains or predicts, and fit its batches to the device.",
    )
    add = parser.add_argument
    add("--memory-limit", metavar="L", help="the most that training may hold on each device, such as 6GiB")
    add("--micro-batch", type=_whole_number(1), metavar="N", help="a fixed size, in place of the search")
    add("--batch-axis", type=int, metavar="N", help="the batch's axis in all inputs of the net (default: inferred)")
    add("--batchnorm", choices=("auto", "exact", "per_micro_batch"), help="whether live BatchNorm may be split")
    add("--recompute", choices=tuple(_RECOMPUTE), default="auto", help="whether activations are recomputed")
    add("--dry-run", action="store_true", help="stop at the first step, and show its plan and time against memory")
    add("--plot", metavar="FILE", help="with --dry-run, draw that curve (.png, .svg, .pdf)")
    add("--max-restarts", type=_whole_number(0), default=5, metavar="N", help="after deaths by memory (default: 5)")
    add("--restart-after-update", action="store_true", help="for a script that resumes from its checkpoints")
    add("-m", dest="is_module", action="store_true", help="what follows names a module, as in `python -m`")
    add("command", nargs=argparse.REMAINDER, metavar="script.py ...", help="all from here on is the script's")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ..launching.curves import check_path
    from ..launching.launcher import DryRun, Restarts, launch
    from ..launching.processes import as_own_status

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("Name the script to run: autofit run [options] script.py [the script's arguments].")
    if not args.is_module and not os.path.exists(command[0]):
        raise UsageError(f"There is no script {command[0]!r}. Write autofit run script.py, without `python`.")
    if args.plot is not None:
        if not args.dry_run:
            raise UsageError("--plot draws the curve of a dry run: add --dry-run.")
        check_path(args.plot)
    options = {
        "memory_limit": None if args.memory_limit is None else parse_size(args.memory_limit),
        "micro_batch": args.micro_batch,
        "batch_axis": args.batch_axis,
        "batchnorm": args.batchnorm,
        "recompute": _RECOMPUTE[args.recompute],
    }
    given = {name: value for name, value in options.items() if value is not None}
    arguments = ["-m" if args.is_module else "--", *command]
    restarts, dry_run = (
        Restarts(args.max_restarts, args.restart_after_update),
        DryRun(args.plot) if args.dry_run else None,
    )
    return as_own_status(launch(arguments, given, restarts, dry_run))
