"""Trains a model with plain Gluon and within a share of plain's peak, and says how far apart the results are.

Rounding alone moves the gradient of a deep net with live BatchNorm by some percent. So the measure of "exact" is the
floor: how far plain Gluon is from itself when the batch's rows are reversed.
"""

import warnings
from typing import Callable, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import autofit
from tests.support import card, memcap, nets
from tests.support.isolation import isolated

CONTEXT_MIB, HANDLES_MIB = 100, 26  # of a simulated card, which no plan can save
_POOL_SHARE = 0.95  # of a card; MXNet leaves the rest alone
_LARGE_CARD_MIB = 8000
_SECONDS = 900
_TIMES_THE_FLOOR = 3  # the floor is one draw of the rounding, and a plan's distance another
_LEAST_FLOOR = 1e-5  # a shallow net's sums may come out the same in both orders


class Model(NamedTuple):
    net: gluon.Block
    batches: list  # for each step, numpy arrays with the rows first
    loss: Callable  # of the net and one batch
    learning_rate: float = 0.0


class Run(NamedTuple):
    gradient: np.ndarray  # of the last step
    statistics: np.ndarray  # how far the running ones have moved
    losses: np.ndarray
    peak: int
    refusals: int
    plan: object


def _statistics(net):
    """Less their initial values, which would hide an error in the update."""
    params = net.collect_params(".*(running|moving)_(mean|var)").items()
    return np.concatenate([param.data().asnumpy() - name.endswith("var") for name, param in params])


def _train(build, options, is_reversed):
    warnings.simplefilter("ignore")
    mx.random.seed(0)
    np.random.seed(0)
    net, batches, loss_of, rate = build()
    settings = "sgd", {"learning_rate": rate}
    trainer = (
        gluon.Trainer(net.collect_params(), *settings)
        if options is None
        else autofit.Trainer(net, *settings, **options)
    )
    losses = []
    for batch in batches:
        arrays = [nd.array(each[::-1] if is_reversed else each, dtype=each.dtype) for each in batch]
        with autograd.record():
            loss = loss_of(net, *arrays)
        loss.backward()
        trainer.step(len(batch[0]), ignore_stale_grad=True)
        losses.append(loss.asnumpy().astype(float).mean())
        del arrays, loss
        nd.waitall()
    return net, np.array(losses), getattr(trainer, "plan", None)


def _on_cpu(*args):
    nd.random.uniform(shape=1).wait_to_read()
    before = memcap.live()
    memcap.reset_peak()
    net, losses, plan = _train(*args)
    peak = memcap.peak() - before
    return Run(nets.gradient(net).astype(float), _statistics(net), losses, peak, 0, plan)


def _on_card(*args):
    with mx.gpu():
        net, losses, plan = _train(*args)
    figures = card.read()
    peak = figures.peak - (CONTEXT_MIB + HANDLES_MIB << 20)
    return Run(nets.gradient(net).astype(float), _statistics(net), losses, peak, figures.refusals, plan)


def run(build, device, room=None, is_reversed=False, **options):
    """In a fresh process; with plain Gluon unless `room` is given. A card has that room, and autofit is not told."""
    if device == "cpu":
        return isolated(_on_cpu, build, room and {"memory_limit": room, **options}, is_reversed, seconds=_SECONDS)
    mib = int(((room >> 20) + CONTEXT_MIB + HANDLES_MIB) / _POOL_SHARE) if room else _LARGE_CARD_MIB
    return card.on_card(
        _on_card,
        build,
        room and options,
        is_reversed,
        mib=mib,
        seconds=_SECONDS,
        env={"SIMGPU_CONTEXT_MIB": CONTEXT_MIB},
    )


def is_within(distance, floor):
    return distance <= _TIMES_THE_FLOOR * max(floor, _LEAST_FLOOR)


def kind_of(plan):
    if plan is None:
        return "plain Gluon"
    if "in strips" in plan.reason:
        kind = "strips"
    elif "layer by layer" in plan.reason:
        kind = f"layer by layer, parts of {plan.micro_batch}"
    elif not plan.is_exact:
        kind = f"BatchNorm split, parts of {plan.micro_batch}"
    else:
        kind = "checkpoints" if plan.recompute else "whole" if len(plan.sizes) == 1 else "some stages in parts"
    return kind + ", offloaded" * any("offloaded" in stage for stage in plan.stages)


def failure(error):
    return str(error).strip().splitlines()[-1][:400]


def row(*cells, is_header=False):
    print("|", " | ".join(map(str, cells)), "|" + ("\n" + "|---" * len(cells) + "|") * is_header, flush=True)
