"""What a process leaves for the next, and what a bad cache costs. The file in formats/ was written by autofit."""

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

import psutil
import pytest

import autofit
from autofit.execution.executor import Executor
from autofit.history.store import FATAL_DAYS, Store, cache_folder
from autofit.sizes import MIB
from autofit.stepping.eager import Eager

from ..support import nets
from ..support.isolation import Crashed, isolated

FORMAT_2 = Path(__file__).with_name("formats").joinpath("2.json").read_text()
WRITTEN_AT = json.loads(FORMAT_2)["fatal"][1]
DAY = 86400
STOPS = ["SIGTERM", "SIGHUP", "SIGINT"]


def run(name="mlp", rows=16, ending=None, free=100 * MIB, **options):
    """One step on a machine with so much free memory, which a signal may end as it begins. Returns its plan."""
    build, x, y = nets.workload(name, rows)
    net = nets.ready(build)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(psutil, "virtual_memory", lambda: mock.Mock(available=free)))
        for runner in ((Eager, "_run"), (Executor, "run")) if ending else ():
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


@pytest.mark.parametrize("options", [{}, {"memory_limit": "32MiB"}], ids=str)
def test_a_kill_with_memory_to_spare_bounds_nothing(tmp_path, options):
    usual = isolated(run, free=1000 * MIB, **options)
    with pytest.raises(Crashed):
        isolated(run, ending=signal.SIGKILL, free=1000 * MIB, cache=tmp_path, **options)
    plan = isolated(run, free=1000 * MIB, cache=tmp_path, **options)
    assert (plan.sizes, plan.reason) == (usual.sizes, usual.reason)


def after_a_death_at_one_byte(**options):
    with mock.patch.object(Store, "bound", lambda _: 1):
        return run(**options)


def test_a_bound_that_no_plan_meets_causes_no_refusal():
    assert "an earlier process died" in isolated(after_a_death_at_one_byte, memory_limit="60MiB").reason


def test_a_step_that_is_terminated_bounds_nothing(tmp_path):
    with pytest.raises(Crashed) as ending:
        isolated(run, ending=signal.SIGTERM, cache=tmp_path)
    assert ending.value.status == -signal.SIGTERM and isolated(run, cache=tmp_path).reason == "the whole batch fits"


def ended(before="", inside="", after=""):
    """Runs a process that takes a risk. Returns its status, and the bound that it leaves."""
    program = f"""
        import faulthandler, os, resource, signal, sys, threading
        from signal import *
        from autofit.history.store import Store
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
    run(rows=4, free=32 * MIB, remember=how != "option")
    assert not cache_folder().exists()


def stored(content):
    store = Store("key")
    store.path.parent.mkdir(parents=True)
    store.path.write_bytes(content)
    return store


def days_later(days):
    return mock.patch.object(time, "time", lambda: WRITTEN_AT + days * DAY)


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
    "cut short": FORMAT_2[:40].encode(),
    "bare": b'{"format": 2}',
    "negative in format 2": FORMAT_2.replace("[60,", "[-60,").encode(),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_costs_one_warning_and_is_replaced(damage):
    store = stored(DAMAGED[damage])
    with pytest.warns(autofit.AutofitWarning, match="damaged") as caught:
        assert not store.load().workspaces
        store.remember({"dot": (1, 2)})
    assert len(caught) == 1 and store.load().workspaces == {"dot": (1, 2)}


@pytest.mark.parametrize("number", [1, 3])
def test_another_format_is_left_alone(number):
    store = stored(b'{"format": %d}' % number)
    with pytest.warns(autofit.AutofitWarning, match=f"format {number}"):
        store.remember({"dot": (1, 2)})
    assert json.loads(store.path.read_text()) == {"format": number}


def test_a_cache_that_cannot_be_written_costs_one_warning(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/no-such-folder")  # root ignores permissions, but not this
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", autofit.AutofitWarning)
        plan = run(rows=4, free=32 * MIB)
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
