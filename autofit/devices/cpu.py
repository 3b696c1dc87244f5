"""The CPU as a device: the process's heap, under the limits of the machine, the cgroup and the process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import resource
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import Iterator

import psutil

from ..internals.interrupts import held, undoing
from ..sizes import MIB
from .base import Device, Meter

_POLL_SECONDS = 0.0002
# Against RLIMIT_AS count the stacks of new threads, and heaps, which grow by 64 MiB at a time.
_ADDRESS_SPACE_FOR_THREADS = 96 * MIB
_SCARCE_ADDRESS_SPACE = 2048 * MIB
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = (ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_size_t)
_libc.free.argtypes = (ctypes.c_void_p,)
_libc.free.restype = None

# Before glibc 2.33 the counters have 32 bits and wrap, so only the change between two readings is used.
_Counter, _mallinfo = (
    (ctypes.c_ssize_t, _libc.mallinfo2) if hasattr(_libc, "mallinfo2") else (ctypes.c_int, _libc.mallinfo)
)


class _MallInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, _Counter)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


_mallinfo.restype = _MallInfo

_heap_lock = threading.RLock()  # or a meter would take the block that `grants` asks for as a peak
os.register_at_fork(before=_heap_lock.acquire, after_in_parent=_heap_lock.release, after_in_child=_heap_lock.release)


class _HeapMeter:
    """Follows malloc's own counters, which unlike resident memory see untouched pages and MKLDNN's buffers."""

    def __init__(self) -> None:
        self._last = self._read()
        self._total = self._peak = 0

    @staticmethod
    def _read() -> int:
        info = _mallinfo()
        return int(info.uordblks + info.hblkhd)

    def now(self) -> int:
        with held(_heap_lock):
            reading = self._read()
            self._total += _Counter(reading - self._last).value
            self._last = reading
            self._peak = max(self._peak, self._total)
            return self._total

    def peak(self) -> int:
        self.now()
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self.now()


def cgroup_room(membership: str, root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """What each memory cgroup above the process has left, given the text of /proc/self/cgroup."""
    rooms = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            mount, names = root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount, names = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / part for part in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group in this container, or the limit is "max"
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                rooms.append(limit - used + int(stats.get(names[2], 0)))
    return rooms


def _spare_address_space() -> None:
    """Or malloc gives each new thread a heap, and leaves holes in the heaps where arrays have been."""
    _libc.mallopt(_M_ARENA_MAX, 1)
    _libc.mallopt(_M_MMAP_THRESHOLD, MIB // 4)


def _resource_limit_room() -> list[int]:
    used = psutil.Process().memory_info()
    limits = (
        (resource.getrlimit(resource.RLIMIT_AS)[0], used.vms + _ADDRESS_SPACE_FOR_THREADS),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], used.data + _ADDRESS_SPACE_FOR_THREADS // 2),
    )
    return [limit - taken for limit, taken in limits if limit != resource.RLIM_INFINITY]


class Cpu(Device):
    review_seconds = 2.0
    enough_glances = 60

    @property
    def model(self) -> str:
        settings = sorted(
            f"{name}={value}"
            for name, value in os.environ.items()
            if name.startswith(("MXNET_CPU", "MXNET_MKLDNN", "MXNET_USE", "MXNET_EXEC", "OMP_NUM"))
        )
        return " ".join([platform.machine(), f"{len(os.sched_getaffinity(0))} cores", *settings])

    def room(self) -> int:
        _libc.malloc_trim(0)  # what malloc merely keeps would read as taken
        return self.rough_room()

    def rough_room(self) -> int:
        cgroups = cgroup_room(Path("/proc/self/cgroup").read_text())
        address_space = min(_resource_limit_room(), default=1 << 62)
        if address_space < _SCARCE_ADDRESS_SPACE:
            _spare_address_space()
        return max(0, min(psutil.virtual_memory().available, *cgroups, address_space))

    @cached_property
    def _heap(self) -> _HeapMeter:
        return _HeapMeter()

    def in_use(self) -> int:
        return self._heap.now()

    def grants(self, nbytes: int) -> bool:
        """Asks the allocator that MXNet uses. No page is touched, and a refusal here damages nothing."""
        block = ctypes.c_void_p()
        with held(_heap_lock):
            if _libc.posix_memalign(ctypes.byref(block), 64, max(1, nbytes)):
                return False
            _libc.free(block)
        return True

    @contextlib.contextmanager
    def meter(self) -> Iterator[Meter]:
        meter, done = _HeapMeter(), threading.Event()

        def poll() -> None:
            worked = 0.0
            while not done.is_set():
                meter.now()
                before, worked = worked, time.process_time() - time.thread_time()
                self.glances += worked - before > _POLL_SECONDS / 2  # on a busy machine the engine may have stood still
                time.sleep(_POLL_SECONDS)

        poller = threading.Thread(target=poll, name="autofit-meter", daemon=True)
        with undoing(done.set):
            poller.start()
            yield meter
        poller.join()
