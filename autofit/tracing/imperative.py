"""An imperative operator: deferred where its result can be told beforehand, and otherwise run at once."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..graph import traits
from ..graph.nodes import Operator, Spec
from ..graph.operators import record_of
from ..graph.operators.record import Effect
from ..internals import graphs, invoking, native
from ..internals.arrays import spec_of
from ..internals.hooks import Original
from ..internals.interrupts import held
from .deferred import Alias, Cell, alias_of, become_deferred
from .recorder import Recorder
from .results import LARGE
from .tape import State, Tensor
from .templates import outputs_of
from .threads import thread

_TRACEABLE = (Effect.PURE, Effect.MASKS, Effect.DROPS_INSIDE)
_METHODS = ("Cast", "slice")  # a deferred array notes these by itself, so no log has them


class _Known(NamedTuple):
    op: Operator
    shaping: Operator  # the same for all that differ only in a number
    key: int
    written: slice
    effects: tuple[Effect, Effect]  # in prediction, and in training


@functools.lru_cache(maxsize=4096)
def _known(handle: int, keys: tuple[str, ...], values: tuple[str, ...]) -> _Known:
    op = Operator(invoking.operator_name(handle), dict(zip(keys, values)))
    record, opened = record_of(op), traits.without_numbers(op).attrs
    # Whether a scalar is an integer may decide the result's type.
    ones = tuple(text if opened[key] == text or key == "is_int" else "1" for key, text in zip(keys, values))
    shaping = op if ones == values else _known(handle, keys, ones).op
    effects = traits.effect(op, False), traits.effect(op, True)
    return _Known(op, shaping, hash(traits.plan_key(op)), record.writes, effects)


def _device_of(op: Operator, arrays: Sequence[NDArray], out: Any) -> str | None:
    array = arrays[0] if arrays else out
    return str(array.ctx) if isinstance(array, NDArray) else op.attrs.get("ctx")


def invoke(
    tracer: Recorder, original: Original, handle: int, arrays: Any, keys: Any, values: Any, out: Any, *flags: bool
) -> Any:
    known = _known(handle, tuple(keys), tuple(map(str, values)))
    effect = known.effects[mx.autograd.is_training()]
    begins = out is None and effect in _TRACEABLE and tracer.may_begin_bare(arrays) and _joins(tracer, known.op, arrays)
    begins = begins and not tracer.begins_fast_path(known.key, arrays)
    if (
        out is None
        and (effect in _TRACEABLE or effect is Effect.SAMPLES)
        and known.op.name not in _METHODS
        and tracer.takes_fast_path(known.key, arrays)
    ):
        return original(handle, arrays, keys, values, out, *flags)
    if begins:
        tracer.begin_bare(known.key, arrays)
    is_deferred = any(map(alias_of, arrays)) or not thread.sparse.keys().isdisjoint(map(id, arrays))

    def at_once(*given: NDArray, out: Any = out) -> Any:
        return original(handle, given, keys, values, out, *flags)

    # An output that has been read is real, but what the script goes on to do with it is under the limit too.
    is_of_the_step = is_deferred or (out is None and tracer.tape.results.has_any(arrays, only_large=True))
    if effect in _TRACEABLE and (
        is_of_the_step or (out is None and thread.is_open and _joins(tracer, known.op, arrays))
    ):
        inputs = list(map(tracer.input_of, arrays))
        given = tuple([each.spec for each in inputs])
        specs = list(given) if known.op.name == "_copyto" else outputs_of(known.shaping, given, mx.util.is_np_shape())
        if specs is not None:
            if out is not None:
                return _assign(tracer, known, inputs, specs, out, lambda: at_once(*arrays))
            if is_of_the_step or mx.autograd.is_recording() or specs[0].nbytes >= LARGE:
                made = tracer.named(tracer.note_tensors(known.op, inputs, specs, known.key), flags[0])
                return made if len(made) > 1 or any(flags[1:]) else made[0]
    if effect not in (Effect.PURE, Effect.WRITES):
        tracer.dispatcher.before_draw(None if effect is Effect.UNKNOWN else _device_of(known.op, arrays, out))
    # An unknown operator may keep state in any real array, but a step's own values are only its data.
    state = [array for array in arrays[known.written] if effect is not Effect.UNKNOWN or alias_of(array) is None]
    targets = [*state, *([out] if isinstance(out, NDArray) else out or ())]
    if targets:
        tracer.before_write([array.handle.value for array in targets])
    if is_deferred and out is None:
        return tracer.graph_break(known.op.name, at_once, arrays)
    if is_deferred and effect is Effect.WRITES:  # no gradient passes, so the step's graph is not left here
        return at_once(*(array.detach() if alias_of(array) and array is not out else array for array in arrays))
    made = at_once(*arrays)
    if out is None and isinstance(made, NDArray) and tracer.tape.results.has_any(arrays):
        tracer.tape.results.note(made, spec_of(made), is_traced=False)
    return made


def _joins(tracer: Recorder, op: Operator, arrays: Sequence[NDArray]) -> bool:
    """Whether an operator on real arrays belongs to the step: it passes a gradient, or may be large."""
    if mx.autograd.is_recording() and any(native.graph_node(array).address for array in arrays):
        return any(tracer.tape.param_of(array) is not None or graphs.takes_gradient(array) for array in arrays)
    return bool(arrays and record_of(op).grows) and sum(math.prod(array.shape) for array in arrays) * 16 < LARGE


def _assign(
    tracer: Recorder, known: _Known, inputs: list[Tensor], specs: Sequence[Spec], out: Any, at_once: Callable[[], Any]
) -> Any:
    """An operator with `out`, of which some input is deferred."""
    outs = [out] if isinstance(out, NDArray) else list(out)
    alias, recording = alias_of(outs[0]), mx.autograd.is_recording()
    op = Operator("_copy") if known.op.name == "_copyto" else known.op
    if alias is not None and not alias.path and [alias.spec] == specs and len(outs) == 1 and not recording:
        old = alias.tensor
        is_detached = old.call is None or old.call.state is State.DETACHED
        if not (old.in_graph or old.is_saved) and (old.data is None if is_detached else not alias.cell.has_views):
            # Nothing real shares its memory, and no backward pass would see the write, so it is just renamed.
            (old.successor,) = tracer.note_tensors(op, inputs, specs)
            alias.tensor.is_named, old.successor = True, None
            old.release()
            return out
    written = [tracer.tensor_of(array) for array in outs] if recording else []
    if any(tensor in inputs or (tensor.in_graph and not tensor.is_leaf) for tensor in written):
        raise mx.MXNetError("Inplace operations (+=, -=, x[:]=, etc) are not supported when recording with autograd.")
    for tensor in inputs:
        tracer.dispatcher.materialize(tensor)
    tracer.before_write([array.handle.value for array in outs])
    if not (recording and any(tensor.requires_grad and not tensor.is_leaf for tensor in inputs)):
        return at_once()
    # MXNet would record the arrays that were written to, so from now on they stand for the operator's outputs.
    with mx.autograd.pause(mx.autograd.is_training()):
        at_once()
    specs = [spec_of(array) for array in outs]
    op = known.op if known.op.name == "_copyto" else op
    for array, tensor in zip(outs, tracer.note_tensors(op, inputs, specs)):
        with held(tracer.dispatcher.lock):
            tracer.tape.detach()
        tracer.tape.store(tensor, become_deferred(array, Alias(tracer, Cell(tensor), tensor)))
    return out
