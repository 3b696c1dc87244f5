"""What stays on each simulated card from step to step, by the books and by the driver."""

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.sizes import MIB
from tests.support import card, nets


def books_and_driver(cards, options):
    """The books are read before the store exists."""
    devices = [mx.gpu(at) for at in range(cards)]
    for device in devices:
        mx.nd.dot(*[mx.nd.ones((2, 2), device)] * 2).wait_to_read()
    before = [card.read(at).held for at in range(cards)]
    net = nets.stack(*(nn.Dense(units, use_bias=False) for units in (1024, 4096, 512, 2048, 512)))
    net.initialize(ctx=devices)
    trainer = autofit.Trainer(net, "adam", **options)
    with autograd.record():
        losses = [net(x) for x in gluon.utils.split_and_load(nets.numbers(cards, 1024), devices)]
    autograd.backward(losses)
    books = [session.running().runtime.tracker.persistent(str(device)).trained for device in devices]
    trainer.step(cards)
    mx.nd.waitall()
    return books, [card.read(at).held - before[at] for at in range(cards)]


@pytest.mark.parametrize(
    "cards, options", [(2, {}), (4, {}), (3, {"update_on_kvstore": False}), (2, {"kvstore": "local"}), (1, {})]
)
def test_the_stores_buffers_count_on_the_card_that_holds_them(cards, options):
    env = {"MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}
    books, driver = card.on_card(books_and_driver, cards, options, cards=cards, env=env)
    assert books == pytest.approx(driver, abs=2 * MIB)
