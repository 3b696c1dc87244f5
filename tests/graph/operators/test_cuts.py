"""Every Split that a rule offers equals the whole operator, in values and gradients."""

import mxnet as mx
import numpy as np
import pytest

from autofit.graph.operators import TABLE, own
from autofit.graph.rows import Rows, Split
from autofit.graph.traits import without_shape_input
from autofit.internals import calling, graphs, invoking
from autofit.splitting.cuts import split_for_output, split_from_input

from .cut_cases import CASES, SHAPE_READERS, calls, indices
from .cut_checks import assert_close, check_split, cut, draw_heads, every_cut, run

RULES = {name for name, record in TABLE.items() if record.cut}
REWRITES = {name for name, record in TABLE.items() if record.without_shape_input}


def offered_splits(node):
    found = []
    for find, side in ((split_from_input, "inputs"), (split_for_output, "outputs")):
        for position, value in enumerate(getattr(node, side)):
            for rows in every_cut(value.shape):
                if split := find(node, position, rows):
                    assert getattr(split, side)[position] == rows
                    found.append(split)
    return list(dict.fromkeys(found))


def node_of(name, *inputs, **attrs):
    return calls(name, *inputs, **attrs)[0].node()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_parts_equal_the_whole(case):
    node, rng, arrays = case.node(), np.random.RandomState(1), case.draw()
    splits, heads = offered_splits(node), draw_heads(node, rng)
    assert splits
    with case.semantics():
        whole = run(node, node.op, arrays, heads)
        for split in splits:
            check_split(node, split, arrays, heads, whole, rng)
            assert all(split_from_input(node, at, rows) == split for at, rows in enumerate(split.inputs) if rows)
            assert all(split_for_output(node, at, rows) == split for at, rows in enumerate(split.outputs))


@pytest.mark.parametrize("case", SHAPE_READERS, ids=str)
def test_dropping_shape_inputs_changes_nothing(case):
    node, arrays = case.node(), case.draw()
    heads = draw_heads(node, np.random.RandomState(1))
    op, inputs = without_shape_input(node)
    assert len(inputs) < len(node.inputs) and inputs == node.inputs[: len(inputs)]
    with case.semantics():
        (expected,), gradients = run(node, node.op, arrays, heads)
        (actual,), own_gradients = run(node, op, arrays[: len(inputs)], heads)
    assert_close(actual, expected, "output")
    for at, gradient in gradients.items():
        assert_close(own_gradients.get(at, np.zeros_like(gradient)), gradient, f"gradient {at}")
    assert op.name == "_arange" or offered_splits(node.on(inputs, op=op))


def test_every_rule_and_rewrite_has_a_case():
    assert {case.op.name for case in CASES} == RULES - {own.LOOKUP, own.LOGSUMEXP}  # which `tests/residence` has
    assert {case.op.name for case in SHAPE_READERS} == REWRITES


def test_names_are_those_that_calls_and_symbols_report():
    for case in {case.op.name: case for case in CASES + SHAPE_READERS}.values():
        name = case.op.name
        assert invoking.operator_name(calling.operator_handle(name)) == name
        assert graphs.symbol_json(invoking.symbol_of(case.op, len(case.inputs)))["nodes"][-1]["op"] == name


@pytest.mark.parametrize("alias", ["concat", "split", "_plus", "broadcast_plus", "_npx_softmax", "_npi_swapaxes"])
def test_an_alias_reports_the_name_that_has_the_rule(alias):
    assert invoking.operator_name(calling.operator_handle(alias)) in RULES


def test_the_check_catches_a_wrong_gradient_behind_right_values():
    (case,) = calls("SoftmaxOutput", (4, 3), indices(3, 4), normalization="batch")
    node, rng, arrays, rows = case.node(), np.random.RandomState(1), case.draw(), Rows(0, 1, 4)
    heads = draw_heads(node, rng)
    with pytest.raises(AssertionError, match="gradient 0"):
        check_split(node, Split((rows, rows), (rows,)), arrays, heads, run(node, node.op, arrays, heads), rng)


X = (4, 4, 4)
STATISTICS = [(4,)] * 4
# Each with the input and the axis that must not be cut.
COUPLED = [
    (calls("softmax log_softmax sort argsort topk _contrib_div_sqrt_dim", X), 0, 2),
    (calls("sort argsort topk argmax max norm", X, axis=None), 0, 0),
    (calls("max prod norm argmax softmax reverse", X, axis=-3), 0, 0),
    (calls("max", X, axis=1, exclude=True), 0, 0),
    (calls("repeat", X, repeats=2), 0, 1),
    (calls("mean", indices(9, 4, 4, dtype="int32"), axis=0), 0, 0),
    (calls("Dropout", X, axes=1), 0, 1),
    (calls("_contrib_BatchNormWithReLU", X, *STATISTICS), 0, 0),
    (calls("_np_cumsum", X), 0, 0),
    (calls("_np_cumsum _npi_diff _npi_flip _npi_var _npi_std", X, axis=1), 0, 1),
    (calls("_np_roll", X, shift=1), 0, 0),
    (calls("_np_dot", X, X), 1, 1),
    (calls("_npi_einsum", X, X, num_args=2, subscripts="bij,bjk->bik"), 0, 2),
    (calls("_npi_einsum", X, num_args=1, subscripts="iij->ij"), 0, 0),
    (calls("_npi_tril _np_trace", (4, 4)), 0, 0),
    (calls("Dropout", X, axes=(0,)), 0, 0),
    (calls("LeakyReLU", X, act_type="rrelu"), 0, 0),
    (calls("LeakyReLU", X, (4,), act_type="prelu"), 0, 1),
    (calls("LeakyReLU", (4, 1), (4,), act_type="prelu"), 0, 0),
    (calls("amp_multicast", X, (1, 4, 4), num_outputs=2), 0, 0),
    (calls("Reshape", (4, 3), shape=(3, 4)), 0, 0),
    (calls("slice", X, begin=(1,), end=(None,)), 0, 0),
    (calls("slice", X, begin=(None,), end=(None,), step=(-1,)), 0, 0),
    (calls("slice_axis", X, axis=0, begin=0, end=2), 0, 0),
    (calls("SliceChannel", X, num_outputs=2), 0, 1),
    (calls("Concat", X, (3, 4, 4), num_args=2, dim=0), 0, 0),
    (calls("take", X, indices(4, 4)), 0, 0),
    (calls("pick", X, indices(4, 4, 4)), 0, 2),
    (calls("SequenceMask SequenceLast SequenceReverse", X, indices(4, 4), use_sequence_length=True), 0, 0),
    (calls("SequenceLast", X), 0, 1),
    (calls("_npi_matmul", (4, 1, 4, 4), X), 0, 0),
    (calls("dot batch_dot", X, X), 0, 2),
    (calls("_linalg_gemm2", X, X, axis=0), 0, 0),
    (calls("FullyConnected", X, (4, 16), (4,), num_hidden=4), 0, 1),
    (calls("FullyConnected", X, (4, 16), (4,), num_hidden=4), 1, 0),
    (calls("Embedding", indices(4, 4), (4, 4), input_dim=4, output_dim=4), 1, 1),
    (calls("Convolution", X, (4, 4, 1), (4,), kernel=(1,), num_filter=4), 1, 0),
    (calls("LayerNorm", X, (4,), (4,)), 0, 2),
    (calls("BatchNorm", X, *STATISTICS), 0, 1),
    (calls("BatchNorm", X, *STATISTICS, output_mean_var=True), 0, 0),
    (calls("RNN", X, (40,), (1, 4, 4), mode="rnn_tanh", state_size=4, num_layers=1), 0, 0),
    (calls("_contrib_box_nms", (4, 4, 6)), 0, 1),
    (
        calls("SoftmaxOutput", (4, 4), indices(4, 4), normalization="valid") + calls("make_loss MakeLoss _shuffle", X),
        0,
        0,
    ),
]


@pytest.mark.parametrize(
    ("case", "position", "axis"), [(c, *where) for cases, *where in COUPLED for c in cases], ids=str
)
def test_coupled_axes_are_not_cut(case, position, axis):
    assert split_from_input(case.node(), position, Rows(axis, 1, 4)) is None


def test_rows_follow_time_folded_into_the_batch_and_out_again():
    folded = split_from_input(node_of("Reshape", (3, 4, 5), shape=(-3, 0)), 0, Rows(1, 1, 4))
    assert folded.outputs == (Rows(0, 3, 4),)
    unfolded = split_from_input(node_of("Reshape", (12, 5), shape=(3, 4, 5)), 0, Rows(0, 3, 4))
    assert unfolded.outputs == (Rows(1, 1, 4),)


@pytest.mark.parametrize(
    "case",
    calls("broadcast_to _npi_broadcast_to", (1, 3), shape=(4, 3))
    + calls("broadcast_axis", (1, 3), axis=0, size=4)
    + calls("tile", (3,), reps=(4, 1))
    + calls("repeat", (1, 3), repeats=4, axis=0),
    ids=str,
)
def test_rows_are_made_from_an_uncut_input(case):
    assert split_for_output(case.node(), 0, Rows(0, 1, 4)).inputs == (None,)


def test_live_batchnorm_and_dropout_say_where_the_rows_lie():
    rows = Rows(0, 1, 4)
    assert split_from_input(node_of("BatchNorm", X, *STATISTICS), 0, rows) == Split((rows, *[None] * 4), (rows,))
    assert split_from_input(node_of("Dropout", X, axes=(1,)), 0, rows) == Split((rows,), (rows,))


def test_an_rnn_with_dropout_has_its_states_and_lengths_cut():
    """By structure alone, since only cuDNN takes lengths."""
    state, rows = (2, 4, 4), Rows(1, 1, 4)
    attrs = {"mode": "lstm", "state_size": 4, "num_layers": 2, "p": 0.5, "use_sequence_length": True}
    node = node_of("RNN", X, (320,), state, state, indices(4, 4, dtype="int32"), state_outputs=True, **attrs)
    assert split_from_input(node, 0, rows) == Split((rows, None, rows, rows, Rows(0, 1, 4)), (rows,) * 3)


def with_stype(node, position, stype):
    value = (*node.inputs, *node.outputs)[position]
    value.spec = value.spec._replace(stype=stype)
    return node


@pytest.mark.parametrize(
    "case", calls("dot", (4, 3), (3, 2)) + calls("FullyConnected", (4, 3), (2, 3), (2,), num_hidden=2), ids=str
)
def test_a_csr_matrix_is_cut_by_a_run_of_rows(case):
    node, rows = with_stype(case.node(), 0, "csr"), Rows(0, 1, 4)
    assert split_from_input(node, 0, rows).outputs == (rows,)
    assert split_from_input(node, 0, Rows(0, 2, 2)) is None
    data, *weights = map(mx.nd.array, case.draw())
    whole, part = (calling.invoke(node.op, [x, *weights])[0] for x in (data.tostype("csr"), data.tostype("csr")[1:3]))
    assert_close(part.asnumpy(), cut(whole.asnumpy(), rows, 1, 3), "output")


def test_other_sparse_arrays_stay_whole():
    square, rows = (4, 4), Rows(0, 1, 4)
    assert split_from_input(with_stype(node_of("relu", square), 0, "csr"), 0, rows) is None
    assert split_from_input(with_stype(node_of("broadcast_add", square, square), 1, "row_sparse"), 0, rows) is None
    assert split_from_input(with_stype(node_of("dot", square, square), 2, "csr"), 0, rows) is None
    assert split_for_output(with_stype(node_of("dot", square, square, transpose_a=True), 0, "csr"), 0, rows) is None
    assert split_from_input(with_stype(node_of("dot", square, square), 1, "row_sparse"), 0, rows)
    assert without_shape_input(with_stype(node_of("zeros_like", square), 1, "csr")) is None


@pytest.mark.parametrize(
    "case",
    calls("relu _contrib_arange_like", X)
    + calls("_contrib_arange_like", (5,), repeat=2)
    + calls("_contrib_BilinearResize2D", (4, *X), height=2, width=2),
    ids=str,
)
def test_no_rewrite_where_none_is_needed_or_exact(case):
    assert without_shape_input(case.node()) is None


def test_a_rewritten_constant_stays_on_its_device():
    node = node_of("ones_like", X)
    node.outputs[0].spec = node.outputs[0].spec._replace(device="cpu(1)")
    assert calling.invoke(*without_shape_input(node))[0].context == mx.cpu(1)
