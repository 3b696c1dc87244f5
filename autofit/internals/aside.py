"""Running a net without leaving a trace, for an estimate or a check on demand.

MXNet gives each thread its own random generators, so work on another thread leaves the script's streams alone. It never
frees them, so there is one such thread for all.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import queue
import threading
from typing import Any, Callable, Iterator, TypeVar

import mxnet as mx
from mxnet.gluon import Block

from . import blocks, native

T = TypeVar("T")
_LARGEST_STATE = 1 << 20  # elements; an untrained parameter beyond this is a frozen weight, which forward leaves alone

# Not a ThreadPoolExecutor, which refuses work once the main thread has ended, although others may still train.
_tasks: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = queue.SimpleQueue()
_thread: threading.Thread | None = None


def _serve_one() -> None:
    task, future = _tasks.get()
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)


def _serve() -> None:
    while True:
        _serve_one()  # in a frame of its own, so that nothing of a task outlives it


def _start() -> None:
    global _tasks, _thread
    if _thread is None or not _thread.is_alive():  # as after a fork
        _tasks, _thread = queue.SimpleQueue(), threading.Thread(target=_serve, name="autofit-trials", daemon=True)
        _thread.start()


def prepare(ctx: mx.Context) -> None:
    """Gives this thread one workspace, which settles at once and leaves a trial more room than the run has."""
    before = os.environ.get("MXNET_CPU_TEMP_COPY")
    os.environ["MXNET_CPU_TEMP_COPY"] = "1"
    try:
        native.workspaces(ctx).use_one(True)  # `verify` may have used the thread first, and left it four
    finally:
        if before is None:
            del os.environ["MXNET_CPU_TEMP_COPY"]
        else:
            os.environ["MXNET_CPU_TEMP_COPY"] = before


def on_own_thread(task: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
    """`task()` on the thread. On Ctrl-C, calls `cancel` and still waits for the task to end."""
    if threading.current_thread() is _thread:
        return task()
    _start()
    futures: list[concurrent.futures.Future[T]] = [concurrent.futures.Future()]
    numpy_style = mx.util.is_np_shape(), mx.util.is_np_array()

    def in_the_same_style() -> T:
        with mx.util.np_shape(numpy_style[0]), mx.util.np_array(numpy_style[1]):
            return task()

    _tasks.put((in_the_same_style, futures[0]))
    try:
        concurrent.futures.wait(futures)
    finally:
        cancel()
        concurrent.futures.wait(futures)
    return futures.pop().result()  # an error's traceback must not hold the future, which holds the error


@contextlib.contextmanager
def leaving_no_trace(net: Block) -> Iterator[blocks.Initialisation]:
    """Afterwards deferred parameters are deferred again, and gradients and running statistics are as they were."""
    initialisation, saved = blocks.Initialisation(net), []
    for param in net.collect_params().values():
        for data, grad in (blocks.arrays_on(param, ctx) for ctx in blocks.devices_of(param)):
            array = data if grad is None else grad
            if data is not None and array is not None and (grad is not None or array.size <= _LARGEST_STATE):
                values = array.asnumpy() if array.stype == "default" else array.copy()
                saved.append(
                    (array, 0 if array.stype == "default" and not values.any() else values, data, data._fresh_grad)
                )
    try:
        with initialisation.watching(), blocks.without_initialisation_hooks(net), mx.autograd.pause():
            yield initialisation
    finally:
        with mx.autograd.pause():
            for array, values, data, was_fresh in saved:
                array[:] = values
                if data._fresh_grad != was_fresh:
                    data._fresh_grad = was_fresh
        initialisation.undo()
