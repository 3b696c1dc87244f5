"""Operators on many weights at once, as simpler ones that can be cut.

From `src/operator/optimizer_op.cc`, `contrib/multi_lamb.cc` and `contrib/adamw.cc`.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, Optional, Sequence

from mxnet.ndarray import NDArray

from ..graph.nodes import Operator
from .rules import SUM_OF_SQUARES

Run = Callable[[Operator, Sequence[NDArray], Sequence[NDArray]], Sequence[NDArray]]
"""Runs an operator on its inputs, into the outputs that are given or into new ones."""
Results = Optional[Sequence[NDArray]]


def _groups(inputs: Sequence[NDArray], count: int) -> list[Sequence[NDArray]]:
    size = len(inputs) // count
    return [inputs[at * size : (at + 1) * size] for at in range(count)]


def _some(op: Operator, *names: str) -> dict[str, Any]:
    return {name: op.attrs[name] for name in names if name in op.attrs}


def _picked(op: Operator, at: int, names: Mapping[str, str]) -> dict[str, Any]:
    """One weight's numbers, under their new names."""
    return {new: op.get(old)[at] for old, new in names.items()}


def _sgd(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    is_preloaded = op.name.startswith("preloaded")
    if (count := op.get("num_weights")) == 1:
        return None
    for at, group in enumerate(_groups(inputs[:-2] if is_preloaded else inputs, count)):
        rates = [each._slice(at, at + 1) for each in inputs[-2:] if is_preloaded]
        numbers = {} if is_preloaded else {name: (op.get(name)[at],) for name in ("lrs", "wds")}
        run(op.with_attrs(num_weights=1, **numbers), [*group, *rates], [outputs[at]])
    return outputs


def _adamw(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    shared = _some(op, "beta1", "beta2", "epsilon", "clip_gradient")
    for at, group in enumerate(_groups(inputs[:-1], len(outputs))):
        own = _picked(op, at, {"lrs": "lr", "wds": "wd", "etas": "eta"})
        run(Operator(op.name.replace("_multi", ""), {**shared, **own}), [*group, inputs[-1]], [outputs[at]])
    return outputs


def _root(run: Run, array: NDArray) -> NDArray:
    return run(Operator("sqrt"), [array], ())[0]


def _lamb(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    """`mp_lamb_update_phase2` would leave the master copy as it was, so that gets the plain operator."""
    name = "mp_lamb_update_phase1" if "_mp_" in op.name else "lamb_update_phase1"
    shared = _some(op, "beta1", "beta2", "epsilon", "bias_correction", "rescale_grad", "clip_gradient")
    for at, group in enumerate(_groups(inputs, len(outputs))):
        first = Operator(name, {**shared, **_picked(op, at, {"step_count": "t", "wds": "wd"})})
        (direction,) = run(first, group, ())
        squares = [run(SUM_OF_SQUARES, [each], ())[0] for each in (group[0], direction)]
        own = {**_some(op, "lower_bound", "upper_bound"), **_picked(op, at, {"learning_rates": "lr"})}
        norms = [_cast(run, _root(run, each), direction) for each in squares]
        masters = group[4:]
        (weight,) = run(
            Operator("lamb_update_phase2", own), [*(masters or group[:1]), direction, *norms], masters or [outputs[at]]
        )
        if masters:
            run(Operator("Cast", {"dtype": outputs[at].dtype.__name__}), [weight], [outputs[at]])
    return outputs


def _cast(run: Run, array: NDArray, like: NDArray) -> NDArray:
    return run(Operator("Cast", {"dtype": like.dtype.__name__}), [array], ())[0]


def _sums_of_squares(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    if len(inputs) == 1:
        return None
    return run(Operator("Concat", {"dim": 0}), [run(SUM_OF_SQUARES, [each], ())[0] for each in inputs], outputs)


def _all_finite(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    goes_on = not op.flag("init_output", True)
    if op.name == "all_finite" and not goes_on:
        return None
    flags = [*(run(Operator("all_finite"), [each], ())[0] for each in inputs), *outputs[:goes_on]]
    return run(Operator("min"), run(Operator("Concat", {"dim": 0}), flags, ()), outputs)


def _zeros_like(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    """Its input need not come to the card."""
    like = inputs[0]
    return run(Operator("_zeros", {"shape": like.shape, "ctx": like.ctx, "dtype": like.dtype.__name__}), (), outputs)


def _reset(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    for array in inputs:
        _zeros_like(run, op, [array], [array])
    return ()


_SGD = [
    f"{loaded}multi_{mp}sgd{mom}_update" for loaded in ("", "preloaded_") for mp in ("", "mp_") for mom in ("", "_mom")
]
_RULES: dict[str, Callable[[Run, Operator, Sequence[NDArray], Sequence[NDArray]], Results]] = {
    **dict.fromkeys(_SGD, _sgd),
    **dict.fromkeys(("_multi_adamw_update", "_multi_mp_adamw_update"), _adamw),
    **dict.fromkeys(("_multi_lamb_update", "_multi_mp_lamb_update"), _lamb),
    **dict.fromkeys(("all_finite", "multi_all_finite"), _all_finite),
    "multi_sum_sq": _sums_of_squares,
    "reset_arrays": _reset,
    "zeros_like": _zeros_like,
}


def run_decomposed(run: Run, op: Operator, inputs: Sequence[NDArray], outputs: Sequence[NDArray]) -> Results:
    """The results, or None if the operator is as simple as it gets."""
    rule = _RULES.get(op.name)
    lacks_targets = op.name.endswith("_update") and not outputs
    return None if rule is None or lacks_targets else rule(run, op, inputs, outputs)
