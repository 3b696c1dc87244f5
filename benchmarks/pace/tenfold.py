"""Prints how time and the host's memory grow when one sample grows tenfold, on one and the same simulated card."""

from functools import partial

from tabulate import tabulate

from autofit.sizes import MIB

from . import models
from .measuring import run
from .programs import Program

HEADERS = "Program", "Length", "Step, s", "The card's work, s", "First step adds, s", "Pinned, MiB", "Refused"
# Each with its length, and the card's room in MiB.
PROGRAMS = {
    "U-Net, 1,024 wide": (partial(models.unet, width=1024), 512, 900),
    "Transformer": (models.long_text, 3072, 1400),
    "LSTM": (models.long_recording, 5000, 300),
}


def row(name, length):
    build, _, room = PROGRAMS[name]
    found = run(Program(build, length), 3, room * MIB, is_fitted=True)
    seconds = found.steady.seconds, found.steady.busy_seconds, found.steps[0].seconds - found.steady.seconds
    return name, f"{length:,}", *(f"{each:.2f}" for each in seconds), found.pinned // MIB, found.refusals


if __name__ == "__main__":
    rows = [row(name, times * length) for name, (_, length, _) in PROGRAMS.items() for times in (1, 10)]
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))
