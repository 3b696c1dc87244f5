"""An error points at the script's own line."""

import inspect
import traceback

import mxnet as mx
import pytest
from mxnet import autograd, nd

from tests.support import differential
from tests.support.differential import STRATEGIES
from tests.support.nets import cross_entropy


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_shape_error_is_raised_at_its_line(strategy):
    def step(s):
        with pytest.raises(mx.MXNetError, match="shape") as caught, autograd.record():
            out, line = s.net(s.x), next_line()
            nd.dot(out, out)
        assert [each.lineno for each in traceback.extract_tb(caught.tb) if each.filename == __file__] == [line]
        s.step(s.loss())

    differential.compare(step, "imperative", strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_late_error_names_the_line_that_recorded_the_operator(strategy):
    def step(s):
        with autograd.record():
            out, line = s.net(s.x), next_line()
            taken = nd.take(out, s.y + 99 * (s.number == 1), axis=1, mode="raise")
            loss = cross_entropy(taken, s.y)
        if s.number == 1:
            with pytest.raises((mx.MXNetError, IndexError), match=rf'take.*test_errors.py", line {line}\b'):
                loss.backward()
        else:
            s.step(loss)
            s.see(loss)

    def without_the_bad_batch(s):
        return None if s.number == 1 else step(s)

    got = differential.fitted(step, "imperative", STRATEGIES[strategy])
    differential.assert_same(got, differential.plain(without_the_bad_batch, "imperative"), differential.TOLERANCE)
