"""To the script, weights that reside on the host are still on the card."""

import copy
import pickle
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from autofit.internals import places
from autofit.sizes import MIB
from tests.support import card, nets

from .judging import (
    EMBEDDING,
    ROOM,
    WIDTH,
    WORDS,
    Words,
    assert_alike,
    deep,
    fitted,
    initialised,
    judge,
    of_deep,
    of_words,
    plainly,
    sample,
    sampled_gradient,
    sampled_weights,
    some_words,
    train,
)

READS = {
    "copy": lambda w: w.copy(),
    "transpose": lambda w: w.T[:3],
    "arithmetic": lambda w: (2 * w - w.square()) / 3 + 1,
    "sum": lambda w: w.abs().sum(),
    "mean": lambda w: w.square().mean(),
    "column means": lambda w: w.square().mean(axis=0),
    "row norms": lambda w: w.norm(axis=1),
    # The card's stand-in loses digits over so many terms, more of them in one run than in slices.
    "norm": lambda w: (w.norm() / float(np.linalg.norm(w.asnumpy().astype(float))) * 100).round(),
    "first norm": lambda w: w.norm(ord=1),
    "extremes": lambda w: nd.concat(w.max(), w.min(), dim=0),
    "normalised": lambda w: w / w.norm(axis=1, keepdims=True),
    "row": lambda w: w[7],
    "rows": lambda w: w[100:9000] * 2,
    "columns": lambda w: w[:, 3:5],
    "chosen rows": lambda w: w[nd.array([5, 70_000, 5])],
    "take": lambda w: nd.take(w, nd.array([1, WORDS - 1])),
    "similarities": lambda w: nd.dot(w, w[3]),
    "scores": lambda w: nd.dot(w[:2].copy(), w, transpose_b=True)[:, :50],
    "argmax": lambda w: w.argmax(axis=1),
    "reshape": lambda w: w.reshape((-1,))[:1000],
    "half": lambda w: w.astype("float16").astype("float32"),
    "comparison": lambda w: (w > 0).sum(),
    "concat": lambda w: nd.concat(w, w[:5], dim=0),
    "numpy": lambda w: (w.as_np_ndarray() ** 2).sum(axis=1).as_nd_ndarray(),
    "through the host": lambda w: w.as_in_context(mx.cpu()).as_in_context(mx.gpu()) + w,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)).as_in_context(mx.gpu()),
    "deepcopy": lambda w: copy.deepcopy(w).as_in_context(mx.gpu()),
}


def _assign(key, value):
    return lambda w: w.__setitem__(key, value(w))


WRITES = {
    "scale": lambda w: w.__imul__(0.5),
    "by a card's number": lambda w: w.__iadd__(nd.ones(1) / 8),
    "by a row": lambda w: w.__isub__(nd.arange(EMBEDDING).reshape((1, -1)) / 99),
    "clip": lambda w: nd.clip(w, -0.3, 0.1, out=w),
    "one row": _assign(30, lambda w: 3),
    "some rows": _assign(slice(60, 9000), lambda w: w[60:9000] * 2),
    "shifted rows": _assign(slice(30, None), lambda w: w[:-30].copy()),
    "a column": _assign((slice(None), 2), lambda w: 1),
    "chosen rows": _assign([0, 90], lambda w: nd.ones((2, EMBEDDING))),
    "from numpy": _assign(slice(None), lambda w: w.asnumpy()[::-1]),
    "from the host": lambda w: (w.as_in_context(mx.cpu()) + 1).copyto(w),
    "from the card": _assign(slice(None), lambda w: nd.array(w.asnumpy() * 3)),
    "all": _assign(slice(None), lambda w: 0.25),
}


def reading_and_writing():
    param = initialised(nn.Embedding(WORDS, EMBEDDING)).weight
    weight, view, results = param.data(), param.data().reshape((-1, 4 * EMBEDDING)), {}
    for name, read in READS.items():
        result = read(weight)
        assert result.context == mx.gpu() and type(result) is nd.NDArray, name
        results[name] = sample(result)
    for name, write in WRITES.items():
        write(weight)
        results[f"writing {name}"] = np.concatenate([sample(weight), sample(view)])
    assert param.list_ctx() == [param.grad().context] == [view.context] == [mx.gpu()] and param.data() is weight
    return results


def test_operators_on_a_table_that_is_larger_than_the_card():
    judge(reading_and_writing, tolerance=1e-5)


def _clipped():
    net, norms = initialised(deep()), []

    def clip():
        norms.append(gluon.utils.clip_global_norm([param.grad() for param in nets.trained(net)], 0.1))

    return {**train(net, of_deep, "adam", {"epsilon": 1e-3}, between=clip), "norms": norms}


def _averaged():
    net, shadows = initialised(deep()), {}
    shadows.update({param: param.data().copy() for param in net.collect_params().values()})

    def average():
        for param, shadow in shadows.items():
            shadow[:] = 0.5 * shadow + 0.5 * param.data()

    results = train(net, of_deep, steps=3, between=average)
    for param, shadow in shadows.items():
        param.set_data(shadow)
    return {**results, "averages": sampled_weights(net), "scores": net(nets.numbers(2, WIDTH)).asnumpy()}


def _averaged_where_only_the_copies_do_not_fit():
    net = initialised(deep(8))
    shadows = [[param.data().copy() for param in net.collect_params().values()] for _ in range(3)]
    return {**train(net, of_deep), "copies": np.concatenate([sample(each) for each in shadows[-1]])}


def _with_a_teacher():
    student, teacher = initialised(deep()), initialised(deep())

    def follow():
        for ours, theirs in zip(student.collect_params().values(), teacher.collect_params().values()):
            theirs.set_data(0.9 * theirs.data() + 0.1 * ours.data())

    def loss_at(net, step):
        x = nets.numbers(8, WIDTH, seed=step)
        with autograd.pause():
            target = teacher(x)
        return (net(x) - target).square().mean(axis=1)

    return {**train(student, loss_at, between=follow), "teacher": sampled_weights(teacher)}


def _adding_up():
    net = initialised(Words())
    net.collect_params().setattr("grad_req", "add")
    results = {}
    for round_ in range(2):
        for step in range(2):
            with autograd.record():
                loss = of_words(net, step + round_)
            loss.backward()
        results[round_] = sampled_gradient(net)
        net.collect_params().zero_grad() if round_ else net.embed.weight.zero_grad()
    assert not sampled_gradient(net).any()
    return results


def _moved_from_the_host():
    net = initialised(deep(), mx.cpu())
    net.collect_params().reset_ctx(mx.gpu())
    results = train(net, of_deep)
    net.collect_params().reset_ctx(mx.cpu())
    return {**results, "scores": net(nets.numbers(2, WIDTH).as_in_context(mx.cpu())).asnumpy()}


def _cast():
    net = initialised(deep(2 * 24), scale=0.08)
    net.cast("float16")
    return train(
        net, lambda net, step: of_deep(net, step, "float16"), "sgd", {"multi_precision": True, "momentum": 0.9}
    )


def _deferred():
    net = initialised(nets.stack(*(nn.Dense(WIDTH, "tanh") for _ in range(24))))
    net.hybridize(static_alloc=True, static_shape=True)
    return train(net, of_deep)


def _frozen_and_thawed():
    net = initialised(deep())
    net[:12].collect_params().setattr("grad_req", "null")
    first = train(net, of_deep)
    net.collect_params().setattr("grad_req", "write")
    return {**train(net, of_deep, "adam", {"epsilon": 1e-3}), "first": first["moved"]}


def _with_a_penalty():
    def loss_at(net, step):
        return of_deep(net, step) + sum(param.data().reshape((-1,)).square().sum() for param in nets.trained(net)) / 1e3

    return train(initialised(deep()), loss_at)


def _read_halfway():
    def loss_at(net, step):
        hidden = net[:12](nets.numbers(8, WIDTH, seed=step))
        scale = float(hidden.abs().max().asscalar())
        return net[6:](hidden / scale).square().sum(axis=1)

    return train(initialised(deep()), loss_at)


class Doubled(autograd.Function):
    def forward(self, weight):
        return weight * 2

    def backward(self, gradient):
        return gradient * 2


def _through_a_function():
    warnings.filterwarnings("ignore", "MXNet accumulates")

    def loss_at(net, step):
        return nd.dot(net(nets.numbers(8, WIDTH, seed=step)), Doubled()(net[-1].weight.data())).square().sum(axis=1)

    return train(initialised(deep()), loss_at)


def _asking_for_gradients():
    net, x = initialised(deep()), nets.numbers(8, WIDTH)
    x.attach_grad()
    with autograd.record():
        loss = net(x).square().sum()
    found = autograd.grad(loss, [x, net[-1].weight.data()])
    assert all(each.context == mx.gpu() for each in found)
    return dict(enumerate(map(sample, found)))


def _with_outputs_kept():
    """The logits are too large to keep, and must still be those from before the update."""
    net = initialised(Words())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 30})
    for step in range(2):
        with autograd.record():
            logits = net(some_words(8, 10, seed=step))
            loss = nets.cross_entropy(logits, some_words(8, 10))
        loss.backward()
        trainer.step(1)
    return {"logits": logits.asnumpy()[:, :, ::30], "weights": sampled_weights(net)}


def _with_batchnorm_and_many_rows():
    layers = [each for _ in range(12) for each in (nn.Conv2D(160, 3, padding=1), nn.BatchNorm(), nn.Activation("tanh"))]
    net = initialised(nets.stack(*layers, nn.GlobalAvgPool2D(), nn.Dense(5)), scale=0.05)
    results = train(net, lambda net, _: nets.cross_entropy(net(nets.numbers(24, 3, 8, 8)), nets.labels(5, 24)), steps=1)
    return {**results, "variance": net[-4].running_var.data().asnumpy()}


def _with_many_rows():
    def loss_at(net, step):
        return nets.cross_entropy(net(nets.numbers(1500, WIDTH, seed=step)), nets.labels(WIDTH, 1500))

    return train(initialised(deep(16)), loss_at, "sgd", {"learning_rate": 1e-4})


def _in_numpy_style():
    mx.npx.set_np()
    net, loss_of = initialised(Words()), gluon.loss.SoftmaxCrossEntropyLoss()
    words = mx.np.array(np.arange(12).reshape(3, 4) * 30)
    results = train(net, lambda net, step: loss_of(net(words), words[::-1]), "adam", {"epsilon": 1e-3})
    net.collect_params().zero_grad()
    assert not sampled_gradient(net).any()
    return results


IDIOMS = {
    each.__name__.strip("_"): (each, tolerance)
    for each, tolerance in (
        *((each, 1e-4) for each in (_clipped, _averaged, _averaged_where_only_the_copies_do_not_fit, _with_a_teacher)),
        *((each, 1e-4) for each in (_adding_up, _moved_from_the_host, _deferred, _frozen_and_thawed, _with_a_penalty)),
        *((each, 1e-4) for each in (_read_halfway, _asking_for_gradients, _with_outputs_kept, _with_many_rows)),
        *((each, 1e-4) for each in (_in_numpy_style, _through_a_function)),
        (_with_batchnorm_and_many_rows, 1e-3),
        (_cast, 2e-2),
    )
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom(name):
    program, tolerance = IDIOMS[name]
    judge(program, tolerance=tolerance)


def saving(folder):
    net = initialised(Words())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"epsilon": 1e-3})
    train(net, of_words, trainer=trainer, steps=1)
    net.save_parameters(f"{folder}/weights")
    net.export(f"{folder}/net")
    trainer.save_states(f"{folder}/states")
    return train(net, of_words, trainer=trainer, steps=1)


def resuming(folder):
    net = Words()
    net.load_parameters(f"{folder}/weights", mx.gpu())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"epsilon": 1e-3})
    trainer.load_states(f"{folder}/states")
    results = train(net, of_words, trainer=trainer, steps=1)
    net.load_parameters(f"{folder}/weights", mx.gpu())
    exported = gluon.SymbolBlock.imports(f"{folder}/net-symbol.json", "data", f"{folder}/net-0000.params", mx.gpu())
    assert nets.error(*(each(some_words(1, 2)).asnumpy() for each in (exported, net))) < 1e-5
    return results


def test_a_checkpoint_from_either_card_resumes_on_the_other(tmp_path):
    want = plainly(saving, tmp_path)
    assert_alike(fitted(resuming, tmp_path)[0], want)
    assert_alike(fitted(saving, tmp_path)[0], want)
    assert_alike(plainly(resuming, tmp_path), want)


def under_a_limit(limit):
    """With a Trainer, on a card that holds all."""
    with mx.gpu():
        mx.random.seed(1)
        net = initialised(deep())
        arguments = "adam", {"epsilon": 1e-3}
        trainer = (
            autofit.Trainer(net, *arguments, memory_limit=limit)
            if limit
            else gluon.Trainer(net.collect_params(), *arguments)
        )
        nd.waitall()
        card.reset_peak()
        results = train(net, of_deep, trainer=trainer)
        peak, were_away = card.read().peak - card.FIXED_MIB * MIB, bool(places.devices())
        if limit:
            trainer.close()
        assert not places.devices() and not autofit.session.running()
        return {**results, "afterwards": train(net, of_deep)["moved"]}, peak, were_away


def test_a_trainer_keeps_its_limit_from_its_construction_and_leaves_the_net_on_the_card():
    unpooled = {"MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}
    (want, *_), (got, peak, were_away) = (card.on_card(under_a_limit, each, env=unpooled) for each in (None, ROOM))
    assert_alike(got, want)
    assert were_away and peak <= ROOM


def closed():
    with autofit.enable(), mx.gpu():
        net = initialised(Words())
        train(net, of_words)
        before = sampled_weights(net)
    net.save_parameters("/dev/null")
    return nets.error(sampled_weights(net), before), str(net.embed.weight.data().norm().context)


def test_weights_that_cannot_come_back_can_still_be_read_and_saved():
    assert card.on_card(closed, mib=card.card_with(ROOM)) == (0, "gpu(0)")


def with_moves_counted(layers):
    results = train(initialised(deep(layers)), of_deep, "sgd", {"momentum": 0.9})
    return results, autofit.session.running() and autofit.session.running().runtime.keeper.bytes_away("gpu(0)")[0]


@pytest.mark.parametrize("room", [128, 86], ids=["easily", "barely"])
def test_when_all_fits_nothing_changes(room):
    ((got, away), _), (want, _) = fitted(with_moves_counted, 24, room=room * MIB), plainly(with_moves_counted, 24)
    assert away == 0 and all(np.array_equal(got[key], want[key]) for key in want)


def test_as_much_stays_as_fits():
    (_, away), _ = fitted(with_moves_counted, 24, room=52 * MIB)
    assert 20 * MIB <= away <= 20 * MIB + 52 * MIB / 3  # of 72


def predicting():
    net = initialised(deep(16))
    scores = net(nets.numbers(2, WIDTH)).asnumpy()
    if autofit.session.running():
        assert not any(places.is_away(layer.weight.data()) for layer in net)
    assert not sampled_gradient(net).any()
    return {"scores": scores, **train(net, of_deep)}


def test_prediction_holds_no_gradient_buffers_and_training_can_follow():
    judge(predicting)


def away_around_a_draw():
    net = initialised(deep())
    train(net, of_deep, steps=1)
    keeper = session.running().runtime.keeper
    keeper.reconsider("gpu(0)")
    before = keeper.bytes_away("gpu(0)")
    with autograd.record():
        loss = of_deep(net, 1)
        del loss
        (nets.numbers(8) + nd.random.uniform(shape=8)).asnumpy()
    return before, keeper.bytes_away("gpu(0)"), set(keeper.unsettled)


def test_a_graph_without_weights_does_not_decide_where_they_reside():
    (before, after, unsettled), _ = fitted(away_around_a_draw)
    assert before == after and unsettled == {"gpu(0)"}
