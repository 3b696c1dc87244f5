"""Lowers a step's segments to pure graphs, and keeps what is needed to call them.

Whatever differs from one run to the next is an input or an output of the graph: Dropout's kept masks go in as bits, and
the statistics of live BatchNorm come out as one vector. The script's numbers are compiled in. One that is seen to
change takes its operator out of the graph, since each new graph costs a card a run of its compiler.
"""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass, field
from typing import AbstractSet, Callable, Hashable, Sequence

import mxnet as mx
import numpy as np

from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Operator, Shape, Spec, Value, inputs_of
from ..graph.operators import record_of
from ..graph.operators.own import LOOKUP
from ..graph.rematerialization import TRIFLE
from ..internals import in_place
from ..internals.compiling import CompiledGraph, Port, Source, compiled
from ..planning.program import Configuration, Step
from ..planning.segments import Segment, segments_of
from . import masks, softmax
from .batchnorm import Measured

_UNHELD_SHARE = 1 / 32  # of a step's largest array

Bind = Callable[[Node], Operator]
"""Gives a node's operator with the numbers of this step."""


@dataclass
class Lowered:
    """A segment's graph. After the segment's inputs it takes two for each of `scratch` and each of `masked`."""

    text: str
    bulk: int
    copy: int
    scratch: Sequence[Spec]  # running statistics for BatchNorm to move, in place of the real ones
    masked: Sequence[Node]  # each takes its table and its bits
    measured: Sequence[Measured]  # the BatchNorms whose statistics are the last output

    @property
    def graph(self) -> CompiledGraph:
        return compiled(self.text, self.bulk, self.copy)


@dataclass
class Executable:
    """One step of a plan, ready to be called. A segment without a graph runs its operators one by one."""

    segments: Sequence[tuple[Segment, Lowered | None]]
    inputs: AbstractSet[Value]
    variables: AbstractSet[Value]
    first_read: Sequence[Value]  # inputs of which every operator needs one, unless it has no inputs at all
    starts_by_itself: bool  # operators without inputs take much memory, and no fence can hold those back
    aliased: frozenset[Value]  # inputs whose gradient a compiled graph would hand on, and not write to its buffer
    not_in_place: Sequence[str]

    @functools.cached_property
    def is_compiled(self) -> bool:
        return any(graph for _, graph in self.segments) and all(
            graph or all(map(traits.runs_as_view, segment.nodes)) for segment, graph in self.segments
        )


@dataclass
class Executables:
    """Those of one plan, each made when it is first needed."""

    _made: dict[Hashable, Executable] = field(default_factory=dict)
    _copies: dict[str, dict[Hashable, int]] = field(default_factory=lambda: collections.defaultdict(dict))
    _numbers: dict[int, Operator] = field(default_factory=dict)  # as they were compiled, by origin
    _varying: set[int] = field(default_factory=set)

    def renew(self, graph: Graph, traced: Callable[[int], Operator]) -> None:
        """Before each run."""
        for origin in graph.numbered:
            op = traced(origin)
            if (known := self._numbers.setdefault(origin, op)) is not op and origin not in self._varying:
                self._numbers[origin] = op
                if known.attrs != op.attrs:
                    self._varying.add(origin)
                    self._made.clear()

    def of(self, step: Step, config: Configuration, masked: frozenset[Node], measures: bool, bind: Bind) -> Executable:
        if (key := (step, config.compiles, masked, measures)) not in self._made:
            segments = segments_of(step, config, self._varying)
            graphs = [self._lowered(each, masked, measures, bind) if each.bulk else None for each in segments]
            in_graphs = [each for each, graph in zip(segments, graphs) if graph and each.is_recorded]
            sizes = [(bool(node.inputs), value.nbytes) for node in step.nodes for value in node.outputs]
            unheld = sum(nbytes for has_inputs, nbytes in sizes if not has_inputs)
            self._made[key] = Executable(
                list(zip(segments, graphs)),
                set(inputs_of(step.nodes)) - {node.inputs[1] for node in step.nodes if node.op.name == LOOKUP},
                set(step.variables),
                _first_read(step.nodes),
                unheld > max(TRIFLE, _UNHELD_SHARE * max((nbytes for _, nbytes in sizes), default=0)),
                frozenset(value for each in in_graphs for value in _aliased(each) if value in step.variables),
                list({node.op.name for each in in_graphs for node in each.nodes if _is_wrong_in_place(node)}),
            )
        return self._made[key]

    def _lowered(self, segment: Segment, masked: AbstractSet[Node], measures: bool, bind: Bind) -> Lowered | None:
        if not in_place.can_forbid() and any(map(_is_wrong_in_place, segment.nodes)):
            return None
        arriving = [each for each in _aliased(segment).values() if each in segment.outputs]
        if len(set(arriving)) < len(arriving):  # MXNet cannot infer the storage of a copy of a gradient that arrives
            return None
        lowered = lower(segment, masked, measures, bind)
        copies = self._copies[lowered.text]
        lowered.copy = copies.setdefault((segment.is_recorded, *(each.spec for each in segment.inputs)), len(copies))
        try:
            return lowered if lowered.graph else None
        except mx.MXNetError:  # it differentiates each graph that it compiles, and some operators have no gradient
            return None


def _is_wrong_in_place(node: Node) -> bool:
    return record_of(node.op).is_wrong_in_place(node.op)


def _first_read(nodes: Sequence[Node]) -> list[Value]:
    found: dict[Value, None] = {}
    following: set[Node | None] = set()
    inside = set(nodes)
    for node in nodes:
        given = [value for value in node.inputs[: 1 if node.op.name == LOOKUP else None] if value.node not in inside]
        if given and not any(value.node in following or value in found for value in node.inputs):
            found[min(given, key=lambda value: bool(value.name))] = None
        if given or any(value.node in following for value in node.inputs):
            following.add(node)
    return list(found)


def _aliased(segment: Segment) -> dict[Value, Value]:
    """Inputs whose gradient is that of a sum, with that sum.

    MXNet gives such an input the very array if that is one which has arrived. Otherwise it lets other operators read
    the input's buffer, which must then not be added to.
    """
    readers = collections.defaultdict(list)
    for node in segment.nodes:
        for at in traits.flowing_inputs(node):
            readers[node.inputs[at]].append(node)

    def source(value: Value) -> Value:
        """The value whose gradient this one gets unchanged."""
        while len(nodes := readers[value]) == 1:
            if not (record_of(nodes[0].op).hands_gradient_on or traits.runs_as_view(nodes[0])):
                break
            value = nodes[0].outputs[0]
        return value

    sources = {value: source(value) for value in segment.inputs}
    return {value: last for value, last in sources.items() if last is not value and (value.name or not readers[last])}


def _relative(shape: Shape, before: Shape) -> Shape:
    """In Reshape's codes, so that one graph serves batches of other lengths too."""
    codes = [0 if at < len(before) and size == before[at] else size for at, size in enumerate(shape)]
    first = next((at for at, code in enumerate(codes) if code > 1), None)
    return tuple(-1 if at == first else code for at, code in enumerate(codes))


def lower(segment: Segment, masked: AbstractSet[Node], measures: bool, bind: Bind) -> Lowered:
    source, outputs = Source(), set(segment.outputs)
    ports = {value: source.input() for value in segment.inputs}
    live = [node for node in segment.nodes if traits.is_live_batchnorm(node.op, node.training)]
    scratch = {spec: (source.input(), source.input()) for spec in dict.fromkeys(each.inputs[3].spec for each in live)}
    bits = {node: (source.input(), source.input()) for node in segment.nodes if node in masked}
    statistics: dict[Node, Port] = dict.fromkeys(live, Port(0))
    inside = set(segment.nodes)
    for node in segment.nodes:
        op, inputs, result = bind(node), [ports[value] for value in node.inputs], node.outputs[0]
        if traits.runs_as_view(node) and op.name not in ("BlockGrad", "slice"):
            is_idle = result.shape == node.inputs[0].shape and node.inputs[0].node in inside and result not in outputs
            shape = _relative(result.shape, node.inputs[0].shape)
            ports[result] = inputs[0] if is_idle else source("Reshape", inputs[0], shape=shape)
            continue
        if node in bits:
            made = masks.applied(source, op, result.shape, inputs[0], *bits[node])
        elif op.name in softmax.EXPANDED:
            made = softmax.expanded(source, node, inputs)
        elif node in statistics:
            own = [*inputs[:3], *scratch[node.inputs[3].spec]]
            made = statistics[node] = source.add(op.with_attrs(output_mean_var=True), own)
        else:
            made = source.add(op, inputs)
        ports.update({value: made._replace(output=at) for at, value in enumerate(node.outputs)})
    heads, measured = [ports[value] for value in segment.outputs], live * measures
    if measured:
        widest = np.result_type(*{node.inputs[3].spec.dtype for node in live})
        pieces = [(statistics[node]._replace(output=at), node.inputs[3].spec.dtype) for node in live for at in (1, 2)]
        alike = [port if dtype == widest else source("Cast", port, dtype=widest.name) for port, dtype in pieces]
        heads.append(source("Concat", *alike, dim=0))
    return Lowered(source.text(heads), segment.bulk, 0, list(scratch), list(bits), list(map(Measured.of, measured)))
