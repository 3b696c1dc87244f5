"""Taking some rows out of a whole array, and putting them in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Sequence

from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Shape, Spec
from ..graph.rematerialization import TRIFLE
from ..graph.rows import Rows
from ..internals.arrays import computing_device, context_of, memory_of, reshaped, spec_of, unallocated
from ..internals.calling import invoke
from .pacing import Lane

_COPY, _ADD = Operator("_copyto"), Operator("elemwise_add")
_LEAST_ZEROS = 256 << 10  # bytes at a time, for a gap that is far longer than the spans


class Span(NamedTuple):
    rows: Rows
    start: int
    stop: int
    across: Span | None = None  # along another axis, which makes it a tile

    def box(self, shape: Shape) -> tuple[Shape, tuple[slice, ...]]:
        """The whole with an axis for each kind of rows, and for what comes before, between and after. And the part."""
        folded: list[int] = []
        runs: list[slice] = []
        for rows, start, stop, _ in sorted(filter(None, (self, self.across)), key=lambda span: span.rows.axis):
            between = math.prod(shape[: rows.axis]) * rows.outer // math.prod(folded)
            folded += between, rows.count
            runs += slice(0, between), slice(start, stop)
        after = math.prod(shape) // math.prod(folded)
        return (*folded, after), (*runs, slice(0, after))

    def of(self, shape: Shape) -> Shape:
        return self.rows.of_part(self.across.of(shape) if self.across else shape, self.stop - self.start)


def _bounds(runs: Sequence[slice]) -> dict[str, Shape]:
    return {"begin": tuple(run.start for run in runs), "end": tuple(run.stop for run in runs)}


def plain(array: NDArray, spec: Spec) -> NDArray:
    """MXNet cannot copy through a view of an array in MKLDNN's layout, and would convert all of it for each part."""
    if len(spec.shape) > 2 and spec.device.startswith("cpu(") and spec.stype == "default":
        memory_of(array)
    return array


def cast(array: NDArray, dtype: object) -> NDArray:
    return array if array.dtype == dtype else array.astype(dtype)


def added(first: NDArray, second: NDArray, out: NDArray | None = None) -> NDArray:
    return invoke(_ADD, [first, second], out)[0]


def larger(first: NDArray, second: NDArray) -> NDArray:
    return invoke(Operator("_maximum"), [first, second])[0]


def scaled(array: NDArray, factor: float) -> NDArray:
    return invoke(Operator("_mul_scalar", {"scalar": factor}), [array])[0]


class Stored(ABC):
    """A whole value, or its gradient, wherever it is kept. A span of None stands for all of it."""

    spec: Spec
    array: NDArray | None = None  # that holds it on the device

    @abstractmethod
    def read(self, span: Span | None = None) -> NDArray:
        """On the device. It may be a view."""

    @abstractmethod
    def write(self, part: NDArray, span: Span | None = None) -> None: ...

    def add(self, part: NDArray, span: Span | None = None) -> None:
        terms = [cast(part, self.spec.dtype), self.read(span)]
        self.write(invoke(_ADD, terms, terms[1])[0], span)

    def clear(self) -> None:
        """Sets it to zero."""
        raise NotImplementedError

    def fetch_ahead(self, span: Span | None) -> None:  # noqa: B027
        """Starts the copy that the next `read` of this span will return, where copies run beside the device's work."""

    def close(self) -> None:  # noqa: B027
        """Its place may be used again."""


class InMemory(Stored):
    array: NDArray

    def __init__(self, spec: Spec, array: NDArray | None = None) -> None:
        self.spec, self.array = spec, unallocated(spec) if array is None else array
        self._is_plain = array is None

    def _fold(self, span: Span) -> tuple[NDArray, tuple[slice, ...]]:
        """With the rows first, if the part is one run of memory."""
        if not self._is_plain:
            plain(self.array, self.spec)
            self._is_plain = True
        shape, runs = span.box(self.spec.shape)
        is_one_run = shape[0] == 1 and span.across is None
        return reshaped(self.array, shape[is_one_run:]), runs[is_one_run:]

    def read(self, span: Span | None = None) -> NDArray:
        if span is None:
            return self.array
        if self.spec.stype != "default":
            return self.array[span.start : span.stop]
        whole, runs = self._fold(span)
        if span.across is not None:
            (part,) = invoke(Operator("slice", _bounds(runs)), [whole])
        elif span.rows.is_view_of(self.spec):
            part = whole._slice(span.start, span.stop)
        else:
            where = {"axis": len(runs) - 2, "begin": span.start, "end": span.stop}
            (part,) = invoke(Operator("slice_axis", where), [whole])
        return reshaped(part, span.of(self.spec.shape))

    def write(self, part: NDArray, span: Span | None = None) -> None:
        plain(part, spec_of(part))
        if span is None:
            invoke(_COPY, [part], self.array)
            return
        whole, runs = self._fold(span)
        shape = tuple(run.stop - run.start for run in runs)
        if len(runs) == 2:
            invoke(_COPY, [reshaped(part, shape)], whole._slice(span.start, span.stop))
            return
        # A new array in pinned memory would cost a call of the driver.
        part = cast(part, self.spec.dtype).as_in_context(context_of(computing_device(self.spec.device)))
        invoke(Operator("_slice_assign", _bounds(runs)), [whole, reshaped(part, shape)], whole)

    def add(self, part: NDArray, span: Span | None = None) -> None:
        if span is None:
            invoke(_ADD, [self.array, cast(part, self.spec.dtype)], self.array)
        else:
            self.write(invoke(_ADD, [plain(cast(part, self.spec.dtype), self.spec), self.read(span)])[0], span)


class Filled(Stored):
    """One number everywhere, such as the gradient of a head. It takes no memory."""

    def __init__(self, spec: Spec, number: float, lane: Lane | None = None) -> None:
        self.spec, self._number, self._lane = spec, number, lane

    def read(self, span: Span | None = None) -> NDArray:
        spec = self.spec._replace(shape=span.of(self.spec.shape)) if span else self.spec
        attrs = {"shape": spec.shape, "value": self._number, "ctx": spec.device, "dtype": spec.dtype.name}
        target = self._lane.held_back(spec) if self._lane and spec.nbytes > TRIFLE else None
        return invoke(Operator("_full", attrs), [], target)[0]

    def write(self, part: NDArray, span: Span | None = None) -> None:
        raise NotImplementedError


class Borrowed(InMemory):
    """An array of the script's, or some rows of another executor's, which must not be written to."""


class Narrowed(Stored):
    """A strip of a value that is cut along a second axis too, so that only its tiles ever exist apart."""

    def __init__(self, spec: Spec, whole: Stored, strip: Span) -> None:
        self.spec, self.array, self._whole, self._strip = spec, whole.array, whole, strip

    def read(self, span: Span | None = None) -> NDArray:
        return self._whole.read(self._strip._replace(across=span))

    def write(self, part: NDArray, span: Span | None = None) -> None:
        self._whole.write(part, self._strip._replace(across=span))

    def add(self, part: NDArray, span: Span | None = None) -> None:
        self._whole.add(part, self._strip._replace(across=span))


class OverlappingSums:
    """Sums spans into an array that holds nothing yet. Only where they overlap is it read, and only gaps get zeros."""

    def __init__(self, total: Stored, lane: Lane) -> None:
        self._total, self._zeros = total, Filled(total.spec, 0, lane)
        self._filled, self._latest = 0, Span(Rows(0, 1, 0), 0, 0)

    def add(self, part: NDArray, span: Span) -> None:
        self._latest, (rows, start, stop, _) = span, span
        self._fill_up_to(start)
        edge, self._filled = min(self._filled, stop), max(self._filled, stop)
        if edge in (start, stop):
            return (self._total.write if edge == start else self._total.add)(part, span)
        own, its_rows = InMemory(spec_of(part), part), rows._replace(count=stop - start)
        self._total.add(own.read(Span(its_rows, 0, edge - start)), Span(rows, start, edge))
        return self._total.write(own.read(Span(its_rows, edge - start, stop - start)), Span(rows, edge, stop))

    def finish(self) -> None:
        self._fill_up_to(self._latest.rows.count)

    def _fill_up_to(self, row: int) -> None:
        rows, start, stop, _ = self._latest
        most = max(stop - start, rows.count * _LEAST_ZEROS // max(1, self._total.spec.nbytes))
        while self._filled < row:
            span = Span(rows, self._filled, min(row, self._filled + most))
            self._total.write(self._zeros.read(span), span)
            self._filled = span.stop
