"""Running the tape by a plan. `Planned.run` takes a step from the trace to the plan to its execution."""

from __future__ import annotations

import itertools
from typing import Mapping, Sequence

import mxnet as mx
import numpy as np

from ..devices import recovery
from ..devices.recovery import AllocationFailed
from ..errors import AutofitError, SplitError
from ..execution import pacing
from ..execution.gradients import ParameterSums
from ..execution.machine import Machine, Run
from ..graph.nodes import Node
from ..internals import graphs, native
from ..tracing.tape import Call, Tensor
from . import explanations
from .choosing import Chooser, Share
from .context import Context
from .delivery import Delivery
from .meetings import lacks_twins
from .rollback import saved_statistics
from .work import Backward, Work, gather, owes_statistics

MOST_FAILURES = 6
_MOST_IDLE_PLACES = 3  # times what a step offloads


class Planned:
    def __init__(self, context: Context) -> None:
        self._context, self._tape = context, context.tape
        self._chooser, self.spill = Chooser(context), context.spill
        self.owed: list[Call] = []  # BatchNorms whose statistics plain Gluon would have moved by now
        self.tripwires: set[str | None] = set()  # variables that stand where untraced code took a value

    @property
    def searches(self) -> int:
        return self._chooser.searches

    def run(
        self, targets: Sequence[Tensor] = (), backward: Backward | None = None, is_streamed: bool = False
    ) -> Mapping[Tensor, np.ndarray]:
        """Computes the targets, and gives the backward pass's gradients. Streamed targets are returned."""
        recovery.wait()
        work = gather(targets, list(self._tape.detached), () if targets else self.owed, backward, is_streamed)
        if lacks_twins(work.snapshot.calls):
            raise explanations.lacks_devices()
        if backward is not None:
            self.refuse_if_tripped(backward.leaves)
        for failures in itertools.count(1):
            shares: list[Share] = []
            run = None
            try:
                work, shares = self._admitted(work)
                run = self._prepared(work, shares, backward)
                with recovery.attempt():
                    run.restore = saved_statistics(work.state)
                    delivery = Delivery(self._tape, work, run, self._execute(work, shares, run), backward)
                break
            except AllocationFailed as failure:
                self._step_back(work, shares, run, failure, failures)
            except mx.MXNetError as error:
                raise self._located(work, shares, error) from None
        for share in shares:
            share.choice.has_run = True
        delivery.commit()
        self.owed = list(filter(owes_statistics, self.owed))  # or the update would copy each weight that they read
        if backward is None:
            self._context.journal.close()
        return delivery.streamed

    def preview(self, backward: Backward) -> None:
        work, shares = self._chooser.shares(gather((), (), (), backward, False))
        self._publish(work, shares, quietly=True)

    def refuse_if_tripped(self, leaves: Sequence[Tensor]) -> None:
        arrays = [tensor.array for tensor in leaves if tensor.param is None]
        if self.tripwires and not self.tripwires.isdisjoint(graphs.variables_of(arrays)):
            raise SplitError(
                "The loss depends on an array that was made from another's `handle`, past MXNet's operators, and in a "
                "step that does not fit no gradient can pass there. Use an operator or an autograd.Function."
            )

    # The plan

    def _admitted(self, work: Work) -> tuple[Work, list[Share]]:
        context = self._context
        if native.share_one_workspace(True):
            context.books.shed()
        while True:
            chosen, shares = self._chooser.shares(work)
            for share in shares:
                context.start_gauges(share.devices[0])
            accounts = ((context.books.account(device), share) for share in shares for device in share.devices)
            if all(
                context.admit(account, each.need, each.budget, not each.choice.is_fixed) for account, each in accounts
            ):
                return chosen, shares

    def _publish(self, work: Work, shares: Sequence[Share], quietly: bool = False) -> None:
        context, invocations = self._context, work.snapshot.invocations
        plans = sorted(
            (number, share.devices[0], plan) for share in shares for number, plan in share.choice.plans.items()
        )
        told = set()  # a step's other blocks, such as a teacher or a net's children, have the same plan
        for number, device, plan in sorted(plans, key=lambda each: not invocations[each[0]].is_net):
            invocation = invocations[number]
            if work.graph.heads or not invocation.recording:
                is_repeated = not invocation.is_net and device in told
                context.publish(invocation, plan, device, bool(work.graph.heads), quietly or is_repeated)
                told.add(device)
        for key, message in (each for share in shares for each in share.choice.warnings if not quietly):
            context.reporter.warn(key, message)

    # The execution

    def _prepared(self, work: Work, shares: Sequence[Share], backward: Backward | None) -> Run:
        snapshot = work.snapshot
        self._publish(work, shares)
        for share in shares:
            # Of the next such step no part will be left to MXNet, since this one has not fitted.
            is_typical = not self._context.books.account(share.devices[0]).committed
            self._context.risk(share.devices[0], share.budget, share.memory, share.need.total, is_typical)
            if (spill := self.spill(share.devices[0])).nbytes > _MOST_IDLE_PLACES * share.choice.program.spilled > 0:
                spill.release()
        settings = [share.choice.program.setting for share in shares]
        direct = {value: snapshot.tensor_of(value) for share in shares for value in share.choice.program.graph.direct}
        adding, by_hand = (set().union(*(getattr(each, name) for each in settings)) for name in ("adding", "by_hand"))
        run = Run(snapshot, ParameterSums(direct, adding, by_hand), self.spill)
        # Workspaces grow in a program's first run, and one that fails to grow is a danger to all that is queued.
        run.may_queue = native.can_fence() and all(share.choice.has_run for share in shares)
        if backward is not None:
            run.train_mode, run.retain = backward.request.train_mode, backward.request.retain
        return run

    def _execute(self, work: Work, shares: Sequence[Share], run: Run) -> list[Machine]:
        """All devices queue one piece of work before any is waited for."""
        machines = [Machine(share.choice.program, run) for share in shares]
        try:
            for machine in machines:
                heads = {value.origin: value for value in machine.program.graph.heads}
                for value, gradient in work.seeds:
                    if value.origin in heads:
                        machine.seed(heads[value.origin], gradient)
            for awaited in pacing.together([machine.run() for machine in machines]):
                pacing.wait_for(awaited)
            run.sums.finish()
            recovery.wait()
        finally:
            while run.places:
                run.places.pop().close()
        return machines

    def _step_back(
        self, work: Work, shares: Sequence[Share], run: Run | None, failure: AllocationFailed, count: int
    ) -> None:
        """A fixed size, and one that keeps BatchNorm exact, is lowered only after a second failure."""
        context, is_training = self._context, bool(work.graph.heads)
        failure.__traceback__ = failure.__cause__ = failure.__context__ = None  # they hold the failed try's arrays
        is_lost = run is not None and run.has_overwritten()
        if run is not None:
            run.discard()
        for share in shares:
            share.choice.has_run = False
            for device in share.devices:
                lowers = count > 1 or not share.choice.is_fixed
                context.step_back(context.books.account(device), share.need.total, is_training, lowers)
        if is_lost:
            raise failure
        if count > MOST_FAILURES:
            raise explanations.gave_up(failure.cause, count)

    def _located(self, work: Work, shares: Sequence[Share], error: mx.MXNetError) -> mx.MXNetError:
        """MXNet reports an operator's error at some later wait. So forward runs again, with a wait after each."""
        if isinstance(error, AutofitError) or not shares:
            return error
        latest: list[Node] = []

        def watch(node: Node) -> None:
            recovery.wait()
            latest[:] = [node]

        run = Run(work.snapshot, ParameterSums({}, set(), set()), self.spill, before_each=watch, is_forward_only=True)
        try:
            with recovery.attempt():
                self._execute(work, shares, run)
        except mx.MXNetError:
            call = work.snapshot.calls[latest[0].origin] if latest else None
            if call is not None and call.line is not None:
                where = f"{call.op.name}{f' in {call.block}' * bool(call.block)}"
                code, line = call.line
                error.args = (f'{error}\nThe operator is {where}, called at File "{code.co_filename}", line {line}',)
        return error
