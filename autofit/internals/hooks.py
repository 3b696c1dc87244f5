"""Where autofit steps into a script: at calls of blocks, at operators, at backward, and wherever an array is written.

Much is caught at the C function, which every route reaches, however it was imported.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import inspect
import sys
import threading
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, NamedTuple, Protocol, Sequence

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.gluon import Block, HybridBlock, Parameter, Trainer
from mxnet.ndarray import NDArray, register
from mxnet.ndarray._internal import CachedOp

from . import graphs
from .arrays import allocated, spec_of
from .interrupts import interruptible
from .native import storage_id
from .patching import patched

Original = Callable[..., Any]

_COMPILED = "_call_cached_op"
_HOROVOD = "horovod.mxnet.mpi_ops"
_GRAD_REQS = {0: "null", 1: "write", 3: "add"}
_wait_for_all, _wait_to_read = _LIB.MXNDArrayWaitAll, _LIB.MXNDArrayWaitToRead
_excused: collections.deque[NDArray] = collections.deque(maxlen=256)
# For each C function that writes to arrays, the argument that is one of them or a list of them. None: it is not told.
_WRITERS = {
    "MXNDArraySyncCopyFromCPU": 0,
    "MXNDArraySyncCopyFromNDArray": 0,
    **{f"MXKVStorePull{kind}{ex}": 3 for kind in ("", "WithSparse", "RowSparse") for ex in ("", "Ex")},
    **{f"MXKVStore{kind}{ex}": 6 for kind in ("PushPull", "Broadcast") for ex in ("", "Ex")},
    "MXRtcCudaKernelCall": None,
    "MXDataIterNext": None,
    "MXDataIterBeforeFirst": None,
    "MXExecutorForward": None,
    "MXExecutorBackwardEx": None,
}


_WAITERS = [f"MXNDArray{name}" for name in ("WaitToRead", "WaitToWrite", "SyncCopyToCPU", "SyncCopyFromCPU", "Save")]
_READERS = (
    "MXInvokeCachedOpEx",
    *(f"MXNDArray{name}" for name in ("SyncCopyToCPU", "Save", "SaveRawBytes", "GetData", "ToDLPack")),
    *(f"MXNDArray{name}GradState" for name in ("Get", "Set")),
    *(f"MXKVStore{name}{ex}" for name in ("Push", "PushPull") for ex in ("", "Ex")),
)


class _Heads(list):
    """Arrays on their way to the C function, whose handles have not been asked for."""


class BackwardRequest(NamedTuple):
    """A call of `backward` or `autograd.grad`."""

    heads: Sequence[NDArray]
    head_grads: Sequence[NDArray | None]
    retain: bool
    train_mode: bool
    create_graph: bool = False
    variables: Sequence[NDArray] = ()
    rest: tuple[Any, ...] = ()  # the C function's further arguments

    def run(self, heads: Sequence[NDArray], head_grads: Sequence[NDArray | None]) -> None:
        """As asked, from these heads."""
        if not self.rest:
            return graphs.backward(heads, head_grads, self.retain, self.train_mode)
        return check_call(
            graphs._mxnet_backward(len(heads), graphs.handles(heads), graphs.handles(head_grads), *self.rest)
        )


def _request(count: int, heads: Any, head_grads: Any, *rest: Any) -> BackwardRequest:
    if not isinstance(heads, _Heads):
        heads = [graphs.from_handle(handle) for handle in heads]
        head_grads = [graphs.from_handle(handle) if handle else None for handle in head_grads or [None] * count]
    retain, create_graph, train_mode = (bool(flag.value) for flag in rest[2:5])
    variables = [graphs.from_handle(handle) for handle in rest[1]] if rest[0] else []
    return BackwardRequest(heads, head_grads, retain, train_mode, create_graph, variables, rest)


def _parse_head(heads: Any, head_grads: Any) -> tuple[_Heads, list[Any]]:
    heads, head_grads = ([each] if isinstance(each, NDArray) else each for each in (heads, head_grads))
    assert head_grads is None or len(heads) == len(head_grads), "heads and head_grads must be lists of the same length"
    return _Heads(heads), list(head_grads or [None] * len(heads))


class Listener(Protocol):
    """Each method that takes `original` stands in for it."""

    def call_block(self, original: Original, block: Block, *args: Any) -> Any: ...

    def call_hybridized(self, original: Original, block: HybridBlock, *args: Any) -> Any: ...

    def call_compiled(self, original: Original, compiled: Any, *arrays: NDArray, **options: Any) -> Any: ...

    def call_function(self, original: Original, function: Any, *arrays: NDArray) -> Any: ...

    def invoke(
        self, original: Original, handle: int, arrays: Any, keys: Any, values: Any, out: Any, *flags: bool
    ) -> Any: ...

    def initialise(self, original: Original, param: Parameter) -> None: ...

    def mark_variables(self, original: Original, variables: Any, gradients: Any, grad_reqs: Any = "write") -> None: ...

    def note_owner(self, array: NDArray, param: Parameter) -> None: ...

    def backward(self, request: BackwardRequest) -> None: ...

    def before_write(self, handles: Iterable[int] | None) -> None: ...

    def before_seed(self) -> None: ...

    def before_export(self, handle: int) -> None: ...

    def before_marking(self, grad_reqs: Mapping[int, str]) -> None:
        """By the handles of the gradients."""

    def before_waiting(self) -> None: ...


def through(method: Callable[..., Any]) -> Callable[[Original], Original]:
    def wrap(original: Original) -> Original:
        return functools.wraps(original)(interruptible(method, original))

    return wrap


def _after(action: Callable[..., None]) -> Callable[[Original], Original]:
    def wrap(original: Original) -> Original:
        def replacement(*args: Any) -> Any:
            action(*args)
            return original(*args)

        return interruptible(replacement)

    return wrap


def _holders(base: type, name: str) -> list[type]:
    """The class, and each subclass that holds a wrapped copy of its method, as `mx.util.use_np` leaves one."""
    kinds, method = [base], inspect.unwrap(getattr(base, name))
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [kind for kind in dict.fromkeys(kinds) if name in vars(kind) and inspect.unwrap(vars(kind)[name]) is method]


def _handles_in(argument: Any) -> Iterable[int]:
    """A C function's argument: one handle, a reference to one, or an array of them."""
    handles = getattr(argument, "_obj", argument)
    return [handles.value or 0] if isinstance(handles, ctypes.c_void_p) else handles


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    def data(original: Original, param: Parameter, *args: Any, **options: Any) -> NDArray:
        array = original(param, *args, **options)
        listener.note_owner(array, param)
        return array

    def backward(*arguments: Any) -> int:
        listener.backward(_request(*arguments))
        return 0

    def marking(count: int, variables: Any, requests: Any, gradients: Any) -> None:
        given = (
            ctypes.cast(requests, ctypes.POINTER(ctypes.c_uint)),
            ctypes.cast(gradients, ctypes.POINTER(ctypes.c_void_p)),
        )
        listener.before_marking({given[1][at]: _GRAD_REQS[given[0][at]] for at in range(count)})

    def writing(position: int | None, *arguments: Any) -> None:
        listener.before_write(None if position is None else _handles_in(arguments[position]))

    patches = [
        *((kind, "__call__", through(listener.call_block)) for kind in _holders(Block, "__call__")),
        *((kind, _COMPILED, through(listener.call_hybridized)) for kind in _holders(HybridBlock, _COMPILED)),
        (CachedOp, "__call__", through(listener.call_compiled)),
        (mx.autograd.Function, "__call__", through(listener.call_function)),
        (register, "_imperative_invoke", through(listener.invoke)),
        (Parameter, "_finish_deferred_init", through(listener.initialise)),
        (Parameter, "data", through(data)),
        (Parameter, "row_sparse_data", through(data)),
        (mx.autograd, "mark_variables", through(listener.mark_variables)),
        (mx.autograd, "_parse_head", lambda _: _parse_head),
        (_LIB, "MXAutogradBackwardEx", lambda _: interruptible(backward)),
        (_LIB, "MXAutogradMarkVariables", _after(marking)),
        (_LIB, "MXNDArrayWaitAll", _after(listener.before_waiting)),
        (_LIB, "MXNDArrayToDLPack", _after(lambda array, _: listener.before_export(array.value))),
        *((_LIB, name, _after(lambda *_: listener.before_seed())) for name in ("MXRandomSeed", "MXRandomSeedContext")),
        *((_LIB, name, _after(functools.partial(writing, at))) for name, at in _WRITERS.items() if hasattr(_LIB, name)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patched(*patch))
        yield


@contextlib.contextmanager
def diverting(listener: Any) -> Iterator[None]:
    """Hands this thread's calls to a listener that stands in for all arrays' memory. Other threads' calls pass."""
    thread = threading.get_ident()

    def divert(method: Original, original: Original, *args: Any, **options: Any) -> Any:
        return method(original, *args, **options) if threading.get_ident() == thread else original(*args, **options)

    patches = [
        *((kind, "__call__", listener.call_block) for kind in _holders(Block, "__call__")),
        *((kind, _COMPILED, listener.call_hybridized) for kind in _holders(HybridBlock, _COMPILED)),
        (register, "_imperative_invoke", listener.invoke),
        (Parameter, "_finish_deferred_init", listener.initialise),
        *((Parameter, name, listener.data) for name in ("data", "row_sparse_data")),
        *((kind, "__setitem__", listener.set_item) for kind in (NDArray, mx.np.ndarray)),
        *((kind, "__repr__", listener.describe) for kind in (NDArray, mx.np.ndarray)),
        (mx.np.ndarray, "__str__", listener.describe),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, method in patches:
            stack.enter_context(patched(owner, name, through(functools.partial(divert, method))))
        yield


def is_horovod_loaded() -> bool:
    return _HOROVOD in sys.modules


@contextlib.contextmanager
def before_horovod_writes(action: Callable[[Iterable[int]], None]) -> Iterator[None]:
    """Its collectives take handles. The second argument has the outputs."""

    def writing(_: Any, outputs: Any, *rest: Any) -> None:
        action(_handles_in(outputs))

    library = sys.modules[_HOROVOD].MPI_MXNET_LIB_CTYPES
    with contextlib.ExitStack() as stack:
        for name in ("allreduce", "broadcast"):
            stack.enter_context(patched(library, f"horovod_mxnet_{name}_async", _after(writing)))
        yield


@contextlib.contextmanager
def horovod_on_the_host(is_wanted: Callable[[NDArray], bool], on_host: Callable[[NDArray], NDArray]) -> Iterator[None]:
    """Horovod refuses workers whose arrays lie on different kinds of device. So the wanted ones go by the host."""

    def through_the_host(original: Original, inputs: Any, outputs: Any, *rest: Any) -> Any:
        given, targets = ([graphs.from_handle(each) for each in _handles_in(group)] for group in (inputs, outputs))
        if not any(map(is_wanted, given)):
            return original(inputs, outputs, *rest)
        sources = list(map(on_host, given))
        is_in_place = list(_handles_in(inputs)) == list(_handles_in(outputs))
        results = sources if is_in_place else list(map(on_host, targets))
        as_given = (
            each[0].handle if isinstance(inputs, ctypes.c_void_p) else graphs.handles(each)
            for each in (sources, results)
        )
        failure = original(*as_given, *rest)
        for result, target in zip(results, targets):
            if storage_id(result.handle.value) != storage_id(target.handle.value):
                result.copyto(target)
        return failure

    library = sys.modules[_HOROVOD].MPI_MXNET_LIB_CTYPES
    with contextlib.ExitStack() as stack:
        for name in ("allreduce", "broadcast"):
            stack.enter_context(patched(library, f"horovod_mxnet_{name}_async", through(through_the_host)))
        yield


@contextlib.contextmanager
def before_using_arrays(action: Callable[[Iterable[str] | None], None]) -> Iterator[None]:
    """Calls `action` before anything can depend on a real array's contents, with the devices where they are known."""

    def invoking(handle: int, arrays: Any, keys: Any, values: Any, out: Any, *flags: bool) -> None:
        used = (*arrays, *([out] if isinstance(out, NDArray) else out or ()))
        action([str(each.ctx) for each in used if isinstance(each, NDArray)])

    def asking(original: Original, param: Parameter, *args: Any, **options: Any) -> Any:
        action(None)
        return original(param, *args, **options)

    patches = [
        (register, "_imperative_invoke", _after(invoking)),
        *((Parameter, name, through(asking)) for name in ("grad", "list_grad", "zero_grad", "_init_grad")),
        *((_LIB, name, _after(lambda *_: action(None))) for name in {*_READERS, *_WRITERS} if hasattr(_LIB, name)),
        *((_LIB, name, _after(lambda *_: action(()))) for name in set(_WAITERS).difference(_READERS, _WRITERS)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patched(*patch))
        yield


@contextlib.contextmanager
def before_waiting_for_an_array(action: Callable[[], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _WAITERS:
            stack.enter_context(patched(_LIB, name, _after(lambda *_: action())))
        yield


@contextlib.contextmanager
def before_leaving_operators(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` before anything but an imperative operator can read or write an array, or wait for one."""
    names = [name for name in {*_WAITERS, *_READERS, *_WRITERS, "MXNDArrayWaitAll"} if "GradState" not in name]
    with contextlib.ExitStack() as stack:
        for name in filter(functools.partial(hasattr, _LIB), names):
            stack.enter_context(patched(_LIB, name, _after(lambda *_: action())))
        if is_horovod_loaded():
            stack.enter_context(before_horovod_writes(lambda _: action()))
        yield


@contextlib.contextmanager
def translating_errors(translate: Callable[[Exception], Exception]) -> Iterator[None]:
    """Raises `translate(error)` wherever MXNet would raise `error`."""
    if not hasattr(mx.base, "get_last_ffi_error"):  # 1.6
        yield
        return
    with patched(mx.base, "get_last_ffi_error", lambda original: lambda: translate(original())):
        yield


def noting_trainers(note: Callable[[Trainer], None]) -> ContextManager[None]:
    """Calls `note` with each new `gluon.Trainer`."""

    def create(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        note(trainer)

    return patched(Trainer, "__init__", through(create))


def noting_modules(note: Callable[[], None]) -> ContextManager[None]:
    """Calls `note` whenever a program of the Module API binds its graph."""

    def bind(original: Original, *args: Any, **kwargs: Any) -> None:
        note()
        original(*args, **kwargs)

    return patched(mx.module.Module, "bind", through(bind))


def excuse(arrays: Iterable[NDArray]) -> None:
    """Nobody will read these, so the next `wait_for_all` does not report a passing failure to make them."""
    _excused.extend(arrays)


def wait_for_all() -> None:
    """`nd.waitall`, past autofit's patch."""
    with contextlib.suppress(IndexError):
        while True:
            array = _excused.popleft()
            if _wait_to_read(array.handle):  # which clears that array's error alone
                allocated(spec_of(array))  # raises if memory stays so short, where MKLDNN would crash next
    check_call(_wait_for_all())


def drain() -> None:
    """Waits for the engine, and drops the error that it may hold."""
    _wait_for_all()
