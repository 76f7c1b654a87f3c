"""Matching fits to a reference over rotations of factors and changes of the state's basis."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes

import jaxem

pytestmark = pytest.mark.usefixtures("x64")

ROTATION = np.array([[0.6, -0.8], [0.8, 0.6]])
REFLECTION = ROTATION * [1, -1]
FACTOR_MODEL = jaxem.FactorAnalysis(2)
STATE_MODEL = jaxem.LinearGaussianSSM(2)
STATE_PARAMS = STATE_MODEL.Params(
    initial_mean=np.array([1.0, -2.0]),
    initial_covariance=10 * np.eye(2),
    transition_matrix=np.diag([0.9, -0.4]),
    transition_covariance=0.5 * np.eye(2),
    observation_matrix=np.array([[1.0, 0.7]]),
    observation_covariance=np.eye(1),
)
align_factors, align_states = jax.jit(FACTOR_MODEL.align), jax.jit(STATE_MODEL.align)


def make_fixed(params, **masks):
    fields = params.as_dict().items()
    return params.replace(
        **{name: np.broadcast_to(masks.get(name, False), x.shape) for name, x in fields}
    )


def assert_same_params(actual, expected):
    for name, value in expected.as_dict().items():
        assert_allclose(getattr(actual, name), value, atol=1e-10, err_msg=name)


def make_factor_params(rng):
    return FACTOR_MODEL.Params(np.zeros(6), rng.normal(size=(6, 2)), rng.uniform(0.2, 1, 6))


def change_basis(params, matrix):
    m, v, a, q, c, r = params.as_dict().values()
    inverse = np.linalg.inv(matrix)
    v, q = matrix @ v @ matrix.T, matrix @ q @ matrix.T
    return STATE_MODEL.Params(matrix @ m, v, matrix @ a @ inverse, q, c @ inverse, r)


def test_factor_alignment_is_procrustes_in_any_units(rng):
    params, reference = make_factor_params(rng), make_factor_params(rng)
    deviations = np.sqrt((reference.loadings**2).sum(1) + reference.uniquenesses)[:, None]
    rotation, _ = orthogonal_procrustes(*(x.loadings / deviations for x in (params, reference)))
    expected, scales = params.loadings @ rotation, 10.0 ** np.arange(-3, 3)
    params, reference = (
        x.replace(loadings=x.loadings * scales[:, None], uniquenesses=x.uniquenesses * scales**2)
        for x in (params, reference)
    )
    aligned = align_factors(params, params, reference, make_fixed(params))
    assert_allclose(aligned.loadings / scales[:, None], expected, atol=1e-12)


def test_factor_with_fixed_zeros_only_changes_sign(rng):
    reference, mask = make_factor_params(rng), np.eye(6, 2, dtype=bool)
    reference.loadings[0, 0] = 0
    params = reference.replace(loadings=-reference.loadings)
    aligned = align_factors(params, params, reference, make_fixed(params, loadings=mask))
    assert_allclose(aligned.loadings, reference.loadings * [1, -1], atol=1e-12)


def test_mixture_matches_labels_before_rotating_factors(rng):
    model, x = jaxem.Mixture(FACTOR_MODEL, 2), rng.normal(size=(20, 6))
    # Without a rotation, each component's loadings are nearer to those of the other.
    loadings = rng.normal(size=(6, 2))
    loadings = np.stack([loadings, loadings @ REFLECTION + 0.1])
    params = model.Params(np.array([0.3, 0.7]), np.zeros((2, 6)), loadings, np.ones((2, 6)))
    reference = jaxem.evaluate(model, params, x)
    moved = params.replace(weights=params.weights[::-1], loadings=loadings[::-1] @ REFLECTION)
    matched = jaxem.match_components(replace(reference, params=moved), reference, x)
    assert_same_params(matched.params, params)


CONSTANTS = {"initial_covariance": True, "transition_covariance": True}
OFF_DIAGONAL = ~np.eye(2, dtype=bool)
STATE_CASES = {
    "any basis": (np.array([[2, 0.5], [-1, 0.3]]), {}),
    "rotation": (ROTATION, CONSTANTS),
    "reflection": (REFLECTION, CONSTANTS),
    "permutation": (np.array([[0, -1.0], [1, 0]]), CONSTANTS | {"transition_matrix": OFF_DIAGONAL}),
    "sign": (np.diag([1.0, -1]), CONSTANTS | {"observation_matrix": np.array([[True, False]])}),
    "scales": (np.diag([3, -0.5]), {"transition_matrix": True}),
}


@pytest.mark.parametrize("name", STATE_CASES)
def test_state_alignment_inverts_allowed_change_of_basis(name):
    matrix, masks = STATE_CASES[name]
    params = change_basis(STATE_PARAMS, matrix)
    aligned = align_states(params, params, STATE_PARAMS, make_fixed(params, **masks))
    assert_same_params(aligned, STATE_PARAMS)


def test_state_alignment_preserves_fixed_entries():
    params = change_basis(STATE_PARAMS, -ROTATION)
    fixed = make_fixed(params, observation_matrix=True, **CONSTANTS)
    assert_same_params(align_states(params, params, STATE_PARAMS, fixed), params)


@pytest.mark.slow
def test_bootstrap_errors_of_loadings_do_not_depend_on_starts(rng):
    x = rng.normal(size=(300, 2)) @ np.repeat(0.7 * np.eye(2), 3, 1) + rng.normal(0, 0.6, (300, 6))
    fit = jaxem.fit(FACTOR_MODEL, x, history=True)
    warm, cold = (jaxem.bootstrap(fit, x, 32, restarts=count) for count in (None, 1))
    assert_allclose(cold.standard_errors.loadings, warm.standard_errors.loadings, rtol=0.02)

    reference = replace(fit, params=fit.params.replace(loadings=fit.params.loadings @ REFLECTION))
    history = jaxem.match_components(fit, reference, x).history
    assert_allclose(history.params.loadings, fit.history.params.loadings @ REFLECTION, atol=1e-12)


@pytest.mark.slow
def test_check_model_detects_alignment_that_changes_likelihood():
    class FlippingCoin(jaxem.Coin):
        def align(self, params, final, reference, fixed):
            return params.replace(p=1 - params.p)

    assert jaxem.check_model(FlippingCoin(), [1] * 5 + [0] * 2 + [np.nan] * 3).wrong == ["align"]
