"""What the keywords of several Trainers on one net come to."""

import inspect

import pytest
from mxnet import gluon

import autofit
from autofit import session
from autofit.options import NAMES, Options
from tests.support import nets

CHANGED = {
    "memory_limit": 1 << 30,
    "micro_batch": 2,
    "batch_axis": 0,
    "batchnorm": "exact",
    "recompute": True,
    "remember": False,
    "measure_peaks": True,
}
DEFAULTS = {name: inspect.signature(autofit.Trainer).parameters[name].default for name in NAMES}


def in_force():
    (fitting,) = session.running().fittings()
    return {name: getattr(fitting.options, name) for name in NAMES}


def made(net, **options):
    return autofit.Trainer(net, "sgd", **options)


def attached(net, **options):
    return autofit.attach(gluon.Trainer(net.collect_params(), "sgd"), net, **options)


def test_the_signature_has_the_defaults_that_apply():
    assert Options(**DEFAULTS) == Options()


@pytest.mark.parametrize("later", [made, attached])
@pytest.mark.parametrize("name", NAMES)
def test_a_later_trainer_sets_one_option_back_and_leaves_the_rest(name, later):
    net = nets.ready(nets.small_mlp)
    with made(net, **CHANGED):
        with later(net, **{name: DEFAULTS[name]}):
            assert in_force() == {**CHANGED, name: DEFAULTS[name]}
        assert in_force() == CHANGED


def test_the_plan_follows():
    net = nets.ready(nets.small_mlp)
    with made(net, micro_batch=2), made(net, micro_batch=None) as later:
        nets.backward(net, nets.numbers(6, 3), nets.labels(4, 6))
        assert later.plan.sizes == (6,)


def test_recompute_without_a_limit_leaves_the_trainers_limit():
    net = nets.ready(nets.small_mlp)
    with made(net, memory_limit="1GiB"):
        autofit.recompute(net)
        assert in_force() == {**DEFAULTS, "memory_limit": 1 << 30, "recompute": True}
