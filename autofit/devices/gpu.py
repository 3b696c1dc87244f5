"""A GPU as a device: the card's free memory, seen through MXNet's pool.

The pool keeps every freed block, so what the process holds after some work is that work's high-water mark, rounding
included. Two things break this. The "Unpooled" pool keeps nothing, and any pool returns its idle blocks when a request
would reach into the reserve. Polling covers both. It must not count the large buffer that cuDNN's autotuning takes and
can do without, so it skips the time when that holds the pool's lock, and is believed only in those two cases.

Limits: where NVML does not list this process (a container's process ids, MIG, MPS), other processes' allocations read
as ours. The driver hands out memory in slabs, and the pools round, so small trials read as a staircase.
Written from MXNet 1.9.1's `src/storage`, and tested with that code on a simulated card.
"""

from __future__ import annotations

import contextlib
import os
import threading
from functools import cached_property
from typing import Callable, ContextManager, Iterator, NamedTuple

import mxnet as mx

from ..internals import native, pools, storage
from ..internals.interrupts import undoing
from ..sizes import MIB
from . import nvidia
from .base import Device, Meter

_POLL_SECONDS = 0.001
_SLAB = 2 * MIB  # the driver cuts small blocks from slabs of this size, and counts only the slabs
_PROBE = 4 * _SLAB
_NOTABLE_SHARE = 0.02  # of the card
_DRIFT = 8 * _SLAB  # of the free memory, from one step to the next


class _Look(NamedTuple):
    free: int  # before the pool was emptied
    room: int


class _PoolMeter:
    def __init__(self, growth: Callable[[], int], empty_pool: Callable[[], None], kept_up_to: int) -> None:
        self._growth, self._empty_pool, self._kept_up_to = growth, empty_pool, kept_up_to
        self._mark = self._polled = _SLAB  # work that finds room in a slab already open would read as free

    def poll(self) -> None:
        if not storage.pools_are_locked():
            growth = self._growth()
            if not storage.pools_are_locked():
                self._polled = max(self._polled, growth)

    def now(self) -> int:
        self.peak()  # emptying the pool wipes its mark
        self._empty_pool()
        return self._growth()

    def peak(self) -> int:
        self._mark = max(self._mark, self._growth())
        seen = max(self._mark, self._polled)
        return seen if seen > self._kept_up_to else self._mark

    def reset_peak(self) -> None:
        self._mark = self._polled = max(_SLAB, self.now())


@contextlib.contextmanager
def _polling(meter: _PoolMeter) -> Iterator[Meter]:
    done = threading.Event()

    def poll() -> None:
        with contextlib.suppress(mx.MXNetError):  # a broken context is reported to the thread that uses it
            while not done.wait(_POLL_SECONDS):
                meter.poll()

    poller = threading.Thread(target=poll, name="autofit-meter", daemon=True)
    with undoing(done.set):
        poller.start()
        yield meter
    poller.join()


class Gpu(Device):
    def __init__(self, ctx: mx.Context) -> None:
        self._ctx = ctx
        self._has_pool = False
        self._last_look: _Look | None = None
        self._confined_for: tuple[int, int, int] | None = None
        self._percent = 0
        self._slack = 0  # what a confined pool may hold beyond its room

    @cached_property
    def _card(self) -> nvidia.Card | None:
        return nvidia.card_of(self._ctx.device_id)

    def _memory(self) -> nvidia.Memory:
        return nvidia.Memory(*mx.context.gpu_memory_info(self._ctx.device_id))

    @property
    def model(self) -> str:
        settings = sorted(
            f"{name}={value}"
            for name, value in os.environ.items()
            if name.startswith(("MXNET_GPU", "MXNET_CUDNN", "MXNET_CUDA", "MXNET_USE", "MXNET_EXEC", "MXNET_ENFORCE"))
        )
        name = self._card.name() if self._card else None
        return " ".join([name or "GPU", f"{self._memory().total} bytes", *settings])

    @property
    def reserve(self) -> int:
        return nvidia.pool_reserve(self._memory().total)

    @cached_property
    def _pool(self) -> pools.Pool | None:
        self._create_pool()
        return pools.pool_of(self._ctx)

    @property
    def can_confine(self) -> bool:
        return self._pool is not None

    def _create_pool(self) -> None:
        if not self._has_pool:
            # The first allocation creates the pool, and `empty_cache` fails without one. Running an operator also
            # creates the streams and library handles, whose memory must not count as room.
            native.workspaces(self._ctx)
            mx.nd.zeros(1, self._ctx).wait_to_read()  # not for other cards, whose SyncBatchNorm may be waiting for this
            self._has_pool = True

    def _empty_pool(self) -> None:
        self._create_pool()
        storage.empty_pool(self._ctx)
        self._last_look = None

    def room(self) -> int:
        self._empty_pool()
        free, total = self._memory()
        by_nvml = self._card.memory() if self._card else None
        return max(0, min(free, by_nvml.free if by_nvml else free) - nvidia.pool_reserve(total))

    def rough_room(self) -> int:
        """The pool is left alone. Where its books cannot be read, the room stands while the free memory does."""
        pool, (free, total), last = self._pool, self._memory(), self._last_look
        if pool is not None:
            return max(0, free + pool.idle() - nvidia.pool_reserve(total))
        if last is None or abs(free - last.free) > _NOTABLE_SHARE * total:
            last = self._last_look = _Look(free, self.room())
        return last.room

    def in_use(self) -> int:
        return self._pool.held() if self._pool is not None else -self._memory().free

    def grants(self, nbytes: int) -> bool:
        """Idle blocks read as taken, and emptying the pool at every step would undo its purpose.

        Where its books cannot be read, the room found by emptying it stands, less whatever the free memory has fallen
        by since just before that. If that has risen, someone else has emptied the pool, and the comparison is void.
        """
        pool, (free, total), last = self._pool, self._memory(), self._last_look
        if nbytes <= free - nvidia.pool_reserve(total):
            return True
        if pool is not None:
            return nbytes <= self.rough_room() or nbytes <= self.room()
        if last is None or free > last.free + _DRIFT or nbytes > last.room - max(0, last.free - _DRIFT - free):
            last = self._last_look = _Look(free, self.room())
        return nbytes <= last.room

    def confine(self, room: int | None, need: int) -> None:
        """Through the reserve, which is in whole percents of the card: it errs low where that leaves the need."""
        if (pool := self._pool) is None:
            return
        if room is None:
            self._confined_for = None
            return pool.set_reserve(pool.usual_reserve)
        free, total = self._memory()
        if self._confined_for != (free, room, need):
            self._confined_for, available = (free, room, need), free + pool.idle()
            self._percent = 100 * (available - room) // total + 1
            self._percent -= available - total * self._percent // 100 < need
            left_free = total * self._percent // 100
            self._slack = max(0, available - left_free - room)
            if free < left_free:
                self._empty_pool()
        return pool.set_reserve(self._percent)

    def limit_meter(self) -> ContextManager[Meter] | None:
        """A confined pool passes its room only where the living arrays do. The driver also counts cuDNN's kernels."""
        if (pool := self._pool) is None:
            return None
        self._empty_pool()
        before = pool.held()
        return _polling(_PoolMeter(lambda: pool.held() - before - self._slack, self._empty_pool, 0))

    def _held_by_this_process(self) -> int | None:
        return self._card.holders().get(os.getpid()) if self._card else None

    @cached_property
    def _is_listed(self) -> bool:
        """Whether NVML's entry under our process id is ours. In a container it may be some process of the host's."""
        if self.room() < 2 * _PROBE or (before := self._held_by_this_process()) is None:
            return False
        probe = mx.nd.empty(_PROBE, self._ctx, "uint8")
        after = self._held_by_this_process()
        del probe
        return after is not None and after - before >= _PROBE

    def _growth_from_now(self, is_listed: bool) -> Callable[[], int]:
        held_before, free_before = self._held_by_this_process() if is_listed else None, self._memory().free

        def growth() -> int:
            if held_before is not None and (held := self._held_by_this_process()) is not None:
                return held - held_before
            return free_before - self._memory().free

        return growth

    def meter(self) -> ContextManager[Meter]:
        is_listed = self._is_listed  # first, because `room` returns the probe's block to the driver
        room = min(self.room(), self._confined_for[1] if self._confined_for else 1 << 62)
        # The pool lets go when what it holds, plus one request, passes the room. One of the two is then over half.
        kept_up_to = 0 if os.environ.get("MXNET_GPU_MEM_POOL_TYPE") == "Unpooled" else room // 2
        return _polling(_PoolMeter(self._growth_from_now(is_listed), self._empty_pool, kept_up_to))
