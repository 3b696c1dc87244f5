"""Each rule for a cut within a sample, against MXNet: values and gradients, in float64 wherever MXNet has that."""

import os
import random

import numpy as np
import pytest

from autofit.graph import traits
from autofit.graph.nodes import Operator
from autofit.graph.operators import TABLE
from autofit.graph.rows import Interval, Rows
from autofit.splitting.cuts import split_for_output, split_from_input
from tests.support.graphs import leaf, node_of

from .cut_checks import check_split, cut, draw_heads, run, unequal_parts

SEEDS = int(os.environ.get("AUTOFIT_TEST_SEEDS", 40))


def each(draw, dims, low, high):
    return tuple(draw.randint(low, high) for _ in range(dims))


def picture(draw, dims, channels=2):
    return (draw.randint(1, 2), channels, *each(draw, dims, 9, 13 if dims == 3 else 23))


def convolution(draw):
    dims, groups = draw.randint(1, 3), draw.randint(1, 2)
    attrs = {"kernel": each(draw, dims, 1, 4), "stride": each(draw, dims, 1, 3), "pad": each(draw, dims, 0, 4)}
    attrs.update(dilate=each(draw, dims, 1, 2), num_filter=4, num_group=groups)
    return "Convolution", [picture(draw, dims), (4, 2 // groups, *attrs["kernel"]), (4,)], attrs


def deconvolution(draw):
    dims = draw.randint(1, 2)
    attrs = {"kernel": each(draw, dims, 1, 5), "stride": each(draw, dims, 1, 3), "pad": each(draw, dims, 0, 3)}
    attrs.update(dilate=each(draw, dims, 1, 2), adj=tuple(draw.randrange(step) for step in attrs["stride"]))
    shape = picture(draw, dims)
    if draw.random() < 0.2 and min(attrs["stride"]) > 1:
        spans = zip(shape[2:], attrs["stride"], attrs["kernel"], attrs["dilate"])
        attrs["target_shape"] = tuple((n - 1) * s + (k - 1) * d + 1 - draw.randint(0, 3) for n, s, k, d in spans)
    return "Deconvolution", [shape, (2, 3, *attrs["kernel"]), (3,)], {**attrs, "num_filter": 3, "no_bias": False}


def pooling(draw):
    dims, kind = draw.randint(1, 3), draw.choice(["max", "avg", "sum", "lp"])
    kernel, convention = (
        each(draw, dims, 2, 4),
        draw.choice(["valid", "full", *["same"] * (dims == 1 and kind == "max")]),
    )
    attrs = {"kernel": kernel, "pool_type": kind, "p_value": 2, "pooling_convention": convention}
    pads = tuple(draw.randint(0, size // 2) * (convention != "same") for size in kernel)
    # A window that lies wholly in the padding has no value.
    most = [size - pad if convention != "valid" else 5 for size, pad in zip(kernel, pads)]
    pads = (0, 0, 0) if convention == "same" else pads  # MXNet insists on three
    attrs.update(pad=pads, stride=tuple(draw.randint(1, top) for top in most), count_include_pad=draw.random() < 0.5)
    shape, letters = picture(draw, dims), "DHW"[-dims:]
    if draw.random() < 0.3 and convention != "same":
        shape, attrs["layout"] = (shape[0], *shape[2:], shape[1]), f"N{letters}C"
    return "Pooling", [shape], attrs


def padding(draw):
    dims = draw.randint(2, 3)
    widths = (0, 0, 0, 0, *each(draw, 2 * dims, 0, 5))
    return "Pad", [picture(draw, dims)], {"mode": draw.choice(["constant", "edge", "reflect"]), "pad_width": widths}


def upsampling(draw):
    scale, shape = draw.randint(2, 4), picture(draw, 2)
    if draw.random() < 0.5:
        return "UpSampling", [shape], {"scale": scale, "sample_type": "nearest", "num_args": 1}
    size = 2 * scale - scale % 2
    return (
        "UpSampling",
        [shape, (2, 1, size, size)],
        {"scale": scale, "sample_type": "bilinear", "num_filter": 2, "num_args": 2},
    )


def shuffling(draw):
    size = draw.randint(2, 3)
    if draw.random() < 0.5:
        return "depth_to_space", [picture(draw, 2, size * size)], {"block_size": size}
    return "space_to_depth", [(1, 2, *(size * n for n in each(draw, 2, 4, 7)))], {"block_size": size}


def cropping(draw):
    shape = picture(draw, 2)
    begin, end = draw.choice([None, 0, 2, -8]), draw.choice([None, -1, shape[2] - 2])
    if draw.random() < 0.5:
        return "slice_axis", [shape], {"axis": draw.choice([2, -2]), "begin": begin or 1, "end": end}
    steps = (None, None, draw.choice([None, 2, 3]), 1)
    return "slice", [shape], {"begin": (None, 0, begin, 1), "end": (None, 2, end, -1), "step": steps}


def mirroring(draw):
    return "reverse", [picture(draw, 2)], {"axis": draw.choice([2, 3, (2, 3)])}


def drawn(name, shapes, attrs, seed, dtype="float64"):
    node = node_of(Operator(name, attrs), [leaf(*shape, dtype=dtype, requires_grad=True) for shape in shapes])
    rng = np.random.RandomState(seed)
    return node, [rng.uniform(0.5, 3, shape).astype(dtype) for shape in shapes], draw_heads(node, rng), rng


def assert_same(actual, expected, what):
    assert actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-11, atol=1e-11), what


def check_window(node, split, arrays, heads, whole, rng):
    ((value,), gradients), (source, *_), (result,) = whole, split.inputs, split.outputs
    sums = {at: np.zeros_like(gradient) for at, gradient in gradients.items()}
    for wanted in map(Interval._make, unequal_parts(result.count, rng)):
        reach = split.reach(wanted)
        what = f"{node.op} on {arrays[0].shape}: {wanted} of axis {result.axis} by {reach}"
        assert 0 <= reach.read.start < reach.read.stop <= source.count and wanted.hull(reach.made) == reach.made, what
        op, (spec,) = split.of_part(node, reach)
        place = (*[slice(None)] * result.axis, slice(wanted.start - reach.made.start, wanted.stop - reach.made.start))
        head = np.zeros(spec.shape)
        head[place] = cut(heads[0], result, *wanted)
        (own,), own_gradients = run(node, op, [cut(arrays[0], source, *reach.read), *arrays[1:]], [head])
        assert own.shape == spec.shape, what
        assert_same(own[place], cut(value, result, *wanted), what)
        for at, gradient in own_gradients.items():
            sums[at][(*[slice(None)] * source.axis, slice(*reach.read)) if at == 0 else ...] += gradient
    for at, gradient in gradients.items():
        assert_same(sums[at], gradient, f"gradient {at} of {node.op} on {arrays[0].shape}, axis {result.axis}")


@pytest.mark.parametrize(
    "family", [convolution, deconvolution, pooling, padding, upsampling, shuffling, cropping, mirroring]
)
def test_parts_with_halos_give_the_wholes_values_and_gradients(family):
    checked = 0
    for seed in range(SEEDS):
        node, arrays, heads, rng = drawn(*family(random.Random(seed)), seed)
        whole = run(node, node.op, arrays, heads)
        for axis, length in enumerate(arrays[0].shape):
            split = split_from_input(node, 0, Rows(axis, 1, length), in_regions=True)
            if split and split.window and split.count > 1:
                assert split_for_output(node, 0, split.outputs[0], in_regions=True) == split
                assert not split_from_input(node, 0, Rows(axis, 1, length)), "a batch's rows have no halo"
                check_window(node, split, arrays, heads, whole, rng)
                checked += 1
    assert checked >= SEEDS


IMAGE, BOXES = (2, 4, 7, 5), np.array([[0, 0, 0, 4, 6], [1, 1, 2, 3, 5], [1, 0.5, 1, 2, 2], [0, 2, 2, 4, 4]])
DEFORMABLE = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 3, "no_bias": True}
# With the input that is cut, and its rows.
WITHOUT_HALOS = [
    ("Pooling", [IMAGE], {"global_pool": True, "pool_type": "avg"}, 0, Rows(2, 1, 7)),
    ("Pooling", [IMAGE], {"global_pool": True, "pool_type": "sum"}, 0, Rows(3, 1, 5)),
    ("Pooling", [IMAGE], {"global_pool": True, "pool_type": "max"}, 0, Rows(1, 1, 4)),
    ("Pooling", [IMAGE], {"global_pool": True, "pool_type": "avg", "layout": "NHWC"}, 0, Rows(1, 1, 4)),
    ("_contrib_AdaptiveAvgPooling2D", [IMAGE], {"output_size": 1}, 0, Rows(2, 1, 7)),
    ("_contrib_AdaptiveAvgPooling2D", [IMAGE], {"output_size": (3, 2)}, 0, Rows(1, 1, 4)),
    ("_contrib_BilinearResize2D", [IMAGE], {"height": 13, "width": 4}, 0, Rows(1, 1, 4)),
    ("BilinearSampler", [IMAGE, (2, 2, 3, 3)], {}, 0, Rows(1, 1, 4)),
    ("_contrib_ROIAlign", [IMAGE, (4, 5)], {"pooled_size": (2, 2), "spatial_scale": 1}, 0, Rows(1, 1, 4)),
    ("_contrib_ROIAlign", [IMAGE, (4, 5)], {"pooled_size": (2, 2), "spatial_scale": 1}, 1, Rows(0, 1, 4)),
    ("ROIPooling", [IMAGE, (4, 5)], {"pooled_size": (2, 2), "spatial_scale": 1}, 0, Rows(1, 1, 4)),
    ("ROIPooling", [IMAGE, (4, 5)], {"pooled_size": (2, 2), "spatial_scale": 1}, 1, Rows(0, 1, 4)),
    ("_contrib_DeformableConvolution", [IMAGE, (2, 18, 7, 5), (3, 4, 3, 3)], DEFORMABLE, 0, Rows(1, 1, 4)),
    (
        "_contrib_DeformableConvolution",
        [IMAGE, (2, 36, 7, 5), (3, 4, 3, 3)],
        {**DEFORMABLE, "num_deformable_group": 2},
        0,
        Rows(1, 2, 2),
    ),
    ("InstanceNorm", [IMAGE, (4,), (4,)], {}, 0, Rows(1, 1, 4)),
    ("L2Normalization", [IMAGE], {"mode": "channel"}, 0, Rows(2, 1, 7)),
    ("L2Normalization", [IMAGE], {"mode": "spatial"}, 0, Rows(1, 1, 4)),
    ("LRN", [IMAGE], {"nsize": 3}, 0, Rows(3, 1, 5)),
    ("_contrib_interleaved_matmul_encdec_qk", [(7, 2, 6), (5, 2, 12)], {"heads": 2}, 0, Rows(0, 1, 7)),
    ("_contrib_interleaved_matmul_encdec_valatt", [(5, 2, 12), (4, 7, 5)], {"heads": 2}, 1, Rows(1, 1, 7)),
]
ONLY_FLOAT32 = "InstanceNorm", "LRN", "_contrib_interleaved"


@pytest.mark.parametrize("name, shapes, attrs, position, rows", WITHOUT_HALOS, ids=[each[0] for each in WITHOUT_HALOS])
def test_other_cuts_within_a_sample_give_the_wholes_values_and_gradients(name, shapes, attrs, position, rows):
    node, arrays, heads, rng = drawn(name, shapes, attrs, 0, "float32" if name.startswith(ONLY_FLOAT32) else "float64")
    arrays[1:] = [BOXES] if "ROI" in name else [each / 3 - 0.5 for each in arrays[1:]]
    split = split_from_input(node, position, rows, in_regions=True)
    assert not (split.window or split.is_coupled) and traits.flowing_inputs(node)
    check_split(node, split, arrays, heads, run(node, node.op, arrays, heads), rng)


@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize("seed", range(5))
def test_channels_last_has_the_windows_of_channels_first(name, seed):
    """Only cuDNN can run it."""
    _, (shape, _, _), attrs = convolution(random.Random(seed))
    attrs = {
        **attrs,
        "num_group": 1,
        "num_filter": 2,
        "no_bias": True,
        "dilate": (1,) * len(attrs["kernel"]),
        "pad": (1,) * len(attrs["kernel"]),
    }
    first = node_of(Operator(name, attrs), [leaf(*shape), leaf(2, 2, *attrs["kernel"])])
    last = first.on(
        [leaf(shape[0], *shape[2:], 2), leaf(2, *attrs["kernel"], 2)],
        [(spec := first.outputs[0].spec)._replace(shape=(spec.shape[0], *spec.shape[2:], 2))],
        first.op.with_attrs(layout=f"N{'DHW'[2 - len(shape) :]}C"),
    )
    for axis, length in list(enumerate(shape))[2:]:
        own, other = (split_from_input(n, 0, Rows(at, 1, length), True) for n, at in ((last, axis - 1), (first, axis)))
        assert own.window == other.window and own.count == other.count
    assert not split_from_input(last, 0, Rows(len(shape) - 1, 1, 2), True)


MODULATED = "_contrib_ModulatedDeformableConvolution"


def test_a_modulated_deformable_convolution_is_a_sum_over_its_channels():
    """In its values, since only a card has the backward pass."""
    shapes, rng = [IMAGE, (2, 18, 7, 5), (2, 9, 7, 5), (3, 4, 3, 3)], np.random.RandomState(0)
    node = node_of(Operator(MODULATED, DEFORMABLE), [leaf(*shape) for shape in shapes])
    arrays, heads = [rng.uniform(-1, 1, shape).astype("float32") for shape in shapes], draw_heads(node, rng)
    split = split_from_input(node, 0, Rows(1, 1, 4), in_regions=True)
    check_split(node, split, arrays, heads, run(node, node.op, arrays, heads), rng)


def test_each_rule_is_tried():
    """Statistics and scans need the driver, so `tests/training/test_one_sample.py` has those."""
    families = convolution, deconvolution, pooling, padding, upsampling, shuffling, cropping, mirroring
    tried = {family(random.Random(seed))[0] for family in families for seed in range(20)} | {
        c[0] for c in WITHOUT_HALOS
    }
    with_the_driver = {
        "_pick",
        "_logsumexp",
        "GroupNorm",
        "LayerNorm",
        "softmax",
        "log_softmax",
        "max",
        "_moments",
        "SoftmaxOutput",
        "RNN",
        "_npi_flip",
    }
    tried.add(MODULATED)
    assert {name for name, record in TABLE.items() if record.region} == tried | with_the_driver
