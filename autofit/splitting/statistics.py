"""Operators that take a statistic over the rows, as a reduction over the parts and then an operator on each part.

The whole's gradient follows from the chain rule, since the statistics are values like any other.
"""

from __future__ import annotations

import math
from typing import AbstractSet, Callable, Sequence

import numpy as np

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Operator, Spec, Value
from ..graph.operators.layers import normalised_axes
from ..graph.operators.own import COEFFICIENTS, LOGSUMEXP, MOMENTS
from ..graph.rows import Rows, Split
from .assignment import Splits
from .building import Builder, like
from .cuts import split_from_input

_WORTH_REMATERIALIZING = 3  # times the bytes of what it is made from


def is_coupled(node: Node, split: Split) -> bool:
    return split.is_coupled or traits.is_live_batchnorm(node.op, node.training)


def layer_by_layer(graph: Graph, splits: Splits, rematerializes: bool = False) -> tuple[Graph, Splits]:
    """The graph with each of the coupled `splits` taken apart, and its own splits.

    If it `rematerializes`, a BatchNorm's input that is much larger than what it is made from is made twice, and never
    stored whole.
    """
    new: Splits = {}
    has_one_reader: set[Value] = set()  # of the new graph

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node]:
        split, made = splits.get(node), node.on(inputs)
        if split is None or not is_coupled(node, split) or node.op.name not in _TAKEN_APART:
            new.update({made: split} if split else {})
            if split and split.outputs and not graph.runs_once(node) and not traits.is_random(node.op, node.training):
                has_one_reader.update(_read_once(graph, node, made))
            return [made]
        build, x, rows = Builder(node), inputs[0], split.outputs[0]
        again = _made_again(x, has_one_reader, new) if rematerializes and not split.is_coupled else []
        has_one_reader.discard(x)
        results = _TAKEN_APART[node.op.name](build, made, again[-1].outputs[0] if again else x, rows.axis)
        nodes = build.giving(*results)
        given = {value: cut for value, cut in zip(inputs, split.inputs) if cut}
        new.update(own := _following(nodes, {**given, **{each.outputs[0]: rows for each in again[-1:]}}))
        if not split.is_coupled:
            steps = [each for each, its in own.items() if its.outputs]
            has_one_reader.update([*(each.outputs[0] for each in steps[:-1]), *_read_once(graph, node, steps[-1])])
        return [*again, *nodes]

    return graph.rewritten(rewrite), new


def _following(nodes: Sequence[Node], cuts: dict[Value, Rows]) -> Splits:
    """The splits of all that read a value which is cut."""
    found: Splits = {}
    for node in nodes:
        if (at := next((at for at, value in enumerate(node.inputs) if value in cuts), None)) is not None:
            split = split_from_input(node, at, cuts[node.inputs[at]], in_regions=True)
            assert split is not None, node
            found[node] = split
            cuts.update(zip(node.outputs, split.outputs))
    return found


def _normalised(
    build: Builder, node: Node, x: Value, again: Value, weights: Sequence[Value], axis: int, eps: float, fix_gamma: bool
) -> Sequence[Value]:
    """By each channel's moments. `again` is x, or the same made anew."""
    channels = weights[0].spec._replace(dtype=np.promote_types(x.spec.dtype, np.float32))
    sums = Spec((2, *channels.shape), np.dtype(np.float64), channels.device)
    read = [build(MOMENTS, x, gives=sums, axis=axis, eps=eps, of=node.op.name), *weights]
    op = Operator(COEFFICIENTS, {"eps": eps, "fix_gamma": fix_gamma})
    if not channels.device.startswith("gpu"):
        build.nodes.append(coefficients := like(node, op, read, [channels] * 4, 2))
        frozen = Operator("BatchNorm", {"axis": axis, "eps": eps, "use_global_stats": True, "fix_gamma": False})
        return build.add(frozen, [again, *coefficients.outputs], [x.spec])
    # On a card, MXNet's kernel for a frozen BatchNorm has only one block of threads for each channel.
    shape = tuple(size if at == axis % len(x.shape) else 1 for at, size in enumerate(x.shape))
    build.nodes.append(like(node, op.with_attrs(broadcast=True), read, [channels._replace(shape=shape)] * 3, 2))
    scale, shift, mean = build.nodes[-1].outputs
    centred = build("broadcast_sub", build.cast(again, channels.dtype), mean)
    return [build.cast(build("broadcast_add", build("broadcast_mul", centred, scale), shift), x.spec.dtype)]


def _batchnorm(build: Builder, node: Node, again: Value, _: int) -> Sequence[Value]:
    op, weights = node.op, node.inputs[1 : 3 if node.training else 5]
    settings = op.get("axis", 1), op.get("eps", 1e-3), op.get("fix_gamma", True)
    return _normalised(build, node, node.inputs[0], again, weights, *settings)


def _by_group(build: Builder, node: Node, x: Value, axis: int) -> Sequence[Value]:
    """InstanceNorm and GroupNorm are a BatchNorm that has a channel for each group of each sample."""
    (samples, *_), (groups,), shape = x.shape, node.inputs[1].shape, x.shape
    weights = [build("tile", each, gives=(samples * groups,), reps=(samples,)) for each in node.inputs[1:]]
    if (samples, groups) != (1, shape[1]):
        x = build.reshape(x, (1, samples * groups, math.prod(shape[1:axis]) // groups, math.prod(shape[axis:])))
    eps = node.op.get("eps", 1e-3 if node.op.name == "InstanceNorm" else 1e-5)
    return [build.reshape(_normalised(build, node, x, x, weights, 1, eps, False)[0], shape)]


def _reduced(build: Builder, name: str, x: Value, axes: Sequence[int]) -> Value:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return build(name, x, gives=shape, axis=tuple(axes), keepdims=True)


def _widened(build: Builder, x: Value) -> Value:
    return build.cast(x, np.promote_types(x.spec.dtype, np.float32))


def _layernorm(build: Builder, node: Node, x: Value, axis: int) -> Sequence[Value]:
    shape = tuple(size if at == axis else 1 for at, size in enumerate(x.shape))
    gamma, beta = (_widened(build, build.reshape(each, shape)) for each in node.inputs[1:])
    centred = build("broadcast_sub", wide := _widened(build, x), _reduced(build, "mean", wide, [axis]))
    variance = _reduced(build, "mean", build("square", centred), [axis])
    unit = build(
        "broadcast_mul", centred, build("rsqrt", build("_plus_scalar", variance, scalar=node.op.get("eps", 1e-5)))
    )
    return [build.cast(build("broadcast_add", build("broadcast_mul", unit, gamma), beta), x.spec.dtype)]


def _l2_normalization(build: Builder, node: Node, x: Value, _: int) -> Sequence[Value]:
    total = _reduced(build, "sum", build("square", wide := _widened(build, x)), normalised_axes(node))
    inverse = build("rsqrt", build("_plus_scalar", total, scalar=node.op.get("eps", 1e-10)))
    return [build.cast(build("broadcast_mul", wide, inverse), x.spec.dtype)]


def logsumexp(build: Builder, x: Value, axis: int) -> Value:
    return build(LOGSUMEXP, x, gives=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis)


def _softmax(build: Builder, node: Node, x: Value, axis: int) -> Sequence[Value]:
    wide = _widened(build, x)
    if node.op.get("temperature") is not None:
        wide = build("_div_scalar", wide, scalar=node.op.attrs["temperature"])
    logarithms = build("broadcast_sub", wide, logsumexp(build, wide, axis))
    return [build.cast(logarithms if node.op.name == "log_softmax" else build("exp", logarithms), x.spec.dtype)]


_TAKEN_APART: dict[str, Callable[[Builder, Node, Value, int], Sequence[Value]]] = {
    "BatchNorm": _batchnorm,
    "InstanceNorm": _by_group,
    "GroupNorm": _by_group,
    "LayerNorm": _layernorm,
    "L2Normalization": _l2_normalization,
    "softmax": _softmax,
    "log_softmax": _softmax,
}


def _read_once(graph: Graph, traced: Node, made: Node) -> list[Value]:
    """The output of `made`, if nothing but one operator wants that of the node which it stands for."""
    value = traced.outputs[0]
    is_asked = value in graph.targets or value in graph.extras or value in graph.heads
    return list(made.outputs) * (len(traced.outputs) == 1 and len(graph.readers.get(value, ())) == 1 and not is_asked)


def _made_again(x: Value, inner: AbstractSet[Value], splits: Splits) -> list[Node]:
    """Copies of the operators that lead to x through `inner` values, if those read far less. They join `splits`."""
    chain: list[Node] = []
    value = x
    while value in inner and value.node is not None:
        cut = [each for each, rows in zip(value.node.inputs, splits[value.node].inputs) if rows]
        if len(cut) != 1:
            break
        chain.append(value.node)
        value = cut[0]
    if not chain or _WORTH_REMATERIALIZING * value.nbytes > x.nbytes:
        return []
    made: list[Node] = []
    copies: dict[Value, Value] = {}
    for node in reversed(chain):
        made.append(node.on([copies.get(each, each) for each in node.inputs]))
        splits[made[-1]], copies[node.outputs[0]] = splits[node], made[-1].outputs[0]
    return made
