"""CI has time for a sample of the slow sweeps. AUTOFIT_TEST_ALL_WAYS asks for all of each."""

import itertools
import os

ALL_WAYS = bool(os.environ.get("AUTOFIT_TEST_ALL_WAYS"))


def pairs(firsts, seconds):
    """Each of the first with one of the second, which take turns."""
    return list(itertools.product(firsts, seconds) if ALL_WAYS else zip(firsts, itertools.cycle(seconds)))
