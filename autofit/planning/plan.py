"""What autofit has decided for a call, as the user sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..sizes import format_size

_MOST_STAGES_SHOWN = 12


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
    stages: tuple[str, ...] = field(default=(), compare=False)
    largest_whole: str = field(default="", compare=False)
    is_exact: bool = True

    @property
    def batch(self) -> int:
        return sum(self.sizes)

    @property
    def micro_batch(self) -> int:
        return max(self.sizes)

    def _shape(self) -> str:
        parts = "whole" if len(self.sizes) == 1 else f"{len(self.sizes)} parts"
        return f"{self.micro_batch} ({parts}{', recomputed' if self.recompute else ''})"

    def one_line(self) -> str:
        return (
            f"batch {self.batch}, micro-batch {self._shape()}, peak {format_size(self.peak)}, "
            f"budget {format_size(self.budget)}: {self.reason}"
        )

    def __str__(self) -> str:
        stages = [(f"stage {number}", text) for number, text in enumerate(self.stages, 1)]
        if len(stages) > _MOST_STAGES_SHOWN:
            half = _MOST_STAGES_SHOWN // 2
            stages[half:-half] = [("...", f"{len(stages) - 2 * half} more stages")]
        lines = [
            ("net", self.net),
            ("batch", str(self.batch)),
            ("micro-batch", self._shape()),
            ("expected peak", format_size(self.peak)),
            ("budget", format_size(self.budget)),
            ("why", self.reason),
            *stages,
            ("largest whole", self.largest_whole),
        ]
        return "\n".join(f"{label + ':':16}{text}" for label, text in lines if text)
