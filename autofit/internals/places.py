"""Where arrays reside. An array's device is what the script sees, and its memory may lie elsewhere.

An array moves by exchanging its memory with a copy's. So its views, its place in a graph and every reference of the
script's follow it. MXNet's C++ sees the true device, and all Python the one that is noted here.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from typing import Any, Callable, Iterator, NamedTuple

from mxnet.base import _LIB
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Spec
from . import chunks, graphs, hooks, layouts
from .arrays import allocated, context_of, reshaped, spec_of, unallocated
from .calling import invoke
from .chunks import storage_of
from .native import has_foreign_memory, storage_id
from .patching import patched
from .weak_storage import WeakStorage

HOST = "cpu(0)"
_COPY = Operator("_copyto")
_FIRST_SWEEP = 64
_READ_AT_ONCE = 1 << 20  # elements


class _Away(NamedTuple):
    storage: WeakStorage
    device: str
    card: int | None
    pages: mmap.mmap | None  # of a blank array


class _Books:
    def __init__(self) -> None:
        self.away: dict[int, _Away] = {}  # by storage
        self.moves = 0
        self.sweep_at = _FIRST_SWEEP
        self.disguise: contextlib.ExitStack | None = None


_books = _Books()
away = _books.away.keys()  # the storages


def moves() -> int:
    """It rises whenever an array has moved."""
    return _books.moves


def is_away(array: NDArray) -> bool:
    return bool(away) and storage_of(array) in away


def is_off_the_card(array: NDArray) -> bool:
    """A CPU computes on a blank array as on any other."""
    return is_away(array) and _books.away[storage_of(array)].card is not None


def is_blank(array: NDArray) -> bool:
    """Whether it lies on pages that read as zeros, and take memory only once they are written."""
    return is_away(array) and _books.away[storage_of(array)].pages is not None


def devices() -> set[str]:
    """Those of the living arrays that are away."""
    _sweep()
    return {each.device for each in _books.away.values()}


def _sweep() -> None:
    for storage in [storage for storage, each in list(_books.away.items()) if not each.storage]:
        _books.away.pop(storage, None)
    _books.sweep_at = _FIRST_SWEEP + 2 * len(away)


def _disguised(original: Callable[..., int]) -> Callable[..., int]:
    def get_context(handle: Any, kind: Any, number: Any) -> int:
        found = _books.away.get(storage_id(handle.value)) if handle else None
        if found is None or found.card is None:
            return original(handle, kind, number)
        kind._obj.value, number._obj.value = layouts.GPU, found.card
        return 0

    return get_context


def note(array: NDArray, device: str, pages: mmap.mmap | None = None) -> NDArray:
    """From now on this array of the host's passes for one on the device."""
    if _books.disguise is None:
        _books.disguise = contextlib.ExitStack()
        _books.disguise.enter_context(patched(_LIB, "MXNDArrayGetContext", _disguised))
    if len(away) > _books.sweep_at:
        _sweep()
    ctx = context_of(device)
    card = ctx.device_id if ctx.device_type == "gpu" else None
    _books.away[storage_of(array)] = _Away(WeakStorage(array), device, card, pages)
    return array


def tidy() -> None:
    """Takes the patch away, unless some array needs it."""
    if _books.disguise is not None and not devices():
        _books.disguise.close()
        _books.disguise = None


def on_host(spec: Spec, is_pinned: bool) -> Spec:
    return spec._replace(device=f"cpu_pinned({context_of(spec.device).device_id})" if is_pinned else HOST)


def new(spec: Spec, is_pinned: bool = False) -> NDArray:
    """It is away, and takes memory when it is first written."""
    return note(unallocated(on_host(spec, is_pinned)), spec.device)


def blank(spec: Spec) -> NDArray:
    pages = mmap.mmap(-1, spec.nbytes, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    shown = spec if spec.device.startswith("cpu") else on_host(spec, False)
    return note(chunks.on_memory(address, shown), spec.device, pages)


def redirect(array: NDArray, is_pinned: bool) -> None:
    """One that has no memory yet will take it on the host."""
    spec = spec_of(array)
    chunks.exchange(array, unallocated(on_host(spec, is_pinned)))
    note(array, spec.device)


def _replace(array: NDArray, other: NDArray) -> None:
    """The engine must be idle. The old memory goes with `other`."""
    found = _books.away.get(storage_of(other)), _books.away.get(storage_of(array))
    chunks.exchange(array, other)
    for each, new_place in zip((array, other), found):
        if new_place is None:
            _books.away.pop(storage_of(each), None)
        else:
            _books.away[storage_of(each)] = new_place._replace(storage=WeakStorage(each))
    chunks.tell_graph(array)
    _books.moves += 1


def _move(array: NDArray, target: NDArray) -> None:
    invoke(_COPY, [graphs.detached(array)], target)
    hooks.wait_for_all()
    _replace(array, target)


def send_away(array: NDArray) -> None:
    """From a card, or from the host's ordinary memory, to pinned memory."""
    spec = spec_of(array)
    _move(array, note(allocated(on_host(spec, True)), spec.device))


def bring_back(array: NDArray) -> None:
    _move(array, allocated(spec_of(array)))


def make_blank(array: NDArray) -> None:
    """It must hold only zeros."""
    hooks.wait_for_all()
    _replace(array, blank(spec_of(array)))


def is_zero(array: NDArray) -> bool:
    """It is read in pieces, which take no memory of the device's."""
    flat = reshaped(graphs.detached(array), (size := math.prod(array.shape),))
    return not any(
        flat._slice(at, min(size, at + _READ_AT_ONCE)).asnumpy().view("uint8").any()
        for at in range(0, size, _READ_AT_ONCE)
    )


def can_move(array: NDArray) -> bool:
    """Whether it is all of its memory, and no other library has a claim on that."""
    is_own = is_blank(array) or not has_foreign_memory(array)
    return array.stype == "default" and is_own and chunks.size_of(array) == spec_of(array).nbytes


def on_its_device(array: NDArray) -> NDArray:
    """Itself, or a copy that truly is there."""
    return invoke(_COPY, [array], unallocated(spec_of(array)))[0] if is_off_the_card(array) else array


def copy_on_host(array: NDArray) -> NDArray:
    """A plain array of the host's, with the values of one that is anywhere."""
    if array.stype != "default":
        return array.copyto(context_of(HOST))
    return invoke(_COPY, [array], unallocated(on_host(spec_of(array), False)))[0]


@contextlib.contextmanager
def diverting_new_arrays(is_diverted: Callable[[str, int], bool], is_pinned: Callable[[], bool]) -> Iterator[None]:
    """Inside, an array for a card is made on the host if `is_diverted` says so of its device and its elements."""

    def diverting(original: Callable[..., int]) -> Callable[..., int]:
        def create(shape: Any, ndim: Any, kind: Any, number: Any, is_delayed: Any, dtype: Any, made: Any) -> int:
            device = f"gpu({number.value})"
            if kind.value != layouts.GPU or not is_diverted(device, math.prod(shape)):
                return original(shape, ndim, kind, number, is_delayed, dtype, made)
            host = context_of(f"cpu_pinned({number.value})" if is_pinned() else HOST)
            if not (failure := original(shape, ndim, host.device_typeid, host.device_id, 1, dtype, made)):
                note(graphs.from_handle(made._obj), device)
            return failure

        return create

    with patched(_LIB, "MXNDArrayCreateEx", diverting), patched(_LIB, "MXNDArrayCreateEx64", diverting):
        yield
