"""A device's `Backend`, from MXNet's build and the variables that it reads."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import mxnet as mx

from ..graph.memory import Backend
from ..graph.memory.allocation import BULK
from ..internals import fences

FEATURES = frozenset(feature.name for feature in mx.runtime.feature_list() if feature.enabled)


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdigit() else default


@functools.lru_cache(maxsize=None)
def _channel_blocks() -> tuple[int, ...]:
    is_allowed = os.environ.get("DNNL_MAX_CPU_ISA", "ALL").startswith(("ALL", "AVX512"))
    return (16, 8) if is_allowed and "avx512f" in Path("/proc/cpuinfo").read_text() else (8,)


def backend_of(ctx: mx.Context) -> Backend:
    bulk = _setting("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", BULK)  # GluonCV's R-CNN scripts raise these
    forward, backward = (_setting(f"MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_{way}", bulk) or 1 for way in ("FWD", "BWD"))
    if ctx.device_type == "gpu":
        return Backend(
            eager_bulks=(forward, backward),
            gpu=True,
            mkldnn=False,
            can_gate=fences.can_fence(),
            workspace_copies=_setting("MXNET_GPU_TEMP_COPY", 1),
            pool=os.environ.get("MXNET_GPU_MEM_POOL_TYPE", Backend.pool),
            page=_setting("MXNET_GPU_MEM_POOL_PAGE_SIZE", Backend.page),
            large_page=_setting("MXNET_GPU_MEM_LARGE_ALLOC_ROUND_SIZE", Backend.large_page),
            linear_from=1 << _setting("MXNET_GPU_MEM_POOL_ROUND_LINEAR_CUTOFF", 24),
        )
    return Backend(
        eager_bulks=(forward, backward),
        gpu=False,
        mkldnn="MKLDNN" in FEATURES and _setting("MXNET_MKLDNN_ENABLED", 1) != 0,
        workspace_copies=_setting("MXNET_CPU_TEMP_COPY", 4),
        channel_blocks=_channel_blocks(),
        threads=_setting("OMP_NUM_THREADS", max(1, len(os.sched_getaffinity(0)) // 2)),  # MXNet takes one for each core
        mkldnn_rnn=_setting("MXNET_USE_MKLDNN_RNN", 1) != 0,
    )
