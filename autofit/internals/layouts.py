"""Where things lie in MXNet's C++ objects, and probes of whether this build agrees.

The layouts mirror `include/mxnet/{engine,resource,storage,ndarray,imperative}.h` and `src/resource.cc` of 1.9.1, the
last release, on x86-64. Nothing is written, and no virtual function called, before its probe has passed. A probe runs
once, reads only through `peek`, runs no operator, and takes fresh pointers to MXNet's functions, which no patch wraps.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_size_t, c_void_p, sizeof
from typing import Any, Callable, Iterator

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

WORD = sizeof(c_void_p)
GRAPH_ENTRY_OFFSET = 88  # of NDArray::entry_: a shared_ptr to the node, then the output's index
_NODE_ATTRIBUTES_BYTES = 120  # nnvm::NodeAttrs
CPU_SPACE_OFFSET = 72  # of ResourceManagerImpl::cpu_space_, which points to a context and two vectors
GPU_MUTEX_OFFSET = 48  # in Storage, after the virtual table and the CPU's mutex
BULK_SIZE_OFFSET = 24  # of Imperative::backward_bulk_size_, just after variable_count_
_CPU_MANAGER_OFFSET = 456  # of StorageImpl::storage_managers_[kCPU].head_[0], beyond both mutexes
_GPU_MANAGER_OFFSET, _MOST_GPUS = _CPU_MANAGER_OFFSET + 328, 16  # the next LazyAllocArray, and the length of its head_
_OPERATOR_INDEX_OFFSET, _ATTRIBUTE_BYTES = 152, 40  # of nnvm::Op::index_; a std::function with its priority
ENGINE_STOP, ENGINE_START, MANAGER_REQUEST, STORAGE_DIRECT_FREE = 1, 2, 0, 3  # places in the virtual tables
TEMP_SPACE = 1  # ResourceRequest::kTempSpace
_CPU, GPU, CPU_PINNED = 1, 2, 3  # Context::DeviceType


class Context(ctypes.Structure):
    _fields_ = (("dev_type", c_int), ("dev_id", c_int32))


class Handle(ctypes.Structure):
    _fields_ = (("dptr", c_void_p), ("size", c_size_t), ("ctx", Context), ("shared_pid", c_int), ("shared_id", c_int))


class Workspace(ctypes.Structure):
    _fields_ = (("ctx", Context), ("on_device", Handle), ("on_host", Handle))


class Resource(ctypes.Structure):
    _fields_ = (("request", c_int), ("var", c_void_p), ("id", c_int32), ("workspace", POINTER(Workspace)))


class _Symbol(ctypes.Structure):  # Dl_info
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("address", c_void_p))


def singleton(name: str) -> int:
    getter = _LIB[f"_ZN5mxnet{len(name)}{name}3GetEv"]
    getter.restype = c_void_p
    return int(getter())


def peek(address: int, kind: Any = c_size_t) -> Any:
    """A copy of what lies at the address. The kernel makes it, so a wild address gives OSError and no crash."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)  # a pipe may be as small as a page
        os.write(writer, (ctypes.c_char * sizeof(kind)).from_address(address))
        return kind.from_buffer_copy(os.read(reader, sizeof(kind)))
    finally:
        os.close(reader)
        os.close(writer)


def virtual(instance: int, place: int) -> int:
    return int(ctypes.cast(instance, POINTER(POINTER(c_void_p)))[0][place])


def _name_at(address: int) -> str:
    symbol = _Symbol()
    ctypes.CDLL(None).dladdr(c_void_p(address), byref(symbol))
    return (symbol.name or b"").decode()


def _is_virtual(instance: int, place: int, mangled_ending: str) -> bool:
    return _name_at(peek(peek(instance).value + place * WORD).value).endswith(mangled_ending)


def _probe(test: Callable[[], bool]) -> Callable[[], bool]:
    @functools.lru_cache(maxsize=None)
    @functools.wraps(test)
    def passes() -> bool:
        try:
            return sys.platform == "linux" and test()
        except (AttributeError, OSError, ValueError, mx.MXNetError):  # a hidden symbol, a wild address, another API
            return False

    return passes


def _has_known_behaviour() -> bool:
    """No probe shows what a function does, or how a struct is passed to it."""
    return platform.machine() == "x86_64" and mx.__version__.startswith(("1.7.", "1.8.", "1.9."))


@contextlib.contextmanager
def _scratch() -> Iterator[Callable[..., int]]:
    """Gives `make(function, *arguments)`, which returns the handle of a new array that lives until the end."""
    with contextlib.ExitStack() as stack:

        def make(function: str, *arguments: Any) -> int:
            handle = c_void_p()
            check_call(_LIB[function](*arguments, byref(handle)))
            stack.callback(_LIB["MXNDArrayFree"], handle)
            return handle.value or 0

        was_recording = c_int()
        check_call(_LIB["MXAutogradSetIsRecording"](0, byref(was_recording)))
        stack.callback(_LIB["MXAutogradSetIsRecording"], was_recording, byref(c_int()))
        yield make


def _new(make: Callable[..., int], is_delayed: bool = True) -> int:
    return make("MXNDArrayCreateEx", (ctypes.c_uint * 1)(2), 1, _CPU, 0, is_delayed, 0)


def _attach_grad(array: int, gradient: int) -> None:
    check_call(_LIB["MXAutogradMarkVariables"](1, byref(c_void_p(array)), byref(c_int(1)), byref(c_void_p(gradient))))


@_probe
def knows_storage_ids() -> bool:
    with _scratch() as make:
        base, other = _new(make), _new(make)
        aliases = make("MXNDArrayDetach", c_void_p(base)), make("MXNDArraySlice", c_void_p(base), 1, 2)
        return {peek(each).value for each in aliases} == {peek(base).value} != {peek(other).value}


@_probe
def knows_graph_nodes() -> bool:
    def entry(handle: int) -> tuple[int, int, int]:
        node, control_block, output = peek(handle + GRAPH_ENTRY_OFFSET, c_size_t * 3)
        return node, output & 0xFFFFFFFF, peek(control_block + WORD, c_int).value if node else 0

    with _scratch() as make:
        array = _new(make)
        before = entry(array)
        _attach_grad(array, _new(make))
        node, output, holders = entry(array)
        twin = make("MXShallowCopyNDArray", c_void_p(array))
        return before == (0, 0, 0) and (output, holders) == (0, 1) and entry(twin) == (node, 0, 2)


@_probe
def knows_bulk_size() -> bool:
    address = singleton("Imperative") + BULK_SIZE_OFFSET
    variables = peek(address - WORD).value
    with _scratch() as make:
        _attach_grad(_new(make), _new(make))
    setting = os.environ.get("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_BWD")
    setting = setting or os.environ.get("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN")
    is_off = os.environ.get("MXNET_EXEC_BULK_EXEC_TRAIN") in ("0", "false")
    sizes = {15, 0 if is_off else int(setting or 15)}
    return _has_known_behaviour() and peek(address - WORD).value > variables and peek(address, c_int).value in sizes


@_probe
def knows_engine() -> bool:
    engine = singleton("Engine")
    return (
        _has_known_behaviour()
        and _is_virtual(engine, ENGINE_STOP, "4StopEv")
        and _is_virtual(engine, ENGINE_START, "5StartEv")
    )


@_probe
def knows_workspaces() -> bool:
    manager = singleton("ResourceManager")
    if not (
        _has_known_behaviour()
        and _is_virtual(manager, MANAGER_REQUEST, "7RequestENS_7ContextERKNS_15ResourceRequestE")
        and _is_virtual(singleton("Storage"), STORAGE_DIRECT_FREE, "10DirectFreeENS_7Storage6HandleE")
    ):
        return False
    vectors = peek(manager + CPU_SPACE_OFFSET).value + sizeof(Context)
    spaces, _, spaces_limit, resources, resources_end = peek(vectors, c_size_t * 5)
    count, rest = divmod(resources_end - resources, sizeof(Resource))
    if count < 1 or rest or spaces_limit - spaces != count * sizeof(Workspace):
        return False
    last, last_space = peek(resources_end - sizeof(Resource), Resource), spaces_limit - sizeof(Workspace)
    found = last.request, last.id, ctypes.cast(last.workspace, c_void_p).value, peek(last_space, Context).dev_type
    return found == (TEMP_SPACE, count - 1, last_space, _CPU)


@_probe
def knows_pool_lock() -> bool:
    storage = singleton("Storage")
    with _scratch() as make:
        _new(make, is_delayed=False)  # the first allocation creates the CPU's manager
    # Pools of another kind may take the lock themselves when they are emptied, and would wait for us for ever.
    has_known_pools = hasattr(_LIB, "_ZN5mxnet7storage23GPUPooledStorageManager10ReleaseAllEv")
    return (
        _has_known_behaviour()
        and (has_known_pools or not mx.runtime.Features().is_enabled("CUDA"))
        and "CPUDeviceStorage" in _name_at(peek(peek(storage + _CPU_MANAGER_OFFSET).value).value)
    )


class _Text(ctypes.Structure):
    """What a `std::string` of the wheels' ABI points into."""

    _fields_ = (("length", c_size_t), ("capacity", c_size_t), ("sharers", c_size_t), ("letters", ctypes.c_char * 32))


def priority_address(operator: str, function: str) -> int:
    """Of an `int` in nnvm's registry. While that is 0, the operator is taken to lack this function."""
    attributes, key, handle = _LIB["_ZN4nnvm2Op10GetAttrMapERKSs"], function.encode(), c_void_p()
    attributes.restype, text = c_size_t, _Text(len(key), len(key), 0, key)
    table = peek(attributes(byref(c_void_p(ctypes.addressof(text) + _Text.letters.offset))) + WORD).value
    _, first, end = peek(table, c_size_t * 3)
    check_call(_LIB["NNGetOpHandle"](operator.encode(), byref(handle)))
    entry = first + peek((handle.value or 0) + _OPERATOR_INDEX_OFFSET, c_int).value * _ATTRIBUTE_BYTES
    if not first <= entry < end or (end - first) % _ATTRIBUTE_BYTES:
        raise ValueError(operator)
    return int(entry + _ATTRIBUTE_BYTES - WORD)


@_probe
def knows_registry() -> bool:
    priorities = {"relu": 10, "Convolution": 0, "_backward_LeakyReLU": 10, "FullyConnected": 0}
    return _has_known_behaviour() and all(
        peek(priority_address(name, "FInplaceOption"), c_int).value == priority for name, priority in priorities.items()
    )


@functools.lru_cache(maxsize=None)
def variable_offset() -> int:
    """Of NDArray::Chunk::var, which follows a storage handle, a vector and, in some builds, MKLDNN's memory."""
    return 72 if mx.runtime.Features().is_enabled("MKLDNN") else 56


@_probe
def knows_foreign_memory() -> bool:
    """`Chunk::static_data` follows `var`."""
    foreign = mx.nd.from_numpy(np.zeros(1, np.float32))
    with _scratch() as make:
        handles = _new(make), _new(make, is_delayed=False), foreign.handle.value
        flags = [peek(peek(each).value + variable_offset() + WORD, ctypes.c_uint8).value for each in handles]
    return knows_storage_ids() and flags == [0, 0, 1]


@_probe
def knows_chunks() -> bool:
    """A chunk begins with its storage's handle, and `delay_alloc` follows `static_data`."""
    with _scratch() as make:
        chunks = [peek(_new(make, is_delayed)).value for is_delayed in (True, False)]
        handles = [peek(chunk, Handle) for chunk in chunks]
        found = [(bool(each.dptr), each.size, each.ctx.dev_type) for each in handles]
        flags = [peek(chunk + variable_offset() + WORD + 1, ctypes.c_uint8).value for chunk in chunks]
    is_known = knows_foreign_memory() and knows_storage_counts() and knows_engine() and knows_graph_nodes()
    is_known = is_known and _knows_nodes()
    return is_known and found == [(False, 8, _CPU), (True, 8, _CPU)] and flags == [1, 0]


class Node(ctypes.Structure):
    """Of a recorded graph. Its `Imperative::AGInfo` begins with its device, and then its grad_req."""

    _fields_ = (
        ("attributes", ctypes.c_char * _NODE_ATTRIBUTES_BYTES),
        ("first_input", POINTER(c_size_t)),
        ("other_links", c_size_t * 5),
        ("info_type", c_size_t),
        ("info", c_size_t),
    )


def _knows_nodes() -> bool:
    with _scratch() as make:
        _attach_grad(array := _new(make), _new(make))
        node = peek(peek(array + GRAPH_ENTRY_OFFSET).value, Node)
        is_unlinked = not node.first_input and not any(node.other_links)
        return is_unlinked and bool(node.info_type) and list(peek(node.info, c_int * 3)) == [_CPU, 0, 1]


@_probe
def knows_storage_counts() -> bool:
    """The control block of `NDArray::ptr_` has a virtual table, the number of owners, and that of weak references."""

    def counts(handle: int) -> list[int]:
        return list(peek(peek(handle + WORD).value + WORD, c_int * 2))

    with _scratch() as make:
        alone = counts(array := _new(make))
        make("MXNDArrayDetach", c_void_p(array))
        return _has_known_behaviour() and knows_storage_ids() and (alone, counts(array)) == ([1, 1], [2, 1])


def own_resources() -> c_void_p:
    """The calling thread's pointer to its `ResourceManager`, which is null until an operator asks for a resource."""
    return c_void_p.in_dll(_LIB, "_ZZN4dmlc16ThreadLocalStoreIN5mxnet8resource19ResourceManagerImplEE3GetEvE3ptr")


@_probe
def knows_thread_resources() -> bool:
    return _has_known_behaviour() and singleton("ResourceManager") == own_resources().value


def gpu_storage_manager(number: int) -> tuple[int, str]:
    """The address of a card's, and the mangled name of one of its methods. The name is empty if it is not known."""
    with contextlib.suppress(OSError):
        if knows_pool_lock() and number < _MOST_GPUS:
            address = peek(singleton("Storage") + _GPU_MANAGER_OFFSET + 2 * WORD * number).value
            return address, _name_at(peek(peek(address).value).value)
    return 0, ""


def missing() -> list[str]:
    """What autofit goes without on this build, in the user's terms."""
    abilities = {
        knows_workspaces: "freeing workspaces, and repairing them after a failed allocation",
        knows_engine: "restarting the engine after a failed allocation, and freeing MKLDNN's caches",
        knows_pool_lock: "locking a GPU's memory pool while it is emptied, and holding its idle blocks to memory_limit",
        knows_bulk_size: "freeing arrays early in a backward pass",
        knows_registry: "mending PReLU's gradient in a compiled graph, whose operators then run one by one",
        knows_storage_ids: "telling which arrays share memory",
        knows_thread_resources: "handing the workspaces and generators of a thread that has ended to the next",
        knows_foreign_memory: "telling which arrays other libraries can write to",
        knows_storage_counts: "counting the results that the script keeps",
        knows_chunks: "keeping weights, gradients and optimizer state off a card",
        knows_graph_nodes: "telling which arrays are in a recorded graph",
    }
    return [ability for is_known, ability in abilities.items() if not is_known()]
