"""The checks. Each runs with its device as the default, and returns what it has measured or raises."""

from __future__ import annotations

import functools
import itertools

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from ..devices import device_of
from ..devices import recovery as failures
from ..sizes import MIB, format_size
from ..trainer import Trainer
from .judging import LARGE_ROWS, Judge, NotApplicable, measured_step, plain_step, require, require_split, still_trainer
from .scarcity import keep_no_freed_arrays, leaving_only
from .workloads import FORMS, MODES, Workload, convolutional, dense, in_mode, recurrent, stack

_ROWS, _MICRO_BATCH = 10, 4  # unequal parts
_SCARCE = {"cpu": 256 * MIB, "gpu": 1024 * MIB}


def meter(ctx: mx.Context) -> str:
    size = 64 * MIB
    with device_of(ctx).meter() as gauge:
        arrays = [nd.empty(size, ctx, "uint8") for _ in range(2)]
        both = gauge.now()
        arrays.pop()
        failures.settle(ctx)
        readings = both, gauge.now(), gauge.peak()
    text = "two arrays of 64 MiB read as {}, one as {}, their peak as {}".format(*map(format_size, readings))
    require(np.allclose(readings, (2 * size, size, 2 * size), rtol=0, atol=size / 8), f"Wrongly, {text}.")
    return text


def gradient(ctx: mx.Context) -> str:
    judge = Judge(ctx)
    for build, row in ((convolutional, (3, 12, 12)), (dense, (20,)), (recurrent, (6, 8))):
        wanted = Workload.of(build, (_ROWS, *row)).gradients()
        for mode in MODES:
            work = Workload.of(build, (_ROWS, *row), mode)
            with still_trainer(work.net, micro_batch=_MICRO_BATCH) as trainer:
                for form in FORMS:
                    case = f"The gradient of the {build.__name__} net ({mode}, {form})"
                    judge.compare(case, work.gradients(trainer, form), wanted)
                    require_split(trainer, case)
    return str(judge)


def dropout(ctx: mx.Context) -> str:
    """The outputs show which units were dropped, and from those the gradient follows."""
    judge, x = Judge(ctx), np.random.RandomState(0).standard_normal((_ROWS, 8))
    for mode in MODES:
        layer, masks = nn.Dense(256, use_bias=False, in_units=8), []
        net = in_mode(stack(layer, nn.Dropout(0.5), nn.Dropout(0.5)), mode)
        net.initialize(ctx=ctx)
        with still_trainer(net, micro_batch=_MICRO_BATCH) as trainer:
            for _ in range(2):
                with autograd.record():
                    outputs = net(nd.array(x))
                outputs.backward()
                masks.append(outputs.asnumpy() != 0)
                judge.compare(f"The gradient ({mode})", [layer.weight.grad().asnumpy()], [4 * masks[-1].T @ x])
                trainer.step(_ROWS)
            require_split(trainer, mode)
        rows = np.concatenate(masks)
        require(abs(rows.mean() - 0.25) < 0.05, f"{rows.mean():.0%} of the units were kept, and not 25% ({mode}).")
        require(len(np.unique(rows, axis=0)) == len(rows), f"Masks repeat between micro-batches or steps ({mode}).")
    return str(judge)


def rnn_dropout(ctx: mx.Context) -> str:
    """With ReLU and no biases a row's output is homogeneous in its input, so it is that input times its gradient."""
    judge, numbers = Judge(ctx), np.random.RandomState(0)
    for mode, is_read_first in itertools.product(MODES, (False, True)):
        layers = gluon.rnn.RNN(32, 2, "relu", "NTC", dropout=0.5), nn.Dense(1, use_bias=False)
        net, x = in_mode(stack(*layers), mode), nd.array(numbers.standard_normal((_ROWS, 6, 8)))
        net.initialize(mx.init.Xavier(), ctx)
        undropped = net(x).asnumpy().ravel()
        with autograd.record():
            if np.allclose(net(x).asnumpy().ravel(), undropped, atol=1e-5):
                raise NotApplicable("MXNet's own RNN drops nothing on this device.")
        x.attach_grad()
        with still_trainer(net, micro_batch=_MICRO_BATCH) as trainer:
            with autograd.record():
                outputs = net(x)
            early = outputs.asnumpy() if is_read_first else None
            outputs.backward()
            seen = (outputs.asnumpy() if early is None else early).ravel()
            judge.compare(f"The gradient ({mode})", [(x * x.grad).sum(axis=(1, 2)).asnumpy()], [seen])
            require_split(trainer, mode)
        require(np.linalg.norm(seen - undropped) > 0.1 * np.linalg.norm(undropped), f"Nothing was dropped ({mode}).")
    return str(judge)


def half(ctx: mx.Context) -> str:
    if ctx.device_type != "gpu":
        raise NotApplicable("It needs a GPU.")
    from mxnet.contrib import amp

    judge, shape = Judge(ctx, 2e-2), (64, 3, 12, 12)
    wanted = Workload.of(convolutional, shape).gradients()
    for kind in ("float16", "AMP"):
        if kind == "AMP":
            amp.init()  # which cannot be undone
        for mode in MODES:
            work = Workload.of(convolutional, shape, mode)
            if kind == "float16":
                work.net.cast("float16")
                work = work._replace(x=work.x.astype("float16"))
            settings = {"learning_rate": 0.0, "multi_precision": True}
            with Trainer(work.net, "sgd", settings, micro_batch=_MICRO_BATCH, remember=False) as trainer:
                judge.compare(f"The gradient ({kind}, {mode})", work.gradients(trainer), wanted)
                require_split(trainer, mode)
    return f"float16 and AMP in {len(trainer.plan.sizes)} parts, against float32; {judge}"


def two_cards(ctx: mx.Context) -> str:
    if ctx.device_type != "gpu" or mx.context.num_gpus() < 2:
        raise NotApplicable("It needs two GPUs.")
    judge, shape = Judge(ctx), (2 * _ROWS + 1, 3, 12, 12)  # unequal shares
    cards, wanted = (
        [ctx, mx.gpu((ctx.device_id + 1) % mx.context.num_gpus())],
        Workload.of(convolutional, shape).gradients(),
    )
    for mode in MODES:
        work = Workload.of(convolutional, shape, mode)
        work.net.collect_params().reset_ctx(cards)
        params = [param for param in work.net.collect_params().values() if param.grad_req != "null"]
        before = [param.data(ctx).asnumpy() for param in params]
        shares = zip(*(gluon.utils.split_and_load(each, cards, even_split=False) for each in (work.x, work.y)))
        with Trainer(work.net, "sgd", {"learning_rate": 1.0}, micro_batch=_MICRO_BATCH, remember=False) as trainer:
            with autograd.record():
                losses = [work.loss(x, y) for x, y in shares]
            autograd.backward(losses)
            trainer.step(1)
            require_split(trainer, mode)
        for card in cards:
            moved = [old - param.data(card).asnumpy() for old, param in zip(before, params)]
            judge.compare(f"The update on {card} ({mode})", moved, wanted)
    return f"{cards[0]} and {cards[1]}; {judge}"


def batchnorm(ctx: mx.Context) -> str:
    judge = Judge(ctx)
    for mode in MODES:
        plain, recomputed, split = (
            Workload.of(functools.partial(convolutional, True), (_ROWS, 3, 12, 12), mode) for _ in range(3)
        )
        wanted = plain.gradients()
        with still_trainer(recomputed.net, recompute=True) as trainer:
            judge.compare(f"The recomputed gradient ({mode})", recomputed.gradients(trainer), wanted)
            require(trainer.plan.recompute, f"Nothing was recomputed ({mode}).")
        judge.compare(f"The statistics under recomputation ({mode})", recomputed.statistics(), plain.statistics())
        with still_trainer(split.net, micro_batch=_MICRO_BATCH, batchnorm="per_micro_batch") as trainer:
            split.gradients(trainer)
            require_split(trainer, mode)
        # Only the first BatchNorm sees the inputs that it sees in the whole batch.
        judge.compare(f"The statistics under a split ({mode})", split.statistics()[:2], plain.statistics()[:2])
    return str(judge)


def _large_workload(ctx: mx.Context) -> tuple[Workload, list[np.ndarray], int]:
    """With the gradients and the peak of plain Gluon."""
    work = Workload.of(convolutional, (LARGE_ROWS[ctx.device_type], 3, 64, 64))
    return (work, *plain_step(work))


def limit(ctx: mx.Context) -> str:
    judge, (work, wanted, whole) = Judge(ctx), _large_workload(ctx)
    with still_trainer(work.net, memory_limit=whole // 3) as trainer:
        judge.compare("The first step's gradient", work.gradients(trainer), wanted)
        found, peak = measured_step(work, trainer)
        judge.compare("The second step's gradient", found, wanted)
    text = (
        f"{format_size(whole)} whole; {format_size(peak)} in {len(trainer.plan.sizes)} parts, "
        f"under a limit of {format_size(whole // 3)}"
    )
    require(peak <= whole // 3, f"The limit was passed: {text}.")
    return f"{text}; {judge}"


def pressure(ctx: mx.Context) -> str:
    keep_no_freed_arrays()
    judge, (work, wanted, whole), before = Judge(ctx), _large_workload(ctx), failures.record.count
    room = whole // 3
    with still_trainer(work.net) as trainer:
        judge.compare("The gradient with all the memory", work.gradients(trainer), wanted)
        first = trainer.plan
        with leaving_only(room, ctx):
            for _ in range(2):
                judge.compare(f"The gradient with {format_size(room)} left", work.gradients(trainer), wanted)
    require(failures.record.count == before, f"Allocations failed: {failures.record.count - before}.")
    require(trainer.plan.micro_batch < first.micro_batch, f"The plan did not shrink ({trainer.plan.one_line()}).")
    return f"micro-batch {first.micro_batch}, then {trainer.plan.micro_batch} with {format_size(room)} left; {judge}"


class _Glutton(gluon.Block):
    """Shifts each row of logits, which changes no loss, by way of an array with so many bytes for each row."""

    appetite = 8

    def forward(self, x: nd.NDArray) -> nd.NDArray:
        first = nd.slice_axis(x, axis=1, begin=0, end=1).astype("float64")  # few enough elements on any card
        meal = nd.broadcast_axis(first, axis=1, size=self.appetite // 8)
        return nd.broadcast_add(x, (meal.norm(axis=1, keepdims=True) / meal.shape[1] ** 0.5).astype(x.dtype))


def recovery(ctx: mx.Context) -> str:
    """A fixed size is tried whatever the budget says, so the device itself has to refuse it."""
    keep_no_freed_arrays()
    judge, shape, size, room = Judge(ctx), (_ROWS, 3, 12, 12), 8, _SCARCE[ctx.device_type]
    wanted = Workload.of(convolutional, shape).gradients()
    # With the share of the memory that the array takes. At 0.7 it fits, and its gradient beside it does not.
    cases = (("forward", "loop", 1.3), ("backward", "loop", 0.7), ("forward_backward", "forward_backward", 0.7))
    with leaving_only(room, ctx):
        require(
            not device_of(ctx).grants(4 * (room + device_of(ctx).reserve)),
            "The device's memory could not be made scarce.",
        )
        for place, form, share in cases:
            work, glutton, net = Workload.of(convolutional, shape), _Glutton(), nn.Sequential()
            net.add(work.net, glutton)
            work, before = work._replace(net=net), failures.record.count
            with still_trainer(net, micro_batch=size) as trainer:
                for step, appetite in (
                    ("before", 8),
                    ("with", int(share * (room + device_of(ctx).reserve) / size)),
                    ("after", 8),
                ):
                    glutton.appetite = appetite
                    judge.compare(f"The step {step} a failure in {place}", work.gradients(trainer, form), wanted)
            require(failures.record.count > before, f"No allocation failed in {place}, so nothing was checked.")
    return f"failures in {', '.join(place for place, _, _ in cases)}; {judge}"
