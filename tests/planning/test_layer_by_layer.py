"""BatchNorm as sums over parts equals plain Gluon's on the whole batch: gradient, running statistics and loss."""

import itertools
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

import autofit
from tests.support import nets, ran
from tests.support.card import on_card
from tests.support.isolation import isolated
from tests.support.nets import stack

ROWS, CLASSES, STEPS = 23, 4, 2  # a prime, so that the parts are unequal


class FixedGamma(nn.BatchNorm):
    """As a symbol from another framework has it: gamma is trainable, and the operator ignores it."""

    def __init__(self):
        super().__init__()
        self._kwargs["fix_gamma"] = True


def chain(layer, norm, pool):
    return stack(
        *(each for _ in range(2) for each in (layer(), norm(), nn.Activation("tanh"))), pool, nn.Dense(CLASSES)
    )


def conv2d(norm=nn.BatchNorm):
    return chain(lambda: nn.Conv2D(16, 1), norm, nn.GlobalAvgPool2D())


def on_axis(axis):
    """With dense layers, since MXNet's own BatchNorm fails on other shapes than NCHW after MKLDNN's convolution."""
    pool = nn.HybridLambda(lambda F, x: F.mean(x.reshape((0, -1, 32)), axis=1))
    return chain(lambda: nn.Dense(32, flatten=False), lambda: nn.BatchNorm(axis), pool)


def after_dense():
    wide = (each for _ in range(3) for each in (nn.Dense(48), nn.BatchNorm(), nn.Activation("tanh")))
    return stack(*wide, nn.Dense(CLASSES))


def smooth(net):
    """Where rounding takes a value across a ReLU's kink, the gradient jumps, and hides any smaller fault."""
    net.apply(lambda block: isinstance(block, nn.Activation) and setattr(block, "_act_type", "tanh"))
    return net


def residual():
    blocks = vision.BottleneckV1(16, 1, downsample=True), vision.BottleneckV1(16, 1)
    return smooth(stack(nn.Conv2D(8, 1), *blocks, nn.GlobalAvgPool2D(), nn.Dense(CLASSES)))


def densely_connected():
    block = vision.densenet._make_dense_block(2, 1, 8, 0, 1)
    return smooth(stack(nn.Conv2D(8, 1), block, nn.BatchNorm(), nn.GlobalAvgPool2D(), nn.Dense(CLASSES)))


def with_one_norm():
    norm = nn.BatchNorm()
    return conv2d(lambda: norm)


def adding_up():
    net = conv2d()
    net.collect_params(".*(weight|bias|gamma|beta)").setattr("grad_req", "add")
    return net


IMAGES = (ROWS, 3, 48, 48)
CASES = {
    "NCHW": (conv2d, IMAGES),
    "NCW": (lambda: on_axis(1), (ROWS, 1000, 3)),
    "NCDHW": (lambda: on_axis(1), (ROWS, 10, 10, 10, 3)),
    "NHWC, by a negative axis": (lambda: on_axis(-1), (ROWS, 32, 32, 3)),
    "a middle axis": (lambda: on_axis(2), (ROWS, 32, 32, 3)),
    "its own settings": (lambda: conv2d(lambda: nn.BatchNorm(1, 0.5, 0.1, center=False, scale=False)), IMAGES),
    "fix_gamma": (lambda: conv2d(FixedGamma), IMAGES),
    "after a dense layer": (after_dense, (20_011, 3)),
    "residual": (residual, IMAGES),
    "densely connected": (densely_connected, IMAGES),
    "one norm in two places": (with_one_norm, IMAGES),
    "gradients that add up over batches": (adding_up, IMAGES),
}


def train(build, shape, limit=None, dtype="float32", mode="hybrid"):
    """Each row has a level of its own, so that no part's statistics are near the batch's."""
    mx.random.seed(0)
    net = build()
    net.initialize(mx.init.Xavier())
    levels = nd.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) / shape[0]
    x, y = nets.numbers(*shape) + 3 * levels, nets.labels(CLASSES, shape[0])
    net(x[:2])
    for param in net.collect_params(".*(gamma|beta)").values():
        param.set_data(param.data() + 0.2 * nets.numbers(*param.shape))
    net.cast(dtype)
    x = x.astype(dtype)
    statistics = net.collect_params(".*running").values()
    before = np.concatenate([param.data().asnumpy() for param in statistics])
    settings = "sgd", {"learning_rate": 0.01}
    if limit is None:
        trainer = gluon.Trainer(nets.in_mode(net, mode).collect_params(), *settings)
    else:
        trainer = autofit.Trainer(nets.in_mode(net, mode), *settings, memory_limit=limit, remember=False)
    with ran.shapes() as seen, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "To keep BatchNorm exact")
        for _ in range(STEPS):
            with autograd.record():
                loss = nets.cross_entropy(net(x).astype("float32"), y)
            loss.backward()
            trainer.step(shape[0])
    nd.waitall()  # a static graph does not tell the engine that backward writes the statistics
    moved = np.concatenate([param.data().asnumpy() for param in statistics]) - before
    results = {"gradient": nets.gradient(net).astype(float), "statistics": moved, "loss": loss.asnumpy()}
    if limit is not None:
        assert "layer by layer" in trainer.plan.reason and trainer.plan.is_exact and trainer.plan.recompute
        assert max(ran.rows(seen, "BatchNorm") | ran.rows(seen, "_moments")) < shape[0]
        trainer.close()
    return results


def errors(build, shape, limit, dtype="float32", mode="hybrid"):
    """From float64, since plain Gluon's float32 sums over a whole batch are often further off than those of parts."""
    want = train(build, shape, dtype="float64" if dtype == "float32" else dtype, mode="imperative")
    got = train(build, shape, limit, dtype, mode)
    return {name: nets.error(got[name], want[name]) for name in want}


@pytest.mark.parametrize("name, mode", zip(CASES, itertools.cycle(nets.MODES[::-1])))
def test_it_equals_plain_gluon(name, mode):
    found = isolated(errors_on_the_cpu, name, mode)
    assert all(each < 1e-4 for each in found.values()), found


def errors_on_the_cpu(name, mode):
    return errors(*CASES[name], "14MiB", mode=mode)


def errors_on_the_card(name, dtype):
    build, (rows, *rest) = CASES[name]
    with mx.gpu():
        return errors(build, (2 * rows + 1, *rest), "18MiB", dtype)


@pytest.mark.parametrize(
    "name, dtype", [("residual", "float32"), ("NCHW", "float16"), ("one norm in two places", "float32")]
)
def test_on_the_simulated_card_where_cudnn_keeps_the_statistics(name, dtype):
    found = on_card(errors_on_the_card, name, dtype)
    assert all(each < {"float32": 1e-4, "float16": 5e-3}[dtype] for each in found.values()), found


def fixed_gammas(limit):
    with mx.gpu():
        net = conv2d(FixedGamma)
        train(lambda: net, (2 * ROWS + 1, *IMAGES[1:]), limit)
        return np.concatenate([param.data().asnumpy() for param in net.collect_params(".*_gamma$").values()])


def test_a_card_sets_a_fixed_gamma_to_one_as_in_plain_gluon():
    assert on_card(fixed_gammas, "18MiB").tolist() == on_card(fixed_gammas, None).tolist()
