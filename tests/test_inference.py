import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import jaxem
from tests.helpers import (
    COVARIANCE_TYPES,
    TWO_COMPONENT_GMM,
    assert_params,
    compute_log_joint,
    expand_covariances,
)
from tests.reference_values import FAITHFUL_REFERENCE, LINKAGE_COUNTS, LINKAGE_MODEL, TOSSES


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_log_density_posterior_and_predict_match_scipy(faithful, covariance_type):
    model = jaxem.GaussianMixture(2, covariance_type)
    start = FAITHFUL_REFERENCE[covariance_type]["start"]
    fit = jaxem.evaluate(model, start, faithful)
    assert_params(fit.params, start, rtol=0)
    assert (fit.n_steps, fit.converged) == (0, False)
    assert fit.log_likelihood == pytest.approx(
        FAITHFUL_REFERENCE[covariance_type]["log_likelihood_history"][0], 1e-12
    )
    log_joint_values = compute_log_joint(fit.params, faithful, covariance_type)
    assert_allclose(jaxem.log_density(fit, faithful), logsumexp(log_joint_values, axis=1), 1e-12)
    assert_allclose(
        jaxem.posterior(fit, faithful).responsibilities, softmax(log_joint_values, 1), atol=1e-12
    )
    assert_array_equal(jaxem.predict(fit, faithful), log_joint_values.argmax(1))
    assert_array_equal(jaxem.predict(fit, faithful[:1]), log_joint_values[:1].argmax(1))


def test_inference_on_list_returns_lists_and_masks_invalid_datasets(faithful):
    datasets = [faithful[:50], faithful, np.full((3, 2), np.inf)]
    with pytest.warns(jaxem.ConvergenceWarning, match="Dataset 2: row 0"):
        fits = jaxem.evaluate(TWO_COMPONENT_GMM, FAITHFUL_REFERENCE["full"]["params"], datasets)
        labels = jaxem.predict(fits, datasets)
        responsibilities = jaxem.posterior(fits, datasets).responsibilities
    assert fits[2].status is jaxem.Status.INVALID_DATA
    assert [array.shape for array in responsibilities] == [(50, 2), (272, 2), (3, 2)]
    assert_array_equal(labels[0], jaxem.predict(fits[0], faithful[:50]))
    assert_array_equal(labels[2], -1)
    assert np.isnan(responsibilities[2]).all()


def test_posterior_returns_latent_values_of_coin_and_multinomial():
    coin_fit = jaxem.evaluate(jaxem.Coin(), {"p": 0.6}, TOSSES)
    assert_allclose(jaxem.posterior(coin_fit, [1, 0, np.nan]).heads, [1, 0, 0.6])
    assert_allclose(jaxem.log_density(coin_fit, [1, 0, np.nan]), np.log([0.6, 0.4, 1]))
    assert_array_equal(jaxem.predict(coin_fit, [np.nan]), [1])
    linkage_fit = jaxem.evaluate(LINKAGE_MODEL, {"p": [0.5, 0.5]}, LINKAGE_COUNTS)
    assert_allclose(jaxem.posterior(linkage_fit, LINKAGE_COUNTS).counts, [[100, 25, 18, 20, 34]])


def test_evaluate_returns_negative_infinity_for_zero_probability_data():
    fit = jaxem.evaluate(jaxem.Coin(), {"p": 1.0}, TOSSES)
    assert (fit.log_likelihood, fit.status) == (-np.inf, jaxem.Status.NON_FINITE)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_sample_matches_mixture_moments(covariance_type):
    model = jaxem.GaussianMixture(2, covariance_type)
    params = model.Params(
        **{n: np.array(x) for n, x in FAITHFUL_REFERENCE[covariance_type]["params"].items()}
    )
    x = jaxem.sample(model, params, 200_000)
    mean = params.weights @ params.means
    between_covariances = np.einsum("ki,kj->kij", params.means - mean, params.means - mean)
    assert_allclose(x.mean(0), mean, 0.01)
    assert_allclose(
        np.cov(x.T),
        np.tensordot(
            params.weights, expand_covariances(params, covariance_type) + between_covariances, 1
        ),
        0.02,
    )


def test_sample_is_reproducible_and_accepts_batched_params():
    tosses = jaxem.sample(jaxem.Coin(), {"p": [0.2, 0.2, 0.9]}, 10_000, seed=3)
    assert_allclose(tosses.mean((1, 2)), [0.2, 0.2, 0.9], atol=0.015)
    assert (tosses[0] != tosses[1]).any()
    assert_array_equal(tosses[0], jaxem.sample(jaxem.Coin(), {"p": 0.2}, 10_000, seed=3))
    assert (tosses[0] != jaxem.sample(jaxem.Coin(), {"p": 0.2}, 10_000, seed=4)).any()
    counts = jaxem.sample(LINKAGE_MODEL, {"p": [0.6, 0.4]}, 100_000)
    assert counts.sum() == 100_000
    assert_allclose(counts / 100_000, [0.65, 0.1, 0.1, 0.15], atol=0.005)
