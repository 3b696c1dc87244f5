"""Runs in the script's process before the script does.

Neither MXNet nor numpy is imported here: scripts set environment variables that those read on import.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from ..history import notes
from . import say


class _AfterImport:
    """A finder that calls `action` once the module has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._is_looking = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            self._action()

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _step_in() -> None:
    from ..installation import require_mxnet

    require_mxnet()
    from ..enabling import Enabled
    from . import endings

    if (launch := notes.current()) is not None:
        endings.watch()
        Enabled(launch.options, say)
        if "dry run" in launch.events:
            from .rehearsal import rehearse

            rehearse()


def start() -> None:
    sys.meta_path.insert(0, _AfterImport("mxnet", _step_in))
