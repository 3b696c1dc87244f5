"""What a plan is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ..graph.memory import Backend
from .program import Configuration


@dataclass(frozen=True)
class Request:
    config: Configuration
    room: int
    may_split: bool = True
    recompute: bool | str = "auto"
    spares_time: bool = True  # recompute no more than the room calls for
    batchnorm: str = "auto"
    micro_batches: Mapping[int, int] = field(default_factory=dict)  # fixed sizes, by the rows of their batch
    may_lower: bool = False  # a fixed size that does not fit
    may_offload: bool = True
    pool_room: int | None = None  # what a card's pool may hold without being emptied
    most_slowdown: float | None = None  # any plan as fast as this will do, and no slower one
    lean_backend: Backend | None = None  # a card's, with the least workspace
