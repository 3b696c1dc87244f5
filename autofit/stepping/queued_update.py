"""Queues an optimizer's update behind a gradient that the card is still computing.

A failed allocation leaves its error on all that depends on it, and the engine skips whatever touches those arrays. So
one fence from the gradients to the weights and the optimizer's state has the whole update skipped too. That holds only
while nobody waits for a single array, which clears the error: hence such waits are held up until all has ended.
"""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.gluon import Trainer
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..graph.nodes import Operator
from ..internals import fences, hooks, native, optimizers
from ..internals.arrays import context_of
from ..internals.calling import invoke
from ..internals.interrupts import held

_marks = itertools.cycle(range(1, 1 << 20))


@functools.lru_cache(maxsize=None)
def _witness(device: str) -> NDArray:
    """It is written behind the fence, so it shows whether the update has been skipped.

    Its first value is copied from the host, since no kernel succeeds after a failed allocation.
    """
    return mx.nd.array([0], context_of(device), "float32")


def is_possible(trainer: Trainer) -> bool:
    return fences.can_fence() and optimizers.has_plain_update(trainer) and not native.are_others_in_mxnet(tries=1)


class Skipped(Exception):
    """The gradient has failed, and the weights and the optimizer are as they were."""

    def __init__(self, failure: mx.MXNetError) -> None:
        self.failure = failure


def run(trainer: Trainer, update: Callable[[], None], lock: Any, also: Sequence[NDArray] = ()) -> None:
    """Queues the update behind the gradients and `also`, and then waits for all."""
    gradients, written = optimizers.arrays_of_update(trainer)
    restore, own, mark = optimizers.saved_counts(trainer), threading.get_ident(), next(_marks)
    witness = _witness(str(written[0].ctx))

    def before_a_wait() -> None:
        with held(lock):
            if threading.get_ident() == own:
                recovery.wait()

    with held(lock):
        try:
            with hooks.before_waiting_for_an_array(before_a_wait):
                fences.fence(fences.variables([*written, witness]), fences.variables([*gradients, *also]), witness.ctx)
                invoke(Operator("_full", {"shape": (1,), "value": mark, "ctx": witness.ctx}), [], witness)
                try:
                    update()
                finally:
                    recovery.wait()
        except mx.MXNetError as failure:
            if witness.asscalar() != mark:
                restore()
                raise Skipped(failure) from None
            if isinstance(failure, recovery.AllocationFailed):
                recovery.record.is_updating = True
                raise recovery.AllocationFailed(failure.cause) from None
            raise
