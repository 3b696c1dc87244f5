"""One sample under a real limit, or on a card, that is far too small for it."""

import re
import warnings
from unittest import mock

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.devices.host import Claims
from autofit.sizes import MIB, parse_size
from benchmarks.pace import models
from benchmarks.pace import nets as large_nets
from tests.support import card, memcap, nets
from tests.support.isolation import isolated

VALUELESS = {"SIMGPU_VALUES_MIB": 0.01}
BY_PIXEL = gluon.loss.SoftmaxCrossEntropyLoss(axis=1)


def segmenting(norm, shape=(1, 512, 256)):
    x, y = nets.numbers(shape[0], 1, *shape[1:]), nets.labels(3, *shape)
    return nets.ready(lambda: large_nets.UNet(16, 2, norm), "hybrid", x[:1, :, :8, :8]), lambda net: BY_PIXEL(net(x), y)


def reading(build, steps):
    words = nets.labels(20, steps, 1)
    return nets.ready(build, "hybrid", words[:2]), lambda net: nets.cross_entropy(
        net(words).reshape((steps, -1)), words[:, 0] % 2
    )


# Each with the share of plain Gluon's peak that it gets.
PROGRAMS = {
    "no statistics": (lambda: segmenting(lambda: nn.HybridLambda("identity")), 1 / 8),
    "BatchNorm": (lambda: segmenting(nn.BatchNorm), 1 / 8),
    "InstanceNorm, two samples": (lambda: segmenting(nn.InstanceNorm, (2, 256, 256)), 1 / 8),
    "attention": (lambda: reading(lambda: large_nets.transformer(20, 32, 2, 2), 2048), 1 / 8),
    "LSTM": (lambda: reading(lambda: large_nets.WordModel(20, 64, 0), 8000), 1 / 4),
}


def trained(name, limit=None):
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    net, loss_of = PROGRAMS[name][0]()
    nd.waitall()
    before = memcap.live()
    memcap.reset_peak()
    _trainer = limit and autofit.Trainer(net, "sgd", memory_limit=limit)
    for _ in range(2):
        with autograd.record():
            loss = loss_of(net)
        loss.backward()
        nd.waitall()
    return memcap.peak() - before, nets.gradient(net)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_has_plain_gluons_gradient_within_the_limit(name):
    plain_peak, want = isolated(trained, name)
    peak, got = isolated(trained, name, limit := int(plain_peak * PROGRAMS[name][1]))
    assert peak <= limit and nets.error(got, want) < (1e-2 if "Norm" in name else 1e-3)


def filters(channels):
    layers = (nn.Conv2D(channels, 3, padding=1, activation="relu") for _ in range(3))
    return nets.ready(lambda: nets.stack(*layers, nn.Conv2D(1, 1)), "hybrid", nd.zeros((1, 1, 4, 4)))


def predicted(limit):
    net, x = filters(16), nets.numbers(1, 1, 700, 900)
    if limit:
        autofit.enable(memory_limit=limit)
    before = memcap.live()
    memcap.reset_peak()
    return net(x).asnumpy(), memcap.peak() - before


def test_a_photograph_streams_through():
    (want, plain_peak), (got, peak) = isolated(predicted, None), isolated(predicted, 24 * MIB)
    assert nets.error(got, want) < 1e-5 and peak <= 24 * MIB < plain_peak / 4


def with_too_many_elements():
    warnings.simplefilter("error", autofit.AutofitWarning)
    with mx.gpu():
        net = filters(64)
        autofit.enable()
        return net(nd.zeros((1, 1, 6000, 6000))).asnumpy().shape, card.read().refusals


def test_an_activation_may_have_more_elements_than_mxnet_can_index():
    assert 64 * 6000 * 6000 > 2**31
    assert card.on_card(with_too_many_elements, mib=40_000, env=VALUELESS) == ((1, 1, 6000, 6000), 0)


def on_a_small_card(build, length):
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    with mx.gpu():
        model = build(length)
        model.net.initialize(mx.init.Zero())
        trainer = autofit.Trainer(model.net, *model.optimizer)
        for _ in range(2):
            before = card.pinnings()
            with autograd.record():
                loss = model.loss(model.net(model.x))
            loss.backward()
            trainer.step(1)
    return trainer.plan, card.read().refusals, card.pinnings() - before


def a_wide_volume(side):
    net = nets.stack(nn.Conv3D(4096, 3, padding=1, activation="relu"), nn.Conv3D(1, 1))
    return models.Model(net, nd.zeros((1, 1, side, side, side)), lambda out: out.square().mean())


def with_anchors(side):
    def ramp(F, x):
        return F.broadcast_add(x, F.arange(side).reshape((1, 1, 1, -1)))

    net = nets.stack(nn.Conv2D(64, 3, padding=1), nn.HybridLambda(ramp), nn.Activation("relu"), nn.Conv2D(1, 1))
    return models.Model(net, nd.zeros((1, 1, side, side)), lambda out: out.square().mean())


def test_a_plan_on_the_card_may_have_an_operator_without_inputs():
    plan, refusals, _ = card.on_card(on_a_small_card, with_anchors, 512, mib=card.card_with(120 * MIB), env=VALUELESS)
    assert "strips" in plan.reason and not refusals


def test_a_real_unet_trains_in_a_thirtieth_of_its_need_and_pins_nothing_once_steady():
    plan, refusals, pinnings = card.on_card(
        on_a_small_card, models.unet, 512, mib=card.card_with(600 * MIB), env=VALUELESS
    )
    assert plan.is_exact and "strips" in plan.reason and not refusals and not pinnings


def test_a_second_axis_is_cut_where_the_thinnest_strip_is_too_large():
    plan, refusals, _ = card.on_card(on_a_small_card, a_wide_volume, 48, mib=card.card_with(80 * MIB), env=VALUELESS)
    assert any("tiles" in stage for stage in plan.stages) and not refusals


def on_a_full_host(limit):
    """A large picture and then a small one. Gives what is said of the first, and the error of those that train."""
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    (net, large), (_, small) = segmenting(nn.BatchNorm), segmenting(nn.BatchNorm, (1, 32, 64))

    def gradient(loss_of):
        with autograd.record():
            loss = loss_of(net)
        loss.backward()
        return nets.gradient(net)

    wanted, room_for, message, errors = {each: gradient(each) for each in (large, small)}, Claims.room_for, "", []
    full = mock.patch.object(Claims, "room_for", lambda *args: room_for(*args)._replace(free=MIB))
    with full, autofit.Trainer(net, "sgd", memory_limit=limit):
        for loss_of, want in wanted.items():
            try:
                errors.append(nets.error(gradient(loss_of), want))
            except autofit.DoesNotFitError as refusal:
                message = str(refusal)
    return message, errors


def test_a_refusal_names_the_place_and_a_limit_that_works_and_the_next_picture_trains():
    message, (error,) = isolated(on_a_full_host, "32MiB")
    assert re.search(
        r"A batch of one does not fit.*An exact plan would fit by offloading .* has room for 1 MiB", message
    )
    limit = parse_size(re.search(r'memory_limit="(.+?)"', message)[1])
    message, errors = isolated(on_a_full_host, limit)
    assert not message and limit < isolated(trained, "BatchNorm")[0] / 2 and max(error, *errors) < 1e-2
