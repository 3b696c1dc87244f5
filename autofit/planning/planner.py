"""Chooses the cheapest exact program that fits.

`_tiers` lists the ways from the cheapest kind to the dearest. The first tier in which something fits decides.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Hashable, Iterator, Mapping, Optional, Sequence

from ..graph import traits
from ..graph.graph import Graph
from ..graph.memory import Backend
from ..graph.nodes import Node, Value, ancestors
from ..splitting.assignment import Assignment, Splits, assign_rows
from ..splitting.rewrites import layer_by_layer
from ..splitting.stretches import stretches_of
from . import costs, pooling
from .checkpoints import Checkpoints
from .plan import equal_sizes, fixed_sizes, part_sizes
from .program import Program, Setting, Stage
from .scheduling import Draft, leanest
from .strategies import MicroBatches, Once, Whole, in_one_piece

_WORTH_OFFLOADING = 256 << 10  # bytes
_OFFLOADED_SHARES = (1.0, 0.75, 0.5, 0.25)
_CUT_TRIES = 6
_LINEAR_GUESSES = 3
_QUIETER_TRIES = 3
_WITH_ROOM_TO_SPARE = 0.8  # such a plan should not stall the card with cudaFree, whatever that is estimated to cost
_ALWAYS_RECOMPUTED = 0.75  # the most of the activations that is kept when recomputation is asked for
_NEARLY = 0.75  # of the best size, for one that divides the batch


@dataclass(frozen=True)
class Request:
    setting: Setting
    room: int
    may_split: bool = True
    recompute: bool | str = "auto"
    spares_time: bool = True  # recompute no more than the room calls for
    batchnorm: str = "auto"
    micro_batches: Mapping[int, int] = field(default_factory=dict)  # fixed sizes, by the rows of their batch
    may_lower: bool = False  # a fixed size that does not fit
    may_offload: bool = True
    equal_parts: bool = False
    pool_room: int | None = None  # what a card's pool may hold without being emptied


Way = Callable[[], Optional[Draft]]


def is_live(node: Node) -> bool:
    return traits.is_live_batchnorm(node.op, node.training)


def _cost(draft: Draft) -> float:
    return draft.program.demand.cost


class Planner:
    """One search over one graph. Unless the request allows it, no draft has a live BatchNorm in parts."""

    def __init__(self, graph: Graph, rows: Assignment, request: Request) -> None:
        self._graph, self._rows, self._request = graph, rows, request
        self._may_recompute = request.recompute is not False and bool(graph.heads)
        self._must_recompute = request.recompute is True and bool(graph.heads)
        self._is_exact = request.batchnorm != "per_micro_batch"
        self.tries = self._first_tier = 0
        self._recall = request.setting.recall
        self._in_segments = functools.partial(_in_segments, request.setting.backend)
        self._drafts: dict[Hashable, Draft] = {}

    def choose(self) -> Program:
        """If nothing fits, the leanest. On a card, a leaner one than need be where that spares the pool."""
        request, program = self._request, self._cheapest()
        if request.pool_room is None or request.micro_batches or program.need > request.room:
            return program
        leaner, blocks = program, pooling.blocks_of(program)
        most_cost = program.demand.cost + costs.of_refilling(program, blocks)
        if program.need <= _WITH_ROOM_TO_SPARE * request.room:
            most_cost = max(most_cost, 2 * program.demand.cost)
        for tries_left in range(_QUIETER_TRIES, -1, -1):
            if (pooled := pooling.pooled_need(leaner, blocks)) <= request.pool_room:
                return leaner
            if not tries_left:
                break
            is_unequal = leaner is program and any(len(set(stage.sizes or ())) > 1 for stage in program.stages)
            room = request.room if is_unequal else leaner.need * request.pool_room // pooled
            self._request = replace(request, room=room, equal_parts=True)
            if (draft := self._cheapest_that_fits([])) is None:
                break
            leaner = draft.program
            if leaner.demand.cost > most_cost or leaner.splits_batchnorm > program.splits_batchnorm:
                break
            blocks = pooling.blocks_of(leaner)
        return program

    def _cheapest(self) -> Program:
        tried: list[Draft] = []
        return (self._cheapest_that_fits(tried) or leanest(tried)).program

    def _cheapest_that_fits(self, tried: list[Draft]) -> Draft | None:
        for number, tier in itertools.islice(enumerate(self._tiers()), self._first_tier, None):
            found = list(filter(None, (way() for way in tier)))
            if fitting := list(filter(self._fits, found)):
                self._first_tier = number  # in less room, the earlier ones would not fit either
                return min(fitting, key=_cost)
            tried += found
        return None

    def _tiers(self) -> Iterator[Sequence[Way]]:
        graph, splits, request, way = self._graph, self._rows.splits, self._request, functools.partial
        is_exact = self._has_batchnorm(splits)
        may_layer, shares = request.recompute is not False, _OFFLOADED_SHARES * request.may_offload
        if any(size < count for count, size in request.micro_batches.items()):
            if is_exact and may_layer and graph.heads:
                yield [way(self._layered, splits, (0.0,), is_fixed=True)]
                yield [way(self._layered, splits, shares, is_fixed=True)]
            else:
                yield [way(self._in_parts, graph, splits, self._must_recompute, is_fixed=True)]
            if not request.may_lower:
                return
        elif not self._must_recompute:
            yield [way(self._draft, graph, {})]
        if not request.may_split:
            splits = {}
        coupled = self._after(lambda node: graph.runs_once(node) or (is_exact and is_live(node))) if splits else {}
        exact = self._around(is_live) if is_exact and splits else splits
        if splits and not self._must_recompute:
            # Keeping a fused RNN whole also keeps the dropout that plain Gluon would draw.
            yield [way(self._in_parts, graph, coupled, most_parts=None if is_exact else 32)]
            yield [way(self._in_parts, graph, exact)] * (len(exact) > len(coupled) or not is_exact)
        if self._may_recompute:
            yield [way(self._with_checkpoints, {})]
            yield [way(self._with_checkpoints, coupled)] * (0 < len(coupled) < len(splits))
        offloading: list[Way] = [way(self._with_checkpoints, {}, True)]
        offloading *= self._may_recompute and request.may_offload
        if is_exact and splits and may_layer:
            yield from self._layered_tiers(splits, offloading)
        elif splits:
            if self._may_recompute:
                yield [way(self._in_parts, graph, exact, True)]
            yield [way(self._in_parts, graph, self._finer_splits(), finest=True)]
            yield offloading + [way(self._in_parts, graph, exact, offloaded=1.0)] * request.may_offload
        else:
            yield offloading
        # A BatchNorm may have other rows than the batch's, as in a tower over all items.
        if request.may_split and may_layer and self._is_exact and any(map(is_live, graph.nodes)):
            finer = self._finer_splits()
            if any(is_live(node) and split != splits.get(node) for node, split in finer.items()):
                yield from self._layered_tiers(finer, [], finest=True)

    def _layered_tiers(self, splits: Splits, offloading: list[Way], **how: bool) -> Iterator[Sequence[Way]]:
        on_device: list[Way] = [functools.partial(self._layered, splits, (0.0,), **how)]
        if self._request.may_offload:
            offloading = [*offloading, functools.partial(self._layered, splits, _OFFLOADED_SHARES, **how)]
        # On a CPU the place to offload to is a file.
        yield from [offloading + on_device] if self._request.setting.backend.gpu else [on_device, offloading]

    def _has_batchnorm(self, splits: Splits) -> bool:
        """Whether one that must stay exact lies among these."""
        return self._is_exact and any(map(is_live, splits))

    def _fits(self, draft: Draft) -> bool:
        return draft.fits(self._request.room)

    def _stretches(self, graph: Graph, splits: Splits) -> list[list[Node]]:
        return self._recall((stretches_of, graph, *splits.items()), lambda: stretches_of(graph, splits))

    def _around(self, is_whole: Callable[[Node], bool]) -> Splits:
        return {node: split for node, split in self._rows.splits.items() if not is_whole(node)}

    def _after(self, is_whole: Callable[[Node], bool]) -> Splits:
        before = ancestors(node.outputs[0] for node in self._graph.nodes if is_whole(node))
        return self._around(before.__contains__)

    def _draft(
        self,
        graph: Graph,
        splits: Splits,
        sizes: Callable[[int], tuple[int, ...]] = lambda count: (count,),
        recomputed: bool = False,
        whole: Callable[[Sequence[Node]], Sequence[Stage]] = lambda nodes: [Whole(nodes)],
        offloaded: float = 0.0,
    ) -> Draft:
        """`offloaded` is the share of what crosses between stages that leaves the device, the earliest first."""
        self.tries += 1
        inner = self._in_segments if recomputed else in_one_piece
        splits = {node: split for node, split in splits.items() if len(sizes(split.count)) > 1}
        splits = {node: split for node, split in splits.items() if not (self._is_exact and is_live(node))}
        while True:
            stages: list[Stage] = []
            for nodes in self._stretches(graph, splits):
                if nodes[0] in splits:
                    stages.append(MicroBatches(nodes, splits, sizes(splits[nodes[0]].count), inner))
                else:
                    is_once = nodes[0] in graph.unrepeatable
                    stages += [Once(nodes[0], nodes[0].origin in graph.done)] if is_once else whole(nodes)
            draft = self._ordered(graph, stages, (*splits.items(), recomputed), offloaded)
            repeated = {node for step in draft.steps if not step.is_last for node in step.stage.nodes}
            twice = {
                node
                for node in graph.unrepeatable
                if node in splits and (recomputed or node in repeated or node.origin in graph.lasting)
            }
            if not twice:
                draft.is_layer_by_layer = graph is not self._graph  # the only rewrite that is tried
                draft.splits_batchnorm = any(map(is_live, splits))
                return draft
            splits = {node: split for node, split in splits.items() if node not in twice}

    def _ordered(self, graph: Graph, stages: Sequence[Stage], how_split: Hashable, offloaded: float) -> Draft:
        """Different ways, and the same way in less room, often arrive at the same stages."""
        key = graph, how_split, offloaded, *((type(stage), stage.nodes, stage.sizes) for stage in stages)
        if key not in self._drafts:
            setting = replace(self._request.setting, offloaded=_earliest(graph, stages, offloaded))
            self._drafts[key] = Draft(graph, stages, setting)
        return self._drafts[key]

    def _in_parts(
        self,
        graph: Graph,
        splits: Splits,
        recomputed: bool = False,
        is_fixed: bool = False,
        most_parts: int | None = None,
        finest: bool = False,
        **how: object,
    ) -> Draft | None:
        """The fewest parts that fit. All stages are cut in the same proportion."""
        request = self._request
        if not splits:
            return self._draft(graph, {}) if is_fixed else None
        longest = max((count for count in self._rows.batches.values()), default=0) * (not finest)
        longest = longest if longest > 1 else max(split.count for split in splits.values())

        def attempt(size: int) -> Draft:
            @functools.lru_cache(maxsize=None)
            def sizes(count: int) -> tuple[int, ...]:
                most, fixed = -(-count * size // longest), request.micro_batches.get(count)
                if fixed is not None and (is_fixed or fixed <= most):
                    return fixed_sizes(count, fixed)
                return equal_sizes(count, -(-count // most))

            return self._draft(graph, splits, sizes, recomputed, **how)  # type: ignore[arg-type]

        if is_fixed and (self._fits(best := attempt(longest)) or len({each.count for each in splits.values()}) == 1):
            return best
        candidates = part_sizes(longest, most_parts or longest)
        if request.equal_parts and len(divisors := [size for size in candidates if longest % size == 0]) > 2:
            candidates = divisors
        size, best = _largest_that_fits(candidates or [longest], attempt, request.room)
        # On a card, each further size costs a search for algorithms, and blocks that the pool cannot reuse.
        divisor = next(each for each in range(size, 0, -1) if longest % each == 0)
        return attempt(divisor) if request.setting.backend.gpu and size > divisor >= _NEARLY * size else best

    def _finer_splits(self) -> Splits:
        graph, batch = self._graph, max(self._rows.batches.values(), default=1)
        return self._recall((assign_rows, graph, batch), lambda: assign_rows(graph, finer_than=batch)).splits

    def _layered(self, traced: Splits, shares: Sequence[float], **how: Any) -> Draft | None:
        key = layer_by_layer, self._graph, *traced.items()
        (graph, splits), best = self._recall(key, lambda: layer_by_layer(self._graph, traced)), None
        for share in shares:
            draft = self._in_parts(graph, splits, offloaded=share, **how)
            assert draft is not None
            if best is not None and not (self._fits(draft) and _cost(draft) < _cost(best)):
                break
            best = draft
        return best

    def _with_checkpoints(self, splits: Splits, offloaded: bool = False) -> Draft | None:
        """The largest stretch that runs whole is cut, and as little of it recomputed as fits."""
        graph, request = self._graph, self._request
        stretches = [each for each in self._stretches(graph, splits) if each[0] not in splits and len(each) > 1]
        if not stretches:
            return self._draft(graph, {})
        largest = max(stretches, key=lambda nodes: sum(value.nbytes for node in nodes for value in node.outputs))
        backend = replace(request.setting.backend, measured_workspace=None)  # which the cuts do not depend on
        cuts = self._recall(
            (Checkpoints, backend, graph, offloaded, *largest), lambda: self._checkpoints(largest, offloaded)
        )

        def attempt(limit: float) -> Draft:
            def whole(nodes: Sequence[Node]) -> Sequence[Stage]:
                return cuts.stages(limit) if list(nodes) == largest else [Whole(nodes)]

            if splits:
                return self._in_parts(graph, splits, whole=whole) or self._draft(graph, {})
            return self._draft(graph, {}, whole=whole, offloaded=float(offloaded))

        all_room = request.room * len(graph.busy_devices)
        best, low, high = attempt(cuts.least), float(cuts.least), float(min(cuts.total, all_room))
        if self._must_recompute:
            high = min(high, cuts.total * _ALWAYS_RECOMPUTED)
        for _ in range(_CUT_TRIES if request.spares_time and not splits and low < high else 0):
            middle = (low + high) / 2
            if self._fits(draft := attempt(middle)):
                low, best = middle, draft
            else:
                high = middle
        return best

    def _checkpoints(self, nodes: Sequence[Node], offloaded: bool) -> Checkpoints:
        graph = self._graph
        inside, kept = set(nodes), {*graph.heads, *graph.targets, *graph.extras}
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value in kept or any(reader not in inside for reader, _ in graph.readers.get(value, ()))
        ]
        return Checkpoints(nodes, outputs, self._request.setting.backend, offloaded)


def _in_segments(backend: Backend, part: Graph) -> Sequence[Stage]:
    return Checkpoints(part.nodes, [*part.heads, *part.targets], backend).stages(0)


def _largest_that_fits(sizes: Sequence[int], attempt: Callable[[int], Draft], room: int) -> tuple[int, Draft]:
    """Or else the smallest. Need is nearly linear in size, so the first guesses are by that line."""
    low, high, best = 0, len(sizes) - 1, attempt(sizes[0])
    best.refine()
    if not high or best.floor > room:
        return sizes[0], best
    if (too_large := attempt(sizes[high])).fits(room):
        return sizes[high], too_large
    if not best.fits(room):
        return sizes[0], best
    for count in itertools.count():
        if high - low == 1:
            break
        middle = (low + high) // 2
        if count < _LINEAR_GUESSES:
            share = (room - best.program.need) / (too_large.program.need - best.program.need)
            middle = bisect.bisect(sizes, sizes[low] + share * (sizes[high] - sizes[low]), low + 2, high) - 1
        if (draft := attempt(sizes[middle])).fits(room):
            low, best = middle, draft
        else:
            high, too_large = middle, draft
    return sizes[low], best


def _earliest(graph: Graph, stages: Sequence[Stage], share: float) -> set[Value]:
    if not share:
        return set(graph.streamed)
    kept = {*graph.targets, *graph.extras}
    read = {value for stage in stages for value in stage.reads if value.nbytes >= _WORTH_OFFLOADING} - kept
    crossing = [value for stage in stages for value in stage.outputs if value in read]
    found, left = set(graph.streamed), share * sum(value.nbytes for value in crossing)
    for value in crossing:
        if left > 0:
            found.add(value)
            left -= value.nbytes
    return found
