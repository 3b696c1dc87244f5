"""Makes the nodes that stand in for one node."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..graph import traits
from ..graph.nodes import Node, Operator, Shape, Spec, Value


def like(node: Node, op: Operator, inputs: Sequence[Value], specs: Sequence[Spec], differentiable: int) -> Node:
    """In the same mode and block. Only the first `differentiable` outputs take a gradient."""
    made = Node(op, tuple(inputs), (), node.recording, node.training, node.block, origin=node.origin)
    flows = bool(traits.flowing_inputs(made))
    made.outputs = tuple(Value(spec, made, flows and at < differentiable) for at, spec in enumerate(specs))
    return made


class Builder:
    def __init__(self, replaced: Node) -> None:
        self._replaced, self.recording = replaced, replaced.recording
        self.nodes: list[Node] = []

    def __call__(self, name: str, *inputs: Value, gives: Shape | Spec | None = None, **attrs: Any) -> Value:
        """An operator with one output, by default like its first input."""
        if not isinstance(gives, Spec):
            gives = inputs[0].spec._replace(shape=inputs[0].shape if gives is None else gives)
        return self.add(Operator(name, attrs), inputs, [gives])[0]

    def add(self, op: Operator, inputs: Sequence[Value], specs: Sequence[Spec]) -> Sequence[Value]:
        self.nodes.append(like(self._replaced, op, inputs, specs, len(specs)))
        return self.nodes[-1].outputs

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self("Reshape", value, gives=shape, shape=shape)

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        spec = value.spec._replace(dtype=dtype)
        return value if spec == value.spec else self("Cast", value, gives=spec, dtype=dtype.name)

    def slice(self, value: Value, axis: int, begin: int, end: int) -> Value:
        shape = (*value.shape[:axis], end - begin, *value.shape[axis + 1 :])
        return (
            value if shape == value.shape else self("slice_axis", value, gives=shape, axis=axis, begin=begin, end=end)
        )

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        first = values[0].shape
        shape = (*first[:axis], sum(each.shape[axis] for each in values), *first[axis + 1 :])
        return values[0] if len(values) == 1 else self("Concat", *values, gives=shape, dim=axis, num_args=len(values))

    def giving(self, *results: Value) -> list[Node]:
        """All the nodes, for `Graph.rewritten`, with those in place of the replaced node's outputs."""
        if [value for node in self.nodes for value in node.outputs][-len(results) :] != list(results):
            results = tuple(self("_copy", each) for each in results)
        for result, output in zip(results, self._replaced.outputs):
            result.origin = output.origin
        return self.nodes
