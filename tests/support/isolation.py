"""Runs a function in a process of its own, with memcap preloaded.

Each process is forked from a server that has imported MXNet and run nothing, which spares the import's seconds.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
import tempfile
import threading
import traceback
from unittest import mock

from autofit.internals import native

from . import memcap

ADDRESS_SPACE = 12 << 30  # a runaway experiment must not take the machine down


class Crashed(Exception):
    """The process died, or hung until its alarm."""

    def __init__(self, status):
        super().__init__("hung" if status == -signal.SIGALRM else f"exit status {status}")
        self.status = status


def _serve(pipe, function, args, kwargs, seconds, cache, address_space):
    signal.alarm(seconds)
    gc.freeze()
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    os.environ["XDG_CACHE_HOME"] = cache
    try:
        pipe.send((True, function(*args, **kwargs)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    atexit._run_exitfuncs()
    # MXNet's last wait returns before the engine has freed the last operator's graph, which needs statics that exit
    # destroys. A script's own exit is slow enough; here the threads are joined.
    native.restart_engine()
    sys.stdout.flush()
    ctypes.CDLL(None).exit(0)  # unlike multiprocessing's own exit, runs MXNet's destructors, where damage shows


class Server:
    """A fork server with its own environment. multiprocessing knows only one, so each stands in for that in turn."""

    _turn = threading.Lock()

    def __init__(self, environment, address_space, first_on_path=()):
        self._environment, self._address_space, self._first_on_path = environment, address_space, first_on_path
        self._server = multiprocessing.forkserver.ForkServer()
        self._server.set_forkserver_preload(["mxnet", "pytest", "scipy.sparse"])

    def _start(self, *args):
        process = multiprocessing.get_context("forkserver").Process(target=_serve, args=(*args, self._address_space))
        with self._turn, contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, self._environment))
            stack.enter_context(mock.patch.object(sys, "path", [*self._first_on_path, *sys.path]))
            connect = self._server.connect_to_new_process
            stack.enter_context(mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect))
            process.start()
        return process

    def run(self, function, args, kwargs, seconds, cache):
        with tempfile.TemporaryDirectory() as empty:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = self._start(theirs, function, args, kwargs, seconds, str(cache or empty))
            theirs.close()
            try:
                returned, value = ours.recv()
            except EOFError:
                returned, value = True, None
            process.join()
        if not returned:
            raise AssertionError(f"the isolated process raised:\n{value}")
        if process.exitcode:
            raise Crashed(process.exitcode)
        return value


@functools.lru_cache(maxsize=None)
def _server():
    return Server({"LD_PRELOAD": memcap.library()}, ADDRESS_SPACE)


def isolated(function, *args, seconds=240, cache=None, **kwargs):
    """`function(*args, **kwargs)`, in a fresh process with an empty cache folder unless one is given."""
    return _server().run(function, args, kwargs, seconds, cache)
