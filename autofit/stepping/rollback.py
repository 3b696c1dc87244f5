"""Copies of running statistics, for a step that may have to be redone.

A copy is queued like any operator, so a failed allocation before it makes the engine skip it. A fence then has the
engine skip whatever would move those statistics too, and a mark at the copy's end tells whether it was made. That
mark is each copy's own, because the pool may hand out the memory of an older copy.
"""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Iterator, Sequence

import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Spec
from ..internals import fences
from ..internals.arrays import allocated, set_values
from ..internals.calling import invoke
from ..tracing.tape import Tensor

_JOIN = Operator("Concat", {"dim": 0})
_MARKS = -32768.0 - 32 * np.arange(512)  # exact in float16, and unlike what other arrays hold


def _zeros(spec: Spec) -> NDArray:
    """Allocated here and now, and filled without a workspace."""
    filling = Operator("_full", {"shape": spec.shape, "value": 0, "ctx": spec.device, "dtype": spec.dtype.name})
    return invoke(filling, [], allocated(spec))[0]


@functools.lru_cache(maxsize=None)
def _marks(dtype: np.dtype, device: str) -> Iterator[tuple[float, NDArray]]:
    """Each as a number and on the device. They come from the host, since kernels fail after a failed allocation."""
    table = allocated(Spec(_MARKS.shape, dtype, device))
    set_values(table, _MARKS)
    with autograd.pause():
        return itertools.cycle([(number, table._slice(at, at + 1)) for at, number in enumerate(_MARKS)])


def saved_statistics(tensors: Sequence[Tensor]) -> Callable[[], None] | None:
    """Copies them. The result puts them back, once the engine has been drained of its error."""
    groups: dict[tuple[np.dtype, str], list[NDArray]] = {}
    for tensor in dict.fromkeys(tensors):
        if tensor.data is not None and len(tensor.spec.shape) == 1:
            groups.setdefault((tensor.spec.dtype, tensor.spec.device), []).append(tensor.array.detach())
    copies = []
    for kind, arrays in groups.items():
        number, mark = next(_marks(*kind))
        copy = _zeros(Spec((sum(each.size for each in arrays) + 1,), *kind))
        invoke(_JOIN, [*arrays, mark], copy)
        if fences.can_fence():
            # Another device's threads may be held up by a SyncBatchNorm.
            fences.fence(fences.variables([copy, *arrays]), ctx=copy.ctx)
        copies.append((arrays, copy, number))

    def restore() -> None:
        for arrays, copy, number in copies:
            *values, found = np.split(copy.asnumpy(), np.cumsum([each.size for each in arrays]))
            for array, its_values in zip(arrays, values) if found == number else ():
                set_values(array, its_values)

    return restore if copies else None
