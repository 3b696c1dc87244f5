"""Several crowded cards, and a host that is too small for what they cannot hold."""

import os
import re
import resource
import subprocess
import sys

import mxnet as mx
import numpy as np
import psutil
import pytest
from mxnet import autograd, gluon, nd

import autofit
from autofit import session
from autofit.devices import recovery
from autofit.sizes import MIB
from tests.support import card, nets, simgpu

from .judging import (
    ROOM,
    WIDTH,
    Words,
    assert_alike,
    deep,
    fitted,
    initialised,
    judge,
    of_deep,
    plainly,
    sample,
    sampled_weights,
    some_words,
    train,
)


def on_two_cards(name, store, folder=None):
    devices = [mx.gpu(0), mx.gpu(1)]
    net = initialised({"deep": deep, "shallow": lambda: deep(6), "words": Words}[name](), devices)
    store = {**store, "kvstore": mx.kv.create("device")} if store.get("kvstore") == "made" else store
    trainer, first = gluon.Trainer(net.collect_params(), "adam", {"epsilon": 1e-3}, **store), None
    if folder and (folder / "states").exists():
        trainer.load_states(str(folder / "states"))
    for step in range(2):
        x, y = (some_words(4, 3, seed=step),) * 2 if name == "words" else (nets.numbers(8, WIDTH), nets.labels(9, 8))
        with autograd.record():
            losses = [
                nets.cross_entropy(net(a), b) for a, b in zip(*(gluon.utils.split_and_load(e, devices) for e in (x, y)))
            ]
        for loss in losses:
            loss.backward()
        first = sampled_weights(net) if first is None else first
        if store.get("update_on_kvstore") is False:
            trainer.allreduce_grads()
            for device in devices:
                gluon.utils.clip_global_norm([param.grad(device) for param in nets.trained(net)], 0.1)
            trainer.update(8)
        else:
            trainer.step(8)
    for param in nets.trained(net):
        assert [each.context for each in param.list_data()] == devices and np.array_equal(
            *map(sample, param.list_data())
        )
    if folder and not (folder / "states").exists():
        trainer.save_states(str(folder / "states"))
    return {"moved": sampled_weights(net) - first}


@pytest.mark.parametrize(
    ("name", "store"),
    [
        ("deep", {}),
        ("words", {"update_on_kvstore": False}),
        ("shallow", {"kvstore": "made"}),
        ("words", {"kvstore": "local"}),
    ],
)
def test_the_exchange_of_gradients_keeps_to_the_cards(name, store):
    judge(on_two_cards, name, store, cards=2)


def test_a_stores_states_resume(tmp_path):
    plainly(on_two_cards, "deep", {}, tmp_path, cards=2)
    judge(on_two_cards, "deep", {}, tmp_path, cards=2)


def test_compression_is_refused_before_training():
    with pytest.raises(AssertionError, match=r"DoesNotFitError.*cannot sum on the host.*Leave out compression_params"):
        fitted(on_two_cards, "deep", {"compression_params": {"type": "2bit"}}, cards=2)


def with_a_small_host(spare):
    net = initialised(deep(64))
    net(nets.numbers(2, WIDTH)).wait_to_read()
    before, trainer = sampled_weights(net), gluon.Trainer(net.collect_params(), "adam")
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + spare, resource.RLIM_INFINITY))
    with pytest.raises(
        autofit.DoesNotFitError,
        match=r"host cannot take the rest: that is 2\d\d MiB more, and the host's memory has room for",
    ):
        train(net, of_deep, trainer=trainer)
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
    assert np.array_equal(sampled_weights(net), before)
    return train(net, of_deep, trainer=trainer)


def test_a_host_that_is_too_small_refuses_before_any_update_and_more_memory_helps():
    results, _ = fitted(with_a_small_host, 160 * MIB)
    assert results["moved"].any()


def squeezed(is_squeezed):
    net = initialised(deep())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"epsilon": 1e-3})
    first = train(net, of_deep, trainer=trainer)
    if is_squeezed:
        nd.waitall()
        mx.gpu().empty_cache()
        card.others_hold(card.read().free - 18 * MIB)
    return {**train(net, of_deep, trainer=trainer, steps=3), "first": first["moved"]}


def _enabled(*args):
    mx.random.seed(1)
    with mx.gpu(), autofit.enable():
        return squeezed(*args)


def test_weights_give_way_when_another_process_takes_the_steps_room():
    assert_alike(card.on_card(_enabled, True, mib=card.card_with(5 * ROOM)), plainly(squeezed, False))


def with_a_store_on_one_card():
    net = initialised(deep())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"epsilon": 1e-3}, mx.kv.create("device"))
    return train(net, of_deep, trainer=trainer)


def test_one_card_does_without_the_scripts_store():
    judge(with_a_store_on_one_card)


def taken_and_counted_after_leaving_a_store(is_held):
    with mx.gpu(), autofit.enable():
        net, store, runtime = initialised(deep()), mx.kv.create("device"), session.running().runtime
        trainer = gluon.Trainer(net.collect_params(), "adam", {"epsilon": 1e-3}, store)
        store = store if is_held else None
        train(net, of_deep, trainer=trainer)
        runtime.keeper.crowd("gpu(0)")
        recovery.settle(mx.gpu())
        mx.gpu().empty_cache()
        return card.read().held / MIB - card.FIXED_MIB, runtime.tracker.budget("gpu(0)").present / MIB


@pytest.mark.parametrize("is_held", [True, False])
def test_a_replaced_store_keeps_only_its_buffers_and_they_count_while_the_script_holds_it(is_held):
    taken, counted = card.on_card(taken_and_counted_after_leaving_a_store, is_held, mib=8000)
    weights = 24
    assert taken == pytest.approx((2 + is_held) * weights, abs=4)
    assert counted == pytest.approx(taken + 2 * weights, abs=4)  # Adam's state is to come back


TOO_LARGE = """
import resource, mxnet as mx, psutil
mx.nd.zeros(1, mx.gpu()).wait_to_read()
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (600 << 20),) * 2)
print("started", flush=True)
mx.gluon.nn.Embedding(1_000_000, 256).initialize(ctx=mx.gpu())
"""


def test_a_table_that_is_too_large_for_the_host_is_refused_at_once_and_the_script_not_restarted(tmp_path):
    (script := tmp_path / "script.py").write_text(TOO_LARGE)
    environment = {**os.environ, **simgpu.environment(), "SIMGPU_MIB": "512"}
    ended = subprocess.run(
        [sys.executable, "-m", "autofit", "run", script], env=environment, capture_output=True, text=True
    )
    assert ended.returncode and ended.stdout.count("started") == 1
    assert re.search(r"DoesNotFitError.*that is 1\.\d+ GiB more, and the host's memory has room for \d+", ended.stderr)
