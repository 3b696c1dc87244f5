"""Runs a training script with `gluon.Trainer` and with autofit, and compares the weights and all that the script saw.

A script is a function that takes a `Script` and does one step. It is called several times, since the first step of a
kind is deferred and later ones run at once.
"""

import contextlib
import functools
import gc
import random
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.stepping import backward
from autofit.stepping.eager import Eager
from tests.support import ran
from tests.support.nets import MODES, cross_entropy, in_mode, labels, numbers, stack
from tests.support.sampling import ALL_WAYS

ROWS, PART, FEATURES, CLASSES, STEPS = 14, 5, 6, 4, 3
STRATEGIES = {
    "fits": {},
    "split": {"micro_batch": PART},
    "recomputed": {"recompute": True},
    "both": {"micro_batch": PART, "recompute": True},
}
REDONE = "redone"
TOLERANCE = 1e-4


def deep_mlp(*middle):
    """Deep enough for checkpoints to pay."""
    hidden = [nn.Dense(width, "tanh") for width in (9, 10, 11, 8)]
    return stack(*hidden[:2], *middle, *hidden[2:], nn.Dense(CLASSES))


class Script:
    def __init__(self, mode, options):
        """`options` are autofit's, or None for plain Gluon."""
        self.mode, self.options, self.number = mode, options, 0
        self.seen, self.nets, self.trainers, self._made = [], [], [], {}

    def once(self, make):
        """What `make` gave in the first step."""
        if make.__code__ not in self._made:
            self._made[make.__code__] = make()
        return self._made[make.__code__]

    def ready(self, net, ctx=None):
        net.initialize(mx.init.Xavier(), ctx)
        self.nets.append(net)
        return in_mode(net, self.mode)

    def fit(self, net, optimizer="sgd", settings=None, **options):
        settings = dict(settings or {"learning_rate": 0.3})
        if self.options is None:
            self.trainers.append(gluon.Trainer(net.collect_params(), optimizer, settings))
        else:
            self.trainers.append(autofit.Trainer(net, optimizer, settings, remember=False, **self.options, **options))
        return self.trainers[-1]

    def trained(self, build, *args, **options):
        """The same net in each step, with a Trainer."""
        if build.__code__ not in self._made:
            self._made[build.__code__] = self.ready(build())
            self.fit(self.nets[-1], *args, **options)
        return self._made[build.__code__]

    @property
    def net(self):
        return self.trained(deep_mlp)

    def loss(self, net=None):
        with autograd.record():
            return cross_entropy((self.net if net is None else net)(self.x), self.y)

    def step(self, loss=None, **options):
        if loss is not None:
            loss.backward()
        for trainer in self.trainers:
            trainer.step(ROWS, **options)

    def see(self, *values):
        self.seen += [each.asnumpy() if isinstance(each, nd.NDArray) else each for each in values]

    @contextlib.contextmanager
    def raises(self, kind):
        with pytest.raises(kind):
            yield
        self.see(kind.__name__)

    def play(self, step, steps=STEPS):
        mx.random.seed(1)
        np.random.seed(1)
        try:
            for self.number in range(steps):
                self.x, self.y = numbers(ROWS, FEATURES, seed=self.number), labels(CLASSES, ROWS, seed=self.number)
                step(self)
                assert not (autograd.is_recording() or autograd.is_training())
            self.weights = [
                each.asnumpy()
                for net in self.nets
                for param in net.collect_params().values()
                for each in (param._data or ())
            ]
            self.next_draw = nd.random.uniform(shape=3).asnumpy()
            self.plans = [getattr(trainer, "plan", None) for trainer in self.trainers]
        finally:
            self.close()
        return self

    def close(self):
        self._made.clear()
        for trainer in self.trainers if self.options is not None else ():
            trainer.close()
        self.nets, self.trainers = [], []


def in_numpy_style(step):
    """The same script under `npx.set_np()`."""

    @functools.wraps(step)
    def numpy_step(s):
        mx.npx.set_np()
        try:
            s.x, s.y = s.x.as_np_ndarray(), s.y.as_np_ndarray()
            step(s)
        finally:
            mx.npx.reset_np()

    return numpy_step


@functools.lru_cache(maxsize=8)
def plain(step, mode, steps=STEPS):
    if session.running() is not None:
        gc.collect()
        session.running().close_if_idle()
    assert session.running() is None, "plain Gluon must run without autofit's patches"
    try:
        return Script(mode, None).play(step, steps)
    except Exception as error:
        raise AssertionError(f"the script fails in plain Gluon: {str(error).strip().splitlines()[-1:]}") from error


def fitted(step, mode, options, steps=STEPS):
    with ran.shapes() as seen:
        script = Script(mode, options).play(step, steps)
    script.ran = seen
    return script


def assert_close(got, want, tolerance, floor=0.0, what=""):
    if not isinstance(want, (np.ndarray, np.floating, float)):
        assert got == want, what
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    distance = np.linalg.norm(got.astype(float) - want)
    assert distance <= tolerance * max(np.linalg.norm(want.astype(float)), floor), f"{what}: off by {distance:.2g}"


def assert_same(got, want, tolerance):
    """A tolerance of 0 asks for every bit, and for the same random numbers afterwards."""
    assert (len(got.seen), len(got.weights)) == (len(want.seen), len(want.weights))
    for at, pair in enumerate(zip(got.seen, want.seen)):
        assert_close(*pair, tolerance, 0.01, f"value {at} of {len(want.seen)} that the script saw")
    for at, pair in enumerate(zip(got.weights, want.weights)):
        assert_close(*pair, tolerance, 0.1, f"parameter {at}")
    assert tolerance or (got.next_draw == want.next_draw).all(), "the random numbers have shifted"


def assert_ran_as_asked(script):
    layers = [shapes[0] for name, shapes in script.ran if name in ("FullyConnected", "Convolution", "Embedding")]
    if not script.options:
        assert not script.ran, "a plan ran"
    if "micro_batch" in script.options:
        assert any(min(shape[:2]) <= PART and ROWS not in shape[:2] for shape in layers), "nothing was split"
    elif "recompute" in script.options:
        assert layers, "no plan ran"
        assert any(plan is not None and plan.recompute for plan in script.plans), "nothing was recomputed"


@contextlib.contextmanager
def failing_in_backward():
    """Each forward pass runs as written, and is then taken back, as after a failed allocation."""

    def failed(*_):
        yield from ()
        return False

    with mock.patch.object(backward, "_eagerly", failed), mock.patch.object(Eager, "refuse_from_now"):
        yield


def compare(step, mode, strategy, steps=STEPS, is_planned=True, tolerance=TOLERANCE):
    want = plain(step, mode, steps)
    with failing_in_backward() if strategy == REDONE else contextlib.nullcontext():
        got = fitted(step, mode, {} if strategy == REDONE else STRATEGIES[strategy], steps)
    assert_same(got, want, 0 if strategy == "fits" else tolerance)
    if is_planned and strategy != REDONE:
        assert_ran_as_asked(got)
    return got


def ways(name, modes, strategies):
    """A step that fits, a split one and an unsplit one, in modes that vary with the name.

    AUTOFIT_TEST_ALL_WAYS asks for every mode with every strategy.
    """
    pairs = [(mode, strategy) for mode in modes for strategy in strategies]
    if ALL_WAYS:
        return pairs
    draw, kinds = random.Random(name), (["fits"], ["split", "both"], ["recomputed", REDONE])
    return [draw.choice(found) for kind in kinds if (found := [pair for pair in pairs if pair[1] in kind])]


def idiom(step=None, *, modes=MODES, strategies=(*STRATEGIES, REDONE), **options):
    """Makes a test of a script, in several modes and strategies."""
    if step is None:
        return functools.partial(idiom, modes=modes, strategies=strategies, **options)

    @pytest.mark.parametrize(("mode", "strategy"), ways(step.__name__, modes, strategies))
    def test(mode, strategy):
        compare(step, mode, strategy, **options)

    test.__doc__ = step.__doc__
    return test
