"""A worker whose weights outgrow its simulated card: `python -m tests.clusters.crowded horovod|dist_sync FOLDER`.

Each rank has a card of another size, and so keeps other weights there.
"""

import os
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon

import autofit
from autofit.sizes import MIB

from ..residence.judging import assert_alike, deep, initialised, of_deep, plainly, train
from ..support import card

ADAM = "adam", {"epsilon": 1e-3}


def in_one_process():
    def of_both(net, step):
        return mx.nd.concat(of_deep(net, 2 * step), of_deep(net, 2 * step + 1), dim=0)

    return {"moved": train(initialised(deep()), of_both, *ADAM)["moved"]}


def assert_like_one_process(folder):
    want = plainly(in_one_process)
    for rank in range(2):
        assert_alike({"moved": np.load(folder / f"rank-{rank}.npy")}, want)


def main(kind, folder):
    if kind == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
    rank = hvd.rank() if kind == "horovod" else (store := mx.kv.create("dist_device_sync")).rank
    os.environ["SIMGPU_MIB"] = str(card.card_with((24, 40)[rank] * MIB))
    mx.random.seed(1 + rank)
    autofit.enable()
    with mx.gpu():
        net = initialised(deep())
        if kind == "horovod":
            hvd.broadcast_parameters(net.collect_params(), root_rank=0)
            trainer = hvd.DistributedTrainer(net.collect_params(), ADAM[0], {**ADAM[1], "rescale_grad": 2})
        else:
            trainer = gluon.Trainer(net.collect_params(), *ADAM, kvstore=store)
            trainer._init_kvstore(), trainer._init_params()
        moved = train(net, lambda net, step: of_deep(net, 2 * step + rank), trainer=trainer)["moved"]
    assert not card.read().refusals
    np.save(Path(folder, f"rank-{rank}"), moved)


if __name__ == "__main__":
    main(*sys.argv[1:])
