"""How much room a step has on a device. All nets and Trainers of the process share it."""

from __future__ import annotations

import collections
import gc
import math
import weakref
from typing import Container, Iterable, NamedTuple

import mxnet as mx
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.accounts import Account
from ..internals import blocks, native, optimizers, places, stores
from ..internals.arrays import computing_device, spec_of
from ..internals.nesting import nbytes
from ..options import Options
from ..tracing.tape import Tape, Tensor
from .coverage import Coverage

_GROWTH_BEFORE_COLLECTING = 1 / 16  # of the budget
BOUNDLESS = 1 << 62  # the capacity of a device that is taken to grant any limit
MARGIN_SHARE = {False: 0.03, True: 0.01}  # of the room, for the model's error; by whether it is a GPU


class Persistent(NamedTuple):
    """What stays from step to step."""

    parameters: int
    gradients: int
    optimizer: int
    not_yet: int  # the part of `optimizer` that the first update will create
    update: int  # the largest parameter's state, which an update needs on the device
    other_nets: int  # the weights of nets that nothing trains

    @property
    def trained(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.trained + self.other_nets


class Budget(NamedTuple):
    """The bytes of one device, and what has a claim on them before a step."""

    total: int
    limit: int | None
    capacity: int  # what the device can give
    reserve: int  # on top of that, for a step that runs eagerly
    persistent: Persistent
    inputs: int
    held: int  # earlier results, and graphs that wait for backward
    fixed_margin: int
    margin_share: float
    unforeseen: int = 0  # what measured steps have taken beyond their need
    ceiling: int | None = None  # on a step's need, after a failed allocation or a process's death

    @property
    def incidental(self) -> int:
        """What can cause a warning, but never a refusal."""
        return self.persistent.other_nets + self.held

    @property
    def taken(self) -> int:
        return self.persistent.trained + self.inputs + self.incidental

    @property
    def present(self) -> int:
        return self.taken - self.persistent.not_yet

    @property
    def free(self) -> int:
        return self.total - self.taken - self.fixed_margin

    @property
    def room(self) -> int:
        """What is free, less the margin for error."""
        return int(self.free * (1 - self.margin_share))

    @property
    def allowed(self) -> int:
        """The most that a step may need: the room, less what overruns, failures and deaths have taught."""
        room = self.room - self.unforeseen
        return room if self.ceiling is None else min(room, self.ceiling)

    @property
    def is_the_devices(self) -> bool:
        return self.limit is None or self.total < self.limit

    def with_reserve(self) -> Budget:
        return self._replace(total=min(self.total + self.reserve, self.limit or 1 << 62))

    def enough_for(self, need: int) -> int:
        """A limit under which a plan with this need would be chosen."""
        return int(self.taken + self.fixed_margin + need / (1 - 2 * self.margin_share)) + native.GENERATOR_BYTES // 4


class MemoryTracker:
    """Counts what the script keeps on each device, and makes budgets from that."""

    def __init__(self, tape: Tape, coverage: Coverage) -> None:
        self._tape, self._coverage, self._fittings = tape, coverage, coverage.fittings
        self.defaults = Options()  # for blocks that no Trainer has named
        self.accounts: dict[str, Account] = {}
        self._persistent: dict[str, Persistent] = {}
        self._after_collecting: dict[str, int] = {}  # what stood on each device then
        self._noted: weakref.WeakSet[Block] = weakref.WeakSet()
        self._counted: tuple[int, ...] | None = None
        self.initialised: weakref.WeakSet[Parameter] = weakref.WeakSet()  # whether they have been traced or not
        self.crowded: Container[str] = ()  # where those count too
        self.states_away: dict[str, weakref.WeakSet[Parameter]] = collections.defaultdict(weakref.WeakSet)  # by device

    def account(self, device: str) -> Account:
        if device not in self.accounts:
            self.accounts[device] = Account(device, self.shed)
        return self.accounts[device]

    def shed(self) -> None:
        for account in list(self.accounts.values()):
            recovery.shed_caches(account.ctx, list(self._coverage.blocks))
            account.warm.clear()

    def note_net(self, block: Block) -> None:
        """All its weights count, also those that it never reads."""
        if block not in self._noted:
            self._noted.add(block)
            self._tape.params.update(params := list(block.collect_params().values()))
            if params:
                self.recount()

    def recount(self) -> None:
        self._counted = None

    def persistent(self, device: str) -> Persistent:
        if self._counted != (counted := (len(self._tape.params), len(self._fittings()), places.moves())):
            self._counted, self._persistent = counted, {}
        if device not in self._persistent:
            account = self.account(device)
            found, bound = self._count(account), self.limit(device) or account.known_capacity or math.inf
            least = self._after_collecting.get(device, found.total)
            # Blocks hold cycles, so a net that the script has dropped keeps its memory until Python collects it.
            if found.total - least > _GROWTH_BEFORE_COLLECTING * bound:
                gc.collect()
                found = self._count(account)
                least = found.total
            self._after_collecting[device] = min(found.total, least)
            self._persistent[device] = found
        return self._persistent[device]

    def _trained(self) -> tuple[set[Parameter], set[Trainer]]:
        fittings = self._fittings()
        own = {param for fitting in fittings for param in fitting.net.collect_params().values()}
        trainers = {trainer for fitting in fittings for trainer in fitting.trainers}
        trainable = own.union(self._tape.params) if self._coverage.is_total else own
        trainers.update(filter(None, map(optimizers.trainer_of, trainable)))
        own.update(param for trainer in trainers for param in optimizers.trained_params(trainer))
        return own, trainers

    def trainers(self) -> set[Trainer]:
        return self._trained()[1]

    def params(self) -> list[Parameter]:
        """All that are known."""
        return sorted(self._trained()[0].union(self._tape.params, self.initialised), key=lambda param: param.name)

    def _count(self, account: Account) -> Persistent:
        (own, trainers), ctx, away = self._trained(), account.ctx, self.states_away[account.name]

        def held(array: NDArray, is_gradient: int) -> int:
            """A row-sparse weight shows only the rows that were pulled, but is whole here and in the store."""
            return nbytes([array]) if is_gradient or array.stype == "default" else 2 * spec_of(array).nbytes

        def size(params: Iterable[Parameter], which: int) -> int:
            arrays = (blocks.arrays_on(param, ctx)[which] for param in params)
            here = (array for array in arrays if array is not None and not places.is_away(array))
            return sum(account.backend.allocated(held(array, which)) for array in here)

        with mx.autograd.pause():
            states = [optimizers.trainer_bytes(trainer, ctx, account.backend.allocated, away) for trainer in trainers]
        others = set(self._tape.params).union(self.initialised if account.name in self.crowded else ()) - own
        not_yet, update = sum(each.later for each in states), max((each.update for each in states), default=0)
        optimizer = sum(each.now for each in states) + not_yet + stores.left_behind(ctx)
        return Persistent(size(own, 0), size(own, 1), optimizer, not_yet, update, size(others, 0) + size(others, 1))

    def limit(self, device: str, own: int | None = None) -> int | None:
        ctx, limits = self.account(device).ctx, [self.defaults.memory_limit]
        for fitting in self._fittings() if own is None else ():
            if fitting.options.memory_limit and ctx in blocks.devices_of_net(fitting.blocks):
                limits.append(fitting.options.memory_limit)
        return own or min(filter(None, limits), default=None)

    def _stored(self, account: Account, inputs: Iterable[Tensor]) -> tuple[int, int]:
        """The bytes of those tensors, and of all others that have data. Views of one array count once."""
        sizes: dict[int, int] = {}
        stored = [each for each in self._tape.stored if computing_device(each.spec.device) == account.name]
        weights = {tensor.storage for tensor in stored if tensor.param is not None and tensor.rewritten is None}
        for param in set(self._tape.params).difference(tensor.param for tensor in stored):  # read only through views
            if (data := blocks.arrays_on(param, account.ctx)[0]) is not None and data.stype == "default":
                weights.add(native.storage_id(data.handle.value))
        for tensor in stored:
            if tensor.storage not in weights and tensor.storage not in places.away:
                size = tensor.spec.nbytes if tensor.spec.stype == "default" else nbytes([tensor.array])
                size = account.backend.allocated(size) * (1 + tensor.is_variable)  # with its gradient
                sizes[tensor.storage] = max(sizes.get(tensor.storage, 0), size)
        results = self._tape.results
        for storage, size in {**results.batches_on(account.name), **results.sizes_on(account.name)}.items():
            if storage not in weights and storage not in places.away:
                sizes[storage] = max(sizes.get(storage, 0), account.backend.allocated(size))
        read = sum(sizes.pop(tensor.storage, 0) for tensor in inputs if tensor.param is None)
        return read, sum(sizes.values())

    def budget(self, device: str, inputs: Iterable[Tensor] = (), own_limit: int | None = None, more: int = 0) -> Budget:
        account, persistent, limit = self.account(device), self.persistent(device), self.limit(device, own_limit)
        read, held = self._stored(account, inputs)
        share = MARGIN_SHARE[account.backend.gpu]
        budget = Budget(
            0, limit, 0, account.device.reserve, persistent, read, held + account.committed + more, 0, share
        )
        capacity = min(account.capacity(budget.present), account.granted or 1 << 62)
        total = min(capacity, limit or capacity)
        # A limit covers MXNet's random generator, which the device's own figures have counted already.
        margin = account.kernels.allowance(total) + max(0, total + native.GENERATOR_BYTES - (limit or 1 << 62))
        return budget._replace(total=total, capacity=capacity, fixed_margin=margin)
