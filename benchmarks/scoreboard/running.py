"""One run of one script, in a process and a folder of its own, on a simulated card."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import simgpu
from tests.support.card import FIXED_MIB, card_with

MIB = 1 << 20
LARGE_CARD_MIB = 48_000
_EPOCHS = {"real": 2, "small": 1}  # a second epoch trains with whatever validation has left behind
_SAVED = "*.params", "*.pth", "params.0*", "translations.txt"
_HERE = Path(__file__).parent


def _card(size, room_mib):
    """A card of that room has the default pool and the clock. Otherwise no pool keeps blocks that count as need."""
    values = {"SIMGPU_VALUES_MIB": "0.01"} if size == "real" else {}
    if room_mib:
        return {**values, "SIMGPU_MIB": str(card_with(room_mib * MIB)), "SIMGPU_CLOCK": "1"}
    return {**values, "SIMGPU_MIB": str(LARGE_CARD_MIB), "MXNET_GPU_MEM_POOL_TYPE": "Unpooled"}


def _environment(home, path, shared):
    variables = {**os.environ, **simgpu.environment()}
    # Super-resolution imports from the folder above its own.
    folders = _HERE / "site", _HERE.parents[1], variables["PYTHONPATH"], path.parents[1]
    return {
        **variables,
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "PYTHONHASHSEED": "0",
        "HOME": str(home),
        "MXNET_HOME": str(home / ".mxnet"),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "MPLBACKEND": "agg",
        "MPLCONFIGDIR": str(shared / "matplotlib"),
    }


def _status(command, seconds, **options):
    """None if the time has run out."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _failure(status, output, seconds):
    if status is None:
        return f"not finished in {seconds} s"
    errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", output, re.MULTILINE)
    return (errors[-1] if errors else f"exit status {status}") if status else ""


def run(script, checkout, size, stem, seconds, is_fitted=False, noise_seed=None, room_mib=None, limit_mib=None):
    """Returns what was measured. The output is kept as `stem`.log, and at the small size the values as `stem`.npz."""
    if missing := [name for name in script.imports if not importlib.util.find_spec(name)]:
        return {"failure": f"needs {', '.join(missing)}"}
    path, chosen, log = checkout / script.path, getattr(script, size), Path(f"{stem}.log")
    with tempfile.TemporaryDirectory(dir=stem.parent) as name, log.open("w") as output:
        home = Path(name)
        (chosen.write_data or script.write_data)(home, max(chosen.samples, chosen.batch * chosen.batches))
        link = home / path.name  # so that a script that saves beside itself leaves the checkout alone
        link.symlink_to(path)
        launcher = ["-m", "autofit", "run"] * is_fitted + [f"--memory-limit={limit_mib}MiB"] * bool(limit_mib)
        arguments = f"{script.arguments} {chosen.arguments}".format(batch=chosen.batch, epochs=_EPOCHS[size]).split()
        started = time.time()
        probe = {"folder": name, "started": started, "batches": chosen.batches}
        probe.update(has_values=size == "small", noise_seed=noise_seed)
        variables = {**_environment(home, path, stem.parent), **_card(size, room_mib)}
        variables["SCOREBOARD"] = json.dumps({"script": str(link), "probe": probe})
        command = [sys.executable, *launcher, link, *arguments]
        status = _status(command, seconds, cwd=home, env=variables, stdout=output, stderr=output)
        text = log.read_text(errors="replace")
        found = {"failure": _failure(status, text, seconds), "seconds": time.time() - started}
        found["restarts"] = text.count("Starting it again")
        found["was_warned"] = "exceeded by" in text
        found["saved"] = sum(each.stat().st_size > 0 for pattern in _SAVED for each in home.rglob(pattern))
        if (home / "probe.json").exists():
            found.update(json.loads((home / "probe.json").read_text()))
            found["peak_mib"] = found.pop("driver_peak") // MIB - FIXED_MIB
        if (home / "values.npz").exists():
            (home / "values.npz").replace(f"{stem}.npz")
    return found
