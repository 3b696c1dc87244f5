"""Live BatchNorm: its batch's statistics, and their one update of the running ones.

MXNet moves running statistics in backward, and cuDNN in forward. So a plan never shows them to the operator. It asks
for each part's mean and variance instead, and makes the update itself once the step has succeeded.
"""

from __future__ import annotations

import collections
import math
from typing import Hashable, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Node, Operator, Spec
from ..graph.operators.own import BACKWARD_TRAINS
from ..internals.arrays import context_of, spec_of
from ..internals.calling import invoke
from ..internals.compiling import compiled
from ..internals.graphs import detached
from . import batched, layered
from .parts import Filled, cast

_HAS_CUDNN = mx.runtime.Features().is_enabled("CUDNN")
_JOIN = Operator("Concat", {"dim": 0})


def has_cudnn(device: str) -> bool:
    return _HAS_CUDNN and device.startswith("gpu")


def moves_in_forward(op: Operator, device: str) -> bool:
    return has_cudnn(device) and op.name == "BatchNorm" and not op.get("cudnn_off")


class Measured(NamedTuple):
    """What one run of a BatchNorm has normalised."""

    origin: int
    channels: int
    count: int  # type: ignore[assignment]  # values for each channel

    @staticmethod
    def of(node: Node) -> Measured:
        shape = node.inputs[0].shape
        channels = shape[node.op.get("axis", 1)]
        return Measured(node.origin, channels, math.prod(shape) // channels)


class Moving(NamedTuple):
    """A BatchNorm whose running statistics are to move."""

    origin: int
    op: Operator
    arrays: Sequence[NDArray]  # the running mean and variance
    spec: Spec  # of each


def _read(arrays: Sequence[NDArray], specs: Sequence[Spec]) -> list[np.ndarray]:
    """Vectors, fetched in one transfer for each device and type."""
    places: dict[tuple[str, np.dtype], list[int]] = collections.defaultdict(list)
    for at, spec in enumerate(specs):
        places[spec.device, spec.dtype].append(at)
    found = {}
    for alike in places.values():
        joined, start = invoke(_JOIN, [arrays[at] for at in alike])[0].asnumpy().astype(np.float64), 0
        for at in alike:
            found[at], start = joined[start : start + specs[at].shape[0]], start + specs[at].shape[0]
    return [found[at] for at in range(len(arrays))]


class Update:
    """New running statistics. Making it takes all the memory that it needs, so `apply` cannot fail."""

    def __init__(self, new: Sequence[tuple[NDArray, Spec, np.ndarray]] = ()) -> None:
        groups: dict[tuple[str, np.dtype], list[tuple[NDArray, np.ndarray]]] = collections.defaultdict(list)
        for array, spec, values in new:
            groups[spec.device, spec.dtype].append((array, values))
        self._calls = []
        for (device, dtype), group in groups.items():
            arrays, vectors = zip(*group)
            joined = mx.nd.array(np.concatenate(vectors), context_of(device), dtype)
            self._calls.append((compiled(batched.scattering(tuple(map(len, vectors)))), joined, arrays))

    def apply(self) -> None:
        """Only the first call has an effect."""
        calls, self._calls = self._calls, []
        for graph, joined, arrays in calls:
            graph([joined], list(map(detached, arrays)))


class Statistics:
    """The means and inverse deviations that one run of a program has seen."""

    def __init__(self) -> None:
        self._seen: list[tuple[Sequence[Measured], NDArray]] = []  # each vector has two runs for each BatchNorm
        self._centres: dict[tuple[int, Hashable], NDArray] = {}  # the means of parts, by origin and place
        self._constants: dict[tuple[Spec, int, float], NDArray] = {}
        self.origins: set[int] = set()  # of those that have been seen

    @property
    def vectors(self) -> list[NDArray]:
        return [vector for _, vector in self._seen]

    def _constant(self, spec: Spec, number: float, copy: int = 0) -> NDArray:
        if (key := (spec, copy, number)) not in self._constants:
            with mx.autograd.pause():
                self._constants[key] = Filled(spec, number).read()
        return detached(self._constants[key])  # a backward pass clears the nodes that it has read

    def scratch(self, spec: Spec) -> list[NDArray]:
        """Running statistics for the operator to move, in place of the real ones."""
        return [self._constant(spec, 0, copy) for copy in (1, 2)]

    def note(self, measured: Sequence[Measured], vector: NDArray) -> None:
        self._seen.append((measured, vector))
        self.origins.update([each.origin for each in measured])

    def note_whole(self, node: Node, both: Sequence[NDArray], is_first: bool) -> None:
        """A mean and an inverse deviation that the graph itself has computed."""
        self._note_apart(Measured(node.origin, node.inputs[0].shape[0], 1), both if is_first else ())

    def _note_apart(self, measured: Measured, both: Sequence[NDArray]) -> None:
        if both:
            with mx.autograd.pause():
                self.note([measured], invoke(_JOIN, list(map(detached, both)))[0])

    def normalise(self, node: Node, op: Operator, inputs: Sequence[NDArray], is_first: bool) -> list[NDArray]:
        """BatchNorm's three outputs. Only a pass in predict mode reads the running statistics."""
        with mx.autograd.pause():
            running = [each.copy() for each in inputs[3:]] if BACKWARD_TRAINS in op.attrs else None
        running = running or self.scratch(node.inputs[3].spec)
        outputs = invoke(op.with_attrs(output_mean_var=True), [*inputs[:3], *running])
        self._note_apart(Measured.of(node), outputs[1:] if is_first else ())
        return outputs

    def moments(self, node: Node, start: Hashable, x: NDArray) -> NDArray:
        """A part's mean and mean square."""
        spec = layered.channels_of(node)
        inputs = [detached(x), self._constant(spec, 1), self._constant(spec, 0), *self.scratch(spec)]
        graph = compiled(layered.moments(node.op.get("axis"), node.op.get("eps")), copy=spec.shape)
        with mx.autograd.pause(train_mode=True):
            _, moments, centre, vector = graph(inputs)
        self._centres[node.origin, start] = centre
        self.note([Measured.of(node)], vector)
        return moments

    def moments_gradient(self, node: Node, start: Hashable, x: NDArray, gradient: NDArray) -> NDArray:
        spec = layered.channels_of(node)
        count = self._constant(spec._replace(shape=(1,), dtype=np.dtype("float64")), Measured.of(node).count)
        constants = self._centres[node.origin, start], self._constant(spec, layered.UNIT_VARIANCE), count
        graph = compiled(layered.moments_gradient(node.op.get("axis"), spec.dtype.name), copy=spec.shape)
        with mx.autograd.pause():
            return graph([detached(x), cast(gradient, "float64"), *constants])[0]

    def update(self, moving: Sequence[Moving]) -> Update:
        """`moving` is in the order in which plain Gluon would move them."""
        moving = [each for each in moving if each.origin in self.origins]
        if not moving:
            return Update()
        vectors = self.vectors
        specs = [*map(spec_of, vectors), *(each.spec for each in moving for _ in each.arrays)]
        values = iter(_read([*vectors, *(array for each in moving for array in each.arrays)], specs))
        parts: dict[int, list[tuple[int, np.ndarray]]] = collections.defaultdict(list)
        for (measured, _), vector in zip(self._seen, values):
            start = 0
            for origin, channels, count in measured:
                parts[origin].append((count, vector[start : (start := start + 2 * channels)].reshape(2, channels)))
        latest: dict[int, tuple[NDArray, Spec, np.ndarray]] = {}
        with np.errstate(divide="ignore"):  # an overflow, which plain Gluon passes on in silence too
            for origin, op, arrays, spec in moving:
                momentum = op.get("momentum", 0.9)
                for array, new, old in zip(arrays, _pooled(parts[origin], op, spec.device), values):
                    old = latest[id(array)][2] if id(array) in latest else old
                    latest[id(array)] = array, spec, momentum * old + (1 - momentum) * new
        return Update(list(latest.values()))


def _pooled(parts: Sequence[tuple[int, np.ndarray]], op: Operator, device: str) -> tuple[np.ndarray, np.ndarray]:
    """The whole batch's mean and variance, from each part's count, mean and inverse deviation."""
    total, (mean, inverse) = parts[0]
    if len(parts) > 1:
        counts, both = zip(*parts)
        total, (means, inverse) = sum(counts), np.stack(both, axis=1)
    variance = np.maximum(inverse**-2 - op.get("eps", 1e-3), 0)
    if len(parts) > 1:
        shares = np.divide(counts, total)
        mean = shares @ means
        variance = shares @ (variance + (means - mean) ** 2)
    is_unbiased = moves_in_forward(op, device)  # as cuDNN keeps it
    return mean, variance * (total / max(1, total - 1)) if is_unbiased else variance
