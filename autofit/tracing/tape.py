"""What the script has asked for: its calls, and the tensors between them.

References lead backward only, from a tensor to the call that makes it and on to that call's inputs. So whatever the
script can no longer ask for is freed at once.
"""

from __future__ import annotations

import enum
import itertools
import threading
import weakref
from typing import Any, Callable, Iterable, Iterator, Sequence

from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray
from mxnet.util import is_np_shape

from ..graph.nodes import Operator, Spec
from ..internals import blocks, graphs, native
from ..internals.arrays import spec_of
from ..internals.interrupts import held
from .results import Results
from .templates import Body

_MOST_STALE_STORAGES = 1024
_serials = itertools.count(1)


class State(enum.Enum):
    PENDING = "pending"  # it may yet run as the script wrote it
    RUN = "run"  # it has, and can still be rolled back
    DETACHED = "detached"  # only a plan will run it


class Tensor:
    """One version of an array's contents."""

    call: Call | None = None  # as the script made it; None once no gradient can pass
    producer: Call | None = None  # the single operator that makes it; inside a compiled graph, once that is expanded
    data: NDArray | None = None
    requires_grad = False  # a gradient that arrives here goes on to some variable
    in_graph = False  # backward reaches some variable from here, if only with zeros
    is_named = False  # the script has it
    is_held = False  # the script has it, or a view of it
    is_saved = False  # a backward pass may read it, or a view of it
    readers = 0  # living calls
    waiting = 0  # pending calls
    param: Parameter | None = None
    grad_req: str | None = None  # of a variable; None also for one whose marking was not seen
    is_variable = False  # it has a gradient buffer, and is no parameter
    is_drawn = False  # random numbers that are still on the tape have gone into it
    is_state = False  # running statistics, which forward and backward passes move unseen
    source: NDArray | None = None  # the script's own array, which keeps its id taken
    storage = 0
    is_detached = False  # a leaf that detached calls read
    successor: Tensor | None = None  # after a write
    rewritten: NDArray | None = None  # of a leaf that was written to: the array itself, of which `data` is an old copy
    is_overwritten = False  # the script has written to it, and `successor` is what came of that
    is_rematerialized = False  # it was found cheaper to compute when asked for than to keep
    cleared_at = 0  # the serial at which backward cleared its graph

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def is_leaf(self) -> bool:
        return self.producer is None and self.call is None

    @property
    def is_planned(self) -> bool:
        """Whether it is a plan's to compute."""
        return not self.is_leaf and (self.call is None or self.call.state is State.DETACHED)

    @property
    def array(self) -> NDArray:
        """The script's array, with its place in MXNet's own graph."""
        assert self.data is not None
        return self.data if self.rewritten is None else self.rewritten

    @property
    def base(self) -> Tensor:
        """What it is a view of, or itself."""
        tensor = self
        while tensor.producer is not None and tensor.producer.is_view:
            tensor = tensor.producer.inputs[0]
        return tensor

    def release(self) -> None:
        """Frees what plain Gluon would have freed by now."""
        if not (self.is_named or self.waiting) and self.call is not None and self.call.state is State.RUN:
            self.data = None


class Invocation:
    """One call of a net."""

    def __init__(self, name: str, fitting: Any, recording: bool, is_net: bool, is_bare: bool = False) -> None:
        """`fitting` is None for a block that nothing trains. A fitted net's child has its fitting, but is no net."""
        self.name, self.fitting, self.recording, self.is_net = name, fitting, recording, is_net
        self.is_bare = is_bare  # the script's own operators under `record`, outside any block


class Call:
    """An operator, or a compiled graph."""

    state = State.PENDING
    is_view = False
    is_random = False
    reads_ahead = False
    body: Body | None = None  # of a compiled graph
    inner: Sequence[Call] = ()  # its operators, once expanded
    entry: tuple[Invocation, int | None] | None = None  # of an argument: its call, and the axis of its rows
    block = ""
    line: tuple[Any, int] | None = None
    kind = 0  # a hash of what it is and reads
    prefix = 0  # a hash of the thread's calls in this step, up to this one
    thread = 0
    # What must be the same whenever a plan runs it again.
    mask: Any = None
    result: Any = None
    has_moved_statistics = False
    undo: Callable[[], None] | None = None  # puts back what running eagerly has changed

    def __init__(self, op: Operator, inputs: Sequence[Tensor], recording: bool, training: bool) -> None:
        self.op, self.inputs, self.recording, self.training = op, inputs, recording, training
        self.serial = (next(_serials), 0)
        self.specs: Sequence[Spec] = ()
        self._outputs: Sequence[weakref.ref[Tensor]] = ()
        for tensor in inputs:
            tensor.readers += 1

    def __del__(self) -> None:
        for tensor in self.inputs:
            tensor.readers -= 1

    def read_also(self, tensors: Sequence[Tensor]) -> None:
        """They may be of later calls."""
        self.inputs, self.reads_ahead = [*self.inputs, *tensors], True
        for tensor in tensors:
            tensor.readers += 1

    def set_outputs(self, tensors: Sequence[Tensor | None], specs: Sequence[Spec]) -> None:
        self.specs = specs
        self._outputs = [
            weakref.ref(Tensor(spec) if tensor is None else tensor) for tensor, spec in zip(tensors, specs)
        ]

    @property
    def outputs(self) -> list[Tensor | None]:
        """None for each that nothing can ask for any more."""
        return [reference() for reference in self._outputs]

    @property
    def living_outputs(self) -> list[Tensor]:
        return [tensor for reference in self._outputs if (tensor := reference()) is not None]


def next_serial() -> int:
    return next(_serials)


def calls_behind(tensors: Iterable[Tensor], follows: Callable[[Tensor], bool]) -> list[Call]:
    """The script's calls that lead to them, in its order."""
    found: set[Call] = set()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.call is not None and tensor.call not in found and follows(tensor):
            found.add(tensor.call)
            waiting += tensor.call.inputs
    return sorted(found, key=lambda call: call.serial)


class Tape:
    def __init__(self) -> None:
        self.pending: list[Call] = []
        self._run: list[weakref.ref[Call]] = []
        self.detached: weakref.WeakSet[Tensor] = weakref.WeakSet()  # outputs of detached calls
        self.params: weakref.WeakSet[Parameter] = weakref.WeakSet()  # of all traced blocks and calls
        self.owners: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()  # by the array's id
        self.numpy_style: weakref.WeakSet[Call] = weakref.WeakSet()  # made under numpy's semantics of shapes
        self.results = Results()
        self.copy_of: Callable[[NDArray, Spec, bool], NDArray]  # before a write; the flag is for a parameter
        self.grad_reqs: dict[int, str] = {}  # of variables that are no parameters, by their gradient's storage
        self.exported: set[int] = set()  # the storages that have gone to other libraries
        self.shared: weakref.WeakSet[Tensor] = weakref.WeakSet()  # leaves that can be written past MXNet
        self.is_mixed = False  # a pending call reads a detached one
        self.step = next_serial()  # moves whenever no earlier call bears on the later ones
        self.breaks = 0  # moves whenever results may have left the tape as real arrays
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._stored: weakref.WeakSet[Tensor] = weakref.WeakSet()
        self._by_storage: dict[int, weakref.WeakSet[Tensor]] = {}
        self._storing = threading.RLock()  # any thread may take an array as a leaf, outside the dispatcher's lock

    @property
    def run(self) -> list[Call]:
        """The living calls that have run eagerly, and can be rolled back."""
        calls = [call for reference in self._run if (call := reference()) is not None and call.state is State.RUN]
        if len(calls) < len(self._run):
            self._run = [weakref.ref(call) for call in calls]
        return calls

    def latest_run(self) -> Iterator[Call]:
        """The same, the latest first, for a question that one of them settles."""
        while self._run and ((call := self._run[-1]()) is None or call.state is not State.RUN):
            self._run.pop()
        return (call for each in reversed(self._run) if (call := each()) is not None and call.state is State.RUN)

    @property
    def has_run(self) -> bool:
        return any(self.latest_run())

    def param_of(self, array: NDArray) -> Parameter | None:
        param = self.owners.get(id(array))
        return param if param is not None and blocks.owns(param, array) else None

    def capture(self, array: NDArray) -> Tensor:
        """A real array as a leaf."""
        leaf = self._leaves.get(id(array))
        if leaf is None or leaf.rewritten is not None:
            leaf = self._leaves[id(array)] = Tensor(spec_of(array))
            leaf.source, leaf.param = array, self.param_of(array)
            if leaf.param is not None:
                self.params.add(leaf.param)
                leaf.grad_req = leaf.param.grad_req
                leaf.requires_grad = leaf.in_graph = leaf.grad_req != "null"
            else:
                if self._run:  # if making it has failed, that must not be taken for a failure of what can be redone
                    array.wait_to_read()
                self.results.note_batch(array, leaf.spec, self.step)
                leaf.requires_grad = leaf.in_graph = graphs.takes_gradient(array)
                if leaf.in_graph and (buffer := array.grad) is not None:
                    leaf.is_variable, leaf.grad_req = True, self.grad_reqs.get(native.storage_id(buffer.handle.value))
            self.store(leaf, graphs.twin(array))
            is_shared = leaf.storage in self.exported or leaf.spec.device.startswith("cpu_shared")
            if leaf.param is None and (is_shared or native.has_foreign_memory(array)):
                self.shared.add(leaf)
        return leaf

    def forget_leaves(self) -> None:
        """Later calls take arrays anew, as they are by then."""
        self.breaks += 1
        self._leaves.clear()

    def store(self, tensor: Tensor, data: NDArray) -> None:
        """Gives it data that the script may be able to write to."""
        with held(self._storing):
            tensor.data, tensor.storage = data, native.storage_id(data.handle.value)
            self._stored.add(tensor)
            if len(self._by_storage) > 2 * len(self._stored) + _MOST_STALE_STORAGES:
                self._by_storage = {storage: tensors for storage, tensors in self._by_storage.items() if tensors}
            if tensor.storage not in self._by_storage:
                self._by_storage[tensor.storage] = weakref.WeakSet()
            self._by_storage[tensor.storage].add(tensor)

    def make_leaf(self, tensor: Tensor, data: NDArray) -> None:
        tensor.call, tensor.producer, tensor.is_drawn = None, None, False
        self.store(tensor, data)

    @property
    def stored(self) -> list[Tensor]:
        with held(self._storing):
            return [tensor for tensor in self._stored if tensor.data is not None]

    def held_sizes(self, device: str) -> dict[int, int]:
        """Of the results that the script holds, by their storage."""
        held = (each for each in self.stored if each.is_held and each.source is None and each.spec.device == device)
        return {**{each.storage: each.spec.nbytes for each in held}, **self.results.sizes_on(device)}

    @property
    def may_have_stored(self) -> bool:
        return bool(self._stored)

    def stored_in(self, storages: Iterable[int]) -> list[Tensor]:
        """Each once, though an operator may name an array both as its input and as its output."""
        with held(self._storing):
            found = [(tensor, each) for each in dict.fromkeys(storages) for tensor in self._by_storage.get(each, ())]
        return [tensor for tensor, storage in found if tensor.storage == storage and tensor.data is not None]

    def add(self, call: Call) -> None:
        call.thread = threading.get_ident()
        self.pending.append(call)
        if is_np_shape():
            self.numpy_style.add(call)
        for tensor in call.inputs:
            tensor.waiting += 1
            self.is_mixed |= tensor.is_planned

    def note_run(self, call: Call, results: Sequence[NDArray]) -> None:
        call.state = State.RUN
        self._run.append(weakref.ref(call))
        for tensor, result in zip(call.outputs, results):
            if tensor is not None and (tensor.is_named or tensor.waiting):
                tensor.data = result
        for tensor in call.inputs:
            tensor.waiting -= 1
            tensor.release()

    def drop_from_pending(self) -> None:
        """Those that have run."""
        self.pending = [call for call in self.pending if call.state is State.PENDING]

    def commit(self, calls: Sequence[Call]) -> None:
        """Leaves calls that have run to MXNet: their results become real arrays."""
        self.breaks += 1
        for call in reversed(calls):  # a view must still know its base
            call.state, call.undo = State.DETACHED, None
            for tensor in call.living_outputs:
                if tensor.data is not None:
                    if call.is_view and tensor.is_named and not tensor.base.is_leaf:  # it keeps all of that memory
                        self.results.note(tensor.data, tensor.base.spec, is_traced=False)
                    self.make_leaf(tensor, tensor.data)

    def attach(self, calls: Sequence[Call]) -> None:
        """Makes detached calls pending again, ahead of those that are. What plans have computed of them is dropped."""
        for call in calls:
            call.state = State.PENDING
            for tensor in call.inputs:
                tensor.waiting += 1
            for tensor in call.living_outputs:
                tensor.data = None
                self.detached.discard(tensor)
        self.pending = [*calls, *self.pending]

    def detach(self) -> None:
        """Rolls back all that has run eagerly, and leaves that and all that is pending to the planner."""
        run, pending = self.run, self.pending
        for call in reversed(run):
            if call.undo is not None:
                call.undo()
        for call in (*run, *pending):
            call.state, call.undo = State.DETACHED, None
            for tensor in call.inputs:
                tensor.waiting, tensor.is_detached = 0, True
            for tensor in call.living_outputs:
                tensor.data = None
                self.detached.add(tensor)
        self.pending, self.is_mixed = [], False
        self.forget_leaves()
