import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from tests.helpers import TWO_COMPONENT_GMM, make_em_options
from tests.reference_values import FAITHFUL_REFERENCE, TOSSES
from tests.test_reference_values import COIN_Q_HISTORY

# Days with 0 to 9 death notices of old women in The Times (Hasselblad, 1969).
DAY_COUNTS = np.array([162, 267, 271, 185, 111, 61, 27, 8, 3, 1])


def compute_joint_probabilities(x):
    deaths = jnp.arange(10.0)[:, None]
    return jnp.array([[x[0], 1 - x[0]]]) * jax.scipy.stats.poisson.pmf(deaths, x[None, 1:])


def compute_em_update(x, day_counts):
    expected_counts = (
        day_counts
        * compute_joint_probabilities(x)
        / compute_joint_probabilities(x).sum(1, keepdims=True)
    )
    return jnp.append(
        expected_counts[:, 0].sum() / day_counts.sum(),
        jnp.arange(10.0) @ expected_counts / expected_counts.sum(0),
    )


def compute_objective(x, day_counts):
    # The result is NaN if a weight is negative.
    return day_counts[:, 0] @ jax.nn.logsumexp(jnp.log(compute_joint_probabilities(x)), axis=1)


POISSON_MIXTURE_MAP = jaxem.FixedPoint(compute_em_update, compute_objective, start=[0.3, 1.0, 2.5])


@pytest.mark.parametrize("accelerator", ["squarem", "anderson", "quasi-newton"])
def test_accelerator_is_monotone_and_needs_ten_times_fewer_steps_than_em(accelerator):
    em_fit = jaxem.fit(POISSON_MIXTURE_MAP, DAY_COUNTS, accelerator=None)
    fit = jaxem.fit(POISSON_MIXTURE_MAP, DAY_COUNTS, accelerator=accelerator, history=True)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-1989.94585988, abs=1e-5)
    assert fit.n_steps < em_fit.n_steps / 10
    assert fit.n_likelihood_evaluations == fit.n_steps + 1
    assert np.diff(fit.history.log_likelihood).min() > -1e-10


@pytest.mark.parametrize("accelerator", ["anderson", "quasi-newton"])
def test_accelerator_reaches_reference_mixture_likelihood(faithful, accelerator):
    fit = jaxem.fit(TWO_COMPONENT_GMM, faithful, accelerator=accelerator)
    assert fit.log_likelihood == pytest.approx(
        FAITHFUL_REFERENCE["full"]["log_likelihood"], abs=1e-5
    )


class OverrelaxationAccelerator(jaxem.Accelerator):
    factor: float

    def propose(self, state, step):
        return step.current.point + self.factor * step.current.residual, state


def test_custom_accelerator_converges_even_with_invalid_proposals():
    optimal_fit = jaxem.fit(jaxem.Coin(), TOSSES, accelerator=OverrelaxationAccelerator(1 / 0.7))
    assert (optimal_fit.n_steps, optimal_fit.params.p) == (1, pytest.approx(5 / 7))
    for factor in (-3, 50, np.nan):
        fit = jaxem.fit(jaxem.Coin(), TOSSES, accelerator=OverrelaxationAccelerator(factor))
        assert fit.converged
        assert fit.log_likelihood == pytest.approx(optimal_fit.log_likelihood, abs=1e-5)


def test_stop_change_and_stop_residual_end_at_expected_step():
    options = {"accelerator": None, "tol": 1e-4, "history": True}
    assert_allclose(
        jaxem.fit(jaxem.Coin(), TOSSES, stop="change", **options).history.q, COIN_Q_HISTORY
    )
    # The residual at step t is 0.15 · 0.3^t.
    assert jaxem.fit(jaxem.Coin(), TOSSES, stop="residual", **options).n_steps == 7


def test_stop_residual_uses_original_data_units(faithful):
    start = FAITHFUL_REFERENCE["full"]["start"]
    params_history = jaxem.fit(
        TWO_COMPONENT_GMM, faithful, init=start, history=True, **make_em_options(20)
    ).history.params
    increments = np.diff(
        np.hstack([x.reshape(21, -1) for x in params_history.as_dict().values()]), axis=0
    )
    fit = jaxem.fit(
        TWO_COMPONENT_GMM, faithful, init=start, accelerator=None, stop="residual", tol=1e-6
    )
    assert fit.n_steps == np.argmax(np.linalg.norm(increments, axis=1) < 1e-6)


def test_fit_batch_runs_fixed_point_without_data_from_multiple_starts():
    model = jaxem.FixedPoint(lambda x, _: 0.9 * x + 0.1, lambda x, _: -((x - 1) ** 2), start=0.0)
    fits = jaxem.fit_batch(model, None, init={"x": [-5, 3]}, history=True, **make_em_options(30))
    assert_allclose(fits.params.x, 1 + 0.9**30 * np.array([-6, 2]))
    assert_allclose(jaxem.observed_rate(fits).rate, 0.9)
    assert_allclose(jaxem.core.jacobian(model, {"x": 1.0}, None), [[0.9]], 1e-6)
    with pytest.raises(TypeError, match=r"no q.*core.jacobian"):
        jaxem.convergence(fits, None)
    with pytest.raises(ValueError, match="defines no q"):
        jaxem.fit(model, None, init={"x": 0}, fixed=["x"])


def test_fit_batch_does_not_pad_fixed_point_data():
    model = jaxem.FixedPoint(lambda x, v: v.mean(), lambda x, v: -((v - x) ** 2).sum(), start=0.0)
    assert_array_equal(jaxem.fit_batch(model, [[1, 2], [1, 2, 9]]).params.x, [1.5, 4])
    with pytest.raises(ValueError, match="weights, which FixedPoint does not use"):
        jaxem.fit(model, jaxem.Data([1, 2], [1, 3]))


class RelativeChange(jaxem.StoppingRule):
    def distance(self, state, step, gain, problem):
        change = step.current.objective - step.previous.objective
        return abs(change / problem.to_original_objective(step.current.objective)), state


@pytest.mark.parametrize("fit_function", [jaxem.fit, jaxem.fit_stream])
def test_custom_stopping_rule_reads_objective_in_original_units(fit_function, faithful):
    options = {"accelerator": None, "restarts": 1, "history": True, "tol": 1e-5}
    fit = fit_function(jaxem.GaussianMixture(3), 1000 * faithful, stop=RelativeChange(), **options)
    relative_changes = abs(np.diff(fit.history.objective) / fit.history.objective[1:])
    assert relative_changes[-1] < 1e-5 <= relative_changes[:-1].min()
