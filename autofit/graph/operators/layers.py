"""Layers that treat each sample of a batch by itself: convolutions, normalisations, recurrent nets, boxes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, Iterator, Sequence

from ..kernels import mkldnn, recurrent, workspaces
from ..nodes import Node, Operator, Shape
from ..rows import Rows, Split
from . import shape_inputs, windows
from .cutting import Axes, Rule, aligned, all_but, coupled, either, in_place, ndim
from .own import DIVIDEND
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


def _along_time(node: Node, at: int, rows: Rows) -> Split | None:
    """`splitting.recurrent` gives other RNNs this form."""
    is_a_scan = len(node.outputs) == len(node.inputs) - 1 and not node.op.flag("use_sequence_length")
    if not is_a_scan or node.op.flag("bidirectional") or at not in (0, len(node.inputs)) or rows[:2] != (0, 1):
        return None
    states = range(1, len(node.outputs))
    return Split((rows, *[None] * len(node.outputs)), (rows,), carried=tuple((each + 1, each) for each in states))


def _by_channel(node: Node) -> Iterator[Axes]:
    return in_place(node, all_but(node, 0, *windows.spatial_axes(node)))


def _pooled_whole(node: Node) -> Iterator[Axes]:
    """A maximum hands its gradient to one place alone, so it is cut by channel."""
    is_global = node.op.flag("global_pool") if node.op.name == "Pooling" else set(node.outputs[0].shape[2:]) == {1}
    kind = node.op.get("pool_type", "max") if node.op.name == "Pooling" else "avg"
    if is_global and kind in ("avg", "sum"):
        yield from (Axes([axis], [], "mean" if kind == "avg" else kind) for axis in windows.spatial_axes(node))


def _by_box(node: Node) -> Iterator[Axes]:
    yield Axes([None, 0], [0])


def _boxes_by_channel(node: Node) -> Iterator[Axes]:
    return in_place(node, [] if node.op.flag("position_sensitive") else [1])


def _deformable(node: Node, at: int, rows: Rows) -> Split | None:
    """An offset may point anywhere, so the sum over the input's channels is cut, alike in each of their groups."""
    weight = 3 if "Modulated" in node.op.name else 2
    is_a_sum = len(node.inputs) == weight + 1 and node.op.get("num_group", 1) == 1
    if not is_a_sum or at not in (0, weight) or rows[:2] != (1, node.op.get("num_deformable_group", 1)):
        return None
    return Split((rows, *[None] * (weight - 1), rows), (), "sum")


def _modulated(node: Node) -> Iterator[Axes]:
    """Beyond `im2col_step`, a part's rows would have to be a multiple of it."""
    return in_place(node, [0] * (node.inputs[0].shape[0] <= node.op.get("im2col_step", 64)), data=3)


def _over_space(node: Node) -> Iterator[Axes]:
    return in_place(node, range(2, ndim(node)))


def _instances(node: Node) -> Iterator[Axes]:
    yield Axes([1, 0, 0], [1])


def _layernorm_axis(node: Node) -> Iterator[Axes]:
    yield Axes([axis := node.op.axis(ndim(node), -1), 0, 0], [axis])


def normalised_axes(node: Node) -> range:
    """Of L2Normalization."""
    return {"instance": range(1, ndim(node)), "channel": range(1, 2), "spatial": range(2, ndim(node))}[
        node.op.get("mode", "instance")
    ]


def _ctc_loss(node: Node) -> Iterator[Axes]:
    yield Axes([1, *[0] * (len(node.inputs) - 1)], [0])


def _softmax_output(node: Node) -> Iterable[Axes]:
    data, label = node.inputs[:2]
    is_by_row = node.op.get("normalization", "null") == "null" or data.shape == label.shape
    return in_place(node, [0], 2) if is_by_row and ndim(node) > 1 and data.shape[0] == label.shape[0] else ()


@dataclass(frozen=True)
class _ByPixels:
    """SoftmaxOutput divides by the number of pixels that it is given, and a part must divide by the whole's."""

    pixels: int

    def __call__(self, op: Operator, inputs: Sequence[Shape], _: Sequence[Shape]) -> Operator:
        return op.with_attrs(**{DIVIDEND: op.get(DIVIDEND) * math.prod(inputs[0][2:]) / self.pixels})


def _softmax_output_by_pixel(node: Node, at: int, rows: Rows) -> Split | None:
    data, label = (value.shape for value in node.inputs[:2])
    if not (DIVIDEND in node.op.attrs and node.op.flag("multi_output") and label == (data[0], *data[2:])):
        return None
    options = [Axes([axis, axis - 1, None], [axis]) for axis in range(2, len(data))]
    return aligned(lambda _: options, _ByPixels(math.prod(data[2:])))(node, at, rows)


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
_SLIDING, _BY_CHANNEL = windows.windowed(windows.sliding), aligned(_by_channel)
_BATCHNORM = Record(writes=slice(3, None), has_statistics=True, cut=aligned(_batchnorm), numbers=("momentum",))
_DEFORMABLE = Record(
    region=_deformable,
    workspace=workspaces.UNFOLDED,
    products=lambda node: math.prod(node.outputs[0].shape) * node.inputs[0].shape[1] * math.prod(node.op.get("kernel")),
)
_LOSS_LAYER = Record(is_loss_layer=True)
_BY_BOX = Record(saves=Saves(REST), cut=aligned(_by_box), region=aligned(_boxes_by_channel), grows=True)
_NORMALISATION = _BY_SAMPLE.but(
    saves=lambda op: Saves(ALL, bool(op.get("output_mean_var"))), workspace=workspaces.NORMALISATION
)

RECORDS = {
    "Convolution": _CONVOLUTION.but(
        region=_SLIDING, products=lambda node: math.prod(node.outputs[0].shape) * _filter_size(node)
    ),
    "Deconvolution": _CONVOLUTION.but(
        region=windows.windowed(windows.spreading),
        products=lambda node: math.prod(node.inputs[0].shape) * _filter_size(node),
    ),
    "Pooling": _BY_SAMPLE.but(
        region=either(_SLIDING, aligned(_pooled_whole), _BY_CHANNEL),
        misreads_views=lambda op: op.get("pool_type", "max") == "max",
        workspace=workspaces.BACKWARD_ONLY,
        hidden=_indices_of_maxima,
        has_hidden_gradient=True,
        mkldnn=mkldnn.POOLING,
    ),
    "_contrib_AdaptiveAvgPooling2D": _BY_SAMPLE.but(saves=NOTHING, region=either(aligned(_pooled_whole), _BY_CHANNEL)),
    "_contrib_BilinearResize2D": _BY_SAMPLE.but(
        saves=NOTHING, region=_BY_CHANNEL, without_shape_input=shape_inputs.RESIZE, grows=True
    ),
    "UpSampling": Record(
        saves=lambda op: NOTHING if op.get("sample_type") == "nearest" else INPUTS,
        cut=aligned(_upsampling),
        region=windows.windowed(windows.upsampling),
        workspace=workspaces.BOTH,
    ),
    "GridGenerator": _BY_SAMPLE,
    "BilinearSampler": Record(cut=_batch_first(2), region=_BY_CHANNEL),
    "_contrib_DeformableConvolution": _DEFORMABLE.but(cut=_batch_first(2)),
    "_contrib_ModulatedDeformableConvolution": _DEFORMABLE.but(cut=aligned(_modulated)),
    "Convolution_v1 Pooling_v1 Correlation SpatialTransformer": Record(),
    "im2col col2im": Record(saves=NOTHING),
    # Normalisations
    "BatchNorm": _BATCHNORM.but(
        saves=INPUTS, takes_any_picture=True, workspace=workspaces.BOTH, mkldnn=mkldnn.IN_ANY_LAYOUT
    ),
    "_contrib_SyncBatchNorm": _BATCHNORM.but(saves=INPUTS, workspace=workspaces.BOTH),
    "BatchNorm_v1": _BATCHNORM,
    "_contrib_BatchNormWithReLU": _BATCHNORM.but(effect=_unless_frozen),
    "LayerNorm": _NORMALISATION.but(
        cut=aligned(_layernorm), region=coupled(_layernorm_axis), hidden=lambda node: 2 * _per_lane(node)
    ),
    "GroupNorm": _NORMALISATION.but(region=coupled(_over_space)),
    "InstanceNorm": _NORMALISATION.but(
        region=either(coupled(_over_space), aligned(_instances)), takes_any_picture=True, workspace=workspaces.BOTH
    ),
    "L2Normalization": _BY_SAMPLE.but(
        saves=OUTPUTS,
        region=either(
            aligned(lambda node: in_place(node, all_but(node, *normalised_axes(node)))),
            coupled(lambda node: in_place(node, normalised_axes(node))),
        ),
    ),
    "SoftmaxActivation": _BY_SAMPLE.but(saves=OUTPUTS),
    "LRN": _BY_SAMPLE.but(
        saves=INPUTS,
        region=aligned(_over_space),
        hidden=like_the_output,
        has_hidden_gradient=True,
        mkldnn=mkldnn.LRN,
        misreads_blocks=True,
    ),
    # Sequences
    "RNN": Record(
        effect=_rnn_effect,
        cut=aligned(_rnn),
        region=_along_time,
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
    "SoftmaxOutput": _LOSS_LAYER.but(
        saves=Saves(REST, True), cut=aligned(_softmax_output), region=_softmax_output_by_pixel, numbers=("grad_scale",)
    ),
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
    "ROIPooling": _BY_BOX.but(hidden=like_the_output),
    "_contrib_ROIAlign": _BY_BOX,
    spelled("_contrib_{}", "RROIAlign PSROIPooling DeformablePSROIPooling Proposal MultiProposal"): Record(),
    # Quantised nets, which only predict
    spelled("_contrib_{}", "quantize quantize_v2 quantize_asym dequantize requantize"): Record(gradient=NONE),
    spelled("_contrib_quantized_{}", _QUANTISED): Record(gradient=NONE),
    # Pictures on their way in
    spelled("_image_{}", "adjust_lighting crop flip_left_right flip_top_bottom normalize resize to_tensor"): Record(),
    "_cvcopyMakeBorder _cvimdecode _cvimresize": Record(),
}
