import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax, softmax

import jaxem
from jaxem import core
from jaxem.datasets import make_batch
from tests.cases import EXPONENTIAL_FAMILY_COINS
from tests.helpers import (
    COVARIANCE_TYPES,
    TWO_COMPONENT_GMM,
    assert_params,
    compute_log_joint,
    make_em_options,
)
from tests.reference_values import FAITHFUL_REFERENCE, LINKAGE_COUNTS, LINKAGE_MODEL, TOSSES

FULL_REFERENCE = FAITHFUL_REFERENCE["full"]
START = TWO_COMPONENT_GMM.Params(*map(np.array, FULL_REFERENCE["start"].values()))
MLE_PARAMS = TWO_COMPONENT_GMM.Params(*map(np.array, FULL_REFERENCE["params"].values()))


def test_q_h_and_log_likelihood_match_definitions(faithful, x64):
    responsibilities = softmax(compute_log_joint(START, faithful), 1)
    joint = compute_log_joint(MLE_PARAMS, faithful)
    expected = (responsibilities * joint).sum(), (responsibilities * log_softmax(joint, 1)).sum()
    for module in (jaxem, core):
        actual = [f(TWO_COMPONENT_GMM, MLE_PARAMS, START, faithful) for f in (module.Q, module.H)]
        assert_allclose(actual, expected, 1e-12)
        assert module.log_likelihood(TWO_COMPONENT_GMM, MLE_PARAMS, faithful) == pytest.approx(
            FULL_REFERENCE["log_likelihood"]
        )


def test_q_broadcasts_over_batched_params():
    p = np.array([0.2, 0.65])
    tosses = np.array(TOSSES)[None, :, None]
    q_values = jaxem.Q(jaxem.Coin(), {"p": p}, {"p": 0.5}, tosses)
    assert_allclose(q_values, 6.5 * np.log(p) + 3.5 * np.log(1 - p))
    assert_allclose(jaxem.Q(jaxem.Coin(), {"p": 0.5}, {"p": p}, tosses), 10 * np.log(0.5))


def test_gains_decompose_likelihood_increase_into_q_and_h(faithful, x64):
    fit = jaxem.fit(TWO_COMPONENT_GMM, faithful, init=START, history=True, **make_em_options(4))
    gains = jaxem.gains(fit, faithful)
    assert_allclose(gains.total, np.diff(fit.history.log_likelihood), atol=1e-9)
    assert (gains.q > 0).all() and (gains.h > 0).all()
    next_params = jax.tree.map(lambda values: values[1], fit.history.params)
    log_posterior_0 = log_softmax(compute_log_joint(START, faithful), 1)
    log_posterior_1 = log_softmax(compute_log_joint(next_params, faithful), 1)
    # The H term is the KL divergence between consecutive posteriors.
    assert gains.h[0] == pytest.approx(
        (np.exp(log_posterior_0) * (log_posterior_0 - log_posterior_1)).sum()
    )
    assert_allclose(
        core.gains(TWO_COMPONENT_GMM, next_params, START, faithful), [term[0] for term in gains]
    )


@pytest.mark.parametrize("variant", EXPONENTIAL_FAMILY_COINS)
def test_exponential_family_coin_matches_coin(variant, x64):
    model = EXPONENTIAL_FAMILY_COINS[variant]
    fit = jaxem.fit(model, TOSSES, history=True, **make_em_options(12))
    coin_history = jaxem.fit(jaxem.Coin(), TOSSES, history=True, **make_em_options(12)).history
    assert_allclose(expit(fit.history.params.theta), coin_history.params.p, 1e-13)
    offset = coin_history.log_likelihood[0] if variant == "expectation" else 0
    assert_allclose(fit.history.log_likelihood, coin_history.log_likelihood - offset, atol=1e-12)
    report = jaxem.convergence(fit, TOSSES)
    assert_allclose([report.rate, report.missing_fraction[0, 0]], 0.3, 1e-9)
    assert_allclose(report.complete_information, [[10 * 5 / 7 * 2 / 7]], 1e-9)
    assert model.to_expectation(np.log(9)) == pytest.approx(0.9)
    assert model.to_natural(0.999) == pytest.approx(np.log(999), 1e-12)


def test_legendre_transform_stays_in_domain_of_phi(x64):
    def phi(theta):  # a Gaussian, with F = (x, x²)
        return -(theta[0] ** 2) / (4 * theta[1]) - jnp.log(-2 * theta[1]) / 2

    model = jaxem.ExponentialFamily(phi, [0, -0.5], expectation=lambda _, x: jnp.append(x, x**2))
    assert_allclose(model.to_natural([30, 900 + 400]), [30 / 400, -1 / 800], 1e-10)
    x = np.array([10.0, 20, 60])
    fit = jaxem.fit(model, x)
    assert_allclose(model.to_expectation(fit.params.theta), [30, np.mean(x**2)], 1e-10)
    expected_gain = (x**2).sum() / 2 - 1.5 * (np.log(x.var()) + 1)
    assert fit.log_likelihood == pytest.approx(expected_gain, 1e-9)


# Convergence report


def test_convergence_reports_jacobian_eigenvectors_and_slowest_parameter(faithful):
    report = jaxem.convergence(jaxem.fit(TWO_COMPONENT_GMM, faithful), faithful)
    vectors = report.eigenvectors
    assert_allclose(report.jacobian @ vectors, vectors * report.eigenvalues, atol=1e-9)
    assert_allclose(vectors.T @ report.complete_information @ vectors, np.eye(11), atol=1e-9)
    assert report.steps_per_digit == pytest.approx(
        np.log(0.1) / np.log(FULL_REFERENCE["rate"]), 1e-6
    )
    contributions = abs(vectors[:, 0] * (report.complete_information @ vectors[:, 0]))
    assert f"mostly {report.names[contributions.argmax()]}" in repr(report)
    assert "needs 1.6 steps for each further digit" in repr(report)


def test_identical_components_are_not_a_maximum_and_give_nan_errors(faithful):
    identical_components = {
        "means": [faithful.mean(0)] * 2,
        "covariances": [np.cov(faithful.T, bias=True)] * 2,
    }
    fit = jaxem.fit(
        TWO_COMPONENT_GMM,
        faithful,
        init=identical_components | {"weights": [0.3, 0.7]},
        accelerator=None,
    )
    assert jaxem.convergence(fit, faithful).verdict in ("saddle", "singular")
    with pytest.warns(jaxem.ConvergenceWarning, match="errors are NaN. The"):
        assert np.isnan(jaxem.standard_errors(fit, faithful).means).all()


def test_convergence_reports_saddle():
    from examples.symmetric_mixture import SYMMETRIC, unit_sample

    x = 1.5 * unit_sample()  # at θ = 0 the rate is mean(x²)
    fit = jaxem.fit(SYMMETRIC, x, init={"theta": 0.0}, accelerator=None)
    report = jaxem.convergence(fit, x)
    assert (report.verdict, report.rate, report.agrees) == ("saddle", pytest.approx(2.25), True)
    with pytest.warns(jaxem.ConvergenceWarning, match="saddle"):
        assert np.isnan(jaxem.standard_errors(fit, x).theta)


def test_convergence_reports_unstable_boundary_fixed_point_as_saddle():
    counts = [125, 18, 20, 0]
    report = jaxem.convergence(jaxem.evaluate(LINKAGE_MODEL, {"p": [0, 1]}, counts), counts)
    assert (report.verdict, report.rate) == ("saddle", pytest.approx(125 / 2 / 38))


def test_observed_rate_matches_predicted_rate():
    datasets = make_batch(40, 256, 2, 2, separation=2).values
    fits = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, accelerator=None, history=True, tol=1e-14)
    observed = jaxem.observed_rate(fits)
    predicted = jaxem.convergence(fits, datasets).rate
    is_slow = predicted > 0.5
    assert is_slow.sum() > 20
    assert_allclose(observed.rate[is_slow], predicted[is_slow], atol=2e-3)
    assert np.isnan(observed.exponent).all()
    coin_fit = jaxem.fit(jaxem.Coin(), TOSSES, history=True, **make_em_options(60))
    assert jaxem.observed_rate(coin_fit).rate == pytest.approx(0.3, abs=1e-4)
    with pytest.raises(ValueError, match="accelerator=None"):
        jaxem.observed_rate(jaxem.fit(jaxem.Coin(), TOSSES, history=True))
    with pytest.raises(ValueError, match="history=True"):
        jaxem.observed_rate(jaxem.fit(jaxem.Coin(), TOSSES))


def test_leading_eigenvalues_match_dense_computation(faithful):
    report = jaxem.convergence(
        jaxem.fit_batch(TWO_COMPONENT_GMM, [faithful] * 2), [faithful] * 2, leading=3
    )[1]
    assert_allclose(
        [report.eigenvalues, report.jacobian_eigenvalues],
        [FULL_REFERENCE["eigenvalues"][:3]] * 2,
        atol=1e-7,
    )
    assert (report.verdict, report.agrees, report.jacobian) == ("maximum", True, None)
    dense_report = jaxem.convergence(jaxem.fit(TWO_COMPONENT_GMM, faithful), faithful)
    assert_allclose(abs(report.eigenvectors[:, 0]), abs(dense_report.eigenvectors[:, 0]), 1e-6)


class IndependentCoins(jaxem.Model):
    """One coin per column. The Jacobian's eigenvalues are the fractions of missing tosses."""

    damping: float = 0.0

    class Params(jaxem.Params):
        p: jaxem.Probability

    def init(self, key, data):
        return self.Params(jnp.full(data.values.shape[1], 0.5))

    def e_step(self, params, data):
        x = data.values
        p = params.p
        heads = jnp.where(jnp.isnan(x), p, x)
        log_density = jnp.log(jnp.where(x == 1, p, jnp.where(x == 0, 1 - p, 1))).sum(1)
        return (data.weights @ heads, data.weights @ (1 - heads)), data.weights @ log_density

    def m_step(self, stats, previous):
        maximizer = stats[0] / sum(stats)
        return self.Params(maximizer + self.damping * (previous.p - maximizer))

    def q(self, params, stats, previous):
        return stats[0] @ jnp.log(params.p) + stats[1] @ jnp.log1p(-params.p)


def make_tosses(column_count):
    rng = np.random.default_rng(0)
    tosses = (rng.random((100, column_count)) < 0.4).astype(float)
    tosses[:2] = [[0], [1]]
    missing_counts = np.concatenate([[90, 85, 80], rng.integers(0, 60, column_count - 3)])
    tosses[np.arange(100)[:, None] >= 100 - missing_counts] = np.nan
    return tosses


@pytest.mark.parametrize("damping", [0, 0.1])
@pytest.mark.slow
def test_matrix_free_convergence_handles_ten_thousand_parameters(damping):
    tosses = make_tosses(10_000)
    report = jaxem.convergence(jaxem.fit(IndependentCoins(damping), tosses), tosses, leading=3)
    missing_fractions = np.array([0.9, 0.85, 0.8])
    assert_allclose(report.eigenvalues, missing_fractions, 1e-8)
    assert_allclose(
        report.jacobian_eigenvalues, missing_fractions + damping * (1 - missing_fractions), 1e-8
    )
    assert report.agrees == (damping == 0)
    assert report.slowest_direction[0] == pytest.approx(1)


# Standard errors


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_faithful_standard_errors_match_reference(faithful, covariance_type):
    fit = jaxem.fit(jaxem.GaussianMixture(2, covariance_type), faithful)
    assert_params(
        jaxem.standard_errors(fit, faithful),
        FAITHFUL_REFERENCE[covariance_type]["standard_errors"],
        rtol=1e-6,
    )


def test_standard_errors_account_for_weights_scale_and_missing_rows(faithful):
    weighted_data = jaxem.Data(faithful * 1e90, np.full(272, 2))
    errors = jaxem.standard_errors(jaxem.fit(TWO_COMPONENT_GMM, weighted_data), weighted_data)
    assert_allclose(
        errors.covariances / 1e180 * 2**0.5, FULL_REFERENCE["standard_errors"]["covariances"], 1e-6
    )
    for tosses in (TOSSES, TOSSES[:7]):
        errors = jaxem.standard_errors(jaxem.fit(jaxem.Coin(), tosses), tosses)
        assert errors.p == pytest.approx((5 / 7 * 2 / 7 / 7) ** 0.5)
    errors = jaxem.standard_errors(jaxem.fit(LINKAGE_MODEL, LINKAGE_COUNTS), LINKAGE_COUNTS)
    assert_allclose(errors.p, 0.05146734920089)


def test_sandwich_errors_are_valid_for_misspecified_model(rng):
    x = rng.exponential(size=300)
    counts = rng.integers(1, 4, 300)
    data = jaxem.Data(x, counts)
    repeated = x.repeat(counts)
    errors = jaxem.standard_errors(jaxem.fit(jaxem.Gaussian(), data), data, sandwich=True)
    squares = (repeated - repeated.mean()) ** 2
    expected = np.array([repeated.std(), squares.std()]) / len(repeated) ** 0.5
    assert_allclose([errors.mean[0], errors.covariance[0, 0]], expected, 1e-9)


def test_standard_errors_are_nan_far_from_maximum(faithful):
    with pytest.warns(jaxem.ConvergenceWarning, match="Fit for longer"):
        errors = jaxem.standard_errors(jaxem.evaluate(TWO_COMPONENT_GMM, START, faithful), faithful)
    assert np.isnan(errors.weights).all()


def test_confidence_intervals_have_nominal_coverage():
    true_params = TWO_COMPONENT_GMM.Params(
        *map(np.array, ([0.4, 0.6], [[0.0], [6.0]], [[[1.0]], [[1.5]]]))
    )
    datasets = jaxem.sample(
        TWO_COMPONENT_GMM, jax.tree.map(lambda x: np.stack([x] * 2000), true_params), 1000
    )
    fits = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets)
    errors = jaxem.standard_errors(fits, datasets)
    for name, value in true_params.as_dict().items():
        covered = abs(getattr(fits.params, name) - value) < 1.96 * getattr(errors, name)
        assert_allclose(covered.mean(0), 0.95, atol=0.02, err_msg=name)
