"""Exact plans on the CPU: checkpoints against a cut by hand with the same peak, and a fifth against plain Gluon."""

import warnings
from functools import partial

from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

import autofit
from tests.support import memcap, nets
from tests.support.isolation import isolated
from tests.support.scenarios import quiet

from .. import loops
from ..models import Model
from .training import kind_of, row

ROWS = 64


def _model():
    """A ResNet-32 for CIFAR, in four hybridized segments of about equal memory."""
    whole = vision.ResNetV1(vision.BasicBlockV1, [5, 5, 5], [16, 16, 32, 64], 10, thumbnail=True)
    stem, *stages, pool = whole.features
    layers = [stem, *(block for stage in stages for block in stage), pool, whole.output]
    cuts = 0, 3, 6, 10, len(layers)

    def build():
        net = nn.Sequential()
        net.add(*(nets.stack(*layers[start:stop]) for start, stop in zip(cuts, cuts[1:])))
        return net

    warnings.filterwarnings("ignore", "All children of this Sequential")
    x = nets.numbers(ROWS, 3, 32, 32)
    return Model(nets.ready(build, "hybrid", x[:2]), x, nets.labels(10, ROWS))


def _plain():
    return loops.plain(_model())


def _by_hand():
    model = _model()
    trainer = gluon.Trainer(model.net.collect_params(), *loops.SGD)

    def step():
        *early, last = model.net
        inputs = [model.x]
        with autograd.train_mode():
            for segment in early:
                inputs.append(segment(inputs[-1]))
        (x := inputs.pop()).attach_grad()
        loss = loops.backward(model._replace(net=last), x, model.y)
        for segment in reversed(early):
            gradient, x = x.grad, inputs.pop()
            gradient.wait_to_read()  # or the engine would recompute all segments at once
            if inputs:
                x.attach_grad()
            with autograd.record():
                output = segment(x)
            output.backward(gradient)
        trainer.step(ROWS)
        return loss

    return step


def _fitted(limit):
    quiet()
    model = _model()
    trainer = autofit.Trainer(model.net, *loops.SGD, memory_limit=limit, remember=False)
    step = lambda: (loops.backward(model, model.x, model.y), trainer.step(ROWS))[0]  # noqa: E731
    step.trainer = trainer
    return step


def _peak_and_plan(make):
    step = make()
    memcap.set_cap(0)
    loops.seconds(step, 2)
    return memcap.peak(), kind_of(step.trainer.plan) if hasattr(step, "trainer") else ""


def main():
    (need, _), (cut, _) = (isolated(_peak_and_plan, each) for each in (_plain, _by_hand))
    makers = {
        "plain": _plain,
        "by hand": _by_hand,
        "its peak": partial(_fitted, cut),
        "a fifth": partial(_fitted, need // 5),
    }
    times = loops.race(*makers.values(), starts=2, rounds=5)
    row("", "Plan", "Peak, MiB", "Against plain", "Against the cut by hand", is_header=True)
    for (name, make), each in zip(makers.items(), times):
        peak, plan = isolated(_peak_and_plan, make)
        row(name, plan, peak >> 20, *(f"{each.ratio_to(baseline):.2f}" for baseline in times[:2]))
