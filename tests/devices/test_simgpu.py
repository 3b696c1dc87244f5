"""The simulated card's own test: plain Gluon gives the CPU's values on it, and a card's known ways show."""

import functools
import os
import signal
import time

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn, rnn

from autofit.sizes import GIB, MIB
from tests.support import card
from tests.support.card import CLOCKED, on_card
from tests.support.isolation import Crashed, isolated
from tests.support.nets import stack

GPU = mx.gpu()
# The clock's constants are repeated here, because every target of benchmarks.pace depends on them.
FLOPS, DEVICE_SPEED, PCIE_SPEED, KERNEL, PRODUCT = 13.5e12, 750e9, 12e9, 10e-6, 85e-6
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


def on_used_memory(action):
    """An operator's first workspace comes from the pool, which here holds only blocks that other arrays have filled."""
    used = [nd.full(1024, -3e7, GPU) for _ in range(16)]
    nd.waitall()
    used.clear()
    nd.waitall()
    return action().asnumpy().tolist()


def gathered(last=3):
    return nd.gather_nd(nd.arange(5, ctx=GPU), nd.array([[1, last]], GPU))


def taken():
    return nd.take(nd.arange(5, ctx=GPU), nd.array([1, 3], GPU), mode="raise")


def drawn():
    return mx.np.random.normal(mx.np.array([1, 3], ctx=GPU), mx.np.zeros(2, ctx=GPU))


@pytest.mark.parametrize("action", [gathered, taken, drawn])
def test_an_operators_check_does_not_read_what_its_workspace_held_before(action):
    assert on_card(on_used_memory, action) == [1, 3]


def test_an_index_that_is_out_of_bounds_is_still_refused():
    with pytest.raises(AssertionError, match="index 5 is out of bounds"):
        on_card(on_used_memory, functools.partial(gathered, 5))


def drawn_with_shares(shares):
    return mx.np.random.multinomial(1, mx.np.array(shares, ctx=GPU)).asnumpy()


def test_an_operators_check_reads_its_inputs():
    with pytest.raises(AssertionError, match=r"np_multinomial_op\.cu"):
        on_card(drawn_with_shares, [0.9, 0.9, 0.1])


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


def nonzeros_after_a_copy_to_the_host(size):
    here = nd.ones(size)
    nd.ones(size, GPU).copyto(here)
    return np.count_nonzero(here.asnumpy())


@pytest.mark.parametrize("size", [3, MIB + 3])
def test_an_array_without_values_reaches_the_host_as_zeros(size):
    assert on_card(nonzeros_after_a_copy_to_the_host, size, env={"SIMGPU_VALUES_MIB": 0}) == 0


def work_of(action, number=0):
    """The modelled seconds that an action adds to each lane of a card."""
    nd.waitall()
    before = card.busy_seconds(number)
    action()
    nd.waitall()
    return card.Lanes(*np.subtract(card.busy_seconds(number), before))


def work_of_operator(name, shapes, dtype="float32", **attributes):
    inputs = [nd.zeros(shape, GPU, dtype) for shape in shapes]
    return work_of(lambda: getattr(nd, name)(*inputs, **attributes))


def test_an_elementwise_operator_is_charged_for_its_traffic():
    work = on_card(work_of_operator, "elemwise_add", [(4 * MIB,)] * 2, env=CLOCKED)
    assert work == pytest.approx((KERNEL + 3 * 16 * MIB / DEVICE_SPEED, 0, 0))


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "multiply_adds"),
    [
        ("dot", [(512, 1024), (1024, 2048)], {}, 512 * 1024 * 2048),
        ("batch_dot", [(8, 256, 512), (8, 512, 1024)], {}, 8 * 256 * 512 * 1024),
        (
            "Convolution",
            [(8, 64, 34, 34), (128, 64, 3, 3), (128,)],
            {"kernel": (3, 3), "num_filter": 128},
            8 * 128 * 32 * 32 * 64 * 9,
        ),
    ],
    ids=["dot", "batch_dot", "Convolution"],
)
def test_a_large_product_is_charged_for_its_arithmetic(name, shapes, attributes, multiply_adds):
    work = on_card(work_of_operator, name, shapes, env=CLOCKED, **attributes)
    assert work.compute == pytest.approx(KERNEL + PRODUCT + 2 * multiply_adds / FLOPS)


def test_a_product_in_float16_is_faster():
    work = on_card(work_of_operator, "dot", [(1024, 1024)] * 2, "float16", env=CLOCKED)
    assert work.compute == pytest.approx(KERNEL + PRODUCT + 2 * 1024**3 / FLOPS / 2.7)


def test_no_work_is_counted_without_the_clock():
    assert on_card(work_of_operator, "relu", [(64,)]) == (0, 0, 0)


def work_of_copies():
    here, there = nd.zeros(4 * MIB), nd.zeros(4 * MIB, mx.gpu(1))
    return [work_of(lambda: here.copyto(there), 1), work_of(lambda: there.copyto(here), 1), card.busy_seconds(0)]


def test_a_copy_is_charged_to_the_lane_of_its_direction_on_its_own_card():
    to_card, to_host, other_card = on_card(work_of_copies, cards=2, env=CLOCKED)
    seconds = KERNEL + 16 * MIB / PCIE_SPEED
    assert to_card == pytest.approx((0, seconds, 0))
    assert to_host == pytest.approx((0, 0, seconds))
    assert other_card == (0, 0, 0)


def waited_and_modelled():
    x = nd.zeros((8192, 8192), GPU)
    nd.dot(x, x).wait_to_read()
    start = time.monotonic()
    work = work_of(lambda: nd.dot(x, x))
    return time.monotonic() - start, work.compute


def test_a_wait_lasts_until_the_modelled_work_is_done():
    waited, modelled = on_card(waited_and_modelled, env=CLOCKED)
    assert waited >= modelled > 0.08  # load can only lengthen the wait


def work_of_three_activations():
    net, x = stack(*map(nn.Activation, ("relu", "tanh", "sigmoid"))), nd.zeros(4 * MIB, GPU)
    net.hybridize()
    return work_of(lambda: net(x)).compute


@pytest.mark.parametrize(("fusion", "kernels"), [(0, 3), (1, 1)])
def test_fusion_makes_one_kernel_of_a_pointwise_chain(fusion, kernels):
    seconds = on_card(work_of_three_activations, env={**CLOCKED, "MXNET_USE_FUSION": fusion})
    assert seconds == pytest.approx(kernels * (KERNEL + 2 * 16 * MIB / DEVICE_SPEED))


def test_fusion_is_refused_where_values_are_wanted():
    with pytest.raises(Crashed, match=f"exit status {-signal.SIGABRT}"):
        on_card(work_of_three_activations, env={"MXNET_USE_FUSION": 1})
