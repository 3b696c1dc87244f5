"""python -m benchmarks.scoreboard --mxnet DIR --gluoncv DIR [script names]"""

import argparse
from pathlib import Path

from . import board, table
from .scripts import SCRIPTS

SHARES = {"real": (1.1, 0.5, 0.25, 0.125), "small": (0.5, 0.25)}


def _path(text):
    return Path(text).resolve()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard")
    add = parser.add_argument
    add("names", nargs="*", metavar="script", help=f"by default all that lack no checkout: {', '.join(SCRIPTS)}")
    add("--mxnet", type=_path, metavar="DIR", help="a checkout of MXNet 1.9.1")
    add("--gluoncv", type=_path, metavar="DIR", help="a checkout of GluonCV")
    add("--out", type=_path, default="build/scoreboard", metavar="DIR", help="for results and logs (%(default)s)")
    add("--size", choices=SHARES, help="only this one")
    add("--share", type=float, action="append", help="only this one, which may be any; can be repeated")
    add("--again", choices=("fitted", "all"), help="repeat these runs, though they are on file")
    add("--all-rows", action="store_true", help="also print each run's peak, plan, distances and time to start")
    add("--floors", type=int, default=1, metavar="N", help="draw the floor so many times, and print its spread")
    add("--timeout", type=int, default=900, metavar="SECONDS", help="for each run (%(default)s)")
    add("--pause-while", type=_path, metavar="FILE", help="start no run while this file exists")
    args = parser.parse_args()

    checkouts = {"mxnet": args.mxnet, "gluoncv": args.gluoncv, "programs": Path(__file__).with_name("programs")}
    names = args.names or [name for name, script in SCRIPTS.items() if checkouts[script.checkout]]
    for name in names:
        if (script := SCRIPTS.get(name)) is None:
            parser.error(f"there is no script {name}; choose from {', '.join(SCRIPTS)}")
        if not checkouts[script.checkout] or not (checkouts[script.checkout] / script.path).exists():
            parser.error(f"{name} needs --{script.checkout} with a folder that has {script.path}")

    args.out.mkdir(parents=True, exist_ok=True)
    runs = board.Board(args.out, checkouts, args.timeout, args.pause_while)
    for name in names:
        for size in [args.size] if args.size else SHARES:
            runs.measure(name, size, args.share or SHARES[size], args.again)
            runs.draw_floors(name, args.floors * (size == "small"))
    print(table.tables(board.read(args.out), args.all_rows))


if __name__ == "__main__":
    main()
