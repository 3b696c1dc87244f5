"""The memory model's arithmetic, on graphs made by hand."""

import time

import pytest

from autofit.graph.memory import Backend, footprint, saved_bytes
from autofit.graph.nodes import Compiled, Operator
from autofit.graph.traits import saved_inputs, saves_outputs
from autofit.sizes import KIB, MIB
from tests.support.graphs import leaf, node_of

PLAIN = Backend(gpu=False, mkldnn=False)


def chain(*names, **marks):
    """Unary operators on 1 MiB."""
    nodes, value = [], leaf(512, 512, requires_grad=True)
    for name in names:
        nodes.append(node_of(Operator(name), [value], **marks))
        (value,) = nodes[-1].outputs
    return nodes, [value]


@pytest.mark.parametrize(
    ("pool", "nbytes", "taken"),
    [
        ("Naive", 0, 0),
        ("Naive", 1, 4 * KIB),
        ("Naive", MIB, MIB),
        ("Naive", MIB + 1, 2 * MIB),
        ("Naive", 5 * MIB, 6 * MIB),
        ("Round", 5 * KIB, 8 * KIB),
        ("Round", 9 * MIB, 16 * MIB),
        ("Round", 33 * MIB, 48 * MIB),
        ("Unpooled", 1, 512),
    ],
)
def test_a_gpu_rounds_each_array_up(pool, nbytes, taken):
    assert Backend(gpu=True, mkldnn=False, pool=pool).allocated(nbytes) == taken
    assert PLAIN.allocated(nbytes) == nbytes


def test_what_backward_reads_is_held_once():
    nodes, outputs = chain("tanh", "square", "negative", "Flatten", "log")
    assert saved_bytes(nodes, PLAIN) == [MIB, 0, 0, 0, MIB]
    assert footprint(nodes, PLAIN, outputs=outputs)[1:3] == (3 * MIB, 0)
    assert footprint(nodes, PLAIN, outputs=outputs, record=False)[:2] == (2 * MIB, MIB)


def test_nothing_is_saved_where_no_gradient_flows():
    assert saved_bytes(chain("tanh", "square", recording=False)[0], PLAIN) == [0, 0]
    assert saved_bytes(chain("BlockGrad", "tanh", "square")[0], PLAIN) == [0, 0, 0]


def test_an_unknown_operator_saves_everything():
    (node,), _ = chain("tanh")
    node.op = Operator("_new")
    assert saved_inputs(node) == [0] and saves_outputs(node)


def test_only_plain_gluon_has_static_buffers():
    nodes, outputs = chain("tanh", "tanh", "tanh", compiled=Compiled(0, is_static=True))
    plain, ours = (footprint(nodes, PLAIN, outputs=outputs, heads=outputs, eager=each) for each in (True, False))
    assert plain.static >= 2 * MIB and ours.static == 0


def test_a_measured_workspace_replaces_the_guess():
    op = Operator("Convolution", {"kernel": (3, 3), "num_filter": 8, "no_bias": True})
    node = node_of(op, [leaf(64, 8, 64, 64), leaf(8, 8, 3, 3, requires_grad=True)])
    backend = Backend(gpu=True, mkldnn=False, measured_workspace=lambda _, is_backward: (1 + is_backward) * 4 * MIB)
    assert footprint([node], backend, outputs=node.outputs).workspace == 4 * MIB
    assert footprint([node], backend, outputs=(), heads=node.outputs).workspace == 8 * MIB


@pytest.mark.parametrize("eager", [False, True])
def test_its_time_grows_with_the_graph(eager):
    def seconds(count):
        x = leaf(8, 8, requires_grad=True)
        nodes = [node_of(Operator("broadcast_mul"), [x, x], compiled=Compiled(0, False))]
        for _ in range(count):
            nodes.append(nodes[0].on([nodes[-1].outputs[0], x]))
        start = time.process_time()
        footprint(nodes, PLAIN, outputs=(), heads=nodes[-1].outputs, eager=eager)
        return time.process_time() - start

    assert seconds(10_000) < 40 * max(seconds(1000), 0.02)
