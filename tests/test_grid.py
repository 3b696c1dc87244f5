"""Models x losses x modes x strategies, against plain Gluon."""

import itertools
import os

import numpy as np
import pytest
from mxnet import autograd, gluon, nd

from tests.support import differential, models
from tests.support.differential import PART, ROWS, STRATEGIES
from tests.support.nets import MODES, cross_entropy

PARTS = -(-ROWS // PART)


def per_row(out, y):
    return cross_entropy(out, y) * (ROWS / len(y))


def mean(out, y):
    return cross_entropy(out, y).mean() * ROWS


def top_k(out, y):
    loss = per_row(out, y)
    return loss * nd.topk(loss.detach(), k=len(y) // 3, ret_typ="mask")


def mean_over_valid(out, y):
    valid = y != 1
    return (cross_entropy(out, y) * valid).sum() / valid.sum() * ROWS


def count_from_the_output(out, y):
    return cross_entropy(out, y).sum() / nd.maximum((out > 0).sum() / out.shape[1], 1) * 4


def mixup(out, y):
    share, order = np.random.beta(2, 2), nd.array(np.random.permutation(len(y)))
    return share * per_row(out, y) + (1 - share) * per_row(out * 0.5 + out.take(order) * 0.5, y[::-1])


def label_smoothing(out, y):
    smooth = y.one_hot(out.shape[1], on_value=0.9, off_value=0.1 / out.shape[1])
    return gluon.loss.SoftmaxCELoss(sparse_label=False)(out, smooth) * (ROWS / len(y))


def softmax_output(out, y):
    return nd.SoftmaxOutput(out, y, grad_scale=ROWS, use_ignore=True, ignore_label=1, normalization="valid")


def centred(out, y):
    return per_row(out - out.mean(axis=0, keepdims=True), y)


MODELS = [
    models.mlp,
    models.frozen_batchnorm,
    models.live_batchnorm,
    models.word_model,
    models.batch_major_transformer,
    models.time_major_transformer,
    models.unrolled_cell,
    models.two_towers,
]
LOSSES = [per_row, mean, top_k, mean_over_valid, count_from_the_output, mixup, label_smoothing, softmax_output, centred]


def script_of(model, loss_of):
    def step(s):
        with autograd.record():
            out, y = model(s)
            loss = loss_of(out, y)
        s.step(loss)
        s.see(loss, out)

    return step


def cells():
    """Each model with each loss, in a mode and a strategy that take turns. AUTOFIT_TEST_ALL_WAYS asks for all."""
    for (row, model), (column, loss) in itertools.product(enumerate(MODELS), enumerate(LOSSES)):
        ways = list(itertools.product(MODES, STRATEGIES))
        for way in ways if os.environ.get("AUTOFIT_TEST_ALL_WAYS") else [ways[(row * 2 + column * 5) % len(ways)]]:
            yield pytest.param(model, loss, *way, id="-".join([model.__name__, loss.__name__, *way]))


@pytest.mark.parametrize(("model", "loss", "mode", "strategy"), cells())
@pytest.mark.filterwarnings("ignore:To keep BatchNorm exact with this micro_batch")
def test_the_result_is_plain_gluons(model, loss, mode, strategy):
    differential.compare(script_of(model, loss), mode, strategy, steps=2)


def ran_in_one_step(model, loss_of, mode):
    def step(s):
        with autograd.record():
            loss = loss_of(*model(s))
        s.step(loss)

    return differential.fitted(step, mode, STRATEGIES["split"], steps=1).ran


@pytest.mark.parametrize("loss", [per_row, mean, mean_over_valid, label_smoothing])
@pytest.mark.parametrize(("model", "first"), [(models.word_model, "RNN"), (models.frozen_batchnorm, "Convolution")])
def test_a_sum_over_rows_takes_one_forward_pass_for_each_part(model, first, loss):
    ran = ran_in_one_step(model, loss, "hybrid")
    shapes = [shapes for name, shapes in ran if name == first]
    assert sum(each[1] == shapes[0][1] for each in shapes) == PARTS
    assert [name for name, _ in ran].count("log_softmax") == PARTS


@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
@pytest.mark.parametrize("model", [models.batch_major_transformer, models.time_major_transformer, models.word_model])
def test_a_language_model_splits_from_its_embedding_to_its_loss(model, mode):
    ran = ran_in_one_step(model, per_row, mode)
    names = [name for name, _ in ran]
    assert names.count("Embedding") == names.count("pick") == PARTS
    # No size but the batch's has the factor 7.
    whole = [(name, shape) for name, shapes in ran for shape in shapes if any(size % 7 == 0 for size in shape)]
    assert all(np.prod(shape) <= ROWS * models.TIME or name == "BlockGrad" for name, shape in whole), whole
