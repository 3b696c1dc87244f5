"""A worker's training script: `python -m tests.clusters.worker horovod|dist_sync FOLDER [LIMIT ...]`.

With a limit for each rank it attaches autofit itself. It leaves its weights and exchanges in the folder.
"""

import os
import pickle
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon

from ..support import nets

SGD = "sgd", {"learning_rate": 0.05, "momentum": 0.9}
STEPS, ROWS = 3, 64


def net_and_batch():
    build, x, y = nets.workload("mlp", ROWS)
    return nets.ready(build, "hybrid", x[:1]), x, y


def train(net, trainer, x, y, rows):
    for _ in range(STEPS):
        nets.backward(net, x, y)
        trainer.step(rows)
    return np.concatenate([param.data().asnumpy().ravel() for param in net.collect_params().values()])


def noting(exchange, noted, name_of):
    return lambda *args, **kwargs: (noted.append(name_of(*args, **kwargs)), exchange(*args, **kwargs))[1]


def with_horovod(net, exchanged):
    import horovod.mxnet as hvd

    hvd.init()
    hvd.allreduce_ = noting(hvd.allreduce_, exchanged, lambda *_, name, **__: name)
    hvd.broadcast_parameters(net.collect_params(), root_rank=0)
    return hvd.DistributedTrainer(net.collect_params(), *SGD), hvd.rank(), ROWS // 2  # it averages over the workers


def with_dist_sync(net, exchanged):
    store = mx.kv.create("dist_sync")
    store.push, store.pushpull = (
        noting(each, exchanged, lambda key, *_, **__: key) for each in (store.push, store.pushpull)
    )
    on_servers = os.environ.get("MXNET_UPDATE_ON_KVSTORE") != "0"
    return gluon.Trainer(net.collect_params(), *SGD, kvstore=store, update_on_kvstore=on_servers), store.rank, ROWS


def main(kind, folder, *limits):
    (net, x, y), exchanged = net_and_batch(), []
    trainer, rank, rows = {"horovod": with_horovod, "dist_sync": with_dist_sync}[kind](net, exchanged)
    if limits:
        import autofit

        autofit.attach(trainer, net, memory_limit=limits[rank])
    if os.environ.get("FAILING_RANK") == str(rank):
        raise OSError("There is no data.")
    share = slice(rank * ROWS // 2, (rank + 1) * ROWS // 2)
    weights = train(net, trainer, x[share], y[share], rows)
    Path(folder, f"rank-{rank}").write_bytes(pickle.dumps((weights, exchanged, limits and trainer.plan.micro_batch)))


if __name__ == "__main__":
    main(*sys.argv[1:])
