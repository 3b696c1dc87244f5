"""`autofit selftest`: its checks pass, each fails when autofit is broken, and the report tells."""

import contextlib
import json
import subprocess
import sys
from unittest import mock

import mxnet as mx
import pytest

from autofit.cli import main
from autofit.execution.batchnorm import Statistics
from autofit.execution.executor import Executor
from autofit.execution.gradients import ParameterSums
from autofit.selftest import CHECKS, process, runner
from autofit.selftest.workloads import MODES
from tests.support.card import on_card
from tests.support.isolation import isolated

NEED_A_CARD = ("half", "two_cards", "rnn_dropout")  # MKLDNN's RNN ignores its dropout
STRATEGIES = ("micro_batches", "checkpoints", "offloading", "layer_by_layer")


def losing_earlier_parts(sums, begin=ParameterSums.begin):
    sums.has_begun = False
    begin(sums)


def with_one_seed(executor, *args, part=Executor._for_a_part):
    mx.random.seed(1)
    return part(executor, *args)


def with_the_first_parts(statistics, moving, update=Statistics.update):
    firsts = {
        tuple(each.origin for each in measured): (measured, vector) for measured, vector in statistics._seen[::-1]
    }
    statistics._seen = list(firsts.values())
    return update(statistics, moving)


LOST_PARTS = ("execution.gradients.ParameterSums.begin", losing_earlier_parts, "off by")
FAULTS = {  # for each check: what is broken, its replacement, and the complaint
    "meter": ("devices.cpu._HeapMeter.peak", lambda meter: meter.now(), "Wrongly"),
    "gradient": LOST_PARTS,
    "dropout": ("execution.executor.Executor._for_a_part", with_one_seed, "Masks repeat"),
    "rnn_dropout": ("graph.graph.Graph.runs_once", lambda *args: False, "off by"),
    "batchnorm": ("execution.batchnorm.Statistics.update", with_the_first_parts, "statistics under a split"),
    "half": ("execution.gradients.ParameterSums._widen", lambda *args: None, "off by"),
    "two_cards": LOST_PARTS,
    "limit": ("stepping.budget.MemoryTracker.limit", lambda *args: None, "The limit was passed"),
    "micro_batches": LOST_PARTS,
    "checkpoints": ("planning.drafting.Drafter.layouts", lambda *args, **options: {}, "made the planner choose"),
    "offloading": ("execution.offloading.InFile.write", lambda *args: None, "off by"),
    "layer_by_layer": ("execution.batchnorm.Statistics.moments_gradient", lambda _, n, s, x, g: x * 0, "off by"),
    "pressure": ("selftest.checks.leaving_only", lambda *args: contextlib.nullcontext(), "did not shrink"),
    "recovery": ("stepping.planned.MOST_FAILURES", 0, "OutOfMemoryError"),
}


def verdict(name, gpu, rows):
    """`dropout` goes through every mode; to save time, the others take the last."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("autofit.selftest.checks.MODES", MODES if name == "dropout" else MODES[-1:]))
        stack.enter_context(mock.patch.dict("autofit.selftest.judging.LARGE_ROWS", cpu=rows, gpu=rows))
        stack.enter_context(mock.patch("autofit.selftest.judging._TIMED_STEPS", 1))
        stack.enter_context(mock.patch.dict("autofit.selftest.checks._SCARCE", cpu=96 << 20, gpu=96 << 20))
        return process.verdict(name, gpu)


def broken(name, gpu):
    target, replacement, _ = FAULTS[name]
    with mock.patch(f"autofit.{target}", replacement), mock.patch(
        "autofit.selftest.strategies._MOST_LIMITS", 1 if name == "checkpoints" else 4
    ):
        return verdict(name, gpu, 16 if name in STRATEGIES else 2)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.sampled(7)
def test_a_check_passes_on_the_cpu_or_is_skipped(name):
    passed, text, figures = isolated(verdict, name, None, 32 if name == "pressure" else 16)
    assert passed is (None if name in NEED_A_CARD else True), text
    assert name not in STRATEGIES or (figures["peak"] < figures["plain_peak"] and "times plain Gluon's" in text)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.sampled(7)
def test_a_check_passes_on_the_simulated_card(name):
    rows = 32 if name in ("pressure", "offloading", "layer_by_layer") else 16
    passed, text, _ = on_card(verdict, name, 0, rows, cards=2 if name == "two_cards" else 1, mib=1024)
    assert passed, text


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_fails_when_its_subject_is_broken(name):
    passed, text, _ = on_card(broken, name, 0, cards=2) if name in NEED_A_CARD else isolated(broken, name, None)
    assert passed is False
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
    assert printed.endswith("13 of 14 passed. Failed: dropout.\n")


def test_a_skipped_check_fails_nothing_and_the_report_is_saved(in_place_of_processes, capsys, tmp_path):
    in_place_of_processes(half="say(None, 'no GPU')", checkpoints="say(True, 'fast', {'seconds': 0.5})")
    assert main(["selftest", "--cpu", "--json", str(tmp_path / "report.json"), "half", "checkpoints"]) == 0
    assert capsys.readouterr().out.endswith("1 of 1 passed. Skipped: half.\n")
    assert json.loads((tmp_path / "report.json").read_text()) == {
        "format": 1,
        "device": "fine",
        "checks": {
            "half": {"status": "skipped", "text": "no GPU", "figures": {}, "output": []},
            "checkpoints": {"status": "ok", "text": "fast", "figures": {"seconds": 0.5}, "output": []},
        },
    }


def test_a_check_that_hangs_is_ended(in_place_of_processes):
    in_place_of_processes(meter="time.sleep(300)")
    assert runner.run_check("meter", None, 0.2)[1:3] == (False, "It did not finish within 0.2 s (see --timeout).")


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["gradients"], "no check 'gradients'"),
        (["--json", "/no/such/report.json"], "--json needs"),
        (["--timeout", "0"], "positive number"),
        ([], "cannot start. No GPU."),
    ],
)
def test_what_cannot_start_gets_one_line(in_place_of_processes, capsys, args, told):
    in_place_of_processes(device="say(False, 'No GPU.')")
    assert main(["selftest", *args]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert told in printed.err


def test_a_missing_gpu_is_not_replaced_by_the_cpu(monkeypatch):
    monkeypatch.setattr(mx.context, "num_gpus", lambda: 0)
    assert process.verdict("gradient", 0)[:2] == (False, "MXNet sees no GPU 0. Pass --cpu to run them on the CPU.")
    passed, text, _ = process.verdict(runner.DEVICE, None)
    assert passed
    assert "cpu(0)" in text


def test_help_lists_the_checks_without_mxnet():
    command = [sys.executable, "-X", "importtime", "-m", "autofit", "selftest", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in CHECKS)
    assert "mxnet" not in [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
