"""Calling the callback of `register_op_hook` as MXNet does, by `src/common/utils.cc`."""

from __future__ import annotations

import contextlib
from ctypes import c_int
from typing import Any, Callable, NamedTuple

from mxnet.gluon import HybridBlock
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator
from . import graphs, invoking, layouts


def _names_its(operator: str, function: str) -> bool:
    with contextlib.suppress(ValueError):  # it lies beyond the last that does
        return not layouts.knows_registry() or bool(layouts.peek(layouts.priority_address(operator, function), c_int))
    return False


class Monitor(NamedTuple):
    callback: Callable[[bytes, bytes, int], Any]
    sees_inputs: bool

    def show(self, node: str, op: Operator, input_count: int, position: int, array: NDArray) -> None:
        """Positions count the inputs first. The callback owns the handle that it gets."""
        is_input, at = position < input_count, position if position < input_count else position - input_count
        if is_input and _names_its(op.name, "FListInputNames"):
            name = invoking.symbol_of(op, input_count, is_open=True).list_inputs()[at][len(op.name) + 1 :]
        elif not is_input and _names_its(op.name, "FListOutputNames"):
            name = invoking.symbol_of(op, input_count).list_outputs()[at][len(op.name) + 1 :]
        else:
            name = f"input{at}" if is_input else str(at)
        given = graphs.twin(array)
        handle, given.handle = given.handle, None
        self.callback(f"{node}_{name}".encode(), op.name.encode(), handle.value)


def monitor_of(block: HybridBlock) -> Monitor | None:
    return Monitor(block._callback, block._monitor_all) if getattr(block, "_callback", None) else None
