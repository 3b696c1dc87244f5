"""ResNet-50 at batch 128 on simulated cards. Large arrays get no values, so this shows memory and calls alone."""

import warnings
from typing import NamedTuple

import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon.model_zoo import vision

import autofit
from autofit import session
from tests.support import card
from tests.support.isolation import Crashed
from tests.support.nets import backward

from .training import failure, kind_of, row

PLAIN_MIB, ROWS, STEPS = 12_784, 128, 5
SHARES = (1.05, 0.5, 0.25, 0.125)
SGD = {"learning_rate": 0.1, "momentum": 0.9}


class Run(NamedTuple):
    plan: object
    figures: card.Figures
    allocations: list  # in each step
    pinned: int


def _train(is_fitted):
    warnings.simplefilter("ignore")
    with mx.gpu():
        net, x, y = vision.resnet50_v1(), nd.zeros((ROWS, 3, 224, 224)), nd.zeros(ROWS)
        net.initialize()
        net.hybridize(static_alloc=True, static_shape=True)
        trainer = autofit.Trainer(net, "sgd", SGD) if is_fitted else gluon.Trainer(net.collect_params(), "sgd", SGD)
        allocations = []
        for _ in range(STEPS):
            before = card.read().allocations
            backward(net, x, y)
            trainer.step(ROWS)
            nd.waitall()
            allocations.append(card.read().allocations - before)
    pinned = session.running().runtime.spill("gpu(0)").nbytes if is_fitted else 0
    return Run(getattr(trainer, "plan", None), card.read(), allocations, pinned)


def _report(label, mib, is_fitted):
    try:
        plan, figures, allocations, pinned = card.on_card(
            _train, is_fitted, mib=mib, env={"SIMGPU_VALUES_MIB": 0.01}, seconds=900
        )
    except (AssertionError, Crashed) as error:
        row(label, f"{mib:,}", failure(error))
        return False
    sizes = [f"{each >> 20:,}" for each in (plan.peak, plan.budget)] if plan else ["", ""]
    calls = figures.refusals, ", ".join(map(str, allocations)), figures.searches
    row(label, f"{mib:,}", kind_of(plan), *sizes, f"{figures.peak >> 20:,}", f"{pinned >> 20:,}", *calls)
    return not plan or (plan.is_exact and not figures.refusals)


def main(*shares):
    sizes = "Expected peak, MiB", "Budget, MiB", "Driver's peak, MiB", "Pinned, MiB"
    row("Share", "Card, MiB", "Plan", *sizes, "Refused", "cudaMalloc in each step", "Searches", is_header=True)
    _report("plain Gluon", 30_000, False)
    verdicts = [_report(share, int(float(share) * PLAIN_MIB), True) for share in shares or SHARES]
    return not all(verdicts)
