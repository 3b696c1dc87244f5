"""Memory against batch size, as a picture."""

from __future__ import annotations

from typing import Any, Mapping, Protocol, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..errors import UsageError
from ..sizes import MIB, format_size, parse_size
from .usage import PARTS


class Estimate(Protocol):
    @property
    def batch_ceiling(self) -> int: ...

    def max_batch(self, memory_limit: Any, /) -> int: ...

    def breakdown(self, batch_size: int, /) -> Any: ...


def _sizes(estimate: Estimate, largest: int) -> list[int]:
    return sorted(set(np.linspace(1, min(largest, estimate.batch_ceiling), 24).astype(int).tolist()))


def plot(estimates: Mapping[str, Estimate], path: Any, batch_sizes: Sequence[int], limit: int | str | None) -> Figure:
    """One estimate is drawn as a stack of its parts, and several as one line each."""
    fitting = [] if limit is None else [each.max_batch(limit) * 5 // 4 for each in estimates.values()]
    largest = max(8, *batch_sizes, *fitting)
    figure = Figure(figsize=(8, 4.5), constrained_layout=True)
    axes = figure.subplots()
    for label, estimate in estimates.items():
        sizes = _sizes(estimate, largest)
        parts = [estimate.breakdown(size) for size in sizes]
        if len(estimates) == 1:
            layers = [[getattr(each, part) / MIB for each in parts] for part in PARTS]
            axes.stackplot(sizes, layers, labels=[part.replace("_", " ") for part in PARTS])
            axes.set_title(label)
        else:
            axes.plot(sizes, [each.total / MIB for each in parts], label=label)
    if limit is not None:
        nbytes = parse_size(limit)
        axes.axhline(nbytes / MIB, color="black", linestyle="--", label=f"limit, {format_size(nbytes)}")
    axes.set(xlabel="batch size", ylabel="peak memory (MiB)", xlim=(1, largest), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    if path is not None:
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot write the plot to {path}: {error}. Give another path.") from error
    return figure
