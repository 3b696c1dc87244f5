"""Two workers of the real Horovod, on loopback. `./run horovod` builds it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import simgpu
from . import crowded
from .judging import LIMITS, ONE_TOO_LOW, assert_like_one_process

HOROVODRUN = Path(sys.executable).with_name("horovodrun")
pytestmark = pytest.mark.skipif(not HOROVODRUN.exists(), reason="needs Horovod: ./run horovod")


def job(*command):
    launcher = [HOROVODRUN, "--gloo", "-np", "2", "-H", "localhost:2", "--network-interface", "lo"]
    ended = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=200)
    return ended.returncode, ended.stdout + ended.stderr


def attached(folder, limits):
    return job(sys.executable, "-m", "tests.clusters.worker", "horovod", folder, *limits)


def unedited(folder, limits):
    script = 'limits=($1 $2); exec "$3" -m autofit run --memory-limit "${limits[HOROVOD_RANK]}" "${@:4}"'
    return job("bash", "-c", script, "-", *limits, sys.executable, "-m", "tests.clusters.worker", "horovod", folder)


def test_attached_workers_with_different_limits_end_with_the_weights_of_one_process(tmp_path):
    status, output = attached(tmp_path, LIMITS)
    assert status == 0, output
    first, second = assert_like_one_process(tmp_path)
    assert first < second < 32


def test_so_do_workers_under_autofit_run(tmp_path):
    status, output = unedited(tmp_path, LIMITS)
    assert status == 0, output
    assert_like_one_process(tmp_path)
    assert set(re.findall(r"^\[(\d)\].*micro-batch", output, re.MULTILINE)) == {"0", "1"}, output


@pytest.mark.parametrize("start", [attached, unedited])
def test_a_worker_that_cannot_go_on_ends_the_job_with_its_message(start, tmp_path):
    status, output = start(tmp_path, ONE_TOO_LOW)
    assert status != 0 and re.search(r"^\[1\].*DoesNotFitError.*10 KiB", output, re.MULTILINE), output


def test_horovods_own_idioms_give_plain_gluons_weights():
    status, output = job(sys.executable, "-m", "tests.clusters.idioms")
    assert status == 0 and output.count("is the same") == 2 * 3, output


def test_workers_whose_weights_outgrow_their_cards(tmp_path):
    settings = (f"{name}={value}" for name, value in simgpu.environment().items())
    status, output = job("env", *settings, sys.executable, "-m", "tests.clusters.crowded", "horovod", tmp_path)
    assert status == 0, output
    crowded.assert_like_one_process(tmp_path)
