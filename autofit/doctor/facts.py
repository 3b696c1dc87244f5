"""What is installed and what hardware there is. MXNet is tried in a child process, which it may crash or hang."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ..devices import nvidia
from ..devices.cpu import Cpu

TRIAL_SECONDS = 180
_WHEEL = re.compile(r"mxnet([-_](cu\d+(mkl)?|mkl|native))?", re.IGNORECASE)
_MARK = "autofit-doctor:"
_TRIAL = f"""
import json
import mxnet as mx
mx.nd.ones(1).asnumpy()
try:
    from mxnet.runtime import feature_list
    features = [feature.name for feature in feature_list() if feature.enabled]
except ImportError:
    features = []
from autofit.installation import uses_cython
from autofit.internals import layouts
cython = uses_cython(mx)
found = [mx.__version__, features, mx.context.num_gpus(), [] if cython else layouts.missing(), cython]
print("\\n{_MARK}" + json.dumps(found), flush=True)
"""


@dataclass(frozen=True)
class Mxnet:
    """What came of importing MXNet and running one operator."""

    version: str | None = None
    features: tuple[str, ...] = ()
    gpus: int = 0
    failure: str | None = None
    missing: tuple[str, ...] = ()  # what autofit cannot do on this build
    uses_cython: bool = False


@dataclass(frozen=True)
class CardFacts:
    index: int
    name: str
    capability: tuple[int, int] | None
    memory: nvidia.Memory | None
    holders: tuple[tuple[str, int | None], ...] = ()


@dataclass(frozen=True)
class Facts:
    python: str
    numpy: str | None
    mxnet: Mxnet
    wheels: dict[str, str] = field(default_factory=dict)
    missing_libraries: tuple[str, ...] = ()
    cpu_room: int = 0
    driver: str | None = None
    nvml_failure: str | None = None
    cards: tuple[CardFacts, ...] = ()
    visible_devices: str | None = None


def _with_our_path() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def try_mxnet(seconds: float = TRIAL_SECONDS) -> Mxnet:
    command = [sys.executable, "-c", _TRIAL]
    try:
        done = subprocess.run(
            command, env=_with_our_path(), capture_output=True, errors="replace", timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        return Mxnet(failure=f"it did not finish within {seconds:g} s")
    if _MARK in done.stdout:
        version, features, gpus, missing, cython = json.loads(done.stdout.split(_MARK)[1].splitlines()[0])
        return Mxnet(version, tuple(features), gpus, missing=tuple(missing), uses_cython=cython)
    if done.returncode < 0:
        return Mxnet(failure=f"it crashed with {signal.Signals(-done.returncode).name}")
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", done.stderr, re.MULTILINE) or done.stderr.splitlines()
    return Mxnet(failure=errors[-1] if errors else f"it exited with status {done.returncode}")


def _missing_libraries(failure: str) -> tuple[str, ...]:
    """The loader names only the first that it misses; `ldd` names them all."""
    missing = re.findall(r"(\S+): cannot open shared object file", failure)
    library = next((path for folder in sys.path if (path := Path(folder, "mxnet", "libmxnet.so")).is_file()), None)
    if missing and library:
        with contextlib.suppress(OSError):
            listing = subprocess.run(["ldd", library], capture_output=True, errors="replace", check=False).stdout
            missing += re.findall(r"(\S+) => not found", listing)
    return tuple(dict.fromkeys(missing))


def _holder(pid: int) -> str:
    try:
        return f"{psutil.Process(pid).name()} (pid {pid})"
    except psutil.Error:
        return f"pid {pid}, not visible from here"


def card_facts() -> tuple[CardFacts, ...]:
    return tuple(
        CardFacts(
            index,
            card.name() or "unnamed",
            card.compute_capability(),
            card.memory(),
            tuple((_holder(pid), used) for pid, used in card.holders().items()),
        )
        for index, card in nvidia.cards().items()
    )


def gather() -> Facts:
    installed: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        installed.setdefault((package.metadata["Name"] or "").lower().replace("_", "-"), package.version)
    mxnet = try_mxnet()
    return Facts(
        python=platform.python_version(),
        numpy=installed.get("numpy"),
        mxnet=mxnet,
        wheels={name: version for name, version in sorted(installed.items()) if _WHEEL.fullmatch(name)},
        missing_libraries=_missing_libraries(mxnet.failure or ""),
        cpu_room=Cpu().room(),
        driver=nvidia.driver_version(),
        nvml_failure=nvidia.start_nvml(),
        cards=card_facts(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
