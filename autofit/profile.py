"""The course of a real run: each step's plan and peak, and why the plan changed."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import NamedTuple

from .devices.base import Device, Meter
from .planning.plan import Plan
from .sizes import MIB

_MOST_STEPS = 100_000


class Step(NamedTuple):
    step: int
    batch: int
    micro_batch: int
    recompute: bool
    expected_peak: int
    measured_peak: int | None  # with measure_peaks=True
    budget: int
    change: str | None  # "shrink" or "regrowth"
    cause: str | None


class PeakGauge:
    """The peak of each step, on top of what was there at the start."""

    def __init__(self, device: Device, base: int) -> None:
        self._base = base
        self._running = contextlib.ExitStack()
        self._meter: Meter = self._running.enter_context(device.meter())

    def read(self) -> int:
        peak = self._base + self._meter.peak()
        self._meter.reset_peak()
        return peak

    def close(self) -> None:
        self._running.close()


class Profile:
    """The last 100,000 steps of a Trainer."""

    def __init__(self) -> None:
        self._steps: collections.deque[Step] = collections.deque(maxlen=_MOST_STEPS)

    @property
    def steps(self) -> list[Step]:
        return list(self._steps)

    def _record(self, plan: Plan, measured_peak: int | None, cause: str | None) -> None:
        last = self._steps[-1] if self._steps else None
        change = None
        if last is not None:
            both_whole = plan.micro_batch == plan.batch and last.micro_batch == last.batch
            before, now = ((0 if both_whole else each.micro_batch, not each.recompute) for each in (last, plan))
            change = None if now == before else "shrink" if now < before else "regrowth"
            if change and not cause:
                cause = "the budget changed" if plan.budget != last.budget else "the input's shape changed"
        number = last.step + 1 if last else 1
        self._steps.append(
            Step(
                number,
                plan.batch,
                plan.micro_batch,
                plan.recompute,
                plan.peak,
                measured_peak,
                plan.budget,
                change,
                cause,
            )
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws memory and micro-batch against the step, in the format that the file's suffix names."""
        from matplotlib.figure import Figure  # slow to import

        steps = self.steps
        numbers = [each.step for each in steps]
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        memory, rows = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        highest = max((max(each.expected_peak, each.measured_peak or 0) for each in steps), default=MIB)
        for label, style in (("budget", "k--"), ("expected_peak", "C0-"), ("measured_peak", "C1.")):
            values = [getattr(each, label) for each in steps]
            if None not in values:
                memory.step(
                    numbers, [value / MIB for value in values], style, where="mid", label=label.replace("_", " ")
                )
        memory.set(ylabel="MiB", ylim=(0, 1.6 * highest / MIB))
        memory.legend(loc="upper left", ncols=3)
        rows.step(numbers, [each.micro_batch for each in steps], where="mid")
        rows.set(
            xlabel="step", ylabel="micro-batch", ylim=(0, 1.15 * max((each.micro_batch for each in steps), default=1))
        )
        for turn, cause in enumerate(dict.fromkeys(each.cause for each in steps if each.cause)):
            marked = [each for each in steps if each.cause == cause]
            rows.plot(
                [each.step for each in marked],
                [each.micro_batch for each in marked],
                f"C{turn + 2}o",
                label=cause,
                clip_on=False,
            )
            rows.legend(loc="upper center", bbox_to_anchor=(0.5, -0.4), ncols=2, frameon=False)
        figure.savefig(path, dpi=110)
