"""The checks. Each runs with its device as the default, and returns what it has measured or raises."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from ..internals.nesting import nbytes
from ..devices import device_of
from ..devices import recovery as failures
from ..sizes import MIB, format_size
from ..trainer import Trainer
from .scarcity import keep_no_freed_arrays, leaving_only
from .workloads import FORMS, MODES, Workload, convolutional, dense, in_mode, recurrent, stack

_ROWS, _MICRO_BATCH = 10, 4  # unequal parts
_LARGE_ROWS = {"cpu": 32, "gpu": 512}
_LARGEST_ARRAY = 2**31 - 2  # elements


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


class _Judge:
    """Holds each array to the reference's, and remembers the worst relative error."""

    def __init__(self, ctx: mx.Context) -> None:
        # cuDNN picks its algorithm by size, and from Ampere on may multiply with 10 bits.
        self._tolerance = 1e-2 if ctx.device_type == "gpu" else 1e-3
        self._errors: list[float] = []

    def compare(self, case: str, found: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> None:
        error = float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in zip(found, wanted)]))
        _require(error <= self._tolerance, f"{case}: off by {error:.1e}, where {self._tolerance:.0e} is allowed.")
        self._errors.append(error)

    def __str__(self) -> str:
        return f"worst error {max(self._errors):.1e} in {len(self._errors)} comparisons"


def _trainer(net: gluon.Block, **options: Any) -> Any:
    """One that leaves the weights alone, so that every step has the same gradient."""
    return Trainer(net, "sgd", {"learning_rate": 0.0}, remember=False, **options)


def _require_split(trainer: Any, case: str) -> None:
    _require(len(trainer.plan.sizes) > 1, f"{case}: the batch was not split ({trainer.plan.one_line()}).")


def meter(ctx: mx.Context) -> str:
    size = 64 * MIB
    with device_of(ctx).meter() as gauge:
        arrays = [nd.empty(size, ctx, "uint8") for _ in range(2)]
        both = gauge.now()
        arrays.pop()
        failures.settle(ctx)
        readings = both, gauge.now(), gauge.peak()
    text = "two arrays of 64 MiB read as {}, one as {}, their peak as {}".format(*map(format_size, readings))
    _require(np.allclose(readings, (2 * size, size, 2 * size), rtol=0, atol=size / 8), f"Wrongly, {text}.")
    return text


def gradient(ctx: mx.Context) -> str:
    judge = _Judge(ctx)
    for build, row in ((convolutional, (3, 12, 12)), (dense, (20,)), (recurrent, (6, 8))):
        wanted = Workload.of(build, (_ROWS, *row)).gradients()
        for mode in MODES:
            work = Workload.of(build, (_ROWS, *row), mode)
            with _trainer(work.net, micro_batch=_MICRO_BATCH) as trainer:
                for form in FORMS:
                    case = f"The gradient of the {build.__name__} net ({mode}, {form})"
                    judge.compare(case, work.gradients(trainer, form), wanted)
                    _require_split(trainer, case)
    return str(judge)


def dropout(ctx: mx.Context) -> str:
    """The outputs show which units were dropped, and from those the gradient follows."""
    judge, x = _Judge(ctx), np.random.RandomState(0).standard_normal((_ROWS, 8))
    for mode in MODES:
        layer, masks = nn.Dense(256, use_bias=False, in_units=8), []
        net = in_mode(stack(layer, nn.Dropout(0.5), nn.Dropout(0.5)), mode)
        net.initialize(ctx=ctx)
        with _trainer(net, micro_batch=_MICRO_BATCH) as trainer:
            for _ in range(2):
                with autograd.record():
                    outputs = net(nd.array(x))
                outputs.backward()
                masks.append(outputs.asnumpy() != 0)
                judge.compare(f"The gradient ({mode})", [layer.weight.grad().asnumpy()], [4 * masks[-1].T @ x])
                trainer.step(_ROWS)
            _require_split(trainer, mode)
        rows = np.concatenate(masks)
        _require(abs(rows.mean() - 0.25) < 0.05, f"{rows.mean():.0%} of the units were kept, and not 25% ({mode}).")
        _require(len(np.unique(rows, axis=0)) == len(rows), f"Masks repeat between micro-batches or steps ({mode}).")
    return str(judge)


def batchnorm(ctx: mx.Context) -> str:
    judge = _Judge(ctx)
    for mode in MODES:
        plain, recomputed, split = (
            Workload.of(functools.partial(convolutional, True), (_ROWS, 3, 12, 12), mode) for _ in range(3)
        )
        wanted = plain.gradients()
        with _trainer(recomputed.net, recompute=True) as trainer:
            judge.compare(f"The recomputed gradient ({mode})", recomputed.gradients(trainer), wanted)
            _require(trainer.plan.recompute, f"Nothing was recomputed ({mode}).")
        judge.compare(f"The statistics under recomputation ({mode})", recomputed.statistics(), plain.statistics())
        with _trainer(split.net, micro_batch=_MICRO_BATCH, batchnorm="per_micro_batch") as trainer:
            split.gradients(trainer)
            _require_split(trainer, mode)
        # Only the first BatchNorm sees the inputs that it sees in the whole batch.
        judge.compare(f"The statistics under a split ({mode})", split.statistics()[:2], plain.statistics()[:2])
    return str(judge)


def _measured_step(work: Workload, trainer: Any = None) -> tuple[list[np.ndarray], int]:
    """The gradients, and the most that the step holds. The weights are too small to count."""
    failures.shed_caches(work.x.context)
    with device_of(work.x.context).meter() as gauge:
        found = work.gradients(trainer)
        failures.wait()
        return found, gauge.peak() + nbytes([work.x, work.y])


def _large_workload(ctx: mx.Context) -> tuple[Workload, list[np.ndarray], int]:
    """With the gradients and the peak of plain Gluon."""
    work = Workload.of(convolutional, (_LARGE_ROWS[ctx.device_type], 3, 64, 64))
    if ctx.device_type == "gpu":
        work.gradients()  # cuDNN loads its kernels
    return (work, *_measured_step(work))


def limit(ctx: mx.Context) -> str:
    judge, (work, wanted, whole) = _Judge(ctx), _large_workload(ctx)
    with _trainer(work.net, memory_limit=whole // 3) as trainer:
        judge.compare("The first step's gradient", work.gradients(trainer), wanted)
        found, peak = _measured_step(work, trainer)
        judge.compare("The second step's gradient", found, wanted)
    text = (
        f"{format_size(whole)} whole; {format_size(peak)} in {len(trainer.plan.sizes)} parts, "
        f"under a limit of {format_size(whole // 3)}"
    )
    _require(peak <= whole // 3, f"The limit was passed: {text}.")
    return f"{text}; {judge}"


def pressure(ctx: mx.Context) -> str:
    keep_no_freed_arrays()
    judge, (work, wanted, whole), before = _Judge(ctx), _large_workload(ctx), failures.record.count
    room = whole * 2 // 3
    with _trainer(work.net) as trainer:
        judge.compare("The gradient with all the memory", work.gradients(trainer), wanted)
        first = trainer.plan
        with leaving_only(room, ctx):
            for _ in range(2):
                judge.compare(f"The gradient with {format_size(room)} left", work.gradients(trainer), wanted)
    _require(failures.record.count == before, f"Allocations failed: {failures.record.count - before}.")
    _require(trainer.plan.micro_batch < first.micro_batch, f"The plan did not shrink ({trainer.plan.one_line()}).")
    return f"micro-batch {first.micro_batch}, then {trainer.plan.micro_batch} with {format_size(room)} left; {judge}"


class _Glutton(gluon.Block):
    """Passes its input on, but at one chosen call has the engine allocate 16 GiB on the way."""

    calls_left = 0

    def forward(self, x: nd.NDArray) -> nd.NDArray:
        self.calls_left -= 1
        meal = nd.zeros(_LARGEST_ARRAY if self.calls_left == 0 else 2, x.context, "float64")
        return x + meal.max().astype(x.dtype)


def recovery(ctx: mx.Context) -> str:
    judge, shape = _Judge(ctx), (_ROWS, 3, 12, 12)
    wanted = Workload.of(convolutional, shape).gradients()
    # A step calls the net for each of three parts, and in the loop again for backward.
    cases = (("forward", "loop", 2), ("the replay", "loop", 5), ("forward_backward", "forward_backward", 3))
    with leaving_only(1024 * MIB, ctx):
        _require(not device_of(ctx).grants(8 * _LARGEST_ARRAY), "The device's memory could not be made scarce.")
        for place, form, call in cases:
            work, glutton, net = Workload.of(convolutional, shape), _Glutton(), nn.Sequential()
            net.add(work.net, glutton)
            work, before = work._replace(net=net), failures.record.count
            with _trainer(net, micro_batch=_MICRO_BATCH) as trainer:
                for step, calls in (("before", 0), ("with", call), ("after", 0)):
                    glutton.calls_left = calls
                    judge.compare(f"The step {step} a failure in {place}", work.gradients(trainer, form), wanted)
            _require(failures.record.count > before, f"No allocation failed in {place}, so nothing was checked.")
    return f"failures in {', '.join(place for place, _, _ in cases)}; {judge}"
