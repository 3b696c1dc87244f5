"""Runs a program plainly on a large simulated card, and unedited on one that its weights outgrow."""

import warnings

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.sizes import MIB
from tests.support import card, nets

ROOM = 24 * MIB
WIDTH, LAYERS = 512, 24  # 1 MiB each
WORDS, EMBEDDING = 120_000, 64  # 29 MiB


def deep(layers=LAYERS, **options):
    return nets.stack(*(nn.Dense(WIDTH, "tanh", in_units=WIDTH, **options) for _ in range(layers)))


class Words(nn.HybridBlock):
    def __init__(self, tied=True, words=WORDS):
        super().__init__()
        self.embed, self.hidden = (
            nn.Embedding(words, EMBEDDING),
            nn.Dense(EMBEDDING, "tanh", flatten=False, in_units=EMBEDDING),
        )
        shared = self.embed.params if tied else None
        self.decode = nn.Dense(words, in_units=EMBEDDING, flatten=False, params=shared)

    def hybrid_forward(self, F, words):
        return self.decode(self.hidden(self.embed(words)))


def initialised(net, ctx=None, scale=0.1):
    net.initialize(mx.init.Uniform(scale), ctx)
    return net


def sample(array):
    """Rows from all over it."""
    values = array.asnumpy().astype(float)
    return values[:: max(1, len(values) // 4000 or len(values) // 32)].ravel()


def sampled_weights(net):
    return np.concatenate(
        [sample(param.list_data()[-1]) for param in net.collect_params().values() if "running" not in param.name]
    )


def sampled_gradient(net):
    return np.concatenate([sample(param.list_grad()[-1]) for param in nets.trained(net)])


def some_words(*shape, seed=0, words=WORDS):
    """Those whose rows `sample` takes."""
    return nets.labels(4000, *shape, seed=seed) * (words // 4000)


def of_deep(net, step, dtype="float32"):
    x, y = nets.numbers(8, WIDTH, seed=step), nets.labels(WIDTH, 8, seed=step)
    return nets.cross_entropy(net(x.astype(dtype)).astype("float32"), y)


def of_words(net, step):
    return nets.cross_entropy(net(some_words(3, 4, seed=step)), some_words(3, 4, seed=step + 9))


def train(net, loss_at, optimizer="sgd", options=None, steps=2, between=lambda: None, trainer=None):
    """The losses, the last gradient, and how far the weights have moved."""
    trainer = trainer or gluon.Trainer(net.collect_params(), optimizer, options)
    losses, first = [], None
    for step in range(steps):
        with autograd.record():
            loss = loss_at(net, step)
        first = sampled_weights(net) if first is None else first
        loss.backward()
        between()
        gradient = sampled_gradient(net)
        trainer.step(1)
        losses.append(loss.asnumpy().ravel())
    return {"losses": np.concatenate(losses), "gradient": gradient, "moved": sampled_weights(net) - first}


def _run(program, args, is_fitted, cards):
    warnings.simplefilter("error", autofit.AutofitWarning)
    mx.random.seed(1)
    if is_fitted:
        autofit.enable()
    with mx.gpu():
        result = program(*args)
        nd.waitall()
    plans = list(session.running().runtime.reporter.plans.values()) if is_fitted else []
    return result, plans, sum(card.read(each).refusals for each in range(cards))


def plainly(program, *args, cards=1, **options):
    return card.on_card(_run, program, args, False, cards, mib=4096, cards=cards, **options)[0]


def fitted(program, *args, room=ROOM, cards=1, **options):
    """Its result and its plans. No allocation may be refused."""
    result, plans, refusals = card.on_card(
        _run, program, args, True, cards, mib=card.card_with(room), cards=cards, **options
    )
    assert not refusals, f"{refusals} allocations were refused"
    return result, plans


def distances(got, want):
    assert got.keys() == want.keys()
    return {key: nets.error(got[key], np.asarray(want[key], float)) for key in want}


def assert_alike(got, want, tolerance=1e-4):
    too_far = {key: each for key, each in distances(got, want).items() if not each <= tolerance}
    assert not too_far, too_far


def judge(program, *args, tolerance=1e-4, room=ROOM, **options):
    """Gives the plans' text."""
    got, plans = fitted(program, *args, room=room, **options)
    assert_alike(got, plainly(program, *args, **options), tolerance)
    return "\n".join(map(str, plans))
