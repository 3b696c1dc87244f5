"""The training loops that are compared, and the processes that take turns in running them."""

import contextlib
import multiprocessing
import time
from typing import NamedTuple

import numpy as np
from mxnet import autograd, gluon, nd

import autofit
from autofit.stepping.fast_paths import CALM_STEPS
from tests.support.nets import trained
from tests.support.scenarios import quiet

SGD = "sgd", {"learning_rate": 0.001, "momentum": 0.9}
WARM_UP = 3  # steps before any is timed


def backward(model, x, y):
    with autograd.record():
        loss = model.loss(model.net(x), y)
    loss.backward()
    return loss


def plain(model):
    trainer = gluon.Trainer(model.net.collect_params(), *SGD)
    return lambda: (backward(model, model.x, model.y), trainer.step(len(model.x)))[0]


def accumulate(model, size):
    model.net.collect_params().zero_grad()
    for start in range(0, len(model.x), size):
        loss = backward(model, model.x[start : start + size], model.y[start : start + size])
    return loss


def adding(model):
    model.net(model.x[:1])  # for deferred parameters
    for param in trained(model.net):
        param.grad_req = "add"
    return gluon.Trainer(model.net.collect_params(), *SGD)


def by_hand(model, parts):
    trainer = adding(model)
    return lambda: (accumulate(model, -(-len(model.x) // parts)), trainer.step(len(model.x)))[0]


def fitted(model, parts=None, form="loop", **options):
    quiet()
    size = parts and len(model.x) // parts
    trainer = autofit.Trainer(model.net, *SGD, micro_batch=size, batchnorm="per_micro_batch", **options)

    def step():
        if form == "loop":
            loss = backward(model, model.x, model.y)
        else:
            loss = trainer.forward_backward(lambda x, y: model.loss(model.net(x), y), model.x, model.y)
        trainer.step(len(model.x))
        return loss

    step.trainer, step.warm_up = trainer, WARM_UP + (0 if parts or options else CALM_STEPS)
    return step


def _timed(step, count=1):
    nd.waitall()
    wall, thread = time.perf_counter(), time.thread_time()
    for _ in range(count):
        step().asnumpy()
    nd.waitall()
    return (time.perf_counter() - wall) / count, (time.thread_time() - thread) / count


def seconds(step, count=1):
    """For one step, over `count` of them."""
    return _timed(step, count)[0]


def _serve(pipe, make):
    step = make()
    seconds(step, getattr(step, "warm_up", WARM_UP))
    while count := pipe.recv():
        pipe.send(_timed(step, count))


@contextlib.contextmanager
def _timer(make):
    """In a process of its own, since autofit's patches would slow the baseline too."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, make), daemon=True)
    process.start()
    theirs.close()
    yield lambda count: ours.send(count) or ours.recv()
    ours.send(None)
    process.join()


class Times(NamedTuple):
    """A step's seconds in each round."""

    wall: np.ndarray
    thread: np.ndarray  # of CPU time in the script's thread, where no kernel runs

    def ratio_to(self, baseline):
        return np.median(self.wall / baseline.wall)

    def python_beyond(self, baseline):
        return np.median(self.thread - baseline.thread)


def race(*makers, starts=4, rounds=7, round_seconds=0.2):
    """The loops' times in interleaved rounds.

    All are started several times, because the same loop can be a fifth slower in one process than in the next.
    """
    found = []
    for _ in range(starts):
        with contextlib.ExitStack() as stack:
            timers = [stack.enter_context(_timer(make)) for make in makers]
            count = max(1, round(round_seconds / min([timer(1)[0] for timer in timers])))
            found += [[timer(count) for timer in timers] for _ in range(rounds)]
    return [Times(*each) for each in np.transpose(found, (1, 2, 0))]
