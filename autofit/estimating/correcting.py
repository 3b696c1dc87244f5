"""A simulation, corrected by three trials.

The true peak is the greatest of many lines, and in a tiny trial another one may be on top than in a real batch: with
small images the weights set ResNet-18's workspace at 4 rows, and the activations at 400. So the simulation says how
the lines cross, and the trials give its error. Carrying that error on multiplies the trials' noise by the batch size,
so only what stands out from the noise may grow.
"""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

from ..sizes import KIB, MIB
from .measuring import SIZES
from .simulation import Simulation
from .usage import Usage

_IDLE_NOISE, _STEADY_NOISE, _POLLING_NOISE = 8 * KIB, 32 * KIB, 512 * KIB  # for each row
_PACKING = MIB  # a matrix product's buffer


def _slope(values: Sequence[int], noise: int) -> int:
    """The least growth from trial to trial. A jump, as where a tensor starts to fit a weight's buffer, is none."""
    steps = [after - before for before, after in zip(values, values[1:])]
    return min(steps) if min(steps) > noise else max(steps) if max(steps) < -noise else 0


def _is_steady(values: Sequence[int]) -> bool:
    """Buffers that polling sometimes misses do not add the same at each trial."""
    steps = [after - before for before, after in zip(values, values[1:])]
    return max(steps) <= 1.25 * min(steps)


def _static(usage: Usage) -> int:
    return usage.resident - usage.workspace - usage.cached


def _kept(usage: Usage) -> int:
    return usage.held - usage.resident


def _moving(usage: Usage) -> int:
    return usage.peak - usage.resident


def corrected(simulation: Simulation, points: Mapping[int, Usage], rows: int) -> Usage:
    guess, further = simulation.usage(rows), rows - SIZES[-1]
    measured, expected = [points[size] for size in SIZES], [simulation.as_tried(size) for size in SIZES]

    def errors(part: Callable[[Usage], int]) -> list[int]:
        return [part(true) - part(simulated) for true, simulated in zip(measured, expected)]

    def workspace_on_line(usages: Sequence[Usage]) -> int:
        return max(0, usages[-1].workspace + (usages[-1].workspace - usages[-2].workspace) * further)

    workspace = workspace_on_line(measured)
    if all(abs(true.workspace - each.workspace) < 0.02 * true.workspace for true, each in zip(measured, expected)):
        workspace = guess.workspace  # borne out, and it knows what holds for few rows only
    elif (
        guess.workspace > 1.02 * workspace_on_line(expected)  # another operator becomes the hungriest
        or measured[-1].workspace < 1.5 * measured[0].workspace  # the weights hide what grows
        or not simulation.loop.training  # the weights were reordered in a pass before the trials
    ):
        workspace = max(workspace, guess.workspace)
    if simulation.backend.gpu:  # the pool and the driver round away all else that a few rows could tell
        return guess.with_workspace(workspace)
    # A trial finds no new kernels at a size that the process has met before.
    cache_errors = errors(lambda usage: usage.cached)
    cached = guess.cached + max(0, *cache_errors) + max(0, _slope(cache_errors, _POLLING_NOISE)) * max(0, further)
    if simulation.loop.recompute:  # the trials ran plain Gluon, which has only these two in common with it
        return guess.with_workspace(workspace).with_cached(cached)

    # Without static_alloc, a trial finds only the compiled graph itself here, which is no array.
    static = _static(guess) and _static(guess) + _slope(errors(_static), 4 * _IDLE_NOISE) * rows
    is_readable = all(_kept(usage) > _static(usage) for usage in measured)  # else `held` is of a first pass
    kept_errors = errors(_kept) if is_readable else [0] * len(SIZES)
    kept_error = min(kept_errors, key=abs) + _slope(kept_errors, _IDLE_NOISE) * further

    # The peak is polled: one that reads too low was missed.
    excess = [max(0, error - known) for error, known in zip(errors(_moving), kept_errors)]
    growth = max(0, _slope(excess, _STEADY_NOISE if _is_steady(excess) else _POLLING_NOISE))
    moving = _moving(guess) + kept_error + (excess[-1] + growth * further if growth else min(max(excess), _PACKING))
    if _is_steady(errors(_moving)) and (growth := _slope(errors(_moving), _STEADY_NOISE)) > 0:
        moving = max(moving, _moving(guess) + errors(_moving)[-1] + growth * further)
    # What static_alloc keeps beyond the simulation's buffers, as it does an RNN's reserve, no longer comes and goes.
    moving -= max(0, min(static - _static(guess), -_slope(errors(_moving), _STEADY_NOISE) * rows))
    moving = max(moving, _moving(measured[0]) * min(rows, SIZES[0]) // SIZES[0] - expected[0].outputs)

    resident = workspace + cached + max(0, static)
    held = resident + max(0, min(moving, _kept(guess) + kept_error))
    return Usage(max(held, resident + moving), held, resident, cached, workspace, guess.outputs)
