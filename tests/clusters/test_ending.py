"""A `dist_sync` job ends when one worker fails, and a healthy one is as in plain Gluon."""

import json
import subprocess
import sys

import numpy as np
import pytest

from .forked import STEPS, Job


@pytest.fixture(scope="module")
def run():
    command = [sys.executable, "-m", "tests.clusters.forked"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as launcher:

        def run(job, folder, awaited=None):
            """Each process's status and output, a worker's under its rank."""
            awaited = awaited or 1 + job.servers + len(job.ways)
            folder.mkdir(exist_ok=True)
            print(json.dumps([str(folder), job, awaited]), file=launcher.stdin, flush=True)
            statuses = json.loads(launcher.stdout.readline())
            logs = {path.stem: path.read_text() for path in folder.glob("*.log")}
            assert len(statuses) == awaited, (statuses, logs)
            ranks = {path.stem: int(path.read_text()) for path in folder.glob("*.rank")}
            return {ranks.get(name, name): (status, logs[name]) for name, status in statuses.items()}

        yield run


def weights(folder, rank, step):
    return np.load(folder / f"rank-{rank}-step-{step}.npy")


def news(rank):
    return (
        f"Worker {rank} cannot go on, so the job ends. The weights here are those of the last whole step. "
        f"Its error: BatchError: Rank {rank} has a bad batch, é."
    )


def assert_ends(run, job, folder):
    for name, (status, output) in run(job, folder).items():
        is_told = name in range(len(job.ways)) and name not in job.failing and job.after < STEPS
        assert status == (is_told or name in job.failing), (name, output)
        assert any(f"AutofitError: {news(rank)}" in output for rank in job.failing) == is_told, (name, output)
        assert "Not every worker" not in output, (name, output)
        if is_told and job.after:
            assert np.array_equal(weights(folder, name, job.after), weights(folder, name, job.after - 1))


FAILURES = {
    "rank 0 before its shapes are known": Job(["enable", "attach", "Trainer"], [0], on_servers=False),
    "later, with updates on the servers": Job(["Trainer", "enable"], [1], 2, optimizer="signum", is_sparse=True),
    "two later, on two devices": Job(["attach"] * 3, [0, 2], 1, False, store="dist_sync_device", servers=2, devices=2),
    "all, before Gluon has made the store": Job(["Trainer"] * 2, [0, 1]),
    "after the last step": Job(["Trainer"] * 2, [0], STEPS, patience=2),
}


@pytest.mark.parametrize("job", FAILURES.values(), ids=FAILURES)
@pytest.mark.sampled(3)
def test_every_process_ends_and_no_weight_moves(job, run, tmp_path):
    assert_ends(run, job, tmp_path)


def test_a_plain_worker_gets_no_incomplete_gradient_and_holds_up_no_fitted_one(run, tmp_path):
    ended = run(Job(["Trainer", "attach", "plain"], [0], 1, patience=2), tmp_path, awaited=2)
    assert {rank: status for rank, (status, _) in ended.items()} == {0: 1, 1: 1}
    assert news(0) in ended[1][1] and all("Not every worker" in output for _, output in ended.values())
    assert [path.name for path in tmp_path.glob("rank-2-*")] == ["rank-2-step-0.npy"]


def assert_like_plain(run, job, folder):
    for each, name in ((job, "fitted"), (job._replace(ways=["plain"] * len(job.ways), is_slow=False), "plain")):
        assert not [ending for ending in run(each, folder / name).values() if ending[0]]
    for rank in range(len(job.ways)):
        assert np.array_equal(weights(folder / "fitted", rank, STEPS - 1), weights(folder / "plain", rank, STEPS - 1))


HEALTHY = {
    "with a slow plain worker": Job(["Trainer", "plain"], optimizer="adam", store="dist_sync_device", devices=2),
    "with compression": Job(["attach", "enable"], compressed_by="store"),
}


@pytest.mark.parametrize("job", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_job_has_plain_gluons_weights_bit_for_bit(job, run, tmp_path):
    assert_like_plain(run, job._replace(is_slow=True), tmp_path)
