"""The memory of a forward and a backward pass."""

from __future__ import annotations

import collections
from typing import AbstractSet, Hashable, Iterable, Mapping, NamedTuple, Sequence

from ...sizes import KIB, MIB
from .. import traits
from ..kernels.backend import SLAB, Backend
from ..kernels.mkldnn import generated_code
from ..nodes import Compiled, Node, Value
from ..operators import record_of
from .allocation import Allocation, Launch, Phase, Timeline, in_order_of_readiness, most_at_once, timeline
from .backward import BackwardPass
from .forward import ForwardPass, Launches

_GRAPH = 12 * KIB  # for each operator of a compiled graph, in the host's memory
_DROPOUT_STATES = 4 * MIB  # cuDNN's, of which MXNet uses four in turn


class Footprint(NamedTuple):
    """In bytes. A steady step peaks at `max(forward, backward) + copies * workspace + cached`."""

    forward: int  # the peak during forward
    held: int  # after forward: what is saved for backward, and the outputs
    backward: int  # the peak during backward, with what is still held; 0 without heads
    static: int  # the part of those three that static_alloc keeps for good
    workspace: int  # one copy of MXNet's temporary space
    caches: Mapping[Hashable, int]  # what MKLDNN and cuDNN keep for each distinct shape, whichever pass has met it
    timelines: Sequence[Timeline] = ()  # one for each order in which the engine may run it

    @property
    def blocks(self) -> collections.Counter[int]:
        """How many arrays of each size exist at one time, at most."""
        found: collections.Counter[int] = collections.Counter()
        for each in self.timelines:
            found |= most_at_once(each.lives)
        return found

    def peak_with(self, heads: Sequence[Value]) -> int:
        """Of a step's arrays, with the gradients from which backward starts."""
        return max(self.forward, self.backward + sum(head.nbytes for head in heads))

    @property
    def cached(self) -> int:
        return sum(self.caches.values())


def _fixed(nodes: Sequence[Node], backend: Backend) -> Mapping[Hashable, int]:
    if not backend.gpu:
        primitives = ((node, record_of(node.op).mkldnn) for node in nodes)
        return generated_code(primitives, backend) if backend.mkldnn and nodes else {}
    # The driver's last slab of small arrays is partly empty.
    nbytes = SLAB + _DROPOUT_STATES * any(traits.is_random(node.op, node.training) for node in nodes)
    return {nbytes: nbytes}


def _when_ahead(phases: Sequence[Phase], backend: Backend) -> Timeline:
    """Python may push all steps before the engine has run the first. Then part of backward may even precede forward."""
    steps = in_order_of_readiness([step for phase in phases for step in phase.steps if phase.is_work or step.writes])
    # A GPU has two worker threads.
    return timeline([Phase(1, steps=steps + phases[-1].steps)], backend.allocated, overlap=backend.gpu)


def footprint(
    nodes: Sequence[Node],
    backend: Backend,
    *,
    outputs: Iterable[Value],
    heads: Iterable[Value] = (),
    record: bool = True,
    eager: bool = False,
    adding: AbstractSet[Value] = frozenset(),
    compiled: Mapping[Node, Compiled] = {},
    variables: AbstractSet[Value] | None = None,
) -> Footprint:
    """Counts what the nodes make: not what they only read, nor its gradient buffers, nor the heads' gradients.

    The caller holds `outputs` to the end, and starts backward from `heads`. `adding` are the inputs whose `grad_req`
    is "add". The nodes run one by one, with reshapes as views, unless they are `compiled`. `eager` runs them as
    plain Gluon would. With `variables` the caller has let go of the heads before backward starts: then their gradients
    are counted too, while they last, and so are the new gradients of those inputs.
    """
    outputs, heads = list(outputs), list(heads)
    program = Launches(nodes, backend, eager, compiled)
    arriving = {head: Allocation(head.nbytes) for head in heads}
    if variables is not None:
        program.phases.append(Phase(1, steps=[Launch((), list(arriving.values()))], is_work=False))
    forward = ForwardPass(program, outputs + heads, record)
    program.hold(forward.tensors(heads))
    held = forward.tensors(outputs) + [tensor for saved in forward.saved.values() for tensor in saved]
    # A compiled graph saves its outputs, until its whole backward pass has been queued.
    held += (saved := forward.tensors(forward.compiled_outputs) if compiled and forward.flowing else [])
    program.hold(held)
    end = len(program.phases)
    reached = BackwardPass(program, forward, arriving, adding, variables or set()).reached if heads else {}
    unreached = [tensor for node, saved in forward.saved.items() if node not in reached for tensor in saved]
    program.hold(forward.tensors(outputs) + unreached + saved * (variables is None))
    timelines = [timeline(program.phases, backend.allocated)]
    peaks, static, _ = timelines[0]
    during_forward, during_backward = max(peaks[:end]), max(peaks[end - 1 :]) if heads else 0
    if heads and not program.has_graphs and backend.backward_bulk <= 1:
        timelines.append(_when_ahead(program.phases, backend))
        during_backward = max(during_backward, timelines[-1].peaks[0])
    elif not any(phase.compiled for phase in program.phases):
        timelines.append(_when_ahead(program.phases[:end], backend))
        during_forward = max(during_forward, timelines[-1].peaks[0])
    # MKLDNN asks for twice what its hungriest operator has needed.
    workspace = 2 * program.reordered + backend.allocated(program.workspace)
    caches = {**program.cached, **_fixed(nodes, backend)}
    if compiled and not backend.gpu:
        caches[tuple(node.origin for node in compiled), record, nodes[0].outputs[0].spec] = _GRAPH * len(compiled)
    # If the caller waits before backward, a compiled graph holds on to its outputs meanwhile.
    lingering = set(forward.tensors(forward.compiled_outputs if record else ())) - set(held)
    waiting = peaks[end - 1] + sum(backend.allocated(tensor.nbytes) for tensor in lingering)
    return Footprint(max(during_forward, waiting), waiting, during_backward, static, workspace, caches, timelines)


def saved_bytes(nodes: Sequence[Node], backend: Backend) -> list[int]:
    """What each node adds to all that is held for backward. An array counts for the first node that saves it."""
    saved = ForwardPass(Launches(nodes, backend, eager=False), (), record=True).saved
    counted: set[Allocation] = set()
    found = []
    for node in nodes:
        new = set(saved.get(node, ())) - counted
        counted |= new
        found.append(sum(backend.allocated(tensor.nbytes) for tensor in new))
    return found


def saved_by_maker(nodes: Sequence[Node], backend: Backend) -> tuple[list[int], set[Value]]:
    """The bytes that each node makes and that are held for backward, and the values among those."""
    forward = ForwardPass(Launches(nodes, backend, eager=False), (), record=True)
    uncounted = {tensor for tensors in forward.saved.values() for tensor in tensors}
    values = {value for node in nodes for value in node.outputs if not uncounted.isdisjoint(forward.tensors([value]))}
    found = []
    for node in nodes:
        new = uncounted.intersection([*forward.tensors(node.outputs), forward.hidden.get(node)])
        uncounted -= new
        found.append(sum(backend.allocated(tensor.nbytes) for tensor in new))
    return found, values


def wrong_in_place(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """Those of one compiled graph whose gradient plain MXNet would get wrong."""
    program = Launches(nodes, Backend(gpu=False, mkldnn=False), eager=True)
    heads = {value: Allocation(value.nbytes) for value in outputs if value.requires_grad}
    found = BackwardPass(program, ForwardPass(program, outputs, record=True), heads, frozenset(), frozenset()).in_place
    return [node for node in found if record_of(node.op).is_wrong_in_place(node.op) and node.inputs[1].requires_grad]
