"""A forward and a backward pass, written out as the steps that MXNet would run."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from typing import AbstractSet, Iterable, Iterator, Sequence

from .. import traits
from ..nodes import Compiled, Node, Value
from .allocation import BULK, Phase, Step, Tensor
from .backend import Backend
from .calls import PLAIN, Array, Backward, Cost
from .costs import backward_cost, forward_cost
from .operators import RESHAPES, saved_inputs, saves_outputs

_ELEMENTWISE = re.compile(
    r"Activation|LeakyReLU|Dropout|clip|relu|sigmoid|tanh|exp|log|sqrt|square|negative|(log_)?softmax|add_n|"
    r"(elemwise|broadcast)_(add|sub|mul|div)|_\w+_scalar"
)
_CHAINED_FROM = 8  # MXNET_EXEC_INPLACE_GRAD_SUM_CAP: from this many on, gradients are added as they come


@functools.lru_cache(maxsize=None)
def _is_elementwise(name: str) -> bool:
    return bool(_ELEMENTWISE.fullmatch(name))


class Program:
    def __init__(self, nodes: Sequence[Node], backend: Backend, as_written: bool) -> None:
        self._nodes, self._backend, self._as_written = nodes, backend, as_written
        self._call: dict[Node | None, Compiled | None] = {node: node.compiled if as_written else None for node in nodes}
        self._tensors: dict[Value, Tensor] = {}  # a view has that of its base
        self._arrays: dict[Value, Array] = {}
        self._flowing: dict[Node, list[int]] = {}
        self._hidden: dict[Node, list[Tensor]] = {}
        self._gradients: dict[Value, list[Tensor]] = collections.defaultdict(list)
        self._readers: dict[Value, list[Node]] = collections.defaultdict(
            list
        )  # that give it a gradient, the last first
        self._given: set[Tensor] = set()
        self.phases: list[Phase] = []
        self.saved: dict[Node, list[Tensor]] = {}  # for its backward pass, of what is counted
        self.reordered = self.workspace = 0  # the hungriest operator's
        self.cached: dict[object, int] = {}

    def _in_phases(self, nodes: Iterable[Node], imperative_bulk: int, flushes: bool) -> Iterator[Node]:
        """Opens a phase for each compiled graph, and for each stretch of imperative operators between them."""
        for call, group in itertools.groupby(nodes, self._call.__getitem__):
            self.phases.append(Phase(BULK, True, call.is_static) if call else Phase(imperative_bulk))
            yield from group
            if call and flushes:
                self.hold(())

    def _add(self, node: Node, cost: Cost, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        phase, is_view = self.phases[-1], node.op.name in RESHAPES
        overwrites = sources[0] if phase.compiled and sources and (is_view or _is_elementwise(node.op.name)) else None
        phase.steps.append(Step(sources, targets, overwrites, is_view, cost.temporary))
        self.reordered, self.workspace = max(self.reordered, cost.reordered), max(self.workspace, cost.workspace)

    def hold(self, tensors: Sequence[Tensor]) -> None:
        """Ends the bulk. The tensors live at least until here."""
        self.phases.append(Phase(1, steps=[Step(tensors)]))

    def tensors(self, values: Iterable[Value]) -> list[Tensor]:
        return [self._tensors[value] for value in values if value in self._tensors]

    def _runs_as_view(self, node: Node) -> bool:
        if self._call[node] or not node.inputs:
            return False
        return node.is_view or (node.op.name in RESHAPES and not self._as_written)

    def forward(self, outputs: Iterable[Value], record: bool) -> None:
        call = self._call
        handed_on = {value for node in self._nodes for value in node.inputs if call.get(value.node) != call[node]}
        handed_on.update(outputs)  # in arrays of their own, outside any compiled graph's plan
        for node in self._in_phases(self._nodes, 1, flushes=True):
            for value in node.inputs:
                if value not in self._tensors:
                    self._arrays[value] = Array(value.nbytes)
                    self._tensors[value] = Tensor(self._arrays[value].nbytes)
                    self._given.add(self._tensors[value])
            self._flowing[node] = traits.flowing_inputs(node) if record else []
            if self._runs_as_view(node):
                self._view(node)
            else:
                self._run(node, handed_on)
            if self._flowing[node]:
                self._save(node)

    def _view(self, node: Node) -> None:
        base = node.inputs[0]
        self._hidden[node] = []
        for value in node.outputs:
            self._tensors[value], self._arrays[value] = (
                self._tensors[base],
                Array(value.nbytes, self._arrays[base].layout),
            )

    def _run(self, node: Node, handed_on: AbstractSet[Value]) -> None:
        phase = self.phases[-1]
        cost = forward_cost(
            node, [self._arrays[value] for value in node.inputs], self._backend, bool(self._flowing[node])
        )
        if cost.cached:
            self.cached[(node.op.name, *(value.shape for value in node.inputs))] = cost.cached
        for at, value in enumerate(node.outputs):
            array = self._arrays[value] = Array(value.nbytes, PLAIN if at else cost.layout)
            self._tensors[value] = Tensor(*array, phase.compiled and value not in handed_on)
        is_planned = phase.is_static if node.op.name == "RNN" else phase.compiled
        self._hidden[node] = [Tensor(cost.hidden, PLAIN, is_planned)] if cost.hidden else []
        self._add(node, cost, self.tensors(node.inputs), self.tensors(node.outputs) + self._hidden[node])

    def _saved_values(self, node: Node) -> list[Value]:
        if node.is_view or (node.op.name == "Concat" and not self._backend.mkldnn):
            return []
        return [node.inputs[at] for at in saved_inputs(node)] + (list(node.outputs) if saves_outputs(node) else [])

    def _save(self, node: Node) -> None:
        tensors = self.tensors(self._saved_values(node))
        self.saved[node] = [tensor for tensor in tensors if tensor not in self._given] + self._hidden[node]

    def _sum(self, value: Value) -> Tensor:
        parts = self._gradients[value]
        if len(parts) > 1:
            is_mkldnns = len(self._readers[value]) < _CHAINED_FROM
            total = Tensor(parts[0].nbytes, parts[0].layout if is_mkldnns else PLAIN, self.phases[-1].compiled)
            self.phases[-1].steps.append(Step(list(parts), [total], parts[0]))
            parts[:] = [total]
        return parts[0]

    def _backward_step(self, node: Node, gradients: list[Tensor], adding: AbstractSet[Value]) -> dict[int, Tensor]:
        """The gradients of the node's inputs, by position."""
        wanted, phase = self._flowing[node], self.phases[-1]
        if node.op.name == "elemwise_add":
            return dict.fromkeys(wanted, gradients[0])
        if node.op.name == "Pooling" and self._hidden[node]:  # an output to MXNet, which makes it a gradient of zeros
            gradients = [*gradients, Tensor(gradients[0].nbytes, PLAIN, phase.compiled)]
            phase.steps.append(Step(self._hidden[node], gradients[1:]))
        inputs = [self._arrays[value] for value in node.inputs]
        # The only gradient of a variable goes straight into its buffer.
        direct = [
            at for at in wanted if node.inputs[at].node not in self._call and len(self._readers[node.inputs[at]]) == 1
        ]
        in_place = (
            phase.compiled
            and gradients[0].planned
            and not any(gradients[0] in parts for parts in self._gradients.values())
        )
        saved = [self._arrays[value] for value in self._saved_values(node)]
        gradient = Array(gradients[0].nbytes, gradients[0].layout)
        added = [at for at in direct if node.inputs[at] in adding]
        cost = backward_cost(Backward(node, inputs, saved, gradient, wanted, added, in_place), self._backend)
        found = {
            at: Tensor(
                inputs[at].nbytes,
                PLAIN if at else cost.layout,
                phase.compiled and self._call.get(node.inputs[at].node) == self._call[node],
            )
            for at in wanted
            if at not in direct
        }
        hidden = [Tensor(cost.hidden, PLAIN, phase.is_static)] if cost.hidden else []
        self._add(node, cost, gradients + self.saved[node], [*found.values(), *hidden])
        return found

    def _backward_order(self, reached: Sequence[Node]) -> Iterator[Node]:
        """Depth first from each parameter's gradient. So an unrolled cell finishes its recurrence before its inputs."""
        earlier_in_chain = collections.defaultdict(list)
        for readers in self._readers.values():
            for earlier, later in zip(readers, readers[1:] if len(readers) >= _CHAINED_FROM else ()):
                earlier_in_chain[later].append(earlier)
        seen: set[Node] = set()
        stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(reached))]
        while stack:
            for node in stack[-1][1]:
                if node not in seen:
                    seen.add(node)
                    needs = [reader for value in node.outputs for reader in self._readers[value]]
                    stack.append((node, iter(needs + earlier_in_chain[node])))
                    break
            else:
                if done := stack.pop()[0]:
                    yield done

    def backward(self, heads: Sequence[Value], adding: AbstractSet[Value]) -> list[Tensor]:
        """Returns what was saved for nodes that it never reaches."""
        self._gradients.update({head: [Tensor(head.nbytes)] for head in heads})
        reached = []
        for node in reversed(self._nodes):
            if self._flowing[node] and any(
                value in self._readers or value in self._gradients for value in node.outputs
            ):
                reached.append(node)
                for at in self._flowing[node]:
                    self._readers[node.inputs[at]].append(node)
        order = list(self._backward_order(reached[::-1]))
        if len({self._call[node] for node in order}) > 1:  # a compiled graph runs in one piece
            place = {self._call[node] or node: at for at, node in enumerate(self._nodes)}
            order.sort(key=lambda node: -place[self._call[node] or node])
        for node in self._in_phases(order, BULK if self._as_written else self._backend.backward_bulk, flushes=False):
            arrived = [value for value in node.outputs if value in self._gradients]
            gradients = [self._sum(value) for value in arrived]
            for value in arrived:
                del self._gradients[value]
            for value in node.inputs:
                if value in self._gradients and len(self._readers[value]) >= _CHAINED_FROM:
                    self._sum(value)
            for at, gradient in self._backward_step(node, gradients, adding).items():
                self._gradients[node.inputs[at]].append(gradient)
        self.hold([part for parts in self._gradients.values() for part in parts])
        return [tensor for node in self.saved.keys() - set(order) for tensor in self.saved[node]]
