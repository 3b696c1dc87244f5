"""Nested arguments and results, as a flat list of arrays and a skeleton to put them back in."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray


class _Place:
    """Where an array stood."""

    def __init__(self, is_numpy_style: bool) -> None:
        self.is_numpy_style = is_numpy_style


_CLASSIC, _NUMPY_STYLE = _Place(False), _Place(True)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (list, tuple)):
        items = [mapped(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        copy = tree.copy()
        copy.update((key, mapped(function, value)) for key, value in tree.items())
        return copy
    return function(tree)


def flatten(tree: Any) -> tuple[list[NDArray], Any]:
    arrays = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, NDArray):
            return leaf
        is_numpy_style = isinstance(leaf, mx.np.ndarray)
        arrays.append(leaf.as_nd_ndarray() if is_numpy_style else leaf)
        return _NUMPY_STYLE if is_numpy_style else _CLASSIC

    return arrays, mapped(take, tree)


def fill(skeleton: Any, arrays: Sequence[NDArray]) -> Any:
    remaining = iter(arrays)

    def put(leaf: Any) -> Any:
        if not isinstance(leaf, _Place):
            return leaf
        return next(remaining).as_np_ndarray() if leaf.is_numpy_style else next(remaining)

    return mapped(put, skeleton)


def nbytes(arrays: Iterable[NDArray], as_dense: bool = False) -> int:
    """The arrays' size. Reading a sparse array's waits for it."""
    return sum(
        math.prod(array.shape) * np.dtype(array.dtype).itemsize
        if as_dense or array.stype == "default"
        else nbytes([array._data(), array._aux_data(0)])
        for array in arrays
    )


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (list, tuple, dict)):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]
    return [tree]
