"""The check on demand, with a row for each parameter.

The net is traced once, on a tape and a thread of its own. That graph then runs backward twice: whole, and in parts.
"""

from __future__ import annotations

import contextlib
import inspect
import random
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.gluon.loss import Loss
from mxnet.ndarray import NDArray
from tabulate import tabulate

from . import session
from .errors import UsageError
from .execution.check import Status, Verdict, made_up, sketch
from .internals import aside, blocks, nesting
from .internals.arrays import spec_of
from .internals.hooks import BackwardRequest
from .options import Options, checked_axis
from .planning.plan import Plan
from .splitting.rewrites import simplified
from .stepping.fitting import Fitting
from .stepping.runtime import Runtime
from .stepping.work import Backward, gather
from .tracing.tracer import Tracer, untraced

_OPTIONS = Options(remember=False, splits=True)
_TOLERANCE, _TOLERANCE_WITH_TEN_BITS = 1e-3, 2e-2  # half precision has as few, and so has a GPU's TF32


class Row(NamedTuple):
    name: str
    status: str  # "sound", "faulty", "sparse", "unverified" or "unused"
    add_error: float | None  # added by MXNet against summed by hand
    split_error: float | None  # in parts against whole

    @property
    def ok(self) -> bool:
        return self.status not in (Status.FAULTY.value, Status.SPARSE.value)


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row]
    split_problem: str | None  # why there are no parts, or why they do not give the whole batch's gradient

    @property
    def ok(self) -> bool:
        return self.split_problem is None and all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        table = tabulate(self.rows, ("parameter", "status", "add error", "split error"), floatfmt=".1e", missingval="-")
        return table + (f"\nThe batch cannot be split: {self.split_problem}." if self.split_problem else "")


class _Pass(NamedTuple):
    plan: Plan | None
    gradients: Mapping[Parameter, np.ndarray]  # as sketches


def _label_count(loss: Callable[..., Any]) -> int:
    """How many arguments the loss needs after the net's result."""
    is_gluons = isinstance(loss, Loss)
    parameters = inspect.signature(loss.hybrid_forward if is_gluons else loss).parameters.values()  # type: ignore[attr-defined]
    required = sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    return max(0, required - 1 - is_gluons)


def _copied(each: Any) -> Any:
    """Free of the script's tape and of its autograd graph."""
    if not isinstance(each, NDArray):
        return each
    values = each.asnumpy()
    with untraced(), mx.autograd.pause():
        if isinstance(each, mx.np.ndarray):
            return mx.np.array(values, values.dtype, each.ctx)
        return mx.nd.array(values, each.ctx, values.dtype) if each.stype == "default" else each.copy()


@contextlib.contextmanager
def _keeping_host_rng_states() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _holding(params: Sequence[Parameter]) -> Block:
    holder = Block(prefix="")
    holder.params.update({str(at): param for at, param in enumerate(params)})
    return holder


def _error(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> float | None:
    size = float(np.linalg.norm(want))
    return float(np.linalg.norm(np.subtract(got, want))) / size if size else None


class _Trial:
    """One trace of the net, and the passes over it."""

    def __init__(self, net: Block, tracer: Tracer, runtime: Runtime, fitting: Fitting) -> None:
        self._tracer, self._runtime, self._fitting = tracer, runtime, fitting
        self._params = [param for param in net.collect_params().values() if param.grad_req != "null"]
        self._heads: list[NDArray] = []
        self._head_grads: list[NDArray | None] = []

    def trace(self, args: tuple[Any, ...], loss: Callable[[Any], Any] | None, batch_axis: Any) -> None:
        # With a size set, a value that the net reads is computed by a plan, which leaves its graph on the tape.
        self._fitting.options = replace(_OPTIONS, micro_batch=1)
        with mx.autograd.record():
            result = self._tracer.enter_function(self._fitting, self._fitting.net, args, batch_axis)
            outputs = nesting.flatten(result)[0] if loss is None else nesting.flatten(loss(result))[0][:1]
        self._heads = [each for each in outputs if self._tracer.tensor_of(each).requires_grad]
        if not self._heads:
            raise UsageError("verify found no gradient to check: the result depends on no trained parameter.")
        with untraced():
            self._head_grads = [None if loss else made_up(spec_of(each), low=-0.5) for each in self._heads]
        self._runtime.tape.detach()

    def report(self) -> Report:
        others = [param for param in self._runtime.tape.params if param not in self._params]  # a loss may have its own
        with aside.leaving_no_trace(_holding(others)):
            verdicts = self._verdicts()
            whole = self._run(None, is_last=False)
            size = 1 if whole.plan is None else min(whole.plan.micro_batch, -(-whole.plan.batch // 2))
            parts = self._run(size, is_last=True)
        is_split = parts.plan is not None and len(parts.plan.sizes) > 1
        rows = []
        for param in self._params:
            want = whole.gradients.get(param, np.zeros(1))
            verdict = verdicts.get(param, Verdict(Status.UNVERIFIED if want.any() else Status.UNUSED))
            error = _error([parts.gradients[param]], [want]) if is_split and want.any() else None
            rows.append(Row(param.name, verdict.status.value, verdict.error, error))
        return Report(rows, _split_problem(whole, parts))

    def _verdicts(self) -> dict[Parameter, Verdict]:
        heads = list(map(self._tracer.tensor_of, self._heads))
        request = BackwardRequest(self._heads, self._head_grads, retain=True, train_mode=True)
        work = gather((), (), (), Backward(request, heads), False)
        leaves = {value: work.snapshot.tensor_of(value) for value in work.snapshot.leaves if value.requires_grad}
        leaves = {value: tensor for value, tensor in leaves.items() if tensor.param is not None}
        with untraced():
            found = self._runtime.check.verdicts(simplified(work.graph), leaves, work.snapshot)
        distrusted = dict.fromkeys(self._runtime.distrusted, Verdict(Status.FAULTY))
        return {**{leaves[value].param: verdict for value, verdict in found.items()}, **distrusted}

    def _run(self, micro_batch: int | None, is_last: bool) -> _Pass:
        batchnorm = "auto" if micro_batch is None else "per_micro_batch"
        self._fitting.options = replace(_OPTIONS, micro_batch=micro_batch, batchnorm=batchnorm)
        self._runtime.replan()
        params = [param for param in self._params if blocks.devices_of(param) and not blocks.is_deferred(param)]
        for param in params:
            param.zero_grad()
        mx.autograd.backward(self._heads, self._head_grads, retain_graph=not is_last)
        return _Pass(self._fitting.plan, {param: np.sum([*map(sketch, param.list_grad())], 0) for param in params})


def _split_problem(whole: _Pass, parts: _Pass) -> str | None:
    if parts.plan is None or (len(parts.plan.sizes) == 1 and parts.plan.batch > 1):
        largest = f" (the largest is {parts.plan.largest_whole})" if parts.plan and parts.plan.largest_whole else ""
        return f"every operator that its rows reach must run whole{largest}"
    if not parts.plan.is_exact:
        return "the net has live BatchNorm, which would normalise each micro-batch by itself"
    error = _error(list(parts.gradients.values()), list(whole.gradients.values())) or 0.0
    is_coarse = any(
        np.dtype(param.dtype) == np.float16 or param.list_ctx()[0].device_type == "gpu" for param in whole.gradients
    )
    if error > (_TOLERANCE_WITH_TEN_BITS if is_coarse else _TOLERANCE):
        return f"the gradient of its parts differs from the whole batch's by {error:.1e}"
    return None


def verification(net: Block, inputs: tuple[Any, ...], loss: Callable[..., Any] | None, batch_axis: Any) -> Report:
    count = max(0, len(inputs) - (0 if loss is None else _label_count(loss)))
    if not nesting.flatten(inputs[:count])[0]:
        raise UsageError("verify needs a few rows of a batch as NDArrays, then any labels that the loss takes.")
    batch_axis, inputs, default_device = checked_axis(batch_axis), nesting.mapped(_copied, inputs), mx.current_context()
    with_labels = None if loss is None else lambda result: loss(result, *inputs[count:])

    def verified() -> Report:
        with session.apart(net) as parts, mx.Context(default_device), aside.leaving_no_trace(net):
            trial = _Trial(net, *parts)
            trial.trace(inputs[:count], with_labels, batch_axis)
            return trial.report()

    with _keeping_host_rng_states():
        return aside.on_own_thread(verified)
