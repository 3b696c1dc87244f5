"""What sharing AMP's casts saves for an unrolled LSTMCell, on the simulated card: `python -m benchmarks.casts`."""

import logging

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp
from tabulate import tabulate

import autofit
from tests.support import card, nets

from .models import Unrolled

UNITS, LENGTH, ROWS = 1024, 100, 32


def peak(mode, is_fitted):
    logging.disable(logging.INFO)
    amp.init()
    with mx.gpu():
        x, y = nd.zeros((ROWS, LENGTH, UNITS)), nd.zeros(ROWS)
        nd.dot(x[0], x[0].T).wait_to_read()  # cuBLAS takes its handles
        before = card.read().held
        net = nets.ready(lambda: Unrolled(gluon.rnn.LSTMCell(UNITS), LENGTH), mode)
        trainer = autofit.Trainer(net, "sgd") if is_fitted else gluon.Trainer(net.collect_params(), "sgd")
        for _ in range(3):
            with autograd.record():
                loss = nets.cross_entropy(net(x), y)
            loss.backward()
            trainer.step(ROWS)
            nd.waitall()
    assert not is_fitted or trainer.plan.sizes == (ROWS,)
    return (card.read().peak - before) >> 20


if __name__ == "__main__":
    settings = {"mib": 16_000, "env": {"SIMGPU_VALUES_MIB": 0.01, "MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}}
    rows = [(mode, *(card.on_card(peak, mode, each, **settings) for each in (False, True))) for mode in nets.MODES]
    print(tabulate(rows, ("Peak, MiB", "Plain Gluon", "autofit"), "github"))
