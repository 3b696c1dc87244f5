"""Which runs a row needs, and the file of results. A run that is on file is not repeated."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np

from . import running
from .scripts import SCRIPTS


def read(folder):
    """The latest result of each script, size and run. A run is "plain", "pace", "floor", "floor-N" or a share."""
    path = folder / "results.jsonl"
    results = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(each["script"], each["size"], each["run"]): each for each in results}


def _distance(ours, plain):
    """As a share of the plain run's norm. Plain SSD has variances that are NaN, from its one picture at the start."""
    compared = ~(np.isnan(ours) & np.isnan(plain))
    ours, plain = ours[compared].astype(float), plain[compared].astype(float)
    return np.linalg.norm(ours - plain) / np.linalg.norm(plain)


def _distances(path, plain_path):
    with np.load(path) as values, np.load(plain_path) as plain:
        return {name: _distance(values[name], plain[name]) for name in plain if plain[name].any()}


def _commit():
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout.strip()


class Board:
    def __init__(self, folder, checkouts, seconds, pause_while=None):
        self._folder, self._checkouts, self._seconds, self._pause_while = folder, checkouts, seconds, pause_while

    def _result(self, name, size, run, again=False, **options):
        if not again and (known := read(self._folder).get((name, size, run))):
            return known
        while self._pause_while and self._pause_while.exists():
            time.sleep(1)
        script, stem = SCRIPTS[name], self._folder / f"{name}-{size}-{run}"
        result = {"script": name, "size": size, "run": run, "commit": _commit(), **options}
        result.update(running.run(script, self._checkouts[script.checkout], size, stem, self._seconds, **options))
        if size == "small" and run != "plain" and not result["failure"]:
            values = Path(f"{stem}.npz")
            result["distances"] = _distances(values, self._folder / f"{name}-small-plain.npz")
            values.unlink()
        with (self._folder / "results.jsonl").open("a") as file:
            print(json.dumps(result), file=file)
        print(name, size, run, result["failure"] or "finished", flush=True)
        return result

    def measure(self, name, size, shares, again):
        """`again` names the runs to repeat: "fitted", or "all"."""
        plain = self._result(name, size, "plain", again == "all")
        if plain["failure"]:
            return
        if size == "small" and self._result(name, size, "floor", again == "all", noise_seed=0)["failure"]:
            return
        if size == "real":  # without a pool every array costs a call of the driver, so the plain run is no yardstick
            self._result(name, size, "pace", again == "all", room_mib=running.LARGE_CARD_MIB)
        for share in shares:
            bound = {"room_mib" if size == "real" else "limit_mib": int(share * plain["peak_mib"])}
            self._result(name, size, str(share), bool(again), is_fitted=True, **bound)

    def draw_floors(self, name, count):
        """With other noise than the first, by which alone a run is judged."""
        for seed in range(1, count):
            self._result(name, "small", f"floor-{seed}", noise_seed=seed)
