"""Writes in place, by every route: to deferred arrays, to their views, and to what they were made from."""

import tempfile

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

from autofit.errors import AutofitError
from tests.support import differential
from tests.support.differential import CLASSES, FEATURES, ROWS, STRATEGIES, deep_mlp, idiom
from tests.support.nets import cross_entropy, numbers


def pull(array):
    store = mx.kv.create("local")
    store.init(0, nd.full(array.shape, 0.25))
    store.pull(0, out=array)


def set_item(array, key, value):
    array[key] = value


def through_dlpack(array):
    alias = nd.from_dlpack(array.to_dlpack_for_write())
    alias[:] = 0.25
    alias.wait_to_read()


ROUTES = {
    "out": lambda array: nd.tanh(array, out=array),
    "out from others": lambda array: nd.ones(array.shape, out=array),
    "+=": lambda array: array.__iadd__(0.25),
    "*= array": lambda array: array.__imul__(nd.full(array.shape, 0.5)),
    "[:] = number": lambda array: set_item(array, slice(None), 0.25),
    "[:] = numpy": lambda array: set_item(array, slice(None), np.full(array.shape, 0.25)),
    "[:] = array": lambda array: set_item(array, slice(None), nd.full(array.shape, 0.25)),
    "[1] = number": lambda array: set_item(array, 1, 0.25),
    "[:, 1] = array": lambda array: set_item(array, (slice(None), 1), array[:, 0]),
    "[list] = number": lambda array: set_item(array, [0, 2], 0.25),
    "copyto": lambda array: nd.full(array.shape, 0.25).copyto(array),
    "a slice": lambda array: array[1:3].__imul__(2),
    "a reshape": lambda array: set_item(array.reshape(-1), slice(2, 9), np.arange(7) / 7),
    "a detached alias": lambda array: array.detach().__imul__(0.5),
    "an update": lambda array: nd.sgd_mom_update(nd.ones(array.shape), nd.ones(array.shape), array, lr=0.1),
    "kv.pull": pull,
    "dlpack": through_dlpack,
}
TARGETS = {
    "the input": lambda s, out: s.x,
    "a weight": lambda s, out: s.net[1].weight.data(),
    "the output": lambda s, out: out,
}


def writing(route, target, moment):
    def step(s):
        with autograd.record():
            out = s.net(s.x)
            doubled, row, wide = out * 2, out[1], out.tile((1, 3000))
            loss = cross_entropy(out, s.y)
        if moment == "after backward":
            loss.backward()
        ROUTES[route](TARGETS[target](s, out))
        s.step(None if moment == "after backward" else loss)
        s.see(out, doubled, row, wide, loss, s.x)

    return step


@pytest.mark.parametrize("moment", ["before backward", "after backward"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_write_gives_the_plain_result(route, target, moment):
    step = writing(route, target, moment)
    for strategy in ("fits", "both"):
        differential.compare(step, "imperative", strategy, steps=2)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
@pytest.mark.parametrize("through", [lambda each: each, lambda each: each[2:5], lambda each: each.detach()])
def test_a_write_to_what_backward_needs_gives_the_plain_result_or_an_error(through, mode, strategy):
    def step(s):
        with autograd.record():
            out = s.net(s.x).tanh()
            loss = out * out
        through(out)[:] = 0.5
        s.step(loss)

    try:
        differential.compare(step, mode, strategy)
    except AutofitError as error:
        assert strategy != "fits" and "changed between forward and backward" in str(error)


@idiom
def test_a_write_to_a_recorded_array_inside_record_is_refused(s):
    with autograd.record():
        out = s.net(s.x)
        for action in (lambda: out.__iadd__(1), lambda: set_item(out, slice(None), out * 2)):
            with s.raises(mx.MXNetError):
                action()
    s.step(s.loss())


@idiom
def test_a_mask_edited_under_pause(s):
    with autograd.record():
        out = s.net(s.x)
        with autograd.pause():
            mask = out > 0
            before, rows = mask + 0, mask[2:6]
            mask[:, 0] = 1
            mask *= 2
            rows += 1
        loss = cross_entropy(out * mask, s.y)
    s.step(loss)
    s.see(mask, before, rows)


@idiom
def test_views_follow_their_base(s):
    s.step(s.loss())
    out = s.net(s.x)
    flat, rows, alias, column, duplicate = out.reshape(-1), out[2:5], out.detach(), out[:, 1], out.copy()
    out += 1
    s.see(rows * 1)
    rows *= 2
    flat[0] = 7
    alias[3:] = out[:-3] * 3
    s.see(out, flat, rows, alias, column, duplicate)


@idiom
def test_an_output_written_in_place_and_then_trained_on(s):
    with autograd.record():
        out = s.net(s.x)
    out *= 0.5
    with autograd.record():
        loss = cross_entropy(out, s.y)
    s.step(loss)
    s.see(out, loss)


@idiom
def test_an_output_written_to_a_new_array_inside_record(s):
    with autograd.record():
        out, total, copied = s.net(s.x), nd.zeros((ROWS, CLASSES)), nd.zeros((ROWS, CLASSES))
        nd.tanh(out, out=total)
        out.copyto(copied)
        loss = cross_entropy(total + copied, s.y)
    s.step(loss)
    s.see(total, copied)


@idiom
def test_a_loss_assigned_to_zeros_inside_record(s):
    with autograd.record():
        total = nd.zeros(ROWS)
        total[:] = cross_entropy(s.net(s.x), s.y)
    s.step(total)
    s.see(total)


@idiom
def test_outputs_collected_in_a_buffer(s):
    bank = s.once(lambda: nd.zeros((3 * ROWS, CLASSES)))
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out, s.y) + nd.dot(out, bank.copy().T).mean(axis=1)
    bank[s.number * ROWS : (s.number + 1) * ROWS] = out.detach()
    s.step(loss)
    s.see(bank)


@idiom
def test_a_net_that_writes_to_its_argument(s):
    class Centres(gluon.Block):
        def __init__(self):
            super().__init__()
            self.body = deep_mlp()

        def forward(self, x):
            with autograd.pause():
                x -= 0.5
                x[0] = 1
            return self.body(x)

    s.step(s.loss(s.trained(lambda: Centres())))
    s.see(s.x)


@idiom
def test_a_net_that_returns_its_argument(s):
    class Passes(gluon.Block):
        def __init__(self):
            super().__init__()
            self.body = deep_mlp()

        def forward(self, x):
            return self.body(x), x

    with autograd.record():
        out, same = s.trained(lambda: Passes())(s.x)
    s.step(out)
    s.x *= 2
    s.see(same)
    same += 1
    s.see(s.x, out)


@idiom
def test_one_buffer_for_all_batches(s):
    buffer, outs = s.once(lambda: nd.zeros((ROWS, FEATURES))), []
    for scale in (1, 2):
        buffer[:] = s.x.asnumpy() * scale
        outs.append(s.net(buffer))
    with autograd.record():
        loss = cross_entropy(s.net(buffer), s.y)
    s.step(loss)
    s.see(*outs)


@idiom
def test_an_iterator_that_reuses_its_buffers(s):
    folder = s.once(lambda: tempfile.TemporaryDirectory())
    if not s.number:
        np.savetxt(f"{folder.name}/x.csv", numbers(12 * ROWS, FEATURES).asnumpy(), delimiter=",")
    batches = s.once(lambda: mx.io.CSVIter(data_csv=f"{folder.name}/x.csv", data_shape=FEATURES, batch_size=ROWS))
    outs = []
    for _ in range(3):
        s.x = batches.next().data[0]
        outs.append(s.net(s.x).tile((1, 3000)))
    s.step(s.loss())
    s.see(*outs)


@idiom
def test_set_data_between_a_call_and_its_reading(s):
    s.step(s.loss())
    out = s.net(s.x)
    s.net[0].weight.set_data(s.net[0].weight.data() * 0.5)
    s.see(s.net(s.x), out)


@idiom
def test_loading_parameters_between_a_call_and_its_reading(s):
    s.step(s.loss())
    out = s.net(s.x)
    s.net.initialize(mx.init.Normal(0.3), force_reinit=True)
    s.see(s.net(s.x), out)


@idiom
def test_clipping_gradients_and_weights(s):
    loss = s.loss()
    loss.backward()
    params = s.net.collect_params().values()
    s.see(gluon.utils.clip_global_norm([param.grad() for param in params], 1.0))
    s.step()
    for param in params:
        param.data()[:] = param.data().clip(-0.5, 0.5)
    s.see(loss)


@idiom
def test_an_update_by_hand(s):
    with autograd.record():
        out = s.net(s.x).tile((1, 3000))
        loss = out.square().mean(axis=1)
    loss.backward()
    for param in s.net.collect_params().values():
        param.data()[:] -= 0.02 * param.grad()
    s.see(out)


@idiom
def test_arithmetic_on_gradients_while_the_next_step_is_open(s):
    s.loss().backward()
    loss = s.loss()
    gradient = s.net[-1].bias.grad()
    scaled = s.net(s.x) * gradient
    with autograd.record():
        loss = loss * 3
    s.step(loss)
    s.see(scaled)


@idiom
def test_a_result_made_from_a_gradient_that_backward_then_overwrites(s):
    s.step(s.loss())
    scaled = (s.net(s.x) * s.net[-1].bias.grad()).tile((1, 3000))
    s.step(s.loss())
    s.see(scaled)


@pytest.mark.parametrize("optimizer", ["adam", "nag", "rmsprop", "adagrad", "lamb", "ftml", "signum", "adadelta"])
def test_outputs_outlive_any_optimizer(optimizer):
    def step(s):
        with autograd.record():
            wide = s.trained(deep_mlp, optimizer, {"wd": 0.1})(s.x).tile((1, 3000))
            loss = wide.square().mean(axis=1)
        s.step(loss)
        s.see(wide)

    for strategy in ("fits", "split"):
        differential.compare(step, "hybrid", strategy, steps=2)


@idiom
def test_a_label_written_after_the_loss(s):
    with autograd.record():
        loss = (s.net(s.x) * s.y.reshape(-1, 1)).square()
    s.y[:] = 1
    s.step(loss)
    s.see(loss)


@idiom
def test_an_unrecorded_output_written_after_it_was_used(s):
    teacher = s.once(lambda: s.ready(deep_mlp()))
    target = teacher(s.x)
    with autograd.record():
        loss = (s.net(s.x) * target).square()
    target *= 2
    s.step(loss)
    s.see(loss, target)


@idiom
def test_a_detached_output_written_after_a_read(s):
    with autograd.record():
        out = s.net(s.x)
        loss = (out + 1).square()
    alias = out.detach()
    s.see(alias)
    alias *= 2
    s.see(out * 1)
    out += 1
    s.see(alias)
    s.step(loss)
    alias += 1
    s.see(out, loss)


@idiom
def test_two_writes_to_an_output(s):
    with autograd.record():
        out = s.net(s.x)
    for _ in range(2):
        out[0] = out[1] * 2
        s.see(out + 1)
    with autograd.record():
        loss = out.square()
    s.step(loss)


@idiom
def test_weights_perturbed_between_two_passes(s):
    first = s.loss()
    first.backward()
    params = list(s.net.collect_params().values())
    moves = [p.grad() * 0.01 for p in params]
    for p, m in zip(params, moves):
        p.data()[:] += m
    second = s.loss()
    second.backward()
    for p, m in zip(params, moves):
        p.data()[:] -= m
    s.step()
    s.see(first, second)


@idiom
def test_a_weight_written_between_two_calls_in_one_record(s):
    s.step(s.loss())
    with autograd.record():
        first = s.net(s.x)
        with autograd.pause():
            s.net[1].weight.data()[:] *= 0.5
        loss = cross_entropy(first + s.net(s.x), s.y)
    s.step(loss)
    s.see(loss)


@idiom
def test_a_view_of_the_input_made_before_the_call(s):
    whole = nd.concat(s.x, s.x * 2, dim=0)
    outs = [s.net(whole[:ROWS]), s.net(whole[ROWS:])]
    whole[:] = 0
    s.step(s.loss())
    s.see(*outs)


@idiom
def test_an_output_as_a_parameters_data(s):
    s.step(s.loss())
    s.net[-1].bias.set_data(s.net(s.x).mean(axis=0))
    s.net[-1].bias.grad()[:] = s.net(s.x)[0]
    s.see(s.net[-1].bias.grad())


@idiom
def test_grad_then_update_by_hand(s):
    s.step(s.loss())
    ws = [p.data() for p in s.net.collect_params().values()]
    with autograd.record():
        out = s.net(s.x).tile((1, 3000))
        loss = out.square().mean()
    for w, g in zip(ws, autograd.grad(loss, ws)):
        w -= g
    s.see(out)


@idiom
def test_a_large_array_made_from_labels_that_are_then_overwritten(s):
    with autograd.record():
        out = s.net(s.x)
    big = s.y.one_hot(30000)
    s.y[:] = 0
    big[0] = 2
    with autograd.record():
        loss = out * big[:, :4]
    s.step(loss)
    s.see(big)


@idiom
def test_which_results_share_memory(s):
    s.step(s.loss())
    out = s.net(s.x)
    a, b, c, d = out.expand_dims(0), out.flatten(), nd.identity(out), nd.stop_gradient(out)
    e, f = nd.reshape(out, (-1,)), out.as_in_context(mx.cpu())
    s.see(a, b, c, d, e)
    a += 1
    b *= 2
    c -= 3
    out[0] = 5
    s.see(out, a, b, c, d, e, f)


@idiom
def test_assigning_to_a_part_inside_record_is_refused(s):
    with autograd.record():
        out, buffer = s.net(s.x), nd.zeros((2, ROWS, CLASSES))
        with s.raises(mx.MXNetError):
            buffer[0] = out
    s.step(out)


@idiom
def test_outputs_written_to_each_other(s):
    s.step(s.loss())
    a, b = s.net(s.x), s.net(s.x * 2)
    c = a + b
    a[b.argmax(axis=0)] = b[:4]
    b[:, 1:3] *= a[:, :2]
    a[:] = b
    b += 1
    a.copyto(c[:])
    s.see(a, b, c)
