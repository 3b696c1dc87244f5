"""Turns the script's calls into the tape.

Tracing starts at the call of a block, whose arguments become deferred arrays, and spreads to whatever reads those. What
cannot be traced is a barrier: its inputs are computed whole, and it runs at once.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import sys
import weakref
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping, Protocol, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.ndarray import NDArray

from ..errors import UsageError
from ..graph import traits
from ..graph.graph import INFERRED
from ..graph.nodes import Operator, Spec
from ..internals import blocks, casts, hooks, in_place, native, nesting
from ..internals.hooks import BackwardRequest, Original
from ..internals.interrupts import held
from ..internals.monitors import monitor_of
from . import arguments, imperative
from .deferred import SAME, Alias, Cell, View, alias_of, as_variable, deferred
from .tape import Call, Invocation, Tape, Tensor
from .templates import Body, Template, state_of
from .threads import Argument, is_inside_a_block, keeping, thread, untraced

__all__ = ["Tracer", "is_inside_a_block", "untraced"]

_LIBRARIES = (os.path.dirname(mx.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_FUNCTION = "forward_backward"
_BACKWARD = 0  # as a callee
_COMPILED = Operator("CachedOp")


class Engine(Protocol):
    """What decides when the tape runs, and runs it."""

    lock: Any

    def covers(self, block: Block, args: Sequence[Any], is_outermost: bool) -> Any:
        """The block's fitting, True if it is traced without one, or None."""

    def covers_bare(self, ctx: mx.Context) -> bool: ...

    def begin_call(self, block: Block | None, invocation: Invocation, device: str, signature: Hashable) -> None: ...

    def begin_routine(self, signature: Hashable) -> bool:
        """Whether a step begins with this call that goes straight through."""

    def leave_routine(self) -> None: ...

    def run_straight(self, request: BackwardRequest, is_last: bool) -> None: ...

    def before_marking(self) -> None: ...

    def default_batch_axis(self) -> Any: ...

    def end_call(self) -> None: ...

    def noted(self, call: Call) -> None: ...

    def read(self, tensor: Tensor) -> np.ndarray: ...

    def expose(self, tensor: Tensor) -> NDArray:
        """Its data, for code that is not traced."""

    def run_barrier(
        self, op: Operator, run: Callable[..., Any], inputs: Sequence[Tensor]
    ) -> tuple[Any, Call | None]: ...

    def backward(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None: ...

    def before_write(self, storages: Iterable[int] | None) -> None: ...

    def before_draw(self, device: str | None = None, is_seed: bool = False) -> None: ...

    def before_waiting(self) -> None: ...

    def initialise(self, original: Original, param: Parameter) -> None: ...

    def distrust(self, param: Parameter) -> None: ...


def _script_line() -> tuple[Any, int] | None:
    """By their modules' files, since MXNet generates its operators' functions from strings."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__file__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)


def _within_reach(function: Any) -> list[Any]:
    """What the backward method of an `autograd.Function` can name."""
    found = list(vars(function).values())
    with contextlib.suppress(TypeError, ValueError):  # it is no Python function, or a name is not bound yet
        names = inspect.getclosurevars(function.backward)
        found += [*names.nonlocals.values(), *names.globals.values()]
    return found


def _signature(callee: Hashable, arguments: Iterable[Any]) -> Hashable:
    return callee, mx.autograd.is_recording(), *[each.shape for each in arguments if isinstance(each, NDArray)]


class Tracer:
    def __init__(self, tape: Tape, engine: Engine) -> None:
        self.tape, self.engine = tape, engine
        self._templates: weakref.WeakKeyDictionary[HybridBlock, Template] = weakref.WeakKeyDictionary()
        self._functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # recorded ones
        self._not_in_place: set[str] = set()
        self._mends = contextlib.ExitStack()

    def tensor_of(self, array: NDArray) -> Tensor:
        alias = alias_of(array)
        return self.tape.capture(array) if alias is None else alias.tensor

    # Routines

    def goes_straight(self, callee: Hashable, arguments: Sequence[Any], also: Sequence[NDArray] = ()) -> bool:
        """Whether the call belongs to a step that repeats an earlier one, and needs no tracing.

        It reads `also` too, in whatever shapes.
        """
        if (expected := thread.expected) is None:
            if thread.log is not None:
                thread.log[_signature(callee, arguments)] += 1
            return False
        if expected.get(signature := _signature(callee, arguments)) and not any(map(alias_of, (*arguments, *also))):
            expected[signature] -= 1
            return True
        self.engine.leave_routine()
        return False

    def begins_routine(self, callee: Hashable, arguments: Sequence[Any]) -> bool:
        return thread.log is None and self.engine.begin_routine(_signature(callee, arguments))

    def _block_goes_straight(self, block: Block, args: tuple[Any, ...]) -> bool:
        is_watched = thread.expected is not None or thread.log is not None
        if thread.blocks and not is_watched:
            return False
        arguments = list(nesting.leaves(args))
        if is_watched or self.begins_routine(id(block), arguments):
            return self.goes_straight(id(block), arguments)
        return False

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
        with held(self.engine.lock):
            if thread.step != self.tape.step:
                thread.step, thread.prefix = self.tape.step, len(self.tape.run)
            about = [(tensor.spec, tensor.requires_grad, tensor.grad_req) for tensor in inputs]
            call.kind = hash((key, call.recording, call.training, *about, *specs))
            call.prefix = thread.prefix = hash((thread.prefix, call.kind))
            self.tape.add(call)
            self.engine.noted(call)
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

    def barrier(self, name: str, run: Callable[..., Any], arrays: Sequence[NDArray]) -> Any:
        """`run(*arrays)` on real arrays, with the gradient flowing on through it."""
        styles = [isinstance(array, mx.np.ndarray) for array in arrays]

        def in_style(*given: NDArray) -> Any:
            return run(*(each.as_np_ndarray() if style else each for each, style in zip(given, styles)))

        result, call = self.engine.run_barrier(Operator(name), in_style, list(map(self.tensor_of, arrays)))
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
        return mx.autograd.is_recording() and not any(map(alias_of, arrays)) and self.engine.covers_bare(arrays[0].ctx)

    def begin_bare(self, key: int, arrays: Sequence[NDArray]) -> None:
        invocation = Invocation("the script's operators", None, True, False, is_bare=True)
        self.engine.begin_call(None, invocation, str(arrays[0].ctx), _signature(key, arrays))
        thread.is_open, thread.recorded_in, thread.bare = True, self.tape.step, invocation

    # Blocks

    def call_block(self, original: Original, block: Block, *args: Any) -> Any:
        if thread.is_off or self._block_goes_straight(block, args):
            return original(block, *args)
        return self.enter(block, args, functools.partial(original, block))

    def enter(self, block: Block, args: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        fitting = self.engine.covers(block, args, not thread.blocks) if thread.fitting is None else None
        if not fitting and not thread.blocks:
            return run(*args)
        is_net = fitting not in (None, True) and fitting.net is block
        batch_axis = fitting.options.batch_axis if fitting and is_net else None
        if fitting is True and (default := self.engine.default_batch_axis()) is not None:
            batch_axis = default if arguments.matches(default, args) else None
        return self._inside(block.name, block, fitting, args, run, batch_axis)

    def enter_function(self, fitting: Any, function: Callable[..., Any], args: tuple[Any, ...], batch_axis: Any) -> Any:
        """Traces a function as if it were a call of the net."""
        if self._block_goes_straight(fitting.net, args):
            return function(*args)
        return self._inside(_FUNCTION, fitting.net, fitting, args, function, batch_axis)

    def _inside(
        self, name: str, block: Block, fitting: Any, args: Any, run: Callable[..., Any], batch_axis: Any
    ) -> Any:
        outer = thread.blocks
        arrays = [each for each in nesting.leaves(args) if isinstance(each, NDArray)] if fitting else []
        own = None if fitting is True or not arrays else fitting
        with keeping("blocks", "fitting", "entry", "sparse"):
            stand_ins = self._begin(block, own, args, arrays, batch_axis) if arrays else {}
            thread.blocks, thread.fitting = (*outer, name), own or thread.fitting
            try:
                with arguments.standing_in(args, stand_ins) if stand_ins else contextlib.nullcontext(args) as given:
                    result = run(*given)
            except mx.MXNetError as error:
                blamed = arguments.blame(error, arrays)
                if blamed is error:
                    raise
                raise blamed from None
        if not outer:
            self.engine.end_call()
        return result

    def _begin(
        self, block: Block, fitting: Any, args: tuple[Any, ...], arrays: list[NDArray], batch_axis: Any
    ) -> dict[int, NDArray]:
        """Gives the deferred array that stands in for each argument, by its id."""
        if fitting is None and any(map(alias_of, arrays)):
            return {}  # it carries on what another block began, as a loss does
        axes = [INFERRED] * len(arrays) if batch_axis is None else arguments.given_axes(batch_axis, args)
        if batch_axis is not None:
            arguments.rows_of([array.shape for array in arrays], axes)
        name = f"{type(block).__name__} ({block.name or 'unnamed'})"
        is_net = fitting is not None and fitting.net is block
        invocation = Invocation(name, fitting, mx.autograd.is_recording(), is_net)
        if not thread.blocks:
            self.engine.begin_call(block, invocation, str(arrays[0].ctx), _signature(id(block), arrays))
        if invocation.recording and fitting is not None:
            fitting.note_training_call(is_net)
        thread.is_open = True
        if invocation.recording:
            thread.recorded_in, thread.bare = self.tape.step, None
        entries = ((axis, array.shape) for array, axis in zip(arrays, axes) if axis is not None)
        thread.entry = next((Argument(invocation, *each, self.tape.breaks) for each in entries), None)
        wrapped: dict[int, NDArray] = {}
        for array, axis in zip(arrays, axes):
            if id(array) not in wrapped and 0 not in array.shape:
                wrapped[id(array)] = self.view(array, View(SAME, array.shape, True, (invocation, axis)))
        # A sparse array keeps its class, so its entry is looked up when an operator reads it.
        thread.sparse = {
            id(array): wrapped.pop(id(array)) for array in arrays if array.stype != "default" and id(array) in wrapped
        }
        return wrapped

    def call_hybridized(self, original: Original, block: HybridBlock, *args: Any) -> Any:
        if thread.is_off:
            return original(block, *args)
        if self.goes_straight(blocks.graph_identity(block), list(nesting.leaves(args))):
            with untraced():
                return original(block, *args)

        def run(*args: Any) -> Any:
            if not thread.blocks and not any(map(alias_of, nesting.leaves(args))):
                return original(block, *args)
            return blocks.call_rerouted(original, block, args, functools.partial(self._note_compiled, block))

        return run(*args) if thread.blocks else self.enter(block, args, run)

    def _note_compiled(self, block: HybridBlock, compiled: Any, symbol: mx.sym.Symbol, *arrays: NDArray) -> Any:
        template = self._templates.get(block)
        if (
            template is None
            or template.symbol is not symbol
            or template.is_static != blocks.allocates_statically([block])
        ):
            template = self._templates[block] = Template(symbol, blocks.allocates_statically([block]))
            for name in template.wrong_in_place - self._not_in_place:
                self._not_in_place.add(name)
                self._mends.enter_context(in_place.forbidden_in_backward(name))
            blocks.drop_compiled([block] * bool(template.wrong_in_place))  # it may have planned its buffers already
        inputs = list(map(self.input_of, arrays))
        specs = template.layout(tuple([tensor.spec for tensor in inputs]))
        if specs is None:
            self.engine.before_draw()
            return self.barrier(_COMPILED.name, compiled, arrays)
        call = Call(_COMPILED, inputs, mx.autograd.is_recording(), mx.autograd.is_training())
        flows = template.flows(tuple([call.recording and tensor.requires_grad for tensor in inputs]))
        call.body = Body(compiled, template, specs, flows, monitor_of(block))
        call.is_random = template.facts[call.training].is_random
        heads = template.heads
        made = self._add(call, [specs[n][i] for n, i in heads], [flows[n] for n, _ in heads], template.key)
        results = self.named(made, template.is_numpy_style)
        return results if len(results) > 1 else results[0]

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
            # What follows a barrier must still be known as this call's, with its options and its rows.
            return self.note_view(tensor, View(SAME, tensor.spec.shape, True, entry[:2]))
        return tensor

    def call_compiled(self, original: Original, compiled: Any, *arrays: NDArray, **options: Any) -> Any:
        if thread.is_off:
            return original(compiled, *arrays, **options)
        self.engine.before_draw()
        self.before_write(None if options.get("out") is not None else ())
        if not any(map(alias_of, arrays)):
            return original(compiled, *arrays, **options)
        return self.barrier(_COMPILED.name, functools.partial(original, compiled, **options), arrays)

    def call_function(self, original: Original, function: Any, *arrays: NDArray) -> Any:
        if thread.is_off:
            return original(function, *arrays)
        if mx.autograd.is_recording():
            self._functions[id(function)] = function
        given = list(arrays)
        for at, array in enumerate(arrays if mx.autograd.is_recording() else ()):
            if (param := self.tape.param_of(array)) is not None and param.grad_req != "null":
                self.engine.distrust(param)  # under "add", MXNet drops what it gives
                given[at] = array.reshape(array.shape) if param.grad_req == "add" else array
        self.engine.before_draw()
        if any(map(alias_of, given)):
            return self.barrier("Function", functools.partial(original, function), given)
        with untraced():
            return original(function, *given)

    # The rest

    def invoke(self, original: Original, handle: int, *arguments: Any) -> Any:
        return original(handle, *arguments) if thread.is_off else imperative.invoke(self, original, handle, *arguments)

    def backward(self, request: BackwardRequest) -> None:
        if thread.is_off:
            return request.run(request.heads, request.head_grads)
        if thread.blocks and thread.blocks[0] is _FUNCTION and not request.variables:
            raise UsageError("backward() was called inside forward_backward's function: return the loss instead.")
        if self.goes_straight(_BACKWARD, (), also=request.heads):
            return self.engine.run_straight(request, is_last=not (thread.expected or {}).get(_signature(_BACKWARD, ())))
        thread.is_open, thread.bare = bool(thread.blocks) or request.retain, None
        functions = list(self._functions.values())
        for alias in filter(None, map(alias_of, nesting.leaves(list(map(_within_reach, functions))))):
            self.engine.expose(alias.tensor)  # their backward runs on a thread that cannot compute it
        return self.engine.backward(request, list(map(self.tensor_of, request.heads)))

    def initialise(self, original: Original, param: Parameter) -> None:
        if thread.is_off or not thread.blocks or not blocks.is_deferred(param):
            return original(param)
        return self.engine.initialise(original, param)

    def mark_variables(self, original: Original, variables: Any, gradients: Any, grad_reqs: Any = "write") -> None:
        if not any(map(alias_of, nesting.leaves(variables))):
            return original(variables, gradients, grad_reqs)
        requests = itertools.repeat(grad_reqs) if isinstance(grad_reqs, str) else grad_reqs
        for array, gradient, request in zip(nesting.leaves(variables), nesting.leaves(gradients), requests):
            as_variable(array, functools.partial(original, gradients=gradient, grad_reqs=request))
        return None

    def note_owner(self, array: NDArray, param: Parameter) -> None:
        self.tape.owners[id(array)] = param

    def before_write(self, handles: Iterable[int] | None) -> None:
        if not thread.is_off and self.tape.may_have_stored:
            self.engine.before_write(None if handles is None else [native.storage_id(each) for each in handles])

    def before_seed(self) -> None:
        if not thread.is_off:
            self.engine.before_draw(is_seed=True)

    def before_export(self, handle: int) -> None:
        if not thread.is_off:
            self.before_write([handle])
            self.tape.exported.add(native.storage_id(handle))
            self.tape.forget_leaves()

    def before_marking(self, grad_reqs: Mapping[int, str]) -> None:
        self.tape.grad_reqs.update({native.storage_id(handle): grad_req for handle, grad_req in grad_reqs.items()})
        if not thread.is_off:
            self.engine.before_marking()

    def before_waiting(self) -> None:
        if not thread.is_off:
            self.engine.before_waiting()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with self._mends, hooks.listening(self), casts.sharing_casts(
            unless=lambda: not thread.is_off and thread.is_open
        ):
            yield
