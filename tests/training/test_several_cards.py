"""Simulated cards that differ in their room, and a net whose layers lie on two."""

from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.devices import host
from autofit.sizes import MIB
from autofit.stepping.reporting import Reporter
from tests.support import card, nets

SGD, ROWS, CARD_MIB = ("sgd", {"learning_rate": 0.05, "momentum": 0.9}), 160, 1024


def leave_room(mib, at):
    """Once the card has its context and its libraries' handles."""
    nd.dot(*[nd.ones((2, 2), mx.gpu(at))] * 2).wait_to_read()
    card.others_hold(card.read(at).free - 0.05 * CARD_MIB * MIB - mib * MIB, at)


def outcome(net):
    nd.waitall()
    weights = np.concatenate([param.list_data()[-1].asnumpy().ravel() for param in net.collect_params().values()])
    return weights, sum(card.read(at).refusals for at in range(2))


def trainer_of(net, is_fitted):
    return autofit.Trainer(net, *SGD) if is_fitted else gluon.Trainer(net.collect_params(), *SGD)


def on_unequal_cards(mode, is_fitted):
    devices, (build, x, y) = [mx.gpu(0), mx.gpu(1)], nets.workload("mlp", ROWS + 1)
    net = nets.ready(build, mode, x[:1])
    net.collect_params().reset_ctx(devices)
    if is_fitted:
        leave_room(32, 1)
    trainer = trainer_of(net, is_fitted)
    shares = list(zip(*(gluon.utils.split_and_load(each, devices, even_split=False) for each in (x, y))))
    for _ in range(3):
        with autograd.record():
            losses = [nets.cross_entropy(net(data), label) for data, label in shares]
        for loss in losses:
            loss.backward()
        trainer.step(ROWS + 1)
    return outcome(net)


class OnTwoCards(gluon.Block):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nets.stack(*(nn.Dense(128, "tanh", flatten=False) for _ in range(3))) for _ in "12")
        self.head = nn.Dense(10)
        self.first.initialize(ctx=mx.gpu(0))
        for block in (self.second, self.head):
            block.initialize(ctx=mx.gpu(1))

    def forward(self, x):
        return self.head(self.second(self.first(x).as_in_context(mx.gpu(1))).mean(axis=1))


def with_layers_on_two_cards(mode, is_fitted):
    mx.random.seed(0)
    net, (_, x, y) = nets.in_mode(OnTwoCards(), mode), nets.workload("mlp", ROWS)
    x, y = x.copyto(mx.gpu(0)), y.copyto(mx.gpu(1))
    net(x[:1])
    # One Trainer takes no parameters of different devices.
    parts = [block.collect_params() for block in (net.first, net.second, net.head)]
    trainers = [autofit.Trainer(net, *SGD, params=each) if is_fitted else gluon.Trainer(each, *SGD) for each in parts]
    if is_fitted:
        leave_room(48, 1)
    for _ in range(3):
        nets.backward(net, x, y)
        for trainer in trainers:
            trainer.step(ROWS)
    return outcome(net)


def noting_plans(train, mode):
    with mock.patch.object(Reporter, "plan") as report:
        return *train(mode, True), {device: plan for (plan, _, device, _), _ in report.call_args_list}


def fitted_plans(train, mode):
    """The last one of each card."""
    want, _ = card.on_card(train, mode, False, mib=CARD_MIB, cards=2)
    got, refusals, plans = card.on_card(noting_plans, train, mode, mib=CARD_MIB, cards=2)
    assert nets.error(got, want) < 1e-5 and not refusals
    return plans


@pytest.mark.parametrize("mode", ["imperative", "static"])
@pytest.mark.sampled(1)
def test_cards_of_unequal_room_each_have_their_own_plan(mode):
    plans = fitted_plans(on_unequal_cards, mode)
    assert len(plans["gpu(0)"].sizes) == 1 < len(plans["gpu(1)"].sizes)


@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
@pytest.mark.sampled(1)
def test_a_net_on_two_cards_fits_the_tighter(mode):
    (plan,) = fitted_plans(with_layers_on_two_cards, mode).values()
    assert len(plan.sizes) > 1


def offloading_on_both(host_mib):
    devices, (_, x, y) = [mx.gpu(0), mx.gpu(1)], nets.workload("conv", 128)
    net = nets.ready(lambda: nets.conv(live=True), "hybrid", x[:2])
    net.collect_params().reset_ctx(devices)
    shares = zip(*(gluon.utils.split_and_load(each, devices) for each in (x, y)))

    def room_outside(is_gpu):
        return host.Outside(host_mib * MIB - pinned(), "the host's memory", "Free the host's memory")

    def pinned():
        return sum(session.running().runtime.spill(str(each)).nbytes for each in devices)

    with autofit.Trainer(net, *SGD, memory_limit="24MiB") as trainer, mock.patch.object(
        host, "_room_outside", room_outside
    ):
        with autograd.record():
            losses = [nets.cross_entropy(net(data), label) for data, label in shares]
        autograd.backward(losses)
        trainer.step(len(x))
        return pinned() // MIB


def test_two_cards_do_not_count_on_the_same_memory_of_the_host():
    both = card.on_card(offloading_on_both, 4096, cards=2)
    assert both > 20
    with pytest.raises(Exception, match="the host's memory has room for"):
        card.on_card(offloading_on_both, both * 2 // 3, cards=2)
