"""DCGAN: two nets with live BatchNorm and a Trainer each. One generated batch serves both updates."""

from __future__ import annotations

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.nets import numbers, stack

from .common import Program, ready

LATENT = 32


def up(width: int, stride: int = 2, padding: int = 1) -> nn.HybridSequential:
    return stack(nn.Conv2DTranspose(width, 4, stride, padding, use_bias=False), nn.BatchNorm(), nn.ELU())


def down(width: int) -> nn.HybridSequential:
    return stack(nn.Conv2D(width, 4, 2, 1, use_bias=False), nn.BatchNorm(), nn.ELU())


def dcgan(scale: int) -> Program:
    batch, init = 320 * scale, mx.init.Normal(0.02)
    to_image = nn.Conv2DTranspose(3, 4, 2, 1, use_bias=False, activation="tanh")
    generator = ready(stack(up(32, 1, 0), up(16), up(16), to_image), init)
    critic = ready(stack(nn.Conv2D(16, 4, 2, 1), nn.ELU(), down(16), down(32), nn.Conv2D(1, 4)), init)
    generators, critics = (
        gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 2e-4, "beta1": 0.5})
        for net in (generator, critic)
    )
    entropy = gluon.loss.SigmoidBinaryCrossEntropyLoss()
    ones, zeros = nd.ones(batch), nd.zeros(batch)

    def step(number: int) -> list[float]:
        real, z = numbers(batch, 3, 32, 32, seed=number).tanh(), numbers(batch, LATENT, 1, 1, seed=number)
        with autograd.record():
            fake = generator(z)
            critics_loss = entropy(critic(real).reshape(-1, 1), ones)
            critics_loss = critics_loss + entropy(critic(fake.detach()).reshape(-1, 1), zeros)
            critics_loss.backward()
        critics.step(batch)
        with autograd.record():
            generators_loss = entropy(critic(fake).reshape(-1, 1), ones)
            generators_loss.backward()
        generators.step(batch)
        return [critics_loss.mean().asscalar(), generators_loss.mean().asscalar()]

    return Program([generator, critic], step)
