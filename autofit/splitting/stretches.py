"""Groups a graph's nodes into stretches: of nodes that pass parts to each other, or of nodes that run whole.

What crosses from one stretch to another is held whole. Each node goes as late as it can, so that a side branch, such as
a count of valid labels, is finished before the stretch that reads it begins.
"""

from __future__ import annotations

import collections
from typing import Mapping

from ..graph.graph import Graph
from ..graph.nodes import Node, ancestors
from ..graph.rows import Split


def stretches_of(graph: Graph, splits: Mapping[Node, Split]) -> list[list[Node]]:
    """In an order in which they can run. A node that runs whole and only once is a stretch of its own."""
    splits = {**splits, **{node: node.columns for node in graph.nodes if node.columns}}
    alone = {node for node in graph.unrepeatable if node not in splits}

    def flows(source: Node, reader: Node, position: int) -> bool:
        if source not in splits or reader not in splits:
            return not (source in splits or reader in splits or source in alone or reader in alone)
        rows = splits[source].made(source.outputs.index(reader.inputs[position]))
        is_alike = bool(source.columns) == bool(reader.columns)
        return is_alike and rows is not None and rows == splits[reader].inputs[position]

    links = [
        (value.node, node, flows(value.node, node, position))
        for node in graph.nodes
        for position, value in enumerate(node.inputs)
        if value.node is not None
    ]
    levels = _levels(graph, links)
    leaders = {node: node for node in graph.nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for source, reader, is_flow in links:
        if is_flow and levels[source] == levels[reader]:
            leaders[leader(source)] = leader(reader)
    groups: dict[tuple[int, Node | None], list[Node]] = {}
    for node in graph.nodes:
        groups.setdefault((levels[node], leader(node) if node in splits or node in alone else None), []).append(node)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _levels(graph: Graph, links: list[tuple[Node, Node, bool]]) -> dict[Node, int]:
    """What only the extras need comes as early as it can, so that it never pulls the main work apart."""
    sources, readers = collections.defaultdict(list), collections.defaultdict(list)
    for source, reader, is_flow in links:
        sources[reader].append((source, not is_flow))
        readers[source].append((reader, not is_flow))
    levels: dict[Node, int] = {}

    latest: dict[Node, int] = {}

    def place_late(nodes: list[Node]) -> None:
        for node in reversed(nodes):
            levels[node] = min((levels[each] - gap for each, gap in readers[node] if each in levels), default=0)
            levels[node] = min(levels[node], latest.get(node, 0)) if latest else levels[node]

    main = ancestors(graph.heads or graph.targets)
    place_late(ordered := [node for node in graph.nodes if node in main])
    # What passes between operators by columns is too large to store, so they stay together.
    tied = [(source, reader) for source, reader, is_flow in links if is_flow and reader.columns and reader in main]
    while apart := {reader: levels[source] for source, reader in tied if levels[source] < levels[reader]}:
        latest.update(apart)
        place_late(ordered)
    for node in graph.nodes:
        if node not in main and (after := [levels[each] + gap for each, gap in sources[node] if each in levels]):
            levels[node] = max(after)
    place_late([node for node in graph.nodes if node not in levels])
    return levels
