"""Where a Trainer's kvstore keeps its arrays, also before it exists, and how to leave one.

From `gluon/trainer.py` and `src/kvstore`.
"""

from __future__ import annotations

import gc
import math
import os
from typing import NamedTuple

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.gluon import Trainer

_LARGEST_FOR_LOCAL_UPDATES = 1 << 24  # elements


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


def leave_without_waiting() -> None:
    """A worker's store waits at exit for the other workers, which wait for this one's gradients."""
    for store in gc.get_objects():
        if type(store) is mx.kv.KVStore:
            check_call(_LIB.MXKVStoreSetBarrierBeforeExit(store.handle, 0))
