"""Some of the tape as a plain graph, with the way back from its nodes and values to the calls and tensors."""

from __future__ import annotations

import copy
from typing import Callable, Hashable, Iterable, Sequence

from ..graph import traits
from ..graph.graph import Entry, Graph
from ..graph.nodes import Compiled, Node, Value
from ..graph.operators.own import ALIAS
from ..internals.blocks import has_sparse_gradient
from .expansion import OUTPUT, expand
from .tape import Call, Invocation, Tensor

_INLINED = 2  # a compiled graph of no more operators than this runs as imperative ones do


def operators_behind(tensors: Iterable[Tensor], is_leaf: Callable[[Tensor], bool]) -> set[Call]:
    found: set[Call] = set()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if not is_leaf(tensor):
            if tensor.producer is None and tensor.call is not None:
                expand(tensor.call)
            if tensor.producer is not None and tensor.producer not in found:
                found.add(tensor.producer)
                waiting += tensor.producer.inputs
    return found


def _in_order(calls: Iterable[Call]) -> list[Call]:
    """The script's, except that each comes after all that it reads."""
    ordered = sorted(calls, key=lambda call: call.serial)
    if not any(call.reads_ahead for call in ordered):
        return ordered
    unplaced, stack, placed = set(ordered), ordered[::-1], []
    while stack:
        sources = [tensor.producer for tensor in stack[-1].inputs if tensor.producer in unplaced]
        if sources:
            stack += filter(None, sources)
        elif (call := stack.pop()) in unplaced:
            unplaced.remove(call)
            placed.append(call)
    return placed


class Snapshot:
    def __init__(
        self,
        calls: Iterable[Call],
        is_leaf: Callable[[Tensor], bool] = lambda tensor: tensor.is_leaf,
        is_variable: Callable[[Tensor], bool] | None = None,
        compiled: dict[int, Compiled] | None = None,
    ) -> None:
        """`calls` are single operators. `is_variable` narrows the leaves that take a gradient."""
        self.calls: list[Call] = []
        self.tensors: list[Tensor | None] = []
        self.invocations: list[Invocation] = []
        self.nodes: list[Node] = []
        self.entries: dict[Value, Entry] = {}
        self.leaves: list[Value] = []
        self._in_order: list[Value] = []  # of their origins
        self._values: dict[Tensor, Value] = {}
        self._is_variable = is_variable
        calls = _in_order(calls)
        self._has_blocks = any(call.entry and not call.entry[0].is_bare for call in calls)
        for call in calls:
            inputs = tuple(map(self.value_of, call.inputs))
            if call.op.name == ALIAS or (compiled is not None and call.op is OUTPUT):
                self._values.update(dict.fromkeys(call.living_outputs, inputs[0]))
                self._note_entry(call, inputs[0])
                continue
            marks = compiled and compiled.get(call.serial[0])
            node = Node(call.op, inputs, (), call.recording, call.training, call.block, marks or None, call.is_view)
            node.origin, flows, outputs = len(self.calls), bool(traits.flowing_inputs(node)), []
            for tensor, spec in zip(call.outputs, call.specs):
                outputs.append(
                    Value(spec, node, flows and (tensor is None or tensor.requires_grad), "", len(self.tensors))
                )
                self.tensors.append(tensor)
                if tensor is not None and not is_leaf(tensor):
                    self._values[tensor] = outputs[-1]
            node.outputs = tuple(outputs)
            self._in_order += outputs
            self.calls.append(call)
            self.nodes.append(node)

    def rebound(self, calls: list[Call], tensors: list[Tensor | None], invocations: list[Invocation]) -> Snapshot:
        """The same graph, standing for others."""
        other = copy.copy(self)
        other.calls, other.tensors, other.invocations = calls, tensors, invocations
        other.leaves, other._in_order = self.leaves[:], self._in_order[:]
        other._values = {tensor: value for tensor, value in zip(tensors, self._in_order) if tensor is not None}
        return other

    def _note_entry(self, call: Call, value: Value) -> None:
        if call.entry is not None and not (call.entry[0].is_bare and self._has_blocks):
            invocation, axis = call.entry
            if invocation not in self.invocations:
                self.invocations.append(invocation)
            self.entries[value] = Entry(
                (*self.entries.get(value, Entry(())).nets, self.invocations.index(invocation)), axis
            )

    def value_of(self, tensor: Tensor) -> Value:
        """One that no node here makes is a leaf."""
        if (value := self._values.get(tensor)) is None:
            takes = tensor.requires_grad and (self._is_variable is None or self._is_variable(tensor))
            name = "" if tensor.param is None else tensor.param.name
            value = self._values[tensor] = Value(tensor.spec, None, takes, name, len(self.tensors))
            value.has_sparse_gradient = tensor.param is not None and has_sparse_gradient(tensor.param)
            self.tensors.append(tensor)
            self.leaves.append(value)
            self._in_order.append(value)
        return value

    def values_of(self, tensors: Iterable[Tensor]) -> list[Value]:
        return list(dict.fromkeys(map(self.value_of, tensors)))

    def tensor_of(self, value: Value) -> Tensor:
        tensor = None if value.origin is None else self.tensors[value.origin]
        assert tensor is not None
        return tensor


def eager_snapshot(calls: Sequence[Call]) -> Snapshot:
    compiled = {
        call.serial[0]: Compiled(number, call.body.template.is_static)
        for number, call in enumerate(calls)
        if call.body and (call.body.template.is_static or len(expand(call)) - len(call.specs) > _INLINED)
    }
    return Snapshot([each for call in calls for each in expand(call)], compiled=compiled)


def signature(graph: Graph, leaves: Sequence[Value]) -> Hashable:
    """Equal for graphs that one program can run."""

    def origins(values: Iterable[Value]) -> Hashable:
        return tuple([value.origin for value in values])

    nodes = [
        (
            traits.plan_key(node.op),
            origins(node.inputs),
            tuple([(value.spec, value.requires_grad) for value in node.outputs]),
            (node.recording, node.training, node.is_view),
        )
        for node in graph.nodes
    ]
    return (
        tuple(nodes),
        tuple(
            [
                (
                    value.origin,
                    value.spec,
                    value.requires_grad,
                    bool(value.name),
                    value.has_sparse_gradient,
                    value in graph.direct,
                )
                for value in leaves
            ]
        ),
        *map(origins, (graph.targets, graph.heads, graph.extras, graph.streamed)),
        tuple([(value.origin, entry) for value, entry in graph.entries.items()]),
        *map(frozenset, (graph.effects, graph.done, graph.lasting)),
    )
