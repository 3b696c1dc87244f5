"""The training functions of the `d2l` package, unedited, on a half and a quarter of plain Gluon's peak."""

import pytest

from tests.support import d2l_programs
from tests.support.isolation import isolated
from tests.support.nets import error


@pytest.mark.parametrize("name", d2l_programs.PROGRAMS)
def test_it_gives_plain_gluons_result_within_the_limit(name):
    want, plain_peak, _ = isolated(d2l_programs.run, name)
    for limit in (plain_peak // 2, plain_peak // 4):
        got, peak, warnings = isolated(d2l_programs.run, name, limit)
        assert error(got, want) < 1e-4 and peak <= limit
        assert all(each.startswith("To keep BatchNorm exact") for each in warnings)
