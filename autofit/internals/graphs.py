"""Reading recorded graphs, and running MXNet's own backward on them.

MXNet numbers the nodes of a recorded graph: "var7" is an array that takes a gradient, "null8" a constant, and "node_9"
an operator. Those names are the only way to learn which arrays a backward pass will reach.
"""

from __future__ import annotations

import ctypes
import functools
import json
from typing import Any, Iterable, Sequence

import mxnet as mx
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray, _ndarray_cls

from .interrupts import undoing
from .native import graph_node, knows_graph_nodes

_mxnet_backward, _mark_variables = _LIB.MXAutogradBackwardEx, _LIB.MXAutogradMarkVariables
_REQUESTS = {"write": 1, "add": 3}


def keeping_modes() -> undoing:
    """Puts back whether the thread records and trains. `pause` does so only for a flag that it has itself changed."""
    return undoing(functools.partial(_set_modes, mx.autograd.is_recording(), mx.autograd.is_training()))


def _set_modes(is_recording: bool, is_training: bool) -> None:
    mx.autograd.set_recording(is_recording)
    mx.autograd.set_training(is_training)


def from_handle(handle: int | ctypes.c_void_p) -> NDArray:
    """A classic NDArray with the memory, and the place in the graph, of a handle that stays its owner's."""
    copy = NDArrayHandle()
    check_call(
        _LIB.MXShallowCopyNDArray(NDArrayHandle(handle) if isinstance(handle, int) else handle, ctypes.byref(copy))
    )
    return _ndarray_cls(copy)


def twin(array: NDArray) -> NDArray:
    """As `from_handle`. A dense array is spared the lookup of its class, which is most of the time."""
    if type(array) is not NDArray:
        return from_handle(array.handle)
    check_call(_LIB.MXShallowCopyNDArray(array.handle, ctypes.byref(copy := NDArrayHandle())))
    return NDArray(copy)


def detached(array: NDArray) -> NDArray:
    """`array.detach()`, likewise."""
    if type(array) is not NDArray:
        return array.detach()
    check_call(_LIB.MXNDArrayDetach(array.handle, ctypes.byref(copy := NDArrayHandle())))
    return NDArray(copy)


def gradient_of(variable: NDArray) -> NDArray:
    """`variable.grad`, which may be sparse."""
    check_call(_LIB.MXNDArrayGetGrad(variable.handle, ctypes.byref(gradient := NDArrayHandle())))
    return _ndarray_cls(gradient)


def _symbol(array: NDArray) -> mx.sym.Symbol | None:
    if not graph_node(array).address and knows_graph_nodes():
        return None
    handle = ctypes.c_void_p()
    failed = _LIB.MXAutogradGetSymbol(array.handle, ctypes.byref(handle))  # fails once backward has cleared the node
    return None if failed else mx.sym.Symbol(handle)


def _group(arrays: Iterable[NDArray]) -> mx.sym.Symbol | None:
    symbols = [symbol for symbol in map(_symbol, arrays) if symbol is not None]
    return mx.sym.Group(symbols) if symbols else None


def is_in_graph(array: NDArray) -> bool:
    return _symbol(array) is not None


def node_name(array: NDArray) -> str | None:
    symbol = _symbol(array)
    return None if symbol is None else symbol.name


def variables_of(arrays: Iterable[NDArray]) -> set[str]:
    """The names of the arrays whose gradients a backward pass from these would write."""
    graph = _group(arrays)
    return set() if graph is None else {name for name in graph.list_inputs() if name.startswith("var")}


def takes_gradient(array: NDArray) -> bool:
    address = graph_node(array).address
    if address and not ctypes.c_size_t.from_address(address).value:  # a node begins with its operator
        return array.grad is not None
    return bool(variables_of([array]))


def symbol_json(symbol: mx.sym.Symbol) -> dict[str, Any]:
    """The graph as it runs: `tojson` drops AMP's casts."""
    text = ctypes.c_char_p()
    check_call(_LIB.MXSymbolSaveToJSON(symbol.handle, ctypes.byref(text)))
    return dict(json.loads(text.value or b""))


def as_variable(array: NDArray, gradient: NDArray, grad_req: str = "write") -> NDArray:
    """A new variable on the array's memory, whose gradient goes to the memory of `gradient`."""
    variable, buffer = twin(array), twin(gradient)
    check_call(
        _mark_variables(1, handles([variable]), ctypes.byref(ctypes.c_uint(_REQUESTS[grad_req])), handles([buffer]))
    )
    return variable


def set_fresh(variable: NDArray) -> None:
    """Tells `gluon.Trainer` that backward has written this variable's gradient."""
    variable._fresh_grad = True


def handles(arrays: Sequence[NDArray | None]) -> Any:
    return (NDArrayHandle * len(arrays))(*(None if array is None else array.handle for array in arrays))


def merged(heads: Sequence[NDArray], head_grads: Sequence[NDArray | None]) -> tuple[list[NDArray], list[Any]]:
    """Each head once, with the sum of its gradients: of a repeated head, MXNet keeps only the last."""
    found: dict[Any, tuple[NDArray, NDArray | None]] = {}
    for head, gradient in zip(heads, head_grads):
        key = graph_node(head)[:2] if knows_graph_nodes() else id(head)
        if key in found:
            first, second = (mx.nd.ones_like(head) if each is None else each for each in (found[key][1], gradient))
            gradient = first + second
        found[key] = head, gradient
    return [head for head, _ in found.values()], [gradient for _, gradient in found.values()]


def backward(heads: Sequence[NDArray], head_grads: Sequence[NDArray | None], retain: bool, train_mode: bool) -> None:
    """`autograd.backward` from distinct heads, past autofit's patch."""
    check_call(
        _mxnet_backward(len(heads), handles(heads), handles(head_grads), 0, None, retain, 0, train_mode, None, None)
    )
