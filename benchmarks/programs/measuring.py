"""Runs a program in a fresh process, plainly or under `autofit.enable`, and compares the two runs."""

from __future__ import annotations

import contextlib
import importlib
import logging
import tempfile
import time
import warnings
from typing import Iterator, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet import nd

import autofit
from autofit import session
from autofit.errors import AutofitWarning
from autofit.planning.plan import Plan
from tests.support import card, memcap
from tests.support.isolation import isolated
from tests.support.nets import error, trained

from . import PROGRAMS
from .common import Program

LIBRARIES = {"deeplab": "gluoncv", "bert": "gluonnlp", "deepar": "gluonts.mx"}
CARD_MIB = 4096
UNPOOLED = {"MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}  # or the driver's count includes idle blocks, which no limit covers


class Run(NamedTuple):
    peak: int  # by the allocator's or the simulated driver's count, from before the nets are built
    results: dict[str, np.ndarray]
    seconds: Sequence[float]  # of each step
    plans: dict[str, Plan]
    warnings: Sequence[str]


class Gauge:
    def __init__(self, is_on_card: bool) -> None:
        self._is_on_card, self._earlier = is_on_card, 0
        nd.random.uniform(shape=1).wait_to_read()  # starts the engine, and on a card its context
        self._before = card.read().held if is_on_card else memcap.live()
        self._reset()

    def _reset(self) -> None:
        card.reset_peak() if self._is_on_card else memcap.reset_peak()

    @property
    def peak(self) -> int:
        return max(self._earlier, (card.read().peak if self._is_on_card else memcap.peak()) - self._before)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._earlier = self.peak
        yield
        self._reset()


def _state(program: Program) -> dict[str, np.ndarray]:
    """Gradients, weights and BatchNorm's statistics, for each net."""
    found = {}
    for number, net in enumerate(program.nets):
        learnt = trained(net)
        groups = {
            "gradient": [param.grad() for param in learnt],
            "weights": [param.data() for param in learnt],
            "statistics": [param.data() for param in net.collect_params(".*running").values()],
        }
        for name, arrays in groups.items():
            if arrays:
                on_host = (each.copyto(mx.cpu()).asnumpy().ravel() for each in arrays)
                found[f"{name} of net {number}"] = np.concatenate(list(on_host))
    return found


def _run(name: str, scale: int, steps: int, limit: int | None, is_on_card: bool) -> Run:
    importlib.import_module(LIBRARIES.get(name.partition("-")[0], "mxnet"))  # which is no part of the peak
    logging.getLogger("autofit").setLevel(logging.WARNING)
    mx.random.seed(1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mx.gpu() if is_on_card else mx.cpu())
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        first = stack.enter_context(tempfile.TemporaryFile())
        warnings.simplefilter("always", AutofitWarning)
        gauge, logged, seconds = Gauge(is_on_card), [], []
        if limit:
            stack.enter_context(autofit.enable(memory_limit=limit))
        program = PROGRAMS[name](scale)
        for number in range(steps):
            start = time.perf_counter()
            logged.append(program.step(number))
            nd.waitall()
            seconds.append(time.perf_counter() - start)
            if not number:
                with gauge.paused():
                    np.savez(first, **_state(program))
        peak, plans = gauge.peak, dict(session.running().runtime.reporter.plans) if limit else {}
        first.seek(0)
        results, last = dict(np.load(first)), _state(program)
    # The first step's gradient and statistics, and how far the later steps have moved the weights.
    results.update({key: value - results[key] for key, value in last.items() if key.startswith("weights")})
    results.update({f"logged value {at}": column for at, column in enumerate(np.array(logged, float).T)})
    return Run(peak, results, seconds, plans, [str(each.message) for each in caught if each.category is AutofitWarning])


def run(name: str, scale: int, steps: int, limit: int | None = None, is_on_card: bool = False) -> Run:
    """Without a limit, autofit stays off."""
    if is_on_card:
        return card.on_card(_run, name, scale, steps, limit, True, mib=CARD_MIB, env=UNPOOLED)
    return isolated(_run, name, scale, steps, limit, False)


def errors(fitted: Run, plain: Run) -> dict[str, float]:
    return {key: error(fitted.results[key], wanted) for key, wanted in plain.results.items()}
