"""An estimate: memory against batch size, with its parts."""

from __future__ import annotations

import collections
import functools
import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Callable, Mapping, Sequence

from tabulate import tabulate

from ..errors import DoesNotFitError, UsageError
from ..internals.native import GENERATOR_BYTES
from ..planning.plan import Plan
from ..sizes import MIB, format_size, parse_size
from .inputs import MOST_ELEMENTS, Inputs, check_elements, is_count
from .planning import plan_within
from .simulation import Simulation, layer_name
from .step import Loop
from .usage import PARTS, Predict
from .weights import Held, Weights

HEAVIEST = 5
# max_batch stays under the limit by a share of what grows with the batch, and by the buffers of matrix products.
_MARGINS = {"measured": (0.04, 2 * MIB), "shapes": (0.06, 4 * MIB)}
_WITH_RECOMPUTATION = {"measured": 0.3, "shapes": 0.55}  # the replays are simulated less closely
_WITH_LATE_FREES = 0.6


@dataclass(frozen=True)
class Breakdown:
    """Bytes at the peak. `workspaces` includes caches, the random generator and the optimizer's temporaries."""

    parameters: int
    gradients: int
    optimizer_state: int
    activations: int
    workspaces: int
    inputs: int
    layers: tuple[tuple[str, int], ...]  # the heaviest, each with its weights, their companions and its activations

    @property
    def total(self) -> int:
        return sum(getattr(self, part) for part in PARTS)


@dataclass(frozen=True)
class Model:
    """What either method finds."""

    inputs: Inputs
    weights: Weights
    usage: Predict
    simulation: Simulation | None = None


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """The largest count up to `most` for which `holds`, or 0."""
    low, high = 0, 1
    while high <= most and holds(high):
        low, high = high, 2 * high
    high = min(high, most + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _plans_table(batches: Sequence[Mapping[str, Any]], limit: int) -> str:
    headers = ["batch size", "plan", "micro-batch", "exact", "peak", "expected time", "moved a step", "offloaded"]
    rows, refusals = [], []
    for batch in batches:
        plan, size = batch["plan"], f"{batch['batch_size']:,}"
        if plan["strategy"] is None:
            rows.append([size, "none", *[""] * (len(headers) - 2)])
            refusals.append(plan["reason"])
            continue
        peak, moved, offloaded = (format_size(plan[f"{key}_bytes"]) for key in ("peak", "moved", "offloaded"))
        how = [plan["strategy"], f"{plan['micro_batch']:,}", "yes" if plan["is_exact"] else "no"]
        rows.append([size, *how, peak, f"{plan['slowdown']:.1f} x plain", moved, offloaded])
    table = tabulate(rows, headers, colalign=["right", "left", *["right"] * (len(headers) - 2)], disable_numparse=True)
    return "\n".join([f"With autofit.Trainer within {format_size(limit)}", table, *refusals[:1]])


class Estimate:
    def __init__(self, model: Model, loop: Loop, tried: tuple[int, ...] = ()) -> None:
        self.method = "measured" if tried else "shapes"
        self.training, self.recompute, self.tried = loop.training, loop.recompute, tried
        self._keeps_outputs = loop.keep_outputs
        self._inputs = model.inputs.without_arrays()
        self._model = replace(model, inputs=self._inputs)
        self.batch_axes = model.inputs.axes

    def _largest_array(self, rows: int) -> int:
        simulation = self._model.simulation
        inside = simulation.largest_array(rows) if simulation else 0
        return max(rows, inside, *(one.elements(rows) for one in self._inputs.each))

    @functools.cached_property
    def batch_ceiling(self) -> int:
        """Beyond this batch size, some array has more elements than MXNet allows."""
        return _largest(lambda rows: self._largest_array(rows) <= MOST_ELEMENTS, MOST_ELEMENTS)

    def _held(self, rows: int) -> Mapping[str, Held]:
        return self._model.weights.held(self.training, sum(one.elements(rows) for one in self._inputs.each))

    def _parts(self, batch_size: int) -> tuple[int, ...]:
        if not is_count(batch_size):
            raise UsageError(f"{batch_size!r} is no batch size: give a whole number from 1 up.")
        rows = int(batch_size)
        check_elements(rows, "The batch axis")
        usage = self._model.usage(rows)
        need = max(usage.peak, usage.held)
        if self._keeps_outputs and not self.training:  # those of the last batch
            need += usage.outputs
        scratch = min(need, usage.workspace + usage.cached)
        if self.training and (updating := usage.resident + self._model.weights.during_update) > need:
            need, scratch = updating, scratch + self._model.weights.during_update
        fixed = map(sum, zip(Held(0, 0, 0), *self._held(rows).values()))
        inputs = sum(self._model.weights.backend.allocated(one.nbytes(rows)) for one in self._inputs.each)
        return (*fixed, need - scratch, scratch + GENERATOR_BYTES, inputs)

    def peak_bytes(self, batch_size: int) -> int:
        """The most that is allocated at once with a plain `gluon.Trainer`, weights and inputs included."""
        return sum(self._parts(batch_size))

    def breakdown(self, batch_size: int) -> Breakdown:
        parts = dict(zip(PARTS, self._parts(batch_size)))
        rows, simulation = int(batch_size), self._model.simulation
        layers = collections.Counter(simulation.activations(rows) if simulation else {})
        for name, held in self._held(rows).items():
            layers[layer_name(name)] += sum(held)
        return Breakdown(**parts, layers=tuple(sorted(layers.items(), key=lambda item: (-item[1], item[0]))[:HEAVIEST]))

    def max_batch(self, memory_limit: int | str) -> int:
        """The largest batch that fits the limit with a margin for the method's error; 0 if none does."""
        limit = parse_size(memory_limit)
        share, nbytes = _MARGINS[self.method]
        share = _WITH_RECOMPUTATION[self.method] if self.recompute else share
        if (simulation := self._model.simulation) is not None and simulation.frees_late:
            share = max(share, _WITH_LATE_FREES)

        def fits(rows: int) -> bool:
            peak = self.peak_bytes(rows)
            return peak + share * (peak - self.peak_bytes(1)) + nbytes <= limit

        return _largest(fits, self.batch_ceiling)

    def plan(self, batch_size: int, memory_limit: int | str) -> Plan:
        """How `autofit.Trainer` would run such a batch within the limit, and what that would cost. Nothing runs."""
        self._parts(batch_size)  # refuses what is no batch size
        rows, simulation = int(batch_size), self._model.simulation
        if simulation is None:
            raise UsageError(
                "Shapes alone do not tell what this net does, so its plan is only known once it runs: take one step "
                "with autofit.Trainer, and print its plan."
            )
        return plan_within(parse_size(memory_limit), rows, simulation, self._inputs, self._held(rows))

    def _plan_report(self, batch_size: int, memory_limit: int | str) -> dict[str, Any]:
        try:
            plan = self.plan(batch_size, memory_limit)
        except (DoesNotFitError, UsageError) as error:
            return {"strategy": None, "reason": str(error)}
        return {
            "strategy": plan.strategy,
            "reason": plan.reason,
            "micro_batch": plan.micro_batch,
            "is_exact": plan.is_exact,
            "peak_bytes": plan.peak,
            "slowdown": round(plan.slowdown, 2),
            "moved_bytes": plan.moved,
            "offloaded_bytes": plan.offloaded,
        }

    def to_dict(self, batch_sizes: Sequence[int] = (), memory_limit: int | str | None = None) -> dict[str, Any]:
        report: dict[str, Any] = {"method": self.method, "training": self.training, "recompute": self.recompute}
        report.update(batch_axes=self.batch_axes, tried=self.tried)
        if memory_limit is not None:
            report.update(memory_limit=parse_size(memory_limit), max_batch=self.max_batch(memory_limit))
        report["batches"] = []
        for size in batch_sizes or [self._inputs.rows]:
            parts = self.breakdown(size)
            check_elements(self._largest_array(int(size)), f"At batch size {size:,} the largest array")
            row = {"batch_size": int(size), "peak_bytes": parts.total, **asdict(parts), "layers": dict(parts.layers)}
            if memory_limit is not None:
                row["plan"] = self._plan_report(size, memory_limit)
            report["batches"].append(row)
        return report

    def to_json(self, batch_sizes: Sequence[int] = (), memory_limit: int | str | None = None) -> str:
        return json.dumps(self.to_dict(batch_sizes, memory_limit), indent=2)

    def table(self, batch_sizes: Sequence[int] = (), memory_limit: int | str | None = None) -> str:
        report = self.to_dict(batch_sizes, memory_limit)
        batches, last = report["batches"], report["batches"][-1]
        work = ("Training" if self.training else "Inference") + (" with recomputation" if self.recompute else "")
        keys = {**{part.replace("_", " "): part for part in PARTS}, "peak": "peak_bytes"}
        rows = [[label, *(format_size(batch[key]) for batch in batches)] for label, key in keys.items()]
        headers = ["batch size", *(f"{batch['batch_size']:,}" for batch in batches)]
        way = f"measured at batch sizes {', '.join(map(str, self.tried))}" if self.tried else "from shapes"
        sections = [
            f"{work}, {way}",
            tabulate(rows, headers, colalign=["left", *["right"] * len(batches)]),
        ]
        if layers := [(name, format_size(size)) for name, size in last["layers"].items()]:
            sections.append(tabulate(layers, ["heaviest layers", f"at {headers[-1]}"], colalign=["left", "right"]))
        if memory_limit is not None:
            largest = f"{report['max_batch']:,}" if report["max_batch"] else "none, not even one sample"
            sections.append(f"Largest batch within {format_size(report['memory_limit'])}: {largest}")
            sections.append(_plans_table(batches, report["memory_limit"]))
        return "\n\n".join(sections)

    def plot(self, path: Any = None, batch_sizes: Sequence[int] = (), memory_limit: int | str | None = None) -> Any:
        """A matplotlib figure of memory against batch size, which is also saved if a path is given."""
        from .plot import plot

        return plot({self.method: self}, path, batch_sizes or [self._inputs.rows], memory_limit)

    def __str__(self) -> str:
        return self.table()
