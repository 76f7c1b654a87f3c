"""Negative controls: `fit` and the rate check (3.24) in `convergence` detect incorrect models."""

import jax.numpy as jnp
import pytest

import jaxem
from tests.reference_values import FAITHFUL_REFERENCE, TOSSES

pytestmark = pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")


class BesselCorrectedMixture(jaxem.GaussianMixture):
    def m_step(self, stats, previous):
        params = super().m_step(stats, previous)
        factor = stats.components.weight / (stats.components.weight - 1)
        return params.replace(covariances=params.covariances * factor[:, None, None])


class TemperedMixture(jaxem.GaussianMixture):
    def infer(self, params, data):
        responsibilities, *other_outputs = super().infer(params, data)
        return responsibilities**0.9 / (responsibilities**0.9).sum(0)[None], *other_outputs


class SmoothedCoin(jaxem.Coin):
    def m_step(self, stats, previous):
        return self.Params((stats.heads + 1) / (stats.heads + stats.tails + 2))


class DecreasingCoin(jaxem.Coin):
    def m_step(self, stats, previous):
        return self.Params(previous.p - 0.1)


class NonFiniteCoin(jaxem.Coin):
    def m_step(self, stats, previous):
        return self.Params(jnp.where(previous.p > 0.6, jnp.nan, 0.65))


@pytest.mark.parametrize("model_class", [BesselCorrectedMixture, TemperedMixture])
def test_convergence_reports_discrepancy_for_incorrect_step(faithful, model_class):
    report = jaxem.convergence(
        jaxem.fit(model_class(2), faithful, init=FAITHFUL_REFERENCE["full"]["start"]), faithful
    )
    assert report.discrepancy > 1e-3
    assert not report.agrees
    assert "FAILS" in repr(report)


def test_convergence_detects_incorrect_m_step_on_complete_data_by_residual():
    tosses = [1] * 7 + [0] * 3
    report = jaxem.convergence(jaxem.fit(SmoothedCoin(), tosses), tosses)
    assert report.discrepancy < 1e-12
    assert report.residual == pytest.approx((0.7 - 8 / 12) * (10 / 0.21) ** 0.5)
    assert not report.agrees


def test_convergence_refines_unconverged_fit_of_correct_model(faithful):
    fit = jaxem.fit(
        jaxem.GaussianMixture(2), faithful, init=FAITHFUL_REFERENCE["full"]["start"], max_steps=2
    )
    report = jaxem.convergence(fit, faithful)
    assert report.discrepancy < 1e-9
    gap = (
        FAITHFUL_REFERENCE["full"]["log_likelihood"]
        - FAITHFUL_REFERENCE["full"]["log_likelihood_history"][2]
    )
    assert report.moved == pytest.approx((2 * gap) ** 0.5, rel=0.2)


@pytest.mark.parametrize("accelerator", [None, "squarem"])
def test_fit_reports_likelihood_decrease_and_returns_last_valid_params(accelerator):
    with pytest.warns(jaxem.ConvergenceWarning, match="LIKELIHOOD_FELL.*m_step"):
        fit = jaxem.fit(DecreasingCoin(), TOSSES, accelerator=accelerator)
    assert (fit.status, fit.params.p) == (jaxem.Status.LIKELIHOOD_FELL, 0.5)


def test_fit_reports_non_finite_step_and_returns_last_valid_params():
    fit = jaxem.fit(NonFiniteCoin(), TOSSES)
    assert (fit.status, fit.params.p) == (jaxem.Status.NON_FINITE, 0.65)
    assert fit.log_likelihood == pytest.approx(-4.253558829459626)
