"""Recomputation changes neither the gradient nor the running statistics, and the planner uses it where it helps."""

import functools
import os
import re

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

import autofit
from autofit.devices import recovery as failures

from ..support import memcap
from ..support.card import on_card
from ..support.isolation import isolated
from ..support.memcap import MIB
from ..support.nets import MODES, backward, error, gradient, labels, numbers, ready, stack, weights


def deep(layers=24, norm=nn.BatchNorm):
    blocks = [
        each for _ in range(layers) for each in (nn.Conv2D(64, 1, in_channels=64), norm(axis=1), nn.Activation("tanh"))
    ]
    return stack(*blocks, nn.GlobalAvgPool2D(), nn.Dense(4))


def resnet():
    return vision.ResNetV1(vision.BasicBlockV1, [2, 2], [8, 8, 16], classes=4, thumbnail=True)


class Stepwise(gluon.Block):
    def __init__(self):
        super().__init__()
        self.cell, self.out = gluon.rnn.LSTMCell(8, input_size=5), nn.Dense(4, in_units=8)

    def forward(self, x):
        state = self.cell.begin_state(len(x))
        for step in range(x.shape[1]):
            out, state = self.cell(x[:, step], state)
        return self.out(out)


NETS = {"chain": (lambda: deep(6), (6, 64, 3, 1)), "residual": (resnet, (6, 3, 8, 8)), "cells": (Stepwise, (6, 9, 5))}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NETS)
def test_with_a_plain_trainer_it_trains_the_same(name, mode, caplog):
    build, shape = NETS[name]
    x, y, runs = numbers(*shape), labels(4, 6), []
    for wrap in (lambda net: net, autofit.recompute):
        net = wrap(ready(build, mode))
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
        for _ in range(2):
            backward(net, x, y)
            trainer.step(6)
        runs.append((gradient(net), weights(net)))
    assert "recomputed" in caplog.text
    assert max(map(error, *runs)) < 1e-5


def test_names_files_and_export_are_unchanged(tmp_path):
    x, y = numbers(6, 3, 8, 8), labels(4, 6)
    net = ready(resnet, "hybrid")
    names = list(net.collect_params())
    backward(autofit.recompute(net), x, y)
    net.export(str(tmp_path / "net"))
    net.save_parameters(str(tmp_path / "saved"))
    loaded = resnet()
    loaded.load_parameters(str(tmp_path / "saved"))
    exported = gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params"))
    assert list(net.collect_params()) == names
    assert max(error(each(x).asnumpy(), net(x).asnumpy()) for each in (loaded, exported)) < 1e-5


def statistics_move_once_a_step(options):
    class Norm(nn.Block):
        def __init__(self):
            super().__init__()
            self.gamma, self.beta = (self.params.get(name, shape=(64,), init="ones") for name in ("gamma", "beta"))
            self.mean, self.var = (
                self.params.get(f"running_{name}", shape=(64,), init="ones", grad_req="null")
                for name in ("mean", "var")
            )

        def forward(self, x):
            arrays = [param.data() for param in (self.gamma, self.beta, self.mean, self.var)]
            return nd.BatchNorm(x * 2, *arrays, fix_gamma=False).tanh()

    def build():
        net = nn.Sequential()
        net.add(*(Norm() for _ in range(8)))
        return net

    x, net, plain = numbers(6, 64, 3, 1) + 1, ready(build), ready(build)
    with autofit.Trainer(net, "sgd", batchnorm="per_micro_batch", **options) as trainer:
        for _ in range(2):
            with autograd.record():
                out = net(x)
            out.backward()
    for _ in range(2):
        with autograd.record():
            out = plain(x)
        out.backward()
    assert trainer.plan.recompute == ("recompute" in options)
    # After a split, only the first layer has seen what it would have seen in the whole batch.
    compared = (net[0], plain[0]) if "micro_batch" in options else (net, plain)
    assert error(*map(weights, compared)) < 1e-5


def on_the_card(options):
    with mx.gpu():
        statistics_move_once_a_step(options)


@pytest.mark.parametrize("where", ["cpu", "card"])
@pytest.mark.parametrize("options", [{"recompute": True}, {"micro_batch": 3}, {"micro_batch": 3, "recompute": True}])
def test_statistics_move_once_a_step_whether_in_backward_or_with_cudnn_in_forward(where, options):
    statistics_move_once_a_step(options) if where == "cpu" else on_card(on_the_card, options)


def test_the_mirror_variable_asks_for_recomputation_and_is_hidden_from_mxnet(monkeypatch):
    monkeypatch.setenv("MXNET_BACKWARD_DO_MIRROR", "1")
    net = ready(lambda: deep(6), "hybrid")
    with autofit.Trainer(net, "sgd") as trainer:
        backward(net, numbers(6, 64, 3, 1), labels(4, 6))
        assert trainer.plan.recompute and os.environ["MXNET_BACKWARD_DO_MIRROR"] == "0"
    assert os.environ["MXNET_BACKWARD_DO_MIRROR"] == "1"


def capped(limit, rows, length, live, layers=30, **options):
    """The gradient, the plan or refusal, the peak and the refused allocations."""
    net = ready(lambda: deep(layers, functools.partial(nn.BatchNorm, use_global_stats=not live)), "hybrid")
    x, y = numbers(rows, 64, length // 16, 16), labels(4, rows)
    memcap.set_cap(limit or 0)
    trainer = autofit.Trainer(net, "sgd", memory_limit=limit, **options) if limit or options else None
    try:
        backward(net, x, y)
    except autofit.AutofitError as refusal:
        return refusal
    return gradient(net), trainer and trainer.plan, memcap.peak(), memcap.refusals()


def test_live_batchnorm_is_recomputed_whole_before_it_is_split():
    want, _, peak, _ = isolated(capped, None, 32, 128, True)
    plans = []
    for share in (0.4, 0.6):
        got, plan, _, refusals = isolated(capped, int(peak * share), 32, 128, True)
        assert (plan.micro_batch, plan.recompute, refusals) == (32, True, 0)
        assert error(got, want) < 1e-5
        plans.append(plan)
    assert plans[0].peak < plans[1].peak  # with more room, less is recomputed


def test_exact_refuses_with_a_limit_that_does():
    refusal = isolated(capped, 24 * MIB, 16, 256, True, batchnorm="exact", recompute=False)
    assert isinstance(refusal, autofit.DoesNotFitError)
    limit = int(re.search(r'memory_limit="(\d+)MiB"', str(refusal))[1]) * MIB
    _, plan, _, refusals = isolated(capped, limit, 16, 256, True, batchnorm="exact", recompute=False)
    assert (plan.is_exact, plan.recompute, refusals) == (True, False, 0)


def test_split_and_recomputed_when_one_sample_does_not_fit():
    want = isolated(capped, None, 3, 4096, False)[0]
    one_sample = isolated(capped, None, 1, 4096, False)[2]
    got, plan, _, refusals = isolated(capped, int(one_sample * 0.4), 3, 4096, False)
    assert (plan.micro_batch, plan.recompute, refusals) == (1, True, 0)
    assert error(got, want) < 1e-5


def test_activations_grow_far_slower_than_depth():
    shallow, deeper = (isolated(capped, None, 8, 256, True, layers, recompute=True)[2] for layers in (9, 81))
    assert deeper < 3.5 * shallow


def left_by_an_unused_call():
    net, x = autofit.recompute(ready(lambda: deep(30), "hybrid")), numbers(16, 64, 16, 16)
    live = []
    for _ in range(6):
        with autograd.record():
            net(x)
        failures.settle(x.context)
        live.append(memcap.live())
    return live


def test_calls_without_backward_leave_no_segments_behind():
    live = isolated(left_by_an_unused_call)
    assert live[-1] - live[2] < MIB
