"""What operators do besides computing their outputs: draw, keep state, stop gradients."""

from __future__ import annotations

import functools
import re

from .nodes import Node, Operator

ALIAS = "_alias"  # an array, as the block that it was given to sees it
BODY = "__body__"  # the attribute that holds a loop or a branch, as JSON
IN_PLACE = "__in_place__"  # the attribute of an operator that must run in place, as it would in a compiled graph
STATISTICS = "_statistics"  # shows a mean and an inverse deviation to the running statistics
BATCHNORMS = ("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
# These make up a gradient of their own, whatever arrives at their output.
LOSS_LAYERS = re.compile(r"SoftmaxOutput|SVMOutput|\w+RegressionOutput|MakeLoss|make_loss|IdentityAttachKLSparseReg")

_DRAWS = re.compile(
    r"_random_(?!pdf)|_sample_|_shuffle|_image_random_|_npi_(\w*normal|uniform|choice|multinomial|bern)"
)
_PASSES_NO_GRADIENT = re.compile(
    r"BlockGrad|.*(zeros|ones|arange)_like|arg(max|min|sort|max_channel)|one_hot|round|rint|ceil|floor|trunc|fix|"
    r"(shape|size)_array|.*(_equal|_greater|_lesser|logical_).*|_contrib_box_(en|de)code|_contrib_MultiBoxPrior|"
    + STATISTICS
)
_SHAPE_OR_INDEX_FROM_SECOND = ("reshape_like", "broadcast_like", "slice_like", "take", "pick", "gather_nd")
# These write to inputs: from this position on.
_STATE_FROM = {**dict.fromkeys(BATCHNORMS, 3), "IdentityAttachKLSparseReg": 1, "_sample_unique_zipfian": 0}


@functools.lru_cache(maxsize=None)
def _passes_no_gradient(name: str) -> bool:
    return bool(_PASSES_NO_GRADIENT.fullmatch(name))


def passes_gradient(op: Operator, position: int) -> bool:
    """False where the gradient for that input is always zero."""
    if op.name in _SHAPE_OR_INDEX_FROM_SECOND:
        return position == 0
    if op.name in ("where", "Embedding"):
        return position > 0
    if op.name == "topk":
        return op.get("ret_typ", "indices") in ("value", "both")
    return not _passes_no_gradient(op.name)


def drops_out(op: Operator, training: bool) -> bool:
    return op.name == "Dropout" and op.get("p", 0.5) > 0 and (training or op.get("mode") == "always")


def drops_out_between_layers(op: Operator, training: bool) -> bool:
    return op.name == "RNN" and training and op.get("p", 0) > 0 and op.get("num_layers") > 1


@functools.lru_cache(maxsize=None)
def _is_sampler(name: str) -> bool:
    return bool(_DRAWS.match(name))


def samples(op: Operator, training: bool) -> bool:
    """Whether it draws random numbers, dropout apart."""
    return _is_sampler(op.name) or (training and op.name == "LeakyReLU" and op.get("act_type") == "rrelu")


def is_random(op: Operator, training: bool) -> bool:
    return samples(op, training) or drops_out(op, training) or drops_out_between_layers(op, training)


def is_live_batchnorm(op: Operator, training: bool) -> bool:
    return op.name in BATCHNORMS and training and not op.get("use_global_stats")


def is_synchronised(op: Operator, training: bool) -> bool:
    """Whether it waits for its twins on other devices."""
    return op.name == "_contrib_SyncBatchNorm" and is_live_batchnorm(op, training) and op.get("ndev", 1) > 1


def written_inputs(op: Operator) -> slice:
    """The inputs that it may change: an optimizer's state, running statistics, or any of a custom operator's."""
    if "update" in op.name or op.name in ("reset_arrays", "Custom"):
        return slice(0, None)
    return slice(_STATE_FROM[op.name], None) if op.name in _STATE_FROM else slice(0)


def flowing_inputs(node: Node) -> list[int]:
    """The positions of the inputs to which the node hands a gradient."""
    if not node.recording:
        return []
    return [at for at, value in enumerate(node.inputs) if value.requires_grad and passes_gradient(node.op, at)]


def is_opaque(op: Operator) -> bool:
    """Whether it may do anything at all, so that it is never tried, checked or recomputed."""
    return op.name in ("Custom", "_contrib_BatchNormWithReLU") or BODY in op.attrs
