"""The ways to run a graph in some room. Each searches for its own best drafts, and `planner` chooses among them."""

from __future__ import annotations

import bisect
import functools
import itertools
from typing import Callable, Iterator, Mapping, Sequence

from ..graph.graph import Graph
from ..graph.kernels.backend import round_up
from ..graph.nodes import Node, ancestors
from ..splitting.assignment import Assignment, Splits, assign_rows
from ..splitting.statistics import layer_by_layer
from . import timing
from .cuts import Layout
from .drafting import Drafter, Sizes, Sketch, is_live
from .plan import equal_sizes, fixed_sizes, part_sizes, sizes_in_multiples
from .request import Request
from .samples import Samples
from .scheduling import Draft, leanest

_OFFLOADED_SHARES = (1.0, 0.75, 0.5, 0.25)
_LAYERED_FROM = (1 / 4, 1 / 10)  # of the room, for the smallest array whose stretch goes layer by layer
_SHORT_GAP = 12  # operators between two that go layer by layer, which are not worth running whole
_MOST_COUPLED_PARTS = 32
_ENOUGH_PARTS = 8  # for transfers to overlap with work, which the first part's and the last one's do not
_LINEAR_GUESSES = 3
_AMONG_THE_LEANEST = 3
_ALWAYS_RECOMPUTED = 0.75  # the most of the need that is kept when recomputation is asked for
_NEARLY = 0.75  # of the largest size that fits, for one that divides the batch


class Ways:
    """For one graph and one request. Unless the request allows it, no draft has a live BatchNorm in parts."""

    def __init__(self, graph: Graph, rows: Assignment, request: Request, drafter: Drafter) -> None:
        self._graph, self._rows, self._request, self._drafter = graph, rows, request, drafter
        self._recall, self._room = request.config.recall, request.room
        self.splits = rows.splits if request.may_split else {}
        self.keeps_batchnorm = request.batchnorm != "per_micro_batch" and any(map(is_live, rows.splits))
        self.must_recompute = request.recompute is True and bool(graph.heads)

    # Ways

    def whole(self) -> Iterator[Draft]:
        yield self._draft(self._sketch({}))

    def fixed_parts(self) -> Iterator[Draft]:
        sketch = self._sketch(self._rows.splits)
        yield from self._in_parts(self._with_lean_parts(sketch) if self.must_recompute else sketch, is_fixed=True)

    def fixed_layers(self, is_offloaded: bool = False) -> Iterator[Draft]:
        yield from self._layered(self._rows.splits, is_offloaded, is_fixed=True)

    def parts_after_coupling(self) -> Iterator[Draft]:
        """Keeping a fused RNN whole also keeps the dropout that plain Gluon would draw."""
        most = None if self.keeps_batchnorm else _MOST_COUPLED_PARTS
        yield from self._in_parts(self._sketch(self._after_coupling), most_parts=most)

    def parts(self, is_offloaded: bool = False) -> Iterator[Draft]:
        yield from self._in_parts(self._sketch(self.splits)._replace(offloaded=float(is_offloaded)))

    def finer_parts(self) -> Iterator[Draft]:
        yield from self._in_parts(self._sketch(self._finer_splits), finest=True)

    def checkpoints(self, is_offloaded: bool = False) -> Iterator[Draft]:
        yield self._with_checkpoints(self._sketch({}), is_offloaded)

    def checkpoints_then_parts(self, is_offloaded: bool = False) -> Iterator[Draft]:
        if 0 < len(self._after_coupling) < len(self.splits):
            yield from self._with_checkpoints_and_parts(self._sketch(self._after_coupling), is_offloaded)

    def checkpoints_beside_parts(self) -> Iterator[Draft]:
        """For graphs in which some stretches cannot be cut."""
        sketch = self._sketch(self.splits)
        if self._drafter.large_stretches(sketch, self._room, in_parts=False):
            yield from self._with_checkpoints_and_parts(sketch, is_offloaded=False)

    def parts_with_checkpoints(self) -> Iterator[Draft]:
        sketch = self._sketch(self.splits)
        for draft in itertools.islice(self._in_parts(self._with_lean_parts(sketch), widens=False), 2):
            sized = sketch._replace(sizes=self._drafter.sketch_of(draft).sizes)
            yield self._with_checkpoints(sized, in_parts=True) if draft.fits(self._room) else draft

    def layers_where_needed(self, is_offloaded: bool = False) -> Iterator[Draft]:
        """Only stretches with large arrays go layer by layer. The rest runs whole, with checkpoints."""
        tried = {0, len(self.splits)}
        for share in _LAYERED_FROM:
            if len(splits := self._with_arrays_over(share * self._room)) not in tried:
                tried.add(len(splits))
                sketch = self._layered_sketch(splits, is_offloaded)._replace(offloaded=float(is_offloaded))
                yield from (drafts := list(self._with_checkpoints_and_parts(sketch, is_offloaded)))
                if any(draft.fits(self._room) for draft in drafts):
                    return

    def layers(self, is_offloaded: bool = False) -> Iterator[Draft]:
        yield from self._layered(self.splits, is_offloaded)

    def finer_layers(self, is_offloaded: bool = False) -> Iterator[Draft]:
        """A BatchNorm may have other rows than the batch's, as in a tower over all items."""
        if any(is_live(node) and split != self.splits.get(node) for node, split in self._finer_splits.items()):
            yield from self._layered(self._finer_splits, is_offloaded, finest=True)

    def regions(self, is_offloaded: bool = False) -> Iterator[Draft]:
        yield from Samples(self._graph, self._request, self._drafter).drafts(is_offloaded)

    # Which operators are cut

    def _sketch(self, splits: Splits) -> Sketch:
        is_exact = self._request.batchnorm != "per_micro_batch"
        return Sketch(self._graph, {node: split for node, split in splits.items() if not (is_exact and is_live(node))})

    def _layered_sketch(self, splits: Splits, is_offloaded: bool) -> Sketch:
        """A card computes far faster than it transfers."""
        again = is_offloaded and self._request.config.backend.gpu
        key = layer_by_layer, self._graph, again, *splits.items()
        graph, splits = self._recall(key, lambda: layer_by_layer(self._graph, splits, again))
        return Sketch(graph, {node: split for node, split in splits.items() if not is_live(node)})

    @functools.cached_property
    def _after_coupling(self) -> Splits:
        graph = self._graph
        coupling = (node for node in graph.nodes if graph.runs_once(node) or (self.keeps_batchnorm and is_live(node)))
        before = ancestors(node.outputs[0] for node in coupling)
        return {node: split for node, split in self.splits.items() if node not in before}

    @property
    def _finer_splits(self) -> Splits:
        graph, batch = self._graph, max(self._rows.batches.values(), default=1)
        return self._recall((assign_rows, graph, batch), lambda: assign_rows(graph, finer_than=batch)).splits

    def _with_arrays_over(self, nbytes: float) -> Splits:
        nodes = self._graph.nodes
        large = [at for at, node in enumerate(nodes) if any(v.nbytes > nbytes for v in (*node.inputs, *node.outputs))]
        gaps = (range(before, after) for before, after in zip(large, large[1:]) if after - before <= _SHORT_GAP)
        chosen = sorted({*large, *itertools.chain(*gaps)})
        return {nodes[at]: self.splits[nodes[at]] for at in chosen if nodes[at] in self.splits}

    # Searches

    def _draft(self, sketch: Sketch) -> Draft:
        return self._drafter.draft(sketch, self._request.config)

    def _layered(
        self, splits: Splits, is_offloaded: bool, is_fixed: bool = False, finest: bool = False
    ) -> Iterator[Draft]:
        """With ever less offloaded, while that fits and is faster."""
        sketch, best = self._layered_sketch(splits, is_offloaded), None
        for share in _OFFLOADED_SHARES if is_offloaded else (0.0,):
            drafts = list(self._in_parts(sketch._replace(offloaded=share), is_fixed=is_fixed, finest=finest))
            yield from drafts
            cost = min((each.program.demand.cost for each in drafts if each.fits(self._room)), default=None)
            if cost is None or (best is not None and cost >= best):
                return
            best = cost

    def _sizes(self, size: int, longest: int, is_fixed: bool, multiple: int = 1) -> Sizes:
        """All stages are cut in the same proportion."""

        @functools.lru_cache(maxsize=None)
        def sizes(count: int) -> tuple[int, ...]:
            most, fixed = -(-count * size // longest), self._request.micro_batches.get(count)
            if fixed is not None and (is_fixed or fixed <= most):
                return fixed_sizes(count, fixed)
            return sizes_in_multiples(count, most, multiple if multiple <= most < count else 1)

        return sizes

    def _in_parts(
        self,
        sketch: Sketch,
        is_fixed: bool = False,
        most_parts: int | None = None,
        finest: bool = False,
        widens: bool = True,
    ) -> Iterator[Draft]:
        """The fewest parts that fit, and rivals that a card may run faster. If none fit, the most."""
        room, counts = self._room, {split.count for split in sketch.splits.values()}
        if not counts:
            yield from [self._draft(sketch)] * is_fixed
            return
        longest = 0 if finest else max(self._rows.batches.values(), default=0)
        longest = longest if longest > 1 else max(counts)

        def attempt(size: int, multiple: int = 1) -> Draft:
            return self._draft(sketch._replace(sizes=self._sizes(size, longest, is_fixed, multiple)))

        if is_fixed and (attempt(longest).fits(room) or len(counts) == 1):
            yield attempt(longest)
            return
        size, best = _largest_that_fits(part_sizes(longest, most_parts or longest) or [longest], attempt, room)
        rivals = [best]
        if self._request.config.backend.gpu and best.fits(room):
            # Each further size costs a search for algorithms, and blocks that the pool cannot reuse.
            divisor = next(each for each in range(size, 0, -1) if longest % each == 0)
            rivals = [attempt(divisor)] + [best] * (divisor < _NEARLY * size)
            if size > timing.TILE and divisor % timing.TILE:
                rivals += [attempt(most, timing.TILE) for most in (size, round_up(size, timing.TILE))]
            if sketch.offloaded and 1 < divisor > longest / _ENOUGH_PARTS:
                rivals.append(attempt(-(-longest // _ENOUGH_PARTS)))
            rivals += [best] * (not any(each.fits(room) for each in rivals))
        yield from dict.fromkeys(rivals)
        if widens and not self._request.micro_batches and not sketch.offloaded and rivals[0].fits(room):
            yield from self._widened(rivals[0])

    def _widened(self, draft: Draft) -> Iterator[Draft]:
        """With fewer parts for each stage that has the room for them."""
        parted = [stage for stage in draft.program.stages if stage.sizes]
        if len(parted) < 2 or draft.program.splits_batchnorm or len(draft.program.graph.busy_devices) > 1:
            return
        factors = dict.fromkeys(parted, 1 << 30)
        for step, (spare, own) in zip(draft.steps, draft.spare_and_own(self._room)):
            if step.stage in factors:
                factors[step.stage] = min(factors[step.stage], 1 + spare // max(1, own))
        wider = {
            stage.nodes[0]: equal_sizes(sum(sizes), max(2, len(sizes) >> (factor.bit_length() - 1)))
            for stage, factor in factors.items()
            if (sizes := stage.sizes) and factor > 1 and len(sizes) > 2
        }
        if wider:
            yield self._draft(self._drafter.sketch_of(draft)._replace(own_sizes=wider))

    def _with_lean_parts(self, sketch: Sketch) -> Sketch:
        options = self._drafter.layouts(sketch, 0, in_parts=True)
        return sketch._replace(layouts={first: layouts[0] for first, layouts in options.items()})

    def _with_checkpoints_and_parts(self, sketch: Sketch, is_offloaded: bool) -> Iterator[Draft]:
        """The parts are sized beside the leanest checkpoints, which then get what room is left."""
        options = self._drafter.layouts(sketch, self._room, may_offload=is_offloaded)
        lean = sketch._replace(layouts={first: layouts[0] for first, layouts in options.items()})
        drafts = list(self._in_parts(lean))
        if not (fitting := [draft for draft in drafts if draft.fits(self._room)]):
            yield from drafts
            return
        sized = self._drafter.sketch_of(min(fitting, key=lambda draft: draft.program.demand.cost))
        yield (best := self._with_checkpoints(sized, is_offloaded))
        for share in _OFFLOADED_SHARES[1:] if sketch.offloaded else ():
            if not (draft := self._draft(self._drafter.sketch_of(best)._replace(offloaded=share))).fits(self._room):
                return
            yield draft

    def _with_checkpoints(self, sketch: Sketch, may_offload: bool = False, in_parts: bool = False) -> Draft:
        """The fastest layouts of the large stretches that fit, or else the leanest."""
        options = self._drafter.layouts(sketch, self._room, may_offload, in_parts)
        if not options:
            return self._draft(sketch)
        widest = max(options.values(), key=lambda layouts: layouts[-1].need)
        most = widest[-1].need * (_ALWAYS_RECOMPUTED if self.must_recompute else 1)
        if not in_parts:
            most = min(most, 1.5 * self._room * len(self._graph.busy_devices))
        needs = [each.need for each in widest if each.need <= most and self._request.spares_time] or [widest[0].need]

        def attempt(at: int) -> Draft:
            return self._draft(sketch._replace(layouts=_within_share(options, needs[at] / max(1, widest[-1].need))))

        return _last_that_fits(len(needs), attempt, self._room)


def _within_share(options: Mapping[Node, Sequence[Layout]], share: float) -> dict[Node, Layout]:
    """For each stretch, the fastest layout that needs no more than that share of what its very fastest does."""
    return {
        first: next((each for each in reversed(layouts) if each.need <= share * layouts[-1].need + 1), layouts[0])
        for first, layouts in options.items()
    }


def _last_that_fits(count: int, attempt: Callable[[int], Draft], room: int) -> Draft:
    """Or else the leanest of the first few: their needs rise by a rough model, so that may not be the first."""
    low, high, best = -1, count, None
    while high - low > 1:
        middle = (low + high) // 2
        if (draft := attempt(middle)).fits(room):
            low, best = middle, draft
        else:
            high = middle
    if best is not None:
        return best
    first = [attempt(at) for at in range(min(count, _AMONG_THE_LEANEST))]
    return next((draft for draft in reversed(first) if draft.fits(room)), None) or leanest(first)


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
