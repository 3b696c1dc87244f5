"""Calls of every operator that has a split rule or a rewrite, with inputs on which it is defined."""

from typing import NamedTuple

import mxnet as mx
import numpy as np

from autofit.graph.nodes import Operator
from tests.support.graphs import leaf, node_of


class Input(NamedTuple):
    shape: tuple
    low: object = -1  # a number, or one for each place along the last axis
    high: object = 1
    is_whole: bool = False  # whole numbers below `high`
    has_gradient: bool = True
    dtype: str = "float32"

    def draw(self, rng):
        return (rng.randint if self.is_whole else rng.uniform)(self.low, self.high, self.shape).astype(self.dtype)


def indices(below, *shape, low=0, dtype="float32"):
    return Input(shape, low, below, is_whole=True, has_gradient=False, dtype=dtype)


def positive(*shape, has_gradient=True):
    return Input(shape, 1.2, 2, has_gradient=has_gradient)


def ties(*shape):
    return Input(shape, 0, 3, is_whole=True)


def corners(*shape):
    return Input((*shape, 4), (0, 0, 1, 1), (0.5, 0.5, 2, 2), has_gradient=False)


def constant(*shape):
    return Input(shape, has_gradient=False)


class Case(NamedTuple):
    op: Operator
    inputs: tuple
    training: bool = True

    def __str__(self):
        return f"{self.op}{[each.shape for each in self.inputs]}".replace(" ", "")

    def semantics(self):
        """The scope in which to infer and run it."""
        return mx.util.np_shape(self.op.name.startswith("_np"))

    def node(self):
        leaves = [leaf(*each.shape, dtype=each.dtype, requires_grad=each.has_gradient) for each in self.inputs]
        with self.semantics():
            return node_of(self.op, leaves, training=self.training)

    def draw(self, seed=0):
        rng = np.random.RandomState(seed)
        return [each.draw(rng) for each in self.inputs]


def calls(names, *inputs, training=True, **attrs):
    """A case for each name. A bare shape stands for numbers between -1 and 1."""
    inputs = tuple(each if isinstance(each, Input) else Input(each) for each in inputs)
    return [Case(Operator(name, attrs), inputs, training) for name in names.split()]


def spelled(pattern, names):
    return " ".join(map(pattern.format, names.split()))


def elementwise(B, T, H):
    x, full = (B, H), (B, T, H)
    anywhere = "arccos arcsin arcsinh arctan arctanh ceil cos cosh degrees exp expm1 fix floor log1p negative radians"
    anywhere += " rint sign sin sinh square tan tanh trunc"
    above_one = "arccosh cbrt log log10 log2 reciprocal sqrt"
    for prefix in ("{}", "_npi_{}"):
        yield calls(spelled(prefix, anywhere), x)
        yield calls(spelled(prefix, above_one), positive(*x))
        yield calls(prefix.format("logical_not"), indices(2, *x))
    yield calls("abs erf erfinv hard_sigmoid relu round sigmoid softsign _copy BlockGrad _contrib_round_ste", x)
    yield calls("_contrib_sign_ste _npi_absolute _np_copy _npx_relu _npx_sigmoid", x)
    yield calls("gamma gammaln rcbrt rsqrt", positive(*x))
    yield calls("smooth_l1 _contrib_gradientmultiplier", x, scalar=2)
    yield calls("_contrib_div_sqrt_dim", full)
    yield calls("clip", x, a_min=-0.5, a_max=0.3)
    yield calls("Cast", x, dtype="float64") + calls("amp_cast", x, dtype="float32")
    yield calls("amp_multicast", full, (T, H), num_outputs=2)
    yield calls("add_n", x, x, x, num_args=3)
    for kind in ("relu", "tanh", "softrelu"):
        yield calls("Activation", full, act_type=kind)
    for kind in ("leaky", "elu", "selu", "gelu"):
        yield calls("LeakyReLU", full, act_type=kind)
    for data, slopes in ((full, 1), (full, T), (x, H), ((B,), 1), ((B, T, H, 2), T)):
        yield calls("LeakyReLU", data, (slopes,), act_type="prelu")
    yield calls("Dropout", full, p=0.5, training=False)
    yield calls("Dropout", full, p=0.5, axes=(1,), training=False)
    yield calls("Dropout", full, p=0) + calls("Dropout", full, axes=1, training=False)
    yield calls("_contrib_quadratic", x, a=2, b=1, c=3) + calls("_scatter_elemwise_div", x, positive(*x))
    yield calls("_scatter_plus_scalar _scatter_minus_scalar", x, scalar=2)

    compare = "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor"
    numpy_compare = "equal not_equal greater greater_equal less less_equal"
    numpy_arithmetic = "add subtract multiply true_divide mod power"
    yield calls(spelled("_{}", compare + " maximum minimum"), ties(*x), ties(*x))
    yield calls(spelled("_{}_scalar", compare + " maximum minimum"), ties(*x), scalar=1)
    yield calls(spelled("broadcast_{}", compare + " maximum minimum"), ties(*x), ties(1, H))
    yield calls(spelled("_npi_{}", numpy_compare), indices(3, *x), indices(3, H))
    yield calls(spelled("_npi_{}_scalar", numpy_compare), indices(3, *x), scalar=1)
    yield calls("_hypot _mod _power " + spelled("elemwise_{}", "add sub mul div"), positive(*x), positive(*x))
    yield calls(spelled("broadcast_{}", "add sub mul div hypot mod power"), positive(B, 1), positive(*x))
    yield calls(spelled("_npi_{}", numpy_arithmetic), positive(*x), positive(H))
    scalars = spelled("_{}_scalar", "plus minus rminus mul div rdiv mod rmod power rpower hypot")
    yield calls(scalars, positive(*x), scalar=1.5)
    scalars = spelled("_npi_{}_scalar", numpy_arithmetic + " rsubtract rtrue_divide rmod rpower")
    yield calls(scalars, positive(*x), scalar=1.5, is_int=False)
    for left, right in ((full, (T, H)), ((H,), full), ((B, 1, H), (T, 1)), (full, (1,)), (full, full), ((B,), (B,))):
        yield calls("broadcast_mul _npi_multiply", left, right)
    yield calls("_npi_multiply", x, ())
    for condition, data in ((full, full), ((B,), full), ((B,), (B,)), ((B,), (B, 1))):
        yield calls("where", indices(2, *condition), data, data)
    yield calls("_npi_where", indices(2, H), x, (B, 1))


def shapes(B, T, H):
    full, image = (B, T, H), (B, 4, 2, 6)
    for shape in ((-1, H), (0, -1), (-3, 0), (-1,), (T, B, H), (-4, 1, -1, -2), (B, T, H, 1), (T, -1)):
        yield calls("Reshape", full, shape=shape)
    yield calls("Reshape", (T * B, H), shape=(-4, T, -1, 0))
    yield calls("Reshape", (B * 2, T, H), shape=(-1, 2, 0, 0), reverse=True)
    yield calls("_np_reshape", full, newshape=(-1, H))
    yield calls("_npx_reshape", full, newshape=(-2, -1))
    yield calls("Flatten", full) + calls("Flatten", (B,))
    for axis in (0, 2, -1):
        yield calls("expand_dims", full, axis=axis)
    yield calls("squeeze _np_squeeze", (B, 1, H)) + calls("squeeze _np_squeeze", (1, B, 1), axis=-1)
    yield calls("squeeze _np_squeeze", (1, B))
    yield calls("transpose _np_transpose", full) + calls("transpose _np_transpose", full, axes=(1, 2, 0))
    yield calls("transpose", full, axes=()) + calls("_np_transpose", full, axes=None)
    yield calls("SwapAxis", full, dim2=1) + calls("SwapAxis", full, dim1=-1, dim2=0)
    yield calls("slice", full, begin=(0, 1), end=(B, T))
    yield calls("slice", full, begin=(None, None, 1), end=(None, None, None), step=(None, -1, 2))
    yield calls("slice", full, begin=(-B, 0, 0), end=(B + 3, 1, H), step=(1, 1, 1))
    yield calls("slice", full, begin=(1,), end=(2,))
    for axis, begin, end in ((0, 0, B), (0, -B, None), (-1, 1, -1), (1, 1, None)):
        yield calls("slice_axis", full, axis=axis, begin=begin, end=end)
    yield calls("SliceChannel", (B, 2 * T, H), num_outputs=2)
    yield calls("SliceChannel", (2 * B, H), num_outputs=2, axis=0)
    for squeeze in (0, 1, "true", "FALSE"):
        yield calls("SliceChannel", full, num_outputs=T, axis=-2, squeeze_axis=squeeze)
    yield calls("_split_v2", full, indices=(0, 1), axis=2)
    yield calls("_split_v2", full, indices=tuple(range(T)), axis=1, squeeze_axis=True)
    yield calls("_split_v2", full, indices=(), sections=T, axis=1)
    yield calls("Concat", full, (B, 2, H), num_args=2) + calls("Concat", (B, H), (2 * B, H), (B, H), num_args=3, dim=0)
    yield calls("Concat", full, (B, T, 1), num_args=2, dim=-1) + calls("Concat", image, image, num_args=2)
    yield calls("_npi_concatenate", full, full, num_args=2, axis=-2)
    for axis in (0, 1, -1):
        yield calls("stack _npi_stack", (B, H), (B, H), num_args=2, axis=axis)
    yield calls("reverse", full, axis=1) + calls("reverse", full, axis=(0, 2))
    yield calls("repeat", full, repeats=2, axis=0) + calls("repeat", (B, 1), repeats=H, axis=-1)
    for shape, reps in (((B, H), (2, 1)), ((B, H), (T, 1, 2)), (full, (2,)), ((1, H), (B, 1))):
        yield calls("tile", shape, reps=reps)
    yield calls("broadcast_to", (B, 1, H), shape=(0, T, 0)) + calls("broadcast_to", (1, T, 1), shape=full)
    yield calls("_npi_broadcast_to", (T, 1), shape=full)
    yield calls("broadcast_axis", (1, T, 1), axis=(0, 2), size=(B, H))
    yield calls("_zeros _ones _npi_zeros _npi_ones", shape=(B, H), dtype="float32", ctx="cpu(0)")
    yield calls("_full", shape=(B, H), value=3, dtype="int32", ctx="cpu(0)")
    for mode in ("constant", "edge", "reflect"):
        yield calls("Pad", image, mode=mode, pad_width=(0, 0, 0, 0, 1, 1, 2, 1))
    yield calls("depth_to_space space_to_depth", image, block_size=2)


def indexing(B, T, H):
    full = (B, T, H)
    yield calls("Embedding", indices(7, B, T), (7, H), input_dim=7, output_dim=H)
    yield calls("one_hot", indices(7, B, T), depth=7) + calls("one_hot", indices(7, B), depth=7, off_value=0.1)
    yield calls("take", (T, H), indices(T, B, 2)) + calls("take", (T,), indices(T, B))
    yield calls("take", full, indices(T, 2, 2), axis=1) + calls("take", full, indices(9, T), axis=-1, mode="wrap")
    for keepdims in (False, True):
        for index in ((B, T), (B, T, 1)):
            yield calls("pick", full, indices(H, *index), keepdims=keepdims)
        for index in ((B, H), (B, 1, H)):
            yield calls("pick", full, indices(T, *index), axis=1, keepdims=keepdims)
        yield calls("pick", (B, H), indices(B, H), axis=0, keepdims=keepdims)
    yield calls("batch_take", constant(B, H), indices(H, B, dtype="int32"))
    yield calls("gather_nd", full, indices(min(B, T), 2, B, 2))
    yield calls("SequenceMask SequenceReverse", (T, B, H))
    for name in ("SequenceMask", "SequenceLast", "SequenceReverse"):
        lengths = indices(T + 1, B, low=1)
        yield calls(name, (T, B, H), lengths, use_sequence_length=True)
        if name != "SequenceReverse":
            yield calls(name, full, lengths, use_sequence_length=1, axis=1)
            yield calls(name, (B, T), lengths, use_sequence_length=True, axis=1)


def reductions(B, T, H):
    full = (B, T, H)
    for attrs in ({"axis": 1}, {"axis": (0, -1), "keepdims": 1}):
        yield calls("sum nansum mean prod nanprod _np_sum _npi_mean _np_prod", full, **attrs)
        yield calls("max min _np_max _np_min", ties(*full), **attrs)
    for attrs in ({}, {"axis": None, "keepdims": True}, {"axis": ()}, {"axis": (0, 1, 2)}):
        yield calls("sum mean _np_sum _npi_mean", full, **attrs)
    for attrs in ({"axis": 0}, {"axis": [1, 2], "keepdims": True}, {"axis": -2}, {"axis": ()}):
        yield calls("sum mean", full, exclude=True, **attrs)
    yield calls("sum", full, axis="(1L,)", keepdims="TRUE") + calls("moments", full, axes=(1,))
    yield calls("sum mean", (B,), axis=0) + calls("sum mean", (B,), axis=0, exclude=1)
    yield calls("sum", indices(9, B, H, dtype="int32"), axis=0)
    yield calls("norm", full, axis=1) + calls("norm", full, axis=(1, 2), ord=1, keepdims=True)
    for attrs in ({"axis": 0}, {"axis": -1, "keepdims": True}):
        yield calls("argmax argmin _npi_argmax _npi_argmin", indices(3, *full), **attrs)
    for kind in ("value", "indices", "mask", "both"):
        yield calls("topk", constant(*full) if kind == "mask" else ties(*full), k=2, ret_typ=kind)
    yield calls("topk", full, axis=0, ret_typ="both", is_ascend=True)
    yield (
        calls("argsort", ties(*full))
        + calls("sort", ties(*full), axis=-1)
        + calls("sort argsort", full, axis=1, is_ascend=False)
    )
    yield calls("softmax log_softmax softmin", full) + calls("softmax log_softmax softmin", full, axis=0, temperature=2)
    yield calls("softmax log_softmax", full, axis=-2)
    yield calls("softmax", full, indices(H + 1, B, T, low=1, dtype="int32"), use_length=True)
    yield calls("softmax", full, indices(T + 1, B, H, low=1, dtype="int32"), use_length=True, axis=1)
    yield calls("SoftmaxOutput", (B, H), indices(H, B), grad_scale=2, use_ignore=True, ignore_label=1)
    yield calls("SoftmaxOutput", full, indices(T, B, H), multi_output=True)
    yield calls("SoftmaxOutput", full, indices(H, B, T), preserve_shape=True)
    yield calls("softmax_cross_entropy", (B, H), indices(H, B))


def products(B, T, H):
    full = (B, T, H)
    yield calls("FullyConnected", full, (2, T * H), (2,), num_hidden=2)
    yield calls("FullyConnected", full, (2, H), num_hidden=2, flatten=False, no_bias=True)
    yield calls("FullyConnected", (B,), (2, 1), (2,), num_hidden=2, flatten=1)
    yield calls("dot", (B, H), (H,)) + calls("dot", (H,), (H, B))
    for a in (False, True):
        for b in (0, 1):
            flags = {"transpose_a": a, "transpose_b": b}
            left, right = (H, T) if a else (T, H), (2, H) if b else (H, 2)
            yield calls("dot", left, right, **flags)
            yield calls("dot", (H, B, T) if a else full, (2, T, H) if b else (H, T, 2), **flags)
            yield calls("batch_dot _linalg_gemm2", (B, *left), (B, *right), **flags)
    yield calls("batch_dot _linalg_gemm2 _npi_matmul", (B, 2, T, H), (B, 2, H, T))
    yield calls("_npi_matmul", full, (H, 2)) + calls("_npi_matmul", (B, 2, T, H), (2, H, T))
    attention = "_contrib_interleaved_matmul_{}".format
    yield calls(attention("selfatt_qk"), (T, B, 6 * H), heads=2)
    yield calls(attention("selfatt_valatt"), (T, B, 6 * H), (2 * B, T, T), heads=2)
    yield calls(attention("encdec_qk"), (T, B, 2 * H), (5, B, 4 * H), heads=2)
    yield calls(attention("encdec_valatt"), (5, B, 4 * H), (2 * B, T, 5), heads=2)
    yield calls("_contrib_box_iou", corners(B, T), corners(H))


def layers(B, T, H):
    full, image = (B, T, H), (B, 4, T, H)
    yield calls("Convolution", image, (2, 4, 3, 3), (2,), kernel=(3, 3), pad=(1, 1), num_filter=2, layout="NCHW")
    yield calls("Convolution", (B, 4, H), (4, 1, 2), kernel=(2,), num_filter=4, num_group=4, no_bias=True)
    yield calls("Deconvolution", image, (4, 2, 2, 2), kernel=(2, 2), stride=(2, 2), num_filter=2)
    offsets = (B, 2, T, H)
    yield calls("_contrib_DeformableConvolution", image, offsets, (2, 4, 1, 1), (2,), kernel=(1, 1), num_filter=2)
    for layout in ("NCHW", "NHWC"):
        yield calls("Pooling", image, kernel=(2, 2), pool_type="max", layout=layout)
    yield calls("Pooling", image, kernel=(1, 1), pool_type="avg", global_pool=True)
    yield calls("_contrib_AdaptiveAvgPooling2D", image, output_size=2)
    yield calls("_contrib_BilinearResize2D", image, height=5, width=7)
    yield calls("UpSampling", image, image, scale=2, sample_type="nearest", num_args=2)
    yield calls("UpSampling", image, (4, 1, 4, 4), scale=2, sample_type="bilinear", num_filter=4, num_args=2)
    yield calls("BilinearSampler", image, offsets)
    # Only a card has the backward pass.
    sampling = (constant(*shape) for shape in ((3, 4, 6, 6), (3, 2, 6, 6), (3, 1, 6, 6), (2, 4, 1, 1), (2,)))
    yield calls("_contrib_ModulatedDeformableConvolution", *sampling, kernel=(1, 1), num_filter=2)
    boxes = Input((3, 5), (0, 0, 0, 3, 3), (0.1, 1, 1, 5, 5), has_gradient=False)
    yield calls("ROIPooling _contrib_ROIAlign", (2, 4, 6, 6), boxes, pooled_size=(2, 2), spatial_scale=1)
    yield calls("GridGenerator", (B, 6), transform_type="affine", target_shape=(T, H))
    yield calls("GridGenerator", offsets, transform_type="warp")

    def statistics(channels):
        return (channels,), (channels,), constant(channels), positive(channels, has_gradient=False)

    frozen = {"use_global_stats": True, "fix_gamma": False}
    yield calls("BatchNorm BatchNorm_v1 _contrib_BatchNormWithReLU", image, *statistics(4), **frozen)
    yield calls("_contrib_SyncBatchNorm", image, *statistics(4), key="rules", **frozen)
    yield calls("BatchNorm", full, *statistics(H), axis=-1, **frozen)
    yield calls("BatchNorm", (B, H), *statistics(H), fix_gamma=False, training=False)
    yield calls("LayerNorm", full, (H,), (H,)) + calls("LayerNorm", full, (B,), (B,), axis=0)
    yield calls("LayerNorm", full, (T,), (T,), axis=1, output_mean_var=True)
    yield calls("GroupNorm", image, (2,), (2,), num_groups=2) + calls("InstanceNorm", image, (4,), (4,))
    for mode in ("instance", "channel", "spatial"):
        yield calls("L2Normalization", image, mode=mode)
    yield calls("LRN", image, nsize=3)
    yield calls("SoftmaxActivation", full) + calls("SoftmaxActivation", full, mode="channel")

    for mode, gates in (("rnn_tanh", 1), ("gru", 3), ("lstm", 4)):
        for directions, depth in ((1, 1), (2, 2)):
            widths = [H] + [2 * directions] * (depth - 1)
            weights = (sum(directions * gates * 2 * (width + 2 + 2) for width in widths),)
            states = [(directions * depth, B, 2)] * (1 + (mode == "lstm"))
            attrs = {"num_layers": depth, "bidirectional": directions > 1, "state_outputs": depth > 1}
            yield calls("RNN", (T, B, H), weights, *states, mode=mode, state_size=2, **attrs)
    scores, labels = (7, B, H), indices(H, B, 2, low=1)
    yield calls("CTCLoss", scores, labels)
    lengths = indices(8, B, low=5), indices(3, B, low=1)
    yield calls("CTCLoss", scores, labels, *lengths, use_data_lengths=True, use_label_lengths=True)

    boxes = Input((B, 2, 9, 6), 0, 1)
    yield calls("_contrib_box_nms", boxes, overlap_thresh=0.1, topk=6, valid_thresh=0.2, in_format="center")
    yield calls("_contrib_box_decode", constant(B, T, 4), constant(1, T, 4))
    matching = indices(2, B, T), indices(H, B, T), corners(B, T), corners(B, H)
    yield calls("_contrib_box_encode", *matching, constant(4), positive(4))


def numpy_operators(B, T, H):
    x, full = (B, H), (B, T, H)
    whole = indices(9, *x, low=1, dtype="int32")
    yield calls("_npi_nan_to_num _npi_around " + spelled("_npi_is{}", "finite inf nan neginf posinf"), x)
    yield calls("_npi_arctan2 _npi_copysign _npi_ldexp _npi_hypot", positive(*x), positive(H))
    yield calls(spelled("_npi_{0}_scalar _npi_r{0}_scalar", "arctan2 ldexp"), x, scalar=1.5, is_int=False)
    yield calls("_npi_copysign_scalar _npi_rcopysign_scalar", constant(*x), scalar=1.5)  # their backward pass fails
    yield calls(spelled("_npi_{}", "bitwise_and bitwise_or bitwise_xor lcm"), whole, whole._replace(shape=(H,)))
    yield calls(spelled("_npi_{}_scalar", "bitwise_and bitwise_or bitwise_xor lcm"), whole, scalar=6)
    yield calls("_npi_bitwise_not", whole)
    yield calls("_npi_where_lscalar _npi_where_rscalar", indices(2, B, 1), x, scalar=3)
    yield calls("_npi_where_scalar2", indices(2, *x), x=1, y=2)
    yield calls("_npi_polyval", (3,), x)

    for attrs in ({"axis": 1}, {"axis": (0, 2), "keepdims": True}):
        yield calls("_npi_var _npi_std", full, **attrs) + calls("_np_all _np_any", indices(2, *full), **attrs)
    yield calls("_npi_norm", full, axis=(1,), ord=2, flag=1) + calls("_npi_norm", full, axis=(2,), ord=1, flag=-1)
    yield calls("_npi_average", full, axis=(1,), weighted=False)
    for weights in (full, (T,)):
        yield calls("_npi_average", full, positive(*weights), axis=(1,), weighted=True)
    yield calls("_np_cumsum _npi_diff", full, axis=1) + calls("_npi_diff", full, n=2)

    yield calls("_np_moveaxis", full, source=0, destination=-1)
    yield calls("_np_moveaxis", full, source=(2, 0), destination=(0, 1))
    yield calls("_npi_flip", full, axis=(1,)) + calls("_np_roll", full, shift=(1, 2), axis=(0, 2))
    for turns in (1, 2):
        yield calls("_npi_rot90", full, k=turns, axes=(1, 2))
    yield calls("_npi_tril", full, k=-1)
    yield calls("_np_diagonal _np_trace", full, axis1=1, axis2=2) + calls("_np_diagonal _np_trace", full, offset=1)
    yield calls(spelled("_npi_{}", "hstack vstack dstack column_stack"), full, full, num_args=2)
    yield calls("_npi_hsplit", full, indices=(0, 1), axis=1) + calls("_npi_dsplit", full, indices=(0, 2), axis=2)
    yield calls("_npi_pad", full, pad_width=((0, 0), (1, 2), (0, 0)), mode="constant", constant_value=1)

    for left, right in ((x, (H, T)), (full, (H,)), ((H,), (B, H, T)), (full, (2, H, T)), (x, ())):
        yield calls("_np_dot", left, right)
    yield calls("_npi_tensordot", full, (H, 2, T), a_axes_summed=(1, 2), b_axes_summed=(2, 0))
    for count, right in ((0, (2,)), (1, (H, 2)), (2, (T, H, 2))):
        yield calls("_npi_tensordot_int_axes", full, right, axes=count)
    for optimize in (0, 1):
        for subscripts, *shapes in (
            ("bth,bsh->bts", full, (B, 2, H)),
            ("...h,hk->...k", full, (H, 2)),
            ("bh,ah", x, (T, H)),
            ("bth,h,b->tb", full, (H,), (B,)),
            ("bth->hb", full),
        ):
            yield calls("_npi_einsum", *shapes, num_args=len(shapes), subscripts=subscripts, optimize=optimize)


def shape_readers(B, T, H):
    full = (B, T, H)
    yield calls("Crop", (B, T, 6, 7), (B, 1, 3, 4), num_args=2, offset=(1, 2))
    yield calls("reshape_like", full, (B * T, H))
    yield calls("reshape_like", (B * T, H), (B, T, 1), lhs_begin=0, lhs_end=1, rhs_begin=0, rhs_end=2)
    yield calls("broadcast_like", (B, 1, 1), full) + calls("broadcast_like", (1, H), full, lhs_axes=0, rhs_axes=1)
    yield calls("slice_like", full, (B, 1, 2)) + calls("slice_like", full, (1, 1, 2), axes=(-1,))
    yield calls("zeros_like ones_like", full) + calls("zeros_like ones_like", indices(2, B, dtype="int32"))
    yield calls("_npi_full_like", constant(*full), fill_value=2.5)
    yield calls("_contrib_arange_like", full, axis=1) + calls("_contrib_arange_like", (B,), start=1, step=-0.1)
    yield calls("_contrib_arange_like", (2 * B,), repeat=2, step=0.1)
    yield calls("_contrib_BilinearResize2D", (B, 2, T, H), (B, 1, 5, 7), mode="like", scale_height=2, scale_width=2)


# Equal lengths let a wrong axis through every check of shapes, and unequal ones show wrong sizes.
LENGTHS = (6, 2, 5), (3, 3, 3)


def _table(*families):
    return [case for lengths in LENGTHS for family in families for group in family(*lengths) for case in group]


CASES = _table(elementwise, shapes, indexing, reductions, products, layers, numpy_operators)
SHAPE_READERS = _table(shape_readers)
