"""The state of one try at a program, which all its executors share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Hashable, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..graph.nodes import Node, Operator, Value
from ..internals import graphs
from ..internals.arrays import spec_of, unallocated
from ..planning.program import Step
from ..tracing.snapshots import Snapshot
from . import batchnorm
from .away import HostSums, Lookup
from .gradients import ParameterSums
from .masks import Mask
from .offloading import Spill
from .pacing import Lane
from .parts import Stored


@dataclass
class Recording:
    """A forward pass whose backward pass is still to come."""

    is_by_position: bool = False  # its arrays go by their place in one node, and not by their values
    outputs: dict[Any, NDArray] = field(default_factory=dict)
    buffers: dict[Any, NDArray] = field(default_factory=dict)  # where the inputs' gradients will be
    rewrites: list[tuple[NDArray, NDArray]] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    is_reusable: bool = False  # backward leaves it whole
    is_spent: bool = False
    tensors: Sequence[Any] = ()
    is_compiled: bool = False  # all of it but some views
    not_in_place: Sequence[str] = ()  # operators whose backward pass must not write over its gradient


def record_once(run: Callable[..., Sequence[NDArray]], inputs: Sequence[NDArray], flowing: Sequence[int]) -> Recording:
    """Of one node, by the positions of its inputs and outputs. It touches no parameter's buffer."""
    recording, inputs = Recording(is_by_position=True), [array.detach() for array in inputs]
    for at in flowing:
        with mx.autograd.pause():
            recording.buffers[at] = (
                mx.nd.zeros_like(inputs[at]) if inputs[at].stype != "default" else unallocated(spec_of(inputs[at]))
            )
        inputs[at] = graphs.as_variable(inputs[at], recording.buffers[at])
    recording.outputs = dict(enumerate(run(*inputs)))
    return recording


@dataclass
class Run:
    """One try at a program. Nothing of it reaches the tape unless the try succeeds."""

    snapshot: Snapshot
    sums: ParameterSums
    spill: Callable[[str], Spill]
    on_host: HostSums
    train_mode: bool = True
    retain: bool = False
    compiles: bool = True  # where the plan does
    before_each: Callable[[Node], None] | None = None  # is shown each operator that is not compiled
    statistics: batchnorm.Statistics = field(default_factory=batchnorm.Statistics)
    masks: dict[Hashable, Mask] = field(default_factory=dict)
    states: dict[tuple[Value, int], NDArray] = field(default_factory=dict)  # of scans, at the start of each part
    terms: dict[tuple[Value, int | None], NDArray] = field(default_factory=dict)  # of a log-sum-exp; None has the total
    results: dict[int, Recording] = field(default_factory=dict)
    places: list[Stored] = field(default_factory=list)
    lanes: dict[str, Lane] = field(default_factory=dict)
    leaves: dict[Step, dict[Value, NDArray]] = field(default_factory=dict)  # those that are alike in all its parts
    is_forward_only: bool = False
    runs_ahead: bool = False  # the script's thread queues work while earlier work runs
    has_left_the_plan: bool = False  # MXNet's own backward pass has begun, and cannot run again
    restore: Callable[[], None] | None = None  # the state that operators move by themselves

    def lane(self, device: str) -> Lane:
        if device not in self.lanes:
            self.lanes[device] = Lane(device, self.runs_ahead)
        return self.lanes[device]

    def operator(self, node: Node) -> Operator:
        """The node's operator, with the numbers of this step."""
        return node.op.bound(self.snapshot.calls[node.origin].op)

    def last_arrays(self) -> list[NDArray]:
        """All of the queued work leads to these."""
        return [*(lane.mark for lane in self.lanes.values()), *self.statistics.vectors, *self.sums.buffers(self.sums)]

    def wait(self) -> None:
        recovery.wait()
        for lane in self.lanes.values():
            lane.close()

    def close(self) -> None:
        self.leaves.clear()
        self.states.clear()
        self.terms.clear()
        while self.places:
            self.places.pop().close()

    def has_overwritten(self) -> bool:
        """Whether a second try would lack something."""
        is_spent = any(call.result and call.result.is_spent for call in self.snapshot.calls)
        return self.sums.has_overwritten or self.on_host.has_overwritten or self.has_left_the_plan or is_spent

    def discard(self) -> None:
        self.statistics, self.masks, self.results, self.leaves = batchnorm.Statistics(), {}, {}, {}
        if self.restore is not None:
            self.restore()
