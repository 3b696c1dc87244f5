"""A backward pass that has been queued, and of which nobody knows yet whether it has succeeded.

The code of a pass is a generator. Where the update may be queued behind it, it yields an `InFlight` in place of its
wait. It is resumed before the script can observe anything, and goes on as it would have: to the end, or to a new try.
"""

from __future__ import annotations

from typing import Generator, Iterable, NamedTuple, Sequence, TypeVar

from mxnet.ndarray import NDArray

from ..devices import recovery
from ..tracing.tape import Call, Tape

T = TypeVar("T")


class InFlight(NamedTuple):
    device: str
    arrays: Sequence[NDArray]  # a failure anywhere in the pass reaches one of them


Pass = Generator[InFlight, bool, T]
"""It is sent whether the pass is known to have succeeded."""


def are_the_only_readers(tape: Tape, calls: Iterable[Call]) -> bool:
    """Whether no other call would need an array as it was before an update."""
    reads = sum(tensor.is_leaf and tensor.rewritten is None for call in calls for tensor in call.inputs)
    return reads == sum(tensor.readers for tensor in tape.stored if tensor.is_leaf and tensor.rewritten is None)


def flying(device: str, arrays: Sequence[NDArray]) -> Pass[None]:
    """Raises `AllocationFailed` if one has shown meanwhile that may have been the pass's."""
    before = recovery.record.count
    is_sound = yield InFlight(device, arrays)
    if recovery.record.count != before and not is_sound:
        recovery.answer(before)
        raise recovery.AllocationFailed("the update was skipped")


def finished(work: Pass[T]) -> T:
    """The result of a pass that has been told not to yield."""
    try:
        next(work)
    except StopIteration as end:
        return end.value
    raise AssertionError("the pass has yielded")
