"""Interfaces x models x losses x modes x strategies, against plain Gluon."""

import itertools

import numpy as np
import pytest
from mxnet import autograd

from tests.support import differential, losses, models, numpy_losses, numpy_models
from tests.support.differential import PART, ROWS, STRATEGIES
from tests.support.nets import MODES
from tests.support.sampling import ALL_WAYS

PARTS = -(-ROWS // PART)


MODELS = [
    "mlp",
    "frozen_batchnorm",
    "live_batchnorm",
    "word_model",
    "batch_major_transformer",
    "time_major_transformer",
    "unrolled_cell",
    "two_towers",
]
SUMS_OVER_ROWS = ["per_row", "mean", "mean_over_valid", "label_smoothing"]
LOSSES = [*SUMS_OVER_ROWS, "top_k", "count_from_the_output", "mixup", "softmax_output", "centred"]
INTERFACES = {"nd": (models, losses), "np": (numpy_models, numpy_losses)}


def script_of(interface, model, loss, looks=True):
    model_of, loss_of = map(getattr, INTERFACES[interface], (model, loss))

    def step(s):
        with autograd.record():
            out, y = model_of(s)
            loss = loss_of(out, y)
        s.step(loss)
        s.see(*[loss, out] * looks)

    return differential.in_numpy_style(step) if interface == "np" else step


def cells():
    """Each model with each loss, in a mode and a strategy that take turns. AUTOFIT_TEST_ALL_WAYS asks for all."""
    for (row, model), (column, loss) in itertools.product(enumerate(MODELS), enumerate(LOSSES)):
        ways = list(itertools.product(MODES, STRATEGIES))
        for way in ways if ALL_WAYS else [ways[(row * 2 + column * 5) % len(ways)]]:
            yield pytest.param(model, loss, *way, id="-".join([model, loss, *way]))


@pytest.mark.parametrize(("model", "loss", "mode", "strategy"), cells())
@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.filterwarnings("ignore:To keep BatchNorm exact with this micro_batch")
def test_the_result_is_plain_gluons(interface, model, loss, mode, strategy):
    differential.compare(script_of(interface, model, loss), mode, strategy, steps=2)


def ran_in_one_step(interface, model, loss, mode):
    step = script_of(interface, model, loss, looks=False)
    return differential.fitted(step, mode, STRATEGIES["split"], steps=1).ran


@pytest.mark.parametrize("loss", SUMS_OVER_ROWS)
@pytest.mark.parametrize(("model", "first"), [("word_model", "RNN"), ("frozen_batchnorm", "Convolution")])
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_sum_over_rows_takes_one_forward_pass_for_each_part(interface, model, first, loss):
    ran = ran_in_one_step(interface, model, loss, "hybrid")
    shapes = [shapes for name, shapes in ran if name == first]
    assert sum(each[1] == shapes[0][1] for each in shapes) == PARTS
    assert [name for name, _ in ran].count("log_softmax") == PARTS


@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
@pytest.mark.parametrize("model", ["batch_major_transformer", "time_major_transformer", "word_model"])
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_language_model_splits_from_its_embedding_to_its_loss(interface, model, mode):
    ran = ran_in_one_step(interface, model, "per_row", mode)
    names = [name for name, _ in ran]
    assert names.count("Embedding") == names.count("pick") == PARTS
    # No size but the batch's has the factor 7.
    whole = [(name, shape) for name, shapes in ran for shape in shapes if any(size % 7 == 0 for size in shape)]
    assert all(np.prod(shape) <= ROWS * models.TIME or name == "BlockGrad" for name, shape in whole), whole
