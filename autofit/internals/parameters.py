"""What an estimate must know of a net that may not have its arrays yet."""

from __future__ import annotations

import contextlib
from typing import Iterator, Sequence

import mxnet as mx
from mxnet.gluon import Constant, Parameter


def home_of(params: Sequence[Parameter]) -> mx.Context | None:
    """The first device for which any of them is initialised."""
    return next((param.list_ctx()[0] for param in params if param._data is not None or param._deferred_init), None)


def is_numpy_style(param: Parameter) -> bool:
    """Whether its array is one of `mxnet.numpy`, or would be if it were made now."""
    return bool(mx.is_np_array() if param._data is None else isinstance(param._data[0], mx.np.ndarray))


@contextlib.contextmanager
def filled_with_zeros(params: Sequence[Parameter], ctx: mx.Context) -> Iterator[None]:
    """Gives values, for a while, to those on which `initialize` has not been called. Zeros draw no random numbers."""
    saved = {param: dict(vars(param)) for param in params if param._data is None and not param._deferred_init}
    try:
        for param in saved:
            param.initialize(None if isinstance(param, Constant) else mx.init.Zero(), ctx)
        yield
    finally:
        for param, before in saved.items():
            vars(param).clear()
            vars(param).update(before)
