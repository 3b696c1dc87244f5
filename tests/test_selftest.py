"""`autofit selftest` on the CPU: its checks pass, each fails when autofit is broken, and the report tells."""

import contextlib
import subprocess
import sys
from unittest import mock

import mxnet as mx
import pytest

from autofit.cli import main
from autofit.selftest import CHECKS, process, runner
from autofit.selftest.workloads import MODES
from tests.support.isolation import isolated

FAULTS = {  # for each check: what is broken, its replacement, and the complaint
    "meter": ("devices.cpu._HeapMeter.peak", lambda meter: meter.now(), "Wrongly"),
    "gradient": ("execution.replay.reversed", lambda parts: parts[:0:-1], "off by"),  # a micro-batch is lost
    "dropout": ("execution.dice.Dice.seed", lambda dice, part: mx.random.seed(1), "Masks repeat"),
    "batchnorm": ("execution.statistics.pooled", lambda parts: parts[0][1], "statistics under a split"),
    "limit": ("fitting.accounts.Account.limit", lambda *args: None, "The limit was passed"),
    "pressure": ("selftest.checks.leaving_only", lambda *args: contextlib.nullcontext(), "did not shrink"),
    "recovery": ("fitting.fitting.MOST_FAILURES", 0, "OutOfMemoryError"),
}


def sound(name):
    """`dropout` goes through every mode; to save time, the others take the last, and `limit` fewer rows."""
    modes = mock.patch("autofit.selftest.checks.MODES", MODES if name == "dropout" else MODES[-1:])
    with modes, mock.patch.dict("autofit.selftest.checks._LARGE_ROWS", {"cpu": 16} if name == "limit" else {}):
        return process.verdict(name, None)


def broken(name):
    target, replacement, _ = FAULTS[name]
    with mock.patch(f"autofit.{target}", replacement), mock.patch.dict("autofit.selftest.checks._LARGE_ROWS", cpu=2):
        return process.verdict(name, None)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes(name):
    passed, text = isolated(sound, name)
    assert passed, text


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_fails_when_its_subject_is_broken(name):
    passed, text = isolated(broken, name)
    assert not passed
    assert FAULTS[name][2] in text


@pytest.fixture
def in_place_of_processes(monkeypatch):
    """Spares the import of MXNet: a check runs the given code, or else passes. "real" is the check itself."""

    def replace(**scripts):
        def command(name, gpu, verdict, real=runner._command):
            if scripts.get(name) == "real":
                return real(name, gpu, verdict)
            says = "import json, os, sys, time; say = lambda *a: open(sys.argv[1], 'w').write(json.dumps(a)); "
            return [sys.executable, "-c", says + scripts.get(name, "say(True, 'fine')"), verdict]

        monkeypatch.setattr(runner, "_command", command)

    return replace


def test_the_command_runs_a_check_in_its_own_process(in_place_of_processes, capsys):
    in_place_of_processes(meter="real")
    assert main(["selftest", "--cpu", "meter", "meter"]) == 0
    printed = capsys.readouterr().out
    assert "two arrays of 64 MiB" in printed
    assert "1 of 1 passed." in printed


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("say(False, 'off by 0.5')", "off by 0.5"),
        ("print('last words', flush=True); os.kill(os.getpid(), 9)", "died of SIGKILL.\n        | last words"),
        ("say(True, 'fine'); os._exit(3)", "Then its process exited with status 3"),
        ("pass", "exited with status 0"),
    ],
)
def test_a_bad_ending_fails_the_command_and_spares_the_other_checks(in_place_of_processes, capsys, script, told):
    in_place_of_processes(dropout=script)
    assert main(["selftest", "--cpu"]) == 1
    printed = capsys.readouterr().out
    assert told in printed
    assert printed.endswith("6 of 7 passed. Failed: dropout.\n")


def test_a_check_that_hangs_is_ended(in_place_of_processes):
    in_place_of_processes(meter="time.sleep(300)")
    assert runner.run_check("meter", None, 0.2)[1:3] == (False, "It did not finish within 0.2 s (see --timeout).")


@pytest.mark.parametrize(
    ("args", "told"),
    [(["gradients"], "no check 'gradients'"), (["--timeout", "0"], "positive number"), ([], "cannot start. No GPU.")],
)
def test_what_cannot_start_gets_one_line(in_place_of_processes, capsys, args, told):
    in_place_of_processes(device="say(False, 'No GPU.')")
    assert main(["selftest", *args]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert told in printed.err


def test_a_missing_gpu_is_not_replaced_by_the_cpu(monkeypatch):
    monkeypatch.setattr(mx.context, "num_gpus", lambda: 0)
    assert process.verdict("gradient", 0) == (False, "MXNet sees no GPU 0. Pass --cpu to run them on the CPU.")
    passed, text = process.verdict(runner.DEVICE, None)
    assert passed
    assert "cpu(0)" in text


def test_help_lists_the_checks_without_mxnet():
    command = [sys.executable, "-X", "importtime", "-m", "autofit", "selftest", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in CHECKS)
    assert "mxnet" not in done.stderr
