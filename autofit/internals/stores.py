"""Where a Trainer's kvstore keeps its arrays, also before it exists, and how to leave one.

From `gluon/trainer.py` and `src/kvstore`.
"""

from __future__ import annotations

import gc
import math
import os
import weakref
from typing import Mapping, NamedTuple

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.gluon import Trainer

_LARGEST_FOR_LOCAL_UPDATES = 1 << 24  # elements
_replaced: weakref.WeakKeyDictionary[mx.kv.KVStore, Mapping[mx.Context, int]] = weakref.WeakKeyDictionary()


class Store(NamedTuple):
    kind: str = ""  # empty if there is none
    updates: bool = False

    @property
    def is_remote(self) -> bool:
        return "dist" in self.kind


def store_of(trainer: Trainer) -> Store:
    if trainer._kv_initialized:
        return Store(trainer._kvstore.type, bool(trainer._update_on_kvstore)) if trainer._kvstore else Store()
    given, asked = (trainer._kvstore_params[name] for name in ("kvstore", "update_on_kvstore"))
    kind = given if isinstance(given, str) else getattr(given, "type", "")
    if trainer._contains_sparse_weight:
        return Store(kind, True)
    if not kind or (kind is given and len(trainer._contexts) == 1 and "dist" not in kind):
        return Store()
    if asked is not None:
        return Store(kind, asked)
    if trainer._contains_sparse_grad:
        return Store(kind, "dist" in kind)
    is_too_large = kind == "local" and max(_sizes(trainer)) > _LARGEST_FOR_LOCAL_UPDATES
    return Store(kind, os.environ.get("MXNET_UPDATE_ON_KVSTORE") != "0" and not is_too_large)


def _sizes(trainer: Trainer) -> list[int]:
    return [abs(math.prod(param.shape or (0,))) for param in trainer._params]


def merged_on(trainer: Trainer, ctx: mx.Context) -> set[int]:
    """The indices of the parameters whose gradients the store sums on this device."""
    kind, devices, sizes = store_of(trainer).kind, trainer._contexts, _sizes(trainer)
    if "device" not in kind or len(devices) == 1:
        is_here = ctx == devices[0] and (ctx.device_type == "cpu" or len(devices) == 1 or kind == "nccl")
        return set(range(len(sizes) * is_here))
    loads, found = dict.fromkeys(devices, 0), set()
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        emptiest = min(loads, key=loads.__getitem__)
        loads[emptiest] += sizes[index]
        found.update([index] * (emptiest == ctx))
    return found


def copies_where_merged(trainer: Trainer) -> int:
    """Of a parameter's size: a buffer for each device's gradient, and the weight if the store updates it."""
    store, devices = store_of(trainer), len(trainer._contexts)
    buffers = 0 if devices == 1 or not store.kind else 1 if store.kind == "nccl" else devices
    return buffers + (store.updates and not store.is_remote)


def takes_the_cards(trainer: Trainer) -> bool:
    """Whether it keeps arrays of the weights' size there."""
    store = store_of(trainer)
    if len(trainer._contexts) == 1:
        return store.updates and not (store.is_remote or trainer._contains_sparse_weight)
    return "device" in store.kind or store.kind == "nccl"


def hindrance(trainer: Trainer) -> str | None:
    """What keeps the store from summing on the host instead, with the remedy."""
    kind, is_made = (
        store_of(trainer).kind,
        trainer._kv_initialized or not isinstance(trainer._kvstore_params["kvstore"], str),
    )
    if "dist" in kind:
        return f'the script has made a "{kind}" store. Give it kvstore="{_on_the_host(kind)}"' if is_made else None
    if trainer._compression_params:
        return "MXNet compresses gradients only on the cards. Leave out compression_params"
    if trainer._contains_sparse_weight and trainer._kv_initialized:
        return 'it holds row-sparse weights already. Give the Trainer kvstore="local"'
    return None


def _on_the_host(kind: str) -> str:
    return kind.replace("_device", "") if "dist" in kind else "local"


def left_behind(ctx: mx.Context) -> int:
    """The bytes in the buffers of replaced stores that the script still holds."""
    return sum(buffers.get(ctx, 0) for buffers in _replaced.values())


def sum_on_the_host(trainer: Trainer, buffers: Mapping[mx.Context, int]) -> None:
    """Replaces the store, which has such buffers, by the kind that keeps nothing on the cards. One card needs none."""
    store, old = store_of(trainer), trainer._kvstore
    is_needed = len(trainer._contexts) > 1
    kind = _on_the_host(store.kind) if is_needed else None
    trainer._kvstore_params.update(kvstore=kind, update_on_kvstore=store.updates and is_needed)
    if old is not None:
        _replaced[old] = buffers
        trainer._reset_kvstore()
        trainer._init_kvstore()
        if store.updates:
            updater = trainer._kvstore._updater if is_needed else trainer._updaters[0]
            updater.states = {
                key: updater.sync_state_context(each, mx.cpu()) for key, each in old._updater.states.items()
            }
            updater.states_synced = dict.fromkeys(updater.states, False)
            old._updater.states = updater.states  # or a script that holds the store would keep them on the card
    share_counts(trainer)


def share_counts(trainer: Trainer) -> None:
    """An optimizer counts a weight's updates by the device of the store's sum, which differs between kinds of store."""
    if store_of(trainer) == Store("local", True):
        by_device = trainer._optimizer._all_index_update_counts
        counts = sorted((each for own in by_device.values() for each in own.items()), key=lambda each: each[1])
        for ctx in trainer._contexts:
            by_device.setdefault(ctx.device_id, {}).update(counts)
        by_device[0].update(counts)


def copies_on_the_host(trainer: Trainer) -> int:
    """Of the weights' size, in the store's buffers."""
    store, devices = store_of(trainer), len(trainer._contexts)
    return devices + 1 + store.updates if store.kind and devices > 1 else int(bool(store.kind))


def leave_without_waiting() -> None:
    """A worker's store waits at exit for the other workers, which wait for this one's gradients."""
    for store in gc.get_objects():
        if type(store) is mx.kv.KVStore:
            check_call(_LIB.MXKVStoreSetBarrierBeforeExit(store.handle, 0))
