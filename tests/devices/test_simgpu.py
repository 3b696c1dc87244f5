"""The simulated card's own test: plain Gluon gives the CPU's values on it, and a card's known ways show."""

import os

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn, rnn

from autofit.sizes import GIB, MIB
from tests.support import card
from tests.support.card import on_card
from tests.support.isolation import Crashed, isolated

GPU = mx.gpu()
CELLS = {"LSTM": rnn.LSTMCell, "GRU": rnn.GRUCell, "RNN": lambda units, **named: rnn.RNNCell(units, "relu", **named)}


def gradients(net, x, run=None):
    x.attach_grad()
    with autograd.record():
        loss = ((run or net)(x) ** 2).sum()
    loss.backward()
    trained = [param for param in net.collect_params().values() if param.grad_req != "null"]
    return [x.grad.asnumpy(), *(param.grad().asnumpy() for param in trained)]


def error(found, wanted):
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted))


def convolutional_against_the_cpu(static):
    net, x = nn.HybridSequential(), nd.random.normal(shape=(6, 3, 12, 12))
    net.add(nn.Conv2D(8, 3, use_bias=False), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D())
    net.add(nn.Conv2DTranspose(4, 3, use_bias=False), nn.InstanceNorm(), nn.LeakyReLU(0.1), nn.Dense(5))
    net.initialize(mx.init.Xavier())
    wanted = gradients(net, x)
    net.collect_params().reset_ctx(GPU)
    net.hybridize(static is not None, static_alloc=bool(static), static_shape=bool(static))
    return error(gradients(net, x.as_in_context(GPU)), wanted)


@pytest.mark.parametrize("static", [None, False, True])
def test_a_convolutional_net_has_the_cpus_gradients(static):
    assert on_card(convolutional_against_the_cpu, static) < 1e-4


def fused_against_cells(kind):
    fused, x = getattr(rnn, kind)(6, 2, bidirectional=True, input_size=4), nd.random.normal(shape=(7, 3, 4), ctx=GPU)
    fused.initialize(mx.init.Uniform(0.4), GPU)
    found = gradients(fused, x)
    cells = rnn.SequentialRNNCell()
    for layer in range(2):
        pair = [CELLS[kind](6, prefix=f"{fused.prefix}{way}{layer}_") for way in "lr"]
        for each in pair:
            for name in ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias"):
                each._reg_params[name] = fused.params[each.prefix + name]
        cells.add(rnn.BidirectionalCell(*pair))
    with GPU:
        return error(found, gradients(fused, x, lambda x: cells.unroll(7, x, layout="TNC", merge_outputs=True)[0]))


@pytest.mark.parametrize("kind", CELLS)
def test_a_fused_rnn_has_its_cells_gradients(kind):
    assert on_card(fused_against_cells, kind) < 1e-4


def mask_follows_the_seed(cudnn_off):
    def mask():
        mx.random.seed(3)
        with autograd.record():
            return nd.Dropout(nd.ones(64, GPU), p=0.5, cudnn_off=cudnn_off).asnumpy().tolist()

    return mask() == mask()


@pytest.mark.parametrize("cudnn_off", [False, True])
def test_only_cudnns_dropout_ignores_the_seed(cudnn_off):
    assert on_card(mask_follows_the_seed, cudnn_off) == cudnn_off


def errors_after_one_refusal():
    errors = []
    for size in (1 << 30, *[4] * 8):
        try:
            nd.ones(size, GPU).sum().asnumpy()
        except mx.MXNetError as error:
            errors.append(str(error))
    return errors, card.read().refusals


def test_a_failed_allocation_stays_as_the_last_error():
    errors, refusals = on_card(errors_after_one_refusal)
    assert "cudaMalloc retry failed" in errors[0] and len(errors) > 1
    assert refusals == 2  # the pool tries twice


def cards_seen():
    return [mx.context.gpu_memory_info(each) for each in range(mx.context.num_gpus())]


def test_each_process_has_the_cards_that_it_asks_for():
    assert isolated(cards_seen) == []
    assert on_card(cards_seen, mib=1024, cards=2, env={"SIMGPU_CONTEXT_MIB": 24}) == [(1000 * MIB, GIB)] * 2
    assert on_card(cards_seen) == [(1748 * MIB, 2 * GIB)]
    assert isolated(cards_seen) == []


def test_errors_and_crashes_come_back():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        on_card(divmod, 1, 0)
    with pytest.raises(Crashed, match="exit status 3"):
        on_card(os._exit, 3)
