"""MKLDNN's compiled kernels, which outlive the engine's threads: the last 1,024 stay, at up to 256 KiB each.

MXNet exports no way to drop them. They can only be pushed out, by as many that hold next to nothing.
"""

from __future__ import annotations

from typing import Hashable

import mxnet as mx

from ..graph.nodes import Operator
from ..internals.arrays import reshaped
from ..internals.calling import invoke
from ..sizes import MIB
from .recovery import attempt

_CAPACITY = 1024
_FILLER, _AT_ONCE = Operator("LRN", {"nsize": 1}), 32
_FILLERS_BYTES = 5 * MIB
_FEW_SIZES = 6  # their kernels are in the measurements


class KernelCache:
    def __init__(self) -> None:
        self._sizes: dict[Hashable, int] = {}
        self.is_growing = False

    @staticmethod
    def _most(budget: int) -> int:
        return min(max(budget // 100, 3 * MIB), 16 * MIB)

    def allowance(self, budget: int) -> int:
        """What the kernels of sizes that are no longer in use may hold."""
        return _FILLERS_BYTES + self._most(budget) if self.is_growing else 0

    def note(self, key: Hashable, cached: int) -> None:
        self._sizes[key] = min(cached, MIB)
        self.is_growing |= len(self._sizes) > _FEW_SIZES

    def is_full(self, budget: int) -> bool:
        return self.is_growing and sum(self._sizes.values()) > self._most(budget)

    def empty(self) -> None:
        self._sizes.clear()
        with mx.autograd.pause(), attempt():
            row = mx.nd.zeros(_CAPACITY, mx.cpu())
            with mx.engine.bulk(_AT_ONCE):  # to wake the engine's thread takes longer than one of these
                for width in range(1, _CAPACITY + 1):
                    (made,) = invoke(_FILLER, [reshaped(row[:width], (1, 1, 1, width))])
                    if width % _AT_ONCE == 0:
                        made.wait_to_read()
