"""The private state of Gluon's blocks and parameters."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from typing import Any, Callable, ContextManager, Hashable, Iterable, Iterator

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.gluon.block import _flatten, _regroup
from mxnet.ndarray import CachedOp, NDArray

from .invoking import infer_shapes, is_known
from .patching import patched


def walk(net: Block) -> list[Block]:
    blocks: dict[int, Block] = {}
    net.apply(lambda block: blocks.setdefault(id(block), block))
    return list(blocks.values())


def devices_of(param: Parameter) -> list[mx.Context]:
    return param._ctx_list if param._data is not None else param._deferred_init[1] if param._deferred_init else []


def devices_of_net(blocks: Iterable[Block]) -> list[mx.Context]:
    """Those of its first parameter."""
    return next((devices_of(param) for block in blocks for param in block.params.values()), [])


def is_deferred(param: Parameter) -> bool:
    return bool(param._deferred_init)


def arrays_on(param: Parameter, ctx: mx.Context) -> tuple[NDArray | None, NDArray | None]:
    """The parameter's value and gradient on a device, where it has them; sparse values too, which `data` refuses."""
    if param._data is None or ctx not in param._ctx_list:
        return None, None
    index = param._ctx_list.index(ctx)
    return param._data[index], None if param._grad is None else param._grad[index]


def weights_of(param: Parameter) -> list[NDArray]:
    return list(param._data or ())


def gradients_of(param: Parameter) -> list[NDArray]:
    return list(param._grad or ())


def allocates_statically(blocks: Iterable[Block]) -> bool:
    return any(isinstance(block, HybridBlock) and dict(block._flags).get("static_alloc") for block in blocks)


def drop_compiled(blocks: Iterable[Block]) -> None:
    """Frees what `static_alloc` holds. The traced graph stays, and the next call compiles it again."""
    for block in blocks:
        if getattr(block, "_cached_op", None) is not None:
            block._cached_op = None


def graph_identity(block: HybridBlock) -> Hashable:
    """The same until the block is hybridized anew, after which its Python may build another graph."""
    return id(block._cached_graph[1]) if block._cached_graph else object()


def owns(param: Parameter, array: NDArray) -> bool:
    return any(array is own for own in param._data or ())


def is_sparse(param: Parameter) -> bool:
    return bool(param._stype != "default")


def has_sparse_gradient(param: Parameter) -> bool:
    return bool(param._grad_stype != "default")


class _Rerouted:
    """A hybridized block with another function in place of its compiled graph."""

    def __init__(self, block: HybridBlock, function: Callable[..., Any]) -> None:
        self._block, self._cached_op, self._callback = block, function, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


class _Compiled:
    """A block's compiled graph as it is now. It holds no CachedOp, so that `drop_compiled` frees its buffers."""

    def __init__(self, block: HybridBlock) -> None:
        self._block, self._inputs, self._flags = block, block._cached_op_args, block._flags
        self._symbol = block._cached_graph[1]

    def __call__(self, *arrays: NDArray) -> Any:
        block = self._block
        is_current = bool(block._cached_graph) and block._cached_graph[1] is self._symbol
        if (compiled := block._cached_op if is_current else None) is None:
            data = [at for at, each in enumerate(self._inputs) if each[0]]
            params = [at for at, each in enumerate(self._inputs) if not each[0]]
            compiled = CachedOp(self._symbol, [("data_indices", data), ("param_indices", params), *self._flags])
            if is_current:
                block._cached_op = compiled
        if getattr(block, "_callback", None):
            compiled._register_op_hook(block._callback, block._monitor_all)
        return compiled(*arrays)


def call_rerouted(call: Callable[..., Any], block: HybridBlock, args: Any, function: Callable[..., Any]) -> Any:
    """`call` is `HybridBlock._call_cached_op`. `function` gets the compiled graph, its symbol, and its arrays."""
    if block._cached_op is None:
        block._build_cache(*args)
    return call(_Rerouted(block, functools.partial(function, _Compiled(block), block._cached_graph[1])), *args)


def call_uncompiled(block: HybridBlock, args: Any, function: Callable[[mx.sym.Symbol, list[NDArray]], Any]) -> Any:
    """Calls a hybridized block with `function(symbol, arrays)` in place of its graph, which is never compiled.

    Deferred parameters get their shapes here, since Gluon's own inference prints all shapes when they clash.
    """
    variables, symbol = block._get_graph(*args)
    arrays = (each for each in _flatten(args, "input")[0] if each is not None)
    given, params = {each.name: array for each, array in zip(variables, arrays)}, block.collect_params()
    names = symbol.list_inputs()
    if unknown := [name for name in names if name not in given and not is_known(params[name].shape)]:
        known = {name: (given[name] if name in given else params[name]).shape for name in {*names} - {*unknown}}
        of_arguments, _, of_states = infer_shapes(symbol, known)
        shapes = dict(zip(symbol.list_arguments() + symbol.list_auxiliary_states(), of_arguments + of_states))
        for name in unknown:
            params[name].shape = shapes[name]
    made = function(symbol, [given[name] if name in given else params[name].data() for name in names])
    return _regroup(made if isinstance(made, list) else [made], block._out_format)


def initialise_again_on(
    failure: type[Exception], tries: int, attempt: Callable[[], ContextManager[None]], finish: Any, param: Parameter
) -> None:
    """`finish` is `Parameter._finish_deferred_init`. Values once drawn are kept: a second draw is not the seed's.

    Horovod's hook broadcasts after `_init_impl`, whose last act is `_init_grad`. Every worker must do that just once,
    so a failure is made to show before it, and a later one is not retried.
    """
    recipe, copy_to_devices, make_gradients = param._deferred_init, param._init_impl, param._init_grad
    is_hooked, is_sent = _is_hooked(param), False

    def keep_drawn(data: NDArray, ctx: Any) -> None:
        nonlocal recipe
        data.wait_to_read()
        recipe = (*recipe[:3], data)
        copy_to_devices(data, ctx)

    def complete_before_hook() -> None:
        nonlocal is_sent
        make_gradients()
        if is_hooked:
            for array in (*param._data, *(param._grad or ())):
                array.wait_to_read()
            is_sent = True

    with patched(param, "_init_impl", lambda _: keep_drawn), patched(
        param, "_init_grad", lambda _: complete_before_hook
    ):
        for left in reversed(range(tries)):
            try:
                with attempt():
                    return finish(param)
            except failure:
                if is_sent:
                    raise
                param._data, param._grad, param._deferred_init = None, None, recipe
                if not left:
                    raise


def _is_hooked(param: Parameter) -> bool:
    return "_init_impl" in vars(param)


@contextlib.contextmanager
def without_initialisation_hooks(net: Block) -> Iterator[None]:
    """Horovod's would broadcast weights that are about to be dropped, and wait for all workers to do so."""

    def unhooked(param: Parameter) -> ContextManager[None]:
        return patched(param, "_init_impl", lambda _: functools.partial(type(param)._init_impl, param))

    with contextlib.ExitStack() as stack:
        for param in filter(_is_hooked, net.collect_params().values()):
            stack.enter_context(unhooked(param))
        yield


@contextlib.contextmanager
def restored(net: Block) -> Iterator[None]:
    """Restores the blocks' attributes, their parameters' shapes, and the host's random streams."""
    saved = {block: dict(vars(block)) for block in walk(net)}
    containers = [(v, v.copy()) for before in saved.values() for v in before.values() if type(v) in (list, dict, set)]
    params = [(param, param._var, param._shape) for param in net.collect_params().values()]
    streams = random.getstate(), np.random.get_state()
    try:
        with mx.name.NameManager():  # a fresh one: the names of later blocks and symbols count on from the user's
            yield
    finally:
        for container, contents in (*((vars(block), before) for block, before in saved.items()), *containers):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for param, variable, shape in params:
            param._var, param._shape = variable, shape
        random.setstate(streams[0])
        np.random.set_state(streams[1])


class Initialisation:
    """Remembers which deferred parameters are initialised, and which graphs traced, so that both can be undone."""

    def __init__(self, net: Block) -> None:
        self._shapes = {
            param: (param._shape, param._var) for param in net.collect_params().values() if is_deferred(param)
        }
        self._recipes: dict[Parameter, tuple[Any, ...]] = {}
        self._graphs: dict[Block, tuple[Any, Any]] = {}
        for block in walk(net):
            self._note_graph(block)

    def _note_graph(self, block: Block) -> None:
        if isinstance(block, HybridBlock):
            self._graphs.setdefault(block, (block._cached_graph, getattr(block, "_cached_op_args", None)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        def noting(note: Callable[[Any], Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
            def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
                def method(owner: Any, *args: Any) -> Any:
                    if threading.get_ident() == thread:
                        note(owner)
                    return original(owner, *args)

                return method

            return wrap

        def note_recipe(param: Parameter) -> None:
            if is_deferred(param):
                self._recipes.setdefault(param, param._deferred_init)

        with patched(Parameter, "_finish_deferred_init", noting(note_recipe)), patched(
            HybridBlock, "_get_graph", noting(self._note_graph)
        ):
            yield

    def undo(self) -> None:
        for param, recipe in self._recipes.items():
            param._data = param._grad = None
            param._deferred_init = recipe
        for param, (shape, symbol) in self._shapes.items():
            param._shape, param._var = shape, symbol
        self.untrace()
        self._recipes.clear()

    def untrace(self) -> None:
        for block, (graph, arguments) in self._graphs.items():
            block._cached_graph, block._cached_op = graph, None
            if arguments is not None:
                block._cached_op_args = arguments
