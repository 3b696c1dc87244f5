"""Recognising a lack of memory in MXNet's errors, which have no type or code for it: only their text."""

from __future__ import annotations

import re

_NO_MEMORY = re.compile(
    r"Failed to allocate CPU Memory|AlignedMallocPitch failed|out of memory|_STATUS_ALLOC(ATION)?_FAILED|std::bad_alloc"
    r"|Failed to find any [\w-]+ (de)?convolution algorithm"
    r"|could not (create|execute) a (primitive|memory)(?! descriptor)|can't alloc"
)


def reports_no_memory(text: str) -> bool:
    return bool(_NO_MEMORY.search(text)) and "cudaMalloc failed: " not in text
