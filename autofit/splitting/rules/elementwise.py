"""Operators that work element by element, with or without broadcasting."""

from __future__ import annotations

from typing import Iterable, Iterator

from ...graph.nodes import Node
from . import attributes
from .axes import Axes, aligned, all_but, broadcast_axis, broadcasting, in_place, ndim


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
    return in_place(node, all_but(node, *attributes.axes(node.op, "axes", ndim(node))))


def _each(pattern: str, names: str) -> str:
    return " ".join(map(pattern.format, names.split()))


_MATH = """
    arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh degrees exp expm1 fix floor log log10 log1p log2
    logical_not negative radians reciprocal rint sign sin sinh sqrt square tan tanh trunc
"""
_UNARY = """
    abs erf erfinv gamma gammaln hard_sigmoid rcbrt relu round rsqrt sigmoid softsign smooth_l1 clip Activation
    Cast amp_cast _copy BlockGrad _contrib_gradientmultiplier _contrib_round_ste _contrib_sign_ste
"""
_BINARY = """
    equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor
    hypot maximum minimum mod power
"""
_NUMPY_BINARY = "add subtract multiply true_divide mod power equal not_equal greater greater_equal less less_equal"
_BROADCASTING = aligned(broadcasting)

RULES = {
    f"{_MATH} {_UNARY} add_n": _BROADCASTING,
    _each("_{0} _{0}_scalar broadcast_{0}", _BINARY): _BROADCASTING,
    _each("elemwise_{0} broadcast_{0}", "add sub mul div"): _BROADCASTING,
    _each("_{}_scalar", "plus minus rminus mul div rdiv rmod rpower"): _BROADCASTING,
    _each("_npi_{}", f"{_MATH} absolute where") + " _np_copy _npx_relu _npx_sigmoid": _BROADCASTING,
    _each("_npi_{0} _npi_{0}_scalar", _NUMPY_BINARY): _BROADCASTING,
    _each("_npi_r{}_scalar", "subtract true_divide mod power"): _BROADCASTING,
    "amp_multicast": aligned(_multicast),
    "where": aligned(_where),
    "LeakyReLU": aligned(_leaky_relu),
    "Dropout": aligned(_dropout),
    "_contrib_div_sqrt_dim": aligned(lambda node: in_place(node, range(ndim(node) - 1))),
}
