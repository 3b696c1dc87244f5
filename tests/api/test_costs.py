"""What a plan says of itself."""

import logging
import re
import threading

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit
from autofit import session
from autofit.execution.executor import Executor
from autofit.graph.memory import Backend
from autofit.internals import places
from autofit.planning.plan import Plan
from autofit.residence.slices import Traffic
from autofit.sizes import MIB, parse_size
from autofit.stepping import reporting
from autofit.stepping.describing import with_traffic
from tests.support import card, nets
from tests.support.isolation import isolated

pytestmark = pytest.mark.filterwarnings("ignore:To keep BatchNorm exact")


def stepped(net, x, y, optimizer="sgd", **options):
    with autofit.Trainer(net, optimizer, **options) as trainer:
        for _ in range(2):
            nets.backward(net, x, y)
            trainer.step(len(x))
    return trainer.plan


def wide():
    return nets.stack(*(nn.Dense(1024, "tanh", in_units=1024) for _ in range(12)), nn.Dense(10))


def shown_and_chosen(build, shape, limit, ctx):
    with ctx:
        net = nets.ready(build, "hybrid")
        shown = autofit.estimate(net, (1, *shape[1:]), optimizer="adam", method="shapes", ctx=ctx).plan(shape[0], limit)
        return shown, stepped(net, nets.numbers(*shape), nets.labels(10, shape[0]), "adam", memory_limit=limit)


@pytest.mark.parametrize(
    ("build", "shape", "limit", "is_on_card", "offloads"),
    [
        (nets.conv, (32, 3, 48, 48), "16MiB", False, False),
        (wide, (8, 1024), "130MiB", False, True),
        (nets.conv, (64, 3, 48, 48), "40MiB", True, False),
        (wide, (8, 1024), "64MiB", True, True),
    ],
)
def test_the_trainer_and_an_estimate_agree_on_the_cost(build, shape, limit, is_on_card, offloads):
    run, ctx = (card.on_card, mx.gpu()) if is_on_card else (isolated, mx.cpu())
    shown, chosen = run(shown_and_chosen, build, shape, limit, ctx)
    assert shown.strategy == chosen.strategy and bool(chosen.offloaded) == offloads and chosen.slowdown > 1
    for name in "slowdown", "moved", "offloaded":
        assert getattr(chosen, name) == pytest.approx(getattr(shown, name), rel=0.15)


def plan_of_large_weights(clips):
    with mx.gpu():
        net, x, y = nets.ready(wide, "hybrid"), nets.numbers(8, 1024), nets.labels(10, 8)
        with autofit.Trainer(net, "sgd", memory_limit="48MiB") as trainer:
            for _ in range(3):
                nets.backward(net, x, y)
                gradients = [each.grad() for each in nets.trained(net)]
                if clips:
                    gluon.utils.clip_global_norm(gradients, 1e-3)
                trainer.step(len(x))
            away = [4 * each.size for each in gradients if places.is_away(each)]
            return trainer.plan, away, session.running().runtime.keeper.scripts_traffic.get("gpu(0)")


def test_the_cost_includes_what_the_script_does_to_gradients_on_the_host():
    (plain, *_), (clipped, away, traffic) = (card.on_card(plan_of_large_weights, clips) for clips in (False, True))
    # They come for the norm, and come and go for the scaling.
    assert sum(away) > 20 * MIB and clipped.moved - plain.moved == pytest.approx(3 * sum(away), rel=0.05)
    assert traffic.operators == 2 * len(away) and clipped.slowdown != plain.slowdown


@pytest.mark.parametrize(
    ("traffic", "slowdown"),
    [
        (Traffic(120_000_000, 0, 1), 6),  # 10 ms on the bus, which plain Gluon is spared
        (Traffic(0, 0, 111), 3),  # 10 ms of the script's thread, which plain Gluon takes too
    ],
)
def test_the_scripts_transfers_raise_the_slowdown_and_its_operators_lower_it(traffic, slowdown):
    plan, gpu = Plan((8,), False, 0, 0, "", slowdown=5.0), Backend(gpu=True, mkldnn=False)
    assert with_traffic(plan, traffic, 0.01, gpu).slowdown == pytest.approx(slowdown, rel=0.02)


def test_a_step_that_fits_costs_nothing():
    plan = stepped(nets.ready(nets.conv), nets.numbers(2, 3, 8, 8), nets.labels(10, 2))
    assert (plan.strategy, plan.slowdown, plan.moved, plan.offloaded) == ("whole", 1, 0, 0)


def told_and_followed():
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("autofit").addHandler(handler)
    x, y = nets.numbers(8, 1024), nets.labels(10, 8)
    slow = stepped(nets.ready(wide, "hybrid"), x, y, "adam", memory_limit="130MiB")
    (told,) = (each for each in said if "is expected to take" in each)
    limit = re.search(r'memory_limit="(\w+)"', told)[1]
    return slow, told, stepped(nets.ready(wide, "hybrid"), x, y, "adam", memory_limit=limit)


def test_a_slow_plan_is_told_once_with_a_limit_that_ends_it():
    slow, told, followed = isolated(told_and_followed)
    assert f"{slow.slowdown:.1f} times" in told and slow.slowdown > 2 >= followed.slowdown


def resnet_plan():
    net = nets.ready(lambda: gluon.model_zoo.vision.resnet18_v1(classes=10, thumbnail=True), "hybrid")
    with autofit.Trainer(net, "sgd", memory_limit="150MiB") as trainer, autograd.record():
        loss = nets.cross_entropy(net(nd.zeros((64, 3, 32, 32))), nd.zeros(64))
        return loss.shape and trainer.plan


def test_a_printed_plan_has_a_few_groups_that_account_for_its_memory_and_time():
    plan = isolated(resnet_plan)
    groups = re.findall(
        r"^group \d+: .*?(?:(\d+) stages, )?\w+(?: to \w+)?; (.+?), .+? ms \((\d+)%\)$", str(plan), re.M
    )
    assert len(groups) == len(plan.stages) <= 12 and sum(int(count or 1) for count, _, _ in groups) > 24
    assert max(parse_size(peak) for _, peak, _ in groups) == pytest.approx(plan.peak, rel=0.01)
    assert sum(int(share) for _, _, share in groups) == pytest.approx(100, abs=len(groups))
    assert not re.search(r"(\s|_)_[a-z]", str(plan))


def test_the_logged_line_names_strips(caplog):
    net = nets.ready(lambda: nets.stack(nn.Conv2D(16, 3, activation="relu"), nn.Conv2D(10, 3), nn.GlobalAvgPool2D()))
    with caplog.at_level(logging.INFO, "autofit"), autofit.enable(memory_limit="16MiB"):
        net(nd.ones((1, 1, 768, 512))).asnumpy()
    assert (
        re.search(r"evaluation\): batch 1, micro-batch 1 \(.*\d+ strips", caplog.text) and "(whole" not in caplog.text
    )


def test_a_long_read_shows_progress(caplog, monkeypatch):
    run, told = Executor.run, threading.Event()
    monkeypatch.setattr(reporting, "_PATIENCE", 0.01)
    monkeypatch.setattr(
        caplog.handler, "emit", lambda record: "computing a value" in record.getMessage() and told.set()
    )
    monkeypatch.setattr(Executor, "run", lambda self: (told.wait(30), run(self))[1])
    with caplog.at_level(logging.INFO, "autofit"), autofit.enable(micro_batch=2):
        nets.ready(nets.conv)(nets.numbers(4, 3, 8, 8)).asnumpy()
    assert told.is_set()


def test_a_split_is_never_put_down_to_a_need_within_the_budget():
    found = autofit.estimate(nets.in_mode(nets.conv(), "hybrid"), (1, 3, 48, 48), method="shapes")
    plans = [found.plan(32, kib << 10) for kib in range(32 << 10, 128 << 10, 512)]
    needs = [(re.search("would need (.+?B)", plan.reason), plan.budget) for plan in plans]
    assert {plan.strategy for plan in plans} >= {"whole", "micro-batches"}
    assert all(parse_size(need[1]) >= 0.999 * budget for need, budget in needs if need)


class Reader(gluon.Block):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = rnn.LSTM(256, layout="NTC", input_size=4), nn.Dense(10, in_units=256)

    def forward(self, x):
        return self.out(self.lstm(x)[:, -1])


def refusal_of_a_long_recording():
    net = autofit.recompute(nets.ready(Reader), "16MiB")
    with pytest.raises(autofit.DoesNotFitError) as caught:
        nets.backward(net, nets.numbers(4, 2000, 4), nets.labels(10, 4))
    return str(caught.value)


def test_the_cause_is_what_takes_the_memory():
    said = isolated(refusal_of_a_long_recording)
    one_pass, cause = (
        parse_size(re.search(each, said)[1]) for each in (r"one pass (.+?),", r"RNN in \w+ takes (.+?B)")
    )
    assert cause > one_pass / 2


def test_a_search_that_widens_its_batch_is_logged(caplog):
    class Beams(gluon.Block):
        def __init__(self):
            super().__init__()
            self.hidden, self.out = nn.Dense(4096, "tanh", in_units=8), nn.Dense(8, in_units=4096)

        def forward(self, x):
            return self.out(self.hidden(x.repeat(512, axis=0))).reshape((len(x), -1)).topk(k=4)

    with caplog.at_level(logging.INFO, "autofit"), autofit.enable(memory_limit="10MiB"):
        nets.ready(Beams)(nets.numbers(1, 8)).asnumpy()
    assert re.search(r"evaluation\): batch 1, micro-batch 1 \(\d+ stages? in .*\d+ parts", caplog.text)
