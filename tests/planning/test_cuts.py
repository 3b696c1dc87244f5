"""The choice of cuts and of each segment's fate, against trying them all."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofit.planning.cuts import Crossing, Fate, Prices, layouts


@st.composite
def chains(draw):
    """Each operator makes one tensor, which the next reads and backward needs."""
    sizes = draw(st.lists(st.integers(1, 60), min_size=1, max_size=6))
    seconds = draw(st.lists(st.integers(1, 9), min_size=len(sizes), max_size=len(sizes)))
    return sizes, Prices(seconds, 0.5, draw(st.sampled_from([None, 0.25])))


def layouts_of(sizes, prices):
    return layouts(sizes, [Crossing(at, [at + 1], size, True) for at, size in enumerate(sizes)], prices, lets_go=True)


def played(sizes, prices, segments):
    """The peak and the extra seconds."""
    stored = peak = seconds = start = fetched = 0
    for stop, fate in segments:
        for at in range(start, stop):
            gradients = max(sizes[at] + (sizes[at - 1] if at else 0), sizes[stop - 1])
            peak = max(peak, stored + fetched + sum(sizes[start : at + 1]) + gradients)
        seconds += prices.segment * bool(start) + sum(prices.forward[start:stop]) * (fate is not Fate.KEPT)
        seconds += sizes[stop - 1] * prices.byte_offloaded if fate is Fate.OFFLOADED else 0
        stored += {Fate.KEPT: fetched + sum(sizes[start:stop]), Fate.RECOMPUTED: sizes[stop - 1]}.get(fate, 0)
        start, fetched = stop, sizes[stop - 1] * (fate is Fate.OFFLOADED)
    return peak, seconds


def every_layout(count, prices):
    fates = list(Fate)[: 2 + (prices.byte_offloaded is not None)]
    for cuts in (each for number in range(count) for each in itertools.combinations(range(1, count), number)):
        for chosen in itertools.product(fates, repeat=len(cuts)):
            yield (*zip(cuts, chosen), (count, Fate.KEPT))


@given(chains())
def test_for_each_need_it_has_the_fastest_of_all_layouts(chain):
    found = layouts_of(*chain)
    assert all((each.need, each.seconds) == played(*chain, each.segments) for each in found)
    for need, seconds in (played(*chain, each) for each in every_layout(len(chain[0]), chain[1])):
        assert any(each.need <= need and each.seconds <= seconds for each in found)


def test_cheap_operators_are_recomputed_before_dear_ones():
    dear, cheap = [100] * 4, [1] * 4
    for seconds in (dear + cheap + dear, cheap + dear + dear):
        found = layouts_of([10] * 12, Prices(seconds))
        assert min(each.seconds for each in found if each.need <= found[-1].need - 30) == 4


@pytest.mark.parametrize("depth", [100, 1000, 10_000])
def test_a_chain_needs_the_root_of_its_depth(depth):
    assert layouts_of([1] * depth, Prices([1] * depth))[0].need <= 1.15 * (2 * depth) ** 0.5 + 2


def test_offloaded_boundaries_let_a_chain_of_any_depth_into_the_same_room():
    needs = [layouts_of([1] * n, Prices([1] * n, 0, 1))[0].need for n in (30, 90)]
    assert needs[0] == needs[1] <= 4
