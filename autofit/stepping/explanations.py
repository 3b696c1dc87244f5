"""Why a plan was chosen, and why there is none. Every remedy is one that works where the user stands."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from ..devices.host import Outside
from ..errors import DoesNotFitError, OutOfMemoryError, SplitError
from ..graph.graph import Graph
from ..graph.nodes import Node
from ..graph.operators.own import BACKWARD_TRAINS, MOMENTS
from ..history import notes
from ..history.store import cache_folder
from ..options import Options
from ..planning import costs
from ..planning.drafting import is_live
from ..planning.micro_batches import MicroBatches, tilings_of
from ..planning.plan import equal_sizes
from ..planning.program import Program
from ..planning.strategies import IMPOSSIBLE
from ..sizes import MIB
from ..sizes import format_size as size
from .budget import Budget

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


def sizes_of(program: Program, batch: int, other_batches: Sequence[int]) -> tuple[int, ...]:
    """Those of the most finely cut stage, in rows of the batch."""
    cut = [sizes for stage in program.stages if (sizes := stage.sizes) and not stage.nodes[0].columns]
    own = [sizes for sizes in cut if sum(sizes) == batch]
    finer = [equal_sizes(batch, min(batch, len(sizes))) for sizes in cut if sum(sizes) not in (batch, *other_batches)]
    return max(own or finer or [(batch,)], key=len)


def stages_of(program: Program) -> Iterator[str]:
    for stage in program.stages:
        first, last = stage.nodes[0], stage.nodes[-1]
        span = first.label if first is last else f"{len(stage.nodes)} operators, {first.label} to {last.label}"
        is_offloaded = any(value in program.config.offloaded for node in stage.nodes for value in node.outputs)
        yield f"{stage.describe()}{', offloaded' * is_offloaded}: {span}"


def _largest(nodes: Sequence[Node]) -> str:
    node = max((each for each in nodes if not each.is_view), key=lambda each: each.outputs[0].nbytes, default=None)
    return "" if node is None else f"{node.label}, {size(node.outputs[0].nbytes)}"


def largest_whole(program: Program) -> str:
    return _largest([node for stage in program.stages if not stage.sizes for node in stage.nodes])


def _largest_of_all(program: Program) -> str:
    nodes = [node for tiling in tilings_of(program) for node in tiling.usual.program.graph.nodes]
    return _largest([*(node for stage in program.stages if not stage.sizes for node in stage.nodes), *nodes])


def reason(
    program: Program, whole: int, budget: Budget, fixed: bool, asked: bool, has_failed: bool, has_died: bool
) -> str:
    """`whole` is the need without a plan."""
    if fixed:
        text = f"{_name('micro_batch')} is set" + f", and {FAILED} at that size" * has_failed
    elif asked:
        text = "recomputation was asked for"
    elif whole <= budget.room and (has_failed or has_died):
        text = "a larger size ran out of memory"
    elif len(program.stages) == 1 and not program.stages[0].sizes:
        text = "the whole batch fits, with each array freed after its last use"
    elif whole >= IMPOSSIBLE:
        text = "an array of the whole batch would have more elements than MXNet can index"
    else:
        text = f"the whole batch would need {size(budget.taken + whole)}"
    stages = [stage for stage in program.stages if isinstance(stage, MicroBatches)]
    text += "; each sample runs in strips" * any(stage.has_halos for stage in stages)
    text += "; the RNN runs stretch by stretch of time" * any(stage.is_a_scan for stage in stages)
    text += "; a large table runs by its columns" * any(stage.is_by_columns for stage in stages)
    for name in sorted({node.op.attrs["of"] for node in program.graph.nodes if node.op.name == MOMENTS}):
        text += (
            f"; {name} runs layer by layer, on the whole {'batch' if name == 'BatchNorm' else 'sample'}'s statistics"
        )
    return text + f"; an earlier process died at a larger size (delete {cache_folder()} to forget that)" * has_died


def residence(nbytes: int) -> str:
    return f"; {size(nbytes)} of weights, gradients and optimizer state reside on the host" * bool(nbytes)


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


def more_memory(budget: Budget, need: int) -> str:
    wanted = budget.enough_for(need)
    if wanted > budget.capacity:
        return f"That takes {size(wanted)}, and the device can give {size(budget.capacity)}: use a larger one"
    return f"Give it {option('memory_limit', f'{-(-wanted // MIB)}MiB')}"


def nothing_is_left(budget: Budget) -> DoesNotFitError:
    taken, state = budget.taken + budget.fixed_margin, budget.persistent.optimizer
    remedy = "Use a larger device" if budget.persistent.trained >= budget.capacity else f"Raise {_name('memory_limit')}"
    less_state = ", or an optimizer with less state" * (taken - state < budget.total and state > 0)
    return DoesNotFitError(
        f"No micro-batch can help: what does not depend on it takes {size(taken)} ({_persistent(budget)}), and the "
        f"budget is {size(budget.total)}. {remedy}, or use a smaller net or fewer trained parameters{less_state}."
    )


def nothing_fits(leanest: Program, budget: Budget, batch: int, forbidden: str) -> DoesNotFitError:
    if budget.persistent.trained + budget.inputs >= budget.total:
        return nothing_is_left(budget)
    if leanest.need >= IMPOSSIBLE:
        return DoesNotFitError(
            f"{_largest_of_all(leanest)}, has more elements than MXNet can index. Use smaller inputs."
        )
    is_one_row = batch == 1 or (max(sizes_of(leanest, batch, ())) == 1 and len(leanest.stages) <= 2)
    what = "A batch of one" if is_one_row else f"The batch of {batch}"
    return DoesNotFitError(
        f"{what} does not fit: it needs {size(budget.taken + budget.fixed_margin + leanest.need)} (one pass "
        f"{size(leanest.need)}, {_persistent(budget)}), and the budget is {size(budget.total)}. Its largest array "
        f"comes from {_largest_of_all(leanest)}. {more_memory(budget, leanest.need)}, or use smaller inputs or a "
        f"smaller net.{forbidden}"
    )


def lacks_room_outside(nbytes: int, outside: Outside) -> str:
    return (
        f" An exact plan would fit by offloading {size(nbytes)}, but {outside.name} has room for {size(outside.free)}. "
        f"{outside.remedy}."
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


def exceeded(program: Program, budget: Budget) -> str:
    excess = budget.taken + budget.fixed_margin + program.need - budget.total
    return (
        f"The budget of {size(budget.total)} is exceeded by about {size(excess)}: the leanest plan takes "
        f"{size(program.need)}, most of all for {_largest_of_all(program)}, beside {_persistent(budget)}. "
        f"{more_memory(budget, program.need)}."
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


def slowdown(program: Program) -> float:
    return costs.of_program(program) / costs.of_plain_gluon(program.graph, program.config.backend)


def is_slow(program: Program, is_fixed: bool) -> str:
    bound = f"with this {_name('micro_batch')}" if is_fixed else "in this budget"
    outside = "host" if program.config.backend.gpu else "disk"
    moving = f", and moves {size(program.demand.moved)} to and from the {outside}" * bool(program.demand.moved)
    return (
        f"To keep BatchNorm exact {bound}, a step is expected to take {slowdown(program):.1f} times as long as "
        f"with {'the whole batch' if is_fixed else 'enough memory'}{moving}. "
        f"{option('batchnorm', 'per_micro_batch')} is the fast way out, and changes the gradient."
    )


def mended_slopes(names: Sequence[str]) -> str:
    which = ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return (
        f"Hybridized, plain MXNet gives PReLU a wrong gradient for its slope ({which}). autofit gives the true one, "
        "which is that of the net without hybridize(), so this run differs from a plain one."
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
