"""Training loops in plain Gluon: the usual one, and those that a user would write to save memory by hand.

Each takes a model's builder and the rows of the batch, and returns a function that takes one step.
"""

import math

import mxnet as mx
from mxnet import autograd, gluon, nd

from tests.support.nets import stack, trained


def _trainer(model):
    """Also makes the net ready for it."""
    model.net.initialize(mx.init.Zero())
    model.net.hybridize()
    return gluon.Trainer(model.net.collect_params(), *model.optimizer)


def _backward(model):
    with autograd.record():
        loss = model.loss(model.net(model.x))
    loss.backward()
    return loss


def _update(model, trainer):
    if model.max_norm:
        gluon.utils.clip_global_norm([param.grad() for param in trained(model.net)], model.max_norm)
    trainer.step(1)


def usual(build, rows):
    model = build(rows)
    trainer = _trainer(model)

    def step():
        loss = _backward(model)
        _update(model, trainer)
        loss.asnumpy()

    return step


def accumulating(build, rows, parts):
    """Sums the gradients of equal parts, with their size rounded up. It would change the result of live BatchNorm."""
    model = build(math.ceil(rows / parts))
    trainer, params = _trainer(model), model.net.collect_params()
    for param in trained(model.net):
        param.grad_req = "add"

    def step():
        for _ in range(parts):
            _backward(model)
            nd.waitall()  # otherwise the engine would allocate for the next part while this one lives
        _update(model, trainer)
        params.zero_grad()

    return step


def checkpointing(build, rows, checkpoints):
    """Recomputes each of the first units of a ResNet v1, counting its stem as one. The rest is one graph."""
    model = build(rows)
    trainer, features = _trainer(model), list(model.net.features)
    units = [stack(*features[:4]), *(unit for stage in features[4:-1] for unit in stage)]
    recomputed, rest = units[:checkpoints], stack(*units[checkpoints:], features[-1], model.net.output)
    for block in (*recomputed, rest):
        block.hybridize()

    def step():
        inputs, gradient = [model.x], None
        with autograd.train_mode():
            for unit in recomputed:
                inputs.append(unit(inputs[-1]))
        for block in (rest, *reversed(recomputed)):
            entry = inputs.pop().detach()
            entry_gradient = nd.empty(entry.shape) if inputs else None
            if inputs:
                autograd.mark_variables([entry], [entry_gradient])
            with autograd.record():
                out = model.loss(block(entry)) if block is rest else block(entry)
            out.backward(gradient)
            gradient = entry_gradient
            del out, entry
            nd.waitall()  # the next unit can then reuse this one's memory
        _update(model, trainer)

    return step
