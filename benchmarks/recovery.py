"""Real allocation failures that autofit is not told of, each case in a process of its own.

python -m benchmarks.recovery [caps] [nth] [pressure]
"""

import collections
import functools
import itertools
import sys
import tempfile

from tabulate import tabulate
from tqdm import tqdm

from tests.support import scenarios
from tests.support.isolation import Crashed, isolated
from tests.support.memcap import MIB
from tests.support.nets import MODES, WORKLOADS, error

RIGHT, NEXT_RUN, WRONG, OWN_ERROR = "right", "right on the next run", "WRONG GRADIENT", "autofit's error"
BUFFER_BYTES = 64 << 10  # below this are MKLDNN's and the engine's own objects, whose refusal MXNet does not survive


def judged(want, function, *args, **kwargs):
    try:
        gradients = isolated(function, *args, seconds=120, **kwargs).gradients
    except Crashed as crash:
        return "hung" if str(crash) == "hung" else "crashed"
    except AssertionError as raised:
        return OWN_ERROR if "autofit." in str(raised).splitlines()[-1] else "raised"
    if not gradients:
        return "gave up"
    return RIGHT if all(error(each, want) < 1e-4 for each in gradients) else WRONG


def untold_caps(name, mode, count=6):
    """From room for two samples and 64 MiB, or less where the batch is small, up to most of the batch's need."""
    low, high = (isolated(scenarios.by_hand, name, mode, size, passes=2) for size in (2, 64))
    low = min(low + 64 * MIB, (2 * low + high) // 3)
    return [int(low + (0.9 * high - low) * index / (count - 1)) for index in range(count)]


def with_autofit(want, name, mode, cap):
    with tempfile.TemporaryDirectory() as cache:
        first = judged(want, scenarios.fitted, name, mode, cap, None, cache=cache)
        if first not in (RIGHT, WRONG) and judged(want, scenarios.fitted, name, mode, cap, None, cache=cache) == RIGHT:
            return NEXT_RUN
        return first


def caps():
    tallies = {"autofit": collections.Counter(), "catch and halve": collections.Counter()}
    for name, mode in tqdm(list(itertools.product(WORKLOADS, MODES))):
        want = isolated(scenarios.reference, name)
        for cap in untold_caps(name, mode):
            tallies["autofit"][with_autofit(want, name, mode, cap)] += 1
            tallies["catch and halve"][judged(want, scenarios.catch_and_halve, name, mode, cap)] += 1
    print(tabulate([{"": who, **tally} for who, tally in tallies.items()], "keys", missingval="0"))


def nth_outcomes(case, smallest, step, count):
    """For `count` allocations spread over a step: the number of each, and how the run ends."""
    run = functools.partial(isolated, scenarios.with_nth_allocation_refused, *case, smallest, step, seconds=120)
    (want, *_), requests, _ = run()
    for index in range(count):
        n = 1 + int((index + 0.5) / count * requests[step])
        try:
            steps, _, refusals = run(n)
        except (Crashed, AssertionError) as failure:
            yield n, f"crashed: {str(failure).splitlines()[-1][:80]}"
            continue
        if any(not isinstance(each, str) and not error(each, want) < 1e-4 for each in steps):
            yield n, WRONG
        elif not refusals:  # the number of trial passes varies
            yield n, "not reached"
        elif isinstance(steps[-1], str):
            yield n, f"{OWN_ERROR}, also at the next step"
        else:
            yield n, OWN_ERROR if any(isinstance(each, str) for each in steps) else RIGHT


NTH_CASES = (
    ("conv", "hybrid", "loop", {"micro_batch": 4}),
    ("mlp", "imperative", "loop", {"micro_batch": 4}),
    ("lstm", "static", "loop", {"micro_batch": 4}),
    ("conv", "static", "forward_backward", {"micro_batch": 4}),
    ("conv", "imperative", "loop", {}),
)


def nth():
    rows = []
    for smallest, step in itertools.product((0, BUFFER_BYTES), (0, 2)):
        outcomes = (outcome for case in tqdm(NTH_CASES) for _, outcome in nth_outcomes(case, smallest, step, 20))
        rows.append(
            {"requests": "arrays and buffers" if smallest else "any", "step": step + 1, **collections.Counter(outcomes)}
        )
        print(rows[-1], file=sys.stderr)
    print(tabulate(rows, "keys", missingval="0"))


def pressure():
    cap = int(0.3 * isolated(scenarios.by_hand, "conv", "hybrid", 64))
    want, _, _ = isolated(scenarios.under_changing_caps, "conv", "hybrid", [0] * 150, seconds=900)
    caps = [cap] * 50 + [cap // 2] * 50 + [cap] * 50
    got, profile, _ = isolated(scenarios.under_changing_caps, "conv", "hybrid", caps, seconds=900, measure_peaks=True)
    print(
        f"{cap // MIB} MiB, halved at step 50, restored at 100: off an uncapped run's weights by {error(got, want):.1e}"
    )
    print(tabulate([step for step in profile.steps if step.change or step.step == 1], "keys"))
    profile.plot("docs/images/profile.png")


if __name__ == "__main__":
    for part in (caps, nth, pressure):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
