"""What the checks share: comparing with a reference, and measuring a step."""

from __future__ import annotations

import time
from typing import Any, Sequence

import mxnet as mx
import numpy as np
from mxnet import gluon

from ..devices import device_of, recovery
from ..internals.nesting import nbytes
from ..trainer import Trainer
from .workloads import Workload

LARGE_ROWS = {"cpu": 32, "gpu": 512}
_TIMED_STEPS = 3


class NotApplicable(Exception):
    """This machine lacks what the check is about."""


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


def require_split(trainer: Any, case: str) -> None:
    require(len(trainer.plan.sizes) > 1, f"{case}: the batch was not split ({trainer.plan.one_line()}).")


class Judge:
    """Holds each array to the reference's, and remembers the worst relative error."""

    def __init__(self, ctx: mx.Context, tolerance: float | None = None) -> None:
        # cuDNN picks its algorithm by size, and from Ampere on may multiply with 10 bits.
        self._tolerance = tolerance or (1e-2 if ctx.device_type == "gpu" else 1e-3)
        self._errors: list[float] = []

    def compare(self, case: str, found: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> None:
        error = float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in zip(found, wanted)]))
        require(error <= self._tolerance, f"{case}: off by {error:.1e}, where {self._tolerance:.0e} is allowed.")
        self._errors.append(error)

    def __str__(self) -> str:
        return f"worst error {max(self._errors):.1e} in {len(self._errors)} comparisons"


def still_trainer(net: gluon.Block, **options: Any) -> Any:
    """One that leaves the weights alone, so that every step has the same gradient."""
    return Trainer(net, "sgd", {"learning_rate": 0.0}, remember=False, **options)


def measured_step(work: Workload, trainer: Any = None) -> tuple[list[np.ndarray], int]:
    """The gradients, and the most that the step holds. The weights are too small to count."""
    recovery.shed_caches(work.x.context)
    with device_of(work.x.context).meter() as gauge:
        found = work.gradients(trainer)
        recovery.wait()
        return found, gauge.peak() + nbytes([work.x, work.y])


def plain_step(work: Workload) -> tuple[list[np.ndarray], int]:
    """The gradients and the peak of plain Gluon."""
    if work.x.context.device_type == "gpu":
        work.gradients()  # cuDNN loads its kernels
    return measured_step(work)


def seconds_per_step(work: Workload, trainer: Any) -> float:
    """The least of a few."""

    def timed() -> float:
        start = time.perf_counter()
        work.gradients(trainer)
        mx.nd.waitall()
        return time.perf_counter() - start

    return min(timed() for _ in range(_TIMED_STEPS))
