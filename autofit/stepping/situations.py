"""A traced step on one group of devices: its budget, and what a planner is asked for it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Mapping

from ..execution import workspaces
from ..graph.graph import Graph
from ..graph.nodes import Value
from ..internals.arrays import computing_device
from ..planning.pooling import is_pooled
from ..planning.program import Configuration
from ..planning.request import Request
from ..planning.residents import Tenant
from ..splitting.assignment import assign_rows
from . import settling
from .budget import Budget
from .outlook import Outlook
from .runtime import Runtime
from .work import Work


def _devices_of(group: frozenset[str]) -> list[str]:
    """Those whose memory counts."""
    devices = sorted({computing_device(device) for device in group})
    return [device for device in devices if device.startswith("gpu")] or devices


def _kept_bytes(work: Work) -> int:
    """Of masks, and of nodes that have run once and hold what their backward pass needs."""
    done = (work.snapshot.nodes[origin] for origin in work.graph.done)
    masks = sum(call.mask.nbytes for call in work.snapshot.calls if call.mask)
    return masks + sum(value.nbytes for node in done for value in (*node.inputs, *node.outputs) if not value.name)


class Situation:
    """Its devices have the fullest first, and the account and the budget are that one's."""

    def __init__(self, runtime: Runtime, work: Work, group: frozenset[str]) -> None:
        self.runtime, self.snapshot, self._work, self._group = runtime, work.snapshot, work, group
        self.is_training, self.options = bool(work.graph.heads), runtime.options_of(work.snapshot.invocations)
        self.leaves = {value: work.snapshot.tensor_of(value) for value in work.snapshot.leaves}
        settling.prepare(runtime.keeper, self.leaves.values(), self.is_training)
        self._kept = _kept_bytes(work)
        budgets = {device: self._budget_of(device) for device in _devices_of(group)}
        self.devices = sorted(budgets, key=lambda device: budgets[device].room)
        self.device = self.devices[0]
        self.account = runtime.tracker.account(self.device)
        self.history = runtime.history(work.snapshot.invocations, self.account, budgets[self.device], self.is_training)
        self.budget = runtime.chastened(budgets[self.device], self.account, self.history)
        self.has_failed = self.account.ceilings[self.is_training].nbytes is not None

    @property
    def has_weights(self) -> bool:
        return any(tensor.param is not None for tensor in self.leaves.values())

    @cached_property
    def graph(self) -> Graph:
        """As traced."""
        return self._work.graph.on_devices(self._group)

    def _budget_of(self, device: str) -> Budget:
        return self.runtime.tracker.budget(device, self.leaves.values(), self.options.memory_limit, self._kept)

    def fixed_sizes(self, batches: Mapping[int, int]) -> dict[int, int]:
        sizes = self.runtime.micro_batches(self.snapshot.invocations, batches)
        return {rows: size for rows, size in sizes.items() if size < rows}

    def _adding(self, graph: Graph) -> set[Value]:
        tensor_of = self.snapshot.tensor_of
        return {each for each in graph.direct if each in graph.differentiated and tensor_of(each).grad_req == "add"}

    def request(self, graph: Graph, room: int, pool_room: int = 0, fixed: Mapping[int, int] | None = None) -> Request:
        options, backend = self.options, self.account.backend
        return Request(
            Configuration(workspaces.confined(backend, room), adding=self._adding(graph)),
            room,
            may_split=options.splits,
            recompute=options.recompute,
            spares_time=options.recompute is not True or options.memory_limit is not None,
            batchnorm=options.batchnorm,
            micro_batches=self.fixed_sizes(assign_rows(graph).batches) if fixed is None else fixed,
            may_lower=self.account.ceilings[bool(graph.heads)].nbytes is not None,
            may_offload=options.splits,
            pool_room=pool_room if is_pooled(graph, backend) else None,
            lean_backend=workspaces.confined(backend, 0),
        )

    def outlook(self, request: Request | None = None) -> Outlook:
        """`request` is that of a search which has learnt what must be summed by hand, and what the host can take."""
        runtime, device, graph, budget = self.runtime, self.device, self.graph, self.budget
        request = request or self.request(graph, 0)
        request = replace(request, config=replace(request.config, adding=self._adding(graph), memo={}))
        tenants: list[Tenant] = []
        if runtime.keeper.serves(device) and request.may_split:
            graph, budget, tenants = settling.apart_from_tenants(
                runtime.keeper, graph, self.leaves, self.devices, budget
            )
        elif graph.heads and not device.startswith("gpu"):
            movable = budget.persistent.optimizer * bool(runtime.movable_states(device))
            if state := movable + runtime.bytes_away(device)[0]:
                persistent = budget.persistent._replace(optimizer=budget.persistent.optimizer - movable)
                budget, tenants = budget._replace(persistent=persistent), [Tenant(state, state, is_state=True)]
        return Outlook(graph, self.account.backend, request, budget, tenants)

    def settle(self, must_grow: bool) -> bool:
        """Shares the cards between the weights and this step. False if nothing has moved."""
        runtime = self.runtime
        runtime.keeper.lend(tensor.param for call in self.snapshot.calls if call.result for tensor in call.inputs)
        with runtime.reporter.progress(lambda: "sharing the card between the weights and the step"):
            return settling.settle(
                runtime.keeper,
                self.graph,
                {value: tensor for value, tensor in self.leaves.items() if value.spec.device in self._group},
                self.devices,
                lambda: runtime.chastened(self._budget_of(self.device), self.account, self.history),
                lambda room: self.request(self.graph, room, pool_room=room),
                must_grow,
            )
