"""The unchanged loop: split or whole, it gives what plain Gluon gives."""

import copy
import pickle
import subprocess
import sys
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from tests.support import ran
from tests.support.nets import (
    MODES,
    backward,
    conv,
    cross_entropy,
    error,
    gradient,
    labels,
    numbers,
    ready,
    small_mlp,
    stack,
    trained,
    weights,
)

X, Y = numbers(7, 6), labels(4, 7)
modes = pytest.mark.parametrize("mode", MODES)


def compare(build, script, mode="imperative", **options):
    """Runs `script(net)` plainly and split. It may return arrays to compare, besides the gradient."""
    results = []
    for is_fitted in (False, True):
        net = ready(build, mode)
        trainer = autofit.Trainer(net, "sgd", **{"micro_batch": 3, **options}) if is_fitted else None
        returned = script(net) or []
        results.append([gradient(net), *(array.asnumpy() for array in returned)])
    assert trainer.plan.micro_batch < trainer.plan.batch
    trainer.close()
    for want, got in zip(*results):
        assert error(got, want) < 1e-5


def train(net, trainer, steps, x=X, y=Y):
    for _ in range(steps):
        backward(net, x, y)
        trainer.step(len(x))
    return weights(net)


@modes
@pytest.mark.parametrize("size", [1, 3])
def test_split_gives_the_whole_batchs_gradient_and_loss(mode, size):
    compare(small_mlp, lambda net: [backward(net, X, Y)], mode, micro_batch=size)


@modes
def test_a_batch_that_fits_trains_bit_for_bit(mode):
    def noisy():
        return stack(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(4), nn.Dropout(0.1))

    x, runs = numbers(7, 2, 6, 6), []
    for make in (lambda net, *args: gluon.Trainer(net.collect_params(), *args), autofit.Trainer):
        net = ready(noisy, mode)
        np.random.seed(1)
        runs.append([*train(net, make(net, "adam"), 5, x), nd.random.uniform().asscalar(), np.random.rand()])
    assert runs[0] == runs[1]


@pytest.mark.parametrize("optimizer, settings", [("sgd", {"momentum": 0.9, "wd": 0.01}), ("adam", {})])
def test_twenty_split_steps_follow_the_whole_batch(optimizer, settings):
    def schedule():
        return {"lr_scheduler": mx.lr_scheduler.FactorScheduler(4, 0.5), "learning_rate": 0.05, **settings}

    whole, net = ready(small_mlp, "hybrid", X), ready(small_mlp, "hybrid", X)
    plain = gluon.Trainer(whole.collect_params(), optimizer, schedule())
    with autofit.Trainer(net, optimizer, schedule(), micro_batch=2) as trainer:
        assert error(train(net, trainer, 20), train(whole, plain, 20)) < 1e-5
        assert (trainer.learning_rate, trainer.optimizer.num_update) == (plain.learning_rate, 20)


def test_a_loss_that_couples_the_rows_sees_them_all():
    def script(net):
        with autograd.record():
            out = net(X)
            loss = cross_entropy(nd.dot(out, out.T), nd.arange(7)).sum() / out.abs().sum()
        loss.backward()

    compare(small_mlp, script)


@modes
def test_several_calls_one_of_them_unused(mode):
    def script(net):
        with autograd.record():
            net(X * 3)
            loss = (net(X) - net(-X[:5]).mean(axis=0)) ** 2
        loss.backward()

    compare(small_mlp, script, mode)


@modes
@pytest.mark.parametrize("between", [lambda out: out, nd.tanh])
def test_chained_calls_with_a_gradient_for_the_input(mode, between):
    def script(net):
        x = X.copy()
        x.attach_grad()
        with autograd.record():
            first = net(x * 2)
            loss = net(between(first)) ** 2 + first + x
        loss.backward()
        return [x.grad]

    compare(lambda: stack(nn.Dense(9, "tanh"), nn.Dense(6)), script, mode)


@modes
def test_a_penalty_on_the_weights(mode):
    def script(net):
        for _ in range(2):
            with autograd.record():
                loss = cross_entropy(net(X), Y).sum() + sum((param.data() ** 2).sum() for param in trained(net))
            loss.backward()

    compare(small_mlp, script, mode)


class Twice(nn.Block):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(6, "tanh")

    def forward(self, x, again):
        out = self.dense(x * again)
        return out, out


def test_one_array_as_two_inputs_as_two_outputs_and_in_two_calls():
    def script(net):
        x = X.copy()
        x.attach_grad()
        with autograd.record():
            shared = x * 2
            (first, second), (third, _) = net(shared, shared), net(shared, x)
            loss = first + 3 * second**2 - third**3
        loss.backward()
        return [x.grad]

    compare(Twice, script)


def test_an_unfitted_net_before_and_after():
    def script(net):
        before, after = ready(lambda: nn.Dense(6, in_units=6)), ready(lambda: nn.Dense(2, in_units=4))
        with autograd.record():
            loss = after(net(before(X))) ** 2
        loss.backward()
        return [before.weight.grad(), after.weight.grad()]

    compare(small_mlp, script)


def test_head_gradients_and_a_retained_graph():
    def script(net):
        with autograd.record():
            out = net(X)
        out.backward(numbers(7, 4, seed=1), retain_graph=True)
        first = nd.array(gradient(net))
        autograd.backward([out], [numbers(7, 4, seed=2)])
        return [first]

    compare(small_mlp, script)


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_works_whole_and_split(create_graph):
    def input_gradient(net):
        x = X.copy()
        x.attach_grad()
        with autograd.record():
            return autograd.grad(net(x), [x], create_graph=create_graph)[0].asnumpy()

    def build():
        return nn.Dense(3, "sigmoid")

    want, net = input_gradient(ready(build)), ready(build)
    with autofit.Trainer(net, "sgd"):
        assert np.array_equal(input_gradient(net), want)
    with autofit.Trainer(net, "sgd", micro_batch=2), ran.shapes() as seen, warnings.catch_warnings(record=True):
        assert error(input_gradient(net), want) < 1e-6
    assert ran.rows(seen, "FullyConnected") == (set() if create_graph else {2, 1})  # a second derivative runs whole


class Tied(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.frozen = nn.Dense(6, in_units=6)
            self.first = nn.Dense(6, "tanh", in_units=6)
            self.second = nn.Dense(6, in_units=6, params=self.first.params)
        self.frozen.collect_params().setattr("grad_req", "null")

    def hybrid_forward(self, F, x):
        return self.second(self.frozen(self.first(x)))


@modes
def test_tied_and_frozen_parameters(mode):
    def script(net):
        backward(net, X, Y)
        assert [param.grad_req for param in net.collect_params().values()] == ["null", "null", "write", "write"]

    compare(Tied, script, mode)


def test_only_the_given_subset_is_updated():
    net = ready(small_mlp, "hybrid", X)
    before = [param.data().asnumpy() for param in trained(net)]
    with autofit.Trainer(net, "sgd", params=net[2].collect_params(), micro_batch=2) as trainer:
        train(net, trainer, 2)
    assert [np.array_equal(old, new.data().asnumpy()) for old, new in zip(before, trained(net))] == [True] * 4 + [
        False
    ] * 2


class Configurable(nn.Block):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(4)

    def forward(self, named, scale, label, nothing):
        return {"out": self.dense(named["x"] + named["pair"][1]) * scale, "label": label}


def test_nested_arguments_and_ones_that_are_not_arrays():
    def script(net):
        for scale in (2.0, 0.5):
            with autograd.record():
                result = net({"x": X, "pair": ("a", X * X)}, scale, "train", None)
                loss = result["out"] ** 2
            loss.backward()
        assert result["label"] == "train"

    compare(Configurable, script)


@modes
@pytest.mark.parametrize("size", [3, None])
def test_the_users_own_add_keeps_its_meaning(mode, size):
    def script(net):
        net.collect_params().setattr("grad_req", "add")
        backward(net, X, Y)
        backward(net, X[:4] * 2, Y[:4])
        return gradient(net)

    net = ready(small_mlp, mode)
    with autofit.Trainer(net, "sgd", micro_batch=size):
        got = script(net)
    assert error(got, script(ready(small_mlp, mode))) < 1e-6
    assert {param.grad_req for param in trained(net)} == {"add"}


def test_short_and_prime_batches_each_get_their_plan():
    net, plain = ready(small_mlp, "static", X), ready(small_mlp, "static", X)
    with autofit.Trainer(net, "sgd", micro_batch=4) as trainer:
        for rows, sizes in ((13, (4, 4, 4, 1)), (3, (3,)), (1, (1,)), (8, (4, 4))):
            x, y = numbers(rows, 6), labels(4, rows)
            backward(net, x, y), backward(plain, x, y)
            assert trainer.plan.sizes == sizes
            assert error(gradient(net), gradient(plain)) < 1e-5


def test_a_first_batch_of_one_does_not_settle_the_axis():
    def script(net):
        backward(net, X[:1], Y[:1])
        backward(net, X, Y)

    compare(small_mlp, script)


def test_the_nets_hooks_see_the_whole_batch_once():
    net, seen = ready(small_mlp), []
    net.register_forward_hook(lambda block, args, out: seen.append((args[0].shape, out.shape)))
    with autofit.Trainer(net, "sgd", micro_batch=2):
        backward(net, X, Y)
    assert seen == [((7, 6), (7, 4))]


def test_an_activation_smuggled_out_by_a_hook_gets_its_gradient():
    def script(net):
        kept = {}
        net[0].register_forward_hook(lambda block, args, out: kept.update(out=out))
        with autograd.record():
            loss = net(X).sum() + kept["out"].sum()
        loss.backward()

    compare(small_mlp, script)


def test_hybridizing_and_freezing_later():
    def script(net):
        backward(net, X, Y)
        net.hybridize(static_alloc=True)
        backward(net, X, Y)
        net[0].collect_params().setattr("grad_req", "null")
        net.hybridize()
        backward(net, X * 2, Y)

    compare(small_mlp, script)


def test_a_step_without_a_fitted_call_warns_once():
    net = ready(small_mlp)
    with autofit.Trainer(net, "sgd", micro_batch=2) as trainer, pytest.warns(autofit.AutofitWarning) as caught:
        for _ in range(3):
            backward(net.forward, X, Y)
            trainer.step(7)
    assert len([each for each in caught if "net.forward" in str(each.message)]) == 1


def test_close_releases_the_net_and_removes_every_patch():
    originals = gluon.Block.__call__, mx.base._LIB.MXAutogradBackwardEx
    net = ready(small_mlp)
    with autofit.Trainer(net, "sgd", micro_batch=2) as trainer, ran.shapes() as seen:
        backward(net, X, Y)
    assert ran.rows(seen, "FullyConnected") == {2, 1}
    with ran.shapes() as seen:
        train(net, trainer, 1)
    assert not seen and type(net(X)) is nd.NDArray
    assert trainer.plan.micro_batch == 2
    assert (gluon.Block.__call__, mx.base._LIB.MXAutogradBackwardEx) == originals


def test_trainers_on_one_net_share_its_fitting():
    net, plain = ready(small_mlp, "imperative", X), ready(small_mlp, "imperative", X)
    first = autofit.Trainer(net, "sgd", params=net[0].collect_params(), micro_batch=3)
    with autofit.Trainer(net, "sgd", params=net[1:].collect_params()) as second:
        backward(net, X, Y), backward(plain, X, Y)
        assert second.plan is first.plan and first.plan.micro_batch == 3
        first.step(7), second.step(7), first.close()
        gluon.Trainer(plain.collect_params(), "sgd").step(7)
        assert error(weights(net), weights(plain)) < 1e-6
        backward(net, X, Y)
        assert second.plan.micro_batch == 7


def test_a_copy_of_the_net_is_free_of_autofit():
    net = ready(small_mlp, "imperative", X)
    with autofit.Trainer(net, "sgd", micro_batch=2) as trainer:
        train(net, trainer, 1)
        assert b"autofit" not in pickle.dumps(trainer)
        assert np.array_equal(copy.deepcopy(net)(X).asnumpy(), net.forward(X).asnumpy())


def test_saved_files_open_without_autofit_and_resume(tmp_path):
    x, y = numbers(6, 3, 8, 8), labels(10, 6)
    net = ready(conv, "hybrid")
    with autofit.Trainer(net, "adam", micro_batch=2) as trainer:
        train(net, trainer, 2, x, y)
        trainer.set_learning_rate(0.02)
        net.save_parameters(str(tmp_path / "net.params"))
        net.export(str(tmp_path / "net"))
        trainer.save_states(str(tmp_path / "states"))
        np.save(tmp_path / "out.npy", net(nd.ones((2, 3, 8, 8))).asnumpy())
        want = train(net, trainer, 2, x, y)
    net.load_parameters(str(tmp_path / "net.params"))
    with autofit.Trainer(net, "adam", micro_batch=2) as trainer:
        trainer.load_states(str(tmp_path / "states"))
        assert np.array_equal(train(net, trainer, 2, x, y), want)
    reader = """
import sys; sys.modules["autofit"] = None
import mxnet as mx, numpy as np
net = mx.gluon.SymbolBlock.imports("net-symbol.json", "data", "net-0000.params")
assert np.allclose(net(mx.nd.ones((2, 3, 8, 8))).asnumpy(), np.load("out.npy"), atol=1e-5)
trainer = mx.gluon.Trainer(net.collect_params(), "adam")
trainer.load_states("states")
assert trainer.learning_rate == 0.02 and mx.nd.load("net.params")
"""
    subprocess.run([sys.executable, "-c", reader], cwd=tmp_path, check=True)
