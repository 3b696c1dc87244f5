"""MXNet's use of memory for a row of steps, as arithmetic.

An array is allocated when first written, and freed when the engine has finished the bulk of operators that holds its
last reader. A compiled graph also plans its buffers (`src/nnvm/plan_memory.cc`): a tensor takes over the buffer of a
dead one of about its size.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Sequence

_MATCH_RANGE = 16  # NNVM_EXEC_MATCH_RANGE
BULK = 15  # MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN


@dataclass(eq=False)
class Allocation:
    nbytes: int
    layout: int = 0
    planned: bool = False  # by a compiled graph


class Launch(NamedTuple):
    """One operator. A tensor that no step writes, such as a weight, is not counted."""

    reads: Sequence[Allocation]
    writes: Sequence[Allocation] = ()
    overwrites: Allocation | None = (
        None  # in a compiled graph it may become the first of `writes`, if nothing else needs it
    )
    is_view: bool = False  # and also if something does
    temporary: int = 0
    is_queued: bool = False  # behind the last such step, for the workspace
    is_pointwise: bool = False  # on a card, MXNet may fuse it with its like


@dataclass
class Phase:
    bulk: int
    compiled: bool = False
    is_static: bool = False  # with static_alloc, its buffers are never freed
    steps: list[Launch] = field(default_factory=list)
    is_work: bool = True  # or only a moment at which tensors are still held
    is_own: bool = False  # a plan's graph, in which a buffer is taken over only by a tensor of its size


@dataclass(eq=False)
class _Buffer:
    nbytes: int
    first: int
    last: int = 0


class Timeline(NamedTuple):
    peaks: list[int]  # during each phase
    static: int
    lives: Sequence[tuple[int, int, int]]  # each array's size, the step that makes it and the first without it


def most_at_once(lives: Sequence[tuple[int, int, int]]) -> collections.Counter[int]:
    """Of the arrays of each size."""
    events = [event for size, first, end in lives for event in ((first, 1, size), (end, -1, size))]
    alive: collections.Counter[int] = collections.Counter()
    most = alive.copy()
    for _, change, size in sorted(events):
        alive[size] += change
        most[size] = max(most[size], alive[size])
    return most


def _plan(phase: Phase, start: int, last_read: dict[Allocation, int]) -> list[_Buffer]:
    buffers: dict[Allocation, _Buffer] = {}
    idle: list[tuple[int, int, _Buffer]] = []
    serial, match_range = itertools.count(), 1 if phase.is_own else _MATCH_RANGE

    def reused(nbytes: int) -> _Buffer | None:
        at = bisect.bisect_left(idle, (nbytes,))
        if at < len(idle) and idle[at][0] <= nbytes * match_range:
            return idle.pop(at)[2]
        return idle.pop(at - 1)[2] if at and idle[at - 1][0] >= nbytes // match_range else None

    for now, step in enumerate(phase.steps, start):
        source = step.overwrites
        for tensor in step.writes:
            if tensor.planned:
                buffer = None
                if source is not None and source in buffers and source.nbytes == tensor.nbytes:
                    buffer = buffers[source] if step.is_view or buffers[source].last == now else None
                buffer = buffers[tensor] = buffer or reused(tensor.nbytes) or _Buffer(0, now)
                buffer.nbytes, buffer.last = max(buffer.nbytes, tensor.nbytes), max(buffer.last, last_read[tensor])
            source = None
        for buffer in dict.fromkeys(buffers[tensor] for tensor in (*step.reads, *step.writes) if tensor in buffers):
            if buffer.last == now:
                bisect.insort(idle, (buffer.nbytes, next(serial), buffer))
    return list(dict.fromkeys(buffers.values()))


def _latest_ends(phase: Phase, start: int) -> list[int]:
    """Wherever its bulks begin, since MXNet's order and its fusion are known only roughly. Fused steps count as one."""
    steps = phase.steps
    is_last = [
        not (step.is_pointwise and after.is_pointwise and any(each in after.reads for each in step.writes))
        for step, after in zip(steps, steps[1:])
    ]
    lasts = [*itertools.compress(itertools.count(start), is_last), start + len(steps) - 1]
    numbers = itertools.accumulate([0, *is_last][: len(steps)])
    return [lasts[min(number + phase.bulk - 1, len(lasts) - 1)] for number in numbers]


def _ends_of_bulks(phases: Sequence[Phase]) -> list[int]:
    """For each step, the last step of its bulk. A bulk runs on into the next phase, if that has bulks too."""
    ends: list[int] = []
    waiting = 0
    for phase in phases:
        if phase.is_own:
            ends += [len(ends) + waiting - 1] * waiting
            ends, waiting = ends + _latest_ends(phase, len(ends)), 0
        for _ in () if phase.is_own else phase.steps:
            waiting += 1
            if waiting >= phase.bulk:
                ends += [len(ends) + waiting - 1] * waiting
                waiting = 0
    return ends + [len(ends) + waiting - 1] * waiting


def in_order_of_readiness(steps: Sequence[Launch]) -> list[Launch]:
    """The order in which the engine runs unbulked steps once Python is far ahead: each as soon as its inputs exist."""
    made_at: dict[Allocation, int] = {}
    times, queue = [], 0
    for step in steps:
        time = 1 + max([made_at.get(tensor, 0) for tensor in step.reads], default=0)
        if step.is_queued:
            time = queue = max(time, queue + 1)
        for tensor in step.writes:
            made_at[tensor] = time
        times.append(time)
    return [steps[at] for at in sorted(range(len(steps)), key=times.__getitem__)]


def timeline(phases: Sequence[Phase], allocated: Callable[[int], int], overlap: int = 0) -> Timeline:
    """With an `overlap`, so many further steps may begin before one ends."""
    steps = [step for phase in phases for step in phase.steps]
    last_read = {tensor: now for now, step in enumerate(steps) for tensor in (*step.writes, *step.reads)}
    starts = [0, *itertools.accumulate(len(phase.steps) for phase in phases)]
    freed_after = _ends_of_bulks(phases)
    change, static = [0] * (len(steps) + 1 + overlap), 0
    lives = [
        (each.nbytes, now, last_read[each])
        for now, step in enumerate(steps)
        for each in step.writes
        if not each.planned
    ]
    for phase, start in zip(phases, starts):
        buffers = _plan(phase, start, last_read) if phase.compiled else []
        if phase.is_static:
            static += sum(allocated(buffer.nbytes) for buffer in buffers)
        else:
            lives += [(buffer.nbytes, buffer.first, buffer.last) for buffer in buffers]
    lives = [(allocated(nbytes), first, freed_after[last] + 1 + overlap) for nbytes, first, last in lives]
    lives += [(allocated(step.temporary), now, now + 1) for now, step in enumerate(steps) if step.temporary]
    for nbytes, first, end in lives:
        change[first] += nbytes
        change[end] -= nbytes
    during = [static + alive for alive in itertools.accumulate(change[: len(steps)])]
    return Timeline([max(during[start:stop], default=0) for start, stop in zip(starts, starts[1:])], static, lives)
