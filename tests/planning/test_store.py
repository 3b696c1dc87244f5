"""What a process leaves for the next, and what a bad cache costs. The files in formats/ were written by autofit."""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest

import autofit
from autofit.execution.machine import Machine
from autofit.planning.store import FATAL_DAYS, Store, cache_folder
from autofit.stepping.as_written import AsWritten

from ..support import nets
from ..support.isolation import Crashed, isolated

FORMAT_1, FORMAT_2 = (Path(__file__).with_name("formats").joinpath(f"{n}.json").read_text() for n in (1, 2))
WRITTEN_AT = json.loads(FORMAT_2)["fatal"][1]
DAY = 86400
STOPS = ["SIGTERM", "SIGHUP", "SIGINT"]


def run(name="mlp", rows=16, ending=None, **options):
    """One step, which a signal may end as it begins to run. Returns its plan."""
    build, x, y = nets.workload(name, rows)
    net = nets.ready(build)
    with contextlib.ExitStack() as stack:
        for runner in ((AsWritten, "_run"), (Machine, "run")) if ending else ():
            stack.enter_context(mock.patch.object(*runner, lambda *_: os.kill(os.getpid(), ending)))
        with autofit.Trainer(net, "sgd", **options) as trainer:
            nets.backward(net, x, y)
            trainer.step(rows)
    return trainer.plan


def test_a_death_bounds_the_next_process_and_is_announced_but_not_for_another_net_or_limit(tmp_path):
    whole = isolated(run, cache=tmp_path)
    with pytest.raises(Crashed):
        isolated(run, ending=signal.SIGKILL, cache=tmp_path)
    plan, again = (isolated(run, cache=tmp_path) for _ in range(2))
    assert plan.peak < 0.55 * whole.peak and "an earlier process died" in plan.reason
    assert again.peak == plan.peak
    others = isolated(run, "conv", cache=tmp_path), isolated(run, memory_limit="1GiB", cache=tmp_path)
    assert [each.reason for each in others] == ["the whole batch fits"] * 2
    folder = Path(re.search(r"delete (.*) to forget that", plan.reason)[1])
    assert tmp_path in folder.parents
    shutil.rmtree(folder)
    assert isolated(run, cache=tmp_path).reason == whole.reason


def test_a_step_that_is_terminated_bounds_nothing(tmp_path):
    with pytest.raises(Crashed) as ending:
        isolated(run, ending=signal.SIGTERM, cache=tmp_path)
    assert ending.value.status == -signal.SIGTERM and isolated(run, cache=tmp_path).reason == "the whole batch fits"


def ended(before="", inside="", after=""):
    """Runs a process that takes a risk. Returns its status, and the bound that it leaves."""
    program = f"""
        import faulthandler, os, resource, signal, sys, threading
        from signal import *
        from autofit.planning.store import Store
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for each in (SIGTERM, SIGHUP, SIGINT): signal(each, SIG_DFL)
        send = lambda number: os.kill(os.getpid(), number)
        {before}
        with Store("key").risking(900), Store("key").risking(1000):
            {inside or "pass"}
        {after}
    """
    status = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], timeout=60).returncode
    return status, Store("key").bound()


@pytest.mark.parametrize("name", STOPS)
def test_a_request_to_stop_is_no_death_by_memory(name):
    assert ended(inside=f"send({name})") == (-getattr(signal, name), None)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGABRT", "SIGSEGV"])
def test_a_kill_or_a_crash_is(name):
    assert ended(inside=f"send({name})") == (-getattr(signal, name), 500)


@pytest.mark.parametrize(
    "program, status",
    [
        ({"before": "signal(SIGTERM, lambda *_: os._exit(7))", "inside": "send(SIGTERM)"}, 7),
        ({"before": "signal(SIGTERM, lambda *_: os._exit(7))", "after": "send(SIGTERM)"}, 7),
        ({"inside": "signal(SIGTERM, lambda *_: os._exit(7))", "after": "send(SIGTERM)"}, 7),
        ({"before": "signal(SIGHUP, SIG_IGN)", "inside": "send(SIGHUP)"}, 0),
        ({"before": "faulthandler.register(SIGHUP)", "after": "send(SIGHUP)"}, 0),
        ({"inside": "assert getsignal(SIGTERM) is SIG_DFL", "after": "send(SIGTERM)"}, -signal.SIGTERM),
        (
            {
                "before": "signal(SIGINT, default_int_handler)",
                "inside": "threading.Timer(0.2, send, [SIGINT]).start(); threading.Event().wait()",
            },
            -signal.SIGINT,
        ),
    ],
)
def test_the_scripts_handlers_and_its_status_stay(program, status):
    assert ended(**program) == (status, None)


def test_a_survivor_leaves_no_evidence_behind():
    assert ended() == (0, None) and not list(cache_folder().glob("*.stop"))


@pytest.mark.parametrize("how", ["option", "variable"])
def test_it_can_be_switched_off(how, monkeypatch):
    if how == "variable":
        monkeypatch.setenv("AUTOFIT_CACHE", "0")
    run(rows=4, remember=how != "option")
    assert not cache_folder().exists()


def stored(content):
    store = Store("key")
    store.path.parent.mkdir(parents=True)
    store.path.write_bytes(content)
    return store


def days_later(days):
    return mock.patch.object(time, "time", lambda: WRITTEN_AT + days * DAY)


@pytest.mark.parametrize("content", [FORMAT_1.encode(), FORMAT_1.replace(", ", ",\r\n").encode("utf-8-sig")])
def test_format_1_parses_causes_no_warning_and_is_left_untouched(content, recwarn):
    store = stored(content)
    with store.risking(1000):
        store.remember({"dot": (1, 2)})
    assert store.bound() is None and store.path.read_bytes() == content and not recwarn


@pytest.mark.parametrize("content", [FORMAT_2.encode(), FORMAT_2.replace(", ", ",\r\n").encode("utf-8-sig")])
def test_format_2_opens_whole(content):
    with days_later(0):
        entry = stored(content).load()
    assert (entry.workspaces, entry.fatal, entry.trying) == ({"Convolution": (60, 50)}, 450, {})


@pytest.mark.parametrize("days, bound", [(FATAL_DAYS - 0.1, 450), (FATAL_DAYS + 0.1, None)])
def test_a_bound_expires(days, bound):
    store = stored(FORMAT_2.encode())
    with days_later(days):
        store.remember({})
        assert store.bound() == bound


DAMAGED = {
    "empty": b"",
    "binary": b"\xff\x00\x01",
    "a list": b"[]",
    "cut short": FORMAT_1[:90].encode(),
    "a bare format 1": b'{"format": 1}',
    "negative in format 1": FORMAT_1.replace('"outputs": 160', '"outputs": -160').encode(),
    "missing in format 1": FORMAT_1.replace('"held"', '"hold"').encode(),
    "negative in format 2": FORMAT_2.replace("[60,", "[-60,").encode(),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_costs_one_warning_and_is_replaced(damage):
    store = stored(DAMAGED[damage])
    with pytest.warns(autofit.AutofitWarning, match="damaged") as caught:
        assert not store.load().workspaces
        store.remember({"dot": (1, 2)})
    assert len(caught) == 1 and store.load().workspaces == {"dot": (1, 2)}


def test_a_later_format_is_left_alone():
    store = stored(b'{"format": 3}')
    with pytest.warns(autofit.AutofitWarning, match="format 3"):
        store.remember({"dot": (1, 2)})
    assert json.loads(store.path.read_text()) == {"format": 3}


def test_a_cache_that_cannot_be_written_costs_one_warning(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/no-such-folder")  # root ignores permissions, but not this
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", autofit.AutofitWarning)
        plan = run(rows=4)
    assert plan.sizes == (4,) and ["cannot be written" in str(each.message) for each in caught] == [True]


def remember_many(worker):
    for index in range(15):
        Store("key").remember({f"{worker} {index}": (1, 2)})


def test_processes_that_share_a_file_lose_nothing():
    workers = [multiprocessing.get_context("fork").Process(target=remember_many, args=(n,)) for n in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(Store("key").load().workspaces) == 60
