import time

import mxnet as mx
import pytest

from autofit.devices import device_of
from autofit.selftest import scarcity
from autofit.sizes import MIB
from tests.support.card import on_card, read


def fill_and_give_back():
    gpu = device_of(mx.gpu(0))
    before = gpu.room()
    with scarcity._filled_card(mx.gpu(0), 500 * MIB):
        assert 500 * MIB <= gpu.room() < 516 * MIB
    mx.nd.waitall()
    time.sleep(0.02)  # the engine frees arrays just after its last wait has returned
    assert gpu.room() >= before and read().refusals == 0


@pytest.mark.parametrize("kind", ["Naive", "Round", "Unpooled"])
def test_a_card_is_filled_and_given_back(kind):
    on_card(fill_and_give_back, mib=24 * 1024, env={"MXNET_GPU_MEM_POOL_TYPE": kind})
