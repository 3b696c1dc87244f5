"""Gives a step's graph its leaves' places, and lets its plan decide what stays on a crowded card."""

from __future__ import annotations

import collections
from typing import Callable, Iterable, Mapping, Sequence

from ..graph.graph import Graph
from ..graph.nodes import Value
from ..internals import chunks, graphs, places
from ..internals.arrays import computing_device
from ..planning.request import Request
from ..planning.residents import Tenant, share_card
from ..tracing.tape import Tensor
from .budget import Budget
from .keeper import Keeper
from .tenants import Holding

_GROWTH = 1.15  # of the room, at least


def _gradient_is_away(tensor: Tensor) -> bool:
    return tensor.param is not None and tensor.requires_grad and places.is_away(graphs.gradient_of(tensor.array))


def away_among(leaves: Mapping[Value, Tensor]) -> frozenset[Value]:
    if not places.away:
        return frozenset()
    return frozenset(
        value
        for value, tensor in leaves.items()
        if tensor.storage in places.away and value.spec.device.startswith("gpu")
    )


def prepare(keeper: Keeper, leaves: Iterable[Tensor], is_training: bool) -> None:
    """Before a graph runs in either way: a gradient that it will write gets memory, wherever its weight is."""
    leaves = list(leaves)
    trained = [each for each in leaves if is_training and each.requires_grad and each.param is not None]
    keeper.differentiated.update(each.param for each in trained)
    for tensor in leaves if places.moves() else ():
        if tensor.param is None and tensor.in_graph and tensor.is_leaf and tensor.spec.stype == "default":
            chunks.tell_graph(tensor.array)
    if not places.away:
        return
    keeper.require([each.array for each in leaves if each.is_state and each.storage in places.away])
    for tensor in filter(_gradient_is_away, trained):
        device, gradient = computing_device(tensor.spec.device), graphs.gradient_of(tensor.array)
        if not device.startswith("gpu"):
            keeper.wake(gradient)
        elif not (chunks.is_pinned(gradient) and places.is_away(tensor.array)):
            if device not in keeper.crowded:
                keeper.crowd(device)
            keeper.unsettled.add(device)


def can_run_eagerly(keeper: Keeper, leaves: Sequence[Tensor], is_training: bool) -> bool:
    prepare(keeper, leaves, is_training)
    for device in {each.spec.device for each in leaves} & keeper.unsettled:
        if keeper.bring_all_back(device):
            prepare(keeper, leaves, is_training)
    if not places.away:
        return True
    on_cards = (each for each in leaves if each.spec.device.startswith("gpu"))
    return not any(each.storage in places.away or (is_training and _gradient_is_away(each)) for each in on_cards)


def _tenants(holdings: Sequence[Holding], leaves: Mapping[Value, Tensor], devices: Sequence[str]) -> list[Tenant]:
    of_param = collections.defaultdict(list)
    for value, tensor in leaves.items():
        if tensor.param is not None and tensor.rewritten is None and value.spec.device in devices:
            of_param[tensor.param].append(value)
    return [
        Tenant(
            each.nbytes,
            each.nbytes * each.is_trained,
            frozenset(() if each.is_state else of_param[each.param]),
            each.is_state,
        )
        for each in holdings
    ]


def _with_tenants_here(graph: Graph, leaves: Mapping[Value, Tensor], tenants: Sequence[Tenant]) -> Graph:
    """Only the leaves that cannot come to the card stay away."""
    return graph.residing(away_among(leaves).difference(*(tenant.leaves for tenant in tenants)))


def apart_from_tenants(
    keeper: Keeper, graph: Graph, leaves: Mapping[Value, Tensor], devices: Sequence[str], budget: Budget
) -> tuple[Graph, Budget, list[Tenant]]:
    """Of the first card: the graph with all on it that can come, the budget with none of that, and what it is."""
    holdings, here = keeper.holdings(devices[0]), budget.persistent
    tenants = _tenants(holdings, leaves, devices)
    states = sum(keeper.bytes_here(devices[0], each) for each in holdings if each.is_state)
    weights, gradients = (
        sum(
            each.nbytes // len(each.arrays)
            for each in holdings
            if not each.is_state and len(each.arrays) > at and not places.is_away(each.arrays[at])
        )
        for at in (0, 1)
    )
    others = min(here.other_nets, max(0, weights - here.parameters) + max(0, gradients - here.gradients))
    persistent = here._replace(
        parameters=max(0, here.parameters - weights),
        gradients=max(0, here.gradients - gradients),
        optimizer=max(0, here.optimizer - states),
        other_nets=here.other_nets - others,
    )
    return _with_tenants_here(graph, leaves, tenants), budget._replace(persistent=persistent), tenants


def settle(
    keeper: Keeper,
    graph: Graph,
    leaves: Mapping[Value, Tensor],
    devices: Sequence[str],
    budget_of: Callable[[], Budget],
    request_for: Callable[[int], Request],
    must_grow: bool,
) -> bool:
    """For cards that share one graph, the fullest first. False if nothing has moved.

    It `must_grow` if the step has found no plan, or only a slow one, in the room that it has.
    """
    was_crowded = {device for device in devices if device in keeper.crowded}
    if not chunks.is_available() or not (was_crowded or keeper.holdings(devices[0])):
        return False
    for device in devices:
        keeper.crowd(device)
    budget, holdings = budget_of(), keeper.holdings(devices[0])
    tenants = _tenants(holdings, leaves, devices)
    here = sum(keeper.bytes_here(devices[0], each) for each in holdings)
    spare = budget._replace(total=budget.total + here).room - budget.unforeseen
    least = max(keeper.reserved.get(devices[0], 0), int(_GROWTH * max(0, budget.room)) * must_grow)
    sharing = share_card(_with_tenants_here(graph, leaves, tenants), tenants, max(1, spare), least, request_for)
    staying, has_moved = {(holdings[at].param, holdings[at].is_state) for at in sharing.staying}, False
    for device in devices:
        own = keeper.holdings(device)
        groups = (
            [each for each in own if ((each.param, each.is_state) in staying) == stays] for stays in (True, False)
        )
        has_moved |= keeper.house(device, *groups) or device not in was_crowded
        keeper.reserved[device] = sharing.room
        keeper.unsettled.discard(device)
    return has_moved
