"""From what the script asks for to a graph: with the side effects that are due, and the held values worth keeping."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Callable, Hashable, Iterable, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..errors import ReplayError, SplitError
from ..execution.batchnorm import moves_in_forward
from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Node, Value
from ..graph.operators import record_of
from ..graph.operators.own import BACKWARD_TRAINS
from ..graph.rematerialization import TRIFLE, worth_keeping
from ..internals import graphs
from ..internals.hooks import BackwardRequest
from ..tracing.expansion import expand
from ..tracing.snapshots import Snapshot, operators_behind, signature
from ..tracing.tape import Call, Tensor, calls_behind
from .backward_order import in_backward_order


@dataclass
class Backward:
    """A backward pass, and all that MXNet's own would reach."""

    request: BackwardRequest
    heads: Sequence[Tensor]
    calls: list[Call] = field(init=False)
    leaves: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.calls = calls_behind(self.heads, lambda tensor: tensor.in_graph)
        read = dict.fromkeys((*self.heads, *(tensor for call in self.calls for tensor in call.inputs)))
        self.leaves = [tensor for tensor in read if tensor.is_leaf and tensor.in_graph]

    @property
    def leaves_the_tape(self) -> bool:
        """Whether it goes on into a graph that MXNet holds."""
        return any(tensor.param is None and not tensor.is_variable for tensor in self.leaves)

    @property
    def can_be_redone(self) -> bool:
        """Once it has written some gradients."""
        return all(tensor.grad_req == "write" for tensor in self.leaves)

    def refuse_if_cleared(self) -> None:
        is_cleared = any(tensor.cleared_at > call.serial[0] for call in self.calls for tensor in call.inputs)
        if is_cleared or any(head.cleared_at and not head.in_graph for head in self.heads) or not self.leaves:
            raise mx.MXNetError(
                "Cannot differentiate node because it is not in a computational graph. Use autograd.record(), and to "
                "differentiate the same graph twice, pass retain_graph=True to backward."
            )


def as_one(passes: Sequence[Backward]) -> Backward:
    """Of passes that share nothing."""
    head_grads = [gradient for each in passes for gradient in each.request.head_grads]
    return Backward(
        passes[-1].request._replace(head_grads=head_grads), [head for each in passes for head in each.heads]
    )


class Key:
    """A large key, whose hash is worked out once."""

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._parts == other._parts


@dataclass
class Work:
    """A graph to be run, with the calls and tensors that it stands for."""

    snapshot: Snapshot
    graph: Graph
    seeds: list[tuple[Value, NDArray | float]]
    moving: list[int]  # the origins of the BatchNorms whose running statistics move, in plain Gluon's order
    held: list[Tensor]  # those whose fate this run decides
    with_fewer_extras: Callable[[], Work]  # for a step that has no room for them all
    is_recalled: bool = False  # its compiled calls have not been expanded

    @functools.cached_property
    def key(self) -> Key:
        """Equal for graphs that one program can run."""
        return Key(signature(self.graph, self.snapshot.leaves))

    @functools.cached_property
    def device_groups(self) -> list[frozenset[str]]:
        return self.graph.device_groups()

    @property
    def state(self) -> list[Tensor]:
        """The running statistics that operators move by themselves, and not through the plan."""
        inputs = (self.snapshot.tensors[value.origin or 0] for node in self.graph.unrepeatable for value in node.inputs)
        return [tensor for tensor in inputs if tensor is not None and tensor.is_state]


def _is_live(call: Call) -> bool:
    """Whether a plan takes over its running statistics."""
    op, training = call.op, call.training
    return traits.is_live_batchnorm(op, training) and traits.is_replayable(op, training) and call.result is None


def owes_statistics(call: Call) -> bool:
    """cuDNN would have moved them at the script's line."""
    return _is_live(call) and moves_in_forward(call.op, call.specs[0].device) and not call.has_moved_statistics


def still_owing(calls: Iterable[Call]) -> list[Call]:
    """Those of the script's calls in which a BatchNorm `owes_statistics`."""
    return [call for call in calls if any(map(owes_statistics, expand(call)))]


def gather(
    targets: Sequence[Tensor],
    detached: Iterable[Tensor],
    owed: Sequence[Call],
    backward: Backward | None,
    is_streamed: bool,
) -> Work:
    """With no targets and no backward pass, the work is to decide on all that the script holds."""

    def is_leaf(tensor: Tensor) -> bool:
        return tensor.is_leaf or (backward is None and tensor.data is not None)

    is_variable = _variables(backward)
    reached = _reached(backward, is_variable) if backward else []
    trains = backward is None or backward.request.train_mode
    in_backward = [
        call for call in reached if trains and _is_live(call) and not moves_in_forward(call.op, call.specs[0].device)
    ]
    loss_layers = [call for call in reached if record_of(call.op).is_loss_layer]
    owed = [each for call in owed for each in expand(call) if owes_statistics(each)]
    due = [*in_backward, *loss_layers, *owed]
    heads = [head for head in (backward.heads if backward else ()) if head.requires_grad]
    main = operators_behind([*targets, *heads, *(tensor for call in due for tensor in call.inputs)], is_leaf).union(due)

    cleared = set(backward.calls) if backward and not backward.request.retain else set()

    def keeps_graph(tensor: Tensor | None) -> bool:
        return (
            tensor is not None and tensor.requires_grad and tensor.call not in cleared and tensor.producer not in inner
        )

    inner = {each for call in cleared for each in call.inner}
    held, calls, is_settling = [], set(main), not (targets or backward)
    for tensor in detached:
        if tensor.is_held and not is_leaf(tensor) and (tensor.data is None or tensor.requires_grad):
            behind = operators_behind([tensor], is_leaf)
            if not behind.isdisjoint(main) or (
                is_settling and not tensor.requires_grad and not tensor.is_rematerialized
            ):
                held.append(tensor)
                calls |= behind
    held.sort(key=lambda tensor: (tensor.producer.serial, tensor.producer.outputs.index(tensor)))  # type: ignore[union-attr]

    snapshot = Snapshot(calls, is_leaf, is_variable)
    origins = {call: at for at, call in enumerate(snapshot.calls)}
    wanted = snapshot.values_of(targets)
    for call in (each for each in reached if each.training != trains and each in origins):
        _mark_other_mode(snapshot.nodes[origins[call]])
    given = zip(backward.heads, backward.request.head_grads) if backward else ()
    # Of a head that is given twice, MXNet keeps only the last gradient.
    last = {snapshot.value_of(head): 1.0 if gradient is None else gradient for head, gradient in given}
    seeds: list[tuple[Value, NDArray | float]] = list(last.items())
    graph = Graph(
        snapshot.nodes, wanted, [value for value, _ in seeds if value.requires_grad], entries=snapshot.entries
    )
    idle = (snapshot.nodes[origins[call]].outputs[0] for call in loss_layers)
    seeds += [(value, 0.0) for value in idle if value not in graph.differentiated]
    seeds = [(value, gradient) for value, gradient in seeds if value.requires_grad]

    final = [tensor for tensor in held if not keeps_graph(tensor) and tensor.data is None]
    small = [t for t in held if keeps_graph(t) and t.data is None and t.producer in main and t.spec.nbytes <= TRIFLE]
    unasked = [value for value in snapshot.values_of(final) if is_streamed or value not in wanted]
    extras = [*worth_keeping(snapshot.nodes, unasked), *snapshot.values_of(small)]
    held_values = snapshot.values_of(held)

    def lasting(kept: Sequence[Value]) -> frozenset[int]:
        ends = {
            v for v in (*kept, *(() if is_streamed else wanted)) if not keeps_graph(snapshot.tensors[v.origin or 0])
        }
        ends.update(snapshot.values_of(t for t in held if t.data is not None and not keeps_graph(t)))
        found, waiting = set(), [*held_values, *(value for value in wanted if value.requires_grad or is_streamed)]
        while waiting:
            if (value := waiting.pop()) not in ends and value.node is not None and value.node not in found:
                found.add(value.node)
                waiting += value.node.inputs
        return frozenset(
            node.origin for node in found if graph.runs_once(node) or snapshot.calls[node.origin].is_random
        )

    moving = [at for at, call in enumerate(snapshot.calls) if owes_statistics(call)]
    moving += [origins[call] for call in in_backward_order(in_backward, heads)]
    graph = Graph(
        snapshot.nodes,
        wanted,
        list(dict.fromkeys(value for value, _ in seeds)),
        [value for value in dict.fromkeys(extras) if value not in wanted],
        snapshot.entries,
        _direct(snapshot, backward),
        frozenset(wanted if is_streamed else ()),
        frozenset(origins[call] for call in (*in_backward, *owed)),
        frozenset(at for at, call in enumerate(snapshot.calls) if call.result is not None),
        lasting(extras),
    )
    if backward is not None:
        _refuse_if_overwritten(snapshot, graph)
    return _work(snapshot, graph, seeds, moving, held, lasting)


def _work(
    snapshot: Snapshot,
    graph: Graph,
    seeds: list[tuple[Value, NDArray | float]],
    moving: list[int],
    held: list[Tensor],
    lasting: Callable[[Sequence[Value]], frozenset[int]],
) -> Work:
    def with_fewer_extras() -> Work:
        trifles = [value for value in graph.extras if value.nbytes <= TRIFLE]
        kept = trifles if len(trifles) < len(graph.extras) else []
        return _work(snapshot, replace(graph, extras=kept, lasting=lasting(kept)), seeds, moving, held, lasting)

    return Work(snapshot, graph, seeds, moving, held, with_fewer_extras)


def _mark_other_mode(node: Node) -> None:
    """BatchNorm's backward pass follows the mode that `backward` is given, whatever that of its forward pass was."""
    if traits.is_synchronised(node.op, True):
        raise SplitError(
            "In a step that does not fit, SyncBatchNorm needs one mode for both passes. Give backward the train_mode "
            "of record."
        )
    if traits.is_live_batchnorm(node.op, True):
        node.op = node.op.with_attrs(**{BACKWARD_TRAINS: not node.training})


def _reached(backward: Backward, is_variable: Callable[[Tensor], bool] | None) -> list[Call]:
    """The single operators whose backward pass MXNet would run."""
    calls = [each for call in backward.calls for each in expand(call) if each.recording]
    if is_variable is None:
        return [call for call in calls if any(tensor.requires_grad for tensor in call.inputs)]
    found, wanted = [], set(filter(is_variable, backward.leaves))
    for call in calls:
        if any(tensor.requires_grad and tensor in wanted for tensor in call.inputs):
            found.append(call)
            wanted.update(call.living_outputs)
    return found


def _variables(backward: Backward | None) -> Callable[[Tensor], bool] | None:
    """`autograd.grad` is after some leaves only."""
    if backward is None or not backward.request.variables:
        return None
    names = {graphs.node_name(array) for array in backward.request.variables}
    return lambda tensor: not names.isdisjoint(graphs.variables_of([tensor.array]))


def _direct(snapshot: Snapshot, backward: Backward | None) -> frozenset[Value]:
    """Parameters that nothing else gives a gradient. The others get theirs from one last pass of MXNet's own."""
    if backward is None or backward.request.variables:
        return frozenset()
    params = [tensor.param for tensor in backward.leaves]
    names = graphs.variables_of([tensor.array for tensor in backward.leaves if tensor.param is None])
    places = [(param, tensor.spec.device) for param, tensor in zip(params, backward.leaves)]
    twice = set() if len(set(places)) == len(places) else {place for place in places if places.count(place) > 1}
    return frozenset(
        snapshot.value_of(tensor)
        for tensor, place in zip(backward.leaves, places)
        if tensor.param is not None and place not in twice and not (names and graphs.node_name(tensor.array) in names)
    )


def _refuse_if_overwritten(snapshot: Snapshot, graph: Graph) -> None:
    """Plain Gluon's backward pass would read what the script has written since, which no replay brings about."""
    tensors = snapshot.tensors
    changed = {
        value
        for node in graph.nodes
        for value in node.outputs
        if (t := tensors[value.origin or 0]) and t.is_overwritten
    }
    for node in graph.nodes if changed else ():
        if node.is_view and node.inputs[0] in changed:
            changed.update(node.outputs)
        elif not graph.differentiated.isdisjoint(node.outputs):
            saves_own = traits.saves_outputs(node) or node.origin in graph.done
            saved = [*(node.inputs[at] for at in traits.saved_inputs(node)), *node.outputs * saves_own]
            if not changed.isdisjoint(saved):
                raise ReplayError(
                    f"An array that the backward pass of {node.op.name} needs was changed between forward and "
                    "backward. Write to a copy of it, or after backward()."
                )
