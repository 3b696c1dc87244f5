"""What a card's pool holds after a program has run, which is more than the program ever needs at one time.

The pool uses a block again only for an array of the same size. So it comes to hold, of each size, the most that were
ever alive together. Where the card has no room for that, the pool returns all idle blocks to the driver, several times
in each step, and then asks for them anew.
"""

from __future__ import annotations

import collections
from typing import Iterable

from ..graph.nodes import Value
from .program import Action, Program, Setting, Stage

_RACES = 1.15  # the engine's threads do not keep one order, and each new overlap adds a block for good


def sizes_of(values: Iterable[Value], setting: Setting) -> collections.Counter[int]:
    return collections.Counter(setting.backend.allocated(value.nbytes) for value in values)


def blocks_of(program: Program) -> collections.Counter[int]:
    graph, setting = program.graph, program.setting
    most: collections.Counter[int] = collections.Counter()
    alive: collections.Counter[int] = collections.Counter()  # of the next three together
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
                alive[setting.backend.allocated(value.nbytes)] += change

    for step in program.steps:
        own = step.stage.blocks(step, graph, setting)
        alive.subtract(held.pop(step.stage, ()))
        arriving = set(step.variables if step.differentiates else ()) - graph.direct - setting.offloaded
        # A stage that runs whole counts the gradients that it makes, and one in parts only their parts.
        move(gradients, arriving if step.stage.sizes else (), ())
        during = alive.copy()
        during.update(own)
        during.update(sizes_of(step.fetches_ahead, setting))
        most |= during
        if step.action is Action.RECORD:
            held[step.stage] = own - sizes_of(step.makes, setting)
            alive.update(held[step.stage])
        move(stored, set(step.makes) - setting.offloaded, step.releases)
        move(gradients, arriving, step.heads if step.differentiates else ())
    return most


def pooled_need(program: Program, blocks: collections.Counter[int]) -> int:
    arrays = int(_RACES * sum(size * count for size, count in blocks.items()))
    return arrays + program.demand.workspace + program.demand.cached
