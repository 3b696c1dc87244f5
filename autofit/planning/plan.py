"""What autofit has decided for a call, as the user sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..sizes import format_size


def equal_sizes(rows: int, parts: int) -> tuple[int, ...]:
    size, larger = divmod(rows, parts)
    return (size + 1,) * larger + (size,) * (parts - larger)


def part_sizes(rows: int, most_parts: int) -> list[int]:
    """Each size that the largest of 2 to `most_parts` equal parts can have, rising."""
    sizes, size = [], rows
    while size > 1 and (parts := -(-rows // (size - 1))) <= most_parts:
        sizes.append(size := -(-rows // parts))
    return sizes[::-1]


def sizes_in_multiples(rows: int, most: int, multiple: int) -> tuple[int, ...]:
    """Nearly equal ones, none over `most`. Only the last may be no multiple."""
    tiles = -(-rows // multiple)
    *first, _ = (multiple * size for size in equal_sizes(tiles, -(-tiles // (most // multiple))))
    return (*first, rows - sum(first))


def fixed_sizes(rows: int, size: int) -> tuple[int, ...]:
    full, rest = divmod(rows, size)
    return (size,) * full + (rest,) * bool(rest)


@dataclass(frozen=True)
class Plan:
    """How a batch is run. Sizes are in bytes, for one device."""

    sizes: tuple[int, ...]  # the rows of each micro-batch, in the most finely cut stage
    recompute: bool
    peak: int  # expected
    budget: int
    reason: str
    net: str = field(default="", compare=False)
    stages: tuple[str, ...] = field(default=(), compare=False)  # a line for each group of them
    parts: str = field(default="", compare=False)  # how they are cut, in a few words
    largest_whole: str = field(default="", compare=False)
    is_exact: bool = True
    strategy: str = "whole"
    slowdown: float = field(default=1.0, compare=False)  # a step's time over plain Gluon's, by the planner's model
    moved: int = 0  # to and from the host or the disk, in each step
    offloaded: int = 0  # the most that lies there at one time

    @property
    def is_untouched(self) -> bool:
        """Whether the step runs as the script wrote it."""
        return not self.stages and not self.offloaded

    @property
    def is_plain(self) -> bool:
        """Whether nothing is cut, recomputed or moved."""
        return self.strategy == "whole" and not self.offloaded

    @property
    def batch(self) -> int:
        return sum(self.sizes)

    @property
    def micro_batch(self) -> int:
        return max(self.sizes)

    def _shape(self) -> str:
        parts = f"{len(self.sizes)} parts" if len(self.sizes) > 1 else self.parts or "whole"
        return f"{self.micro_batch} ({parts}{', recomputed' * self.recompute}{', offloaded' * bool(self.moved)})"

    def one_line(self) -> str:
        time = f", expected time {self.slowdown:.1f} x plain" * (not self.is_plain)
        return (
            f"batch {self.batch}, micro-batch {self._shape()}, peak {format_size(self.peak)}, "
            f"budget {format_size(self.budget)}{time}: {self.reason}"
        )

    def __str__(self) -> str:
        lines = [
            ("net", self.net),
            ("batch", str(self.batch)),
            ("micro-batch", self._shape()),
            ("strategy", self.strategy),
            ("expected peak", format_size(self.peak)),
            ("budget", format_size(self.budget)),
            ("expected time", f"{self.slowdown:.1f} times plain Gluon's"),
            ("moved a step", self.moved and format_size(self.moved)),
            ("offloaded", self.offloaded and format_size(self.offloaded)),
            ("why", self.reason),
            *((f"group {number}", text) for number, text in enumerate(self.stages, 1)),
            ("largest whole", self.largest_whole),
        ]
        return "\n".join(f"{label + ':':16}{text}" for label, text in lines if text)
