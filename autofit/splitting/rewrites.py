"""Graphs that give the same results and split better."""

from __future__ import annotations

import math
from typing import AbstractSet, Hashable, Sequence

import numpy as np

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Operator, Spec, Value
from ..graph.operators.own import COEFFICIENTS, DIVIDEND, MOMENTS
from ..graph.rows import Rows, Split
from .assignment import Splits
from .synchronised import Synchronised

_WORTH_REMATERIALIZING = 3  # times the bytes of what it is made from
_TIMES_ONE = Operator("_mul_scalar", {"scalar": 1})  # a copy that a plan cannot take for a view


def off_views(node: Node) -> list[Node]:
    """The node, or else a copy of its input and a node like it that reads the copy."""
    if not traits.may_misread_a_view(node):
        return [node]
    copy = _like(node, _TIMES_ONE, node.inputs[:1], [node.inputs[0].spec], 1)
    return [copy, node.on(copy.outputs)]


def _cast(node: Node, value: Value, like: Value) -> Node:
    op = Operator("_copy") if value.spec == like.spec else Operator("amp_cast", {"dtype": like.spec.dtype.name})
    made = _like(node, op, [value], [like.spec], 1)
    made.outputs[0].origin = like.origin
    return made


def _constant(node: Node, numbers: Sequence[int]) -> list[Node]:
    spec = node.outputs[0].spec
    attrs = {"shape": (1,), "ctx": spec.device, "dtype": spec.dtype.name}
    items = [_like(node, Operator("_full", {**attrs, "value": n}), [], [spec._replace(shape=(1,))], 0) for n in numbers]
    return [*items, node.on([item.outputs[0] for item in items], op=Operator("Concat", {"dim": 0}))]


def _with_own_divisor(node: Node) -> list[Node]:
    """SoftmaxOutput divides by a count over the batch. Given that count, as a third input, its rows are independent."""
    data, label = node.inputs
    by, count = node.op.get("normalization"), math.prod(label.shape)
    positions = math.prod(data.shape[2:]) if node.op.get("multi_output") else 1  # "null" divides by these too
    if by == "batch":
        counting = _constant(_like(node, node.op, [], [_count_like(label)], 0), [count // positions])
    else:
        numbers = label.spec._replace(dtype=np.dtype("int32"))
        differs = Operator("_not_equal_scalar", {"scalar": int(node.op.get("ignore_label", -1))})
        counting = [_like(node, Operator("Cast", {"dtype": "int32"}), [label], [numbers], 0)]
        counting.append(_like(node, differs, counting[-1].outputs, [numbers], 0))
        counting.append(_like(node, Operator("sum"), counting[-1].outputs, [_count_like(label)], 0))
    op = node.op.with_attrs(normalization="null", **{DIVIDEND: positions if by == "valid" else 1})
    return [*counting, node.on([data, label, *counting[-1].outputs], op=op)]


def _count_like(label: Value) -> Spec:
    return label.spec._replace(shape=(1,), dtype=np.dtype("int32"))


def simplified(graph: Graph) -> Graph:
    """The graph that is planned. Its numbers are left open, nothing is read for its shape alone, and all uses of a
    weight under AMP share one cast.
    """
    casts: dict[Hashable, Node] = {}
    synchronised = Synchronised()

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node] | None:
        if node.origin in graph.done:
            return None
        made = node.on(inputs, op=traits.without_numbers(node.op))
        if node.op.name == "amp_cast" and inputs[0].name:
            return [casts.setdefault((inputs[0], node.outputs[0].spec, node.recording), made)]
        if node.op.name == "amp_multicast":  # a cast for each input, so that each may be cut in its own way
            return [_cast(node, value, output) for value, output in zip(inputs, node.outputs)]
        if node.op.name == "shape_array":
            return _constant(node, inputs[0].shape)
        if node.op.name == "SoftmaxOutput" and node.op.get("normalization", "null") != "null":
            return [made] if inputs[0].shape == inputs[1].shape else _with_own_divisor(made)
        if traits.is_synchronised(node.op, node.training):
            return synchronised.nodes_for(node, inputs)
        if node.op.name in ("BatchNorm_v1", "_contrib_SyncBatchNorm"):  # on one device, the same
            attrs = {name: text for name, text in made.op.attrs.items() if name not in ("key", "ndev")}
            return [node.on(inputs, op=Operator("BatchNorm", attrs))]
        if traits.may_misread_blocks(node):  # MKLDNN has no kernel for the product, whose gradient is thus plain
            return [made, node.on(made.outputs, op=_TIMES_ONE)]
        if traits.may_misread_a_view(made):
            return off_views(made)
        found = traits.without_shape_input(made)
        return [made if found is None else made.on(found[1], op=found[0])]

    return graph.rewritten(rewrite)


def layer_by_layer(graph: Graph, splits: Splits, rematerializes: bool = False) -> tuple[Graph, Splits]:
    """Each live BatchNorm among `splits` as a mean over the parts, and then a normalisation of each part by that.

    The whole batch's gradient follows from the chain rule, since the statistics are values like any other. If it
    `rematerializes`, an input that is much larger than what it is made from is made twice, and never stored whole.
    """
    new: Splits = {}
    has_one_reader: set[Value] = set()  # of the new graph

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node]:
        split = splits.get(node)
        if split is None or node.op.name != "BatchNorm" or not traits.is_live_batchnorm(node.op, node.training):
            made = node.on(inputs)
            new.update({made: split} if split else {})
            if split and split.outputs and not graph.runs_once(node) and not traits.is_random(node.op, node.training):
                has_one_reader.update(_read_once(graph, node, made))
            return [made]
        (x, gamma, beta, *running), rows = inputs, split.outputs[0]
        axis, eps, channels = node.op.get("axis", 1), node.op.get("eps", 1e-3), gamma.spec
        sums = Spec((2, *channels.shape), np.dtype(np.float64), channels.device)
        moments = _like(node, Operator(MOMENTS, {"axis": axis, "eps": eps}), [x], [sums], 1)
        new[moments] = _mean_over(rows)
        again = _made_again(x, has_one_reader, new) if rematerializes else []
        has_one_reader.discard(x)
        x = again[-1].outputs[0] if again else x
        read = [*moments.outputs, gamma, beta, *(() if node.training else running)]
        op = Operator(COEFFICIENTS, {"eps": eps, "fix_gamma": node.op.get("fix_gamma", True)})
        if not channels.device.startswith("gpu") or len(node.outputs) > 1:
            coefficients = _like(node, op, read, [channels] * 4, 2)
            frozen = Operator("BatchNorm", {"axis": axis, "eps": eps, "use_global_stats": True, "fix_gamma": False})
            normalised = node.on([x, *coefficients.outputs], op=frozen)
            new[normalised] = split
            return [moments, coefficients, *again, normalised]
        # On a card, MXNet's kernel for a frozen BatchNorm has only one block of threads for each channel.
        shape = tuple(size if at == axis % len(x.shape) else 1 for at, size in enumerate(x.shape))
        coefficients = _like(node, op.with_attrs(broadcast=True), read, [channels._replace(shape=shape)] * 3, 2)
        steps = _normalising(node, x, *coefficients.outputs)
        new.update({each: Split((rows, None)[: len(each.inputs)], (rows,)) for each in steps})
        has_one_reader.update([*(each.outputs[0] for each in steps[:-1]), *_read_once(graph, node, steps[-1])])
        return [moments, coefficients, *again, *steps]

    return graph.rewritten(rewrite), new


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


def _normalising(node: Node, x: Value, scale: Value, shift: Value, mean: Value) -> list[Node]:
    """`(x - mean) * scale + shift`, in the type of the coefficients."""
    wide = x.spec._replace(dtype=scale.spec.dtype)
    made: list[Node] = []

    def then(op: Operator, spec: Spec, *others: Value) -> None:
        made.append(_like(node, op, [made[-1].outputs[0] if made else x, *others], [spec], 1))

    if wide != x.spec:
        then(Operator("Cast", {"dtype": wide.dtype.name}), wide)
    for name, other in ("sub", mean), ("mul", scale), ("add", shift):
        then(Operator(f"broadcast_{name}"), wide, other)
    if wide != x.spec:
        then(Operator("Cast", {"dtype": x.spec.dtype.name}), x.spec)
    made[-1].outputs[0].origin = node.outputs[0].origin
    return made


def _mean_over(rows: Rows) -> Split:
    return Split((rows,), (), "mean")


def _like(node: Node, op: Operator, inputs: Sequence[Value], specs: Sequence[Spec], differentiable: int) -> Node:
    made = Node(op, tuple(inputs), (), node.recording, node.training, node.block, origin=node.origin)
    flows = bool(traits.flowing_inputs(made))
    made.outputs = tuple(Value(spec, made, flows and at < differentiable) for at, spec in enumerate(specs))
    return made
