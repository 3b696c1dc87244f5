"""One half-precision copy of each weight under AMP, where MXNet makes and keeps one for every use.

A weight's first use casts it. Later uses get a view of that copy, recorded as a view of the weight itself: nothing is
computed or stored, and backward widens each use's gradient on its own, so the sum is made in float32 as before. Only
values are cached, never a graph, and the engine's count of writes to the weight tells whether they still hold.

A hybridized graph is compiled with an input in place of a weight's cast, so each call of it is one use. Inside one
graph MXNet itself merges equal casts, and sums their gradients in half precision; that stays as it is.

Not shared: casts of something computed from weights, as the fused RNN's joined parameters are, and casts in the body
of `foreach`, `while_loop` or `cond`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import json
import threading
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.contrib.amp import amp
from mxnet.gluon import HybridBlock, Parameter
from mxnet.ndarray import NDArray, register
from mxnet.symbol import Symbol

from .blocks import drop_compiled
from .graphs import symbol_json, twin
from .layouts import variable_offset
from .native import _GRAPH_ENTRY_OFFSET, graph_node, knows_graph_nodes
from .patching import patched

_HALF_TYPES = {"float16": np.dtype(np.float16), "bfloat16": np.dtype([("bfloat16", np.uint16)])}
_FLOAT_TYPES = (np.float32, np.float64, *_HALF_TYPES.values())
_GRAPH_ENTRY_BYTES = 24  # nnvm::NodeEntry

Cast = Callable[[Any, Any], Any]


@dataclass
class _Copy:
    weight: NDArray  # held, so that no other array takes its address
    state: tuple[int, int]
    half: NDArray

    @functools.cached_property
    def decoy(self) -> NDArray:
        """The weight's memory under another engine variable, so that writing nothing to it counts as no write."""
        return mx.nd.from_dlpack(self.weight.to_dlpack_for_read())


class _LaterUse(NDArray):
    """Stands for a cast that exists already, until the other inputs of the operator that reads it are known."""

    __slots__ = ("shared",)
    shared: _Copy


class _Cache(threading.local):
    def __init__(self) -> None:
        self.copies: weakref.WeakKeyDictionary[Parameter, dict[tuple, _Copy]] = weakref.WeakKeyDictionary()
        self.symbols: dict[tuple, Symbol] = {}


_cache = _Cache()
_owners: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()  # by the id of the array


def forget_casts() -> None:
    """Frees the calling thread's copies. No result depends on when this is called."""
    if _cache.copies or _cache.symbols:
        _cache.copies.clear()
        _cache.symbols.clear()


@contextlib.contextmanager
def sharing_casts(unless: Callable[[], bool] = bool) -> Iterator[None]:
    """Has all uses of a weight share one cast, from the moment that AMP is initialised.

    While `unless()`, casts of arrays are left to the tracer, which comes back to `shared_cast` when they run.
    """
    with contextlib.ExitStack() as stack:

        def then_share(wrap_operators: Callable[..., None]) -> Callable[..., None]:
            def wrap(module: Any, *args: Any) -> None:
                wrap_operators(module, *args)
                if module is mx.nd:
                    stack.enter_context(_sharing(unless))

            return wrap

        if amp._amp_initialized:
            stack.enter_context(_sharing(unless))
        else:  # a step of `amp.init`, which the script may have imported by name already
            stack.enter_context(patched(amp, "_wrap_symbol_functions", then_share))
        yield


@contextlib.contextmanager
def _sharing(unless: Callable[[], bool]) -> Iterator[None]:
    if not knows_graph_nodes():  # each use then makes its own cast, as in plain Gluon
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(Parameter, "data", _noting_owner))
        stack.enter_context(patched(amp, "_cast_symbol_NDArray", functools.partial(_sharing_cast, unless)))
        stack.enter_context(patched(register, "_imperative_invoke", _resolving))
        stack.enter_context(patched(mx.nd, "CachedOp", lambda _: _HoistingOp))
        stack.callback(forget_casts)
        stack.callback(_compile_anew)
        _compile_anew()
        yield


def _compile_anew() -> None:
    drop_compiled(each for each in gc.get_objects() if issubclass(type(each), HybridBlock))


def _noting_owner(original: Callable[..., NDArray]) -> Callable[..., NDArray]:
    @functools.wraps(original)
    def data(param: Parameter, *args: Any, **kwargs: Any) -> NDArray:
        array = original(param, *args, **kwargs)
        _owners[id(array)] = param
        return array

    return data


def _sharing_cast(unless: Callable[[], bool], original: Cast) -> Cast:
    def cast(value: Any, dtype: Any) -> Any:
        if isinstance(value, Symbol if unless() else (NDArray, Symbol)) and np.dtype(dtype) in _HALF_TYPES.values():
            return (_shared_symbol if isinstance(value, Symbol) else _shared_array)(value, dtype, original)
        return original(value, dtype)

    return cast


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _state(array: NDArray) -> tuple[int, int]:
    """The engine's variable for the array's memory, and how often that was written, through whichever view."""
    array.wait_to_read()  # writes are counted as they finish
    variable = _word(_word(array.handle.value) + variable_offset())
    return variable, _word(variable + ctypes.sizeof(ctypes.c_void_p))


def _owner(array: NDArray) -> Parameter | None:
    param = _owners.get(id(array))
    return param if param is not None and any(array is own for own in param._data or ()) else None


def _shared_array(array: NDArray, dtype: Any, cast: Cast) -> NDArray:
    param = _owner(array)
    if param is None or array.dtype != np.float32:
        return cast(array, dtype)
    copies, key, state = _cache.copies.setdefault(param, {}), (array.ctx, np.dtype(dtype)), _state(array)
    if key in copies and copies[key].state == state:
        use = twin(array)
        later = _LaterUse(use.handle)
        later.shared, use.handle = copies[key], None
        return later
    half = cast(array, dtype)
    copies[key] = _Copy(array.detach(), state, half.detach())
    return half


def _resolving(original: Callable[..., Any]) -> Callable[..., Any]:
    def invoke(handle: int, inputs: Sequence[NDArray], *rest: Any) -> Any:
        return original(handle, resolved(inputs), *rest)

    return invoke


def resolved(inputs: Sequence[NDArray]) -> Sequence[NDArray]:
    """An operator's inputs, with the half-precision copy in place of each later use."""
    uses = {at: each for at, each in enumerate(inputs) if type(each) is _LaterUse}
    if not uses:
        return inputs
    halves = {at: use.shared.half.detach() for at, use in uses.items()}
    trained = {at: use for at, use in uses.items() if mx.autograd.is_recording() and use.grad is not None}
    if trained:
        others = [each for at, each in enumerate(inputs) if at not in uses and _owner(each) is None]
        for at, weight in zip(trained, _in_step_with(others, list(trained.values()))):
            # Backward of a view is a copy, which converts where the types differ.
            halves[at] = _in_place_of(weight, halves[at]).reshape(weight.shape)
    return [halves.get(at, each) for at, each in enumerate(inputs)]


def _in_step_with(others: Sequence[NDArray], uses: Sequence[_LaterUse]) -> list[NDArray]:
    """The weights, recorded so that backward adds up this use's gradients before it goes on to the other inputs.

    Left alone, it would sum one weight after another, and until then hold the gradient of every use. So the weights
    pass through one operator with an element of each other input, to which that gives a zero gradient. In place, and
    with all types equal, `amp_multicast` does nothing.
    """
    elements = [
        mx.nd.cast(twin(each).reshape(-1)[:1], "float32")
        for each in others
        if each.stype == "default" and each.size and each.dtype in _FLOAT_TYPES and graph_node(each)[0]
    ]
    weights = [_in_place_of(use, use.shared.decoy) for use in uses]
    out = [each.detach() for each in (*weights, *elements)]
    mx.nd.amp_multicast(*weights, *elements, num_outputs=len(out), out=out)
    return out[: len(uses)]


def _in_place_of(recorded: NDArray, memory: NDArray) -> NDArray:
    """An array with the memory of one, and the other's place in the graph."""
    pair = memory.detach(), twin(recorded)
    ours, theirs = (
        (ctypes.c_char * _GRAPH_ENTRY_BYTES).from_address(array.handle.value + _GRAPH_ENTRY_OFFSET) for array in pair
    )
    ours.raw, theirs.raw = theirs.raw, ours.raw  # an exchange leaves the node's reference count right
    return pair[0]


def _shared_symbol(symbol: Symbol, dtype: Any, cast: Cast) -> Symbol:
    # Loops and branches mark their bodies through the scope, and then rewire the marked nodes in place.
    in_a_body = "__subgraph_name__" in mx.AttrScope.current.get(None)
    if in_a_body or symbol.attr("__lr_mult__") is None or symbol.get_children() is not None:
        return cast(symbol, dtype)
    key = _word(_word(symbol.handle.value)), np.dtype(dtype)  # the node itself: two nets may use one name
    if key not in _cache.symbols:
        _cache.symbols[key] = mx.sym.amp_cast(symbol, dtype=dtype, name=f"{symbol.name}_amp_cast")
    return _cache.symbols[key]


class _Source(NamedTuple):
    """What an input of a compiled graph is: one of the caller's arrays, or its cast."""

    position: int
    dtype: np.dtype | None = None


def _hoisted(graph: dict[str, Any], weights: dict[str, int]) -> dict[str, _Source]:
    """Has the graph read each cast of a weight from a new variable. Returns those variables."""
    nodes, outputs = graph["nodes"], {entry[0] for entry in graph["heads"]}
    first: dict[_Source, int] = {}
    merged = {}
    for number, node in enumerate(nodes):
        if node["op"] == "amp_cast" and node["attrs"]["dtype"] in _HALF_TYPES and number not in outputs:
            read = nodes[node["inputs"][0][0]]
            if read["op"] == "null" and read["name"] in weights:
                source = _Source(weights[read["name"]], _HALF_TYPES[node["attrs"]["dtype"]])
                merged[number] = first.setdefault(source, number)
    for node in nodes:
        node["inputs"] = [[merged.get(number, number), *rest] for number, *rest in node["inputs"]]
    for number in first.values():
        nodes[number] = {"op": "null", "name": f"autofit_cast{number}", "inputs": []}
        graph["arg_nodes"].append(number)
    return {nodes[number]["name"]: source for source, number in first.items()}


def _cast_as_a_graph_does(array: NDArray, dtype: Any) -> NDArray:
    return mx.nd.amp_cast(twin(array), dtype=dtype)


def is_on() -> bool:
    return bool(amp._amp_initialized)


def shared_cast(weight: NDArray, dtype: np.dtype) -> NDArray:
    """Its result must pass through `resolved` on its way into an operator."""
    is_half = dtype in _HALF_TYPES.values()
    return _shared_array(weight, dtype, _cast_as_a_graph_does) if is_half else _cast_as_a_graph_does(weight, dtype)


class _HoistingOp(mx.nd.CachedOp):
    """A compiled graph that takes its weights' casts from outside, so that its calls share them too."""

    def __init__(self, sym: Symbol, flags: Iterable[tuple[str, Any]] = ()) -> None:
        options, names, graph = dict(flags), sym.list_inputs(), symbol_json(sym)
        weights = {names[position]: position for position in options.get("param_indices", ())}
        casts = _hoisted(graph, weights)
        self._sources = [_Source(position) for position in range(len(names))]
        if casts:
            rewritten = mx.sym.load_json(json.dumps(graph))
            sym = rewritten if type(sym) is Symbol else rewritten.as_np_ndarray()
            sources, inputs = {**dict(zip(names, self._sources)), **casts}, sym.list_inputs()
            self._sources = [sources[name] for name in inputs]
            options["param_indices"] = [at for at, name in enumerate(inputs) if name in weights]
            options["data_indices"] = [at for at, name in enumerate(inputs) if name not in weights]
        self._hoists = bool(casts)
        super().__init__(sym, list(options.items()))

    def __call__(self, *args: NDArray, **kwargs: Any) -> Any:
        if self._hoists:
            inputs = [
                args[position] if dtype is None else _shared_array(args[position], dtype, _cast_as_a_graph_does)
                for position, dtype in self._sources
            ]
            args = tuple(resolved(inputs))
        return super().__call__(*args, **kwargs)
