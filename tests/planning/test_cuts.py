"""The choice of cuts, against trying them all."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofit.planning.cuts import Cuts, Tensor


@st.composite
def rows(draw):
    held = draw(st.lists(st.integers(0, 60), min_size=1, max_size=8))
    ends = [draw(st.integers(at + 1, len(held))) for at in range(len(held))]
    return held, [Tensor(at, end, draw(st.integers(1, 20))) for at, end in enumerate(ends)]


def peak_of(held, tensors, cuts):
    stored = peak = 0
    for start, stop in zip((0, *cuts), cuts):
        crossing = [tensor for tensor in tensors if tensor.made < stop <= tensor.last_read]
        peak = max(peak, stored + sum(held[start:stop]) + sum(tensor.size for tensor in crossing))
        stored += sum(tensor.size for tensor in crossing if tensor.made >= start)
    return max(peak, stored + sum(held[cuts[-1] :]))


@given(rows(), st.floats(0.2, 1))
def test_of_all_cuts_within_a_limit_it_takes_those_that_recompute_least(row, share):
    limit, places = share * sum(row[0]), range(1, len(row[0]))
    every = [cuts for count in places for cuts in itertools.combinations(places, count)]
    allowed = [cuts for cuts in every if peak_of(*row, cuts) <= limit]
    found = Cuts(*row).within(limit)
    assert (found is None) == (not allowed)
    assert found is None or (found in allowed and found[-1] == min(cuts[-1] for cuts in allowed))


@pytest.mark.parametrize("depth", [100, 1000, 10_000])
def test_a_chain_needs_the_root_of_its_depth(depth):
    row = [1] * depth, [Tensor(at, at + 1, 1) for at in range(depth)]
    cuts = Cuts(*row)
    assert peak_of(*row, cuts.within(cuts.least_limit())) <= 1.15 * (2 * depth) ** 0.5


def test_offloaded_boundaries_let_a_chain_of_any_depth_into_the_same_room():
    limits = [
        Cuts([1] * n, [Tensor(at, at + 1, 1) for at in range(n)], offloaded=True).least_limit() for n in (30, 300)
    ]
    assert limits[0] == limits[1] <= 4
