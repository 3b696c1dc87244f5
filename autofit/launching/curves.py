"""What a dry run shows: each step's plan, and its time against memory as a table or a picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, Sequence

from ..errors import UsageError
from ..sizes import MIB, format_limit, format_size

_FORMATS = ".png", ".svg", ".pdf"


class Point(NamedTuple):
    limit: int
    strategy: str
    slowdown: float
    offloaded: int
    is_untouched: bool

    @property
    def label(self) -> str:
        return "untouched" if self.is_untouched else self.strategy


class Curve(NamedTuple):
    title: str
    plan: str
    budget: int
    is_on_a_card: bool
    points: Sequence[Point]

    @classmethod
    def from_note(cls, details: Sequence[Any]) -> Curve:
        title, plan, budget, is_on_a_card, points = details
        return cls(title, plan, budget, is_on_a_card, [Point(*each) for each in points])

    def __str__(self) -> str:
        from tabulate import tabulate  # slow to import, and each script's process loads this module

        headers = "memory limit", "strategy", "slowdown", "on the host" if self.is_on_a_card else "on disk"
        rows = [
            (format_limit(each.limit), each.label, f"{each.slowdown:.1f} x", format_size(each.offloaded))
            for each in self.points
        ]
        table = tabulate(rows, headers, colalign=("right", "left", "right", "right")) if rows else "No limit works."
        return f"{self.title}\n\n{self.plan}\n\n{table}"


def without_repeats(curves: Sequence[Curve]) -> list[Curve]:
    """Like cards with like shares of the batch are shown once."""
    found: dict[object, Curve] = {}
    for curve in curves:
        if (first := found.setdefault(key := (curve.plan, *curve.points), curve)) is not curve:
            found[key] = first._replace(title=f"{first.title} and {curve.title.rpartition(', ')[2]}")
    return list(found.values())


def check_path(path: str) -> None:
    """Before the script runs, which may take long."""
    if Path(path).suffix.lower() not in _FORMATS or not Path(path).parent.is_dir():
        raise UsageError(f"Cannot write the plot to {path}: give a {', '.join(_FORMATS)} file in a folder that exists.")


def plot(curves: Sequence[Curve], path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(8, 4), constrained_layout=True)
    axes = figure.subplots()
    for curve in curves:
        limits, slowdowns = [each.limit / MIB for each in curve.points], [each.slowdown for each in curve.points]
        axes.plot(limits, slowdowns, marker="o", label=" " + curve.title.replace("$", r"\$"))
        labels = [point.label + ", offloaded" * bool(point.offloaded) for point in curve.points]
        for at, label in enumerate(labels):
            if labels[at + 1 : at + 2] != [label]:  # the last point of each strategy stands for those before it
                axes.annotate(label, (limits[at], slowdowns[at]), (4, 6), textcoords="offset points", size=9)
    for budget in {curve.budget for curve in curves if curve.points and curve.budget <= curve.points[-1].limit}:
        axes.axvline(budget / MIB, color="black", linestyle="--", label=f"budget, {format_size(budget)}")
    axes.set(xscale="log", yscale="log", xlabel="memory limit (MiB)", ylabel="expected time over plain Gluon's")
    axes.margins(0.12)
    axes.set_ylim(bottom=0.9)
    axes.grid(alpha=0.3)
    for axis in axes.xaxis, axes.yaxis:
        axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="upper right")
    try:
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(path)
    except OSError as error:
        raise UsageError(f"Cannot write the plot to {path}: {error}. Give another path.") from error
