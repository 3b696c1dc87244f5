"""Operations on many arrays at once, each as one compiled graph."""

from __future__ import annotations

import functools
import itertools

from ..internals.compiling import Source


@functools.lru_cache(maxsize=256)
def adding(count: int, dtype: str) -> str:
    """From totals of that type, and then as many terms, the new totals."""
    source = Source()
    totals, terms = ([source.input() for _ in range(count)] for _ in range(2))
    terms = [source("Cast", term, dtype=dtype) for term in terms]
    # MKLDNN's `elemwise_add` may change its output's layout, which is here an input too.
    return source.text([source("broadcast_add", total, term) for total, term in zip(totals, terms)])


@functools.lru_cache(maxsize=256)
def casting(count: int, dtype: str) -> str:
    source = Source()
    return source.text([source("Cast", source.input(), dtype=dtype) for _ in range(count)])


@functools.lru_cache(maxsize=256)
def scattering(sizes: tuple[int, ...]) -> str:
    """From one vector, its runs of these sizes."""
    source, ends = Source(), list(itertools.accumulate(sizes))
    whole = source.input()
    return source.text([source("slice_axis", whole, axis=0, begin=end - n, end=end) for n, end in zip(sizes, ends)])
