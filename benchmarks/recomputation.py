"""What recomputation saves and costs, by the allocator's true peak.

python -m benchmarks.recomputation [nets] [depth]
"""

import sys
from functools import partial

import numpy as np
from mxnet import gluon, random
from mxnet.gluon import nn
from tabulate import tabulate

import autofit
from tests.support import memcap
from tests.support.isolation import isolated
from tests.support.memcap import MIB
from tests.support.nets import error, gradient, labels, numbers, ready, stack
from tests.support.scenarios import quiet

from . import loops
from .models import Model, unrolled_lstm


def classifier(name, rows):
    net = ready(lambda: gluon.model_zoo.vision.get_model(name), "hybrid")
    return Model(net, numbers(rows, 3, 224, 224), labels(1000, rows))


def ssd():
    from gluoncv.model_zoo import get_model

    random.seed(0)
    net = get_model("ssd_300_mobilenet0.25_voc", pretrained_base=False)
    net.initialize()
    net.hybridize()
    return Model(net, numbers(8, 3, 300, 300), None, lambda out, _: sum((each**2).mean() for each in out[:2]))


def chain(depth):
    net = ready(lambda: stack(*(nn.Dense(128, "tanh") for _ in range(depth))), "hybrid")
    return Model(net, numbers(8192, 128), labels(128, 8192))


NETS = {
    "ResNet-50": partial(classifier, "resnet50_v1", 8),
    "MobileNet": partial(classifier, "mobilenet1.0", 8),
    "SSD": ssd,
    "unrolled LSTM": unrolled_lstm,
}


def stepper(build, recomputed):
    quiet()
    model = build()
    if recomputed:
        autofit.recompute(model.net)
    step = lambda: loops.backward(model, model.x, model.y)  # noqa: E731
    step.model = model
    return step


def measured(build, recomputed):
    """The bytes that a step takes beyond weights, gradients and inputs; its gradient; the running statistics."""
    step = stepper(build, recomputed)
    loops.seconds(step)
    params = step.model.net.collect_params().values()
    statistics = [param.data().asnumpy().ravel() for param in params if param.grad_req == "null"]
    found = gradient(step.model.net), np.concatenate([[1.0], *statistics])
    loops.seconds(step)
    memcap.reset_peak()
    loops.seconds(step)
    standing = step.model.x.size + sum(param.data().size * (1 + (param.grad_req != "null")) for param in params)
    return memcap.peak() - 4 * standing, *found


def nets():
    rows = []
    for name, build in NETS.items():
        plain, lean = (isolated(measured, build, recomputed, seconds=900) for recomputed in (False, True))
        time = loops.Times.ratio_to(
            *loops.race(*(partial(stepper, build, each) for each in (True, False)), starts=2, rounds=3)
        )
        errors = (f"{error(got, want):.0e}" for got, want in zip(lean[1:], plain[1:]))
        rows.append((name, plain[0] // MIB, lean[0] / plain[0], time, *errors))
        print(rows[-1], file=sys.stderr)
    headers = "", "plain, MiB", "memory", "time", "gradient error", "statistics error"
    print(tabulate(rows, headers, floatfmt=".2f", disable_numparse=[4, 5]))


def depth():
    depths = (20, 50, 100, 200)
    sizes = [[isolated(measured, partial(chain, n), lean)[0] / MIB for n in depths] for lean in (False, True)]
    rows = [
        (name, *each, np.polyfit(np.log(depths), np.log(each), 1)[0]) for name, each in zip(("plain", "lean"), sizes)
    ]
    print(tabulate(rows, ("MiB at depth", *depths, "exponent"), floatfmt=".2f"))


if __name__ == "__main__":
    for part in (nets, depth):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
