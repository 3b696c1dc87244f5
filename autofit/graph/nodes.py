"""Operators, values and nodes."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, Iterable, NamedTuple, Sequence, Tuple

import numpy as np

from .attributes import Operator

Shape = Tuple[int, ...]

__all__ = ["Compiled", "Node", "Operator", "Shape", "Spec", "Value", "ancestors", "inputs_of"]

# Operators that a script gets without calling them, each under the name of the one that it has called.
_PUBLIC_NAMES = {
    "_rnn_param_concat": "RNN",
    "_coefficients": "normalisation",
    "_statistics": "BatchNorm",
    "_logsumexp": "softmax",
    "_lookup": "Embedding",
}
_PRIVATE_AFFIXES = re.compile(r"^_((np[ix]?|contrib|image)_)?|_scalar$")


class Spec(NamedTuple):
    """All that is known of an array without its contents."""

    shape: Shape
    dtype: np.dtype
    device: str = "cpu(0)"
    stype: str = "default"
    stored: int = 0  # of a csr matrix: its bytes, rounded up so that like batches share a plan

    @property
    def nbytes(self) -> int:
        return self.stored or self.dense_bytes

    @property
    def dense_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Compiled(NamedTuple):
    """The call of a compiled graph in which a node runs."""

    number: int
    is_static: bool
    own_bulk: int = 0  # for a plan's graph, the operators in each of the engine's tasks


@dataclass(eq=False, repr=False)
class Value:
    spec: Spec
    node: Node | None = None  # None for a leaf: an input, a parameter, or something computed earlier
    requires_grad: bool = False  # a gradient that arrives here goes on to some variable
    name: str = ""  # of the parameter, if it is one
    origin: int | None = None  # finds the traced array in each step that has this graph
    has_sparse_gradient: bool = False  # of a parameter

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @functools.cached_property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def __repr__(self) -> str:
        return f"{self.name or (self.node.op.name if self.node else 'leaf')}{self.shape}"


@dataclass(eq=False, repr=False)
class Node:
    op: Operator
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()  # the visible ones
    recording: bool = True
    training: bool = True
    block: str = ""
    compiled: Compiled | None = None
    is_view: bool = False  # the script made it with `reshape`, `detach` or a contiguous index, so it owns no memory
    origin: int = -1  # finds the traced call in each step that has this graph
    columns: Any = None  # its `Split`, if it runs by the columns of a table whatever else is cut

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(map(repr, self.inputs))})"

    @property
    def label(self) -> str:
        """For the user."""
        name = self.op.attrs.get("of") or _PUBLIC_NAMES.get(self.op.name) or _PRIVATE_AFFIXES.sub("", self.op.name)
        block = self.block.partition("__")[0]  # a symbol without a name of its own is named after its operator
        return f"{name} in {block}" if block else name

    def on(self, inputs: Sequence[Value], specs: Sequence[Spec] | None = None, op: Operator | None = None) -> Node:
        """A node like this one, with outputs of its own."""
        marks = self.recording, self.training, self.block, self.compiled, self.is_view, self.origin, self.columns
        node = Node(op or self.op, tuple(inputs), (), *marks)
        node.outputs = tuple(
            Value(spec, node, like.requires_grad, origin=like.origin)
            for like, spec in zip(self.outputs, specs or [each.spec for each in self.outputs])
        )
        return node


def inputs_of(nodes: Sequence[Node]) -> list[Value]:
    """What the nodes read and do not make."""
    inside = set(nodes)
    return list(dict.fromkeys(value for node in nodes for value in node.inputs if value.node not in inside))


def ancestors(values: Iterable[Value]) -> set[Node]:
    found: set[Node] = set()
    waiting = [value.node for value in values]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [value.node for value in node.inputs]
    return found
