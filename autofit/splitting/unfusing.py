"""Fused operators as simpler ones that give the same, and that can be cut within one sample."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..graph import traits
from ..graph.graph import Graph
from ..graph.kernels.backend import Backend
from ..graph.kernels.recurrent import GATES
from ..graph.nodes import Node, Operator, Value
from ..graph.operators.own import AFTER_LAYER
from ..graph.operators.record import Effect
from .building import Builder

_SELF_ATTENTION = "_contrib_interleaved_matmul_selfatt_"


def unfused(graph: Graph, backend: Backend) -> Graph:
    projections: dict[Value, tuple[Value, Value]] = {}

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node] | None:
        name, build = node.op.name, Builder(node)
        if node.origin in graph.done or node.origin in graph.lasting:
            return None
        if name.startswith(_SELF_ATTENTION):
            if inputs[0] not in projections:
                projections[inputs[0]] = _apart(build, inputs[0], node.op.get("heads"))
            queries, keys_and_values = projections[inputs[0]]
            read = (queries, keys_and_values) if name.endswith("qk") else (keys_and_values, inputs[1])
            across = build(name.replace("selfatt", "encdec"), *read, gives=node.outputs[0].spec, **node.op.attrs)
            return build.giving(across)
        if name == "RNN" and not node.op.get("use_sequence_length"):
            return _as_scans(build, node, inputs, backend)
        if name.endswith("DeformableConvolution") and not node.op.get("no_bias"):
            attrs, result = {**node.op.attrs, "no_bias": True}, node.outputs[0].spec
            bias = build.reshape(inputs[-1], (1, result.shape[1], 1, 1))
            return build.giving(build("broadcast_add", build(name, *inputs[:-1], gives=result, **attrs), bias))
        if name == "_npi_tril" and len(inputs[0].shape) > 1:
            return build.giving(_lower_triangle(build, inputs[0], node.op.get("k", 0)))
        return None

    return graph.rewritten(rewrite)


def _apart(build: Builder, interleaved: Value, heads: int) -> tuple[Value, Value]:
    """The queries, and the keys with the values: a part reads some of the first, and all of the second."""
    steps, rows, width = interleaved.shape
    by_head = build.reshape(interleaved, (steps, rows, heads, width // heads))
    third = by_head.spec._replace(shape=(steps, rows, heads, width // heads // 3))
    queries, *others = build.add(Operator("SliceChannel", {"axis": 3, "num_outputs": 3}), [by_head], [third] * 3)
    queries = build.reshape(queries, (steps, rows, width // 3))
    return queries, build.reshape(build.concat(others, 3), (steps, rows, 2 * width // 3))


def _lower_triangle(build: Builder, x: Value, diagonal: int) -> Value:
    """A causal mask's rows then say by themselves where they lie."""
    *_, height, width = x.shape
    spec = x.spec._replace(dtype=np.dtype("int32"))

    def numbers(start: int, count: int, shape: tuple[int, int]) -> Value:
        attrs = {"start": start, "stop": start + count, "ctx": spec.device, "dtype": "int32"}
        return build.reshape(build("_arange", gives=spec._replace(shape=(count,)), **attrs), shape)

    rows, columns = numbers(diagonal, height, (height, 1)), numbers(0, width, (1, width))
    is_kept = build("broadcast_greater_equal", rows, columns, gives=(height, width))
    is_kept = build.reshape(is_kept, (1,) * (len(x.shape) - 2) + (height, width))
    is_kept = build("broadcast_to", is_kept, gives=x.shape, shape=x.shape)
    zeros = build("_zeros", gives=x.spec, shape=x.shape, ctx=spec.device, dtype=x.spec.dtype.name)
    return build("where", is_kept, x, zeros, gives=x.spec)


def _as_scans(build: Builder, node: Node, inputs: Sequence[Value], backend: Backend) -> list[Node] | None:
    """RNNs that run forward in time, give their last states, and drop nothing inside."""
    (x, weights, *states), op = inputs, node.op
    is_on_mkldnn = backend.mkldnn and backend.mkldnn_rnn and x.spec.dtype == "float32"  # which ignores dropout
    drops = traits.effect(op, node.training) is Effect.DROPS_INSIDE and not is_on_mkldnn
    plain = op.with_attrs(p=0, state_outputs=True, bidirectional=False)
    if not drops and not op.get("bidirectional"):
        results = build.add(plain, inputs, [node.outputs[0].spec, *(each.spec for each in states)])
        return build.giving(*results[: len(node.outputs)])
    if op.get("projection_size"):
        return None
    layers, hidden, directions = op.get("num_layers"), op.get("state_size"), 1 + bool(op.get("bidirectional"))
    gates = GATES.get(op.attrs["mode"], 1) * hidden
    # All cells' weights come before all their biases.
    next_weight, next_bias = 0, weights.shape[0] - 2 * gates * layers * directions
    lasts: list[Sequence[Value]] = []
    for layer in range(layers):
        if layer and drops:
            (x,) = build.add(Operator("Dropout", {"p": op.get("p"), AFTER_LAYER: layer}), [x], [x.spec])
        made = []
        for is_reversed in range(directions):
            own = [
                build.slice(weights, 0, next_weight, next_weight := next_weight + gates * (x.shape[2] + hidden)),
                build.slice(weights, 0, next_bias, next_bias := next_bias + 2 * gates),
            ]
            firsts = [build.slice(each, 0, len(lasts), len(lasts) + 1) for each in states]
            read = [build("reverse", x, axis=0) if is_reversed else x, build.concat(own, 0), *firsts]
            specs = [x.spec._replace(shape=(*x.shape[:2], hidden)), *(each.spec for each in firsts)]
            output, *last = build.add(plain.with_attrs(num_layers=1), read, specs)
            made.append(build("reverse", output, axis=0) if is_reversed else output)
            lasts.append(last)
        x = build.concat(made, 2)
    return build.giving(x, *[build.concat(each, 0) for each in zip(*lasts)][: len(node.outputs) - 1])
