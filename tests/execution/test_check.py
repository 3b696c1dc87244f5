"""The check: faults of grad_req="add" are found and worked around, and coupled rows run whole."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit

from ..support import ran
from ..support.nets import MODES, error, gradient, labels, numbers, ready, small_mlp, stack, weights

WORDS = nd.array([0, 1, 2, 3, 4, 7])


class Scaled(gluon.HybridBlock):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.w = self.params.get("w", shape=(4, 4), init=mx.init.Normal(0.4))

    def hybrid_forward(self, F, x, w):
        return F.broadcast_mul(x.reshape((-1, 1)), self.use(F, w).reshape((1, -1)))


class Square(autograd.Function):
    def forward(self, w):
        self.save_for_backward(w)
        return w * w

    def backward(self, dy):
        return 2 * self.saved_tensors[0] * dy


class Lookups(gluon.HybridBlock):
    def __init__(self, twice):
        super().__init__()
        self.twice = twice
        self.table = nn.Embedding(10, 4, sparse_grad=True, weight_initializer=mx.init.Normal(1))

    def hybrid_forward(self, F, x):
        return self.table(x) * self.table(9 - x) if self.twice else self.table(x)


FAULTY = {
    "clip": lambda: Scaled(lambda F, w: F.clip(w, -0.3, 0.3)),
    "mean": lambda: Scaled(lambda F, w: F.mean(w, axis=1)),
    "amp_cast": lambda: Scaled(lambda F, w: F.amp_cast(w, dtype="float32")),
    "function": lambda: Scaled(lambda F, w: Square()(w)),
    "sparse twice": lambda: Lookups(twice=True),
    "sparse once": lambda: Lookups(twice=False),
}


def squares(net, x):
    return (net(x) - 0.5) ** 2


def run(net, x):
    with autograd.record():
        loss = squares(net, x)
    loss.backward()
    return gradient(net)


def name_of(net):
    (name,) = net.collect_params()
    return name


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("form", ["unchanged", "forward_backward"])
@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_parameter_is_named_once_and_trains_rightly(fault, form, mode):
    mode = "imperative" if fault == "function" else mode
    net, plain = ready(FAULTY[fault], mode), ready(FAULTY[fault], mode)
    whole = gluon.Trainer(plain.collect_params(), "sgd")
    with autofit.Trainer(net, "sgd", micro_batch=2) as trainer, pytest.warns(autofit.AutofitWarning) as caught:
        for x in (WORDS, WORDS[1:], WORDS[::-1]):
            run(net, x) if form == "unchanged" else trainer.forward_backward(lambda x: squares(net, x), x)
            assert error(gradient(net), run(plain, x)) < 1e-5
            trainer.step(6), whole.step(6)
    assert error(weights(net), weights(plain)) < 1e-5
    assert len([each for each in caught if name_of(net) in str(each.message)]) == 1


@pytest.mark.parametrize("fault", FAULTY)
def test_the_users_own_add_is_checked_even_when_the_batch_fits(fault):
    net, plain = ready(FAULTY[fault]), ready(FAULTY[fault])
    net.collect_params().setattr("grad_req", "add")
    with autofit.Trainer(net, "sgd"), pytest.warns(autofit.AutofitWarning, match=name_of(net)):
        got = [run(net, WORDS[start : start + 2]) for start in (0, 2, 4)][-1]
    assert error(got, run(plain, WORDS)) < 1e-5


@pytest.mark.parametrize("fault", FAULTY)
def test_verify_reports_the_fault(fault):
    net = ready(FAULTY[fault])
    report = autofit.verify(net, WORDS, loss=lambda out: (out - 0.5) ** 2)
    assert not report and report.split_problem is None
    assert [(row.name, row.ok) for row in report] == [(name_of(net), False)]
    assert name_of(net) in str(report)


class Shared(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(6, "tanh", in_units=6)

    def hybrid_forward(self, F, x):
        for _ in range(5):
            x = self.dense(x)
        return x


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_shared_five_times(mode, recwarn):
    """Adding is wrong here on MXNet 1.6.0, and right from 1.7 on."""
    net, plain, x = ready(Shared, mode), ready(Shared, mode), numbers(6, 6)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        assert error(run(net, x), run(plain, x)) < 1e-5
    alarms = [each for each in recwarn if each.category is autofit.AutofitWarning]
    assert bool(alarms) == (mx.__version__ == "1.6.0")


class Unrolled(gluon.HybridBlock):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def hybrid_forward(self, F, x):
        return self.cell.unroll(5, x, merge_outputs=True)[0]


IMAGES, SEQUENCES = numbers(5, 4, 6, 6), numbers(5, 5, 4)
HEALTHY = {
    "dense": (lambda: stack(nn.Dense(5, "softrelu"), nn.ELU(), nn.Dense(3)), SEQUENCES),
    "conv": (lambda: stack(nn.Conv2D(4, 3, groups=2), nn.MaxPool2D(), nn.Conv2D(3, 1)), IMAGES),
    "conv1d": (lambda: nn.Conv1D(3, 2), SEQUENCES),
    "transposed": (lambda: nn.Conv2DTranspose(3, 2, 2), IMAGES),
    "frozen batchnorm": (lambda: stack(nn.Conv2D(4, 3), nn.BatchNorm(use_global_stats=True)), IMAGES),
    "instancenorm": (lambda: stack(nn.Conv2D(4, 3), nn.InstanceNorm(scale=True)), IMAGES),
    "groupnorm": (lambda: stack(nn.Conv2D(4, 3), nn.GroupNorm(2)), IMAGES),
    "layernorm": (lambda: stack(nn.Dense(6, flatten=False), nn.LayerNorm()), SEQUENCES),
    "prelu": (lambda: stack(nn.Dense(6), nn.PReLU(), nn.Swish(), nn.GELU()), SEQUENCES),
    "embedding": (lambda: nn.Embedding(9, 3), labels(9, 5, 4)),
    "lstm": (lambda: rnn.LSTM(4, 2, layout="NTC", bidirectional=True), SEQUENCES),
    "gru": (lambda: rnn.GRU(4, layout="NTC"), SEQUENCES),
    "rnn": (lambda: rnn.RNN(4, layout="NTC"), SEQUENCES),
    "lstm cell": (lambda: Unrolled(rnn.LSTMCell(4)), SEQUENCES),
}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("layer", HEALTHY)
@pytest.mark.filterwarnings("ignore:Hybridized, plain MXNet gives PReLU")
def test_no_stock_layer_raises_an_alarm(layer, mode):
    build, x = HEALTHY[layer]
    want = run(ready(build, "imperative" if layer == "prelu" else mode), x)
    net = ready(build, mode)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        assert error(run(net, x), want) < 1e-4


def test_verify_passes_a_healthy_net_and_leaves_it_uninitialised():
    net = ready(small_mlp, "hybrid")
    report = autofit.verify(net, numbers(5, 6), labels(4, 5), loss=gluon.loss.SoftmaxCrossEntropyLoss())
    assert report and [row.name for row in report] == list(net.collect_params())
    assert all(row.status == "sound" and max(row.add_error, row.split_error) < 1e-5 for row in report)
    assert net(numbers(2, 9)).shape == (2, 4)


class Wrapped(gluon.Block):
    def __init__(self, function):
        super().__init__()
        self.dense, self.function = nn.Dense(4), function

    def forward(self, x):
        return self.function(self.dense(x))


COUPLED = {
    "centred": lambda h: h - h.mean(axis=0, keepdims=True),
    "similarities": lambda h: nd.dot(h, h.T),
    "divided by the rows": lambda h: h / len(h),
    "largest": lambda h: h.max(axis=0),
    "in the gradient alone": lambda h: h + (h.mean(axis=0) - h.mean(axis=0).detach()),
    "softmax over the rows": lambda h: h.softmax(axis=0),
}


@pytest.mark.parametrize("coupling", COUPLED)
def test_coupled_rows_are_exact_and_the_rest_is_split(coupling):
    def build():
        return Wrapped(COUPLED[coupling])

    x = numbers(8, 6)
    want, net = run(ready(build), x), ready(build)
    with autofit.Trainer(net, "sgd", micro_batch=2), ran.shapes() as seen:
        assert error(run(net, x), want) < 1e-5
    assert ran.rows(seen, "FullyConnected") == {2}
    with autofit.Trainer(net, "sgd"):
        assert np.array_equal(run(net, x), want)


def test_coupling_that_is_switched_on_later_is_followed():
    x = numbers(8, 6)
    net, plain = (ready(lambda: Wrapped(nd.tanh), "imperative", x) for _ in range(2))
    with autofit.Trainer(net, "sgd", micro_batch=2):
        run(net, x)
        net.function = plain.function = COUPLED["centred"]
        assert error(run(net, x), run(plain, x)) < 1e-5


class Gated(gluon.Block):
    """Only rows with a large first value reach the clipped weight."""

    def __init__(self):
        super().__init__()
        self.dense, self.rare = nn.Dense(16, in_units=2), FAULTY["clip"]()

    def forward(self, x):
        return self.dense(x) + self.rare(x[:, 0] * (x[:, 0] > 5))


def test_a_fault_is_found_whatever_the_data():
    x = numbers(10, 2)
    x[1, 0] = x[7, 0] = 9
    want, net = run(ready(Gated), x), ready(Gated)
    with autofit.Trainer(net, "sgd", micro_batch=2), pytest.warns(autofit.AutofitWarning, match=name_of(net.rare)):
        assert error(run(net, x), want) < 1e-5


class Branching(gluon.Block):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Dense(2, in_units=2), nn.Dense(2, in_units=2)

    def forward(self, x):
        chosen = x[:, :1] > 5
        return self.always(x) + self.sometimes(x) * chosen if chosen.sum().asscalar() else self.always(x)


def test_a_parameter_that_only_some_micro_batches_touch():
    x = numbers(10, 2)
    x[4, 0] = 9
    net, plain = ready(Branching), ready(Branching)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        for _ in range(2):
            assert error(run(net, x), run(plain, x)) < 1e-5
