"""A forward pass, written out as the steps that MXNet would run."""

from __future__ import annotations

import itertools
from typing import AbstractSet, Hashable, Iterable, Iterator, Mapping, Sequence

from .. import traits
from ..kernels.backend import Backend
from ..kernels.calls import PLAIN, VIEW_OF_BLOCKS, Array, Cost
from ..nodes import Compiled, Node, Value
from ..operators import record_of
from .allocation import Allocation, Launch, Phase
from .costs import forward_cost


class Launches:
    """The steps so far, and what they leave with MXNet."""

    def __init__(
        self, nodes: Sequence[Node], backend: Backend, eager: bool, compiled: Mapping[Node, Compiled] = {}
    ) -> None:
        self.nodes, self.backend, self.eager = nodes, backend, eager
        self.calls: dict[Node | None, Compiled | None] = {
            node: node.compiled if eager else compiled.get(node) for node in nodes
        }
        self.has_graphs = eager or bool(compiled)
        self.phases: list[Phase] = []
        self.reordered = self.workspace = 0  # the hungriest operator's
        self.cached: dict[Hashable, int] = {}

    def in_phases(self, nodes: Iterable[Node], imperative_bulk: int, is_forward: bool) -> Iterator[Node]:
        """Opens a phase for each compiled graph, and for each stretch of imperative operators between them."""
        usual = self.backend.eager_bulks[not is_forward]
        for call, group in itertools.groupby(nodes, self.calls.__getitem__):
            compiled = call and Phase(call.own_bulk or usual, True, call.is_static, is_own=bool(call.own_bulk))
            self.phases.append(compiled or Phase(imperative_bulk))
            yield from group
            if call and is_forward:
                self.hold(())

    def add(self, node: Node, cost: Cost, reads: list[Allocation], writes: list[Allocation], is_backward: bool) -> None:
        phase, record = self.phases[-1], record_of(node.op)
        may_overwrite = record.is_reshape or (
            record.overwrites and not (is_backward and record.is_wrong_in_place(node.op))
        )
        overwrites = reads[0] if phase.compiled and reads and may_overwrite else None
        is_queued = record.workspace[is_backward] is not None
        fuses = self.backend.gpu and (record.is_reshape or (record.overwrites and not record.has_statistics))
        phase.steps.append(Launch(reads, writes, overwrites, record.is_reshape, cost.temporary, is_queued, fuses))
        if cost.reordered > self.reordered:
            self.reordered = cost.reordered
        if cost.workspace > self.workspace:
            self.workspace = cost.workspace
        if cost.cached:
            shapes = node.inputs[0].shape, node.inputs[1].shape, node.outputs[0].shape
            layouts = tuple(tensor.layout for tensor in reads[:2])
            self.cached[node.op.name, is_backward, shapes, layouts, node.op.attrs.get("dilate")] = cost.cached

    def hold(self, tensors: Sequence[Allocation]) -> None:
        """Ends the bulk. The tensors live at least until here."""
        self.phases.append(Phase(1, steps=[Launch(tensors)], is_work=False))


class ForwardPass:
    def __init__(self, program: Launches, outputs: Iterable[Value], record: bool) -> None:
        self._program = program
        self.arrays: dict[Value, Array] = {}
        self._tensors: dict[Value, Allocation] = {}  # a view has that of its base
        self._given: set[Allocation] = set()
        # These three are for the nodes that pass a gradient on.
        self.flowing: dict[Node, list[int]] = {}
        self.saved: dict[Node, list[Allocation]] = {}  # of what is counted, with the hidden state last
        self.saved_arrays: dict[Node, list[Array]] = {}
        self.hidden: dict[Node, Allocation] = {}
        calls, handed_on = program.calls, set(outputs)  # in arrays of their own, outside any compiled graph's plan
        for node in program.nodes if program.has_graphs else ():
            handed_on.update(value for value in node.inputs if calls.get(value.node) != calls[node])
        self.compiled_outputs = [value for value in handed_on if calls.get(value.node)]
        saving = self._in_backward_graphs() if record and program.eager else ()
        for node in program.in_phases(program.nodes, 1, is_forward=True):
            for value in node.inputs:
                if value not in self.arrays:
                    self._take(value)
            flowing = traits.flowing_inputs(node) if record else []
            if not calls[node] and (node.is_view if program.eager else traits.runs_as_view(node)):
                self._view(node)
            else:
                self._run(node, handed_on, bool(flowing) or node in saving)
            if flowing:
                self.flowing[node] = flowing
            if flowing or node in saving:
                self._save(node)
        if program.backend.gpu:  # the engine frees an RNN's state some time after the operator
            states = [
                tensor for node, tensor in self.hidden.items() if record_of(node.op).reserve and node not in self.saved
            ]
            if states:
                program.hold(states[-1:])

    def _in_backward_graphs(self) -> set[Node]:
        """A compiled graph that is recorded saves what the gradients of all its inputs need, frozen or not."""
        calls, found = self._program.calls, set()
        recorded = {calls[node] for node in self._program.nodes if calls[node] and traits.flowing_inputs(node)}
        reached = {value for value in self.compiled_outputs if calls[value.node] in recorded}
        for node in reversed(self._program.nodes) if reached else ():
            if not reached.isdisjoint(node.outputs):
                passed = [value for at, value in enumerate(node.inputs) if traits.passes_gradient(node.op, at)]
                reached.update(value for value in passed if calls.get(value.node) == calls[node])
                found.update([node] * bool(passed))
        return found

    def tensors(self, values: Iterable[Value]) -> list[Allocation]:
        return [self._tensors[value] for value in values if value in self._tensors]

    def _take(self, value: Value) -> None:
        primitive = value.node and self._program.backend.mkldnn and traits.primitive(value.node)
        is_unknown = primitive and primitive.may_give_blocks and len(value.shape) > 2
        array = self.arrays[value] = Array(value.nbytes, VIEW_OF_BLOCKS if is_unknown else PLAIN)
        tensor = self._tensors[value] = Allocation(*array)
        self._given.add(tensor)

    def _view(self, node: Node) -> None:
        base, (view,) = node.inputs[0], node.outputs
        layout = self.arrays[base].layout
        self._tensors[view] = self._tensors[base]
        self.arrays[view] = Array(view.nbytes, VIEW_OF_BLOCKS if layout and view.shape != base.shape else layout)

    def _run(self, node: Node, handed_on: AbstractSet[Value], saves: bool) -> None:
        phase = self._program.phases[-1]
        cost = forward_cost(node, [self.arrays[value] for value in node.inputs], self._program.backend, saves)
        writes: list[Allocation] = []
        for value in node.outputs:
            array = self.arrays[value] = Array(value.nbytes, PLAIN if writes else cost.layout)
            self._tensors[value] = Allocation(*array, phase.compiled and value not in handed_on)
            writes.append(self._tensors[value])
        if cost.hidden:
            is_planned = phase.is_static if record_of(node.op).reserve else phase.compiled
            self.hidden[node] = Allocation(cost.hidden, PLAIN, is_planned)
            writes.append(self.hidden[node])
        self._program.add(node, cost, [self._tensors[value] for value in node.inputs], writes, False)

    def _save(self, node: Node) -> None:
        values = []
        if not node.is_view:
            values = [node.inputs[at] for at in traits.saved_inputs(node)]
            values += node.outputs if traits.saves_outputs(node) else ()
        self.saved_arrays[node] = [self.arrays[value] for value in values]
        self.saved[node] = [tensor for value in values if (tensor := self._tensors[value]) not in self._given]
        if node in self.hidden:
            self.saved[node].append(self.hidden[node])
