"""The keywords that steer a fitting."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from .errors import UsageError
from .sizes import parse_size


@dataclass(frozen=True)
class Options:
    memory_limit: int | None = None
    micro_batch: int | None = None
    batch_axis: Any = None
    batchnorm: str = "auto"
    recompute: bool | str = "auto"
    remember: bool = True
    measure_peaks: bool = False
    splits: bool = False  # False where only `autofit.recompute` was asked for


def _one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return allowed[allowed.index(value)]


def _rows(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise UsageError(
            f"micro_batch must be a whole number of rows, 1 or more, not {value!r}. Leave it out to have one found."
        )
    return int(value)


def checked_axis(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(checked_axis(each) for each in value)
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise UsageError(f"batch_axis must be an axis, or a list with an axis or None for each input, not {value!r}.")
    return None if value is None else int(value)


_READERS = {
    "memory_limit": lambda value: None if value is None else parse_size(value),
    "micro_batch": lambda value: None if value is None else _rows(value),
    "batch_axis": checked_axis,
    "batchnorm": lambda value: _one_of("batchnorm", value, ("auto", "exact", "per_micro_batch")),
    "recompute": lambda value: _one_of("recompute", value, ("auto", True, False)),
    "remember": lambda value: _one_of("remember", value, (True, False)),
    "measure_peaks": lambda value: _one_of("measure_peaks", value, (True, False)),
}
NAMES = tuple(_READERS)


def checked(**given: Any) -> dict[str, Any]:
    """The options that were given. One that is given as its default still overrules an earlier value."""
    if unknown := given.keys() - _READERS.keys():
        raise UsageError(f"autofit has no option {min(unknown)!r}. Its options are {', '.join(_READERS)}.")
    return {name: _READERS[name](value) for name, value in given.items()}
