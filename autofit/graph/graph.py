"""The work that is asked for at one time: some values, some gradients, or both."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import AbstractSet, Callable, Mapping, NamedTuple, Sequence

from . import traits
from .nodes import Node, Value, ancestors
from .operators import record_of

INFERRED = -1


class Entry(NamedTuple):
    """An array that the script gave to a block."""

    nets: tuple[int, ...]  # the calls that it went into
    axis: int | None = INFERRED  # of its rows; None if it must not be cut


Rewrite = Callable[[Node, Sequence[Value]], "Sequence[Node] | None"]
"""Given a node and its new inputs, the nodes to put in its place, whose last outputs are its own; None keeps it."""


@dataclass(eq=False)
class Graph:
    nodes: Sequence[Node]  # each after those that it reads
    targets: Sequence[Value] = ()  # to be computed and kept
    heads: Sequence[Value] = ()  # where backward starts
    extras: Sequence[Value] = ()  # kept too, as they come by
    entries: Mapping[Value, Entry] = field(default_factory=dict)
    direct: AbstractSet[Value] = frozenset()  # leaves whose gradient goes straight into a buffer that exists
    streamed: AbstractSet[Value] = frozenset()  # targets that may go to the host in parts
    # The rest name nodes by their origin, which a rewrite leaves alone.
    effects: AbstractSet[int] = frozenset()  # they must run, for their running statistics
    done: AbstractSet[int] = frozenset()  # they have run already, and only their backward pass is left
    lasting: AbstractSet[int] = frozenset()  # they may have to run again later, with the same random numbers
    away: AbstractSet[Value] = (
        frozenset()
    )  # leaves that reside on the host, as does the gradient of any that is not direct

    @cached_property
    def readers(self) -> Mapping[Value, Sequence[tuple[Node, int]]]:
        found = collections.defaultdict(list)
        for node in self.nodes:
            for position, value in enumerate(node.inputs):
                found[value].append((node, position))
        return found

    @cached_property
    def flowing(self) -> Mapping[Node, Sequence[Value]]:
        """The nodes at which a gradient arrives, each with the inputs that it hands one on to."""
        arrived, found = {head for head in self.heads if head.requires_grad}, {}
        for node in reversed(self.nodes):
            if not arrived.isdisjoint(node.outputs):
                found[node] = [node.inputs[at] for at in traits.flowing_inputs(node)]
                arrived.update(found[node])
        return found

    @cached_property
    def differentiated(self) -> set[Value]:
        """The values at which a gradient arrives."""
        return {head for head in self.heads if head.requires_grad}.union(*self.flowing.values())

    @cached_property
    def dropouts(self) -> list[Node]:
        return [node for node in self.nodes if traits.drops_out(node.op, node.training)]

    @cached_property
    def numbered(self) -> list[int]:
        """The origins of the nodes that leave a number open."""
        return list({node.origin for node in self.nodes if node.op.is_open})

    @cached_property
    def may_have_blocked_layouts(self) -> bool:
        """Under MKLDNN, if its leaves are plain."""
        return bool(self.done) or any(record_of(node.op).is_tuned for node in self.nodes)

    @cached_property
    def unrepeatable(self) -> set[Node]:
        return set(filter(self.runs_once, self.nodes))

    @cached_property
    def fetched_weights(self) -> set[Value]:
        """The leaves that are away, and what is made from parameters alone if one of them is."""
        found = set(self.away)
        of_parameters: set[Value] = set()
        for node in self.nodes if found else ():
            if node.inputs and node not in self.unrepeatable and all(v.name or v in of_parameters for v in node.inputs):
                of_parameters.update(node.outputs)
                found.update(() if found.isdisjoint(node.inputs) else node.outputs)
        return found

    @cached_property
    def busy_devices(self) -> list[str]:
        """Those whose memory is planned for: the host is not, beside a card."""
        devices = sorted({device_of(node) for node in self.nodes})
        return [device for device in devices if device.startswith("gpu")] or devices

    def residing(self, away: AbstractSet[Value]) -> Graph:
        """With those leaves on the host too, and their dense gradients."""
        direct = frozenset(value for value in self.direct if value not in away or value.has_sparse_gradient)
        return replace(self, away=frozenset(away).union(self.away), direct=direct) if away else self

    def runs_once(self, node: Node) -> bool:
        """Whether a second run would give something else. Dropout's masks can be kept, so it is not among these."""
        return node.origin in self.done or not traits.is_replayable(node.op, node.training)

    def rewritten(self, rewrite: Rewrite) -> Graph:
        """A copy with some nodes replaced, and without those that nothing needs any more."""
        new: dict[Value, Value] = {}
        nodes: dict[Node, None] = {}
        for node in self.nodes:
            inputs = [new.get(value, value) for value in node.inputs]
            made = rewrite(node, inputs) or [node.on(inputs)]
            nodes.update(dict.fromkeys(made))
            new.update(zip(node.outputs[::-1], (value for each in made[::-1] for value in each.outputs[::-1])))
        targets, heads, extras, streamed = (
            [new.get(value, value) for value in group]
            for group in (self.targets, self.heads, self.extras, self.streamed)
        )
        effects = [node.outputs[0] for node in nodes if node.origin in self.effects]
        return replace(
            self,
            nodes=_deepest_first(list(nodes), [*heads, *targets, *extras, *effects]),
            targets=targets,
            heads=heads,
            extras=extras,
            streamed=set(streamed),
            entries={new.get(value, value): entry for value, entry in self.entries.items()},
        )

    def on_devices(self, devices: AbstractSet[str]) -> Graph:
        def here(values: Sequence[Value]) -> list[Value]:
            return [value for value in values if value.spec.device in devices]

        return replace(
            self,
            nodes=[node for node in self.nodes if device_of(node) in devices],
            targets=here(self.targets),
            heads=here(self.heads),
            extras=here(self.extras),
            entries={value: self.entries[value] for value in here(list(self.entries))},
        )

    def device_groups(self) -> list[frozenset[str]]:
        """The devices, with those that exchange arrays together."""
        groups: dict[str, frozenset[str]] = {}
        for linked in {frozenset(value.spec.device for value in (*node.inputs, *node.outputs)) for node in self.nodes}:
            joined = linked.union(*(groups.get(device, ()) for device in linked))
            groups.update(dict.fromkeys(joined, joined))
        return sorted(set(groups.values()), key=sorted)


def device_of(node: Node) -> str:
    return node.outputs[0].spec.device


def _deepest_first(nodes: Sequence[Node], wanted: Sequence[Value]) -> list[Node]:
    """Each node as late as it can be. In MXNet's order an unrolled cell begins with all time steps' input products."""
    needed = ancestors(wanted)
    depths: dict[Node, int] = {}
    sources = {node: [value.node for value in node.inputs if value.node] for node in nodes if node in needed}
    for node, its_sources in sources.items():
        depths[node] = 1 + max((depths[source] for source in its_sources), default=0)
        its_sources.sort(key=depths.__getitem__)
    ordered: dict[Node, None] = {}
    stack = [value.node for value in reversed(wanted) if value.node]
    while stack:
        if sources[stack[-1]]:
            stack.append(sources[stack[-1]].pop())
        else:
            ordered[stack.pop()] = None
    return list(ordered)
