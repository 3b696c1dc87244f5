"""`autofit.enable`, and the finding of a plain trainer's nets that `autofit run` shares with it."""

import copy
import pickle

import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit.enabling import Enabled
from autofit.launching import say
from tests.support import nets, ran


def rows(seen):
    return {shapes[0][0] for name, shapes in seen if name == "FullyConnected"}


def as_under_run(**options):
    return Enabled(options, say)


class Holder(nn.Block):
    """Its net is no child of it."""

    def __init__(self, net):
        super().__init__()
        self._call = net.__call__

    def forward(self, x):
        return self._call(x) * 2


def sgd(params):
    return gluon.Trainer(params, "sgd", {"learning_rate": 0.01, "momentum": 0.9})


def step(trainers, function, seed=0):
    with autograd.record():
        loss = function(nets.numbers(10, 6, seed=seed)) ** 2
    loss.backward()
    for trainer in trainers:
        trainer.step(10, ignore_stale_grad=True)


def both(first, second):
    return [*first.collect_params().values(), *second.collect_params().values()]


def wrapped_after_the_trainer(first, second):
    trainer, wrapper = sgd(first.collect_params()), nn.Sequential()
    wrapper.add(first, second)
    step([trainer], wrapper)
    return [wrapper]


def held_by_a_block_without_parameters(first, second):
    step([sgd(first.collect_params())], Holder(first))
    return [first]


def a_subset_is_trained(first, second):
    step([sgd(first.collect_params(".*bias"))], first)
    return [first]


def one_trainer_for_two_nets(first, second):
    step([sgd(both(first, second))], lambda x: second(first(x)))
    return [first, second]


def two_nets_in_turn(first, second):
    trainer = sgd(both(first, second))
    for seed in range(4):
        step([trainer], (first, second)[seed % 2], seed)
    return [first, second]


def a_gan(generator, critic):
    trainers = [sgd(generator.collect_params()), sgd(critic.collect_params())]
    for seed in range(2):
        step(trainers[1:], lambda x: critic(x) - critic(generator(x).detach()), seed)
        step(trainers[:1], lambda x: critic(generator(x)), seed)
    return [generator, critic]


def a_new_trainer_for_each_phase(first, second):
    for seed in range(3):
        step([sgd(first.collect_params())], first, seed)
    return [first]


def called_before_the_trainer_is_made(first, second):
    step([], first)
    step([sgd(first.collect_params())], first)
    return [first]


def beside_a_teacher(student, teacher):
    step([sgd(student.collect_params())], lambda x: student(x) - teacher(x).detach())
    return [student]


def exchanged_and_updated_apart(first, second):
    trainer = sgd(first.collect_params())
    for seed in range(2):
        step([], first, seed)
        trainer.allreduce_grads()
        trainer.update(10)
    return [first]


def pair():
    def build():
        return nets.stack(nn.Dense(8, "tanh"), nn.Dense(6))

    return [nets.ready(build, "imperative", nets.numbers(1, 6), seed=seed) for seed in range(2)]


class TestFindingTheNet:
    @pytest.mark.parametrize(
        "loop",
        [
            wrapped_after_the_trainer,
            held_by_a_block_without_parameters,
            a_subset_is_trained,
            one_trainer_for_two_nets,
            two_nets_in_turn,
            a_gan,
            a_new_trainer_for_each_phase,
            called_before_the_trainer_is_made,
            beside_a_teacher,
            exchanged_and_updated_apart,
        ],
    )
    def test_the_owners_are_split_and_the_weights_are_gluons(self, loop, capsys):
        plain, fitted = pair(), pair()
        loop(*plain)
        with as_under_run(micro_batch=3), ran.shapes() as seen:
            owners = loop(*fitted)
        told = [line for line in capsys.readouterr().err.splitlines() if line.startswith("autofit run")]
        assert sorted(told) == sorted(f"autofit run: fitting {type(net).__name__} ({net.name})" for net in owners)
        assert 3 in rows(seen) and 10 not in rows(seen)
        for got, want in zip(fitted, plain):
            assert nets.error(nets.weights(got), nets.weights(want)) < 1e-6

    def test_parameters_without_a_net_are_fitted_too(self):
        weight, x = gluon.Parameter("weight", shape=(512, 8)), nets.numbers(8192, 8)
        weight.initialize("ones")
        with autofit.enable(memory_limit="16MiB"), ran.shapes() as seen:
            trainer = sgd([weight])
            with autograd.record():
                loss = nd.dot(x, weight.data(), transpose_b=True).square().mean()
            loss.backward()
            found = weight.grad().asnumpy()
            trainer.step(1)
        assert max(ran.rows(seen, "dot")) < len(x)
        assert nets.error(found[0], 2 * x.asnumpy().sum(axis=1) @ x.asnumpy() / 8192 / 512) < 1e-4

    def test_a_trainer_that_the_script_has_fitted_keeps_its_options(self, capsys):
        net, _ = pair()
        with as_under_run(micro_batch=3), autofit.Trainer(net, "sgd", micro_batch=5) as trainer:
            step([trainer], net)
        assert trainer.plan.sizes == (5, 5) and "keeps its own options" in capsys.readouterr().err

    def test_the_trainer_can_be_copied_and_pickled(self):
        net, _ = pair()
        with as_under_run(micro_batch=3):
            trainer = sgd(net.collect_params())
            step([trainer], net)
            assert copy.deepcopy(trainer).learning_rate == 0.01
            assert b"autofit." not in pickle.dumps(vars(trainer)["autofit_shares"])


def rows_of_a_step(trainer, net):
    with ran.shapes() as seen:
        step([trainer], net)
    return rows(seen)


class TestEnable:
    @pytest.mark.parametrize("made", ["before", "after"])
    def test_a_plain_trainer_is_fitted_until_the_close(self, made):
        (net, _), (plain, _), unpatched = pair(), pair(), (gluon.Trainer.step, nn.Block.__call__)
        trainer = sgd(net.collect_params()) if made == "before" else None
        enabled = autofit.enable(micro_batch=4)
        trainer = trainer or sgd(net.collect_params())
        assert rows_of_a_step(trainer, net) == {4, 2}
        enabled.close()
        enabled.close()
        assert (gluon.Trainer.step, nn.Block.__call__) == unpatched and b"autofit" not in pickle.dumps(
            list(vars(trainer))
        )
        assert not rows_of_a_step(trainer, net)
        whole = sgd(plain.collect_params())
        for _ in range(2):
            step([whole], plain)
        assert nets.error(nets.weights(net), nets.weights(plain)) < 1e-6

    def test_prediction_needs_no_trainer(self):
        build, x, _ = nets.workload("mlp")
        net = nets.ready(build)
        want = net(x).asnumpy()
        with autofit.enable(memory_limit="12MiB"), ran.shapes() as seen:
            assert nets.error(net(x).asnumpy(), want) < 1e-5
        assert min(rows(seen)) < len(x)

    def test_gradients_need_no_trainer(self):
        (net, _), (plain, _) = pair(), pair()
        step([], plain)
        with autofit.enable(micro_batch=5), ran.shapes() as seen:
            step([], net)
        assert rows(seen) == {5} and nets.error(nets.gradient(net), nets.gradient(plain)) < 1e-6

    def test_the_latest_call_decides_until_it_is_closed(self):
        net, _ = pair()
        trainer = sgd(net.collect_params())
        with autofit.enable(micro_batch=5):
            assert rows_of_a_step(trainer, net) == {5}
            with autofit.enable(micro_batch=2):
                assert rows_of_a_step(trainer, net) == {2}
            with autofit.enable(remember=False):
                assert rows_of_a_step(trainer, net) == {5}

    def test_a_net_that_is_recomputed_is_found_too(self):
        net, _ = pair()
        with autofit.enable(micro_batch=5):
            trainer = sgd(net.collect_params())
            assert rows_of_a_step(trainer, autofit.recompute(net)) == {5}

    def test_the_same_computation_in_a_block_is_found_as_the_warning_below_says(self):
        class Scaling(gluon.Block):
            def __init__(self):
                super().__init__()
                self.weight = self.params.get("weight", shape=(1, 6))

            def forward(self, x):
                return (x * self.weight.data()).tanh()

        net = nets.ready(Scaling)
        with autofit.enable(micro_batch=5), ran.shapes() as seen:
            step([sgd(net.collect_params())], net)
        assert set(ran.rows(seen, "tanh")) == {5}

    @pytest.mark.parametrize("keywords", [{"memory": 1}, {"micro_batch": 0}])
    def test_a_bad_keyword_patches_nothing(self, keywords):
        before = gluon.Trainer.step
        with pytest.raises(autofit.UsageError):
            autofit.enable(**keywords)
        assert gluon.Trainer.step is before
