"""Neural collaborative filtering. The tables have sparse gradients: dense ones would not fit in a quarter."""

from __future__ import annotations

from typing import Any

from mxnet import autograd, gluon
from mxnet.gluon import nn

from tests.support.nets import labels, stack

from .common import Program, ready

WIDTH, CANDIDATES = 16, 32


class Recommender(nn.HybridBlock):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.users, self.items = (nn.Embedding(rows, WIDTH, sparse_grad=True) for _ in range(2))
        hidden = (nn.Dense(units, "tanh", flatten=False) for units in (128, 64, 32))
        self.score = stack(*hidden, nn.Dense(1, flatten=False))

    def hybrid_forward(self, F: Any, users: Any, items: Any) -> Any:
        items = self.items(items)
        users = F.broadcast_like(self.users(users).expand_dims(1), items)
        return (users * items).sum(axis=2) + self.score(F.concat(users, items, dim=2)).squeeze(axis=2)


def recommend(scale: int) -> Program:
    batch, rows = 512 * scale, 125_000 * scale
    net, entropy = ready(Recommender(rows)), gluon.loss.SigmoidBinaryCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1.0})

    def step(number: int) -> list[float]:
        who, what = labels(rows, batch, seed=number), labels(rows, batch, CANDIDATES, seed=number)
        clicked = labels(5, batch, CANDIDATES, seed=number) == 0
        with autograd.record():
            loss = entropy(net(who, what), clicked)
        loss.backward()
        trainer.step(batch)
        return [loss.mean().asscalar()]

    return Program([net], step)
