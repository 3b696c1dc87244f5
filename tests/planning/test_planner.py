"""The planner on generated chains of layers. Nothing runs: needs are the memory model's."""

import cProfile
import itertools
import pstats
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from autofit.graph.graph import Entry, Graph
from autofit.graph.memory import Backend
from autofit.graph.nodes import Node, Operator, Spec, Value
from autofit.planning import strategies
from autofit.planning.costs import of_program
from autofit.planning.micro_batches import MicroBatches
from autofit.planning.plan import equal_sizes, part_sizes
from autofit.planning.planner import Planner
from autofit.planning.program import Configuration
from autofit.planning.request import Request
from autofit.planning.scheduling import Draft, leanest, schedule
from autofit.planning.strategies import Checkpoint, Whole
from autofit.planning.validation import validate
from autofit.splitting.assignment import assign_rows

SETTING = Configuration(Backend(gpu=False, mkldnn=False))
CARD = Backend(gpu=True, mkldnn=False)
widths = st.lists(st.sampled_from([1024, 2048, 4096]), min_size=6, max_size=12)
few = settings(max_examples=25)


def chain(rows, widths, batchnorm=False, views=False):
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
        if views:
            x = apply("Reshape", [x], x.shape)
    loss = apply("sum", [x], (rows,), axis=1)
    direct = frozenset(each for node in nodes for each in node.inputs if each.name and each.requires_grad)
    return Graph(nodes, [], [loss], entries={batch: Entry((0,))}, direct=direct)


def planned(graph, room, **options):
    program = Planner(graph, assign_rows(graph), Request(SETTING, room, **options)).choose()
    validate(program, None, options.get("batchnorm") == "per_micro_batch")
    return program


def whole_need(graph):
    return planned(graph, 1 << 60).need


@few
@given(st.integers(32, 600), widths, st.booleans(), st.floats(0.02, 0.9))
def test_a_full_search_does_at_least_as_well_as_a_hasty_one(rows, widths, batchnorm, share):
    graph = chain(rows, widths, batchnorm)
    room = int(share * whole_need(graph))
    full, hasty = planned(graph, room), planned(graph, room, most_slowdown=2)
    assert hasty.need > room or (full.need <= room and of_program(full) <= of_program(hasty))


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
def test_without_recomputation_batchnorm_is_split_only_on_request(rows, widths, share):
    graph = chain(rows, widths, batchnorm=True)
    room = int(share * whole_need(graph) / 2)
    split, exact = (planned(graph, room, recompute=False, batchnorm=each) for each in ("per_micro_batch", "auto"))
    assert not split.recomputes and not exact.recomputes and not exact.splits_batchnorm
    assert split.need <= room and split.splits_batchnorm


@few
@given(st.integers(1, 500), widths)
def test_where_nothing_fits_the_leanest_plan_shows_what_would(rows, widths):
    graph = chain(rows, widths)
    lean = planned(graph, 1)
    assert 1 < lean.need <= whole_need(graph) and planned(graph, lean.need).need <= lean.need


@st.composite
def mixed_stages(draw, graph):
    splits, nodes = assign_rows(graph).splits, graph.nodes
    kinds = Whole, Checkpoint, lambda nodes: MicroBatches(nodes, splits, (22, 21, 21))
    cuts = sorted(draw(st.sets(st.integers(1, len(nodes) - 1), max_size=16)))
    return [draw(st.sampled_from(kinds))(nodes[start:stop]) for start, stop in zip([0, *cuts], [*cuts, len(nodes)])]


@given(st.data(), widths, st.sampled_from([SETTING.backend, Backend(gpu=False, mkldnn=True), CARD]))
def test_floors_rise_to_the_need_and_a_shared_memo_changes_nothing(data, widths, backend):
    graph, memo = chain(64, widths, views=True), {}
    drafts, needs = [], []
    for _ in range(3):
        stages = data.draw(mixed_stages(graph))
        offloaded = data.draw(st.sets(st.sampled_from([node.outputs[0] for node in graph.nodes[:-1]])))
        demand = schedule(graph, stages, Configuration(backend, offloaded)).demand
        draft, unasked = (Draft(graph, stages, Configuration(backend, offloaded, memo=memo)) for _ in range(2))
        while draft.refine():
            assert draft.floor <= demand.need
        assert draft.floor == demand.need and draft.program.demand == demand
        drafts.append(unasked)
        needs.append(demand.need)
    assert leanest(drafts).program.need == min(needs)


def test_a_view_that_crosses_between_stages_is_not_counted_twice_in_a_floor():
    graph = chain(4096, [1024] * 6, views=True)
    draft = Draft(graph, [Whole([node]) for node in graph.nodes], SETTING)
    assert draft.fits(draft.program.need) and not draft.fits(draft.program.need - 1)


@pytest.fixture
def footprints():
    with mock.patch.object(strategies, "footprint", wraps=strategies.footprint) as counted:
        yield counted


def test_a_plan_that_stores_too_much_is_dropped_without_the_memory_model(footprints):
    graph = chain(256, [1024] * 40)
    assert not Draft(graph, [Checkpoint([node]) for node in graph.nodes], SETTING).fits(20 << 20)
    assert not footprints.called


def test_a_search_models_no_stage_twice(footprints):
    graph = chain(256, [1024] * 40, batchnorm=True)
    request = Request(Configuration(CARD), 8 << 20, pool_room=8 << 20)
    program = Planner(graph, assign_rows(graph), request).choose()
    assert program.need <= request.room and footprints.called
    footprints.reset_mock()
    assert Planner(graph, assign_rows(graph), request).choose().demand == program.demand
    assert not footprints.called


@pytest.mark.parametrize("room", [12 << 20, 60 << 20], ids=["layer by layer", "checkpoints"])
def test_a_search_grows_in_proportion_to_the_graph(room):
    def calls_for_each_layer(depth):
        graph = chain(256, [1024] * depth, batchnorm=True)
        with cProfile.Profile() as profile:
            planner = Planner(graph, assign_rows(graph), Request(Configuration(CARD), room, pool_room=room))
            assert planner.choose().need <= room
        return pstats.Stats(profile).total_calls / depth / planner.tries

    assert calls_for_each_layer(200) < 1.5 * calls_for_each_layer(40)


def test_part_sizes_are_those_of_every_number_of_parts():
    for rows in range(1, 200):
        for most in (1, 2, 32, rows):
            assert part_sizes(rows, most) == sorted({max(equal_sizes(rows, n)) for n in range(2, min(most, rows) + 1)})
    assert len(part_sizes(1 << 24, 1 << 24)) < 1 << 13


def every_draft(graph, config):
    """Each number of equal parts, and each way to keep or recompute the layers between any cuts."""
    nodes, splits, rows = graph.nodes, assign_rows(graph).splits, graph.nodes[0].outputs[0].shape[0]
    is_live = any(node.op.name == "BatchNorm" for node in nodes)
    for count in () if is_live else range(2, 33):
        yield Draft(graph, [MicroBatches(nodes, splits, equal_sizes(rows, count))], config)
    places = [at for at, node in enumerate(nodes) if at and node.op.name == "FullyConnected"]
    for fates in itertools.product((None, Whole, Checkpoint), repeat=len(places)):
        cuts = [(at, kind) for at, kind in zip(places, fates) if kind] + [(len(nodes), Whole)]
        starts = [0, *(at for at, _ in cuts)]
        yield Draft(graph, [kind(nodes[start:stop]) for start, (stop, kind) in zip(starts, cuts)], config)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([512, 2048, 4096]), min_size=4, max_size=6), st.booleans(), st.floats(0.3, 0.9))
def test_the_choice_is_about_as_fast_as_the_best_of_all(widths, batchnorm, share):
    graph, config = chain(4096, widths, batchnorm), Configuration(SETTING.backend)
    room = int(share * whole_need(graph))
    best = min((of_program(each.program) for each in every_draft(graph, config) if each.fits(room)), default=None)
    assume(best is not None)
    program = planned(graph, room)
    assert program.need <= room and of_program(program) <= 1.05 * best
