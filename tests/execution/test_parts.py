"""Taking rows out of a whole value and putting them in, wherever it is kept."""

import itertools
import math
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mxnet import nd

from autofit.execution.offloading import InNumpy, Spill
from autofit.execution.pacing import Lane
from autofit.execution.parts import InMemory, OverlappingSums, Span
from autofit.graph.rows import Rows
from autofit.internals.arrays import spec_of

dims = st.lists(st.integers(1, 3), max_size=2)
places = st.sampled_from([InMemory, InNumpy, Spill("cpu(0)").place_for])
folds = st.sampled_from([(1, 1), (3, 1), (1, 3), (2, 2)])


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=4),
    dims,
    dims,
    folds,
    st.sampled_from(["float32", "int32"]),
    places,
)
def test_parts_hold_their_own_rows_and_join_to_the_whole(sizes, before, after, fold, dtype, place):
    count, (outer, inner) = sum(sizes), fold
    along = np.tile(np.repeat(np.arange(count), inner), outer)
    shape = (*before, len(along), *after)
    values = np.arange(math.prod(shape)).reshape(shape)
    array = nd.array(values, dtype=dtype)
    whole, joined = place(spec_of(array)), place(spec_of(array))
    whole.write(array)
    ends = list(itertools.accumulate(sizes))
    for start, stop in zip((0, *ends), ends):
        span = Span(Rows(len(before), outer, count), start, stop)
        part = whole.read(span)
        assert np.array_equal(part.asnumpy(), values.compress((start <= along) & (along < stop), len(before)))
        joined.write(part, span)
        joined.add(part, span)
    assert joined.read().dtype == np.dtype(dtype) and np.array_equal(joined.read().asnumpy(), 2 * values)


def test_the_gaps_around_a_short_span_are_filled_in_few_pieces():
    total, count = InMemory(spec_of(whole := nd.ones(1 << 20)), whole), 1 << 20
    with mock.patch.object(total, "write", wraps=total.write) as write:
        sums = OverlappingSums(total, Lane("cpu(0)", runs_ahead=False))
        sums.add(nd.array([2, 3]), Span(Rows(0, 1, count), 700_000, 700_002))
        sums.finish()
    assert np.array_equal(whole.asnumpy(), np.pad([2, 3], (700_000, count - 700_002))) and write.call_count < 20
