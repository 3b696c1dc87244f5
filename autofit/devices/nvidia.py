"""What NVIDIA's driver says about its cards, without MXNet.

Every reading is optional. NVML may be absent from a container, refuses some calls under MIG and WSL, and lacks the
newer ones in an old driver. A reading that cannot be had is None.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any, NamedTuple

import pynvml

# pynvml turns some calls that the driver lacks into an error outside its own hierarchy.
_REFUSALS = (pynvml.NVMLError, getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError))
_BUS_ID_LENGTH = 32


class Memory(NamedTuple):
    free: int
    total: int


def _ask(function: str, *args: Any) -> Any:
    try:
        return getattr(pynvml, function)(*args)
    except _REFUSALS:
        return None


def _text(answer: str | bytes | None) -> str | None:
    return None if answer is None else os.fsdecode(answer)  # older releases of pynvml answer in bytes


def start_nvml() -> str | None:
    """Starts NVML, which may be done many times. Returns the reason if it does not start."""
    try:
        pynvml.nvmlInit()
    except _REFUSALS as error:
        return str(error)
    return None


def driver_version() -> str | None:
    return None if start_nvml() else _text(_ask("nvmlSystemGetDriverVersion"))


class Card:
    """A physical card. Under MIG its figures, where NVML gives any, are those of all its instances together."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def name(self) -> str | None:
        return _text(_ask("nvmlDeviceGetName", self._handle))

    def compute_capability(self) -> tuple[int, int] | None:
        answer = _ask("nvmlDeviceGetCudaComputeCapability", self._handle)
        return None if answer is None else (answer[0], answer[1])

    def memory(self) -> Memory | None:
        answer = _ask("nvmlDeviceGetMemoryInfo", self._handle)
        return None if answer is None else Memory(answer.free, answer.total)

    def holders(self) -> dict[int, int | None]:
        """The bytes held by each process. In a container the process ids may be the host's."""
        kinds = ("nvmlDeviceGetGraphicsRunningProcesses", "nvmlDeviceGetComputeRunningProcesses")
        return {each.pid: each.usedGpuMemory for kind in kinds for each in _ask(kind, self._handle) or ()}


def cards() -> dict[int, Card]:
    """The cards that this process may ask about, by NVML's numbers, which are nvidia-smi's."""
    count = 0 if start_nvml() else _ask("nvmlDeviceGetCount") or 0
    handles = {index: _ask("nvmlDeviceGetHandleByIndex", index) for index in range(count)}
    return {index: Card(handle) for index, handle in handles.items() if handle is not None}


def cuda_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def pci_bus_id(ordinal: int) -> bytes | None:
    """The address of CUDA's device with this number. No context is created."""
    try:
        cuda = cuda_driver()
    except OSError:
        return None
    device, address = ctypes.c_int(), ctypes.create_string_buffer(_BUS_ID_LENGTH)
    failed = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.pointer(device), ordinal)
        or cuda.cuDeviceGetPCIBusId(address, _BUS_ID_LENGTH, device)
    )
    return None if failed else address.value


def card_of(ordinal: int) -> Card | None:
    """The card behind `mx.gpu(ordinal)`. NVML's own numbers ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""
    address = None if start_nvml() else pci_bus_id(ordinal)
    handle = None if address is None else _ask("nvmlDeviceGetHandleByPciBusId", address)
    return None if handle is None else Card(handle)


def pool_reserve(total: int) -> int:
    """The bytes of a card that MXNet's pool tries to leave to cuDNN, cuBLAS and NCCL."""
    return total * int(os.environ.get("MXNET_GPU_MEM_POOL_RESERVE") or 5) // 100
