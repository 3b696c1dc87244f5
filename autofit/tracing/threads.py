"""Where each thread is in the script, and whether it is traced."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from typing import Any, Hashable, NamedTuple

from mxnet.ndarray import NDArray

from ..graph.graph import INFERRED
from ..graph.nodes import Shape
from ..internals import native
from ..internals.interrupts import undoing
from .tape import Invocation


class Argument(NamedTuple):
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
    entry: Argument | None = None
    step = -1
    recorded_in = -1  # the tape's step in which it has last begun a call under `record`
    bare: Invocation | None = None  # that still lacks its batch
    prefix = 0
    # How often a step makes each call, by its signature.
    log: Counter[Hashable] | None = None  # of a traced step
    expected: dict[Hashable, int] | None = None  # what is left of a step that takes the fast path

    def __init__(self) -> None:
        self.sparse: dict[int, NDArray] = {}
        # Custom operators, and `autograd.Function.backward`, run on threads that MXNet has made.
        self.is_off = type(threading.current_thread()).__name__ == "_DummyThread"
        if not self.is_off:
            native.inherit_resources()


thread = _Thread()


def keeping(*names: str) -> undoing:
    """Puts these attributes of the thread back at the end."""
    return undoing(functools.partial(vars(thread).update, {name: getattr(thread, name) for name in names}))


class untraced(undoing):
    """Inside, this thread's calls run as in plain Gluon."""

    __slots__ = ()

    def __init__(self) -> None:
        self._undo = functools.partial(setattr, thread, "is_off", thread.is_off)

    def __enter__(self) -> None:
        super().__enter__()
        thread.is_off = True


def is_inside_a_block() -> bool:
    return bool(thread.blocks)
