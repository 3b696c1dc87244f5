"""The drop-in Trainer."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

from mxnet import gluon

from .errors import UsageError
from .membership import Membership, before_exchange, guarded_update, require_net
from .options import NAMES, checked
from .planning.plan import Plan
from .profile import Profile

F = TypeVar("F", bound=Callable[..., None])


class _Fitted(gluon.Trainer):
    """What autofit adds to any subclass of `gluon.Trainer`."""

    _membership: Membership
    _is_closed = False

    @property
    def plan(self) -> Plan | None:
        """The plan of the last training call; None before the first."""
        return self._last_plan if self._is_closed else self._membership.plan

    @property
    def profile(self) -> Profile:
        """Each step's plan and peak, as data (`.steps`) and as a picture (`.plot(path)`)."""
        return self._profile

    def _join(self, net: gluon.Block, options: dict[str, Any]) -> None:
        self._membership = Membership(net, self, **options)
        self._profile = self._membership.profile

    def forward_backward(self, fn: Callable[..., Any], *batch: Any, batch_axis: Any = None) -> Any:
        """Equals the lines below, which are fitted in the same way.

        with autograd.record():
            out = fn(*batch)
        (out[0] if isinstance(out, tuple) else out).backward()
        return out
        """
        if self._is_closed:
            raise UsageError("This Trainer is closed: make a new one to call forward_backward.")
        return self._membership.forward_backward(fn, batch, batch_axis)

    def _updating(self, update: Callable[..., None], batch_size: float, ignore_stale_grad: bool) -> None:
        if self._is_closed:
            return update(batch_size, ignore_stale_grad)
        return guarded_update(self, [self._membership], batch_size, lambda: update(batch_size, ignore_stale_grad))

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        self._updating(super().step, batch_size, ignore_stale_grad)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        self._updating(super().update, batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        if not self._is_closed:
            before_exchange(self)
        super().allreduce_grads()

    def close(self) -> None:
        """Releases the net. From then on both behave as in plain Gluon."""
        if not self._is_closed:
            self._last_plan, self._is_closed = self._membership.fitting.plan, True
            self._membership.close()
            del self._membership

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Parameters refer to their trainer, so a pickle or a copy of the net holds it: as a plain one."""
        plain = next(kind for kind in type(self).__mro__ if not issubclass(kind, _Fitted))
        own = ("_membership", "_profile", "_last_plan", "_is_closed", "autofit_shares")
        return object.__new__, (plain,), {name: value for name, value in vars(self).items() if name not in own}


def _joining(create: F) -> F:
    """Takes the options before Python fills in their defaults: only those that are given overrule another Trainer's."""

    @functools.wraps(create)
    def __init__(self: _Fitted, net: gluon.Block, *args: Any, **keywords: Any) -> None:
        require_net(net, 'autofit.Trainer(net, "sgd", ...), with params=... to train a subset')
        options = checked(**{name: keywords[name] for name in NAMES if name in keywords})
        create(self, net, *args, **keywords)
        self._join(net, options)

    return cast(F, __init__)


class Trainer(_Fitted):
    """`gluon.Trainer` for a batch that may not fit the device. It takes the net in place of its parameters.

        trainer = autofit.Trainer(net, "sgd", {"learning_rate": 0.1})
        with autograd.record():
            loss = loss_fn(net(x), y)
        loss.backward()
        trainer.step(len(x))

    Args:
        net: The block whose calls are fitted. The arguments up to `update_on_kvstore` are `gluon.Trainer`'s.
        params: The parameters to train; all of the net's by default.
        memory_limit: The most that training may hold on each device, in bytes or as text such as "6GiB".
        micro_batch: A fixed size, in place of the search.
        batch_axis: One axis for all inputs of the net, or one for each, with None for an input that is not split.
        batchnorm: With live BatchNorm, "auto" and "exact" keep it exact, and "per_micro_batch" splits it.
        recompute: Whether activations are recomputed in backward: "auto", True or False.
        remember: Whether measurements are kept in the user's cache folder for later runs.
        measure_peaks: Whether `profile` gets each step's measured peak. This slows training.
    """

    @_joining
    def __init__(
        self,
        net: gluon.Block,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        params: Any = None,
        memory_limit: int | float | str | None = None,
        micro_batch: int | None = None,
        batch_axis: Any = None,
        batchnorm: str = "auto",
        recompute: bool | str = "auto",
        remember: bool = True,
        measure_peaks: bool = False,
    ) -> None:
        trained = net.collect_params() if params is None else params
        super().__init__(trained, optimizer, optimizer_params, kvstore, compression_params, update_on_kvstore)


@functools.lru_cache(maxsize=None)
def _fitted(kind: Any) -> type:
    return _Fitted if kind is gluon.Trainer else type(kind.__name__, (_Fitted, kind), {})


def attach(trainer: gluon.Trainer, net: gluon.Block, **options: Any) -> Any:
    """Turns an existing trainer of any subclass, such as Horovod's, into a fitted one, and returns it.

    The options are `autofit.Trainer`'s, from `memory_limit` on.
    """
    require_net(net, "autofit.attach(trainer, net)")
    if not isinstance(trainer, gluon.Trainer) or isinstance(trainer, _Fitted):
        raise UsageError(f"attach takes a gluon.Trainer that is not fitted yet, not this {type(trainer).__name__}.")
    options = checked(**options)
    trainer.__class__ = _fitted(trainer.__class__)
    trainer._join(net, options)
    return trainer
