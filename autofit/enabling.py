"""Fitting a whole program, whose trainers name only parameters, or which has no trainer at all.

A trainer's nets are the outermost blocks that the script calls while recording, and that hold any of its parameters.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from typing import Any, Callable, Iterable, Mapping

from mxnet.gluon import Block, Trainer

from . import session
from .history import notes
from .internals import hooks, optimizers
from .internals.interrupts import held
from .internals.patching import patched
from .internals.updates import surrounding_updates
from .membership import Membership, before_exchange, guarded_update
from .options import checked
from .stepping.reporting import logger

_MOST_NETS_NAMED = 8
_KEEPS_ITS_OPTIONS = "the script fits a Trainer by itself. That one keeps its own options, not the flags."
_MODULE_API = (
    "the script uses the Module API, which is not fitted, and the budget does not hold for it. Load its symbol into a "
    "gluon.SymbolBlock to have it fitted."
)


class _Shares:
    """A trainer's memberships. The trainer holds them, so that they go when it does."""

    def __init__(self) -> None:
        self.calls_at_last_step: dict[Membership, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the net, and a pickle, are free of autofit."""
        return bool, ()

    def active(self) -> list[Membership]:
        """Those whose net was called since the last step. If none was, one stands for all, and warns."""
        before = self.calls_at_last_step
        self.calls_at_last_step = {each: each.fitting.training_calls for each in before}
        return [each for each in before if each.fitting.training_calls != before[each]] or list(before)[:1]


def _is_fitted_by_the_script(trainer: Trainer) -> bool:
    return hasattr(trainer, "forward_backward") and not getattr(trainer, "_is_closed", False)


def _when_ready(exchange: Callable[[Trainer], None]) -> Callable[[Trainer], None]:
    def allreduce_grads(trainer: Trainer) -> None:
        before_exchange(trainer)
        exchange(trainer)

    return allreduce_grads


class NetFinder:
    """Makes each plain trainer a member of its nets' fittings. The session has one, for all calls of `enable`."""

    def __init__(self, owner: session.Session, say: Callable[[str], None] | None) -> None:
        self._session, self._say = owner, say
        self.requests: dict[Enabled, Mapping[str, Any]] = {}
        self._options: Mapping[str, Any] = {}
        self._trainers: weakref.WeakSet[Trainer] = weakref.WeakSet()
        self._bystanders: weakref.WeakSet[Block] = weakref.WeakSet()
        self._named: weakref.WeakSet[Block] = weakref.WeakSet()
        self._nets_named = 0
        self._said: set[str] = set()
        self._has_updated = False
        self._patches = contextlib.ExitStack()
        for patch in (
            hooks.noting_trainers(self._note),
            hooks.noting_modules(self._note_module),
            surrounding_updates(self._updating),
            patched(Trainer, "allreduce_grads", _when_ready),
            patched(owner.coverage, "find", lambda _: self._find),
        ):
            self._patches.enter_context(patch)
        gc.collect()  # a trainer that the script has dropped must not join
        for trainer in optimizers.existing_trainers():
            self._note(trainer)

    def apply_requests(self) -> None:
        """Where they disagree on an option, the latest decides. With none left, all is released."""
        memberships = [each for trainer in self._trainers for each in trainer.autofit_shares.calls_at_last_step]
        if self.requests:
            self._options = {name: value for options in self.requests.values() for name, value in options.items()}
            self._session.set_defaults(self._options)
            for membership in memberships:
                membership.set_options(self._options)
            return
        self._patches.close()
        for trainer in self._trainers:
            del trainer.autofit_shares
        for membership in memberships:
            membership.close()
        self._session.finder = None
        self._session.set_defaults(None)
        self._session.close_if_idle()

    def _warn(self, message: str) -> None:
        if self._say is None:
            self._session.runtime.reporter.warn(message, f"autofit.enable: {message}")
        elif message not in self._said:
            self._said.add(message)
            self._say(message)

    def _note_module(self) -> None:
        notes.note("module")
        self._warn(_MODULE_API)

    def _note(self, trainer: Trainer) -> None:
        notes.note("trainer")
        with held(self._session.dispatcher.lock):
            trainer.autofit_shares = _Shares()
            self._trainers.add(trainer)
            self._bystanders.clear()
            for fitting in self._session.fittings():
                self._join(fitting.net, [trainer])

    def _join(self, net: Block, trainers: Iterable[Trainer]) -> bool:
        """Whether any of them trains the net."""
        params = set(net.collect_params().values())
        plain = (each for each in trainers if not _is_fitted_by_the_script(each))
        owners = [each for each in plain if not params.isdisjoint(optimizers.trained_params(each))]
        for trainer in owners:
            shares = trainer.autofit_shares.calls_at_last_step
            if not any(each.fitting.net is net for each in shares):
                membership = Membership(net, trainer, **self._options)
                shares[membership] = membership.fitting.training_calls
        if owners and net not in self._named:
            self._name(net)
        return bool(owners)

    def _name(self, net: Block) -> None:
        self._named.add(net)
        self._nets_named += 1
        if self._nets_named <= _MOST_NETS_NAMED:
            message = f"fitting {type(net).__name__} ({net.name or 'unnamed'})"
            logger.info("autofit: %s", message) if self._say is None else self._say(message)

    def _find(self, block: Block) -> None:
        if block in self._bystanders:
            return
        with held(self._session.dispatcher.lock):
            if not self._is_a_part(block) and not self._join(block, self._trainers):
                self._bystanders.add(block)

    def _is_a_part(self, block: Block) -> bool:
        """A net may call its children on threads of its own, where they look like outermost blocks."""
        return threading.current_thread() is not threading.main_thread() and any(
            block is not fitting.net and block in fitting.blocks for fitting in self._session.fittings()
        )

    def _updating(self, trainer: Trainer, batch_size: float, update: Callable[[], None]) -> None:
        if _is_fitted_by_the_script(trainer):
            if self._options and self._say is not None:
                self._warn(_KEEPS_ITS_OPTIONS)
            update()
        elif trainer not in self._trainers:  # a copy, which is made without `__init__`
            self._note(trainer)
            update()
        else:  # with no membership, it has parameters that the script uses without their block
            guarded_update(trainer, trainer.autofit_shares.active(), batch_size, update)
        if not self._has_updated:
            self._has_updated = True
            notes.note("update")


class Enabled:
    """What `autofit.enable` returns. Fitting stays on until `close()`, or the end of a `with` block."""

    def __init__(self, options: Mapping[str, Any], say: Callable[[str], None] | None = None) -> None:
        """`say` takes the messages, in place of the logger and of warnings."""
        current = session.current()
        with held(current.dispatcher.lock):
            self._session = current
            self._finder = current.finder = current.finder or NetFinder(current, say)
            self._finder.requests[self] = options
            self._finder.apply_requests()

    def close(self) -> None:
        """Withdraws this call's options. After the last, all that it had fitted behaves as in plain Gluon."""
        with held(self._session.dispatcher.lock):
            if self._finder.requests.pop(self, None) is not None:
                self._finder.apply_requests()

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def enable(**keywords: Any) -> Enabled:
    """Fits every block of the process, as `autofit run` does: for notebooks, and for programs with no Trainer.

        with autofit.enable(memory_limit="6GiB"):
            labels = net(x).argmax(axis=1).asnumpy()

    A plain `gluon.Trainer` may be made before or after. The keywords are `autofit.Trainer`'s, from `memory_limit` on;
    where several calls disagree on one, the latest decides. Returns a context manager that has `close()`.
    """
    return Enabled(checked(**keywords))
