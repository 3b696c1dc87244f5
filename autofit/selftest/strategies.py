"""A check for each way of saving memory: its gradient, its peak and its time, against plain Gluon's.

Nothing names a strategy to the planner, so the limit is lowered until it chooses the one in question.
"""

from __future__ import annotations

import warnings
from typing import Callable

import mxnet as mx
from mxnet import gluon

from ..errors import AutofitWarning, DoesNotFitError
from ..planning.plan import Plan
from ..sizes import format_size
from .judging import LARGE_ROWS, Judge, measured_step, plain_step, require, seconds_per_step, still_trainer
from .runner import Verdict
from .workloads import Workload, deep

_LOWERING, _MOST_LIMITS = 0.9, 12


def _is_layer_by_layer(plan: Plan) -> bool:
    return "layer by layer" in plan.reason


def _has_stage(plan: Plan, kind: str) -> bool:
    return any(stage.startswith(f"{kind}:") for stage in plan.stages)


def _checked(
    ctx: mx.Context, judge: Judge, is_chosen: Callable[[Plan], bool], first_share: float, live_batchnorm: bool = True
) -> Verdict:
    work = Workload.of(lambda: deep(live_batchnorm), (LARGE_ROWS[ctx.device_type] // 2, 3, 64, 64))
    wanted, whole = plain_step(work)
    plain_seconds = seconds_per_step(work, gluon.Trainer(work.net.collect_params(), "sgd", {"learning_rate": 0.0}))
    for limit in (int(whole * first_share * _LOWERING**turn) for turn in range(_MOST_LIMITS)):
        with still_trainer(work.net, memory_limit=limit, batchnorm="exact") as trainer, warnings.catch_warnings():
            warnings.simplefilter("ignore", AutofitWarning)  # that it is slow, which is measured here
            try:
                first = work.gradients(trainer)
            except DoesNotFitError:
                break
            if not is_chosen(trainer.plan):
                continue
            judge.compare("The first step's gradient", first, wanted)
            found, peak = measured_step(work, trainer)
            judge.compare("The second step's gradient", found, wanted)
            memory = f"{format_size(peak)} of plain Gluon's {format_size(whole)}, under a limit of {format_size(limit)}"
            require(peak <= limit, f"The limit was passed: {memory}.")
            seconds = seconds_per_step(work, trainer)
        time = f"{seconds:.3f} s a step, {seconds / plain_seconds:.2f} times plain Gluon's"
        figures = {
            "limit": limit,
            "peak": peak,
            "plain_peak": whole,
            "seconds": seconds,
            "plain_seconds": plain_seconds,
        }
        return Verdict(True, f"{memory}\n{time}; {judge}", figures)
    raise AssertionError(f"No limit down to {format_size(limit)} made the planner choose it.")


def micro_batches(ctx: mx.Context) -> Verdict:
    return _checked(ctx, Judge(ctx), lambda plan: len(plan.sizes) > 1 and not plan.recompute, 0.4, live_batchnorm=False)


def checkpoints(ctx: mx.Context) -> Verdict:
    return _checked(ctx, Judge(ctx), lambda plan: _has_stage(plan, "whole, recomputed"), 0.7)


def offloading(ctx: mx.Context) -> Verdict:
    return _checked(ctx, Judge(ctx), lambda plan: _has_stage(plan, "whole, recomputed, offloaded"), 0.42)


def layer_by_layer(ctx: mx.Context) -> Verdict:
    """Its sums have another order, and through twelve BatchNorms plain Gluon's own rounding comes to 1e-3."""
    return _checked(ctx, Judge(ctx, 1e-2), _is_layer_by_layer, 0.24)
