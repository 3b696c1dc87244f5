"""Cuts through a huge table: a classifier runs on a few of its classes at a time, with all rows of the batch.

The softmax becomes a reduction over the parts. Whatever needs the logits after that makes them anew, so that they are
never stored.
"""

from __future__ import annotations

import collections
from typing import AbstractSet, Sequence

import numpy as np

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.operators.own import PICK
from ..graph.rows import Rows
from .assignment import Splits
from .building import Builder
from .cuts import split_by_columns
from .rewrites import looked_up
from .statistics import layer_by_layer, logsumexp

_INDEX = np.dtype("int32")


def tables_of(graph: Graph, least: int) -> list[Value]:
    """The matrices of more than so many bytes that the graph does not make, and reads other than row by row."""
    return [
        value
        for value, readers in graph.readers.items()
        if value.node is None and (value.name or value in graph.away) and len(value.shape) == 2 and value.nbytes > least
        if not value.has_sparse_gradient and not all(looked_up(reader) for reader, _ in readers)
    ]


def by_columns(graph: Graph, least: int) -> Graph | None:
    """With `Node.columns` set on all that follows from its `tables_of` while arrays are large. None if none is."""
    if not (tables := tables_of(graph, least)):
        return None
    graph = _without_indices(graph, {size for table in tables for size in table.shape}, least // 2)
    splits: Splits = {}
    for table in tables:
        floods = (_flood(graph, table, Rows(axis, 1, table.shape[axis]), least // 2, splits) for axis in (0, 1))
        splits.update(max(floods, key=lambda found: (sum(table in node.inputs for node in found), len(found))))
    if not splits:
        return None
    graph, splits = layer_by_layer(graph, splits)
    for node, split in splits.items():
        node.columns = split
    return _made_anew(graph)


def _flood(graph: Graph, table: Value, rows: Rows, least: int, taken: Splits) -> Splits:
    found: Splits = {}
    waiting = collections.deque([(table, rows)])
    while waiting:
        value, rows = waiting.popleft()
        maker = [(value.node, len(value.node.inputs) + value.node.outputs.index(value))] if value.node else []
        for node, at in (*graph.readers.get(value, ()), *maker):
            is_free = node not in found and node not in taken and not looked_up(node)
            if is_free and _can_run_again(graph, node) and (split := split_by_columns(node, at, rows)):
                if split.window or split.carried or split.count == 1:
                    continue
                found[node] = split
                cuts = (*zip(node.outputs, split.outputs), *zip(node.inputs, split.inputs))
                waiting += [(each, cut) for each, cut in cuts if cut and each.nbytes > least]
    return found


def _can_run_again(graph: Graph, node: Node) -> bool:
    is_impure = traits.is_random(node.op, node.training) or traits.is_live_batchnorm(node.op, node.training)
    return not (is_impure or graph.runs_once(node))


def _without_indices(graph: Graph, classes: AbstractSet[int], least: int) -> Graph:
    """What indexes the classes is given each class's number, in an array that is cut with them."""

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node] | None:
        build, result = Builder(node), node.outputs[0]
        if node.origin in graph.done:
            return None
        if node.op.name == "one_hot" and result.shape[-1] in classes and result.nbytes > least:
            return build.giving(_one_hot(build, node, inputs[0]))
        if node.op.name == "pick" and node.op.get("mode", "clip") == "clip" and inputs[0].nbytes > least:
            axis = node.op.get("axis", -1) % len(inputs[0].shape)
            if inputs[0].shape[axis] in classes and inputs[0].spec.dtype.kind == "f" and result.shape:
                picked = build.cast(_picked(build, inputs[0], inputs[1], axis), result.spec.dtype)
                return build.giving(build.reshape(picked, result.shape))
        return None

    return graph.rewritten(rewrite)


def _numbers(build: Builder, like: Value, count: int) -> Value:
    spec = like.spec._replace(shape=(count,), dtype=_INDEX)
    return build("_arange", gives=spec, start=0, stop=count, ctx=spec.device, dtype=_INDEX.name)


def _one_hot(build: Builder, node: Node, indices: Value) -> Value:
    """As one of depth 1, of 0 where the index is the column's number and of -1 elsewhere."""
    result = node.outputs[0].spec
    numbers = build.reshape(_numbers(build, indices, result.shape[-1]), (1,) * len(indices.shape) + result.shape[-1:])
    indices = build.reshape(build.cast(indices, _INDEX), (*indices.shape, 1))
    is_it = build("_minus_scalar", build("broadcast_equal", numbers, indices, gives=result.shape), scalar=1)
    (made,) = build.add(node.op.with_attrs(depth=1), [is_it], [result._replace(shape=(*result.shape, 1))])
    return build.reshape(made, result.shape)


def _picked(build: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Of a log-softmax it picks the logit, so that one pass over the table gives both that and the softmax's sum."""
    source = x.node
    is_softmax = source is not None and source.op.name == "log_softmax" and len(source.inputs) == 1
    if source is not None and is_softmax:
        is_softmax = source.op.get("axis", -1) % len(x.shape) == axis and source.op.get("temperature") is None
        is_softmax &= source.recording == build.recording
        x = source.inputs[0] if is_softmax else x
    x = build.cast(x, np.promote_types(x.spec.dtype, np.float32))
    shape, count = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.shape[axis]
    indices = build.reshape(build("clip", build.cast(indices, _INDEX), a_min=0, a_max=count - 1), shape)
    picked = build(PICK, x, indices, _numbers(build, x, count), gives=shape, axis=axis)
    return build("elemwise_sub", picked, logsumexp(build, x, axis)) if is_softmax else picked


def _flows(value: Value, rows: Rows | None) -> bool:
    source = value.node
    return bool(source and source.columns and rows and source.columns.made(source.outputs.index(value)) == rows)


def _made_anew(graph: Graph) -> Graph:
    """Each pass over the columns gets its own copies of the operators of earlier passes that it reads."""
    passes: dict[Node, int] = {}  # how many must have ended before each node of the new graph
    copies: dict[tuple[Node, int], Node] = {}

    def in_pass(value: Value, number: int, made: list[Node]) -> Value:
        source = value.node
        assert source is not None
        if passes[source] == number:
            return value
        if (source, number) not in copies:
            made.append(copies.setdefault((source, number), on_copies(source, source.inputs, number, made)))
        return copies[source, number].outputs[source.outputs.index(value)]

    def on_copies(node: Node, inputs: Sequence[Value], number: int, made: list[Node]) -> Node:
        cuts = node.columns.inputs if node.columns else [None] * len(inputs)
        own = node.on([in_pass(each, number, made) if _flows(each, rows) else each for each, rows in zip(inputs, cuts)])
        passes[own] = number
        return own

    def rewrite(node: Node, inputs: Sequence[Value]) -> list[Node]:
        cuts, made = node.columns.inputs if node.columns else [None] * len(inputs), []  # type: ignore[var-annotated]
        before = (
            passes[v.node] + bool(v.node.columns and not _flows(v, rows)) for v, rows in zip(inputs, cuts) if v.node
        )
        last = on_copies(node, inputs, max(before, default=0), made)
        return [*made, last]

    return graph.rewritten(rewrite)
