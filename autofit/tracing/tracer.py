"""Turns the script's calls into the tape.

Tracing starts at the call of a block, whose arguments become deferred arrays, and spreads to whatever reads those. What
cannot be traced is a barrier: its inputs are computed whole, and it runs at once.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
import threading
import weakref
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Protocol, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.ndarray import NDArray

from ..errors import UsageError
from ..graph import traits
from ..graph.graph import INFERRED
from ..graph.nodes import Operator, Shape, Spec
from ..internals import blocks, casts, graphs, hooks, invoking, native, nesting
from ..internals.arrays import spec_of
from ..internals.hooks import BackwardRequest, Original
from . import arguments
from .deferred import SAME, Alias, Cell, View, alias_of, become_deferred, deferred
from .snapshots import plan_key
from .tape import Call, Invocation, State, Tape, Tensor
from .templates import Body, Template, outputs_of

_GROWS = re.compile(r"one_hot|broadcast_\w+|tile|repeat|(batch_)?dot")  # may make much of little
_LARGE = 1 << 20  # bytes
_LIBRARIES = (os.path.dirname(mx.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_FUNCTION = "forward_backward"
_COMPILED = Operator("CachedOp")


class Engine(Protocol):
    """What decides when the tape runs, and runs it."""

    lock: Any

    def covers(self, block: Block, args: Sequence[Any], is_outermost: bool) -> Any:
        """The block's fitting, True if it is traced without one, or None."""

    def begin_call(self, block: Block, invocation: Invocation, device: str) -> None: ...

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


class _Entry(NamedTuple):
    """Of the call that a thread is in: an argument that has the batch's rows."""

    invocation: Invocation
    axis: int
    shape: Shape
    breaks: int  # the tape's, when the call began

    def has_rows_of(self, shape: Shape) -> bool:
        axis = 0 if self.axis == INFERRED else self.axis
        return shape[axis : axis + 1] == self.shape[axis : axis + 1]


class _Thread(threading.local):
    is_off = False
    is_open = False  # a block has been traced since the last backward pass
    blocks: tuple[str, ...] = ()
    fitting: Any = None
    entry: _Entry | None = None
    step = -1
    prefix = 0

    def __init__(self) -> None:
        self.sparse: dict[int, NDArray] = {}
        # Custom operators, and `autograd.Function.backward`, run on threads that MXNet has made.
        self.is_off = type(threading.current_thread()).__name__ == "_DummyThread"


_thread = _Thread()


class untraced:
    """Inside, this thread's calls run as in plain Gluon."""

    def __enter__(self) -> None:
        self._was_off, _thread.is_off = _thread.is_off, True

    def __exit__(self, *exception: object) -> None:
        _thread.is_off = self._was_off


def is_inside_a_block() -> bool:
    return bool(_thread.blocks)


class _Known(NamedTuple):
    op: Operator
    shaping: Operator  # the same for all that differ only in a number
    key: int
    written: slice
    is_barrier: bool


@functools.lru_cache(maxsize=4096)
def _known(handle: int, keys: tuple[str, ...], values: tuple[str, ...]) -> _Known:
    op = Operator(invoking.operator_name(handle), dict(zip(keys, values)))
    shaping = op
    if "scalar" in op.attrs and op.attrs["scalar"] != "1":
        shaping = _known(handle, keys, tuple("1" if key == "scalar" else each for key, each in zip(keys, values))).op
    written = traits.written_inputs(op)
    is_barrier = traits.is_opaque(op) or (written != slice(0) and op.name not in traits.BATCHNORMS)
    return _Known(op, shaping, hash(plan_key(op)), written, is_barrier)


def _script_line() -> tuple[Any, int] | None:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)


def _device_of(op: Operator, arrays: Sequence[NDArray], out: Any) -> str | None:
    array = arrays[0] if arrays else out
    return str(array.context) if isinstance(array, NDArray) else op.attrs.get("ctx")


class Tracer:
    def __init__(self, tape: Tape, engine: Engine) -> None:
        self.tape, self.engine = tape, engine
        self._templates: weakref.WeakKeyDictionary[HybridBlock, Template] = weakref.WeakKeyDictionary()

    def tensor_of(self, array: NDArray) -> Tensor:
        alias = alias_of(array)
        return self.tape.capture(array) if alias is None else alias.tensor

    # Noting

    def _add(self, call: Call, specs: Sequence[Spec], flows: Iterable[bool], key: int) -> list[Tensor]:
        tensors, inputs = [Tensor(spec) for spec in specs], call.inputs
        in_graph = call.recording and any([tensor.in_graph for tensor in inputs])
        for tensor, flow in zip(tensors, flows):
            tensor.call, tensor.producer, tensor.is_named = call, None if call.body else call, True
            tensor.in_graph, tensor.requires_grad = in_graph, in_graph and flow
        call.set_outputs(tensors, specs)
        call.block, call.line = _thread.blocks[-1] if _thread.blocks else "", _script_line()
        with self.engine.lock:
            if _thread.step != self.tape.step:
                _thread.step, _thread.prefix = self.tape.step, len(self.tape.run)
            about = [(tensor.spec, tensor.requires_grad, tensor.grad_req) for tensor in inputs]
            call.prefix = _thread.prefix = hash((_thread.prefix, key, call.recording, call.training, *about))
            self.tape.add(call)
            self.engine.noted(call)
        return tensors

    def _note(
        self, op: Operator, inputs: Sequence[Tensor], specs: Sequence[Spec], key: int | None = None
    ) -> list[Tensor]:
        call = Call(op, inputs, mx.autograd.is_recording(), mx.autograd.is_training())
        call.is_random = traits.is_random(op, call.training)
        flow = any([tensor.requires_grad and traits.passes_gradient(op, at) for at, tensor in enumerate(inputs)])
        return self._add(call, specs, [flow] * len(specs), hash(plan_key(op)) if key is None else key)

    def _named(self, tensors: Sequence[Tensor], is_numpy_style: bool) -> list[NDArray]:
        return [deferred(Alias(self, Cell(tensor), tensor), is_numpy_style) for tensor in tensors]

    def note(
        self, op: Operator, arrays: Sequence[NDArray], specs: Sequence[Spec], is_numpy_style: bool = False
    ) -> list[NDArray]:
        return self._named(self._note(op, list(map(self.tensor_of, arrays)), specs), is_numpy_style)

    def note_view(self, base: Tensor, view: View) -> Tensor:
        call = Call(view.op, [base], view.recording, mx.autograd.is_training())
        call.is_view, call.entry = True, view.entry
        key = hash(
            (
                view.op.name,
                view.shape,
                view.entry and (id(view.entry[0].fitting), view.entry[0].recording, view.entry[1]),
            )
        )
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
        call.block, call.line = _thread.blocks[-1] if _thread.blocks else "", _script_line()
        tensors = iter(call.result.tensors)
        call.result.tensors = ()
        return nesting.mapped(
            lambda each: (
                self._named([next(tensors)], isinstance(each, mx.np.ndarray))[0] if isinstance(each, NDArray) else each
            ),
            result,
        )

    # Blocks

    def call_block(self, original: Original, block: Block, *args: Any) -> Any:
        if _thread.is_off:
            return original(block, *args)
        return self.enter(block, args, functools.partial(original, block))

    def enter(self, block: Block, args: tuple[Any, ...], run: Callable[..., Any]) -> Any:
        fitting = self.engine.covers(block, args, not _thread.blocks) if _thread.fitting is None else None
        if not fitting and not _thread.blocks:
            return run(*args)
        is_net = fitting not in (None, True) and fitting.net is block
        batch_axis = fitting.options.batch_axis if is_net else None
        if fitting is True and (default := self.engine.default_batch_axis()) is not None:
            batch_axis = default if arguments.matches(default, args) else None
        return self._inside(block.name, block, fitting, args, run, batch_axis)

    def enter_function(self, fitting: Any, function: Callable[..., Any], args: tuple[Any, ...], batch_axis: Any) -> Any:
        """Traces a function as if it were a call of the net."""
        return self._inside(_FUNCTION, fitting.net, fitting, args, function, batch_axis)

    def _inside(
        self, name: str, block: Block, fitting: Any, args: Any, run: Callable[..., Any], batch_axis: Any
    ) -> Any:
        outer, outer_fitting, outer_entry = _thread.blocks, _thread.fitting, _thread.entry
        arrays = [each for each in nesting.leaves(args) if isinstance(each, NDArray)] if fitting else []
        own = None if fitting is True or not arrays else fitting
        if arrays:
            args = self._begin(block, own, args, arrays, batch_axis)
        _thread.blocks, _thread.fitting = (*outer, name), own or outer_fitting
        try:
            result = run(*args)
        except mx.MXNetError as error:
            blamed = arguments.blame(error, arrays)
            if blamed is error:
                raise
            raise blamed from None
        finally:
            _thread.blocks, _thread.fitting, _thread.entry = outer, outer_fitting, outer_entry
            if not outer:
                _thread.sparse = {}
        if not outer:
            self.engine.end_call()
        return result

    def _begin(self, block: Block, fitting: Any, args: tuple[Any, ...], arrays: list[NDArray], batch_axis: Any) -> Any:
        if fitting is None and any(map(alias_of, arrays)):
            return args  # it carries on what another block began, as a loss does
        axes = [INFERRED] * len(arrays) if batch_axis is None else arguments.given_axes(batch_axis, args)
        if batch_axis is not None:
            arguments.rows_of([array.shape for array in arrays], axes)
        name, is_net = (
            f"{type(block).__name__} ({block.name or 'unnamed'})",
            fitting is not None and fitting.net is block,
        )
        invocation = Invocation(name, fitting, mx.autograd.is_recording(), is_net)
        if not _thread.blocks:
            self.engine.begin_call(block, invocation, str(arrays[0].context))
        if invocation.recording and fitting is not None:
            fitting.note_training_call(is_net)
        _thread.is_open = True
        entries = ((axis, array.shape) for array, axis in zip(arrays, axes) if axis is not None)
        _thread.entry = next((_Entry(invocation, *each, self.tape.breaks) for each in entries), None)
        wrapped: dict[int, NDArray] = {}
        for array, axis in zip(arrays, axes):
            if id(array) not in wrapped and 0 not in array.shape:
                wrapped[id(array)] = self.view(array, View(SAME, array.shape, True, (invocation, axis)))
        # A sparse array keeps its class, so its entry is looked up when an operator reads it.
        _thread.sparse = {
            id(array): wrapped.pop(id(array)) for array in arrays if array.stype != "default" and id(array) in wrapped
        }
        return nesting.mapped(lambda each: wrapped.get(id(each), each), args)

    def call_hybridized(self, original: Original, block: HybridBlock, *args: Any) -> Any:
        if _thread.is_off:
            return original(block, *args)

        def run(*args: Any) -> Any:
            if not _thread.blocks and not any(map(alias_of, nesting.leaves(args))):
                return original(block, *args)
            return blocks.call_rerouted(original, block, args, functools.partial(self._note_compiled, block))

        return run(*args) if _thread.blocks else self.enter(block, args, run)

    def _note_compiled(self, block: HybridBlock, compiled: Any, symbol: mx.sym.Symbol, *arrays: NDArray) -> Any:
        template = self._templates.get(block)
        if (
            template is None
            or template.symbol is not symbol
            or template.is_static != blocks.allocates_statically([block])
        ):
            template = self._templates[block] = Template(symbol, blocks.allocates_statically([block]))
        inputs = list(map(self._input, arrays))
        specs = template.layout(tuple([tensor.spec for tensor in inputs]))
        if specs is None:
            self.engine.before_draw()
            return self.barrier(_COMPILED.name, compiled, arrays)
        call = Call(_COMPILED, inputs, mx.autograd.is_recording(), mx.autograd.is_training())
        flows = template.flows(tuple([call.recording and tensor.requires_grad for tensor in inputs]))
        call.body, call.is_random = Body(compiled, template, specs, flows), template.facts[call.training].is_random
        heads = template.heads
        made = self._add(call, [specs[n][i] for n, i in heads], [flows[n] for n, _ in heads], template.key)
        results = self._named(made, template.is_numpy_style)
        return results if len(results) > 1 else results[0]

    def _input(self, array: NDArray) -> Tensor:
        if not _thread.blocks:
            return self.tensor_of(array)
        tensor, entry = self.tensor_of(_thread.sparse.get(id(array), array)), _thread.entry
        is_loose = entry is not None and entry.breaks != self.tape.breaks and tensor.is_leaf and tensor.param is None
        if entry is not None and is_loose and entry.has_rows_of(tensor.spec.shape):
            # What follows a barrier must still be known as this call's, with its options and its rows.
            return self.note_view(tensor, View(SAME, tensor.spec.shape, True, entry[:2]))
        return tensor

    def call_compiled(self, original: Original, compiled: Any, *arrays: NDArray, **options: Any) -> Any:
        if _thread.is_off:
            return original(compiled, *arrays, **options)
        self.engine.before_draw()
        self.before_write(None if options.get("out") is not None else ())
        if not any(map(alias_of, arrays)):
            return original(compiled, *arrays, **options)
        return self.barrier(_COMPILED.name, functools.partial(original, compiled, **options), arrays)

    def call_function(self, original: Original, function: Any, *arrays: NDArray) -> Any:
        if _thread.is_off:
            return original(function, *arrays)
        for each in nesting.leaves(vars(function)):  # its backward runs on a thread that cannot compute them
            if (alias := alias_of(each)) is not None:
                self.engine.expose(alias.tensor)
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

    # Operators

    def invoke(
        self, original: Original, handle: int, arrays: Any, keys: Any, values: Any, out: Any, *flags: bool
    ) -> Any:
        if _thread.is_off:
            return original(handle, arrays, keys, values, out, *flags)
        known = _known(handle, tuple(keys), tuple(map(str, values)))
        is_deferred = any([alias_of(array) is not None or id(array) in _thread.sparse for array in arrays])

        def at_once(*given: NDArray, out: Any = out) -> Any:
            return original(handle, given, keys, values, out, *flags)

        training = mx.autograd.is_training()
        is_barrier = known.is_barrier or traits.samples(known.op, training)
        if not is_barrier and (is_deferred or (out is None and _thread.is_open and self._joins(known.op, arrays))):
            inputs = list(map(self._input, arrays))
            given = tuple([each.spec for each in inputs])
            specs = (
                list(given) if known.op.name == "_copyto" else outputs_of(known.shaping, given, mx.util.is_np_shape())
            )
            if specs is not None:
                if out is not None:
                    return self._assign(known, inputs, specs, out, lambda: at_once(*arrays))
                if is_deferred or mx.autograd.is_recording() or specs[0].nbytes >= _LARGE:
                    made = self._named(self._note(known.op, inputs, specs, known.key), flags[0])
                    return made if len(made) > 1 or any(flags[1:]) else made[0]
        if traits.is_random(known.op, training) or known.is_barrier:
            self.engine.before_draw(None if known.is_barrier else _device_of(known.op, arrays, out))
        # A custom operator may keep state in any real array, but a step's own values are only its data.
        state = [array for array in arrays[known.written] if known.op.name != "Custom" or alias_of(array) is None]
        targets = [*state, *([out] if isinstance(out, NDArray) else out or ())]
        if targets:
            self.before_write([array.handle.value for array in targets])
        if is_deferred and out is None:
            return self.barrier(known.op.name, at_once, arrays)
        return at_once(*arrays)

    def _joins(self, op: Operator, arrays: Sequence[NDArray]) -> bool:
        """Whether an operator on real arrays belongs to the step: it passes a gradient, or may be large."""
        if mx.autograd.is_recording() and any([native.graph_node(array).address for array in arrays]):
            return any([self.tape.param_of(array) is not None or graphs.takes_gradient(array) for array in arrays])
        return (
            bool(arrays and _GROWS.fullmatch(op.name)) and sum(math.prod(array.shape) for array in arrays) * 16 < _LARGE
        )

    def _assign(
        self, known: _Known, inputs: list[Tensor], specs: Sequence[Spec], out: Any, at_once: Callable[[], Any]
    ) -> Any:
        """An operator with `out`, of which some input is deferred."""
        outs = [out] if isinstance(out, NDArray) else list(out)
        alias, recording = alias_of(outs[0]), mx.autograd.is_recording()
        op = Operator("_copy") if known.op.name == "_copyto" else known.op
        if alias is not None and not alias.path and [alias.spec] == specs and len(outs) == 1 and not recording:
            old = alias.tensor
            is_detached = old.call is None or old.call.state is State.DETACHED
            if not old.in_graph and (old.data is None if is_detached else not alias.cell.has_views):
                old.successor = self._note(op, inputs, specs)[
                    0
                ]  # nothing real shares its memory, so it is just renamed
                alias.tensor.is_named, old.successor = True, None
                old.release()
                return out
        if recording and any(each.tensor.in_graph for each in map(alias_of, outs) if each):
            raise mx.MXNetError(
                "Inplace operations (+=, -=, x[:]=, etc) are not supported when recording with autograd."
            )
        for tensor in inputs:
            self.engine.expose(tensor)
        self.before_write([array.handle.value for array in outs])
        if not (recording and any(tensor.requires_grad and not tensor.is_leaf for tensor in inputs)):
            return at_once()
        # MXNet would record the arrays that were written to, so from now on they stand for the operator's outputs.
        with mx.autograd.pause(mx.autograd.is_training()):
            at_once()
        specs = [spec_of(array) for array in outs]
        op = known.op if known.op.name == "_copyto" else op
        for array, tensor in zip(outs, self._note(op, inputs, specs)):
            with self.engine.lock:
                self.tape.detach()
            self.tape.store(tensor, become_deferred(array, Alias(self, Cell(tensor), tensor)))
        return out

    # The rest

    def backward(self, request: BackwardRequest) -> None:
        if _thread.is_off:
            return request.run(request.heads, request.head_grads)
        if _thread.blocks and _thread.blocks[0] is _FUNCTION and not request.variables:
            raise UsageError("backward() was called inside forward_backward's function: return the loss instead.")
        _thread.is_open = bool(_thread.blocks) or request.retain
        return self.engine.backward(request, list(map(self.tensor_of, request.heads)))

    def initialise(self, original: Original, param: Parameter) -> None:
        if _thread.is_off or not _thread.blocks or not blocks.is_deferred(param):
            return original(param)
        return self.engine.initialise(original, param)

    def note_owner(self, array: NDArray, param: Parameter) -> None:
        self.tape.owners[id(array)] = param

    def before_write(self, handles: Iterable[int] | None) -> None:
        if not _thread.is_off:
            self.engine.before_write(None if handles is None else [native.storage_id(each) for each in handles])

    def before_seed(self) -> None:
        if not _thread.is_off:
            self.engine.before_draw(is_seed=True)

    def before_marking(self) -> None:
        if not _thread.is_off:
            self.tape.forget_leaves()

    def before_waiting(self) -> None:
        if not _thread.is_off:
            self.engine.before_waiting()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with hooks.listening(self), casts.sharing_casts(unless=lambda: not _thread.is_off and _thread.is_open):
            yield
