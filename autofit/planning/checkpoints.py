"""Cuts a stretch that runs whole into segments, of which all but the last are recomputed."""

from __future__ import annotations

from typing import Sequence

from ..graph.memory import Backend, saved_bytes
from ..graph.nodes import Node, Value
from .cuts import Cuts, Tensor
from .program import Stage
from .strategies import Checkpoint, Whole


class Checkpoints:
    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Value], backend: Backend, offloaded: bool = False
    ) -> None:
        self._nodes = nodes
        last_read = {value: at for at, node in enumerate(nodes) for value in node.inputs}
        last_read.update(dict.fromkeys(outputs, len(nodes)))
        tensors = [
            Tensor(at, last_read[value], backend.allocated(value.nbytes))
            for at, node in enumerate(nodes)
            for value in node.outputs
            if value in last_read
        ]
        self._cuts = Cuts(saved_bytes(nodes, backend), tensors, offloaded)
        self.total, self.least = self._cuts.total, self._cuts.least_limit()

    def segments(self, limit: float) -> list[list[Node]]:
        """With as little recomputed as keeps the activations within `limit`, or else as near to it as can be."""
        middle = (len(self._nodes) // 2,) * (len(self._nodes) > 1)
        cuts = self._cuts.within(max(limit, self.least)) or middle
        return [list(self._nodes[start:stop]) for start, stop in zip((0, *cuts), (*cuts, len(self._nodes)))]

    def stages(self, limit: float) -> list[Stage]:
        *recomputed, tail = self.segments(limit)
        return [*map(Checkpoint, recomputed), Whole(tail)]


def segments_of(nodes: Sequence[Node], outputs: Sequence[Value], backend: Backend) -> list[list[Node]]:
    """Those that take the least memory."""
    return Checkpoints(nodes, outputs, backend).segments(0)
