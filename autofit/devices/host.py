"""What there is to offload to: the host's memory for a GPU, and the cache's disk for a CPU."""

from __future__ import annotations

import shutil
import weakref
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from ..history.store import cache_folder
from .cpu import Cpu

_USABLE_SHARE = 0.9
_IN_MEMORY = ("tmpfs", "ramfs")


class Outside(NamedTuple):
    free: int
    name: str
    remedy: str


def _file_system(folder: Path) -> str:
    mounts = [each for each in psutil.disk_partitions(all=True) if Path(each.mountpoint) in (folder, *folder.parents)]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""


def _room_outside(is_gpu: bool) -> Outside:
    if is_gpu:
        return Outside(int(Cpu().rough_room() * _USABLE_SHARE), "the host's memory", "Free the host's memory")
    folder = cache_folder().resolve()
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if _file_system(existing) in _IN_MEMORY:
        return Outside(0, f"{folder}, which is itself in memory,", "Set XDG_CACHE_HOME to a folder on a disk")
    remedy = "Free that disk, or set XDG_CACHE_HOME to a folder on another"
    return Outside(int(shutil.disk_usage(existing).free * _USABLE_SHARE), f"the disk of {folder}", remedy)


class Place(Protocol):
    """Where one device offloads to."""

    is_gpus: bool
    nbytes: int  # that it has taken


class Claims:
    """One account for all devices. What a plan will offload counts as taken from the moment that it is chosen."""

    def __init__(self) -> None:
        self._claims: weakref.WeakKeyDictionary[Place, int] = weakref.WeakKeyDictionary()

    def claim(self, place: Place, nbytes: int) -> None:
        self._claims[place] = nbytes

    def room_for(self, place: Place) -> Outside:
        """Beyond what it has."""
        outside, claims = _room_outside(place.is_gpus), list(self._claims.items())
        rivals = ((each, nbytes) for each, nbytes in claims if each is not place and each.is_gpus == place.is_gpus)
        return outside._replace(
            free=max(0, outside.free - sum(max(0, nbytes - each.nbytes) for each, nbytes in rivals))
        )
