"""One table that is larger than the card: lookups of its rows, and classifiers that run by its columns."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.sizes import MIB
from tests.support import memcap, nets
from tests.support.isolation import isolated

from .judging import (
    EMBEDDING,
    WORDS,
    Words,
    assert_alike,
    fitted,
    initialised,
    judge,
    of_words,
    plainly,
    sample,
    some_words,
    train,
)


class Margin(nn.HybridBlock):
    """ArcFace."""

    def __init__(self):
        super().__init__()
        self.features = nn.Dense(EMBEDDING)
        self.weight = self.params.get("weight", shape=(WORDS, EMBEDDING))

    def hybrid_forward(self, F, x, labels, weight):
        x, weight = F.L2Normalization(self.features(x)), F.L2Normalization(weight)
        cosines = F.FullyConnected(x, weight, num_hidden=WORDS, no_bias=True)
        own = F.pick(cosines, labels, axis=1)
        change = F.cos(F.arccos(own) + 0.5) - own
        return 30 * (cosines + F.broadcast_mul(F.one_hot(labels, WORDS, on_value=1.0), change.expand_dims(1)))


class ByProduct(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(EMBEDDING, WORDS))

    def hybrid_forward(self, F, x, weight):
        return F.dot(x, weight)


def _with_a_margin(net, step):
    labels = some_words(12, seed=step)
    return nets.cross_entropy(net(nets.numbers(12, 20, seed=step), labels), labels)


def _of_features(loss_of):
    return lambda net, step: loss_of(net(nets.numbers(60, EMBEDDING, seed=step)), some_words(60, seed=step))


def _smoothed(logits, labels):
    logarithms = nd.log_softmax(logits)
    return -0.9 * nd.pick(logarithms, labels) - 0.1 * logarithms.mean(axis=1)


def _dense_labels(logits, labels):
    return gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=False)(logits, nd.one_hot(labels, WORDS, 0.9, 0.1 / WORDS))


def _focal(logits, labels):
    own = nd.pick(nd.softmax(logits, temperature=0.5), labels)
    return -((1 - own) ** 2) * nd.log(own)


def _masked(logits, labels):
    mask = nd.array(np.where(np.arange(WORDS) % 30 == 0, 0, -np.inf))
    mask[WORDS // 2 :] = -np.inf
    return nets.cross_entropy(nd.broadcast_add(logits, mask.reshape((1, -1))), labels % (WORDS // 2))


def _with_accuracy(logits, labels):
    return nets.cross_entropy(logits, labels) * (1 + (logits.argmax(axis=1) < WORDS / 2))


def _with_padding(logits, labels):
    labels = labels - (nd.arange(len(labels)) % 5 == 0) * WORDS  # which pick clips
    return (nets.cross_entropy(logits, labels) * (labels >= 0)).sum() / (labels >= 0).sum()


def _classifier():
    return nn.Dense(WORDS, in_units=EMBEDDING)


CASES = {
    "tied": (Words, of_words),
    "untied": (lambda: Words(tied=False), of_words),
    "margin": (Margin, _with_a_margin),
    "product": (ByProduct, _of_features(nets.cross_entropy)),
    "smoothed": (_classifier, _of_features(_smoothed)),
    "dense labels": (_classifier, _of_features(_dense_labels)),
    "focal": (_classifier, _of_features(_focal)),
    "masked": (_classifier, _of_features(_masked)),
    "accuracy": (_classifier, _of_features(_with_accuracy)),
    "padding": (_classifier, _of_features(_with_padding)),
    "sigmoids": (_classifier, _of_features(lambda logits, _: nd.sigmoid(logits).square().sum(axis=1))),
    "wide layer": (
        lambda: nets.stack(nn.Dense(2700, "relu"), nn.Dense(2700, "relu"), nn.Dense(3)),
        _of_features(lambda y, _: y.square().sum(axis=1)),
    ),
}


def trained(name, is_hybrid):
    build, loss_at = CASES[name]
    net = initialised(build())
    net.hybridize(is_hybrid)
    return train(net, loss_at, "sgd", {"learning_rate": 1e-3 if name == "wide layer" else 0.1, "momentum": 0.9})


@pytest.mark.parametrize(("name", "is_hybrid"), [(name, at % 2 == 0) for at, name in enumerate(CASES)])
def test_a_classifier_runs_by_columns(name, is_hybrid):
    plan = judge(trained, name, is_hybrid)
    assert "by its columns" in plan and "reside on the host" in plan
    assert (", offloaded: " in plan) <= (name == "accuracy")  # the logits are made anew, and never stored


class Taking(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(WORDS, EMBEDDING))

    def hybrid_forward(self, F, indices, weight):
        return F.take(weight, indices)


LOOKUPS = {
    "embedding": lambda: nn.Embedding(WORDS, EMBEDDING),
    "take": Taking,
}


def looking_up(name, rows):
    def loss_at(net, step):
        words = some_words(rows, 20, seed=step)
        return (net(words).tanh() * net(words[:, ::-1])).sum(axis=(1, 2)) + net(words[:1, :2]).sum()

    return train(initialised(LOOKUPS[name]()), loss_at)


@pytest.mark.parametrize(("name", "rows"), [("embedding", 4), ("take", 4), ("embedding", 3000)])
def test_only_the_rows_that_are_read_are_fetched(name, rows):
    plan = judge(looking_up, name, rows)
    assert "by its columns" not in plan and ("parts" in plan) == (rows > 4)


def evaluating():
    net, words = initialised(Words()), some_words(10, 8)
    logits = net(words)
    loss = nets.cross_entropy(logits, words).asnumpy()
    return {"loss": loss, "best": logits.argmax(axis=2).asnumpy(), "logits": logits.asnumpy()[:, :, ::100]}


def test_evaluation():
    judge(evaluating)


def on_a_cpu(limit):
    """The table and its gradient take 59 MiB. Normalised, it is there three times more."""
    mx.random.seed(1)
    nd.random.uniform(shape=1).wait_to_read()
    before, net = memcap.live(), initialised(Margin())
    trainer = autofit.Trainer(net, "sgd", memory_limit=limit) if limit else None
    nd.waitall()
    memcap.reset_peak()
    with autograd.record():
        loss = _with_a_margin(net, 0)
    loss.backward()
    nd.waitall()
    return memcap.peak() - before, {"gradient": nets.gradient(net)}, trainer and str(trainer.plan)


def test_on_a_cpu_the_table_stays_and_is_cut():
    (plain_peak, want, _), (peak, got, plan) = (isolated(on_a_cpu, limit) for limit in (None, 85 * MIB))
    assert_alike(got, want)
    assert peak <= 85 * MIB < plain_peak / 1.5 and "by its columns" in plan and "host" not in plan


def predicting_on_a_cpu(limit):
    mx.random.seed(1)
    nd.random.uniform(shape=1).wait_to_read()
    before, fitting = memcap.live(), limit and autofit.enable(memory_limit=limit)
    net = initialised(nets.stack(*(nn.Dense(1024, "tanh", in_units=1024) for _ in range(12))))
    nd.waitall()
    memcap.reset_peak()
    scores = net(nets.numbers(2, 1024)).asnumpy()
    peak = memcap.peak() - before
    if fitting:
        fitting.close()
    nets.backward(net, nets.numbers(2, 1024), nets.labels(9, 2))
    return peak, {"scores": scores, "gradient": nets.gradient(net)}


def test_on_a_cpu_prediction_holds_no_gradient_buffers():
    (plain_peak, want), (peak, got) = (isolated(predicting_on_a_cpu, limit) for limit in (None, 64 * MIB))
    assert_alike(got, want, 1e-6)
    assert peak <= 64 * MIB < 96 * MIB <= plain_peak


def with_a_sparse_gradient(device, optimizer):
    with device:
        net = initialised(nets.stack(nn.Embedding(WORDS, EMBEDDING, sparse_grad=True), nn.Dense(7, flatten=False)))
        net.hybridize()
        trainer, table = (
            gluon.Trainer(
                net.collect_params(), optimizer, {"wd": 0.1, **({"momentum": 0.9} if optimizer == "sgd" else {})}
            ),
            net[0].weight,
        )
        before = sample(table.data())
        for step in range(2):
            nets.backward(net, some_words(6, 5, seed=step), nets.labels(7, 6, 5))
            trainer.step(1)
        assert table.grad().stype == "row_sparse" and table.grad().context == device
        return {"moved": sample(table.data()) - before}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_sparse_gradient_updates_its_rows_on_the_host(optimizer):
    """The card's stand-in has no values for sparse operators, so the judge is the CPU."""
    got, _ = fitted(with_a_sparse_gradient, mx.gpu(), optimizer)
    assert_alike(got, plainly(with_a_sparse_gradient, mx.cpu(), optimizer), 1e-3)


def reloading(folder):
    net = initialised(Words())
    net.save_parameters(f"{folder}/weights")
    net.load_parameters(f"{folder}/weights", mx.gpu())
    results = train(net, of_words)
    average = 0.5 * net.embed.weight.data() + 1
    net.load_parameters(f"{folder}/weights", mx.gpu())
    return {**results, "average": sample(average), "again": train(net, of_words)["moved"]}


def test_a_card_that_holds_a_table_and_its_gradient_but_no_copy(tmp_path):
    judge(reloading, tmp_path, room=78 * MIB)
