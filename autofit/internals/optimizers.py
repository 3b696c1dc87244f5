"""The private state of `gluon.Trainer`: its parameters, and the optimizer's state before it exists."""

from __future__ import annotations

import gc
import math
import weakref
from typing import Any, Callable, Container, Iterable, Iterator, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from . import hooks, stores
from .arrays import spec_of
from .blocks import arrays_on

# These are written as array arithmetic, and hold so many temporaries of a weight's size while they update it.
_TEMPORARIES = {"LAMB": 1, "LBSGD": 2, "SGLD": 3, "GroupAdaGrad": 3, "DCASGD": 5}
_TEMPORARIES.update(dict.fromkeys(["AdaGrad", "AdaDelta", "Adamax", "Nadam"], 4))


def existing_trainers() -> list[Trainer]:
    """A parameter knows only its latest trainer."""
    return [each for each in gc.get_objects() if issubclass(type(each), Trainer) and hasattr(each, "_params_to_init")]


def trained_params(trainer: Trainer) -> list[Parameter]:
    return list(trainer._params)


def trainer_of(param: Parameter) -> Trainer | None:
    trainer = param._trainer
    return trainer() if isinstance(trainer, weakref.ref) else trainer


def _arrays_in(state: Any) -> list[NDArray]:
    if isinstance(state, (tuple, list)):
        return [array for item in state for array in _arrays_in(item)]
    return [state] if isinstance(state, NDArray) else []


def state_bytes(optimizer: mx.optimizer.Optimizer, weights: Iterable[tuple[int, Any]]) -> int:
    """The size of the optimizer's state for weights given as (number of elements, dtype), read off tiny samples."""
    per_element: dict[Any, float] = {}
    total = 0.0
    for size, dtype in weights:
        if dtype not in per_element:
            sample = mx.nd.zeros((8, 8), mx.cpu(), dtype=dtype)
            state = _arrays_in(optimizer.create_state_multi_precision(0, sample))
            hooks.excuse([sample, *state])
            per_element[dtype] = sum(array.size * np.dtype(array.dtype).itemsize for array in state) / sample.size
        total += size * per_element[dtype]
    return int(total)


def _trained_weights(trainer: Trainer, ctx: mx.Context) -> dict[int, NDArray]:
    arrays = (arrays_on(param, ctx) for param in trainer._params)
    return {index: data for index, (data, grad) in enumerate(arrays) if data is not None and grad is not None}


class TrainerBytes(NamedTuple):
    now: int = 0
    later: int = 0  # what the first update will add
    update: int = 0  # the largest parameter's state


def updater_on(trainer: Trainer, ctx: mx.Context) -> Any:
    """None if a store does the updates."""
    is_own = ctx in trainer._contexts and not stores.store_of(trainer).updates
    return trainer._updaters[trainer._contexts.index(ctx)] if is_own else None


def buffer_bytes(trainer: Trainer, ctx: mx.Context, allocated: Callable[[int], int]) -> int:
    """Of the store, on a device. The memory tracker counts a row-sparse weight's copy with the weight."""
    merged = stores.merged_on(trainer, ctx)
    dense = (each for at, each in _trained_weights(trainer, ctx).items() if at in merged and each.stype == "default")
    return stores.copies_where_merged(trainer) * sum(allocated(spec_of(each).nbytes) for each in dense)


def trainer_bytes(
    trainer: Trainer, ctx: mx.Context, allocated: Callable[[int], int], away: Container[Parameter] = ()
) -> TrainerBytes:
    """What the trainer and its store hold on a device. The state of the parameters in `away` is not there."""
    weights, store = _trained_weights(trainer, ctx), stores.store_of(trainer)
    if not weights:
        return TrainerBytes()
    padded = {
        index: (allocated(math.prod(data.shape) * (width := np.dtype(data.dtype).itemsize)) // width, data.dtype)
        for index, data in weights.items()
    }
    merged = {index: padded[index] for index in stores.merged_on(trainer, ctx).intersection(padded)}
    update = state_bytes(trainer._optimizer, [max(padded.values(), key=lambda each: each[0])])
    is_elsewhere = hasattr(updater_on(trainer, ctx), "put_away") or (store.updates and store.is_remote)
    here = merged if store.updates else {at: each for at, each in padded.items() if trainer._params[at] not in away}
    total = 0 if is_elsewhere else state_bytes(trainer._optimizer, here.values())
    total += buffer_bytes(trainer, ctx, allocated)
    return TrainerBytes(total, 0, update) if has_updated(trainer) else TrainerBytes(0, total, update)


def states_on(trainer: Trainer, ctx: mx.Context) -> Iterator[tuple[Parameter, NDArray, list[NDArray] | None]]:
    """Each parameter that the trainer updates there, with its weight and its state; None until that is made."""
    if (updater := updater_on(trainer, ctx)) is not None:
        for index, weight in _trained_weights(trainer, ctx).items():
            state = _arrays_in(updater.states[index]) if index in updater.states else None
            yield trainer._params[index], weight, state


def has_updated(trainer: Trainer) -> bool:
    return bool(trainer._kv_initialized and (trainer._update_on_kvstore or trainer._updaters[0].states))


def _weights(trainer: Trainer) -> list[tuple[int, Any]]:
    """The number of elements and the type of each that it updates."""
    return [(abs(math.prod(param.shape or (0,))), param.dtype) for param in trainer._params if param.grad_req != "null"]


def largest_weight(trainer: Trainer) -> int:
    """In bytes."""
    return max((size * np.dtype(dtype).itemsize for size, dtype in _weights(trainer)), default=0)


def bytes_in_store(trainer: Trainer) -> int:
    """What a store that sums on the host takes there."""
    weights, store = _weights(trainer), stores.store_of(trainer)
    state = state_bytes(trainer._optimizer, weights) if store.updates and not store.is_remote else 0
    return state + stores.copies_on_the_host(trainer) * sum(size * np.dtype(dtype).itemsize for size, dtype in weights)


def optimizer_of(trainer: Trainer) -> mx.optimizer.Optimizer:
    return trainer._optimizer


def devices_of(trainer: Trainer) -> list[mx.Context]:
    return list(trainer._contexts or ())


def temporaries(optimizer: mx.optimizer.Optimizer) -> int:
    """How many arrays of a weight's size it holds while it updates that. Of the script's own, it is a guess."""
    kind = type(optimizer)
    return _TEMPORARIES.get(kind.__name__, 0) if kind.__module__.startswith("mxnet.") else max(_TEMPORARIES.values())


def set_up_store(trainer: Trainer) -> None:
    """As the first exchange would, but waits: a gradient may overtake the weights' broadcast, and become a weight."""
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    if trainer._distributed and trainer._params_to_init:
        trainer._init_params()
        mx.nd.waitall()


def missing_states(trainer: Trainer, scale: float) -> list[tuple[Any, int, NDArray]]:
    """The (updater, index, weight) whose state the next update would create."""
    trainer._check_and_rescale_grad(trainer._scale / scale)  # a remote store gets its optimizer at set-up
    set_up_store(trainer)
    if trainer._update_on_kvstore:
        return []
    return [
        (updater, index, weight)
        for updater, ctx in zip(trainer._updaters, trainer._contexts)
        for index, weight in _trained_weights(trainer, ctx).items()
        if index not in updater.states and weight._fresh_grad
    ]


def create_states(missing: list[tuple[Any, int, NDArray]]) -> None:
    """Creates all the states that stay on their device or, if an allocation fails, none."""
    created = []
    for updater, index, weight in missing:
        state = updater.optimizer.create_state_multi_precision(index, weight)
        if hasattr(updater, "put_away"):
            updater.put_away(index, state)
        else:
            created.append((updater, index, state))
        del state
    mx.nd.waitall()
    for updater, index, state in created:
        updater.states[index], updater.states_synced[index] = state, True


def has_plain_update(trainer: Trainer) -> bool:
    """Whether MXNet's own code updates dense weights on one card, and has done so before."""
    kind, updater = type(trainer), trainer._updaters[0]
    return (
        trainer._kv_initialized
        and trainer._kvstore is None
        and [ctx.device_type for ctx in trainer._contexts] == ["gpu"]
        and (kind._update, kind._allreduce_grads) == (Trainer._update, Trainer._allreduce_grads)
        and type(updater) is mx.optimizer.Updater
        and type(updater.optimizer).__module__.startswith("mxnet.")
        and not (trainer._contains_sparse_grad or trainer._contains_sparse_weight)
        and all(updater.states_synced.get(at) for at, param in enumerate(trainer._params) if param.grad_req != "null")
        and bool(updater.states)
    )


def arrays_of_update(trainer: Trainer) -> tuple[list[NDArray], list[NDArray]]:
    """Those that a plain update reads, and those that it writes."""
    trained = [param for param in trainer._params if param.grad_req != "null"]
    states = _arrays_in(list(trainer._updaters[0].states.values()))
    return [param._grad[0] for param in trained], [*(param._data[0] for param in trained), *states]


def saved_counts(trainer: Trainer) -> Callable[[], None]:
    """The result puts back what an update changes in Python: its counts of steps, and its schedule."""
    optimizer = trainer._optimizer
    owners: list[Any] = [optimizer, *[optimizer.lr_scheduler] * hasattr(optimizer.lr_scheduler, "__dict__")]
    saved = [
        (each, dict(each))
        for each in (*(owner.__dict__ for owner in owners), *optimizer._all_index_update_counts.values())
    ]

    def restore() -> None:
        for own, before in saved:
            own.clear()
            own.update(before)

    return restore
