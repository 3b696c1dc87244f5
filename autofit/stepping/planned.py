"""Running the tape by a plan. `Planned._step` takes a step from the trace to the plan to its execution."""

from __future__ import annotations

import contextlib
import itertools
from typing import ContextManager, Mapping, Sequence

import mxnet as mx
import numpy as np

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..errors import AutofitError, SplitError
from ..execution import pacing, workspaces
from ..execution.away import HostSums
from ..execution.executor import Executor
from ..execution.gradients import ParameterSums
from ..execution.lowering import Executables
from ..execution.run import Run
from ..graph.nodes import Node
from ..internals import compiling, graphs, native
from ..internals.errors import lacks_an_algorithm
from ..planning.plan import Plan
from ..tracing.tape import Call, Tensor, calls_behind
from . import explanations
from .choosing import Chooser
from .collectives import lacks_peers
from .decisions import CompiledPlan, Decision
from .delivery import Delivery, mark_gradients
from .describing import with_traffic
from .in_flight import Pass, are_the_only_readers, finished, flying
from .recalling import Recaller, keeps_all
from .rollback import saved_statistics
from .runtime import Runtime
from .work import Backward, Work, gather, still_owing

MOST_FAILURES = 6
_MOST_IDLE_PLACES = 3  # times what a step offloads


def _may_run_ahead(choice: CompiledPlan) -> bool:
    """The script's thread itself copies to and from numpy or a file, and would take memory out of turn.

    On a CPU it also waits for single arrays, which clears an error. A workspace that has failed to grow, as it may in a
    program's first run, is then a danger to all that is queued.
    """
    config = choice.program.config
    return not choice.program.graph.streamed and (config.backend.gpu or (choice.has_run and not config.offloaded))


class Planned:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._tape = runtime, runtime.tape
        self._chooser, self._recaller, self.spill = Chooser(runtime), Recaller(), runtime.spill
        self.owed: list[Call] = []  # calls with BatchNorms whose statistics plain Gluon would have moved by now
        self.tripwires: set[str | None] = set()  # variables that stand where untraced code took a value

    @property
    def searches(self) -> int:
        return self._chooser.searches

    def run(self, targets: Sequence[Tensor] = (), is_streamed: bool = False) -> Mapping[Tensor, np.ndarray]:
        """Computes the targets; without any, decides on all that the script holds. Streamed targets are returned."""
        recovery.wait()
        work = gather(targets, list(self._tape.detached), () if targets else self.owed, None, is_streamed)
        delivery = finished(self._step(work, None, may_fly=False))
        self.owed = still_owing(self.owed)  # or the update would copy each weight that they read
        self._runtime.journal.close()
        return delivery.streamed

    def backward(self, backward: Backward, may_fly: bool) -> Pass[None]:
        recovery.wait()
        self.refuse_if_tripped(backward.leaves)
        detached, owed = list(self._tape.detached), self.owed
        work = self._recaller.work(backward, detached, owed, lambda: gather((), detached, owed, backward, False))
        yield from self._step(work, backward, may_fly)
        self.owed = []

    def _step(self, work: Work, backward: Backward | None, may_fly: bool) -> Pass[Delivery]:
        """The whole story. Nothing reaches the tape or the running statistics before the last line but one."""
        if not work.is_recalled and lacks_peers(work.snapshot.calls):
            raise explanations.lacks_devices()
        for failures in itertools.count(1):
            decisions: list[Decision] = []
            run = None
            try:
                work, decisions = self._admitted(work)
                with contextlib.closing(run := self._prepared(work, decisions, backward)):
                    with self._progress(work, decisions), recovery.attempt(waits=False):
                        executors = self._queue(work, decisions, run, backward)
                    if may_fly and backward is not None and self._can_fly(work, decisions, backward):
                        yield from flying(decisions[0].device, run.last_arrays())
                    with self._progress(work, decisions), recovery.attempt():
                        run.wait()
                        delivery = Delivery(self._tape, work, run, executors, backward)
                break
            except AllocationFailed as failure:
                executors = []
                self._step_back(decisions, run, failure, failures)
            except mx.MXNetError as error:
                executors = []
                if not self._can_do_otherwise(decisions, run, error):
                    raise self._located(work, decisions, error) from None
            may_fly = False
        for decision in decisions:
            decision.choice.has_run = True
        delivery.commit()
        return delivery

    def _progress(self, work: Work, decisions: Sequence[Decision]) -> ContextManager[None]:
        """Only a plan's first run has it. By the second, the user knows how long that takes."""
        if all(decision.choice.has_run for decision in decisions):
            return contextlib.nullcontext()
        what = "running the first step of a plan" if work.graph.heads else "computing a value that the script reads"
        stages = sum(len(decision.choice.program.stages) for decision in decisions)
        return self._runtime.reporter.progress(lambda: f"{what}, in {stages} stage{'s' * (stages > 1)}")

    def _can_fly(self, work: Work, decisions: Sequence[Decision], backward: Backward) -> bool:
        """Whether the update may be queued before the run is known to be sound: it changes what a second try reads."""
        held = [tensor for tensor in self._tape.detached if tensor.is_held and not tensor.is_leaf]
        return (
            work.is_recalled
            and len(decisions) == 1
            and not decisions[0].choice.program.graph.away
            and decisions[0].choice.has_run
            and len(work.graph.direct) == len(backward.leaves)
            and not work.graph.lasting
            and all(tensor.call in backward.calls or not tensor.requires_grad for tensor in held)
            and keeps_all(work, held)
            and are_the_only_readers(self._tape, calls_behind([*backward.heads, *held], lambda _: True))
        )

    def preview(self, backward: Backward) -> None:
        work, decisions = self._chooser.decisions(gather((), (), (), backward, False))
        self._publish(work, decisions, quietly=True)

    def refuse_if_tripped(self, leaves: Sequence[Tensor]) -> None:
        arrays = [tensor.array for tensor in leaves if tensor.param is None]
        if self.tripwires and not self.tripwires.isdisjoint(graphs.variables_of(arrays)):
            raise SplitError(
                "The loss depends on an array that was made from another's `handle`, past MXNet's operators, and in a "
                "step that does not fit no gradient can pass there. Use an operator or an autograd.Function."
            )

    # The plan

    def _admitted(self, work: Work) -> tuple[Work, list[Decision]]:
        runtime = self._runtime
        if native.share_one_workspace(True):
            runtime.tracker.shed()
        if any(name.startswith("gpu") for name in runtime.tracker.accounts) and not recovery.record.is_in_collective:
            native.use_one_worker_for_each_card()
        compiling.drop_idle()
        while True:
            chosen, decisions = self._chooser.decisions(work)
            for decision in decisions:
                runtime.start_gauges(decision.device)
            if all(map(runtime.admit, decisions)):
                return chosen, decisions

    def _plans(self, decision: Decision) -> Mapping[int, Plan]:
        """With what the script itself did to weights on the host before the last update, such as clipping."""
        choice, traffic = decision.choice, self._runtime.keeper.scripts_traffic.get(decision.device)
        if not (traffic and choice.program.graph.heads):
            return choice.plans
        backend, plain = choice.program.config.backend, choice.plain_seconds
        return {number: with_traffic(plan, traffic, plain, backend) for number, plan in choice.plans.items()}

    def _publish(self, work: Work, decisions: Sequence[Decision], quietly: bool = False) -> None:
        runtime, invocations = self._runtime, work.snapshot.invocations
        plans = sorted(
            (number, decision.device, plan) for decision in decisions for number, plan in self._plans(decision).items()
        )
        told = set()  # a step's other blocks, such as a teacher or a net's children, have the same plan
        for number, device, plan in sorted(plans, key=lambda each: not invocations[each[0]].is_net):
            invocation = invocations[number]
            if work.graph.heads or not invocation.recording:
                is_repeated = not invocation.is_net and device in told
                runtime.publish(invocation, plan, device, bool(work.graph.heads), quietly or is_repeated)
                told.add(device)
        for warnings in (decision.choice.warnings for decision in decisions if not quietly):
            for key in list(warnings):
                message = warnings.pop(key)
                if not runtime.reporter.has_said(key):
                    runtime.reporter.warn(key, message())

    # The execution

    def _prepared(self, work: Work, decisions: Sequence[Decision], backward: Backward | None) -> Run:
        snapshot = work.snapshot
        self._publish(work, decisions)
        for decision in decisions:
            # Of the next such step no part will be left to MXNet, since this one has not fitted.
            is_typical = not self._runtime.tracker.account(decision.device).committed
            self._runtime.risk(decision, is_typical)
            if (spill := self.spill(decision.device)).nbytes > _MOST_IDLE_PLACES * decision.choice.program.spilled > 0:
                spill.release()
        configs = [decision.choice.program.config for decision in decisions]
        direct = {
            value: snapshot.tensor_of(value) for decision in decisions for value in decision.choice.program.graph.direct
        }
        on_host = HostSums(snapshot, work.graph.direct, [decision.choice.program.graph for decision in decisions])
        run = Run(snapshot, ParameterSums(direct, configs), self.spill, on_host)
        run.compiles = all(decision.choice.compiles for decision in decisions)
        run.runs_ahead = all(_may_run_ahead(decision.choice) for decision in decisions)
        for decision in decisions:
            decision.choice.executables.renew(decision.choice.program.graph, lambda origin: snapshot.calls[origin].op)
        if backward is not None:
            run.train_mode, run.retain = backward.request.train_mode, backward.request.retain
        return run

    def _queue(self, work: Work, decisions: Sequence[Decision], run: Run, backward: Backward | None) -> list[Executor]:
        """All devices queue one piece of work before any is waited for."""
        run.restore = saved_statistics(work.state)
        executors = [Executor(decision.choice.program, decision.choice.executables, run) for decision in decisions]
        for executor in executors:
            heads = {value.origin: value for value in executor.program.graph.heads}
            for value, gradient in work.seeds:
                if value.origin in heads:
                    executor.values.seed(heads[value.origin], gradient)
        with compiling.planning_tightly():
            for awaited in pacing.together([executor.run() for executor in executors]):
                pacing.wait_for(awaited)
        run.sums.finish()
        if backward is not None:
            mark_gradients(work, run, executors, backward)
        return executors

    def _step_back(self, decisions: Sequence[Decision], run: Run | None, failure: AllocationFailed, count: int) -> None:
        """A fixed size, and one that keeps BatchNorm exact, is lowered only after a second failure."""
        failure.__traceback__ = failure.__cause__ = failure.__context__ = None  # they hold the failed try's arrays
        is_lost = run is not None and run.has_overwritten()
        if run is not None:
            run.discard()
        for decision in decisions:
            decision.choice.has_run = False
            self._runtime.step_back(decision, lowers=count > 1 or not decision.choice.is_fixed)
        if is_lost:
            raise failure
        if count > MOST_FAILURES:
            raise explanations.gave_up(failure.cause, count)

    def _can_do_otherwise(self, decisions: Sequence[Decision], run: Run | None, error: mx.MXNetError) -> bool:
        """After an error that may be of the plan's making: by its limits on cuDNN, or in its compiled graphs."""
        if run is None or isinstance(error, AutofitError) or run.has_overwritten():
            return False
        choices = [decision.choice for decision in decisions]
        if lacks_an_algorithm(str(error)) and any([workspaces.lift(each.limits) for each in choices]):  # noqa: C419
            for choice in choices:
                choice.executables = Executables()
        elif run.compiles:
            for choice in choices:
                choice.compiles = False
        else:
            return False
        run.discard()
        return True

    def _located(self, work: Work, decisions: Sequence[Decision], error: mx.MXNetError) -> mx.MXNetError:
        """MXNet reports an operator's error at some later wait. So forward runs again, with a wait after each."""
        if isinstance(error, AutofitError) or not decisions:
            return error
        latest: list[Node] = []

        def watch(node: Node) -> None:
            recovery.wait()
            latest[:] = [node]

        sums, on_host = ParameterSums({}, ()), HostSums(work.snapshot, frozenset(), ())
        run = Run(work.snapshot, sums, self.spill, on_host, compiles=False, before_each=watch, is_forward_only=True)
        try:
            with contextlib.closing(run), recovery.attempt():
                self._queue(work, decisions, run, None)
                run.wait()
        except mx.MXNetError:
            call = work.snapshot.calls[latest[0].origin] if latest else None
            if call is not None and call.line is not None:
                where = f"{call.op.name}{f' in {call.block}' * bool(call.block)}"
                code, line = call.line
                error.args = (f'{error}\nThe operator is {where}, called at File "{code.co_filename}", line {line}',)
        return error
