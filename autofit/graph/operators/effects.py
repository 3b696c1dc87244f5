"""Operators that are there for their effect: samplers, optimizers' updates, and assignments."""

from __future__ import annotations

from .record import ALL, FIRST, NONE, Effect, Record, spelled

_DISTRIBUTIONS = "exponential gamma generalized_negative_binomial negative_binomial normal poisson uniform"
_NUMPY_DISTRIBUTIONS = """
    bernoulli choice exponential gamma gumbel logistic multinomial normal normal_n pareto powerd rayleigh uniform
    uniform_n weibull
"""
_JITTERS = "brightness color_jitter contrast flip_left_right flip_top_bottom hue lighting saturation"
_UPDATES = """
    adam ftml ftrl rmsprop rmspropalex signsgd signum nag_mom mp_nag_mom _sparse_adagrad _contrib_group_adagrad
    _adamw _mp_adamw
"""
_SGD = spelled("{0} mp_{0} multi_{0} multi_mp_{0} preloaded_multi_{0} preloaded_multi_mp_{0}", "sgd sgd_mom")

_SAMPLER, _WRITER = Record(effect=Effect.SAMPLES), Record(effect=Effect.WRITES, gradient=NONE)
_UPDATE = _WRITER.but(writes=ALL, is_update=True)

RECORDS = {
    spelled("_random_{0} _random_{0}_like", _DISTRIBUTIONS): _SAMPLER.but(fills=True),
    spelled("_sample_{}", _DISTRIBUTIONS): _SAMPLER,
    "_random_randint _sample_multinomial _sample_unique_zipfian _shuffle": _SAMPLER,
    spelled("_npi_{}", _NUMPY_DISTRIBUTIONS): _SAMPLER,
    spelled("_image_random_{}", _JITTERS): _SAMPLER,
    spelled("_random_pdf_{}", f"{_DISTRIBUTIONS} dirichlet"): Record(),  # densities, which draw nothing
    spelled("{}_update", f"{_UPDATES} {_SGD}"): _UPDATE,
    spelled("{0}_phase1 {0}_phase2", "lamb_update mp_lamb_update"): _UPDATE,
    spelled("_multi_{0}_update _multi_mp_{0}_update", "adamw lamb") + " reset_arrays": _WRITER.but(writes=ALL),
    "_scatter_set_nd _npi_boolean_mask_assign_scalar _npi_boolean_mask_assign_tensor": _WRITER.but(
        writes=FIRST, is_in_place=True
    ),
    "all_finite multi_all_finite _set_value _onehot_encode": _WRITER,  # what their output holds, or its shape, counts
}
