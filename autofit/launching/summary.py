"""The last lines of `autofit run`: the peak against the limit, and each net's plan."""

from __future__ import annotations

from ..session import Session
from ..sizes import format_size

_MOST_PLANS = 8


def summary(session: Session) -> list[str]:
    """Empty if nothing has been planned."""
    reporter = session.runtime.reporter
    if reporter.fullest is None:
        return []
    limit = session.runtime.tracker.defaults.memory_limit
    budget = reporter.fullest.budget
    bound = f"a limit of {format_size(limit)}" if budget == limit else f"a budget of {format_size(budget)}"
    kind, peak = ("measured", session.measured_peak) if session.measured_peak else ("expected", reporter.fullest.peak)
    plans = [f"{net}: {plan.one_line()}" for net, plan in reporter.plans.items()]
    if len(plans) > _MOST_PLANS:
        plans[_MOST_PLANS:] = [f"and {len(plans) - _MOST_PLANS} more plans."]
    return [f"{kind} peak {format_size(peak)}, against {bound}.", *plans]
