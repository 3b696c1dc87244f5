"""The command line. A subcommand is a module whose `add_parser` sets `run`, and which imports MXNet only to run."""

from __future__ import annotations

import argparse
import sys
from typing import NoReturn, Sequence

from ..errors import AutofitError
from ..version import __version__
from . import doctor, estimate, run, selftest

COMMANDS = (run, estimate, doctor, selftest)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="autofit", description="Train MXNet Gluon models with a batch that does not fit the device.")
    parser.add_argument("--version", action="version", version=f"autofit {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (AutofitError, ImportError) as error:
        print("autofit:", *str(error).split(), file=sys.stderr)
        return 1
