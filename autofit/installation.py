"""Importing MXNet, with an error that says what to install when that fails."""

from __future__ import annotations

import importlib
from types import ModuleType

import numpy

from .errors import UsageError

INSTALL = 'from the autofit checkout run `pip install ".[cpu]"`, or `pip install ".[cu112]"` for a GPU'
CYTHON = "This MXNet runs through its Cython modules, which autofit cannot trace."
WITHOUT_CYTHON = "Set MXNET_ENABLE_CYTHON=0 before MXNet is imported."


def numpy_is_too_new(version: str) -> bool:
    return tuple(int(part) for part in version.split(".")[:2]) >= (1, 24)


def uses_cython(mx: ModuleType) -> bool:
    """Such a build reads an array's handle in C, where a deferred array cannot step in."""
    return not mx.nd._internal.NDArrayBase.__module__.startswith("mxnet._ctypes")


def require_mxnet() -> ModuleType:
    if uses_cython(mx := _imported()):
        raise UsageError(f"{CYTHON} {WITHOUT_CYTHON}")
    return mx


def _imported() -> ModuleType:
    try:
        return importlib.import_module("mxnet")
    except Exception as error:
        if isinstance(error, ImportError) and error.name == "mxnet":
            raise ImportError(f"autofit needs MXNet, which is not installed: {INSTALL}.") from error
        if numpy_is_too_new(numpy.__version__):
            raise ImportError(
                f'MXNet cannot be imported with numpy {numpy.__version__}: run `pip install "numpy<1.24"`.'
            ) from error
        raise ImportError(f"MXNet cannot be imported ({error}): `autofit doctor` names the cure.") from error
