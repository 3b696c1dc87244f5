"""What operators and compiled graphs give, without running them."""

from __future__ import annotations

import functools
import itertools
import json
from typing import Any, Iterator, NamedTuple, Sequence

import mxnet as mx

from ..graph import traits
from ..graph.nodes import Operator, Spec
from ..graph.operators import BODY, record_of
from ..graph.operators.record import Effect
from ..internals import invoking
from ..internals.arrays import computing_device
from ..internals.graphs import symbol_json
from ..internals.monitors import Monitor

_MOST_LAYOUTS = 64
_serials = itertools.count()


def _takes(op: Operator, specs: Sequence[Spec]) -> bool:
    """Whether its outputs are dense."""
    if all(spec.stype == "default" for spec in specs):
        return not record_of(op).gives_sparse
    return record_of(op).reads_sparse(op) and "default" in {each.stype for each in specs}


@functools.lru_cache(maxsize=8192)
def outputs_of(op: Operator, inputs: tuple[Spec, ...], is_numpy_style: bool) -> list[Spec] | None:
    """None if only running it can tell. `op` must be one object for all equal operators."""
    devices = {computing_device(spec.device) for spec in inputs}
    if len(devices) != 1 or not _takes(op, inputs):
        return None
    found = invoking.infer(invoking.symbol_of(op, len(inputs)), {str(at): spec[:2] for at, spec in enumerate(inputs)})
    return [Spec(*each, next(iter(devices))) for each in found] if found else None


class _Entry(NamedTuple):
    op: Operator | None  # None for an input
    inputs: Sequence[tuple[int, int]]
    name: str


class Template:
    """A hybridized block's symbol."""

    def __init__(self, symbol: mx.sym.Symbol, is_static: bool) -> None:
        self.symbol, self.is_static, self.serial = symbol, is_static, next(_serials)
        self.is_numpy_style = type(symbol) is not mx.sym.Symbol
        parsed = symbol_json(symbol)
        self.steps = [
            _Entry(_operator(node), [link[:2] for link in node["inputs"]], node["name"]) for node in parsed["nodes"]
        ]
        self.heads = [link[:2] for link in parsed["heads"]]
        self._inputs = [number for number, step in enumerate(self.steps) if step.op is None]
        self._ops = [step.op for step in self.steps if step.op is not None]
        self.key = hash((is_static, repr([step[:2] for step in self.steps]), repr(self.heads)))
        within = filter(None, map(_operator, _with_those_of_bodies(parsed)))
        self.wrong_in_place = {op.name for op in within if record_of(op).is_wrong_in_place(op)}
        names, states = symbol.list_inputs(), set(symbol.list_auxiliary_states())
        self.states = {at for at, name in enumerate(names) if name in states}
        self.layout = functools.lru_cache(maxsize=_MOST_LAYOUTS)(self._layout)
        self.flows = functools.lru_cache(maxsize=_MOST_LAYOUTS)(self._flows)
        self.facts = {training: self._facts(training) for training in (False, True)}

    def _facts(self, training: bool) -> Facts:
        positions = {number: at for at, number in enumerate(self._inputs)}
        live = [step for step in self.steps if step.op and _moves_state(step.op, training)]
        read = (positions.get(number) for step in live for number, _ in step.inputs)
        return Facts(
            is_random=any(traits.is_random(op, training) for op in self._ops),
            draws=any(traits.draws(op, training) for op in self._ops),
            is_urgent=any(traits.is_urgent(op, training) for op in self._ops),
            collective=next(filter(None, (collective_of(op, training) for op in self._ops)), None),
            statistics=[at for at in read if at is not None and at in self.states],
        )

    def _layout(self, inputs: tuple[Spec, ...]) -> list[list[Spec]] | None:
        """For each step, its outputs."""
        internals = self.symbol.get_internals()
        found = invoking.infer(
            internals, {self.steps[number].name: spec[:2] for number, spec in zip(self._inputs, inputs)}
        )
        if found is None or len({spec.device for spec in inputs}) > 1:
            return None
        specs: list[list[Spec]] = [[] for _ in self.steps]
        for (number, *_), (shape, dtype) in zip(self._internal_heads, found):
            specs[number].append(Spec(shape, dtype, inputs[0].device))
        for number, spec in zip(self._inputs, inputs):
            specs[number] = [spec]
        steps = (step for step in self.steps if step.op)
        return specs if all(_takes(step.op, [specs[n][i] for n, i in step.inputs]) for step in steps) else None  # type: ignore[arg-type]

    @functools.cached_property
    def _internal_heads(self) -> list[list[int]]:
        return list(symbol_json(self.symbol.get_internals())["heads"])

    def _flows(self, inputs: tuple[bool, ...]) -> list[bool]:
        """For each step, whether its outputs require a gradient, if these inputs do."""
        given = iter(inputs)
        found: list[bool] = []
        for op, sources, _ in self.steps:
            passed = (found[number] and traits.passes_gradient(op, at) for at, (number, _) in enumerate(sources))  # type: ignore[arg-type]
            found.append(next(given) if op is None else any(passed))
        return found


class Facts(NamedTuple):
    is_random: bool
    draws: bool  # from MXNet's generators, which a fused RNN's dropout does not
    is_urgent: bool  # it must run at the script's line
    collective: tuple[str, int] | None  # its first SyncBatchNorm's key, and the number of devices
    statistics: Sequence[int]  # the inputs that its passes move, as live BatchNorm does


def _moves_state(op: Operator, training: bool) -> bool:
    return traits.is_live_batchnorm(op, training) or traits.effect(op, training) is Effect.HAS_STATE


def collective_of(op: Operator, training: bool) -> tuple[str, int] | None:
    return (op.attrs.get("key", ""), op.get("ndev")) if traits.is_synchronised(op, training) else None


def _with_those_of_bodies(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for node in graph["nodes"]:
        yield node
        for body in node.get("subgraphs", ()):
            yield from _with_those_of_bodies(body)


def _operator(node: dict[str, Any]) -> Operator | None:
    if node["op"] == "null":
        return None
    attrs = {name: text for name, text in node.get("attrs", {}).items() if not name.startswith("__")}
    return Operator(node["op"], {**attrs, BODY: json.dumps(node)} if "subgraphs" in node else attrs)


class Body(NamedTuple):
    """Of one call of a compiled graph."""

    compiled: Any
    template: Template
    specs: Sequence[Sequence[Spec]]
    flows: Sequence[bool]
    monitor: Monitor | None
