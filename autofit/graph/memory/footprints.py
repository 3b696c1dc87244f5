"""The memory of a forward and a backward pass."""

from __future__ import annotations

from typing import AbstractSet, Iterable, NamedTuple, Sequence

from ..nodes import Node, Value
from .allocation import Tensor, timeline
from .backend import Backend
from .mkldnn import FOR_KERNELS
from .program import Program


class Footprint(NamedTuple):
    """In bytes. A steady step peaks at `max(forward, backward) + copies * workspace + cached`."""

    forward: int  # the peak during forward
    held: int  # after forward: what is saved for backward, and the outputs
    backward: int  # the peak during backward, with what is still held; 0 without heads
    static: int  # the part of those three that static_alloc keeps for good
    workspace: int  # one copy of MXNet's temporary space
    cached: int  # what MKLDNN and cuDNN keep for each distinct shape


def footprint(
    nodes: Sequence[Node],
    backend: Backend,
    *,
    outputs: Iterable[Value],
    heads: Iterable[Value] = (),
    record: bool = True,
    as_written: bool = False,
    adding: AbstractSet[Value] = frozenset(),
) -> Footprint:
    """Counts what the nodes make: not what they only read, nor its gradient buffers, nor the heads' gradients.

    The caller holds `outputs` to the end, and starts backward from `heads`. `adding` are the inputs whose `grad_req`
    is "add". The nodes run one by one, with reshapes as views; `as_written` runs them as plain Gluon would.
    """
    outputs, heads = list(outputs), list(heads)
    program = Program(nodes, backend, as_written)
    program.forward(outputs + heads, record)
    program.hold(program.tensors(heads))
    program.hold([tensor for saved in program.saved.values() for tensor in saved])
    end = len(program.phases)
    unreached = program.backward(heads, adding) if heads else []
    program.hold(program.tensors(outputs) + unreached)
    peaks, static = timeline(program.phases, backend.allocated)
    # MKLDNN asks for twice what its hungriest operator has needed.
    workspace = 2 * program.reordered + backend.allocated(program.workspace)
    cached = sum(program.cached.values()) + backend.mkldnn * FOR_KERNELS
    backward = max(peaks[end - 1 :]) if heads else 0
    return Footprint(max(peaks[:end]), peaks[end - 1], backward, static, workspace, cached)


def saved_bytes(nodes: Sequence[Node], backend: Backend) -> list[int]:
    """What each node adds to all that is held for backward. An array counts for the first node that saves it."""
    program = Program(nodes, backend, as_written=False)
    program.forward((), record=True)
    counted: set[Tensor] = set()
    found = []
    for node in nodes:
        new = set(program.saved.get(node, ())) - counted
        counted |= new
        found.append(sum(backend.allocated(tensor.nbytes) for tensor in new))
    return found
