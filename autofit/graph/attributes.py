"""An operator with its attributes, which MXNet passes around as text."""

from __future__ import annotations

import functools
import re
from typing import Any, Hashable, Iterable, Iterator, Mapping

_WORDS = {"true": True, "false": False, "none": None}
_INTEGER = re.compile(r"[+-]?\d+L?")
_REAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?f?|inf(inity)?|nan)", re.IGNORECASE)
_TOKEN = re.compile(r"[()\[\]]|[^\s,()\[\]]+")
_OPEN = "$"  # before an attribute's name, in place of its number


class UnreadableAttribute(ValueError):
    """It is not of the type that was asked for. A guess could be wrong, so the operator is not cut."""


def _word(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text.rstrip("L"))
    if _REAL.fullmatch(text):
        return float(text if text[-2:].lower() == "nf" else text.rstrip("fF"))
    return _WORDS.get(text.lower(), text)


def _items(tokens: Iterator[str]) -> Iterator[Any]:
    for token in tokens:
        if token in ")]":
            return
        yield tuple(_items(tokens)) if token in "([" else _word(token)


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    """As dmlc's parameters are: flags in any case, integers that end in L, and tuples in either kind of bracket."""
    text = text.strip()
    return next(_items(iter(_TOKEN.findall(text)))) if text.startswith(("(", "[")) else _word(text)


class Operator:
    """One of MXNet's operators under its registered name. MXNet is always given the text that the script gave."""

    __slots__ = ("attrs", "name", "plan_key")

    def __init__(self, name: str, attrs: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.plan_key: Hashable = None  # once `traits.plan_key` has worked it out
        self.attrs = {key: str(value) for key, value in (attrs or {}).items()}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in self.attrs.items())})"

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value. "None" counts as absent."""
        value = _parsed(self.attrs[name]) if name in self.attrs else None
        return default if value is None else value

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name, default)) not in (0, 1):
            raise UnreadableAttribute(name)
        return bool(value)

    @property
    def is_channels_first(self) -> bool:
        """Also if it names no layout."""
        return (self.get("layout") or "NC").startswith("NC")

    def integers(self, name: str) -> tuple[Any, ...]:
        """A tuple, which MXNet also takes as one bare number. A slice's bounds may hold None. Empty if it is absent."""
        value = self.get(name, ())
        items = value if isinstance(value, tuple) else (value,)
        if not all(item is None or type(item) is int for item in items):
            raise UnreadableAttribute(name)
        return items

    def axes(self, name: str, ndim: int) -> tuple[int, ...]:
        """Counted from the front. Empty if it is absent."""
        items = self.integers(name)
        if not all(item is not None and -ndim <= item < ndim for item in items):
            raise UnreadableAttribute(name)
        return tuple(item % ndim for item in items)

    def axis(self, ndim: int, default: int | None = None, name: str = "axis") -> int:
        """Counted from the front. None is not the default: it flattens the array, and no rule follows that."""
        if name not in self.attrs and default is not None and -ndim <= default < ndim:
            return default % ndim
        if len(found := self.axes(name, ndim)) != 1:
            raise UnreadableAttribute(name)
        return found[0]

    def with_attrs(self, **changes: Any) -> Operator:
        return Operator(self.name, {**self.attrs, **changes})

    def opened(self, names: Iterable[str]) -> Operator:
        """With a reference in place of each of these numbers. A rewrite may copy it, but cannot compute with it."""
        references = {name: _OPEN + name for name in names if self.get(name) is not None}
        return self.with_attrs(**references) if references else self

    @property
    def is_open(self) -> bool:
        return any(text.startswith(_OPEN) for text in self.attrs.values())

    def bound(self, traced: Operator) -> Operator:
        """With the numbers of the traced operator that it was made from."""
        numbers = {name: traced.attrs[text[1:]] for name, text in self.attrs.items() if text.startswith(_OPEN)}
        return self.with_attrs(**numbers) if numbers else self
