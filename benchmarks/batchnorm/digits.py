"""Twenty steps of a ResNet on scikit-learn's digits, at a fifth of plain's peak.

Rounding grows over the steps until even a split BatchNorm's curve is near the floor. The first loss tells them apart.
"""

import mxnet as mx
import numpy as np
from mxnet.gluon.model_zoo import vision
from sklearn.datasets import load_digits

from tests.support import nets

from .training import Model, is_within, kind_of, row, run
from .zoo import cross_entropy

STEPS, ROWS, ENLARGED = 20, 80, 4
RATE = 0.03


def resnet():
    net = vision.ResNetV1(vision.BasicBlockV1, [2, 1, 1], [16, 16, 24, 32], classes=10, thumbnail=True)
    net.initialize(mx.init.Xavier())
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype("float32"), digits.target.astype("float32")
    parts = np.random.RandomState(0).permutation(len(labels))[: STEPS * ROWS].reshape(STEPS, ROWS)
    batches = [(images[part].repeat(ENLARGED, 2).repeat(ENLARGED, 3), labels[part]) for part in parts]
    return Model(nets.in_mode(net, "static"), batches, cross_entropy, learning_rate=RATE)


def _report(device):
    plain = run(resnet, device)
    room = plain.peak // 5
    reverse, fitted = run(resnet, device, is_reversed=True), run(resnet, device, room)
    split = run(resnet, device, room, batchnorm="per_micro_batch")
    floor, error, _ = distances = [nets.error(each.losses, plain.losses) for each in (reverse, fitted, split)]
    labels = "plain Gluon", "rows reversed", kind_of(fitted.plan), kind_of(split.plan)
    for label, each, distance in zip(labels, (plain, reverse, fitted, split), (0, *distances)):
        losses = (f"{each.losses[at]:.4f}" for at in (0, STEPS // 2 - 1, -1))
        row(device, label, each.peak >> 20, *losses, f"{distance:.1e}", each.refusals)
    has_fitted = not fitted.refusals and (fitted.peak <= room or device == "card")
    starts_alike = is_within(nets.error(fitted.losses[:1], plain.losses[:1]), 0)
    return fitted.plan.is_exact and has_fitted and starts_alike and is_within(error, floor)


def main(*devices):
    losses = "First loss", "Tenth", "Twentieth", "Distance of the curve"
    row("Device", "Run", "Peak, MiB", *losses, "Refused", is_header=True)
    verdicts = [_report(device) for device in devices or ("cpu", "card")]
    return not all(verdicts)
