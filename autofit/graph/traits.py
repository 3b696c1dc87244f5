"""Questions about one operator or node, which the table of operators answers."""

from __future__ import annotations

from typing import Hashable

from .kernels.backend import Backend
from .kernels.mkldnn import Primitive
from .nodes import Node, Operator, Value
from .operators import record_of
from .operators.own import AFTER_LAYER, BACKWARD_TRAINS, DIVIDEND
from .operators.record import Effect, Saves

# Effects


def effect(op: Operator, training: bool) -> Effect:
    found = record_of(op).effect
    return found if isinstance(found, Effect) else found(op, training)


def drops_out(op: Operator, training: bool) -> bool:
    return effect(op, training) is Effect.MASKS


def mask_key(dropout: Node) -> Hashable:
    """Its origin, which the Dropouts out of one RNN have in common."""
    layer = dropout.op.get(AFTER_LAYER)
    return dropout.origin if layer is None else (dropout.origin, layer)


def draws(op: Operator, training: bool) -> bool:
    """Whether it may use MXNet's generators, which a fused RNN's dropout does not."""
    return effect(op, training) not in (Effect.PURE, Effect.DROPS_INSIDE, Effect.WRITES)


def is_random(op: Operator, training: bool) -> bool:
    """Whether it may be."""
    return effect(op, training) not in (Effect.PURE, Effect.WRITES)


def is_replayable(op: Operator, training: bool) -> bool:
    """Whether a second run can be made to give the same, and to change nothing."""
    return effect(op, training) in (Effect.PURE, Effect.MASKS)


def is_urgent(op: Operator, training: bool) -> bool:
    """Whether the script could tell if it ran later than at its line."""
    return effect(op, training) in (Effect.SAMPLES, Effect.WRITES, Effect.UNKNOWN)


def is_live_batchnorm(op: Operator, training: bool) -> bool:
    """Whether it couples its rows, in either pass."""
    is_live = training or BACKWARD_TRAINS in op.attrs
    return is_live and record_of(op).has_statistics and not op.get("use_global_stats")


def is_synchronised(op: Operator, training: bool) -> bool:
    """Whether it waits for its peers on other devices."""
    return op.get("ndev", 1) > 1 and is_live_batchnorm(op, training)


# Gradients


def passes_gradient(op: Operator, position: int) -> bool:
    """False where the gradient for that input is always zero."""
    inputs = found if isinstance(found := record_of(op).gradient, slice) else found(op)
    return (inputs.start or 0) <= position and (inputs.stop is None or position < inputs.stop)


def flowing_inputs(node: Node) -> list[int]:
    """The positions of the inputs to which the node hands a gradient."""
    if not node.recording:
        return []
    return [at for at, value in enumerate(node.inputs) if value.requires_grad and passes_gradient(node.op, at)]


def _is_differentiated_by_mkldnn(node: Node) -> bool:
    return bool(primitive(node) and node.inputs[0].spec.device[:3] == "cpu" and flowing_inputs(node))


def may_misread_blocks(node: Node) -> bool:
    return record_of(node.op).misreads_blocks and _is_differentiated_by_mkldnn(node)


def may_misread_a_view(node: Node) -> bool:
    """In a plan, where a part of an array is a leaf, and may be a view."""
    if not (record_of(node.op).misreads_views(node.op) and _is_differentiated_by_mkldnn(node)):
        return False
    return (source := node.inputs[0].node) is None or runs_as_view(source)


def misreads_a_view(node: Node) -> bool:
    """As the script has written it."""
    source = node.inputs[0].node if may_misread_a_view(node) else None
    while source is not None and source.is_view and source.outputs[0].shape == source.inputs[0].shape:
        source = source.inputs[0].node
    return source is not None and source.is_view


def gradient_bytes(node: Node, position: int) -> int:
    """Of what the node hands to that input."""
    rule, nbytes = record_of(node.op).sparse_gradient, node.inputs[position].nbytes
    return min(nbytes, (position == 1 and rule and rule(node)) or nbytes)


def _saves(op: Operator) -> Saves:
    return found if isinstance(found := record_of(op).saves, Saves) else found(op)


def saved_inputs(node: Node) -> list[int]:
    """The positions of the inputs that backward reads, on any backend."""
    return list(range(len(node.inputs))[_saves(node.op).inputs])


def saves_outputs(node: Node) -> bool:
    return _saves(node.op).outputs


# Cuts


def may_be_cut(node: Node) -> bool:
    is_by_row = effect(node.op, node.training) in (Effect.PURE, Effect.MASKS, Effect.DROPS_INSIDE)
    return is_by_row and node.op.get(BACKWARD_TRAINS, True)


def without_numbers(op: Operator) -> Operator:
    """As a plan knows it. Each step binds its own numbers, so none can be stale. One that decides the effect stays."""
    opened = op.opened(record_of(op).numbers)
    return opened if opened is op or effect(opened, True) is effect(op, True) else op


def plan_key(op: Operator) -> Hashable:
    """All that a plan knows of it."""
    if op.plan_key is None:
        op.plan_key = op.name, tuple(without_numbers(op).attrs.items())
    return op.plan_key


def without_shape_input(node: Node) -> tuple[Operator, tuple[Value, ...]] | None:
    return None if (rewrite := record_of(node.op).without_shape_input) is None else rewrite.of(node)


# Memory and work


def runs_as_view(node: Node) -> bool:
    """In a plan."""
    is_reshape = record_of(node.op).is_reshape and node.inputs[0].spec.stype == "default"
    return node.is_view or (is_reshape and bool(node.outputs[0].shape))


def is_tuned(node: Node) -> bool:
    return record_of(node.op).is_tuned and node.outputs[0].spec.device[:3] == "gpu" and not node.op.get("cudnn_off")


def primitive(node: Node) -> Primitive | None:
    """None if MKLDNN does not run it."""
    if (found := record_of(node.op).mkldnn) is None or node.inputs[0].spec.dtype != "float32":
        return None
    return found if isinstance(found, Primitive) else found(node.op)


def workspace(node: Node, backend: Backend, is_backward: bool) -> int:
    if backend.measured_workspace and (measured := backend.measured_workspace(node, is_backward)) is not None:
        return measured
    rule = record_of(node.op).workspace[is_backward]
    return rule(node, backend) if rule else 0


def can_be_compiled(node: Node) -> bool:
    """Whether it gives the same inside a plan's compiled graph, which has one device and dense arrays."""
    record, op, values = record_of(node.op), node.op, (*node.inputs, *node.outputs)
    if record.runs_alone or record.is_in_place or op.name == "_copyto" or {BACKWARD_TRAINS, DIVIDEND} & op.attrs.keys():
        return False
    device = node.outputs[0].spec.device
    return (
        effect(op, node.training) in (Effect.PURE, Effect.MASKS, Effect.DROPS_INSIDE)
        and not (node.is_view and not node.outputs[0].shape)
        and all(
            each.spec.stype == "default" and each.spec.device == device and each.nbytes and not each.has_sparse_gradient
            for each in values
        )
    )
