"""Other tools' published ways of finding a size, written anew for MXNet. None is told the cap, autofit included."""

import time
from typing import NamedTuple

import mxnet as mx
from mxnet import nd

from autofit.devices import recovery as failures
from tests.support import memcap
from tests.support.isolation import Crashed, isolated

from . import loops


class Outcome(NamedTuple):
    failures: int
    first_update: float  # seconds
    share: float  # of the cap, at a later step's peak
    step: float  # seconds


class Searching:
    """Accumulates by hand, and searches for the size at the first step."""

    def __init__(self, model, search):
        self.model, self.search, self.trainer = model, search, loops.adding(model)
        self.size, self.failures = None, 0

    def fits(self, size, whole_batch=True):
        model = self.model if whole_batch else self.model._replace(x=self.model.x[:size], y=self.model.y[:size])
        try:
            self.loss = loops.accumulate(model, size)
            nd.waitall()
        except mx.MXNetError:
            self.failures += 1
            return False
        return True

    def __call__(self):
        self.size = self.search(self)
        self.trainer.step(len(self.model.x))
        return self.loss


def shrinking(factor):
    def search(run):
        size = run.size or len(run.model.x)
        while not run.fits(size):
            if not (size := int(size * factor)):
                raise MemoryError
        return size

    return search


def doubling_then_bisecting(run):
    low, high = run.size or 1, None
    while run.size is None and low < len(run.model.x) and (high is None or high - low > 1):
        size = min(2 * low, len(run.model.x)) if high is None else (low + high) // 2
        low, high = (size, high) if run.fits(size, whole_batch=False) else (low, size)
    if not run.fits(low):
        raise MemoryError
    return low


STRATEGIES = {
    "autofit": lambda model: loops.fitted(model, form="fn"),
    "halving": lambda model: Searching(model, shrinking(0.5)),
    "shrinking by 0.9": lambda model: Searching(model, shrinking(0.9)),
    "doubling, then bisecting": lambda model: Searching(model, doubling_then_bisecting),
}


def _run(name, build, cap):
    model = build(2)
    model.net(model.x[:1]).wait_to_read()
    memcap.set_cap(cap)
    start = time.perf_counter()
    step = STRATEGIES[name](model)
    loops.seconds(step)
    first_update = time.perf_counter() - start
    loops.seconds(step)
    memcap.reset_peak()
    later = min(loops.seconds(step) for _ in range(3))
    return Outcome(getattr(step, "failures", failures.record.count), first_update, memcap.peak() / cap, later)


def outcome(name, build, cap):
    """None if the process crashes or gives up."""
    try:
        return isolated(_run, name, build, cap)
    except (Crashed, AssertionError) as end:
        print(f"{name}, {build.__name__}, {cap >> 20} MiB: {str(end).strip().splitlines()[-1][:100]}", flush=True)
        return None
