"""SyncBatchNorm on several simulated cards equals plain Gluon's, under every strategy and in every kind of loop."""

import concurrent.futures
import threading
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import autofit
from tests.support import card, nets, ran
from tests.support.isolation import isolated

SGD = "sgd", {"learning_rate": 0.1}
STEPS, ROWS, WIDTH = 2, 8, 16  # rows on each device


class Residual(nn.HybridBlock):
    def __init__(self, devices):
        super().__init__()
        self.body, self.shortcut = layers(devices, scale=False), layers(devices)

    def hybrid_forward(self, F, x):
        return F.tanh(self.body(x) + self.shortcut(x))


def layers(devices, **options):
    norm = gluon.contrib.nn.SyncBatchNorm(WIDTH, num_devices=devices, **options)
    return nets.stack(nn.Conv2D(WIDTH, 1, use_bias=False), norm, nn.Activation("tanh"))


def forward(net, x, y):
    with autograd.record():
        out = net(x)
        return nets.cross_entropy(out, y), out


def one_backward(net, shares):
    results = [forward(net, *share) for share in shares]
    autograd.backward([loss for loss, _ in results])
    return results


def reading_first(net, shares):
    results = [forward(net, *share) for share in shares]
    assert np.isfinite(results[0][0].asnumpy()).all()
    for loss, _ in results:
        loss.backward()
    return results


def in_turn(net, shares):
    results = []
    for share in shares:
        results.append(forward(net, *share))
        results[-1][0].backward()
    return results


def in_threads(net, shares):
    together = threading.Barrier(len(shares))

    def work(share):
        together.wait()
        result = forward(net, *share)
        result[0].backward()
        result[0].asnumpy()
        return result

    with concurrent.futures.ThreadPoolExecutor(len(shares)) as threads:
        return list(threads.map(work, shares))


def train(devices, loop, mode, options, extra_rows=0):
    """Shapes are deferred, except where threads would race to fill them in. Each row has a level of its own."""
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    mx.random.seed(0)
    count, rows = len(devices), len(devices) * ROWS + extra_rows
    net = nets.stack(layers(count), *(Residual(count) for _ in range(3)), nn.GlobalAvgPool2D(), nn.Dense(4))
    net.initialize(mx.init.Xavier(), ctx=devices)
    x = nets.numbers(rows, 3, 64, 64) + mx.nd.arange(rows).reshape(-1, 1, 1, 1) / rows
    nets.in_mode(net, mode)
    if loop is in_threads:
        net(x[:1].as_in_context(devices[0]))
    trainer = gluon.Trainer(net.collect_params(), *SGD) if options is None else autofit.Trainer(net, *SGD, **options)
    shares = list(zip(*(gluon.utils.split_and_load(each, devices, 0, False) for each in (x, nets.labels(4, rows)))))
    with ran.shapes() as seen:
        for _ in range(STEPS):
            results = loop(net, shares)
            trainer.step(rows)
    mx.nd.waitall()

    def everywhere(arrays):
        return np.concatenate([array.asnumpy().ravel() for array in arrays])

    found = {
        "gradient": everywhere(each for param in nets.trained(net) for each in param.list_grad()),
        "means": everywhere(each for param in net.collect_params(".*mean").values() for each in param.list_data()),
        "variances": everywhere(e - 1 for param in net.collect_params(".*var").values() for e in param.list_data()),
        "outputs": everywhere(each for result in results for each in result),
    }
    return found, getattr(trainer, "plan", None), ran.rows(seen, "Convolution")


def on_cards(count, *args):
    found = train([mx.gpu(at) for at in range(count)], *args)
    return *found, max(card.read(at).peak for at in range(count)) - (326 << 20)


def compared(count, loop, mode, options, extra_rows=0):
    settings = {"cards": count, "seconds": 100, "env": {"MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}}
    want, *_ = card.on_card(on_cards, count, one_backward, "imperative", None, extra_rows, **settings)
    got, *rest = card.on_card(on_cards, count, loop, mode, options, extra_rows, **settings)
    errors = {name: nets.error(got[name], want[name]) for name in want}
    assert all(each < 1e-3 for each in errors.values()), errors
    return rest


@pytest.mark.parametrize("loop, mode", [(one_backward, "imperative"), (in_turn, "hybrid"), (in_threads, "imperative")])
@pytest.mark.sampled(2)
def test_a_step_that_fits_runs_as_written(loop, mode):
    plan, *_ = compared(2, loop, mode, {})
    assert plan.reason == "the whole batch fits"


@pytest.mark.parametrize(
    "cards, loop, mode, extra_rows",
    [
        (2, one_backward, "static", 0),
        (2, reading_first, "imperative", 1),
        (2, in_turn, "hybrid", 0),
        (2, in_threads, "imperative", 0),
        (4, one_backward, "hybrid", 3),
    ],
)
@pytest.mark.sampled(2)
def test_micro_batches_are_exact(cards, loop, mode, extra_rows):
    plan, rows, _ = compared(cards, loop, mode, {"micro_batch": 3}, extra_rows)
    assert plan.is_exact and max(rows) == 3


@pytest.mark.parametrize(
    "options, strategy",
    [
        ({"recompute": True}, "recomputed"),
        ({"memory_limit": 52 << 20, "recompute": False}, "parts"),
        ({"memory_limit": 26 << 20}, "offloaded"),
    ],
)
def test_each_strategy_is_exact_and_each_card_has_the_whole_limit(options, strategy):
    plan, _, peak = compared(2, one_backward, "hybrid", options)
    assert plan.is_exact and any(strategy in stage for stage in plan.stages), plan
    assert peak <= options.get("memory_limit", peak)


def on_cpus(options):
    return train([mx.cpu(0), mx.cpu(1)], in_threads, "imperative", options)[0]


@pytest.mark.parametrize("options", [{}, {"micro_batch": 3}])
@pytest.mark.sampled(1)
def test_on_the_cpu(options):
    """There the devices that one thread drives share its workspaces, and would deadlock in plain Gluon."""
    got, want = (isolated(on_cpus, each, seconds=60) for each in (options, None))
    assert all(nets.error(got[name], want[name]) < 1e-3 for name in want)


def with_a_missing_device(is_read):
    net = nets.ready(lambda: nets.stack(layers(2), nn.Dense(4)))
    with autofit.Trainer(net, *SGD, micro_batch=2) as trainer, pytest.raises(autofit.SplitError, match="num_devices"):
        loss, _ = forward(net, nets.numbers(4, 3, 8, 8), nets.labels(4, 4))
        loss.asnumpy() if is_read else loss.backward()
        trainer.step(4)
    mx.nd.waitall()


@pytest.mark.parametrize("is_read", [True, False])
def test_a_missing_device_is_an_error_where_plain_gluon_hangs(is_read):
    isolated(with_a_missing_device, is_read, seconds=60)
