"""Maxima at which a uniqueness or another variance is 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem


def compute_dense_derivatives(x, mean, loadings, deviations):
    """Return the value and two derivatives of the dense log-likelihood along a line, in NumPy.

    Each parameter is a pair of a point and a direction.
    """
    (m, dm), (a, da), (s, ds) = mean, loadings, deviations
    covariances = (
        a @ a.T + np.diag(s**2),
        da @ a.T + a @ da.T + np.diag(2 * s * ds),
        2 * da @ da.T + np.diag(2 * ds**2),
    )
    total = np.zeros(3)
    for row in x:
        observed = ~np.isnan(row)
        c, dc, ddc = (matrix[np.ix_(observed, observed)] for matrix in covariances)
        inverse, error, shift = np.linalg.inv(c), (row - m)[observed], dm[observed]
        w = inverse @ error
        v = shift + dc @ w
        total -= 0.5 * np.array([
            np.linalg.slogdet(2 * np.pi * c)[1] + error @ w,
            np.trace(inverse @ dc) - 2 * shift @ w - w @ dc @ w,
            np.trace(inverse @ (ddc - dc @ inverse @ dc)) - w @ ddc @ w + 2 * v @ inverse @ v,
        ])  # fmt: skip
    return total


@pytest.mark.parametrize(("factor_count", "has_missing"), [(2, False), (3, True)])
def test_log_likelihood_and_derivatives_match_dense_gaussian(factor_count, has_missing, x64):
    rng, model = np.random.default_rng(0), jaxem.FactorAnalysis(factor_count)
    x = rng.normal(size=(20, 6))
    x[(rng.random(x.shape) < 0.3) & has_missing] = np.nan
    data = jaxem.Data(jnp.asarray(x), weights=jnp.ones(20))

    @jax.jit
    def compute_derivatives(*lines):
        def log_likelihood(t):
            mean, loadings, deviations = (point + t * direction for point, direction in lines)
            return model.infer(model.Params(mean, loadings, deviations**2), data)[0].sum()

        def differentiate(t):
            return jax.jvp(log_likelihood, (t,), (1.0,))

        (value, slope), (_, curvature) = jax.jvp(differentiate, (0.0,), (1.0,))
        return jnp.stack([value, slope, curvature])

    for small_count in range(factor_count + 1):
        lines = [rng.normal(size=(2, *shape)) for shape in [(6,), (6, factor_count), (6,)]]
        lines[2][0] = np.where(np.arange(6) < small_count, 1e-6, 0.7)
        expected = compute_dense_derivatives(x, *lines)
        np.testing.assert_allclose(compute_derivatives(*lines), expected, rtol=1e-10)


def make_rows(covariance, row_count=200):
    """Return rows whose mean is exactly 0, and whose covariance is exactly `covariance`."""
    z = np.random.default_rng(0).normal(size=(row_count, len(covariance)))
    z = (z - z.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(z.T, bias=True))).T
    return z @ np.linalg.cholesky(covariance).T


def evaluate_heywood_face(correlation, uniqueness):
    """Return the one-factor maximum at which the factor is the first column, and the data."""
    x = make_rows([[1, 0.8, 0.8], [0.8, 1, correlation], [0.8, correlation, 1]])
    params = {
        "mean": np.zeros(3),
        "loadings": [[1], [0.8], [0.8]],
        "uniquenesses": [uniqueness, 0.36, 0.36],
    }
    return jaxem.evaluate(jaxem.FactorAnalysis(1), params, x), x


@pytest.mark.parametrize("uniqueness", [1e-4, 1e-7, 1e-12])
def test_heywood_case_is_boundary_with_standard_errors(uniqueness):
    fit, x = evaluate_heywood_face(0.5, uniqueness)
    report, errors = jaxem.convergence(fit, x), jaxem.standard_errors(fit, x)
    assert (report.verdict, report.agrees) == ("boundary", True)
    assert np.flatnonzero(report.on_boundary).tolist() == [6]
    # On this face, the other columns are independent regressions on the first.
    expected = [1, 1, 1], np.sqrt([[0.5], [0.68], [0.68]]), np.array([np.nan, 0.36, 0.36]) * 2**0.5
    for actual, unit_errors in zip(errors.as_dict().values(), expected, strict=True):
        np.testing.assert_allclose(actual * 200**0.5, unit_errors, rtol=1e-6)


@pytest.mark.parametrize(("correlation", "expected"), [(0.7, "saddle"), (0.64, "singular")])
def test_zero_uniqueness_is_not_boundary_unless_likelihood_falls_inward(correlation, expected):
    assert jaxem.convergence(*evaluate_heywood_face(correlation, 1e-12)).verdict == expected


def test_small_interior_uniqueness_is_maximum():
    fit, x = evaluate_heywood_face(0.64 / (1 - 1e-4), 1e-4)
    report = jaxem.convergence(fit, x)
    assert report.verdict == "maximum"
    assert report.params.uniquenesses[0] == pytest.approx(1e-4, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("uniqueness", [1e-4, 1e-12])
def test_matrix_free_report_of_heywood_case_is_boundary(uniqueness):
    report = jaxem.convergence(*evaluate_heywood_face(0.5, uniqueness), leading=1)
    assert (report.verdict, report.agrees) == ("boundary", True)


@pytest.mark.slow
def test_unidentified_factor_model_with_zero_uniqueness_is_singular():
    loadings = np.array([[1, 0], [0.6, 0.5], [0.4, -0.6], [0.3, 0.7]])
    uniquenesses = np.array([1e-12, 0.4, 0.5, 0.3])
    x = make_rows(loadings @ loadings.T + np.diag(uniquenesses))
    model = jaxem.FactorAnalysis(2)
    fit = jaxem.evaluate(model, model.Params(np.zeros(4), loadings, uniquenesses), x)
    assert jaxem.convergence(fit, x).verdict == "singular"


@pytest.mark.slow
@pytest.mark.parametrize("eigenvalue", [1e-7, 1e-12])
def test_singular_deconvolved_covariance_is_boundary(eigenvalue):
    basis = np.array([[0.6, 0.8], [-0.8, 0.6]])
    data = jaxem.Data(make_rows(basis * [0.2, 2] @ basis.T), noise=np.full((200, 2), 0.4))
    params = {"mean": np.zeros(2), "covariance": basis * [eigenvalue, 1.6] @ basis.T}
    fit = jaxem.evaluate(jaxem.Gaussian(), params, data)
    for report in jaxem.convergence(fit, data), jaxem.convergence(fit, data, leading=1):
        assert (report.verdict, report.agrees) == ("boundary", True)
    errors = jaxem.standard_errors(fit, data)
    np.testing.assert_allclose(errors.mean, np.sqrt(basis**2 @ [0.4, 2] / 200), rtol=1e-6)
    assert np.isnan(errors.covariance).all()
