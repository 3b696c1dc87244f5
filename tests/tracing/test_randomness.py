"""A step that fits draws what plain Gluon draws. In any other, backward sees the masks that forward used."""

import itertools

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support import differential
from tests.support.differential import ROWS, STRATEGIES, deep_mlp, idiom
from tests.support.nets import MODES, cross_entropy, stack

when_it_fits = idiom(strategies=["fits"])


def with_dropout():
    return deep_mlp(nn.Dropout(0.3), nn.Dense(7), nn.Dropout(0.3))


@when_it_fits
def test_dropout_with_deferred_initialisation(s):
    s.step(s.loss(s.trained(with_dropout)))


@when_it_fits
def test_draws_around_dropout(s):
    net = s.trained(with_dropout)
    with autograd.record():
        out = net(s.x + nd.random.normal(shape=s.x.shape))
        loss = cross_entropy(out + nd.random.uniform(shape=out.shape) + nd.Dropout(nd.ones(out.shape)), s.y)
        loss = loss + cross_entropy(net(nd.shuffle(s.x)), s.y)
    s.see(nd.random.uniform(shape=2))
    s.step(loss)


@when_it_fits
def test_dropout_whose_result_is_dropped(s):
    net = s.trained(with_dropout)
    s.loss(net)
    with autograd.train_mode():
        net(s.x)
    s.step(s.loss(net))


@when_it_fits
def test_a_seed_between_calls(s):
    net = s.trained(with_dropout)
    first = s.loss(net)
    mx.random.seed(s.number)
    second = s.loss(net)
    mx.random.seed(7, mx.cpu())
    autograd.backward([first, second])
    s.step()


@when_it_fits
def test_a_net_made_in_mid_step(s):
    loss = s.loss(s.trained(with_dropout))
    s.ready(nn.Dense(3, in_units=3))
    s.step(loss)


@when_it_fits
def test_dropout_in_an_untraced_block_in_mid_step(s):
    loss = s.loss(s.trained(with_dropout))
    with autograd.train_mode():
        s.see(s.once(lambda: s.ready(stack(nn.Dropout(0.5), nn.Flatten(), nn.Activation("relu"))))(s.x))
    s.step(loss)


@idiom
def test_a_sampler_in_the_net(s):
    noise = nn.HybridLambda(
        lambda F, x: F.broadcast_add(x + F.random.normal_like(x) / 9, F.random.uniform(shape=(1, 10)))
    )
    loss = s.loss(s.trained(lambda: deep_mlp(noise)))
    s.see(nd.random.uniform(shape=2))
    s.step(loss)
    s.see(loss)


@idiom
def test_sampling_from_the_output(s):
    with autograd.record():
        out = s.net(s.x)
        action, log_probability = nd.random.multinomial(out.softmax(), get_prob=True)
        loss = -log_probability * (action.astype("float32") == s.y)
    s.step(loss)
    s.see(action)


class Masked(gluon.HybridBlock):
    """Linear in `scale`, which starts as ones: so the gradient for that is the sum of the outputs."""

    def __init__(self, axes):
        super().__init__()
        self.scale = self.params.get("scale", shape=(1, 1, 50), init="ones")
        self.rest = stack(*(each for _ in range(3) for each in (nn.Dropout(0.2, axes), nn.Activation("relu"))))

    def hybrid_forward(self, F, x, scale):
        return self.rest(F.broadcast_mul(x, scale))


READS = ["before", "after", "after the update", "a part before", "between two passes"]


@pytest.mark.parametrize(
    ("mode", "strategy", "read", "axes"),
    [
        (MODES[at % 3], strategy, read, [(), (0,), (), (1,)][(at + at // 4) % 4])
        for at, (read, strategy) in enumerate(itertools.product(READS, STRATEGIES))
        if (read, strategy) != ("between two passes", "fits")  # MXNet's own first pass overwrites the mask
    ],
)
def test_backward_sees_the_masks_of_forward(mode, strategy, read, axes):
    def step(s):
        net = s.trained(lambda: Masked(axes), settings={"learning_rate": 1e-3})
        scale = net.scale.data().asnumpy()
        with autograd.record():
            out = net(nd.ones((ROWS, 200, 50)))
            loss = out.sum(axis=(1, 2))
        early = {"before": out, "a part before": out[3]}[read].asnumpy() if "before" in read else None
        loss.backward(retain_graph=read == "between two passes")
        if read == "between two passes":
            loss.asnumpy()
            loss.backward()
        gradient = net.scale.grad().asnumpy()
        if read == "after the update":
            s.step()
        values = out.asnumpy()
        np.testing.assert_allclose(gradient * scale, values.sum(axis=(0, 1), keepdims=True), rtol=1e-3)
        np.testing.assert_allclose(loss.asnumpy(), values.sum(axis=(1, 2)), rtol=1e-3)
        assert early is None or (early == (values if read == "before" else values[3])).all()
        assert 0.4 < (values > 0).mean() < 0.62
        assert (values[0] == values[-1]).all() == (axes == (0,))
        s.see(values)

    script = differential.fitted(step, mode, STRATEGIES[strategy], steps=2)
    assert ((script.seen[0] > 0) != (script.seen[1] > 0)).any()
    assert bool(script.ran) == (strategy != "fits")


@pytest.mark.parametrize("strategy", ["split", "recomputed"])
@pytest.mark.parametrize("axes", [1, (1,), [1], np.int64(1)], ids=repr)
def test_the_axes_of_dropout_in_any_spelling(axes, strategy):
    def step(s):
        net = s.trained(lambda: Masked(axes))
        with autograd.record():
            out = net(nd.ones((ROWS, 20, 50)))
        out.backward()
        np.testing.assert_allclose(net.scale.grad().asnumpy().ravel(), out.asnumpy().sum(axis=(0, 1)), rtol=1e-3)
        s.see(*((out.max(axis) == out.min(axis)).asnumpy().all() for axis in range(3)))

    assert (
        differential.fitted(step, "hybrid", STRATEGIES[strategy], 1).seen == differential.plain(step, "hybrid", 1).seen
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_masks_follow_the_seed(strategy):
    def step(s):
        net = s.trained(with_dropout)
        net(s.x)
        losses = []
        for seed in (3, 3, 4):
            mx.random.seed(seed)
            losses.append(s.loss(net))
        autograd.backward(losses)
        s.step()
        first, same, other = (each.asnumpy() for each in losses)
        np.testing.assert_allclose(first, same, rtol=1e-5)
        assert not np.allclose(first, other)

    runs = [differential.fitted(step, "imperative", STRATEGIES[strategy]) for _ in range(2)]
    differential.assert_same(*runs, 0)
