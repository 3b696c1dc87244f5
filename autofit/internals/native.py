"""What MXNet's C++ can do and its Python cannot: free, forget or share workspaces, and restart the engine's threads.

A failed allocation leaves a workspace pointing at freed memory, and MKLDNN keeps memory on the engine's threads for
each shape that it has seen. Both are cured here through ctypes. On a build that fails a probe of `layouts.py`, as
1.6.0 does by hiding its C++ symbols, the functions that depend on it do nothing.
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
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, c_int, c_size_t, c_void_p
from typing import ClassVar, Iterator, NamedTuple

import mxnet as mx
from mxnet.base import _LIB, check_call

from ..graph.nodes import Operator
from . import layouts, storage
from .calling import invoke
from .interrupts import held, undoing
from .layouts import Context, Handle, Resource, Workspace, knows_storage_ids, singleton, virtual

GENERATOR_BYTES = 4_000_000  # mshadow::Random's buffer, one for each thread and device
_ANY_STORAGE = -1
_DO_NOTHING = ctypes.CDLL(None).getpid  # as a task for the engine
_COPYING_THREADS = 12
_GRAPH_ENTRY_OFFSET = layouts.GRAPH_ENTRY_OFFSET

knows_graph_nodes = layouts.knows_graph_nodes
can_unbulk = layouts.knows_bulk_size


class Workspaces:
    """The scratch buffers that operators use in turn. Each thread has its own set for each kind of device."""

    def __init__(self, ctx: mx.Context) -> None:
        with mx.autograd.pause():  # creates the set, where a failure is still an exception and no abort
            invoke(Operator("sum", {}), invoke(Operator("_zeros", {"shape": "(1,)", "ctx": str(ctx)}), []))
        self._on_gpu = ctx.device_type == "gpu"
        self._copies = self._find(ctx) if layouts.knows_workspaces() else []
        self._vector = None
        if self._copies and not self._on_gpu:
            space = c_size_t.from_address(singleton("ResourceManager") + layouts.CPU_SPACE_OFFSET).value
            self._vector = (c_size_t * 2).from_address(space + ctypes.sizeof(Context))  # its begin and end
            self.use_one(_is_sharing)

    @staticmethod
    def _find(ctx: mx.Context) -> list[Workspace]:
        manager = singleton("ResourceManager")
        request = CFUNCTYPE(Resource, c_void_p, Context, POINTER(c_int))(virtual(manager, layouts.MANAGER_REQUEST))
        found: dict[int, Workspace] = {}
        while True:
            resource = request(manager, Context(ctx.device_typeid, ctx.device_id), c_int(layouts.TEMP_SPACE))
            if resource.id in found:
                return list(found.values())
            found[resource.id] = resource.workspace.contents

    @property
    def copies(self) -> int:
        return max(1, len(self._copies))

    def use_one(self, only_one: bool) -> None:
        if self._vector is not None:
            self._vector[1] = self._vector[0] + (1 if only_one else self.copies) * ctypes.sizeof(Workspace)

    def nbytes(self) -> int:
        return sum(copy.on_device.size + (0 if self._on_gpu else copy.on_host.size) for copy in self._copies)

    def clear(self, free: bool) -> None:
        for copy in self._copies:
            for handle in (copy.on_device, copy.on_host):
                if free:
                    owner = singleton("Storage")
                    CFUNCTYPE(None, c_void_p, Handle)(virtual(owner, layouts.STORAGE_DIRECT_FREE))(owner, handle)
                handle.dptr, handle.size = None, 0


_this_thread = threading.local()
_all_workspaces: weakref.WeakSet[Workspaces] = weakref.WeakSet()
_resources: dict[int, tuple[threading.Thread, dict[str, Workspaces]]] = {}  # of other threads, by their manager
_inheriting = threading.RLock()
_is_sharing = False
_cards: set[mx.Context] = set()
os.register_at_fork(after_in_child=_cards.clear)  # a child cannot use its parent's CUDA
os.register_at_fork(after_in_child=_resources.clear)


def workspaces(ctx: mx.Context) -> Workspaces:
    """The calling thread's workspaces for a device. From now on they are released and forgotten with the others."""
    known = vars(_this_thread)
    key = str(ctx) if ctx.device_type == "gpu" else "cpu"
    if key not in known:
        known[key] = Workspaces(ctx)
        _all_workspaces.add(known[key])
        if threading.current_thread() is not threading.main_thread() and layouts.knows_thread_resources():
            _resources[singleton("ResourceManager")] = threading.current_thread(), known
        if ctx.device_type == "gpu":
            _cards.add(ctx)
    return known[key]


def inherit_resources() -> None:
    """Gives a new thread the workspaces and generators of one that has ended, which MXNet would keep for ever."""
    if not _resources:
        return
    with held(_inheriting):
        for address, (owner, its_workspaces) in list(_resources.items()):
            if not owner.is_alive() and not (own := layouts.own_resources()).value:
                own.value, known = address, vars(_this_thread)
                known.update(its_workspaces)
                _resources[address] = threading.current_thread(), known
                check_call(_LIB["MXRandomSeed"](0))  # as a new thread's are


def release_own_workspaces() -> None:
    """The calling thread's. The engine must be idle."""
    for each in vars(_this_thread).values():
        each.clear(free=True)


def is_sharing_workspace() -> bool:
    return _is_sharing


def share_one_workspace(is_sharing: bool) -> bool:
    """What MXNET_CPU_TEMP_COPY=1 would have done at the start. Returns whether this is a change.

    On a CPU operators take four workspaces in turn, so all four grow to the largest need: most of a convolution's peak.
    """
    global _is_sharing
    was_sharing, _is_sharing = _is_sharing, is_sharing
    for each in list(_all_workspaces):
        each.use_one(is_sharing)
    return was_sharing != is_sharing


def release_workspaces() -> None:
    """Frees all workspaces, which otherwise never shrink. The engine must be idle, and no allocation have failed."""
    if not are_others_in_mxnet():
        for each in list(_all_workspaces):
            each.clear(free=True)


def forget_workspaces() -> None:
    """Leaks all workspaces. After a failed allocation one may point at freed memory, and nothing tells which."""
    for each in list(_all_workspaces):
        each.clear(free=False)


def are_others_in_mxnet(tries: int = 20) -> bool:
    package = os.path.dirname(mx.__file__)
    for left in reversed(range(tries)):
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if not any(frame.f_code.co_filename.startswith(package) for frame in frames.values()):
            return False
        time.sleep(0.001 * bool(left))
    return True


def restart_engine() -> bool:
    """Replaces the engine's threads, as MXNet does at every fork. The engine must be idle, with no error pending.

    With the threads go MKLDNN's caches and its half-submitted work, and CUDA's last error.
    """
    if not layouts.knows_engine() or are_others_in_mxnet():
        return False  # an operator pushed during the restart would be lost
    engine = singleton("Engine")
    # One C-level chain that never gives up the interpreter's lock, so that no Python thread can push meanwhile.
    chain: Iterator[object] = map(
        operator.methodcaller("__call__"),
        [
            functools.partial(PYFUNCTYPE(None, c_void_p)(virtual(engine, place)), engine)
            for place in (layouts.ENGINE_STOP, layouts.ENGINE_START)
        ],
    )
    collections.deque(chain, maxlen=0)
    if _cards and hasattr(_LIB, "cudaGetLastError"):
        _LIB.cudaGetLastError()  # this thread has its own, and runs the kernels itself under NaiveEngine
    for ctx in list(_cards):
        _start_workers(ctx)
    return True


_thread_counts: set[str] = set()  # the variables that the engine has been restarted for


def _set_thread_count(variable: str, count: int) -> None:
    """From now on, unless the user has chosen the number. The engine must be idle, with no error pending.

    MXNet reads the variable again at each fork, so it stays set, but not in the script's `os.environ`.
    """
    if variable not in _thread_counts and variable not in os.environ:
        os.putenv(variable, str(count))
        _thread_counts.update([variable] * restart_engine())


def use_one_worker_for_each_card() -> None:
    """A worker frees a task's arrays after it has released the next task. With two, that one would find them there."""
    _set_thread_count("MXNET_GPU_WORKER_NTHREADS", 1)


def copy_both_ways_at_once() -> None:
    """A thread waits for its copy to end. MXNet's two are soon both held by copies that go the same way."""
    _set_thread_count("MXNET_GPU_COPY_NTHREADS", _COPYING_THREADS)


def _start_workers(ctx: mx.Context) -> None:
    """A card's threads start with its next operator, and abort the process if cuBLAS or cuDNN then finds no memory.

    So they take back what the old ones have just freed, before an array can. The task given to them needs no memory.
    """
    with contextlib.suppress(mx.MXNetError):  # no pool yet
        storage.empty_pool(ctx)
    where = Context(ctx.device_typeid, ctx.device_id)
    check_call(_LIB["MXEnginePushSync"](_DO_NOTHING, None, None, ctypes.byref(where), None, 0, None, 0, None, 0, None))


class GraphNode(NamedTuple):
    address: int
    output: int  # which of the node's outputs the array is
    holders: int


def graph_node(array: mx.nd.NDArray) -> GraphNode:
    """The array's node in a recorded graph. Zeros if it has none, and unless `knows_graph_nodes()`."""
    if not knows_graph_nodes():
        return GraphNode(0, 0, 0)
    node, control_block, output = (c_size_t * 3).from_address(array.handle.value + _GRAPH_ENTRY_OFFSET)
    holders = c_int.from_address(control_block + ctypes.sizeof(c_void_p)).value if node else 0
    return GraphNode(node, output & 0xFFFFFFFF, holders)


def storage_id(handle: int) -> int:
    """Equal for arrays that share memory, and different for other living arrays. On an unknown build, equal for all."""
    return c_size_t.from_address(handle).value if knows_storage_ids() else _ANY_STORAGE


def has_foreign_memory(array: mx.nd.NDArray) -> bool:
    """Whether it has come from numpy or DLPack without a copy."""
    if not layouts.knows_foreign_memory():
        return False
    return ctypes.c_bool.from_address(storage_id(array.handle.value) + layouts.variable_offset() + layouts.WORD).value


class _Unbulking:
    """The bulk size is the whole process's, so it comes back when the last thread is done."""

    lock = threading.RLock()
    threads: ClassVar[set[int]] = set()
    size_before: int | None = None


@contextlib.contextmanager
def unbulked_backward() -> Iterator[None]:
    """Backward passes push their operators one by one, so that each array is freed after its last use."""
    if not can_unbulk():
        yield
        return
    size = c_int.from_address(singleton("Imperative") + layouts.BULK_SIZE_OFFSET)

    def leave() -> None:
        with held(_Unbulking.lock):
            _Unbulking.threads.discard(threading.get_ident())
            if not _Unbulking.threads and _Unbulking.size_before is not None:
                size.value, _Unbulking.size_before = _Unbulking.size_before, None

    with undoing(leave):
        with held(_Unbulking.lock):
            _Unbulking.threads.add(threading.get_ident())
            if _Unbulking.size_before is None:
                _Unbulking.size_before, size.value = size.value, 0
        yield
