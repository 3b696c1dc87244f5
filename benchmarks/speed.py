"""What autofit costs, as ratios from one run.

python -m benchmarks.speed [steps] [search] [parts] [tenfold] [lengths] [growth] [strategies] [NET ...]
"""

import functools
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from functools import partial

import numpy as np
from tabulate import tabulate

from tests.support import memcap
from tests.support.isolation import isolated

from . import loops, strategies, varying
from .models import MODELS, tiny_mlp, unrolled_lstm

SHARES = (0.3, 0.45, 0.6, 0.75, 0.9)  # of what the whole batch needs beyond a single row


def made(loop, model, *args, times=1, mode="hybrid", **options):
    return loop(model(times, mode), *args, **options)


def show(rows, *headers):
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n", flush=True)


def steps(models):
    rows = []
    for model in models:
        plain, fitted = (partial(made, loop, model) for loop in (loops.plain, loops.fitted))
        imperative = (partial(each, mode="imperative") for each in (plain, fitted))
        in_four = partial(made, loops.by_hand, model, 4), partial(fitted, 4, "fn"), partial(fitted, 4, "loop")
        plain, again, fits, eager, eager_fits, by_hand, function, loop = loops.race(
            plain, plain, fitted, *imperative, *in_four
        )
        pairs = (again, plain), (fits, plain), (eager_fits, eager), (function, by_hand), (loop, by_hand)
        cells = (f"{ours.ratio_to(its):.2f} ({1000 * ours.python_beyond(its):+.1f})" for ours, its in pairs)
        rows.append((model.__name__, 1000 * statistics.median(plain.wall), *cells))
        print(rows[-1], file=sys.stderr)
    split = "forward_backward in 4", "unchanged loop in 4"
    show(rows, "ratio (ms of Python)", "plain step, ms", "plain again", "fits", "fits, imperative", *split)


def first_step(loop, model, **options):
    """How much longer the first step takes than a later one, and a later one's seconds."""
    step = made(loop, model, **options)
    first = loops.seconds(step)
    later = min(loops.seconds(step) for _ in range(3))
    return first - later, later


def search(models):
    rows = []
    for model in models:
        row = [model.__name__]
        plain_extra, step = isolated(first_step, loops.plain, model)
        for options in ({}, {"memory_limit": limits(model)[2]}):
            with tempfile.TemporaryDirectory() as cache:
                runs = [isolated(first_step, loops.fitted, model, cache=cache, **options) for _ in range(2)]
            row += [(extra - plain_extra) / step for extra, _ in runs]
        rows.append(row)
        print(row, file=sys.stderr)
    show(rows, "extra steps", "fits: first run", "second run", "split: first run", "second run")


def run_capped(loop, model, cap, *args, count=3, **options):
    step = made(loop, model, *args, **options)
    memcap.set_cap(cap)
    loops.seconds(step, count)
    return memcap.peak(), memcap.refusals(), getattr(step, "trainer", None) and step.trainer.plan


@functools.lru_cache(maxsize=None)
def peak_by_hand(model, parts, times=1):
    loop, args = (loops.plain, ()) if parts == 1 else (loops.by_hand, (parts,))
    return isolated(run_capped, loop, model, 0, *args, times=times)[0]


def limits(model, times=1):
    least, most = peak_by_hand(model, 16 * times, times), peak_by_hand(model, 1, times)
    return [int(least + share * (most - least)) for share in SHARES]


def parts(models):
    rows = []
    for model in models:
        for limit in limits(model, 2):
            fewest = next(count for count in itertools.count(1) if peak_by_hand(model, count, 2) <= limit)
            options = {"memory_limit": limit, "times": 2}
            _, refusals, plan = isolated(run_capped, loops.fitted, model, limit, **options)
            rows.append((model.__name__, limit / memcap.MIB, fewest, len(plan.sizes), refusals))
    show(rows, "", "limit, MiB", "fewest by hand", "autofit", "refused allocations")


def tenfold(models):
    rows = []
    for model in models:
        options = {"memory_limit": limits(model)[3]}
        small, large = (partial(made, loops.fitted, model, times=times, **options) for times in (1, 10))
        peaks = [isolated(run_capped, loops.fitted, model, 0, times=times, count=2, **options)[0] for times in (1, 10)]
        per_sample = loops.Times.ratio_to(*loops.race(large, small, starts=1, rounds=5, round_seconds=0)) / 10
        rows.append((model.__name__, per_sample, *(each / memcap.MIB for each in (options["memory_limit"], *peaks))))
    show(rows, "ten times the batch", "time per sample", "limit, MiB", "peak before", "peak")


def lengths(_):
    ours = isolated(varying.train, seconds=1800)
    by_hand = isolated(varying.train, ours.sizes, seconds=1800)
    rows = [
        (name, run.seconds / by_hand.seconds, *(max(each) / memcap.MIB for each in np.split(np.array(held), 5)))
        for name, run in (("autofit", ours), ("by hand", by_hand))
        for held in (run.allocated, run.resident)
    ]
    show(rows, "allocated, then resident MiB", "time", *(f"fifth {each}" for each in range(1, 6)))
    print(f"{sum(size < varying.ROWS for size in ours.sizes)} steps split; peak {ours.peak / memcap.MIB:.1f} MiB\n")


def pythons_share(length, parts):
    model = unrolled_lstm(length, rows=8, units=16)
    model.net(model.x)  # MXNet's own compiling is not the subject
    operators = json.loads(model.net._cached_graph[1].tojson())["nodes"]
    step, found = loops.fitted(model, parts), []
    for _ in range(3):
        start = time.thread_time()
        step().asnumpy()
        found.append(time.thread_time() - start)
    return sum(each["op"] != "null" for each in operators), found[0], found[-1]


def growth(_):
    rows = []
    for parts, length in itertools.product((None, 2), (125, 1250)):
        count, *seconds = isolated(pythons_share, length, parts, seconds=900)
        rows.append((parts or 1, count, *(1e6 * each / count for each in seconds)))
    show(rows, "parts", "operators", "first step, µs an operator", "third step")


def compared_strategies(models):
    cases = [(model, limit) for model in models for limit in limits(model, 2)[::2]]
    results = {name: [] for name in strategies.STRATEGIES}
    for case, (name, found) in itertools.product(cases, results.items()):
        found.append(strategies.outcome(name, *case))
    rows = []
    for name, found in results.items():
        pairs = [(each, ours) for each, ours in zip(found, results["autofit"]) if each and ours]
        middle = lambda read: statistics.median(itertools.starmap(read, pairs)) if pairs else math.nan  # noqa: B023, E731
        rows.append(
            (
                name,
                f"{sum(map(bool, found))} of {len(found)}",
                sum(each.failures for each in found if each),
                middle(lambda each, ours: each.first_update / ours.first_update),
                middle(lambda each, _: each.share),
                middle(lambda each, ours: ours.step / each.step),
            )
        )
    show(rows, "", "finished", "failures in those", "time to first update", "share of budget", "samples a second")


PARTS = {each.__name__: each for each in (steps, search, parts, tenfold, lengths, growth)}
PARTS["strategies"] = compared_strategies

if __name__ == "__main__":
    os.environ["MXNET_CPU_TEMP_COPY"] = "1"  # autofit splits with one workspace; with four, baselines lose for that
    chosen = [model for model in (*MODELS, tiny_mlp) if model.__name__ in sys.argv]
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for name in [name for name in sys.argv if name in PARTS] or PARTS:
            PARTS[name](chosen or [*MODELS, *[tiny_mlp] * (name == "steps")])
