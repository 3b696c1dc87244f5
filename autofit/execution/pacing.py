"""Keeps a plan's order inside MXNet's engine, so that the script's thread need not wait for the device.

The engine runs whatever has its inputs, and an operator takes its memory when it runs. So each piece of work is held
back by a fence until the piece before it has ended, and costs nothing while it is queued. Copies to and from the host
run beside the pieces. Work is a generator, which yields what must have ended before more is queued.
"""

from __future__ import annotations

import collections
import itertools
from ctypes import c_void_p
from typing import ContextManager, Iterable, Iterator, Mapping, Optional, Sequence

import numpy as np
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..graph.graph import device_of
from ..graph.nodes import Spec
from ..internals import fences, native
from ..internals.arrays import computing_device, context_of, unallocated
from ..planning.program import Step

Awaited = Optional[Sequence[fences.Signal]]  # of pieces, or None for all that the engine has
_MARK = Spec((1,), np.dtype("uint8"))
_MOST_QUEUED = {"cpu": 1, "gpu": 3}  # steps or parts; on a CPU the engine's own queue takes the device's memory


def wait_for(awaited: Awaited) -> None:
    if awaited is None:
        recovery.wait()
    for signal in awaited or ():
        signal.wait()


def together(works: Iterable[Iterator[Awaited]]) -> Iterator[Awaited]:
    """Each queues one piece before any is waited for."""
    for pieces in itertools.zip_longest(*works, fillvalue=()):
        yield None if any(each is None for each in pieces) else [signal for each in pieces for signal in each or ()]


def _are_apart(earlier: Step, later: Step) -> bool:
    return (
        bool(earlier.stage.sizes and later.stage.sizes)
        and {*map(device_of, earlier.stage.nodes)}.isdisjoint(map(device_of, later.stage.nodes))
        and {*earlier.makes, *earlier.variables}.isdisjoint((*later.reads, *later.heads, *later.variables))
    )


def side_by_side(steps: Sequence[Step]) -> list[list[Step]]:
    """Runs of steps in parts that share no device and need nothing of each other, as between two SyncBatchNorms."""
    groups: list[list[Step]] = []
    for step in steps:
        if groups and all(_are_apart(each, step) for each in groups[-1]):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


class Lane:
    """The order of the work on one device. Unless it `runs_ahead`, each step or part is waited for as well."""

    def __init__(self, device: str, runs_ahead: bool) -> None:
        self._ctx, self._can_fence = context_of(computing_device(device)), fences.can_fence()
        self._runs_ahead = runs_ahead and self._can_fence
        self._queued: collections.deque[fences.Signal] = collections.deque()
        self._downloads: list[tuple[int, NDArray]] = []  # the storage that each reads, and the mark of its end
        self._earlier_downloads: list[tuple[int, NDArray]] = []
        self.mark = unallocated(_MARK)  # every fence writes it
        self._token = fences.variables([self.mark])

    def hold_back(self, arrays: Sequence[NDArray]) -> None:
        """Whatever uses these next waits for all that has been ended. One that is being copied has just been made."""
        if self._can_fence and arrays:
            held = fences.variables(arrays)
            for storage, _ in (*self._downloads, *self._earlier_downloads):
                held.pop(storage, None)
            fences.fence({**held, **self._token}, ctx=self._ctx)

    def held_back(self, spec: Spec) -> NDArray:
        """A new array, for an operator that reads nothing of the device's."""
        self.hold_back([array := unallocated(spec)])
        return array

    def end(self, made: Iterable[NDArray], also: Mapping[int, c_void_p] = {}) -> None:
        """Later work waits until these have been written."""
        if self._can_fence and (read := {**fences.variables(made), **also}):
            fences.fence(self._token, read, self._ctx)

    def closed(self) -> ContextManager[None]:
        """What is held back inside starts only after the block, by when its arrays have been let go."""
        return fences.gate(self._token)

    def note_download(self, source: NDArray, target: NDArray) -> None:
        if self._runs_ahead:  # on the host's thread, which gives the copy's thread time to free the source
            fences.fence(fences.variables([mark := unallocated(_MARK)]), fences.variables([target]))
            self._downloads.append((native.storage_id(source.handle.value), mark))

    def end_piece(self, downloads_go_on: bool) -> Awaited:
        """After a step or a part. Its copies to the host may go on during the next, whose memory allows for that."""
        if not self._runs_ahead:
            return None
        ending, self._earlier_downloads, self._downloads = self._earlier_downloads, self._downloads, []
        if not downloads_go_on:
            ending, self._earlier_downloads = ending + self._earlier_downloads, []
        self._queued.append(fences.Signal(self._token, fences.variables(mark for _, mark in ending), self._ctx))
        return [self._queued.popleft()] if len(self._queued) > _MOST_QUEUED[self._ctx.device_type] else []

    def close(self) -> None:
        """Once the engine is idle."""
        while self._queued:
            self._queued.pop().wait()
