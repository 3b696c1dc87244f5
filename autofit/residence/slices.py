"""Runs a few operators together, slice by slice, on arrays that are too large for the device or reside off it.

Each slice of an array comes to the card once and leaves it once, however many of the operators use it. A result that
nobody holds by then never exists whole. The script's thread only queues the work: fences keep a few slices in flight.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Spec
from ..internals import chunks, fences, graphs, places
from ..internals.arrays import reshaped, spec_of, unallocated
from ..internals.calling import invoke
from ..internals.weak_storage import WeakStorage
from ..sizes import MIB
from .rules import Slicing

_IN_FLIGHT = 3  # slices: one on its way to the card, one at work, and one on its way back
AT_ONCE = _IN_FLIGHT + 1  # the engine frees a slice's arrays a moment after it has let the next one in
_LARGEST_SLICE = 32 * MIB  # of one array; larger ones gain nothing, and delay the first
_MOST_ARRAYS = 8
_COPY, _MARK = Operator("_copyto"), Spec((1,), np.dtype("uint8"))
_COMBINED = {"sum": "elemwise_add", "mean": "elemwise_add", "max": "_maximum", "min": "_minimum", "norm": "_hypot"}


@dataclass(eq=False)
class _Operand:
    """One array, whatever shape each operator sees it in."""

    array: NDArray
    spec: Spec
    is_cut: bool
    is_apart: bool  # its slices are arrays of their own, and no views
    is_fetched: bool
    is_written: bool = False
    first_use: int = 0
    last_use: int = 0

    @property
    def is_held(self) -> bool:
        return WeakStorage(self.array).owners > 1


class _Use(NamedTuple):
    operand: _Operand
    spec: Spec


class _Call(NamedTuple):
    slicing: Slicing
    inputs: Sequence[_Use]
    outputs: Sequence[_Use]


class Traffic(NamedTuple):
    """Bytes between the host and a card, and the number of operators that they moved for."""

    up: int = 0
    down: int = 0
    operators: int = 0


class Pace:
    """Shared by all batches on one device, so that together they take no more memory than one."""

    def __init__(self) -> None:
        self._marks = collections.deque(unallocated(_MARK) for _ in range(_IN_FLIGHT))

    def begin(self, new: Sequence[NDArray]) -> None:
        fences.fence(fences.variables([*new, self._marks[0]]))

    def end(self, leaving: Sequence[NDArray], made: Sequence[NDArray]) -> None:
        fences.fence(fences.variables([*leaving, self._marks[0]]), fences.variables(made))
        self._marks.rotate(-1)


def _is_whole(array: NDArray, spec: Spec) -> bool:
    return chunks.size_of(array) == spec.nbytes


def _of_rows(spec: Spec, rows: int, of: int) -> Spec:
    return spec if rows == of else spec._replace(shape=(rows, *spec.shape[1:]))


def overlap(arrays: Sequence[NDArray], written: Sequence[NDArray]) -> bool:
    """Whether one that is written shares memory with another, and not element by element."""
    storages = set(map(chunks.storage_of, written))
    partial = {id(each): chunks.storage_of(each) for each in arrays if not _is_whole(each, spec_of(each))}
    shared = {(chunks.storage_of(each), id(each) if id(each) in partial else 0) for each in arrays}
    return any(count > 1 and each in storages for each, count in collections.Counter(s for s, _ in shared).items())


class Batch:
    def __init__(self, device: str, rows: int, room: int, pace: Pace) -> None:
        self.device, self._rows, self._room, self._pace = device, rows, room, pace
        self._operands: dict[tuple[int, int], _Operand] = {}  # by storage, and for a part of that by the view's id
        self._views: list[NDArray] = []  # which keep their ids taken
        self._calls: list[_Call] = []
        self.read: set[int] = set()  # storages
        self.written: set[int] = set()

    @staticmethod
    def _key(array: NDArray, spec: Spec) -> tuple[int, int]:
        return chunks.storage_of(array), 0 if _is_whole(array, spec) else id(array)

    def can_take(self, device: str, slicing: Slicing, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> bool:
        """Whether the operator would see in each slice what it would see if it ran after these."""
        if (device, slicing.rows) != (self.device, self._rows):
            return False
        is_related = False
        for at, (array, is_cut) in enumerate(zip((*inputs, *outputs), self._cuts(slicing, outputs))):
            key = self._key(array, spec_of(array))
            known, writes = self._operands.get(key), at >= len(inputs) or at in slicing.written
            is_related |= known is not None
            is_in_step = known is not None and known.is_cut and is_cut and not key[1]
            if not is_in_step and (key[0] in self.written or (writes and key[0] in self.read)):
                return False
            if known is not None and known.is_cut != is_cut:
                return False
        return is_related or sum(each.is_fetched for each in self._operands.values()) < _MOST_ARRAYS

    @staticmethod
    def _cuts(slicing: Slicing, outputs: Sequence[NDArray]) -> list[bool]:
        return [*slicing.is_cut, *[slicing.reduction is None] * len(outputs)]

    def add(self, slicing: Slicing, inputs: Sequence[NDArray], outputs: Sequence[NDArray], are_new: bool) -> None:
        """`are_new` if the outputs have been made for this."""
        uses = []
        for at, (array, is_cut) in enumerate(zip((*inputs, *outputs), self._cuts(slicing, outputs))):
            key, is_input = self._key(array, spec := spec_of(array)), at < len(inputs)
            if key not in self._operands:
                is_away = places.is_off_the_card(array)
                is_apart = is_away or (are_new and not is_input)
                own = _Operand(graphs.detached(array), spec, is_cut, is_apart, is_away and is_input)
                self._operands[key], own.first_use = own, len(self._calls)
                self._views += [array] * bool(key[1])
            operand = self._operands[key]
            operand.last_use = len(self._calls)
            operand.is_written |= not is_input or at in slicing.written
            (self.written if operand.is_written else self.read).add(key[0])
            uses.append(_Use(operand, spec))
        self._calls.append(_Call(slicing, uses[: len(inputs)], uses[len(inputs) :]))

    def _rows_in_a_slice(self, cut: Sequence[_Operand], leaving: Sequence[_Operand], room: int) -> int:
        def at_work(at: int) -> int:
            alive = (e for e in cut if (e.is_fetched or e.first_use <= at) and (at <= e.last_use or e in leaving))
            return sum(each.spec.nbytes for each in alive if each.is_apart)

        # An operator's workspace is at most like its largest array.
        largest = max((each.spec.nbytes for each in cut), default=1)
        peak = AT_ONCE * max(map(at_work, range(len(self._calls)))) + largest
        # A power of two, so that slices of different arrays can use the same blocks of a card's pool.
        nbytes = 1 << max(1, min(_LARGEST_SLICE, room * largest // peak)).bit_length() - 1
        return min(self._rows, max(1, self._rows * nbytes // largest))

    def run(self) -> Traffic:
        operands = list(self._operands.values())
        cut = [each for each in operands if each.is_cut]
        leaving = [each for each in cut if each.is_apart and each.is_written and each.is_held]
        uncut = {each: self._fetched(each) for each in operands if not each.is_cut}
        size = self._rows_in_a_slice(cut, leaving, self._room - sum(e.spec.nbytes for e in uncut if e.is_fetched))
        # The engine would have each download wait for the uploads of the same array, and the other way round.
        in_place = [e for e in leaving if e.is_fetched and size < self._rows and chunks.is_allocated(e.array)]
        sources = {each: chunks.alias(each.array) for each in in_place}
        aliases, bases = fences.variables(sources.values()), fences.variables(each.array for each in sources)
        if sources:
            fences.fence(aliases, bases)
        totals: dict[_Operand, NDArray] = {}
        for start in range(0, self._rows, size):
            self._run_slice(start, min(self._rows, start + size), cut, leaving, sources, uncut, totals)
        for operand, total in totals.items():
            invoke(_COPY, [_cast(total, operand.spec.dtype)], operand.array)
        if sources:
            fences.fence(bases, aliases)
        sent = (each for each in leaving if places.is_off_the_card(each.array))
        up, down = sum(each.spec.nbytes for each in operands if each.is_fetched), sum(each.spec.nbytes for each in sent)
        return Traffic(up, down, len(self._calls))

    def _fetched(self, operand: _Operand) -> NDArray:
        if not operand.is_fetched:
            return operand.array
        self._pace.begin([copy := unallocated(operand.spec)])
        return invoke(_COPY, [operand.array], copy)[0]

    def _run_slice(
        self,
        start: int,
        stop: int,
        cut: Sequence[_Operand],
        leaving: Sequence[_Operand],
        sources: dict[_Operand, NDArray],
        uncut: dict[_Operand, NDArray],
        totals: dict[_Operand, NDArray],
    ) -> None:
        rows = stop - start

        def view(array: NDArray) -> NDArray:
            return array if rows == self._rows else array._slice(start, stop)

        def shaped(use: _Use) -> NDArray:
            operand = use.operand
            array, spec = (
                (parts[operand], _of_rows(use.spec, rows, self._rows)) if operand.is_cut else (uncut[operand], use.spec)
            )
            return array if use.spec.shape == operand.spec.shape else reshaped(array, spec.shape)

        parts = {e: unallocated(_of_rows(e.spec, rows, self._rows)) if e.is_apart else view(e.array) for e in cut}
        self._pace.begin([parts[each] for each in cut if each.is_apart])
        for each in (each for each in cut if each.is_fetched):
            invoke(_COPY, [view(sources.get(each, each.array))], parts[each])
        made = [parts[each] for each in cut if each.is_written and not each.is_apart]
        for at, (slicing, inputs, outputs) in enumerate(self._calls):
            op, arrays = slicing.operator(rows), list(map(shaped, inputs))
            if slicing.reduction is None:
                invoke(op, arrays, list(map(shaped, outputs)) or None)
            else:
                operand, (term,) = outputs[0].operand, invoke(op, arrays)
                totals[operand] = _reduced(totals.get(operand), term, slicing.reduction, rows / self._rows)
                made.append(totals[operand])
            for operand, _ in (*inputs, *outputs):
                if operand.last_use == at and operand not in leaving and at < len(self._calls) - 1:
                    parts.pop(operand, None)
        for each in leaving:
            invoke(_COPY, [parts[each]], view(each.array))
        self._pace.end([array for each, array in parts.items() if each.is_apart], made)


def _cast(array: NDArray, dtype: np.dtype) -> NDArray:
    return array if array.dtype == dtype else invoke(Operator("Cast", {"dtype": dtype.name}), [array])[0]


def _reduced(total: NDArray | None, term: NDArray, reduction: str, share: float) -> NDArray:
    if share == 1:
        return term
    term = _cast(term, np.dtype("float32")) if term.dtype == np.float16 else term
    if reduction == "mean":
        (term,) = invoke(Operator("_mul_scalar", {"scalar": share}), [term])
    return term if total is None else invoke(Operator(_COMBINED[reduction]), [total, term])[0]
