"""The values and gradients that a program stores between its steps, on the device or off it."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping

import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Value
from ..graph.operators.own import LOGSUMEXP
from ..graph.rematerialization import TRIFLE
from ..internals import graphs, places
from ..internals.compiling import compiled
from ..planning.program import Program, Step
from ..planning.scheduling import is_spilled
from . import softmax
from .away import in_place
from .offloading import InNumpy
from .parts import Borrowed, Filled, InMemory, OverlappingSums, Span, Stored, added, cast, larger, plain, scaled
from .run import Run


class Values:
    """The script's own arrays are looked up when they are first read, and are never written to."""

    def __init__(self, program: Program, run: Run) -> None:
        self._program, self._run = program, run
        self.stored: dict[Value, Stored] = {}
        self.gradients: dict[Value, Stored] = {}
        self.rewritten: dict[Value, Stored] = {}  # what the script has written to a leaf since forward read it
        self.at_hand: dict[Value, NDArray] = {}  # offloaded values that are on the device for the next step
        # What takes the parts of those gradients that the present step writes for the first time.
        self._filling: dict[Value, Callable[..., None]] = {}
        self._overlaps: list[OverlappingSums] = []

    def __getitem__(self, value: Value) -> Stored:
        if value not in self.stored:
            tensor = self._run.snapshot.tensor_of(value)
            assert tensor.data is not None
            self.stored[value] = self._of_the_scripts(value, tensor.data)
            if tensor.rewritten is not None:
                self.rewritten[value] = self._of_the_scripts(value, tensor.rewritten)
        return self.stored[value]

    def _of_the_scripts(self, value: Value, array: NDArray) -> Stored:
        array = graphs.detached(array)
        if places.is_off_the_card(array):
            return in_place(value, array, self._run.lane(value.spec.device))
        return InMemory(value.spec, array if value.name else plain(array, value.spec))

    def whole(self, value: Value) -> NDArray:
        return self.at_hand[value] if value in self.at_hand else self[value].read()

    def fetch_ahead(self, step: Step, arrays: Mapping[Value, NDArray]) -> None:
        """What the step hands on to the next. `arrays` are those that it has on the device."""
        wanted = [value for value in step.hands_on if value in self.stored or value.node is None]
        self.at_hand = {v: graphs.detached(arrays[v]) if v in arrays else self.whole(v) for v in wanted}

    def keep(self, value: Value, array: NDArray) -> None:
        if value in self._program.config.offloaded:
            self.stored[value], self.at_hand[value] = self._place_for(value), array
            self.stored[value].write(array)
        else:
            self.stored[value] = InMemory(value.spec, array)

    def join(self, value: Value, array: NDArray, span: Span) -> None:
        """Takes one part's rows of a value."""
        self.place_of(value).write(array, span)

    def place_of(self, value: Value) -> Stored:
        if value not in self.stored:
            self.stored[value] = self._place_for(value)
        return self.stored[value]

    def reduce(self, value: Value, array: NDArray, reduction: str | None, weight: float, is_last: bool) -> None:
        """Takes one part's term of a value."""
        dtype = np.dtype("float32") if value.spec.dtype == np.float16 else value.spec.dtype
        array = cast(array, dtype) if weight == 1 else scaled(cast(array, dtype), weight)
        if value in self.stored:
            total = self.stored[value].read()
            if reduction == LOGSUMEXP:
                (array,) = compiled(softmax.logsumexp_of_two(), copy=value.spec)([array, total])
            else:
                array = larger(array, total) if reduction == "max" else added(array, total)
        self.stored[value] = InMemory(value.spec, array)
        if is_last:
            self.keep(value, cast(array, value.spec.dtype))
            self._run.terms.update({(value, None): array} if reduction == LOGSUMEXP else {})

    def seed(self, value: Value, gradient: NDArray | float) -> None:
        """Gives a head its gradient."""
        given: Stored = (
            Borrowed(value.spec, gradient.detach())
            if isinstance(gradient, NDArray)
            else Filled(value.spec, gradient, self._run.lane(value.spec.device))
        )
        if value in self.gradients:
            self.add_gradient(value, given.read())
        else:
            self.gradients[value] = given

    def add_gradient(
        self,
        value: Value,
        gradient: NDArray,
        span: Span | None = None,
        is_summed: bool = False,
        is_untidy: bool = False,
    ) -> None:
        """`is_summed` if the same step cuts the value in another way too. `is_untidy` if the spans may overlap."""
        if value in self._run.sums:
            return self._run.sums.add(value, gradient, span)
        if value in self._run.on_host:
            lane = self._run.lane(value.spec.device)
            return self._run.on_host.add(value.origin, gradient, span, not (is_summed or is_untidy), lane)
        if value in self.gradients or is_summed:
            total = self.sum_of(value)
            if span is None and value.spec.dtype == np.float16 == total.spec.dtype and isinstance(total, InMemory):
                wide = value.spec._replace(dtype=np.dtype("float32"))
                total = self.gradients[value] = InMemory(wide, cast(total.array, wide.dtype))
            return self._filling.get(value, total.add)(gradient, span)
        is_away = self.spills_gradient(value)
        if span is None and not is_away:
            self.gradients[value] = InMemory(value.spec, gradient)
            return None
        total = self.gradients[value] = self._offloaded(value) if is_away else InMemory(value.spec)
        if is_untidy:
            self._overlaps.append(sums := OverlappingSums(total, self._run.lane(value.spec.device)))
            self._filling[value] = sums.add
        elif span is not None:
            self._filling[value] = total.write
        return self._filling.get(value, total.write)(gradient, span)

    def sum_of(self, value: Value) -> Stored:
        """The value's gradient so far, to be added to."""
        if value in self._run.on_host:
            return self._run.on_host.sum_of(value.origin, self._run.lane(value.spec.device))
        total = self.gradients.get(value)
        if total is None and self.spills_gradient(value):
            (total := self._offloaded(value)).clear()
        elif total is None:
            total = InMemory(value.spec, Filled(value.spec, 0, self._run.lane(value.spec.device)).read())
        elif isinstance(total, (Filled, Borrowed)):
            total = InMemory(value.spec, total.read().copy())
        self.gradients[value] = total
        return total

    def spills_gradient(self, value: Value) -> bool:
        return is_spilled(value, self._program.config, self._program.parted)

    def end_parts(self) -> None:
        while self._overlaps:
            self._overlaps.pop().finish()

    def on_device(self, values: Iterable[Value], gradients_of: Iterable[Value]) -> list[NDArray]:
        """The whole arrays of those that are there."""
        found = *map(self.stored.get, values), *map(self.gradients.get, gradients_of)
        return [each.array for each in found if each is not None and each.array is not None]

    def end_step(self, step: Step) -> None:
        self._filling.clear()
        if not self._program.config.is_of_a_part:
            self._run.on_host.end_step()
        for value in step.releases:
            self._drop(self.stored.pop(value, None))
        self.drop_heads(step)
        self.at_hand = {value: self.at_hand[value] for value in step.hands_on if value in self.at_hand}

    def drop_heads(self, step: Step) -> None:
        for value in step.heads if step.differentiates and not step.zeros else ():
            self._drop(self.gradients.pop(value, None))

    def _drop(self, stored: Stored | None) -> None:
        if stored in self._run.places:
            self._run.places.remove(stored)
            stored.close()

    def _offloaded(self, value: Value) -> Stored:
        device = value.spec.device
        self._run.places.append(
            self._run.spill(device).place_for(value.spec, self._run.lane(device), self._program.orders.get(value))
        )
        return self._run.places[-1]

    def _place_for(self, value: Value) -> Stored:
        streamed = self._program.graph.streamed
        if value in streamed:
            return InNumpy(value.spec, is_in_a_file=len(streamed) > 1 and value.nbytes > TRIFLE)
        return self._offloaded(value) if value in self._program.config.offloaded else InMemory(value.spec)
