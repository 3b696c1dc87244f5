"""Stages of a graph whose weights do not all fit: each has only so many on the card, or some columns of one table."""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple, Sequence

from ..graph.graph import Graph
from ..graph.nodes import Node, Value, inputs_of
from ..sizes import MIB
from ..splitting.assignment import Splits
from . import timing
from .plan import fixed_sizes
from .program import Stage
from .strategies import Checkpoint

# Beside a stage's weights lie their gradients, those of the stage before, and the weights of the next.
_STAGE_SHARE, _PART_SHARE = 1 / 8, 1 / 2  # of the room
_ENOUGH_FOR_A_STAGE, _ENOUGH_FOR_A_PART = 128 * MIB, 32 * MIB  # more would only delay the first
_GOOD_SHARE = 1 / 3
_LEAST_ROOM, _FINEST = MIB, 128
_COPIES_OF_AWAY, _COPIES_OF_OTHERS = 6, 2


class Portions(NamedTuple):
    """How much of the weights a plan takes at a time."""

    room: int = 1 << 62
    may_recompute: bool = True

    @property
    def most_in_a_stage(self) -> int:
        return min(int(_STAGE_SHARE * self.room), _ENOUGH_FOR_A_STAGE)

    @property
    def least_table(self) -> int:
        return int(_STAGE_SHARE * self.room)

    def for_fetching_ahead(self, graph: Graph) -> int:
        """The room to leave for the next stage's weights, and for the gradients of the last."""
        whole = (value for value in graph.away if any(not reader.columns for reader, _ in graph.readers.get(value, ())))
        return min(self.most_in_a_stage, sum(value.nbytes for value in whole)) * (1 + bool(graph.heads))

    def columns(self, graph: Graph, nodes: Sequence[Node]) -> tuple[int, ...]:
        """The sizes of the parts of a stretch that runs by columns."""
        count, inside = nodes[0].columns.count, set(nodes)
        cut = {
            v for node in nodes for v, rows in zip(node.inputs, node.columns.inputs) if rows and v.node not in inside
        }
        made = [value.nbytes for node in nodes for value in node.outputs[: len(node.columns.outputs)]]
        nbytes = (sum(made) + 2 * max(made, default=0)) * (1.5 if graph.heads else 1)
        nbytes += sum(each.nbytes * (_COPIES_OF_AWAY if each in graph.away else _COPIES_OF_OTHERS) for each in cut)
        fetched = sum(each.nbytes for each in cut if each in graph.away)
        size = int(count * min(1, _PART_SHARE * self.room / nbytes, _ENOUGH_FOR_A_PART / (fetched or 1)))
        return fixed_sizes(count, size if size == count else size // timing.TILE * timing.TILE or max(1, size))

    def _runs(self, graph: Graph, nodes: Sequence[Node], splits: Splits) -> Iterator[list[Node]]:
        """Each ends where the fewest bytes cross, once it has a good share of the weights that it may have."""
        places, changes = {node: at for at, node in enumerate(nodes)}, [0] * (len(nodes) + 2)
        for at, value in ((at, value) for at, node in enumerate(nodes) for value in node.outputs):
            last_read = max((places.get(reader, len(nodes)) for reader, _ in graph.readers.get(value, ())), default=at)
            changes[at + 1] += value.nbytes
            changes[last_read + 1] -= value.nbytes
        crossing, start = list(itertools.accumulate(changes)), 0
        while start < len(nodes):
            weights: set[Value] = set()
            nbytes, ends, stop = 0, [], len(nodes)
            for at, node in enumerate(nodes[start:], start):
                cuts = splits[node].inputs if node in splits else [None] * len(node.inputs)
                own = {v for v, rows in zip(node.inputs, cuts) if v in graph.fetched_weights and not rows} - weights
                more = sum(value.nbytes for value in own if value.node not in nodes[start:at])
                ends += [at] * (nbytes >= _GOOD_SHARE * self.most_in_a_stage > 0)
                if more and nbytes and nbytes + more > self.most_in_a_stage:
                    stop = min(reversed(ends or [at]), key=crossing.__getitem__)
                    break
                weights, nbytes = weights | own, nbytes + more
            yield list(nodes[start:stop])
            start = stop

    def stretches(self, graph: Graph, stretches: Sequence[list[Node]], splits: Splits) -> list[list[Node]]:
        """Those in parts end where their weights grow too many, so all parts pass some layers before the next come.

        What is made from weights alone, such as a cast, is made just before it is first read.
        """
        order = {node: at for at, node in enumerate(graph.nodes)}
        waiting = {v.node for v in graph.fetched_weights if v.node and v.node not in splits and not v.node.columns}
        found: list[list[Node]] = []

        def needed_by(nodes: Sequence[Node]) -> list[Node]:
            sources = list({value.node for value in inputs_of(nodes) if value.node and value.node in waiting})
            waiting.difference_update(sources)
            return sources + needed_by(sources) if sources else []

        # Those that nothing but the script reads stay where they are.
        waiting &= {value.node for value, readers in graph.readers.items() if readers}
        moving = set(waiting)
        for stretch in filter(None, ([node for node in nodes if node not in moving] for nodes in stretches)):
            is_whole = not (stretch[0] in splits or stretch[0].columns or stretch[0] in graph.unrepeatable)
            for nodes in self._runs(graph, stretch, splits) if stretch[0] in splits else [stretch]:
                sources = needed_by(nodes)
                both = [sorted(sources + nodes * is_whole, key=order.__getitem__), nodes * (not is_whole)]
                found += filter(None, both)
        return found

    def stages(self, graph: Graph, stage: Stage) -> list[Stage]:
        """From one that runs whole. A stage that is kept for backward keeps its weights too, so few are."""
        if not graph.away:
            return [stage]
        is_heavy = sum(value.nbytes for value in graph.away if value in graph.readers) > self.most_in_a_stage
        found = [type(stage)(nodes) for nodes in self._runs(graph, stage.nodes, {})]
        if not (is_heavy and graph.heads and self.may_recompute):
            return found
        return [each if graph.fetched_weights.isdisjoint(each.inputs) else Checkpoint(each.nodes) for each in found]


def portions_for(graph: Graph, room: int, may_recompute: bool) -> list[Portions]:
    """Those to try, until one fits. The last is the same for any room."""
    largest = max((value.nbytes for value in graph.readers if value.name or value in graph.away), default=0)
    least = max(_LEAST_ROOM, largest // _FINEST)
    rooms = [each for each in (room, room // 4) if each > 2 * least or each == room >= least]
    return [Portions(each, may_recompute) for each in dict.fromkeys((*rooms, least))]
