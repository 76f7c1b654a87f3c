from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem import Data, Gaussian, Mixture, Status
from tests.cases import CASES
from tests.helpers import THREE_COMPONENT_GMM, TWO_COMPONENT_GMM, assert_params, assert_same_fit
from tests.reference_values import LINKAGE_COUNTS, LINKAGE_MODEL

ignore_convergence_warning = pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_errors_match_asymptotic_errors_on_large_sample(parametric):
    x = jaxem.datasets.make_batch(1, 2000, 2, 2, seed=3).values[0]
    fit = jaxem.fit(TWO_COMPONENT_GMM, x)
    result = jaxem.bootstrap(fit, x, 999, parametric=parametric)
    errors = jaxem.standard_errors(fit, x)
    assert_params(result.standard_errors, errors, 0.12)
    low, high = result.interval(0.9)
    assert_allclose(high.means - low.means, 2 * 1.645 * errors.means, 0.15)
    assert result.n_failed == 0


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_of_count_data_resamples_individuals(parametric):
    fit = jaxem.fit(LINKAGE_MODEL, LINKAGE_COUNTS)
    errors = jaxem.bootstrap(fit, LINKAGE_COUNTS, parametric=parametric).standard_errors
    assert_allclose(errors.p, 0.0515, 0.1)  # reference value from Louis (1982)


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_of_mixed_model_resamples_groups(rng, parametric):
    y = 3 * rng.normal(size=(40, 1)) + rng.normal(size=(40, 8))
    data = Data(y.T.ravel(), groups=np.arange(320) % 40)
    result = jaxem.bootstrap(jaxem.fit(jaxem.LinearMixedModel(), data), data, parametric=parametric)
    assert_allclose(result.standard_errors.beta, y.mean(1).std() / 40**0.5, 0.1)


def test_bootstrap_of_single_sequence_requires_parametric():
    model = jaxem.HiddenMarkov(Gaussian(), 2)
    x = jaxem.datasets.faithful()[:, 1]
    fit = jaxem.fit(model, x)
    with pytest.raises(ValueError, match="parametric=True"):
        jaxem.bootstrap(fit, x)
    result = jaxem.bootstrap(fit, x, 299, parametric=True)
    assert_allclose(result.standard_errors.mean, jaxem.standard_errors(fit, x).mean, 0.2)


def test_bootstrap_of_ragged_batch_respects_fixed_values_and_weights(rng):
    datasets = [Data(rng.normal(size=50), np.full(50, 4)), Data(3 * rng.normal(size=80))]
    fits = jaxem.fit_batch(
        Gaussian(), datasets, init={"covariance": [[[2]], [[5]]]}, fixed="covariance"
    )
    result = jaxem.bootstrap(fits, datasets)
    assert_array_equal(result.params.covariance[:, 7, 0, 0], [2, 5])
    expected = [datasets[0].values.std() / 200**0.5, datasets[1].values.std() / 80**0.5]
    assert_allclose(result.standard_errors.mean[:, 0], expected, 0.1)
    assert result[1].params.mean.shape == (999, 1)


def test_bootstrap_reports_and_excludes_failed_replicates():
    x = [0, 0, 0, 1, 2]
    with pytest.warns(jaxem.ConvergenceWarning, match="replicates, these are excluded"):
        result = jaxem.bootstrap(jaxem.fit(Gaussian(), x), x)
    assert result.n_failed / 999 == pytest.approx(0.6**5 + 2 * 0.2**5, abs=0.03)
    assert result.interval()[0].covariance > 0.1


@pytest.mark.slow
def test_component_matching_uses_discriminating_columns(rng):
    x = rng.normal(size=(300, 3)) * [1e6, 1, 1] + np.repeat(
        [[0, 0, 0], [0, 10, 20], [0, 20, 0]], 100, 0
    )
    fit = jaxem.fit(THREE_COMPONENT_GMM, x)
    result = jaxem.bootstrap(fit, x, 50, restarts=20)
    assert_allclose(result.params.means[..., 1] - fit.params.means[:, 1], 0, atol=0.6)

    hmm_fit = jaxem.fit(jaxem.HiddenMarkov(Gaussian(), 3), x, history=True)
    permuted = hmm_fit.model.relabel(hmm_fit.params, np.array([2, 0, 1]))
    matched = jaxem.match_components(jaxem.evaluate(hmm_fit.model, permuted, x), hmm_fit, x)
    assert_params(matched.params, hmm_fit.params)


def test_match_components_permutes_only_within_family():
    model = Mixture([Gaussian(), jaxem.Uniform(), Gaussian()])
    x = jaxem.datasets.faithful()
    fit = jaxem.fit(model, x)
    params = fit.params
    swapped = params.replace(
        weights=params.weights[::-1], mean_0=params.mean_2, mean_2=params.mean_0
    )
    swapped = swapped.replace(covariance_0=params.covariance_2, covariance_2=params.covariance_0)
    assert_params(jaxem.match_components(replace(fit, params=swapped), fit, x).params, params)


@ignore_convergence_warning
def test_updated_refit_and_concatenate_reassemble_batch(faithful):
    datasets = [faithful[:90], faithful[90:], faithful]
    fits = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, history=True)
    partial_fits = fits.updated(
        [0, 2], jaxem.fit_batch(TWO_COMPONENT_GMM, datasets[::2], max_steps=1, history=True)
    )
    assert_array_equal(partial_fits.status, [Status.MAX_STEPS, 0, Status.MAX_STEPS])
    assert_array_equal(partial_fits[1].history.q, fits[1].history.q)
    assert_same_fit(jaxem.refit(partial_fits, datasets), fits, 1e-3)
    assert_same_fit(jaxem.refit(fits, datasets, [1], max_steps=0), fits)
    assert_same_fit(jaxem.concatenate([fits[0], fits[1:]]), fits)
    with pytest.raises(ValueError, match="one model, prior"):
        jaxem.concatenate([fits, jaxem.fit(TWO_COMPONENT_GMM, faithful, prior="weak")])


def test_impute_propagates_parameter_uncertainty(rng):
    x = np.r_[rng.normal(size=50), np.full(450, np.nan)]
    imputations = jaxem.impute(jaxem.fit(Gaussian(), x), x, 400)[..., 0]
    assert_array_equal(imputations[:, :50], np.tile(x[:50], (400, 1)))
    # By Rubin's rules, the total variance of the mean must equal that from the 50 observed rows.
    total_variance = imputations.var(1).mean() / 500 + imputations.mean(1).var()
    assert total_variance == pytest.approx(x[:50].var() / 50, 0.2)


@pytest.mark.parametrize(
    "name",
    [
        "gaussian with noise mixture",
        "student t",
        "factor analysis",
        "state space with missing values",
    ],
)
def test_draw_missing_samples_from_posterior(name, x64):
    model, data = CASES[name]
    fit = jaxem.fit(model, data)
    posterior = jaxem.posterior(fit, data)
    dataset = jaxem.core.arguments.parse_dataset(model, data)
    dataset = jaxem.core.rows.normalize_rows(model, dataset)
    draw_samples = jax.jit(
        jax.vmap(lambda key: model.draw_missing(key, jax.device_put(fit.params), dataset))
    )
    missing_mask = np.isnan(dataset.values)
    samples = np.asarray(draw_samples(jax.random.split(jax.random.key(0), 1000)))[:, missing_mask]
    standardized = (samples - posterior.values[missing_mask]) / np.sqrt(
        posterior.variances[missing_mask]
    )
    assert abs(standardized.mean(0)).max() < 0.15
    assert standardized.var() == pytest.approx(1, abs=0.08)


def test_impute_samples_hmm_gap_as_state_sequence():
    x = np.tile([0.0, 0, 50, 50], 30) + np.random.default_rng(0).normal(size=120)
    x[60:64] = np.nan
    model = jaxem.HiddenMarkov(Gaussian(), 4)
    start = {
        "initial": np.eye(4)[0],
        "transition": np.roll(np.eye(4), 1, 1),
        "mean": [[0], [0], [50], [50]],
    }
    imputations = jaxem.impute(jaxem.fit(model, x, init=start), x, 10)
    assert_allclose(imputations[:, 60:64, 0] - [0, 0, 50, 50], 0, atol=6)
