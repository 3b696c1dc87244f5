"""A program: the stages of a graph, and the order in which each goes forward and backward."""

from __future__ import annotations

import collections
import copy
import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import (
    AbstractSet,
    Any,
    Callable,
    Hashable,
    Iterable,
    Mapping,
    NamedTuple,
    Sequence,
    TypeVar,
)

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.memory import Backend
from ..graph.nodes import Node, Value, inputs_of
from ..graph.operators.own import MOMENTS

MOST_ELEMENTS = 2**31 - 2  # in one array, for MXNet's wheels
_T = TypeVar("_T")


class Action(enum.Enum):
    FORWARD = "forward"  # nothing is saved
    RECORD = "record"  # forward, and what backward needs is held
    BACKWARD = "backward"  # from what is held
    REPLAY = "replay"  # forward and backward at once


@dataclass(eq=False)
class Step:
    stage: Stage
    action: Action
    makes: Sequence[Value] = ()  # the outputs that are stored now
    heads: Sequence[Value] = ()  # the outputs at which a gradient arrives
    variables: Sequence[Value] = ()  # the inputs that get one
    zeros: Sequence[Value] = ()  # inputs that do not exist yet, and whose values the gradient does not depend on
    releases: list[Value] = field(default_factory=list)
    hands_on: Sequence[Value] = ()  # offloaded values that it leaves on the device for the next step, or fetches for it
    downloads_go_on: bool = False  # during the next step
    lingering: Sequence[Value] = ()  # weights whose gradients from the step before are still on their way to the host
    recorded_by: Step | None = None  # for a backward pass from what is held
    is_first: bool = False  # no earlier step has run these nodes
    is_last: bool = True  # no later one will

    @property
    def reads(self) -> Sequence[Value]:
        reads = () if self.action is Action.BACKWARD else self.stage.reads
        return [each for each in reads if each not in self.zeros] if self.zeros else reads

    @property
    def reads_whole(self) -> Sequence[Value]:
        return [each for each in self.reads if each not in self.stage.cut] if self.stage.cut else self.reads

    @property
    def fetches_ahead(self) -> list[Value]:
        """Those of `hands_on` that take memory beside the step's own."""
        return [value for value in self.hands_on if value not in self.makes and value not in self.reads_whole]

    @property
    def differentiates(self) -> bool:
        return self.action in (Action.BACKWARD, Action.REPLAY)

    def on(self, device: str, stage: Stage, graph: Graph) -> Step:
        """For the memory of one device, given the stage's share. What other devices read gets a gradient from them."""

        def here(values: Sequence[Value]) -> list[Value]:
            return [value for value in values if value.spec.device == device]

        abroad = [node for node in self.stage.nodes if device_of(node) != device] if self.heads else []
        own = set(stage.nodes)
        sent = [value for value in inputs_of(abroad) if value.node in own and value in graph.differentiated]
        names = "makes", "variables", "zeros", "releases", "hands_on", "lingering"
        lists: dict[str, Any] = {name: here(getattr(self, name)) for name in names}
        lists["recorded_by"] = self.recorded_by and self.recorded_by.on(device, stage, graph)
        return replace(self, stage=stage, heads=list(dict.fromkeys((*here(self.heads), *sent))), **lists)

    @cached_property
    def recorded(self) -> set[Node]:
        """The nodes on a way from the variables to the heads."""
        flowing, onward = set(self.variables), []
        for node in self.stage.nodes if flowing else ():
            if any(node.inputs[at] in flowing for at in traits.flowing_inputs(node)):
                flowing.update(node.outputs)
                onward.append(node)
        wanted, found = set(self.heads), set()
        for node in reversed(onward):
            if not wanted.isdisjoint(node.outputs):
                found.add(node)
                wanted.update(node.inputs[at] for at in traits.flowing_inputs(node))
        return found

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that run. A later run leaves out those that were there only for their effects."""
        needed, found = {*self.makes, *self.heads}, []
        for node in reversed(self.stage.nodes):
            if self.is_first or not needed.isdisjoint(node.outputs):
                found.append(node)
                needed.update(node.inputs)
        return found[::-1]

    def lets_go(self, backend: Backend) -> bool:
        """Whether its backward pass starts only once it is all queued, and so frees each gradient when done."""
        return backend.can_gate and self.differentiates and not self.zeros and self._never_waits

    @cached_property
    def _never_waits(self) -> bool:
        return all(traits.can_be_compiled(node) or traits.runs_as_view(node) for node in self.nodes)

    @cached_property
    def dropouts(self) -> list[Node]:
        return [node for node in self.nodes if traits.drops_out(node.op, node.training)]


def is_widened(leaf: Value) -> bool:
    """Whether the terms of its gradient are summed in float32."""
    return leaf.spec.dtype.itemsize == 2 and not leaf.has_sparse_gradient


class Demand(NamedTuple):
    """What a step takes beside the values and gradients that are stored whole."""

    peak: int = 0
    held: int = 0  # until the stage's backward pass
    workspace: int = 0
    caches: Mapping[Hashable, int] = {}
    cost: float = 0.0  # the device's seconds
    host: float = 0.0  # the seconds of the script's thread
    moved: int = 0  # bytes, to and from the host or the disk

    @property
    def cached(self) -> int:
        return sum(self.caches.values())

    @property
    def need(self) -> int:
        return self.peak + self.workspace + self.cached


@dataclass(frozen=True, eq=False)
class Configuration:
    """What all stages of a program share."""

    backend: Backend
    offloaded: AbstractSet[Value] = frozenset()
    adding: AbstractSet[Value] = frozenset()  # leaves whose buffers hold something that counts already
    by_hand: AbstractSet[int | None] = frozenset()  # the origins of leaves that MXNet cannot be left to add to
    compiles: bool = True  # operators that run one by one are slower, and free their arrays sooner
    is_of_a_part: bool = False
    has_blocked_layouts: bool = False  # MKLDNN's, in which it keeps the results of convolutions
    # These two are faster, and take more memory.
    bulk_scale: int = 1  # on the share of a graph's arrays that one task of the engine holds
    sums_at_once: bool = False  # all gradients that are summed by hand have a buffer for the term, and one addition
    # The plans that a search tries have most of their stages in common. It empties this when it is over.
    memo: dict[object, Any] = field(default_factory=dict, repr=False)

    def is_added_in_place(self, leaf: Value) -> bool:
        """Whether MXNet's operators add to its buffer, if it is among `adding`."""
        return leaf.origin not in self.by_hand and not is_widened(leaf)

    def is_behind_a_view(self, leaf: Value) -> bool:
        """Whether its terms are written afresh, and added by a view's backward pass."""
        return leaf.origin in self.by_hand and not self.has_a_term_buffer(leaf)

    def has_a_term_buffer(self, leaf: Value) -> bool:
        is_plain = not (leaf.has_sparse_gradient or is_widened(leaf))
        return self.sums_at_once and is_plain and leaf.origin in self.by_hand and leaf in self.adding

    def beside_buffers(self) -> list[int]:
        """The bytes of each array that a sum keeps beside its parameter's own buffer."""
        widened = (2 * leaf.nbytes for leaf in self.adding if is_widened(leaf))
        return [*widened, *(leaf.nbytes for leaf in self.adding if self.has_a_term_buffer(leaf))]

    @property
    def manner(self) -> Hashable:
        return self.compiles, self.bulk_scale, self.sums_at_once, self.has_blocked_layouts

    def recall(self, key: object, work_out: Callable[[], _T]) -> _T:
        """The key must hold all that the answer depends on."""
        if (found := self.memo.get(key)) is None:
            found = self.memo[key] = work_out()
        return found


class Stage(ABC):
    """Some nodes, and one way to run them."""

    holds = False  # whether it keeps what backward needs from its first run, or else runs again
    cut: AbstractSet[Value] = frozenset()  # the inputs that it reads in parts
    is_a_scan = False
    goes_forward_first = False  # its backward pass starts from what an earlier forward pass has left of each part

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = tuple(nodes)
        self.inputs = inputs_of(nodes)
        self.outputs = [value for node in nodes for value in node.outputs]
        self.reads: Sequence[Value] = self.inputs

    def on(self, device: str) -> Stage:
        """As far as it takes that device's memory."""
        stage = copy.copy(self)
        Stage.__init__(stage, [node for node in self.nodes if device_of(node) == device])
        stage.reads = stage.reads if self.reads else ()
        return stage

    @abstractmethod
    def demand(self, step: Step, graph: Graph, config: Configuration) -> Demand: ...

    def least_demand(self, step: Step, graph: Graph, config: Configuration) -> Demand:
        """Never more than `demand`, and known at once."""
        return Demand()

    @abstractmethod
    def blocks(self, step: Step, graph: Graph, config: Configuration) -> collections.Counter[int]:
        """The most arrays of each size that the step has at one time, beside those that are stored whole."""

    @abstractmethod
    def describe(self) -> str: ...

    def axes(self) -> Iterable[tuple[Value, int]]:
        """The outputs that it makes in parts, each with the axis of those."""
        return ()

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """Of its parts, if it has any."""
        return None

    @property
    def recomputes(self) -> bool:
        return False


@dataclass(eq=False)
class Program:
    graph: Graph
    stages: Sequence[Stage]
    steps: Sequence[Step]
    config: Configuration  # with all leaves that it adds to
    demand: Demand
    spilled: int = 0  # the most that is offloaded at one time
    fetching: AbstractSet[int] = frozenset()  # the steps during which a card fetches what the next one reads

    @cached_property
    def is_layer_by_layer(self) -> bool:
        return any(node.op.name == MOMENTS for node in self.graph.nodes)

    @cached_property
    def splits_batchnorm(self) -> bool:
        cut = (node for stage in self.stages if stage.sizes for node in stage.nodes)
        return any(traits.is_live_batchnorm(node.op, node.training) for node in cut)

    @property
    def need(self) -> int:
        return self.demand.need

    @cached_property
    def parted(self) -> set[Node]:
        return {node for stage in self.stages if stage.sizes for node in stage.nodes}

    @cached_property
    def orders(self) -> dict[Value, int]:
        """The axis by which each offloaded value is made, unless some stage needs it whole."""
        found = {value: axis for stage in self.stages for value, axis in stage.axes() if value in self.config.offloaded}
        whole = {value for stage in self.stages if not stage.sizes for value in stage.inputs}
        return {value: axis for value, axis in found.items() if value not in whole}

    @property
    def recomputes(self) -> bool:
        return (self.is_layer_by_layer and bool(self.graph.heads)) or any(stage.recomputes for stage in self.stages)
