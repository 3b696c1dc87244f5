"""What MXNet's C++ can do and its Python cannot: free, forget or share workspaces, and restart the engine's threads.

A failed allocation leaves a workspace pointing at freed memory, and MKLDNN keeps memory on the engine's threads for
each shape that it has seen. Both are cured here through ctypes. The layouts mirror `include/mxnet/{engine,resource,
storage,ndarray}.h` and `src/resource.cc` of 1.9.1, the last release. A build that hides its C++ symbols, as 1.6.0
does, goes without the cures.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
import time
import weakref
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, c_int, c_int32, c_size_t, c_void_p
from typing import Iterator, NamedTuple

import mxnet as mx
from mxnet.base import _LIB

GENERATOR_BYTES = 4_000_000  # mshadow::Random's buffer, one for each thread and device
_EXPORTED = hasattr(_LIB, "_ZN5mxnet15ResourceManager3GetEv")
_GRAPH_ENTRY_OFFSET = 88  # of NDArray::entry_, which starts with a shared_ptr
_CPU_SPACE_OFFSET = 72  # of ResourceManagerImpl::cpu_space_, which points to a context and a vector of workspaces
_TEMP_SPACE = 1  # ResourceRequest::kTempSpace
_ENGINE_STOP, _ENGINE_START, _MANAGER_REQUEST, _STORAGE_DIRECT_FREE = 1, 2, 0, 3  # places in the virtual tables


class _Context(ctypes.Structure):
    _fields_ = (("dev_type", c_int), ("dev_id", c_int32))


class _Handle(ctypes.Structure):
    _fields_ = (("dptr", c_void_p), ("size", c_size_t), ("ctx", _Context), ("shared_pid", c_int), ("shared_id", c_int))


class _Workspace(ctypes.Structure):
    _fields_ = (("ctx", _Context), ("on_device", _Handle), ("on_host", _Handle))


class _Resource(ctypes.Structure):
    _fields_ = (("request", c_int), ("var", c_void_p), ("id", c_int32), ("workspace", POINTER(_Workspace)))


def _singleton(name: str) -> int:
    getter = _LIB[f"_ZN5mxnet{len(name)}{name}3GetEv"]
    getter.restype = c_void_p
    return int(getter())


def _virtual(instance: int, place: int) -> int:
    return int(ctypes.cast(instance, POINTER(POINTER(c_void_p)))[0][place])


class Workspaces:
    """The scratch buffers that operators use in turn. Each thread has its own set for each kind of device."""

    def __init__(self, ctx: mx.Context) -> None:
        with mx.autograd.pause():
            mx.nd.sum(mx.nd.zeros(1, ctx))  # creates the set, where a failure is still an exception and no abort
        self._on_gpu = ctx.device_type == "gpu"
        self._copies = self._find(ctx) if _EXPORTED else []
        self._vector = None
        if self._copies and not self._on_gpu:
            space = c_size_t.from_address(_singleton("ResourceManager") + _CPU_SPACE_OFFSET).value
            self._vector = (c_size_t * 2).from_address(space + ctypes.sizeof(_Context))  # its begin and end
            assert self._vector[0] == min(map(ctypes.addressof, self._copies))
            self.use_one(_is_sharing)

    @staticmethod
    def _find(ctx: mx.Context) -> list[_Workspace]:
        manager = _singleton("ResourceManager")
        request = CFUNCTYPE(_Resource, c_void_p, _Context, POINTER(c_int))(_virtual(manager, _MANAGER_REQUEST))
        found: dict[int, _Workspace] = {}
        while True:
            resource = request(manager, _Context(ctx.device_typeid, ctx.device_id), c_int(_TEMP_SPACE))
            if resource.id in found:
                return list(found.values())
            found[resource.id] = resource.workspace.contents

    @property
    def copies(self) -> int:
        return max(1, len(self._copies))

    def use_one(self, only_one: bool) -> None:
        if self._vector is not None:
            self._vector[1] = self._vector[0] + (1 if only_one else self.copies) * ctypes.sizeof(_Workspace)

    def nbytes(self) -> int:
        return sum(copy.on_device.size + (0 if self._on_gpu else copy.on_host.size) for copy in self._copies)

    def clear(self, free: bool) -> None:
        for copy in self._copies:
            for handle in (copy.on_device, copy.on_host):
                if free:
                    storage = _singleton("Storage")
                    CFUNCTYPE(None, c_void_p, _Handle)(_virtual(storage, _STORAGE_DIRECT_FREE))(storage, handle)
                handle.dptr, handle.size = None, 0


_this_thread = threading.local()
_of_living_threads: weakref.WeakSet[Workspaces] = weakref.WeakSet()
_is_sharing = False


def workspaces(ctx: mx.Context) -> Workspaces:
    """The calling thread's workspaces for a device. From now on they are released and forgotten with the others."""
    known = vars(_this_thread)
    key = str(ctx) if ctx.device_type == "gpu" else "cpu"
    if key not in known:
        known[key] = Workspaces(ctx)
        _of_living_threads.add(known[key])
    return known[key]


def share_one_workspace(is_sharing: bool) -> bool:
    """What MXNET_CPU_TEMP_COPY=1 would have done at the start. Returns whether this is a change.

    On a CPU operators take four workspaces in turn, so all four grow to the largest need: most of a convolution's peak.
    """
    global _is_sharing
    was_sharing, _is_sharing = _is_sharing, is_sharing
    for each in list(_of_living_threads):
        each.use_one(is_sharing)
    return was_sharing != is_sharing


def release_workspaces() -> None:
    """Frees all workspaces, which otherwise never shrink. The engine must be idle, and no allocation have failed."""
    if not _others_are_in_mxnet():
        for each in list(_of_living_threads):
            each.clear(free=True)


def forget_workspaces() -> None:
    """Leaks all workspaces. After a failed allocation one may point at freed memory, and nothing tells which."""
    for each in list(_of_living_threads):
        each.clear(free=False)


def _others_are_in_mxnet() -> bool:
    package = os.path.dirname(mx.__file__)
    for _ in range(20):
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if not any(frame.f_code.co_filename.startswith(package) for frame in frames.values()):
            return False
        time.sleep(0.001)
    return True


def restart_engine() -> None:
    """Replaces the engine's threads, as MXNet does at every fork. The engine must be idle, with no error pending.

    With the threads go MKLDNN's caches and its half-submitted work, and CUDA's last error.
    """
    if not _EXPORTED or _others_are_in_mxnet():
        return  # an operator pushed during the restart would be lost
    engine = _singleton("Engine")
    # One C-level chain that never gives up the interpreter's lock, so that no Python thread can push meanwhile.
    chain: Iterator[object] = map(
        operator.methodcaller("__call__"),
        [
            functools.partial(PYFUNCTYPE(None, c_void_p)(_virtual(engine, place)), engine)
            for place in (_ENGINE_STOP, _ENGINE_START)
        ],
    )
    collections.deque(chain, maxlen=0)


class GraphNode(NamedTuple):
    address: int
    output: int  # which of the node's outputs the array is
    holders: int


def graph_node(array: mx.nd.NDArray) -> GraphNode:
    """The array's node in a recorded graph. Zeros if it has none."""
    node, control_block, output = (c_size_t * 3).from_address(array.handle.value + _GRAPH_ENTRY_OFFSET)
    holders = c_int.from_address(control_block + ctypes.sizeof(c_void_p)).value if node else 0
    return GraphNode(node, output & 0xFFFFFFFF, holders)


def knows_graph_nodes() -> bool:
    return True


def storage_id(handle: int) -> int:
    """Equal for arrays that share memory, and different for other living arrays."""
    return c_size_t.from_address(handle).value


def can_unbulk() -> bool:
    return _EXPORTED


@contextlib.contextmanager
def unbulked_backward() -> Iterator[None]:
    """Backward passes push their operators one by one, so each array is freed after its last use."""
    if not can_unbulk():
        yield
        return
    size = c_int.from_address(_singleton("Imperative") + 24)
    before, size.value = size.value, 0
    try:
        yield
    finally:
        size.value = before
