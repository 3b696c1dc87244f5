"""The order of MXNet's backward pass, which matters where two BatchNorms move the same running statistics.

MXNet takes the variables as a depth-first search from the heads meets them. For each it runs all that its gradient
needs, again depth first, beginning with the latest reader.
"""

from __future__ import annotations

import collections
from typing import Callable, Hashable, Iterable, Sequence, TypeVar

from ..tracing.tape import Call, Tensor

T = TypeVar("T", bound=Hashable)


def in_backward_order(batchnorms: Sequence[Call], heads: Sequence[Tensor]) -> Sequence[Call]:
    if len({_identity(call.inputs[3]) for call in batchnorms}) == len(batchnorms):
        return batchnorms

    def read_by(item: Call | Tensor) -> list[Call | Tensor]:
        return [tensor.producer or tensor for tensor in item.inputs] if isinstance(item, Call) else []

    forward = _post_order([head.producer or head for head in heads], read_by)
    readers: dict[object, list[Call]] = collections.defaultdict(list)
    for call in (each for each in reversed(forward) if isinstance(each, Call)):
        for tensor in (each for each in call.inputs if each.requires_grad):
            readers[_identity(tensor)].append(call)

    def readers_of(call: Call) -> list[Call]:
        return [reader for tensor in call.living_outputs for reader in readers[tensor]]

    first = [reader for each in forward if isinstance(each, Tensor) for reader in readers[_identity(each)]]
    ranks = {call: at for at, call in enumerate(_post_order(first, readers_of))}
    return sorted(batchnorms, key=lambda call: ranks.get(call, -1))


def _identity(tensor: Tensor) -> object:
    """The tape may have taken one parameter several times."""
    return tensor.param or tensor


def _post_order(roots: Sequence[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    order: list[T] = []
    seen: set[T] = set()
    waiting = [(each, False) for each in reversed(roots)]
    while waiting:
        item, is_done = waiting.pop()
        if is_done:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            waiting += [(item, True), *((each, False) for each in reversed(list(needs(item))))]
    return order
