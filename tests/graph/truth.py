"""A step's graph, run in a process of its own, with the memory that it really takes beside the model's figure."""

import collections
import time
from typing import NamedTuple

import mxnet as mx
from mxnet import autograd, nd

from autofit.devices.backends import backend_of
from autofit.estimating.shape_tracer import tracing_shapes
from autofit.graph import traits
from autofit.graph.memory import footprint
from autofit.graph.nodes import inputs_of
from autofit.internals import native
from autofit.internals.calling import invoke
from autofit.tracing.snapshots import eager_snapshot
from tests.support import card, memcap


class Memory(NamedTuple):
    peak: int  # with the workspace and the caches
    held: int  # likewise
    workspace: int


class _Driver:
    """The simulated card's own count."""

    live, peak, reset_peak = (lambda: card.read().held), (lambda: card.read().peak), card.reset_peak


def graph_of(net, shapes, ctx, training):
    """The nodes of `net` on inputs of these shapes, and its output."""
    with tracing_shapes(net, ctx) as tracer, autograd.record() if training else autograd.pause():
        output = tracer.tensor_of(net(*(tracer.placeholder(shape, "float32") for shape in shapes)))
    snapshot = eager_snapshot(tracer.tape.pending)
    return snapshot.nodes, snapshot.value_of(output)


def run_nodes(nodes, leaves):
    """As the executor does: one by one, with reshapes as views, and each array dropped after its last reader."""
    arrays, readers = dict(leaves), collections.Counter(value for node in nodes for value in node.inputs)
    for node in nodes:
        inputs = [arrays[value] for value in node.inputs]
        with (autograd.record if traits.flowing_inputs(node) else autograd.pause)(node.training):
            if traits.runs_as_view(node):
                made = [inputs[0].detach() if node.op.name == "BlockGrad" else inputs[0].reshape(node.outputs[0].shape)]
            elif node.op.name == "_zeros":
                made = [nd.zeros(node.outputs[0].shape)]
            else:
                made = invoke(node.op, inputs)
        arrays.update((value, array) for value, array in zip(node.outputs, made) if readers[value] or node is nodes[-1])
        del inputs, made
        for value in node.inputs:
            readers[value] -= 1
            if not readers[value]:
                del arrays[value]
    return arrays[nodes[-1].outputs[0]]


def _settle():
    nd.waitall()
    time.sleep(0.02)  # the engine frees the last arrays after the wait


def compare(build, *shapes, eager=False, training=True, grad_req="write", gpu=False):
    """What a steady step takes, and what the model says. `build()` gives a block whose output is the head."""
    net, ctx, meter = build(), mx.gpu() if gpu else mx.cpu(), _Driver if gpu else memcap
    nodes, head = graph_of(net, shapes, ctx, training)
    with ctx:
        if eager:
            inputs = [nd.ones(shape) for shape in shapes]
            for param in net.collect_params().values():
                param.grad_req = param.grad_req.replace("write", grad_req)
        else:
            leaves = {value: nd.ones(value.shape) for value in inputs_of(nodes)}
            for value in filter(lambda value: value.requires_grad, leaves):
                leaves[value].attach_grad(grad_req)
        if ctx.device_type == "gpu":
            nd.Dropout(nd.ones(1), mode="always")
        native.workspaces(ctx)
        native.share_one_workspace(True)
        nd.random.uniform()
        gradient, busy = nd.ones(head.shape), [nd.ones((1200, 1200)) for _ in range(2)]
        _settle()
        base = meter.live() - native.workspaces(ctx).nbytes()
        if eager:
            net.initialize(mx.init.Zero())
        for step in range(3):
            if step == 1:
                meter.reset_peak()
            if step == 2:
                nd.linalg.syrk(busy[0], out=busy[1])  # so that Python gets ahead of the engine
            with autograd.record() if training else autograd.pause():
                output = net(*inputs) if eager else run_nodes(nodes, leaves)
            if step == 1:
                _settle()
                held = meter.live()
            if training:
                with native.unbulked_backward() if not eager else autograd.pause():
                    output.backward(gradient)
            _settle()
            del output
            _settle()
        if eager:
            params = net.collect_params().values()
            base += sum(
                backend_of(ctx).allocated(param.data().size * 4) * (1 + (param.grad_req != "null")) for param in params
            )
    true = Memory(meter.peak() - base, held - base, native.workspaces(ctx).nbytes())
    adding = frozenset(inputs_of(nodes) if grad_req == "add" else ())
    found = footprint(
        nodes,
        backend_of(ctx),
        outputs=[head],
        heads=[head] * training,
        record=training,
        eager=eager,
        adding=adding,
    )
    kept = found.workspace + found.cached
    return true, Memory(max(found.forward, found.backward) + kept, found.held + kept, found.workspace)
