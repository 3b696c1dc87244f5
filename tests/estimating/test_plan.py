"""The plan that an estimate shows is the one that the Trainer then chooses."""

import json
import re
import warnings

import mxnet as mx
import pytest
from mxnet import gluon
from mxnet.gluon import nn

import autofit
from autofit.cli import main
from tests.support import nets
from tests.support.isolation import isolated

ROWS, SHAPE = 32, (3, 40, 40)


def convnet(live=True):
    def layers():
        return nn.Conv2D(16, 1), nn.BatchNorm(use_global_stats=not live), nn.Activation("relu")

    return nets.stack(*(each for _ in range(8) for each in layers()), nn.GlobalAvgPool2D(), nn.Dense(10))


def estimate_of(net, **options):
    return autofit.estimate(nets.in_mode(net, "hybrid"), (1, *SHAPE), method="shapes", **options)


def shown_and_chosen(live, limit):
    warnings.simplefilter("ignore")
    net = nets.ready(lambda: convnet(live), "hybrid")
    shown = estimate_of(net).plan(ROWS, limit)
    with autofit.Trainer(net, "sgd", memory_limit=limit) as trainer:
        nets.backward(net, nets.numbers(ROWS, *SHAPE), nets.labels(10, ROWS))
        trainer.step(ROWS)
    return shown, trainer.plan


@pytest.mark.parametrize(
    "live, limit, strategy",
    [
        (True, "200MiB", "whole"),
        (False, "40MiB", "micro-batches"),
        (True, "50MiB", "checkpoints"),
        (True, "16MiB", "layer by layer"),
    ],
)
def test_the_trainer_chooses_the_plan_that_was_shown(live, limit, strategy):
    shown, chosen = isolated(shown_and_chosen, live, limit)
    assert shown.strategy == strategy
    assert (shown.sizes, shown.recompute, shown.is_exact) == (chosen.sizes, chosen.recompute, chosen.is_exact)
    assert shown.peak == pytest.approx(chosen.peak, rel=0.1)


def test_the_cost_rises_as_the_limit_falls():
    found = estimate_of(convnet())
    whole, recomputed, layered = (found.plan(ROWS, limit) for limit in ("200MiB", "50MiB", "16MiB"))
    assert 1 == whole.slowdown < recomputed.slowdown < layered.slowdown
    assert 0 == recomputed.moved < layered.offloaded < layered.moved
    assert "times plain Gluon's" in str(layered) and "layer by layer" in str(layered)


def test_a_refusal_gives_a_limit_that_does():
    found = estimate_of(convnet())
    with pytest.raises(autofit.DoesNotFitError) as refusal:
        found.plan(ROWS, "5MiB")
    assert found.plan(ROWS, re.search(r'memory_limit="(\w+)"', str(refusal.value))[1]).is_exact


def test_the_optimizers_state_is_offloaded_where_weights_are_the_bulk():
    net = nets.stack(*(nn.Dense(1024, in_units=1024) for _ in range(16)))
    plan = autofit.estimate(net, (1, 1024), optimizer="adam", method="shapes", ctx=mx.gpu()).plan(8, "200MiB")
    assert "optimizer state reside on the host" in plan.reason and plan.peak <= plan.budget
    assert plan.moved == 2 * plan.offloaded and (256 - 200) << 20 < plan.offloaded < 128 << 20  # as much stays as fits


def test_inference_and_recomputation_that_is_asked_for():
    assert estimate_of(convnet(), training=False).plan(1024, "64MiB").strategy == "micro-batches"
    assert estimate_of(convnet(), recompute=True).plan(ROWS, "1GiB").strategy == "checkpoints"


def test_a_net_that_reads_its_values_has_no_plan_and_keeps_its_report():
    class Reading(gluon.Block):
        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(4)

        def forward(self, x):
            return self.dense(x) * (1 + x.sum().asscalar())

    found = autofit.estimate(Reading(), (1, 4096))
    with pytest.raises(autofit.UsageError, match="only known once it runs"):
        found.plan(ROWS, "1GiB")
    assert "only known once it runs" in found.table([ROWS], "1GiB")


def test_the_command_shows_each_sizes_plan(capfd):
    args = f"estimate {__name__}:convnet --shape 1,3,40,40 --method shapes --batch-size 1,32 --memory-limit 16MiB"
    assert main(args.split()) == 0
    assert re.search(r"32 +layer by layer +\d+ +yes .* x plain", capfd.readouterr().out)
    assert main([*args.split(), "--json"]) == 0
    small, large = (batch["plan"] for batch in json.loads(capfd.readouterr().out)[0]["batches"])
    assert (small["strategy"], small["slowdown"]) == ("whole", 1)
    assert large["slowdown"] > 2 and large["moved_bytes"] and large["peak_bytes"] <= 16 << 20


def test_a_card_is_planned_by_a_cards_speeds_wherever_the_net_is():
    on_card, on_cpu = (estimate_of(convnet(), ctx=ctx).plan(1024, "400MiB") for ctx in (mx.gpu(), mx.cpu()))
    card_ms, cpu_ms = (
        sum(float(each.replace(",", "")) for each in re.findall(r"([\d,.]+) ms", str(plan)))
        for plan in (on_card, on_cpu)
    )
    assert card_ms / on_card.slowdown < cpu_ms / on_cpu.slowdown / 20
