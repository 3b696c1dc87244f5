"""The check of grad_req="add", which some 30 of MXNet's operators get wrong without a word.

The fault lies with the operators that read a parameter. So those alone run, on made-up inputs of two rows: once writing
the gradient, and once adding to it. It must then have doubled. Neither the script nor a random generator takes part.
"""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import replace
from typing import Any, Hashable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Spec, Value
from ..graph.operators import record_of
from ..graph.rematerialization import TRIFLE
from ..graph.rows import Interval, Rows, Split
from ..internals import graphs, invoking
from ..internals.arrays import context_of, reshaped, set_to_zero, set_values, spec_of, unallocated, zeros
from ..splitting.cuts import split_by_columns, split_from_input
from ..splitting.rewrites import looked_up
from ..tracing.snapshots import Snapshot
from ..tracing.tape import Tensor
from .gradients import is_sparse
from .workspaces import for_one_run

_ROWS, _SIDE, _SIDE_OF_A_VOLUME = 2, 16, 4
_LARGE_WEIGHT = 1 << 20  # bytes
_MOST_READERS = 10  # from 8 on, MXNet sums their gradients in one way
_BUCKETS = 4091  # a prime: a softmax layer's gradient sums to zero along rows, and a layer's width must not fold it so
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-3}  # by the size of the type. TF32 is the same in both passes.


class Status(enum.Enum):
    SOUND = "sound"
    FAULTY = "faulty"
    SPARSE = "sparse"
    UNVERIFIED = "unverified"  # its gradient was zero, or cannot be had twice
    UNUSED = "unused"


_GRAVITY = (Status.UNUSED, Status.SOUND, Status.UNVERIFIED, Status.FAULTY, Status.SPARSE)


class Verdict(NamedTuple):
    status: Status
    error: float | None = None


def sketch(array: NDArray) -> np.ndarray:
    """A few thousand sums that stand for it. They add up as gradients do."""
    values = array.asnumpy().ravel()
    whole_rows = len(values) // _BUCKETS * _BUCKETS
    folded = values[:whole_rows].reshape(-1, _BUCKETS).sum(axis=0, dtype=np.float64)
    folded[: len(values) - whole_rows] += values[whole_rows:]
    return folded


def made_up(spec: Spec, low: float = 0.05) -> NDArray:
    """Between `low` and 0.95: valid as indices and as probabilities."""
    if spec.stype == "csr":  # one entry in each row, since it may be too large to be dense
        rows, columns = spec.shape
        parts = np.full(rows, 0.5), np.arange(rows) % columns, np.arange(rows + 1)
        return mx.nd.sparse.csr_matrix(parts, spec.shape, context_of(spec.device), spec.dtype)
    wave = mx.nd.sin(mx.nd.arange(int(np.prod(spec.shape)), ctx=context_of(spec.device)) * 1.7 + 1)
    array = reshaped((wave + 1) * ((0.95 - low) / 2) + low, spec.shape).astype(spec.dtype, copy=False)
    return array if spec.stype == "default" else array.tostype(spec.stype)


def _on_few(node: Node, split: Split) -> Node:
    op, specs = split.of_part(node, split.reach(Interval(0, _ROWS)))
    inputs = [
        replace(each, spec=each.spec._replace(shape=rows.of_part(each.shape, _ROWS)), node=None) if rows else each
        for each, rows in zip(node.inputs, split.inputs)
    ]
    return node.on(inputs, specs, op)


def with_few_rows(node: Node) -> Node:
    """The same node on less data, where a rule says how. A parameter is cut only where it is the data, as a table of
    items is for a tower.
    """
    for position, value in enumerate(node.inputs):
        is_data = not value.name or (position == 0 and node.outputs[0].nbytes > max(value.nbytes, TRIFLE))
        for axis, size in enumerate(value.shape if is_data else ()):
            if size > _ROWS and (split := split_from_input(node, position, Rows(axis, 1, size))) is not None:
                if any(rows and each.name and each is not value for each, rows in zip(node.inputs, split.inputs)):
                    continue
                return _on_few(node, split)
    return node


def _with_small_weight(node: Node, at: int) -> Node | None:
    if (lookup := looked_up(node)) and lookup[1] is node.inputs[at]:
        table = replace(lookup[1], spec=lookup[1].spec._replace(shape=(_ROWS, *lookup[1].shape[1:])))
        op = node.op.with_attrs(input_dim=_ROWS) if "input_dim" in node.op.attrs else node.op
        return node.on([table if each is lookup[1] else each for each in node.inputs], op=op)
    split = split_by_columns(node, at, Rows(0, 1, node.inputs[at].shape[0]))
    return split and _on_few(node, split)


def with_small_weights(nodes: Sequence[Node]) -> list[Node]:
    """The device may have no room for a copy of a table. Its readers share a few of its rows, if all of them can."""
    found = list(nodes)
    for weight in dict.fromkeys(v for node in nodes for v in node.inputs if v.name and v.nbytes > _LARGE_WEIGHT):
        places = [(number, node.inputs.index(weight)) for number, node in enumerate(found) if weight in node.inputs]
        small = [_with_small_weight(found[number], at) for number, at in places]
        if places and weight.shape[0] > _ROWS and all(small):
            shared = small[0].inputs[places[0][1]]  # type: ignore[union-attr]
            for (number, _), node in zip(places, filter(None, small)):
                given = zip(found[number].inputs, node.inputs)
                found[number] = node.on([shared if old is weight else new for old, new in given])
    return found


def with_small_pictures(node: Node) -> Node:
    """Even one row may take all the room. The outputs' shapes are then not those of the node."""
    data, op = node.inputs[0], node.op
    if not record_of(op).takes_any_picture or data.name or not op.is_channels_first or op.get("axis", 1) != 1:
        return node
    side = _SIDE if len(data.shape) <= 4 else _SIDE_OF_A_VOLUME
    side += math.prod(max(np.ravel(op.get(name) or 1)) for name in ("kernel", "dilate"))
    shape = (*data.shape[:2], *(min(size, int(side)) for size in data.shape[2:]))
    small = Value(data.spec._replace(shape=shape), None, data.requires_grad)
    return node if any(np.ravel(op.get("target_shape", 0))) else node.on([small, *node.inputs[1:]])


class Check:
    """Verdicts hold for the life of the process, for any parameter that is read in the same way."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Verdict] = {}
        self.runs = 0

    def verdicts(self, graph: Graph, leaves: Mapping[Value, Tensor], snapshot: Snapshot) -> dict[Value, Verdict]:
        """A plan may give a parameter's readers one backward pass, or one each: MXNet sums them in another way then."""

        @functools.lru_cache(maxsize=None)
        def bound(node: Node) -> Node:
            return node.on(node.inputs, op=node.op.bound(snapshot.calls[node.origin].op))

        def readers_of(value: Value) -> Iterator[Node]:
            return (bound(node) for node, at in graph.readers.get(value, ()) if at in traits.flowing_inputs(node))

        readers = {value: tuple(dict.fromkeys(readers_of(value))) for value in leaves}
        found = {}
        for value, nodes in readers.items():
            kinds = {_key(value, leaves[value], [node]): (node,) for node in nodes}
            groups = dict.fromkeys([nodes[:_MOST_READERS], *kinds.values()])
            verdicts = [self._verdict(graph, value, group, leaves) for group in groups]
            found[value] = max(verdicts, key=lambda each: (_GRAVITY.index(each.status), each.error or 0))
        return found

    def _verdict(self, graph: Graph, value: Value, nodes: Sequence[Node], leaves: Mapping[Value, Tensor]) -> Verdict:
        if (key := _key(value, leaves[value], nodes)) not in self._verdicts:
            # MKLDNN gives a bias its gradient only together with the weight's.
            read = (each for node in nodes for each in node.inputs if each in leaves)
            for each, verdict in self._judge(graph, nodes, {v: leaves[v] for v in (value, *read)}).items():
                if each is value or all(each in node.inputs for node in nodes):
                    self._verdicts[_key(each, leaves[each], nodes)] = verdict
        return self._verdicts[key]

    def _judge(self, graph: Graph, nodes: Sequence[Node], leaves: Mapping[Value, Tensor]) -> dict[Value, Verdict]:
        found = {value: Verdict(Status.SPARSE) for value, tensor in leaves.items() if is_sparse(tensor)}
        dense = {value: tensor for value, tensor in leaves.items() if value not in found}
        is_repeatable = not any(graph.runs_once(node) or traits.is_random(node.op, node.training) for node in nodes)
        is_left_to_others = any(record_of(node.op).hands_gradient_on for node in nodes)  # which then do the adding
        if not nodes or not dense or not is_repeatable or is_left_to_others:
            return {**dict.fromkeys(dense, Verdict(Status.UNVERIFIED if nodes else Status.UNUSED)), **found}
        self.runs += 1
        small = [with_small_pictures(with_few_rows(with_few_rows(node))) for node in with_small_weights(nodes)]
        real = {value for node in small for value in node.inputs}
        buffers = {value: tensor.array.grad for value, tensor in dense.items() if value in real}
        saved = {value: values for value, buffer in buffers.items() if (values := buffer.asnumpy()).any()}
        try:
            variables = _variables(small, dense)
            written, doubled = (_gradients(small, variables, grad_req) for grad_req in ("write", "add"))
        except mx.MXNetError as error:
            if isinstance(error, MemoryError):
                raise
            return {**dict.fromkeys(dense, Verdict(Status.UNVERIFIED)), **found}
        finally:
            for value, buffer in buffers.items():
                set_values(buffer, saved[value]) if value in saved else set_to_zero([buffer])
        for value in dense:
            once, twice = written.get(value.origin, 0), doubled.get(value.origin, 0)
            size = float(np.linalg.norm(once))
            error_size = float(np.linalg.norm(twice - 2 * once)) / (2 * size) if 0 < size < np.inf else None
            is_sound = error_size is not None and error_size <= _TOLERANCES[value.spec.dtype.itemsize]
            found[value] = Verdict(
                Status.UNVERIFIED if error_size is None else Status.SOUND if is_sound else Status.FAULTY, error_size
            )
        return found


def _key(value: Value, tensor: Tensor, nodes: Sequence[Node]) -> Hashable:
    uses = [(traits.plan_key(node.op), node.training, tuple(each is value for each in node.inputs)) for node in nodes]
    return value.spec._replace(device=value.spec.device[:3]), is_sparse(tensor), *uses


def _variables(nodes: Sequence[Node], leaves: Mapping[Value, Tensor]) -> dict[Value, tuple[NDArray, NDArray]]:
    """The data and the gradient's buffer of each parameter that these read, or of the few rows that stand for it."""
    origins = {value.origin for value in leaves}
    return {
        value: (leaves[value].array, leaves[value].array.grad)
        if value in leaves
        else (made_up(value.spec), zeros(value.spec))
        for node in nodes
        for value in node.inputs
        if value.name and value.origin in origins
    }


def _gradients(
    nodes: Sequence[Node], variables: Mapping[Value, tuple[NDArray, NDArray]], grad_req: str
) -> dict[int | None, Any]:
    """Their sketches, by the parameter's origin."""
    arrays = {value: graphs.as_variable(data, buffer, grad_req) for value, (data, buffer) in variables.items()}
    heads: list[NDArray] = []
    for node in nodes:
        inputs = []
        for value in node.inputs:
            array = arrays[value] if value in arrays else made_up(value.spec)
            is_variable = value.requires_grad and value not in arrays
            inputs.append(graphs.as_variable(array, unallocated(value.spec)) if is_variable else array)
        with mx.autograd.record(node.training):
            heads += invoking.apply(for_one_run(node), node.is_view, inputs, node.outputs[0].spec)
    graphs.backward(heads, [made_up(spec_of(head), low=-0.5) for head in heads], retain=False, train_mode=True)
    found: dict[int | None, Any] = {}
    for value, (_, buffer) in variables.items():
        found[value.origin] = found.get(value.origin, 0) + sketch(buffer)
    return found
