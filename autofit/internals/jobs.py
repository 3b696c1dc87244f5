"""Ending a whole `dist_sync` job when one worker fails, for which MXNet has no call.

The workers talk through spare keys on the servers. By `src/kvstore/kvstore_dist_server.h`:

- The first push to a key creates it, and returns at once. A pull of any other key aborts the server.
- Later pushes wait for a round, which counts pushes, not workers. So one worker can make a whole round by itself.
- A round's sum goes through the servers' optimizer.

Each worker creates a mailbox, and only reads it while the job is healthy, so its peers need not use autofit. A worker
that fails gives the servers an SGD that adds up mail and leaves the weights alone, and signs every mailbox. Its peers
find that when their exchange stalls, and sign too. Once all have signed, and so none can mistake it for a gradient,
the stalled exchange is completed with zeros. Only then can the workers reach the barrier that ends the servers.

If some worker never signs, the exchange stays stalled, and those that know of the failure end their own processes.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref
from typing import Any, Callable, ContextManager, Iterable, Iterator, NoReturn

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.gluon import Trainer
from mxnet.kvstore import KVStore
from mxnet.ndarray import NDArray

from ..errors import AutofitError
from . import hooks, optimizers, stores
from .patching import patched

_FIRST_KEY = 200_000  # MXNet picks a key's server by `key * 9973`, in 32 bits
_MESSAGE_BYTES = 2048
_POLL_SECONDS = 0.5
_SERVER_SECONDS = 10.0  # for what needs no peer, or only peers that are waiting already
_PEER_SECONDS = 60.0  # for the peers to come to their next exchange, or to their exit
_STOPPED = "Worker {} cannot go on, so the job ends. The weights here are those of the last whole step. Its error: {}"
_UNANSWERED = "Not every worker has answered, so this one ends by itself. End the job's other processes."


class _Mailbox:
    """A row for each worker, which signs it with a 1, the exchanges that it has begun, and whether it has failed."""

    def __init__(self, store: KVStore) -> None:
        self.exchanges = 0
        self.news = ""  # of another worker's failure
        self._store, self._rank, self._workers = weakref.proxy(store), store.rank, store.num_workers
        self._buffers: dict[int, NDArray] = {}
        # Mail that has come first has created the key, and then lacks just this push for its round.
        self._push(self._key(self._rank), np.zeros((self._workers, 3)))

    @staticmethod
    def _key(rank: int, of_message: bool = False) -> int:
        return _FIRST_KEY + 2 * rank + of_message

    def _push(self, key: int, values: np.ndarray) -> NDArray:
        array = self._buffers[key] = mx.nd.array(values, mx.cpu(), "float32")
        KVStore.push(self._store, key, array)  # past any wrapper of the script's, which expects parameters' keys
        return array

    def _add(self, key: int, values: np.ndarray) -> list[NDArray]:
        return [self._push(key, values if at == 0 else np.zeros_like(values)) for at in range(self._workers)]

    def _pull(self, key: int) -> np.ndarray:
        """A pull lands in the array last pushed. A "device" store then refuses to copy it: it has no buffer for it."""
        with contextlib.suppress(mx.MXNetError):
            KVStore.pull(self._store, key, self._buffers[key])
        return self._buffers[key].asnumpy()

    def rows(self) -> np.ndarray:
        return self._pull(self._key(self._rank))

    def sign_all(self, has_failed: bool) -> bool:
        """Whether every worker has a mailbox."""
        rows = np.zeros((self._workers, 3))
        rows[self._rank] = 1, self.exchanges, has_failed
        return _arrive([array for rank in range(self._workers) for array in self._add(self._key(rank), rows)])

    def write_message(self, text: str) -> None:
        data = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        _arrive([self._push(self._key(self._rank, of_message=True), np.frombuffer(data, np.uint8))])

    def has_news(self) -> bool:
        for rank in map(int, np.flatnonzero(self.rows()[:, 2])[:1]):
            key = self._key(rank, of_message=True)
            self._add(key, np.zeros(_MESSAGE_BYTES))  # gives the pull somewhere to land
            text = self._pull(key).astype(np.uint8).tobytes().decode(errors="ignore")
            self.news = _STOPPED.format(rank, text.rstrip())
        return bool(self.news)


_mailboxes: weakref.WeakKeyDictionary[KVStore, _Mailbox] = weakref.WeakKeyDictionary()


def _mailbox_in(store: KVStore) -> _Mailbox:
    if store not in _mailboxes:
        _mailboxes[store] = _Mailbox(store)
    return _mailboxes[store]


def _takes_part(trainer: Trainer) -> bool:
    if os.environ.get("DMLC_ROLE") != "worker" or not isinstance(trainer._kvstore_params["kvstore"], (str, KVStore)):
        return False
    kind = stores.store_of(trainer).kind
    return (
        "dist" in kind
        and "async" not in kind
        and type(trainer)._allreduce_grads is Trainer._allreduce_grads  # nothing tells what another exchanges
        and hasattr(KVStore, "broadcast")  # 1.6
        and not trainer._compression_params  # a key then has one buffer, so a worker cannot make a round by itself
        and os.environ.get("DMLC_PS_VAN_TYPE") != "p3"  # this, and the tree, know only keys that all have initialised
        and os.environ.get("MXNET_KVSTORE_USETREE", "0") == "0"
        and os.environ.get("PS_HEARTBEAT_TIMEOUT", "0") == "0"  # such a job waits for a dead worker's replacement
    )


def _arrive(pushed: list[NDArray]) -> bool:
    def wait() -> None:
        for array in pushed:
            _LIB.MXNDArrayWaitToWrite(array.handle)

    waiter = threading.Thread(target=wait, name="autofit-mail", daemon=True)
    waiter.start()
    waiter.join(_SERVER_SECONDS)
    return not waiter.is_alive()


def _give_up(news: str) -> NoReturn:
    """An orderly exit would wait for the engine, and so would any use of the weights."""
    try:
        print("autofit:", *filter(None, (news, _UNANSWERED)), file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)


@contextlib.contextmanager
def _or_giving_up(seconds: float, news: str = "") -> Iterator[None]:
    """MXNet's waits have no timeout, and cannot be interrupted."""
    timer = threading.Timer(seconds, _give_up, [news])
    timer.start()
    try:
        yield
    except Exception as error:
        _give_up(f"{news} The job could not be ended: {error}".lstrip())
    finally:
        timer.cancel()


def _complete_exchange(trainer: Trainer, store: KVStore, mailbox: _Mailbox) -> bool:
    """Waits for all workers to sign, and says whether they have."""
    deadline = time.monotonic() + _PEER_SECONDS
    while not (rows := mailbox.rows())[:, 0].all():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS / 5)
    for key, param in enumerate(trainer._params if mailbox.exchanges < rows[:, 1].max() else ()):
        if param.grad_req != "null":
            zeros = mx.nd.zeros(param.shape, mx.cpu(), param.dtype, stype=param._grad_stype)
            # As Gluon does it: a round that has a pull in it answers no bare push.
            (store.pushpull if zeros.stype == "default" else store.push)(key, zeros)
            _LIB.MXNDArrayWaitToWrite(zeros.handle)
    hooks.drain()
    return True


def _stop_if_told(trainer: Trainer, mailbox: _Mailbox) -> None:
    if not mailbox.news and mailbox.has_news():
        with _or_giving_up(_PEER_SECONDS + 2 * _SERVER_SECONDS, mailbox.news):
            if not (mailbox.sign_all(has_failed=False) and _complete_exchange(trainer, trainer._kvstore, mailbox)):
                _give_up(mailbox.news)


def _raise_if_stopped(mailbox: _Mailbox) -> None:
    if mailbox.news:
        raise AutofitError(mailbox.news)


@contextlib.contextmanager
def listening_to_peers(
    before_write: Callable[[Iterable[int]], None], untraced: Callable[[], ContextManager[None]]
) -> Iterator[None]:
    """Inside, a trainer's exchange is waited for, and raises if another worker has failed."""

    def set_up(original: Callable[[Trainer], None], trainer: Trainer) -> None:
        """Reads the mailbox between a broadcast's barrier and its pull: a failed rank 0 may have had no weights."""
        store, initialise, pulls = trainer._kvstore, trainer._kvstore.init, []

        def init(key: int, value: NDArray) -> None:
            initialise(key, value)
            with untraced():
                _mailbox_in(store)  # past a barrier, or it might reach the servers before rank 0's compression does

        def broadcast(key: int, value: NDArray, out: Any) -> None:
            init(key, value)
            pulls.append((key, out))

        with patched(store, "init", lambda _: init), patched(store, "broadcast", lambda _: broadcast):
            original(trainer)
        if (mailbox := _mailboxes.get(store)) is not None:
            with untraced():
                _stop_if_told(trainer, mailbox)
            _raise_if_stopped(mailbox)
        for key, out in pulls:
            store.pull(key, out)

    def exchange(original: Callable[[Trainer], None], trainer: Trainer) -> None:
        with untraced():
            mailbox, is_done = _mailbox_in(trainer._kvstore), threading.Event()

        def listen() -> None:
            with untraced():
                while not is_done.wait(_POLL_SECONDS):
                    _stop_if_told(trainer, mailbox)

        _raise_if_stopped(mailbox)
        # Saving what is about to be overwritten may wait for the engine, which must not happen before we listen.
        dense = [param for param in trainer._params if param.grad_req != "null" and param._stype == "default"]
        written = [param.list_data() if trainer._update_on_kvstore else param.list_grad() for param in dense]
        before_write([array.handle.value for arrays in written for array in arrays])
        original(trainer)
        mailbox.exchanges += 1
        listener = threading.Thread(target=listen, name="autofit-mail", daemon=True)
        listener.start()  # no sooner: a store serves one thread at a time
        try:
            hooks.wait_for_all()
        finally:
            is_done.set()
            listener.join()
        _raise_if_stopped(mailbox)

    def through(method: Callable[..., None]) -> Callable[[Any], Any]:
        return lambda original: lambda trainer: method(original, trainer) if _takes_part(trainer) else original(trainer)

    with patched(Trainer, "_init_params", through(set_up)), patched(Trainer, "_allreduce_grads", through(exchange)):
        yield


def _join_set_up(trainer: Trainer, store: KVStore, keys: list[int]) -> None:
    """Peers wait at a barrier for each parameter. Those without autofit pull it at once."""
    for key in keys:
        data = trainer._params[key]._data
        store._barrier() if data is None else store.init(key, data[0])


def _call_off(trainer: Trainer, message: str) -> None:
    with _or_giving_up(_PEER_SECONDS + _SERVER_SECONDS):
        hooks.drain()
        given = trainer._kvstore or trainer._kvstore_params["kvstore"]
        store = mx.kv.create(given) if isinstance(given, str) else given
        keys = [trainer._param2idx[param.name] for param in trainer._params_to_init]
        _join_set_up(trainer, store, keys[:1])  # from here on, no peer replaces the servers' optimizer
        adding = mx.optimizer.SGD(learning_rate=1, rescale_grad=-1)
        adding.set_lr_mult(dict.fromkeys(range(len(trainer._params)), 0))
        store.set_optimizer(adding)
        mailbox = _mailbox_in(store)
        mailbox.write_message(message)
        all_listen = mailbox.sign_all(has_failed=True)
        _join_set_up(trainer, store, keys[1:])
        if not all_listen:
            _give_up("")
    with _or_giving_up(_PEER_SECONDS + _SERVER_SECONDS):
        have_signed = _complete_exchange(trainer, store, mailbox)
    # Peers that have not signed may have made their last step, and be waiting at the exit.
    _close(store, _PEER_SECONDS if have_signed else _SERVER_SECONDS)


def _close(store: KVStore, seconds: float) -> None:
    """Now, since no thread could end the wait for the other workers once Python has begun to shut down."""
    handle, store.handle = store.handle, ctypes.c_void_p()
    with _or_giving_up(seconds):
        check_call(_LIB.MXKVStoreFree(handle))


def leave(error: BaseException | None) -> None:
    """At exit, with the error that nothing has caught."""
    for store, mailbox in _mailboxes.items():
        if mailbox.news:
            return _close(store, _PEER_SECONDS)
    if not isinstance(error, Exception):
        return None
    if trainer := max(
        filter(_takes_part, optimizers.existing_trainers()), key=lambda each: each._kv_initialized, default=None
    ):
        return _call_off(trainer, f"{type(error).__name__}: {error}")
    return stores.leave_without_waiting() if isinstance(error, AutofitError) else None
