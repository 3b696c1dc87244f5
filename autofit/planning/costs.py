"""How long steps take, in seconds. It only ranks plans and tells their cost: no result depends on it."""

from __future__ import annotations

from typing import Sequence

from ..graph.graph import Graph
from ..graph.memory import Backend
from ..graph.memory.allocation import BULK
from . import timing
from .program import Action, Program, Step
from .segments import Segment

_PASSES = {Action.FORWARD: (1, 0), Action.RECORD: (1, 0), Action.BACKWARD: (0, 1), Action.REPLAY: (1, 1)}


def _speeds(backend: Backend) -> timing.Speeds:
    return timing.CARD if backend.gpu else timing.CORE


def of_step(step: Step, segments: Sequence[Segment], backend: Backend) -> tuple[float, float]:
    """The device's seconds, and those of the script's thread."""
    forward, backward = _PASSES[step.action]
    device, host, task = 0.0, timing.HOST_STEP * (forward + backward), _speeds(backend).task
    for segment in segments:
        passes = forward, backward * segment.is_recorded
        for node in segment.nodes:
            there, back = timing.seconds(node)
            device += passes[0] * there + passes[1] * back + sum(passes) * task * bool(there) / (segment.bulk or 1)
        host += sum(passes) * (timing.HOST_OPERATOR + timing.HOST_COMPILED_OPERATOR * len(segment.nodes))
    return device, host


def together(device: float, host: float, backend: Backend) -> float:
    """A card works while the script's thread queues more. A CPU's cores are shared with that thread."""
    return max(device, host) if backend.gpu else device + host


def of_program(program: Program) -> float:
    return together(program.demand.cost, program.demand.host, program.config.backend)


def of_moving(nbytes: int, backend: Backend) -> float:
    return nbytes / _speeds(backend).transfers


def of_adding(nbytes: int, backend: Backend) -> float:
    """To a sum, which is read and written."""
    return 2 * nbytes / _speeds(backend).traffic


def of_operators(count: int, nbytes: int, backend: Backend) -> float:
    """Of a script's own, which run one by one and together read and write so many bytes."""
    return together(nbytes / _speeds(backend).traffic, count * timing.HOST_OPERATOR, backend)


def of_plain_gluon(graph: Graph, backend: Backend) -> float:
    device, operators = 0.0, 0
    for node in graph.nodes:
        there, back = timing.seconds(node)
        is_differentiated = not graph.differentiated.isdisjoint(node.outputs)
        device, operators = device + there + back * is_differentiated, operators + 1 + is_differentiated
    host = 2 * timing.HOST_STEP + operators * timing.HOST_COMPILED_OPERATOR
    return together(device + operators * _speeds(backend).task / BULK, host, backend)
