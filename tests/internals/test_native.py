"""The calls into MXNet's C++: what they do on the known wheels, and that they do nothing on another build."""

import ctypes
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.base import _LIB
from mxnet.gluon import nn

from autofit.devices import device_of
from autofit.internals import layouts, native, storage
from autofit.internals.errors import reports_no_memory
from autofit.sizes import MIB
from tests.support.card import on_card, others_hold, read
from tests.support.isolation import isolated

GPU = mx.gpu(0)
POOLS = ("Naive", "Round", "Unpooled")


def ids(*arrays):
    return {native.storage_id(each.handle.value) for each in arrays}


def test_storage_ids_tell_aliases_from_copies():
    base = nd.ones((4, 6))
    assert len(ids(base, base[1:3], base[2], base.reshape(-1), base.detach(), base.as_np_ndarray())) == 1
    assert len(ids(base, base.copy(), base + 0, base[:, 1:3], nd.ones((4, 6)))) == 5


def test_a_graph_node_has_its_output_and_its_holders():
    x = nd.ones((2, 2))
    assert native.graph_node(x) == (0, 0, 0)
    x.attach_grad()
    with autograd.record():
        first, second = map(native.graph_node, _outputs := nd.split(x, 2))
    assert first.address and (first, second) == ((first.address, 0, 2), (first.address, 1, 2))


def bulk_size():
    return ctypes.c_int.from_address(layouts.singleton("Imperative") + 24).value


def test_the_bulk_size_comes_back_after_the_last_user_and_after_an_error():
    first, second = native.unbulked_backward(), native.unbulked_backward()
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert bulk_size() == 0
        other_thread.submit(second.__exit__, None, None, None).result()
    assert bulk_size() == 15
    with pytest.raises(KeyError), native.unbulked_backward():
        raise KeyError
    assert bulk_size() == 15


def draw_after(is_probing):
    def probe():
        with autograd.record(), mock.patch("mxnet.ndarray.register._imperative_invoke", side_effect=AssertionError):
            assert layouts.missing() == [] and native.workspaces(mx.cpu()).copies == 4
            assert autograd.is_recording() and autograd.is_training()

    mx.random.seed(1)
    if is_probing == "here":
        probe()
    elif is_probing:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(probe).result()
    return nd.random.uniform(shape=3).asnumpy().tolist()


@pytest.mark.parametrize("run", [isolated, on_card])
def test_probes_pass_while_recording_on_any_thread_past_patches_and_draw_nothing(run):
    assert run(draw_after, "here") == run(draw_after, "on a thread") == run(draw_after, False)


def use_everything():
    x = nd.ones(8)
    x.attach_grad()
    native.workspaces(mx.cpu()).nbytes()
    native.share_one_workspace(True)
    with autograd.record():
        y = x.sum()
    with native.unbulked_backward():
        y.backward()
    nd.waitall()
    native.release_workspaces()
    native.forget_workspaces()
    native.restart_engine()
    storage.empty_pool(mx.cpu())
    assert not storage.pools_are_locked() and x.grad.sum().asscalar() == 8
    assert len(ids(x, y)) == (2 if layouts.knows_storage_ids() else 1)
    assert bool(native.graph_node(x).address) == native.knows_graph_nodes()
    return {name for name, probe in vars(layouts).items() if name.startswith("knows_") and not probe()}


def on_a_build_with(name, value):
    with mock.patch.object(layouts, name, value):
        return use_everything()


@pytest.mark.parametrize(
    ("name", "value", "unknown"),
    [
        *(("GRAPH_ENTRY_OFFSET", offset, "graph_nodes") for offset in (0, 80, 96)),
        *(("CPU_SPACE_OFFSET", offset, "workspaces") for offset in (8, 64, 80)),
        *(("BULK_SIZE_OFFSET", offset, "bulk_size") for offset in (16, 32)),
        ("_CPU_MANAGER_OFFSET", 448, "pool_lock"),
        *(("_OPERATOR_INDEX_OFFSET", offset, "registry") for offset in (40, 160)),
        ("ENGINE_STOP", 0, "engine"),
        ("ENGINE_START", 3, "engine"),
        ("MANAGER_REQUEST", 1, "workspaces"),
        ("STORAGE_DIRECT_FREE", 2, "workspaces"),
    ],
)
def test_a_layout_that_differs_costs_its_own_cure_and_no_crash(name, value, unknown):
    dependent = {"knows_chunks"} if unknown in ("engine", "graph_nodes") else set()
    assert isolated(on_a_build_with, name, value) == {f"knows_{unknown}", *dependent}


def on_a_foreign_build(difference):
    differences = {
        "hidden symbols": mock.patch.object(layouts, "singleton", side_effect=AttributeError),
        "processor": mock.patch.object(platform, "machine", lambda: "aarch64"),
        "version": mock.patch.object(mx, "__version__", "2.0.0"),
        "nothing readable": mock.patch.object(layouts, "peek", side_effect=OSError),
    }
    with differences[difference]:
        return use_everything()


@pytest.mark.parametrize("difference", ["hidden symbols", "processor", "version", "nothing readable"])
def test_a_foreign_build_is_never_written_to(difference):
    unknown = {"knows_workspaces", "knows_engine", "knows_pool_lock", "knows_bulk_size", "knows_chunks"}
    if difference != "nothing readable":
        unknown |= {"knows_thread_resources"}
    if difference != "hidden symbols":
        unknown |= {"knows_registry", "knows_storage_counts"}
    if difference == "nothing readable":
        unknown |= {"knows_storage_ids", "knows_graph_nodes", "knows_foreign_memory"}
    assert isolated(on_a_foreign_build, difference) == unknown


def test_peeking_at_a_wild_address_is_an_error():
    with pytest.raises(OSError):
        layouts.peek(8)


def repair():
    _LIB.MXNDArrayWaitAll()  # drops the pending error
    native.forget_workspaces()
    native.restart_engine()


def gradient(net):
    with autograd.record():
        loss = net(nd.arange(4 * 3 * 8 * 8, ctx=GPU).reshape(4, 3, 8, 8) / 100).sum()
    loss.backward()
    return net[0].weight.grad().asnumpy()


def fail_and_repair(where):
    net, gpu = nn.Sequential(), device_of(GPU)
    net.add(nn.Conv2D(8, 3), nn.Activation("relu"), nn.Dense(2))
    net.initialize(ctx=GPU)
    wanted, large = gradient(net), nd.ones(16 * MIB, GPU)
    nd.waitall()
    room = gpu.room()
    failures = {
        "output": lambda: nd.ones(64 * MIB, GPU),
        "workspace": lambda: nd.topk(large, k=1),
        "caller": lambda: nd.empty(64 * MIB, GPU),
    }
    forgotten = 0
    for _ in range(3):
        assert nd.sort(large[: MIB // 2]).sum().asscalar() == MIB // 2  # a workspace for the failure to leave dangling
        forgotten += 0 if where == "workspace" else 2 * native.workspaces(GPU).nbytes()  # a pool may round it up
        others_hold(read().free - 32 * MIB)
        refusals = read().refusals
        with pytest.raises(mx.MXNetError) as caught:
            _kept = failures[where]()  # an array that is dropped with its error is never freed
            nd.waitall()
        assert reports_no_memory(str(caught.value)) and read().refusals > refusals
        repair()
        for _ in range(4):  # each worker has a last error of its own
            np.testing.assert_array_equal(gradient(net), wanted)
        others_hold(0)
    nd.waitall()
    native.release_workspaces()  # freeing a dangling one would be an error
    assert gpu.room() >= room - forgotten - 4 * MIB


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("where", ["output", "workspace", "caller"])
def test_a_card_is_usable_after_a_failed_allocation_and_its_repair(kind, where):
    on_card(fail_and_repair, where, mib=512, env={"MXNET_GPU_MEM_POOL_TYPE": kind})


def fill_the_card_after_a_restart():
    gpu = device_of(GPU)
    result = nd.zeros(1, GPU)
    gpu.room()
    time.sleep(0.02)
    room = gpu.room()
    native.restart_engine()
    assert gpu.room() == room
    _ballast = nd.empty(read().free, GPU, "uint8")
    nd.ones(1, GPU, out=result)
    nd.waitall()


def test_the_new_threads_take_their_handles_before_an_array_can():
    on_card(fill_the_card_after_a_restart)


def release_on_the_card():
    spaces, gpu = native.workspaces(GPU), device_of(GPU)
    x = nd.ones(MIB, GPU)
    nd.sort(x, out=x)
    nd.waitall()
    size, room = spaces.nbytes(), gpu.room()
    native.release_workspaces()
    assert size >= 4 * MIB and spaces.nbytes() == 0 and gpu.room() >= room + size
    assert nd.sort(x).sum().asscalar() == MIB


def test_a_cards_workspace_goes_back_to_the_driver():
    on_card(release_on_the_card)


def empty_while_others_work():
    def work(first):
        return all(nd.ones(size * 1024, GPU).sum().asscalar() == size * 1024 for size in range(first, 600, 2))

    nd.zeros(1, GPU).wait_to_read()
    emptyings = 0
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(work, first) for first in (1, 2)]
        while not all(job.done() for job in jobs):
            storage.empty_pool(GPU)
            emptyings += 1
            time.sleep(0)
    assert all(job.result() for job in jobs) and emptyings > 100


@pytest.mark.parametrize("kind", POOLS)
def test_the_pool_can_be_emptied_while_other_threads_allocate_and_free(kind):
    on_card(empty_while_others_work, env={"MXNET_GPU_MEM_POOL_TYPE": kind})


def allocate_under_the_lock():
    nd.zeros(1, GPU).wait_to_read()
    storage._lock(storage._mutex())
    thread = threading.Thread(target=nd.empty, args=(MIB, GPU))
    thread.start()
    thread.join(0.3)
    has_waited = thread.is_alive()
    storage._unlock(storage._mutex())
    thread.join()
    return has_waited


def test_the_lock_is_the_one_that_the_pool_takes():
    assert on_card(allocate_under_the_lock)


def test_the_pool_is_emptied_under_its_lock(monkeypatch):
    """The CPU build has the same lock."""
    nd.zeros(1).wait_to_read()
    empty, locked = storage._empty_cache, [storage.pools_are_locked()]
    monkeypatch.setattr(storage, "_empty_cache", lambda *ctx: locked.append(storage.pools_are_locked()) or empty(*ctx))
    storage.empty_pool(mx.cpu())
    assert [*locked, storage.pools_are_locked()] == [False, True, False]


def test_an_error_in_emptying_the_pool_leaves_it_unlocked():
    with pytest.raises(mx.MXNetError, match="not allocated"):
        storage.empty_pool(mx.gpu(15))
    assert not storage.pools_are_locked()
