"""The choice of cuts, as arithmetic.

A net is a row of steps. A cut at `p` parts the steps before `p` from the rest, and stores the tensors that cross it.
Backward goes from the last segment to the first, so a segment's replay finds in memory the tensors stored by earlier
segments, its own activations, and the gradients of what crosses its end. Later boundaries are gone by then, which
is why early segments may be longer. The least peak is found by bisection over a shortest-path problem.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

MOST_PLACES = 400  # a longer row is thinned to this many places for a cut, which keeps the search quick


class Tensor(NamedTuple):
    made: int  # the step that makes it
    last_read: int  # the number of steps, for an output of the net
    size: int


class Cuts:
    def __init__(self, held: Sequence[int], tensors: Sequence[Tensor], offloaded: bool = False) -> None:
        """`held` has the bytes that each step leaves for backward. Offloaded boundaries take no room."""
        before = np.concatenate([[0.0], np.cumsum(held, dtype=float)])
        self.total, self._stored_share = int(before[-1]), float(not offloaded)
        made, last_read, size = np.array(tensors, dtype=np.int64).reshape(-1, 3).T
        change = np.zeros(len(before) + 1)
        np.add.at(change, made + 1, size)
        np.add.at(change, last_read + 1, -size)
        crossing = np.cumsum(change)
        self._places = places = _places(before, crossing)

        # stores[a, b]: bytes made between places a and b, and read after b.
        spans = np.zeros((len(places), len(places)))
        first, last = (np.searchsorted(places, steps, "right") - 1 for steps in (made, last_read))
        np.add.at(spans, (first, last), size)
        outliving = np.triu(np.cumsum(spans[:, ::-1], axis=1)[:, ::-1], 1)
        self._stores = np.cumsum(outliving[::-1], axis=0)[::-1]
        uploads = crossing[places] * offloaded
        # A segment's replay needs the sum of a term for its start and one for its end.
        self._before, self._ends = before[places].tolist(), (before + crossing[:-1])[places].tolist()
        self._starts = (uploads - before[places]).tolist()

    def within(self, limit: float) -> tuple[int, ...] | None:
        """The cuts that stay within `limit` with the longest tail, which is not recomputed, and store the least."""
        previous, stores = {}, self._stores.item
        starts = [(0, 0.0, limit - self._starts[0])]  # a place, the bytes stored before it, and the room for an end
        for end in range(1, len(self._places)):
            if not (starts := [start for start in starts if start[2] >= self._before[end]]):
                break
            need = self._ends[end]
            if ways := [(stored + stores(at, end), at) for at, stored, room in starts if room >= need]:
                stored, previous[end] = min(ways)
                starts.append((end, stored, limit - stored * self._stored_share - self._starts[end]))
                if starts[-1][2] >= self.total:
                    path = [end]
                    while previous[path[-1]]:
                        path.append(previous[path[-1]])
                    return tuple(int(self._places[index]) for index in reversed(path))
        return None

    def least_limit(self) -> int:
        """To within 1%. It is the total if no cut saves anything."""
        low, high = 0, self.total
        while high - low > high // 100 + 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.within(middle) is None else (low, middle)
        return high


def _places(before: np.ndarray, crossing: np.ndarray) -> np.ndarray:
    """The start, then the narrowest place in each of many stretches of equal bytes."""
    places = np.arange(1, len(before) - 1)
    if len(places) > MOST_PLACES:
        stretch = (before[places] * (MOST_PLACES / max(1, before[-1]))).astype(int)
        order = np.lexsort((crossing[places], stretch))
        places = places[order[np.unique(stretch[order], return_index=True)[1]]]
    return np.concatenate([[0], places])
