"""Running the tape as the script wrote it: in its order, through its own compiled graphs, bit for bit.

The first time, calls wait until something needs a value, and run if all of them together are forecast to fit. From then
on the same calls run the moment that they are made. Either way they stay on the tape, so that they can be taken back.
"""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from typing import Callable, Hashable, Mapping, NamedTuple, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.accounts import Need
from ..execution import batchnorm
from ..execution.check import Status
from ..graph.graph import Graph
from ..graph.memory import footprint, wrong_in_place
from ..graph.nodes import Compiled, Operator
from ..internals import casts, in_place, invoking, native
from ..internals.arrays import computing_device, reshaped
from ..internals.graphs import keeping_modes
from ..internals.interrupts import undoing
from ..planning.plan import Plan
from ..planning.program import MOST_ELEMENTS
from ..splitting.assignment import assign_rows
from ..tracing.results import LARGE
from ..tracing.snapshots import Snapshot
from ..tracing.tape import Call, Invocation, State, Tensor
from ..tracing.templates import Template, expand, facts_of
from . import explanations
from .budget import Budget
from .context import Context, Memory
from .rollback import saved_statistics

_MOST_KNOWN = 200_000  # prefixes
_SURELY_ENOUGH_WORKSPACE = 1 << 30
_INLINED = 2  # a compiled graph of no more operators than this runs as imperative ones do


class Share(NamedTuple):
    """One device's part of a forecast."""

    device: str
    need: Need
    held: int  # after forward
    budget: Budget
    memory: Memory
    shares_workspace: bool


class Forecast(NamedTuple):
    shares: Sequence[Share]
    plans: Sequence[tuple[str, Plan] | None]  # for each invocation, with its device
    is_training: bool
    kinds: Mapping[int, int]  # how many calls of each it is for

    @property
    def repeats(self) -> float:
        """How many times as many such calls take no more than half of what is spare."""
        spares = (
            (each.budget.room - each.need.total) / (each.need.total + each.budget.inputs + 1) for each in self.shares
        )
        return min(spares, default=0) / 2


def _invocations(calls: Sequence[Call]) -> list[Invocation]:
    return list(dict.fromkeys(call.entry[0] for call in calls if call.entry is not None))


def _snapshot_as_written(calls: Sequence[Call]) -> Snapshot:
    compiled = {
        call.serial[0]: Compiled(number, call.body.template.is_static)
        for number, call in enumerate(calls)
        if call.body and (call.body.template.is_static or len(expand(call)) - len(call.specs) > _INLINED)
    }
    return Snapshot([each for call in calls for each in expand(call)], compiled=compiled)


def _needs_mending(call: Call) -> bool:
    return call.recording and call.body is not None and bool(call.body.template.wrong_in_place)


class AsWritten:
    def __init__(
        self, context: Context, protect: Callable[[Sequence[Tensor]], None], step_back: Callable[[], None]
    ) -> None:
        self._context, self._tape, self._protect, self._step_back = context, context.tape, protect, step_back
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
        if self._version != self._context.version or len(self._known) + len(self._too_large) > _MOST_KNOWN:
            self._known, self._too_large, self._waiting, self._version = {}, set(), set(), self._context.version

    def end_step(self) -> None:
        self._prefixes, self.forecast, self.forecasts = [], None, []

    def tell_of_mending(self, call: Call) -> None:
        """Once for each compiled graph, whether it will run as written or not."""
        if call.body is not None and _needs_mending(call) and call.body.template not in self._examined:
            self._examined.add(call.body.template)
            snapshot = _snapshot_as_written([call])
            if wrong := wrong_in_place(snapshot.nodes, snapshot.values_of(call.living_outputs)):
                slopes = [node.inputs[1].name or node.label for node in reversed(wrong)]
                self._context.reporter.warn("in place", explanations.mended_slopes(slopes))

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
            if self.forecast is not None or self._admit(forecast):
                self._adopt(forecast)
                self._publish(forecast, calls, quietly=forecast.is_training and not is_final)
                return self._run(pending)
        return False

    def _is_more_of_the_same(self, pending: Sequence[Call]) -> bool:
        """A script that reads after each call would otherwise have all its calls forecast anew at each read."""
        if (forecast := self.forecast) is None or self._adopted_in != self._context.version:
            return False
        if any(account.ceilings[forecast.is_training].nbytes for account in self._context.books.accounts.values()):
            return False
        self._beyond.update(call.kind for call in pending)
        repeats = forecast.repeats
        return all(self._beyond[call.kind] <= repeats * forecast.kinds.get(call.kind, 0) for call in pending)

    def claim_for_mxnet(self, calls: Sequence[Call]) -> None:
        """Notes what these hold for backward, once they are no longer on the tape."""
        if (forecast := self.forecast) is not None:
            counts = collections.Counter(call.kind for call in calls if call.kind in forecast.kinds)
            scale = max([1, *(count / forecast.kinds[kind] for kind, count in counts.items())])
            for share in forecast.shares:
                self._context.books.account(share.device).committed += int(scale * share.held)

    def force(self, heads: Sequence[Tensor]) -> bool:
        """Runs what is pending, whatever the options and the budget. False if that is beyond the budget."""
        calls = sorted((*self._tape.run, *self._tape.pending), key=lambda call: call.serial)
        fits = not calls or self._forecast(calls, heads, heeds_options=False) is not None
        self._queue(self._tape.pending)
        return fits

    def preview(self, heads: Sequence[Tensor]) -> bool:
        calls = sorted((*self._tape.run, *self._tape.pending), key=lambda call: call.serial)
        forecast = None if self._tape.is_mixed or not calls else self._forecast(calls, heads)
        if forecast is not None:
            self._publish(forecast, calls, quietly=True)
        return forecast is not None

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
        """None if the step must not run as written."""
        context = self._context
        if heeds_options and not in_place.can_forbid() and any(map(_needs_mending, calls)):
            return None
        snapshot = _snapshot_as_written(calls)
        named = snapshot.values_of(tensor for call in calls for tensor in call.living_outputs if tensor.is_named)
        graph = Graph(snapshot.nodes, named, snapshot.values_of(heads), entries=snapshot.entries)
        options, batches = context.options_of(snapshot.invocations), assign_rows(graph).batches
        is_training = any(value.requires_grad for node in graph.nodes for value in node.outputs)
        is_split = any(size < rows for rows, size in context.micro_batches(snapshot.invocations, batches).items())
        if heeds_options and (is_split or (options.recompute is True and is_training)):
            return None
        if not self._adds_rightly(graph, snapshot):
            return None
        shares = {}
        for device in {computing_device(node.outputs[0].spec.device) for node in graph.nodes}:
            share = self._share(graph.on_devices({device}), snapshot, device, is_training, hash(calls[-1].prefix))
            if share is None:
                return None
            shares[device] = share
        plans: dict[Invocation, tuple[str, Plan]] = {}
        for value, entry in graph.entries.items():
            if (share := shares.get(computing_device(value.spec.device))) is None:
                continue
            for number in entry.nets:
                invocation, peak = snapshot.invocations[number], share.budget.taken + share.need.total
                plan = Plan(
                    (batches.get(number, 1),), False, peak, share.budget.total, "the whole batch fits", invocation.name
                )
                plans.setdefault(invocation, (share.device, plan))
        kinds = collections.Counter(call.kind for call in calls)
        return Forecast(list(shares.values()), [plans.get(each) for each in _invocations(calls)], is_training, kinds)

    def _adds_rightly(self, graph: Graph, snapshot: Snapshot) -> bool:
        """Where the script has set "add" itself. Of the faults, only a sparse gradient's needs a plan."""
        leaves = {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        adding = {value: tensor for value, tensor in leaves.items() if tensor.grad_req == "add" and tensor.param}
        statuses = self._context.judge(graph, adding, snapshot) if adding else {}
        for value, status in statuses.items():
            if status in (Status.FAULTY, Status.UNVERIFIED):
                self._context.by_hand.add(adding[value].param)
        return Status.SPARSE not in statuses.values()

    def _share(self, graph: Graph, snapshot: Snapshot, device: str, is_training: bool, key: int) -> Share | None:
        context, invocations = self._context, snapshot.invocations
        account, leaves = context.books.account(device), {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        if any(
            value.nbytes // value.spec.dtype.itemsize > MOST_ELEMENTS for node in graph.nodes for value in node.outputs
        ):
            return None
        budget = context.books.budget(
            device, leaves.values(), context.options_of(invocations).memory_limit
        ).with_reserve()
        heads = [head for head in graph.heads if head.requires_grad and head.node is not None]
        adding = frozenset(value for value, tensor in leaves.items() if tensor.grad_req == "add")
        outputs = [value for value in graph.targets if value.node is not None]
        memory = context.memory(invocations, account, budget, is_training)
        room = context.room(account, budget, memory, is_training)
        model = functools.partial(footprint, graph.nodes, outputs=outputs, heads=heads, as_written=True, adding=adding)
        found = model(account.backend)
        arrays = max(found.forward, found.backward + sum(head.nbytes for head in heads)) - found.static
        spare = room - arrays - found.cached - found.static
        if account.backend.gpu and 0 < spare < max(2 * found.workspace, _SURELY_ENOUGH_WORKSPACE):
            found = model(context.measured_backend(account, memory, graph.nodes, room, not budget.is_the_devices))
        for copies in dict.fromkeys((1 if native.is_sharing_workspace() else native.workspaces(account.ctx).copies, 1)):
            need = Need(key, arrays, copies * found.workspace, found.cached + found.static)
            if need.total <= room:
                return Share(
                    device, need, found.held - found.static, budget, memory, copies == 1 and not account.backend.gpu
                )
        return None

    def _is_crowded(self, forecast: Forecast) -> bool:
        """By results that the script has come to hold since. It often drops them when the net's call returns."""
        for share in forecast.shares:
            sizes = self._tape.held_sizes(share.device)
            if sum(sizes.values()) - share.budget.held > max(LARGE, share.budget.room - share.need.total):
                return True
        return False

    def _admit(self, forecast: Forecast, may_lower: bool = True) -> bool:
        context = self._context
        if all(call.is_view for call in self._tape.latest_run()):
            recovery.wait()  # an earlier failure is the script's, and nothing here can redo it
        for share in forecast.shares:
            context.start_gauges(share.device)
            if share.shares_workspace and native.share_one_workspace(True):
                context.books.shed()
            if not context.admit(context.books.account(share.device), share.need, share.budget, may_lower=may_lower):
                self._refresh()
                return False
        self._adopt(forecast)
        return True

    def _adopt(self, forecast: Forecast) -> None:
        self.forecast, self._beyond, self._adopted_in = forecast, collections.Counter(), self._context.version
        self.forecasts.append(forecast)
        for share in forecast.shares:
            self._context.risk(share.device, share.budget, share.memory, share.need.total)

    def _publish(self, forecast: Forecast, calls: Sequence[Call], quietly: bool) -> None:
        for invocation, found in zip(_invocations(calls), forecast.plans):
            if found is not None:
                self._context.publish(invocation, found[1], found[0], forecast.is_training, quietly)

    def _run(self, calls: Sequence[Call]) -> bool:
        """False if an allocation has failed at once, and all has been taken back. Most failures show at a wait."""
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
                recovery.record.is_meeting |= facts.meeting is not None
                if facts.statistics and batchnorm.moves_in_forward(_BATCHNORM, call.specs[0].device):
                    mx.autograd.set_recording(False)
                    self._protect(statistics := [call.inputs[at] for at in facts.statistics])
                    call.undo = saved_statistics(statistics)
                mx.autograd.set_recording(call.recording)
                mx.autograd.set_training(call.training)
                tape.note_run(call, self._results(call))
                self._prefixes.append(call.prefix)

    def _results(self, call: Call) -> Sequence[NDArray]:
        shares_casts, by_hand = casts.is_on(), self._context.by_hand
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


_BATCHNORM = Operator("BatchNorm")
