"""The leaves of a plan that reside on the host: the sums of their gradients there, and lookups in their rows."""

from __future__ import annotations

from typing import AbstractSet, NamedTuple, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..graph.graph import Graph
from ..graph.nodes import Operator, Value
from ..internals import graphs, places
from ..internals.arrays import context_of, reshaped, spec_of, unallocated, zeros
from ..internals.calling import invoke
from ..tracing.snapshots import Snapshot
from ..tracing.tape import Tensor
from .offloading import Pinned
from .pacing import Lane
from .parts import Span

_COPY = Operator("_copyto")


def in_place(value: Value, array: NDArray, lane: Lane) -> Pinned:
    return Pinned(value.spec, array, lambda: None, lane)


class Lookup(NamedTuple):
    """One that is recorded."""

    table: Value  # the row that stands for it
    indices: NDArray  # on the host
    gradient: NDArray  # of the rows, on the card


def _rows(indices: NDArray, table: NDArray, has_sparse_gradient: bool = False) -> NDArray:
    attrs = {"input_dim": table.shape[0], "output_dim": table.shape[1], "dtype": spec_of(table).dtype.name}
    return invoke(Operator("Embedding", {**attrs, "sparse_grad": has_sparse_gradient}), [indices, table])[0]


def look_up(result: Value, table: Value, indices: NDArray, data: NDArray) -> tuple[NDArray, Lookup | None]:
    """Only the rows come to the card. Under `record` they are a variable, whose gradient goes back by the lookup."""
    with mx.autograd.pause():
        indices = places.copy_on_host(graphs.detached(indices))
        (rows,) = invoke(_COPY, [_rows(indices, data)], unallocated(result.spec))
    if not mx.autograd.is_recording():
        return rows, None
    lookup = Lookup(table, indices, unallocated(result.spec))
    # Behind a view the gradient is written to the buffer, even where a compiled graph would only hand it on.
    return reshaped(graphs.as_variable(rows, lookup.gradient), result.shape), lookup


def _scatter(lookup: Lookup, table: NDArray, buffer: NDArray, lane: Lane) -> None:
    """MXNet's own backward pass on the host, which touches only those rows."""
    is_dense, gradient = buffer.stype == "default", places.copy_on_host(lookup.gradient)
    lane.note_download(lookup.gradient, gradient)
    with mx.autograd.record():
        rows = _rows(lookup.indices, graphs.as_variable(table, buffer, "add" if is_dense else "write"), not is_dense)
    graphs.backward([rows], [gradient], retain=False, train_mode=True)


def sparse_gradient(lookup: Lookup, table: Tensor, lane: Lane) -> NDArray:
    """On the card, where its buffer stays."""
    buffer = zeros(table.spec._replace(device=places.HOST, stype="row_sparse"))
    _scatter(lookup, graphs.detached(table.data), buffer, lane)
    return buffer.copyto(context_of(table.spec.device))


class HostSums:
    """The dense gradients of leaves that are away, by their origin.

    One grows in its parameter's own buffer if that is away too, and nothing else adds to it. A buffer is neither
    cleared nor fetched for the first term, if that covers it.
    """

    def __init__(self, snapshot: Snapshot, direct: AbstractSet[Value], planned: Sequence[Graph]) -> None:
        summed = (
            v for graph in planned for v in graph.away if v.requires_grad and graph.heads and not v.has_sparse_gradient
        )
        self._leaves = {value.origin: (value, snapshot.tensor_of(value)) for value in summed}
        origins = {value.origin for value in direct}
        own = {at: graphs.gradient_of(tensor.array) for at, (_, tensor) in self._leaves.items() if at in origins}
        self.in_own_buffer = {at for at, buffer in own.items() if places.is_away(buffer)}
        self.buffers = {
            at: own[at] if at in self.in_own_buffer else places.new(value.spec)
            for at, (value, _) in self._leaves.items()
        }
        self.only_looked_up = {
            at for at, (v, _) in self._leaves.items() if not any(v in each.differentiated for each in planned)
        }
        self.only_looked_up &= {
            value.origin for graph in planned for value in graph.differentiated if value.node is None
        }
        self._earlier = {at for at in self.in_own_buffer if self._leaves[at][1].grad_req == "add"}
        self.begun = set(self._earlier)
        self._filling: set[int | None] = set()  # the present step writes each of their rows for the first time
        self.has_overwritten = False

    def __contains__(self, value: Value) -> bool:
        return value.node is None and value.origin in self._leaves

    def _place(self, origin: int | None, lane: Lane) -> Pinned:
        self.has_overwritten |= origin in self._earlier
        return in_place(self._leaves[origin][0], self.buffers[origin], lane)

    def clear(self, origin: int | None, lane: Lane) -> None:
        """Unless it holds something that counts."""
        if origin not in self.begun:
            self.begun.add(origin)
            self._place(origin, lane).clear()

    def add(self, origin: int | None, gradient: NDArray, span: Span | None, is_tidy: bool, lane: Lane) -> None:
        """`is_tidy` if the step's spans cover the rows once."""
        if origin in self._filling or (origin not in self.begun and is_tidy):
            self.begun.add(origin)
            self._filling.update([origin] * bool(span))
            return self._place(origin, lane).write(gradient, span)
        return self.sum_of(origin, lane).add(gradient, span)

    def sum_of(self, origin: int | None, lane: Lane) -> Pinned:
        self.clear(origin, lane)
        return self._place(origin, lane)

    def scatter(self, lookup: Lookup, lane: Lane) -> None:
        self.sum_of(lookup.table.origin, lane)
        _scatter(
            lookup, graphs.detached(self._leaves[lookup.table.origin][1].data), self.buffers[lookup.table.origin], lane
        )

    def end_step(self) -> None:
        self._filling.clear()
