"""The loop of MXNet's word language model: time-major words, carried state, and logits folded as (T·B, V)."""

import contextlib

import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit
from tests.support import nets, ran

VOCABULARY, WIDTH, ROWS = 50, 12, 7


class WordModel(gluon.HybridBlock):
    def __init__(self, layer, tied=False, dropout=0.0, vocabulary=VOCABULARY):
        super().__init__()
        with self.name_scope():
            self.drop = nn.Dropout(dropout)
            self.embedding = nn.Embedding(vocabulary, WIDTH)
            self.rnn = layer(WIDTH, 2, dropout=dropout, input_size=WIDTH)
            self.decoder = nn.Dense(vocabulary, in_units=WIDTH, params=self.embedding.params if tied else None)

    def hybrid_forward(self, F, words, state):
        output, state = self.rnn(self.drop(self.embedding(words)), state)
        return self.decoder(self.drop(output).reshape((-1, WIDTH))), state


def batches(steps, rows, count=3, vocabulary=VOCABULARY):
    words = nets.labels(vocabulary, count * steps + 1, rows)
    return [(words[at : at + steps], words[at + 1 : at + steps + 1]) for at in range(0, count * steps, steps)]


def unchanged(model, trainer, words, targets, state):
    with autograd.record():
        logits, state = model(words, state)
        loss = nets.cross_entropy(logits, targets.reshape((-1, 1))) / words.size
        loss.backward()
    return loss, state


def with_forward_backward(model, trainer, words, targets, state):
    tokens = words.size

    def step_loss(words, targets, state):
        logits, state = model(words, state)
        return nets.cross_entropy(logits, targets.reshape((-1, 1))) / tokens, state

    return trainer.forward_backward(step_loss, words, targets, state)


def train_and_evaluate(model, trainer, loop, data):
    """All that the script can see: each step's losses, state and gradient, then the evaluation's logits."""
    seen, rows = [], data[0][0].shape[1]
    state = model.rnn.begin_state(rows)
    for words, targets in data:
        loss, state = loop(model, trainer, words, targets, [each.detach() for each in state])
        seen += [loss.asnumpy(), *(each.asnumpy() for each in state), nets.gradient(model)]
        assert gluon.utils.clip_global_norm([param.grad() for param in nets.trained(model)], 0.01) > 0.01
        trainer.step(1)
    state = model.rnn.begin_state(rows)
    for words, _ in data:
        logits, state = model(words, state)
        seen.append(logits.asnumpy())
    return [*seen, nets.weights(model)]


@contextlib.contextmanager
def compared_with_gluon(build, mode, loop, data, **options):
    plain, model = nets.ready(build, mode), nets.ready(build, mode)
    sgd = "sgd", {"learning_rate": 20}
    want = train_and_evaluate(plain, gluon.Trainer(plain.collect_params(), *sgd), unchanged, data)
    with autofit.Trainer(model, *sgd, **options) as trainer:
        for got, expected in zip(train_and_evaluate(model, trainer, loop, data), want):
            assert got.shape == expected.shape and nets.error(got, expected) < 1e-4
        yield model, trainer


@pytest.mark.parametrize("loop", [unchanged, with_forward_backward])
@pytest.mark.parametrize(
    "layer, tied, mode, steps, rows, micro_batch",
    [
        (rnn.LSTM, False, "imperative", 5, ROWS, 1),
        (rnn.LSTM, True, "hybrid", 5, ROWS, 3),
        (rnn.GRU, False, "static", 5, ROWS, 3),
        (rnn.GRU, True, "imperative", 5, ROWS, 1),
        pytest.param(rnn.LSTM, True, "imperative", ROWS, ROWS, 3, id="as-many-steps-as-rows"),
        pytest.param(rnn.GRU, False, "hybrid", 2, 2, 1, id="as-many-steps-and-layers-as-rows"),
        pytest.param(rnn.LSTM, False, "hybrid", WIDTH, WIDTH, 5, id="as-many-steps-and-units-as-rows"),
    ],
)
def test_the_loop_sees_what_it_sees_in_gluon(loop, layer, tied, mode, steps, rows, micro_batch):
    data = batches(steps, rows)
    with compared_with_gluon(lambda: WordModel(layer, tied), mode, loop, data, micro_batch=micro_batch) as (_, trainer):
        assert (trainer.plan.batch, trainer.plan.micro_batch) == (rows, micro_batch)


@pytest.mark.parametrize("loop", [unchanged, with_forward_backward])
def test_the_exported_model_is_the_trained_one(loop, tmp_path):
    data, prefix = batches(5, ROWS, count=1), str(tmp_path / "model")
    with compared_with_gluon(lambda: WordModel(rnn.LSTM, True), "hybrid", loop, data, micro_batch=3) as (model, _):
        words, state = data[0][0], model.rnn.begin_state(ROWS)
        model.export(prefix)
        want = model(words, state)[0].asnumpy()
    names = ["data0", "data1", "data2"]
    exported = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", names, f"{prefix}-0000.params")
    assert nets.error(exported(words, *state)[0].asnumpy(), want) < 1e-5


def test_backward_sees_the_dropout_that_forward_used():
    """The decoder is linear, so its weights times their gradient give back the logits that the loss has seen."""
    model = nets.ready(lambda: WordModel(rnn.LSTM, dropout=0.5), "hybrid")
    with autofit.Trainer(model, "sgd", micro_batch=3), autograd.record():
        logits, _ = model(batches(5, ROWS)[0][0], model.rnn.begin_state(ROWS))
        (logits**2 / 2).backward()
    weight = model.decoder.weight
    assert np.isclose(nd.sum(weight.data() * weight.grad()).asscalar(), nd.sum(logits**2).asscalar(), rtol=1e-4)


@pytest.mark.parametrize("loop", [unchanged, with_forward_backward])
def test_logits_that_would_break_the_budget_never_exist_whole(loop):
    data = batches(20, 32, count=1, vocabulary=8000)

    def build():
        return WordModel(rnn.LSTM, vocabulary=8000)

    model = nets.ready(build)
    with autofit.Trainer(model, "sgd", memory_limit="32MiB") as trainer, ran.shapes() as seen:
        loop(model, trainer, *data[0], model.rnn.begin_state(32))
    plain = nets.ready(build)
    unchanged(plain, None, *data[0], plain.rnn.begin_state(32))
    assert trainer.plan.micro_batch < 32 and nets.error(nets.gradient(model), nets.gradient(plain)) < 1e-4
    assert 0 < max(ran.rows(seen, "FullyConnected")) < 20 * 32
