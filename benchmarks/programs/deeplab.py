"""A narrow DeepLabV3 with live BatchNorm and an auxiliary head, under GluonCV's loss, which ignores some pixels."""

from __future__ import annotations

from typing import Any

from mxnet import autograd, gluon
from mxnet.gluon import nn

from tests.support.nets import labels, numbers, stack

from .common import Program, conv_bn, ready

CLASSES, SIDE, STRIDE = 21, 64, 4


class Residual(nn.HybridBlock):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        narrow = conv_bn(width // 2, 1), conv_bn(width // 2, dilation=dilation)
        self.body = stack(*narrow, nn.Conv2D(width, 1, use_bias=False), nn.BatchNorm())

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.LeakyReLU(x + self.body(x), act_type="elu")


class DeepLab(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.early = stack(conv_bn(16, stride=2), conv_bn(32), nn.MaxPool2D(3, 2, 1), Residual(32, 1))
        self.late = Residual(32, 2)
        self.pyramid = stack(conv_bn(16, 1), *(conv_bn(16, dilation=rate) for rate in (2, 4, 6)))
        self.pooled = stack(nn.GlobalAvgPool2D(), conv_bn(16, 1))
        self.head, self.auxiliary = (stack(conv_bn(16, kernel), nn.Conv2D(CLASSES, 1)) for kernel in (1, 3))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        early = self.early(x)
        late = self.late(early)
        pooled = F.contrib.BilinearResize2D(self.pooled(late), height=SIDE // STRIDE, width=SIDE // STRIDE)
        joined = F.concat(*(branch(late) for branch in self.pyramid), pooled)
        scores = self.head(joined), self.auxiliary(early)
        return [F.contrib.BilinearResize2D(each, height=SIDE, width=SIDE) for each in scores]


def segment(scale: int) -> Program:
    from gluoncv.loss import MixSoftmaxCrossEntropyLoss

    batch, net, criterion = 24 * scale, ready(DeepLab()), MixSoftmaxCrossEntropyLoss(aux=True, aux_weight=0.5)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9, "wd": 1e-4})

    def step(number: int) -> list[float]:
        x, y = numbers(batch, 3, SIDE, SIDE, seed=number), labels(CLASSES + 1, batch, SIDE, SIDE, seed=number) - 1
        with autograd.record():
            loss = criterion(*net(x), y)
        loss.backward()
        trainer.step(batch)
        return [loss.mean().asscalar()]

    return Program([net], step)
