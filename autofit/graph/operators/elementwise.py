"""Operators that work element by element, with or without broadcasting."""

from __future__ import annotations

import math
from typing import Iterable, Iterator

from ..kernels import mkldnn, workspaces
from ..nodes import Node, Operator
from .cutting import Axes, aligned, all_but, broadcast_axis, broadcasting, in_place, ndim
from .record import FIRST, INPUTS, NONE, NOTHING, OUTPUTS, REST, Effect, Record, Saves, always, spelled


def _multicast(node: Node) -> Iterator[Axes]:
    """Each input has an output of its own, and a Split cuts every output, so none may be broadcast."""
    for axis in range(ndim(node)):
        axes = [broadcast_axis(value, node.inputs[0], axis) for value in node.inputs]
        if None not in axes:
            yield Axes(axes, [each for each in axes if each is not None])


def _where(node: Node) -> Iterable[Axes]:
    """A 1-D condition chooses along the first axis, where broadcasting would take the last."""
    if ndim(node) > 1:
        return broadcasting(node)
    return (Axes([None if axis else 0, axis, axis], [axis]) for axis in range(len(node.outputs[0].shape)))


def _leaky_relu(node: Node) -> Iterable[Axes]:
    kind = node.op.get("act_type", "leaky")
    if kind in ("leaky", "elu", "selu", "gelu"):
        return in_place(node, all_but(node))
    if kind != "prelu":
        return ()
    # MXNet lays the slopes along whichever of the first two axes has their length, which a cut could change.
    data, slopes = (value.shape for value in node.inputs)
    if slopes == (1,):
        return in_place(node, all_but(node))
    return in_place(node, all_but(node, 1)) if slopes == data[1:2] else ()


def _dropout(node: Node) -> Iterable[Axes]:
    """Along `axes` there is one mask for all."""
    return in_place(node, all_but(node, *node.op.axes("axes", ndim(node))))


def _dropout_effect(op: Operator, training: bool) -> Effect:
    return Effect.MASKS if op.get("p") != 0 and (training or op.get("mode") == "always") else Effect.PURE


def _mask_bytes(node: Node) -> int:
    return node.outputs[0].nbytes // math.prod(node.outputs[0].shape[axis] for axis in node.op.integers("axes"))


def _polynomial(node: Node) -> Iterator[Axes]:
    return (Axes([None, axis], [axis]) for axis in range(len(node.inputs[1].shape)))


def _both(names: str) -> str:
    return spelled("{0} _npi_{0}", names)


def _with_scalars(names: str) -> str:
    return spelled("_{0}_scalar _npi_{0}_scalar", names)


_UNARY = Record(cut=aligned(broadcasting), saves=INPUTS)
_FROM_OUTPUT, _STEP = _UNARY.but(saves=OUTPUTS), _UNARY.but(gradient=NONE, saves=NOTHING)
_LINEAR = _UNARY.but(saves=NOTHING, is_affine=always)
_ASKS_IN_BACKWARD = {"workspace": workspaces.BACKWARD_ONLY}

_SCALAR = _UNARY.but(numbers=("scalar", "is_int"), overwrites=True, workspace=workspaces.FORWARD_ONLY)
_LINEAR_SCALAR, _STEP_SCALAR = _SCALAR.but(saves=NOTHING, is_affine=always), _SCALAR.but(gradient=NONE, saves=NOTHING)

_BROADCAST = _UNARY.but(grows=True, **_ASKS_IN_BACKWARD)
_BROADCAST_SUM = _BROADCAST.but(is_affine=always, overwrites=True)
_SUM = _LINEAR.but(overwrites=True, workspace=workspaces.FORWARD_ONLY)
_AS_FACTOR = {"is_affine": lambda flags: not all(flags), "overwrites": True}
_AS_DIVIDEND = {"is_affine": lambda flags: not flags[1], "overwrites": True}

_COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor"
_NUMPY_COMPARISONS = "equal not_equal greater greater_equal less less_equal bitwise_and bitwise_or bitwise_xor lcm"

RECORDS = {
    # Of one array
    _both("arccos arccosh arcsin arcsinh arctan arctanh cos cosh degrees radians sign sin sinh"): _UNARY,
    _both("expm1 log10 log1p log2 reciprocal") + " erf gamma gammaln rcbrt rsqrt softsign _npi_nan_to_num": _UNARY,
    "hard_sigmoid _contrib_round_ste _contrib_sign_ste": _UNARY,
    "_contrib_quadratic": _UNARY.but(numbers=("a", "b", "c")),
    "smooth_l1": _UNARY.but(numbers=("scalar",)),
    "clip": _UNARY.but(numbers=("a_min", "a_max"), overwrites=True),
    _both("log"): _UNARY.but(overwrites=True),
    _both("square"): _UNARY.but(overwrites=True, **_ASKS_IN_BACKWARD),
    "abs _npi_absolute": _UNARY.but(**_ASKS_IN_BACKWARD),
    _both("cbrt tan") + " erfinv": _FROM_OUTPUT,
    _both("exp sqrt tanh"): _FROM_OUTPUT.but(overwrites=True),
    "relu sigmoid _npx_relu _npx_sigmoid": _FROM_OUTPUT.but(overwrites=True, **_ASKS_IN_BACKWARD),
    _both("ceil fix floor logical_not rint trunc") + " round _npi_around _npi_bitwise_not": _STEP,
    spelled("_npi_is{}", "finite inf nan neginf posinf"): _STEP,
    _both("negative"): _LINEAR.but(overwrites=True),
    "Cast amp_cast": _LINEAR,
    "amp_multicast": _LINEAR.but(cut=aligned(_multicast)),
    "_copy _np_copy": _LINEAR.but(is_reshape=True, mkldnn=mkldnn.COPY),
    "_copyto": _LINEAR.but(cut=None),
    "BlockGrad": _STEP.but(is_reshape=True, mkldnn=mkldnn.RESHAPE),
    "_contrib_gradientmultiplier": _UNARY.but(saves=NOTHING, numbers=("scalar",)),
    "_contrib_div_sqrt_dim": Record(cut=aligned(lambda node: in_place(node, range(ndim(node) - 1))), saves=NOTHING),
    "Activation": _UNARY.but(
        saves=lambda op: OUTPUTS if op.get("act_type") == "relu" else Saves(FIRST, True),
        overwrites=True,
        mkldnn=mkldnn.ACTIVATION,
        **_ASKS_IN_BACKWARD,
    ),
    "LeakyReLU": Record(
        effect=lambda op, training: Effect.SAMPLES if training and op.get("act_type") == "rrelu" else Effect.PURE,
        is_wrong_in_place=lambda op: op.get("act_type") == "prelu",
        cut=aligned(_leaky_relu),
        numbers=("slope",),
        overwrites=True,
        workspace=workspaces.BACKWARD_ONLY,
        mkldnn=lambda op: None if op.get("act_type") in ("prelu", "selu", "rrelu") else mkldnn.ACTIVATION,
    ),
    "Dropout": Record(
        effect=_dropout_effect,
        saves=NOTHING,
        cut=aligned(_dropout),
        numbers=("p",),
        overwrites=True,
        workspace=workspaces.FORWARD_ONLY,
        hidden=_mask_bytes,
    ),
    # Of an array and a number
    spelled("_{}_scalar", "plus minus rminus scatter_plus scatter_minus"): _LINEAR_SCALAR,
    spelled("_npi_{}_scalar", "add subtract rsubtract"): _LINEAR_SCALAR,
    spelled("_{}_scalar", "mul div npi_multiply npi_true_divide"): _LINEAR_SCALAR.but(workspace=workspaces.BOTH),
    _with_scalars("mod rmod power") + spelled(" _{}_scalar", "rdiv maximum minimum hypot"): _SCALAR,
    spelled("_npi_{0}_scalar _npi_r{0}_scalar", "arctan2 copysign ldexp") + " _npi_rtrue_divide_scalar": _SCALAR,
    _with_scalars("rpower"): _SCALAR.but(saves=OUTPUTS),
    spelled("_{}_scalar", _COMPARISONS) + spelled(" _npi_{}_scalar", _NUMPY_COMPARISONS): _STEP_SCALAR,
    # Of arrays of one shape
    "elemwise_add": _SUM.but(hands_gradient_on=True, mkldnn=mkldnn.IN_ANY_LAYOUT),
    "add_n": _SUM.but(hands_gradient_on=True, mkldnn=mkldnn.IN_ANY_LAYOUT, workspace=workspaces.BOTH),
    "elemwise_sub": _SUM,
    "elemwise_mul": _UNARY.but(workspace=workspaces.BOTH, **_AS_FACTOR),
    "elemwise_div _scatter_elemwise_div": _UNARY.but(**_AS_DIVIDEND),
    "_hypot _maximum _minimum _mod _power": _UNARY,
    spelled("_{}", _COMPARISONS): _STEP,
    "where": Record(gradient=REST, saves=Saves(FIRST), cut=aligned(_where)),
    # With broadcasting
    "broadcast_add broadcast_sub": _BROADCAST_SUM.but(saves=NOTHING, workspace=workspaces.BROADCAST_SUM),
    "_npi_add _npi_subtract": _BROADCAST_SUM,  # these hold on to their inputs, although they need only the shapes
    "broadcast_mul _npi_multiply": _BROADCAST.but(**_AS_FACTOR),
    "broadcast_div _npi_true_divide": _BROADCAST.but(**_AS_DIVIDEND),
    spelled("broadcast_{0} _npi_{0}", "hypot mod power") + " broadcast_maximum broadcast_minimum": _BROADCAST,
    "_npi_arctan2 _npi_copysign _npi_ldexp": _BROADCAST,
    spelled("broadcast_{}", _COMPARISONS) + spelled(" _npi_{}", _NUMPY_COMPARISONS): _STEP.but(grows=True),
    "_npi_where": _BROADCAST.but(gradient=REST),
    "_npi_where_lscalar _npi_where_rscalar": _BROADCAST.but(gradient=REST, numbers=("scalar",)),
    "_npi_where_scalar2": _STEP.but(numbers=("x", "y")),
    "_npi_polyval": Record(cut=aligned(_polynomial), saves=INPUTS),
}
