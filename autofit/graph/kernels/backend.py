"""The facts about a device and its build of MXNet that decide how much memory an operator takes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Callable

from ...sizes import KIB, MIB
from ..nodes import Node

SLAB, _ALIGNMENT = 2 * MIB, 512  # of cudaMalloc, which packs only small arrays together


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Backend:
    gpu: bool
    mkldnn: bool
    backward_bulk: int = 1  # operators that the engine runs as one, freeing nothing in between
    eager_bulks: tuple[int, int] = (15, 15)  # the same in the script's own passes, forward and backward
    can_gate: bool = False  # a backward pass can be held back until all of it is queued
    workspace_copies: int = 1  # that plain Gluon uses in turn
    channel_blocks: tuple[int, ...] = (8,)  # of MKLDNN's kernels, the preferred one first
    threads: int = 1  # OpenMP's, for which MKLDNN may keep buffers of their own
    mkldnn_rnn: bool = True
    pool: str = "Naive"  # this and the next three are `src/storage/pooled_storage_manager.h`'s
    page: int = 4 * KIB
    large_page: int = 2 * MIB
    linear_from: int = 16 * MIB
    # A node's workspace in forward (False) or backward (True), where a trial has shown it. None leaves it to the model.
    measured_workspace: Callable[[Node, bool], int | None] | None = None

    def allocated(self, nbytes: int) -> int:
        """What one array takes from the device: on a GPU the pool rounds it up, and then the driver does."""
        if not self.gpu or not nbytes:
            return nbytes
        return _from_the_pool(nbytes, self.pool, self.page, self.large_page, self.linear_from)


@functools.lru_cache(maxsize=4096)
def _from_the_pool(nbytes: int, pool: str, page: int, large_page: int, linear_from: int) -> int:
    if pool == "Round":
        power = max(page, 1 << (nbytes - 1).bit_length())
        nbytes = power if power <= linear_from else round_up(nbytes, linear_from)
    elif pool != "Unpooled":
        nbytes = round_up(nbytes, page)
        nbytes = nbytes if nbytes <= large_page else round_up(nbytes, large_page)
    return round_up(nbytes, SLAB if nbytes > SLAB // 2 else _ALIGNMENT)
