"""The weights, gradients and optimizer state of one device, in the units in which they stay or go."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, Container, Iterable, Iterator, Sequence

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from ..graph.rematerialization import TRIFLE
from ..internals import blocks, chunks, optimizers, places
from ..internals.arrays import spec_of


@dataclass
class Holding:
    param: Parameter
    arrays: Sequence[NDArray]
    nbytes: int  # on the device, were all of it there
    to_come: int = 0  # of those, the state that the first update will make
    is_state: bool = False

    @property
    def is_trained(self) -> bool:
        return self.is_state or len(self.arrays) > 1


def is_large(array: NDArray) -> bool:
    """Smaller ones cost more in calls than they save in memory."""
    return array.stype == "default" and spec_of(array).nbytes > TRIFLE


def dense_gradient(param: Parameter, ctx: mx.Context) -> NDArray | None:
    gradient = blocks.arrays_on(param, ctx)[1]
    return gradient if gradient is not None and is_large(gradient) and places.can_move(gradient) else None


def weights(
    params: Iterable[Parameter],
    ctx: mx.Context,
    trained: Container[Parameter],
    held: Container[int],
    size: Callable[[int], int],
) -> Iterator[Holding]:
    """Each with its gradient, if it is among `trained`. The storages in `held` cannot move."""
    for param in params:
        data, gradient = blocks.arrays_on(param, ctx)[0], dense_gradient(param, ctx)
        if data is not None and is_large(data) and places.can_move(data) and chunks.storage_of(data) not in held:
            arrays = [data] if gradient is None or param not in trained else [data, gradient]
            yield Holding(param, arrays, len(arrays) * size(spec_of(data).nbytes))


def states(trainers: Iterable[Trainer], ctx: mx.Context, size: Callable[[int], int]) -> Iterator[Holding]:
    for trainer in trainers:
        known: dict[object, float] = {}
        for param, weight, state in optimizers.states_on(trainer, ctx):
            if not is_large(weight):
                continue
            if (dtype := spec_of(weight).dtype) not in known:
                known[dtype] = optimizers.state_bytes(optimizers.optimizer_of(trainer), [(64, dtype.type)]) / 64
            nbytes = math.ceil(known[dtype] * size(spec_of(weight).nbytes) / dtype.itemsize)
            arrays = [each for each in state or () if is_large(each) and places.can_move(each)]
            if nbytes and (arrays or state is None):
                yield Holding(param, arrays, nbytes, nbytes * (state is None), is_state=True)
