"""Follows the batch's rows through a graph, and so gives each node its Split, or none.

The axis is a choice and not a fact: any cut is valid where the rules hold, so a bad guess only saves less.
"""

from __future__ import annotations

import collections
import functools
from typing import Dict, Hashable, Iterable, Iterator, Mapping, NamedTuple

from ..graph import traits
from ..graph.graph import INFERRED, Graph
from ..graph.nodes import Node, Value
from ..graph.operators import record_of
from ..graph.rows import Rows, Split
from .cuts import split_for_output, split_from_input
from .stretches import stretches_of

Splits = Dict[Node, Split]

_LARGE = 1 << 20  # bytes; an array that has lost the batch's rows is cut along another axis from this size
_MOST_FRAMES = 8  # neighbouring rows that the net may take as one sample, as it does a video's frames
_LIKELY_AXES = 3
_LONG_ENOUGH = 256  # rows
_SMALLEST_SHARE = 1 / 256  # of the largest array, for one that is cut within a sample
_MOST_WEIGHED = 8  # entries of one kind


class Assignment(NamedTuple):
    splits: Splits
    batches: Mapping[int, int]  # the rows of each call of a net


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(value.nbytes for node in nodes for value in (*node.inputs, *node.outputs))


def _kind_of(node: Node) -> Hashable:
    return node.op.name, *(value.name for value in node.inputs)


def _joins(node: Node, splits: Mapping[Node, Split]) -> bool:
    """Whether each part reads all of something that is made in parts, as queries do the keys when time is cut."""
    whole = (value.node for value, rows in zip(node.inputs, splits[node].inputs) if rows is None)
    return any(source in splits and splits[source].outputs for source in whole if source)


def _is_minor(node: Node, position: int) -> bool:
    """Whether another input should decide on the cut: tokens are both the rows and the columns of attention."""
    if record_of(node.op).products:
        return position > 0
    return node.inputs[position].nbytes < max(value.nbytes for value in node.inputs)


def _saving(splits: Splits) -> int:
    """What the axis is worth. Beyond some length all are alike, and the outermost is cheapest to copy."""
    total = 0
    for node, split in splits.items():
        total += int(_bytes([node]) * (1 - 1 / min(split.count, _LONG_ENOUGH)) / (1 + split.is_coupled))
        for value, rows in zip(node.inputs, split.inputs):  # what is made in one way and read in another is stored
            if (
                rows
                and value.node
                and value.node in splits
                and splits[value.node].made(value.node.outputs.index(value)) != rows
            ):
                total -= value.nbytes
    return total


class _Search:
    def __init__(self, graph: Graph, in_regions: bool = False) -> None:
        self._graph, self._in_regions = graph, in_regions
        self._uncut = {value for value, entry in graph.entries.items() if entry.axis is None}
        self.splits: Splits = {}
        self._taken: dict[Hashable, list[Rows]] = collections.defaultdict(list)  # the readings of each kind of entry
        # Floods from different starts put the same questions to the rules.
        self._from_input = functools.lru_cache(maxsize=None)(functools.partial(split_from_input, in_regions=in_regions))
        self._for_output = functools.lru_cache(maxsize=None)(functools.partial(split_for_output, in_regions=in_regions))

    def flood(self, start: Value, rows: Rows, taken: Mapping[Node, Split]) -> Splits:
        """The nodes that follow when `start` is cut so: onward, and back into whatever else they must have cut."""
        found: Splits = {}
        waiting, seen = collections.deque([(start, rows)]), {(start, rows)}
        put_off: collections.deque[tuple[Node, int, Rows]] = collections.deque()

        def is_free(node: Node) -> bool:
            return not (node in found or node in taken or node.columns or node.origin in self._graph.done)

        def take(node: Node, split: Split | None) -> None:
            if split is None or any(cut and value in self._uncut for value, cut in zip(node.inputs, split.inputs)):
                return
            if self._in_regions and (split.count == 1 or node in self._graph.unrepeatable):
                return
            found[node] = split
            for value, cut in (*zip(node.outputs, split.outputs), *zip(node.inputs, split.inputs)):
                if cut is not None and (value, cut) not in seen:
                    seen.add((value, cut))
                    waiting.append((value, cut))

        while waiting or put_off:
            if not waiting:
                reader, position, rows = put_off.popleft()
                take(reader, self._from_input(reader, position, rows) if is_free(reader) else None)
                continue
            value, rows = waiting.popleft()
            for reader, position in self._graph.readers.get(value, ()):
                if self._in_regions and _is_minor(reader, position):
                    put_off.append((reader, position, rows))
                elif is_free(reader):
                    take(reader, self._from_input(reader, position, rows))
            if value.node is not None and is_free(value.node):
                take(value.node, self._for_output(value.node, value.node.outputs.index(value), rows))
        return found

    def widest(self, value: Value, options: Iterable[Rows], taken: Mapping[Node, Split]) -> Splits:
        return max((self.flood(value, rows, taken) for rows in options), key=_bytes, default={})

    def follow(self, entry: Value, rows: Rows) -> tuple[Splits, set[Node]]:
        """As `flood`, and on past the nodes that run whole. Also gives all after the entry that are not cut."""
        found = self.flood(entry, rows, self.splits)
        taken, carrying, blocked = collections.ChainMap(found, self.splits), {entry}, set()
        after = {entry}
        for node in self._graph.nodes:
            if not after.isdisjoint(node.inputs):
                after.update(node.outputs)
                blocked.update([node] * (not node.columns and (node not in taken or _joins(node, taken))))
            if node in found:
                carrying.update(node.outputs if found[node].outputs else ())
            elif node.columns:
                carrying.update(node.outputs if not carrying.isdisjoint(node.inputs) else ())
            elif node not in self.splits and not carrying.isdisjoint(node.inputs):
                for value in node.outputs:
                    axes = [axis for axis, size in enumerate(value.shape) if size % rows.count == 0]
                    axes.sort(key=lambda axis: value.shape[axis] != rows.count)
                    found.update(self.widest(value, (Rows(axis, 1, rows.count) for axis in axes[:2]), taken))
                    carrying.update([value] if axes else ())
        return found, blocked

    def _readings(self, entry: Value) -> Iterator[Rows]:
        given = self._graph.entries[entry].axis
        for axis in range(min(_LIKELY_AXES, len(entry.shape))) if given == INFERRED else [given or 0]:
            yield Rows(axis, 1, entry.shape[axis])
        if given == INFERRED and len(entry.shape) >= 4:
            size = entry.shape[0]
            yield from (Rows(0, 1, size // n) for n in range(2, min(_MOST_FRAMES, size // 2) + 1) if size % n == 0)

    def read_as_batch(self, entry: Value) -> int:
        """Takes the likeliest reading of its rows, unless another leaves far less whole. Returns their number."""
        for reader, position in self._graph.readers.get(entry, ()):
            if reader in self.splits and (rows := self.splits[reader].inputs[position]):
                return rows.count
        first_layers = {reader for reader, _ in self._graph.readers.get(entry, ())}
        # Weighing a reading walks the whole graph, which a net that is called in a long loop cannot afford each time.
        kind = entry.spec, self._graph.entries[entry].axis, frozenset(map(_kind_of, first_layers))
        if len(earlier := self._taken[kind]) >= _MOST_WEIGHED:
            self.splits.update(self.flood(entry, earlier[-1], self.splits) if earlier[-1].count > 1 else {})
            return earlier[-1].count
        best: tuple[Splits, set[Node], Rows] | None = None
        for rows in self._readings(entry):
            found, blocked = self.follow(entry, rows)
            # Past a node that runs whole, an axis may have the rows' length by chance.
            freed = (best[1] - blocked).intersection(self.flood(entry, rows, self.splits)) if best else ()
            lost = blocked - best[1] if best else set()
            if best is None or (2 * _bytes(lost) < _bytes(freed) and first_layers.isdisjoint(lost)):
                best = found, blocked, rows
            if not any(value.nbytes > value.spec.dtype.itemsize for node in best[1] for value in node.inputs):
                break
        if best is None:
            return 1
        earlier.append(best[2])
        self.splits.update(best[0] if best[2].count > 1 else {})
        return best[2].count

    def cut_anyhow(self, value: Value, more_than: int = 1) -> None:
        options = (Rows(axis, 1, size) for axis, size in enumerate(value.shape) if size > more_than)
        self.splits.update(self.widest(value, options, self.splits))

    def cut_within(self, value: Value) -> bool:
        """False if no further node can be cut with it."""
        options = (Rows(axis, 1, size) for axis, size in enumerate(value.shape) if size > 1)
        found = max((self.flood(value, rows, self.splits) for rows in options), key=_saving, default={})
        self.splits.update(found)
        return bool(found)


def _data_dependent(graph: Graph) -> list[Node]:
    """Those that read more than parameters, and do not run by columns."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if any(value.node in found if value.node else not value.name for value in node.inputs):
            found[node] = None
    return [node for node in found if not node.columns]


def assign_rows(graph: Graph, finer_than: int | None = None) -> Assignment:
    """With `finer_than`, the largest array is first cut along an axis that is longer than that, such as the tokens."""
    search, batches, nodes = _Search(graph), {}, _data_dependent(graph)
    if finer_than is not None and nodes:
        search.cut_anyhow(max((value for node in nodes for value in node.outputs), key=lambda v: v.nbytes), finer_than)
    for value, entry in graph.entries.items():
        if entry.axis is not None and (nets := [net for net in entry.nets if net not in batches]):
            batches.update(dict.fromkeys(nets, search.read_as_batch(value)))
    for node in nodes:
        for value in (*node.outputs, *node.inputs):
            if node not in search.splits and value.nbytes >= _LARGE and not value.name:
                search.cut_anyhow(value)
    return Assignment(search.splits, batches)


def assign_regions(graph: Graph) -> Splits:
    """Cuts within a sample, along whichever axes save most, from the largest array down."""
    search, nodes = _Search(graph, in_regions=True), _data_dependent(graph)
    values = dict.fromkeys(value for node in nodes for value in (*node.outputs, *node.inputs) if not value.name)
    largest = max((value.nbytes for value in values), default=0)
    for value in sorted(values, key=lambda value: -value.nbytes):
        near = [value.node, *(reader for reader, _ in graph.readers.get(value, ()))]
        is_worth_it = value.nbytes >= _SMALLEST_SHARE * largest
        while is_worth_it and not all(node in search.splits for node in near if node):
            is_worth_it = search.cut_within(value)  # each of them may need an axis of its own
    return search.splits


def assign_across(graph: Graph, edges: Mapping[Value, Rows]) -> Splits:
    """A second axis for the graph of one part, by which all of it runs as one stage. Empty if there is none.

    `edges` are its inputs and outputs with their first cut. Masks and states are kept by one axis alone.
    """
    search, options = _Search(graph, in_regions=True), []
    largest = max(edges, key=lambda value: value.nbytes, default=None)
    if largest is None or graph.dropouts:
        return {}
    for axis, size in enumerate(largest.shape):
        splits = search.flood(largest, Rows(axis, 1, size), {}) if size > 1 else {}
        if len(splits) == len(graph.nodes) and len(stretches_of(graph, splits)) == 1:
            options += [splits] * all(_is_across(node, split, edges) for node, split in splits.items())
    return max(options, key=_saving, default={})


def _is_across(node: Node, split: Split, edges: Mapping[Value, Rows]) -> bool:
    if split.is_coupled or traits.is_live_batchnorm(node.op, node.training) or record_of(node.op).reserve:
        return False
    cuts = (*zip(node.inputs, split.inputs), *((value, split.made(at)) for at, value in enumerate(node.outputs)))
    return all(rows and rows.axis != edges[value].axis for value, rows in cuts if value in edges)
