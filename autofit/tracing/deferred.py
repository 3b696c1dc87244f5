"""Arrays that know their shape, type and device, and may not have been computed.

To the script one is an NDArray, down to `type(x) == NDArray`, which MXNet itself relies on. Whatever is not overridden
here asks for `handle`, which computes it. Once nothing is left to defer, the object turns into a real array in place.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple, Protocol, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.ndarray.ndarray import _get_index_range

from ..graph.nodes import Operator, Shape, Spec
from ..graph.operators.own import ALIAS
from ..internals import graphs, invoking
from ..internals.arrays import context_of, unallocated
from ..internals.hooks import BackwardRequest
from ..internals.interrupts import interruptible
from .dispatching import Dispatcher
from .tape import Tape, Tensor

if TYPE_CHECKING:
    from mxnet.ndarray import NDArray as _Array
else:
    _Array = object  # an object can change its class only if the real one is the deferred one's sole array base

_set_class, _set_handle = object.__dict__["__class__"].__set__, NDArray.handle.__set__
_get_handle = NDArray.handle.__get__


class Cell:
    """What an array and its views share: the present version of their memory."""

    has_views = False

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, tensor.is_held = tensor, True

    def __del__(self) -> None:
        self.tensor.is_held = False


class View(NamedTuple):
    op: Operator
    shape: Shape
    recording: bool
    entry: Any = None


class Tracing(Protocol):
    """What a deferred array asks of its tracer."""

    tape: Tape
    dispatcher: Dispatcher

    def note(self, op: Operator, arrays: Sequence[NDArray], specs: Sequence[Spec], style: bool, /) -> list[NDArray]: ...

    def note_view(self, base: Tensor, view: View) -> Tensor: ...

    def view(self, array: NDArray, view: View, is_numpy_style: bool | None = None) -> NDArray: ...

    def graph_break(self, name: str, run: Callable[..., Any], arrays: Sequence[NDArray]) -> Any: ...

    def backward(self, request: BackwardRequest) -> None: ...

    def before_waiting(self) -> None: ...


class Alias:
    """One deferred array: a cell, and the views that lead from it."""

    def __init__(self, tracer: Tracing, cell: Cell, tensor: Tensor, path: tuple[View, ...] = ()) -> None:
        self.tracer, self.cell, self.path, self.spec = tracer, cell, path, tensor.spec
        self._tensor, self._root, tensor.is_named = tensor, cell.tensor, True

    def __del__(self) -> None:
        self._tensor.is_named = False
        self._tensor.release()

    @property
    def tensor(self) -> Tensor:
        """The present version. A view follows writes to its base; once it is a real view, it does so by itself."""
        if self.path and self._tensor.is_leaf:
            return self._tensor
        root = self.cell.tensor
        while root.successor is not None or (root.rewritten is not None and self.path):
            root.is_held, root = False, root.successor or self.tracer.tape.capture(root.array)
            self.cell.tensor, root.is_held = root, True
        if root is not self._root:
            self._tensor.is_named, tensor = False, root
            for view in self.path:
                tensor = self.tracer.note_view(tensor, view)
            self._tensor, self._root, tensor.is_named = tensor, root, True
        return self._tensor


_aliases: dict[int, Alias] = {}  # by the array's id, since an NDArray has no room for attributes


class _PassesForReal(type):
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real_class  # type: ignore[attr-defined]

    def __hash__(cls) -> int:
        return hash(cls.real_class)  # type: ignore[attr-defined]


def alias_of(array: Any) -> Alias | None:
    """None for a real array, which a deferred one becomes here if it can."""
    if not isinstance(type(array), _PassesForReal):
        return None
    (alias := _aliases[id(array)]).tracer.dispatcher.land()
    if not (tensor := alias.tensor).is_leaf:
        return alias
    if (root := alias.cell.tensor).source is None:
        alias.tracer.tape.results.note(tensor.array, root.spec)
    become_real(array, tensor.array)
    return None


def become_real(array: NDArray, like: NDArray) -> None:
    owner = graphs.twin(like)
    handle, owner.handle = owner.handle, None  # in this order, an interrupt leaves no handle with two owners
    _set_handle(array, handle)
    _set_class(array, type(array).real_class)
    _aliases.pop(id(array), None)


def as_variable(array: NDArray, mark: Callable[[NDArray], None]) -> None:
    """Makes the array real, and marks it. The calls that have read it keep their place in the graph."""
    alias = alias_of(array)
    source = alias.cell.tensor.source if alias is not None and _stands_for_a_real_array(alias) else None
    if source is not None:
        mark(source)
        return become_real(array, source)
    if alias is not None:
        become_real(array, alias.tracer.dispatcher.materialize(alias.tensor))
    return mark(array)


def become_deferred(array: NDArray, alias: Alias) -> NDArray:
    """Returns a real array in its place."""
    handle, _aliases[id(array)] = array.handle, alias
    _set_class(array, DeferredNumpy if isinstance(array, mx.np.ndarray) else Deferred)
    _set_handle(array, None)
    return NDArray(handle)


def deferred(alias: Alias, is_numpy_style: bool) -> NDArray:
    array = NDArray.__new__(DeferredNumpy if is_numpy_style else Deferred)
    array.writable = True
    _aliases[id(array)] = alias
    return array


def _or_real(method: Any) -> Any:
    """The method gets the array's alias. If the array has just become real, its own method runs instead."""

    @functools.wraps(method)
    def either(array: NDArray, *args: Any, **options: Any) -> Any:
        alias = alias_of(array)
        return (
            getattr(array, method.__name__)(*args, **options)
            if alias is None
            else method(array, alias, *args, **options)
        )

    return interruptible(either)


class _Deferring(_Array, metaclass=_PassesForReal):
    __slots__ = ()
    real_class = NDArray

    __class__ = property(lambda self: type(self).real_class)
    shape = property(lambda self: _aliases[id(self)].spec.shape)
    context = ctx = property(lambda self: context_of(_aliases[id(self)].spec.device))
    stype = "default"

    def __del__(self) -> None:
        _aliases.pop(id(self), None)

    @property
    def dtype(self) -> Any:
        dtype = _aliases[id(self)].spec.dtype
        return dtype if dtype.names or isinstance(self, mx.np.ndarray) else dtype.type

    @property
    @interruptible
    def handle(self) -> Any:
        if (alias := alias_of(self)) is not None:
            data = alias.tracer.dispatcher.materialize(alias.tensor)
            if alias_of(self) is not None:
                return data.handle
        return _get_handle(self)

    @property
    def grad(self) -> NDArray | None:
        alias = alias_of(self)
        if alias is None:
            return self.grad
        found = alias.cell.tensor.array.grad if _stands_for_a_real_array(alias) else None
        return found.as_np_ndarray() if found is not None and _is_numpy_style(self) else found

    @_or_real
    def asnumpy(self, alias: Alias) -> np.ndarray:
        return alias.tracer.dispatcher.read(alias.tensor)

    @_or_real
    def wait_to_read(self, alias: Alias) -> None:
        alias.tracer.before_waiting()

    @_or_real
    def detach(self, alias: Alias) -> NDArray:
        return alias.tracer.view(self, View(_DETACH, alias.spec.shape, False))

    @_or_real
    def attach_grad(self, alias: Alias, *args: Any, **options: Any) -> None:
        with mx.autograd.pause():
            as_variable(self, lambda real: real.attach_grad(*args, **options))

    @_or_real
    def backward(self, alias: Alias, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True) -> None:
        alias.tracer.backward(BackwardRequest([self], [out_grad], bool(retain_graph), bool(train_mode)))

    @_or_real
    def copyto(self, alias: Alias, other: Any) -> Any:
        if not isinstance(other, mx.Context):
            if other is self or not isinstance(other, self.real_class):
                return self.real_class.copyto(self, other)
            return invoking.copy_into(self, other)
        if other.device_type == "cpu_shared":
            return alias.tracer.graph_break("_copyto", lambda real: real.copyto(other), [self])
        spec = alias.spec._replace(device=str(other))
        return alias.tracer.note(_COPY if spec == alias.spec else _COPY_ACROSS, [self], [spec], _is_numpy_style(self))[
            0
        ]

    @_or_real
    def _slice(self, alias: Alias, start: int | None, stop: int | None) -> NDArray:
        start, stop, _ = _get_index_range(start, stop, self.shape[0])
        if not 0 <= start < stop <= self.shape[0]:
            return alias.tracer.graph_break("slice", lambda real: real._slice(start, stop), [self])
        return _sliced(self, alias, [slice(start, stop)])

    @_or_real
    def _at(self, alias: Alias, index: int) -> NDArray:
        if not -self.shape[0] <= index < self.shape[0]:
            raise IndexError(f"index {index} is out of bounds for axis 0 with size {self.shape[0]}")
        index, shape = int(index) % self.shape[0], self.shape[1:] or (() if mx.is_np_shape() else (1,))
        return _view_as(_sliced(self, alias, [slice(index, index + 1)]), shape)

    def _restyled(self, is_numpy_style: bool) -> NDArray:
        if (alias := alias_of(self)) is None or is_numpy_style == _is_numpy_style(self):
            return self if alias else self.as_np_ndarray() if is_numpy_style else self.as_nd_ndarray()
        return alias.tracer.view(self, View(SAME, alias.spec.shape, True), is_numpy_style)

    def as_np_ndarray(self) -> NDArray:
        return _Deferring._restyled(self, True)

    def as_nd_ndarray(self) -> NDArray:
        return _Deferring._restyled(self, False)


SAME, _DETACH, _COPY, _COPY_ACROSS = map(Operator, (ALIAS, "BlockGrad", "_copy", "_copyto"))


def _is_numpy_style(array: NDArray) -> bool:
    return isinstance(array, mx.np.ndarray)


def _stands_for_a_real_array(alias: Alias) -> bool:
    return alias.cell.tensor.source is not None and all(view.op is SAME for view in alias.path)


@functools.lru_cache(maxsize=1024)
def _reshape(shape: Shape, args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> tuple[Operator, Shape]:
    """MXNet's own method decides, on an array without memory: the operator would not check the size."""
    wanted, size = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args, math.prod(shape)
    known = math.prod(each for each in wanted if each != -1)
    if wanted and not options and all(each > 0 or each == -1 for each in wanted) and wanted.count(-1) <= 1:
        found = tuple(int(size // known if each == -1 else each) for each in wanted)
        if math.prod(found) == size:
            return Operator("Reshape", {"shape": found}), found
    with mx.autograd.pause():
        found = unallocated(Spec(shape, np.dtype("uint8"))).reshape(*args, **dict(options)).shape
    return Operator("Reshape", {"shape": found}), found


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _reshaped(array: NDArray, alias: Alias, *args: Any, **options: Any) -> NDArray:
    named = tuple((name, _hashable(value)) for name, value in options.items())
    op, shape = _reshape(alias.spec.shape, tuple(map(_hashable, args)), named)
    return alias.tracer.view(array, View(op, shape, mx.autograd.is_recording()))


def _cast(array: NDArray, alias: Alias, dtype: Any, copy: bool) -> NDArray:
    if not copy and np.dtype(dtype) == alias.spec.dtype:
        return array
    spec = alias.spec._replace(dtype=np.dtype(dtype))
    op = Operator("Cast", {"dtype": (spec.dtype.names or [spec.dtype.name])[0]})
    return alias.tracer.note(op, [array], [spec], _is_numpy_style(array))[0]


def _indexed(array: NDArray, alias: Alias, key: tuple[Any, ...], in_general: Callable[..., NDArray]) -> NDArray:
    """By numbers and slices. `in_general` is MXNet's own method, which copies with an operator."""
    shape = np.broadcast_to(False, array.shape)[key].shape or (() if _is_numpy_style(array) else (1,))
    given = zip((each for each in key if each is not None), array.shape)
    slices = [each if isinstance(each, slice) else slice(each % size, each % size + 1) for each, size in given]
    if not math.prod(shape):
        return alias.tracer.graph_break("slice", lambda real: real[key], [array])
    if not array._basic_indexing_slice_is_contiguous(tuple(slices), array.shape):
        return in_general(array, key)
    return _view_as(_sliced(array, alias, slices), shape)


def _view_as(array: NDArray, shape: Shape) -> NDArray:
    return array.reshape_view(shape) if _is_numpy_style(array) else array.reshape(shape)


class Deferred(_Deferring, NDArray):
    __slots__ = ()

    @_or_real
    def reshape(self, alias: Alias, *args: Any, **options: Any) -> NDArray:
        return _reshaped(self, alias, *args, **options)

    @_or_real
    def astype(self, alias: Alias, dtype: Any, copy: bool = True) -> NDArray:
        return _cast(self, alias, dtype, copy)

    @_or_real
    def _get_nd_basic_indexing(self, alias: Alias, key: tuple[Any, ...]) -> NDArray:
        return _indexed(self, alias, key, NDArray._get_nd_basic_indexing)


def _sliced(array: NDArray, alias: Alias, slices: list[slice]) -> NDArray:
    """A contiguous run, which is a view."""
    shape, bounds = list(alias.spec.shape), list(_bounds(slices, alias.spec.shape))
    shape[: len(bounds)] = [size if begin is None else end - begin for (begin, end), size in zip(bounds, shape)]
    if tuple(shape) == alias.spec.shape:
        return _view_as(array, tuple(shape))
    begins, ends = zip(*bounds)
    view = View(Operator("slice", {"begin": begins, "end": ends}), tuple(shape), mx.autograd.is_recording())
    return alias.tracer.view(array, view)


def _bounds(slices: list[slice], shape: Shape) -> Iterator[tuple[Any, Any]]:
    for each, size in zip(slices, shape):
        taken = range(*each.indices(size))
        yield (None, None) if len(taken) == size else (int(taken[0]), int(taken[0]) + len(taken))


class DeferredNumpy(_Deferring, mx.np.ndarray):
    __slots__ = ()
    real_class = mx.np.ndarray

    @_or_real
    def reshape_view(self, alias: Alias, *args: Any, **options: Any) -> NDArray:
        return _reshaped(self, alias, *args, **options)

    @_or_real
    def astype(
        self, alias: Alias, dtype: Any, order: Any = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
    ) -> NDArray:
        if order not in (None, "K", "C") or casting != "unsafe" or not subok:
            return mx.np.ndarray.astype(self, dtype, order, casting, subok, copy)  # which raises
        return _cast(self, alias, dtype, copy)

    @_or_real
    def _get_np_basic_indexing(self, alias: Alias, key: tuple[Any, ...]) -> NDArray:
        return _indexed(self, alias, key, mx.np.ndarray._get_np_basic_indexing)

    @_or_real
    def _get_np_boolean_indexing(self, alias: Alias, key: NDArray, *_: Any) -> NDArray:
        return alias.tracer.graph_break("_contrib_boolean_mask", lambda real, mask: real[mask], [self, key])
