"""A program: the stages of a graph, and the order in which each goes forward and backward."""

from __future__ import annotations

import collections
import copy
import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import (
    TYPE_CHECKING,
    AbstractSet,
    Any,
    Callable,
    Hashable,
    Iterator,
    Mapping,
    NamedTuple,
    Protocol,
    Sequence,
    TypeVar,
)

from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.memory import Backend
from ..graph.nodes import Node, Value, inputs_of

if TYPE_CHECKING:
    from .strategies import Part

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
    fetches_ahead: Sequence[Value] = ()  # offloaded values that the next step reads whole
    is_first: bool = False  # no earlier step has run these nodes
    is_last: bool = True  # no later one will

    @property
    def reads(self) -> Sequence[Value]:
        reads = () if self.action is Action.BACKWARD else self.stage.reads
        return [each for each in reads if each not in self.zeros] if self.zeros else reads

    @property
    def differentiates(self) -> bool:
        return self.action in (Action.BACKWARD, Action.REPLAY)

    def on(self, device: str, stage: Stage, graph: Graph) -> Step:
        """For the books of one device, given the stage's share. What other devices read gets a gradient from them."""

        def here(values: Sequence[Value]) -> list[Value]:
            return [value for value in values if value.spec.device == device]

        abroad = [node for node in self.stage.nodes if device_of(node) != device] if self.heads else []
        own = set(stage.nodes)
        sent = [value for value in inputs_of(abroad) if value.node in own and value in graph.differentiated]
        names = "makes", "variables", "zeros", "releases", "fetches_ahead"
        lists: dict[str, Any] = {name: here(getattr(self, name)) for name in names}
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
    def order(self) -> list[tuple[Node, list[Value]]]:
        """The nodes that run, each with the values that are not needed after it."""
        needed, found = {*self.makes, *self.heads}, []
        for node in reversed(self.stage.nodes):
            if self.is_first or not needed.isdisjoint(node.outputs):
                found.append((node, list({*node.inputs, *node.outputs} - needed)))
                needed.update(node.inputs)
        return found[::-1]


class Demand(NamedTuple):
    """What a step takes beside the values and gradients that are stored whole."""

    peak: int = 0
    held: int = 0  # until the stage's backward pass
    workspace: int = 0
    caches: Mapping[Hashable, int] = {}
    cost: float = 0.0  # time, in multiplications
    moved: int = 0  # bytes, to and from the host or the disk

    @property
    def cached(self) -> int:
        return sum(self.caches.values())

    @property
    def need(self) -> int:
        return self.peak + self.workspace + self.cached


@dataclass(frozen=True, eq=False)
class Setting:
    """What all stages of a program share."""

    backend: Backend
    offloaded: AbstractSet[Value] = frozenset()
    adding: AbstractSet[Value] = frozenset()  # leaves whose buffers hold something that counts already
    by_hand: AbstractSet[int | None] = frozenset()  # the origins of leaves that MXNet cannot be left to add to
    # The plans that a search tries have most of their stages in common. It empties this when it is over.
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def recall(self, key: Hashable, work_out: Callable[[], _T]) -> _T:
        """The key must hold all that the answer depends on."""
        if (found := self.memo.get(key)) is None:
            found = self.memo[key] = work_out()
        return found


class Machine(Protocol):
    """What stages run on. `execution` has the real one."""

    def forward(self, step: Step) -> Any:
        """Runs the stage's nodes and stores what the step makes. Returns what `backward` needs."""

    def forward_once(self, step: Step) -> Any:
        """The same for a node whose first run is its only one."""

    def backward(self, step: Step, recording: Any) -> None: ...

    def hold(self, stage: Stage, recording: Any) -> None: ...

    def held(self, stage: Stage) -> Any: ...

    def run_part(self, step: Step, part: Part, start: int, next_size: int) -> Iterator[Any]: ...


class Stage(ABC):
    """Some nodes, and one way to run them."""

    holds = False  # whether it keeps what backward needs from its first run, or else runs again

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
    def demand(self, step: Step, graph: Graph, setting: Setting) -> Demand: ...

    def least_demand(self, step: Step, setting: Setting) -> Demand:
        """Never more than `demand`, and known at once."""
        return Demand()

    @abstractmethod
    def blocks(self, step: Step, graph: Graph, setting: Setting) -> collections.Counter[int]:
        """The most arrays of each size that the step has at one time, beside those that are stored whole."""

    @abstractmethod
    def run(self, step: Step, machine: Machine) -> Iterator[Any]:
        """Yields whenever queued work must finish before more is queued: None for all, or what `run_part` gives."""

    @abstractmethod
    def describe(self) -> str: ...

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
    setting: Setting  # with all leaves that it adds to
    demand: Demand
    spilled: int = 0  # the most that is offloaded at one time
    is_layer_by_layer: bool = False
    splits_batchnorm: bool = False

    @property
    def need(self) -> int:
        return self.demand.need

    @property
    def recomputes(self) -> bool:
        return (self.is_layer_by_layer and bool(self.graph.heads)) or any(stage.recomputes for stage in self.stages)
