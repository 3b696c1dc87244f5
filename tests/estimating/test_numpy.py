"""`autofit.estimate` on nets in the numpy interface."""

import mxnet as mx
import pytest
from mxnet import autograd, gluon, np, npx
from mxnet.gluon import nn, rnn

import autofit
from autofit.sizes import MIB
from tests.support import memcap
from tests.support.isolation import isolated
from tests.support.nets import MODES, conv, cross_entropy, in_mode, mlp

from .test_estimate import Forward


@pytest.fixture(autouse=True)
def numpy_semantics():
    npx.set_np()
    yield
    npx.reset_np()


def sequential(*layers):
    net = nn.Sequential()
    net.add(*layers)
    return net


class Residual(nn.Block):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(width, 3, padding=1), nn.BatchNorm()

    def forward(self, x):
        return npx.relu(self.norm(self.conv(x)) + x)


class Attention(nn.Block):
    def __init__(self, width):
        super().__init__()
        self.project, self.positions = nn.Dense(3 * width, flatten=False), np.ones((1, 100, width))

    def forward(self, x):
        query, key, value = np.split(self.project(x + self.positions[:, : x.shape[1]]), 3, axis=2)
        self.weights = npx.softmax(npx.batch_dot(query, key, transpose_b=True) / x.shape[2] ** 0.5)
        return x + npx.batch_dot(self.weights, value)


class Recurrent(nn.Block):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(100, 64), rnn.GRU(64), nn.Dense(100)

    def forward(self, words):
        states = self.gru(self.embed(words.T))
        return self.out(states.reshape(-1, states.shape[-1]))


def resnet():
    return sequential(nn.Conv2D(16, 3, padding=1), Residual(16), Residual(16), nn.GlobalAvgPool2D(), nn.Dense(10))


NETS = {  # with a batch's shape
    "MLP": (lambda: sequential(nn.Dense(512, "relu"), nn.Dropout(0.5), nn.Dense(10)), (8192, 64)),
    "ResNet": (resnet, (128, 1, 32, 32)),
    "attention": (lambda: sequential(nn.Embedding(100, 64), Attention(64), nn.Dense(10)), (256, 64)),
    "GRU": (Recurrent, (512, 30)),
}


def _estimated_and_true_peak(name):
    npx.set_np()
    build, shape = NETS[name]
    net = build()
    expected = autofit.estimate(net, shape, method="shapes").peak_bytes(shape[0])
    net.initialize()
    trainer, x = gluon.Trainer(net.collect_params(), "sgd"), np.ones(shape)
    for step in range(7):
        if step >= 4:
            x.as_nd_ndarray().mean()  # as in `benchmarks.estimates`, so that all of MXNet's workspaces grow
        with autograd.record():
            out = net(x)
            loss = cross_entropy(out, np.zeros(len(out)))
        del out
        loss.backward()
        trainer.step(len(x))
        npx.waitall()
    return expected, memcap.peak()


@pytest.mark.parametrize("name", NETS)
def test_shapes_give_the_true_peak(name):
    expected, truth = isolated(_estimated_and_true_peak, name)
    assert expected == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("build", "shape"), [(conv, (2, 3, 8, 8)), (mlp, (2, 8, 16))])
def test_gluons_layers_take_as_much_as_in_the_classic_interface(build, shape, mode):
    def peak(sample):
        return autofit.estimate(in_mode(build(), mode), sample, method="shapes").peak_bytes(100)

    peaks = peak(shape), peak(np.ones(shape))
    npx.reset_np()
    assert peaks == (peak(shape),) * 2


def _larger_than_the_machine():
    npx.set_np()
    net = sequential(*(nn.Dense(40_000) for _ in range(20)))
    return autofit.estimate(net, (32, 40_000), method="shapes").breakdown(32).parameters, memcap.peak()


def test_no_weight_is_allocated():
    parameters, allocated = isolated(_larger_than_the_machine)
    assert parameters == 4 * 20 * 40_001 * 40_000 and allocated < MIB


@pytest.mark.parametrize("method", ["measured", "shapes"])
def test_the_net_stays_as_it_was(method):
    net = sequential(nn.Embedding(100, 8), Attention(8), nn.Dense(10))
    net.initialize()
    before = repr(net.collect_params())
    autofit.estimate(net, (1, 20), method=method)
    assert repr(net.collect_params()) == before and not hasattr(net[1], "weights")
    assert net(np.ones((2, 30))).asnumpy().any()  # another length


@pytest.mark.parametrize(
    "function",
    [
        lambda dense, x: np.stack([dense(step) for step in x.swapaxes(0, 1)], axis=1),
        lambda dense, x: dense(x[:, ::-1, None][..., [0, 2]]),
        lambda dense, x: dense(x * (np.random.uniform(size=x.shape) > 0.5).astype("float32")),
        lambda dense, x: dense(np.where(x > 0, x, x / x.sum())),
        lambda dense, x: dense(np.einsum("ntc,nsc->nts", x, x)),
    ],
)
def test_shapes_follow_code_that_is_written_for_arrays(function):
    outputs = 4 * 1000 * 6 * 50
    activations = autofit.estimate(Forward(function), (2, 6, 7), method="shapes").breakdown(1000).activations
    assert 3 * outputs <= activations <= 5 * outputs  # the softmax and two gradients, and at most two copies


def test_a_loss_with_labels_and_a_scalar_result():
    def loss(out, labels):
        return ((out[:, None] - labels[:, :, None]) ** 2).mean()

    parts = autofit.estimate(nn.Dense(100), (1, 5), loss=loss, labels=(1, 100), method="shapes").breakdown(1000)
    assert parts.inputs == 4 * 1000 * 105 and parts.layers[0][0] == "loss"
    assert parts.activations >= 3 * 4 * 1000 * 100 * 100  # the differences, and two gradients


def test_a_batch_that_does_not_fit_gets_a_plan():
    found = autofit.estimate(NETS["MLP"][0](), (1, 64), method="shapes")
    assert found.plan(8192, found.peak_bytes(8192) // 2).strategy == "micro-batches"


@pytest.mark.parametrize("mode", MODES)
def test_a_block_that_turns_on_the_interface_for_itself(mode):
    @mx.util.use_np
    class Scaled(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense = nn.Dense(50)

        def hybrid_forward(self, F, x):
            return self.dense(x) / F.np.sum(x)

    def peak():
        return autofit.estimate(in_mode(Scaled(), mode), np.ones((2, 7)), method="shapes").peak_bytes(100)

    expected = peak()
    npx.reset_np()
    assert peak() == expected


@pytest.mark.parametrize(
    "function", [lambda dense, x: dense(x) * x.max().item(), lambda dense, x: dense(x) * x[x >= 0].sum()]
)
def test_a_net_that_needs_values_is_only_measured(function):
    with pytest.raises(autofit.UsageError, match=r"reads an array's values.*measured"):
        autofit.estimate(Forward(function), (2, 6000, 7), method="shapes")
    assert autofit.estimate(Forward(function), (2, 6000, 7)).method == "measured"
