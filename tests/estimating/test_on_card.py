"""Estimates on the simulated card, judged by the driver's count for plain Gluon."""

import mxnet as mx
import pytest

import autofit
from autofit.sizes import MIB
from benchmarks.estimates import METHODS, judge_on_card
from tests.residence.judging import WIDTH, deep, initialised, of_deep, train
from tests.support import card


@pytest.mark.parametrize("name", ["resnet18_v1", "cifar_resnext29_32x4d"])
def test_both_methods_count_the_pools_rounding(name):
    row = judge_on_card(name)
    for method in METHODS:
        assert -0.03 < row[method] < 0.1 and "refused" not in row[f"max_batch, {method}"], row


def test_max_batch_leaves_room_for_a_fused_rnns_last_step():
    row = judge_on_card("GRU, fused", readings=5)
    assert all(int(row[f"max_batch, {method}"]) < row["batch"] for method in METHODS), row


def shown_and_chosen(limit):
    net = initialised(deep(), mx.gpu())
    shown = autofit.estimate(net, (1, WIDTH), optimizer="adam", ctx=mx.gpu(), method="shapes").plan(8, limit)
    with mx.gpu(), autofit.Trainer(net, "adam", memory_limit=limit) as trainer:
        train(net, of_deep, trainer=trainer)
        again = autofit.estimate(net, (1, WIDTH), optimizer="adam", ctx=mx.gpu()).plan(8, limit)
    return shown, again, trainer.plan


def test_an_estimate_plans_for_weights_that_outgrow_the_limit_also_once_they_are_on_the_host():
    *estimates, chosen = card.on_card(shown_and_chosen, 32 * MIB)
    for shown in estimates:
        assert "reside on the host" in shown.reason and shown.recompute == chosen.recompute
        assert shown.peak == pytest.approx(chosen.peak, rel=0.1) and 64 * MIB < shown.offloaded < 96 * MIB < shown.moved
