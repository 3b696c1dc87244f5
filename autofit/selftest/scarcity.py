"""Making a device's memory really scarce."""

from __future__ import annotations

import contextlib
import ctypes
import resource
from typing import Iterator

import mxnet as mx
import psutil

from ..devices import device_of
from ..devices.recovery import shed_caches
from ..sizes import GIB, KIB, MIB

_SMALLEST_BALLAST = 16 * MIB  # a size that no pool rounds
_M_MMAP_THRESHOLD = -3


def keep_no_freed_arrays() -> None:
    """Call before any work. Blocks that malloc keeps for one thread count against a limit, and serve no other."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * KIB)


@contextlib.contextmanager
def _filled_card(ctx: mx.Context, room: int) -> Iterator[None]:
    device, ballast = device_of(ctx), []
    while (excess := device.room() - room) >= _SMALLEST_BALLAST:
        ballast.append(mx.nd.empty(min(GIB, excess - excess % _SMALLEST_BALLAST), ctx, "uint8"))
    yield


@contextlib.contextmanager
def _limited_process(ctx: mx.Context, room: int) -> Iterator[None]:
    """Filling the machine would bring the kernel's killer, and no error."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    room = min(room, device_of(ctx).room())
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def leaving_only(room: int, ctx: mx.Context) -> Iterator[None]:
    shed_caches(ctx)
    with (_filled_card if ctx.device_type == "gpu" else _limited_process)(ctx, room):
        yield
