"""Reading attributes strictly. MXNet's parser takes more spellings than Python's, and a guess could be wrong."""

from __future__ import annotations

from ...graph.nodes import Operator


class UnreadableAttribute(ValueError):
    """The operator runs whole."""


def flag(op: Operator, name: str) -> bool:
    text = op.attrs.get(name, "false").lower()
    if text not in ("true", "1", "false", "0", "none"):
        raise UnreadableAttribute(name)
    return text in ("true", "1")


def integers(op: Operator, name: str) -> tuple[int | None, ...]:
    """A tuple that may hold None, as a slice's bounds do. Empty if it is absent."""
    value = op.get(name, ())
    items = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(item is None or type(item) is int for item in items):
        raise UnreadableAttribute(name)
    return items


def axes(op: Operator, name: str, ndim: int) -> tuple[int, ...]:
    """Counted from the front. Empty if absent."""
    items = integers(op, name)
    found = tuple(item % ndim for item in items if item is not None and -ndim <= item < ndim)
    if len(found) != len(items):
        raise UnreadableAttribute(name)
    return found


def axis(op: Operator, ndim: int, default: int | None = None, name: str = "axis") -> int:
    """Counted from the front. An axis of None is not the default: it flattens the array, and no rule follows that."""
    if name not in op.attrs and default is not None and -ndim <= default < ndim:
        return default % ndim
    found = axes(op, name, ndim)
    if len(found) != 1:
        raise UnreadableAttribute(name)
    return found[0]
