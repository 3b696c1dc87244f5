"""The memory model against the allocator's true peak, on the CPU and on the simulated card."""

import functools

import pytest

from autofit.sizes import MIB
from tests.support.card import on_card
from tests.support.isolation import isolated

from .cases import NETS, OPERATORS
from .truth import compare

LOW, HIGH = 0.97, 1.1


def _of_operator(name):
    return compare(*OPERATORS[name])


def _of_net(name, hybridize=False, **options):
    build, shape = NETS[name]
    return compare(functools.partial(build, hybridize), shape, as_written=hybridize, **options)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_never_reads_low(name):
    true, model = isolated(_of_operator, name)
    assert LOW * true.peak <= model.peak <= 1.6 * true.peak + MIB
    assert model.workspace >= true.workspace - MIB / 8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("conv, one row", {}),
        ("MobileNet", {"grad_req": "add"}),
        ("wide output", {"grad_req": "add"}),
        ("words, 32", {}),
        ("words, 200", {"training": False}),
        ("transformer", {}),
        ("unrolled GRU", {}),
        ("autoencoder", {}),
        ("U-Net", {"hybridize": True}),
        ("its own loss", {"hybridize": True}),
        ("words, 200", {"hybridize": True}),
    ],
)
def test_a_net(name, options):
    true, model = isolated(_of_net, name, **options)
    assert LOW * true.peak <= model.peak <= HIGH * true.peak


@pytest.mark.parametrize(("name", "hybridize"), [("conv, live", False), ("words, 32", False), ("U-Net", True)])
def test_a_net_on_the_card(name, hybridize):
    """Without the pool, the driver's peak is that of the living arrays. It moves in slabs of 2 MiB."""
    true, model = on_card(_of_net, name, hybridize, gpu=True, env={"MXNET_GPU_MEM_POOL_TYPE": "Unpooled"})
    assert LOW * true.peak <= model.peak <= HIGH * true.peak + 4 * MIB
