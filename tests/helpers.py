"""Shared models, reference implementations and assertions."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxem

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
TWO_COMPONENT_GMM = jaxem.GaussianMixture(2)
THREE_COMPONENT_GMM = jaxem.GaussianMixture(3)


def make_em_options(step_count):
    """Return fit options that run exactly step_count unaccelerated EM steps."""
    return {"accelerator": None, "tol": 0, "max_steps": step_count}


def expand_covariances(params, covariance_type):
    k, d = params.means.shape
    covariances = np.asarray(params.covariances)
    if covariance_type in ("full", "tied"):
        return np.broadcast_to(covariances, (k, d, d))
    return covariances.reshape(k, -1, 1) * np.eye(d)


def compute_log_joint(params, x, covariance_type="full"):
    """Return log(weight * density) per row and component, shape (rows, k), using SciPy."""
    components = zip(
        params.weights, params.means, expand_covariances(params, covariance_type), strict=True
    )
    return np.column_stack(
        [np.log(w) + multivariate_normal(m, c).logpdf(x) for w, m, c in components]
    )


def compute_log_likelihood(params, x, covariance_type="full"):
    return logsumexp(compute_log_joint(params, x, covariance_type), axis=1).sum()


def assert_params(actual, expected, rtol=1e-9, atol=0.0):
    expected = expected if isinstance(expected, dict) else expected.as_dict()
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(actual, name), value, rtol, atol, err_msg=name)


def assert_same_fit(actual, expected, rtol=1e-9):
    assert_params(actual.params, expected.params, rtol, atol=1e-12)
    np.testing.assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol)
    np.testing.assert_allclose(actual.bic, expected.bic, rtol)
    np.testing.assert_array_equal(actual.status, expected.status)
