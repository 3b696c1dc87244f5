"""Runs a program's steps in a process of its own, on a clocked card.

plain = run(PROGRAMS["word_model"], steps=3)
fitted = run(PROGRAMS["word_model"], steps=3, room=plain.need / 2, is_fitted=True)
"""

import statistics
import time
from typing import NamedTuple, Optional, Sequence

import mxnet as mx

import autofit
from autofit import session
from autofit.sizes import GIB, MIB
from tests.support import card

from . import loops

LARGE_ROOM = 48 * GIB
STEADY_STEPS = 3
_SECONDS = 900


class Step(NamedTuple):
    seconds: float
    busy_seconds: float  # the modelled work of the kernels, without the copies
    transfer_seconds: float  # the modelled copies, in the busier direction
    allocations: int  # by the driver, so not those that MXNet's pool serves


class Run(NamedTuple):
    steps: Sequence[Step]
    need: int  # the driver's peak in bytes, less what no plan can save
    refusals: int
    pinned: int  # bytes that plans keep on the host
    expected: Optional[float]  # the plan's slowdown

    @property
    def steady(self):
        """The medians of the last steps, which never include the first."""
        return Step(*map(statistics.median_high, zip(*self.steps[1:][-STEADY_STEPS:])))


def _totals():
    return time.perf_counter(), card.read().allocations, *card.busy_seconds()


def _measured(step):
    before = _totals()
    step()
    mx.nd.waitall()
    seconds, allocations, work, *transfers = (now - then for now, then in zip(_totals(), before))
    return Step(seconds, work, max(transfers), allocations)


def _train(program, loop, count, is_fitted):
    with mx.gpu():
        if is_fitted:
            autofit.enable()
        step = loop(program.build, program.rows)
        steps = [_measured(step) for _ in range(count)]
    figures = card.read()
    pinned = session.running().runtime.spill(str(mx.gpu())).nbytes if is_fitted else 0
    expected = session.running().fittings()[0].plan.slowdown if is_fitted else None
    return Run(steps, figures.peak - card.FIXED_MIB * MIB, figures.refusals, pinned, expected)


def run(program, steps, room=LARGE_ROOM, is_fitted=False, loop=loops.usual):
    """Takes two steps or more, on a card that leaves `room` bytes for arrays. No plan is remembered between runs."""
    settings = {"mib": card.card_with(room), "env": card.CLOCKED, "seconds": _SECONDS}
    return card.on_card(_train, program, loop, steps, is_fitted, **settings)
