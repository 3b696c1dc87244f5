"""Training under a capped allocator. Each function runs in a process of its own: see `isolated`."""

import logging
import warnings
from typing import NamedTuple

import mxnet as mx
import numpy as np
import psutil
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session

from . import memcap
from .nets import backward, cross_entropy, gradient, labels, ready, stack, summed_gradient, weights, workload

STANDING_STILL = {"learning_rate": 0.0}  # so that every step has the same gradient


class Run(NamedTuple):
    gradients: list
    plan: object
    refusals: int
    peak: int


def quiet():
    logging.getLogger("autofit").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", autofit.AutofitWarning)


def prepared(name, mode, rows=64):
    build, x, y = workload(name, rows)
    net = ready(build, mode)
    return net, x, y


def reference(name, rows=64):
    net, x, y = prepared(name, "imperative", rows)
    return summed_gradient(net, x, y, 8)


def by_hand(name, mode, size, rows=64, passes=5):
    """The true peak of hand-written accumulation at one size, once all four workspaces have grown."""
    net, x, y = prepared(name, mode, rows)
    for _ in range(passes):
        backward(net, x[:size], y[:size])
        nd.waitall()
    return memcap.peak()


def one_step(trainer, net, x, y, form="loop"):
    if form == "loop":
        backward(net, x, y)
    else:
        trainer.forward_backward(lambda x, y: cross_entropy(net(x), y), x, y)
    found = gradient(net)
    trainer.step(len(x))
    return found


def fitted(name, mode, cap, limit, form="loop", steps=3, rows=64):
    quiet()
    net, x, y = prepared(name, mode, rows)
    memcap.set_cap(cap or 0)
    trainer = autofit.Trainer(net, "sgd", STANDING_STILL, memory_limit=limit)
    gradients = [one_step(trainer, net, x, y, form) for _ in range(steps)]
    return Run(gradients, trainer.plan, memcap.refusals(), memcap.peak())


def catch_and_halve(name, mode, cap, steps=3):
    """The obvious design. Returns no gradients if it gives up."""
    net, x, y = prepared(name, mode)
    net(x[:1]).wait_to_read()
    memcap.set_cap(cap)
    size, gradients = len(x), []
    while size and len(gradients) < steps:
        try:
            gradients.append(summed_gradient(net, x, y, size))
        except mx.MXNetError:
            size //= 2
    return Run(gradients, size, memcap.refusals(), memcap.peak())


def with_nth_allocation_refused(name, mode, form, options, smallest, step, n=0):
    """Refuses the nth allocation of step `step`, among those for arrays and others of `smallest` bytes or more.

    Returns each step's gradient or error, and the number of requests of each step.
    """
    quiet()
    net, x, y = prepared(name, mode, rows=16)
    nd.waitall()
    memcap.count_from(smallest)
    trainer = autofit.Trainer(net, "sgd", {**STANDING_STILL, "momentum": 0.9}, **options)
    outcomes, counts = [], []
    for number in range(step + 2):
        before = memcap.requests()
        if number == step:
            memcap.refuse_nth(n)
        try:
            if form == "loop":
                backward(net, x, y)
            else:
                trainer.forward_backward(lambda x, y: cross_entropy(net(x), y), x, y)
            trainer.step(len(x))
            nd.waitall()
            memcap.refuse_nth(0)
            counts.append(memcap.requests() - before)
            outcomes.append(gradient(net))
        except autofit.AutofitError as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    return outcomes, counts, memcap.refusals()


def under_changing_caps(name, mode, caps, rows=64, **options):
    """One step for each cap (0 for none), on changing batches. Returns the weights and the profile."""
    quiet()
    net, x, y = prepared(name, mode, rows)
    plain, optimizer = not any(caps), ("sgd", {"learning_rate": 0.05, "momentum": 0.9})
    trainer = gluon.Trainer(net.collect_params(), *optimizer) if plain else autofit.Trainer(net, *optimizer, **options)
    for step, cap in enumerate(caps):
        nd.waitall()
        memcap.set_cap(cap)
        with autograd.record():
            loss = cross_entropy(net(x), (y + step % 3) % 10)
        loss.backward()
        trainer.step(len(x))
    return weights(net), None if plain else trainer.profile, memcap.refusals()


def varying_lengths(steps, limit=32 * memcap.MIB):
    """After each step: the trial runs so far, the allocator's bytes and the resident memory."""
    quiet()
    net = ready(lambda: stack(nn.Embedding(50, 8), gluon.rnn.LSTM(8, layout="NTC"), mean_over_time(), nn.Dense(10)))
    memcap.set_cap(limit)
    trainer = autofit.Trainer(net, "sgd", memory_limit=limit)
    searches, allocated, resident = [], [], []
    for length in np.random.RandomState(0).randint(20, 1020, steps):
        backward(net, labels(50, 8, length), labels(10, 8))
        trainer.step(8)
        searches.append(session.running().runtime.check.runs)
        allocated.append(memcap.live())
        resident.append(psutil.Process().memory_info().rss)
    return searches, allocated, resident, memcap.refusals()


def mean_over_time():
    return nn.HybridLambda(lambda F, x: x.mean(axis=1))
