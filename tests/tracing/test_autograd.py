"""All that `mxnet.autograd` offers, on deferred arrays."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.contrib import amp
from mxnet.gluon import nn

from tests.support.differential import CLASSES, FEATURES, ROWS, deep_mlp, idiom
from tests.support.nets import cross_entropy, numbers, stack


def weights_of(net):
    return [param.data() for param in net.collect_params().values()]


@idiom
def test_backward_inside_record(s):
    with autograd.record():
        loss = cross_entropy(s.net(s.x), s.y)
        loss.backward()
    s.step()
    s.see(loss)


@idiom
def test_a_head_gradient(s):
    with autograd.record():
        out = s.net(s.x)
    out.backward(numbers(ROWS, CLASSES))
    s.step()


@idiom
def test_a_head_gradient_made_from_the_output(s):
    with autograd.record():
        out = s.net(s.x)
    out.backward(out.softmax() - s.y.one_hot(CLASSES))
    s.step()


@idiom
def test_several_heads(s):
    with autograd.record():
        out = s.net(s.x)
        heads = [cross_entropy(out, s.y), out.square().mean(), out[2:5], out]
    autograd.backward(heads, [nd.ones(ROWS) * 2, nd.ones(1), nd.ones((3, CLASSES)), numbers(ROWS, CLASSES)])
    s.step()


@idiom
def test_a_weight_among_the_heads(s):
    with autograd.record():
        heads = [cross_entropy(s.net(s.x), s.y), s.net[0].weight.data().square().sum()]
    autograd.backward(heads)
    s.step()


@idiom
def test_weight_decay_in_the_loss(s):
    s.step(s.loss())
    with autograd.record():
        before = sum(each.square().sum() for each in weights_of(s.net))
        loss = cross_entropy(s.net(s.x), s.y) + 0.01 * before + sum(each.abs().sum() for each in weights_of(s.net)) / 99
    s.step(loss)
    s.see(loss, before)


@idiom
def test_retain_graph(s):
    with autograd.record():
        out = s.net(s.x)
        first, second = cross_entropy(out, s.y), out.square().mean(axis=1)
    first.backward(retain_graph=True)
    s.see(s.net[0].weight.grad())
    s.step(second)


@idiom
def test_retain_graph_across_an_update(s):
    loss = s.loss()
    loss.backward(retain_graph=True)
    s.step()
    s.step(loss)


@idiom
def test_a_second_backward_is_refused(s):
    loss = s.loss()
    loss.backward()
    with s.raises(mx.MXNetError):
        loss.backward()
    s.step()


@idiom
def test_backward_without_record_is_refused(s):
    s.step(s.loss())
    with s.raises(mx.MXNetError):
        s.net(s.x).backward()


@idiom
def test_two_graphs_with_a_backward_each(s):
    first = s.loss()
    s.x, s.y = s.x * 2, s.y.copy()
    second = s.loss()
    first.backward()
    s.see(s.net[0].weight.grad())
    s.step(second)
    s.see(first, second)


@idiom
def test_an_old_output_in_the_next_graph(s):
    kept = s.once(lambda: [nd.zeros((ROWS, CLASSES))])
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out + kept[0].detach(), s.y)
    s.step(loss)
    kept[0] = out


@idiom
def test_detach_and_stop_gradient(s):
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out * out.detach() + nd.stop_gradient(out), s.y)
    s.step(loss)


@idiom
def test_a_net_behind_stop_gradient_gets_zeros(s):
    other = s.trained(lambda: deep_mlp())
    with autograd.record():
        given = other(s.x)
        loss = cross_entropy(s.net(s.x) + (nd.stop_gradient(given) if s.number else given), s.y)
    s.step(loss)
    s.see(other[0].weight.grad())


@idiom
def test_a_gradient_for_the_input(s):
    s.x.attach_grad()
    s.step(s.loss())
    s.see(s.x.grad)


@idiom
def test_a_gradient_added_to_the_input(s):
    s.x.attach_grad("add")
    s.loss().backward()
    s.step(s.loss())
    s.see(s.x.grad)


@idiom
def test_an_adversarial_step(s):
    s.x.attach_grad()
    s.loss().backward()
    s.x = s.x + 0.1 * s.x.grad
    s.step(s.loss())


@idiom
def test_attach_grad_cuts_the_graph(s):
    head = s.trained(lambda: deep_mlp())
    with autograd.record():
        features = s.net(s.x)
    cut = features.detach()
    cut.attach_grad()
    with autograd.record():
        loss = cross_entropy(head(cut), s.y)
    loss.backward()
    features.backward(cut.grad)
    s.step()
    s.see(cut.grad)


@idiom
def test_attach_grad_on_an_output_inside_record(s):
    s.step(s.loss())
    with autograd.record():
        out = s.net(s.x)
        before = out * 3
        out.attach_grad()
        loss = cross_entropy(out, s.y) + before.sum(axis=1)
    s.step(loss)
    s.see(out.grad)


@idiom
def test_mark_variables_on_an_output(s):
    s.step(s.loss())
    out, gradient = s.net(s.x), nd.zeros((ROWS, CLASSES))
    autograd.mark_variables([out], [gradient])
    with autograd.record():
        loss = cross_entropy(out, s.y)
    loss.backward()
    s.see(gradient)


@idiom
def test_grad_for_weights(s):
    s.step(s.loss())
    s.see(*autograd.grad(s.loss(), weights_of(s.net)[2:5]), s.net[0].weight.grad())


@idiom
def test_grad_for_the_input_and_then_backward(s):
    s.x.attach_grad()
    loss = s.loss()
    s.see(*autograd.grad(loss, [s.x], retain_graph=True), s.x.grad)
    s.step(loss)


def twice_differentiable():
    return stack(nn.Dense(9), nn.HybridLambda("sigmoid"), nn.Dense(8), nn.HybridLambda("sin"), nn.Dense(CLASSES))


@idiom(is_planned=False, modes=["imperative"])
def test_a_gradient_penalty(s):
    net = s.trained(twice_differentiable)
    s.x.attach_grad()
    with autograd.record():
        plain = cross_entropy(net(s.x * 2), s.y)
        (slope,) = autograd.grad(net(s.x), [s.x], create_graph=True, retain_graph=True)
        loss = plain + (slope.norm(axis=1) - 1).square()
    s.step(loss)
    s.see(loss)


@idiom(is_planned=False, modes=["imperative"])
def test_a_gradient_penalty_after_a_read(s):
    net = s.trained(twice_differentiable)
    s.x.attach_grad()
    with autograd.record():
        out = net(s.x)
        s.see(out)
        (slope,) = autograd.grad(out, [s.x], create_graph=True, retain_graph=True)
        loss = cross_entropy(out, s.y) + (slope.norm(axis=1) - 1).square()
    s.step(loss)


class Cube(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return x * x * x

    def backward(self, gradient):
        return gradient * 3 * self.saved_tensors[0].square()


class Swap(autograd.Function):
    def forward(self, first, second):
        return second * 2, nd.array(first.asnumpy())

    def backward(self, first, second):
        return second, first * 2


@idiom
def test_a_function(s):
    with autograd.record():
        loss = cross_entropy(Cube()(s.net(s.x)), s.y)
    s.step(loss)
    s.see(loss)


@idiom
def test_a_function_of_several_arrays_of_which_one_is_unused(s):
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(Swap()(out, out.tanh())[s.number % 2], s.y)
    s.step(loss)


@pytest.mark.filterwarnings("ignore:MXNet accumulates the gradient")
@idiom
def test_a_function_of_a_weight(s):
    s.step(s.loss())
    with autograd.record():
        loss = cross_entropy(s.net(s.x) + Cube()(s.net[-1].bias.data()), s.y)
    loss.backward()
    nd.waitall()  # MXNet deadlocks if an update is queued while Python's backward still has to read the weight
    s.step()


@idiom
def test_a_function_outside_record(s):
    s.step(s.loss())
    s.see(Cube()(s.net(s.x)))


@idiom
def test_recording_in_predict_mode(s):
    net = s.trained(lambda: deep_mlp(nn.BatchNorm(), nn.Dropout(0.5)))
    with autograd.record(train_mode=False):
        loss = cross_entropy(net(s.x), s.y)
    loss.backward(train_mode=False)
    s.step()


@idiom
def test_a_scaled_loss(s):
    loss, trainer = s.loss(), s.trainers[0]
    trainer._amp_loss_scaler, trainer._amp_original_scale = s.once(lambda: amp.loss_scaler.LossScaler()), 1.0
    with autograd.record(), amp.scale_loss(loss, trainer) as scaled:
        autograd.backward(scaled)
    s.step()


@idiom
def test_accumulation_by_the_script(s):
    s.loss()
    s.net.collect_params().setattr("grad_req", "add")
    for _ in range(2):
        s.loss().backward()
        s.x = s.x * 2
    s.step()
    s.net.collect_params().zero_grad()


@idiom(steps=5)
def test_grad_req_changes_between_steps(s):
    s.net[1].collect_params().setattr("grad_req", ["write", "null", "add", "add", "write"][s.number])
    s.net.hybridize(s.mode != "imperative")
    s.step(s.loss())


@idiom
def test_grad_req_changes_between_forward_and_backward(s):
    s.step(s.loss())
    loss = s.loss()
    s.net[1].weight.grad_req = ["add", "write"][s.number % 2]
    s.step(loss, ignore_stale_grad=True)


@idiom
def test_stale_parameters(s):
    other = s.trained(lambda: deep_mlp())
    with autograd.record():
        unused = other(s.x)
        loss = cross_entropy(s.net(s.x) + (unused if s.number == 1 else 0), s.y)
    loss.backward()
    if s.number != 1:
        with s.raises(UserWarning):
            s.trainers[0].step(ROWS)
    s.step(ignore_stale_grad=True)


@idiom
def test_a_loss_that_passes_no_gradient(s):
    s.step(s.loss())
    with autograd.record():
        loss = s.net(s.x).argmax(axis=1) * np.float32(2)
    s.step(loss)


@idiom
def test_a_head_that_passes_no_gradient_beside_one_that_does(s):
    frozen = s.once(lambda: s.ready(deep_mlp()))
    frozen.collect_params().setattr("grad_req", "null")
    with autograd.record():
        heads = [cross_entropy(s.net(s.x), s.y), cross_entropy(frozen(s.x), s.y)]
    s.see(*heads[1:] * s.number)
    autograd.backward(heads)
    s.step()


@idiom
def test_a_recorded_input(s):
    scale = s.once(lambda: nd.ones(FEATURES))
    scale.attach_grad()
    with autograd.record():
        loss = cross_entropy(s.net(s.x * scale.exp()) * scale[:4], s.y)
    s.step(loss)
    s.see(scale.grad)


@idiom
def test_mark_variables_inside_record(s):
    with autograd.record():
        out = s.net(s.x)
        g = nd.zeros(out.shape)
        autograd.mark_variables([out], [g])
        loss = out.square() + s.net(s.x)
    s.step(loss)
    s.see(g)


@idiom
def test_a_function_whose_backward_reads_an_array_from_outside(s):
    class Scale(autograd.Function):
        def forward(self, x):
            return x * 1

        def backward(self, g):
            return g * factor

    with autograd.record():
        out = s.net(s.x)
        loss = Scale()(out)
        factor = out.detach().sigmoid()
    loss.backward()
    nd.waitall()
    s.step()


@idiom
def test_views_of_a_weight_in_the_loss(s):
    s.step(s.loss())
    with autograd.record():
        w = s.net[-1].weight.data()
        t = w.T
        r = w.reshape(-1)
        row = w[0]
        out = s.net(s.x)
        loss = nd.dot(out, t.T).tanh() * row + r.square().sum() / 100
    s.step(loss)
    s.see(t, r, row, loss)


@idiom
def test_functions_in_a_retained_graph(s):
    with autograd.record():
        out = s.net(s.x)
        a = Cube()(Cube()(out).tanh()) + out
    a.backward(retain_graph=True)
    nd.waitall()
    s.see(s.net[0].weight.grad())
    s.step(a)


@idiom
def test_which_results_outside_record_stay_in_the_graph(s):
    with autograd.record():
        out = s.net(s.x)
    v = [
        out.copy(),
        out.astype("float32", copy=False),
        out.as_in_context(mx.cpu()),
        out.T.T,
        out.as_np_ndarray().as_nd_ndarray(),
        out[...],
        out.reshape(out.shape),
        out[0:ROWS],
        out[:, :],
    ]
    with autograd.record():
        loss = sum((each * (at + 1) / 9).sin() for at, each in enumerate(v)) + out
    s.step(loss)


@idiom
def test_an_output_whose_graph_is_cleared_in_a_new_graph(s):
    with autograd.record():
        out = s.net(s.x)
    s.step(out)
    with autograd.record():
        loss = s.net(s.x * 2) * out
    s.step(loss)
