"""`check_model` accepts every built-in model and identifies the faulty method of a mutated one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from benchmarks.convergence import audit_scenario, fit_scenarios, merge_audits
from benchmarks.convergence_cases import CASES as CONVERGENCE_CASES
from benchmarks.reference_optimizer import ReferenceOptimizer
from examples.censored_exponential import AML_DATA, CensoredExponential
from jaxem.analysis.bootstrap import fit_replicates
from jaxem.analysis.data_check import pair_with_fitted_data
from jaxem.fitting.options import FitOptions
from jaxem.runtime.compilation import use_float64
from tests.cases import CASES, FAITHFUL_DATA, HMM_CASES
from tests.reference_values import TOSSES
from tests.test_incorrect_models import BesselCorrectedMixture, SmoothedCoin, TemperedMixture

ALL_CASES = CASES | HMM_CASES
ALL_CASES["fixed point"] = (
    jaxem.FixedPoint(lambda x, data: 0.9 * x + 0.1, lambda x, data: -((x - 1) ** 2), start=0.0),
    None,
)
# The first case of each class of model runs by default.
DEFAULT_CASE_NAMES = {type(model): name for name, (model, _) in reversed(ALL_CASES.items())}


def test_default_cases_cover_every_built_in_model():
    exported = (getattr(jaxem, name) for name in jaxem.__all__)
    models = {x for x in exported if isinstance(x, type) and issubclass(x, jaxem.Model)}
    assert models - DEFAULT_CASE_NAMES.keys() == {jaxem.Model, jaxem.Family}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in DEFAULT_CASE_NAMES.values() else pytest.mark.slow)
        for name in ALL_CASES
    ],
)
def test_check_model_accepts_valid_model(name):
    result = jaxem.check_model(*ALL_CASES[name])
    assert all(check.passed for check in result.checks.values()), result
    assert result


class UnweightedCoin(jaxem.Coin):
    def e_step(self, params, data):
        return super().e_step(params, replace(data, weights=jnp.ones_like(data.weights)))


class NormalizedWeightsCoin(jaxem.Coin):
    def e_step(self, params, data):
        return super().e_step(params, replace(data, weights=data.weights / data.weights.sum()))


class IncorrectQCoin(jaxem.Coin):
    def q(self, params, stats, previous):
        return stats.heads * jnp.log(params.p) + stats.tails * jnp.log1p(-(params.p**2))


class HalfStepCoin(jaxem.Coin):
    def m_step(self, stats, previous):
        return self.Params((super().m_step(stats, previous).p + previous.p) / 2)


class NegativeInitExponential(CensoredExponential):
    def init(self, key, data):
        return self.Params(jnp.full((), -1.0))


class UnscaledCovarianceGaussian(jaxem.Gaussian):
    def convert(self, params, units):
        return super().convert(params, units).replace(covariance=params.covariance)


@pytest.mark.parametrize(
    ("model", "data", "expected_method"),
    [
        (BesselCorrectedMixture(2), FAITHFUL_DATA, "m_step"),
        (SmoothedCoin(), TOSSES, "m_step"),
        (HalfStepCoin(), TOSSES, "m_step"),
        (TemperedMixture(2), FAITHFUL_DATA, "e_step"),
        (UnweightedCoin(), TOSSES, "e_step"),
        (NormalizedWeightsCoin(), TOSSES, "e_step"),
        (IncorrectQCoin(), TOSSES, "q"),
        (NegativeInitExponential(), AML_DATA, "init"),
        (UnscaledCovarianceGaussian(), FAITHFUL_DATA, "convert"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_check_model_identifies_faulty_method(model, data, expected_method):
    result = jaxem.check_model(model, data)
    assert not result
    assert result.wrong == [expected_method], result
    assert repr(result).startswith(f"Wrong: {expected_method}.")


def test_check_model_rejects_fixed_point_map_that_lowers_its_objective():
    model = jaxem.FixedPoint(lambda x, data: x - 0.1, lambda x, data: -((x - 1) ** 2), start=0.0)
    assert jaxem.check_model(model, None).wrong == ["e_step or m_step"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERGENCE_CASES)
def test_converged_fits_are_at_maximum_from_automatic_and_warm_starts(name):
    scenarios = fit_scenarios(name, dataset_count=4)
    model, layout = scenarios["warm"].fits.model, scenarios["warm"].fits.layout
    optimizer = ReferenceOptimizer(model, layout)
    audit = merge_audits([audit_scenario(x, optimizer) for x in scenarios.values()])
    assert len(audit.converged_gaps) > audit.has_maximum.sum() / 2
    assert audit.converged_gaps.max() <= 1e-5
    assert not (audit.has_maximum & (audit.statuses == jaxem.Status.MAX_STEPS)).any()

    # This check is in the same test, to reuse its compiled programs.
    if boundary := scenarios.get("boundary"):
        fit, data = boundary.fits[0], jax.tree.map(lambda array: array[0], boundary.data)
        fitted = use_float64(pair_with_fitted_data)(fit, data)
        warm, cold = (
            fit_replicates(fit, fitted, 4, model.unit == "sequence", FitOptions(init=init))
            for init in (None, {})
        )
        # A state-space replicate has no maximum if its state noise tends to be singular.
        has_maximum = np.array(["infinite" not in message for message in cold.message])
        assert has_maximum.sum() >= (3 if name == "state_space" else 4)
        assert_array_equal(warm.converged, has_maximum)
        differences = warm.log_likelihood - cold.log_likelihood
        assert_allclose(differences[has_maximum], 0, rtol=0, atol=1e-5)
