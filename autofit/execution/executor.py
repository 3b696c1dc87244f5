"""Runs a program's steps. A part is a program too, with an executor of its own.

A step is a few calls of compiled graphs. Its device's `Lane` holds it back until the step before it has ended, so the
script's thread runs ahead of the device, and memory is still taken in the plan's order.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Iterator, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.graph import device_of
from ..graph.nodes import Node, Operator, Value
from ..graph.operators.own import COEFFICIENTS, DIVIDEND, LOOKUP, MOMENTS, STATISTICS
from ..internals import graphs, in_place, invoking, native
from ..internals.arrays import reshaped, unallocated, zeros
from ..internals.compiling import compiled
from ..planning.micro_batches import MicroBatches
from ..planning.program import Action, Program, Stage, Step
from ..planning.strategies import NotReplayable
from . import away, layered, softmax
from .driver import Driver, Within
from .lowering import Executable, Executables, Lowered
from .masks import Mask
from .pacing import Awaited, Lane, side_by_side, together
from .parts import Span, added, cast
from .run import Recording, Run, record_once
from .values import Values


def _has_dense_buffer(array: NDArray) -> bool:
    return array.stype == "default" and array.grad is not None and array.grad.stype == "default"


class Executor:
    def __init__(self, program: Program, executables: Executables, run: Run, within: Within | None = None) -> None:
        self.program, self.values = program, Values(program, run)
        self._executables, self._run, self._within = executables, run, within
        self._start = within and within.place
        self._held: dict[Stage, Recording] = {}

    def run(self) -> Iterator[Awaited]:
        """Queues the steps, and yields what must have ended before it goes on."""
        steps, devices = self.program.steps, self.program.graph.busy_devices
        for group in side_by_side(steps) if len(devices) > 1 else ([step] for step in steps):
            lanes = [
                self._run.lane(devices[0] if len(devices) == 1 else device_of(step.stage.nodes[0])) for step in group
            ]
            yield from together(list(map(self._step, group, lanes)))
            for step in group:
                self.values.end_step(step)
            if len(devices) > 1:  # a lane orders the work of one device only
                yield None
            elif self._within is None or group[0] is not steps[-1]:  # a part ends with its joins
                yield lanes[0].end_piece(downloads_go_on=group[0].downloads_go_on or self._within is not None)

    def _step(self, step: Step, lane: Lane) -> Iterator[Awaited]:
        stage = step.stage
        if isinstance(stage, MicroBatches):
            yield from Driver(step, stage, self.values, self._run, lane).run(self._for_a_part, self._within)
        elif isinstance(stage, NotReplayable):
            waits = [None] * (not traits.can_be_compiled(stage.nodes[0]))  # it may be Python's, and do anything
            yield from waits
            recording = self._forward_once(step, lane)
            if step.differentiates:
                self._backward(step, recording, lane)
            del recording
            yield from waits
        elif step.action is Action.BACKWARD:
            self.values.fetch_ahead(step, {})
            self._backward(step, self._held.pop(stage), lane)
        else:
            masks = self._masks(step)
            executable = self._executable(step, masks)
            if executable.starts_by_itself:
                yield None
            recording = self._forward(step, executable, masks, lane)
            if step.action is Action.RECORD:
                self._held[stage] = recording
            elif step.differentiates:
                self._backward(step, recording, lane)

    def _for_a_part(self, within: Within) -> Executor:
        return Executor(within.part.program, self._executables, self._run, within)

    # Stages that run whole

    def _is_first(self, step: Step) -> bool:
        return step.is_first and (self._within is None or self._within.is_first)

    def _masks(self, step: Step) -> dict[Node, Mask]:
        """Of the step's Dropouts. One that runs this once on each row has none, and draws for itself."""
        run, within, found = self._run, self._within, {}
        is_once = step.is_last and (within is None or (within.step.is_last and not within.region.reaches))
        for node in step.dropouts:
            call, key = run.snapshot.calls[node.origin], traits.mask_key(node)
            if mask := call.mask or run.masks.get(key):
                found[node] = mask
            elif not is_once or node.origin in self.program.graph.lasting:
                found[node] = run.masks[key] = Mask(run.operator(node), call.specs[0])
        return found

    def _span_of(self, dropout: Node) -> Span | None:
        if self._within is None:
            return None
        node, rows = self._within.part.dropouts[traits.mask_key(dropout)]
        return Span(rows, *self._within.region.reach(node).made)

    def _executable(self, step: Step, masks: dict[Node, Mask]) -> Executable:
        config = self.program.config if self._run.compiles else replace(self.program.config, compiles=False)
        return self._executables.of(step, config, frozenset(masks), self._is_first(step), self._run.operator)

    def _forward(self, step: Step, executable: Executable, masks: dict[Node, Mask], lane: Lane) -> Recording:
        recording = Recording(is_compiled=executable.is_compiled, not_in_place=executable.not_in_place)
        bits = {node: (mask.table, mask.bits(self._span_of(node), lane)) for node, mask in masks.items()}
        arrays = self._inputs(step, executable, recording)
        lane.hold_back([arrays[value] for value in executable.first_read])
        self.values.fetch_ahead(step, arrays)
        try:
            for segment, lowered in executable.segments:
                mx.autograd.set_recording(segment.is_recorded)
                mx.autograd.set_training(segment.nodes[0].training)
                if lowered is not None:
                    arrays.update(zip(segment.outputs, self._call(lowered, [arrays[v] for v in segment.inputs], bits)))
                for node in () if lowered else segment.nodes:
                    if node.op.name == LOOKUP:
                        arrays[node.outputs[0]] = self._look_up(node, arrays[node.inputs[0]], recording, lane)
                        continue
                    arrays.update(zip(node.outputs, self._apply(step, node, [arrays[v] for v in node.inputs], bits)))
                    if node.op.name == MOMENTS and node.outputs[0] in step.heads:
                        # Their gradient is made by hand, so their input is the head that stands for them.
                        recording.outputs[node.outputs[0]] = arrays[node.inputs[0]]
                for value in segment.unneeded:
                    arrays.pop(value, None)  # a table is not among them
        finally:
            mx.autograd.set_recording(False)
        lane.end([arrays[value] for value in (*step.makes, *step.heads)])
        for value in step.makes:
            self.values.keep(value, graphs.detached(arrays[value]))
        recording.outputs = {**{value: arrays[value] for value in step.heads}, **recording.outputs}
        return recording

    def _inputs(self, step: Step, executable: Executable, recording: Recording) -> dict[Value, NDArray]:
        """The arrays that the step reads. Weights are bound once for all parts, which is most of Python's work."""
        values, sums, variables = self.values, self._run.sums, executable.variables
        shared = self._run.leaves.get(step)
        arrays = dict(shared or ())
        for value in executable.inputs - arrays.keys():
            array = graphs.detached(zeros(value.spec) if value in step.zeros else values.whole(value))
            if is_rewritten := bool(variables and value in values.rewritten):
                array = array.copy()
                recording.rewrites.append((array, values.rewritten[value].read()))
            if value in variables and value in sums:
                array, buffer = sums.variable(value, array, not is_rewritten)
                recording.buffers.update({} if buffer is None else {value: buffer})
            elif value in variables:
                recording.buffers[value] = unallocated(value.spec)
                array = graphs.as_variable(array, recording.buffers[value])
            arrays[value] = array
        if shared is None and self._within is not None:
            own = {
                *self._within.part.cut,
                *(carry.given for carry in self._within.part.carries),
                *recording.buffers,
                *values.rewritten,
            }
            self._run.leaves[step] = {v: array for v, array in arrays.items() if v.node is None and v not in own}
        if guarded := executable.aliased.union(sums.behind_views.intersection(variables)):
            # Behind a view, the operator writes the gradient afresh, and the view's backward pass delivers it.
            with mx.autograd.record():
                arrays.update({value: reshaped(arrays[value], value.shape) for value in guarded})
        return arrays

    def _look_up(self, node: Node, indices: NDArray, recording: Recording, lane: Lane) -> NDArray:
        run, table = self._run, node.inputs[1]
        data = graphs.detached(run.snapshot.tensor_of(table).data)
        rows, lookup = away.look_up(node.outputs[0], table, indices, data)
        recording.lookups += filter(None, [lookup])
        if table.origin in run.on_host.only_looked_up:
            run.on_host.clear(table.origin, lane)  # now, so that the host does it while the card works
        return rows

    def _call(
        self, lowered: Lowered, inputs: list[NDArray], bits: dict[Node, tuple[NDArray, NDArray]]
    ) -> list[NDArray]:
        statistics = self._run.statistics
        inputs += [array for spec in lowered.scratch for array in statistics.scratch(spec)]
        inputs += [graphs.detached(array) for node in lowered.masked for array in bits[node]]
        outputs = lowered.graph(inputs)
        if lowered.measured:
            statistics.note(lowered.measured, graphs.detached(outputs.pop()))
        return outputs

    def _apply(
        self, step: Step, node: Node, inputs: list[NDArray], bits: dict[Node, tuple[NDArray, NDArray]]
    ) -> Sequence[NDArray]:
        """One operator that is in no compiled graph."""
        name, run = node.op.name, self._run
        if run.before_each is not None:
            run.before_each(node)
        if traits.runs_as_view(node):
            return invoking.apply(node.op, True, inputs, node.outputs[0].spec)
        op = run.operator(node)
        if name == MOMENTS:
            return [run.statistics.moments(node, self._start, inputs[0])] if self._is_first(step) else inputs
        if name in softmax.EXPANDED:
            return compiled(softmax.alone(node), copy=node.inputs[0].spec)(inputs)
        if name == COEFFICIENTS:
            return layered.coefficients(op, node.outputs[0].spec, inputs)
        if name == STATISTICS:
            run.statistics.note_whole(node, inputs, self._is_first(step))
            return inputs[:1]
        if name == "BatchNorm" and traits.is_live_batchnorm(op, node.training):
            return run.statistics.normalise(node, op, inputs, self._is_first(step))
        if node in bits:
            return [Mask.apply(op, inputs[0], *bits[node])]
        if DIVIDEND in op.attrs:
            scale = op.get("grad_scale", 1) * op.get(DIVIDEND) / max(1, int(inputs.pop().asscalar()))
            op = Operator(name, {**{key: op.attrs[key] for key in op.attrs if key != DIVIDEND}, "grad_scale": scale})
        if name == "dot" and node.inputs[0].spec.stype == "csr" and _has_dense_buffer(inputs[1]):
            # Behind a view the gradient may be sparse. Otherwise MXNet would make the matrix dense to find it.
            inputs[1] = reshaped(inputs[1], node.inputs[1].shape)
        return invoking.apply(op, False, inputs, node.outputs[0].spec)

    def _forward_once(self, step: Step, lane: Lane) -> Recording:
        (node,), run = step.stage.nodes, self._run
        result = run.snapshot.calls[node.origin].result or run.results.get(node.origin)
        if result is None:
            op, flowing = run.operator(node), traits.flowing_inputs(node)

            def apply(*inputs: NDArray) -> Sequence[NDArray]:
                with (mx.autograd.record if flowing else mx.autograd.pause)(node.training):
                    return invoking.apply(op, False, inputs, node.outputs[0].spec)

            lane.hold_back(inputs := list(map(self.values.whole, node.inputs)))
            result = run.results[node.origin] = record_once(apply, inputs, flowing)
            lane.end(result.outputs.values())
        for at, value in enumerate(node.outputs):
            if value in step.makes:
                self.values.keep(value, result.outputs[at].detach())
        return result

    def _heads(self, step: Step, recording: Recording, lane: Lane) -> tuple[list[NDArray], list[NDArray]]:
        """The arrays from which the backward pass starts, and their gradients."""
        arrived = [self.values.gradients[value].read() for value in step.heads]
        lane.hold_back(arrived)
        heads: dict[Value, tuple[NDArray, NDArray]] = {}
        for value, gradient in zip(step.heads, arrived):
            node, outputs = value.node, recording.outputs
            assert node is not None
            array = outputs[node.outputs.index(value)] if recording.is_by_position else outputs.pop(value)
            gradient, key = cast(gradient, value.spec.dtype), value
            if node.op.name == MOMENTS:
                gradient, key = (
                    self._run.statistics.moments_gradient(node, self._start, array, gradient),
                    node.inputs[0],
                )
            heads[key] = array, added(gradient, heads[key][1]) if key in heads else gradient
        return [array for array, _ in heads.values()], [gradient for _, gradient in heads.values()]

    def _backward(self, step: Step, recording: Recording, lane: Lane) -> None:
        run, is_once = self._run, recording.is_by_position
        if run.is_forward_only:
            return
        for old, new in recording.rewrites:  # plain Gluon's backward pass would see what has been written since
            new.copyto(old)
        run.sums.begin()
        retain = is_once and (run.retain or recording.is_reusable)
        with contextlib.ExitStack() as stack:
            if not is_once and step.lets_go(self.program.config.backend):
                stack.enter_context(lane.closed())
            if not recording.is_compiled:
                stack.enter_context(native.unbulked_backward())
            for name in recording.not_in_place:
                stack.enter_context(in_place.forbidden_in_backward(name))
            heads = self._heads(step, recording, lane)
            self.values.drop_heads(step)
            recording.is_spent = not retain
            graphs.backward(*heads, retain, run.train_mode)
            del heads
        lane.end(recording.buffers.values(), {} if is_once else run.sums.collect(step))
        values = [step.stage.nodes[0].inputs[key] if is_once else key for key in recording.buffers]
        for value, buffer in zip(values, recording.buffers.values()):
            if value in step.variables:
                self.values.add_gradient(value, buffer.copy() if retain else buffer)
        for lookup in recording.lookups:
            if lookup.table in run.on_host:
                run.on_host.scatter(lookup, lane)
            else:
                table = run.snapshot.tensor_of(lookup.table)
                run.sums.add(run.snapshot.value_of(table), away.sparse_gradient(lookup, table, lane))
        sums = *self.values.on_device((), values), *run.sums.buffers(values)
        lane.end([*sums, *(each.gradient for each in recording.lookups)])
