"""Steps that repeat one with room to spare are not traced, and are traced again as soon as they differ."""

import warnings
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.devices import recovery
from autofit.stepping.fast_paths import CALM_STEPS
from autofit.tracing.tape import Tape
from tests.execution.test_check import FAULTY, WORDS
from tests.support import card, memcap, nets
from tests.support.isolation import isolated
from tests.support.memcap import MIB

STEPS = CALM_STEPS + 5
SGD = "sgd", {"learning_rate": 0.01, "momentum": 0.9}


def traced_calls(step, count=STEPS):
    """In each step."""
    found = []
    for number in range(count):
        with mock.patch.object(Tape, "add", autospec=True, side_effect=Tape.add) as add:
            step(number)
        found.append(add.call_count)
        add.reset_mock()  # it holds the calls
    return found


def noisy_net():
    return nets.stack(nn.Dense(12, "tanh"), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(4))


def usual(net, x, y, number):
    return nets.backward(net, x, y)


def with_methods_and_a_schedule(net, x, y, number):
    with autograd.record():
        out = net(x).astype("float64")[:, 1:].reshape((-1, 3)).astype("float32")
        loss = (out * (1 + number / 7) + nd.random.normal(shape=out.shape)).square().sum(axis=1)
    loss.backward()
    return loss


def read_before_backward(net, x, y, number):
    with autograd.record():
        loss = nets.cross_entropy(net(x), y)
        loss = loss / (1 + loss.mean().asscalar())
    loss.backward()
    return loss


def twice_backward(net, x, y, number):
    with autograd.record():
        loss = nets.cross_entropy(net(x), y)
    loss.backward(retain_graph=True)
    loss.backward(2 * nd.ones_like(loss))
    return loss


def with_a_late_term(net, x, y, number):
    with autograd.record():
        out = net(x)
        loss = nets.cross_entropy(out, y) + (out.tanh().sum(axis=1) if number == STEPS - 2 else 0)
    loss.backward()
    return loss


def with_validation_and_a_short_batch(net, x, y, number):
    net(x).asnumpy() if number == STEPS - 3 else None
    rows = 5 if number == STEPS - 2 else len(x)
    return nets.backward(net, x[:rows], y[:rows])


def with_a_skipped_backward(net, x, y, number):
    with autograd.record():
        [net(x) for _ in range(number == STEPS - 2)]
    return nets.backward(net, x, y)


def trained(loop, mode, is_fitted):
    x, y = nets.numbers(8, 6), nets.labels(4, 8)
    net, losses = nets.ready(noisy_net, mode, x), []
    trainer = autofit.Trainer(net, *SGD) if is_fitted else gluon.Trainer(net.collect_params(), *SGD)
    calls = traced_calls(lambda number: (losses.append(loop(net, x, y, number)), trainer.step(8)))
    return np.concatenate([nets.weights(net), *(loss.asnumpy() for loss in losses)]), calls, trainer


@pytest.mark.filterwarnings("error::autofit.AutofitWarning")
@pytest.mark.parametrize("mode", nets.MODES)
@pytest.mark.parametrize(
    "loop",
    [
        usual,
        with_methods_and_a_schedule,
        read_before_backward,
        twice_backward,
        with_a_late_term,
        with_validation_and_a_short_batch,
        with_a_skipped_backward,
    ],
)
def test_a_routine_step_is_plain_gluons_bit_for_bit(loop, mode):
    want = trained(loop, mode, False)[0]
    got, calls, trainer = trained(loop, mode, True)
    assert np.array_equal(got, want) and all(calls[:CALM_STEPS]) and not calls[CALM_STEPS + 1]
    assert len(trainer.profile.steps) == STEPS and trainer.plan.sizes == (8,)


def test_forward_backward_goes_straight_through_too():
    net, x, y = nets.ready(nets.small_mlp, "hybrid"), nets.numbers(8, 6), nets.labels(4, 8)
    trainer = autofit.Trainer(net, *SGD)
    calls = traced_calls(lambda _: trainer.forward_backward(lambda x, y: nets.cross_entropy(net(x), y), x, y))
    assert calls[0] and not calls[-1]


def test_a_step_without_room_to_spare_is_always_traced():
    build, x, y = nets.workload("mlp", 8)
    net = nets.ready(build, "hybrid")
    with autofit.Trainer(net, *SGD) as trainer:
        nets.backward(net, x, y)
        limit = trainer.plan.peak * 3 // 2 + 4 * MIB
    trainer = autofit.Trainer(net, *SGD, memory_limit=limit)
    assert all(traced_calls(lambda _: nets.backward(net, x, y))) and trainer.plan.reason == "the whole batch fits"


def after_a_routine(change):
    """The gradient's error in a step that differs, the peak in it, and the plan."""
    build, x, y = nets.workload("mlp", 256)
    net = nets.ready(build, "hybrid", x[:1])
    trainer = autofit.Trainer(net, *SGD, memory_limit=64 * MIB)

    def step(rows, copies=1):
        with autograd.record():
            loss = nets.cross_entropy(net(x[:rows]), y[:rows])
            loss = nd.tile(loss.reshape((rows, 1)), reps=(1, copies)).square().sqrt().mean(axis=1)
        loss.backward()

    assert not traced_calls(lambda _: step(8))[-1]
    recovery.settle(mx.cpu())  # or the cap counts arrays that the engine is about to free
    memcap.reset_peak()
    memcap.set_cap((memcap.live() + 4 * MIB) * (change == "cap"))
    rows = 256 if change == "batch" else 8
    step(rows, 2**20 if change == "loss" else 1)
    got, peak = nets.gradient(net), memcap.peak() - (len(x) - rows) * x[0].size * 4  # other rows are the script's own
    memcap.set_cap(0)
    trainer.close()
    return nets.error(got, nets.summed_gradient(net, x[:rows], y[:rows], 8)), peak, trainer.plan


@pytest.mark.parametrize("change", ["batch", "loss", "cap"])
def test_a_step_that_needs_more_or_has_less_is_fitted_again(change):
    error, peak, plan = isolated(after_a_routine, change)
    assert error < 1e-3 and peak < 64 * MIB
    assert (len(plan.sizes) > 1) == (change == "batch") and (plan.budget < 64 * MIB) == (change == "cap")


class Deep(nn.HybridBlock):
    """It asks for no workspace, by which the engine would keep its passes in order."""

    def __init__(self, depth):
        super().__init__()
        self.depth, self.scale = depth, self.params.get("scale", shape=(1, 512))

    def hybrid_forward(self, F, x, scale):
        x = F.broadcast_mul(x, scale)
        for _ in range(self.depth):
            x = F.tanh(x)
        return x


def recorded(net, x):
    with autograd.record():
        out = net(x)
    out.backward()
    return out


def peak_of(work):
    nd.waitall()
    memcap.reset_peak()
    work()
    nd.waitall()
    return memcap.peak()


def peak_while_adding():
    net, x = nets.ready(lambda: Deep(6), "hybrid"), nets.numbers(1024, 512)
    net.collect_params().setattr("grad_req", "add")
    _trainer = autofit.Trainer(net, *SGD, memory_limit=64 * MIB)
    assert not traced_calls(lambda _: recorded(net, x))[-1]
    return peak_of(lambda: traced_calls(lambda _: recorded(net, x), 32))


def test_passes_without_an_update_between_them_do_not_pile_up():
    assert isolated(peak_while_adding) < 64 * MIB


def peak_after_growing():
    net, x = nets.ready(lambda: Deep(1), "hybrid"), nets.numbers(1024, 512)
    _trainer = autofit.Trainer(net, *SGD, memory_limit=64 * MIB)
    assert not traced_calls(lambda _: recorded(net, x))[-1]
    net.depth = 60
    net.hybridize()
    return peak_of(lambda: recorded(net, x))


def test_a_block_that_is_hybridized_anew_is_fitted_again():
    assert isolated(peak_after_growing) < 64 * MIB


def in_two_passes(depth):
    """Whether the first pass of a GAN's step is still traced in the end, and the last step's peak."""
    x = nets.numbers(1024, 512)
    generator, critic, judge = (nets.ready(lambda each=each: Deep(each), "hybrid") for each in (5, 0, depth))
    _trainers = [autofit.Trainer(net, *SGD, memory_limit=64 * MIB) for net in (generator, critic)]
    fakes, calls = [], []

    def first(_):
        with autograd.record():
            fakes.append(generator(x))
            loss = critic(fakes[0].detach()).sum()
        loss.backward()

    def step():
        calls.extend(traced_calls(first, 1))
        recorded(judge, fakes.pop())

    peaks = [peak_of(step) for _ in range(2 * STEPS)]
    return bool(calls[-1]), peaks[-1]


@pytest.mark.parametrize("depth", [1, 50])
def test_a_graph_that_a_large_step_carries_on_stays_traced(depth):
    is_traced, peak = isolated(in_two_passes, depth)
    assert is_traced == (depth == 50) and peak < 64 * MIB


def peak_while_keeping_outputs():
    net, x, kept = nets.ready(lambda: Deep(1), "hybrid"), nets.numbers(512, 512), []
    _trainer = autofit.Trainer(net, *SGD, memory_limit=48 * MIB)
    return peak_of(lambda: [kept.append(recorded(net, x)) for _ in range(80)])


def test_a_script_that_keeps_its_outputs_stays_traced():
    assert isolated(peak_while_keeping_outputs) < 1.05 * 48 * MIB


def test_adding_is_checked_when_the_script_turns_it_on_late():
    net = nets.ready(lambda: nets.stack(FAULTY["clip"](), nn.Dense(8)), "imperative", WORDS)
    _trainer = autofit.Trainer(net, *SGD)

    def step(_):
        with autograd.record():
            loss = net(WORDS).square()
        loss.backward()

    assert not traced_calls(step)[-1]
    want = STEPS * nets.gradient(net)
    net.collect_params().setattr("grad_req", "add")
    with pytest.warns(autofit.AutofitWarning, match="wrongly"):
        assert all(traced_calls(step))
    assert nets.error(nets.gradient(net), want) < 1e-5


def test_an_estimate_in_the_middle_of_a_routine_step():
    net, x, y = nets.ready(nets.small_mlp, "hybrid"), nets.numbers(8, 6), nets.labels(4, 8)
    _trainer = autofit.Trainer(net, *SGD)
    assert not traced_calls(lambda _: nets.backward(net, x, y))[-1]
    want = nets.gradient(net)
    with autograd.record():
        loss = nets.cross_entropy(net(x), y)
    assert autofit.estimate(net, (8, 6)).max_batch("64MiB") > 8
    loss.backward()
    assert np.array_equal(nets.gradient(net), want)


def on_cards(mode, is_half, is_fitted):
    from mxnet.contrib import amp

    warnings.simplefilter("error", autofit.AutofitWarning)

    devices, x, y = [mx.gpu(0), mx.gpu(1)], nets.numbers(8, 6), nets.labels(4, 8)
    net = nets.ready(nets.small_mlp, mode, x)
    net.collect_params().reset_ctx(devices)
    amp.init() if is_half else None
    trainer = autofit.Trainer(net, *SGD) if is_fitted else gluon.Trainer(net.collect_params(), *SGD)
    shares = list(zip(*(gluon.utils.split_and_load(each, devices) for each in (x, y))))

    def step(_):
        with autograd.record():
            losses = [nets.cross_entropy(net(data) + net(2 * data), label) for data, label in shares]
        for loss in losses:
            loss.backward()
        trainer.step(8)

    calls = traced_calls(step)
    return np.concatenate([param.data(devices[1]).asnumpy().ravel() for param in nets.trained(net)]), calls


@pytest.mark.parametrize("mode, is_half", [("hybrid", False), ("hybrid", True), ("imperative", True)])
def test_on_two_cards_and_under_amp(mode, is_half):
    (want, _), (got, calls) = (card.on_card(on_cards, mode, is_half, each, cards=2) for each in (False, True))
    assert np.array_equal(got, want) and not calls[-1]
