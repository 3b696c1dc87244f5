"""The books of a card's memory pool, which MXNet keeps to itself. From `src/storage/pooled_storage_manager.h`.

Everything is read through `peek`, without the pool's lock. Only the reserve is written.
"""

from __future__ import annotations

import contextlib
from ctypes import c_int, c_size_t
from typing import Iterator

import mxnet as mx

from . import layouts
from .layouts import WORD, peek

_MOST_SIZES = 1 << 16
_TRIES = 3


class Pool:
    """The default kind: a hash map from each size to a vector of its idle blocks."""

    name = "23GPUPooledStorageManager"
    _held_at, _reserve_at, _context_at, _blocks_at = 8, 32, 48, 56

    def __init__(self, address: int) -> None:
        self._address = address
        self.usual_reserve: int = peek(address + self._reserve_at, c_int).value

    def belongs_to(self, ctx: mx.Context) -> bool:
        own = peek(self._address + self._context_at, layouts.Context)
        return (own.dev_type, own.dev_id) == (ctx.device_typeid, ctx.device_id) and 0 <= self.usual_reserve <= 100

    def held(self) -> int:
        """The bytes that it has from the driver."""
        return int(peek(self._address + self._held_at).value)

    def idle(self) -> int:
        """Those of them that no array uses. The engine should be idle: a reading that its frees spoil counts as 0."""
        for _ in range(_TRIES):
            with contextlib.suppress(OSError, ValueError):
                if (
                    0
                    <= (found := sum(size * (end - begin) // WORD for size, begin, end in self._vectors()))
                    <= self.held()
                ):
                    return found
        return 0

    def _vectors(self) -> Iterator[tuple[int, int, int]]:
        _, _, node, count = peek(self._address + self._blocks_at, c_size_t * 4)
        for _ in range(min(count, _MOST_SIZES)):
            node, size, begin, end = peek(node, c_size_t * 4)
            yield size, begin, end

    def set_reserve(self, percent: int) -> None:
        """The pool returns its idle blocks before it takes one that would leave less of the card free."""
        c_int.from_address(self._address + self._reserve_at).value = max(percent, self.usual_reserve)


class _RoundedPool(Pool):
    """A vector of vectors, for powers of two up to a cutoff and for its multiples from there on."""

    name = "30GPUPooledRoundedStorageManager"
    _held_at, _cutoff_at, _reserve_at, _context_at, _blocks_at = 24, 40, 48, 52, 64

    def _vectors(self) -> Iterator[tuple[int, int, int]]:
        cutoff = peek(self._address + self._cutoff_at).value
        first, last = peek(self._address + self._blocks_at, c_size_t * 2)
        words = peek(first, c_size_t * ((last - first) // WORD))
        for at, (begin, end) in enumerate(zip(words[::3], words[1::3])):
            yield 1 << at if at <= cutoff else (at - cutoff + 1) << cutoff, begin, end


_pools: dict[int, Pool | None] = {}


def pool_of(ctx: mx.Context) -> Pool | None:
    """None for "Unpooled", and on a build whose pools are not known. The card must have had an allocation."""
    if ctx.device_id not in _pools:
        _pools[ctx.device_id] = None
        address, name = layouts.gpu_storage_manager(ctx.device_id)
        for kind in (Pool, _RoundedPool):
            if kind.name in name and (pool := kind(address)).belongs_to(ctx):
                _pools[ctx.device_id] = pool
    return _pools[ctx.device_id]


def restore_reserves() -> None:
    for pool in filter(None, _pools.values()):
        pool.set_reserve(pool.usual_reserve)
