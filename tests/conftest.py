import collections
import gc
import signal
import sys

import hypothesis
import pytest

from tests.support.sampling import ALL_WAYS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and so do its children


def pytest_collection_modifyitems(config, items):
    sweeps = collections.defaultdict(list)
    for item in items if not ALL_WAYS else ():
        if marker := item.get_closest_marker("sampled"):
            sweeps[item.function, marker.args[0]].append(item)
    left_out = []
    for (_, count), cases in sweeps.items():
        kept = {at * (len(cases) - 1) // max(1, count - 1) for at in range(count)}
        left_out += [case for at, case in enumerate(cases) if at not in kept]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk thousands of test items


@pytest.fixture(autouse=True)
def empty_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def no_trainer_left_over():
    """Trainers in one process share the device's budget, so one test's must not reach the next."""
    yield
    session = (module := sys.modules.get("autofit.session")) and module.running()
    for fitting in session.fittings() if session else ():
        for member in fitting.members:
            member.close()
