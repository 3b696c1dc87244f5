"""The results as tables, with a verdict on each run."""

import statistics

from tabulate import tabulate

from ..batchnorm.training import is_within
from .scripts import SCRIPTS

# The card moves running statistics by sums in float64, and normalises by sums in float32, which are what a plan sees.
_LEAST_FLOORS = {"statistics": 1e-4}
_YARDSTICKS = {"real": "pace", "small": "floor"}


def _is_touched(result):
    return any(plan["kind"] != "as written" for plan in result["plans"])


def _faults(result, plain, floor=None):
    """What keeps a finished run from the target."""
    floors = {name: max(each, _LEAST_FLOORS.get(name, 0)) for name, each in floor["distances"].items()} if floor else {}
    checks = {
        "not exact": not all(plan["is_exact"] for plan in result["plans"]),
        "split, though it fits": float(result["run"]) > 1 and _is_touched(result),
        "over the limit" + ", with a warning" * result.get("was_warned", False): result["peak_mib"]
        > result.get("limit_mib", float("inf")),
        "other updates than plain": result["updates"] != plain["updates"],
        "nothing saved": not result["saved"],
        "an allocation failed": result["refusals"],
        "restarted": result["restarts"],
        **{f"{name} too far": not is_within(result["distances"][name], each) for name, each in floors.items()},
    }
    return [fault for fault, is_found in checks.items() if is_found]


def _failure(result):
    kind = result["failure"].partition(":")[0].rpartition(".")[2]
    return "**refused**" if kind == "DoesNotFitError" else f"**{kind}**"


def _plan(result, plain, floor=None):
    training = [plan for plan in result["plans"] if not plan["net"].endswith("evaluation")]
    kinds = dict.fromkeys(plan["kind"] for plan in training if plan["kind"] != "as written")
    if len(kinds) > 1:
        kinds.pop("whole", None)  # of a lesser block
    return "; ".join([*(kinds or ["as written"]), *(f"**{fault}**" for fault in _faults(result, plain, floor))])


def steady_seconds(result):
    """The fastest step after the first, which plans, summed over the Trainers. Other load only ever adds time."""
    return sum(min(steps[1:]) for steps in result.get("steps", ()) if steps[1:])


def _slowdown(result, pace):
    ours, plain = steady_seconds(result), steady_seconds(pace or {})
    return f"{ours / plain:.1f}" if ours and plain else "not timed"


def _slowdowns(plain, fitted, pace):
    def cell(result):
        if result["failure"]:
            return _failure(result)
        return "; ".join([_slowdown(result, pace), *(f"**{fault}**" for fault in _faults(result, plain))])

    step = f"{1000 * steady_seconds(pace):,.0f}" if pace else ""
    return [[f"{plain['peak_mib']:,}", step, *(cell(each) if each else "not run" for each in fitted.values())]]


def _memory(plain, fitted, _):
    def cell(result):
        if result["failure"]:
            return _failure(result)
        return f"{result['peak_mib']:,} of {result['room_mib']:,}: {_plan(result, plain)}"

    return [[f"{plain['peak_mib']:,}", *(cell(each) if each else "not run" for each in fitted.values())]]


def _start(plain, fitted, _):
    def cell(result):
        is_known = result and "first_update" in result
        return f"{result['first_update']:.1f} ({result['first_update_cpu']:.1f})" if is_known else ""

    return [map(cell, (plain, *fitted.values()))]


def _values(plain, fitted, floor):
    def cells(result):
        if result["failure"]:
            return [_failure(result)]
        ours, floors = result["distances"], floor["distances"]
        pairs = [(ours[name], floors[name]) for name in ("gradient", "weights", "scores") if name in ours]
        peak = f"{result['peak_mib']:,} of {result['limit_mib']:,}"
        return [_plan(result, plain, floor), peak, *(f"{ours:.0e} ({its:.0e})" for ours, its in pairs)]

    return [[share, *cells(result)] for share, result in fitted.items() if result]


def _table(results, size, shares, rows_of, headers):
    rows = []
    for name in SCRIPTS:
        if (plain := results.get((name, size, "plain"))) and plain["failure"]:
            rows.append([name, f"plain MXNet fails: {plain['failure'][:80]}"])
        elif plain:
            fitted = {share: results.get((name, size, share)) for share in shares}
            rows += [[name, *row] for row in rows_of(plain, fitted, results.get((name, size, _YARDSTICKS[size])))]
    headers = ["Script", *headers]
    padded = [row + [""] * (len(headers) - len(row)) for row in rows]
    return tabulate(padded, headers, "github", disable_numparse=True) if rows else ""


def _counts(results, size, share):
    """Of the runs on file, those that finish, and those that also have no fault."""
    runs = {name: results[name, size, share] for name in SCRIPTS if (name, size, share) in results}
    finished = [name for name, result in runs.items() if not result["failure"]]
    faults = (
        _faults(runs[name], results[name, size, "plain"], results.get((name, size, "floor"))) for name in finished
    )
    return size, share, len(runs), len(finished), sum(not each for each in faults)


def _spreads(results):
    """Of the floors that have been drawn more than once."""
    rows = []
    for name in SCRIPTS:
        floors = [each for (script, _, run), each in results.items() if script == name and run.startswith("floor")]
        drawn = [each["distances"] for each in floors if not each["failure"]]
        for kind in drawn[0] if drawn[1:] else ():
            values = [each[kind] for each in drawn]
            rows.append([name, kind, len(values), *(f"{pick(values):.1e}" for pick in (min, statistics.median, max))])
    headers = "Script", "Floor of", "Draws", "Least", "Median", "Most"
    return tabulate(rows, headers, "github", disable_numparse=True) if rows else ""


def tables(results, has_all_rows=False):
    runs = {(size, run) for _, size, run in results if run[0].isdigit()}
    shares = {size: sorted((run for its, run in runs if its == size), key=float)[::-1] for size in _YARDSTICKS}
    real, small = shares["real"], shares["small"]
    counts = [_counts(results, size, share) for size in shares for share in shares[size]]
    made = [
        tabulate(counts, ("Size", "Share", "Run", "Finish", "Without a fault"), "github", disable_numparse=True),
        _table(results, "real", real, _slowdowns, ["Need, MiB", "Plain step, ms", *real]),
        _spreads(results),
    ]
    if has_all_rows:
        distances = "Share", "Plan", "Peak, MiB", "Gradient or scores (floor)", "Weights (floor)"
        made += [
            _table(results, "real", real, _memory, ["Need, MiB", *real]),
            _table(results, "small", small, _values, distances),
            _table(results, "real", real, _start, ["Plain, s (CPU)", *real]),
        ]
    return "\n\n".join(filter(None, made))
