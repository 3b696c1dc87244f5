"""Dropout's masks, kept as one bit for each element wherever a node may run again.

Reseeding would not bring them back: cuDNN ignores the seed, and another cut of the rows would draw in another order.
Kept masks serve any later cut, and leave the script's random stream to follow its own seed.
"""

from __future__ import annotations

import functools
import math
from typing import Literal

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Shape, Spec
from ..graph.rows import Rows
from ..internals.arrays import context_of, reshaped
from ..internals.calling import invoke
from ..internals.compiling import Port, Source
from .pacing import Lane
from .parts import Filled, InMemory, Span

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_DRAWN_AT_ONCE = 1 << 18  # elements
_FLOAT = np.dtype("float32")
_MULTIPLY = "elemwise_mul", "broadcast_mul"  # by whether the mask spans whole axes


@functools.lru_cache(maxsize=64)
def _table(device: str, dtype: np.dtype, scale: float) -> NDArray:
    """For each byte, its eight factors."""
    return mx.nd.array(_BITS * scale, context_of(device), dtype)


@functools.lru_cache(maxsize=None)
def _powers(device: str) -> NDArray:
    return mx.nd.array(2.0 ** np.arange(7, -1, -1), context_of(device))


def _packed(factors: NDArray, device: str) -> NDArray:
    """From rows of eight."""
    (kept,) = invoke(Operator("_greater_scalar", {"scalar": 0}), [factors])
    (numbers,) = invoke(Operator("rint"), invoke(Operator("dot"), [kept, _powers(device)]))
    return invoke(Operator("Cast", {"dtype": "uint8"}), [numbers])[0]


def _unpacked(table: NDArray, bits: NDArray, shape: Shape) -> NDArray:
    (factors,) = invoke(Operator("take"), [table, bits])
    return reshaped(reshaped(factors, (factors.size,))._slice(0, math.prod(shape)), shape)


def _shape_for(dropout: Operator, shape: Shape) -> Shape:
    return tuple(1 if axis in dropout.axes("axes", len(shape)) else size for axis, size in enumerate(shape))


def applied(source: Source, dropout: Operator, shape: Shape, x: Port, table: Port, bits: Port) -> Port:
    """`Mask.apply`, in a graph."""
    own, factors = _shape_for(dropout, shape), source("take", table, bits)
    if math.prod(own) % 8:
        factors = source("slice_axis", source("Reshape", factors, shape=(-1,)), axis=0, begin=0, end=math.prod(own))
    factors = source("BlockGrad", source("Reshape", factors, shape=(-1, *own[1:])))
    return source(_MULTIPLY[own != shape], x, factors)


class Mask:
    """The mask of one Dropout, for all rows."""

    def __init__(self, op: Operator, spec: Spec) -> None:
        self._op = Operator("Dropout", {"p": op.get("p", 0.5), "mode": "always", "cudnn_off": True})
        self._spec = spec._replace(shape=_shape_for(op, spec.shape))
        self._pieces: dict[Span | None, NDArray] = {}
        self._is_complete = False

    @property
    def nbytes(self) -> int:
        return sum(piece.size for piece in self._pieces.values())

    @property
    def table(self) -> NDArray:
        keep = 1 - self._op.get("p")
        return _table(self._spec.device, self._spec.dtype, keep and 1 / keep)

    @staticmethod
    def apply(dropout: Operator, x: NDArray, table: NDArray, bits: NDArray) -> NDArray:
        with mx.autograd.pause():
            factors = _unpacked(table, bits, _shape_for(dropout, x.shape))
        return invoke(Operator(_MULTIPLY[factors.shape != x.shape]), [x, factors])[0]

    def draw_all(self) -> None:
        """In pieces that depend on the shape alone."""
        rows = Rows(0, 1, self._spec.shape[0])
        size = max(1, _DRAWN_AT_ONCE * rows.count // math.prod(self._spec.shape))
        for start in range(0, rows.count, size):
            self._draw(Span(rows, start, min(start + size, rows.count)), None).wait_to_read()

    def bits(self, span: Span | None, lane: Lane) -> NDArray:
        """Those of some rows. What has not been drawn yet is drawn in order, in pieces of no more rows than these."""
        if span in self._pieces:
            return self._pieces[span]
        while not self._is_complete and (piece := self._next_piece(span)) is not False:
            lane.end([self._draw(piece, lane)])
        if span in self._pieces:
            return self._pieces[span]
        lane.end([made := self._recut(span, lane)])
        return made

    def _next_piece(self, span: Span | None) -> Span | Literal[False] | None:
        """False if the span has been drawn."""
        if (last := next(reversed(self._pieces), None)) is None:
            return span and Span(span.rows, 0, span.stop - span.start)
        if span is None or span.rows != last.rows:
            return Span(last.rows, last.stop, min(last.rows.count, 2 * last.stop - last.start))
        return last.stop < span.stop and Span(span.rows, last.stop, min(span.stop, last.stop + span.stop - span.start))

    def _shape(self, span: Span | None) -> Shape:
        return span.of(self._spec.shape) if span else self._spec.shape

    def _filled(self, span: Span | None, number: float, lane: Lane | None) -> NDArray:
        """Rows of eight, with room for those elements."""
        spec = Spec((-(-math.prod(self._shape(span)) // 8), 8), _FLOAT, self._spec.device)
        return Filled(spec, number, lane).read()

    def _draw(self, span: Span | None, lane: Lane | None) -> NDArray:
        self._pieces[span] = _packed(invoke(self._op, [self._filled(span, 1, lane)])[0], self._spec.device)
        self._is_complete = span is None or span.stop == span.rows.count
        return self._pieces[span]

    def _recut(self, span: Span | None, lane: Lane) -> NDArray:
        lane.hold_back(list(self._pieces.values()))
        shape, padded = self._shape(span), self._filled(span, 0, lane)
        own = reshaped(reshaped(padded, (padded.size,))._slice(0, math.prod(shape)), shape)
        invoke(Operator("_copyto"), [self._joined(span)], own)
        return _packed(padded, self._spec.device)

    def _joined(self, span: Span | None) -> NDArray:
        """Zeros and ones, from the pieces that have those rows."""
        spec, table = self._spec._replace(dtype=_FLOAT), _table(self._spec.device, _FLOAT, 1)
        if None in self._pieces:
            return InMemory(spec, _unpacked(table, self._pieces[None], spec.shape)).read(span)
        overlapping = [each for each in self._pieces if each]
        rows, start, stop = overlapping[0].rows, 0, overlapping[0].rows.count
        if span is not None and span.rows == rows:
            overlapping = [each for each in overlapping if each.start < span.stop and span.start < each.stop]
            start, stop = overlapping[0].start, overlapping[-1].stop
            span = Span(rows._replace(count=stop - start), span.start - start, span.stop - start)
        joined = InMemory(spec._replace(shape=rows.of_part(spec.shape, stop - start)))
        for each in overlapping:
            place = Span(rows._replace(count=stop - start), each.start - start, each.stop - start)
            joined.write(_unpacked(table, self._pieces[each], self._shape(each)), place)
        return joined.read(span)
