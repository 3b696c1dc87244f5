"""Time against memory for the plans that ResNet-50 gets as the limit falls. Both are the planner's own estimates."""

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, ScalarFormatter
from mxnet.gluon.model_zoo import vision

import autofit

from .cards import ROWS, SGD
from .training import row

GIB = 1 << 30
LIMITS = np.geomspace(14, 0.6, 28) * GIB
MARKERS = "osD^v<>"


def plans():
    net = vision.resnet50_v1()
    net.hybridize(static_alloc=True, static_shape=True)
    found = autofit.estimate(net, (1, 3, 224, 224), optimizer_params=SGD, method="shapes", ctx=mx.gpu())
    for limit in LIMITS:
        try:
            yield found.plan(ROWS, int(limit))
        except autofit.DoesNotFitError:
            return


def main(path="docs/images/resnet50-plans.png"):
    kinds = {}
    row("Limit, GiB", "Plan", "Micro-batch", "Peak, GiB", "Estimated time", "Moved, GiB", is_header=True)
    for plan in plans():
        kind = plan.strategy + ", offloaded" * bool(plan.offloaded)
        kinds.setdefault(kind, []).append((plan.peak / GIB, plan.slowdown))
        figures = (f"{each:.2f}" for each in (plan.peak / GIB, plan.slowdown, plan.moved / GIB))
        row(f"{plan.budget / GIB:.2f}", kind, plan.micro_batch, *figures)
    figure = Figure(figsize=(8, 4.5), constrained_layout=True)
    axes = figure.subplots()
    for marker, (kind, points) in zip(MARKERS, kinds.items()):
        axes.scatter(*zip(*points), marker=marker, label=kind, zorder=2)
    axes.set(xscale="log", xticks=[0.5, 1, 2, 4, 8, 12], xlabel="expected peak on the GPU (GiB)", ylim=(0, None))
    axes.set(ylabel="estimated time of a step (plain Gluon = 1)")
    axes.set_title(f"ResNet-50 at batch {ROWS}: the plans chosen as the limit falls\nEstimates, not timed on a GPU")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
