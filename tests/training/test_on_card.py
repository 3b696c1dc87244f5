"""Training on simulated cards that autofit is not told the size of, against plain Gluon on a large one."""

import concurrent.futures
import functools
import time
import warnings
from typing import NamedTuple
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

import autofit
from autofit import session
from autofit.devices.gpu import Gpu
from autofit.devices.recovery import record
from autofit.execution import workspaces
from autofit.planning import timing
from autofit.sizes import MIB
from tests.execution.test_check import FAULTY, WORDS, name_of, run
from tests.planning.test_layer_by_layer import smooth
from tests.support import card, nets, ran
from tests.support.card import FIXED_MIB, card_with

VALUELESS = {"SIMGPU_VALUES_MIB": 0.01}
LARGE = 16_000


class Steps(NamedTuple):
    plans: list
    allocations: list
    seconds: list  # of modelled work, where the card has its clock
    figures: card.Figures


def zoo_steps(name, mode, is_fitted, batches):
    """A negative batch is validation's."""
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    Gpu.review_seconds = 0  # at every step, and not at one that the machine's speed decides
    with mx.gpu():
        net = nets.ready(lambda: vision.get_model(name), mode)
        trainer = autofit.Trainer(net, "nag") if is_fitted else gluon.Trainer(net.collect_params(), "nag")
        plans, allocations, seconds = [], [], []
        for rows in batches:
            before, x = card.read().allocations, nd.zeros((abs(rows), 3, 224, 224))
            busy = sum(card.busy_seconds())
            if rows > 0:
                nets.backward(net, x, nd.zeros(rows))
                trainer.step(rows)
            else:
                net(x).asnumpy()
            del x
            nd.waitall()
            plans.append(getattr(trainer, "plan", None))
            allocations.append(card.read().allocations - before)
            seconds.append(sum(card.busy_seconds()) - busy)
    return Steps(plans, allocations, seconds, card.read())


@functools.lru_cache(maxsize=None)
def plain_figures(name, mode, pool="Naive"):
    env = {**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": pool}
    return card.on_card(zoo_steps, name, mode, False, [64, 64], mib=LARGE, env=env).figures


def fitted_steps(name, mode, share, batches, pool="Naive", env=()):
    mib = card_with(share * (plain_figures(name, mode, pool).peak - FIXED_MIB * MIB))
    env = {**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": pool, **dict(env)}
    return card.on_card(zoo_steps, name, mode, True, batches, mib=mib, env=env)


@pytest.mark.parametrize("mode", ["imperative", "static"])
def test_what_plain_gluon_can_train_stays_whole_after_validation_and_a_short_batch(mode):
    plans, *_, figures = fitted_steps("resnet18_v1", mode, 1.0, [64, 64, 23, -64, -17, 64, 64])
    assert {plan.reason for plan in plans} == {"the whole batch fits"} and not figures.refusals


@pytest.mark.parametrize("pool, container", [("Naive", 0), ("Round", 1)])
def test_validation_leaves_a_plan_its_room(pool, container):
    env = {"SIMGPU_CONTAINER": container}
    plans, *_, figures = fitted_steps("resnet18_v1", "static", 0.6, [64, -64, -64, 64], pool, env)
    assert plans[0] == plans[-1] and plans[0].recompute and plans[0].is_exact and not figures.refusals


def test_a_steady_step_leaves_the_driver_alone():
    """The engine's threads race, and a new overlap costs a block once. A pool that is emptied costs hundreds."""
    plans, allocations, _, figures = fitted_steps("squeezenet1.1", "static", 0.5, [64] * 8)
    assert len(plans[-1].sizes) > 1 and min(allocations[3:]) == 0 and sum(allocations[3:]) < 30
    assert figures.searches <= 2 * plain_figures("squeezenet1.1", "static").searches and not figures.refusals


def steady_work(driver_call):
    """The card's modelled seconds in a step, and its allocations, if the planner expects this of a driver's call."""
    with mock.patch.object(timing, "DRIVER_CALL", driver_call):
        steps = zoo_steps("resnet18_v1", "static", True, [64] * 6)
    assert not steps.figures.refusals
    return min(steps.seconds[3:]), min(steps.allocations[3:])


def test_a_plan_refills_the_pool_where_one_that_does_not_is_slower():
    mib = card_with(0.3 * (plain_figures("resnet18_v1", "static").peak - FIXED_MIB * MIB))
    (chosen, refills), (lean, none) = (
        card.on_card(steady_work, each, mib=mib, env=card.CLOCKED) for each in (timing.DRIVER_CALL, 0.01)
    )
    assert none == 0 < refills < 150
    assert chosen + 2 * refills * timing.DRIVER_CALL < lean


def test_a_workspace_that_jumps_at_a_size_that_no_trial_has_run():
    plans, *_, figures = fitted_steps("resnet18_v1", "static", 0.8, [8, 64, 64], env={"SIMGPU_FAST_FROM_ROWS": 20})
    assert plans[-1].is_exact and not figures.refusals


def held_under_a_limit(mib, other_mib):
    """Beside arrays of the script's own. Also the allocations of a last step, and what is held after `close`."""
    warnings.filterwarnings("error", ".*exceeded")
    with mx.gpu():
        net, _others = nets.ready(vision.squeezenet1_1, "hybrid"), nd.empty(other_mib * MIB + 1, dtype="uint8")
        with autofit.Trainer(net, "sgd", memory_limit=mib * MIB) as trainer:
            for rows in (64, -64, 23, -17, 64, 64, 64, 64):
                before, x = card.read().allocations, nd.zeros((abs(rows), 3, 224, 224))
                (nets.backward(net, x, nd.zeros(rows)), trainer.step(rows)) if rows > 0 else net(x).asnumpy()
                del x
                nd.waitall()
        figures = card.read()
        for size in (mib, mib + 32):
            nd.empty(size * MIB, dtype="uint8")
            nd.waitall()
    return figures.peak // MIB - FIXED_MIB - other_mib, figures.allocations - before, card.read().held // MIB


@pytest.mark.parametrize("pool, other_mib", [("Naive", 0), ("Naive", 800), ("Round", 0)])
@pytest.mark.sampled(2)
def test_the_pools_idle_blocks_stay_under_the_limit_too(pool, other_mib):
    env = {**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": pool}
    peak, allocations, later = card.on_card(held_under_a_limit, 500, other_mib, mib=4000, env=env)
    assert peak <= 500 and allocations < 30 and later > FIXED_MIB + other_mib + 1000


def with_an_array_that_nothing_foresees():
    with mx.gpu():
        net = nets.ready(lambda: nn.Dense(5120, in_units=8))
        trainer = autofit.Trainer(net, "sgd", memory_limit="64MiB", micro_batch=1024)

        def wasteful(node):
            scratch = nd.empty(80 * MIB, dtype="uint8")
            time.sleep(0.02)  # for as long as a kernel might use it: a peak is sampled
            del scratch

        with ran.before_each(wasteful), pytest.warns(autofit.AutofitWarning) as caught:
            nets.backward(net, nd.zeros((2048, 8)), nd.zeros(2048))
            trainer.step(2048)
    return [str(each.message) for each in caught if "exceeded" in str(each.message)]


def test_a_limit_that_was_passed_on_a_card_is_told():
    (message,) = card.on_card(with_an_array_that_nothing_foresees, mib=1000, env=VALUELESS)
    assert "64 MiB was exceeded by" in message


def with_a_neighbour():
    with mx.gpu():
        net, x, y = nets.ready(vision.squeezenet1_1, "hybrid"), nd.zeros((64, 3, 224, 224)), nd.zeros(64)
        trainer, parts = autofit.Trainer(net, "sgd"), []
        for step in range(24):
            if step in (2, 4):
                nd.waitall()
                mx.gpu().empty_cache()
                card.others_hold(card.read().free // 2 * (step == 2))
            nets.backward(net, x, y)
            trainer.step(64)
            parts.append(len(trainer.plan.sizes))
    return parts, card.read().refusals


def test_a_neighbour_takes_half_of_the_free_memory_and_gives_it_back():
    mib = card_with(plain_figures("squeezenet1.1", "hybrid").peak - FIXED_MIB * MIB)
    parts, refusals = card.on_card(with_a_neighbour, mib=mib, env=VALUELESS)
    assert parts[0] == parts[1] == parts[-1] < parts[2] and not refusals


def resnet():
    net = vision.ResNetV1(vision.BasicBlockV1, [3, 3, 3], [8, 8, 16, 32], classes=10, thumbnail=True)
    return smooth(net), nets.numbers(32, 3, 32, 32), nets.labels(10, 32)


def word_model():
    net = nets.stack(nn.Embedding(2000, 32), gluon.rnn.LSTM(32, 2, "NTC"), nn.Dense(2000, flatten=False))
    return net, nets.labels(2000, 64, 12), nets.labels(2000, 64, 12, seed=1)


def gradient_in(precision, build, options, factor=1):
    """Also whether the step has changed the weights, and the plan."""
    from mxnet.contrib import amp

    warnings.simplefilter("error", autofit.AutofitWarning)
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    if precision == "amp":
        amp.init()
    with mx.gpu():
        net, x, y = build()
        nets.ready(lambda: net, "hybrid", x[:2])
        if precision == "float16":
            net.cast("float16")
            x = x.astype("float16") if x.ndim == 4 else x
        settings = "sgd", {"learning_rate": 0.1, "multi_precision": True}
        trainer = (
            gluon.Trainer(net.collect_params(), *settings)
            if options is None
            else autofit.Trainer(net, *settings, **options)
        )
        if precision == "amp":
            amp.init_trainer(trainer)
            trainer._amp_loss_scaler._loss_scale = trainer._amp_loss_scaler._next_loss_scale = 16
        before = [param.data().asnumpy() for param in nets.trained(net)]
        with autograd.record():
            loss = nets.cross_entropy(net(x).astype("float32"), y) * nd.array([1] * (len(x) - 1) + [factor])
            if precision == "amp":
                with amp.scale_loss(loss, trainer) as loss:
                    pass
        loss.backward()
        found = nets.gradient(net).astype(float) / (16 if precision == "amp" else 1)
        trainer.step(len(x))
        has_moved = not all(np.array_equal(a, b.data().asnumpy()) for a, b in zip(before, nets.trained(net)))
    return found, has_moved, getattr(trainer, "plan", None)


@functools.lru_cache(maxsize=None)
def plain_gradient(precision, build):
    return card.on_card(gradient_in, precision, build, None)[0]


@pytest.mark.parametrize("precision", ["float32", "float16", "amp"])
@pytest.mark.parametrize("build, options", [(resnet, {"memory_limit": "16MiB"}), (word_model, {"micro_batch": 1})])
@pytest.mark.sampled(3)
def test_each_precision_is_as_near_to_float32_as_plain_gluon(precision, build, options):
    want = plain_gradient("float32", build)
    got, has_moved, plan = card.on_card(gradient_in, precision, build, options)
    assert has_moved and plan.is_exact and (plan.recompute or len(plan.sizes) == 64)
    assert nets.error(got, want) < max(1e-4, 1.5 * nets.error(plain_gradient(precision, build), want))


def test_an_overflow_in_one_part_skips_the_step():
    _, has_moved, plan = card.on_card(gradient_in, "amp", word_model, {"micro_batch": 16}, 1e9)
    assert not has_moved and len(plan.sizes) == 4


TF32 = {"SIMGPU_NOISE": 3e-4}


def test_noise_like_tf32s_is_no_fault():
    got, *_ = card.on_card(gradient_in, "float32", resnet, {"memory_limit": "16MiB"}, env=TF32)
    noisy, want = card.on_card(gradient_in, "float32", resnet, None, env=TF32)[0], plain_gradient("float32", resnet)
    assert 1e-4 < nets.error(got, want) < 3 * nets.error(noisy, want)


def with_a_fault(fault):
    """The errors of MXNet's own adding and of autofit's, and the parameters that it has named."""
    with mx.gpu():
        words = WORDS.as_in_context(mx.gpu())
        net, adding, plain = (
            nets.ready(lambda: nets.stack(FAULTY[fault](), nn.Dense(8)), "imperative", words) for _ in range(3)
        )
        adding.collect_params().setattr("grad_req", "add")
        want, added = run(plain, words), [run(adding, part) for part in words.split(3, axis=0)][-1]
        with autofit.Trainer(net, "sgd", micro_batch=2), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", autofit.AutofitWarning)
            got = run(net, words)
    named = [name for name in net.collect_params() if any(name in str(each.message) for each in caught)]
    return nets.error(added, want), nets.error(got, want), named == [name_of(net[0])]


@pytest.mark.parametrize("fault", ["clip", "mean", "amp_cast", "function"])  # the card computes no sparse operator
def test_a_fault_is_still_caught_under_that_noise(fault):
    plain_error, error, is_named = card.on_card(with_a_fault, fault, env=TF32)
    assert error < 2e-3 and is_named == (plain_error > 2e-3)


def running_variance(options):
    with mx.gpu():
        net = nets.ready(lambda: nets.stack(nn.Dense(6), nn.BatchNorm(), nn.Dense(4)))
        _trainer = options and autofit.Trainer(net, "sgd", **options)
        nets.backward(net, nets.numbers(7, 5), nets.labels(4, 7))
    return net[1].running_var.data(mx.gpu()).asnumpy()


@pytest.mark.parametrize("micro_batch", [1, 3])
def test_a_part_with_one_value_for_a_channel_leaves_the_running_variance_right(micro_batch):
    got = card.on_card(running_variance, {"micro_batch": micro_batch, "batchnorm": "per_micro_batch"})
    assert nets.error(got, card.on_card(running_variance, None)) < 1e-5


def with_too_many_elements():
    with mx.gpu():
        net = nets.ready(lambda: nn.Dense(1 << 16, in_units=1))
        trainer = autofit.Trainer(net, "sgd")
        with autograd.record():
            loss = net(nd.zeros((1 << 15, 1))).sum(axis=1)
        loss.backward()
    return trainer.plan


def test_an_array_that_mxnet_cannot_index_is_split_although_it_would_fit():
    plan = card.on_card(with_too_many_elements, mib=40_000, env=VALUELESS)
    assert len(plan.sizes) == 2 and "more elements than MXNet can index" in plan.reason


def held_after_a_read_on(another_thread):
    with mx.gpu():
        net = nets.ready(nets.conv, "hybrid")
        with autofit.enable():
            read = net(nd.zeros((64, 3, 96, 96))).asnumpy
            with concurrent.futures.ThreadPoolExecutor(1) as threads:
                threads.submit(read).result() if another_thread else read()
            session.running().runtime.tracker.shed()
        mx.gpu().empty_cache()
    return card.read().held


def test_a_thread_that_only_reads_leaves_no_workspace_behind():
    there, here = (card.on_card(held_after_a_read_on, each, env=VALUELESS) for each in (True, False))
    assert there <= here + 4 * MIB


def update_after_recomputing():
    """How many arrays the second update takes from the driver."""
    with mx.gpu():
        net = nets.ready(lambda: nets.stack(nn.Dense(2048), nn.BatchNorm(), nn.Dense(2048), nn.BatchNorm()), "hybrid")
        trainer = autofit.Trainer(net, "sgd", recompute=True)
        for _ in range(2):
            loss = nets.backward(net, nd.zeros((8, 2048)), nd.zeros(8))
            nd.waitall()
            before = card.read().allocations
            trainer.step(8)
            nd.waitall()
        assert trainer.plan.recompute and loss.shape == (8,)
        return card.read().allocations - before


def test_batchnorms_whose_statistics_have_moved_make_the_update_copy_no_weights():
    assert card.on_card(update_after_recomputing, env={**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}) == 0


def losses_after_the_same_seed():
    with mx.gpu():
        net = nets.ready(lambda: nets.stack(nn.Dense(64, "tanh"), nn.Dropout(0.5, (0,)), nets.small_mlp()), "hybrid")
        x, y, losses = nets.numbers(8, 6), nets.labels(4, 8), []
        net(x)
        autofit.Trainer(net, "sgd", recompute=True)
        for seed in (5, 5, 6):
            mx.random.seed(seed)
            losses.append(nets.backward(net, x, y).sum().asscalar())
        return losses


def test_kept_masks_follow_the_seed_where_plain_gluons_do():
    first, again, other = card.on_card(losses_after_the_same_seed)
    assert first == again != other


def workspace_limits():
    seen = []
    with mx.gpu(), ran.before_each(lambda node: seen.append(node.op)):
        net = nets.ready(nets.conv)
        autofit.Trainer(net, "sgd", micro_batch=2)
        nets.backward(net, nets.numbers(4, 3, 8, 8), nets.labels(10, 4))
    return [op.get("workspace", 1024) for op in seen if op.name == "Convolution"]


@pytest.mark.parametrize("is_deterministic", [0, 1])
def test_a_workspace_is_not_limited_where_no_algorithm_might_keep_to_that(is_deterministic):
    last = card.on_card(workspace_limits, env={"MXNET_ENFORCE_DETERMINISM": is_deterministic})[-1]
    assert (last == 1024) == is_deterministic


def trials_with_an_uneven_last_batch():
    """For each, whether a SyncBatchNorm was waiting."""
    devices, measure, found = [mx.gpu(0), mx.gpu(1)], workspaces.measure, []
    norm = gluon.contrib.nn.SyncBatchNorm(16, num_devices=2)
    net = nets.stack(nn.Conv2D(16, 3, in_channels=3), norm, nn.Conv2D(16, 3, in_channels=16))
    net.initialize(ctx=devices)
    trainer = autofit.Trainer(nets.in_mode(net, "hybrid"), "sgd", remember=False)
    with mock.patch.object(
        workspaces, "measure", lambda *args: found.append(record.is_in_collective) or measure(*args)
    ):
        for sizes in ((8, 8), (8, 8), (8, 7)):
            with autograd.record():
                outputs = [net(nd.ones((rows, 3, 32, 32), device)) for rows, device in zip(sizes, devices)]
            autograd.backward(outputs)
            trainer.step(sum(sizes))
    nd.waitall()
    return found


def test_no_trial_frees_a_workspace_while_a_sync_batchnorm_waits():
    assert set(card.on_card(trials_with_an_uneven_last_batch, mib=1024, cards=2)) == {False}


def prediction_with_a_fused_rnn():
    with mx.gpu():
        net = nets.ready(lambda: nets.stack(gluon.rnn.LSTM(512, 2, input_size=8), nn.Dense(4000, flatten=False)))
        x = nd.zeros((50, 64, 8))
        nd.dot(x[0], x[0].T).wait_to_read()
        with autofit.enable():
            net(x).log_softmax().sum().asscalar()
            return session.running().runtime.reporter.fullest.peak, card.read().peak - FIXED_MIB * MIB


def test_a_fused_rnn_takes_its_training_reserve_in_prediction_too():
    expected, true = card.on_card(prediction_with_a_fused_rnn, env={**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": "Unpooled"})
    assert expected > 0.95 * true


def prediction_with_a_large_workspace(limit):
    with mx.gpu():
        net = nets.ready(lambda: nn.Conv2D(256, 3, padding=1, in_channels=256))
        _trainer = autofit.Trainer(net, "sgd", memory_limit=limit)
        net(nd.zeros((8, 256, 48, 48))).asnumpy()
    return card.read().peak - FIXED_MIB * MIB


def test_no_trial_of_a_workspace_passes_the_limit():
    """The limit has room for a trial's arrays, but not for its workspace too."""
    env, limit = {**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}, 146 * MIB
    assert card.on_card(prediction_with_a_large_workspace, limit, env=env) <= limit


def check_of_a_wide_convolution(limit):
    with mx.gpu():
        net = nets.ready(lambda: nets.stack(nn.Conv2D(512, 3, padding=1, in_channels=2048), nn.Dense(2)))
        _trainer = autofit.Trainer(net, "sgd", memory_limit=limit, micro_batch=1)
        nets.backward(net, nd.zeros((2, 2048, 16, 16)), nd.zeros(2))
        nd.waitall()
    return card.read().peak - FIXED_MIB * MIB


@pytest.mark.filterwarnings("ignore:MXNet accumulates")
def test_the_check_of_accumulation_keeps_its_workspace_within_the_limit():
    env, limit = {**VALUELESS, "MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}, 180 * MIB
    assert card.on_card(check_of_a_wide_convolution, limit, env=env) <= limit


def tanh_layers(count):
    return nets.ready(lambda: nets.stack(*(nn.Dense(256, "tanh", in_units=256) for _ in range(count))))


def critic_steps(is_fitted, review_seconds=30):
    """As in WGAN, `fake` holds the generator's graph of the last step until this one has a new one."""
    Gpu.review_seconds = review_seconds
    with mx.gpu():
        generator, critic = tanh_layers(24), tanh_layers(16)
        trainer = autofit.Trainer(critic, "sgd") if is_fitted else gluon.Trainer(critic.collect_params(), "sgd")
        _other = autofit.Trainer(generator, "sgd") if is_fitted else None
        x, reasons = nd.zeros((8192, 256)), set()
        for _ in range(4):
            with autograd.record():
                fake = generator(x)
                loss = critic(fake.detach())
            loss.backward()
            trainer.step(len(x))
            nd.waitall()
            reasons.add(is_fitted and trainer.plan.reason)
    return reasons, card.read()


@pytest.mark.parametrize("review_seconds", [0, 30])
def test_a_graph_that_the_script_is_about_to_drop_does_not_split_a_step_that_fits(review_seconds):
    """Plain Gluon's peak varies by 120 MiB from run to run. The card holds its highest, but not the old graph too."""
    settings = {"mib": card_with(980 * MIB), "env": VALUELESS}
    assert not card.on_card(critic_steps, False, **settings)[1].refusals
    reasons, figures = card.on_card(critic_steps, True, review_seconds, **settings)
    assert reasons == {"the whole batch fits"} and not figures.refusals
