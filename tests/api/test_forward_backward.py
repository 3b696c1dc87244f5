import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from tests.support import ran
from tests.support.nets import MODES, backward, cross_entropy, error, gradient, labels, numbers, ready, small_mlp

X, Y = numbers(7, 6), labels(4, 7)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 3, None])
def test_it_equals_record_and_backward(mode, size):
    plain = ready(small_mlp, mode)
    want, net = backward(plain, X, Y), ready(small_mlp, mode)
    with autofit.Trainer(net, "sgd", micro_batch=size) as trainer:
        for _ in range(2):
            loss, out = trainer.forward_backward(lambda x, y: (cross_entropy(out := net(x), y), out), X, Y)
            tolerance = 1e-6 if size else 0
            assert error(gradient(net), gradient(plain)) <= tolerance
            assert error(loss.asnumpy(), want.asnumpy()) <= tolerance
            assert error(out.asnumpy(), plain(X).asnumpy()) < 1e-6
        trainer.step(7)


def test_each_row_goes_forward_once():
    net, rows = ready(small_mlp), []

    def loss(x, y):
        rows.append(len(x))
        return cross_entropy(net(x), y)

    with autofit.Trainer(net, "sgd", micro_batch=3) as trainer:
        for _ in range(3):
            with ran.shapes() as seen:
                trainer.forward_backward(loss, X, Y)
    assert rows == [7] * 3
    assert [shapes[0][0] for name, shapes in seen if name == "log_softmax"] == [3, 3, 1]


@pytest.mark.parametrize("size", [2, None])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda loss, y: loss.mean(),
        lambda loss, y: loss / len(y),
        lambda loss, y: loss / (y + 1).sum(),
        lambda loss, y: loss.max(),
    ],
    ids=["mean", "by rows", "by a count", "max"],
)
def test_a_loss_that_is_no_sum_over_rows(reduce, size):
    net, plain = ready(small_mlp, "imperative", X), ready(small_mlp, "imperative", X)
    with autograd.record():
        want = reduce(cross_entropy(plain(X), Y), Y)
    want.backward()
    with autofit.Trainer(net, "sgd", micro_batch=size) as trainer, ran.shapes() as seen:
        loss = trainer.forward_backward(lambda x, y: reduce(cross_entropy(net(x), y), y), X, Y)
        assert error(loss.asnumpy(), want.asnumpy()) < 1e-6 and error(gradient(net), gradient(plain)) < 1e-6
    assert ran.rows(seen, "FullyConnected") == ({2, 1} if size else set())


def test_a_scalar_sum_is_one():
    net, plain = ready(small_mlp, "imperative", X), ready(small_mlp, "imperative", X)
    with autofit.Trainer(net, "sgd", micro_batch=3) as trainer:
        loss = trainer.forward_backward(lambda x, y: cross_entropy(net(x), y).sum(), X, Y)
    assert loss.asscalar() == pytest.approx(backward(plain, X, Y).sum().asscalar())
    assert error(gradient(net), gradient(plain)) < 1e-6


@pytest.mark.parametrize("size", [3, None])
def test_inputs_other_nets_and_the_users_add_get_their_gradients(size):
    def run(is_fitted):
        net, head = ready(small_mlp, "hybrid", X), ready(lambda: nn.Dense(4, in_units=4))
        net.collect_params().setattr("grad_req", "add")
        trainer = autofit.Trainer(net, "sgd", micro_batch=size) if is_fitted else None
        source = X.copy()
        source.attach_grad()
        for _ in range(2):
            with autograd.record():
                x = source * 2
            if is_fitted:
                trainer.forward_backward(lambda x, y: cross_entropy(head(net(x)), y), x, Y)
            else:
                backward(lambda x: head(net(x)), x, Y)
        return gradient(net), gradient(head), source.grad.asnumpy()

    assert max(map(error, run(True), run(False))) < 1e-6


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda trainer, net: trainer.forward_backward(X, Y), "function first"),
        (lambda trainer, net: trainer.forward_backward(net, np.ones((7, 6))), "no NDArray"),
        (lambda trainer, net: trainer.forward_backward(lambda x: None, X), "must return a loss"),
        (lambda trainer, net: trainer.forward_backward(lambda x: net(x).backward(), X), "return the loss instead"),
    ],
)
def test_misuse_is_named(misuse, message):
    net = ready(small_mlp)
    with autofit.Trainer(net, "sgd", micro_batch=3) as trainer, pytest.raises(autofit.UsageError, match=message):
        misuse(trainer, net)


def test_a_loss_for_each_token_with_unfolded_targets():
    def build():
        net = nn.Sequential()
        net.add(nn.Embedding(9, 4), gluon.rnn.GRU(5, input_size=4), nn.Dense(9, flatten=False, in_units=5))
        return net

    def loss(net, words, targets):
        return cross_entropy(net(words).reshape((-1, 9)), targets.reshape((-1,)))

    words, targets, net, plain = labels(9, 5, 5), labels(9, 5, 5, seed=1), ready(build), ready(build)
    with autograd.record():
        want = loss(plain, words, targets)
    want.backward()
    with autofit.Trainer(net, "sgd", micro_batch=2) as trainer:
        got = trainer.forward_backward(lambda *batch: loss(net, *batch), words, targets)
    assert nd.abs(got - want).max().asscalar() < 1e-5
    assert error(gradient(net), gradient(plain)) < 1e-5
