"""Graphs that give the same results and split better."""

from __future__ import annotations

import math
from typing import Hashable, Sequence

import numpy as np

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.nodes import Node, Operator, Spec, Value
from ..graph.operators.own import DIVIDEND, LOOKUP
from .building import Builder, like
from .synchronised import Synchronised

_TIMES_ONE = Operator("_mul_scalar", {"scalar": 1})  # a copy that a plan cannot take for a view


def off_views(node: Node) -> list[Node]:
    """The node, or else a copy of its input and a node like it that reads the copy."""
    if not traits.may_misread_a_view(node):
        return [node]
    copy = like(node, _TIMES_ONE, node.inputs[:1], [node.inputs[0].spec], 1)
    return [copy, node.on(copy.outputs)]


def _cast(node: Node, value: Value, result: Value) -> Node:
    op = Operator("_copy") if value.spec == result.spec else Operator("amp_cast", {"dtype": result.spec.dtype.name})
    made = like(node, op, [value], [result.spec], 1)
    made.outputs[0].origin = result.origin
    return made


def _constant(node: Node, numbers: Sequence[int]) -> list[Node]:
    spec = node.outputs[0].spec
    attrs = {"shape": (1,), "ctx": spec.device, "dtype": spec.dtype.name}
    items = [like(node, Operator("_full", {**attrs, "value": n}), [], [spec._replace(shape=(1,))], 0) for n in numbers]
    return [*items, node.on([item.outputs[0] for item in items], op=Operator("Concat", {"dim": 0}))]


def _with_own_divisor(node: Node) -> list[Node]:
    """SoftmaxOutput divides by a count over the batch. Given that count, as a third input, its rows are independent."""
    data, label = node.inputs
    by, count = node.op.get("normalization"), math.prod(label.shape)
    positions = math.prod(data.shape[2:]) if node.op.get("multi_output") else 1  # "null" divides by these too
    if by == "batch":
        counting = _constant(like(node, node.op, [], [_count_like(label)], 0), [count // positions])
    else:
        numbers = label.spec._replace(dtype=np.dtype("int32"))
        differs = Operator("_not_equal_scalar", {"scalar": int(node.op.get("ignore_label", -1))})
        counting = [like(node, Operator("Cast", {"dtype": "int32"}), [label], [numbers], 0)]
        counting.append(like(node, differs, counting[-1].outputs, [numbers], 0))
        counting.append(like(node, Operator("sum"), counting[-1].outputs, [_count_like(label)], 0))
    op = node.op.with_attrs(normalization="null", **{DIVIDEND: positions if by == "valid" else 1})
    return [*counting, node.on([data, label, *counting[-1].outputs], op=op)]


def _with_zeros_for_padding(node: Node) -> list[Node]:
    """As on a card. For a box whose picture is -1, the CPU's ROIAlign leaves whatever a plan's buffer held before."""
    build, (data, boxes), result = Builder(node), node.inputs, node.outputs[0].spec
    pictures = build.slice(boxes, 1, 0, 1)
    own = build.concat([build("relu", pictures), build.slice(boxes, 1, 1, 5)], 1)
    is_real = build.reshape(build("_greater_scalar", pictures, scalar=-1), (result.shape[0], 1, 1, 1))
    return build.giving(build("broadcast_mul", *build.add(node.op, [data, own], [result]), is_real))


def looked_up(node: Node) -> tuple[Value, Value] | None:
    """The indices and the table, if the node takes rows of one."""
    if node.op.name == "Embedding":
        return node.inputs[0], node.inputs[1]
    is_plain = node.op.name == "take" and node.op.get("axis", 0) == 0 and node.op.get("mode", "clip") == "clip"
    return (node.inputs[1], node.inputs[0]) if is_plain and len(node.inputs[0].shape) == 2 else None


def _on_the_host(node: Node, indices: Value, table: Value) -> Node:
    row = Value(table.spec._replace(shape=(1, table.shape[1])), None, table.requires_grad, table.name, table.origin)
    return node.on([indices, row], op=Operator(LOOKUP))


def _count_like(label: Value) -> Spec:
    return label.spec._replace(shape=(1,), dtype=np.dtype("int32"))


def simplified(graph: Graph) -> Graph:
    """The graph that is planned. Its numbers are left open, nothing is read for its shape alone, all uses of a
    weight under AMP share one cast, and of a table on the host only the rows are fetched.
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
        if graph.away and (lookup := looked_up(made)) and lookup[1] in graph.away:
            return [_on_the_host(made, *lookup)]
        if node.op.name == "shape_array":
            return _constant(node, inputs[0].shape)
        if node.op.name == "SoftmaxOutput" and node.op.get("normalization", "null") != "null":
            return [made] if inputs[0].shape == inputs[1].shape else _with_own_divisor(made)
        if traits.is_synchronised(node.op, node.training):
            return synchronised.nodes_for(node, inputs)
        if node.op.name in ("BatchNorm_v1", "_contrib_SyncBatchNorm"):  # on one device, the same
            attrs = {name: text for name, text in made.op.attrs.items() if name not in ("key", "ndev")}
            return [node.on(inputs, op=Operator("BatchNorm", attrs))]
        if node.op.name == "_contrib_ROIAlign" and device_of(node).startswith("cpu"):
            return _with_zeros_for_padding(made)
        if traits.may_misread_blocks(node):  # MKLDNN has no kernel for the product, whose gradient is thus plain
            return [made, node.on(made.outputs, op=_TIMES_ONE)]
        if traits.may_misread_a_view(made):
            return off_views(made)
        found = traits.without_shape_input(made)
        return [made if found is None else made.on(found[1], op=found[0])]

    return graph.rewritten(rewrite)
