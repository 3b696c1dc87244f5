"""What a step that has not run would do: under its budget, and under every other limit."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

from ..errors import DoesNotFitError
from ..internals.storage import without_collecting
from ..planning.plan import Plan
from ..splitting.assignment import assign_rows
from ..tracing.tape import Tensor
from . import explanations
from .choosing import Chooser
from .runner import Runner
from .situations import Situation
from .work import Backward, Work, gather

_POINTS = 7


class Prospect(NamedTuple):
    """Of the nets that share a step on one device."""

    title: str
    text: str  # the plan, or why none fits
    budget: int
    is_on_a_card: bool
    curve: Sequence[Plan]  # by rising limits


def _prospect(
    runner: Runner, work: Work, group: frozenset[str], needs: dict[str, int], untouched: dict[str, Plan]
) -> Prospect | None:
    chooser, reporter, invocations = Chooser(runner.runtime), runner.runtime.reporter, work.snapshot.invocations
    batches = assign_rows(work.graph.on_devices(group)).batches
    if not batches:
        return None
    numbers = [number for number in batches if invocations[number].is_net] or list(batches)[:1]
    names = " and ".join(dict.fromkeys(invocations[number].name or "the model" for number in numbers))
    situation = Situation(runner.runtime, work, group)
    device, outlook = situation.device, situation.outlook()
    outlook, plan = replace(outlook, as_written=needs.get(device)), untouched.get(device)
    curve: list[Plan] = []
    with reporter.progress(
        lambda: f"planning {names} under limit {min(len(curve) + 1, _POINTS)} of {_POINTS}"
    ), without_collecting():
        for each in outlook.curve(batches[numbers[0]], _POINTS):
            curve.append(each)
    try:
        if plan is None:
            _, decisions = chooser.decisions(work)
            plan = next(each.choice.plans[numbers[0]] for each in decisions if device in each.devices)
        text = str(replace(plan, net=names))
    except DoesNotFitError as error:
        text = f"{explanations.NO_PLAN} {error}"
    return Prospect(f"{names}, {device}", text, outlook.budget.total, outlook.backend.gpu, curve)


def prospects(runner: Runner, targets: Sequence[Tensor], backward: Backward | None) -> list[Prospect]:
    """The step cannot go on afterwards."""
    heads = backward.heads if backward else ()
    needs, untouched = runner.eager.outlook(backward.calls if backward else (), heads)
    runner.roll_back()
    work = gather(targets, (), (), backward, False)
    return list(filter(None, (_prospect(runner, work, group, needs, untouched) for group in work.device_groups)))
