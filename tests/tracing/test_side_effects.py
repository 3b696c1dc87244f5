"""Running statistics and loss layers act in backward, whether or not the loss reads their outputs."""

from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.differential import CLASSES, REDONE, deep_mlp, idiom
from tests.support.nets import cross_entropy

unsplit = idiom(strategies=["fits", "recomputed", REDONE])  # a fixed micro-batch normalises each part by itself


def with_batchnorm():
    return deep_mlp(nn.BatchNorm(momentum=0.5))


class Branches(gluon.HybridBlock):
    def __init__(self, side):
        super().__init__()
        self.body, self.side, self.last = deep_mlp(), nn.Dense(CLASSES), side

    def hybrid_forward(self, F, x, y):
        out = self.body(x)
        return out, self.last(self.side(out), y)


@idiom
def test_an_unused_softmax_output(s):
    net = s.trained(lambda: Branches(nn.HybridLambda(lambda F, x, y: F.SoftmaxOutput(x, y))))
    with autograd.record():
        loss = cross_entropy(net(s.x, s.y)[0], s.y)
    s.step(loss, ignore_stale_grad=True)


class Normalises(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm(in_channels=CLASSES)

    def hybrid_forward(self, F, x, y):
        return F.broadcast_add(self.norm(x), y.expand_dims(1))


@unsplit
def test_batchnorm_in_an_unused_branch(s):
    net = s.trained(lambda: Branches(Normalises()))
    with autograd.record():
        loss = cross_entropy(net(s.x, s.y)[0], s.y)
    s.step(loss, ignore_stale_grad=True)


@unsplit
def test_batchnorm_called_twice_and_then_validated(s):
    net = s.trained(with_batchnorm)
    before = net(s.x)
    with autograd.record():
        outs = [net(s.x), net(s.x * 2 + 1), net(s.x - 1)]
        loss = cross_entropy(outs[s.number] + outs[s.number - 2] * outs[s.number - 1], s.y)
    between = net(s.x)
    s.step(loss)
    s.see(net(s.x), before, between, loss)


@unsplit
def test_reading_the_statistics_around_backward(s):
    net = s.trained(with_batchnorm)
    loss = s.loss(net)
    s.see(net[2].running_mean.data(), loss)
    loss.backward()
    s.see(net[2].running_mean.data())
    s.step()


@unsplit
def test_grad_moves_only_the_statistics_on_its_way(s):
    net = s.trained(with_batchnorm)
    s.x.attach_grad()
    s.see(*autograd.grad(s.loss(net), [net[-1].weight.data()]), net[2].running_mean.data())
    s.y = s.y.copy()
    s.see(*autograd.grad(s.loss(net), [s.x]))


@unsplit
def test_batchnorm_that_no_gradient_reaches(s):
    net = s.trained(with_batchnorm)
    net(s.x)
    net[:3].collect_params().setattr("grad_req", "null")
    s.step(s.loss(net))


@unsplit
def test_statistics_set_between_forward_and_backward(s):
    net = s.trained(with_batchnorm)
    loss = s.loss(net)
    net[2].running_mean.set_data(nd.ones(10))
    s.step(loss)


@unsplit
def test_batchnorm_behind_stop_gradient_and_detach(s):
    net = s.trained(with_batchnorm)
    with autograd.record():
        loss = net(s.x) * nd.stop_gradient(net(s.x * 2)) + net(s.x + 1).detach()
    s.step(loss)


@unsplit
def test_a_result_made_from_the_statistics(s):
    net = s.trained(with_batchnorm)
    with autograd.record():
        out = net(s.x)
        big = (out * net[2].running_mean.data()[:4]).tile((1, 3000))
        loss = out.square()
    s.step(loss)
    s.see(big)
