"""Distribution families: comparisons with SciPy and closed forms, and edge cases."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxem
from jaxem import Data, Gaussian, Mixture, PointMass, Poisson, Regression, Status, Uniform
from jaxem.families.gamma_functions import (
    log_gamma_remainder,
    log_minus_digamma,
    solve_shape_equation,
)
from tests.cases import CASES, FAMILY_CASES
from tests.helpers import assert_params, assert_same_fit, make_em_options

NAN = np.nan
ignore_convergence_warning = pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")


def convert_to_data(data):
    return data if isinstance(data, Data) else Data(data)


def map_observed_rows(data, logpdf):
    """Return ``logpdf(observed_mask, row_index)`` per row, or 0 if no value is observed."""
    observed_mask = ~np.isnan(data.values)
    return [logpdf(mask, i) if mask.any() else 0 for i, mask in enumerate(observed_mask)]


def compute_normal_logpdf(data, mean, covariance):
    row_covariances = np.broadcast_to(covariance, (len(data.values), *covariance.shape[-2:]))
    return map_observed_rows(
        data,
        lambda mask, i: stats.multivariate_normal(
            mean[mask], row_covariances[i][mask][:, mask]
        ).logpdf(data.values[i, mask]),
    )


def compute_student_t_logpdf(params, data):
    return map_observed_rows(
        data,
        lambda mask, i: stats.multivariate_t(
            params.location[mask], params.scale_matrix[mask][:, mask], float(params.df)
        ).logpdf(data.values[i, mask]),
    )


def compute_tobit_logpdf(params, data):
    distribution = stats.norm(params.beta[0] + data.covariates @ params.beta[1:], params.sigma)
    y = data.values[:, 0]
    return np.nan_to_num(
        np.choose(
            data.censored + 1,
            [distribution.logcdf(y), distribution.logpdf(y), distribution.logsf(y)],
        )
    )


def sum_observed_columns(log_densities):
    return np.nansum(log_densities, axis=1)


SCIPY_LOG_DENSITIES = {
    "gaussian with missing values": lambda p, data: compute_normal_logpdf(
        data, p.mean, p.covariance
    ),
    "diagonal with noise": lambda p, data: compute_normal_logpdf(
        data, p.mean, (p.covariance + data.noise)[..., None] * np.eye(2)
    ),
    "gaussian with noise": lambda p, data: compute_normal_logpdf(
        data, p.mean, p.covariance + data.noise
    ),
    "student t": compute_student_t_logpdf,
    "factor analysis": lambda p, data: compute_normal_logpdf(
        data, p.mean, p.loadings @ p.loadings.T + np.diag(p.uniquenesses)
    ),
    "regression": compute_tobit_logpdf,
    "poisson": lambda p, data: sum_observed_columns(
        stats.poisson.logpmf(data.values, p.rate * data.exposure)
    ),
    "negative binomial": lambda p, data: sum_observed_columns(
        stats.nbinom.logpmf(data.values, p.size, p.size / (p.size + p.rate * data.exposure))
    ),
    "binomial": lambda p, data: sum_observed_columns(
        stats.binom.logpmf(data.values, data.trials, p.p)
    ),
    "categorical": lambda p, data: map_observed_rows(
        data, lambda mask, i: np.log(p.probabilities[mask, data.values[i, mask].astype(int)]).sum()
    ),
    "gamma": lambda p, data: sum_observed_columns(
        stats.gamma.logpdf(data.values, p.shape, scale=1 / p.rate)
    ),
}


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_log_density_matches_scipy(name):
    family, data = FAMILY_CASES[name]
    fit = jaxem.fit(family, data, **make_em_options(5))
    expected = SCIPY_LOG_DENSITIES[name](fit.params, convert_to_data(data))
    assert_allclose(jaxem.log_density(fit, data), expected, 1e-10, atol=1e-12)
    assert fit.log_likelihood == pytest.approx(np.sum(expected), 1e-11)


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_mixture_handles_weights_zero_weight_rows_and_all_missing_rows(name, rng):
    family, data = FAMILY_CASES[name]
    model = Mixture(family, 2)
    data = convert_to_data(data)
    counts = rng.integers(0, 3, 400)
    fit = jaxem.fit(model, jax.tree.map(lambda x: x.repeat(counts, 0), data), **make_em_options(6))

    def corrupt_zero_weight_rows(x):
        return np.where(counts.reshape(-1, *[1] * (x.ndim - 1)) > 0, x, -np.inf)

    weighted = replace(jax.tree.map(corrupt_zero_weight_rows, data), weights=counts)
    assert_same_fit(jaxem.fit(model, weighted, **make_em_options(6)), fit, rtol=1e-7)

    padded = jax.tree.map(lambda x: np.concatenate([x, x[:20]]).astype(float), data)
    padded.values[400:] = NAN
    unpadded_fit, padded_fit = jaxem.fit_batch(model, [data, padded])
    assert unpadded_fit.converged and padded_fit.converged
    assert padded_fit.bic == pytest.approx(unpadded_fit.bic, abs=4e-5)


@pytest.mark.parametrize("name", [name for name in FAMILY_CASES if "noise" not in name])
def test_fit_recovers_parameters_from_samples(name):
    family, data = FAMILY_CASES[name]
    model = Mixture(family, 2)
    data = convert_to_data(data)
    true_params = jaxem.fit(model, data).params
    design = {
        field: np.repeat(x, 20, 0)
        for field, x in data.arrays().items()
        if field not in ("values", "censored")
    }
    samples = Data(jaxem.sample(model, true_params, 8000, **design), **design)
    fit = jaxem.fit(model, samples, init=true_params)
    # Twice the log-likelihood gain over true_params is chi-squared distributed.
    gain = fit.log_likelihood - jaxem.log_likelihood(model, true_params, samples)
    assert 0 < 2 * gain < stats.chi2.isf(1e-4, fit.n_parameters)


@pytest.mark.parametrize(
    "name", ["gaussian with noise", "student t", "factor analysis", "regression", "gamma"]
)
def test_mixture_fit_is_affine_equivariant(name):
    family, data = FAMILY_CASES[name]
    model = Mixture(family, 2)
    data = convert_to_data(data)
    scale = np.array([1e-8, 1e8, 3, 5])[: data.values.shape[1]]
    transformed = replace(data, values=(data.values + 1e4 * (name != "gamma")) * scale)
    if data.noise is not None:
        transformed = replace(transformed, noise=data.noise * np.outer(scale, scale))
    if data.covariates is not None:
        transformed = replace(transformed, covariates=data.covariates * [1e-9, 1e3] + [0, 1.7e9])
    base_fit = jaxem.fit(model, data, **make_em_options(6))
    fit = jaxem.fit(model, transformed, **make_em_options(6))
    uncensored_mask = ~np.isnan(data.values) & (
        True if data.censored is None else data.censored[:, None] == 0
    )
    assert_allclose(
        fit.log_likelihood + uncensored_mask.sum(0) @ np.log(scale), base_fit.log_likelihood, 1e-9
    )
    assert_allclose(fit.params.weights, base_fit.params.weights, 1e-8)
    assert_array_equal(jaxem.predict(fit, transformed), jaxem.predict(base_fit, data))


@pytest.mark.parametrize(
    "name", ["student t mixture", "regression mixture", "outliers", "categorical mixture"]
)
def test_float32_fit_matches_float64_and_records_correct_q(name):
    model, data = CASES[name]
    float64_fit = jaxem.fit(model, data, restarts=1)
    float32_fit = jaxem.fit(
        model, data, restarts=1, dtype="float32", accelerator=None, history=True
    )
    assert float32_fit.converged
    assert float32_fit.log_likelihood == pytest.approx(float64_fit.log_likelihood, abs=1e-5)
    params_0, params_1 = (
        jax.tree.map(lambda x, t=t: x[t], float32_fit.history.params) for t in (0, 1)
    )
    assert float32_fit.history.q[0] == pytest.approx(jaxem.Q(model, params_1, params_0, data), 1e-5)


@pytest.mark.parametrize("name", ["counts", "factor analysis"])
def test_condensed_dataset_gives_same_em_steps(name, rng, x64):
    if name == "counts":
        model = Mixture(Poisson(), 2)
        x = rng.poisson([1, 4], (5000, 2)) * rng.integers(1, 3, (5000, 1))
        x = np.where(rng.random(x.shape) < 0.1, NAN, x)
    else:
        model = jaxem.FactorAnalysis(1)
        x = rng.normal(size=(5000, 4)) + rng.normal(3, 1, (5000, 1))
    data = Data(x, rng.random(5000))
    start = jaxem.fit(model, x[:300], **make_em_options(1)).params
    assert len(model.condense(data).values) < 200
    expected_params = start
    for _ in range(5):
        expected_params = jax.jit(jaxem.core.em_step)(model, expected_params, data)
    assert_params(jaxem.fit(model, data, init=start, **make_em_options(5)).params, expected_params)
    batch_fits = jaxem.fit_batch(model, [data, x[:4000]], **make_em_options(5))
    assert_same_fit(jaxem.fit(model, data, **make_em_options(5)), batch_fits[0])
    x[4321] = np.inf
    with pytest.raises(ValueError, match="row 4321"):
        jaxem.fit(model, x)


# Missing values and latent variables


def test_posterior_returns_conditional_means_and_variances():
    params = {"mean": [1, 2], "covariance": [[4, 2], [2, 3]]}
    rows = [[3, NAN], [NAN, NAN], [0.1, 7]]
    values, variances = jaxem.posterior(jaxem.evaluate(Gaussian(), params, rows), rows)
    assert_allclose(values, [[3, 3], [1, 2], [0.1, 7]])
    assert_allclose(variances, [[0, 2], [4, 3], [0, 0]])

    model = jaxem.GaussianMixture(2, "spherical")
    params = model.Params([0.5, 0.5], [[-1, 0], [1, 10]], [1, 1])
    rows = [[0, NAN], [0.1, 7]]
    _, values, variances = jaxem.posterior(jaxem.evaluate(model, params, rows), rows)
    assert_array_equal(values[1], [0.1, 7])
    assert_allclose([values[0], variances[0]], [[0, 5], [0, 26]])


def test_gaussian_fits_many_columns_with_missing_values(rng):
    x = rng.normal(size=(200, 8)) @ rng.normal(size=(8, 8))
    x[rng.random(x.shape) < 0.1] = NAN
    fit = jaxem.fit(Gaussian(), x)
    assert fit.log_likelihood == pytest.approx(
        sum(compute_normal_logpdf(Data(x), *fit.params.as_dict().values()))
    )
    assert jaxem.convergence(fit, x).agrees


def test_gaussian_subtracts_noise_covariance_for_all_noise_shapes(rng):
    x = rng.normal(0, 2, (300, 2))
    for noise in (np.ones(300), np.ones((300, 2)), np.tile(np.eye(2), (300, 1, 1))):
        fit = jaxem.fit(Gaussian(), Data(x, noise=noise), tol=1e-12)
        assert_allclose(fit.params.covariance, np.cov(x.T, bias=True) - np.eye(2), atol=1e-6)
    standard_fit = jaxem.evaluate(
        Gaussian(), {"mean": [0], "covariance": [[1]]}, Data([2], noise=[1])
    )
    assert_allclose(jaxem.posterior(standard_fit, Data([2], noise=[1])), [[[1]], [[0.5]]])


def test_batch_of_complete_and_incomplete_datasets_matches_individual_fits(faithful):
    model = jaxem.GaussianMixture(2)
    incomplete = faithful.copy()
    incomplete[::7, 0] = NAN
    fits = jaxem.fit_batch(
        model, np.stack([incomplete, faithful, incomplete]), **make_em_options(5)
    )
    for fit, x in zip(fits, (incomplete, faithful, incomplete), strict=True):
        assert_same_fit(fit, jaxem.fit(model, x, **make_em_options(5)))


def test_core_run_detects_missing_values_under_jit_and_vmap(faithful, x64):
    incomplete = faithful.copy()
    incomplete[::7, 0] = NAN
    start = jaxem.fit(Gaussian(), faithful[:9]).params
    run = jax.jit(jax.vmap(lambda x: jaxem.core.run(Gaussian(), start, x).log_likelihood))
    for datasets in ([faithful, faithful], [faithful, incomplete]):
        assert_allclose(
            run(np.stack(datasets)), jaxem.fit_batch(Gaussian(), datasets).log_likelihood, atol=1e-5
        )


def test_labels_determine_component_order_and_full_labels_give_rate_zero(faithful):
    is_short = faithful[:, 0] < 3
    fit = jaxem.fit(jaxem.GaussianMixture(2), Data(faithful, labels=is_short))
    assert_allclose(fit.params.means, [faithful[~is_short].mean(0), faithful[is_short].mean(0)])
    assert jaxem.convergence(fit, Data(faithful, labels=is_short)).rate < 1e-12
    # Row 1 is a short eruption.
    single_label_data = Data(faithful, labels=np.where(np.arange(272) == 1, 1, -1))
    single_label_fit = jaxem.fit(jaxem.GaussianMixture(2), single_label_data)
    assert single_label_fit.params.means[1, 0] == pytest.approx(2.036, 1e-3)


# Heterogeneous components


def test_zero_inflated_poisson_solves_likelihood_equations():
    model, x = CASES["zero inflation"]
    fit = jaxem.fit(model, x, tol=1e-12)
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - x[x > 0].mean(), 0.1, 9)
    assert_params(
        fit.params, {"rate_1": [rate], "weights": [1 - x.mean() / rate, x.mean() / rate]}, 1e-6
    )
    assert fit.n_parameters == 2
    samples = jaxem.sample(model, {"weights": [0.5, 0.5], "rate_1": [30]}, 4000)
    assert np.mean(samples == 0) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("family", [jaxem.Gamma(), Gaussian()])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_point_mass_with_continuous_family_equals_hurdle_model(family, scale):
    x = scale * CASES["hurdle"][1]
    fit = jaxem.fit(Mixture([PointMass(0), family]), x)
    positive_fit = jaxem.fit(family, x[x > 0])
    zero_fraction = np.mean(x == 0)
    assert fit.params.weights[0] == pytest.approx(zero_fraction)
    assert fit.log_likelihood == pytest.approx(
        positive_fit.log_likelihood - 300 * stats.bernoulli(zero_fraction).entropy()
    )


def test_uniform_component_uses_range_of_each_dataset(rng):
    x = rng.normal(size=(2, 70_000, 1))  # large enough to initialize from a subsample
    x[:, 5, 0] = [1e6, -40]
    fits = jaxem.fit_batch(Mixture([Gaussian(), Uniform()]), x)
    assert fits.converged.all()
    assert_allclose([fits.params.low_1, fits.params.high_1], [x.min(1), x.max(1)], 1e-12)
    assert_allclose(fits.params.covariance_0.ravel(), 1, atol=0.02)
    assert_array_equal(jaxem.predict(fits, x)[:, 5], 1)
    assert_array_equal(fits.n_parameters, 3)


@pytest.mark.parametrize("name", ["point", "uniform"])
def test_weight_of_parameter_free_component_can_reach_zero(name, rng):
    if name == "point":
        model = Mixture([Poisson(), PointMass(0)])
        x = rng.binomial(6, 0.4, 300)
    else:
        model = Mixture([Gaussian(), Uniform(-50, 50)])
        x = rng.uniform(-1, 1, 300)
    fit = jaxem.fit(model, x)
    assert fit.converged
    single_component_fit = jaxem.fit(model.components.families[0], x)
    assert fit.log_likelihood == pytest.approx(single_component_fit.log_likelihood, abs=1e-5)
    report = jaxem.convergence(fit, x)
    assert (report.verdict, report.agrees) == ("boundary", True)
    assert "At a bound: weights[1]." in repr(report)


def test_mixture_proportions_converge_within_optimality_bound(rng):
    x = np.concatenate([rng.normal(-2, 1, 300), rng.normal(1, 1, 200)])
    log_likelihoods = stats.norm.logpdf(x[:, None], [-9, -2, -0.5, 1, 4, 60])
    likelihoods = np.exp(log_likelihoods)
    fit = jaxem.fit(jaxem.MixtureProportions(False), likelihoods)
    log_space_fit = jaxem.fit(jaxem.MixtureProportions(True), log_likelihoods - 2000)
    assert fit.converged and log_space_fit.converged
    assert (
        500 * np.log((likelihoods / (likelihoods @ fit.params.weights)[:, None]).mean(0).max())
        < 1e-5
    )
    assert 500 * fit.params.weights[-1] < 1e-5  # log-likelihood lost to this component
    squarem_fit = jaxem.fit(jaxem.MixtureProportions(), likelihoods, accelerator="squarem")
    assert squarem_fit.converged
    assert squarem_fit.params.weights[-1] == 0
    assert log_space_fit.log_likelihood + 500 * 2000 == pytest.approx(fit.log_likelihood, abs=1e-5)
    assert jaxem.convergence(fit, likelihoods).verdict == "boundary"
    one_hot_fit = jaxem.fit(
        jaxem.MixtureProportions(log=True), [[0, -np.inf]] * 3 + [[-np.inf, 0]], tol=1e-10
    )
    assert_allclose(one_hot_fit.params.weights, [0.75, 0.25])


# Edge cases


def test_gamma_shape_functions_are_accurate_to_rounding_error(x64):
    shapes = np.logspace(-3, 2, 30)
    assert_allclose(log_minus_digamma(shapes), np.log(shapes) - special.digamma(shapes), 1e-12)
    expected = special.gammaln(shapes) - shapes * np.log(shapes) + shapes
    assert_allclose(log_gamma_remainder(shapes), expected, atol=1e-12)
    shapes = np.logspace(-3, 12, 30)
    assert_allclose(solve_shape_equation(log_minus_digamma(shapes)), shapes, 1e-12)


def test_categorical_mixture_counts_parameters_with_unequal_levels(rng):
    fit = jaxem.fit(
        Mixture(jaxem.Categorical((2, 3, 5)), 2),
        rng.integers(0, [2, 3, 5], (99, 3)),
        **make_em_options(3),
    )
    assert fit.n_parameters == 15
    assert_array_equal(fit.params.probabilities[:, 0, 2:], 0)


def test_censored_regression_is_accurate_at_forty_standard_deviations():
    data = Data([40, -40, -40, 0], covariates=np.zeros(4), censored=[1, -1, 1, 0])
    fit = jaxem.evaluate(Regression(), {"beta": [0, 0], "sigma": 1}, data)
    log_tail = stats.norm.logsf(40)
    assert_allclose(jaxem.log_density(fit, data)[:3], [log_tail, log_tail, 0], 1e-14, atol=1e-300)
    assert_allclose(jaxem.posterior(fit, data).values[0], stats.truncnorm(40, np.inf).mean(), 1e-10)


@pytest.mark.parametrize("family", [Poisson(), jaxem.Binomial(3 * 10**6)])
def test_count_families_are_accurate_for_large_counts(family, rng):
    x = rng.poisson(np.repeat([1e6, 1.003e6], 100))
    fit = jaxem.fit(Mixture(family, 2), x, **make_em_options(400))
    assert fit.status is Status.MAX_STEPS  # rounding error must not cause LIKELIHOOD_FELL
    single_component_fit = jaxem.fit(family, x)
    distribution = (
        stats.poisson(x.mean()) if type(family) is Poisson else stats.binom(3e6, x.mean() / 3e6)
    )
    assert single_component_fit.log_likelihood == pytest.approx(
        distribution.logpmf(x).sum(), abs=1e-5
    )


@pytest.mark.parametrize("family", [jaxem.Binomial(), jaxem.Categorical(2), Poisson()])
def test_all_zero_column_does_not_change_log_likelihood(family, rng):
    x = rng.random((300, 5)) < np.where(rng.random((300, 1)) < 0.5, 0.05, 0.9)
    with_zeros = np.column_stack([x, np.zeros(300)])
    fit = jaxem.fit(Mixture(family, 2), with_zeros)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(
        jaxem.fit(Mixture(family, 2), x).log_likelihood, abs=2e-5
    )
    assert jaxem.log_density(fit, np.ones((1, 6))) == -np.inf
    assert jaxem.convergence(fit, with_zeros).verdict == "boundary"


def test_student_t_reports_df_at_upper_bound_for_light_tails(rng):
    x = rng.uniform(size=200)
    fit = jaxem.fit(jaxem.StudentT(), x)
    assert fit.converged
    assert fit.params.df == 200
    assert "At a bound: df." in repr(jaxem.convergence(fit, x))


def test_negative_binomial_reduces_to_poisson_without_overdispersion(rng):
    x = rng.poisson(3, (60, 200, 1))
    fits = jaxem.fit_batch(jaxem.NegativeBinomial(), x)
    poisson_fits = jaxem.fit_batch(Poisson(), x)
    assert fits.converged.all()
    gain = fits.log_likelihood - poisson_fits.log_likelihood
    underdispersed = (x.var(1) < x.mean(1))[:, 0]
    assert_allclose(gain[underdispersed], 0, atol=1e-5)
    assert (gain[~underdispersed] > -1e-5).all()


def test_negative_binomial_matches_scipy_for_large_counts(rng):
    x = rng.negative_binomial(20_000, 20_000 / 1_020_000, 200)
    scipy_result = optimize.minimize_scalar(
        lambda log_size: (
            -stats.nbinom.logpmf(
                x, np.exp(log_size), np.exp(log_size) / (np.exp(log_size) + x.mean())
            ).sum()
        ),
        (9, 11),
    )
    assert jaxem.fit(jaxem.NegativeBinomial(), x).log_likelihood == pytest.approx(
        -scipy_result.fun, abs=1e-5
    )


@pytest.mark.parametrize("k", [20, 200])
def test_mixture_proportions_converge_on_fine_grid(k, rng):
    likelihoods = stats.norm.pdf(rng.normal(0, 1.5, (10, 500, 1)), np.linspace(-5, 5, k))
    fits = jaxem.fit_batch(jaxem.MixtureProportions(), likelihoods)
    assert fits.converged.all()
    assert (
        500 * np.log((likelihoods / (likelihoods @ fits.params.weights[..., None])).mean(1).max())
        < 1e-5
    )


def test_fit_from_distant_start_is_not_degenerate(rng):
    x = rng.normal(size=200)
    gaussian_fit = jaxem.fit(Gaussian(), x, init={"mean": [1e9]})
    assert_params(gaussian_fit.params, {"mean": [x.mean()], "covariance": [[x.var()]]})
    y = 2 * x + rng.normal(size=200)
    options = {"init": {"beta": [0, 2]}, "fixed": {"beta": [0, 1]}}
    fit = jaxem.fit(Regression(), Data(y, covariates=x + 1.7e9), **options)
    assert fit.params.sigma == pytest.approx(np.std(y - 2 * x), 1e-6)


@ignore_convergence_warning
def test_params_of_batch_with_invalid_dataset_are_reusable(rng):
    model = Mixture(Poisson(), 2)
    datasets = rng.poisson(np.repeat([1, 9], 50), (3, 100))[..., None]
    datasets[1, 0] = -1
    initial_fits = jaxem.fit_batch(model, datasets, max_steps=1)
    assert_array_equal(
        jaxem.fit_batch(model, datasets, init=initial_fits.params).status,
        [0, Status.INVALID_DATA, 0],
    )
    assert_allclose(
        jaxem.log_likelihood(model, initial_fits.params, datasets), initial_fits.log_likelihood
    )
    assert_array_equal(np.isnan(jaxem.sample(model, initial_fits.params, 3)).all((1, 2)), [0, 1, 0])


def test_fit_rejects_uniform_bounds_that_exclude_all_data(rng):
    with pytest.raises(ValueError, match="at or below the Uniform's low"):
        jaxem.fit(Mixture([Gaussian(), Uniform(low=20)]), rng.normal(size=200))


@ignore_convergence_warning
def test_factor_analysis_with_zero_uniqueness_is_not_degenerate(rng):
    # An exact one-factor fit of these correlations requires a loading greater than 1.
    correlations = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    x = rng.multivariate_normal(np.zeros(3), correlations, 2000)
    fit = jaxem.fit(jaxem.FactorAnalysis(1), x)
    report = jaxem.convergence(fit, x)
    assert fit.status in (Status.CONVERGED, Status.MAX_STEPS)
    assert report.moved**2 / 2 < 1e-5 or not fit.converged
    assert "At a bound: uniquenesses[0]." in repr(report)


@ignore_convergence_warning
@pytest.mark.parametrize("name", ["student t", "gamma", "regression"])
def test_component_collapsing_onto_duplicate_rows_is_degenerate(name, rng):
    values = np.concatenate([rng.gamma(9, 1, 100), np.full(5, 30)])
    data = Data(values, covariates=rng.normal(size=105)) if name == "regression" else values
    start = {
        "student t": {"location": [[9], [30]], "scale_matrix": np.ones((2, 1, 1))},
        "gamma": {"shape": [[9], [300]], "rate": [[1], [10]]},
        "regression": {"beta": [[9, 0], [30, 0]], "sigma": [3, 1]},
    }[name]
    fit = jaxem.fit(Mixture(FAMILY_CASES[name][0], 2), data, init=start, restarts=1)
    assert fit.status is Status.DEGENERATE
    assert np.isfinite(fit.log_likelihood)


def test_regression_with_fixed_intercept_matches_least_squares(rng):
    x = rng.normal(50, 3, 80)
    y = 2 * x + rng.normal(size=80)
    options = {"init": {"beta": [7, 1]}, "fixed": {"beta": [True, False]}, "tol": 1e-12}
    fit = jaxem.fit(Regression(), Data(y, covariates=x), **options)
    assert_allclose(fit.params.beta, [7, x @ (y - 7) / (x @ x)], 1e-9)
    no_intercept_fit = jaxem.fit(Regression(intercept=False), Data(y, covariates=x))
    assert_allclose(no_intercept_fit.params.beta, [x @ y / (x @ x)], 1e-12)


X = np.arange(1.0, 9)
INVALID_CALLS = {
    "Gaussian has a density and Poisson has probabilities": lambda: Mixture(
        [Gaussian(), Poisson()]
    ),
    "shares covariance": lambda: Mixture([Gaussian("tied"), Uniform()]),
    "would all be the same": lambda: Mixture(Uniform(), 2),
    "Omit k": lambda: Mixture([Poisson()], 2),
    "df must be positive": lambda: jaxem.StudentT(0),
    "low must be below high": lambda: Uniform(1, 0),
    "levels must be a positive integer": lambda: jaxem.Categorical((2, 0)),
    "noise, which Mixture": lambda: jaxem.fit(Mixture([Gaussian(), Uniform()]), Data(X, noise=X)),
    "noise, which StudentT": lambda: jaxem.fit(jaxem.StudentT(), Data(X, noise=X)),
    "labels, which Gaussian": lambda: jaxem.fit(Gaussian(), Data(X, labels=X)),
    "needs covariates": lambda: jaxem.fit(Regression(), X),
    "Regression takes one response": lambda: jaxem.fit(Regression(), Data(np.eye(8), covariates=X)),
    "row 7: covariates must be finite": lambda: jaxem.fit(
        Regression(), Data(X, covariates=[*X[1:], NAN])
    ),
    "row 1: censored must be": lambda: jaxem.fit(Regression(), Data(X, covariates=X, censored=X)),
    "every response is censored": lambda: jaxem.fit(
        Regression(), Data(X, covariates=X, censored=X > 0)
    ),
    "3 factors for 3 columns": lambda: jaxem.fit(jaxem.FactorAnalysis(3), np.eye(3)),
    "row 1, column 0: counts must be non-negative integers": lambda: jaxem.fit(Poisson(), [1, -1]),
    "the row is outside the support of every component: counts": lambda: jaxem.fit(
        Mixture([PointMass(), Poisson()]), [0, 0.5]
    ),
    "row 0, column 0: exposure must be positive": lambda: jaxem.fit(
        Poisson(), Data(X, exposure=X - 1)
    ),
    "exposure of data has shape": lambda: jaxem.fit(Poisson(), Data(X, exposure=np.ones((8, 2)))),
    "dataset 1 has no exposure": lambda: jaxem.fit_batch(Poisson(), [Data(X, exposure=X), X]),
    "a count exceeds its trials": lambda: jaxem.fit(jaxem.Binomial(), X),
    "column 0: every count is 0": lambda: jaxem.fit(jaxem.NegativeBinomial(), 0 * X),
    "row 2, column 0: a category must be": lambda: jaxem.fit(jaxem.Categorical(3), X),
    "levels has 2 items, but data has 1": lambda: jaxem.fit(jaxem.Categorical((9, 9)), X),
    "must be 0 where an item has no such level": lambda: jaxem.fit(
        jaxem.Categorical((2, 4)), [[0, 0]], init={"probabilities": np.full((2, 4), 0.25)}
    ),
    "a Gamma takes positive values": lambda: jaxem.fit(jaxem.Gamma(), X - 1),
    "noise must be a finite variance": lambda: jaxem.fit(Gaussian(), Data(X, noise=-X)),
    "positive semidefinite": lambda: jaxem.fit(
        Gaussian(), Data([[1, 2]], noise=[[[1, 2], [2, 1]]])
    ),
    "column 1: every value is missing": lambda: jaxem.fit(Gaussian(), [[1, NAN], [2, NAN]]),
    "labels must be integers from 0 to 1": lambda: jaxem.fit(
        Mixture(Poisson(), 2), Data(X, labels=X)
    ),
    "row 0: the row is outside the support of component 0": lambda: jaxem.fit(
        Mixture([PointMass(), Poisson()]), Data(X, labels=X > 1)
    ),
    "is not what the model has": lambda: jaxem.fit(jaxem.StudentT(4), X, init={"df": 9}),
    "pass log=True": lambda: jaxem.fit(jaxem.MixtureProportions(), [[-1, 2]]),
    "every component has a likelihood of 0": lambda: jaxem.fit(
        jaxem.MixtureProportions(), [[0, 0]]
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_before_compilation(message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
    assert compilations == []


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (np.column_stack([X, 2 * X + 1]), "covariate 1 is collinear with 0"),
        (np.column_stack([np.ones(8), X]), "covariate 0 is constant"),
        (np.column_stack([X, 3 * X**2]), "fit the response exactly"),
    ],
)
def test_regression_rejects_degenerate_covariates(covariates, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(Regression(), Data(X**2, covariates=covariates))
