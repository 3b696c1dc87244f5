"""Keeps compiled graphs from running a backward operator in place, where that gives a wrong gradient.

PReLU's writes its input's gradient over its output's, and then finds the slope's from that. Only the plan of the
graph's buffers changes here: the operators, and so every other bit of the result, stay as they are.
"""

from __future__ import annotations

import contextlib
from ctypes import c_int
from typing import Iterator

from . import layouts

can_forbid = layouts.knows_registry


@contextlib.contextmanager
def forbidden_in_backward(operator: str) -> Iterator[None]:
    """For graphs whose backward pass is first run inside. Does nothing unless `can_forbid()`."""
    priority = c_int()
    if can_forbid():
        priority = c_int.from_address(layouts.priority_address(f"_backward_{operator}", "FInplaceOption"))
    usual = priority.value
    try:
        priority.value = 0
        yield
    finally:
        priority.value = usual
