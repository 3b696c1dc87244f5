"""A backward pass, written out as the steps that MXNet would run."""

from __future__ import annotations

import collections
from typing import AbstractSet, Iterable, Iterator, Mapping

from .. import traits
from ..kernels.calls import PLAIN, Array, Backward
from ..nodes import Node, Value
from ..operators import record_of
from .allocation import BULK, Allocation, Launch, Phase
from .costs import backward_cost
from .forward import ForwardPass, Launches

_CHAINED_FROM = 8  # MXNET_EXEC_INPLACE_GRAD_SUM_CAP: from this many on, gradients are added as they come


class BackwardPass:
    def __init__(
        self,
        program: Launches,
        forward: ForwardPass,
        heads: Mapping[Value, Allocation],
        adding: AbstractSet[Value],
        counted: AbstractSet[Value],
    ):
        """`heads` has the gradients that arrive. The buffers of the `counted` variables are made by the pass."""
        self._buffers = {value: Allocation(value.nbytes) for value in counted}
        self._unwritten = set(counted)
        self._program, self._forward, self._adding = program, forward, adding
        self._gradients = {head: [tensor] for head, tensor in heads.items()}  # the parts that have arrived
        self._holders: collections.Counter[Allocation] = (
            collections.Counter()
        )  # an addition hands one tensor to two values
        self._views: dict[Allocation, Allocation] = {}  # of the gradients that a reshape hands on
        self._readers: dict[Value, list[Node]] = {}  # that give it a gradient, the last first
        self.in_place: list[Node] = []  # those that plain MXNet lets write over the gradient that they read
        self.reached = self._reach()
        if self._seed_idle_outputs():
            self.reached = self._reach()
        # For each variable, the parts of its gradient that are still to come.
        self._awaited = {value: len(each) for value, each in self._readers.items() if value.node not in program.calls}
        bulk = program.backend.eager_bulks[1] if program.eager else program.backend.backward_bulk
        for node in program.in_phases(self._order(), bulk, is_forward=False):
            self._run(node)
        program.hold([*(part for parts in self._gradients.values() for part in parts), *self._buffers.values()])

    def _reach(self) -> dict[Node, None]:
        reached: dict[Node, None] = {}
        self._readers.clear()
        for node, flowing in reversed(self._forward.flowing.items()):
            for value in node.outputs:
                if value in self._readers or value in self._gradients:
                    reached[node] = None
                    for at in flowing:
                        self._readers.setdefault(node.inputs[at], []).append(node)
                    break
        return reached

    def _seed_idle_outputs(self) -> bool:
        """A compiled graph's backward pass takes a gradient for each output: zeros, where none arrives."""
        calls = self._program.calls
        begun = {calls[node] for node in self.reached}
        idle = {
            value: [Allocation(value.nbytes)]
            for value in self._forward.compiled_outputs
            if value.requires_grad and calls[value.node] in begun and value not in self._gradients
            if all(calls[reader] == calls[value.node] for reader in self._readers.get(value, ()))
        }
        if idle:
            self._gradients.update(idle)
            self._program.phases.append(Phase(BULK, steps=[Launch((), zeros) for zeros in idle.values()]))
        return bool(idle)

    def _depth_first(self) -> Iterator[Node]:
        """From each parameter's gradient. So an unrolled cell finishes its recurrence before its inputs."""
        needs = {
            node: [each for value in node.outputs for each in self._readers.get(value, ())] for node in self.reached
        }
        for readers in self._readers.values():
            if len(readers) >= _CHAINED_FROM:
                for earlier, later in zip(readers, readers[1:]):
                    needs[later].append(earlier)
        read = dict.fromkeys(
            value for node in reversed(self.reached) for value in node.inputs if value in self._awaited
        )
        roots = [*(reader for variable in read for reader in self._readers[variable]), *reversed(self.reached)]
        stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
        while stack:
            for node in stack[-1][1]:
                if node in needs:
                    stack.append((node, iter(needs.pop(node))))
                    break
            else:
                if done := stack.pop()[0]:
                    yield done

    def _order(self) -> list[Node]:
        order, calls = list(self._depth_first()), self._program.calls
        if self._program.has_graphs and len({calls[node] for node in order}) > 1:  # a compiled graph runs in one piece
            place = {calls[node] or node: at for at, node in enumerate(self._program.nodes)}
            order.sort(key=lambda node: -place[calls[node] or node])
        return order

    def _buffer_of(self, gradient: Allocation) -> Allocation:
        return self._views.get(gradient, gradient)

    def _sum(self, value: Value) -> Allocation:
        parts = self._gradients[value]
        if len(parts) > 1:
            phase, is_mkldnns = self._program.phases[-1], len(self._readers[value]) < _CHAINED_FROM
            total = Allocation(parts[0].nbytes, parts[0].layout if is_mkldnns else PLAIN, phase.compiled)
            phase.steps.append(
                Launch(list(parts), [total], parts[0], is_queued=True, is_pointwise=self._program.backend.gpu)
            )
            parts[:] = [total]
        return parts[0]

    def _first_written(self, variables: Iterable[Value]) -> list[Allocation]:
        new = [value for value in variables if value in self._unwritten]
        self._unwritten.difference_update(new)
        return [self._buffers[value] for value in new]

    def _finish(self, variable: Value) -> None:
        """Sums the parts into its own buffer."""
        program, parts = self._program, self._gradients.pop(variable)
        program.phases[-1].steps.append(Launch(parts, self._first_written([variable]), is_queued=True))
        if variable in self._adding and program.backend.mkldnn and len(self._readers[variable]) < _CHAINED_FROM:
            program.reordered = max(program.reordered, parts[0].nbytes)

    def _run(self, node: Node) -> None:
        arrived = {value: self._sum(value) for value in node.outputs if value in self._gradients}
        gradients = list(arrived.values())
        for value in arrived:
            del self._gradients[value]
        self._holders[self._buffer_of(gradients[0])] -= 1
        if len(gradients) < len(node.outputs):  # the others get zeros
            phase = self._program.phases[-1]
            zeros = [Allocation(value.nbytes, PLAIN, phase.compiled) for value in node.outputs if value not in arrived]
            phase.steps.append(Launch((), zeros))
            gradients += zeros
        flowing = self._forward.flowing[node]
        for at in flowing:
            if node.inputs[at] in self._gradients and len(self._readers[node.inputs[at]]) >= _CHAINED_FROM:
                self._sum(node.inputs[at])
        is_addition = node.op.name == "elemwise_add"  # add_n makes a copy for each input
        found = dict.fromkeys(flowing, gradients[0]) if is_addition else self._step(node, gradients)
        for at, gradient in found.items():
            self._gradients.setdefault(node.inputs[at], []).append(gradient)
            if record_of(node.op).is_reshape and gradient.planned:
                self._views[gradient] = self._buffer_of(gradients[0])
            self._holders[self._buffer_of(gradient)] += 1
            if node.inputs[at] in self._awaited:
                self._awaited[node.inputs[at]] -= 1
                if not self._awaited[node.inputs[at]]:
                    self._finish(node.inputs[at])

    def _step(self, node: Node, gradients: list[Allocation]) -> dict[int, Allocation]:
        """The gradients of the node's inputs, by position. A variable's only gradient goes straight into its buffer."""
        program, forward, first = self._program, self._forward, gradients[0]
        phase, calls, wanted = program.phases[-1], program.calls, forward.flowing[node]
        if record_of(node.op).has_hidden_gradient and node in forward.hidden:
            gradients.append(Allocation(forward.hidden[node].nbytes, PLAIN, phase.compiled))
            phase.steps.append(Launch([forward.hidden[node]], gradients[-1:]))
        inputs, values = [forward.arrays[value] for value in node.inputs], node.inputs
        direct = [at for at in wanted if values[at].node not in calls and len(self._readers[values[at]]) == 1]
        added = [at for at in direct if values[at] in self._adding] if self._adding else ()
        in_place = phase.compiled and first.planned and self._holders[self._buffer_of(first)] <= 0
        gradient = Array(first.nbytes, first.layout)
        call = Backward(node, inputs, forward.saved_arrays[node], gradient, wanted, added, in_place, program.eager)
        cost = backward_cost(call, program.backend)
        found = {}
        for at in wanted:
            if at not in direct:
                is_planned = phase.compiled and calls.get(values[at].node) == calls[node]
                found[at] = Allocation(traits.gradient_bytes(node, at), PLAIN if at else cost.layout, is_planned)
        self.in_place += [node] * (in_place and 0 in found and found[0].planned)
        hidden = [Allocation(cost.hidden, PLAIN, phase.is_static)] if cost.hidden else []
        program.add(
            node,
            cost,
            gradients + forward.saved[node],
            [*found.values(), *hidden, *self._first_written(values[at] for at in direct)],
            True,
        )
        return found
