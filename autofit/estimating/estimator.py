"""From a net and its inputs to an estimate."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, Sequence

import mxnet as mx
from mxnet.gluon import Block

from ..devices.backends import backend_of
from ..errors import DoesNotFitError, UsageError
from ..internals import parameters
from .correcting import corrected
from .graph import NoGraphError, along_the_batch
from .inputs import Inputs, is_shape, readings_of
from .measuring import Trials
from .result import Estimate, Model
from .simulation import Simulation
from .step import Loop, Step, by_position
from .usage import interpolated
from .weights import Weights, known_weights


def _optimizer(optimizer: Any, params: Mapping[str, Any] | None) -> mx.optimizer.Optimizer:
    if isinstance(optimizer, mx.optimizer.Optimizer):
        if params:
            raise UsageError("optimizer_params goes with an optimizer's name: leave it out, or give the name.")
        return optimizer
    known = mx.optimizer.Optimizer.opt_registry
    if str(optimizer or "sgd").lower() not in known:
        raise UsageError(f"No optimizer is named {optimizer!r}: give one of {', '.join(sorted(known))}.")
    try:
        return mx.optimizer.create(optimizer or "sgd", **(params or {}))
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"The optimizer does not take {params!r} ({error}): check its arguments.") from error


def _context(net: Block, inputs: Inputs, ctx: mx.Context | None) -> mx.Context:
    if ctx is not None and not isinstance(ctx, mx.Context):
        raise UsageError(f"ctx must be one device, such as mx.gpu(0), not {ctx!r}.")
    of_net = parameters.home_of(list(net.collect_params().values()))
    of_inputs = next((one.array.context for one in inputs.each if one.array is not None), None)
    return ctx or of_net or of_inputs or mx.current_context()


def estimate(
    net: Block,
    *inputs: Any,
    optimizer: str | mx.optimizer.Optimizer | None = None,
    optimizer_params: Mapping[str, Any] | None = None,
    method: str | None = None,
    training: bool = True,
    recompute: bool = False,
    keep_outputs: bool = False,
    batch_axis: Any = None,
    dtype: Any = "float32",
    nonzeros: int | Sequence[int | None] | None = None,
    ctx: mx.Context | None = None,
    named: Mapping[str, Any] | None = None,
    loss: Callable[..., Any] | None = None,
    labels: Any = (),
) -> Estimate:
    """The memory that this loop takes at any batch size, by default with a softmax cross-entropy:

        with autograd.record():
            loss = loss_fn(net(*inputs), labels)
        loss.backward()
        trainer.step(batch_size)

    `inputs` are the net's arguments, as a sample batch or as shapes that include the batch axis. `method` is
    "measured", from trial runs that leave the net as it was, or "shapes", which allocates nothing; by default it is
    the first, unless the trials would not fit. `dtype` and `nonzeros` describe inputs given as shapes: one value for
    all, or one for each. `keep_outputs` is for a loop that holds on to the net's outputs, as for a metric.
    `named` gives further inputs by the names of the net's arguments. `loss` takes the net's result and the `labels`.

        found = autofit.estimate(net, (1, 3, 224, 224), optimizer="adam")
        print(found.peak_bytes(64), found.max_batch("8GiB"))
    """
    if not isinstance(net, Block):
        raise UsageError(f"estimate takes a Gluon block first, not {type(net).__name__}.")
    if method not in (None, "measured", "shapes"):
        raise UsageError(f'method must be "measured" or "shapes", not {method!r}.')
    if recompute and not training:
        raise UsageError("Inference keeps no activations to recompute: ask for one or the other.")
    labels = list(labels) if isinstance(labels, (list, tuple)) and not is_shape(labels) else [labels]
    if (labels or loss is not None) and not callable(loss):
        raise UsageError("loss must be a function of the net's result and the labels, such as gluon.loss.L2Loss().")
    if not isinstance(named or {}, Mapping):
        raise UsageError('named must be a dict from names to inputs, such as {"valid_length": (1,)}.')
    step = Step(net, loss, len(labels))
    updater = _optimizer(optimizer, optimizer_params)
    readings = readings_of([*by_position(net, inputs, named or {}), *labels], batch_axis, dtype, nonzeros)
    ctx = _context(net, readings[0], ctx)
    weights = known_weights(list(step.collect_params().values()))
    loop = Loop(bool(training), bool(recompute), bool(keep_outputs))
    backend = backend_of(ctx)
    with_state = functools.partial(Weights, optimizer=updater, backend=backend)
    try:
        reading, graph = along_the_batch(step, readings, training)
    except NoGraphError:
        if method == "shapes":
            raise
        found = Trials(step, ctx, loop, None).run(readings, weights)
        model = Model(found.inputs, with_state(found.weights), functools.partial(interpolated, found.points))
        return Estimate(model, loop, tuple(found.points))

    simulation = Simulation(graph, backend, loop)
    weights = list({weight.name: weight for weight in (*weights, *graph.weights)}.values())
    simulated = Estimate(Model(reading, with_state(weights), simulation.usage, simulation), loop)
    if method == "shapes":
        return simulated
    try:
        found = Trials(step, ctx, loop, simulation).run([reading], weights)
    except DoesNotFitError:
        if method == "measured":
            raise
        return simulated
    usage = functools.partial(corrected, simulation, found.points)
    return Estimate(Model(reading, with_state(found.weights), usage, simulation), loop, tuple(found.points))
