"""Running a traced node as the script's own call would have, and inferring what an operator would give."""

from __future__ import annotations

import ctypes
import functools
import json
from typing import Any, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray.numpy import _internal as _npi
from mxnet.symbol._internal import _symbol_creator

from ..graph.nodes import Operator, Shape, Spec
from ..graph.operators import BODY, record_of
from ..graph.operators.own import ALIAS
from .arrays import reshaped, unallocated
from .calling import LIST_FLAG, invoke, operator_handle
from .graphs import symbol_json, twin


@functools.lru_cache(maxsize=None)
def operator_name(handle: int) -> str:
    name = ctypes.c_char_p()
    check_call(_LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return (name.value or b"").decode()


class _Signature(NamedTuple):
    types: Mapping[str, str]  # of its inputs and attributes
    input_count: str  # an attribute that an imperative call fills in by itself, and a symbol does not


@functools.lru_cache(maxsize=None)
def _signature(name: str) -> _Signature:
    text, count, counted = ctypes.c_char_p, ctypes.c_uint(), ctypes.c_char_p()
    names, types, notes = (ctypes.POINTER(text)() for _ in range(3))
    answers = [text(), text(), count, names, types, notes, counted, text()]
    check_call(_LIB.MXSymbolGetAtomicSymbolInfo(ctypes.c_void_p(operator_handle(name)), *map(ctypes.byref, answers)))
    declared = {names[at].decode(): types[at].decode() for at in range(count.value)}
    return _Signature(declared, (counted.value or b"").decode())


def placed(source: Operator, output: Spec) -> Operator:
    """An operator without inputs, with the device and the shape that the graph around it has told it."""
    types = _signature(source.name).types
    if "shape" in source.attrs and types["shape"].startswith("Shape"):  # a gamma distribution's is a number
        source = source.with_attrs(shape=output.shape)
    return source.with_attrs(ctx=output.device) if "ctx" in types else source


def copy_into(source: NDArray, target: NDArray) -> NDArray:
    """As `copyto`, through the patches, but without asking for either's handle."""
    return (_npi.copyto if isinstance(source, mx.np.ndarray) else mx.nd._internal._copyto)(source, out=target)


def with_input_count(op: Operator, count: int) -> Operator:
    """As a graph needs it."""
    counted = _signature(op.name).input_count
    return Operator(op.name, {counted: count, **op.attrs}) if counted else op


def symbol_of(op: Operator, input_count: int, is_open: bool = False) -> mx.sym.Symbol:
    """The operator on variables named "0", "1" and so on. If it `is_open`, MXNet names them."""
    with mx.AttrScope():
        variables = [mx.sym.var(str(at)) for at in range(0 if is_open else input_count)]
    attrs = with_input_count(op, input_count).attrs
    keys, values = list(attrs), list(attrs.values())
    return _symbol_creator(operator_handle(op.name), variables, None, keys, values, op.name, False, *LIST_FLAG)


def is_known(shape: Shape | None) -> bool:
    """Only under numpy's semantics is `()` a shape."""
    return shape is not None and all(size > 0 for size in shape) and (bool(shape) or mx.is_np_shape())


def infer_shapes(symbol: mx.sym.Symbol, shapes: Mapping[str, Shape]) -> tuple[Any, Any, Any]:
    """Of the arguments, outputs and states. Unlike `infer_shape_partial`, it prints nothing when they clash."""
    return symbol._infer_shape_impl(True, **shapes)


def infer_types(symbol: mx.sym.Symbol, dtypes: Mapping[str, np.dtype]) -> list[Any] | None:
    return symbol._infer_type_impl(True, **dtypes)[1]


def infer(symbol: mx.sym.Symbol, known: Mapping[str, tuple[Shape, np.dtype]]) -> list[tuple[Shape, np.dtype]] | None:
    """The shapes and types of the outputs; None if they depend on the data. Raises MXNet's error if shapes clash."""
    names = symbol.list_inputs()
    if not known.keys() >= set(names):
        return None
    _, shapes, _ = infer_shapes(symbol, {name: known[name][0] for name in names})
    try:
        dtypes = infer_types(symbol, {name: known[name][1] for name in names})
    except (mx.MXNetError, KeyError, TypeError):
        return None
    if not shapes or not dtypes or not all(map(is_known, shapes)) or any(dtype is None for dtype in dtypes):
        return None
    return [(tuple(shape), np.dtype(dtype)) for shape, dtype in zip(shapes, dtypes)]


@functools.lru_cache(maxsize=64)
def _compiled_alone(text: str) -> mx.nd.CachedOp:
    """One node of a symbol's JSON as a compiled graph: the only way to run a loop or a branch with its body."""
    node = json.loads(text)
    count = len(node["inputs"])
    nodes: list[dict[str, Any]] = [{"op": "null", "name": str(at), "inputs": []} for at in range(count)]
    nodes.append({**node, "inputs": [[at, 0, 0] for at in range(count)]})
    heads = [[count, at, 0] for at in range(int(node["attrs"]["num_outputs"]))]
    graph = {"nodes": nodes, "arg_nodes": list(range(count)), "heads": heads}
    version = {"attrs": symbol_json(mx.sym.var("x"))["attrs"]}
    return mx.nd.CachedOp(mx.sym.load_json(json.dumps({**graph, **version})))


def apply(op: Operator, is_view: bool, inputs: Sequence[NDArray], output: Spec) -> list[NDArray]:
    """A traced node, as the script's own call would have run it."""
    if is_view:
        if op.name == "BlockGrad":
            return [inputs[0].detach()]
        if op.name == ALIAS:
            return [twin(inputs[0])]
        if op.name == "slice":
            return [twin(inputs[0])[tuple(map(slice, op.get("begin"), op.get("end")))]]
        return [reshaped(inputs[0], output.shape)]
    if op.name == "_copyto" or not (inputs or "ctx" in op.attrs or BODY in op.attrs):  # its output names the device
        return invoke(op, inputs, unallocated(output))
    if record_of(op).is_in_place:  # only a compiled graph has it with an output of its own
        with mx.autograd.pause():
            (copy,) = invoke(Operator("_copy"), inputs[:1])
            return invoke(op, [copy, *inputs[1:]], copy)
    if BODY in op.attrs:
        made = _compiled_alone(op.attrs[BODY])(*inputs)
        return made if isinstance(made, list) else [made]
    return invoke(op, inputs)
