"""Results and batches that have left the tape. They count against the limit for as long as anything holds them."""

from __future__ import annotations

from typing import Hashable, NamedTuple, Sequence

from mxnet.ndarray import NDArray

from ..graph.nodes import Spec
from ..internals import native, weak_storage
from ..internals.arrays import computing_device
from ..internals.weak_storage import WeakStorage

LARGE = 1 << 20  # bytes
_LEAST_NOTED = 4 << 10
_FIRST_SWEEP = 64


class _Result(NamedTuple):
    storage: WeakStorage
    device: str
    nbytes: int


class Results:
    def __init__(self) -> None:
        self._results: dict[int, _Result] = {}  # by their storage
        self._batches: dict[Hashable, tuple[int, dict[int, _Result]]] = {}  # by their kind, with their step
        self._sweep_at = _FIRST_SWEEP
        self.large: set[int] = set()  # the storages of those that have become real since the step's first call

    def note(self, array: NDArray, spec: Spec, is_traced: bool = True) -> None:
        """`spec` is that of its whole storage."""
        if spec.nbytes < _LEAST_NOTED or spec.stype != "default":
            return
        storage = native.storage_id(array.handle.value)
        if is_traced and spec.nbytes >= LARGE:
            self.large.add(storage)
        if weak_storage.is_available() and storage not in self._results:
            self._results[storage] = _Result(WeakStorage(array), computing_device(spec.device), spec.nbytes)
            if len(self._results) > self._sweep_at:
                self._sweep()

    def note_batch(self, array: NDArray, spec: Spec, step: int) -> None:
        """A GAN's real pictures outlive the step that reads them. Only the latest of a kind count, since earlier ones
        that the script holds are its data set.
        """
        if spec.nbytes >= LARGE and spec.stype == "default" and weak_storage.is_available():
            kind = len(spec.shape), spec.dtype, spec.device
            if kind not in self._batches or self._batches[kind][0] != step:
                self._batches[kind] = step, {}
            noted = _Result(WeakStorage(array), computing_device(spec.device), spec.nbytes)
            self._batches[kind][1][native.storage_id(array.handle.value)] = noted

    def batches_on(self, device: str) -> dict[int, int]:
        """The bytes of those that are still held, by their storage."""
        noted = (each for _, batches in list(self._batches.values()) for each in list(batches.items()))
        return {storage: each.nbytes for storage, each in noted if each.storage and each.device == device}

    def _sweep(self) -> None:
        self._results = {storage: each for storage, each in list(self._results.items()) if each.storage}
        self._sweep_at = _FIRST_SWEEP + 2 * len(self._results)

    def has_any(self, arrays: Sequence[NDArray], only_large: bool = False) -> bool:
        """Of real arrays."""
        storages = self.large if only_large else self._results
        return bool(storages) and any(native.storage_id(array.handle.value) in storages for array in arrays)

    def sizes_on(self, device: str) -> dict[int, int]:
        """Of those that are still held, by their storage."""
        self._sweep()
        return {storage: each.nbytes for storage, each in list(self._results.items()) if each.device == device}
