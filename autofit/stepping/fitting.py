"""One net that is fitted: its options, and its latest plan."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Mapping, Protocol, Sequence

from mxnet.gluon import Block, Trainer

from ..internals import blocks
from ..options import Options
from ..planning.plan import Plan
from ..profile import PeakGauge

_serials = itertools.count(1)


class Member(Protocol):
    """A Trainer, or a call of `autofit.recompute`."""

    options: Mapping[str, Any]
    trainer: Trainer | None

    def close(self) -> None: ...


class Fitting:
    """Shared by all Trainers on the net."""

    def __init__(self, net: Block) -> None:
        self.net, self.options = net, Options()
        self.serial = next(_serials)  # unlike an id, never another fitting's
        self._note_blocks()
        self.plan: Plan | None = None
        self.cause: str | None = None  # of a change of plan since the last step
        self.gauge: PeakGauge | None = None
        self.training_calls = 0
        self._members: list[weakref.ref[Member]] = []

    def _note_blocks(self) -> None:
        self.blocks = blocks.walk(self.net)
        self.kinds = " ".join(type(block).__name__ for block in self.blocks)

    @property
    def members(self) -> list[Member]:
        return [member for reference in self._members if (member := reference()) is not None]

    @property
    def trainers(self) -> list[Trainer]:
        return [member.trainer for member in self.members if member.trainer is not None]

    def note_training_call(self, is_of_the_net: bool) -> None:
        """A child's call is fitted too, but the options that count the net's rows say nothing of a child's."""
        self.training_calls += is_of_the_net or (self.options.micro_batch is None and self.options.batch_axis is None)

    def set_members(self, members: Sequence[Member], defaults: Mapping[str, Any]) -> None:
        """Where members disagree on an option, the latest decides."""
        self._members = [weakref.ref(member) for member in members]
        given = {name: value for member in members for name, value in member.options.items()}
        self.options = Options(**{**defaults, **given}, splits=bool(self.trainers))
        self._note_blocks()
        if self.gauge is not None and not (members and self.options.measure_peaks):
            self.gauge.close()
            self.gauge = None
