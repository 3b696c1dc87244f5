"""Graphs that give the same results and split better."""

from __future__ import annotations

import math
from typing import Hashable, Sequence

import numpy as np

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Operator, Spec, Value
from ..graph.operators.own import COEFFICIENTS, MOMENTS
from ..graph.rows import Rows, Split
from .assignment import Splits
from .synchronised import Synchronised

DIVIDEND = "_dividend"  # of a SoftmaxOutput whose gradient is scaled by this over its third input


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
        found = traits.without_shape_input(made)
        return [made if found is None else made.on(found[1], op=found[0])]

    return graph.rewritten(rewrite)


def layer_by_layer(graph: Graph, splits: Splits) -> tuple[Graph, Splits]:
    """Each live BatchNorm as a mean over the parts, and then a normalisation of each part by that.

    The whole batch's gradient follows from the chain rule, since the statistics are values like any other.
    """
    new: Splits = {}

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node]:
        split = splits.get(node)
        if split is None or node.op.name != "BatchNorm" or not traits.is_live_batchnorm(node.op, node.training):
            made = node.on(inputs)
            new.update({made: split} if split else {})
            return [made]
        (x, gamma, beta, *running), rows = inputs, split.outputs[0]
        fix_gamma, eps = node.op.get("fix_gamma", True), node.op.get("eps", 1e-3)
        attrs = {"axis": node.op.get("axis", 1), "eps": eps}
        channels = gamma.spec
        sums = Spec((2, *channels.shape), np.dtype(np.float64), channels.device)
        moments = _like(node, Operator(MOMENTS, attrs), [x], [sums], 1)
        read = [*moments.outputs, gamma, beta, *(() if node.training else running)]
        coefficients = _like(
            node, Operator(COEFFICIENTS, {"eps": eps, "fix_gamma": fix_gamma}), read, [channels] * 4, 2
        )
        frozen = Operator("BatchNorm", {**attrs, "use_global_stats": True, "fix_gamma": False})
        normalised = node.on([x, *coefficients.outputs], op=frozen)
        new[moments], new[normalised] = _mean_over(rows), split
        return [moments, coefficients, normalised]

    return graph.rewritten(rewrite), new


def _mean_over(rows: Rows) -> Split:
    return Split((rows,), (), "mean")


def _like(node: Node, op: Operator, inputs: Sequence[Value], specs: Sequence[Spec], differentiable: int) -> Node:
    made = Node(op, tuple(inputs), (), node.recording, node.training, node.block, origin=node.origin)
    flows = bool(traits.flowing_inputs(made))
    made.outputs = tuple(Value(spec, made, flows and at < differentiable) for at, spec in enumerate(specs))
    return made
