"""How far the script's thread runs ahead of the engine.

Work is a generator, which yields whenever something must end before more is queued: all that the engine has, or only
some parts. An operator takes its memory when it runs, so the next part costs nothing while a fence holds it back.
"""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, Optional, Sequence

import numpy as np
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..graph.graph import device_of
from ..graph.nodes import Spec
from ..internals import native
from ..internals.arrays import unallocated
from ..planning.program import Step

Awaited = Optional[Sequence[NDArray]]  # the marks of parts, or None for all
_MARK = Spec((1,), np.dtype("uint8"))


def wait_for(awaited: Awaited) -> None:
    if awaited is None:
        recovery.wait()
    for mark in awaited or ():
        mark.wait_to_read()


def together(works: Iterable[Iterator[Awaited]]) -> Iterator[Awaited]:
    """Each queues one piece before any is waited for."""
    for pieces in itertools.zip_longest(*works, fillvalue=()):
        yield None if any(each is None for each in pieces) else [mark for each in pieces for mark in each or ()]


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


class Fences:
    """Between the parts of one step."""

    def __init__(self) -> None:
        self._mark: NDArray | None = None  # is written when the latest part has ended

    def end_part(self, arrays: Iterable[NDArray]) -> Awaited:
        """These are all that parts read and write. Gives the part before it, so that one is queued at most."""
        before, self._mark = self._mark, unallocated(_MARK)
        native.fence([*arrays, self._mark])
        return [] if before is None else [before]

    def hold_back(self, arrays: Iterable[NDArray]) -> None:
        """New arrays of the next part."""
        if self._mark is not None:
            native.fence([self._mark, *arrays])
