"""Stepping in at the updates of trainers whose class stays as it is."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from mxnet.gluon import Trainer

from .patching import patched


@contextlib.contextmanager
def surrounding_updates(around: Callable[[Trainer, float, Callable[[], None]], None]) -> Iterator[None]:
    """Each `step` and `update` becomes `around(trainer, batch_size, original)`."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def update(trainer: Trainer, batch_size: float, *args: Any, **kwargs: Any) -> None:
            around(trainer, batch_size, functools.partial(original, trainer, batch_size, *args, **kwargs))

        return update

    with patched(Trainer, "step", wrap), patched(Trainer, "update", wrap):
        yield
