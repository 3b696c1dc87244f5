"""Copies of running statistics, for a step that may have to be redone.

A copy is queued like any operator, so a failed allocation before it makes the engine skip it. A fence then has the
engine skip whatever would move those statistics too, and a mark at the copy's end tells whether it was made.
"""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Spec
from ..internals import fences
from ..internals.arrays import allocated, set_values
from ..internals.calling import invoke
from ..tracing.tape import Tensor

_JOIN = Operator("Concat", {"dim": 0})


def _filled(size: int, dtype: np.dtype, device: str, number: int) -> NDArray:
    """Allocated here and now, and filled without a workspace: no other operator's failure can make this one fail."""
    filling = Operator("_full", {"shape": (size,), "value": number, "ctx": device, "dtype": dtype.name})
    return invoke(filling, [], allocated(Spec((size,), dtype, device)))[0]


@functools.lru_cache(maxsize=None)
def _mark(dtype: np.dtype, device: str) -> NDArray:
    return _filled(1, dtype, device, 1)


def saved_statistics(tensors: Sequence[Tensor]) -> Callable[[], None] | None:
    """Copies them. The result puts them back, once the engine has been drained of its error."""
    groups: dict[tuple[np.dtype, str], list[NDArray]] = {}
    for tensor in dict.fromkeys(tensors):
        if tensor.data is not None and len(tensor.spec.shape) == 1:
            groups.setdefault((tensor.spec.dtype, tensor.spec.device), []).append(tensor.array.detach())
    copies = []
    for kind, arrays in groups.items():
        copy = _filled(sum(each.size for each in arrays) + 1, *kind, 0)
        invoke(_JOIN, [*arrays, _mark(*kind)], copy)
        if fences.can_fence():
            # Another device's threads may be held up by a SyncBatchNorm.
            fences.fence(fences.variables([copy, *arrays]), ctx=copy.ctx)
        copies.append((arrays, copy))

    def restore() -> None:
        for arrays, copy in copies:
            *values, was_made = np.split(copy.asnumpy(), np.cumsum([each.size for each in arrays]))
            for array, its_values in zip(arrays, values) if was_made else ():
                set_values(array, its_values)

    return restore if copies else None
