"""The table of operators against MXNet's registry, and against what each operator does when it runs."""

import ctypes
import re

import mxnet as mx
import numpy as np
import pytest
from mxnet.base import _LIB

from autofit.graph import traits
from autofit.graph.attributes import UnreadableAttribute
from autofit.graph.nodes import Operator
from autofit.graph.operators import TABLE, own, record_of
from autofit.graph.operators.record import Effect, Record
from autofit.internals import calling, invoking
from autofit.internals.arrays import set_values
from tests.support.graphs import leaf, node_of

from .cut_cases import CASES, SHAPE_READERS, calls
from .whole_cases import WHOLE_CASES

# One call of each kind: the rules' cases come in two sizes.
ALL_CASES = [*CASES[: len(CASES) // 2], *SHAPE_READERS[: len(SHAPE_READERS) // 2], *WHOLE_CASES]

# These run Python or a graph of their own, ask about memory or files, or are not for scripts to call.
UNKNOWN = re.compile(
    r".*backward.*|Custom|_Cached.*|_CustomFunction|_NDArray|_Native|_cond|_foreach|_while_loop|_sg_mkldnn_.*|"
    r"_contrib_(dgl_.*|edge_id|calibrate_entropy|quantized_batch_norm|quantized_rnn)|_cvimread|_imdecode|"
    r"_CrossDeviceCopy|_NoGradient|_grad_add|_identity_with_attr_like_rhs|_npi_share_memory|_npx_constraint_check"
)
# Their records follow MXNet's source. They need a card, sparse or quantised inputs, or have no shape before they run.
NOT_RUN = re.compile(
    r"_contrib_(i?fft|count_sketch|DeformablePSROIPooling|(Multi)?Proposal|RROIAlign|hawkesll|getnnz|boolean_mask)|"
    r"_contrib_(SparseEmbedding|group_adagrad_update|(de|re)?quantize|quantize_asym|quantized_.*)|_sparse_.*|_square_sum|_cv.*|"
    r"cast_storage|_npi_(bincount|unique)|_npx_nonzero|_copyto|_set_value|_onehot_encode|fill_element_0index|"
    r"reset_arrays|_zeros_without_dtype"
)


def registry():
    count, names = ctypes.c_uint(), ctypes.POINTER(ctypes.c_char_p)()
    _LIB.MXListAllOpNames(ctypes.byref(count), ctypes.byref(names))
    return {invoking.operator_name(calling.operator_handle(name.decode())) for name in names[: count.value]}


def test_each_operator_of_mxnet_has_a_record_or_is_known_to_lack_one():
    names = registry()
    assert set(TABLE) - names == set(own.RECORDS)
    assert names - set(TABLE) == set(filter(UNKNOWN.fullmatch, names))


def test_each_record_is_tried():
    untried = set(TABLE) - set(own.RECORDS) - {case.op.name for case in ALL_CASES}
    assert untried == set(filter(NOT_RUN.fullmatch, TABLE))


def test_an_operator_without_a_record_runs_whole_and_once_at_its_line():
    node = node_of(Operator("_grad_add"), [leaf(4, 4), leaf(4, 4)])
    assert traits.is_urgent(node.op, True) and not traits.is_replayable(node.op, False) and not traits.may_be_cut(node)


def outputs_of(case, inputs, out=None):
    """An update and an assignment write to their first input."""
    if case.op.name.endswith("all_finite"):
        out = out or mx.nd.ones(1)
    elif re.search("multi_.*update", case.op.name) or record_of(case.op).is_in_place:
        out = inputs[0]
    with mx.autograd.train_mode() if case.training else mx.autograd.predict_mode():
        return calling.invoke(case.op, inputs, out)


def arrays_of(case):
    return [mx.nd.array(each, dtype=each.dtype) for each in case.draw()]


def values(arrays):
    return [array.asnumpy() for array in arrays]


def are_equal(first, second):
    return all(np.allclose(a, b, 1e-5, 1e-6, equal_nan=True) for a, b in zip(first, second))


def check_effects(case):
    effect, record, given = traits.effect(case.op, case.training), record_of(case.op), case.draw()
    runs = [arrays_of(case) for _ in range(12 if "flip" in case.op.name else 2)]
    first, *others = (values(outputs_of(case, inputs)) for inputs in runs)
    draws = not all(are_equal(first, other) for other in others)
    assert draws == (effect in (Effect.MASKS, Effect.SAMPLES)), "it draws, or does not"

    written = set(range(len(given))[record.writes])
    assert {at for at, now in enumerate(values(runs[0])) if not are_equal([now], [given[at]])} <= written, "it writes"
    if len(written) < len(given):
        states = invoking.symbol_of(case.op, len(given)).list_auxiliary_states()
        assert set(map(int, states)) <= written, "it has state"

    # Given an output, these two infer its shape wrongly.
    if effect is Effect.PURE and case.op.name not in ("_npi_vstack", "_npi_column_stack"):
        for filling in (0, 1):
            out = [mx.nd.array(np.full_like(each, filling), dtype=each.dtype) for each in first]
            outputs_of(case, arrays_of(case), out)
            assert are_equal(first, values(out)), "it reads its output"


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_its_effects_are_on_record(case):
    mx.random.seed(0)
    with case.semantics():
        check_effects(case)


@pytest.mark.parametrize(
    ("name", "fault"), [("_npi_exponential", "draws"), ("adam_update", "writes"), ("all_finite", "reads its output")]
)
def test_a_wrong_record_is_caught(name, fault, monkeypatch):
    monkeypatch.setitem(TABLE, name, Record())
    case = next(each for each in WHOLE_CASES if each.op.name == name)
    with case.semantics(), pytest.raises(AssertionError, match=fault):
        check_effects(case)


def gradients(case, spoil=lambda inputs, outputs: ()):
    """Of the inputs that may have one. The arrays that `spoil` picks are overwritten before the backward pass."""
    inputs = arrays_of(case)
    variables = {at: inputs[at] for at, each in enumerate(case.inputs) if each.has_gradient}
    for variable in variables.values():
        variable.attach_grad()
    with mx.autograd.record(case.training):
        outputs = calling.invoke(case.op, inputs)
    for array in spoil(inputs, outputs):
        set_values(array, np.full(array.shape, 1, array.dtype))
    rng = np.random.RandomState(0)
    heads = [mx.nd.array(rng.uniform(0.5, 1.5, each.shape), dtype=each.dtype) for each in outputs]
    mx.autograd.backward(outputs, heads, train_mode=case.training)
    return {at: variable.grad.asnumpy() for at, variable in variables.items()}


def is_differentiable(case):
    return traits.effect(case.op, case.training) is Effect.PURE and any(each.has_gradient for each in case.inputs)


@pytest.mark.parametrize("case", filter(is_differentiable, ALL_CASES), ids=str)
def test_its_gradient_reaches_and_reads_no_more_than_is_on_record(case):
    node = case.node()

    def unsaved(inputs, outputs):
        saved = traits.saved_inputs(node)
        return [each for at, each in enumerate(inputs) if at not in saved] + outputs * (not traits.saves_outputs(node))

    with case.semantics():
        try:
            found = gradients(case)
        except mx.MXNetError as error:
            assert "non-differentiable" in str(error) and not traits.flowing_inputs(node)
            return
        assert not any(gradient.any() for at, gradient in found.items() if not traits.passes_gradient(case.op, at))
        assert are_equal(found.values(), gradients(case, unsaved).values())


@pytest.mark.parametrize(
    "case", [each for each in ALL_CASES if traits.without_numbers(each.op) is not each.op], ids=str
)
def test_a_number_that_plans_leave_open_changes_no_shape(case):
    numbers = [name for name in record_of(case.op).numbers if name in case.op.attrs and name != "is_int"]
    other = case._replace(op=case.op.with_attrs(**dict.fromkeys(numbers, 0.25)))
    assert [each.shape for each in other.node().outputs] == [each.shape for each in case.node().outputs]
    assert traits.plan_key(other.op) == traits.plan_key(case.op)
    assert traits.without_numbers(case.op).bound(other.op).attrs == other.op.attrs


@pytest.mark.parametrize(
    ("name", "attribute", "numbers"),
    [
        ("_contrib_BilinearResize2D", "scale_height", (1.5, 2.5)),
        ("_contrib_arange_like", "step", (0.1, 0.2)),
        ("BatchNorm", "eps", (1e-3, 1e-5)),
        ("Dropout", "p", (0.0, 0.5)),
    ],
)
def test_any_other_number_is_in_the_key(name, attribute, numbers):
    assert len({traits.plan_key(Operator(name, {attribute: number})) for number in numbers}) == 2


@pytest.mark.parametrize("axis", ["1", "(1,)", "[1]", "(1L,)", " ( 1 , ) ", "(-1,)"])
@pytest.mark.parametrize("keepdims", ["1", "true", "True", "TRUE", "0", "false"])
def test_attributes_are_read_as_mxnet_reads_them(axis, keepdims):
    (case,) = calls("sum", (2, 3), axis=axis, keepdims=keepdims)
    assert case.op.axes("axis", 2) == (1,)
    assert case.node().outputs[0].shape == (2, 1)[: 1 + case.op.flag("keepdims")]


def test_numbers_words_and_nested_tuples():
    op = Operator("any", {"a": "1e-3", "b": "-inf", "c": "0.5f", "d": "None", "e": "((0, 1), [2, None])", "f": "relu"})
    assert [op.get(name) for name in "abcdef"] == [1e-3, -np.inf, 0.5, None, ((0, 1), (2, None)), "relu"]
    with pytest.raises(UnreadableAttribute):
        op.integers("a")
