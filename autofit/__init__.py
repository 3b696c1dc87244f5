"""Train MXNet Gluon models with a batch that does not fit the device."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    AutofitError,
    AutofitWarning,
    BatchError,
    DoesNotFitError,
    OutOfMemoryError,
    ReplayError,
    SplitError,
    UsageError,
)
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .enabling import enable
    from .estimating import estimate
    from .standalone import recompute, verify
    from .trainer import Trainer, attach

__all__ = [
    "AutofitError",
    "AutofitWarning",
    "BatchError",
    "DoesNotFitError",
    "OutOfMemoryError",
    "ReplayError",
    "SplitError",
    "Trainer",
    "UsageError",
    "attach",
    "enable",
    "estimate",
    "recompute",
    "verify",
]

# Loaded on first use: MXNet takes seconds to import, and `autofit doctor` must run where it does not import at all.
_HOMES = {
    "Trainer": "trainer",
    "attach": "trainer",
    "enable": "enabling",
    "estimate": "estimating",
    "recompute": "standalone",
    "verify": "standalone",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autofit' has no attribute {name!r}")
    from .installation import require_mxnet

    require_mxnet()
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
