"""Which axis of each input might be the batch's. The net's graph, or a trial, decides among the candidates."""

from __future__ import annotations

import itertools
from typing import Sequence

from ..graph.nodes import Shape
from ..tracing.arguments import Axes

_MOST_CANDIDATES = 12
_COLOURS = 3
_REGION_COLUMNS = 5  # the picture's row, then a box


def _has_regions(shapes: Sequence[Shape]) -> bool:
    """Regions name their picture by its row. On a part of the pictures, MXNet's ROI operators write out of bounds."""
    pictures = {shape[0] for shape in shapes if len(shape) == 4}
    return bool(pictures) and any(shape[1:] == (_REGION_COLUMNS,) and shape[0] not in pictures for shape in shapes)


def _is_plausible(shapes: Sequence[Shape], axes: Axes) -> bool:
    if 0 in axes:
        return True
    has_pictures = any(len(shape) == 4 and (shape[0] == 1 or shape[1] in (1, _COLOURS)) for shape in shapes)
    if has_pictures and len({shape[0] for shape in shapes if shape}) == 1:
        return False  # their other axes count colours, boxes or joints
    return 1 in axes


def candidate_axes(shapes: Sequence[Shape]) -> list[Axes]:
    """The likeliest first: those that split the most inputs, then those on the same and on the earliest axes."""
    if _has_regions(shapes):
        return []
    sizes = dict.fromkeys(size for shape in shapes for size in shape[:2] if size > 1)
    kinds = list(dict.fromkeys(shapes))
    found: dict[Axes, None] = {}
    for size in sizes:
        for group in (kinds, shapes):  # inputs of one shape mostly share their axis
            options = [[*(axis for axis, dim in enumerate(shape) if dim == size), None] for shape in group]
            for choice in itertools.islice(itertools.product(*options), 256):
                found[tuple(choice[kinds.index(shape)] for shape in shapes) if group is kinds else choice] = None

    def rank(axes: Axes) -> tuple[int, int, int]:
        split = [axis for axis in axes if axis is not None]
        return axes.count(None), len(set(split)), sum(split)

    plausible = sorted((axes for axes in found if _is_plausible(shapes, axes)), key=rank)
    return plausible[:_MOST_CANDIDATES]
