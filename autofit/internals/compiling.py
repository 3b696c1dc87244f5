"""Compiling a graph of operators with MXNet's `CachedOp`, which plans its buffers and on a card fuses its operators."""

from __future__ import annotations

import collections
import functools
import json
import os
import threading
from ctypes import POINTER, byref, c_int, c_void_p, cast
from typing import Any, ContextManager, Hashable, NamedTuple, Sequence

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator
from .graphs import handles, symbol_json
from .interrupts import held, undoing
from .invoking import with_input_count

_MOST_IDLE_OPERATORS = 600  # in the graphs that the latest step has not used
_MATCH_RANGE = "NNVM_EXEC_MATCH_RANGE"
_invoke = _LIB["MXInvokeCachedOp"]


class Port(NamedTuple):
    """An output of a node of a `Source`."""

    node: int
    output: int = 0


class Source:
    """A graph that is being written. Its inputs count in the order in which they are asked for."""

    def __init__(self) -> None:
        self._nodes: list[dict[str, Any]] = []
        self._inputs: list[int] = []

    def input(self) -> Port:
        self._nodes.append({"op": "null", "name": str(len(self._inputs)), "inputs": []})
        self._inputs.append(len(self._nodes) - 1)
        return Port(self._inputs[-1])

    def add(self, op: Operator, inputs: Sequence[Port]) -> Port:
        links, attrs = [[*port, 0] for port in inputs], with_input_count(op, len(inputs)).attrs
        self._nodes.append({"op": op.name, "name": f"n{len(self._nodes)}", "attrs": attrs, "inputs": links})
        return Port(len(self._nodes) - 1)

    def __call__(self, name: str, *inputs: Port, **attrs: Any) -> Port:
        return self.add(Operator(name, attrs), inputs)

    def text(self, outputs: Sequence[Port]) -> str:
        heads = [[*port, 0] for port in outputs]
        return json.dumps({"nodes": self._nodes, "arg_nodes": self._inputs, "heads": heads, "attrs": _version()})


@functools.lru_cache(maxsize=None)
def _version() -> Any:
    return {"mxnet_version": symbol_json(mx.sym.var("x"))["attrs"]["mxnet_version"]}


class CompiledGraph:
    """It is called past every patch, and is recorded as one operator. The engine runs `bulk` operators as one task."""

    def __init__(self, text: str, bulk: int) -> None:
        symbol = mx.sym.load_json(text)
        flags = ("inline_limit", 0), ("forward_bulk_size", bulk), ("backward_bulk_size", bulk)
        self._compiled, self._order = mx.nd.CachedOp(symbol, flags), list(map(int, symbol.list_inputs()))
        self.operators = text.count('"op"') - len(self._order)

    def __call__(self, inputs: Sequence[NDArray], out: Sequence[NDArray] = ()) -> list[NDArray]:
        given = (c_void_p * len(self._order))(*[inputs[at].handle for at in self._order])
        count, made = c_int(len(out)), cast(handles(out), POINTER(c_void_p)) if out else POINTER(c_void_p)()
        check_call(_invoke(self._compiled.handle, len(given), given, byref(count), byref(made)))
        return list(out) or [NDArray(c_void_p(each)) for each in made[: count.value]]


_graphs: collections.OrderedDict[Hashable, CompiledGraph] = collections.OrderedDict()
_used: set[Hashable] = set()
_lock = threading.RLock()


def compiled(text: str, bulk: int = 15, copy: Hashable = 0) -> CompiledGraph:
    """One graph serves any shapes, but a step must take a `copy` for each that it has.

    MXNet plans the buffers anew whenever the shapes change, and gives a fused backward pass those of the latest call.
    """
    with held(_lock):
        _used.add(key := (text, bulk, copy))
        if key not in _graphs:
            _graphs[key] = CompiledGraph(text, bulk)
        _graphs.move_to_end(key)
        return _graphs[key]


def planning_tightly() -> ContextManager[object]:
    """Graphs that plan their buffers inside give one to another tensor only if that has the same size.

    Otherwise a small tensor that backward needs may keep a buffer of sixteen times its size. The script's `os.environ`
    does not change.
    """
    usual = os.environ.get(_MATCH_RANGE, "16")
    os.putenv(_MATCH_RANGE, "1")
    return undoing(functools.partial(os.putenv, _MATCH_RANGE, usual))


def drop_idle(most: int = _MOST_IDLE_OPERATORS) -> None:
    """Between steps: frees the graphs that have been out of use for longest."""
    with held(_lock):
        idle = [key for key in _graphs if key not in _used]
        operators = sum(_graphs[key].operators for key in idle)
        for key in idle:
            if operators > most:
                operators -= _graphs.pop(key).operators
        _used.clear()
