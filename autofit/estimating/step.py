"""The step that is estimated: a net, and its loss."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.ndarray import NDArray

from ..errors import UsageError
from ..internals.nesting import flatten


class Loop(NamedTuple):
    training: bool
    recompute: bool
    keep_outputs: bool


def _cross_entropy(output: NDArray) -> NDArray:
    """As Gluon's loss computes it. An output with one axis is a loss already."""
    if output.ndim < 2:
        return output
    labels = mx.nd.zeros(output.shape[:-1], output.context, output.dtype)
    return (-mx.nd.pick(output.log_softmax(), labels, keepdims=True)).mean(axis=0, exclude=True)


class Step(Block):
    """A block, so that whatever restores the net also restores a loss that is one. It takes the labels last."""

    def __init__(self, net: Block, loss: Callable[..., Any] | None, label_count: int) -> None:
        super().__init__(prefix="")
        self.net, self.loss, self._label_count = net, loss, label_count
        self.subject = "net" if loss is None else "net or the loss"  # of an error

    def outputs(self, args: Sequence[Any]) -> Any:
        return self.net(*args[: len(args) - self._label_count])

    def losses(self, outputs: Any, args: Sequence[Any], takes_gradient: Callable[[NDArray], bool]) -> list[NDArray]:
        """While recording, those from which backward starts."""
        is_training = mx.autograd.is_recording()
        if self.loss is None:
            found = [_cross_entropy(each) for each in flatten(outputs)[0] if is_training and takes_gradient(each)]
        else:
            found = flatten(self.loss(outputs, *args[len(args) - self._label_count :]))[0]
            found = [each for each in found if not is_training or takes_gradient(each)]
        if is_training and not found:
            what = "No output of the net" if self.loss is None else "Nothing that the loss returns"
            raise UsageError(f"{what} takes a gradient: estimate inference instead.")
        return found


def _arguments(net: Block) -> list[inspect.Parameter]:
    function: Any = net if type(net).__call__ is not Block.__call__ else net.forward
    is_hybrid = getattr(function, "__func__", None) is HybridBlock.forward
    found = list(inspect.signature(net.hybrid_forward if is_hybrid else function).parameters.values())[is_hybrid:]
    own = vars(net) if is_hybrid else ()  # `hybrid_forward` also gets the block's parameters
    found = [each for each in found if each.name not in own or not isinstance(vars(net)[each.name], mx.gluon.Parameter)]
    return list(itertools.takewhile(lambda each: each.kind is each.POSITIONAL_OR_KEYWORD, found))


def by_position(net: Block, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Gluon calls a block by position only, so the arguments that are passed over get their defaults."""
    if not named:
        return tuple(inputs)
    rest = _arguments(net)[len(inputs) :]
    names = [each.name for each in rest]
    if unknown := [name for name in named if name not in names]:
        left = ", ".join(names) or "none"
        raise UsageError(f"The net has no further input named {unknown[0]!r}. Those left to give are: {left}.")
    rest = rest[: 1 + max(map(names.index, named))]
    if missing := [each.name for each in rest if each.name not in named and each.default is each.empty]:
        raise UsageError(f"The net also needs the input {missing[0]!r}: give it too.")
    return (*inputs, *(named.get(each.name, each.default) for each in rest))
