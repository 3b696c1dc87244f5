"""Runs a program's steps, one imperative operator at a time. A part is a program too, on a machine of its own."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.nodes import Node, Operator, Value
from ..graph.operators.own import COEFFICIENTS, MOMENTS, STATISTICS
from ..graph.recipes import TRIFLE
from ..graph.rows import Rows
from ..internals import graphs, invoking, native
from ..internals.arrays import reshaped, spec_of, unallocated, zeros
from ..planning.program import Program, Stage, Step
from ..planning.scheduling import is_spilled
from ..planning.strategies import Part
from ..splitting.rewrites import DIVIDEND
from ..tracing.snapshots import Snapshot
from . import batchnorm
from .gradients import ParameterSums
from .masks import Mask
from .offloading import InNumpy, Spill
from .pacing import Awaited, Fences, side_by_side, together
from .parts import Borrowed, Filled, InMemory, Span, Stored, cast

_MULTIPLY = Operator("elemwise_mul"), Operator("broadcast_mul")


@dataclass
class Recording:
    """A forward pass whose backward pass is still to come."""

    is_by_position: bool = False  # its arrays go by their place in one node, and not by their values
    outputs: dict[Any, NDArray] = field(default_factory=dict)
    buffers: dict[Any, NDArray] = field(default_factory=dict)  # where the inputs' gradients will be
    rewrites: list[tuple[NDArray, NDArray]] = field(default_factory=list)
    is_reusable: bool = False  # backward leaves it whole
    is_spent: bool = False
    tensors: Sequence[Any] = ()


def _has_dense_buffer(array: NDArray) -> bool:
    return array.stype == "default" and array.grad is not None and array.grad.stype == "default"


def record_once(run: Callable[..., Sequence[NDArray]], inputs: Sequence[NDArray], flowing: Sequence[int]) -> Recording:
    """Of one node, by the positions of its inputs and outputs. It touches no parameter's buffer."""
    recording, inputs = Recording(is_by_position=True), [array.detach() for array in inputs]
    for at in flowing:
        with mx.autograd.pause():
            recording.buffers[at] = (
                mx.nd.zeros_like(inputs[at]) if inputs[at].stype != "default" else unallocated(spec_of(inputs[at]))
            )
        inputs[at] = graphs.as_variable(inputs[at], recording.buffers[at])
    recording.outputs = dict(enumerate(run(*inputs)))
    return recording


@dataclass
class Run:
    """What all machines share in one try at a program. Nothing of it reaches the tape unless the try succeeds."""

    snapshot: Snapshot
    sums: ParameterSums
    spill: Callable[[str], Spill]
    train_mode: bool = True
    retain: bool = False
    before_each: Callable[[Node], None] | None = None
    statistics: batchnorm.Statistics = field(default_factory=batchnorm.Statistics)
    masks: dict[int, Mask] = field(default_factory=dict)
    results: dict[int, Recording] = field(default_factory=dict)
    places: list[Stored] = field(default_factory=list)
    is_forward_only: bool = False
    may_queue: bool = False  # a part while the one before it runs
    has_left_the_plan: bool = False  # MXNet's own backward pass has begun, and cannot run again
    restore: Callable[[], None] | None = None  # the state that operators move by themselves

    def has_overwritten(self) -> bool:
        """Whether a second try would lack something."""
        is_spent = any(call.result and call.result.is_spent for call in self.snapshot.calls)
        return self.sums.has_overwritten or self.has_left_the_plan or is_spent

    def discard(self) -> None:
        self.statistics, self.masks, self.results = batchnorm.Statistics(), {}, {}
        if self.restore is not None:
            self.restore()


class Machine:
    def __init__(
        self,
        program: Program,
        run: Run,
        start: int = 0,
        part: Part | None = None,
        outer: Step | None = None,
    ) -> None:
        self.program, self._run, self._start, self._part = program, run, start, part
        self._is_first, self._is_last = (outer.is_first, outer.is_last) if outer else (True, True)
        self.values: dict[Value, Stored] = {}
        self.gradients: dict[Value, Stored] = {}
        self._rewritten: dict[Value, Stored] = {}
        self._held: dict[Stage, Recording] = {}
        self._at_hand: dict[Value, NDArray] = {}  # offloaded by the last step, and not yet dropped
        self._fences: dict[Step, Fences] = collections.defaultdict(Fences)
        self._filling: set[Value] = set()
        self._parted = {node for stage in program.stages if stage.sizes for node in stage.nodes}

    def run(self) -> Iterator[Awaited]:
        steps = self.program.steps
        groups = side_by_side(steps) if len(self.program.graph.busy_devices) > 1 else [[step] for step in steps]
        for group, following in zip(groups, [*(each[0] for each in groups[1:]), None]):
            for awaited in together([step.stage.run(step, self) for step in group]):
                for value in group[-1].fetches_ahead:
                    self.values[value].fetch_ahead(None)
                yield awaited
            self._filling.clear()
            for step in group:
                for value in step.releases:
                    self._drop(self.values.pop(value, None))
                for value in step.heads if step.differentiates and not step.zeros else ():
                    self._drop(self.gradients.pop(value, None))
            wanted = () if following is None or following.stage.sizes else following.reads
            self._at_hand = {
                value: array for value, array in self._at_hand.items() if value in step.makes and value in wanted
            }

    def seed(self, value: Value, gradient: NDArray | float) -> None:
        """Gives a head its gradient."""
        given = (
            Borrowed(value.spec, gradient.detach()) if isinstance(gradient, NDArray) else Filled(value.spec, gradient)
        )
        if value in self.gradients:
            self._add_gradient(value, given.read())
        else:
            self.gradients[value] = given

    # Whole values

    def _drop(self, stored: Stored | None) -> None:
        if stored in self._run.places:
            self._run.places.remove(stored)
            stored.close()

    def _offloaded(self, value: Value, dtype: np.dtype) -> Stored:
        self._run.places.append(self._run.spill(value.spec.device).place_for(value.spec._replace(dtype=dtype)))
        return self._run.places[-1]

    def _place_for(self, value: Value) -> Stored:
        if value in self.program.graph.streamed:
            return InNumpy(value.spec, is_in_a_file=len(self.program.graph.streamed) > 1 and value.nbytes > TRIFLE)
        return (
            self._offloaded(value, value.spec.dtype)
            if value in self.program.setting.offloaded
            else InMemory(value.spec)
        )

    def _stored(self, value: Value) -> Stored:
        if value not in self.values:
            tensor = self._run.snapshot.tensor_of(value)
            assert tensor.data is not None
            self.values[value] = InMemory(value.spec, graphs.detached(tensor.data))
            if tensor.rewritten is not None:
                self._rewritten[value] = InMemory(value.spec, tensor.rewritten.detach())
        return self.values[value]

    def _keep(self, value: Value, array: NDArray) -> None:
        if value in self.program.setting.offloaded:
            self.values[value], self._at_hand[value] = self._place_for(value), array
            self.values[value].write(array)
        else:
            self.values[value] = InMemory(value.spec, array)

    def _add_gradient(self, value: Value, gradient: NDArray, span: Span | None = None, is_summed: bool = False) -> None:
        if value in self._run.sums:
            return self._run.sums.add(value, gradient, span)
        if value in self.gradients:
            total = self.gradients[value]
            if isinstance(total, (Filled, Borrowed)):
                total = self.gradients[value] = InMemory(value.spec, total.read().copy())
            if span is None and value.spec.dtype == np.float16 == total.spec.dtype and isinstance(total, InMemory):
                total = self.gradients[value] = InMemory(
                    value.spec._replace(dtype=np.dtype("float32")), cast(total.array, "float32")
                )
            return total.write(gradient, span) if value in self._filling else total.add(gradient, span)
        is_away = is_spilled(value, self.program.setting, self._parted)
        if span is None and not is_away:
            self.gradients[value] = InMemory(value.spec, gradient)
            return None
        total = self.gradients[value] = self._offloaded(value, value.spec.dtype) if is_away else InMemory(value.spec)
        if is_summed:
            total.clear()
        elif span is not None:
            self._filling.add(value)
        return total.write(gradient, span)

    # Stages that run whole

    def forward(self, step: Step) -> Recording:
        recording, arrays, variables = Recording(), {}, set(step.variables)
        for value in (*step.reads, *step.zeros):
            array = zeros(value.spec) if value in step.zeros else self._at_hand.get(value)
            array = graphs.detached(self._stored(value).read() if array is None else array)
            if is_rewritten := bool(variables and value in self._rewritten):
                array = array.copy()
                recording.rewrites.append((array, self._rewritten[value].read()))
            if value in variables and value in self._run.sums:
                with mx.autograd.record():
                    array, buffer = self._run.sums.variable(value, array, not is_rewritten)
                recording.buffers.update({} if buffer is None else {value: buffer})
            elif value in variables:
                recording.buffers[value] = unallocated(value.spec)
                array = graphs.as_variable(array, recording.buffers[value])
            arrays[value] = array
        self._at_hand, array = {}, None
        try:
            self._evaluate(step, arrays, recording)
        finally:
            mx.autograd.set_recording(False)
        for value in step.makes:
            self._keep(value, arrays[value].detach())
        recording.outputs = {**{value: arrays[value] for value in step.heads}, **recording.outputs}
        return recording

    def _evaluate(self, step: Step, arrays: dict[Value, NDArray], recording: Recording) -> None:
        recorded, before_each, mode = step.recorded, self._run.before_each, None
        for node, unneeded in step.order:
            if before_each is not None:
                before_each(node)
            if mode != (mode := (node in recorded, node.training)):
                mx.autograd.set_recording(mode[0])
                mx.autograd.set_training(mode[1])
            arrays.update(zip(node.outputs, self._apply(step, node, [arrays[value] for value in node.inputs])))
            if node.op.name == MOMENTS and node.outputs[0] in step.heads:
                # Their gradient is made by hand, so their input is the head that stands for them.
                recording.outputs[node.outputs[0]] = arrays[node.inputs[0]]
            for value in unneeded:
                del arrays[value]

    def _operator(self, node: Node) -> Operator:
        return node.op.bound(self._run.snapshot.calls[node.origin].op)

    def _apply(self, step: Step, node: Node, inputs: list[NDArray]) -> Sequence[NDArray]:
        name, run = node.op.name, self._run
        if traits.runs_as_view(node):
            return invoking.apply(node.op, True, inputs, node.outputs[0].spec)
        op = self._operator(node)
        if name == MOMENTS:
            with mx.autograd.pause():
                return (
                    [run.statistics.moments(node, self._start, inputs[0].detach())]
                    if step.is_first and self._is_first
                    else inputs
                )
        if DIVIDEND in op.attrs:
            scale = op.get("grad_scale", 1) * op.get(DIVIDEND) / max(1, int(inputs.pop().asscalar()))
            op = Operator(name, {**{key: op.attrs[key] for key in op.attrs if key != DIVIDEND}, "grad_scale": scale})
        if name == STATISTICS:
            run.statistics.note(node, *inputs)
            return inputs[:1]
        if name == COEFFICIENTS:
            return batchnorm.coefficients(op, *inputs)
        if name == "BatchNorm" and traits.is_live_batchnorm(op, node.training):
            return run.statistics.normalise(node, op, self._start, *inputs)
        if traits.drops_out(op, node.training) and (mask := self._mask(step, node)) is not None:
            return invoking.invoke(_MULTIPLY[bool(op.integers("axes"))], [inputs[0], mask])
        if name == "dot" and node.inputs[0].spec.stype == "csr" and _has_dense_buffer(inputs[1]):
            # Behind a view the gradient may be sparse. Otherwise MXNet would make the matrix dense to find it.
            inputs[1] = reshaped(inputs[1], node.inputs[1].shape)
        return invoking.apply(op, False, inputs, node.outputs[0].spec)

    def _mask(self, step: Step, node: Node) -> NDArray | None:
        """None if the node runs this once, and can draw for itself."""
        run, call = self._run, self._run.snapshot.calls[node.origin]
        mask = call.mask or run.masks.get(node.origin)
        if mask is None and step.is_last and self._is_last and node.origin not in self.program.graph.lasting:
            return None
        if mask is None:
            mask = run.masks[node.origin] = Mask(call.op, call.specs[0])
        part = self._part
        span = Span(part.rows[node.origin], self._start, self._start + part.size) if part else None
        with mx.autograd.pause():
            return mask.of(span)

    def forward_once(self, step: Step) -> Recording:
        (node,), run = step.stage.nodes, self._run
        result = run.snapshot.calls[node.origin].result or run.results.get(node.origin)
        if result is None:
            op, flowing = self._operator(node), traits.flowing_inputs(node)

            def apply(*inputs: NDArray) -> Sequence[NDArray]:
                with (mx.autograd.record if flowing else mx.autograd.pause)(node.training):
                    return invoking.apply(op, False, inputs, node.outputs[0].spec)

            result = run.results[node.origin] = record_once(
                apply, [self._stored(each).read() for each in node.inputs], flowing
            )
        for at, value in enumerate(node.outputs):
            if value in step.makes:
                self._keep(value, result.outputs[at].detach())
        return result

    def hold(self, stage: Stage, recording: Recording) -> None:
        self._held[stage] = recording

    def held(self, stage: Stage) -> Recording:
        return self._held.pop(stage)

    def backward(self, step: Step, recording: Recording) -> None:
        run = self._run
        heads: dict[Value, tuple[NDArray, NDArray]] = {}
        if run.is_forward_only:
            return
        is_once = recording.is_by_position
        for value in step.heads:
            assert value.node is not None
            array = recording.outputs[value.node.outputs.index(value)] if is_once else recording.outputs.pop(value)
            gradient, key = cast(self.gradients[value].read(), value.spec.dtype), value
            if value.node.op.name == MOMENTS:
                gradient, key = (
                    run.statistics.moments_gradient(value.node, self._start, array.detach(), gradient),
                    value.node.inputs[0],
                )
            if key in heads:
                gradient = mx.nd.elemwise_add(gradient, heads[key][1])
            heads[key] = array, gradient
        for old, new in recording.rewrites:  # plain Gluon's backward pass would see what has been written since
            new.copyto(old)
        run.sums.begin()
        arrays, gradients = map(list, zip(*heads.values()))
        del heads, array, gradient
        retain = is_once and (run.retain or recording.is_reusable)
        recording.is_spent = not retain
        with native.unbulked_backward():
            graphs.backward(arrays, gradients, retain, run.train_mode)
        del arrays, gradients
        for key, buffer in recording.buffers.items():
            value = step.stage.nodes[0].inputs[key] if is_once else key
            if value in step.variables:
                self._add_gradient(value, buffer.copy() if retain else buffer)

    # Stages that run in parts

    def run_part(self, step: Step, part: Part, start: int, next_size: int) -> Iterator[Awaited]:
        def span(rows: Rows | None) -> Span | None:
            return rows and Span(rows, start, start + part.size)

        machine = Machine(part.program, self._run, start, part, step)
        for own, (value, rows) in part.inputs.items():
            machine.values[own] = InMemory(own.spec, self._stored(value).read(span(rows)))
            if value in self._rewritten:
                machine._rewritten[own] = InMemory(own.spec, self._rewritten[value].read(span(rows)))
        for own in () if self._run.is_forward_only else part.program.graph.heads:
            value, rows, weight = part.outputs[own]
            gradient = cast(self.gradients[value].read(span(rows)), own.spec.dtype)
            machine.gradients[own] = Borrowed(own.spec, gradient if weight == 1 else gradient * weight)
        # Backward begins with operators that read these alone.
        self._fences[step].hold_back(each.read() for each in machine.gradients.values())
        cut_up = [(self._stored(value), rows) for value, rows in part.inputs.values()]
        heads = [part.outputs[own] for own in machine.gradients]
        for stored, rows in (*cut_up, *((self.gradients[value], rows) for value, rows, _ in heads)):
            if rows and next_size:
                stored.fetch_ahead(Span(rows, start + part.size, start + part.size + next_size))
        yield from itertools.islice(work := machine.run(), len(part.program.steps) - 1)
        collections.deque(work, maxlen=0)  # its last step is waited for together with the joins
        for own in part.program.graph.targets:
            value, rows, weight = part.outputs[own]
            self._join(value, machine.values.pop(own).read(), span(rows), weight, start + part.size == part.count)
        cuts = collections.Counter(value for value, _ in part.inputs.values())
        for own, (value, rows) in part.inputs.items():
            if own in machine.gradients:
                self._add_gradient(value, machine.gradients.pop(own).read(), span(rows), cuts[value] > 1)
        del machine
        is_queued = next_size and self._can_queue(step, part)
        yield self._fences[step].end_part(self._arrays_of(step)) if is_queued else None

    def _can_queue(self, step: Step, part: Part) -> bool:
        """Whether all that takes memory in the next part reads what a fence can hold back."""
        values = (*step.reads, *step.makes, *step.heads, *step.variables)
        unfenced = [own for node in part.program.graph.nodes if not node.inputs for own in node.outputs]
        for own in part.program.graph.heads:
            unfenced += [own] * isinstance(self.gradients.get(part.outputs[own][0]), Filled)
        return (
            self._run.may_queue
            and self.program.setting.offloaded.isdisjoint(values)
            and not any(self._run.snapshot.calls[origin].mask or origin in self._run.masks for origin in part.rows)
            and sum(own.nbytes for own in unfenced) <= TRIFLE
        )

    def _arrays_of(self, step: Step) -> list[NDArray]:
        stored = [self.values.get(each) for each in (*step.reads, *step.makes)]
        stored += [self.gradients.get(each) for each in (*step.heads, *step.variables)]
        return [each.array for each in stored if isinstance(each, InMemory)] + self._run.sums.buffers(step.variables)

    def _join(self, value: Value, array: NDArray, span: Span | None, weight: float, is_last: bool) -> None:
        if span is not None:
            if value not in self.values:
                self.values[value] = self._place_for(value)
            return self.values[value].write(array, span)
        dtype = np.dtype("float32") if value.spec.dtype == np.float16 else value.spec.dtype
        array = cast(array, dtype) if weight == 1 else cast(array, dtype) * weight
        if value in self.values:
            array = array + self.values[value].read()
        self.values[value] = InMemory(value.spec, array)
        return self._keep(value, cast(array, value.spec.dtype)) if is_last else None
