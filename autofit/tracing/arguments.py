"""A call's arguments: their stand-ins, and their rows where the script says on which axis they lie."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterator, Mapping, Optional, Sequence, Tuple

import mxnet as mx
from mxnet.ndarray import NDArray

from ..errors import AutofitError, BatchError, UsageError
from ..graph.nodes import Shape
from ..internals.nesting import leaves

Axes = Tuple[Optional[int], ...]


class _ShapesClash(BatchError, mx.MXNetError):
    """Also an MXNetError, which plain Gluon raises there."""


def _arrays_in(tree: Any) -> list[NDArray]:
    return [each for each in leaves(tree) if isinstance(each, NDArray)]


def given_axes(batch_axis: Any, args: Sequence[Any]) -> Axes:
    """One axis for each array, from one for all arguments, one for each, or a nesting like theirs."""

    def spread(axis: Any, tree: Any) -> Iterator[int | None]:
        if isinstance(axis, (list, tuple)):
            if not isinstance(tree, (list, tuple)) or len(axis) != len(tree):
                raise UsageError(
                    f"batch_axis={batch_axis!r} does not match the {len(args)} inputs: give one axis for each."
                )
            for each, item in zip(axis, tree):
                yield from spread(each, item)
            return
        for array in _arrays_in(tree):
            if axis is not None and not (isinstance(axis, int) and -array.ndim <= axis < array.ndim):
                raise UsageError(
                    f"batch_axis={axis!r} is no axis of an input of shape {array.shape}: give one, or None."
                )
            yield None if axis is None else axis % array.ndim

    arrays = _arrays_in(args)
    if isinstance(batch_axis, (list, tuple)) and len(args) != len(batch_axis) == len(arrays):
        args = arrays
    return tuple(spread(batch_axis, args))


def _disagreement(shapes: Sequence[Shape], axes: Sequence[int | None]) -> str:
    found = ", ".join(f"{shape[axis]} in {shape}" for shape, axis in zip(shapes, axes) if axis is not None)
    return f"The inputs' batch sizes disagree: {found}."


def rows_of(shapes: Sequence[Shape], axes: Sequence[int | None]) -> int:
    """The batch size. Inputs that are not split at all count as one row."""
    sizes = {shape[axis] for shape, axis in zip(shapes, axes) if axis is not None}
    if len(sizes) <= 1:
        return sizes.pop() if sizes else 1
    pairs = itertools.permutations(shapes, 2)
    folded = next((a for a, b in pairs if len(b) > 1 and min(b[:2]) > 1 and a[:1] == (b[0] * b[1],)), None)
    raise BatchError(
        f"{_disagreement(shapes, axes)} Give all inputs the same number of rows, or pass batch_axis with one axis for "
        "each input, and None for an input that all rows share."
        + (f" If {folded} folds time and batch, leave batch_axis out." if folded else "")
    )


@contextlib.contextmanager
def standing_in(args: tuple[Any, ...], stand_ins: Mapping[int, NDArray]) -> Iterator[tuple[Any, ...]]:
    """The arguments with other arrays, by id. Lists and dictionaries stay the script's own, which a net may fill."""
    undoing: list[tuple[Any, dict[int, Any]]] = []
    try:
        yield _replaced(args, stand_ins, undoing)
    finally:
        for tree, originals in reversed(undoing):
            for key, each in _items(tree):
                if id(each) in originals:
                    tree[key] = originals[id(each)][1]


def _replaced(tree: Any, stand_ins: Mapping[int, NDArray], undoing: list[tuple[Any, dict[int, Any]]]) -> Any:
    """Not a closure: one that calls itself would hold the batch until the next garbage collection."""
    if isinstance(tree, tuple):
        items = [_replaced(item, stand_ins, undoing) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, (list, dict)):
        changed = {key: new for key, old in _items(tree) if (new := _replaced(old, stand_ins, undoing)) is not old}
        undoing.append((tree, {id(new): (new, tree[key]) for key, new in changed.items()}))
        for key, new in changed.items():
            tree[key] = new
    return stand_ins.get(id(tree), tree)


def _items(tree: list[Any] | dict[Any, Any]) -> list[tuple[Any, Any]]:
    return list(tree.items() if isinstance(tree, dict) else enumerate(tree))


def matches(batch_axis: Any, args: Sequence[Any]) -> bool:
    try:
        rows_of([array.shape for array in _arrays_in(args)], given_axes(batch_axis, args))
    except (BatchError, UsageError):
        return False
    return True


def blame(error: mx.MXNetError, arrays: Sequence[NDArray]) -> mx.MXNetError:
    """Where shapes clash in a net whose inputs have no batch size in common, that is the likely cause."""
    shapes = [array.shape for array in arrays if array.shape]
    if isinstance(error, AutofitError) or "shape" not in str(error).lower() or len(shapes) < 2:
        return error
    if any(all(size in shape[:2] for shape in shapes) for size in shapes[0][:2]):
        return error
    return _ShapesClash(f"{error}\n{_disagreement(shapes, [0] * len(shapes))}").with_traceback(error.__traceback__)
