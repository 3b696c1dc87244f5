"""Under a limit that the allocator enforces: nothing is refused, little is wasted, and the user is told."""

import contextlib
import functools
import gc
import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.devices.cpu import Cpu
from autofit.graph.memory import Backend
from autofit.planning.planner import Planner
from autofit.profile import PeakGauge

from ..support import memcap, scenarios
from ..support.isolation import isolated
from ..support.memcap import MIB
from ..support.nets import (
    MODES,
    WORKLOADS,
    backward,
    conv,
    error,
    gradient,
    labels,
    numbers,
    ready,
    small_mlp,
    stack,
    uncuttable,
    workload,
)
from ..support.sampling import pairs

reference = functools.lru_cache(maxsize=None)(functools.partial(isolated, scenarios.reference))
true_peak = functools.lru_cache(maxsize=None)(functools.partial(isolated, scenarios.by_hand))
SHARES = (0.2, 0.5, 0.9)


@pytest.mark.parametrize(("name", "mode"), pairs(WORKLOADS, MODES))
def test_a_limit_is_kept_with_at_most_one_part_too_many(name, mode):
    share = SHARES[(WORKLOADS.index(name) + MODES.index(mode)) % 3]
    limit = int(share * true_peak(name, mode, 64))
    run = isolated(scenarios.fitted, name, mode, limit, limit)
    assert run.refusals == 0
    assert max(error(each, reference(name)) for each in run.gradients) < 1e-4
    two_fewer = len(run.plan.sizes) - 2
    assert two_fewer < 1 or true_peak(name, mode, -(-64 // two_fewer)) > limit


def test_forward_backward_keeps_a_limit():
    limit = true_peak("conv", "hybrid", 64) // 3
    run = isolated(scenarios.fitted, "conv", "hybrid", limit, limit, "forward_backward")
    assert run.refusals == 0 and error(run.gradients[-1], reference("conv")) < 1e-4


def wide_mlp():
    return stack(nn.Dense(2048, "relu"), nn.Dense(1024, "relu"), nn.Dense(10))


def with_adam(limit):
    net, x, y = ready(wide_mlp, "hybrid"), numbers(3001, 1024), labels(10, 3001)
    memcap.set_cap(limit)
    trainer = autofit.Trainer(net, "adam", memory_limit=limit)
    plans = []
    for _ in range(3):
        backward(net, x, y)
        trainer.step(len(x))
        plans.append(trainer.plan.sizes)
    nd.waitall()
    return plans, memcap.refusals()


def test_optimizer_state_is_counted_before_it_exists():
    plans, refusals = isolated(with_adam, 125 * MIB)
    assert refusals == 0 and len(plans[0]) > 1 and plans[0] == plans[-1]
    assert max(plans[0]) - min(plans[0]) <= 1


def never_waiting(options):
    net = ready(wide_mlp, "hybrid")
    trainer = autofit.Trainer(net, "sgd", **options)
    x, y, peaks = np.ones((64, 1024), "float32"), np.zeros(64), []
    for _ in range(60):
        backward(net, nd.array(x), nd.array(y))
        trainer.step(64)
        peaks.append(memcap.peak())
    return peaks


@pytest.mark.parametrize("options", [{}, {"micro_batch": 32}])
def test_a_loop_that_never_waits_holds_steady_memory(options):
    peaks = isolated(never_waiting, options)
    assert peaks[-1] < 1.1 * peaks[8]


def growing_images(limit, sides):
    scenarios.quiet()
    net = ready(conv, "hybrid")
    memcap.set_cap(limit)
    trainer = autofit.Trainer(net, "sgd", memory_limit=limit)
    for side in sides:
        backward(net, numbers(24, 3, side, side), labels(10, 24))
        trainer.step(24)
    return trainer.profile.steps, memcap.refusals()


def test_larger_images_are_split_before_they_fail_and_smaller_ones_are_not():
    steps, refusals = isolated(growing_images, 80 * MIB, [16, 64, 96, 64, 16])
    sizes = [step.micro_batch for step in steps]
    assert refusals == 0
    assert 24 == sizes[0] > sizes[1] > sizes[2] < sizes[3] < sizes[4] == 24
    assert [step.change for step in steps] == [None, "shrink", "shrink", "regrowth", "regrowth"]
    assert {step.cause for step in steps[1:]} == {"the input's shape changed"}


def test_many_lengths_take_few_searches_and_steady_memory():
    searches, allocated, _, refusals = isolated(scenarios.varying_lengths, 200)
    assert refusals == 0 and searches[-1] <= 20 and searches[-1] - searches[100] <= 2
    assert max(allocated[100:]) < max(allocated[:100]) + MIB  # each length compiles kernels of 128 KiB


def evaluated(limit):
    net, x, y = scenarios.prepared("conv", "hybrid", 256)
    memcap.set_cap(limit + x.size * 4)  # the rows that a training call does not see are not in its budget
    trainer = autofit.Trainer(net, "sgd", scenarios.STANDING_STILL, memory_limit=limit)
    plans = []
    for _ in range(2):
        scenarios.one_step(trainer, net, x[:64], y[:64])
        outputs = net(x).asnumpy()
        plans.append(trainer.plan.sizes)
    refusals = memcap.refusals()
    trainer.close()
    memcap.set_cap(0)
    return plans, error(outputs, net(x).asnumpy()), refusals


def test_evaluation_is_fitted_and_leaves_trainings_size_alone():
    (before, after), difference, refusals = isolated(evaluated, 80 * MIB)
    assert (before, refusals) == (after, 0) and sum(after) == 64 and difference < 1e-5


def test_the_plan_is_logged_once_with_its_figures(caplog):
    net, x, y = scenarios.prepared("conv", "hybrid", 32)
    with autofit.Trainer(net, "sgd", memory_limit="48MiB") as trainer:
        for _ in range(3):
            scenarios.one_step(trainer, net, x, y)
    (record,) = caplog.records
    assert record.levelno == logging.INFO
    assert re.search(
        rf"batch 32, micro-batch {trainer.plan.micro_batch} .*peak [\d.]+ MiB, budget 48 MiB", record.message
    )
    assert trainer.plan.peak <= trainer.plan.budget
    assert net.name in str(trainer.plan) and f"parts of {trainer.plan.micro_batch} of 32 rows" in str(trainer.plan)


def test_weights_that_break_the_budget_are_named_at_once():
    net = ready(wide_mlp, "imperative", numbers(1, 1024))
    net[0].register_forward_pre_hook(lambda *_: pytest.fail("a trial has run"))
    with autofit.Trainer(net, "adam", memory_limit="30MiB"), pytest.raises(autofit.DoesNotFitError) as raised:
        backward(net, numbers(8, 1024), labels(10, 8))
    assert re.search(r"parameters 16.* MiB, gradients 16.* MiB, optimizer state 32.* MiB.*30 MiB", str(raised.value))


def test_a_batch_of_one_that_does_not_fit_names_a_limit_that_does():
    x, y = numbers(1, 3, 192, 192), labels(10, 1)
    net = ready(uncuttable, "hybrid")
    with autofit.Trainer(net, "sgd", memory_limit="16MiB"), pytest.raises(autofit.DoesNotFitError) as raised:
        backward(net, x, y)
    assert "A batch of one does not fit" in str(raised.value)
    with autofit.Trainer(net, "sgd", memory_limit=re.search(r'memory_limit="(.*?)"', str(raised.value))[1]):
        backward(net, x, y)
    assert gradient(net).any()


def with_large_outputs(limit):
    net, x = ready(lambda: stack(nn.Embedding(20, 8), nn.Dense(4000, flatten=False))), labels(20, 64, 30)
    memcap.set_cap(limit)
    with autofit.Trainer(net, "sgd", memory_limit=limit) if limit else contextlib.nullcontext():
        backward(net, x, x)
        return gradient(net), memcap.refusals()


def test_outputs_that_would_break_the_budget_are_split_with_the_net():
    (got, refusals), (want, _) = (isolated(with_large_outputs, limit) for limit in (20 * MIB, 0))
    assert refusals == 0 and error(got, want) < 1e-5


@pytest.mark.parametrize("limit", ["lots", "", "6 GiBs of it", "-1GiB", 0, -5, float("nan"), True, [1]])
def test_an_unreadable_limit(limit):
    with pytest.raises(autofit.UsageError, match="GiB"):
        autofit.Trainer(ready(small_mlp), "sgd", memory_limit=limit)


def test_a_parameter_dict_in_place_of_the_net():
    with pytest.raises(autofit.UsageError, match=r"not a ParameterDict.*autofit.Trainer\(net"):
        autofit.Trainer(ready(small_mlp).collect_params(), "sgd")


class Pair(gluon.Block):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(4)

    def forward(self, first, second):
        return self.dense(nd.concat(first, second))


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}, {"batch_axis": 0}])
def test_inputs_whose_batch_sizes_disagree(options):
    net = ready(Pair)
    with autofit.Trainer(net, "sgd", **options), pytest.raises(autofit.BatchError, match=r"8.*6"), autograd.record():
        net(numbers(8, 3), numbers(6, 5))


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}])
def test_the_scripts_own_error_passes_through_untouched(options):
    mistake = KeyError("the script's")

    def fail(x):
        raise mistake

    net = nn.Sequential()
    net.add(nn.Dense(3), nn.Lambda(fail))
    net.initialize()
    with autofit.Trainer(net, "sgd", **options), pytest.raises(KeyError) as raised:
        backward(net, numbers(8, 3), labels(3, 8))
    assert raised.value is mistake


def profiled(path):
    net, x, y = scenarios.prepared("conv", "hybrid")
    trainer = autofit.Trainer(net, "sgd", memory_limit="100MiB", measure_peaks=True)
    for _ in range(4):
        memcap.reset_peak()
        scenarios.one_step(trainer, net, x, y)
    trainer.profile.plot(path)
    return trainer.profile.steps, memcap.peak()


def test_asking_the_device_is_no_peak():
    device = Cpu()
    with device.meter() as meter:
        assert all(device.grants(256 * MIB) for _ in range(20_000))
        assert meter.peak() < 128 * MIB


def test_a_gauge_does_not_drift_while_another_thread_frees():
    gc.collect()
    gauge, done = PeakGauge(Cpu(), 0), threading.Event()

    def churn():
        while not done.is_set():
            block = np.empty(64 * MIB, np.uint8)
            time.sleep(0.001)
            del block
            time.sleep(0.001)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(churn)
        peaks = [(time.sleep(0.002), gauge.read())[1] for _ in range(300)]
        done.set()
    gauge.close()
    assert min(peaks) > -32 * MIB and 32 * MIB < max(peaks) < 96 * MIB


def test_the_profile_measures_each_steps_peak(tmp_path):
    steps, peak = isolated(profiled, tmp_path / "profile.png")
    assert [step.step for step in steps] == [1, 2, 3, 4]
    assert steps[-1].measured_peak == pytest.approx(peak, rel=0.12)
    assert (tmp_path / "profile.png").read_bytes().startswith(b"\x89PNG")


def with_a_model_that_reads_low():
    """Stands for an operator whose temporaries the model does not know."""
    build, x, y = workload("mlp", 128)
    net, true = ready(build, "imperative", x[:1]), Backend.allocated
    with mock.patch.object(Backend, "allocated", lambda self, n: true(self, n) // 2 if n > MIB else n):
        trainer = autofit.Trainer(net, "sgd", memory_limit=64 * MIB)
        with pytest.warns(autofit.AutofitWarning, match=r"64 MiB was exceeded by \d\d.* MiB") as caught:
            for step in range(4):
                if step == 2:
                    memcap.reset_peak()
                backward(net, x, y)
                trainer.step(128)
    return len(caught), memcap.peak()


def test_a_limit_that_was_passed_after_all_is_reported_once_and_then_kept():
    count, peak = isolated(with_a_model_that_reads_low)
    assert count == 1 and peak <= 64 * MIB


def test_a_long_search_shows_its_progress(caplog, monkeypatch):
    choose = Planner.choose

    def slowly(planner):
        program, deadline = choose(planner), time.monotonic() + 30
        while "plans tried" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.1)
        return program

    monkeypatch.setattr(Planner, "choose", slowly)
    net = ready(small_mlp)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        backward(net, numbers(6, 3), labels(4, 6))
    assert re.search(r"planning a step of \d+ operators, 1 plans tried \(\d+ s\)", caplog.text)


def test_the_limit_that_a_prediction_is_told_to_take_is_enough():
    net, x = ready(uncuttable, "hybrid"), numbers(1, 3, 256, 256)
    with autofit.enable(memory_limit="12MiB"), pytest.warns(autofit.AutofitWarning, match="is exceeded by") as caught:
        want = net(x).asnumpy()
    with autofit.enable(memory_limit=re.search(r'memory_limit="(.*?)"', str(caught[0].message))[1]):
        assert error(net(x).asnumpy(), want) < 1e-5


def test_weights_that_a_fused_rnn_reads_through_views_count_once():
    net = ready(lambda: gluon.rnn.LSTM(512, input_size=512))
    with autofit.Trainer(net, "sgd", memory_limit="20MiB"), pytest.raises(autofit.DoesNotFitError) as raised:
        backward(net, numbers(2, 1, 512), labels(10, 2, 1))
    assert re.search(r"parameters 8.* MiB, gradients 8.* MiB, the batch's inputs [\d.]+ KiB", str(raised.value))


def predicting_in_a_loop(limit):
    net, x = ready(lambda: nn.Dense(16384, in_units=8)), numbers(1024, 8)
    nd.waitall()
    with autofit.enable(memory_limit=limit):
        for step in range(4):
            if step == 1:
                memcap.reset_peak()
            scores = net(x)  # while the last batch's are still held
            scores.sum().asscalar()
            nd.waitall()
    return memcap.peak()


def test_the_last_batchs_outputs_count_against_a_step_that_is_known_to_fit():
    roomy = isolated(predicting_in_a_loop, None)
    peak = isolated(predicting_in_a_loop, roomy - 24 * MIB)
    assert peak <= roomy - 24 * MIB
