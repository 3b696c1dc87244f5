"""Moves weights, gradients and optimizer state between a card and the host, and keeps the books of that.

A card is crowded once it cannot hold them all beside a step. Only then is anything moved.
"""

from __future__ import annotations

import contextlib
import gc
import time
import warnings
import weakref
from typing import Callable, Iterable, Iterator, Sequence

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..devices.host import Claims
from ..errors import AutofitWarning, OutOfMemoryError
from ..graph.nodes import Operator, Spec
from ..internals import blocks, casts, chunks, graphs, hooks, native, optimizers, places, stores
from ..internals.arrays import allocated, computing_device, context_of, spec_of
from ..internals.calling import invoke
from ..internals.weak_storage import WeakStorage
from ..residence.operators import Operators
from ..residence.slices import Traffic
from ..sizes import MIB
from ..tracing.tape import Tape
from ..tracing.threads import untraced
from . import explanations, tenants
from .budget import MemoryTracker
from .tenants import Holding

_SHARE_FOR_SLICES, _LEAST_FOR_SLICES = 0.7, 2 * MIB  # of the free room
_MOST_LOOKS, _BETWEEN_LOOKS = 50, 0.01  # seconds
_SHARE_FOR_A_COPY = 1 / 2  # of the room for slices


class _Promise:
    """Of the host's memory, to what a card's first update will make."""

    is_gpus, nbytes = True, 0


def _stays_away() -> bool:
    """Whether any array of a card does. A copying thread lets go of its arrays only after every wait has ended."""
    for _ in range(_MOST_LOOKS):
        if not any(device.startswith("gpu") for device in places.devices()):
            return False
        time.sleep(_BETWEEN_LOOKS)
    return True


class Keeper:
    def __init__(self, tape: Tape, tracker: MemoryTracker, claims: Claims, replan: Callable[[], None]) -> None:
        self._tape, self._tracker, self._claims, self._replan = tape, tracker, claims, replan
        self.operators = Operators(self.require, self.room)
        self.crowded: set[str] = set()
        tracker.crowded = self.crowded
        self.unsettled: set[str] = set()  # crowded cards whose arrays no plan has placed yet
        self.reserved: dict[str, int] = {}  # the room that the plans so far were given
        self.differentiated: weakref.WeakSet[Parameter] = weakref.WeakSet()
        self.lent: set[int] = set()  # storages that a graph of MXNet's holds, until the next update
        self.scripts_traffic: dict[str, Traffic] = {}  # of its own operators, between the last two updates
        self._required: dict[int, WeakStorage] = {}
        self._rooms: dict[str, int] = {}
        self._is_watched: set[str] = set()  # for the present rooms
        self._promises: dict[str, _Promise] = {}
        self._horovod: contextlib.ExitStack | None = None
        self._copies: dict[Spec, list[NDArray]] = {}

    # The books

    @staticmethod
    def serves(device: str) -> bool:
        return device.startswith("gpu") and chunks.is_available()

    def forget_rooms(self) -> None:
        self._rooms, self._is_watched = {}, set()

    def room(self, device: str) -> int:
        """What slices may take between steps."""
        if device not in self._rooms:
            with untraced(), mx.autograd.pause():
                account = self._tracker.account(device)
                was_known, budget = account.known_capacity is not None, self._tracker.budget(device)
                if not was_known:  # before a first step, weights may be on the device that do not count yet
                    account.forget_capacity()
                free = budget.free + budget.persistent.not_yet - native.workspaces(context_of(device)).nbytes()
            self._rooms[device] = max(_LEAST_FOR_SLICES, int(_SHARE_FOR_SLICES * free))
        return self._rooms[device]

    def _changed(self) -> None:
        self._tracker.recount()
        self._replan()

    def _sizes(self, device: str, least: float = 0) -> set[int]:
        arrays = (blocks.arrays_on(param, context_of(device))[0] for param in self._tracker.params())
        return {
            each.size for each in arrays if each is not None and tenants.is_large(each) and spec_of(each).nbytes > least
        }

    def watch(self, device: str) -> None:
        """Even a card that holds all may have no room for a copy of its largest weight."""
        if self.serves(device) and device not in self._is_watched:
            self._is_watched.add(device)
            least = 0 if device in self.crowded else _SHARE_FOR_A_COPY * self.room(device)
            self.operators.watch(device, self._sizes(device, least))

    def reconsider(self, device: str) -> None:
        """Its budget has changed."""
        if device in self.crowded:
            self.unsettled.add(device)
            self.reserved.pop(device, None)

    def crowd(self, device: str) -> None:
        if device not in self.crowded:
            self.crowded.add(device)
            self.unsettled.add(device)
            self._tracker.account(device).forget_capacity()
        self.operators.watch(device, self._sizes(device))
        self._watch_horovod()
        for trainer in self._tracker.trainers():
            self.spare_the_cards(trainer)
        self._changed()

    def _watch_horovod(self) -> None:
        """Workers with crowded cards all exchange on the host, whatever each has kept on its card."""
        if self.crowded and self._horovod is None and hooks.is_horovod_loaded():
            self._horovod = contextlib.ExitStack()
            self._horovod.enter_context(
                hooks.horovod_on_the_host(
                    lambda array: str(array.ctx) in self.crowded,
                    lambda array: array if places.is_off_the_card(array) else places.copy_on_host(array),
                )
            )

    def spare_the_cards(self, trainer: Trainer) -> None:
        """On a crowded card a store's buffers would be several times the weights."""
        self._watch_horovod()
        if any(str(ctx) in self.crowded for ctx in optimizers.devices_of(trainer)) and stores.takes_the_cards(trainer):
            if (hindrance := stores.hindrance(trainer)) is not None:
                raise explanations.store_needs_the_cards(hindrance)
            accounts = (self._tracker.account(str(ctx)) for ctx in optimizers.devices_of(trainer))
            buffers = {
                each.ctx: optimizers.buffer_bytes(trainer, each.ctx, each.backend.allocated) for each in accounts
            }
            stores.sum_on_the_host(trainer, buffers if optimizers.has_updated(trainer) else {})
            self._changed()

    def lend(self, params: Iterable[Parameter | None]) -> None:
        """To a graph of MXNet's."""
        arrays = (each for param in params if param is not None for each in blocks.weights_of(param))
        self.lent.update(map(chunks.storage_of, arrays))

    def is_trained(self, param: Parameter) -> bool:
        return param in self.differentiated or optimizers.trainer_of(param) is not None

    def holdings(self, device: str) -> list[Holding]:
        """All that can move."""
        account, params = self._tracker.account(device), self._tracker.params()
        held = self.lent.union(self._tape.exported, (at for at, storage in self._required.items() if storage))
        size, trained = account.backend.allocated, set(filter(self.is_trained, params))
        with untraced(), mx.autograd.pause():
            states = tenants.states(self._tracker.trainers(), account.ctx, size)
            return [*tenants.weights(params, account.ctx, trained, held, size), *states]

    def bytes_here(self, device: str, holding: Holding) -> int:
        """As the budget counts them."""
        if holding.is_state:
            return holding.nbytes * (holding.param not in self._tracker.states_away[device])
        return holding.nbytes // len(holding.arrays) * sum(not places.is_away(each) for each in holding.arrays)

    def bytes_away(self, device: str) -> tuple[int, int]:
        """All of them, and those that an update needs."""
        holdings = self.holdings(device) if device in self.crowded else []
        away = [each.nbytes - self.bytes_here(device, each) for each in holdings]
        return sum(away), sum(nbytes for nbytes, each in zip(away, holdings) if each.is_trained)

    # Moves

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        with untraced(), mx.autograd.pause():
            self.operators.flush()
            self.operators.traffic, self.scripts_traffic = {}, {}
            recovery.wait()
            casts.forget_casts()
            self._tracker.shed()  # static graphs know their weights' addresses
            try:
                yield
            finally:
                self._changed()

    def release_gradients(self, device: str, is_idle: Callable[[Parameter], bool]) -> bool:
        """Those that hold only zeros give up their memory. False if there is none."""
        if not chunks.is_available():
            return False
        idle = (tenants.dense_gradient(param, context_of(device)) for param in self._tracker.params() if is_idle(param))
        with untraced(), mx.autograd.pause():
            found = [each for each in idle if each is not None and not places.is_away(each) and places.is_zero(each)]
        if found:
            with self._moving():
                for gradient in found:
                    places.make_blank(gradient)
            self._tracker.account(device).forget_capacity()
        return bool(found)

    def wake(self, gradient: NDArray) -> None:
        """Gives a blank one memory on its device."""
        with untraced(), mx.autograd.pause():
            places.bring_back(gradient)
        self._changed()

    def claim_host(self, device: str, nbytes: int, to_come: int | None = None) -> None:
        """Raises unless the host has so much now, and what is `to_come` beside it."""
        promise = self._promises.setdefault(device, _Promise())
        if (outside := self._claims.room_for(promise)).free < (total := nbytes + (to_come or 0)):
            raise explanations.host_is_too_small(total, outside)
        if to_come is not None:
            self._claims.claim(promise, to_come)

    def house(self, device: str, staying: Sequence[Holding], leaving: Sequence[Holding]) -> bool:
        """False if all is where it should be."""
        states_away = self._tracker.states_away[device]
        out = [array for each in leaving for array in each.arrays if not chunks.is_pinned(array)]
        back = [array for each in staying for array in each.arrays if places.is_away(array)]
        states = {each.param for each in leaving if each.is_state}
        if not out and not back and states == set(states_away):
            return False
        # Pages that hold values already are given back as those move.
        new = sum(spec_of(each).nbytes for each in out if not places.is_away(each) or places.is_blank(each))
        self.claim_host(device, new, sum(each.to_come for each in leaving) + self._stores_bytes(device) * bool(leaving))
        with self._moving():
            native.copy_both_ways_at_once()
            states_away.clear()
            states_away.update(states)
            for array in out:
                places.send_away(array)
            recovery.settle(context_of(device))
            for array in back:
                places.bring_back(array)
        return True

    def _stores_bytes(self, device: str) -> int:
        """This card's share of the buffers that stores have yet to make."""
        total = 0
        for trainer in self._tracker.trainers():
            if not optimizers.has_updated(trainer) and context_of(device) in (
                devices := optimizers.devices_of(trainer)
            ):
                total += optimizers.bytes_in_store(trainer) // len(devices)
        return total

    def bring_all_back(self, device: str) -> bool:
        """If the budget holds it all, whatever the step. Whether that is so."""
        holdings = self.holdings(device)
        lacking = sum(each.nbytes - self.bytes_here(device, each) for each in holdings)
        if lacking + self.reserved.get(device, 0) > self._tracker.budget(device).with_reserve().room:
            return False
        self.house(device, holdings, ())
        self.crowded.discard(device)
        self.unsettled.discard(device)
        self._changed()
        return True

    def require(self, arrays: Sequence[NDArray]) -> None:
        """Brings them to their card for good, with their gradients: MXNet is to use them past all plans."""
        if not places.away or recovery.is_an_operators_thread():
            return
        with untraced(), mx.autograd.pause():
            variables = [each for each in arrays if each.stype == "default" and graphs.takes_gradient(each)]
            wanted = {chunks.storage_of(each) for each in (*arrays, *(v.grad for v in variables if v.grad is not None))}
            if wanted.isdisjoint(places.away):
                return
            for device in {str(each.ctx) for each in arrays if each.ctx.device_type == "gpu"}:
                self._require(device, wanted, [each for each in arrays if str(each.ctx) == device])

    def _require(self, device: str, wanted: set[int], arrays: Sequence[NDArray]) -> None:
        ctx = context_of(device)
        coming = {chunks.storage_of(each): each for each in arrays}
        for param in self._tracker.params():
            own = [each for each in blocks.arrays_on(param, ctx) if each is not None]
            if own and chunks.storage_of(own[0]) in wanted:
                coming.update({chunks.storage_of(each): each for each in own})
        self._required.update({storage: WeakStorage(each) for storage, each in coming.items()})
        coming = {storage: each for storage, each in coming.items() if places.is_away(each)}
        nbytes, holdings = sum(map(chunks.size_of, coming.values())), self.holdings(device)
        budget = self._tracker.budget(device)
        if nbytes > budget.free - self.reserved.get(device, 0):
            if nbytes > budget.free + sum(self.bytes_here(device, each) for each in holdings):
                raise explanations.must_be_on_the_card(nbytes, budget)
            self.house(device, (), holdings)
        with self._moving():
            for array in coming.values():
                places.bring_back(array)
        self.unsettled.add(device)

    def copy_of(self, array: NDArray, spec: Spec, is_a_weight: bool) -> NDArray:
        """Before a write. That of a large weight goes to the host, in memory that is used again."""
        is_on_a_card = (
            is_a_weight and spec.device.startswith("gpu") and chunks.is_available() and tenants.is_large(array)
        )
        is_too_large = is_on_a_card and (
            spec.device in self.crowded or spec.nbytes > _SHARE_FOR_A_COPY * self.room(spec.device)
        )
        if not (is_too_large or places.is_off_the_card(array)):
            return invoke(Operator("_copyto"), [array], allocated(spec))[0]
        kept = self._copies.setdefault(spec, [])
        if (target := next((each for each in kept if WeakStorage(each).owners == 1), None)) is None:
            self.claim_host(spec.device, spec.nbytes)
            kept.append(target := places.new(spec, is_pinned=True))
        self.operators.copy(graphs.detached(array), target)
        return graphs.detached(target)

    # The update

    def _lacking_room(self, trainer: Trainer) -> list[str]:
        """The devices on which the optimizer's temporaries would not fit."""
        if not (copies := optimizers.temporaries(optimizers.optimizer_of(trainer))) or not chunks.is_available():
            return []
        devices = {computing_device(str(ctx)) for ctx in optimizers.devices_of(trainer)}
        largest = copies * optimizers.largest_weight(trainer)
        return [each for each in devices if _SHARE_FOR_SLICES * largest > self.room(each) and largest > MIB]

    def slices(self, trainer: Trainer) -> bool:
        """Whether its update runs in slices."""
        is_crowded = any(str(ctx) in self.crowded for ctx in optimizers.devices_of(trainer))
        return is_crowded or bool(self._lacking_room(trainer))

    @contextlib.contextmanager
    def _crowding(self, devices: Iterable[str]) -> Iterator[None]:
        """For a while."""
        watched, before = self.operators.watched, dict(self.operators.watched)
        watched.update({device: self._sizes(device) for device in devices if device not in self.crowded})
        try:
            yield
        finally:
            self.operators.watched = before

    def update_in_slices(self, trainer: Trainer, update: Callable[[], None]) -> None:
        """It has ended when this returns, so that a failure can be told for what it is."""
        self.scripts_traffic = dict(self.operators.traffic)
        try:
            with self._crowding(self._lacking_room(trainer)), recovery.attempt(), self.operators.gathering():
                update()
            self.operators.traffic.clear()
            stores.share_counts(trainer)
        except recovery.AllocationFailed as failure:
            raise OutOfMemoryError(explanations.update_cut_short(f"An allocation failed ({failure.cause})")) from None
        except KeyboardInterrupt:
            warnings.warn(explanations.update_cut_short("An interrupt came"), AutofitWarning, stacklevel=2)
            raise

    def after_making_states(self, trainer: Trainer) -> None:
        """They were made on the host if the card is crowded."""
        for device in (each for each in map(str, optimizers.devices_of(trainer)) if each in self.crowded):
            away, holdings = (
                self._tracker.states_away[device],
                [each for each in self.holdings(device) if each.is_state],
            )
            self.house(device, *([each for each in holdings if (each.param in away) == goes] for goes in (False, True)))
            self._claims.claim(self._promises.setdefault(device, _Promise()), 0)

    def close(self) -> bool:
        """Brings back what fits the device, whatever the limit. False if something is still away."""
        self._copies.clear()
        params = self._tracker.params()
        for ctx in (context_of(each) for each in places.devices() if each.startswith("gpu")):
            trainers, device = set(filter(None, map(optimizers.trainer_of, params))), str(ctx)
            arrays = [array for param in params for array in blocks.arrays_on(param, ctx) if array is not None]
            arrays += [a for each in trainers for _, _, state in optimizers.states_on(each, ctx) for a in state or ()]
            coming = {chunks.storage_of(each): each for each in arrays if places.is_off_the_card(each)}
            recovery.wait()
            if coming and self._tracker.account(device).device.grants(sum(map(chunks.size_of, coming.values()))):
                with self._moving():
                    for array in coming.values():
                        places.bring_back(array)
            # A copy that the script has dropped must not keep the patches. It may lie in a cycle, or in the engine.
            recovery.settle(ctx)
            gc.collect()
        if _stays_away():
            return False
        self.crowded.clear()
        if self._horovod is not None:
            self._horovod.close()
        self.operators.close()
        places.tidy()
        return True
