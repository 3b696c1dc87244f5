"""Notes calls on the tape, and gives the script deferred arrays for their results."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from typing import Any, Callable, Hashable, Iterable, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.graph import INFERRED
from ..graph.nodes import Operator, Spec
from ..internals import native, nesting
from ..internals.hooks import BackwardRequest
from ..internals.interrupts import held
from .deferred import SAME, Alias, Cell, View, alias_of, deferred
from .dispatching import Dispatcher
from .expansion import state_of
from .tape import Call, Invocation, Tape, Tensor
from .threads import thread

_LIBRARIES = (os.path.dirname(mx.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def _script_line() -> tuple[Any, int] | None:
    """By their modules' files, since MXNet generates its operators' functions from strings."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__file__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)


def signature_of(callee: Hashable, arguments: Iterable[Any]) -> Hashable:
    return callee, mx.autograd.is_recording(), *[each.shape for each in arguments if isinstance(each, NDArray)]


class Recorder(ABC):
    """The part of the tracer that knows nothing of blocks."""

    def __init__(self, tape: Tape, dispatcher: Dispatcher) -> None:
        self.tape, self.dispatcher = tape, dispatcher

    def tensor_of(self, array: NDArray) -> Tensor:
        alias = alias_of(array)
        return self.tape.capture(array) if alias is None else alias.tensor

    # The fast path

    def takes_fast_path(self, callee: Hashable, arguments: Sequence[Any], also: Sequence[NDArray] = ()) -> bool:
        """Whether the call belongs to a step that repeats an earlier one, and needs no tracing.

        It reads `also` too, in whatever shapes.
        """
        if (expected := thread.expected) is None:
            if thread.log is not None:
                thread.log[signature_of(callee, arguments)] += 1
            return False
        if expected.get(signature := signature_of(callee, arguments)) and not any(map(alias_of, (*arguments, *also))):
            expected[signature] -= 1
            return True
        self.dispatcher.leave_fast_path()
        return False

    def begins_fast_path(self, callee: Hashable, arguments: Sequence[Any]) -> bool:
        return thread.log is None and self.dispatcher.begin_fast_path(signature_of(callee, arguments))

    # Noting

    def _add(self, call: Call, specs: Sequence[Spec], flows: Iterable[bool], key: int) -> list[Tensor]:
        tensors, inputs = [Tensor(spec) for spec in specs], call.inputs
        in_graph = call.recording and any(tensor.in_graph for tensor in inputs)
        is_drawn = call.is_random or any(tensor.is_drawn for tensor in inputs)
        for tensor, flow in zip(tensors, flows):
            tensor.is_drawn = is_drawn
            tensor.call, tensor.producer, tensor.is_named = call, None if call.body else call, True
            tensor.in_graph, tensor.requires_grad = in_graph, in_graph and flow
        for tensor in inputs if in_graph and not call.is_view else ():
            tensor.base.is_saved = True
        for tensor in state_of(call):
            tensor.is_state = True
        call.set_outputs(tensors, specs)
        call.block, call.line = thread.blocks[-1] if thread.blocks else "", _script_line()
        with held(self.dispatcher.lock):
            if thread.step != self.tape.step:
                thread.step, thread.prefix = self.tape.step, len(self.tape.run)
            about = [(tensor.spec, tensor.requires_grad, tensor.grad_req) for tensor in inputs]
            call.kind = hash((key, call.recording, call.training, *about, *specs))
            call.prefix = thread.prefix = hash((thread.prefix, call.kind))
            self.tape.add(call)
            self.dispatcher.noted(call)
        return tensors

    def note_tensors(
        self, op: Operator, inputs: Sequence[Tensor], specs: Sequence[Spec], key: int | None = None
    ) -> list[Tensor]:
        call = Call(op, inputs, mx.autograd.is_recording(), mx.autograd.is_training())
        call.is_random = traits.is_random(op, call.training)
        flow = any(tensor.requires_grad and traits.passes_gradient(op, at) for at, tensor in enumerate(inputs))
        return self._add(call, specs, [flow] * len(specs), hash(traits.plan_key(op)) if key is None else key)

    def named(self, tensors: Sequence[Tensor], is_numpy_style: bool) -> list[NDArray]:
        return [deferred(Alias(self, Cell(tensor), tensor), is_numpy_style) for tensor in tensors]

    def note(
        self, op: Operator, arrays: Sequence[NDArray], specs: Sequence[Spec], is_numpy_style: bool = False
    ) -> list[NDArray]:
        return self.named(self.note_tensors(op, list(map(self.tensor_of, arrays)), specs), is_numpy_style)

    def note_view(self, base: Tensor, view: View) -> Tensor:
        call = Call(view.op, [base], view.recording, mx.autograd.is_training())
        call.is_view, call.entry = True, view.entry
        invocation, axis = view.entry or (None, None)
        whose = invocation and (invocation.fitting and invocation.fitting.serial, invocation.recording, axis)
        key = hash((view.op.name, view.shape, whose))
        return self._add(call, [base.spec._replace(shape=view.shape)], [base.requires_grad], key)[0]

    def view(self, array: NDArray, view: View, is_numpy_style: bool | None = None) -> NDArray:
        alias = alias_of(array)
        base = self.tape.capture(array) if alias is None else alias.tensor
        cell, path = (Cell(base), ()) if alias is None else (alias.cell, alias.path)
        cell.has_views = True
        style = isinstance(array, mx.np.ndarray) if is_numpy_style is None else is_numpy_style
        return deferred(Alias(self, cell, self.note_view(base, view), (*path, view)), style)

    def graph_break(self, name: str, run: Callable[..., Any], arrays: Sequence[NDArray]) -> Any:
        """`run(*arrays)` on real arrays, with the gradient flowing on through it."""
        styles = [isinstance(array, mx.np.ndarray) for array in arrays]

        def in_style(*given: NDArray) -> Any:
            return run(*(each.as_np_ndarray() if style else each for each, style in zip(given, styles)))

        result, call = self.dispatcher.run_graph_break(Operator(name), in_style, list(map(self.tensor_of, arrays)))
        if call is None:
            return result
        call.block, call.line = thread.blocks[-1] if thread.blocks else "", _script_line()
        tensors = iter(call.result.tensors)
        call.result.tensors = ()
        return nesting.mapped(
            lambda each: (
                self.named([next(tensors)], isinstance(each, mx.np.ndarray))[0] if isinstance(each, NDArray) else each
            ),
            result,
        )

    # Models without blocks

    def may_begin_bare(self, arrays: Sequence[NDArray]) -> bool:
        """Whether an operator on these would be the first that the script records in this step."""
        if thread.blocks or thread.expected is not None or thread.recorded_in == self.tape.step or not arrays:
            return False
        return (
            mx.autograd.is_recording() and not any(map(alias_of, arrays)) and self.dispatcher.covers_bare(arrays[0].ctx)
        )

    def begin_bare(self, key: int, arrays: Sequence[NDArray]) -> None:
        invocation = Invocation("the script's operators", None, True, False, is_bare=True)
        self.dispatcher.begin_call(None, invocation, str(arrays[0].ctx), signature_of(key, arrays))
        thread.is_open, thread.recorded_in, thread.bare = True, self.tape.step, invocation

    def input_of(self, array: NDArray) -> Tensor:
        if not thread.blocks:
            tensor = self.tensor_of(array)
            if thread.bare is None or not tensor.is_leaf or tensor.in_graph or not tensor.spec.shape:
                return tensor
            # The first data that a bare model reads is taken for its batch.
            invocation, thread.bare = thread.bare, None
            return self.note_view(tensor, View(SAME, tensor.spec.shape, True, (invocation, INFERRED)))
        tensor, entry = self.tensor_of(thread.sparse.get(id(array), array)), thread.entry
        is_loose = entry is not None and entry.breaks != self.tape.breaks and tensor.is_leaf and tensor.param is None
        if entry is not None and is_loose and entry.has_rows_of(tensor.spec.shape):
            # What follows a graph break must still be known as this call's, with its options and its rows.
            return self.note_view(tensor, View(SAME, tensor.spec.shape, True, entry[:2]))
        return tensor

    def before_write(self, handles: Iterable[int] | None) -> None:
        if not thread.is_off and self.tape.may_have_stored:
            self.dispatcher.before_write(None if handles is None else [native.storage_id(each) for each in handles])

    def before_waiting(self) -> None:
        if not thread.is_off:
            self.dispatcher.before_waiting()

    @abstractmethod
    def backward(self, request: BackwardRequest) -> None: ...
