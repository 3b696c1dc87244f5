"""Recognising a failed allocation, and making MXNet usable again after one.

MXNet reports the failure late, at whichever wait comes next, and from then on the outputs of the operators that it
skipped read as if they were sound. So failures are counted where they surface, and work is trusted only if the count
has not moved.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Iterable, Iterator

import mxnet as mx
from mxnet.gluon import Block

from ..errors import AutofitError, OutOfMemoryError, UsageError
from ..internals import blocks, hooks, native
from ..internals.errors import reports_no_memory

_AFTER_THE_STEP = (
    "An allocation failed after step() ({}): in the optimizer's update, or in the script's own code since. If it was "
    "the update, some weights have had it and others not; each is still a sound array, and can be saved. Set a lower "
    "memory_limit."
)
_IN_THE_SCRIPT = (
    "An allocation failed where autofit cannot redo the work ({}): in the script's own operators, or after backward "
    "had begun to add to gradients or had left the traced graph. This batch has no gradient; the weights and optimizer "
    "state are those of the last step, and can be saved. The script may go on with the next batch."
)


class AllocationFailed(OutOfMemoryError, mx.MXNetError):
    """Also an MXNetError, for scripts that catch those."""

    def __init__(self, cause: object) -> None:
        self.cause = str(cause).strip().splitlines()[-1] if str(cause).strip() else type(cause).__name__
        super().__init__((_AFTER_THE_STEP if record.is_updating else _IN_THE_SCRIPT).format(self.cause))


class _Record:
    count = 0
    is_updating = False  # an update may still be in the engine
    is_spoiled = False  # the last backward pass did not finish
    is_in_collective = False  # an operator may be waiting for its peer on another device, which a wait would hold back
    is_doubted = False  # a failure was answered that may have been another thread's

    def __init__(self) -> None:
        self.callers: set[int] = set()  # the threads that have made calls since the last update
        self.unanswered: set[int] = set()  # the failures, by their count, that no retry or new batch has made good


record = _Record()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, AutofitError):
        return isinstance(error, AllocationFailed)
    return isinstance(error, mx.MXNetError) and reports_no_memory(str(error))


def is_an_operators_thread() -> bool:
    """Custom operators and `autograd.Function.backward` run on threads that MXNet has made."""
    return type(threading.current_thread()).__name__ == "_DummyThread"


def translate(error: Exception) -> Exception:
    """Any other error as it is. For a failed allocation, repairs the damage and returns our error."""
    if isinstance(error, AllocationFailed) or not is_out_of_memory(error):
        return error
    if is_an_operators_thread():
        return error  # to wait for the engine here would be to wait for itself
    hooks.drain()
    native.forget_workspaces()
    native.restart_engine()
    record.count += 1
    record.unanswered.add(record.count)
    failure = AllocationFailed(error)
    failure.__cause__ = error
    return failure


def wait() -> None:
    if record.is_in_collective:
        return
    try:
        hooks.wait_for_all()
    except mx.MXNetError as error:
        translated = translate(error)
        if translated is error:
            raise
        raise translated from error
    finally:
        record.is_updating = False


def settle(ctx: mx.Context) -> None:
    """Waits, also for the arrays that the engine frees just after it reports its last operator done."""
    wait()
    with attempt():  # nobody reads this array, so its failure spoils nothing
        mx.nd.zeros(1, ctx)


def start_afresh() -> None:
    record.is_spoiled = record.is_doubted = record.is_in_collective = False
    record.unanswered.clear()
    record.callers.clear()


def begin_training_call() -> None:
    record.callers.add(threading.get_ident())
    if len(record.callers) == 1:
        record.unanswered.clear()


def note_update() -> None:
    record.is_updating = True
    record.callers.clear()


@contextlib.contextmanager
def gradient_at_stake() -> Iterator[None]:
    record.is_spoiled = True
    yield
    record.is_spoiled = False


def refuse_if_unanswered() -> None:
    if record.unanswered:
        raise AllocationFailed("the script went on after it, with arrays that may never have been computed")


def refuse_if_spoiled() -> None:
    """Before an update."""
    is_doubted, record.is_doubted = record.is_doubted, False
    record.callers.clear()
    refuse_if_unanswered()
    if is_doubted:
        raise AllocationFailed("while several threads were at work, so nothing tells whose arrays it has spoiled")
    if record.is_spoiled:
        raise UsageError(
            "step() follows a backward pass that raised, so the gradient is incomplete. "
            "Run the batch again, or skip the step."
        )


def answer(count_before: int) -> None:
    """The caller takes on the failures since that count."""
    if record.count != count_before:
        record.is_doubted |= len(record.callers) > 1
        record.unanswered.difference_update(range(count_before + 1, record.count + 1))


@contextlib.contextmanager
def attempt(waits: bool = True) -> Iterator[None]:
    """Ends with the work done and sound, or raises; `AllocationFailed` if memory ran out. The caller answers for it.

    Unless it `waits`, the work is only queued, and a further attempt must follow.
    """
    before = record.count
    try:
        yield
        if waits:
            wait()
    except BaseException as error:
        with contextlib.suppress(mx.MXNetError):
            wait()  # the error may be the mere consequence of a failure that is still pending
        if isinstance(error, Exception):
            translate(error)
        answer(before)
        if isinstance(error, AutofitError) and record.count == before:
            raise
        if isinstance(error, MemoryError) or (isinstance(error, Exception) and record.count != before):
            raise (error if isinstance(error, AllocationFailed) else AllocationFailed(error)) from error.__cause__
        raise
    if record.count != before:
        answer(before)
        raise AllocationFailed("another thread saw it")


def shed_caches(ctx: mx.Context, compiled: Iterable[Block] = ()) -> None:
    """Frees what MXNet keeps from earlier passes: static buffers, workspaces and MKLDNN's caches."""
    if record.is_in_collective:
        return
    wait()
    blocks.drop_compiled(compiled)
    settle(ctx)
    native.release_workspaces()
    if ctx.device_type != "gpu":  # there the threads keep nothing large, and cuDNN takes a second to start
        native.restart_engine()
        settle(ctx)  # the old threads leave their arrays for the new ones to free
