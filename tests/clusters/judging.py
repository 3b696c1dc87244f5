"""What two workers must have left behind."""

import collections
import pickle

from mxnet import gluon

from ..support import nets
from . import worker

LIMITS = "20MiB", "40MiB"
ONE_TOO_LOW = "40MiB", "10KiB"


def assert_like_one_process(folder):
    """Returns each worker's micro-batch."""
    net, x, y = worker.net_and_batch()
    want = worker.train(net, gluon.Trainer(net.collect_params(), *worker.SGD), x, y, worker.ROWS)
    results = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(2)]
    for weights, exchanged, _ in results:
        assert nets.error(weights, want) < 1e-5
        assert list(collections.Counter(exchanged).values()) == [worker.STEPS] * len(nets.trained(net))
    return [size for _, _, size in results]
