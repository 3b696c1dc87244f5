"""Where new weights, gradients and loaded optimizer state go, before any plan has had its say.

They stay on the device while they leave it a fifth, for the script's batches. Gradients that nothing has written give
way first, since they need no memory at all.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from ..devices import recovery
from ..graph.rematerialization import TRIFLE
from ..internals import blocks, chunks, optimizers, places, stores
from ..internals.arrays import computing_device, context_of, spec_of
from ..internals.weak_storage import WeakStorage
from ..sizes import MIB
from ..tracing.threads import untraced
from . import tenants
from .budget import MemoryTracker
from .keeper import Keeper

_MOST_OF_THE_BUDGET = 0.8
_WORTH_ASKING = 16 * MIB


class Arrivals:
    def __init__(self, tracker: MemoryTracker, keeper: Keeper) -> None:
        self._tracker, self._keeper = tracker, keeper
        self._spare: dict[str, int] = {}  # at the last look, less what has been placed since
        self._margins: dict[str, int] = {}
        self._is_exact: set[str] = set()  # nothing has been placed since
        self._have_released: set[str] = set()  # their idle gradients, and get no more
        self._copies: list[tuple[WeakStorage, str, int]] = []  # that the script has made of weights

    def forget_rooms(self) -> None:
        self._spare, self._is_exact, self._have_released = {}, set(), set()

    def _look(self, device: str) -> int:
        account, ctx = self._tracker.account(device), context_of(device)
        arrays = [array for param in self._tracker.params() for array in blocks.arrays_on(param, ctx)]
        arrays += [
            a for trainer in self._tracker.trainers() for _, _, s in optimizers.states_on(trainer, ctx) for a in s or ()
        ]
        here = (each for each in arrays if each is not None and tenants.is_large(each) and each.ctx == ctx)
        used = sum(account.backend.allocated(spec_of(each).nbytes) for each in here if not places.is_away(each))
        self._copies = [each for each in self._copies if each[0]]
        used += sum(nbytes for _, its_device, nbytes in self._copies if its_device == device)
        with untraced(), mx.autograd.pause():
            recovery.settle(ctx)
            total = min(used + account.device.rough_room(), self._tracker.limit(device) or math.inf)
        self._margins[device] = int((1 - _MOST_OF_THE_BUDGET) * total)
        return int(total) - self._margins[device] - used

    def _takes(self, device: str, nbytes: int) -> bool:
        """Whether there is room for so much more, which then counts as taken."""
        nbytes = self._tracker.account(device).backend.allocated(nbytes)
        if self._spare.get(device, -1) < nbytes and device not in self._is_exact:
            self._spare[device] = self._look(device)
            self._is_exact.add(device)
        if self._spare[device] < nbytes:
            return False
        self._spare[device] -= nbytes
        self._is_exact.discard(device)
        return True

    def _stays(self, device: str, nbytes: int) -> bool:
        """Of an array that holds values."""
        keeper, is_a_card = self._keeper, device.startswith("gpu")
        if nbytes <= TRIFLE or not chunks.is_available() or self._takes(device := computing_device(device), nbytes):
            return True
        if device not in self._have_released:
            self._have_released.add(device)
            if is_a_card:
                keeper.crowd(device)
            if keeper.release_gradients(device, lambda param: param not in keeper.differentiated):
                self._is_exact.discard(device)
        return self._takes(device, nbytes) or not is_a_card

    def before_drawing(self, sizes: Sequence[int], devices: Sequence[mx.Context]) -> None:
        """Of weights with so many bytes, which Gluon draws on the host one by one. Refuses what cannot be held."""
        cards = [device for device in map(str, devices) if self._keeper.serves(device)]
        if cards and sum(sizes) > _WORTH_ASKING:
            beyond = [sum(sizes) - max(0, self._look(device)) for device in cards]
            if max(beyond) > 0:
                self._keeper.claim_host(cards[0], max(sizes) + sum(max(0, each) for each in beyond))

    @contextlib.contextmanager
    def making_weights(self, param: Parameter, size: int, dtype: Any, devices: Sequence[mx.Context]) -> Iterator[None]:
        keeper = self._keeper
        nbytes = size * np.dtype(dtype).itemsize * (not blocks.is_sparse(param))
        self._tracker.initialised.add(param)
        staying = {device for device in map(str, devices) if self._stays(device, nbytes)}
        for device in (each for each in map(str, devices) if keeper.serves(each) and nbytes > TRIFLE):
            if device in keeper.crowded or 2 * nbytes > self._spare[device] + self._margins[device]:
                keeper.operators.watch(device, {*keeper.operators.watched.get(device, ()), size})
                self._tracker.account(device).forget_capacity()
            keeper.unsettled.update(keeper.crowded & {device})
            if device not in staying:
                keeper.claim_host(device, nbytes)
        with keeper.operators.pinning(staying):
            yield
        if keeper.operators.watched:
            self._tracker.recount()
            keeper.forget_rooms()

    def wants_blank_gradient(self, param: Parameter, weight: NDArray) -> bool:
        device = computing_device(str(weight.ctx))
        if not chunks.is_available() or not tenants.is_large(weight):
            return False
        self._tracker.initialised.add(param)
        if (
            device in self._keeper.crowded
            or device in self._have_released
            or not self._takes(device, spec_of(weight).nbytes)
        ):
            if device.startswith("gpu") and device not in self._keeper.crowded:
                self._keeper.crowd(device)
            self._tracker.recount()
            return True
        return False

    def before_copying(self, weight: NDArray, copy: NDArray | None) -> None:
        """As a moving average of the weights begins. `copy` is the array that has been made for it, if any."""
        if (
            tenants.is_large(weight)
            and (device := str(weight.ctx)).startswith("gpu")
            and device not in self._keeper.crowded
        ):
            nbytes = spec_of(weight).nbytes
            if self._stays(device, nbytes) and copy is not None and chunks.is_available():
                self._copies.append((WeakStorage(copy), device, nbytes))

    def review(self, device: str) -> None:
        """When a limit is set for weights that exist already."""
        keeper, limit = self._keeper, self._tracker.limit(device)
        self.forget_rooms()
        if not (limit and chunks.is_available() and device.startswith("gpu")):
            return
        if (persistent := self._tracker.persistent(device)).total - persistent.not_yet <= limit:
            return
        keeper.crowd(device)
        keeper.release_gradients(device, lambda param: param not in keeper.differentiated)
        excess, leaving = -self._look(device), []
        for holding in reversed(keeper.holdings(device)):
            if holding.is_state or excess > 0:
                leaving.append(holding)
                excess -= keeper.bytes_here(device, holding) - holding.to_come
        keeper.house(device, (), leaving)
        keeper.unsettled.add(device)

    def before_store(self, trainer: Trainer) -> None:
        self._keeper.spare_the_cards(trainer)

    def after_loading_states(self, trainer: Trainer) -> None:
        """They are on the host. Plain Gluon would bring each to the card for its next update."""
        self.forget_rooms()
        stores.share_counts(trainer)
        for ctx in (
            each for each in optimizers.devices_of(trainer) if each.device_type == "gpu" and chunks.is_available()
        ):
            device, away = str(ctx), self._tracker.states_away[str(ctx)]
            for param, _, state in optimizers.states_on(trainer, ctx):
                loaded = [each for each in state or () if tenants.is_large(each) and each.ctx != ctx]
                stays = self._stays(device, sum(spec_of(each).nbytes for each in loaded))
                away.discard(param) if stays else away.add(param)
                for array in loaded:
                    places.note(array, device)
                    if stays:
                        with untraced(), mx.autograd.pause():
                            places.bring_back(array)
        self._tracker.recount()
