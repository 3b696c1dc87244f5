"""Cuts a stretch of operators into segments, each of which is kept, recomputed or offloaded."""

from __future__ import annotations

import collections
from typing import AbstractSet, Iterator, Sequence

from ..graph.graph import device_of
from ..graph.memory import Backend, saved_by_maker
from ..graph.nodes import Node, Value
from . import timing
from .cuts import Crossing, Fate, Layout, Prices, layouts

_AS_LEAN = 1.02
_EXPOSED = {False: 1.0, True: 0.75}  # of a transfer's time, by whether a card works meanwhile


def layouts_of(
    nodes: Sequence[Node], outputs: AbstractSet[Value], backend: Backend, may_offload: bool = False
) -> list[Layout]:
    """Those that recompute something, from the leanest to the fastest. There is always one."""
    reads: dict[Value, list[int]] = collections.defaultdict(list)
    for at, inputs in enumerate((*(node.inputs for node in nodes), outputs)):
        for value in set(inputs):
            reads[value].append(at)
    saved, values = saved_by_maker(nodes, backend)
    tensors = [
        Crossing(at, reads[value], backend.allocated(value.nbytes), value in values)
        for at, node in enumerate(nodes)
        for value in node.outputs
        if value in reads
    ]
    transfer = 2 * _EXPOSED[backend.gpu] / timing.speeds_of(device_of(nodes[-1])).transfers if may_offload else None
    prices = Prices([timing.seconds(node)[0] for node in nodes], 2 * timing.HOST_STEP, transfer)
    found = [
        each for each in layouts(saved, tensors, prices, backend.can_gate) if any(fate for _, fate in each.segments)
    ]
    if not found:  # no cut saves anything
        halves = (len(nodes) // 2, Fate.RECOMPUTED), (len(nodes), Fate.KEPT)
        return [Layout(sum(saved), 0.0, halves[len(nodes) == 1 :])]
    return found[sum(each.need <= _AS_LEAN * found[0].need for each in found) - 1 :]


def segments_in(nodes: Sequence[Node], layout: Layout) -> Iterator[tuple[Sequence[Node], Fate]]:
    """The last takes all that is left, since a part may have a few more nodes than its stage."""
    start = 0
    for at, (stop, fate) in enumerate(layout.segments, 1):
        yield nodes[start : stop if at < len(layout.segments) else None], fate
        start = stop


def segments_of(nodes: Sequence[Node], outputs: Sequence[Value], backend: Backend) -> list[Sequence[Node]]:
    """Those that take the least memory."""
    return [segment for segment, _ in segments_in(nodes, layouts_of(nodes, set(outputs), backend)[0])]
