"""Real allocation failures that autofit is not told of. `benchmarks.recovery` is the long form."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time

import mxnet as mx
import numpy as np
import psutil
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.internals import hooks
from benchmarks import recovery

from ..support import memcap, ran, scenarios
from ..support.isolation import isolated
from ..support.memcap import MIB
from ..support.nets import (
    backward,
    cross_entropy,
    error,
    gradient,
    labels,
    numbers,
    ready,
    small_mlp,
    stack,
    summed_gradient,
    weights,
)


@pytest.mark.parametrize(
    ("name", "mode", "cap"), [("conv", "static", 70), ("mlp", "imperative", 40), ("lstm", "hybrid", 90)]
)
@pytest.mark.sampled(2)
def test_an_untold_cap(name, mode, cap):
    run = isolated(scenarios.fitted, name, mode, cap * MIB, None, steps=2)
    assert len(run.plan.sizes) > 1
    assert max(error(each, isolated(scenarios.reference, name)) for each in run.gradients[-1:]) < 1e-4


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("case", recovery.NTH_CASES[1:4:2], ids=lambda case: "-".join(case[:3]))
@pytest.mark.sampled(2)
def test_one_refused_allocation_gives_the_right_gradient_or_our_error(case, step):
    outcomes = [outcome for _, outcome in recovery.nth_outcomes(case, recovery.BUFFER_BYTES, step, 5)]
    assert set(outcomes) <= {recovery.RIGHT, recovery.OWN_ERROR, "not reached"} and recovery.RIGHT in outcomes


def initialised_despite_a_refusal(n):
    def wide():
        return stack(nn.Dense(128), nn.Dense(128), nn.Dense(4))

    x, y = numbers(8, 128), labels(4, 8)
    want, net = weights(ready(wide, "hybrid", x)), ready(wide, "hybrid")

    def refuse_soon(*_):
        if threading.current_thread() is threading.main_thread() and not memcap.refusals():
            hooks.wait_for_all()  # or on a busy machine an earlier allocation could be the one that is refused
            memcap.refuse_nth(n)

    memcap.count_from(recovery.BUFFER_BYTES)
    net[0].register_forward_pre_hook(refuse_soon)
    with autofit.Trainer(net, "sgd"):
        backward(net, x, y)
    return memcap.refusals() == 1 and np.array_equal(weights(net), want)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 10])
def test_a_failure_during_deferred_initialisation_leaves_the_seeds_weights(n):
    assert isolated(initialised_despite_a_refusal, n)


def test_a_cap_that_is_halved_and_restored():
    caps = [44 * MIB] * 3 + [22 * MIB] * 2 + [44 * MIB] * 4
    want, _, _ = isolated(scenarios.under_changing_caps, "mlp", "hybrid", [0] * len(caps), rows=24)
    got, profile, _ = isolated(scenarios.under_changing_caps, "mlp", "hybrid", caps, rows=24)
    sizes = [step.micro_batch for step in profile.steps]
    assert error(got, want) < 1e-4
    assert sizes[2] > sizes[4] < sizes[-1]
    assert [step.change for step in profile.steps if step.change] == ["shrink", "regrowth"]


def under_an_address_space_limit():
    net, x, y = scenarios.prepared("lstm", "hybrid", 10)
    want = 100 * summed_gradient(net, x, y, 2)
    x, y = x.repeat(100, 0), y.repeat(100, 0)
    limit = psutil.Process().memory_info().vms + 300 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    trainer = autofit.Trainer(net, "sgd")
    assert error(scenarios.one_step(trainer, net, x, y), want) < 1e-4
    assert len(trainer.plan.sizes) >= 10


def test_a_batch_ten_times_too_large_for_a_real_limit():
    code = f"from {__name__} import *; under_an_address_space_limit()"
    subprocess.run([sys.executable, "-c", code], check=True)


def with_a_greedy_loss(options):
    def step(net):
        with autograd.record():
            loss = (net(x).reshape(-1, 1) * nd.ones((1, 1 << 20))).mean(axis=1)
        loss.backward()
        return gradient(net)

    scenarios.quiet()
    x = numbers(8, 5)
    want, net = step(ready(small_mlp, "hybrid")), ready(small_mlp, "hybrid")
    nd.waitall()
    with autofit.Trainer(net, "sgd", **options):
        memcap.set_cap(memcap.live() + 80 * MIB)
        return error(step(net), want)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 3}])
def test_a_loss_that_does_not_fit_is_split_with_the_net(options):
    assert isolated(with_a_greedy_loss, options) < 1e-5


def with_an_impossible_loss(path, options):
    scenarios.quiet()
    net, x, y = ready(small_mlp, "hybrid"), numbers(8, 5), labels(4, 8)
    trainer = autofit.Trainer(net, "sgd", {"momentum": 0.9}, **options)
    scenarios.one_step(trainer, net, x, y)
    before = weights(net)
    memcap.set_cap(memcap.live() + 50 * MIB)
    with pytest.raises((autofit.DoesNotFitError, autofit.OutOfMemoryError)):
        with autograd.record():
            loss = nd.sort((net(x).reshape(-1, 1) * nd.ones((1, 1 << 20))).reshape(-1)).mean()
        loss.backward()
    with pytest.raises(autofit.AutofitError):
        trainer.step(8)
    assert np.array_equal(weights(net), before)
    net.save_parameters(f"{path}.params"), trainer.save_states(f"{path}.states")
    found, plain = scenarios.one_step(trainer, net, x, y), small_mlp()
    plain.load_parameters(f"{path}.params")
    backward(plain, x, y)
    return error(found, gradient(plain))


@pytest.mark.parametrize("options", [{}, {"micro_batch": 3}])
def test_a_failure_in_the_loss_spoils_one_batch_and_nothing_else(tmp_path, options):
    assert isolated(with_an_impossible_loss, tmp_path / "saved", options) < 1e-5


def with_state_refused(for_good):
    def wide():
        return stack(nn.Dense(1024, "relu"), nn.Dense(1024), nn.Dense(4))

    x, y = numbers(8, 1024), labels(4, 8)
    plain = ready(wide, "hybrid", x)
    before = weights(plain)
    backward(plain, x, y)
    gluon.Trainer(plain.collect_params(), "adam").step(8)
    want, net = weights(plain), ready(wide, "hybrid", x)
    trainer = autofit.Trainer(net, "adam")
    backward(net, x, y)
    if for_good:
        memcap.set_cap(memcap.live() + MIB)
        with pytest.raises(autofit.OutOfMemoryError, match=r"optimizer's state.*No weight has been updated"):
            trainer.step(8)
        memcap.set_cap(0)
        assert np.array_equal(weights(net), before)
    else:
        memcap.refuse_nth(4)
    trainer.step(8)
    return memcap.refusals() > 0 and np.array_equal(weights(net), want)


@pytest.mark.parametrize("for_good", [False, True])
def test_a_failure_in_creating_optimizer_state_never_half_applies_an_update(for_good):
    assert isolated(with_state_refused, for_good)


def on_a_device_that_stays_full():
    scenarios.quiet()
    net, x, y = scenarios.prepared("conv", "hybrid", 8)
    trainer = autofit.Trainer(net, "sgd", micro_batch=4)
    scenarios.one_step(trainer, net, x, y)
    before = weights(net)
    memcap.set_cap(1)
    with pytest.raises((autofit.OutOfMemoryError, autofit.DoesNotFitError)):
        backward(net, x, y)
    return np.array_equal(weights(net), before)


def test_a_device_that_stays_full_raises_our_error_and_keeps_the_weights():
    assert isolated(on_a_device_that_stays_full)


def interrupted(at_pass):
    """Presses Ctrl-C at the nth operator that the plan runs."""
    x, y = numbers(8, 5), labels(4, 8)
    net, plain, passes = ready(small_mlp), ready(small_mlp), []

    def count(node):
        passes.append(None)
        if len(passes) == at_pass:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)

    backward(plain, x, y)
    net = ready(small_mlp, "imperative", x)
    net[0].weight.grad_req, net[1].bias.grad_req = "add", "null"
    plain[1].bias.grad_req = "null"
    before = weights(net), [param.grad_req for param in net.collect_params().values()]
    autofit_trainer = autofit.Trainer(net, "sgd", micro_batch=2)
    try:
        with ran.before_each(count):
            backward(net, x, y)
        return len(passes)
    except KeyboardInterrupt:
        pass
    assert np.array_equal(weights(net), before[0])
    with pytest.raises(autofit.AutofitError):  # the gradient is incomplete
        autofit_trainer.step(8, ignore_stale_grad=True)
    net[0].weight.zero_grad()
    assert [param.grad_req for param in net.collect_params().values()] == before[1]
    assert not autograd.is_recording()
    return error(scenarios.one_step(autofit_trainer, net, x, y), gradient(plain))


def test_ctrl_c_in_a_plan_leaves_the_net_as_it_was():
    last = isolated(interrupted, 0)
    for at_pass in (1, last // 2, last - 4, last):
        assert isolated(interrupted, at_pass) < 1e-5


def with_loader_workers():
    x, y = numbers(32, 5).asnumpy(), labels(4, 32).asnumpy()
    found = []
    for is_fitted in (False, True):
        net = ready(small_mlp, "hybrid")
        trainer = (
            autofit.Trainer(net, "sgd", micro_batch=3) if is_fitted else gluon.Trainer(net.collect_params(), "sgd")
        )
        for workers in (0, 1):  # the fork comes after trials have run
            for data, label in gluon.data.DataLoader(gluon.data.ArrayDataset(x, y), 8, num_workers=workers):
                with autograd.record():
                    loss = cross_entropy(net(data.as_in_context(mx.cpu())), label.as_in_context(mx.cpu()))
                loss.backward()
                trainer.step(8)
        found.append(weights(net))
    return error(*found)


def test_loader_workers_keep_working():
    assert isolated(with_loader_workers) < 1e-6
