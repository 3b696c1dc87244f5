"""One run of an operator, as the rules for costs see it, and their answer."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..nodes import Node

# A layout is the size of MKLDNN's blocks of channels, or one of these.
PLAIN, BLOCKS_FIRST = 0, -1
VIEW_OF_BLOCKS = -2  # every reader takes a plain copy


class Array(NamedTuple):
    nbytes: int
    layout: int = PLAIN


class Backward(NamedTuple):
    node: Node
    inputs: Sequence[Array]
    saved: Sequence[Array]
    gradient: Array  # of the first output that has one
    wanted: Sequence[int]  # the inputs that get a gradient
    added: Sequence[int]  # those whose gradient the operator adds to what is there
    in_place: bool
    eager: bool


class Cost(NamedTuple):
    layout: int = PLAIN  # of the first array that is written
    reordered: int = 0  # in MKLDNN's workspace
    workspace: int = 0  # in the other operators'
    temporary: int = 0
    hidden: int = 0  # kept until the operator's backward pass is over
    cached: int = 0  # kept for good, and shared by operators of one shape


def unless_in(layout: int, *arrays: Array) -> int:
    """The bytes that must be copied to have them all in one layout."""
    return sum([array.nbytes for array in arrays if array.layout != layout])
