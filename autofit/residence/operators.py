"""Runs the script's and the optimizer's operators on arrays that reside off the card, or that crowd the device.

An operator runs in slices where a rule allows, else whole on the card where that fits, and else on the host. A large
result stays off the card, like the weight that it was made from.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import threading
from typing import AbstractSet, Any, Callable, Container, Iterator, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..graph.nodes import Operator, Spec
from ..graph.operators import record_of
from ..graph.rematerialization import TRIFLE
from ..internals import chunks, graphs, hooks, invoking, places
from ..internals.arrays import context_of, spec_of, unallocated
from ..internals.calling import invoke
from ..internals.hooks import Original
from ..internals.weak_storage import WeakStorage
from ..tracing.templates import outputs_of
from ..tracing.threads import thread
from . import rules
from .decomposing import run_decomposed
from .slices import AT_ONCE, Batch, Pace, Traffic, overlap

_COPY = Operator("_copyto")
_LARGE_SHARE = 1 / 16  # of the room


class _Thread(threading.local):
    batch: Batch | None = None
    gathers = False  # operators wait in the batch for those that follow
    pins = False  # new arrays that are away will last
    staying: Container[str] = ()  # the cards that have room for the arrays that are being made


@functools.lru_cache(maxsize=4096)
def _analysed(
    name: str, attrs: tuple[tuple[str, str], ...], inputs: tuple[Spec, ...], given: tuple[Spec, ...], is_numpy: bool
) -> tuple[Sequence[Spec] | None, rules.Slicing | None]:
    op = Operator(name, dict(attrs))
    if given:
        outputs: Sequence[Spec] | None = given
    elif inputs:
        outputs = outputs_of(op, inputs, is_numpy)
    else:
        found = invoking.infer(invoking.symbol_of(op, 0), {})
        outputs = [Spec(*each, op.attrs["ctx"]) for each in found or ()]
    return outputs, rules.slicing_of(op, inputs, outputs) if outputs else None


def _is_unused(array: NDArray) -> bool:
    """An operator in the engine's queue would hold it too."""
    return array.stype == "default" and not chunks.is_allocated(array) and WeakStorage(array).owners == 1


class Operators:
    def __init__(self, require: Callable[[Sequence[NDArray]], None], room: Callable[[str], int]) -> None:
        """`require` brings arrays to their device for good. `room` is what a device has for slices."""
        # By device, the numbers of elements in the weights of which it has no room for copies.
        self.watched: dict[str, AbstractSet[int]] = {}
        self.traffic: dict[str, Traffic] = {}  # by device, since it was last cleared
        self._require, self._room, self._thread = require, room, _Thread()
        self._patches: contextlib.ExitStack | None = None
        self._paces: dict[str, Pace] = collections.defaultdict(Pace)

    @property
    def has_work(self) -> bool:
        return bool(self.watched or places.away)

    def belongs_away(self, device: str, elements: int) -> bool:
        """Of a new array. Those of plans do not."""
        is_like_a_weight = device.startswith("gpu") and elements in self.watched.get(device, ())
        return is_like_a_weight and device not in self._thread.staying and (self._thread.pins or not thread.is_off)

    def watch(self, device: str, sizes: AbstractSet[int]) -> None:
        """New arrays of these sizes are made on the host."""
        self.watched[device] = sizes
        if not sizes:
            del self.watched[device]
        elif self._patches is None:
            self._patches = contextlib.ExitStack()
            self._patches.enter_context(places.diverting_new_arrays(self.belongs_away, lambda: self._thread.pins))

    def close(self) -> None:
        if self._patches is not None:
            self._patches.close()
        self._patches, self.watched = None, {}

    @contextlib.contextmanager
    def pinning(self, staying: Container[str] = ()) -> Iterator[None]:
        """For making arrays that last. Those for the cards in `staying` are made there."""
        before, self._thread.pins, self._thread.staying = (self._thread.pins, self._thread.staying), True, staying
        try:
            yield
        finally:
            self._thread.pins, self._thread.staying = before

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Inside, this thread's operators on the same slices run together."""
        before, self._thread.gathers = self._thread.gathers, True
        try:
            with contextlib.nullcontext() if before else hooks.before_leaving_operators(self.flush):
                yield
        finally:
            self._thread.gathers = before
            self.flush()

    def flush(self) -> None:
        if (batch := self._thread.batch) is not None:
            self._thread.batch = None
            with mx.autograd.pause(mx.autograd.is_training()):
                moved, before = batch.run(), self.traffic.get(batch.device, Traffic())
            if not self._thread.pins:  # arrays that last are made once
                self.traffic[batch.device] = Traffic(*map(sum, zip(before, moved)))

    def copy(self, source: NDArray, target: NDArray) -> None:
        """Through the card, which is faster than one core of the host."""
        with self.gathering():
            self._run(_COPY, [source], [target])

    # What MXNet is asked

    def invoke(
        self, original: Original, handle: int, arrays: Any, keys: Any, values: Any, out: Any, *flags: bool
    ) -> Any:
        outputs = () if out is None else [out] if isinstance(out, NDArray) else out
        operands = [*arrays, *outputs]
        if mx.autograd.is_recording() and any(map(graphs.takes_gradient, arrays)):
            self.flush()
            self._require(operands)  # MXNet's own graph is to hold them
            return original(handle, arrays, keys, values, out, *flags)
        op = Operator(invoking.operator_name(handle), dict(zip(keys, values)))
        if not self._concerns(op, operands):
            return original(handle, arrays, keys, values, out, *flags)
        with mx.autograd.pause(mx.autograd.is_training()):
            for array in (each for each in outputs if not any(each is read for read in arrays)):
                if (
                    self.belongs_away(str(array.ctx), math.prod(array.shape))
                    and not places.is_away(array)
                    and _is_unused(array)
                ):
                    places.redirect(array, self._thread.pins)
            classic = {id(each): each.as_nd_ndarray() for each in operands}
            made = self._run(op, [classic[id(each)] for each in arrays], [classic[id(each)] for each in outputs])
        if not self._thread.gathers:
            self.flush()
        if out is not None:
            return out
        made = [each.as_np_ndarray() if flags[0] else each for each in made]
        return made[0] if len(made) == 1 and not any(flags[1:]) else made

    def call_compiled(self, original: Original, compiled: Any, *arrays: NDArray, **options: Any) -> Any:
        """A graph that is not traced gets its arrays whole."""
        self.flush()
        out = options.get("out")
        self._require(
            [*(arrays if mx.autograd.is_recording() else ()), *([out] if isinstance(out, NDArray) else out or ())]
        )
        return original(compiled, *map(places.on_its_device, arrays), **options)

    # How it runs

    def _concerns(self, op: Operator, operands: Sequence[NDArray]) -> bool:
        batch = self._thread.batch
        storages = set(map(chunks.storage_of, operands))
        if batch is not None and not (storages.isdisjoint(batch.read) and storages.isdisjoint(batch.written)):
            return True
        if not storages.isdisjoint(places.away) and any(places.is_off_the_card(each) for each in operands):
            return True
        if thread.is_off and not self._thread.pins:
            return False
        if not operands:
            shape = op.get("shape")
            return isinstance(shape, tuple) and math.prod(shape) in self.watched.get(op.attrs.get("ctx", ""), ())
        return any(math.prod(each.shape) in self.watched.get(str(each.ctx), ()) for each in operands)

    def _run(self, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Sequence[NDArray]:
        operands = [*inputs, *outputs]
        if not self._concerns(op, operands):
            return invoke(op, inputs, list(outputs) or None)
        specs, given = tuple(map(spec_of, inputs)), tuple(map(spec_of, outputs))
        devices = {spec.device for spec in (*specs, *given)} or {op.attrs["ctx"]}
        if (
            op.name == _COPY.name
            and (len(devices) > 1 or not self._thread.gathers)
            and specs[0].dtype == given[0].dtype
        ):
            return self._at_once(op, inputs, outputs)
        if len(devices) > 1:  # MXNet raises its own error, unless it is the true devices that agree
            return self._at_once(op, list(map(places.on_its_device, inputs)), outputs)
        if any(spec.stype != "default" for spec in (*specs, *given)):
            return self._on_the_host(op, inputs, outputs, *devices)
        (device,), attrs = devices, tuple(op.attrs.items())
        if not self._thread.gathers and not any(map(places.is_off_the_card, operands)):
            results = () if outputs else _analysed(op.name, attrs, specs, given, mx.is_np_shape())[0]
            if not any(self.belongs_away(device, math.prod(spec.shape)) for spec in results or ()):
                return self._at_once(op, inputs, outputs)  # it makes nothing large, and stays as it is to the last bit
        if (made := run_decomposed(self._run, op, inputs, outputs)) is not None:
            return made
        results, slicing = _analysed(op.name, attrs, specs, given, mx.is_np_shape())
        slicing = self._that_fits(op, slicing, inputs, outputs, results, device) if results else None
        if slicing is None:
            return self._on_the_host(op, inputs, outputs, device)
        made = outputs or [self._result(spec, slicing.reduction is None) for spec in results or ()]
        if (batch := self._thread.batch) is None or not batch.can_take(device, slicing, inputs, made):
            self.flush()
            batch = self._thread.batch = Batch(device, slicing.rows, self._room(device), self._paces[device])
        batch.add(slicing, inputs, made, are_new=not outputs)
        return made

    def _that_fits(
        self,
        op: Operator,
        slicing: rules.Slicing | None,
        inputs: Sequence[NDArray],
        outputs: Sequence[NDArray],
        results: Sequence[Spec],
        device: str,
    ) -> rules.Slicing | None:
        """A lookup is better off on the host, where it touches a few rows."""
        room, record, specs = self._room(device), record_of(op), list(map(spec_of, inputs))
        written = [*outputs, *inputs[record.writes]]
        if record.gathers or record.is_in_place or overlap([*inputs, *outputs], written):
            return None
        away = [spec.nbytes * places.is_off_the_card(array) for spec, array in zip(specs, inputs)]
        total = sum(away) + sum(spec.nbytes for spec in results)
        if slicing is not None:
            uncut = sum(nbytes for nbytes, is_cut in zip(away, slicing.is_cut) if not is_cut)
            if 2 * uncut + AT_ONCE * total / slicing.rows <= room:
                return slicing
        return rules.whole(op, specs) if AT_ONCE * total <= room and any(away) else None

    def _result(self, spec: Spec, may_be_away: bool = True) -> NDArray:
        is_large = spec.nbytes > max(TRIFLE, _LARGE_SHARE * self._room(spec.device)) and spec.device.startswith("gpu")
        if may_be_away and (is_large or self.belongs_away(spec.device, math.prod(spec.shape))):
            return places.new(spec, self._thread.pins)
        return unallocated(spec)

    def _at_once(self, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Sequence[NDArray]:
        self.flush()
        return invoke(op, inputs, list(outputs) or None)

    def _on_the_host(
        self, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray], device: str
    ) -> Sequence[NDArray]:
        operands = [*inputs, *outputs]
        if not any(map(places.is_off_the_card, operands)):
            return self._at_once(op, inputs, outputs)
        self.flush()
        there = {id(each): each if places.is_off_the_card(each) else places.copy_on_host(each) for each in operands}
        op = op.with_attrs(ctx=places.HOST) if "ctx" in op.attrs else op
        made = invoke(op, [there[id(each)] for each in inputs], [there[id(each)] for each in outputs] or None)
        for array in (*outputs, *inputs[record_of(op).writes]):
            if not places.is_off_the_card(array):
                invoke(_COPY, [there[id(array)]], array)
        return outputs or [self._handed_back(each, device) for each in made]

    def _handed_back(self, array: NDArray, device: str) -> NDArray:
        if array.stype != "default":
            return array.copyto(context_of(device))
        target = self._result(spec_of(array)._replace(device=device))
        return places.note(array, device) if places.is_away(target) else invoke(_COPY, [array], target)[0]
