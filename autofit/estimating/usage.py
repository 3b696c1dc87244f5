"""Memory against the number of rows, from a few measurements."""

from __future__ import annotations

import bisect
from typing import Callable, Mapping, NamedTuple

_CACHE_NOISE = 4 << 20  # MKLDNN compiles kernels the first time that a process meets a size, and never again

PARTS = ("parameters", "gradients", "optimizer_state", "activations", "workspaces", "inputs")


class Usage(NamedTuple):
    """The bytes that one pass takes, on top of parameters, gradients, optimizer state and inputs."""

    peak: int
    held: int  # after forward, while the graph waits for backward
    resident: int  # after backward: `cached`, `workspace`, and what static_alloc keeps
    cached: int  # what the backend keeps for each size that it has seen
    workspace: int  # all copies, at the size on which they settle
    outputs: int

    def with_cached(self, nbytes: int) -> Usage:
        return self._grown(nbytes - self.cached)._replace(cached=nbytes)

    def with_workspace(self, nbytes: int) -> Usage:
        return self._grown(nbytes - self.workspace)._replace(workspace=nbytes)

    def _grown(self, more: int) -> Usage:
        return self._replace(peak=self.peak + more, held=self.held + more, resident=self.resident + more)


Predict = Callable[[int], Usage]


def interpolated(points: Mapping[int, Usage], rows: int) -> Usage:
    """On the line through the neighbouring points, or through the last two. Noise must not make it fall."""
    sizes = sorted(points)
    if rows <= sizes[0]:
        return points[sizes[0]]
    above = min(bisect.bisect_left(sizes, rows), len(sizes) - 1)
    low, high = sizes[above - 1], sizes[above]
    top, bottom, share = points[high], points[low], (rows - high) / (high - low)
    if abs(top.cached - bottom.cached) < _CACHE_NOISE:
        top, bottom = (each.with_cached(max(top.cached, bottom.cached)) for each in (top, bottom))
    return Usage(*(round(upper + max(0, upper - lower) * share) for upper, lower in zip(top, bottom)))
