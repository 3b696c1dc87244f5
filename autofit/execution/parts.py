"""Taking some rows out of a whole array, and putting them in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Shape, Spec
from ..graph.rematerialization import TRIFLE
from ..graph.rows import Rows
from ..internals.arrays import computing_device, context_of, memory_of, reshaped, spec_of, unallocated
from ..internals.calling import invoke
from .pacing import Lane

_COPY, _ADD = Operator("_copyto"), Operator("elemwise_add")


class Span(NamedTuple):
    rows: Rows
    start: int
    stop: int

    def folded(self, shape: Shape) -> tuple[int, int, int]:
        """The whole as what comes before the rows, the rows, and what comes after."""
        before = math.prod(shape[: self.rows.axis]) * self.rows.outer
        return before, self.rows.count, math.prod(shape) // (before * self.rows.count)

    def of(self, shape: Shape) -> Shape:
        return self.rows.of_part(shape, self.stop - self.start)


def plain(array: NDArray, spec: Spec) -> NDArray:
    """MXNet cannot copy through a view of an array in MKLDNN's layout, and would convert all of it for each part."""
    if len(spec.shape) > 2 and spec.device.startswith("cpu(") and spec.stype == "default":
        memory_of(array)
    return array


def cast(array: NDArray, dtype: object) -> NDArray:
    return array if array.dtype == dtype else array.astype(dtype)


def added(first: NDArray, second: NDArray) -> NDArray:
    return invoke(_ADD, [first, second])[0]


def scaled(array: NDArray, factor: float) -> NDArray:
    return invoke(Operator("_mul_scalar", {"scalar": factor}), [array])[0]


class Stored(ABC):
    """A whole value, or its gradient, wherever it is kept. A span of None stands for all of it."""

    spec: Spec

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
    def __init__(self, spec: Spec, array: NDArray | None = None) -> None:
        self.spec, self.array = spec, unallocated(spec) if array is None else array
        self._is_plain = array is None

    def _fold(self, span: Span) -> tuple[NDArray, tuple[int, int, int]]:
        if not self._is_plain:
            plain(self.array, self.spec)
            self._is_plain = True
        before, count, after = span.folded(self.spec.shape)
        shape = (count, after) if before == 1 else (before, count, after)
        return reshaped(self.array, shape), (before, span.stop - span.start, after)

    def read(self, span: Span | None = None) -> NDArray:
        if span is None:
            return self.array
        if self.spec.stype != "default":
            return self.array[span.start : span.stop]
        whole, (before, _, _) = self._fold(span)
        if span.rows.is_view_of(self.spec):
            return reshaped(whole._slice(span.start, span.stop), span.of(self.spec.shape))
        (part,) = invoke(
            Operator("slice_axis", {"axis": int(before > 1), "begin": span.start, "end": span.stop}), [whole]
        )
        return reshaped(part, span.of(self.spec.shape))

    def write(self, part: NDArray, span: Span | None = None) -> None:
        plain(part, spec_of(part))
        if span is None:
            invoke(_COPY, [part], self.array)
            return
        whole, shape = self._fold(span)
        if shape[0] == 1:
            invoke(_COPY, [reshaped(part, shape[1:])], whole._slice(span.start, span.stop))
            return
        # A new array in pinned memory would cost a call of the driver.
        part = cast(part, self.spec.dtype).as_in_context(context_of(computing_device(self.spec.device)))
        where = {"begin": (0, span.start, 0), "end": (shape[0], span.stop, shape[2])}
        invoke(Operator("_slice_assign", where), [whole, reshaped(part, shape)], whole)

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
