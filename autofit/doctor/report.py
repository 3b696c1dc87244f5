"""The doctor's findings as text."""

from __future__ import annotations

from typing import Iterator, Sequence

from tabulate import tabulate

from ..devices.nvidia import pool_reserve
from ..sizes import format_size
from ..version import __version__
from .diagnosis import Problem
from .facts import CardFacts, Facts

_NOTABLE_FEATURES = ("CUDA", "CUDNN", "NCCL", "MKLDNN", "INT64_TENSOR_SIZE")


def _card_rows(card: CardFacts) -> Iterator[tuple[str, str]]:
    capability = ", compute capability {}.{}".format(*card.capability) if card.capability else ""
    yield f"GPU {card.index}", card.name + capability
    if card.memory:
        free, total = card.memory
        budget = format_size(free - pool_reserve(total))
        yield "", f"{format_size(free)} free of {format_size(total)}; budget {budget}, less MXNet's CUDA context"
    for holder, used in card.holders:
        yield "", f"{holder} holds {'an unknown amount' if used is None else format_size(used)}"


def _rows(facts: Facts) -> Iterator[tuple[str, str]]:
    mxnet = facts.mxnet
    features = ", ".join(name for name in _NOTABLE_FEATURES if name in mxnet.features) or "plain build"
    yield "autofit", __version__
    yield "Python", facts.python
    yield "numpy", facts.numpy or "not installed"
    yield "MXNet", f"does not start: {mxnet.failure}" if mxnet.failure else f"{mxnet.version} ({features})"
    yield "Wheels", ", ".join(f"{name} {version}" for name, version in facts.wheels.items()) or "none"
    yield "CPU", f"budget {format_size(facts.cpu_room)}"
    yield "NVIDIA driver", facts.driver or f"none ({facts.nvml_failure or 'NVML gives no version'})"
    if facts.visible_devices is not None:
        yield "CUDA_VISIBLE_DEVICES", f"{facts.visible_devices!r} (the numbers below are nvidia-smi's)"
    for card in facts.cards:
        yield from _card_rows(card)
    if facts.cards and not mxnet.failure:
        yield "MXNet's GPUs", str(mxnet.gpus) if "CUDA" in mxnet.features else "none: for those, install mxnet-cu112"


def report(facts: Facts, problems: Sequence[Problem]) -> str:
    findings = [f"Problem: {cause}\n   Cure: {cure}" for cause, cure in problems] or ["No problems found."]
    return "\n\n".join([tabulate(list(_rows(facts)), tablefmt="plain", disable_numparse=True), *findings])
