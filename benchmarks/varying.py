"""Batches whose length changes at every step, under a limit that most of them exceed."""

import time
from typing import NamedTuple

import numpy as np
import psutil
from mxnet import nd
from mxnet.gluon import nn, rnn

import autofit
from tests.support import memcap
from tests.support.nets import labels, ready, stack
from tests.support.scenarios import quiet

from . import loops
from .models import Model

STEPS, ROWS, WORDS, LIMIT = 2000, 32, 2000, 32 * memcap.MIB
LENGTHS = np.random.RandomState(0).randint(10, 80, STEPS)


class Run(NamedTuple):
    seconds: float
    peak: int
    sizes: list  # the micro-batch of each step, and the bytes after it
    allocated: list
    resident: list


def train(sizes=None):
    """With the micro-batches given, by hand."""
    quiet()
    net = ready(
        lambda: stack(nn.Embedding(WORDS, 64), rnn.LSTM(64, layout="NTC"), nn.Dense(WORDS, flatten=False)), "hybrid"
    )
    model = Model(net, labels(WORDS, ROWS, 10), None)
    trainer = loops.adding(model) if sizes else autofit.Trainer(net, *loops.SGD, memory_limit=LIMIT)
    found, start = [], time.perf_counter()
    for step, length in enumerate(LENGTHS):
        x, y = (labels(WORDS, ROWS, length, seed=seed) for seed in (0, 1))
        loops.accumulate(model._replace(x=x, y=y), sizes[step]) if sizes else loops.backward(model, x, y)
        trainer.step(ROWS)
        nd.waitall()
        size = sizes[step] if sizes else trainer.profile.steps[-1].micro_batch
        found.append((size, memcap.live(), psutil.Process().memory_info().rss))
    return Run(time.perf_counter() - start, memcap.peak(), *zip(*found))
