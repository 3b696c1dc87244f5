"""An optimizer's state, kept off the device. Each parameter's comes back for the optimizer's own update."""

from __future__ import annotations

import pickle
from typing import Any, Callable, Mapping

import mxnet as mx
from mxnet.ndarray import NDArray
from mxnet.optimizer import Updater

from ..devices import recovery
from ..errors import OutOfMemoryError
from ..internals import nesting
from ..internals.arrays import spec_of
from ..internals.patching import patched
from .offloading import Spill
from .parts import Stored


class _Away:
    """One array of the state."""

    def __init__(self, array: NDArray, spill: Spill, device: str) -> None:
        self.is_numpy_style = isinstance(array, mx.np.ndarray)
        self.stored: Stored = spill.place_for(spec_of(array)._replace(device=device))
        self.stored.write(array.as_nd_ndarray())

    def fetch(self) -> NDArray:
        array = self.stored.read()
        return array.as_np_ndarray() if self.is_numpy_style else array

    def on_host(self) -> NDArray:
        return self.fetch().as_in_context(mx.cpu())

    def __reduce__(self) -> Any:
        """Files of states hold plain arrays. Only one is in memory at a time."""
        return self.on_host().__reduce__()


class OffloadingUpdater(Updater):
    spill: Spill
    device: str
    names: Mapping[Any, str]
    states: dict[Any, Any]
    states_synced: dict[Any, bool]

    @staticmethod
    def take_over(updater: Updater, spill: Spill, device: str, names: Mapping[Any, str]) -> None:
        updater.__class__ = OffloadingUpdater
        updater.spill, updater.device, updater.names = spill, device, names
        for index in list(updater.states):
            updater.put_away(index, updater.states[index])

    def __reduce__(self) -> Any:
        own = {name: value for name, value in vars(self).items() if name not in ("spill", "device", "names")}
        return object.__new__, (Updater,), {**own, "states_synced": dict.fromkeys(self.states, False)}

    @staticmethod
    def _mapped(state: Any, function: Callable[[_Away], Any]) -> Any:
        return nesting.mapped(lambda each: function(each) if isinstance(each, _Away) else each, state)

    def put_away(self, index: Any, state: Any) -> None:
        def away(each: Any) -> Any:
            is_dense = isinstance(each, NDArray) and each.stype == "default" and 0 not in each.shape
            return _Away(each, self.spill, self.device) if is_dense else each

        self.states[index], self.states_synced[index] = nesting.mapped(away, state), False
        recovery.wait()

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        work = zip(index, grad, weight) if isinstance(index, (list, tuple)) else [(index, grad, weight)]
        updated: list[str] = []
        for each, its_grad, its_weight in work:
            kept = self.states.get(each)
            try:
                with recovery.attempt():
                    if each in self.states:
                        self.states[each] = self._mapped(kept, _Away.fetch)
                        recovery.wait()
                    super().__call__(each, its_grad, its_weight)
            except recovery.AllocationFailed as failure:
                self.states[each] = kept
                raise OutOfMemoryError(
                    f"An allocation failed in the update of {self.names.get(each, each)} ({failure.cause}). Updated "
                    f"were: {', '.join(updated) or 'none'}. All other weights, and their state, are those of the last "
                    "step. Free the device, and go on from the last checkpoint."
                ) from None
            self._mapped(kept, lambda old: old.stored.close())
            self.put_away(each, self.states[each])
            updated.append(self.names.get(each, str(each)))

    def set_states(self, states: bytes) -> None:
        """A file from a large card would have its arrays made on this one, all at once."""

        def onto_host(original: Callable[..., None]) -> Callable[..., None]:
            def restore(array: NDArray, state: Any) -> None:
                original(array, state)
                if array.handle is not None and array.ctx.device_type == "gpu":
                    moved = array.copyto(mx.cpu())
                    moved.wait_to_read()
                    array.handle, moved.handle = moved.handle, array.handle

            return restore

        with patched(NDArray, "__setstate__", onto_host):
            super().set_states(states)
        self.spill.release()
        for index in list(self.states):
            self.put_away(index, self.states[index])

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        return pickle.dumps((self.states, self.optimizer) if dump_optimizer else self.states)
