"""What the two ways of running a step share: the memory tracker, the check of sums, and the reporter."""

from __future__ import annotations

import contextlib
import functools
import socket
import weakref
from dataclasses import replace
from typing import Any, Mapping, Sequence

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.optimizer import Updater

from ..devices import recovery
from ..devices.accounts import Account, Need
from ..devices.host import Claims
from ..execution import workspaces
from ..execution.check import Check, Status
from ..execution.offloading import Spill
from ..execution.states import OffloadingUpdater
from ..graph.graph import Graph
from ..graph.memory import Backend
from ..graph.nodes import Node, Value
from ..graph.traits import is_tuned, workspace
from ..history.store import Store
from ..internals import native, optimizers
from ..options import Options
from ..planning.plan import Plan
from ..profile import PeakGauge
from ..tracing.snapshots import Snapshot
from ..tracing.tape import Invocation, Tape, Tensor
from ..version import __version__
from . import explanations
from .arrivals import Arrivals
from .budget import Budget, MemoryTracker
from .coverage import Coverage
from .decisions import Decision, History
from .keeper import Keeper
from .overruns import Overruns
from .reporting import Reporter

_DANGEROUS_SHARE = 0.25  # of the device's free memory; no error of the model lets a smaller step use that up


class Runtime:
    """One for each session. Its `version` tells all who remember decisions when to forget them."""

    def __init__(self, tape: Tape, coverage: Coverage) -> None:
        self.tape, self.fittings = tape, coverage.fittings
        self.tracker, self.reporter, self.check = MemoryTracker(tape, coverage), Reporter(), Check()
        self.by_hand: weakref.WeakSet[Parameter] = weakref.WeakSet()
        self.distrusted: weakref.WeakSet[Parameter] = weakref.WeakSet()  # read by Python's own operators
        self.version = 0  # moves whenever what has been decided may no longer hold
        self.cause: str | None = None  # of the next change of plan
        self.journal = contextlib.ExitStack()  # notes on disk of the tries that are under way
        self.overruns = Overruns(self._note_overrun)
        self.spill = functools.lru_cache(maxsize=None)(Spill)
        self.too_much: dict[str, int] = {}  # by device, what this step's backward pass would have needed as written
        self.claims = Claims()
        self.keeper = Keeper(tape, self.tracker, self.claims, self.replan)
        self.arrivals, tape.copy_of = Arrivals(self.tracker, self.keeper), self.keeper.copy_of
        self._in_files: weakref.WeakKeyDictionary[Updater, int] = weakref.WeakKeyDictionary()  # bytes of state
        self._histories: dict[tuple[object, ...], History] = {}  # one for each kind of net, however many are made

    def replan(self, cause: str | None = None) -> None:
        self.version, self.cause = self.version + 1, cause or self.cause
        self.keeper.forget_rooms()

    def _note_overrun(self, message: str) -> None:
        self.replan()
        self.reporter.warn("overrun", message)

    def options_of(self, invocations: Sequence[Invocation]) -> Options:
        """Of a graph: those of its first fitted net, and whatever any other demands."""
        given = [each.fitting.options for each in invocations if each.fitting is not None]
        if not given:
            return self.tracker.defaults
        recomputes = [options.recompute for options in given]
        batchnorms = [options.batchnorm for options in given]
        return Options(
            memory_limit=min(filter(None, (options.memory_limit for options in given)), default=None),
            batchnorm=min(batchnorms, key=("exact", "auto", "per_micro_batch").index),
            recompute=True if True in recomputes else False if False in recomputes else "auto",
            remember=all(options.remember for options in given),
            splits=any(options.splits for options in given),
        )

    def micro_batches(self, invocations: Sequence[Invocation], batches: Mapping[int, int]) -> dict[int, int]:
        """The fixed sizes, by the rows of their batch."""
        found: dict[int, int] = {}
        for number, rows in batches.items():
            each = invocations[number]
            options = each.fitting.options if each.is_net else None if self.fittings() else self.tracker.defaults
            if size := options and options.micro_batch:
                found[rows] = min(size, found.get(rows, size))
        return found

    def history(
        self, invocations: Sequence[Invocation], account: Account, budget: Budget, is_training: bool
    ) -> History:
        kinds = tuple(each.kinds for each in dict.fromkeys(each.fitting for each in invocations) if each is not None)
        names = tuple(each.name.partition(" ")[0] for each in invocations[:1])
        remembers = self.options_of(invocations).remember
        if (key := (names, kinds, account.name, budget.limit, is_training, remembers)) not in self._histories:
            versions = __version__, mx.__version__
            identity = names, kinds, is_training, account.device.model, socket.gethostname(), budget.limit, versions
            self._histories[key] = History(Store(identity, remembers), is_training)
        return self._histories[key]

    def chastened(self, budget: Budget, account: Account, history: History) -> Budget:
        """The budget, with what overruns, failed allocations and the deaths of earlier processes have taught."""
        ceilings = (each for each in (account.ceilings[history.is_training].nbytes, history.fatal) if each is not None)
        return budget._replace(unforeseen=self.overruns.unforeseen[account.name], ceiling=min(ceilings, default=None))

    def risk(self, decision: Decision, is_typical: bool = True) -> None:
        """If the process dies before the step is over, and memory was short, later ones stay under half this need."""
        need, budget, history = decision.need.total, decision.budget, decision.history
        if need > history.proven * 1.1:
            history.proven = need
            is_short = need > _DANGEROUS_SHARE * (budget.capacity - budget.present) or recovery.record.count > 0
            self.journal.enter_context(history.store.risking(need, is_short))
            if len(self.tracker.accounts) == 1:  # CPU devices share the heap
                self.overruns.measure(self.tracker.account(decision.device), budget, need, is_typical)

    def admit(self, decision: Decision, can_redo: bool = True, may_lower: bool = True) -> bool:
        """Makes way for a step, and asks its devices. False if one has less than thought, which may lower its room."""
        may_refuse = decision.compiled is None or not decision.compiled.is_fixed
        accounts = map(self.tracker.account, decision.devices)
        return all(
            self._admit(each, decision.need, decision.budget, may_refuse, can_redo, may_lower) for each in accounts
        )

    def _admit(
        self, account: Account, need: Need, budget: Budget, may_refuse: bool, can_redo: bool, may_lower: bool
    ) -> bool:
        native.workspaces(account.ctx)
        was_warm = need.key in account.warm
        account.warm_up(need, budget.room - need.total, budget.total)
        was_warm &= need.key in account.warm
        # A step that passes the limit has been warned of, and should not be slowed as well.
        is_confined = not budget.is_the_devices and budget.taken + need.total <= budget.total
        account.confine(need, budget.total - budget.present if is_confined else None, was_warm)
        if not may_refuse or account.grants(need, can_redo and not budget.is_the_devices, was_warm):
            return True
        if not (can_redo and may_lower):
            return False
        before = account.granted
        if account.find_granted(budget.present, min(budget.room, int(1.02 * need.total)) - account.device.reserve):
            if account.granted is not None and account.granted < (before or budget.total):
                self.replan(
                    self.cause or (explanations.REFUSED if any(each.plan for each in self.fittings()) else None)
                )
                return False
            account.granted = before
        account.warm_up(need, 0, budget.total)
        return True

    def step_back(self, decision: Decision, lowers: bool = True) -> None:
        """After a failed allocation."""
        for account in map(self.tracker.account, decision.devices):
            account.warm.clear()
            account.forget_capacity()
            budget = self.tracker.budget(account.name)
            account.find_granted(budget.present, budget.room)
            if lowers:
                account.ceilings[decision.history.is_training].note_failure(decision.need.total)
        self.replan(explanations.FAILED)

    def judge(self, graph: Graph, leaves: Mapping[Value, Tensor], snapshot: Snapshot) -> dict[Value, Status]:
        """Checks how these parameters are added to, and names the faulty."""
        runs = self.check.runs
        with recovery.attempt():
            found = {value: each.status for value, each in self.check.verdicts(graph, leaves, snapshot).items()}
        if self.check.runs != runs:
            self.tracker.shed()
        distrusted = dict.fromkeys((param.name for param in self.distrusted), Status.FAULTY)
        self.reporter.verdicts({**{value.name: status for value, status in found.items()}, **distrusted})
        return found

    def publish(
        self, invocation: Invocation, plan: Plan, device: str, is_training: bool, quietly: bool = False
    ) -> None:
        fitting = invocation.fitting
        is_training = is_training and invocation.recording
        if fitting is not None and is_training:
            has_changed = fitting.plan is not None and (fitting.plan.sizes, fitting.plan.recompute) != (
                plan.sizes,
                plan.recompute,
            )
            fitting.plan = plan
            if quietly:
                return
            cause = self.cause if has_changed or self.cause == explanations.FAILED else None
            fitting.cause = cause or fitting.cause
            self.reporter.plan(plan, True, device, cause)
        elif not quietly:
            self.reporter.plan(plan, is_training and invocation.is_bare, device, None)

    def start_gauges(self, device: str) -> None:
        for fitting in self.fittings():
            if fitting.options.measure_peaks and fitting.gauge is None:
                self.tracker.shed()
                budget = self.tracker.budget(device)
                fitting.gauge = PeakGauge(self.tracker.account(device).device, budget.present + native.GENERATOR_BYTES)

    def measured_backend(
        self, account: Account, history: History, nodes: Sequence[Node], room: int, is_limited: bool
    ) -> Backend:
        """With cuDNN's workspaces from trials, which are remembered."""
        found: dict[str, Any] = {}

        def fits(node: Node) -> bool:
            """A card would refuse a workspace that is too large, but the user's limit would be passed."""
            guess = max(workspace(node, account.backend, each) for each in (False, history.is_training))
            return workspaces.trial_bytes(node, account.backend) + guess * is_limited < room

        with self.reporter.progress(lambda: f"measuring cuDNN's workspaces, {len(found)} done"):
            for node in filter(is_tuned, nodes if workspaces.can_measure() else ()):
                if (key := workspaces.key_of(node)) not in history.workspaces and fits(node):
                    with contextlib.suppress(recovery.AllocationFailed):
                        found[key] = history.workspaces[key] = workspaces.measure(node, "write" * history.is_training)
        if found:
            history.store.remember(found)
            self.tracker.shed()

        def measured(node: Node, is_backward: bool) -> int | None:
            if is_tuned(node) and (known := history.workspaces.get(workspaces.key_of(node))):
                return known[is_backward]
            return None

        return replace(account.backend, measured_workspace=measured)

    def movable_states(self, device: str) -> dict[Updater, Trainer]:
        """Those on a CPU that can go to a file, if there is room for them."""
        account, persistent = self.tracker.account(device), self.tracker.persistent(device)
        found = {
            updater: trainer
            for fitting in self.fittings()
            for trainer in fitting.trainers
            if fitting.options.splits
            and type(updater := optimizers.updater_on(trainer, account.ctx)) is Updater
            and not getattr(updater.optimizer, "_num_groups", 0)  # Horovod's, whose workers must group alike
        }
        return found if found and 0 < persistent.optimizer <= self.claims.room_for(Spill(device)).free else {}

    def bytes_away(self, device: str) -> tuple[int, int]:
        """Of weights, gradients and optimizer state: all that are off the device, and those that an update needs."""
        if self.keeper.serves(device):
            return self.keeper.bytes_away(device)
        ctx = self.tracker.account(device).ctx
        updaters = (
            optimizers.updater_on(trainer, ctx) for trainer in (self.tracker.trainers() if self._in_files else ())
        )
        nbytes = sum(self._in_files.get(each, 0) for each in updaters if each is not None)
        return nbytes, nbytes

    def offload_states(self, device: str) -> bool:
        """Moves the optimizers' state from a CPU to a file. False if there is none to move, or no room for it."""
        if not (found := self.movable_states(device)):
            return False
        persistent = self.tracker.persistent(device)
        self._in_files.update(dict.fromkeys(found, persistent.optimizer // len(found)))
        with mx.autograd.pause():
            for updater, trainer in found.items():
                self.claims.claim(spill := Spill(device), persistent.optimizer // len(found))
                names = dict(enumerate(param.name for param in optimizers.trained_params(trainer)))
                OffloadingUpdater.take_over(updater, spill, device, names)
        self.tracker.recount()
        self.replan()
        return True

    def make_room_for_weights(self, device: str, limit: int) -> None:
        """Before anything is traced: the limit must hold at least what stays from step to step."""
        if self.keeper.serves(device):
            return
        persistent = self.tracker.persistent(device)
        if persistent.trained >= limit and not (
            persistent.trained - persistent.optimizer + persistent.update < limit and self.offload_states(device)
        ):
            raise explanations.nothing_is_left(self.tracker.budget(device, own_limit=limit))
