"""Traces a net onto a tape that never runs, to learn the operators of a call and their shapes.

Inputs and parameters are deferred arrays with nothing behind them. What a training step runs at the script's line,
such as a draw or a write, is only noted here. An operator that draws nothing and reads neither an input nor a parameter
runs for real, as the net may keep its result.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator, NoReturn, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.gluon.parameter import DeferredInitializationError
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.nodes import Operator, Shape, Spec
from ..graph.operators import record_of
from ..graph.operators.record import Effect
from ..internals import blocks, hooks, invoking, parameters
from ..internals.hooks import Original
from ..tracing.deferred import SAME, Alias, View, alias_of
from ..tracing.tape import Call, Tape, Tensor
from ..tracing.templates import Template
from ..tracing.threads import keeping, thread, untraced
from ..tracing.tracer import Tracer


class NeedsValues(Exception):
    """The net does something that shapes alone cannot follow."""


def _needs_values(*args: Any) -> NoReturn:
    raise NeedsValues("it reads an array's values")


class _NeverRuns:
    """A dispatcher that leaves all calls on the tape. Whatever else is asked of a dispatcher takes values."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def noted(self, call: Call) -> None:
        """The call stays pending."""

    def land(self) -> None:
        pass

    def before_waiting(self) -> None:
        """Nothing runs, so there is nothing to wait for."""

    def __getattr__(self, name: str) -> Any:
        return _needs_values


def _unsettled(symbol: mx.sym.Symbol, inputs: Sequence[Spec]) -> NeedsValues:
    """The error for a symbol whose outputs cannot be inferred. If its inputs' types clash, raises MXNet's own."""
    invoking.infer_types(symbol, {name: spec.dtype for name, spec in zip(symbol.list_inputs(), inputs)})
    return NeedsValues(f"the shape of an array in {thread.blocks[-1]} is not settled")


def _dense_template(block: HybridBlock, symbol: mx.sym.Symbol) -> Template:
    """A template has no layout for sparse results, so their operators count as unknown ones with dense results."""
    template = Template(symbol, blocks.allocates_statically([block]))
    for at, step in enumerate(template.steps):
        if step.op is not None and record_of(step.op).gives_sparse:
            template.steps[at] = step._replace(op=Operator(f"dense {step.op.name}"))
    return template


class ShapeTracer(Tracer):
    """A tracer without barriers. All its arrays are dense and on one device, and none ever gets data."""

    def __init__(self, ctx: mx.Context) -> None:
        super().__init__(Tape(), _NeverRuns())
        self.params: dict[Parameter, Tensor] = {}  # those that were read
        self._device = str(ctx)
        self._real: dict[int, tuple[NDArray, Tensor]] = {}  # by the array's id, which the entry keeps taken

    def _spec(self, shape: Shape, dtype: Any) -> Spec:
        return Spec(tuple(shape), np.dtype(dtype), self._device)

    def _own_alias(self, array: Any) -> Alias | None:
        """None also for an array that a Trainer has deferred."""
        alias = alias_of(array)
        return alias if alias is not None and alias.tracer is self else None

    def _leaf(self, shape: Shape, dtype: Any, param: Parameter | None = None) -> Tensor:
        """A view of a new leaf: a deferred array of the leaf itself would turn into the leaf's data."""
        leaf = Tensor(self._spec(shape, dtype))
        leaf.param = param
        leaf.requires_grad = leaf.in_graph = param is not None and param.grad_req != "null"
        return self.note_view(leaf, View(SAME, leaf.spec.shape, True))

    def placeholder(self, shape: Shape, dtype: Any) -> NDArray:
        return self.named([self._leaf(shape, dtype)], False)[0]

    def tensor_of(self, array: NDArray) -> Tensor:
        """A real array, such as a mask or an initial state, counts as made where it is first read."""
        if (alias := self._own_alias(array)) is not None:
            return alias.tensor
        if id(array) not in self._real:
            (made,) = self.note_tensors(Operator("_zeros"), [], [self._spec(array.shape, array.dtype)])
            self._real[id(array)] = array, made
        return self._real[id(array)][1]

    input_of = tensor_of

    def note(
        self, op: Operator, arrays: Sequence[NDArray], specs: Sequence[Spec], is_numpy_style: bool = False
    ) -> list[NDArray]:
        return super().note(op, arrays, [self._spec(each.shape, each.dtype) for each in specs], is_numpy_style)

    # In place of MXNet's own

    def call_block(self, original: Original, block: Block, *args: Any) -> Any:
        with keeping("blocks"):
            thread.blocks += (block.name,)
            return block.forward(*args)  # past hooks, which would read values or keep these arrays

    def call_hybridized(self, original: Original, block: HybridBlock, *args: Any) -> Any:
        def note(symbol: mx.sym.Symbol, arrays: Sequence[NDArray]) -> Any:
            if block not in self._templates or self._templates[block].symbol is not symbol:
                self._templates[block] = _dense_template(block, symbol)
            specs = tuple(self.tensor_of(array).spec for array in arrays)
            if self._templates[block].layout(specs) is None:
                raise _unsettled(symbol, specs)
            return self.note_compiled(block, self._templates[block], _needs_values, arrays)

        try:
            return blocks.call_uncompiled(block, args, note)
        except DeferredInitializationError as error:
            raise NeedsValues(f"the shape of a parameter in {thread.blocks[-1]} is not settled") from error

    def invoke(self, original: Original, handle: int, *arguments: Any) -> Any:
        arrays, keys, values, out, is_numpy_style, *is_list = arguments
        op = Operator(invoking.operator_name(handle), dict(zip(keys, values)))
        outs = [out] if isinstance(out, NDArray) else out or ()
        is_traced = any(map(self._own_alias, (*arrays, *outs)))
        if not is_traced and traits.effect(op, True) not in (Effect.SAMPLES, Effect.MASKS):
            return original(handle, *arguments)
        inputs = list(map(self.tensor_of, arrays))
        if out is None:
            made = self.named(self.note_tensors(op, inputs, self._outputs(op, inputs)), is_numpy_style)
            return made if len(made) > 1 or any(is_list) else made[0]
        specs = [self._spec(each.shape, each.dtype) for each in outs]
        for array, tensor in zip(outs, self.note_tensors(op, inputs, specs)):
            if (alias := self._own_alias(array)) is None:
                self._real[id(array)] = array, tensor
            elif not alias.path:
                alias.tensor.successor = tensor
        return out

    def _outputs(self, op: Operator, inputs: Sequence[Tensor]) -> list[Spec]:
        symbol, specs = invoking.symbol_of(op, len(inputs)), [tensor.spec for tensor in inputs]
        found = invoking.infer(symbol, {str(at): spec[:2] for at, spec in enumerate(specs)})
        if found is None:
            raise _unsettled(symbol, specs)
        return [self._spec(*each) for each in found]

    def data(self, original: Original, param: Parameter, *args: Any, **options: Any) -> NDArray:
        if not invoking.is_known(param.shape):
            raise DeferredInitializationError(f"The shape of {param.name} is not known")
        if param not in self.params:
            self.params[param] = self._leaf(param.shape, param.dtype, param)
        return self.named([self.params[param]], parameters.is_numpy_style(param))[0]

    def initialise(self, original: Original, param: Parameter) -> None:
        """The parameter stays deferred: its shape is all that `data` needs."""

    def set_item(self, original: Original, array: NDArray, key: Any, value: Any) -> None:
        """Writing into a traced array changes no shape."""
        if self._own_alias(array) is None:
            original(array, key, value)

    def describe(self, original: Original, array: NDArray) -> str:
        """A net may print its arrays."""
        if self._own_alias(array) is None:
            return str(original(array))
        return f"<NDArray {'x'.join(map(str, array.shape))} without values>"


@contextlib.contextmanager
def tracing_shapes(net: Block, ctx: mx.Context) -> Iterator[ShapeTracer]:
    """Inside, this thread's calls go to a new tracer, and not to a Trainer's. The net is left as it was."""
    tracer = ShapeTracer(ctx)
    with untraced(), keeping("blocks", "step", "prefix"), blocks.restored(net), hooks.diverting(tracer):
        thread.blocks = (net.name,)
        yield tracer
