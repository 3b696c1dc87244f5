"""What a card's pool holds after a program has run, which is more than the program ever needs at one time.

The pool uses a block again only for an array of the same size. So it comes to hold, of each size, the most that were
ever alive together. Where the card has no room for that, the pool returns all idle blocks to the driver, several times
in each step, and then asks for them anew.
"""

from __future__ import annotations

import collections
import functools
import operator
from typing import Counter, Iterable, Iterator, NamedTuple

from ..graph.graph import Graph
from ..graph.memory import Backend
from ..graph.nodes import Value
from .program import Action, Configuration, Program, Stage
from .scheduling import is_spilled

_RACES = 1.03  # the engine frees some arrays late, and each new overlap adds a block for good
Blocks = Counter[int]  # how many there are of each size


def is_pooled(graph: Graph, backend: Backend) -> bool:
    """Whether the pool's refills count toward a step's time. Only those of training do."""
    return backend.gpu and backend.pool != "Unpooled" and bool(graph.heads)


def sizes_of(values: Iterable[Value], config: Configuration) -> collections.Counter[int]:
    return collections.Counter(config.backend.allocated(value.nbytes) for value in values)


def _by_step(program: Program) -> Iterator[tuple[Blocks, Blocks]]:
    """The arrays that are alive before each step, and the most during it."""
    graph, config = program.graph, program.config
    beside = () if config.is_of_a_part else config.beside_buffers()
    alive = collections.Counter(map(config.backend.allocated, beside))  # and the next three
    stored: set[Value] = set()
    gradients: set[Value] = set()
    held: dict[Stage, collections.Counter[int]] = {}

    def move(group: set[Value], coming: Iterable[Value], going: Iterable[Value]) -> None:
        new = set(coming) - group
        group |= new
        gone = group.intersection(going)
        group -= gone
        for values, change in (new, 1), (gone, -1):
            for value in values:
                alive[config.backend.allocated(value.nbytes)] += change

    for step in program.steps:
        own = step.stage.blocks(step, graph, config)
        before = +alive
        alive.subtract(held.pop(step.stage, ()))
        arriving = set(step.variables if step.differentiates else ()) - graph.direct
        arriving = {value for value in arriving if not is_spilled(value, config, program.parted)}
        # A stage that runs whole counts the gradients that it makes, and one in parts only their parts.
        move(gradients, arriving if step.stage.sizes else (), ())
        during = alive.copy()
        during.update(own)
        during.update(sizes_of((*step.fetches_ahead, *step.lingering), config))
        yield before, during | before
        if step.action is Action.RECORD:
            held[step.stage] = own - sizes_of(step.makes, config)
            alive.update(held[step.stage])
        move(stored, set(step.makes) - config.offloaded, step.releases)
        move(gradients, arriving, step.heads if step.differentiates else ())


def blocks_of(program: Program) -> Blocks:
    return functools.reduce(operator.or_, (during for _, during in _by_step(program)), collections.Counter())


def pooled_bytes(blocks: Blocks) -> int:
    return int(_RACES * sum([size * count for size, count in blocks.items()]))


def pooled_need(program: Program) -> int:
    """The room in which the pool is never emptied."""
    return pooled_bytes(blocks_of(program)) + program.demand.workspace + program.demand.cached


class DriverCalls(NamedTuple):
    """The most calls of cudaMalloc and cudaFree in a steady step."""

    between_stages: int = 0
    within_stages: int = 0  # if each part empties the pool anew


def driver_calls(program: Program, room: int | None) -> DriverCalls:
    if room is None:
        return DriverCalls()
    steps, room = list(_by_step(program)), room - program.demand.workspace - program.demand.cached
    pool: Blocks = collections.Counter()
    for _ in range(2):  # the second time is a steady step's
        calls = again = 0
        for step, (before, during) in zip(program.steps, steps):
            if pooled_bytes(pool | during) <= room:
                calls += sum((during - pool).values())
                pool |= during
            else:
                own = sum((during - before).values())
                again += 2 * len(step.stage.sizes or "1") * own * (pooled_bytes(during) > room)
                calls, pool = calls + sum((pool - before).values()) + own, during.copy()
    return DriverCalls(calls, again)
