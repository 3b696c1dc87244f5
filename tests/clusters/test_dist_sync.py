"""A scheduler, a server and two workers of MXNet's own `dist_sync`, on loopback."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

from .judging import LIMITS, ONE_TOO_LOW, assert_like_one_process


@contextlib.contextmanager
def cluster(folder, limits, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    layout = {"PS_ROOT_URI": "127.0.0.1", "NODE_HOST": "127.0.0.1", "PS_ROOT_PORT": port, "NUM_SERVER": 1}
    variables.update({f"DMLC_{name}": str(value) for name, value in {**layout, "NUM_WORKER": 2}.items()})
    command = [sys.executable, "-m", "tests.clusters.worker", "dist_sync", folder, *limits]
    processes = [
        psutil.Popen(command, env={**os.environ, **variables, "DMLC_ROLE": role}, stderr=subprocess.PIPE, text=True)
        for role in ("scheduler", "server", "worker", "worker")
    ]
    try:
        yield processes[2:]
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.communicate()


@pytest.mark.parametrize("updates_on_servers", ["1", "0"])
def test_two_workers_with_different_limits_end_with_the_weights_of_one_process(updates_on_servers, tmp_path):
    with cluster(tmp_path, LIMITS, MXNET_UPDATE_ON_KVSTORE=updates_on_servers) as workers:
        for worker in workers:
            assert worker.wait(200) == 0, worker.stderr.read()
    first, second = assert_like_one_process(tmp_path)
    assert first < second < 32


def test_a_worker_that_cannot_go_on_ends_with_its_message_and_does_not_wait_for_the_others(tmp_path):
    with cluster(tmp_path, ONE_TOO_LOW) as workers:
        ended = next(filter(None, (psutil.wait_procs(workers, timeout=1)[0] for _ in range(120))), [])
        assert [worker.returncode for worker in ended] == [1]
        assert "DoesNotFitError" in ended[0].stderr.read()
