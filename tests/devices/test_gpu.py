"""`Gpu` under MXNet's real pools, on the simulated card. Each test's body runs in a process of its own."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import mxnet as mx
import pynvml
import pytest
from mxnet import nd

from autofit.devices import device_of, nvidia
from autofit.internals import pools, storage
from autofit.sizes import GIB, MIB
from tests.support.card import on_card, others_hold, read

POOLS = ("Naive", "Round", "Unpooled")
GPU = mx.gpu(0)
HANDLES = 24 * MIB  # cuBLAS's and cuDNN's, for the two workers
SLAB = 2 * MIB


def on_pool(kind, function, *args, mib=1000, **env):
    return on_card(function, *args, mib=mib, env={"MXNET_GPU_MEM_POOL_TYPE": kind, "SIMGPU_CONTEXT_MIB": 0, **env})


def settle():
    """The engine frees an array just after its last wait has returned."""
    nd.waitall()
    time.sleep(0.02)


def started():
    gpu = device_of(GPU)
    gpu.room()
    settle()
    return gpu, gpu.room()


def block(nbytes, ctx=GPU):
    return nd.empty(nbytes, ctx, "uint8")


def linger():
    """Stays in the present state until a meter's poller has taken it in, as a long kernel would."""
    looks, is_locked = threading.Semaphore(0), storage.pools_are_locked
    with mock.patch.object(storage, "pools_are_locked", lambda: looks.release() or is_locked()):
        assert all(looks.acquire(timeout=30) for _ in range(4)), "nothing is polling the card"


def room_lost():
    gpu, before = started()
    others_hold(100 * MIB)
    _live = block(64 * MIB)
    block(256 * MIB)
    settle()
    return before - gpu.room(), read().free - gpu.room(), gpu.reserve


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("reserve", [5, 20])
def test_room_leaves_out_live_arrays_others_and_the_reserve_but_not_idle_blocks(kind, reserve):
    found = on_pool(kind, room_lost, MXNET_GPU_MEM_POOL_RESERVE=reserve)
    assert found == (164 * MIB, 10 * reserve * MIB, 10 * reserve * MIB)


def test_the_cpu_has_no_reserve():
    assert device_of(mx.cpu()).reserve == 0


def first_room():
    return device_of(GPU).room()


def test_room_before_any_allocation_counts_the_context_and_the_handles():
    assert 0 <= 650 * MIB - HANDLES - on_card(first_room, mib=1000) <= SLAB


def room_on_a_full_card():
    gpu, _ = started()
    others_hold(read().free - MIB)
    with gpu.meter():
        return gpu.room(), read().refusals


def test_a_full_card_has_no_room_and_metering_it_allocates_nothing_in_vain():
    assert on_card(room_on_a_full_card) == (0, 0)


def room_when_nvml_says(free):
    gpu, room = started()
    with mock.patch.object(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: nvidia.Memory(free, 8 * GIB)):
        return gpu.room(), room


def test_room_takes_the_lesser_reading():
    assert on_pool("Naive", room_when_nvml_says, 400 * MIB)[0] == 350 * MIB
    found, by_cuda = on_pool("Naive", room_when_nvml_says, 4000 * MIB)
    assert found == by_cuda


def rooms_of_two_cards():
    gpus = [device_of(mx.gpu(each)) for each in range(2)]
    for gpu in gpus:
        gpu.room()
    settle()
    before = [gpu.room() for gpu in gpus]
    _live = block(64 * MIB, mx.gpu(1))
    others_hold(32 * MIB, card=0)
    return [room - gpu.room() for room, gpu in zip(before, gpus)]


def test_each_card_has_its_own_room():
    assert on_card(rooms_of_two_cards, cards=2) == [32 * MIB, 64 * MIB]


def allocate_the_room():
    gpu, _ = started()
    others_hold(500 * MIB)
    room = gpu.room()
    _live = block(room)
    assert read().refusals == 0
    with pytest.raises(mx.MXNetError, match="out of memory"):
        block(100 * MIB)


@pytest.mark.parametrize("kind", POOLS)
def test_the_room_can_be_allocated_and_the_card_cannot(kind):
    on_pool(kind, allocate_the_room)


def allocate_the_reserve():
    gpu, room = started()
    _live = block(room + gpu.reserve)
    return read().free


def test_plain_arrays_can_take_the_reserve():
    assert on_pool("Naive", allocate_the_reserve) == 0


def three_blocks_then_one():
    gpu, _ = started()
    block(5 * MIB)  # an idle block must not hide an allocation
    settle()
    with gpu.meter() as meter:
        blocks = [block(5 * MIB) for _ in range(3)]
        linger()
        del blocks[:2]
        settle()
        figures = meter.now(), meter.peak()
        meter.reset_peak()
        return (*figures, meter.peak())


@pytest.mark.parametrize(("kind", "size"), [("Naive", 6 * MIB), ("Round", 8 * MIB), ("Unpooled", 6 * MIB)])
@pytest.mark.parametrize("container", [0, 1])
def test_meter_sees_rounding_and_keeps_its_peak_when_the_pool_is_emptied(kind, size, container):
    assert on_pool(kind, three_blocks_then_one, SIMGPU_CONTAINER=container) == (size, 3 * size, size)


def make_the_pool_let_go():
    with started()[0].meter() as meter:
        large = block(900 * MIB)
        linger()
        del large
        settle()
        _live = block(100 * MIB)
        assert read().held < 200 * MIB
        return meter.peak()


def test_meter_keeps_its_peak_when_the_pool_lets_go():
    assert on_pool("Naive", make_the_pool_let_go) == 900 * MIB


def autotune(nbytes):
    """The simulated search takes no memory, so its buffer is taken here: from the driver, under the pool's lock."""
    driver, buffer = ctypes.CDLL("libsimgpu.so"), ctypes.c_void_p()
    with started()[0].meter() as meter:
        storage._lock(storage._mutex())
        assert driver.cudaMalloc(ctypes.byref(buffer), ctypes.c_size_t(nbytes)) == 0
        linger()
        driver.cudaFree(buffer)
        linger()
        storage._unlock(storage._mutex())
        _live = block(16 * MIB)
        return meter.peak()


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("buffer", [GIB, 7 * GIB])
def test_meter_ignores_the_buffer_of_autotuning(kind, buffer):
    assert on_pool(kind, autotune, buffer, mib=8192) == 16 * MIB


def refuse(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def peak_beside_a_neighbour(refused=(), is_mistaken=False):
    for name in refused:
        setattr(pynvml, name, refuse)
    if is_mistaken:
        host_process = SimpleNamespace(pid=os.getpid(), usedGpuMemory=GIB)
        pynvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: [host_process]
    with started()[0].meter() as meter:
        _live = block(10 * MIB)
        others_hold(20 * MIB)
        return meter.peak()


@pytest.mark.parametrize(
    ("setting", "peak"),
    [
        ({}, 10),
        ({"env": {"SIMGPU_CONTAINER": 1}}, 30),
        ({"is_mistaken": True}, 30),  # a container's process id that is another process's on the host
        ({"refused": ["nvmlInit"]}, 30),
        ({"refused": ["nvmlDeviceGetHandleByPciBusId"]}, 30),
        ({"refused": ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses"]}, 30),
    ],
)
def test_meter_leaves_out_other_processes_where_nvml_tells_them_apart(setting, peak):
    assert on_card(peak_beside_a_neighbour, **setting) == peak * MIB


def work_in_an_open_slab():
    gpu, _ = started()
    _first = block(4096)
    with gpu.meter() as meter:
        _second = block(MIB)
        return meter.now(), meter.peak()


def test_work_inside_an_open_slab_does_not_read_as_free():
    now, peak = on_card(work_in_an_open_slab)
    assert now == 0 and peak >= MIB


def train(gpu, steps):
    for _ in range(steps):
        assert gpu.grants(800 * MIB)
        block(800 * MIB)
        settle()


def allocations_in_steady_training():
    gpu, _ = started()
    train(gpu, 2)
    before = read().allocations
    train(gpu, 8)
    return read().allocations - before


@pytest.mark.parametrize("kind", ["Naive", "Round"])
def test_grants_counts_idle_blocks_and_leaves_the_pool_alone_in_steady_training(kind):
    assert on_pool(kind, allocations_in_steady_training) == 0


def lend_to_a_neighbour():
    gpu, room = started()
    train(gpu, 3)
    others_hold(room - 770 * MIB)
    answers = gpu.grants(800 * MIB), gpu.grants(770 * MIB)
    others_hold(0)
    return (*answers, gpu.grants(800 * MIB))


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("container", [0, 1])
def test_grants_refuses_what_a_neighbour_has_taken_until_it_is_back(kind, container):
    assert on_pool(kind, lend_to_a_neighbour, SIMGPU_CONTAINER=container) == (False, True, True)


def model():
    return device_of(GPU).model


def test_model_names_the_card_and_changes_with_the_pool():
    models = {on_pool(kind, model) for kind in POOLS}
    assert len(models) == 3 and all("Simulated GPU" in each for each in models)


def find_cards():
    pynvml.nvmlDeviceGetHandleByIndex = refuse
    others_hold(GIB, card=1)
    return [nvidia.card_of(each).memory().free for each in range(2)], nvidia.card_of(2), nvidia.cards()


def test_cards_are_found_by_address():
    assert on_card(find_cards, cards=2) == ([2 * GIB, GIB], None, {})


def test_the_real_driver_is_asked_without_mxnet():
    code = "import sys; from autofit.devices import nvidia; nvidia.card_of(0); sys.exit('mxnet' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def books_of_the_pool():
    started()
    pool = pools.pool_of(GPU)
    if pool is None:
        return None
    held, idle, _live = pool.held(), pool.idle(), block(64 * MIB)
    [block(size) for size in (4096, 4096, 8 * MIB, 48 * MIB)]
    settle()
    return pool.held() - held, pool.idle() - idle


@pytest.mark.parametrize("kind", POOLS)
def test_the_pools_books_tell_idle_blocks_from_living_arrays(kind):
    idle = 56 * MIB + 8192
    assert on_pool(kind, books_of_the_pool) == (None if kind == "Unpooled" else (64 * MIB + idle, idle))


def allocations_while_the_pool_drifts():
    gpu, _ = started()
    train(gpu, 1)
    before = read().allocations
    for size in (16, 32, 48):  # as races between the engine's threads add blocks
        block(size * MIB)
        settle()
        gpu.rough_room()
        train(gpu, 1)
    return read().allocations - before


@pytest.mark.parametrize("kind", ["Naive", "Round"])
def test_a_pool_that_grows_a_little_is_still_left_alone(kind):
    assert on_pool(kind, allocations_while_the_pool_drifts) == 3


def on_an_unknown_build(function):
    with mock.patch.object(pools, "pool_of", lambda ctx: None):
        return function()


def test_a_pool_whose_books_cannot_be_read_is_judged_by_the_free_memory():
    assert on_pool("Naive", on_an_unknown_build, allocations_in_steady_training) == 0
    assert on_pool("Naive", on_an_unknown_build, lend_to_a_neighbour) == (False, True, True)


def growth_of_a_pool(room):
    gpu, _ = started()
    _live, before = block(64 * MIB), read().held
    gpu.confine(100 * MIB, 80 * MIB)
    gpu.confine(room, 80 * MIB)
    for size in (16, 32, 48, 64, 80):
        block(size * MIB)
        settle()
    return read().peak - before


@pytest.mark.parametrize("kind", ["Naive", "Round"])
def test_a_confined_pool_returns_its_idle_blocks_until_it_is_let_go(kind):
    assert 80 * MIB <= on_pool(kind, growth_of_a_pool, 100 * MIB) <= 100 * MIB
    assert on_pool(kind, growth_of_a_pool, None) == 240 * MIB
