"""Turns the script's calls into the tape.

Tracing starts at the call of a block, whose arguments become deferred arrays, and spreads to whatever reads those. What
cannot be traced is a graph break: its inputs are computed whole, and it runs at once.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import weakref
from typing import Any, Callable, Iterator, Mapping, Sequence

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.ndarray import NDArray

from ..errors import UsageError
from ..graph.graph import INFERRED
from ..graph.nodes import Operator
from ..internals import blocks, casts, graphs, hooks, in_place, native, nesting
from ..internals.hooks import BackwardRequest, Original
from ..internals.monitors import monitor_of
from . import arguments, imperative
from .deferred import SAME, View, alias_of, as_variable
from .dispatching import Dispatcher
from .recorder import Recorder, signature_of
from .tape import Call, Invocation, Tape
from .templates import Body, Template
from .threads import Argument, is_inside_a_block, keeping, thread, untraced

__all__ = ["Tracer", "is_inside_a_block", "untraced"]

_FUNCTION = "forward_backward"
_BACKWARD = 0  # as a callee
_COMPILED = Operator("CachedOp")


def _within_reach(function: Any) -> list[Any]:
    """What the backward method of an `autograd.Function` can name."""
    found = list(vars(function).values())
    with contextlib.suppress(TypeError, ValueError):  # it is no Python function, or a name is not bound yet
        names = inspect.getclosurevars(function.backward)
        found += [*names.nonlocals.values(), *names.globals.values()]
    return found


class Tracer(Recorder):
    """Stands in for MXNet's own code at each of the `hooks`."""

    def __init__(self, tape: Tape, dispatcher: Dispatcher) -> None:
        super().__init__(tape, dispatcher)
        self._templates: weakref.WeakKeyDictionary[HybridBlock, Template] = weakref.WeakKeyDictionary()
        self._functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # recorded ones
        self._not_in_place: set[str] = set()
        self._mends = contextlib.ExitStack()

    def _block_takes_fast_path(self, block: Block, args: tuple[Any, ...]) -> bool:
        is_watched = thread.expected is not None or thread.log is not None
        if thread.blocks and not is_watched:
            return False
        arguments = list(nesting.leaves(args))
        if is_watched or self.begins_fast_path(id(block), arguments):
            return self.takes_fast_path(id(block), arguments)
        return False

    # Blocks

    def call_block(self, original: Original, block: Block, *args: Any) -> Any:
        if thread.is_off or self._block_takes_fast_path(block, args):
            return original(block, *args)
        return self.enter(block, args, functools.partial(original, block))

    def enter(self, block: Block, args: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        fitting = self.dispatcher.covers(block, args, not thread.blocks) if thread.fitting is None else None
        if not fitting and not thread.blocks:
            return run(*args)
        is_net = fitting not in (None, True) and fitting.net is block
        batch_axis = fitting.options.batch_axis if fitting and is_net else None
        if fitting is True and (default := self.dispatcher.default_batch_axis()) is not None:
            batch_axis = default if arguments.matches(default, args) else None
        return self._inside(block.name, block, fitting, args, run, batch_axis)

    def enter_function(self, fitting: Any, function: Callable[..., Any], args: tuple[Any, ...], batch_axis: Any) -> Any:
        """Traces a function as if it were a call of the net."""
        if self._block_takes_fast_path(fitting.net, args):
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
            self.dispatcher.end_call()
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
            self.dispatcher.begin_call(block, invocation, str(arrays[0].ctx), signature_of(id(block), arrays))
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
        if self.takes_fast_path(blocks.graph_identity(block), list(nesting.leaves(args))):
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
        return self.note_compiled(block, template, compiled, arrays)

    def note_compiled(self, block: HybridBlock, template: Template, compiled: Any, arrays: Sequence[NDArray]) -> Any:
        inputs = list(map(self.input_of, arrays))
        specs = template.layout(tuple([tensor.spec for tensor in inputs]))
        if specs is None:
            self.dispatcher.before_draw()
            return self.graph_break(_COMPILED.name, compiled, arrays)
        call = Call(_COMPILED, inputs, mx.autograd.is_recording(), mx.autograd.is_training())
        flows = template.flows(tuple([call.recording and tensor.requires_grad for tensor in inputs]))
        call.body = Body(compiled, template, specs, flows, monitor_of(block))
        call.is_random = template.facts[call.training].is_random
        heads = template.heads
        made = self._add(call, [specs[n][i] for n, i in heads], [flows[n] for n, _ in heads], template.key)
        results = self.named(made, template.is_numpy_style)
        return results if len(results) > 1 else results[0]

    def call_compiled(self, original: Original, compiled: Any, *arrays: NDArray, **options: Any) -> Any:
        original = self.dispatcher.compiled_beneath_the_tape(original)
        if thread.is_off:
            return original(compiled, *arrays, **options)
        self.dispatcher.before_draw()
        self.before_write(None if options.get("out") is not None else ())
        if not any(map(alias_of, arrays)):
            return original(compiled, *arrays, **options)
        return self.graph_break(_COMPILED.name, functools.partial(original, compiled, **options), arrays)

    def call_function(self, original: Original, function: Any, *arrays: NDArray) -> Any:
        if thread.is_off:
            return original(function, *arrays)
        if mx.autograd.is_recording():
            self._functions[id(function)] = function
            self.dispatcher.require([each for each in arrays if not alias_of(each)])
        given = list(arrays)
        for at, array in enumerate(arrays if mx.autograd.is_recording() else ()):
            if (param := self.tape.param_of(array)) is not None and param.grad_req != "null":
                self.dispatcher.distrust(param)  # under "add", MXNet drops what it gives
                given[at] = array.reshape(array.shape) if param.grad_req == "add" else array
        self.dispatcher.before_draw()
        if any(map(alias_of, given)):
            return self.graph_break("Function", functools.partial(original, function), given)
        with untraced():
            return original(function, *given)

    # The rest

    def invoke(self, original: Original, handle: int, *arguments: Any) -> Any:
        original = self.dispatcher.beneath_the_tape(original, arguments[0], arguments[3])
        return original(handle, *arguments) if thread.is_off else imperative.invoke(self, original, handle, *arguments)

    def backward(self, request: BackwardRequest) -> None:
        if thread.is_off:
            return request.run(request.heads, request.head_grads)
        if thread.blocks and thread.blocks[0] is _FUNCTION and not request.variables:
            raise UsageError("backward() was called inside forward_backward's function: return the loss instead.")
        if self.takes_fast_path(_BACKWARD, (), also=request.heads):
            return self.dispatcher.backward_on_fast_path(
                request, is_last=not (thread.expected or {}).get(signature_of(_BACKWARD, ()))
            )
        thread.is_open, thread.bare = bool(thread.blocks) or request.retain, None
        functions = list(self._functions.values())
        for alias in filter(None, map(alias_of, nesting.leaves(list(map(_within_reach, functions))))):
            self.dispatcher.materialize(alias.tensor)  # their backward runs on a thread that cannot compute it
        return self.dispatcher.backward(request, list(map(self.tensor_of, request.heads)))

    def initialise(self, original: Original, param: Parameter) -> None:
        if thread.is_off or not thread.blocks or not blocks.is_deferred(param):
            return original(param)
        return self.dispatcher.initialise(original, param)

    def mark_variables(self, original: Original, variables: Any, gradients: Any, grad_reqs: Any = "write") -> None:
        if not any(map(alias_of, nesting.leaves(variables))):
            return original(variables, gradients, grad_reqs)
        requests = itertools.repeat(grad_reqs) if isinstance(grad_reqs, str) else grad_reqs
        for array, gradient, request in zip(nesting.leaves(variables), nesting.leaves(gradients), requests):
            as_variable(array, functools.partial(original, gradients=gradient, grad_reqs=request))
        return None

    def note_owner(self, array: NDArray, param: Parameter) -> None:
        self.tape.owners[id(array)] = param

    def before_seed(self) -> None:
        if not thread.is_off:
            self.dispatcher.before_draw(is_seed=True)

    def before_export(self, handle: int) -> None:
        if not thread.is_off:
            self.dispatcher.require([graphs.from_handle(handle)])
            self.before_write([handle])
            self.tape.exported.add(native.storage_id(handle))
            self.tape.forget_leaves()

    def before_marking(self, grad_reqs: Mapping[int, str]) -> None:
        self.tape.grad_reqs.update({native.storage_id(handle): grad_req for handle, grad_req in grad_reqs.items()})
        if not thread.is_off:
            self.dispatcher.before_marking()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with self._mends, hooks.listening(self), casts.sharing_casts(
            unless=lambda: not thread.is_off and thread.is_open
        ):
            yield
