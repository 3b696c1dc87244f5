"""Memory from trial runs: of 2 to 4 rows or, for a net that has no graph to simulate, of as many as it takes."""

from __future__ import annotations

import contextlib
import math
import threading
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import mxnet as mx

from ..devices import device_of
from ..devices.base import Meter
from ..devices.recovery import AllocationFailed, attempt, settle, shed_caches, wait
from ..errors import AutofitError, DoesNotFitError, UsageError
from ..internals import aside, blocks, graphs, native, parameters
from ..internals.nesting import flatten, nbytes
from ..internals.storage import without_collecting
from ..membership import recomputing
from ..sizes import MIB, format_size
from ..tracing.tracer import untraced
from .graph import brief
from .inputs import Inputs
from .simulation import Simulation
from .step import Loop, Step
from .usage import Usage
from .weights import Weight, weight_of

SIZES = (2, 3, 4)
_LOW, _HIGH = SIZES[0], SIZES[-1]
_ENOUGH_ACTIVATIONS, _MOST_ROWS = 64 * MIB, 16384  # for the trials of a net without a graph
_MOST_PASSES = 10
_TRY_SHAPES = 'For a model larger than this machine, use the method "shapes".'


@dataclass(frozen=True)
class Measured:
    inputs: Inputs
    weights: Sequence[Weight]
    points: Mapping[int, Usage]


class Trials:
    """With a simulation to correct they run plain Gluon, and leave recomputation and kept outputs to it."""

    def __init__(self, step: Step, ctx: mx.Context, loop: Loop, simulation: Simulation | None) -> None:
        self._step, self._ctx, self._simulation = step, ctx, simulation
        self._loop = loop._replace(recompute=False, keep_outputs=False) if simulation else loop
        self._shares_workspace = loop.recompute
        self._params, self._blocks = list(step.collect_params().values()), blocks.walk(step)
        self._cancelled = threading.Event()

    def _takes_gradient(self, array: mx.nd.NDArray) -> bool:
        return self._loop.recompute or graphs.is_in_graph(array)  # to ask a deferred array would be to compute it

    def _forward(self, args: Sequence[Any]) -> tuple[list[mx.nd.NDArray], list[mx.nd.NDArray]]:
        """The losses, and the outputs that the loop holds."""
        if self._cancelled.is_set():
            raise KeyboardInterrupt
        with mx.autograd.record() if self._loop.training else mx.autograd.pause():
            outputs = self._step.outputs(args)
            losses = self._step.losses(outputs, args, self._takes_gradient)
        return losses, flatten(outputs)[0] if self._loop.keep_outputs or not self._loop.training else []

    def _has_independent_rows(self, inputs: Inputs) -> bool:
        """Then the order of the rows does not change the sum of the outputs."""
        orders = range(_HIGH), range(_HIGH)[::-1]
        results = (flatten(self._step.outputs(inputs.batch(order, self._ctx)))[0] for order in orders)
        first, second = (sum(float(abs(each.asnumpy()).sum()) for each in outputs) for outputs in results)
        return math.isclose(first, second, rel_tol=1e-5)

    def _along_the_batch(self, readings: Sequence[Inputs], initialisation: blocks.Initialisation) -> Inputs:
        """The first reading whose rows are independent; failing that, the first that runs."""
        runs = []
        for inputs in readings if len(readings) > 1 else ():
            try:
                with attempt():
                    self._forward(inputs.batch(range(_LOW), self._ctx))
                    if self._has_independent_rows(inputs):
                        return inputs
                runs.append(inputs)
            except AllocationFailed:
                raise
            except Exception:  # the net objects to these axes
                pass
            initialisation.undo()  # a wrong guess may have given the parameters wrong shapes
        return (runs or readings)[0]

    def _warm_up(self, inputs: Inputs) -> None:
        """Only a first pass initialises parameters and loads cuDNN's kernels."""
        with attempt():
            losses, _ = self._forward(inputs.batch(range(_LOW), self._ctx))
            if self._loop.training and self._ctx.device_type == "gpu":
                mx.autograd.backward(losses)

    def _one_pass(self, args: Sequence[Any], meter: Meter) -> tuple[int, int, int]:
        """What is held after forward, the outputs' size, and how often the meter saw the half that has the peak."""
        device = device_of(self._ctx)
        glances = device.glances
        losses, outputs = self._forward(args)
        if not self._loop.recompute:  # there a wait would run the forward pass apart from the plan
            settle(self._ctx)
        held, size = meter.now(), nbytes(outputs, as_dense=True)
        if self._loop.training:
            glances = device.glances
            mx.autograd.backward(losses)
        wait()
        glances = device.glances - glances
        del losses, outputs
        settle(self._ctx)
        return held, size, glances

    def _measure(self, inputs: Inputs, rows: int, copies: int) -> Usage:
        """The memory that a batch takes in a steady loop."""
        device, args = device_of(self._ctx), inputs.batch(range(rows), self._ctx)
        shed_caches(self._ctx, self._blocks)
        # Old arrays that were collected during the measurement would hide as much of it.
        with without_collecting(), attempt(), device.meter() as meter:
            first_held, outputs, _ = self._one_pass(args, meter)
            # Again, to meet the caches and workspaces that the first pass has left, and until no brief peak is missed.
            glances = 0
            for _ in range(_MOST_PASSES):
                held, _, more = self._one_pass(args, meter)
                if (glances := glances + more) >= device.enough_glances:
                    break
            peak, resident, workspace = meter.peak(), meter.now(), native.workspaces(self._ctx).nbytes()
            blocks.drop_compiled(self._blocks)
            settle(self._ctx)
            cached = max(0, meter.now() - workspace)
        # static_alloc keeps all, so there only the first pass tells forward's share.
        held = first_held if blocks.allocates_statically(self._blocks) else held
        usage = Usage(peak, max(held, workspace), max(resident, workspace), cached, workspace, outputs)
        return usage.with_workspace(workspace * copies)

    def _measure_all(self, inputs: Inputs, copies: int) -> dict[int, Usage]:
        points = {rows: self._measure(inputs, rows, copies) for rows in SIZES}
        rows, room = _HIGH, device_of(self._ctx).room()
        while self._simulation is None and 4 * rows <= _MOST_ROWS:
            usage = points[rows]
            moving = (usage.peak if self._loop.recompute else usage.held) - usage.cached - usage.workspace
            if moving + inputs.nbytes(rows) > _ENOUGH_ACTIVATIONS or 4 * (usage.peak + inputs.nbytes(rows)) > room // 2:
                break
            rows *= 4
            points[rows] = self._measure(inputs, rows, copies)
        return points

    def _without_trace(self, readings: Sequence[Inputs], copies: int) -> Measured:
        step, ctx = self._step, self._ctx
        with contextlib.ExitStack() as stack:
            # MXNet prints the shapes of all arguments for each wrong guess at the batch axis.
            with untraced():
                with attempt():
                    aside.prepare(ctx)
                shed_caches(ctx, self._blocks)  # a static graph would draw from the script's generator
                stack.callback(shed_caches, ctx, self._blocks)
                stack.enter_context(parameters.filled_with_zeros(self._params, ctx))
                stack.enter_context(blocks.restored(step))
                inputs = self._along_the_batch(readings, stack.enter_context(aside.leaving_no_trace(step)))
                self._warm_up(inputs)
            with recomputing(step.net) if self._loop.recompute else untraced():
                points = self._measure_all(inputs, copies)
            present = ((param, blocks.arrays_on(param, ctx)[0]) for param in self._params)
            weights = [weight_of(param, data.shape, data.dtype) for param, data in present if data is not None]
            return Measured(inputs, weights, points)

    def _refuse_if_too_large(self, inputs: Inputs, weights: Sequence[Weight]) -> None:
        """On a CPU, a trial that is too large would end in the kernel killing the process."""
        if self._ctx.device_type == "gpu" and not 0 <= self._ctx.device_id < mx.context.num_gpus():
            raise UsageError(f'MXNet sees no {self._ctx}. Run `autofit doctor`, or use the method "shapes".')
        present = {param.name for param in self._params if blocks.arrays_on(param, self._ctx)[0] is not None}
        need = inputs.nbytes(_HIGH) + sum(
            each.nbytes * (1 + each.trained) for each in weights if each.name not in present
        )
        if self._simulation is not None:
            usage = self._simulation.as_tried(_HIGH)
            need += usage.with_workspace(usage.workspace // self._simulation.copies).peak
        wait()
        if need > (room := device_of(self._ctx).room()):
            sizes = f"{format_size(need)}, and {self._ctx} has {format_size(room)}"
            raise DoesNotFitError(f"A trial run needs {sizes}. {_TRY_SHAPES}")

    def run(self, readings: Sequence[Inputs], weights: Sequence[Weight]) -> Measured:
        self._refuse_if_too_large(readings[0], weights)
        copies = 1 if self._shares_workspace else native.workspaces(self._ctx).copies
        try:
            return aside.on_own_thread(lambda: self._without_trace(readings, copies), self._cancelled.set)
        except AllocationFailed as failure:
            raise DoesNotFitError(f"A trial run found no memory ({failure.cause}). {_TRY_SHAPES}") from failure
        except AutofitError:
            raise
        except Exception as error:
            shapes = ", ".join(str(one.shape) for one in readings[0].each)
            raise UsageError(
                f"The {self._step.subject} fails on inputs of shape {shapes} at batch sizes {_LOW} to {_HIGH}: "
                f"{brief(error)}. Check them, and the batch axis."
            ) from error
