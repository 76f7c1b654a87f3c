"""Large Gamma shapes and uncentered covariates keep their precision."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxem
from jaxem import Data, Gamma, LinearMixedModel, Mixture, Regression
from jaxem.core.units import Units

ROW_COUNT = 200
OFFSET = 1e8
ONES = np.ones(ROW_COUNT)
DUMMY = np.arange(ROW_COUNT) % 2
GROUPS = np.arange(ROW_COUNT) // 5
# Multiples of 2⁻²⁰, to which OFFSET is added without rounding.
T, U, NOISE = np.round(np.random.default_rng(0).normal(size=(3, ROW_COUNT)) * 2**20) / 2**20
Y = 3 + 2 * T - U + NOISE


def compile_quickly(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def compute_gamma_log_likelihood(x, shape, rate):
    """Use SciPy, or for a large shape Stirling's series in extended precision."""
    if shape < 1e6:
        return stats.gamma.logpdf(x, shape, scale=1 / rate).sum()
    residuals = x.astype(np.longdouble) * rate / shape - 1
    constant = np.log(shape / 2 / np.pi) / 2 - 1 / (12 * shape)
    return float((constant + shape * (np.log1p(residuals) - residuals) - np.log(x)).sum())


def test_gamma_mixture_separates_close_components_of_large_shape(rng):
    x = rng.gamma(1e12, 1e-12, ROW_COUNT) * (1 + 3e-5 * DUMMY)  # 30 standard deviations apart
    fit = jaxem.fit(Mixture(Gamma(), 2), x)
    groups = x[DUMMY == 0], x[DUMMY == 1]
    shapes = np.array([group.mean() ** 2 / group.var() for group in groups])  # the normal limit
    assert fit.converged
    assert_allclose(fit.params.shape[:, 0], shapes, 1e-5)
    rates = shapes / [group.mean() for group in groups]
    expected = sum(map(compute_gamma_log_likelihood, groups, shapes, rates))
    assert fit.log_likelihood == pytest.approx(expected + ROW_COUNT * np.log(0.5), abs=1e-7)


@compile_quickly
def differentiate_gamma(point, x):
    """Return the value, gradient and Hessian of the log-likelihood, and those of Q."""
    model, data = Gamma(), Data(x[:, None], jax.numpy.ones_like(x))
    previous = model.Params(point[:1], point[1:] * (1 + 1e-6))
    statistics, _ = model.e_step(previous, data)

    def compute_objectives(theta):
        params = model.Params(theta[:1], theta[1:])
        values = model.e_step(params, data)[1], model.q(params, statistics, previous)
        return values, values

    def compute_gradients(theta):
        gradients, values = jax.jacrev(compute_objectives, has_aux=True)(theta)
        return gradients, (values, gradients)

    hessians, (values, gradients) = jax.jacfwd(compute_gradients, has_aux=True)(point)
    return list(zip(values, gradients, hessians, strict=True))


@pytest.mark.parametrize("shape", [0.05, 3, 500, 1e8, 1e12])
def test_gamma_log_likelihood_and_q_have_accurate_derivatives(shape, rng, x64):
    rate = shape / 2
    x = rng.gamma(shape, 1 / rate, ROW_COUNT)
    x[0] = 2  # a residual of exactly 0
    log_minus_digamma = np.log(shape) - special.digamma(shape) if shape < 1e6 else 0.5 / shape
    gradient = [(np.log(x / 2) + log_minus_digamma).sum(), (2 - x).sum()]
    hessian = [[-special.polygamma(1, shape), 1 / rate], [1 / rate, -shape / rate**2]]
    for actual in differentiate_gamma(np.array([shape, rate]), x):
        assert actual[0] == pytest.approx(compute_gamma_log_likelihood(x, shape, rate), abs=1e-7)
        assert_allclose(actual[1], gradient, 1e-8)
        assert_allclose(actual[2], ROW_COUNT * np.array(hessian), 1e-11)


def fit_least_squares(x, y):
    """Return the coefficients and the log-likelihood."""
    norms = np.linalg.norm(x, axis=0)
    beta = np.linalg.lstsq(x / norms, y)[0] / norms
    residuals = y - x @ beta
    return beta, stats.norm.logpdf(residuals, scale=np.sqrt(np.mean(residuals**2))).sum()


@pytest.mark.parametrize(
    "centered, is_shifted",
    [
        (np.c_[ONES, T, U], [False, True, True]),
        (np.c_[T, -0.3 * ONES, U], [True, False, True]),
        (np.c_[T, U, 7 * ONES], [True, True, False]),
        (np.c_[DUMMY, T, 1 - DUMMY], [False, True, False]),
    ],
)
def test_regression_without_intercept_is_invariant_to_covariate_offset(centered, is_shifted):
    data = Data(Y, covariates=centered + OFFSET * np.array(is_shifted))
    fit = jaxem.fit(Regression(intercept=False), data)
    beta, log_likelihood = fit_least_squares(centered, Y)
    assert fit.converged
    assert_allclose(fit.params.beta[is_shifted], beta[is_shifted], 1e-7)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)


@pytest.mark.parametrize(
    "covariates, message",
    [
        (np.c_[ONES, OFFSET + T, T], "covariate 2 is collinear with 0, 1"),
        (np.c_[OFFSET + T, ONES, 0.3 * (OFFSET + T)], "covariate 2 is collinear with 0"),
        (np.c_[DUMMY, 1 - DUMMY, ONES], "covariate 2 is collinear with 0, 1"),
        (np.c_[T, 0 * T, U], "covariate 1 is 0 in every row"),
    ],
)
def test_regression_without_intercept_rejects_collinear_covariates(covariates, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(Regression(intercept=False), Data(Y, covariates=covariates))


def test_regression_with_fixed_intercept_reaches_constrained_maximum():
    data = Data(Y, covariates=OFFSET + np.c_[T, U])
    options = {"init": {"beta": [0.7, 1, 1]}, "fixed": {"beta": [True, False, False]}}
    fit = jaxem.fit(Regression(), data, **options)
    beta, log_likelihood = fit_least_squares(np.c_[OFFSET + T, U - T], Y - 0.7)
    assert fit.converged
    assert fit.params.beta[0] == 0.7
    assert fit.params.beta[2] == pytest.approx(beta[1], rel=1e-7)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)


def test_mixture_units_preserve_predictions_order_and_fixed_entries(rng, x64):
    data = Data(Y[:, None], ONES, covariates=np.c_[T, ONES, U] + 5)
    beta = rng.normal(size=(2, 3))

    @compile_quickly
    def convert_beta(model, beta):
        units = model.units(data)
        params = model.convert(model.Params(np.full(2, 0.5), beta, np.ones(2)), units)
        return params.beta, params.beta @ units.apply(data).covariates.T * units.scale[0]

    model = Mixture(Regression(intercept=False), 2)
    working, predictions = convert_beta(model, beta)
    assert_allclose(predictions, beta @ data.covariates.T, atol=1e-11)
    assert working[0, 0] / beta[0, 0] == pytest.approx(abs(working[1, 0] / beta[1, 0]))
    is_fixed = np.array([[False, True, False], [False, True, True]])
    model = model.with_fixed_entries({"beta": is_fixed})
    original, changed = (convert_beta(model, x)[0] for x in (beta, beta + ~is_fixed))
    assert_array_equal(changed[is_fixed], original[is_fixed])


def test_list_of_regressions_orthogonalizes_shared_covariates(x64):
    data = Data(Y[:, None], ONES, covariates=np.c_[ONES, OFFSET + T, OFFSET + U])
    units = compile_quickly(Mixture([Regression(intercept=False)] * 2).units)(data)
    covariates = compile_quickly(Units.apply)(units, data).covariates
    assert_allclose(covariates.T @ covariates / ROW_COUNT, np.eye(3), atol=1e-6)


def test_mixed_model_without_intercept_reaches_constrained_maximum(rng):
    y = Y + rng.normal(size=ROW_COUNT)[GROUPS]
    data = Data(y, covariates=np.c_[OFFSET + T, ONES, OFFSET + U], groups=GROUPS, random=ONES)
    options = {"init": {"beta": [2, 0, 0]}, "fixed": {"beta": [True, False, False]}, "tol": 1e-10}
    fit = jaxem.fit(LinearMixedModel(intercept=False), data, **options)
    assert fit.converged
    assert fit.params.beta[0] == 2

    # At the maximum of a balanced design, beta is the GLS estimate and the variances are ANOVA's.
    variance, effect_variance = fit.params.residual_variance, fit.params.random_covariance[0, 0]
    covariance = variance * np.eye(ROW_COUNT) + effect_variance * (GROUPS[:, None] == GROUPS)
    x = np.c_[ONES, U]
    weighted_x = np.linalg.solve(covariance, x).T
    beta = np.linalg.solve(weighted_x @ x, weighted_x @ (y - 2 * T))
    residuals = (y - 2 * T - x @ beta).reshape(-1, 5)
    assert fit.params.beta[2] == pytest.approx(beta[1], rel=1e-5)
    assert variance == pytest.approx(residuals.var(1, ddof=1).mean(), rel=1e-5)
    assert effect_variance + variance / 5 == pytest.approx(np.mean(residuals.mean(1) ** 2), 1e-5)
    expected = stats.multivariate_normal.logpdf(residuals.ravel(), cov=covariance)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)
