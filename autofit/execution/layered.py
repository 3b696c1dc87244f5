"""The small graphs behind BatchNorm layer by layer: a part's moments, their gradient, and the coefficients."""

from __future__ import annotations

import functools
from typing import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Node, Operator, Shape, Spec
from ..internals.compiling import Port, Source, compiled

_SOME_EPS = 2**-10
UNIT_VARIANCE = 1 - _SOME_EPS


def channels_of(moments: Node) -> Spec:
    """The vectors that BatchNorm takes beside the node's input, which are never in half precision."""
    x = moments.inputs[0].spec
    return Spec((x.shape[moments.op.get("axis")],), np.promote_types(x.dtype, np.float32), x.device)


def _row(source: Source, both: Port, at: int) -> Port:
    return source("Reshape", source("slice_axis", both, axis=0, begin=at, end=at + 1), shape=(-1,))


@functools.lru_cache(maxsize=64)
def moments(axis: int, eps: float) -> str:
    """From BatchNorm's inputs: its output, on which cuDNN insists, the moments, the mean, and that with its deviation.

    The variance is found first, which float32 can do without cancelling.
    """
    source = Source()
    output = source("BatchNorm", *(source.input() for _ in range(5)), axis=axis, eps=eps, output_mean_var=True)
    both = [output._replace(output=at) for at in (1, 2)]
    mean, inverse = (source("Cast", each, dtype="float64") for each in both)
    rest = source("_minus_scalar", source("square", mean), scalar=eps)
    square = source("elemwise_add", source("_power_scalar", inverse, scalar=-2), rest)
    return source.text([output, source("stack", mean, square), both[0], source("Concat", *both, dim=0)])


@functools.lru_cache(maxsize=64)
def moments_gradient(axis: int, dtype: str) -> str:
    """From x, the moments' gradient, x's mean, `UNIT_VARIANCE` and the count.

    It is affine in x, which BatchNorm computes fastest in predict mode.
    """
    source = Source()
    x, gradient, centre, variance, count = (source.input() for _ in range(5))
    of_mean, of_square = (source("broadcast_div", _row(source, gradient, at), count) for at in (0, 1))
    slope = source("_mul_scalar", of_square, scalar=2)
    offset = source("elemwise_add", of_mean, source("elemwise_mul", slope, source("Cast", centre, dtype="float64")))
    terms = [source("Cast", each, dtype=dtype) for each in (slope, offset)]
    return source.text([source("BatchNorm", x, *terms, centre, variance, axis=axis, eps=_SOME_EPS, fix_gamma=False)])


def coefficients(op: Operator, result: Spec, inputs: Sequence[NDArray]) -> list[NDArray]:
    """From the moments, gamma and beta, the inputs of what normalises each part. See `rewrites.layer_by_layer`."""
    if op.get("fix_gamma") and result.device.startswith("gpu"):  # as the operator does there
        with mx.autograd.pause():
            inputs[1].detach()[:] = 1
    shape = tuple(1 if size == 1 else -1 for size in result.shape) if op.get("broadcast") else None
    text = _coefficients(op.get("eps"), op.get("fix_gamma"), len(inputs) > 3, result.dtype.name, shape)
    return compiled(text, copy=result.shape)(inputs)


@functools.lru_cache(maxsize=64)
def _coefficients(eps: float, fix_gamma: bool, has_running: bool, dtype: str, shape: Shape | None) -> str:
    """Gamma, beta, mean and variance for a frozen BatchNorm; with a `shape`, a scale, a shift and the mean.

    Only the first two carry a gradient, so they change with the statistics as the output would. With running
    statistics, forward has used those, and MXNet's backward pass takes them for the batch's own.
    """
    source = Source()
    add, subtract, multiply = (functools.partial(source, f"elemwise_{name}") for name in ("add", "sub", "mul"))
    both = source.input()
    gamma, beta, *running = (source("Cast", source.input(), dtype="float64") for _ in range(2 + 2 * has_running))
    mean, square = _row(source, both, 0), _row(source, both, 1)
    variance = source("relu", subtract(square, source("square", mean)))
    fixed_mean, fixed_variance = (source("BlockGrad", each) for each in running or (mean, variance))
    if running:
        spread = subtract(square, source("_mul_scalar", multiply(fixed_mean, mean), scalar=2))
        mean = add(fixed_mean, subtract(mean, source("BlockGrad", mean)))
        variance = add(fixed_variance, subtract(spread, source("BlockGrad", spread)))
    if fix_gamma:
        gamma = source("_plus_scalar", source("_mul_scalar", gamma, scalar=0), scalar=1)
    scale = multiply(source("rsqrt", source("_plus_scalar", variance, scalar=eps)), gamma)
    shift = subtract(beta, multiply(scale, subtract(mean, fixed_mean)))
    if shape is None:
        deviation = source("sqrt", source("_plus_scalar", fixed_variance, scalar=eps))
        made = [multiply(scale, deviation), shift, fixed_mean, fixed_variance]
    else:
        made = [source("Reshape", each, shape=shape) for each in (scale, shift, fixed_mean)]
    return source.text([source("Cast", each, dtype=dtype) for each in made])
