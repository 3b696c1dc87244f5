"""Ctrl-C at a line of autofit's leaves a process that can go on. AUTOFIT_TEST_ALL_WAYS tries every line."""

import gc
import os
import sys

import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.stepping.fast_paths import CALM_STEPS
from autofit.tracing.threads import thread
from tests.support import nets, scenarios
from tests.support.isolation import isolated
from tests.support.sampling import ALL_WAYS

PACKAGE = os.path.dirname(autofit.__file__)
# These compute on plain data, and leave nothing behind but their result.
PURE = tuple(os.path.join(PACKAGE, name, "") for name in ("graph", "splitting"))
EVERY = 1 if ALL_WAYS else 60


class Lines:
    """Notes each line that runs, and interrupts at one of them."""

    def __init__(self, target=None):
        self.seen, self._target = {}, target

    def __enter__(self):
        sys.settrace(self._call)
        return self

    def __exit__(self, *exception):
        sys.settrace(None)

    def _call(self, frame, *_):
        name = frame.f_code.co_filename
        return self._line if name.startswith(PACKAGE) and not name.startswith(PURE) else None

    def _line(self, frame, event, _):
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            self.seen[line] = None
            if line == self._target:
                self._target = None
                raise KeyboardInterrupt
        return self._line


def build():
    return nets.stack(nn.Dense(9, "tanh"), nn.BatchNorm(), nn.Dense(7, "tanh"), nn.Dense(4))


def step(net, trainer):
    with autograd.record():
        out = net(nets.numbers(12, 6))
        loss = nets.cross_entropy(out, nets.labels(4, 12))
    loss.backward()
    gradient = nets.gradient(net)
    trainer.step(12)
    return gradient, out.argmax(axis=1).asnumpy()


def interrupted(mode, options, steps_before, lines, want):
    net = nets.ready(build, mode, nets.numbers(12, 6))
    with autofit.Trainer(net, "sgd", scenarios.STANDING_STILL, remember=False, **options) as trainer:
        for _ in range(steps_before):
            step(net, trainer)
        try:
            with lines:
                step(net, trainer)
        except KeyboardInterrupt as interrupt:
            sys.last_traceback = interrupt.__traceback__  # as a notebook keeps it
        assert not (autograd.is_recording() or autograd.is_training() or thread.is_off or thread.blocks)
        assert gc.isenabled() and not session.running().dispatcher.lock._is_owned()
        for _ in range(2):
            gradient, classes = step(net, trainer)
            assert nets.error(gradient, want[0]) < 1e-4 and (classes == want[1]).all()
        assert trainer.plan.micro_batch == options.get("micro_batch", 12)
        sys.last_traceback = None  # it may hold a result whose backward pass is still to come
    assert session.running() is None


def sweep(mode, options, steps_before):
    scenarios.quiet()
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in `__del__`
    net = nets.ready(build, mode, nets.numbers(12, 6))
    want, faults = step(net, gluon.Trainer(net.collect_params(), "sgd", scenarios.STANDING_STILL)), []
    for _ in range(2):  # the first time, caches fill
        interrupted(mode, options, steps_before, lines := Lines(), want)
    for line in list(lines.seen)[len(mode) % EVERY :: EVERY]:
        try:
            interrupted(mode, options, steps_before, Lines(line), want)
        except Exception as error:
            faults.append(f"{line[0][len(PACKAGE) :]}:{line[1]}: {error!r}"[:200])
            if session.running() is not None or thread.is_off:
                break
    return faults, len(lines.seen)


@pytest.mark.parametrize(
    ("mode", "options", "steps_before"),
    [
        ("imperative", {}, 0),
        ("hybrid", {}, 2),
        ("imperative", {}, CALM_STEPS + 1),
        ("hybrid", {"micro_batch": 5}, 0),
        ("imperative", {"micro_batch": 5}, 2),
        ("static", {"recompute": True}, 2),
    ],
    ids=str,
)
@pytest.mark.timeout(400 if EVERY > 1 else 4000)
@pytest.mark.sampled(3)
def test_the_next_steps_are_right(mode, options, steps_before):
    faults, lines = isolated(sweep, mode, options, steps_before, seconds=240 if EVERY > 1 else 3600)
    assert not faults, "\n".join(faults)
    assert lines > 100
