"""Runs a net's own Python code on arrays without memory, to learn the operators of a call and their shapes.

Unlike a trace on Symbols, this follows plain Blocks and code that reads `x.shape`, and it tells which parts of a net
are hybridized. An operator that reads neither an input nor a parameter runs for real, as the net may keep its result.
"""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from typing import Any, Callable, Iterator

import mxnet as mx
import numpy as np
from mxnet.base import OpHandle
from mxnet.gluon import Block, HybridBlock, Parameter
from mxnet.gluon.block import _flatten, _regroup
from mxnet.gluon.parameter import DeferredInitializationError
from mxnet.ndarray import NDArray, register
from mxnet.symbol.register import _make_symbol_function

from ..graph import traits
from ..graph.nodes import Compiled, Operator
from ..graph.operators.record import Effect
from .dry_arrays import DryArray, NeedsValues, Recording, is_settled
from .invoking import operator_name
from .patching import patched

_INLINED = 2  # a compiled graph of no more operators than this runs as imperative ones do


@functools.lru_cache(maxsize=None)
def _symbolic(handle: int) -> Callable[..., mx.sym.Symbol]:
    return _make_symbol_function(OpHandle(handle), operator_name(handle), "operator")


def _invoke(
    recording: Recording, original: Any, handle: int, inputs: Any, keys: Any, values: Any, out: Any, *flags: bool
) -> Any:
    op = Operator(operator_name(handle), dict(zip(keys, values)))
    is_random = traits.effect(op, True) in (Effect.SAMPLES, Effect.MASKS)
    if not is_random and not any(isinstance(array, DryArray) for array in inputs):
        return original(handle, inputs, keys, values, out, *flags)
    is_numpys, *is_list = flags
    if is_numpys:
        raise NeedsValues("it uses mxnet.numpy")
    given = {f"input{at}": recording.dry(array) for at, array in enumerate(inputs)}
    made = recording.splice(_symbolic(handle)(*map(mx.sym.var, given), **dict(zip(keys, values))), given)
    if out is None:
        return made if len(made) > 1 or any(is_list) else made[0]
    for array, value in zip([out] if isinstance(out, NDArray) else out, made):
        recording.overwrite(array, value)
    return out


def _call_compiled(recording: Recording, original: Any, block: HybridBlock, *args: Any) -> Any:
    inputs, symbol = block._get_graph(*args)
    arrays = [recording.dry(array) for array in _flatten(args, "input")[0] if array is not None]
    given = {variable.name: array for variable, array in zip(inputs, arrays)}
    is_static = bool(dict(block._flags).get("static_alloc"))
    is_inlined = not is_static and len(symbol.get_internals()) - len(symbol.list_inputs()) <= _INLINED
    compiled = None if is_inlined else Compiled(len(recording.nodes), is_static)
    return _regroup(recording.splice(symbol, given, dict(block.collect_params().items()), compiled), block._out_format)


def _call(recording: Recording, original: Any, block: Block, *args: Any) -> Any:
    recording.blocks.append(block.name)
    try:
        return block.forward(*args)  # past hooks, which would read values or keep these arrays
    finally:
        recording.blocks.pop()


def _data(recording: Recording, original: Any, param: Parameter, *args: Any, **options: Any) -> DryArray:
    if not is_settled(param.shape):
        raise DeferredInitializationError(f"The shape of {param.name} is not known")
    return recording.parameter(param)


def _nothing(*args: Any) -> None:
    pass


_REPLACEMENTS = (
    (register, "_imperative_invoke", _invoke),
    (HybridBlock, "_call_cached_op", _call_compiled),
    (Block, "__call__", _call),
    (Parameter, "data", _data),
    (Parameter, "row_sparse_data", _data),
    (Parameter, "_finish_deferred_init", _nothing),
)


@contextlib.contextmanager
def blocks_restored(net: Block) -> Iterator[None]:
    """Restores the blocks' attributes, their parameters' shapes, and the host's random streams."""
    saved: dict[Block, dict[str, Any]] = {}
    net.apply(lambda block: saved.setdefault(block, dict(vars(block))))
    containers = [(v, v.copy()) for before in saved.values() for v in before.values() if type(v) in (list, dict, set)]
    params = [(param, param._var, param._shape) for param in net.collect_params().values()]
    streams = random.getstate(), np.random.get_state()
    try:
        with mx.name.NameManager():  # a fresh one: the names of later blocks and symbols count on from the user's
            yield
    finally:
        for container, contents in (*((vars(block), before) for block, before in saved.items()), *containers):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for param, variable, shape in params:
            param._var, param._shape = variable, shape
        random.setstate(streams[0])
        np.random.set_state(streams[1])


@contextlib.contextmanager
def running_dry(net: Block, ctx: mx.Context) -> Iterator[Recording]:
    """Inside, this thread's operators on the recording's arrays are noted, not run. The net is left as it was."""
    recording, thread = Recording(ctx), threading.get_ident()
    recording.blocks.append(net.name)

    def wrap(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        def function(*args: Any, **options: Any) -> Any:
            chosen = (
                functools.partial(replacement, recording, original) if threading.get_ident() == thread else original
            )
            return chosen(*args, **options)

        return function

    with blocks_restored(net), contextlib.ExitStack() as stack:
        for owner, name, replacement in _REPLACEMENTS:
            stack.enter_context(patched(owner, name, functools.partial(wrap, replacement)))
        yield recording
