"""A student learns a wider teacher's soft labels. The teacher has no Trainer, and needs the most memory."""

from __future__ import annotations

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.nets import cross_entropy, labels, numbers, stack

from .common import Program, conv_bn, ready

CLASSES, TEMPERATURE = 100, 4


def distil(scale: int) -> Program:
    batch = 64 * scale
    teacher = ready(stack(conv_bn(128), conv_bn(128, 1), conv_bn(64, 1), nn.GlobalAvgPool2D(), nn.Dense(CLASSES)))
    layers = (nn.Conv2D(16, 3, padding=1, activation="relu") for _ in range(3))
    student = ready(stack(*layers, nn.GlobalAvgPool2D(), nn.Dense(CLASSES)))
    trainer = gluon.Trainer(student.collect_params(), "nag", {"learning_rate": 0.05, "momentum": 0.9})
    soft_entropy = gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=False)

    def step(number: int) -> list[float]:
        x, y = numbers(batch, 3, 32, 32, seed=number), labels(CLASSES, batch, seed=number)
        soft = nd.softmax(teacher(x) / TEMPERATURE)
        with autograd.record():
            out = student(x)
            loss = 0.5 * TEMPERATURE**2 * soft_entropy(out / TEMPERATURE, soft) + 0.5 * cross_entropy(out, y)
        loss.backward()
        trainer.step(batch)
        return [loss.mean().asscalar()]

    return Program([student], step)
