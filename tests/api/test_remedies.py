"""A remedy that a message offers works: each test provokes a message, does as it says, and runs again."""

import functools
import re
import subprocess
import sys
import warnings
from typing import NamedTuple

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.devices import recovery
from autofit.errors import AutofitError, AutofitWarning
from autofit.sizes import parse_size
from benchmarks.programs.measuring import UNPOOLED, Gauge
from tests.support import card
from tests.support.isolation import isolated
from tests.support.memcap import MIB
from tests.support.nets import backward, conv, cross_entropy, error, gradient, labels, numbers, ready, stack, uncuttable
from tests.support.scenarios import quiet


class Outcome(NamedTuple):
    refusal: str
    warnings: str
    peak: int
    gradient: np.ndarray

    @property
    def said(self):
        return self.refusal + self.warnings


def attempt(script, is_on_card=False, **options):
    """`script` is plain Gluon, and gives the net that it has trained. Without options autofit stays off."""
    quiet()
    with mx.gpu() if is_on_card else mx.cpu(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AutofitWarning)
        gauge, refusal, net = Gauge(is_on_card), "", None
        if options:
            autofit.enable(**options)
        try:
            net = script()
            nd.waitall()
        except AutofitError as raised:
            refusal = str(raised)
        said = " ".join(str(each.message) for each in caught if each.category is AutofitWarning)
        return Outcome(refusal, said, gauge.peak, net and gradient(net))


def on_cpu(script, **options):
    return isolated(attempt, script, **options)


def on_card(script, mib=2048, env=UNPOOLED, **options):
    return card.on_card(attempt, script, True, mib=mib, env=env, **options)


def offered_limit(message):
    return parse_size(re.search(r'memory_limit="(.+?)"', message)[1])


def assert_works(outcome, limit):
    assert outcome.said == ""
    assert outcome.peak <= limit


def train(net, x, y, optimizer="sgd"):
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 1e-6})
    for _ in range(2):
        backward(net, x, y)
        trainer.step(len(x))
    return net


def pictures(rows, side, live=False):
    return train(
        ready(uncuttable if rows == 1 else lambda: conv(live), "hybrid"), numbers(rows, 3, side, side), labels(10, rows)
    )


def a_picture_after_a_leak():
    """MXNet never frees an array that is dropped while it carries a failure."""
    train(ready(lambda: nn.Dense(10)), numbers(4, 4), labels(10, 4))
    # The engine's own hold on the array may outlast the wait that clears the failure, and then nothing is lost.
    while mx.context.gpu_memory_info()[0] > 512 * MIB:
        lost = nd.zeros(128 * MIB)
        lost += nd.zeros(512 * MIB).max()
        del lost
        with pytest.raises(mx.MXNetError):
            nd.waitall()
        recovery.settle(mx.gpu())
    return pictures(1, 640)


one_huge_picture = functools.partial(pictures, 1, 256)
live_batchnorm = functools.partial(pictures, 32, 48, live=True)


def heavy():
    """16 MiB of weights, in many layers, since Gluon holds three copies of one while it initialises it."""
    return stack(stack(*(nn.Dense(512, "tanh", in_units=512) for _ in range(16))), nn.Dense(10, in_units=512))


def heavy_weights(is_frozen=False):
    net = heavy()
    if is_frozen:
        net[0].collect_params().setattr("grad_req", "null")
    return train(ready(lambda: net), numbers(8, 512), labels(10, 8), "adam")


def wide_and_heavy():
    """One picture that cannot be cut, before weights whose optimizer state takes less than it."""
    net = ready(lambda: stack(uncuttable(), nn.Dense(512), heavy()))
    return train(net, numbers(1, 3, 384, 384), labels(10, 1), "adam")


def one_heavy_layer(optimizer):
    """Its state cannot be offloaded, since an update needs all of it at once."""
    return train(ready(lambda: nn.Dense(2048, in_units=2048)), numbers(8, 2048), labels(10, 8), optimizer)


def a_heavy_teacher():
    teacher = ready(heavy, "hybrid")
    student, x = ready(lambda: stack(nn.Dense(8, "tanh"), nn.Dense(10))), numbers(32, 512)
    trainer = gluon.Trainer(student.collect_params(), "sgd")
    for _ in range(2):
        aim = teacher(x).argmax(axis=1)
        with autograd.record():
            loss = cross_entropy(student(x), aim)
        loss.backward()
        trainer.step(len(x))
    return student


def predicting_one_huge_picture():
    ready(uncuttable, "hybrid")(numbers(1, 3, 384, 384)).asnumpy()


def predicting_a_large_batch():
    ready(lambda: nn.Dense(1, in_units=1024))(nd.zeros((4096, 1024))).asnumpy()


ONE_HUGE_PICTURE = """
from mxnet import autograd, gluon, nd
net = gluon.nn.Conv2D(64, 1)
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd")
with autograd.record():
    loss = nd.Pooling_v1(net(nd.ones((1, 3, 256, 256))), kernel=(1, 1)).square().mean()
loss.backward()
trainer.step(1)
"""


class TestMoreMemory:
    @pytest.mark.parametrize("run", [on_cpu, on_card])
    def test_one_row_that_cannot_fit_is_named_with_a_limit_that_holds_it(self, run):
        refusal = run(one_huge_picture, memory_limit="16MiB").refusal
        assert re.search(r"A batch of one does not fit.* (Pooling_v1|Convolution) in \w+( takes \d+|, 8 MiB)", refusal)
        assert_works(run(one_huge_picture, memory_limit=offered_limit(refusal)), offered_limit(refusal))

    @pytest.mark.parametrize(
        ("run", "script", "limit"),
        [
            (on_cpu, functools.partial(pictures, 8, 32), "1MiB"),
            (on_cpu, wide_and_heavy, "40MiB"),
            (on_card, live_batchnorm, "6MiB"),
            (on_card, wide_and_heavy, "12MiB"),
        ],
        ids=["no room at all", "state in a file", "BatchNorm on a card", "weights on the host"],
    )
    def test_the_limit_that_is_named_is_the_least_that_works(self, run, script, limit):
        offered = offered_limit(run(script, memory_limit=limit).refusal)
        followed = run(script, memory_limit=offered)
        assert not followed.refusal and "exceeded" not in followed.warnings
        assert run(script, memory_limit=int(0.9 * offered) - MIB).refusal

    def test_a_batch_that_alone_passes_the_limit_is_named(self):
        said = on_cpu(predicting_a_large_batch, memory_limit="8MiB").said
        assert "the batch's inputs 16 MiB" in said and "0 bytes" not in said and " ," not in said

    def test_smaller_inputs(self):
        assert "use smaller inputs" in on_cpu(one_huge_picture, memory_limit="16MiB").refusal
        assert_works(on_cpu(functools.partial(pictures, 1, 64), memory_limit="16MiB"), 16 * MIB)

    @pytest.mark.parametrize(
        ("script", "culprit"),
        [
            (a_heavy_teacher, "the weights of nets that are not trained 32"),
            (predicting_one_huge_picture, "At the pass's peak"),
        ],
    )
    def test_an_exceeded_limit_is_one_warning_with_a_limit_that_holds(self, script, culprit):
        first = on_cpu(script, memory_limit="16MiB")
        assert not first.refusal and first.warnings.count("is exceeded by") == 1 and culprit in first.warnings
        assert first.peak > 16 * MIB
        assert_works(on_cpu(script, memory_limit=offered_limit(first.warnings)), offered_limit(first.warnings))

    @pytest.mark.parametrize("options", [{"remember": False}, {"memory_limit": "1GiB"}], ids=["no limit", "a limit"])
    @pytest.mark.sampled(1)
    def test_a_small_card_is_told_how_much_larger_it_must_be(self, options):
        script, mib = functools.partial(pictures, 1, 640), 480
        refusal = on_card(script, mib, {}, **options).refusal
        assert "memory_limit" not in refusal and "has failed" not in refusal
        takes, gives = map(parse_size, re.search("That takes (.+?), and the device can give (.+?):", refusal).groups())
        larger = mib + int((takes - gives) / 0.94) // MIB + 2  # the pool's reserve is 5% of a card, and autofit's 0.5%
        assert on_card(script, larger, {}, **options).said == ""

    def test_memory_that_a_failure_has_leaked_is_not_blamed_on_the_card_alone(self):
        assert "A new process" in on_card(a_picture_after_a_leak, 1024, {}, remember=False).refusal
        assert on_card(functools.partial(pictures, 1, 640), 1024, {}, memory_limit="600MiB").said == ""

    def test_autofit_run_is_offered_a_flag(self, tmp_path):
        path = tmp_path / "train.py"
        path.write_text(ONE_HUGE_PICTURE)

        def run(*flags):
            command = [sys.executable, "-m", "autofit", "run", *flags, str(path)]
            return subprocess.run(command, capture_output=True, text=True, timeout=120)

        refused = run("--memory-limit", "16MiB")
        message = refused.stderr[refused.stderr.rindex("DoesNotFitError") :]
        assert refused.returncode and "memory_limit" not in message
        followed = run(*re.search(r"Give it (--memory-limit) (\w+)", message).groups())
        assert followed.returncode == 0 and "exceeded" not in followed.stderr, followed.stderr


class TestWeightsThatExceedTheLimit:
    def test_a_raised_limit(self):
        refusal = on_cpu(heavy_weights, memory_limit="30MiB").refusal
        assert re.search("No micro-batch can help.*parameters 16", refusal)
        limit = offered_limit(refusal)
        assert_works(on_cpu(heavy_weights, memory_limit=limit), limit)

    def test_fewer_trained_parameters(self):
        assert "fewer trained parameters" in on_cpu(heavy_weights, memory_limit="30MiB").refusal
        assert_works(on_cpu(functools.partial(heavy_weights, is_frozen=True), memory_limit="30MiB"), 30 * MIB)

    def test_an_optimizer_with_less_state(self):
        assert "less state" in on_cpu(functools.partial(one_heavy_layer, "adam"), memory_limit="56MiB").refusal
        assert_works(on_cpu(functools.partial(one_heavy_layer, "sgd"), memory_limit="56MiB"), 56 * MIB)

    def test_less_state_is_not_offered_where_none_would_be_too_much(self):
        refusal = on_cpu(heavy_weights, memory_limit="30MiB").refusal
        assert refusal and "less state" not in refusal


@functools.lru_cache(maxsize=None)
def plain_gradient(script):
    return on_cpu(script).gradient


def assert_is_exact(outcome, script):
    assert not outcome.refusal and "not the whole batch's" not in outcome.warnings
    assert error(outcome.gradient, plain_gradient(script)) < 1e-3


class TestBatchNorm:
    def test_a_fixed_micro_batch(self):
        live, frozen = (functools.partial(pictures, 16, 8, is_live) for is_live in (True, False))
        first = on_cpu(live, micro_batch=4)
        assert re.search("exact with this micro_batch.*per_micro_batch", first.warnings)
        assert error(first.gradient, plain_gradient(live)) < 1e-4
        assert_is_exact(on_cpu(live, micro_batch=None), live)
        assert_is_exact(on_cpu(frozen, micro_batch=4), frozen)
        assert on_cpu(live, micro_batch=4, batchnorm="per_micro_batch").said == ""

    @pytest.mark.parametrize(
        "options", [{"memory_limit": "16MiB", "recompute": False}, {"memory_limit": "6MiB"}], ids=str
    )
    def test_a_limit_that_is_too_low_for_exact_statistics(self, options):
        first = on_cpu(live_batchnorm, **options)
        assert 'batchnorm="per_micro_batch"' in first.refusal
        limit = offered_limit(first.refusal)
        followed = on_cpu(live_batchnorm, **{**options, "memory_limit": limit})
        assert not followed.refusal and followed.peak <= limit
        assert error(followed.gradient, plain_gradient(live_batchnorm)) < 1e-3
        assert on_cpu(live_batchnorm, **{**options, "memory_limit": int(0.8 * limit)}).refusal

    @pytest.mark.parametrize("options", [{"batchnorm": "exact", "recompute": False}, {}], ids=["refused", "slow"])
    def test_the_way_out_of_exact_statistics(self, options):
        assert 'batchnorm="per_micro_batch"' in on_cpu(live_batchnorm, memory_limit="16MiB", **options).said
        options = {**options, "batchnorm": "per_micro_batch"}
        assert_works(on_cpu(live_batchnorm, memory_limit="16MiB", **options), 16 * MIB)


def fitted_by(way):
    net, x, y = ready(conv, "hybrid"), numbers(32, 3, 48, 48), labels(10, 32)
    kept = autofit.recompute(net, "16MiB") if way == "recompute" else autofit.Trainer(net, "sgd", memory_limit="16MiB")
    backward(net, x, y)
    return kept and net


def test_recomputation_that_is_not_enough_points_to_the_trainer():
    assert "use autofit.Trainer" in on_cpu(functools.partial(fitted_by, "recompute")).refusal
    assert_works(on_cpu(functools.partial(fitted_by, "trainer")), 16 * MIB)
