"""A whole `dist_sync` job on loopback, forked from one process, which spares each role the import of MXNet.

`python -m tests.clusters.forked` runs a `Job` for each line that it reads, and prints the statuses. Each process ends
as a script does, through `atexit`.
"""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

import autofit
import autofit.enabling
import autofit.trainer
from autofit.internals import jobs, optimizers

from ..support import nets

STEPS, ROWS = 3, 8
TWO_BITS = {"type": "2bit", "threshold": 0.5}


class Job(NamedTuple):
    ways: list  # for each rank: "Trainer", "attach", "enable" or "plain"
    failing: tuple = ()  # ranks
    after: int = 0  # whole steps
    on_servers: bool = True
    optimizer: str = "sgd"
    store: str = "dist_sync"
    servers: int = 1
    devices: int = 1
    is_sparse: bool = False
    compressed_by: str = ""  # "trainer" or "store"
    is_slow: bool = False  # the last rank, so that the others read their mailboxes
    patience: float = 20


def layout(workers, servers=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    places = {"PS_ROOT_URI": "127.0.0.1", "NODE_HOST": "127.0.0.1", "PS_ROOT_PORT": port}
    counts = {"NUM_SERVER": servers, "NUM_WORKER": workers}
    return {f"DMLC_{name}": str(value) for name, value in {**places, **counts}.items()}


def trainer_for(net, way, job, store):
    if job.compressed_by:  # Gluon 1.9.1 calls `pushpull`, which refuses compression
        store.pushpull = lambda key, value, out, priority: (store.push(key, value), store.pull(key, out))
    if job.compressed_by == "store":
        store.set_gradient_compression(TWO_BITS)
    compression = TWO_BITS if job.compressed_by == "trainer" else None
    arguments = job.optimizer, {"learning_rate": 0.05, "wd": 0.1}, store, compression, job.on_servers
    if way == "Trainer":
        return autofit.Trainer(net, *arguments)
    trainer = gluon.Trainer(net.collect_params(), *arguments)
    if way == "enable":
        autofit.enable()
    return autofit.attach(trainer, net) if way == "attach" else trainer


def work(job, folder, number):
    """Ranks are given out when the store is made, so only a job whose workers are alike can leave that to Gluon."""
    store = job.store if len(job.failing) == len(job.ways) else mx.kv.create(job.store)
    rank = getattr(store, "rank", number)
    (folder / f"worker-{number}.rank").write_text(str(rank))
    mx.random.seed(rank)
    devices = [mx.cpu(at) for at in range(job.devices)]
    net, embedding = nn.Sequential(), gluon.contrib.nn.SparseEmbedding if job.is_sparse else nn.Embedding
    net.add(embedding(20, 4), nn.Dense(12, "tanh"), nn.Dense(4))
    net.initialize(mx.init.Xavier(), devices)
    trainer = trainer_for(net, job.ways[rank], job, store)
    x, y = nets.labels(20, ROWS, 3, seed=rank), nets.labels(4, ROWS, seed=rank)
    for step in range(STEPS + 1):
        if rank in job.failing and step == job.after:
            raise autofit.BatchError(f"Rank {rank} has a bad batch, é.")
        if step == STEPS:
            return
        time.sleep(0.3 * (job.is_slow and rank == len(job.ways) - 1))
        for device in devices:
            nets.backward(net, x.as_in_context(device), y.as_in_context(device))
        if step == 0 and job.ways[rank] == "plain":  # or a gradient may overtake the weights' broadcast
            optimizers.set_up_store(trainer)
        try:
            trainer.step(1)
        finally:
            weights = [param.data(devices[0]).asnumpy().ravel() for param in nets.trained(net)[job.is_sparse :]]
            np.save(folder / f"rank-{rank}-step-{step}", np.concatenate(weights))


def play(role, number, job, folder):
    os.environ.update(DMLC_ROLE=role, XDG_CACHE_HOME=str(folder / "cache"))
    os.dup2(os.open(folder / f"{role}-{number}.log", os.O_WRONLY | os.O_CREAT), 2)
    jobs._POLL_SECONDS, jobs._PEER_SECONDS, jobs._SERVER_SECONDS = 0.05, job.patience, job.patience / 2
    work(job, folder, number) if role == "worker" else mx.kvstore.kvstore_server._init_kvstore_server_module()
    sys.exit()


def statuses(names, awaited):
    """Of the first `awaited` processes to end. The rest are killed."""
    found, deadline = {}, time.monotonic() + 60
    while len(found) < awaited and time.monotonic() < deadline:
        time.sleep(0.02)
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            found[names.pop(pid)] = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
    for pid in names:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return found


if __name__ == "__main__":
    for folder, fields, awaited in map(json.loads, sys.stdin):
        job, names = Job(*fields), {}
        os.environ.update(layout(len(job.ways), job.servers))
        for role, count in (("scheduler", 1), ("server", job.servers), ("worker", len(job.ways))):
            for number in range(count):
                names[os.fork() or play(role, number, job, Path(folder))] = f"{role}-{number}"
        print(json.dumps(statuses(names, awaited)), flush=True)
