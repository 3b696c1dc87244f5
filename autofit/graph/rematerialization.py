"""What to keep of a value that the script holds and has not read: the value, or what it can be computed from."""

from __future__ import annotations

from typing import Iterable, Sequence

from .nodes import Node, Value

TRIFLE = 64 << 10  # bytes; below this a value is always kept


def worth_keeping(nodes: Sequence[Node], held: Iterable[Value]) -> list[Value]:
    """The values from which all of `held` follow with the fewest bytes. Leaves count, since an update copies them."""
    price: dict[Value, int] = {}
    is_kept: dict[Value, bool] = {}
    for node in nodes:
        recipe = sum(price.get(value, value.nbytes) for value in set(node.inputs))
        for value in node.outputs:
            # A view must stay one: as a copy it would no longer follow its base.
            is_kept[value] = not node.is_view and value.nbytes <= max(recipe, TRIFLE)
            price[value] = value.nbytes if is_kept[value] else recipe
    kept, seen, waiting = [], set(), list(held)
    while waiting:
        if (value := waiting.pop()) not in seen and value.node is not None:
            seen.add(value)
            if is_kept[value]:
                kept.append(value)
            else:
                waiting += value.node.inputs
    return kept
