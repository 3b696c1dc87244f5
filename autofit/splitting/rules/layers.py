"""Layers that treat each sample of a batch by itself: convolutions, normalisations, recurrent nets, boxes."""

from __future__ import annotations

from typing import Iterable, Iterator

from ...graph.nodes import Node
from ...graph.traits import BATCHNORMS
from . import attributes
from .axes import Axes, Rule, aligned, all_but, in_place, ndim


def _batch_first(data: int = 1) -> Rule:
    """The first `data` inputs have a row for each sample. Every `layout` that MXNet knows begins with N."""
    return aligned(lambda node: in_place(node, [0] if ndim(node) > 1 else [], data))


def _upsampling(node: Node) -> Iterator[Axes]:
    """The second input is more data for "nearest", and a weight for "bilinear"."""
    return in_place(node, [0], len(node.inputs) if node.op.get("sample_type") == "nearest" else 1)


def _batchnorm(node: Node) -> Iterable[Axes]:
    """Exact only on running statistics. For live ones it says where the rows lie, and no more."""
    if attributes.flag(node.op, "output_mean_var"):
        return ()
    return in_place(node, all_but(node, attributes.axis(node.op, ndim(node), 1)))


def _layernorm(node: Node) -> Iterator[Axes]:
    return in_place(node, all_but(node, attributes.axis(node.op, ndim(node), -1)))


def _rnn(node: Node) -> Iterator[Axes]:
    """After the data and the weights come states, (layers, B, H), and perhaps lengths, (B,)."""
    rest = [0 if len(value.shape) == 1 else 1 for value in node.inputs[2:]]
    yield Axes([1, None, *rest], [1] * len(node.outputs))


def _ctc_loss(node: Node) -> Iterator[Axes]:
    yield Axes([1, *[0] * (len(node.inputs) - 1)], [0])


def _softmax_output(node: Node) -> Iterable[Axes]:
    data, label = node.inputs[:2]
    is_by_row = node.op.get("normalization", "null") == "null" or data.shape == label.shape
    return in_place(node, [0], 2) if is_by_row and ndim(node) > 1 and data.shape[0] == label.shape[0] else ()


RULES = {
    "Convolution Deconvolution Pooling _contrib_AdaptiveAvgPooling2D _contrib_BilinearResize2D": _batch_first(),
    "GroupNorm InstanceNorm L2Normalization LRN SoftmaxActivation GridGenerator _contrib_box_decode": _batch_first(),
    "BilinearSampler _contrib_DeformableConvolution": _batch_first(2),
    "_contrib_box_encode": _batch_first(4),
    "_contrib_box_nms": aligned(lambda node: in_place(node, range(ndim(node) - 2))),
    "UpSampling": aligned(_upsampling),
    " ".join(BATCHNORMS): aligned(_batchnorm),
    "LayerNorm": aligned(_layernorm),
    "SoftmaxOutput": aligned(_softmax_output),
    "RNN": aligned(_rnn),
    "CTCLoss": aligned(_ctc_loss),
}
