"""Layers that treat each sample of a batch by itself: convolutions, normalisations, recurrent nets, boxes."""

from __future__ import annotations

import math
from typing import Iterable, Iterator

from ..kernels import mkldnn, recurrent, workspaces
from ..nodes import Node, Operator
from . import shape_inputs
from .cutting import Axes, Rule, aligned, all_but, in_place, ndim
from .record import ALL, INPUTS, NONE, NOTHING, OUTPUTS, REST, Effect, Record, Saves, like_the_output, spelled


def _batch_first(data: int = 1) -> Rule:
    """The first `data` inputs have a row for each sample. Every `layout` that MXNet knows begins with N."""
    return aligned(lambda node: in_place(node, [0] if ndim(node) > 1 else [], data))


def _upsampling(node: Node) -> Iterator[Axes]:
    """The second input is more data for "nearest", and a weight for "bilinear"."""
    return in_place(node, [0], len(node.inputs) if node.op.get("sample_type") == "nearest" else 1)


def _batchnorm(node: Node) -> Iterable[Axes]:
    """Exact only on running statistics. For live ones it says where the rows lie, and no more."""
    if node.op.flag("output_mean_var"):
        return ()
    return in_place(node, all_but(node, node.op.axis(ndim(node), 1)))


def _layernorm(node: Node) -> Iterator[Axes]:
    return in_place(node, all_but(node, node.op.axis(ndim(node), -1)))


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


def _rnn_effect(op: Operator, training: bool) -> Effect:
    return Effect.DROPS_INSIDE if training and op.get("p", 0) > 0 and op.get("num_layers") > 1 else Effect.PURE


def _unless_frozen(op: Operator, training: bool) -> Effect:
    return Effect.HAS_STATE if training and not op.get("use_global_stats") else Effect.PURE


def _indices_of_maxima(node: Node) -> int:
    """MKLDNN's, which a build that has it allocates on any device."""
    return node.outputs[0].nbytes if node.op.get("pool_type", "max") == "max" else 0


def _per_lane(node: Node) -> int:
    """One number for each run along the operator's axis."""
    return node.inputs[0].nbytes // node.inputs[0].shape[node.op.get("axis", -1)]


def _filter_size(node: Node) -> int:
    return math.prod(node.inputs[1].shape[1:])


_QUANTISED = "act concat conv elemwise_add elemwise_mul embedding flatten fully_connected pooling"
_BY_SAMPLE = Record(cut=_batch_first())
_CONVOLUTION = _BY_SAMPLE.but(
    saves=INPUTS, takes_any_picture=True, workspace=workspaces.CONVOLUTION, is_tuned=True, mkldnn=mkldnn.CONVOLUTION
)
_BATCHNORM = Record(writes=slice(3, None), has_statistics=True, cut=aligned(_batchnorm), numbers=("momentum",))
_LOSS_LAYER = Record(is_loss_layer=True)
_NORMALISATION = _BY_SAMPLE.but(
    saves=lambda op: Saves(ALL, bool(op.get("output_mean_var"))), workspace=workspaces.NORMALISATION
)

RECORDS = {
    "Convolution": _CONVOLUTION.but(products=lambda node: math.prod(node.outputs[0].shape) * _filter_size(node)),
    "Deconvolution": _CONVOLUTION.but(products=lambda node: math.prod(node.inputs[0].shape) * _filter_size(node)),
    "Pooling": _BY_SAMPLE.but(
        misreads_views=lambda op: op.get("pool_type", "max") == "max",
        workspace=workspaces.BACKWARD_ONLY,
        hidden=_indices_of_maxima,
        has_hidden_gradient=True,
        mkldnn=mkldnn.POOLING,
    ),
    "_contrib_AdaptiveAvgPooling2D": _BY_SAMPLE.but(saves=NOTHING),
    "_contrib_BilinearResize2D": _BY_SAMPLE.but(saves=NOTHING, without_shape_input=shape_inputs.RESIZE, grows=True),
    "UpSampling": Record(
        saves=lambda op: NOTHING if op.get("sample_type") == "nearest" else INPUTS,
        cut=aligned(_upsampling),
        workspace=workspaces.BOTH,
    ),
    "GridGenerator": _BY_SAMPLE,
    "BilinearSampler _contrib_DeformableConvolution": Record(cut=_batch_first(2)),
    "Convolution_v1 Pooling_v1 Correlation SpatialTransformer _contrib_ModulatedDeformableConvolution": Record(),
    "im2col col2im": Record(saves=NOTHING),
    # Normalisations
    "BatchNorm": _BATCHNORM.but(
        saves=INPUTS, takes_any_picture=True, workspace=workspaces.BOTH, mkldnn=mkldnn.IN_ANY_LAYOUT
    ),
    "_contrib_SyncBatchNorm": _BATCHNORM.but(saves=INPUTS, workspace=workspaces.BOTH),
    "BatchNorm_v1": _BATCHNORM,
    "_contrib_BatchNormWithReLU": _BATCHNORM.but(effect=_unless_frozen),
    "LayerNorm": _NORMALISATION.but(cut=aligned(_layernorm), hidden=lambda node: 2 * _per_lane(node)),
    "GroupNorm": _NORMALISATION,
    "InstanceNorm": _NORMALISATION.but(takes_any_picture=True, workspace=workspaces.BOTH),
    "L2Normalization SoftmaxActivation": _BY_SAMPLE.but(saves=OUTPUTS),
    "LRN": _BY_SAMPLE.but(
        saves=INPUTS, hidden=like_the_output, has_hidden_gradient=True, mkldnn=mkldnn.LRN, misreads_blocks=True
    ),
    # Sequences
    "RNN": Record(
        effect=_rnn_effect,
        cut=aligned(_rnn),
        reserve=recurrent.reserve,
        products=lambda node: math.prod(node.inputs[0].shape[:2]) * math.prod(node.inputs[1].shape),
        launches=lambda node: node.inputs[0].shape[0],  # for each time step, however few its rows
    ),
    "CTCLoss": Record(
        saves=NOTHING,
        cut=aligned(_ctc_loss),
        workspace=workspaces.ALIGNMENTS,
        hidden=lambda node: node.inputs[0].nbytes,
        has_hidden_gradient=True,
    ),
    "_contrib_hawkesll": Record(),
    # Layers that are losses
    "SoftmaxOutput": _LOSS_LAYER.but(saves=Saves(REST, True), cut=aligned(_softmax_output), numbers=("grad_scale",)),
    spelled("{}RegressionOutput", "Linear Logistic MAE"): _LOSS_LAYER.but(saves=Saves(REST, True)),
    "SVMOutput MakeLoss make_loss": _LOSS_LAYER,
    "IdentityAttachKLSparseReg": _LOSS_LAYER.but(effect=Effect.HAS_STATE, writes=REST),
    # Boxes
    "_contrib_box_decode": _BY_SAMPLE.but(gradient=NONE),
    "_contrib_box_encode": Record(gradient=NONE, cut=_batch_first(4)),
    "_contrib_box_nms": Record(
        saves=OUTPUTS,
        cut=aligned(lambda node: in_place(node, range(ndim(node) - 2))),
        workspace=workspaces.SUPPRESSION,
        hidden=_per_lane,
    ),
    "_contrib_bipartite_matching": Record(workspace=workspaces.MATCHING),
    "_contrib_MultiBoxPrior": Record(gradient=NONE),
    "_contrib_MultiBoxTarget": Record(workspace=workspaces.BOX_TARGETS),
    "_contrib_MultiBoxDetection": Record(workspace=workspaces.LIKE_THE_INPUT),
    "ROIPooling": Record(saves=Saves(REST), hidden=like_the_output),
    "_contrib_ROIAlign": Record(saves=Saves(REST)),
    spelled("_contrib_{}", "RROIAlign PSROIPooling DeformablePSROIPooling Proposal MultiProposal"): Record(),
    # Quantised nets, which only predict
    spelled("_contrib_{}", "quantize quantize_v2 quantize_asym dequantize requantize"): Record(gradient=NONE),
    spelled("_contrib_quantized_{}", _QUANTISED): Record(gradient=NONE),
    # Pictures on their way in
    spelled("_image_{}", "adjust_lighting crop flip_left_right flip_top_bottom normalize resize to_tensor"): Record(),
    "_cvcopyMakeBorder _cvimdecode _cvimresize": Record(),
}
