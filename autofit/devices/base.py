"""What autofit needs to know of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ContextManager, Protocol


class Meter(Protocol):
    """Bytes allocated on a device since the meter started."""

    def now(self) -> int:
        """What is in use at present, without blocks that a pool merely keeps. The engine must be idle."""

    def peak(self) -> int:
        """The most that was in use so far. The engine must be idle."""

    def reset_peak(self) -> None:
        """To what is in use at present. The engine must be idle."""


class Device(ABC):
    review_seconds = 30.0  # how often `room` is worth reading during training
    glances = 0  # how often meters have looked at memory so far, where they only sample it
    enough_glances = 0  # at one kind of work, to have seen its peak

    @property
    @abstractmethod
    def model(self) -> str:
        """Names the hardware and the settings that change its use of memory, for the key of a remembered plan."""

    @property
    def reserve(self) -> int:
        """The bytes that `room` leaves out for libraries, but that plain Gluon's arrays can take."""
        return 0

    @property
    def can_confine(self) -> bool:
        return False

    @abstractmethod
    def room(self) -> int:
        """The bytes that MXNet can still allocate, on top of its live arrays. The engine must be idle."""

    def rough_room(self) -> int:
        """As `room`, but it may read low where that spares the next step some work."""
        return self.room()

    @abstractmethod
    def in_use(self) -> int:
        """Bytes, for comparison with an earlier reading only. Asked at every step, so it must be cheap."""

    @abstractmethod
    def grants(self, nbytes: int) -> bool:
        """False if the device would refuse this much more now. Asked at every step, so it must be cheap."""

    def confine(self, room: int | None, need: int) -> None:  # noqa: B027
        """Lets a pool hold no more than `room` beside the arrays that are alive now, for a step that needs `need`."""

    def limit_meter(self) -> ContextManager[Meter] | None:
        """Of no more than a limit counts. None if that cannot be told apart."""
        return self.meter()

    @abstractmethod
    def meter(self) -> ContextManager[Meter]:
        """Measures the work done inside the context. The engine must be idle on entry."""
