"""Derivatives through a converged fit, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem
from examples.censored_exponential import AML_DATA, CensoredExponential
from jaxem import Data, core
from jaxem.core.implicit import solve_by_gmres
from tests.helpers import TWO_COMPONENT_GMM
from tests.reference_values import FAITHFUL_REFERENCE, TOSSES
from tests.test_theory import IndependentCoins, make_tosses

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
START = {name: np.array(value) for name, value in FAITHFUL_REFERENCE["full"]["start"].items()}


@pytest.mark.smoke
def test_gradient_wrt_weights_matches_closed_form_including_zero_weights():
    def estimate_p(weights):
        return core.run(
            jaxem.Coin(), {"p": 0.5}, Data([*TOSSES, 0, 7], weights), tol=1e-20
        ).params.p

    weights = np.array([1.0] * 10 + [0, 0])
    expected = [2 / 49] * 5 + [-5 / 49] * 2 + [0] * 3 + [-5 / 49]
    assert_allclose(jax.grad(estimate_p)(weights)[:-1], expected, atol=1e-10)
    assert jax.hessian(estimate_p)(weights)[0, 0] == pytest.approx(-4 / 343)


def test_gradient_wrt_data_and_fixed_values_matches_finite_differences(faithful, rng):
    def compute_summary(x, covariances):
        start = START | {"covariances": covariances}
        result = core.run(TWO_COMPONENT_GMM, start, x, fixed=["covariances"], tol=1e-20)
        return result.params.means[0, 1] + 100 * result.params.weights[0] + result.log_likelihood

    arguments = faithful, START["covariances"]
    direction = rng.normal(size=(272, 2)), np.array([[[0.1, 0.2], [0.2, 3]]] * 2)
    gradient = jax.jit(jax.grad(compute_summary, (0, 1)))(*arguments)
    endpoints = [
        [x + h * v for x, v in zip(arguments, direction, strict=True)] for h in (1e-5, -1e-5)
    ]
    forward_value, backward_value = (jax.jit(compute_summary)(*endpoint) for endpoint in endpoints)
    directional_derivative = sum((g * v).sum() for g, v in zip(gradient, direction, strict=True))
    assert_allclose(directional_derivative, (forward_value - backward_value) / 2e-5, 1e-6)


class ShiftedExponential(CensoredExponential):
    delay: float = 0.0

    def e_step(self, params, data):
        return super().e_step(
            params, Data(data.values - self.delay, data.weights, censored=data.censored)
        )


def test_gradient_wrt_model_fields_supports_numerical_m_step():
    def estimate_rate(model):
        return core.run(model, {"rate": 0.1}, AML_DATA, tol=1e-20).params.rate

    assert jax.grad(estimate_rate)(ShiftedExponential(2.0)).delay == pytest.approx(
        18 * 23 / (678 - 46) ** 2, 1e-8
    )


def test_matrix_free_gradient_of_large_model_matches_closed_form():
    tosses = make_tosses(600)

    def sum_estimates(weights):
        start = {"p": jnp.full(600, 0.5)}
        return core.run(IndependentCoins(), start, Data(tosses, weights), tol=1e-18).params.p.sum()

    influence = (tosses - np.nanmean(tosses, 0)) / np.isfinite(tosses).sum(0)
    assert_allclose(
        jax.jit(jax.grad(sum_estimates))(np.ones(100)), np.nansum(influence, 1), atol=1e-7
    )


def test_gradient_memory_is_independent_of_max_steps(faithful):
    def measure_temp_bytes(max_steps):
        gradient = jax.grad(
            lambda x: core.run(TWO_COMPONENT_GMM, START, x, max_steps=max_steps).params.means.sum()
        )
        return jax.jit(gradient).lower(faithful).compile().memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(1_000_000) == measure_temp_bytes(10)


def test_gmres_returns_nan_when_it_does_not_converge():
    right_side = jnp.eye(200)[0]
    assert_allclose(solve_by_gmres(lambda x: 2 * x, right_side), right_side / 2)
    # GMRES makes no progress on a cyclic shift that is longer than its restart length.
    assert np.isnan(solve_by_gmres(lambda x: jnp.roll(x, 1), right_side)).all()
