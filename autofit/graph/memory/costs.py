"""What operators take beside their inputs and outputs: workspace, temporary copies and hidden state."""

from __future__ import annotations

from typing import Sequence

from .. import traits
from ..kernels.backend import Backend
from ..kernels.calls import PLAIN, VIEW_OF_BLOCKS, Array, Backward, Cost, unless_in
from ..nodes import Node
from ..operators import record_of


def _on_sparse(node: Node, backward: Backward | None = None) -> Cost | None:
    """Only `dot` works on a csr matrix as it is. The others take a dense copy."""
    if not node.inputs or node.inputs[0].spec.stype != "csr":
        return None
    dense = node.inputs[0].spec.dense_bytes
    if node.op.name != "dot":
        return Cost(temporary=dense)
    if backward is None or (other := node.inputs[1]).has_sparse_gradient:
        return Cost()
    # Its gradient is sparse, and is then made dense. Into a dense buffer it goes only by way of a dense matrix.
    return Cost(temporary=dense if backward.eager and other.node is None else 2 * other.nbytes)


def _as_plain(arrays: Sequence[Array]) -> list[Array]:
    return [Array(array.nbytes) if array.layout == VIEW_OF_BLOCKS else array for array in arrays]


def _copied_views(arrays: Sequence[Array]) -> int:
    return sum([array.nbytes for array in arrays if array.layout == VIEW_OF_BLOCKS])


def forward_cost(node: Node, inputs: Sequence[Array], backend: Backend, saves: bool) -> Cost:
    training, views, record = saves or node.training, _copied_views(inputs), record_of(node.op)
    if record.reserve:
        found = record.reserve(node, backend, training)
        return Cost(workspace=found.workspace, hidden=found.forward)
    cost = _on_sparse(node)
    if cost is None and backend.mkldnn and (primitive := traits.primitive(node)):
        cost = primitive.forward(node, _as_plain(inputs) if views else inputs, backend, training)
    if cost is None:
        hidden = record.hidden(node) if record.hidden else 0
        cost = Cost(PLAIN, 0, traits.workspace(node, backend, False), unless_in(PLAIN, *inputs), hidden)
    return cost._replace(temporary=cost.temporary + views) if views else cost


def backward_cost(call: Backward, backend: Backend) -> Cost:
    node, views = call.node, _copied_views(call.saved)
    if reserve := record_of(node.op).reserve:
        return Cost(hidden=reserve(node, backend, True).backward)
    cost = _on_sparse(node, call)
    if cost is None and backend.mkldnn and (primitive := traits.primitive(node)):
        cost = primitive.backward(
            call._replace(inputs=_as_plain(call.inputs)) if _copied_views(call.inputs) else call, backend
        )
    if cost is None:
        # These operators also allocate the gradients that nobody wants.
        unwanted = sum([array.nbytes for at, array in enumerate(call.inputs) if at not in call.wanted])
        copies = unless_in(PLAIN, call.gradient, *call.saved) + unwanted
        if call.in_place:  # they cannot write over blocks
            copies += unless_in(PLAIN, call.gradient)
        cost = Cost(workspace=traits.workspace(node, backend, True), temporary=copies)
    return cost._replace(temporary=cost.temporary + views) if views else cost
