"""`jaxem.core` under JAX transformations applied by the caller."""

from dataclasses import FrozenInstanceError

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem import Status, core
from jaxem.core import linalg
from tests import reference_values
from tests.helpers import TWO_COMPONENT_GMM, assert_params
from tests.reference_values import FAITHFUL_REFERENCE, TOSSES

FULL_REFERENCE = FAITHFUL_REFERENCE["full"]
START = TWO_COMPONENT_GMM.Params(
    **{name: np.array(value) for name, value in FULL_REFERENCE["start"].items()}
)


def test_step_functions_match_reference_under_jit(faithful, x64):
    next_params = jax.jit(core.em_step)(TWO_COMPONENT_GMM, START, faithful)
    assert jax.jit(core.log_likelihood)(TWO_COMPONENT_GMM, next_params, faithful) == pytest.approx(
        FULL_REFERENCE["log_likelihood_history"][1], 1e-12
    )
    stats, log_likelihood = jax.jit(core.e_step)(TWO_COMPONENT_GMM, START, faithful)
    assert log_likelihood == pytest.approx(FULL_REFERENCE["log_likelihood_history"][0], 1e-12)
    assert_params(jax.jit(core.m_step)(TWO_COMPONENT_GMM, stats, START), next_params)


def test_run_under_jit_and_vmap_returns_status_per_dataset(faithful, x64):
    datasets = np.stack([faithful, faithful * 1e6, faithful * [1, 0], faithful + np.inf])

    def fit_dataset(x):
        return core.run(TWO_COMPONENT_GMM, core.init(TWO_COMPONENT_GMM, jax.random.key(0), x), x)

    results = jax.jit(jax.vmap(fit_dataset))(datasets)
    assert_array_equal(results.status, [0, 0, Status.DEGENERATE, Status.INVALID_DATA])
    expected = FULL_REFERENCE["log_likelihood"] - np.array([0, 544 * np.log(1e6)])
    assert_allclose(results.log_likelihood[:2], expected, atol=1e-5)


def test_run_traces_to_single_while_loop(faithful):
    make_jaxpr = jax.make_jaxpr(
        lambda *x: core.run(TWO_COMPONENT_GMM, START, x[0], tol=x[1], max_steps=x[2])
    )
    equations = make_jaxpr(faithful, 1e-3, 10).eqns  # the Newton phase has loops inside this one
    assert [equation.primitive.name for equation in equations].count("while") == 1


def test_run_uses_current_jax_precision(faithful):
    result = jax.jit(core.run)(TWO_COMPONENT_GMM, START, faithful)
    assert result.params.means.dtype == jnp.float32
    assert result.converged
    assert_params(result.params, FULL_REFERENCE["params"], rtol=1e-3)


def test_run_records_history(x64):
    result = core.run(
        jaxem.Coin(), {"p": 0.5}, TOSSES, max_steps=20, accelerator=None, history=True
    )
    assert_allclose(result.history.params.p[:3], [0.5, 0.65, 0.695])
    assert_allclose(result.history.q[0], -6.4744663903463255)
    assert np.isfinite(result.history.log_likelihood).sum() == int(result.n_steps) + 1 < 21


def test_jacobian_equals_missing_information_fraction(faithful, x64):
    mle_params = TWO_COMPONENT_GMM.Params(
        **{name: np.array(value) for name, value in FULL_REFERENCE["params"].items()}
    )
    information = jax.jit(core.information)(TWO_COMPONENT_GMM, mle_params, faithful)
    assert_allclose(
        np.diag(information.observed), reference_values.FAITHFUL_OBSERVED_INFORMATION_DIAGONAL, 1e-7
    )
    fraction = np.linalg.solve(information.complete, information.missing)
    assert_allclose(
        jax.jit(core.jacobian)(TWO_COMPONENT_GMM, mle_params, faithful), fraction, atol=1e-8
    )


@pytest.mark.parametrize("size", [1, 3, 9, 101])
def test_linalg_matches_numpy_and_detects_indefinite_matrix(rng, x64, size):
    factor = rng.normal(size=(2, size, 2 * size))
    matrices = factor @ factor.mT
    inverse, log_determinant = jax.jit(linalg.invert)(matrices)
    assert_allclose(inverse, np.linalg.inv(matrices), atol=1e-12)
    assert_allclose(log_determinant, np.linalg.slogdet(matrices)[1], 1e-12)
    matrices[1, -1, -1] = -1
    assert_array_equal(jax.jit(linalg.is_positive_definite)(matrices), [True, False])


def test_model_is_frozen_pytree_with_float_fields_as_leaves():
    class WeightedCoin(jaxem.Coin):
        strength: float = 1
        copies: int = 2

    model = WeightedCoin(strength=3)
    assert jax.tree.leaves(model) == [3.0]
    assert jax.tree.structure(model) == jax.tree.structure(WeightedCoin(0.5))
    assert jax.tree.structure(model) != jax.tree.structure(WeightedCoin(copies=3))
    assert jax.grad(lambda coin: coin.strength * coin.copies)(model).strength == 2
    with pytest.raises(FrozenInstanceError, match="replace"):
        model.strength = 4.0


def test_params_preserve_dtype_and_require_domain():
    assert jaxem.Coin.Params(p=np.float64(0.1)).p.dtype == np.float64
    with pytest.raises(TypeError, match="'p' has no domain"):

        class Params(jaxem.Params):
            p: float
