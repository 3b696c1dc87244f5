"""The small graphs behind a softmax over parts: the log of its sum, and the logit that a label picks."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

from ..graph.nodes import Node
from ..graph.operators.own import LOGSUMEXP, PICK
from ..internals.compiling import Port, Source


def _logsumexp(source: Source, axis: int, dtype: str, x: Port) -> Port:
    """A part whose columns are all masked by minus infinity gives a finite result, and a gradient of zero."""
    largest = source("_maximum_scalar", source("max", source("BlockGrad", x), axis=axis, keepdims=True), scalar=-1e30)
    largest = source("BlockGrad", largest)
    total = source("sum", source("exp", source("broadcast_sub", x, largest)), axis=axis, keepdims=True)
    return source("elemwise_add", source("log", source("_plus_scalar", total, scalar=1e-30)), largest)


def _pick(source: Source, axis: int, dtype: str, x: Port, indices: Port, numbers: Port) -> Port:
    """Zero where the index is another part's."""
    first, last = (source("slice_axis", numbers, axis=0, begin=at, end=end) for at, end in ((0, 1), (-1, None)))
    own = source("broadcast_sub", indices, first)
    is_inside = source(
        "broadcast_equal", indices, source("broadcast_minimum", source("broadcast_maximum", indices, first), last)
    )
    is_inside = source("BlockGrad", source("Cast", is_inside, dtype=dtype))
    picked = source("pick", x, source("BlockGrad", own), axis=axis, keepdims=True)
    return source("where", is_inside, picked, is_inside)  # a product would make NaN of a masked logit


EXPANDED: dict[str, Callable[..., Port]] = {LOGSUMEXP: _logsumexp, PICK: _pick}


def expanded(source: Source, node: Node, inputs: Sequence[Port]) -> Port:
    return EXPANDED[node.op.name](source, node.op.get("axis"), node.inputs[0].spec.dtype.name, *inputs)


@functools.lru_cache(maxsize=64)
def alone(node: Node) -> str:
    source = Source()
    return source.text([expanded(source, node, [source.input() for _ in node.inputs])])


@functools.lru_cache(maxsize=None)
def logsumexp_of_two() -> str:
    source = Source()
    terms = source.input(), source.input()
    larger, gap = source("_maximum", *terms), source("abs", source("elemwise_sub", *terms))
    return source.text([source("elemwise_add", larger, source("log1p", source("exp", source("negative", gap))))])


@functools.lru_cache(maxsize=None)
def logsumexp_gradient() -> str:
    """From the whole's gradient, a part's result and the whole's, the part's gradient."""
    source = Source()
    gradient, part, whole = (source.input() for _ in range(3))
    return source.text([source("elemwise_mul", gradient, source("exp", source("elemwise_sub", part, whole)))])
