"""Dropout's masks, kept as one bit for each element wherever a node may run again.

Reseeding would not bring them back: cuDNN ignores the seed, and another cut of the rows would draw in another order.
Kept masks serve any later cut, and leave the script's random stream to follow its own seed.
"""

from __future__ import annotations

import functools
import math

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Spec
from ..graph.rows import Rows
from ..internals.arrays import context_of, reshaped
from ..internals.invoking import invoke
from .parts import InMemory, Span

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_DRAWN_AT_ONCE = 1 << 18  # elements


@functools.lru_cache(maxsize=64)
def _table(device: str, dtype: np.dtype, scale: float) -> NDArray:
    return mx.nd.array(_BITS * scale, context_of(device), dtype)


def _packed(mask: NDArray, device: str) -> NDArray:
    flat = reshaped(mask > 0, (mask.size,))
    if spare := -mask.size % 8:
        flat = mx.nd.concat(flat, mx.nd.zeros(spare, mask.context), dim=0)
    powers = mx.nd.array(2.0 ** np.arange(7, -1, -1), context_of(device))
    return mx.nd.dot(reshaped(flat, (flat.size // 8, 8)), powers).rint().astype("uint8")


class Mask:
    """Of one Dropout, for all rows."""

    def __init__(self, op: Operator, spec: Spec) -> None:
        shape = tuple(1 if axis in op.axes("axes", len(spec.shape)) else size for axis, size in enumerate(spec.shape))
        self._op, self._spec = (
            Operator("Dropout", {"p": op.get("p", 0.5), "mode": "always", "cudnn_off": True}),  # cuDNN ignores the seed
            spec._replace(shape=shape),
        )
        self._pieces: dict[Span | None, NDArray] = {}
        self._is_complete = False

    @property
    def nbytes(self) -> int:
        return sum(piece.size for piece in self._pieces.values())

    def _draw(self, span: Span | None) -> None:
        shape = span.of(self._spec.shape) if span else self._spec.shape
        (mask,) = invoke(self._op, [mx.nd.ones(shape, context_of(self._spec.device))])
        self._pieces[span] = _packed(mask, self._spec.device)
        self._is_complete = span is None or span.stop == span.rows.count

    def draw_all(self) -> None:
        """In pieces that depend on the shape alone."""
        rows = Rows(0, 1, self._spec.shape[0])
        size = max(1, _DRAWN_AT_ONCE * rows.count // math.prod(self._spec.shape))
        for start in range(0, rows.count, size):
            self._draw(Span(rows, start, min(start + size, rows.count)))
            self._pieces[Span(rows, start, min(start + size, rows.count))].wait_to_read()

    def _unpacked(self, span: Span | None) -> NDArray:
        shape, keep = span.of(self._spec.shape) if span else self._spec.shape, 1 - self._op.get("p")
        bits = mx.nd.take(_table(self._spec.device, self._spec.dtype, keep and 1 / keep), self._pieces[span])
        return reshaped(reshaped(bits, (bits.size,))._slice(0, math.prod(shape)), shape)

    def of(self, span: Span | None) -> NDArray:
        """Zeros, and the factor for what is kept. The first run must ask for all rows, in order."""
        if span not in self._pieces and not self._is_complete:
            self._draw(span)
        if span in self._pieces:
            return self._unpacked(span)
        pieces = list(self._pieces)
        if pieces == [None]:
            return InMemory(self._spec, self._unpacked(None)).read(span)
        overlapping = [each for each in pieces if each]
        rows, start, stop = overlapping[0].rows, 0, overlapping[0].rows.count
        if span is not None and span.rows == rows:
            overlapping = [each for each in overlapping if each.start < span.stop and span.start < each.stop]
            start, stop = overlapping[0].start, overlapping[-1].stop
            span = Span(rows._replace(count=stop - start), span.start - start, span.stop - start)
        joined = InMemory(self._spec._replace(shape=rows.of_part(self._spec.shape, stop - start)))
        for each in overlapping:
            joined.write(
                self._unpacked(each), Span(rows._replace(count=stop - start), each.start - start, each.stop - start)
            )
        return joined.read(span)
