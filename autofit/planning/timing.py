"""How long operators take, in seconds. It ranks plans and tells their cost: no result depends on it.

An operator takes the longer of its arithmetic and its traffic. The card is a V100, by MXNet's published figures, and
the CPU one core. Only the ratios matter, and those differ little between cards.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..graph import traits
from ..graph.graph import device_of
from ..graph.memory.allocation import BULK
from ..graph.nodes import Node
from ..graph.operators import record_of


class Speeds(NamedTuple):
    products: float  # multiplications in a second
    half_precision: float  # how many times faster those are
    traffic: float  # bytes in a second, in the device's memory
    transfers: float  # the same, to or from the host or the disk
    kernel: float  # the least that an operator takes
    small_product: float  # and a product beyond that, since a small one cannot fill the device
    task: float  # for which the device waits after each of the engine's tasks


CARD = Speeds(6.75e12, 2.7, 750e9, 12e9, 10e-6, 85e-6, 70e-6)
CORE = Speeds(3e10, 1, 8e9, 1e9, 5e-6, 5e-6, 10e-6)
DRIVER_CALL = 150e-6  # cudaMalloc or cudaFree, which also waits for the card
# The script's thread takes this long to queue a step, an operator that runs alone, and one in a compiled graph.
HOST_STEP, HOST_OPERATOR, HOST_COMPILED_OPERATOR = 250e-6, 90e-6, 15e-6
HOST_PART = 200e-6  # to cut a part's inputs, and join its outputs
_WAITING_SHARE = 0.01
_LINGERING_SHARE, _LINGERING = 1 / 12, 4 << 20  # bytes
TILE, _UNEVEN_TILES = 8, 1.02  # tensor cores work on multiples of 8 rows


def speeds_of(device: str) -> Speeds:
    return CARD if device.startswith("gpu") else CORE


def seconds(node: Node) -> tuple[float, float]:
    """Of its forward pass, and of its backward pass."""
    if traits.runs_as_view(node):
        return 0.0, 0.0
    record, speeds = record_of(node.op), speeds_of(device_of(node))
    written = sum([value.nbytes for value in node.outputs])
    read = sum([value.nbytes for value in node.inputs])
    traffic = written + (min(read, written) if record.gathers else read)
    kernels = speeds.kernel * (1 + (record.launches(node) if record.launches else 0))
    if record.products is None:
        return kernels + traffic / speeds.traffic, kernels + (read + traffic) / speeds.traffic
    rate = speeds.products * (speeds.half_precision if node.outputs[0].spec.dtype.itemsize == 2 else 1)
    each = speeds.small_product + max(record.products(node) / rate, traffic / speeds.traffic)
    return kernels + each, kernels + each * max(1, sum(value.requires_grad for value in node.inputs[:2]))


def bulk_size(nodes: Sequence[Node], scale: int = 1) -> int:
    """A task frees nothing before its end. So it has no more operators than make the wait after it negligible, and
    holds only a small share of the arrays, unless they are all small.
    """
    wanted = speeds_of(device_of(nodes[0])).task / _WAITING_SHARE
    for_time = math.ceil(wanted * len(nodes) / (sum(seconds(node)[0] for node in nodes) + 1e-9))
    share = max(_LINGERING_SHARE, _LINGERING / (1 + sum(value.nbytes for node in nodes for value in node.outputs)))
    return min(max(1, scale) * BULK, for_time, 1 + int(scale * share * len(nodes)))


def unevenness(rows: int, device: str) -> float:
    return _UNEVEN_TILES if speeds_of(device) is CARD and rows > TILE and rows % TILE else 1.0
