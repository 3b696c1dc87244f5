"""Live BatchNorm: its batch's statistics, and their one update of the running ones.

MXNet moves running statistics in backward, and cuDNN in forward. So a plan never shows them to the operator. It asks
for each part's mean and variance instead, and makes the update itself once the step has succeeded.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..graph.nodes import Node, Operator, Spec
from ..graph.operators.own import BACKWARD_TRAINS
from ..internals.arrays import set_values, spec_of, zeros
from ..internals.graphs import detached
from ..internals.invoking import invoke

_HAS_CUDNN = mx.runtime.Features().is_enabled("CUDNN")
_SOME_EPS = 2**-10
_WIDEN = Operator("Cast", {"dtype": "float64"})


def moves_in_forward(op: Operator, device: str) -> bool:
    return _HAS_CUDNN and device.startswith("gpu") and op.name == "BatchNorm" and not op.get("cudnn_off")


class _Seen(NamedTuple):
    count: int  # type: ignore[assignment]  # values for each channel
    mean: NDArray
    inverse_deviation: NDArray


def _read(arrays: Sequence[NDArray]) -> list[np.ndarray]:
    """Vectors on one device, fetched in one transfer."""
    dtypes = [each.dtype for each in arrays]
    widest = np.result_type(*set(dtypes))
    alike = [each if dtype == widest else each.astype(widest) for each, dtype in zip(arrays, dtypes)]
    joined = invoke(Operator("Concat", {"dim": 0}), alike)[0].asnumpy().astype(np.float64)
    return np.split(joined, np.cumsum([each.shape[0] for each in arrays])[:-1])


class Statistics:
    """What one run of a program has seen."""

    def __init__(self) -> None:
        self._seen: dict[int, dict[int, _Seen]] = {}  # by the node's origin, and the part's first row
        self._unread: dict[Spec, list[NDArray]] = {}  # running statistics for the operator to move, not the real ones

    def normalise(
        self, node: Node, op: Operator, start: int, x: NDArray, gamma: NDArray, beta: NDArray, *running: NDArray
    ) -> list[NDArray]:
        """BatchNorm's three outputs. Only a pass in predict mode reads the `running` statistics."""
        if (spec := spec_of(gamma)) not in self._unread:
            with mx.autograd.pause():
                self._unread[spec] = [zeros(spec), zeros(spec)]
        unread = list(map(detached, self._unread[spec]))  # a backward pass clears the nodes that it has read
        if BACKWARD_TRAINS in op.attrs:
            with mx.autograd.pause():
                unread = [each.copy() for each in running]
        outputs = invoke(op.with_attrs(output_mean_var=True), [x, gamma, beta, *unread])
        seen = _Seen(math.prod(node.inputs[0].shape) // math.prod(spec.shape), *map(detached, outputs[1:]))
        self._seen.setdefault(node.origin, {})[start] = seen
        return outputs

    def note(self, node: Node, mean: NDArray, inverse_deviation: NDArray) -> None:
        """Those of the whole batch."""
        self._seen[node.origin] = {0: _Seen(1, mean.detach(), inverse_deviation.detach())}

    def moments(self, node: Node, start: int, x: NDArray) -> NDArray:
        """The part's mean and mean square. Its variance is found first, which float32 can do without cancelling."""
        dtype = np.promote_types(x.dtype, np.float32)
        ones = mx.nd.ones(x.shape[node.op.get("axis")], x.context, dtype)
        with mx.autograd.train_mode():
            outputs = self.normalise(node, Operator("BatchNorm", node.op.attrs), start, x, ones, ones.copy())
        mean, inverse = (each.astype("float64") for each in outputs[1:])
        return mx.nd.stack(mean, inverse**-2 + (mean * mean - node.op.get("eps")))

    def moments_gradient(self, node: Node, start: int, x: NDArray, gradient: NDArray) -> NDArray:
        """It is affine in x, which is what a frozen BatchNorm computes fastest."""
        count, centre, _ = self._seen[node.origin][start]
        slope = gradient[1] * (2 / count)
        offset = gradient[0] / count + slope * centre.astype("float64")
        frozen = {"axis": node.op.get("axis"), "eps": _SOME_EPS, "use_global_stats": True, "fix_gamma": False}
        terms = [slope.astype(centre.dtype), offset.astype(centre.dtype), centre, mx.nd.ones_like(centre) - _SOME_EPS]
        return invoke(Operator("BatchNorm", frozen), [x, *terms])[0]

    def has_seen(self, origin: int) -> bool:
        return origin in self._seen

    def updates(self, moving: Sequence[tuple[int, Operator, NDArray, NDArray]]) -> list[tuple[NDArray, np.ndarray]]:
        """The new running means and variances, given each node's origin, operator and those two arrays, in order."""
        moving = [each for each in moving if each[0] in self._seen]
        if not moving:
            return []
        arrays = [
            array
            for origin, _, *running in moving
            for array in (*running, *(each for seen in self._seen[origin].values() for each in seen[1:]))
        ]
        is_spread = len({spec_of(running[0]).device for _, _, *running in moving}) > 1
        values = iter(_read([each.as_in_context(arrays[0].ctx) for each in arrays] if is_spread else arrays))
        latest: dict[int, tuple[NDArray, np.ndarray]] = {}
        for origin, op, *running in moving:
            before, counts = [next(values), next(values)], [seen.count for seen in self._seen[origin].values()]
            means, inverses = np.stack([[next(values), next(values)] for _ in counts], axis=1)
            device, total = str(running[0].ctx), math.fsum(counts)
            shares = np.divide(counts, total)
            mean = shares @ means
            with np.errstate(divide="ignore"):  # an overflow, which plain Gluon passes on in silence too
                variances = np.maximum(inverses**-2 - op.get("eps", 1e-3), 0)
            variance = shares @ (variances + (means - mean) ** 2)
            if moves_in_forward(op, device):  # cuDNN keeps the unbiased one
                variance *= total / max(1, total - 1)
            for array, old, new in zip(running, before, (mean, variance)):
                old, momentum = latest.get(id(array), (array, old))[1], op.get("momentum", 0.9)
                latest[id(array)] = array, momentum * old + (1 - momentum) * new
        return list(latest.values())


def apply(updates: Sequence[tuple[NDArray, np.ndarray]]) -> None:
    for array, values in updates:
        set_values(array, values.reshape(array.shape))


def coefficients(op: Operator, moments: NDArray, gamma: NDArray, beta: NDArray, *running: NDArray) -> list[NDArray]:
    """Gamma, beta, mean and variance for a frozen BatchNorm, which passes no gradient to the last two.

    So the first two carry it: they equal the real gamma and beta, and change with the statistics as the output would.
    With `running` statistics, forward has used those, and MXNet's backward pass takes them for the batch's own.
    """
    dtype, eps = gamma.dtype, op.get("eps")
    if op.get("fix_gamma") and gamma.context.device_type == "gpu":  # as the operator does there
        with mx.autograd.pause():
            gamma.detach()[:] = 1
    mean, square = moments[0], moments[1]
    variance = mx.nd.relu(square - mean * mean)
    fixed_mean, fixed_variance = mean.detach(), variance.detach()
    if running:
        fixed_mean, fixed_variance = (each.astype("float64") for each in running)
        spread = square - 2 * fixed_mean * mean
        mean, variance = fixed_mean + (mean - mean.detach()), fixed_variance + (spread - spread.detach())
    # They may be parameters whose gradients add up. The operator behind `astype` would overwrite those.
    gamma, beta = (invoke(_WIDEN, [each])[0] for each in (gamma, beta))
    scale = mx.nd.rsqrt(variance + eps) * (0 * gamma + 1 if op.get("fix_gamma") else gamma)
    made = scale * mx.nd.sqrt(fixed_variance + eps), beta - scale * (mean - fixed_mean)
    return [each.astype(dtype) for each in (*made, fixed_mean, fixed_variance)]
