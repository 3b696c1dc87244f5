"""MKLDNN leaves a convolution's arrays in a blocked layout, which MXNet cannot copy through a view."""

import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import autofit

from ..support.nets import MODES, error, gradient, numbers, ready, stack

ENDINGS = {
    "as it is": lambda F, y: y,
    "reshaped": lambda F, y: y.reshape((0, -1, 4, 6)),
    "folded": lambda F, y: y.reshape((-1, 16, 6, 6)),
    "with a sum": lambda F, y: (y, F.sum(y, axis=0, keepdims=True)),
}


def wide():
    return nn.Conv2D(32, 3, padding=1)


class Middle(gluon.HybridBlock):
    def __init__(self, ending):
        super().__init__()
        self.body, self.ending = stack(wide(), nn.Activation("relu"), wide(), nn.Activation("relu"), wide()), ending

    def hybrid_forward(self, F, x, shared):
        return self.ending(F, self.body(F.broadcast_add(x, shared)))


def between_convolutions(mode, ending, form, **options):
    """The gradients, and an evaluation, of a net whose inputs, outputs and their gradients are all blocked."""
    before, net, after = ready(wide), ready(lambda: Middle(ENDINGS[ending]), mode), ready(wide)
    x, shared = numbers(7, 3, 4, 9), numbers(1, 3, 4, 9)

    def images(*inputs):
        out = net(*inputs)
        return after(out[0] if isinstance(out, (tuple, list)) else out)

    def loss(*inputs):
        return (images(*inputs) ** 2).mean(axis=0, exclude=True)

    def inputs():
        return before(x).reshape((7, 32, 6, 6)), before(shared).reshape((1, 32, 6, 6))

    loss(*inputs())
    trainer = autofit.Trainer(net, "sgd", batch_axis=(0, None), **options) if options else None
    with autograd.record():
        given = inputs()
    if trainer and form == "forward_backward":
        trainer.forward_backward(loss, *given, batch_axis=(0, None))
    else:
        with autograd.record():
            losses = loss(*given)
        losses.backward()
    return gradient(before), gradient(net), gradient(after), images(*inputs()).asnumpy()


@pytest.mark.parametrize("form", ["loop", "forward_backward"])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_blocked_arrays_around_a_split_call(mode, ending, form):
    want = between_convolutions(mode, ending, form)
    got = between_convolutions(mode, ending, form, micro_batch=3)
    assert max(map(error, got, want)) < 1e-5


@pytest.mark.parametrize("ending", ENDINGS)
def test_blocked_arrays_around_a_recomputed_call(ending):
    want = between_convolutions("hybrid", ending, "loop")
    got = between_convolutions("hybrid", ending, "loop", recompute=True)
    assert max(map(error, got, want)) < 1e-5
