"""Running the tape as the script wrote it: in its order, through its own compiled graphs, bit for bit.

The first time, calls wait until something needs a value, and run if all of them together are forecast to fit. From then
on the same calls run the moment that they are made. Either way they stay on the tape, so that they can be rolled back.
"""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from dataclasses import replace
from typing import Callable, Hashable, Mapping, NamedTuple, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.accounts import Need
from ..execution import batchnorm
from ..execution.check import Status
from ..graph import traits
from ..graph.graph import Graph, device_of
from ..graph.memory import Backend, Footprint, footprint, wrong_in_place
from ..graph.nodes import Value
from ..internals import casts, in_place, invoking, native
from ..internals.arrays import computing_device, reshaped
from ..internals.graphs import keeping_modes
from ..internals.interrupts import undoing
from ..planning import costs
from ..planning.plan import Plan
from ..planning.pooling import pooled_bytes
from ..planning.program import MOST_ELEMENTS
from ..splitting.assignment import assign_rows
from ..tracing.expansion import facts_of
from ..tracing.results import LARGE
from ..tracing.snapshots import Snapshot, eager_snapshot
from ..tracing.tape import Call, Invocation, State, Tensor
from ..tracing.templates import Template
from ..tracing.writes import protect
from . import explanations, settling
from .decisions import Decision
from .describing import NOTABLY_SLOW, slowdown
from .reporting import SLOW
from .rollback import saved_statistics
from .runtime import Runtime

_MOST_KNOWN = 200_000  # prefixes
_SURELY_ENOUGH_WORKSPACE = 1 << 30


class Forecast(NamedTuple):
    """Some calls fit eagerly, by one decision for each device."""

    decisions: Sequence[Decision]
    plans: Sequence[tuple[str, Plan] | None]  # for each invocation, with its device
    is_training: bool
    kinds: Mapping[int, int]  # how many calls of each it is for

    @property
    def repeats(self) -> float:
        """How many times as many such calls take no more than half of what is spare."""
        spares = (
            (each.budget.room - each.need.total) / (each.need.total + each.budget.inputs + 1) for each in self.decisions
        )
        return min(spares, default=0) / 2


def _invocations(calls: Sequence[Call]) -> list[Invocation]:
    return list(dict.fromkeys(call.entry[0] for call in calls if call.entry is not None))


def _needs_mending(call: Call) -> bool:
    return call.recording and call.body is not None and bool(call.body.template.wrong_in_place)


def _graph_of(calls: Sequence[Call], heads: Sequence[Tensor]) -> tuple[Snapshot, Graph]:
    snapshot = eager_snapshot(calls)
    named = snapshot.values_of(tensor for call in calls for tensor in call.living_outputs if tensor.is_named)
    return snapshot, Graph(snapshot.nodes, named, snapshot.values_of(heads), entries=snapshot.entries)


def _devices_of(graph: Graph) -> set[str]:
    return {computing_device(node.outputs[0].spec.device) for node in graph.nodes}


def _heads_of(graph: Graph) -> list[Value]:
    return [head for head in graph.heads if head.requires_grad and head.node is not None]


def _model_of(graph: Graph, snapshot: Snapshot) -> Callable[[Backend], Footprint]:
    adding = frozenset(value for value in snapshot.leaves if snapshot.tensor_of(value).grad_req == "add")
    outputs = [value for value in graph.targets if value.node is not None]
    return functools.partial(footprint, graph.nodes, outputs=outputs, heads=_heads_of(graph), eager=True, adding=adding)


def _arrays(found: Footprint, graph: Graph) -> int:
    """Their peak, without those that a static graph keeps."""
    return found.peak_with(_heads_of(graph)) - found.static


class Eager:
    def __init__(self, runtime: Runtime, step_back: Callable[[], None]) -> None:
        self._runtime, self._tape, self._step_back = runtime, runtime.tape, step_back
        self._known: dict[Hashable, Forecast] = {}  # by the prefixes of calls that fit
        self._too_large: set[Hashable] = set()
        self._waiting: set[Hashable] = set()  # first calls that found the device too full
        self._examined: weakref.WeakSet[Template] = weakref.WeakSet()
        self._version = -1
        self._prefixes: list[int] = []  # of this step, committed calls included
        self.forecast: Forecast | None = None  # that the running calls were admitted by
        self._adopted_in = -1  # the context's version at that time
        self._beyond: collections.Counter[int] = collections.Counter()  # the calls since, by their kind
        self.forecasts: list[Forecast] = []  # all of this step

    def _refresh(self) -> None:
        if self._version != self._runtime.version or len(self._known) + len(self._too_large) > _MOST_KNOWN:
            self._known, self._too_large, self._waiting, self._version = {}, set(), set(), self._runtime.version

    def end_step(self) -> None:
        self._prefixes, self.forecast, self.forecasts = [], None, []
        self._runtime.too_much.clear()

    def tell_of_mending(self, call: Call) -> None:
        """Once for each compiled graph, whether it will run eagerly or not."""
        if call.body is not None and _needs_mending(call) and call.body.template not in self._examined:
            self._examined.add(call.body.template)
            snapshot = eager_snapshot([call])
            if wrong := wrong_in_place(snapshot.nodes, snapshot.values_of(call.living_outputs)):
                slopes = [node.inputs[1].name or node.label for node in reversed(wrong)]
                self._runtime.reporter.warn("in place", explanations.mended_slopes(slopes))

    def run_if_known(self, call: Call) -> None:
        self._refresh()
        tape, forecast = self._tape, self._known.get(call.prefix)
        if forecast is None or tape.is_mixed or len(tape.pending) > 1:
            return
        if not call.is_view and self.forecast is None:
            if call.prefix in self._waiting or self._is_crowded(forecast):
                return
            # The last step's graph may live until this one rebinds its name, so only a later refusal is believed.
            if not self._admit(forecast, may_lower=False):
                self._waiting.add(call.prefix)
                return
            self._publish(forecast, tape.run, quietly=True)
        self._run(tape.pending)

    def flush(self, heads: Sequence[Tensor] = (), is_final: bool = False, own_only: bool = False) -> bool:
        """Runs what is pending if it fits, with a backward pass from `heads`. `is_final` if that pass is next."""
        tape = self._tape
        pending = tape.pending
        if tape.is_mixed:
            return False
        if own_only:
            pending = [call for call in pending if call.thread == threading.get_ident()]
            sources = {tensor.call for call in pending for tensor in call.inputs if tensor.data is None}
            pending = pending if sources <= set(pending) else tape.pending
        if not pending and not is_final:
            return True
        if not is_final and self._is_more_of_the_same(pending):
            return self._run(pending)
        calls = sorted((*tape.run, *pending), key=lambda call: call.serial)
        while (forecast := self._decide(calls, heads, is_final)) is not None:
            if self._is_admitted(forecast) or self._admit(forecast):
                self._adopt(forecast)
                self._publish(forecast, calls, quietly=forecast.is_training and not is_final)
                return self._run(pending)
        return False

    def _is_admitted(self, forecast: Forecast) -> bool:
        """A loader's own blocks may have begun the step, on the host."""
        devices = {each.device for each in self.forecast.decisions} if self.forecast else None
        return devices is not None and all(each.device in devices for each in forecast.decisions)

    def _is_more_of_the_same(self, pending: Sequence[Call]) -> bool:
        """A script that reads after each call would otherwise have all its calls forecast anew at each read."""
        if (forecast := self.forecast) is None or self._adopted_in != self._runtime.version:
            return False
        if any(account.ceilings[forecast.is_training].nbytes for account in self._runtime.tracker.accounts.values()):
            return False
        self._beyond.update(call.kind for call in pending)
        repeats = forecast.repeats
        return all(self._beyond[call.kind] <= repeats * forecast.kinds.get(call.kind, 0) for call in pending)

    def claim_for_mxnet(self, calls: Sequence[Call]) -> None:
        """Notes what these hold for backward, once they are no longer on the tape."""
        if (forecast := self.forecast) is not None:
            counts = collections.Counter(call.kind for call in calls if call.kind in forecast.kinds)
            scale = max([1, *(count / forecast.kinds[kind] for kind, count in counts.items())])
            for decision in forecast.decisions:
                self._runtime.tracker.account(decision.device).committed += int(scale * decision.held)

    def force(self, heads: Sequence[Tensor]) -> bool:
        """Runs what is pending, whatever the options and the budget. False if that is beyond the budget."""
        calls = sorted((*self._tape.run, *self._tape.pending), key=lambda call: call.serial)
        self._runtime.keeper.require(
            [t.array for call in calls for t in call.inputs if t.is_leaf and t.data is not None]
        )
        fits = not calls or self._forecast(calls, heads, heeds_options=False) is not None
        self._queue(self._tape.pending)
        return fits

    def preview(self, heads: Sequence[Tensor]) -> bool:
        calls = sorted((*self._tape.run, *self._tape.pending), key=lambda call: call.serial)
        forecast = None if self._tape.is_mixed or not calls else self._forecast(calls, heads)
        if forecast is not None:
            self._publish(forecast, calls, quietly=True)
        return forecast is not None

    def outlook(self, earlier: Sequence[Call], heads: Sequence[Tensor]) -> tuple[dict[str, int], dict[str, Plan]]:
        """By device: what those calls and the tape's would need as written, and their plan if they would run so."""
        calls = sorted({*earlier, *self._tape.run, *self._tape.pending}, key=lambda call: call.serial)
        snapshot, graph = _graph_of(calls, heads)
        needs = {}
        for device in _devices_of(graph):
            own = graph.on_devices({device})
            found = _model_of(own, snapshot)(self._runtime.tracker.account(device).backend)
            needs[device] = _arrays(found, own) + found.workspace + found.cached + found.static
        forecast = None if self._tape.is_mixed else self._forecast(calls, heads)
        return needs, dict(filter(None, reversed(forecast.plans))) if forecast else {}

    def refuse_from_now(self) -> None:
        self._too_large.update(self._prefixes)
        for prefix in self._prefixes:
            self._known.pop(prefix, None)

    def _decide(self, calls: Sequence[Call], heads: Sequence[Tensor], is_final: bool) -> Forecast | None:
        self._refresh()
        if not calls:
            return Forecast((), (), True, {})
        last = {call.thread: call.prefix for call in calls}
        key = (frozenset(last.values()), len(calls), *(head.call and head.call.prefix for head in heads))
        if key in self._too_large or (not is_final and not self._too_large.isdisjoint(last.values())):
            return None
        forecast = self._known.get(key)
        if forecast is None or (self.forecast is None and self._is_crowded(forecast)):
            forecast = self._forecast(calls, heads)
        self._prefixes += [call.prefix for call in calls if call.state is State.PENDING]
        if forecast is None:
            self._too_large.add(key)
            self.refuse_from_now()
        elif key not in self._known:
            self._known[key] = forecast
            self._known.update({call.prefix: forecast for call in calls if call.prefix not in self._too_large})
        return forecast

    def _forecast(self, calls: Sequence[Call], heads: Sequence[Tensor], heeds_options: bool = True) -> Forecast | None:
        """None if the step must not run eagerly."""
        runtime = self._runtime
        if heeds_options and not in_place.can_forbid() and any(map(_needs_mending, calls)):
            return None
        snapshot, graph = _graph_of(calls, heads)
        options, batches = runtime.options_of(snapshot.invocations), assign_rows(graph).batches
        is_training = any(value.requires_grad for node in graph.nodes for value in node.outputs)
        is_split = any(size < rows for rows, size in runtime.micro_batches(snapshot.invocations, batches).items())
        if heeds_options and (
            self._is_wrong_on_mkldnn(graph) or is_split or (options.recompute is True and is_training)
        ):
            return None
        if not settling.can_run_eagerly(runtime.keeper, list(map(snapshot.tensor_of, snapshot.leaves)), is_training):
            return None
        if not self._adds_rightly(graph, snapshot):
            return None
        decisions = {}
        for device in _devices_of(graph):
            decision = self._decision(graph.on_devices({device}), snapshot, device, is_training, hash(calls[-1].prefix))
            if decision is None:
                return None
            decisions[device] = decision
        described = {device: self._plan(graph, each, is_training) for device, each in decisions.items()}
        plans: dict[Invocation, tuple[str, Plan]] = {}
        for value, entry in graph.entries.items():
            if (decision := decisions.get(computing_device(value.spec.device))) is None:
                continue
            for number in entry.nets:
                invocation = snapshot.invocations[number]
                plan = replace(described[decision.device], sizes=(batches.get(number, 1),), net=invocation.name)
                plans.setdefault(invocation, (decision.device, plan))
        kinds = collections.Counter(call.kind for call in calls)
        return Forecast(list(decisions.values()), [plans.get(each) for each in _invocations(calls)], is_training, kinds)

    def _plan(self, graph: Graph, decision: Decision, is_training: bool) -> Plan:
        """For no net and no batch yet. A step that runs as written may still have its optimizer's state away."""
        budget, backend = decision.budget, self._runtime.tracker.account(decision.device).backend
        plan = Plan((1,), False, budget.taken + decision.need.total, budget.total, explanations.FITS)
        away, updated = self._runtime.bytes_away(decision.device) if is_training else (0, 0)
        if not updated:
            return plan
        plain = costs.of_plain_gluon(graph.on_devices({decision.device}), backend)
        times = slowdown(plain, plain, backend, budget, away, updated)
        reason = plan.reason + explanations.residence(away, backend)
        return replace(plan, reason=reason, slowdown=times, moved=2 * updated, offloaded=away)

    def _is_wrong_on_mkldnn(self, graph: Graph) -> bool:
        """Whether MXNet's own backward pass may be, which a plan's is not. The user is told once."""
        faults = {"if a convolution follows it": traits.may_misread_blocks} if graph.may_have_blocked_layouts else {}
        for condition, has_it in {**faults, "if its input is a view": traits.misreads_a_view}.items():
            node = next(filter(has_it, graph.nodes), None)
            if node is not None and self._runtime.tracker.account(computing_device(device_of(node))).backend.mkldnn:
                self._runtime.reporter.warn(condition, explanations.mended_on_mkldnn(node.label, condition))
                return True
        return False

    def _adds_rightly(self, graph: Graph, snapshot: Snapshot) -> bool:
        """Where the script has set "add" itself. Of the faults, only a sparse gradient's needs a plan."""
        leaves = {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        adding = {value: tensor for value, tensor in leaves.items() if tensor.grad_req == "add" and tensor.param}
        statuses = self._runtime.judge(graph, adding, snapshot) if adding else {}
        for value, status in statuses.items():
            if status in (Status.FAULTY, Status.UNVERIFIED):
                self._runtime.by_hand.add(adding[value].param)
        return Status.SPARSE not in statuses.values()

    def _decision(self, graph: Graph, snapshot: Snapshot, device: str, is_training: bool, key: int) -> Decision | None:
        runtime, invocations = self._runtime, snapshot.invocations
        account, leaves = (
            runtime.tracker.account(device),
            {value: snapshot.tensor_of(value) for value in snapshot.leaves},
        )
        if any(
            value.nbytes // value.spec.dtype.itemsize > MOST_ELEMENTS for node in graph.nodes for value in node.outputs
        ):
            return None
        budget = runtime.tracker.budget(
            device, leaves.values(), runtime.options_of(invocations).memory_limit
        ).with_reserve()
        history = runtime.history(invocations, account, budget, is_training)
        budget = runtime.chastened(budget, account, history)
        room = budget.allowed
        model = _model_of(graph, snapshot)
        found = model(account.backend)
        arrays = _arrays(found, graph)
        spare = room - arrays - found.cached - found.static
        if account.backend.gpu and 0 < spare < max(2 * found.workspace, _SURELY_ENOUGH_WORKSPACE):
            found = model(runtime.measured_backend(account, history, graph.nodes, room, not budget.is_the_devices))
        for copies in dict.fromkeys((1 if native.is_sharing_workspace() else native.workspaces(account.ctx).copies, 1)):
            need = Need(key, arrays, copies * found.workspace, found.cached + found.static)
            if need.total <= room:
                is_pooled = account.device.can_confine and need.total - arrays + pooled_bytes(found.blocks) <= room
                shares_workspace = copies == 1 and not account.backend.gpu
                return Decision(
                    [device], need, budget, history, None, found.held - found.static, shares_workspace, is_pooled
                )
        if graph.heads:
            runtime.too_much[device] = need.total
        return None

    def _is_crowded(self, forecast: Forecast) -> bool:
        """By results that the script has come to hold since. It often drops them when the net's call returns."""
        for decision in forecast.decisions:
            sizes = self._tape.held_sizes(decision.device)
            if sum(sizes.values()) - decision.budget.held > max(LARGE, decision.budget.room - decision.need.total):
                return True
        return False

    def _admit(self, forecast: Forecast, may_lower: bool = True) -> bool:
        runtime = self._runtime
        if all(call.is_view for call in self._tape.latest_run()):
            recovery.wait()  # an earlier failure is the script's, and nothing here can redo it
        for decision in forecast.decisions:
            runtime.start_gauges(decision.device)
            if decision.shares_workspace and native.share_one_workspace(True):
                runtime.tracker.shed()
            if not runtime.admit(decision, may_lower=may_lower):
                self._refresh()
                return False
        self._adopt(forecast)
        return True

    def _adopt(self, forecast: Forecast) -> None:
        self.forecast, self._beyond, self._adopted_in = forecast, collections.Counter(), self._runtime.version
        self.forecasts.append(forecast)
        for decision in forecast.decisions:
            self._runtime.risk(decision)

    def _publish(self, forecast: Forecast, calls: Sequence[Call], quietly: bool) -> None:
        for invocation, found in zip(_invocations(calls), forecast.plans):
            if found is not None:
                self._runtime.publish(invocation, found[1], found[0], forecast.is_training, quietly)
                if found[1].slowdown > NOTABLY_SLOW and not quietly:
                    self._tell_of_slowness(
                        found[1], next(each for each in forecast.decisions if each.device == found[0])
                    )

    def _tell_of_slowness(self, plan: Plan, decision: Decision) -> None:
        budget, backend = decision.budget, self._runtime.tracker.account(decision.device).backend
        ending = budget.enough_for(decision.need.total + plan.offloaded)
        self._runtime.reporter.warn(SLOW, explanations.is_slow(plan, backend, ending, budget.capacity))

    def _run(self, calls: Sequence[Call]) -> bool:
        """False if an allocation has failed at once, and all has been rolled back. Most failures show at a wait."""
        failures = recovery.record.count
        try:
            self._queue(calls)
        except recovery.AllocationFailed as failure:
            failure.__traceback__ = None
            recovery.answer(failures)
            self._step_back()
            return False
        return True

    def _queue(self, calls: Sequence[Call]) -> None:
        tape, calls = self._tape, list(calls)
        with keeping_modes(), undoing(tape.drop_from_pending):
            for call in calls:
                facts = facts_of(call)
                recovery.record.is_in_collective |= facts.collective is not None
                if facts.statistics and batchnorm.has_cudnn(call.specs[0].device):
                    mx.autograd.set_recording(False)
                    statistics = [call.inputs[at] for at in facts.statistics]
                    protect(tape, statistics, statistics)
                    call.undo = saved_statistics(statistics)
                mx.autograd.set_recording(call.recording)
                mx.autograd.set_training(call.training)
                tape.note_run(call, self._results(call))
                self._prefixes.append(call.prefix)

    def _results(self, call: Call) -> Sequence[NDArray]:
        shares_casts, by_hand = casts.is_on(), self._runtime.by_hand
        arrays = [
            tensor.source if shares_casts and tensor.param and tensor.rewritten is None else tensor.data
            for tensor in call.inputs
        ]
        for at, tensor in enumerate(call.inputs if by_hand and call.recording else ()):
            if tensor.grad_req == "add" and tensor.param in by_hand:
                arrays[at] = reshaped(tensor.array, tensor.spec.shape)  # the view's backward pass does the adding
        if shares_casts and call.op.name == "amp_cast" and call.inputs[0].param:
            return [casts.shared_cast(arrays[0], call.specs[0].dtype)]
        arrays = list(casts.resolved(arrays)) if shares_casts else arrays
        if call.body is None:
            return invoking.apply(call.op, call.is_view, arrays, call.specs[0])
        made = call.body.compiled(*arrays)
        return [each.as_nd_ndarray() for each in (made if isinstance(made, list) else [made])]
