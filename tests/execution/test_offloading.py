"""The host's memory and the disk are budgets too, and the file is gone after any exit."""

import collections
import os
import resource
import signal
import warnings
from unittest import mock

import mxnet as mx
import numpy as np
import psutil
import pytest

import autofit
from autofit.devices import host
from autofit.history.store import cache_folder
from tests.planning.test_layer_by_layer import IMAGES, residual
from tests.support import nets
from tests.support.card import on_card
from tests.support.isolation import Crashed, isolated


def prepared(limit="11MiB", rows=IMAGES[0], **options):
    warnings.filterwarnings("ignore", "To keep BatchNorm exact")
    net, batch = nets.ready(residual, "hybrid"), (nets.numbers(rows, *IMAGES[1:]), nets.labels(4, rows))
    return net, autofit.Trainer(net, "sgd", memory_limit=limit, **options), batch


def refusal(**options):
    net, _trainer, batch = prepared(batchnorm="exact", **options)
    with pytest.raises(autofit.DoesNotFitError) as raised:
        nets.backward(net, *batch)
    return str(raised.value)


def test_a_small_disk_is_named_before_the_step():
    usage = collections.namedtuple("usage", "free")(1 << 20)
    with mock.patch.object(host.shutil, "disk_usage", lambda _: usage):
        message = refusal()
    assert f"the disk of {cache_folder()} has room for 921.6 KiB" in message and "XDG_CACHE_HOME" in message


def test_a_folder_in_memory_is_no_place_to_offload_to(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/shm")
    assert "which is itself in memory" in refusal(remember=False)


def with_little_host_memory():
    with mx.gpu(), mock.patch.object(psutil, "virtual_memory", lambda: mock.Mock(available=1 << 20)):
        return refusal(limit="18MiB", rows=47)


def test_a_small_host_is_named_before_the_step():
    assert "the host's memory has room for 921.6 KiB" in on_card(with_little_host_memory)


def with_a_disk_that_fills():
    """A limit on the size of files makes the real call fail."""
    net, trainer, (x, y) = prepared()
    nets.backward(net, x[:2], y[:2])
    trainer.step(2)
    before, was = nets.weights(net), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, was[1]))
    with pytest.raises(autofit.OutOfMemoryError, match="Free that disk"):
        nets.backward(net, x, y)
    with pytest.raises(autofit.UsageError):
        trainer.step(len(x))
    is_intact = np.array_equal(nets.weights(net), before)
    resource.setrlimit(resource.RLIMIT_FSIZE, was)
    nets.backward(net, x, y)
    got = nets.gradient(net)
    trainer.close()
    nets.backward(net, x, y)
    return is_intact, nets.error(got, nets.gradient(net))


def test_a_disk_that_fills_leaves_the_weights_and_the_remedy_works():
    is_intact, error = isolated(with_a_disk_that_fills)
    assert is_intact and error < 1e-3


def killed_with_a_file():
    net, _trainer, batch = prepared()
    nets.backward(net, *batch)
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    assert any(os.stat(each).st_size > 1 << 20 for each in links if str(cache_folder()) in os.path.realpath(each))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_leaves_no_file(tmp_path):
    with pytest.raises(Crashed, match="-9"):
        isolated(killed_with_a_file, cache=tmp_path)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file()) < 10_000
