"""What the tracer asks of whoever runs the tape."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Iterable, Protocol, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator
from ..internals.hooks import BackwardRequest, Original
from .tape import Call, Invocation, Tensor


class Dispatcher(Protocol):
    """What decides when the tape runs, and runs it."""

    lock: Any

    def covers(self, block: Block, args: Sequence[Any], is_outermost: bool) -> Any:
        """The block's fitting, True if it is traced without one, or None."""

    def covers_bare(self, ctx: mx.Context) -> bool: ...

    def begin_call(self, block: Block | None, invocation: Invocation, device: str, signature: Hashable) -> None: ...

    def begin_fast_path(self, signature: Hashable) -> bool:
        """Whether a step begins with this call that takes the fast path."""

    def leave_fast_path(self) -> None: ...

    def backward_on_fast_path(self, request: BackwardRequest, is_last: bool) -> None: ...

    def land(self) -> None:
        """Ends a backward pass that is in flight, which changes the tensors that it has gone through."""

    def before_marking(self) -> None: ...

    def default_batch_axis(self) -> Any: ...

    def end_call(self) -> None: ...

    def noted(self, call: Call) -> None: ...

    def read(self, tensor: Tensor) -> np.ndarray: ...

    def materialize(self, tensor: Tensor) -> NDArray:
        """Its data, for code that is not traced."""

    def run_graph_break(
        self, op: Operator, run: Callable[..., Any], inputs: Sequence[Tensor]
    ) -> tuple[Any, Call | None]: ...

    def backward(self, request: BackwardRequest, heads: Sequence[Tensor]) -> None: ...

    def before_write(self, storages: Iterable[int] | None) -> None: ...

    def before_draw(self, device: str | None = None, is_seed: bool = False) -> None: ...

    def before_waiting(self) -> None: ...

    def initialise(self, original: Original, param: Parameter) -> None: ...

    def distrust(self, param: Parameter) -> None: ...

    def beneath_the_tape(self, original: Original, arrays: Sequence[NDArray], out: Any) -> Original:
        """What runs an operator that is not traced: MXNet's own code, unless arrays reside off their device."""

    def compiled_beneath_the_tape(self, original: Original) -> Original: ...

    def require(self, arrays: Sequence[NDArray]) -> None:
        """They must truly be on their device."""
