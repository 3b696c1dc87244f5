"""What a second forward pass must not disturb: dropout's masks, random streams and running statistics."""

import contextlib
import os

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit

from ..support import ran
from ..support.card import on_card
from ..support.isolation import isolated
from ..support.nets import MODES, backward, error, gradient, labels, numbers, ready, small_mlp, stack

modes = pytest.mark.parametrize("mode", MODES)
ways = pytest.mark.parametrize("options", [{"micro_batch": 3}, {"recompute": True}], ids=["split", "recomputed"])


def masked():
    return stack(nn.Dense(200, in_units=2), nn.Dropout(0.5), *(nn.Activation("relu") for _ in range(12)))


def masks(net):
    """The masks that forward used, and the count of kept units that backward saw."""
    with autograd.record():
        out = net(nd.zeros((9, 2)))
    out.backward()
    return out.asnumpy() > 0, net[0].bias.grad().asnumpy() / 2


def with_dropout(mode, **options):
    net = ready(masked, mode)
    net[0].bias.set_data(nd.ones(200))
    return net, autofit.Trainer(net, "sgd", **options)


@modes
@ways
def test_backward_sees_forwards_masks_which_differ_between_parts_and_steps(mode, options):
    net, trainer = with_dropout(mode, **options)
    steps = [masks(net) for _ in range(3)]
    assert trainer.plan.recompute or trainer.plan.micro_batch == 3
    assert all(np.array_equal(mask.sum(axis=0), seen) for mask, seen in steps)
    assert len({row.tobytes() for mask, _ in steps for row in mask}) == 27


def test_the_users_seed_repeats_a_run_and_their_stream_moves_on():
    def run(seed):
        net, trainer = with_dropout("hybrid", micro_batch=3)
        mx.random.seed(seed)
        with trainer:
            return [(masks(net)[0].tobytes(), nd.random.uniform().asscalar()) for _ in range(3)]

    assert run(1) == run(1)
    assert len({value for step in run(1) + run(2) for value in step}) == 12


def test_a_net_without_randomness_leaves_the_users_streams_alone():
    def draws(**options):
        net = ready(small_mlp, "hybrid", numbers(7, 6))
        np.random.seed(0)
        with autofit.Trainer(net, "sgd", **options) if options else contextlib.nullcontext():
            backward(net, numbers(7, 6), labels(4, 7))
        return nd.random.uniform().asscalar(), nd.random.shuffle(nd.arange(50)).asnumpy().tolist(), np.random.rand()

    assert draws(micro_batch=2) == draws()


class Noisy(gluon.Block):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(4)

    def forward(self, x):
        return self.dense(x * nd.array(np.random.rand(*x.shape)))


def test_numpys_random_numbers_are_drawn_once():
    def run(net):
        np.random.seed(0)
        backward(net, numbers(7, 6), labels(4, 7))
        return np.append(gradient(net), np.random.rand())

    want, net = run(ready(Noisy, "imperative", numbers(7, 6))), ready(Noisy, "imperative", numbers(7, 6))
    with autofit.Trainer(net, "sgd", micro_batch=2), ran.shapes() as seen:
        assert error(run(net), want) < 1e-6
    assert ran.rows(seen, "FullyConnected") == {2, 1}


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (small_mlp, (7, 6)),
        (lambda: nn.Dense(13 * 20_000), (7, 6)),
        (lambda: nn.Dense(1), (1_200_000, 6)),
        (lambda: nn.Conv2D(64, 1), (7, 2, 72, 72)),
    ],
    ids=["small", "wide", "long", "images"],
)
def test_one_input_row_changed_before_backward_counts_as_in_plain_gluon(build, shape):
    def run(net):
        x = numbers(*shape)
        with autograd.record():
            out = net(x)
        x[1] = 1
        out.backward()
        return gradient(net)

    want, net = run(ready(build)), ready(build)
    with autofit.Trainer(net, "sgd", micro_batch=shape[0] // 3) as trainer:
        assert error(run(net), want) < 1e-4
    assert trainer.plan.micro_batch == shape[0] // 3


def masks_on_the_card(mode, options):
    with mx.gpu():
        net, trainer = with_dropout(mode, **options)
        with trainer:
            return [masks(net) for _ in range(2)], trainer.plan


@modes
@ways
def test_backward_sees_forwards_masks_with_cudnn_too(mode, options):
    steps, plan = on_card(masks_on_the_card, mode, options)
    assert plan.recompute or plan.micro_batch == 3
    assert all(np.array_equal(mask.sum(axis=0), seen) for mask, seen in steps)
    assert len({row.tobytes() for mask, _ in steps for row in mask}) == 18


def fused_rnn_on_the_card(is_coupled):
    """The output layer is linear, so its weights times their gradient give back what the loss has seen."""
    with mx.gpu():
        net = ready(lambda: stack(rnn.LSTM(4, 2, dropout=0.5, layout="NTC"), nn.Dense(3, use_bias=False)))
        with autofit.Trainer(net, "sgd", micro_batch=2), ran.shapes() as seen:
            with autograd.record():
                out = net(numbers(6, 3, 2))
                loss = ((out - out.mean(axis=0) if is_coupled else out) ** 2).sum()
                half = loss / 2
            half.backward()
            seen_by_backward = nd.sum(net[1].weight.data() * net[1].weight.grad()).asscalar()
            return loss.asscalar(), seen_by_backward, [shapes[0][1] for name, shapes in seen if name == "RNN"]


@pytest.mark.parametrize("is_coupled", [False, True])
def test_cudnns_rnn_with_dropout_runs_each_row_once(is_coupled):
    loss, seen_by_backward, rows = on_card(fused_rnn_on_the_card, is_coupled)
    assert np.isclose(loss, seen_by_backward, rtol=1e-4) and sum(rows) == 6


IMAGES, CLASSES = numbers(7, 3, 5, 5) * 2 + 1, labels(4, 7)


def normalised():
    return stack(
        nn.Conv2D(4, 3, in_channels=3), nn.BatchNorm(in_channels=4), nn.Activation("relu"), nn.Dense(4, in_units=36)
    )


def hidden_in_a_symbol():
    data = mx.sym.var("data")
    convolved = mx.sym.Convolution(data, kernel=(3, 3), num_filter=4, name="conv", no_bias=True)
    normed = mx.sym.BatchNorm(convolved, name="norm")
    net = gluon.SymbolBlock(mx.sym.FullyConnected(normed, num_hidden=4, name="out", no_bias=True), data)
    for param in net.collect_params("norm").values():
        param.init = "ones"
    return net


def statistics(net):
    return np.concatenate([param.data().asnumpy() for param in net.collect_params(".*(running|moving)").values()])


@pytest.mark.parametrize("form", ["unchanged", "forward_backward"])
@pytest.mark.parametrize("build, mode", [*((normalised, mode) for mode in MODES), (hidden_in_a_symbol, "hybrid")])
def test_split_batchnorms_statistics_move_as_the_whole_batchs(build, mode, form):
    net, plain = ready(build, mode, IMAGES), ready(build, mode, IMAGES)
    with autofit.Trainer(net, "sgd", micro_batch=3, batchnorm="per_micro_batch") as trainer:
        for x in (IMAGES, IMAGES * 3):
            backward(net, x, CLASSES) if form == "unchanged" else trainer.forward_backward(lambda x: net(x) ** 2, x)
            backward(plain, x, CLASSES)
    assert error(statistics(net), statistics(plain)) < 1e-5


def test_per_micro_batch_is_silent_and_equals_accumulation_by_hand():
    net, plain = ready(normalised), ready(normalised)
    with autofit.Trainer(net, "sgd", micro_batch=4, batchnorm="per_micro_batch"):
        backward(net, IMAGES, CLASSES)
    plain.collect_params(".*(weight|bias|gamma|beta)").setattr("grad_req", "add")
    backward(plain, IMAGES[:4], CLASSES[:4]), backward(plain, IMAGES[4:], CLASSES[4:])
    assert error(gradient(net), gradient(plain)) < 1e-5


@pytest.mark.filterwarnings("ignore:To keep BatchNorm exact with this micro_batch")
@pytest.mark.parametrize("options", [{}, {"batchnorm": "exact"}, {"recompute": True}, {"recompute": False}], ids=str)
@pytest.mark.parametrize("build, mode", [*((normalised, mode) for mode in MODES), (hidden_in_a_symbol, "hybrid")])
def test_live_batchnorm_stays_exact_with_a_fixed_micro_batch(build, mode, options):
    net, plain = ready(build, mode, IMAGES), ready(build, mode, IMAGES)
    backward(plain, IMAGES, CLASSES)
    with autofit.Trainer(net, "sgd", micro_batch=3, **options) as trainer, ran.shapes() as seen:
        backward(net, IMAGES, CLASSES)
    assert error(gradient(net), gradient(plain)) < 1e-4 and error(statistics(net), statistics(plain)) < 1e-5
    assert trainer.plan.micro_batch == max(ran.rows(seen, "Convolution")) == 3
    assert ("layer by layer" in trainer.plan.reason) == options.get("recompute", True)


def test_recording_in_predict_mode_is_no_live_batchnorm():
    def run(net):
        with autograd.record(train_mode=False):
            out = net(IMAGES) ** 2
        out.backward(train_mode=False)
        return np.concatenate([gradient(net), statistics(net)])

    net = ready(normalised)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        assert error(run(net), run(ready(normalised))) < 1e-5


def with_a_gpus_generators():
    os.environ["MXNET_CPU_PARALLEL_RAND_COPY"] = "4"  # taken in turn, and static_shape keeps the one that it got
    net = ready(lambda: stack(*(layer for _ in range(3) for layer in (nn.Dense(16), nn.Dropout(0.5)))), "static")
    with autofit.Trainer(net, "sgd", micro_batch=3):
        for _ in range(3):
            backward(net, numbers(8, 16), labels(16, 8))
    return gradient(net).any()


def test_dropout_is_replayed_under_static_shape_with_several_generators():
    assert isolated(with_a_gpus_generators)
