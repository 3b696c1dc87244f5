"""Memory from shapes alone."""

from __future__ import annotations

import collections
import functools
import re
from typing import Iterable, Mapping, Sequence

from ..graph.memory import Backend, footprint, saved_bytes
from ..graph.nodes import Node, Value, inputs_of
from ..planning.checkpoints import segments_of
from .graph import SizedGraph, StepGraph
from .step import Loop
from .usage import Usage


def layer_name(name: str) -> str:
    """What the names of a block's operator and of its parameters have in common."""
    return re.sub(r"(_[lr]\d+)?(_[ih]2h)?_(fwd|weight|bias|gamma|beta|running_mean|running_var|rnn\d+)$", "", name)


def _peak_with_checkpoints(nodes: Sequence[Node], heads: list[Value], kept: list[Value], backend: Backend) -> int:
    """Each segment runs forward, and later forward and backward, beside the values and gradients that cross cuts."""
    segments = segments_of(nodes, [*heads, *kept], backend)
    made_in = {value: at for at, segment in enumerate(segments) for node in segment for value in node.outputs}
    read_in = collections.defaultdict(list)
    for at, segment in enumerate(segments):
        for value in filter(made_in.__contains__, inputs_of(segment)):
            read_in[value].append(at)

    def total(values: Iterable[Value]) -> int:
        return sum(backend.allocated(value.nbytes) for value in set(values))

    peak = 0
    for at, segment in enumerate(segments):
        earlier = [value for value in (*read_in, *kept) if made_in.get(value, at) < at]
        made = [value for value in (*read_in, *heads, *kept) if made_in.get(value) == at]
        peak = max(peak, total(earlier) + footprint(segment, backend, outputs=made, record=False).forward)
        starts = [value for value in made if value.requires_grad and (value in read_in or value in heads)]
        found = footprint(segment, backend, outputs=(), heads=starts)
        checkpoints = [value for value in read_in if read_in[value][0] <= at]
        gradients = [value for value in read_in if value.requires_grad and made_in[value] <= at <= read_in[value][-1]]
        peak = max(peak, total([*checkpoints, *kept]) + total(gradients) + max(found.forward, found.backward))
    return peak


class Simulation:
    def __init__(self, graph: SizedGraph, backend: Backend, loop: Loop) -> None:
        self._graph, self.backend, self.loop = graph, backend, loop
        self.copies = 1 if loop.recompute else backend.workspace_copies  # autofit shares one workspace
        self.usage = functools.lru_cache(maxsize=256)(lambda rows: self._usage(graph.at(rows), loop))

    def step(self, rows: int) -> StepGraph:
        return self._graph.at(rows)

    def as_tried(self, rows: int) -> Usage:
        """A trial runs plain Gluon, and drops the outputs."""
        return self._usage(self._graph.at(rows), self.loop._replace(recompute=False, keep_outputs=False))

    def activations(self, rows: int) -> Mapping[str, int]:
        """By layer: what forward leaves for backward; for inference, all that it makes."""
        nodes = self._graph.at(rows).nodes
        made = (sum(value.nbytes for value in node.outputs) for node in nodes)
        layers: collections.Counter[str] = collections.Counter()
        for node, nbytes in zip(nodes, saved_bytes(nodes, self.backend) if self.loop.training else made):
            layers[layer_name(node.block)] += nbytes
        return layers

    @functools.cached_property
    def frees_late(self) -> bool:
        """On a card, the arrays of imperative layers and of a fused RNN's last step may outlive their use."""
        step = self._graph.at(2)
        weights = {value for value in inputs_of(step.nodes) if value.requires_grad}
        layers = (node for node in step.nodes if weights.intersection(node.inputs))
        is_imperative = not all(node.compiled for node in layers)
        return self.backend.gpu and (is_imperative or any(node.op.name == "RNN" for node in step.nodes))

    def largest_array(self, rows: int) -> int:
        return self._graph.largest_array(rows)

    def _usage(self, step: StepGraph, loop: Loop) -> Usage:
        backend, heads = self.backend, step.losses if loop.training else []
        kept = step.losses + (step.outputs if loop.keep_outputs or not loop.training else [])
        found = footprint(
            step.nodes, backend, outputs=kept, heads=heads, record=loop.training, eager=not loop.recompute
        )
        peak, held = max(found.forward, found.backward), found.held
        if loop.recompute:
            peak, held = _peak_with_checkpoints(step.nodes, heads, kept, backend), 0
        peak += sum(backend.allocated(head.nbytes) for head in heads)  # their gradients
        workspace = found.workspace * self.copies
        peak, held, resident = (workspace + found.cached + each for each in (peak, held, found.static))
        return Usage(peak, held, resident, found.cached, workspace, sum(value.nbytes for value in step.outputs))
