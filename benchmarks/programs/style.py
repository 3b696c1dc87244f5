"""Feed-forward style transfer. The loss holds a frozen net of VGG's kind, through which the gradient passes."""

from __future__ import annotations

from typing import Any

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.nets import numbers, stack

from .common import Program, ready

SIDE = 48


def padded(width: int, stride: int = 1) -> nn.HybridSequential:
    conv = nn.Conv2D(width, 3, stride, use_bias=False)
    return stack(nn.ReflectionPad2D(1), conv, nn.InstanceNorm(scale=True), nn.Activation("relu"))


class Painter(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.residual = stack(padded(8), padded(16, 2)), stack(padded(16), padded(16))
        self.up = stack(padded(8), nn.Conv2D(3, 3, padding=1))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        x = self.down(x)
        return self.up(F.UpSampling(x + self.residual(x), scale=2, sample_type="nearest"))


class Features(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.levels = stack(
            *(stack(*(nn.Conv2D(width, 3, padding=1, activation="relu") for _ in range(2))) for width in (16, 32, 32))
        )

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        found = []
        for level in self.levels:
            found.append(level(x))
            x = F.Pooling(found[-1], kernel=(2, 2), stride=(2, 2), pool_type="max")
        return found


def gram(features: nd.NDArray) -> nd.NDArray:
    batch, channels, height, width = features.shape
    flat = features.reshape((batch, channels, height * width))
    return nd.batch_dot(flat, flat, transpose_b=True) / (channels * height * width)


def transfer(scale: int) -> Program:
    batch, painter, vgg, l2 = 24 * scale, ready(Painter()), ready(Features()), gluon.loss.L2Loss()
    vgg.collect_params().setattr("grad_req", "null")
    trainer = gluon.Trainer(painter.collect_params(), "adam", {"learning_rate": 1e-3})
    styles = [gram(each) for each in vgg(numbers(1, 3, SIDE, SIDE, seed=99))]

    def step(number: int) -> list[float]:
        x = numbers(batch, 3, SIDE, SIDE, seed=number)
        with autograd.record():
            painted = painter(x)
            features = vgg(painted)
            content = l2(features[1], vgg(x)[1])
            style = sum(l2(gram(each), aim.repeat(batch, axis=0)) for each, aim in zip(features, styles))
            variation = (painted[:, :, 1:] - painted[:, :, :-1]).abs().mean()
            loss = content + 50 * style + 0.1 * variation
        loss.backward()
        trainer.step(batch)
        return [content.mean().asscalar(), style.mean().asscalar()]

    return Program([painter], step)
