"""The record of a decision to run a step on some devices, eagerly or by a plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, NamedTuple, Sequence

from ..devices.accounts import Need
from ..execution.lowering import Executables
from ..execution.workspaces import Limits
from ..history.store import Store
from ..planning.plan import Plan
from ..planning.program import Program
from .budget import Budget


class History:
    """What earlier processes with these nets, this device and this limit have left for this one."""

    def __init__(self, store: Store, is_training: bool) -> None:
        self.store, self.is_training, self.proven = store, is_training, 0
        self.fatal, self.workspaces = store.bound(), store.load().workspaces


@dataclass(eq=False)
class CompiledPlan:
    """A validated program, which serves every step that has its graph and about its room."""

    program: Program
    room: int
    circumstances: object
    plans: Mapping[int, Plan]  # by the invocation's number
    warnings: dict[str, Callable[[], str]]  # yet to be given; one takes a search, and the plan may never run
    is_fixed: bool
    limits: Limits
    plain_seconds: float  # of plain Gluon's step
    executables: Executables = field(default_factory=Executables)
    has_run: bool = False
    compiles: bool = True  # until a compiled graph of its has raised an error


class Decision(NamedTuple):
    """What a step needs of one device, or of several that exchange arrays, and the budget that has granted it."""

    devices: Sequence[str]
    need: Need
    budget: Budget  # of the fullest
    history: History
    compiled: CompiledPlan | None = None  # None: it runs eagerly, and the rest is known
    held: int = 0  # after forward
    shares_workspace: bool = False
    is_pooled: bool = False  # a card's pool has the room to keep all of its arrays from step to step

    @property
    def device(self) -> str:
        return self.devices[0]

    @property
    def choice(self) -> CompiledPlan:
        assert self.compiled is not None
        return self.compiled
