"""Calls of the operators that are never cut, with inputs on which they are defined."""

import numpy as np

from .cut_cases import Input, calls, constant, corners, indices, positive, spelled

X, SQUARE, IMAGE, PICTURE = (4, 6), (4, 4), (2, 4, 6, 6), Input((6, 6, 3), 0, 1, has_gradient=False)
# Symmetric enough for those that read one triangle, and positive definite.
DEFINITE = Input(SQUARE, 3 * np.eye(4), 3 * np.eye(4) + 0.1)
ROIS = Input((3, 5), (0, 0, 0, 3, 3), (0.1, 1, 1, 5, 5), has_gradient=False)
BYTES = indices(255, 6, 6, 3, dtype="uint8")
HERE = {"ctx": "cpu(0)"}


def samplers():
    for name, count in {"exponential": 1, "poisson": 1, "normal": 2, "gamma": 2}.items():
        parameters = [positive(4, has_gradient=False)] * count
        yield calls(f"_sample_{name}", *parameters, shape=9) + calls(f"_random_pdf_{name}", positive(*X), *parameters)
    chances = Input((4,), 0.3, 0.6, has_gradient=False)
    for name in ("uniform", "negative_binomial", "generalized_negative_binomial"):
        parameters = (chances, positive(4)) if name == "uniform" else (indices(5, 4, low=2), chances)
        yield calls(f"_sample_{name}", *parameters, shape=9) + calls(f"_random_pdf_{name}", positive(*X), *parameters)
    for name in [
        "exponential",
        "poisson",
        "normal",
        "gamma",
        "uniform",
        "negative_binomial",
        "generalized_negative_binomial",
    ]:
        attrs = {"p": 0.5} if name == "negative_binomial" else {}
        yield calls(f"_random_{name}", shape=X, **attrs) + calls(f"_random_{name}_like", constant(*X), **attrs)
    yield calls("_random_pdf_dirichlet", positive(*X), positive(*X))
    yield calls("_random_randint", low=0, high=99, shape=X) + calls("_shuffle", constant(20))
    yield calls("_sample_multinomial", Input((4,), 0.25, 0.25, has_gradient=False), shape=40)
    yield calls("_sample_unique_zipfian", range_max=999, shape=(1, 20))
    yield calls("Dropout", X) + calls("Dropout", X, mode="always", training=False)

    yield calls("_npi_exponential _npi_rayleigh", scale=1, size=X)
    yield calls("_npi_pareto _npi_powerd _npi_weibull", a=2, size=X)
    yield calls("_npi_gumbel _npi_logistic _npi_normal _npi_normal_n", loc=0, scale=1, size=X)
    yield calls("_npi_uniform _npi_uniform_n", low=0, high=1, size=X) + calls("_npi_gamma", shape=2, scale=1, size=X)
    yield calls("_npi_bernoulli", prob=0.5, logit=None, is_logit=False, size=X)
    yield calls("_npi_choice", a=99, size=X) + calls("_npi_multinomial", n=99, pvals=(0.5, 0.5), size=X)

    yield calls(spelled("_image_random_{}", "brightness contrast saturation hue"), PICTURE, min_factor=0, max_factor=1)
    yield calls(spelled("_image_random_{}", "flip_left_right flip_top_bottom lighting"), PICTURE)
    yield calls("_image_random_color_jitter", PICTURE, brightness=0.5, contrast=0, saturation=0, hue=0)


def writers():
    array, rate = positive(*X, has_gradient=False), {"lr": 0.1}
    half, one = array._replace(dtype="float16"), positive(1, has_gradient=False)
    for names, count in (("sgd signsgd", 2), ("sgd_mom nag_mom signum rmsprop", 3), ("adam ftrl", 4)):
        yield calls(spelled("{}_update", names), *[array] * count, **rate)
    yield calls("rmspropalex_update", *[array] * 3, Input(X, 0, 0.1), array, **rate)
    yield calls("ftml_update", *[array] * 5, t=1, **rate)
    yield calls("mp_sgd_update", half, half, array, **rate)
    yield calls("mp_sgd_mom_update mp_nag_mom_update", half, half, array, array, **rate)
    several = {"lrs": (0.1,), "wds": (0,), "num_weights": 1}
    for name, inputs in {
        "sgd": [array] * 2,
        "sgd_mom": [array] * 3,
        "mp_sgd": [half, half, array],
        "mp_sgd_mom": [half, half, array, array],
    }.items():
        yield calls(f"multi_{name}_update", *inputs, **several)
        yield calls(f"preloaded_multi_{name}_update", *inputs, one, one, num_weights=1)
    for mp, inputs in (("", [array] * 4), ("mp_", [half, half, array, array, array])):
        yield calls(f"_{mp}adamw_update", *inputs, one, eta=1, **rate)
        yield calls(f"_multi_{mp}adamw_update", *inputs, one, etas=(1,), **several)
        yield calls(f"_multi_{mp}lamb_update", *inputs, learning_rates=(0.1,), wds=(0,), step_count=(1,), num_tensors=1)
        yield calls(f"{mp}lamb_update_phase1", *inputs, t=1, wd=0)
        yield calls(f"{mp}lamb_update_phase2", inputs[0], array, one, one, *inputs[4:], **rate)
    yield calls("_scatter_set_nd", array, constant(2, 6), indices(4, 1, 2), shape=X)
    mask = indices(2, *X, dtype="bool")
    yield calls("_npi_boolean_mask_assign_scalar", array, mask, value=1, start_axis=0)
    yield calls("_npi_boolean_mask_assign_tensor", array, mask, one, start_axis=0)
    yield calls("all_finite", array, init_output=False) + calls("multi_all_finite", array, init_output=False)
    yield calls("IdentityAttachKLSparseReg", Input(X, 0.1, 0.9), Input((6,), 0.1, 0.9, has_gradient=False))
    for name in ("BatchNorm", "BatchNorm_v1", "_contrib_BatchNormWithReLU"):
        yield calls(name, IMAGE, (4,), (4,), constant(4), positive(4, has_gradient=False), fix_gamma=False)


def pure():
    yield calls("Convolution_v1", IMAGE, (2, 4, 1, 1), (2,), kernel=(1, 1), num_filter=2)
    yield calls("Pooling_v1 im2col", IMAGE, kernel=(2, 2)) + calls("Correlation", IMAGE, IMAGE)
    yield calls("Crop", IMAGE, num_args=1, h_w=(3, 3), center_crop=True)
    yield calls("col2im", (2, 4, 25), output_size=(6, 6), kernel=(2, 2))
    yield calls(
        "SpatialTransformer", IMAGE, (2, 6), target_shape=(3, 3), transform_type="affine", sampler_type="bilinear"
    )
    yield calls(spelled("{}RegressionOutput", "Linear Logistic MAE"), X, constant(*X))
    yield calls("SVMOutput", X, indices(6, 4)) + calls("MakeLoss make_loss", X)
    yield calls("_contrib_PSROIPooling", IMAGE, ROIS, spatial_scale=1, output_dim=1, pooled_size=2)
    yield calls("_contrib_MultiBoxPrior", IMAGE) + calls("_contrib_bipartite_matching", constant(*X), threshold=0)
    yield calls(
        "_contrib_MultiBoxDetection", Input((1, 3, 5), 0, 1, has_gradient=False), constant(1, 20), corners(1, 5)
    )
    boxes = Input((1, 2, 5), (0, 0, 0, 1, 1), (0.1, 0.5, 0.5, 2, 2), has_gradient=False)
    yield calls("_contrib_MultiBoxTarget", corners(1, 5), boxes, constant(1, 3, 5))

    yield calls("scatter_nd", (2, 6), Input((1, 2), (0, 2), (2, 4), True, False), shape=X)
    yield calls("_contrib_index_copy", X, indices(4, 1, dtype="int32"), (1, 6)) + calls("_contrib_index_array", X)
    yield calls("_slice_assign", constant(*X), constant(2, 6), begin=(1,), end=(3,))
    yield calls("_slice_assign_scalar", constant(*X), scalar=2, begin=(1,), end=(3,))
    yield calls("_ravel_multi_index", indices(4, 2, 3), shape=X) + calls("_unravel_index", indices(9, 3), shape=X)
    yield calls("_contrib_allclose", constant(*X), constant(*X)) + calls("argmax_channel", constant(*X))
    yield calls("shape_array size_array diag _np_diag _np_diagflat _npi_diag_indices_from", SQUARE)
    yield calls(spelled("_np_atleast_{}d", "1 2 3"), X, num_args=1) + calls("_npi_ediff1d", X)
    yield calls("_rnn_param_concat", (4,), (6,), num_args=2, dim=0) + calls("khatri_rao", constant(*X), constant(*X))
    yield calls("_histogram", constant(*X), bin_cnt=3, range=(-1, 1)) + calls("_npi_percentile", X, q_scalar=30)
    yield calls("multi_sum_sq", constant(*X), num_arrays=1)
    yield calls("multi_lars", *[positive(2, has_gradient=False)] * 4, eta=1, eps=1)
    yield calls("_npi_delete", constant(*X), int_ind=1, axis=0)
    yield calls("_npi_insert_scalar", constant(*X), constant(1, 6), int_ind=1, axis=0)
    yield calls("_npi_insert_slice", constant(*X), constant(2, 6), start=0, stop=2, step=1, axis=0)
    yield calls("_npi_insert_tensor", constant(*X), constant(2, 6), indices(4, 2, dtype="int64"), axis=0)

    yield calls("_arange _npi_arange", start=0, stop=5, **HERE) + calls("_linspace", start=0, stop=1, num=4, **HERE)
    yield calls("_eye", N=3, **HERE) + calls("_npi_eye", N=3, M=3, **HERE) + calls("_npi_identity", shape=SQUARE)
    yield calls("_npi_blackman _npi_hamming _npi_hanning", M=5) + calls("_npi_indices", dimensions=X)
    yield calls("_npi_logspace", start=0, stop=1, num=4)

    yield calls(spelled("_linalg_{}", "det gelqf inverse potrf potri slogdet sumlogdiag syevd syrk"), DEFINITE)
    yield calls(spelled("_linalg_{}", "extractdiag extracttrian makediag maketrian"), (3, 3))
    yield calls("_linalg_trmm _linalg_trsm _npi_solve", DEFINITE, SQUARE)
    yield calls("_linalg_gemm", SQUARE, SQUARE, SQUARE) + calls("_npi_tensorsolve", DEFINITE, (4,))
    yield calls(spelled("_npi_{}", "cholesky svd eig eigh eigvals eigvalsh pinv_scalar_rcond"), DEFINITE)
    yield calls("_npi_tensorinv", DEFINITE, ind=1) + calls("_npi_pinv", DEFINITE, Input((), 0, 1e-9))

    yield calls(spelled("_image_{}", "flip_left_right flip_top_bottom"), PICTURE) + calls("_image_to_tensor", BYTES)
    yield calls("_image_adjust_lighting", PICTURE, alpha=(1, 1, 1)) + calls("_image_resize", PICTURE, size=(3, 3))
    yield calls("_image_crop", PICTURE, x=1, y=1, width=2, height=2) + calls(
        "_image_normalize", (3, 4, 4), mean=(0,), std=(2,)
    )
    yield calls("_contrib_quantize_v2", constant(*X))


WHOLE_CASES = [case for family in (samplers, writers, pure) for group in family() for case in group]
