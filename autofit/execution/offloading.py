"""Whole values that are kept off the device: in pinned memory for a GPU, in a file for a CPU.

The file has no name, so it is gone after any exit. Its blocks are taken when a place in it is made, so a full disk
shows then, and as an error.
"""

from __future__ import annotations

import collections
import ctypes
import math
import os
import tempfile
from typing import Callable, Iterator

import numpy as np
from mxnet.ndarray import NDArray

from ..errors import OutOfMemoryError
from ..graph.nodes import Operator, Spec
from ..history.store import cache_folder
from ..internals import places
from ..internals.arrays import allocated, context_of, memory_of, unallocated
from ..internals.calling import invoke
from ..sizes import MIB, format_size
from .pacing import Lane
from .parts import InMemory, Span, Stored, cast

_MOST_TRANSPOSED_AXES = 6


class Pinned(Stored):
    def __init__(self, spec: Spec, array: NDArray, give_back: Callable[[], None], lane: Lane | None) -> None:
        self.spec, self._give_back, self._lane = spec, give_back, lane
        self._host = InMemory(places.on_host(spec, is_pinned=True), array)
        self._ahead: dict[Span | None, NDArray] = {}

    def close(self) -> None:
        self._ahead.clear()
        self._give_back()

    def fetch_ahead(self, span: Span | None) -> None:
        self._ahead[span] = self.read(span)

    def read(self, span: Span | None = None) -> NDArray:
        if span in self._ahead:
            return self._ahead.pop(span)
        part = self._host.read(span)
        spec = self.spec._replace(shape=part.shape)
        return invoke(Operator("_copyto"), [part], self._lane.held_back(spec) if self._lane else unallocated(spec))[0]

    def write(self, part: NDArray, span: Span | None = None) -> None:
        self._ahead.pop(span, None)
        self._host.write(part := cast(part, self.spec.dtype), span)
        if self._lane is not None:
            self._lane.note_download(part, self._host.array)

    def clear(self) -> None:
        invoke(Operator("reset_arrays", {"num_arrays": 1}), [self._host.array])


class Transposed(Stored):
    """Kept with the axis of its parts first. Each is then one run of the host's memory, and the card does the rest."""

    def __init__(self, spec: Spec, axis: int, place_for: Callable[[Spec], Stored]) -> None:
        self.spec, self._order = spec, (axis, *(each for each in range(len(spec.shape)) if each != axis))
        self._kept = place_for(spec._replace(shape=tuple(spec.shape[each] for each in self._order)))
        self._there = Operator("transpose", {"axes": self._order})
        self._back = Operator("transpose", {"axes": tuple(map(self._order.index, range(len(spec.shape))))})

    def _moved(self, span: Span | None) -> Span | None:
        if span is None:
            return None
        return span._replace(
            rows=span.rows._replace(axis=self._order.index(span.rows.axis)), across=self._moved(span.across)
        )

    def read(self, span: Span | None = None) -> NDArray:
        return invoke(self._back, [self._kept.read(self._moved(span))])[0]

    def write(self, part: NDArray, span: Span | None = None) -> None:
        self._kept.write(invoke(self._there, [part])[0], self._moved(span))

    def fetch_ahead(self, span: Span | None) -> None:
        self._kept.fetch_ahead(self._moved(span))

    def clear(self) -> None:
        self._kept.clear()

    def close(self) -> None:
        self._kept.close()


class InFile(Stored):
    def __init__(self, spec: Spec, file: int, offset: int, give_back: Callable[[], None]) -> None:
        self.spec, self._file, self._offset, self._give_back = spec, file, offset, give_back

    def close(self) -> None:
        self._give_back()

    def _runs(self, part: NDArray, span: Span | None) -> Iterator[tuple[memoryview, int]]:
        """Each run of the part's memory, and where it lies in the file."""
        count, size = math.prod(self.spec.shape), self.spec.dtype.itemsize
        shape, runs = (
            span.box(self.spec.shape) if span else ((1, 1, count), (slice(0, 1), slice(0, 1), slice(0, count)))
        )
        length, row = (runs[-2].stop - runs[-2].start) * shape[-1] * size, shape[-1] * size
        firsts = np.ravel_multi_index(np.ogrid[(*runs[:-2], slice(runs[-2].start, runs[-2].start + 1))], shape[:-1])
        memory = memoryview((ctypes.c_char * (firsts.size * length)).from_address(memory_of(part))).cast("B")
        for at, first in enumerate(firsts.ravel().tolist()):
            yield memory[at * length : (at + 1) * length], self._offset + first * row

    def _transfer(self, move: Callable[..., int], part: NDArray, span: Span | None) -> None:
        for memory, offset in self._runs(part, span):
            while memory:
                done = move(self._file, [memory], offset)
                memory, offset = memory[done:], offset + done

    def read(self, span: Span | None = None) -> NDArray:
        part = allocated(self.spec._replace(shape=span.of(self.spec.shape)) if span else self.spec)
        self._transfer(os.preadv, part, span)
        return part

    def write(self, part: NDArray, span: Span | None = None) -> None:
        try:
            self._transfer(os.pwritev, cast(part, self.spec.dtype), span)
        except OSError as error:
            raise _disk_is_full(error, self.spec.nbytes) from error

    def clear(self) -> None:
        for at in range(0, self.spec.nbytes, MIB):
            os.pwrite(self._file, bytes(min(MIB, self.spec.nbytes - at)), self._offset + at)


class InNumpy(Stored):
    """A value that the script reads to the host."""

    def __init__(self, spec: Spec, is_in_a_file: bool = False) -> None:
        self.spec = spec
        self.values = _mapped(spec) if is_in_a_file else np.empty(spec.shape, spec.dtype)

    def _part(self, span: Span | None) -> np.ndarray:
        shape, runs = span.box(self.spec.shape) if span else (self.spec.shape, ())
        return self.values.reshape(shape)[(*runs, ...)]

    def read(self, span: Span | None = None) -> NDArray:
        part = allocated(self.spec._replace(shape=span.of(self.spec.shape)) if span else self.spec)
        part[:] = self._part(span).reshape(part.shape)
        return part

    def write(self, part: NDArray, span: Span | None = None) -> None:
        place = self._part(span)
        place[...] = part.asnumpy().reshape(place.shape)


def _mapped(spec: Spec) -> np.ndarray:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            os.posix_fallocate(file.fileno(), 0, spec.nbytes)
            return np.asarray(np.memmap(file, spec.dtype, shape=math.prod(spec.shape))).reshape(spec.shape)
    except OSError as error:
        raise _disk_is_full(error, spec.nbytes) from error


def _disk_is_full(error: OSError, nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"The step needs {format_size(nbytes)} more in {cache_folder()}, where it keeps activations that do not fit in "
        f"memory ({error.strerror}). This batch has no gradient; the weights and optimizer state are those of the last "
        "step. Free that disk, or set XDG_CACHE_HOME to a folder on another."
    )


class Spill:
    """The places that one device offloads to. They are used again from step to step."""

    def __init__(self, device: str) -> None:
        self._ctx = context_of(device)
        self.is_gpus = self._ctx.device_type == "gpu"
        self._idle: dict[Spec, list[NDArray | int]] = collections.defaultdict(list)
        self._file: tempfile._TemporaryFileWrapper[bytes] | None = None
        self.nbytes = 0

    def place_for(self, spec: Spec, lane: Lane | None = None, axis: int | None = None) -> Stored:
        """`axis` is that along which it will be cut."""
        if self.is_gpus and axis and math.prod(spec.shape[:axis]) > 1 and len(spec.shape) <= _MOST_TRANSPOSED_AXES:
            return Transposed(spec, axis, lambda kept: self.place_for(kept, lane))
        idle = self._idle[spec]
        place = idle.pop() if idle else self._new_place(spec)
        if isinstance(place, NDArray):
            return Pinned(spec, place, lambda: idle.append(place), lane)
        assert self._file is not None
        return InFile(spec, self._file.fileno(), place, lambda: idle.append(place))

    def _new_place(self, spec: Spec) -> NDArray | int:
        if self.is_gpus:
            place: NDArray | int = allocated(places.on_host(spec, is_pinned=True))
        else:
            try:
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = self._file or tempfile.TemporaryFile(dir=cache_folder())  # type: ignore[assignment]  # noqa: SIM115
                os.posix_fallocate(self._file.fileno(), self.nbytes, spec.nbytes)  # type: ignore[union-attr]
            except OSError as error:
                raise _disk_is_full(error, spec.nbytes) from error
            place = self.nbytes
        self.nbytes += spec.nbytes
        return place

    def release(self) -> None:
        """Between steps."""
        if self._file is not None:
            self._file.close()
        self._idle, self._file, self.nbytes = collections.defaultdict(list), None, 0
