"""A check's own process: `python -m autofit.selftest.process NAME GPU VERDICT_FILE`."""

from __future__ import annotations

import json
import platform
import sys
import traceback
from pathlib import Path

from ..devices import device_of, nvidia
from ..errors import UsageError
from ..installation import require_mxnet
from ..sizes import format_size
from ..version import __version__
from .runner import DEVICE, Verdict


def _run(name: str, gpu: int | None) -> Verdict:
    mx = require_mxnet()
    if gpu is not None and not 0 <= gpu < (count := mx.context.num_gpus()):
        remedy = f"Choose --gpu 0 to {count - 1}." if count else "Pass --cpu to run them on the CPU."
        raise UsageError(f"MXNet sees no GPU {gpu}. {remedy}")
    ctx = mx.cpu() if gpu is None else mx.gpu(gpu)
    if name != DEVICE:
        from . import checks, judging, strategies

        try:
            with ctx:
                found = getattr(strategies if hasattr(strategies, name) else checks, name)(ctx)
        except judging.NotApplicable as reason:
            return Verdict(None, str(reason))
        return found if isinstance(found, Verdict) else Verdict(True, found)
    device, driver = device_of(ctx), "" if gpu is None else f", driver {nvidia.driver_version() or 'unknown'}"
    return Verdict(
        True,
        f"autofit {__version__}, MXNet {mx.__version__}, Python {platform.python_version()}{driver}\n"
        f"{ctx}: {device.model}; room for {format_size(device.room())}",
    )


def verdict(name: str, gpu: int | None) -> Verdict:
    try:
        return _run(name, gpu)
    except (AssertionError, UsageError, ImportError) as error:
        return Verdict(False, str(error) or traceback.format_exc())
    except Exception as error:
        traceback.print_exc()
        return Verdict(False, traceback.format_exception_only(type(error), error)[-1].strip().splitlines()[-1])


if __name__ == "__main__":
    check, number, file = sys.argv[1:]
    Path(file).write_text(json.dumps(verdict(check, json.loads(number))))
