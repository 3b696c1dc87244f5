"""The planner on generated chains of layers. Nothing runs: needs are the memory model's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from autofit.graph.graph import Entry, Graph
from autofit.graph.memory import Backend
from autofit.graph.nodes import Node, Operator, Spec, Value
from autofit.planning.plan import equal_sizes
from autofit.planning.planner import Planner, Request
from autofit.planning.program import Setting
from autofit.planning.scheduling import schedule
from autofit.planning.strategies import MicroBatches
from autofit.splitting.assignment import assign_rows

SETTING = Setting(Backend(gpu=False, mkldnn=False))
widths = st.lists(st.sampled_from([1024, 2048, 4096]), min_size=6, max_size=12)
few = settings(max_examples=25)


def chain(rows, widths, batchnorm=False):
    nodes = []

    def value(*shape, **more):
        return Value(Spec(shape, np.dtype("float32"), "cpu(0)", "default"), **more)

    def apply(name, inputs, shape, **attrs):
        nodes.append(Node(Operator(name, attrs), tuple(inputs), origin=len(nodes)))
        nodes[-1].outputs = (value(*shape, node=nodes[-1], requires_grad=True),)
        return nodes[-1].outputs[0]

    x = batch = value(rows, 16)
    for width in widths:
        weight = value(width, x.shape[1], name="weight", requires_grad=True)
        x = apply("FullyConnected", [x, weight], (rows, width), num_hidden=width, no_bias=True)
        if batchnorm:
            own = [value(width, name="norm", requires_grad=at < 2) for at in range(4)]
            x = apply("BatchNorm", [x, *own], x.shape)
        x = apply("Activation", [x], x.shape, act_type="tanh")
    loss = apply("sum", [x], (rows,), axis=1)
    direct = frozenset(each for node in nodes for each in node.inputs if each.name and each.requires_grad)
    return Graph(nodes, [], [loss], entries={batch: Entry((0,))}, direct=direct)


def planned(graph, room, **options):
    return Planner(graph, assign_rows(graph), Request(SETTING, room, **options)).choose()


def whole_need(graph):
    return planned(graph, 1 << 60).need


@given(st.integers(1, 5000), st.integers(1, 64))
def test_equal_sizes_add_up_and_differ_by_one_at_most(rows, parts):
    sizes = equal_sizes(rows, min(rows, parts))
    assert (sum(sizes), len(sizes)) == (rows, min(rows, parts)) and max(sizes) - min(sizes) <= 1


@few
@given(st.integers(32, 600), widths, st.floats(0.1, 0.95))
def test_a_plan_fits_and_has_the_fewest_parts_that_do(rows, widths, share):
    graph = chain(rows, widths)
    program = planned(graph, room := int(share * whole_need(graph)))
    (sizes,) = [stage.sizes for stage in program.stages]
    assert program.need <= room and sum(sizes) == rows
    fewer = MicroBatches(graph.nodes, assign_rows(graph).splits, equal_sizes(rows, len(sizes) - 1))
    assert len(sizes) == 2 or schedule(graph, [fewer], SETTING).need > room


@few
@given(st.integers(128, 600), widths, st.floats(0.1, 0.95))
def test_live_batchnorm_keeps_the_whole_batchs_statistics_at_any_budget(rows, widths, share):
    graph = chain(rows, widths, batchnorm=True)
    program = planned(graph, room := int(share * whole_need(graph)))
    assert program.need <= room and not program.splits_batchnorm


@few
@given(st.integers(128, 600), widths, st.floats(0.1, 0.8))
def test_without_recomputation_batchnorm_is_split_unless_it_must_be_exact(rows, widths, share):
    graph = chain(rows, widths, batchnorm=True)
    room = int(share * whole_need(graph) / 2)
    split, exact = (planned(graph, room, recompute=False, batchnorm=each) for each in ("auto", "exact"))
    assert not split.recomputes and not exact.recomputes and not exact.splits_batchnorm
    assert split.need <= room and (split.splits_batchnorm or exact.need <= room)


@few
@given(st.integers(1, 500), widths)
def test_where_nothing_fits_the_leanest_plan_shows_what_would(rows, widths):
    graph = chain(rows, widths)
    leanest = planned(graph, 1)
    assert 1 < leanest.need <= whole_need(graph) and planned(graph, leanest.need).need <= leanest.need
