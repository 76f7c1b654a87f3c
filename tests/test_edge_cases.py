"""Common failure modes of EM libraries, tested with the default options."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem import Data, Status
from jaxem.datasets import make_batch
from tests.helpers import (
    THREE_COMPONENT_GMM,
    TWO_COMPONENT_GMM,
    assert_params,
    assert_same_fit,
    compute_log_likelihood,
    make_em_options,
)
from tests.reference_values import FAITHFUL_REFERENCE, LINKAGE_COUNTS, LINKAGE_MODEL, TOSSES

ignore_convergence_warning = pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")


@pytest.mark.parametrize(
    ("scale", "shift"), [(1e-8, 0), (1e8, 0), ([1, 1e6], 0), (1, 1.7e9), (1e-60, 0), (1e60, 0)]
)
def test_fit_is_affine_equivariant(faithful, scale, shift):
    scale = np.broadcast_to(scale, 2)
    base_fit = jaxem.fit(TWO_COMPONENT_GMM, faithful)
    transformed = faithful * scale + shift
    fit = jaxem.fit(TWO_COMPONENT_GMM, transformed)
    assert_allclose(fit.params.weights, base_fit.params.weights, 1e-7)
    assert_allclose((fit.params.means - shift) / scale, base_fit.params.means, 1e-6)
    assert_allclose(
        fit.params.covariances / np.outer(scale, scale), base_fit.params.covariances, 1e-5
    )
    assert_allclose(
        fit.log_likelihood + 272 * np.log(scale).sum(), base_fit.log_likelihood, atol=1e-4
    )
    assert_array_equal(jaxem.predict(fit, transformed), jaxem.predict(base_fit, faithful))
    report = jaxem.convergence(fit, transformed)
    assert report.rate == pytest.approx(FAITHFUL_REFERENCE["full"]["rate"], abs=1e-5)
    assert report.discrepancy < 1e-9


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_variance_is_accurate_for_float32_input_with_large_offset(rng, dtype):
    x = (1e4 + rng.normal(0, 0.1**0.5, 500)).astype(np.float32)
    fit = jaxem.fit(jaxem.Gaussian(), x, dtype=dtype)
    assert fit.converged
    assert_allclose(fit.params.covariance, [[x.astype(float).var()]], 1e-5)


@pytest.mark.parametrize(("dtype", "distance"), [(np.float64, 1e8), (np.float32, 1e4)])
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_narrow_distant_clusters_are_not_degenerate(rng, dtype, distance, covariance_type):
    first_cluster, second_cluster = rng.normal(size=(2, 200, 2))
    x = np.concatenate([first_cluster, second_cluster + distance])
    fit = jaxem.fit(jaxem.GaussianMixture(2, covariance_type), x, dtype=dtype)
    assert fit.status is Status.CONVERGED
    covariances = np.array(
        [np.cov(cluster.T, bias=True) for cluster in (first_cluster, second_cluster)]
    )
    expected = covariances if covariance_type == "full" else np.linalg.diagonal(covariances)
    assert_allclose(fit.params.covariances, expected, atol=1e-6)
    report = jaxem.convergence(fit, x)
    assert (report.verdict, report.agrees) == ("maximum", True)


@ignore_convergence_warning
def test_extreme_outlier_gives_finite_responsibilities_and_degenerate_status(faithful):
    x = np.vstack([faithful, [[1e6, 1e7]]])
    responsibilities = jaxem.posterior(jaxem.fit(TWO_COMPONENT_GMM, faithful), x).responsibilities
    assert_array_equal(responsibilities[-1], [0, 1])
    fit = jaxem.fit(TWO_COMPONENT_GMM, x)
    assert fit.status is Status.DEGENERATE  # the outlier forms a single-row component
    assert np.isfinite(jaxem.posterior(fit, x).responsibilities).all()
    assert np.isfinite(fit.log_likelihood)


@ignore_convergence_warning
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": np.float32}, pytest.param({"accelerator": None}, marks=pytest.mark.slow)],
    ids=str,
)
def test_converged_fits_are_near_maximum_with_overlapping_components(options):
    x = make_batch(200, 1000, 2, 3, separation=0.8, seed=3).values
    fits = jaxem.fit_batch(THREE_COMPONENT_GMM, x, **options)
    report = jaxem.convergence(fits, x)
    assert fits.converged.mean() > 0.9
    assert (report.rate > 0.99).sum() > 15
    assert np.mean(report.moved[fits.converged] ** 2 / 2 < 1e-5) >= 0.99


def test_fit_reaches_same_maximum_for_all_seeds(rng):
    x = np.concatenate([rng.normal(0, 1, 300), rng.normal(5, 1, 700)])
    fits = [jaxem.fit(TWO_COMPONENT_GMM, x, seed=seed) for seed in range(100)]
    assert np.ptp([fit.log_likelihood for fit in fits]) < 1e-5
    assert_allclose([fit.params.means[:, 0] for fit in fits], [[0, 5]] * 100, atol=0.15)


def test_same_seed_gives_identical_results_across_processes(faithful):
    code = (
        "import jaxem; fit = jaxem.fit(jaxem.GaussianMixture(3), jaxem.datasets.faithful(), seed=7)"
        "; print(fit.params.covariances.tobytes().hex())"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    fit = jaxem.fit(THREE_COMPONENT_GMM, faithful, seed=7)
    assert process.stdout.strip() == fit.params.covariances.tobytes().hex()


def test_all_result_fields_come_from_best_restart(faithful):
    single_start_fit = jaxem.fit(THREE_COMPONENT_GMM, faithful, restarts=1, seed=1, history=True)
    multistart_fit = jaxem.fit(THREE_COMPONENT_GMM, faithful, restarts=10, seed=1, history=True)
    assert multistart_fit.log_likelihood > single_start_fit.log_likelihood + 0.1
    assert multistart_fit.log_likelihood == pytest.approx(
        compute_log_likelihood(multistart_fit.params, faithful), 1e-12
    )
    assert (
        multistart_fit.history.log_likelihood[multistart_fit.n_steps]
        == multistart_fit.log_likelihood
    )
    start = {name: values[0] for name, values in multistart_fit.history.params.as_dict().items()}
    repeated_fit = jaxem.fit(THREE_COMPONENT_GMM, faithful, init=start)
    assert (repeated_fit.status, repeated_fit.n_steps) == (
        multistart_fit.status,
        multistart_fit.n_steps,
    )
    assert_array_equal(
        jaxem.predict(repeated_fit, faithful), jaxem.predict(multistart_fit, faithful)
    )


def test_integer_weights_equal_repeated_rows(faithful, rng):
    counts = rng.integers(0, 3, 272)
    assert_same_fit(
        jaxem.fit(TWO_COMPONENT_GMM, Data(faithful, counts)),
        jaxem.fit(TWO_COMPONENT_GMM, faithful.repeat(counts, 0)),
    )


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, 1e300])
def test_values_in_zero_weight_rows_are_ignored(faithful, fill_value):
    padded = Data(np.vstack([[[fill_value, fill_value]], faithful]), weights=[0] + [1] * 272)
    fit = jaxem.fit(TWO_COMPONENT_GMM, padded)
    assert_same_fit(fit, jaxem.fit(TWO_COMPONENT_GMM, faithful))
    assert jaxem.evaluate(TWO_COMPONENT_GMM, fit.params, padded).bic == pytest.approx(
        fit.bic, 1e-12
    )
    assert jaxem.convergence(fit, padded).rate == pytest.approx(
        FAITHFUL_REFERENCE["full"]["rate"], abs=1e-6
    )


def test_all_missing_rows_do_not_change_estimates():
    incomplete_fit = jaxem.fit(jaxem.Coin(), TOSSES, tol=1e-14)
    complete_fit = jaxem.fit(jaxem.Coin(), TOSSES[:7], tol=1e-14)
    assert_same_fit(incomplete_fit, complete_fit, rtol=1e-7)
    assert_same_fit(
        jaxem.fit(LINKAGE_MODEL, [LINKAGE_COUNTS, [np.nan] * 4]),
        jaxem.fit(LINKAGE_MODEL, LINKAGE_COUNTS),
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int32),
        lambda x: x.astype(np.uint16),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: x.tolist(),
        lambda x: x[::-1].copy()[::-1],
        np.asfortranarray,
        np.ma.masked_invalid,
        jnp.asarray,
    ],
)
def test_fit_accepts_array_like_input_without_modifying_it(faithful, convert):
    x = np.round(faithful * [60, 1])
    converted = convert(x.copy())
    assert_same_fit(
        jaxem.fit(TWO_COMPONENT_GMM, converted), jaxem.fit(TWO_COMPONENT_GMM, x), rtol=1e-13
    )
    assert_array_equal(np.asarray(converted, float), x)


@pytest.mark.parametrize(
    "tosses",
    [
        np.ma.array([True] * 5 + [False] * 2 + [True] * 3, mask=[0] * 7 + [1] * 3),
        [True] * 5 + [False] * 2 + [None] * 3,
    ],
)
def test_masked_and_none_values_are_missing(tosses):
    assert jaxem.fit(jaxem.Coin(), tosses, **make_em_options(1)).params.p == pytest.approx(0.65)


def test_multinomial_fit_is_accurate_with_large_and_zero_counts():
    from scipy.stats import multinomial

    model = jaxem.GroupedMultinomial([0, 1, 2], [1, 1, 1], np.eye(3))
    fit = jaxem.fit(model, [10**6, 0, 3])
    expected = np.array([10**6, 0, 3]) / 1_000_003
    assert fit.converged
    assert_allclose(fit.params.p, expected, 1e-12)
    assert_allclose(
        fit.log_likelihood, multinomial.logpmf([10**6, 0, 3], 1_000_003, expected), 1e-8
    )


# Degenerate fits and invalid data


def make_collapsing_case(rng, duplicate_count):
    x = np.vstack([rng.normal(size=(200, 2)), np.full((duplicate_count, 2), 4.3)])
    start = {"weights": [0.9, 0.1], "means": [[0, 0], [4.3, 4.3]], "covariances": [np.eye(2)] * 2}
    return x, start


@pytest.mark.parametrize("duplicate_count", [1, 5])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_component_collapsing_onto_one_point_is_degenerate(rng, duplicate_count, dtype):
    x, start = make_collapsing_case(rng, duplicate_count)
    with pytest.warns(jaxem.ConvergenceWarning, match="DEGENERATE.*fewer components"):
        fit = jaxem.fit(TWO_COMPONENT_GMM, x, init=start, dtype=dtype)
    assert fit.status is Status.DEGENERATE
    assert (np.linalg.eigvalsh(fit.params.covariances) > 0).all()
    assert fit.log_likelihood == pytest.approx(
        jaxem.evaluate(TWO_COMPONENT_GMM, fit.params, x).log_likelihood
    )
    assert jaxem.convergence(fit, x).verdict == "undefined"


@ignore_convergence_warning
def test_fit_prefers_non_degenerate_restart(rng):
    x = np.concatenate([rng.normal(0, 1, 150), rng.normal(4, 1, 150), np.full(6, 8.5)])
    single_start_fits = [
        jaxem.fit(TWO_COMPONENT_GMM, x, restarts=1, seed=seed) for seed in range(3)
    ]
    start = {"weights": [0.9, 0.1], "means": [[2], [8.5]], "covariances": [[[4]], [[0.01]]]}
    degenerate_fit = jaxem.fit(TWO_COMPONENT_GMM, x, init=start)
    fit = jaxem.fit(TWO_COMPONENT_GMM, x, restarts=40)
    assert degenerate_fit.status is Status.DEGENERATE
    assert fit.converged
    assert fit.params.covariances.min() > 0.1
    assert (
        fit.log_likelihood
        >= max(candidate.log_likelihood for candidate in single_start_fits) - 1e-3
    )


def test_restarts_are_ranked_by_validity_then_likelihood():
    from jaxem.fitting.ranking import RunQuality, select_best_restarts

    regular, spurious, failed = RunQuality.REGULAR, RunQuality.SPURIOUS, RunQuality.FAILED
    ranks = np.array(
        [[failed, spurious, regular], [spurious, failed, regular], [regular, spurious, regular]]
    )
    log_likelihoods = np.array([[90.0, 1, 5], [50, 90, 5.0005], [1, 2, 4]])
    assert_array_equal(
        select_best_restarts(ranks, log_likelihoods, *np.zeros((2, 3, 3), bool)), [2, 2, 0]
    )


@ignore_convergence_warning
def test_component_initialized_far_from_data_is_degenerate(rng):
    x = np.concatenate([rng.normal(100, 1, 100), rng.normal(110, 1, 100)])
    start = {"weights": [0.4, 0.4, 0.2], "means": [[100], [110], [1e4]]}
    start["covariances"] = np.ones((3, 1, 1))
    fit = jaxem.fit(THREE_COMPONENT_GMM, x, init=start)
    assert fit.status is Status.DEGENERATE
    assert_params(fit.params, start)
    assert fit.log_likelihood == pytest.approx(compute_log_likelihood(fit.params, x))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: np.column_stack([x[:, 0], np.full(272, 0.1)]), "column 1 is constant.*Drop"),
        (lambda x: x[:, [0, 0]] * [1, -3.3] + 7, "column 1 is collinear with column 0.*Drop"),
        (lambda x: (x[:, [0, 0]] * [1, 3.3] + 700).astype("f4"), "column 1 is collinear"),
        (lambda x: x[np.arange(272) % 2], "2 distinct rows are too few for 3 components"),
        (lambda x: x * 1e200, "column 0 is outside the float64 range. Rescale"),
    ],
)
def test_fit_rejects_data_without_likelihood_maximum(faithful, transform, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(THREE_COMPONENT_GMM, transform(faithful))


def test_spherical_covariance_accepts_constant_column(faithful):
    x = np.column_stack([faithful[:, 0], np.ones(272)])
    fit = jaxem.fit(jaxem.Gaussian("spherical"), x)
    assert fit.params.covariance == pytest.approx(faithful[:, 0].var() / 2)


def test_fit_batch_isolates_invalid_datasets():
    x = make_batch(300, 256, 2, 3).values
    corrupted = x.copy()
    corrupted[17, 5, 1] = np.inf
    corrupted[40, :, 0] = 3
    corrupted[41, 0] = -np.inf
    with pytest.warns(
        jaxem.ConvergenceWarning, match="3 INVALID_DATA. Dataset 17: row 5"
    ) as recorded_warnings:
        fits = jaxem.fit_batch(THREE_COMPONENT_GMM, corrupted)
    assert len(recorded_warnings) == 1
    assert recorded_warnings[0].filename == __file__
    assert_array_equal(np.flatnonzero(fits.status == Status.INVALID_DATA), [17, 40, 41])
    assert "column 0 is constant" in fits[40].message
    assert np.isnan(fits.params.means[40]).all()
    valid_mask = fits.status != Status.INVALID_DATA
    assert_same_fit(fits[valid_mask], jaxem.fit_batch(THREE_COMPONENT_GMM, x)[valid_mask], rtol=0)


def test_fit_ending_at_max_steps_is_not_converged(faithful):
    required_steps = jaxem.fit(TWO_COMPONENT_GMM, faithful, restarts=1).n_steps
    with pytest.warns(jaxem.ConvergenceWarning, match="MAX_STEPS.*Raise max_steps"):
        fit = jaxem.fit(TWO_COMPONENT_GMM, faithful, restarts=1, max_steps=required_steps)
    assert (fit.status, fit.n_steps) == (Status.MAX_STEPS, required_steps)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rounding_error_is_not_reported_as_likelihood_decrease(faithful, dtype):
    nearly_collinear = faithful @ [[1, 1], [0, 1e-6]]
    fits = jaxem.fit_batch(
        TWO_COMPONENT_GMM, [faithful, nearly_collinear], dtype=dtype, **make_em_options(300)
    )
    assert_array_equal(fits.status, Status.MAX_STEPS)
    assert_array_equal(fits.n_steps, 300)


@pytest.mark.parametrize("outcome", [0, 1])
def test_boundary_maximum_is_not_degenerate(outcome):
    tosses = [[outcome] * 7 + [np.nan] * 3, [outcome] * 10]
    fits = jaxem.fit_batch(jaxem.Coin(), tosses)
    report = jaxem.convergence(fits, tosses)
    assert fits.converged.all()
    assert_allclose(fits.log_likelihood, 0, atol=1e-5)
    assert_allclose(report.rate, [0.3, 0], atol=1e-9)
    assert list(report.verdict) == ["boundary"] * 2
    assert "At a bound: p." in repr(report[0])


def test_fit_initialized_near_boundary_does_not_stop_prematurely():
    fit = jaxem.fit(LINKAGE_MODEL, [125, 18, 20, 0], init={"p": [1e-13, 1 - 1e-13]})
    assert fit.params.p[0] == pytest.approx((125 - 2 * 38) / 163, abs=1e-3)
