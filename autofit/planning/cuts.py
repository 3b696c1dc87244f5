"""Which segments of a row of operators to keep, recompute or offload, as arithmetic.

A cut parts the operators before it from the rest, and stores the tensors that cross it. Backward goes from the last
segment to the first, so a segment finds in memory what the earlier ones have left, and nothing of the later ones. Hence
the best ways to run the row from each place on can be found from the end: each is a need and a time, and only those
count that no other beats in both.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple, Sequence

import numpy as np

_FEWEST_PLACES, _MOST_PLACES = 96, 400  # for a cut; a long row is thinned, which keeps the search quick
_MOST_WAYS = 48  # from each place on


class Fate(enum.IntEnum):
    KEPT = 0  # what its backward pass needs stays from forward on
    RECOMPUTED = 1
    OFFLOADED = 2  # it is recomputed, and its outputs leave the device


class Crossing(NamedTuple):
    """A tensor that a cut would store."""

    made: int  # the operator that makes it
    reads: Sequence[int]  # rising; the number of operators stands for whatever comes after the row
    size: int
    is_saved: bool = False  # for backward, so that a kept segment has it anyway


class Prices(NamedTuple):
    """In seconds."""

    forward: Sequence[float]  # of each operator
    segment: float = 0.0  # of each cut
    byte_offloaded: float | None = None  # None forbids that


class Layout(NamedTuple):
    need: int
    seconds: float  # beyond those of keeping everything
    segments: tuple[tuple[int, Fate], ...]  # each with the operator after its last


def layouts(saved: Sequence[int], tensors: Sequence[Crossing], prices: Prices, lets_go: bool = False) -> list[Layout]:
    """From the leanest to the fastest. `saved` has the bytes that each operator makes and backward reads.

    Unless backward `lets_go` of a segment's outputs and their gradients, those stay until it has ended.
    """
    row = _Row(saved, tensors, prices, lets_go)
    last, flags = len(row.places) - 1, 1 + (prices.byte_offloaded is not None)
    # By whether the cut's tensors are offloaded, the place, and the way from there on.
    needs, times = (np.full((flags, last + 1, _MOST_WAYS), np.inf) for _ in range(2))
    links = np.zeros((flags, last + 1, _MOST_WAYS, 3), int)  # the first segment's fate and end, and the way after it
    needs[0, last, 0] = times[0, last, 0] = 0
    for start in reversed(range(last)):
        peaks, stays, seconds = row.segments_from(start)
        after = [0, 0, 1][: len(stays)]
        time = (seconds[:, :, None] + times[after, start + 1 :]).ravel()
        later = stays[:, :, None] + needs[after, start + 1 :]
        for flag in range(flags if start else 1):
            uploads = row.uploads[start, start + 1 :, None] * flag
            need = np.maximum(later, peaks[:, None] + uploads)
            need[Fate.KEPT] = np.maximum(later[Fate.KEPT], peaks[:, None]) + uploads
            best = _unbeaten(need.ravel(), time)
            needs[flag, start, : len(best)], times[flag, start, : len(best)] = need.ravel()[best], time[best]
            links[flag, start, : len(best)] = np.transpose(np.unravel_index(best, need.shape))

    def layout(first: int) -> Layout:
        segments: list[tuple[int, Fate]] = []
        flag, place, way = 0, 0, first
        while place < last:
            fate, length, way = links[flag, place, way]
            flag, place = int(fate == Fate.OFFLOADED), place + 1 + length
            segments.append((int(row.places[place]), Fate(fate)))
        return Layout(int(needs[0, 0, first]), float(times[0, 0, first]), tuple(segments))

    return [layout(way) for way in range(_MOST_WAYS) if np.isfinite(needs[0, 0, way])]


def _unbeaten(needs: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Their indices, by rising need. Too many are thinned to the leanest, and the fastest in each band of needs."""
    finite = np.flatnonzero(np.isfinite(times))
    order = finite[np.argsort(needs[finite])]
    best_so_far = np.minimum.accumulate(times[order])
    found = order[np.concatenate([[True], best_so_far[1:] < best_so_far[:-1]])]
    found = found[np.concatenate([needs[found[1:]] > needs[found[:-1]], [True]])]
    if len(found) <= _MOST_WAYS:
        return found
    sizes = np.log(needs[found] + 1)
    bands = np.ceil((sizes - sizes[0]) * ((_MOST_WAYS - 2) / (sizes[-1] - sizes[0])))
    return found[np.concatenate([bands[1:] > bands[:-1], [True]])]


class _Row:
    """The bytes and seconds of the segments between any two places."""

    def __init__(self, saved: Sequence[int], tensors: Sequence[Crossing], prices: Prices, lets_go: bool) -> None:
        self._prices, self._lets_go = prices, lets_go
        self._saved = np.concatenate([[0.0], np.cumsum(saved, dtype=float)])  # before each operator
        columns = [(each.made, each.reads[-1], each.size, each.is_saved) for each in tensors]
        made, last_read, size, is_saved = np.array(columns, dtype=np.int64).reshape(-1, 4).T
        change = np.zeros(len(saved) + 2)
        np.add.at(change, made + 1, size)
        np.add.at(change, last_read + 1, -size)
        self._crossing = crossing = np.cumsum(change)[:-1]
        self._during = self._saved[1:] + crossing[:-1] + crossing[1:]  # each backward operator, with its gradients
        for each in tensors:  # the gradient from each reader is added to that from the later ones
            for reader in each.reads[:-1]:
                self._during[reader] += each.size
        change = np.zeros(len(saved) + 2)
        np.add.at(change, made, size * (1 - is_saved))
        np.add.at(change, last_read + 1, -size * (1 - is_saved))
        self._in_forward = self._saved[1:] + np.cumsum(change)[:-2]  # each forward operator
        self.places = _places(self._saved, crossing)
        self._forward = np.concatenate([[0.0], np.cumsum(prices.forward)])[self.places]
        spans = tuple(np.searchsorted(self.places, each, "right") - 1 for each in (made, last_read))

        def by_span(sizes: np.ndarray) -> np.ndarray:
            np.add.at(found := np.zeros((len(self.places),) * 2), spans, sizes)
            return found

        def outliving(sizes: np.ndarray) -> np.ndarray:
            """At [a, b], the bytes that are made between those places, and read after them."""
            read_after = np.triu(np.cumsum(by_span(sizes)[:, ::-1], axis=1)[:, ::-1], 1)
            return np.cumsum(read_after[::-1], axis=0)[::-1]

        self._stores, self._unsaved = outliving(size), outliving(size * (1 - is_saved))
        first_reads = np.zeros((len(self.places),) * 2)
        for each in tensors:
            places = np.searchsorted(self.places, [each.made, *each.reads], "right") - 1
            for before, place in zip(places, places[1:]):
                first_reads[before + 1 : place + 1, place] += each.size
        self.uploads = np.cumsum(first_reads, axis=1) - first_reads  # made before a, and read between a and b

    def segments_from(self, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each end: the peak; and by fate, the bytes that stay for later segments, and the seconds."""
        first, ends, prices = self.places[start], self.places[start + 1 :], self._prices
        stores, unsaved = self._stores[start, start + 1 :], self._unsaved[start, start + 1 :]
        staying = 0 if self._lets_go else stores + self._crossing[ends]
        inside = np.maximum.accumulate(np.concatenate([[-np.inf], self._during[first:-1]]))[ends - 1 - first]
        peaks = np.maximum(self._during[ends - 1] + unsaved, inside + staying) - self._saved[first]
        # A segment's gradients have arrived before it runs again.
        forward = np.maximum.accumulate(self._in_forward[first:])[ends - 1 - first] + self._crossing[ends]
        peaks = np.maximum(peaks, forward - self._saved[first])
        stays = [self._saved[ends] - self._saved[first] + unsaved, stores]
        again = self._forward[start + 1 :] - self._forward[start]
        again[-1] = np.inf  # the last segment runs once
        seconds = [np.zeros(len(ends)), again]
        if prices.byte_offloaded is not None:
            stays.append(np.zeros(len(ends)))
            seconds.append(again + stores * prices.byte_offloaded)
        return peaks, np.array(stays), np.array(seconds) + prices.segment * bool(start)


def _places(saved: np.ndarray, crossing: np.ndarray) -> np.ndarray:
    """The start, the narrowest place in each of many stretches of equal bytes, and the end."""
    count = len(saved) - 1
    places, most = np.arange(1, count), min(_MOST_PLACES, max(_FEWEST_PLACES, int(4 * math.sqrt(count))))
    if len(places) > most:
        passed = saved + np.cumsum(crossing)
        stretch = (passed[places] * (most / max(1, passed[-1]))).astype(int)
        order = np.lexsort((crossing[places], stretch))
        places = places[order[np.unique(stretch[order], return_index=True)[1]]]
    return np.concatenate([[0], places, [count]])
