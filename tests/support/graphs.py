"""Graphs made by hand, for the parts of autofit that never see a script."""

import numpy as np

from autofit.graph import traits
from autofit.graph.nodes import Node, Operator, Spec, Value
from autofit.internals import graphs, invoking


def leaf(*shape, dtype="float32", requires_grad=False, name="", device="cpu(0)"):
    return Value(Spec(shape, np.dtype(dtype), device), requires_grad=requires_grad, name=name)


def node_of(op, inputs, **marks):
    """With the outputs that MXNet infers."""
    known = {str(at): value.spec[:2] for at, value in enumerate(inputs)}
    node = Node(op, tuple(inputs), **marks)
    device = inputs[0].spec.device if inputs else "cpu(0)"
    layouts = invoking.infer(invoking.symbol_of(op, len(inputs)), known)
    node.outputs = tuple(Value(Spec(*each, device), node, bool(traits.flowing_inputs(node))) for each in layouts)
    return node


def nodes_of(symbol, leaves, **marks):
    """A symbol's nodes in order, and its outputs. `leaves` has a value for the name of each variable."""
    parsed, made, nodes = graphs.symbol_json(symbol), [], []
    for each in parsed["nodes"]:
        if each["op"] == "null":
            made.append([leaves[each["name"]]])
            continue
        attrs = {key: value for key, value in each.get("attrs", {}).items() if not key.startswith("__")}
        inputs = [made[source][index] for source, index, *_ in each["inputs"]]
        nodes.append(node_of(Operator(each["op"], attrs), inputs, block=each["name"], **marks))
        made.append(nodes[-1].outputs)
    return nodes, [made[source][index] for source, index, *_ in parsed["heads"]]
