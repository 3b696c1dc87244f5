"""Arrays that have a shape and no memory, and the graph that operators on them build."""

from __future__ import annotations

from typing import Any, Mapping, NoReturn, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.nodes import Compiled, Node, Operator, Shape, Spec, Value
from .blocks import has_sparse_gradient
from .graphs import symbol_json
from .invoking import infer_shapes, infer_types


class NeedsValues(Exception):
    """The net does something that shapes alone cannot follow."""


class DryArray(NDArray):
    shape: Shape = ()
    dtype: Any = None
    stype = "default"
    context: mx.Context = None

    def __init__(self, recording: Recording, value: Value) -> None:
        self.recording, self.value, self.shape, self.dtype = recording, value, value.shape, value.spec.dtype.type
        self.context, self.writable = recording.ctx, True

    def __del__(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"<NDArray {'x'.join(map(str, self.shape))} without values>"

    @property
    def handle(self) -> NoReturn:
        raise NeedsValues("it reads an array's values")

    def wait_to_read(self) -> None:
        pass

    def reshape(self, *shape: Any, **options: Any) -> NDArray:
        if shape:
            options["shape"] = shape[0] if isinstance(shape[0], (list, tuple)) else shape
        view = mx.nd.reshape(self, **options)
        view.value.node.is_view = True
        return view

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        return mx.nd.cast(self, dtype) if copy or np.dtype(dtype) != self.dtype else self

    def copyto(self, other: Any) -> NDArray:
        return mx.nd.identity(self, out=other if isinstance(other, NDArray) else None)

    def detach(self) -> NDArray:
        with mx.autograd.pause():
            return self.reshape(self.shape)

    def __getitem__(self, key: Any) -> NDArray:
        keys = key if isinstance(key, tuple) else (key,)
        plain = tuple(np.zeros(each.shape, int) if isinstance(each, NDArray) else each for each in keys)
        shape = np.broadcast_to(False, self.shape)[plain].shape or (1,)
        is_view = isinstance(key, int) or (isinstance(key, slice) and key.step in (None, 1))
        return self.recording.add(Node(Operator("slice"), (self.value,), is_view=is_view), [(shape, self.dtype)])[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def is_settled(shape: Shape | None) -> bool:
    return shape is not None and all(size > 0 for size in shape) and bool(shape)


class Recording:
    def __init__(self, ctx: mx.Context) -> None:
        self.ctx = ctx
        self.nodes: list[Node] = []
        self.params: dict[Parameter, DryArray] = {}
        self.blocks: list[str] = []  # the names of those being called, the innermost last
        self._real: dict[int, tuple[NDArray, DryArray]] = {}

    def _spec(self, shape: Shape, dtype: Any) -> Spec:
        return Spec(tuple(shape), np.dtype(dtype), str(self.ctx))

    def add(self, node: Node, outputs: Sequence[tuple[Shape, Any]]) -> list[DryArray]:
        node.recording, node.training = mx.autograd.is_recording(), mx.autograd.is_training()
        node.block = node.block or self.blocks[-1]
        requires_grad = bool(traits.flowing_inputs(node))
        node.outputs = tuple(Value(self._spec(*each), node, requires_grad) for each in outputs)
        self.nodes.append(node)
        return [DryArray(self, value) for value in node.outputs]

    def leaf(self, shape: Shape, dtype: Any, stype: str = "default") -> DryArray:
        return DryArray(self, Value(self._spec(shape, dtype)._replace(stype=stype)))

    def parameter(self, param: Parameter) -> DryArray:
        if param not in self.params:
            value = Value(self._spec(param.shape, param.dtype), None, param.grad_req != "null", param.name)
            value.has_sparse_gradient = has_sparse_gradient(param)
            self.params[param] = DryArray(self, value)
        return self.params[param]

    def dry(self, array: NDArray) -> DryArray:
        """A real array, such as a mask or an initial state, counts as made where it is first read."""
        if id(array) not in self._real and not isinstance(array, DryArray):
            self.overwrite(array, self.add(Node(Operator("_zeros"), ()), [(array.shape, array.dtype)])[0])
        return self._real[id(array)][1] if id(array) in self._real else array

    def overwrite(self, array: NDArray, value: DryArray) -> None:
        self._real[id(array)] = array, value

    def splice(
        self,
        symbol: mx.sym.Symbol,
        given: Mapping[str, DryArray],
        params: Mapping[str, Parameter] | None = None,
        compiled: Compiled | None = None,
    ) -> list[DryArray]:
        """Adds one operator's symbol, or with its `params` a block's. Those get the shapes that it settles."""
        parsed, is_blocks, params = symbol_json(symbol), params is not None, params or {}
        placed: list[list[DryArray]] = []
        for each, outputs in zip(parsed["nodes"], _infer(symbol, {**params, **given})):
            name = each["name"] if is_blocks else self.blocks[-1]
            if not all(is_settled(shape) for shape, _ in outputs):
                raise NeedsValues(f"the shape of {name} is not settled")
            if each["op"] != "null":
                inputs = tuple(placed[source][index].value for source, index, *_ in each["inputs"])
                node = Node(Operator(each["op"], each.get("attrs")), inputs, block=name, compiled=compiled)
                placed.append(self.add(node, outputs))
            elif each["name"] in given:
                placed.append([given[each["name"]]])
            else:
                params[each["name"]].shape = outputs[0][0]
                placed.append([self.parameter(params[each["name"]])])
        return [placed[source][index] for source, index, *_ in parsed["heads"]]


def _infer(symbol: mx.sym.Symbol, known: Mapping[str, Any]) -> list[list[tuple[Shape, Any]]]:
    """For each node, the shapes and types of its outputs."""
    internals = symbol.get_internals()
    used = {name: known[name] for name in internals.list_inputs()}
    shapes = infer_shapes(internals, {name: each.shape for name, each in used.items() if each.shape}) or ()
    dtypes = infer_types(internals, {name: np.dtype(each.dtype) for name, each in used.items()}) or ()
    parsed = symbol_json(internals)
    layouts: list[list[tuple[Shape, Any]]] = [[] for _ in parsed["nodes"]]
    for (number, *_), shape, dtype in zip(parsed["heads"], shapes, dtypes):
        layouts[number].append((shape, dtype or np.float32))
    return layouts
