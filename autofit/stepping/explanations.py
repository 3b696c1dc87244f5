"""Why a plan was chosen, and why there is none. Every remedy is one that works where the user stands."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Sequence

from ..devices.host import Outside
from ..errors import DoesNotFitError, OutOfMemoryError, SplitError
from ..graph.graph import Graph
from ..graph.memory import Backend
from ..graph.operators.own import BACKWARD_TRAINS, MOMENTS
from ..history import notes
from ..history.store import cache_folder
from ..options import Options
from ..planning.accounting import bulk_of
from ..planning.drafting import is_live
from ..planning.micro_batches import MicroBatches, tilings_of
from ..planning.plan import Plan
from ..planning.program import Program
from ..planning.scheduling import schedule
from ..planning.strategies import Whole, is_impossible
from ..sizes import format_limit
from ..sizes import format_size as size
from .budget import Budget
from .describing import NOTABLY_SLOW, Solution, sizes_of

FITS = "the whole batch fits"
NO_PLAN = "No plan fits."
FAILED = "an allocation failed"
REFUSED = "the device grants less memory than before"
RELIEVED = "memory has come free"
GRAPH_OF_A_GRADIENT = (
    "The budget may be exceeded: autograd.grad with create_graph runs whole, and keeps every value and its gradient "
    'until the next backward pass. Give it fewer rows at a time, and add up the gradients with grad_req="add".'
)
_MOST_NAMES = 3


def option(name: str, value: Any) -> str:
    """As this user would write it."""
    if notes.current() is not None:
        return f"--{name.replace('_', '-')} {value}"
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"


def _name(name: str) -> str:
    return f"--{name.replace('_', '-')}" if notes.current() is not None else name


def _why_not_whole(solution: Solution) -> str:
    program, graph, budget = solution.program, solution.graph, solution.budget
    whole = schedule(graph, [Whole(graph.nodes)], replace(program.config, offloaded=frozenset())).need
    if is_impossible(whole):
        return "an array of the whole batch would have more elements than MXNet can index"
    if len(program.stages) == 1 and not program.stages[0].sizes:
        return f"{FITS}, with each array freed after its last use"
    whole = min(whole, solution.as_written or whole)
    need = budget.taken + solution.away + whole
    if need > budget.total:
        return f"the whole batch would need {size(need)}"
    if whole > budget.room - budget.unforeseen:
        return "the whole batch would leave no margin for error"
    if budget.ceiling is not None and whole > budget.ceiling:
        return "a larger size ran out of memory"
    return "this is expected to be faster than the whole batch in so little room"


def residence(away: int, backend: Backend) -> str:
    on_a_card = f"; {size(away)} of weights, gradients and optimizer state reside on the host"
    return (on_a_card if backend.gpu else "; the optimizer's state is offloaded") * bool(away)


def reason(solution: Solution, fixed: bool, asked: bool, has_failed: bool = False, has_died: bool = False) -> str:
    program = solution.program
    if fixed:
        text = f"{_name('micro_batch')} is set" + f", and {FAILED} at that size" * has_failed
    else:
        text = "recomputation was asked for" if asked else _why_not_whole(solution)
    stages = [stage for stage in program.stages if isinstance(stage, MicroBatches)]
    strips = (node for stage in stages if stage.has_halos for node in stage.nodes)
    # An RNN's flat weights are sliced with halos too.
    text += "; each sample runs in strips" * any(len(node.outputs[0].shape) > 1 for node in strips)
    text += "; the RNN runs stretch by stretch of time" * any(stage.is_a_scan for stage in stages)
    text += "; a large table runs by its columns" * any(stage.is_by_columns for stage in stages)
    for name in sorted({node.op.attrs["of"] for node in program.graph.nodes if node.op.name == MOMENTS}):
        text += (
            f"; {name} runs layer by layer, on the whole {'batch' if name == 'BatchNorm' else 'sample'}'s statistics"
        )
    text += residence(solution.away, program.config.backend)
    return text + f"; an earlier process died at a larger size (delete {cache_folder()} to forget that)" * has_died


def _persistent(budget: Budget) -> str:
    parts = {
        "parameters": budget.persistent.parameters,
        "gradients": budget.persistent.gradients,
        "optimizer state": budget.persistent.optimizer,
        "the weights of nets that are not trained": budget.persistent.other_nets,
        "the batch's inputs": budget.inputs,
        "earlier results": budget.held,
        "MXNet's own": budget.fixed_margin,
    }
    return ", ".join(f"{name} {size(count)}" for name, count in parts.items() if count)


def _give(wanted: int, capacity: int) -> str:
    if wanted > capacity:
        return f"That takes {size(wanted)}, and the device can give {size(capacity)}: use a larger one"
    return f"Give it {option('memory_limit', format_limit(wanted))}"


def _cause(program: Program) -> str:
    """A sentence with a space before it, if anything takes memory."""
    bulk = bulk_of(program)
    if bulk.stored > bulk.nbytes:
        value = bulk.largest_stored
        most = f"; the largest comes from {value.node.label}, {size(value.nbytes)}" if value and value.node else ""
        return f" At the pass's peak, {size(bulk.stored)} are values and gradients between its stages{most}."
    return f" At the pass's peak, {bulk.node.label} takes {size(bulk.nbytes)}." if bulk.node and bulk.nbytes else ""


def _cannot_be_indexed(program: Program) -> DoesNotFitError:
    nodes = [node for stage in program.stages if not stage.sizes for node in stage.nodes]
    nodes += [node for tiling in tilings_of(program) for node in tiling.usual.program.graph.nodes]
    node = max(nodes, key=lambda each: (max(math.prod(value.shape) for value in each.outputs), not each.is_view))
    return DoesNotFitError(
        f"The result of {node.label}, {size(node.outputs[0].nbytes)}, has more elements than MXNet can index. Use "
        "smaller inputs."
    )


def nothing_is_left(budget: Budget) -> DoesNotFitError:
    taken, state = budget.taken + budget.fixed_margin, budget.persistent.optimizer
    remedy = "Use a larger device" if budget.persistent.trained >= budget.capacity else f"Raise {_name('memory_limit')}"
    less_state = ", or an optimizer with less state" * (taken - state < budget.total and state > 0)
    return DoesNotFitError(
        f"No micro-batch can help: what does not depend on it takes {size(taken)} ({_persistent(budget)}), and the "
        f"budget is {size(budget.total)}. {remedy}, or use a smaller net or fewer trained parameters{less_state}."
    )


def nothing_fits(least: Solution, given: Budget, batch: int, other_remedies: str) -> DoesNotFitError:
    """`least` is the plan at the least limit that works."""
    program, budget = least.program, least.budget
    if is_impossible(program.need):
        return _cannot_be_indexed(program)
    remedy = _give(budget.total, given.capacity)
    remedy += f" (a step would then take about {least.slowdown:.0f} times as long)" * (least.slowdown > NOTABLY_SLOW)
    if (fixed := budget.persistent.trained + budget.inputs) >= given.total:
        return DoesNotFitError(
            f"No micro-batch can help: what does not depend on it takes {size(fixed)} or more ({_persistent(budget)}), "
            f"and the budget is {size(given.total)}. {remedy}, or use a smaller net or fewer trained parameters."
        )
    is_one_row = batch == 1 or (max(sizes_of(program, batch, ())) == 1 and len(program.stages) <= 2)
    what = "A batch of one" if is_one_row else f"The batch of {batch}"
    state = budget.persistent.update if least.away and not program.config.backend.gpu else 0
    less_state = ", or an optimizer with less state" * (state > program.need and budget.total - state <= given.total)
    state *= state > program.need
    update = f"or one parameter's optimizer state {size(state)} during its update, " * bool(state)
    away = f", with {size(least.away)} more offloaded" * bool(least.away)
    return DoesNotFitError(
        f"{what} does not fit: it needs {size(budget.total)} (one pass {size(program.need)}, {update}"
        f"{_persistent(budget)}, and a margin){away}, and the budget is {size(given.total)}.{_cause(program)} "
        f"{remedy}, or use smaller inputs or a smaller net{less_state}.{other_remedies}"
    )


def lacks_room_outside(nbytes: int, outside: Outside) -> str:
    return (
        f" An exact plan would fit by offloading {size(nbytes)}, but {outside.name} has room for {size(outside.free)}. "
        f"{outside.remedy}."
    )


def after_a_failure() -> str:
    return (
        " An allocation has failed in this process, and MXNet may have lost memory to that for good. A new process, "
        f"with a {_name('memory_limit')} that avoids the failure, may fit on this device."
    )


def host_is_too_small(nbytes: int, outside: Outside) -> DoesNotFitError:
    return DoesNotFitError(
        f"The weights, gradients and optimizer state do not fit the card, and the host cannot take the rest: that is "
        f"{size(nbytes)} more, and {outside.name} has room for {size(outside.free)}. {outside.remedy}, or use a "
        "smaller net or an optimizer with less state."
    )


def store_needs_the_cards(hindrance: str) -> DoesNotFitError:
    return DoesNotFitError(
        "The weights, gradients and optimizer state do not fit the cards beside the kvstore's buffers, and the store "
        f"cannot sum on the host instead: {hindrance}."
    )


def must_be_on_the_card(nbytes: int, budget: Budget) -> DoesNotFitError:
    return DoesNotFitError(
        f"Weights that reside on the host are needed whole on the card, with their gradients: that is {size(nbytes)}, "
        f"and the budget is {size(budget.total)}. No plan reaches into an autograd.Function, a custom operator, "
        "autograd.grad, DLPack or a net that is not fitted. Keep large weights out of those, or use a larger card."
    )


def update_cut_short(cause: str) -> str:
    return (
        f"{cause} during the optimizer's update, which runs in slices. Some weights, or some rows of one, may have had "
        "it and others not. Go on from the last checkpoint."
    )


def exceeded(program: Program, budget: Budget, is_fixed: bool) -> str:
    if is_impossible(program.need):
        raise _cannot_be_indexed(program)
    excess = budget.taken + budget.fixed_margin + program.need - budget.total
    which = f"at this {_name('micro_batch')} a pass" if is_fixed else "a pass"
    holders = f"{which} takes {size(program.need)}, beside" if program.need > 0 else "it holds"
    return (
        f"The budget of {size(budget.total)} is exceeded by about {size(excess)}: {holders} {_persistent(budget)}."
        f"{_cause(program)} {_give(budget.enough_for(program.need), budget.capacity)}."
    )


def overrun(peak: int, need: int, used: int, budget: Budget) -> str:
    return (
        f"The budget of {size(budget.total)} was exceeded by {size(peak - budget.total)}: forward and backward took "
        f"{size(used)} where {size(need)} was expected, beside {_persistent(budget)}. Later steps allow for that."
    )


def other_remedy(options: Options, graph: Graph) -> str:
    """For a step that no plan fits."""
    if not options.splits:
        return " Or use autofit.Trainer, which also splits the batch."
    if not all(node.op.get(BACKWARD_TRAINS, True) for node in graph.nodes):
        return " Or give backward the train_mode of record, without which BatchNorm cannot run in parts."
    if options.batchnorm != "per_micro_batch" and any(map(is_live, graph.nodes)):
        return f" Or pass {option('batchnorm', 'per_micro_batch')}, which changes the gradient."
    return ""


def is_slow(
    plan: Plan, backend: Backend, ending: int | None, capacity: int, is_fixed: bool = False, for_batchnorm: bool = False
) -> str:
    """`ending` is a limit at which it would take at most twice as long."""
    bound = f"with this {_name('micro_batch')}" if is_fixed else "in this budget"
    opening = f"To keep BatchNorm exact {bound}" if for_batchnorm else bound[0].upper() + bound[1:]
    outside = "host" if backend.gpu else "disk"
    moving = f", and moves {size(plan.moved)} to and from the {outside}" * bool(plan.moved)
    text = (
        f"{opening}, a step is expected to take {plan.slowdown:.1f} times as long as with "
        f"{'the whole batch' if is_fixed else 'enough memory'}{moving}."
    )
    if ending is not None:
        limit = option("memory_limit", format_limit(ending))
        where = limit if ending <= capacity else f"a device that can give {size(ending)}"
        text += f" With {where} it would take at most twice as long."
    fast = f" {option('batchnorm', 'per_micro_batch')} is the fast way out, and changes the gradient."
    return text + fast * for_batchnorm


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)


def mended_slopes(names: Sequence[str]) -> str:
    return (
        f"Hybridized, plain MXNet gives PReLU a wrong gradient for its slope ({some_of(names)}). autofit gives the "
        "true one, which is that of the net without hybridize(), so this run differs from a plain one."
    )


def mended_on_mkldnn(label: str, condition: str) -> str:
    return (
        f"With MKLDNN, plain MXNet gives {label} a wrong gradient {condition}. autofit gives the true "
        "one, so this run may differ from a plain one."
    )


def gave_up(cause: str, failures: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"The device has too little memory left: {failures} allocations failed in a row, although each try was smaller "
        f"({cause}). This batch has no gradient; the weights and optimizer state are those of the last step, and can "
        "be saved. Free the device, and start a new process."
    )


def lacks_devices() -> SplitError:
    return SplitError(
        "SyncBatchNorm needs the pass of each of its devices, and one is missing; plain Gluon would wait for ever. "
        "Call the net on all devices before reading a result, run backward for all of them before step(), and set "
        "num_devices to their number."
    )
