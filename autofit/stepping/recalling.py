"""Recognises a backward pass that repeats an earlier one by the script's own calls, without looking inside them.

Finding a step's graph takes Python's time for each of its operators, while the device stands idle. A hybridized net is
one call, however many operators it has. The key holds all that `gather` reads of the calls and their tensors.
"""

from __future__ import annotations

import collections
import copy
from dataclasses import replace
from typing import Callable, Hashable, NamedTuple, Sequence

from ..graph import traits
from ..graph.nodes import Value
from ..internals.blocks import has_sparse_gradient
from ..tracing.tape import Call, Invocation, Tensor, calls_behind
from .work import Backward, Work

_MOST_RECALLED = 128


class _Outline:
    """The script's calls that bear on a backward pass, and their tensors and invocations, each with its number."""

    def __init__(self, backward: Backward, held: Sequence[Tensor], owed: Sequence[Call]) -> None:
        roots = [*backward.heads, *held, *(tensor for call in owed for tensor in call.inputs)]
        self.calls = sorted({*calls_behind(roots, lambda _: True), *owed}, key=lambda call: call.serial)
        self.tensors = list(dict.fromkeys(t for call in self.calls for t in (*call.inputs, *call.living_outputs)))
        self.invocations = list(dict.fromkeys(call.entry[0] for call in self.calls if call.entry))
        self.numbers: dict[object, int] = {}
        for group in self.calls, self.tensors, self.invocations:
            self.numbers.update({each: at for at, each in enumerate(group)})
        is_usual = all(map(_is_untouched, self.calls)) and all(map(_is_plain, self.tensors))
        self.key = self._key(backward, owed) if is_usual and all(each in self.numbers for each in roots) else None

    def _key(self, backward: Backward, owed: Sequence[Call]) -> Hashable:
        number, request = self.numbers.get, backward.request
        calls = [
            (
                traits.plan_key(call.op) if call.body is None else call.body.template.serial,
                (call.recording, call.training, call.is_view, call in owed),
                call.entry and (number(call.entry[0]), call.entry[0].is_bare, call.entry[1]),
                (*map(number, call.inputs), *map(number, call.outputs), *call.specs),
            )
            for call in self.calls
        ]
        params: dict[object, int] = {}
        tensors = [
            (
                (each.spec, each.requires_grad, each.in_graph, each.is_leaf),
                (each.is_leaf or (each.is_held, each.is_rematerialized, each.data is None)),
                (p := each.param) is not None and (p.name, params.setdefault(p, len(params)), has_sparse_gradient(p)),
            )
            for each in self.tensors
        ]
        heads = [(number(head), gradient is None) for head, gradient in zip(backward.heads, request.head_grads)]
        return request.train_mode, *calls, *tensors, *heads


def _is_untouched(call: Call) -> bool:
    return not (call.inner or call.mask or call.result or call.reads_ahead or call.has_moved_statistics)


def _is_plain(tensor: Tensor) -> bool:
    """Whether the script has left it alone, and the tape shows all that its gradient reaches."""
    if tensor.is_leaf:
        return tensor.rewritten is None and (tensor.param is not None or not tensor.in_graph)
    return tensor.call is not None and not tensor.is_overwritten


class _Recalled(NamedTuple):
    """Work that holds nothing of the script's, with the numbers of what it stood for."""

    work: Work
    calls: Sequence[int | Call]  # an operator inside a compiled call has a stand-in
    tensors: Sequence[int | None]
    invocations: Sequence[int]
    held: Sequence[int]
    seeds: Sequence[tuple[Value, int | None, float]]  # with the number of the head that has the gradient, if any


class Recaller:
    def __init__(self) -> None:
        self._known: collections.OrderedDict[Hashable, _Recalled] = collections.OrderedDict()

    def work(
        self, backward: Backward, detached: Sequence[Tensor], owed: Sequence[Call], gather: Callable[[], Work]
    ) -> Work:
        """What `gather` would give."""
        if backward.request.retain or backward.request.variables:
            return gather()
        held = [tensor for tensor in detached if tensor.is_held and not tensor.is_leaf]
        outline = _Outline(backward, held, owed)
        if outline.key is None:
            return gather()
        if (known := self._known.get(outline.key)) is not None:
            return _rebound(known, outline, backward, gather)
        work = gather()
        if _stays_outside(work, outline, held):
            self._known[outline.key] = _stripped(work, outline, backward)
            if len(self._known) > _MOST_RECALLED:
                self._known.popitem(last=False)
        return work


def keeps_all(work: Work, held: Sequence[Tensor]) -> bool:
    """Whether the work computes each of those, so that no call outlives it."""
    extras = {work.snapshot.tensors[value.origin or 0] for value in work.graph.extras}
    return all(tensor in extras and tensor in work.held for tensor in held if tensor.data is None)


def _stays_outside(work: Work, outline: _Outline, held: Sequence[Tensor]) -> bool:
    """Whether nothing inside a compiled call is needed after the run."""
    if not any(call.body for call in outline.calls):
        return True
    extras = (work.snapshot.tensors[value.origin or 0] for value in work.graph.extras)
    return not work.graph.lasting and keeps_all(work, held) and all(each in outline.numbers for each in extras)


def _stand_in(call: Call) -> Call:
    other = Call(call.op, (), call.recording, call.training)
    other.specs, other.block, other.line = call.specs, call.block, call.line
    return other


def _stripped(work: Work, outline: _Outline, backward: Backward) -> _Recalled:
    numbers, snapshot = outline.numbers, work.snapshot
    heads = {id(gradient): at for at, gradient in enumerate(backward.request.head_grads)}
    bare = replace(work, snapshot=snapshot.rebound([], [], []), seeds=[], held=[], with_fewer_extras=lambda: bare)
    vars(bare).update(key=work.key, device_groups=work.device_groups)
    return _Recalled(
        bare,
        [numbers[call] if call in numbers else _stand_in(call) for call in snapshot.calls],
        [numbers.get(tensor) for tensor in snapshot.tensors],
        [numbers[each] for each in snapshot.invocations],
        [numbers[tensor] for tensor in work.held],
        [(value, None, seed) if isinstance(seed, float) else (value, heads[id(seed)], 0) for value, seed in work.seeds],
    )


def _rebound(known: _Recalled, outline: _Outline, backward: Backward, gather: Callable[[], Work]) -> Work:
    work, tensors = copy.copy(known.work), outline.tensors
    invocations: list[Invocation] = [outline.invocations[at] for at in known.invocations]
    work.snapshot = work.snapshot.rebound(
        [outline.calls[each] if isinstance(each, int) else each for each in known.calls],
        [None if at is None else tensors[at] for at in known.tensors],
        invocations,
    )
    work.seeds = [(value, seed if at is None else backward.request.head_grads[at]) for value, at, seed in known.seeds]
    work.held, work.is_recalled = [tensors[at] for at in known.held], True
    work.with_fewer_extras = lambda: gather().with_fewer_extras()
    return work
