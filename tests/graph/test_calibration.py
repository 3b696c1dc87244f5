"""The memory model against the allocator's true peak, on the CPU and on the simulated card."""

import functools

import mxnet as mx
import pytest
from mxnet.gluon import rnn

from autofit.graph.kernels import recurrent
from autofit.graph.kernels.backend import Backend
from autofit.sizes import MIB
from tests.support.card import on_card
from tests.support.isolation import isolated

from .cases import NETS, OPERATORS
from .truth import compare, graph_of

LOW, HIGH = 0.97, 1.1


def _of_operator(name):
    return compare(*OPERATORS[name])


def _of_net(name, hybridize=False, **options):
    build, shape = NETS[name]
    return compare(functools.partial(build, hybridize), shape, eager=hybridize, **options)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_never_reads_low(name):
    true, model = isolated(_of_operator, name)
    assert LOW * true.peak <= model.peak <= 1.6 * true.peak + MIB
    assert model.workspace >= true.workspace - MIB / 8


def _of_a_projected_lstm():
    return compare(lambda: rnn.LSTM(512, projection_size=64), (32, 64, 64), training=False)


def test_an_lstm_with_projection():
    """In prediction, since MXNet trains it on real cards only."""
    true, model = isolated(_of_a_projected_lstm)
    assert LOW * true.peak <= model.peak <= 1.6 * true.peak + MIB


def test_cudnn_keeps_the_gates_of_a_projected_lstm_at_their_full_width():
    def reserve(**options):
        nodes, _ = graph_of(rnn.LSTM(512, **options), [(32, 64, 64)], mx.cpu(), training=True)
        (node,) = (each for each in nodes if each.op.name == "RNN")
        return recurrent.reserve(node, Backend(gpu=True, mkldnn=False), training=True).forward

    assert reserve(projection_size=64) == reserve() >= 32 * 64 * 4 * 512 * 4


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
        ("conv, first layers frozen", {"hybridize": True}),
        ("its own loss", {"hybridize": True}),
        ("words, 200", {"hybridize": True}),
    ],
)
def test_a_net(name, options):
    true, model = isolated(_of_net, name, **options)
    assert LOW * true.peak <= model.peak <= HIGH * true.peak


@pytest.mark.parametrize(("name", "hybridize"), [("conv, live", False), ("words, 32", False), ("U-Net", True)])
@pytest.mark.sampled(2)
def test_a_net_on_the_card(name, hybridize):
    """Without the pool, the driver's peak is that of the living arrays. It moves in slabs of 2 MiB."""
    true, model = on_card(_of_net, name, hybridize, gpu=True, env={"MXNET_GPU_MEM_POOL_TYPE": "Unpooled"})
    assert LOW * true.peak <= model.peak <= HIGH * true.peak + 4 * MIB
