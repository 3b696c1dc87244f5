"""Chooses the fastest exact program that fits, by a table of the ways that are worth trying."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import replace
from typing import Callable, Iterator, NamedTuple, Sequence

from ..graph.graph import Graph
from ..splitting.assignment import Assignment, assign_rows
from ..splitting.columns import by_columns, tables_of
from . import costs, pooling, timing
from .drafting import Drafter, is_live
from .program import Program
from .request import Request
from .scheduling import Draft, leanest, rescheduled
from .ways import Ways
from .weights import Portions, portions_for

_NEGLIGIBLE = 0.01  # seconds in each step, for which no further way is tried
_UPGRADES: Sequence[dict[str, int]] = {"sums_at_once": True}, {"bulk_scale": 1}, {"bulk_scale": 3}
_FEW_SAMPLES = 4
_MOST_WHOLE = 1 / 3  # of the room, for a table that comes to the card whole
_SLOW = 2  # times plain Gluon's step, from which a table's columns are tried too
_QUIETER_TRIES = 3
_NOTABLE_REFILLS = 0.08  # of a step
_LEAST_SHRINKING, _MOST_SHRINKING = 0.95, 0.6  # of the room, from one of those tries to the next


class Fact(enum.Flag):
    """What a graph and a request allow."""

    NONE = 0
    SPLITS = enum.auto()  # the planner may cut some operators
    BATCHNORM = enum.auto()  # one that must stay exact is live, and may go layer by layer
    LAYERS = enum.auto()  # and it has the batch's rows
    FIXED_LAYERS = enum.auto()  # and the step trains, so that a fixed size applies to those layers
    RECOMPUTES = enum.auto()
    MUST_RECOMPUTE = enum.auto()
    OFFLOADS = enum.auto()
    FIXED = enum.auto()  # the user has set the size of the parts
    REGIONS = enum.auto()  # the planner may cut within a sample
    FEW_SAMPLES = enum.auto()  # so few that cutting the batch cannot save much


class Way(NamedTuple):
    """It is tried if nothing has fitted so far, or if the best takes more times plain Gluon's step than given here."""

    search: Callable[[Ways], Iterator[Draft]]
    on_a_card: float
    on_a_cpu: float
    needs: Fact = Fact.NONE
    unless: Fact = Fact.NONE
    is_lean: bool = False  # cuDNN gets the least workspace, and each operator is a task of its own
    compiles: bool = True


def _offloading(search: Callable[..., Iterator[Draft]]) -> Callable[[Ways], Iterator[Draft]]:
    return functools.partial(search, is_offloaded=True)


_LAST = math.inf
FIXED_POLICY = (
    Way(Ways.fixed_parts, 1, 1, unless=Fact.FIXED_LAYERS),
    Way(Ways.fixed_layers, 1, 1, Fact.FIXED_LAYERS),
    Way(_offloading(Ways.fixed_layers), _LAST, _LAST, Fact.FIXED_LAYERS | Fact.OFFLOADS),
)
# A CPU offloads to a file, which only a slow plan is worth.
POLICY = (
    Way(Ways.whole, 1, 1, unless=Fact.MUST_RECOMPUTE),
    Way(Ways.parts_after_coupling, 1.03, _LAST, Fact.SPLITS, Fact.MUST_RECOMPUTE),
    Way(Ways.parts, 1.3, 1.3, Fact.SPLITS, Fact.MUST_RECOMPUTE),
    Way(Ways.checkpoints, 1.15, 1.3, Fact.RECOMPUTES),
    Way(Ways.regions, 1.8, 1.8, Fact.REGIONS | Fact.FEW_SAMPLES),
    Way(_offloading(Ways.regions), 3, 4, Fact.REGIONS | Fact.FEW_SAMPLES | Fact.OFFLOADS),
    Way(Ways.checkpoints_then_parts, 1.4, 1.4, Fact.RECOMPUTES | Fact.SPLITS),
    Way(Ways.parts_with_checkpoints, 1.4, 1.4, Fact.RECOMPUTES | Fact.SPLITS, Fact.LAYERS),
    Way(Ways.checkpoints_beside_parts, 1.5, 1.5, Fact.RECOMPUTES | Fact.SPLITS, Fact.LAYERS),
    Way(Ways.finer_parts, 2, 2, Fact.SPLITS, Fact.LAYERS),
    Way(Ways.parts, 2.5, 2.5, Fact.SPLITS, Fact.MUST_RECOMPUTE | Fact.LAYERS, is_lean=True, compiles=False),
    Way(Ways.checkpoints, 2.5, 2.5, Fact.RECOMPUTES, is_lean=True, compiles=False),
    Way(_offloading(Ways.checkpoints), 1.6, 4, Fact.RECOMPUTES | Fact.OFFLOADS),
    Way(_offloading(Ways.checkpoints), 3, _LAST, Fact.RECOMPUTES | Fact.OFFLOADS, is_lean=True),
    Way(_offloading(Ways.checkpoints_then_parts), 3, 4, Fact.RECOMPUTES | Fact.SPLITS | Fact.OFFLOADS),
    Way(_offloading(Ways.parts), 2, 4, Fact.SPLITS | Fact.OFFLOADS, Fact.LAYERS),
    Way(Ways.layers_where_needed, 2.5, 2, Fact.LAYERS | Fact.RECOMPUTES),
    Way(Ways.layers, 3, 2, Fact.LAYERS),
    Way(_offloading(Ways.layers_where_needed), 3, 4, Fact.LAYERS | Fact.RECOMPUTES | Fact.OFFLOADS),
    Way(_offloading(Ways.layers_where_needed), 7, _LAST, Fact.LAYERS | Fact.RECOMPUTES | Fact.OFFLOADS, is_lean=True),
    Way(_offloading(Ways.layers), 8, 8, Fact.LAYERS | Fact.OFFLOADS),
    Way(Ways.finer_layers, _LAST, _LAST, Fact.BATCHNORM),
    Way(_offloading(Ways.finer_layers), _LAST, _LAST, Fact.BATCHNORM | Fact.OFFLOADS),
    Way(Ways.regions, _LAST, _LAST, Fact.REGIONS, Fact.FEW_SAMPLES),
    Way(_offloading(Ways.regions), _LAST, _LAST, Fact.REGIONS | Fact.OFFLOADS, Fact.FEW_SAMPLES),
)


def seconds_of(program: Program, request: Request) -> float:
    """A steady step's, with the refills of a card's pool."""
    return costs.of_program(program) + sum(pooling.driver_calls(program, request.pool_room)) * timing.DRIVER_CALL


def upgraded(program: Program, request: Request) -> Program:
    """Spends the room that a card's program leaves on whatever makes it faster."""
    for upgrade in _UPGRADES if program.config.backend.gpu and program.config.compiles else ():
        is_new = any(getattr(program.config, name) < value for name, value in upgrade.items())
        if is_new and ("sums_at_once" not in upgrade or program.config.by_hand):
            rival = rescheduled(program, **upgrade)
            if rival.need <= request.room and seconds_of(rival, request) < seconds_of(program, request):
                program = rival
    return program


class Planner:
    """One search over one graph."""

    def __init__(self, graph: Graph, rows: Assignment, request: Request) -> None:
        self._graph, self._rows, self._request = graph, rows, request
        self._drafters: list[Drafter] = []
        self._plain = costs.of_plain_gluon(graph, request.config.backend)
        self._seconds: dict[Draft, float] = {}  # of those that fit
        self._too_large: list[Draft] = []

    @property
    def tries(self) -> int:
        return sum(drafter.tries for drafter in self._drafters)

    def choose(self) -> Program:
        """If nothing fits, the leanest."""
        graph, rows, request = self._graph, self._rows, self._request
        ladder = portions_for(graph, request.room, request.recompute is not False)
        has_tables = request.may_split and bool(tables_of(graph, ladder[0].least_table))
        uncut: list[Draft] = []  # that are too large
        by_column: list[Draft] = []
        for portions in ladder if graph.away or has_tables else ladder[:1]:
            tables = tables_of(graph, portions.least_table) if request.may_split else []
            must_be_cut = any(each in graph.away and each.nbytes > _MOST_WHOLE * request.room for each in tables)
            if (graph.away and not must_be_cut) or not (graph.away or uncut):
                uncut = self._search(graph, rows, portions)
            is_slow = (
                request.spares_time and not request.micro_batches and self._best > _SLOW * self._plain + _NEGLIGIBLE
            )
            if tables and (is_slow or not self._seconds):
                if (cut := by_columns(graph, portions.least_table)) is not None:
                    by_column = self._search(cut, assign_rows(cut)._replace(batches=rows.batches), portions)
                elif must_be_cut:
                    uncut = self._search(graph, rows, portions)
            if self._seconds:
                return min(self._seconds, key=self._seconds.__getitem__).program
        # Its need is named to the user, so a search with that much room must come to it.
        found = leanest([*uncut, *by_column]).program
        is_reached = graph.away or tables_of(graph, Portions(found.need).least_table)
        return found if is_reached else leanest(uncut).program

    def _search(self, graph: Graph, rows: Assignment, portions: Portions) -> list[Draft]:
        """Gives the drafts that have been too large."""
        self._graph, self._rows, self._too_large = graph, rows, []
        self._for_fetching = portions.for_fetching_ahead(graph) if portions.room == self._request.room else 0
        self._drafters.append(Drafter(self._request.config, portions))
        facts = self._facts()
        policies = [FIXED_POLICY, *[POLICY[1:]] * self._request.may_lower] if Fact.FIXED in facts else [POLICY]
        for policy in policies:
            # Operators need a little less when they run one by one.
            rounds = [policy, [way._replace(is_lean=True, compiles=False) for way in policy]]
            for ways in [self._promising(policy)] if self._request.most_slowdown else rounds:
                self._follow(ways, facts)
                if self._seconds:
                    return self._too_large
        return self._too_large

    def _facts(self) -> Fact:
        graph, request, splits = self._graph, self._request, self._rows.splits
        may_layer = request.may_split and request.recompute is not False and request.batchnorm != "per_micro_batch"
        holding = {
            Fact.SPLITS: request.may_split and splits,
            Fact.BATCHNORM: may_layer and any(map(is_live, graph.nodes)),
            Fact.LAYERS: may_layer and any(map(is_live, splits)),
            Fact.FIXED_LAYERS: may_layer and any(map(is_live, splits)) and graph.heads,
            Fact.RECOMPUTES: graph.heads and request.recompute is not False,
            Fact.MUST_RECOMPUTE: graph.heads and request.recompute is True,
            Fact.REGIONS: request.may_split,
            Fact.FEW_SAMPLES: min(self._rows.batches.values(), default=1) <= _FEW_SAMPLES,
            Fact.OFFLOADS: request.may_offload,
            Fact.FIXED: any(size < count for count, size in request.micro_batches.items()),
        }
        return functools.reduce(Fact.__or__, (fact for fact, holds in holding.items() if holds), Fact.NONE)

    def _worth(self, way: Way) -> float:
        return way.on_a_card if self._request.config.backend.gpu else way.on_a_cpu

    def _promising(self, policy: Sequence[Way]) -> Sequence[Way]:
        """Only the policy's end is left out, so that a full search does at least as well."""
        most = self._request.most_slowdown or math.inf
        return policy[: 1 + max(at for at, way in enumerate(policy) if self._worth(way) <= most)]

    def _follow(self, policy: Sequence[Way], facts: Fact) -> None:
        most = self._request.most_slowdown
        for way in policy:
            is_allowed = way.needs in facts and not way.unless & facts
            worth = self._worth(way)
            if most and self._best <= most * self._plain:
                return
            is_worth_it = self._request.spares_time and self._best > worth * self._plain + self._inevitable
            if is_allowed and (is_worth_it or not self._seconds):
                self._try(way)

    @property
    def _inevitable(self) -> float:
        """The seconds that no way can save: weights that are away come in each pass, and their gradients leave."""
        graph = self._graph
        nbytes = sum(value.nbytes for value in graph.away if value in graph.readers) * (3 if graph.heads else 1)
        return _NEGLIGIBLE + costs.of_moving(nbytes, self._request.config.backend)

    @property
    def _best(self) -> float:
        return min(self._seconds.values(), default=math.inf)

    def _try(self, way: Way) -> None:
        """On a card also in less room, where that may spare the pool more time than it costs."""
        request = self._request
        backend = request.lean_backend if way.is_lean and request.lean_backend else request.config.backend
        config = replace(request.config, backend=backend, compiles=way.compiles, bulk_scale=int(not way.is_lean))
        request = replace(request, config=config, room=request.room - self._for_fetching)
        for _ in range(1 + _QUIETER_TRIES):
            found = list(way.search(Ways(self._graph, self._rows, request, self._drafters[-1])))
            fitting = [self._timed(draft) for draft in found if draft.fits(request.room)]
            self._too_large += found * (not fitting)
            if not fitting or request.pool_room is None or request.micro_batches:
                return
            program = min(fitting, key=self._seconds.__getitem__).program
            if costs.of_program(program) >= self._best * (1 - _NOTABLE_REFILLS * bool(program.demand.moved)):
                return
            pooled = pooling.pooled_need(program)
            shrinking = min(_LEAST_SHRINKING, max(_MOST_SHRINKING, request.pool_room / pooled))
            request = replace(request, room=int(program.need * shrinking))

    def _timed(self, draft: Draft) -> Draft:
        """Notes the seconds of one that fits. A card first gets to fetch ahead wherever there is room for that."""
        request, program = self._request, draft.program
        if request.config.backend.gpu and program.config.offloaded and len(program.graph.busy_devices) == 1:
            draft = draft.fetching_ahead(request.room)
        if draft not in self._seconds:
            self._seconds[draft] = seconds_of(draft.program, self._request)
        return draft
