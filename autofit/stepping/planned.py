"""Running the tape by a plan. `Planned.run` takes a step from the trace to the plan to its execution."""

from __future__ import annotations

import collections
import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, Callable, Hashable, Sequence

import mxnet as mx

from ..devices import recovery
from ..devices.accounts import Need
from ..devices.recovery import AllocationFailed
from ..errors import AutofitError, SplitError
from ..execution import batchnorm
from ..execution.check import Status
from ..execution.gradients import ParameterSums, is_sparse
from ..execution.machine import Machine, Run
from ..execution.offloading import InNumpy, Spill
from ..graph import traits
from ..graph.graph import Graph
from ..graph.nodes import Compiled, Node, Operator
from ..internals import graphs, native
from ..internals.arrays import computing_device, set_to_zero, zeros
from ..planning.plan import Plan
from ..planning.planner import Planner, Request, is_live
from ..planning.program import Program, Setting
from ..planning.scheduling import schedule
from ..planning.strategies import Whole
from ..splitting.assignment import Assignment, assign_rows
from ..splitting.rewrites import simplified
from ..tracing.snapshots import signature
from ..tracing.tape import Call, Tensor, next_serial
from ..tracing.templates import OUTPUT
from . import explanations
from .budget import Budget
from .context import Context, Memory
from .work import Backward, Work, gather, owes_statistics

MOST_FAILURES = 6
_MOST_CHOICES = 128
_NOTABLY_MORE = 1.1  # room, for which a plan is made anew


@dataclass(eq=False)
class Choice:
    """A program for one group of devices, and what was known when it was chosen."""

    program: Program
    operators: Sequence[Operator]
    room: int
    version: int
    plans: dict[int, Plan]  # by the invocation's number
    warnings: Sequence[tuple[str, str]]
    is_fixed: bool


@dataclass
class _Share:
    choice: Choice
    devices: Sequence[str]
    budget: Budget
    memory: Memory

    @property
    def need(self) -> Need:
        demand = self.choice.program.demand
        return Need(self.choice, demand.peak, demand.workspace, demand.cached)


class Planned:
    def __init__(self, context: Context, protect: Callable[[Sequence[Tensor]], None]) -> None:
        self._context, self._tape, self._protect = context, context.tape, protect
        self._choices: collections.OrderedDict[Hashable, Choice] = collections.OrderedDict()
        self.owed: list[Call] = []  # BatchNorms whose statistics plain Gluon would have moved by now
        self.spill = functools.lru_cache(maxsize=None)(Spill)
        self.tripwires: set[str | None] = set()  # variables that stand where untraced code took a value
        self.searches = 0

    def run(self, targets: Sequence[Tensor] = (), backward: Backward | None = None, is_streamed: bool = False) -> Any:
        """Computes the targets, and gives the backward pass's gradients. A streamed target is returned."""
        recovery.wait()
        self.owed = [call for call in self.owed if owes_statistics(call)]
        work = gather(targets, list(self._tape.detached), () if targets else self.owed, backward, is_streamed)
        if backward is not None:
            self.refuse_if_tripped(backward.leaves)
        for failures in itertools.count(1):
            shares: list[_Share] = []
            run = None
            try:
                work, shares = self._admitted(work)
                run = self._prepared(work, shares, backward)
                machines = self._execute(work, shares, run)
                break
            except AllocationFailed as failure:
                self._step_back(work, shares, run, failure, failures)
            except mx.MXNetError as error:
                raise self._located(work, shares, error) from None
        return self._deliver(work, shares, run, machines, backward)

    def preview(self, backward: Backward) -> None:
        work, shares = self._decided(gather((), (), (), backward, False))
        self._publish(work, shares, quietly=True)

    def refuse_if_tripped(self, leaves: Sequence[Tensor]) -> None:
        arrays = [tensor.array for tensor in leaves if tensor.param is None]
        if self.tripwires and not self.tripwires.isdisjoint(graphs.variables_of(arrays)):
            raise SplitError(
                "The loss depends on an array that was made from another's `handle`, past MXNet's operators, and in a "
                "step that does not fit no gradient can pass there. Use an operator or an autograd.Function."
            )

    # The plan

    def _admitted(self, work: Work) -> tuple[Work, list[_Share]]:
        context = self._context
        if native.share_one_workspace(True):
            context.books.shed()
        while True:
            chosen, shares = self._decided(work)
            for share in shares:
                context.start_gauges(share.devices[0])
            accounts = ((context.books.account(device), share) for share in shares for device in share.devices)
            if all(
                context.admit(account, each.need, each.budget, not each.choice.is_fixed) for account, each in accounts
            ):
                return chosen, shares

    def _decided(self, work: Work) -> tuple[Work, list[_Share]]:
        """Held values are kept only if there is room for them."""
        key, groups = signature(work.graph, work.snapshot.leaves), work.graph.device_groups()
        shares = [self._share(work, key, group, is_final=not work.graph.extras) for group in groups]
        return (work, list(filter(None, shares))) if all(shares) else self._decided(work.without_extras())

    def _share(self, work: Work, key: Hashable, group: frozenset[str], is_final: bool) -> _Share | None:
        context, snapshot, is_training = self._context, work.snapshot, bool(work.graph.heads)
        leaves = {value: snapshot.tensor_of(value) for value in snapshot.leaves}
        options = context.options_of(snapshot.invocations)
        devices = sorted({computing_device(device) for device in group}, key=lambda name: (name[:3] != "gpu", name))
        kept = sum(call.mask.nbytes for call in snapshot.calls if call.mask) + sum(
            sum(value.nbytes for value in (*node.inputs, *node.outputs) if not value.name)
            for node in work.graph.nodes
            if node.origin in work.graph.done
        )
        budgets = {
            device: context.books.budget(device, leaves.values(), options.memory_limit, kept) for device in devices
        }
        tightest = min((each for each in devices if each[:3] == devices[0][:3]), key=lambda each: budgets[each].room)
        account, budget = context.books.account(tightest), budgets[tightest]
        memory = context.memory(snapshot.invocations, account, budget, is_training)
        room = context.room(account, budget, memory, is_training)
        adding = frozenset(value.origin for value, tensor in leaves.items() if tensor.grad_req == "add")
        key = key, group, adding, tuple((id(each.fitting), each.recording) for each in snapshot.invocations)
        choice = self._choices.get(key)
        is_stale = choice is None or choice.version != context.version
        if (
            choice is None
            or is_stale
            or not min(choice.program.need, choice.room) <= room <= max(choice.room, 0) * _NOTABLY_MORE + (1 << 20)
        ):
            choice = self._choose(work, work.graph.on_devices(group), budget, room, tightest, memory, is_final)
            if choice is None:
                return None
            self._choices[key] = choice
            if len(self._choices) > _MOST_CHOICES:
                self._choices.popitem(last=False)
        self._choices.move_to_end(key)
        return _Share(choice, [each for each in devices if each[:3] == devices[0][:3]], budget, memory)

    def _choose(
        self, work: Work, traced: Graph, budget: Budget, room: int, device: str, memory: Memory, is_final: bool
    ) -> Choice | None:
        context, snapshot = self._context, work.snapshot
        self.searches += 1
        for node in traced.nodes:
            call = snapshot.calls[node.origin]
            node.compiled = None if call.op is OUTPUT else Compiled(call.serial[0], False)
        if any(traits.is_synchronised(node.op, node.training) for node in traced.nodes):
            raise SplitError(
                "SyncBatchNorm waits for all devices at each pass, so a batch that does not fit cannot be split or "
                "recomputed. Use nn.BatchNorm, or a smaller batch."
            )
        graph, options, account = (
            simplified(traced),
            context.options_of(snapshot.invocations),
            context.books.account(device),
        )
        rows, is_training = assign_rows(graph), bool(graph.heads)
        fixed = {
            rows: size
            for rows, size in context.micro_batches(snapshot.invocations, rows.batches).items()
            if size < rows
        }
        if fixed and is_training and options.batchnorm == "exact" and any(map(is_live, rows.splits)):
            raise explanations.batchnorm_forbids_micro_batch(*next(iter(fixed.items()))[::-1])
        direct = {value: snapshot.tensor_of(value) for value in graph.direct if value in graph.differentiated}
        adding = {value for value, tensor in direct.items() if tensor.grad_req == "add"}
        has_failed = account.ceilings[is_training].nbytes is not None
        request = Request(
            Setting(account.backend, adding=adding),
            room,
            may_split=options.splits,
            recompute=options.recompute,
            spares_time=options.recompute is not True or options.memory_limit is not None,
            batchnorm=options.batchnorm,
            micro_batches=fixed,
            may_lower=has_failed,
            may_offload=options.splits,
        )
        program = context.measured(
            lambda backend: Planner(
                graph, rows, replace(request, setting=replace(request.setting, backend=backend))
            ).choose(),
            account,
            budget,
        )
        is_parted = any(stage.sizes for stage in program.stages)
        statuses = context.judge(
            graph, direct if is_parted else {value: direct[value] for value in program.setting.adding}
        )
        if by_hand := {value.origin for value, status in statuses.items() if status is not Status.SOUND}:
            request = replace(
                request, setting=replace(program.setting, offloaded=frozenset(), adding=adding, by_hand=by_hand)
            )
            program = Planner(graph, rows, request).choose()
            statuses = context.judge(graph, {value: direct[value] for value in program.setting.adding})
            by_hand.update(value.origin for value, status in statuses.items() if status is not Status.SOUND)

        warnings = []
        is_fitted = any(each.fitting is not None for each in snapshot.invocations)
        excess = program.need - (budget.total - budget.taken - budget.fixed_margin)
        if excess > 0 and not fixed:
            if not is_final:
                return None
            is_refused = is_training and is_fitted and excess > budget.incidental
            if (
                is_refused and (options.memory_limit or options.recompute is not True)
            ) or budget.present + program.need > budget.capacity + budget.reserve:
                raise explanations.nothing_fits(
                    program, budget, next(iter(rows.batches.values()), 1), _forbidden(options, rows)
                )
            warnings.append(("exceeded", explanations.exceeded(program, budget)))
        whole = schedule(graph, [Whole(graph.nodes)], request.setting).need if graph.nodes else 0
        why = explanations.reason(
            program,
            whole,
            budget,
            bool(fixed),
            options.recompute is True and is_training,
            has_failed,
            room == memory.fatal,
        )
        plans = {
            number: Plan(
                explanations.sizes_of(program, batch, list(rows.batches.values())),
                program.recomputes,
                budget.taken + program.need,
                budget.total,
                why,
                snapshot.invocations[number].name,
                tuple(explanations.stages_of(program)),
                explanations.largest_whole(program),
                not program.splits_batchnorm,
            )
            for number, batch in rows.batches.items()
        }
        if program.splits_batchnorm and options.batchnorm == "auto" and plans:
            plan = min(plans.values(), key=lambda each: each.micro_batch)
            warnings.append(
                ("batchnorm", explanations.live_batchnorm(plan.micro_batch, plan.batch, bool(fixed), budget, whole))
            )
        is_for_batchnorm = (
            is_training and any(map(is_live, graph.nodes)) and (program.is_layer_by_layer or program.demand.moved)
        )
        if is_for_batchnorm and explanations.slowdown(replace(program, graph=graph)) > 2:
            warnings.append(("slow", explanations.is_slow(replace(program, graph=graph))))
        return Choice(
            program, [call.op for call in snapshot.calls], room, context.version, plans, warnings, bool(fixed)
        )

    def _publish(self, work: Work, shares: Sequence[_Share], quietly: bool = False) -> None:
        context, invocations = self._context, work.snapshot.invocations
        plans = sorted(
            (number, share.devices[0], plan) for share in shares for number, plan in share.choice.plans.items()
        )
        for number, device, plan in plans:
            if work.graph.heads or not invocations[number].recording:
                context.publish(invocations[number], plan, device, bool(work.graph.heads), quietly)
        for key, message in (each for share in shares for each in share.choice.warnings if not quietly):
            context.reporter.warn(key, message)

    # The execution

    def _prepared(self, work: Work, shares: Sequence[_Share], backward: Backward | None) -> Run:
        snapshot = work.snapshot
        self._publish(work, shares)
        for share in shares:
            self._context.risk(share.memory, share.need.total)
        settings = [share.choice.program.setting for share in shares]
        direct = {value: snapshot.tensor_of(value) for share in shares for value in share.choice.program.graph.direct}
        adding, by_hand = (set().union(*(getattr(each, name) for each in settings)) for name in ("adding", "by_hand"))
        run = Run(snapshot, ParameterSums(direct, adding, by_hand), self.spill)
        if backward is not None:
            run.train_mode, run.retain = backward.request.train_mode, backward.request.retain
        return run

    def _execute(self, work: Work, shares: Sequence[_Share], run: Run) -> list[Machine]:
        """All devices queue one piece of work before any is waited for."""
        machines = [Machine(share.choice.program, run, share.choice.operators) for share in shares]
        try:
            with recovery.attempt():
                for machine in machines:
                    heads = {value.origin: value for value in machine.program.graph.heads}
                    for value, gradient in work.seeds:
                        if value.origin in heads:
                            machine.seed(heads[value.origin], gradient)
                for _ in itertools.zip_longest(*(machine.run() for machine in machines)):
                    recovery.wait()
                run.sums.finish()
        finally:
            while run.places:
                run.places.pop().close()
        return machines

    def _step_back(
        self, work: Work, shares: Sequence[_Share], run: Run | None, failure: AllocationFailed, count: int
    ) -> None:
        """A fixed size, and one that keeps BatchNorm exact, is lowered only after a second failure."""
        context, is_training = self._context, bool(work.graph.heads)
        failure.__traceback__ = failure.__cause__ = failure.__context__ = None  # they hold the failed try's arrays
        is_lost = run is not None and run.has_overwritten()
        if run is not None:
            run.discard()
        for share in shares:
            for device in share.devices:
                lowers = count > 1 or not share.choice.is_fixed
                context.step_back(context.books.account(device), share.need.total, is_training, lowers)
        if is_lost:
            raise failure
        if count > MOST_FAILURES:
            raise explanations.gave_up(failure.cause, count)

    def _located(self, work: Work, shares: Sequence[_Share], error: mx.MXNetError) -> mx.MXNetError:
        """MXNet reports an operator's error at some later wait. So forward runs again, with a wait after each."""
        if isinstance(error, AutofitError) or not shares:
            return error
        latest: list[Node] = []

        def watch(node: Node) -> None:
            recovery.wait()
            latest[:] = [node]

        run = Run(work.snapshot, ParameterSums({}, set(), set()), self.spill, before_each=watch, is_forward_only=True)
        try:
            self._execute(work, shares, run)
        except mx.MXNetError:
            call = work.snapshot.calls[latest[0].origin] if latest else None
            if call is not None and call.line is not None:
                where = f"{call.op.name}{f' in {call.block}' * bool(call.block)}"
                error.args = (
                    f'{error}\nThe operator is {where}, called at File "{call.line[0].co_filename}", line {call.line[1]}',
                )
        return error

    # The results

    def _deliver(
        self, work: Work, shares: Sequence[_Share], run: Run, machines: Sequence[Machine], backward: Backward | None
    ) -> Any:
        snapshot, tape, streamed = work.snapshot, self._tape, None
        for origin in work.graph.lasting:
            call = snapshot.calls[origin]
            call.mask, call.result = call.mask or run.masks.get(origin), call.result or run.results.get(origin)
        self._move_statistics(work, run)
        if backward is not None:
            self._finish_backward(work, run, machines, backward)
        taken = {tensor.storage for tensor in tape.stored}
        for machine in machines:
            for value in (*machine.program.graph.targets, *machine.program.graph.extras):
                stored, tensor = machine.values.get(value), snapshot.tensors[value.origin or 0]
                if isinstance(stored, InNumpy):
                    streamed = stored.array
                elif stored is not None and tensor is not None and tensor.data is None:
                    array = stored.read()
                    # An operator that copies may have run as a view.
                    is_shared = native.storage_id(array.handle.value) in taken
                    tape.store(tensor, mx.nd.identity(array) if is_shared else array)
                    taken.add(tensor.storage)
        for tensor in filter(None, snapshot.tensors):
            if tensor.data is not None and not tensor.is_leaf and not tensor.requires_grad:
                tensor.call = tensor.producer = None
        for tensor in work.held:
            if not tensor.in_graph and tensor.producer is not None:
                tensor.call, tensor.is_recipe = None, True  # a compiled graph's other inputs can go
        if backward is None:
            self._context.journal.close()
        return streamed

    def _move_statistics(self, work: Work, run: Run) -> None:
        calls = {origin: work.snapshot.calls[origin] for origin in work.moving}
        calls = {origin: call for origin, call in calls.items() if all(each.is_leaf for each in call.inputs[3:])}
        moving = [
            (origin, call.op, *(each.array if each.source is None else each.source for each in call.inputs[3:]))
            for origin, call in calls.items()
        ]
        updates = run.statistics.updates(moving)  # type: ignore[arg-type]
        for origin, call in calls.items():
            call.has_moved_statistics |= run.statistics.has_seen(origin)
        self._protect([each for call in calls.values() for each in call.inputs[3:]])
        batchnorm.apply(updates)

    def _finish_backward(self, work: Work, run: Run, machines: Sequence[Machine], backward: Backward) -> None:
        """Gives every variable that MXNet's own pass would have reached its gradient, if only zeros."""
        snapshot, request = work.snapshot, backward.request
        found = {value.origin: stored for machine in machines for value, stored in machine.gradients.items()}
        written = {value.origin for machine in machines for step in machine.program.steps for value in step.variables}
        heads, head_grads, untouched = [], [], []
        for tensor in backward.leaves:
            value = snapshot.value_of(tensor)
            seeds = [gradient for each, gradient in work.seeds if each is value]
            if value in work.graph.direct and not seeds:
                graphs.set_fresh(tensor.array)
                untouched += [tensor] * (value.origin not in written and tensor.grad_req == "write")
            elif value.requires_grad and graphs.is_in_graph(tensor.array):
                gradient = (
                    found[value.origin].read().astype(tensor.spec.dtype, copy=False)
                    if value.origin in found
                    else zeros(tensor.spec)
                )
                heads.append(tensor.array)
                head_grads.append(sum(seeds, gradient) if value.origin not in found else gradient)
        for tensor in untouched:
            buffer = tensor.array.grad
            zeros(tensor.spec._replace(stype="row_sparse")).copyto(buffer) if is_sparse(tensor) else set_to_zero(
                [buffer]
            )
        if heads or request.variables:
            request.run(*graphs.merged(heads, head_grads))
            recovery.wait()
        if not request.retain:
            clear(backward.calls)


def clear(calls: Sequence[Call]) -> None:
    """What a backward pass does to the graph that it has gone through."""
    now = next_serial()
    for call in calls:
        for each in (call, *call.inner):
            for tensor in each.living_outputs:
                tensor.cleared_at = now * tensor.in_graph
                tensor.requires_grad = tensor.in_graph = False


def _forbidden(options: Any, rows: Assignment) -> str:
    if not options.splits:
        return " Or use autofit.Trainer, which also splits the batch."
    if options.batchnorm == "exact" and any(map(is_live, rows.splits)):
        return f" Or pass {explanations.option('batchnorm', 'per_micro_batch')}, which changes the gradient."
    return ""
