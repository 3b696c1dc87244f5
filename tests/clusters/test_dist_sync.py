"""A scheduler, a server and two workers of MXNet's own `dist_sync`, on loopback."""

import contextlib
import os
import re
import subprocess
import sys

import psutil
import pytest

from ..support import simgpu
from . import crowded
from .forked import layout
from .judging import LIMITS, ONE_TOO_LOW, assert_like_one_process


@contextlib.contextmanager
def cluster(folder, limits, runner=(), worker="worker", **variables):
    variables.update(layout(workers=2))
    command = [sys.executable, *runner, "-m", f"tests.clusters.{worker}", "dist_sync", folder, *limits]
    processes = [
        psutil.Popen(command, env={**os.environ, **variables, "DMLC_ROLE": role}, stderr=subprocess.PIPE, text=True)
        for role in ("scheduler", "server", "worker", "worker")
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (*process.children(), process):
                    each.kill()
            process.communicate()


@pytest.mark.parametrize("updates_on_servers", ["1", "0"])
@pytest.mark.sampled(1)
def test_two_workers_with_different_limits_end_with_the_weights_of_one_process(updates_on_servers, tmp_path):
    with cluster(tmp_path, LIMITS, MXNET_UPDATE_ON_KVSTORE=updates_on_servers) as processes:
        for process in processes:
            assert process.wait(200) == 0, process.stderr.read()
    first, second = assert_like_one_process(tmp_path)
    assert first < second < 32


def test_a_worker_that_cannot_go_on_ends_the_job_with_its_message(tmp_path):
    with cluster(tmp_path, ONE_TOO_LOW) as processes:
        assert [process.wait(50) for process in processes] == [0, 0, 1, 1]
        failed, told = sorted((each.stderr.read() for each in processes[2:]), key=lambda text: "cannot go on" in text)
    assert "DoesNotFitError" in failed and "cannot go on" not in failed
    assert re.search("AutofitError: Worker 1 cannot go on.*DoesNotFitError.*10 KiB", told)


def test_so_does_one_under_autofit_run(tmp_path):
    with cluster(tmp_path, (), ("-m", "autofit", "run", "--micro-batch", "8"), FAILING_RANK="0") as processes:
        assert [process.wait(50) for process in processes] == [0, 0, 1, 1]
        output = "".join(each.stderr.read() for each in processes[2:])
    assert output.count("AutofitError: Worker 0 cannot go on") == 1, output


@pytest.mark.parametrize("updates_on_servers", ["1", "0"])
@pytest.mark.sampled(1)
def test_workers_whose_weights_outgrow_their_cards(updates_on_servers, tmp_path):
    variables = {**simgpu.environment(), "MXNET_UPDATE_ON_KVSTORE": updates_on_servers}
    with cluster(tmp_path, (), worker="crowded", **variables) as processes:
        for process in processes:
            assert process.wait(200) == 0, process.stderr.read()
    crowded.assert_like_one_process(tmp_path)
