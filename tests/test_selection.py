from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxem
from jaxem import Data, Gaussian, GaussianMixture, Status
from tests.helpers import THREE_COMPONENT_GMM, TWO_COMPONENT_GMM, compute_log_joint

ONE_COMPONENT_GMM = GaussianMixture(1)

# BIC from mclust 6.0.0 for 1 to 5 components, negated.
MCLUST_BIC = {
    "full": [2607.622500, 2322.191959, 2349.696256, 2351.493229, 2379.388089],
    "tied": [2607.622500, 2325.219937, 2314.316296, 2331.222561, 2360.659010],
    "diag": [3055.834862, 2346.064924, 2342.365809, 2343.486144, 2351.017241],
    "spherical": [4024.721479, 3458.304986, 3336.597954, 3242.825967, 3129.079941],
}


@pytest.mark.parametrize("covariance_type", MCLUST_BIC)
@pytest.mark.slow
def test_select_bic_on_faithful_is_no_worse_than_mclust(faithful, covariance_type):
    selection = jaxem.select(
        [GaussianMixture(k, covariance_type) for k in range(1, 6)], faithful, restarts=20
    )
    assert (selection.scores < np.add(MCLUST_BIC[covariance_type], 1e-4)).all()
    assert_allclose(selection.scores[:2], MCLUST_BIC[covariance_type][:2], atol=0.01)
    assert selection.best.bic == selection.scores.min()
    assert f"* {selection.best.bic:12.3f}  {selection.best.model!r}" in repr(selection)


def test_select_computes_aic_icl_and_held_out_scores(faithful):
    aic = jaxem.select([ONE_COMPONENT_GMM, TWO_COMPONENT_GMM], faithful, "aic")
    icl = jaxem.select([ONE_COMPONENT_GMM, TWO_COMPONENT_GMM], faithful, "icl")
    assert aic.scores[1] == pytest.approx(2 * 1130.26396 + 22, abs=1e-3)
    classification_log_likelihood = compute_log_joint(icl.best.params, faithful).max(1).sum()
    assert icl.scores[1] == pytest.approx(-2 * classification_log_likelihood + 11 * np.log(272))
    train_rows = faithful[:200]
    test_rows = faithful[200:]
    held_out = jaxem.select(
        [ONE_COMPONENT_GMM, TWO_COMPONENT_GMM], train_rows, "held-out", held_out=test_rows
    )
    normal = stats.multivariate_normal(train_rows.mean(0), np.cov(train_rows.T, ddof=0))
    assert held_out.scores[0] == pytest.approx(-2 * normal.logpdf(test_rows).sum())


def test_select_with_one_fold_per_row_equals_leave_one_out(rng):
    x = rng.normal(size=12)
    training_sets = [np.delete(x, i) for i in range(12)]
    log_likelihood = stats.norm.logpdf(x, np.mean(training_sets, 1), np.std(training_sets, 1)).sum()
    assert jaxem.select([Gaussian()], x, "held-out", folds=12).scores[0] == pytest.approx(
        -2 * log_likelihood
    )


def test_select_batch_selects_per_dataset_and_excludes_degenerate_fits(rng):
    normal = rng.normal(size=200)
    datasets = [
        normal,
        normal + np.repeat([0, 8], 100),
        np.r_[normal[:3], np.zeros(99)],
        np.full(9, np.inf),
    ]
    with pytest.warns(jaxem.ConvergenceWarning, match="No model has a score for 1 datasets"):
        selection = jaxem.select_batch([ONE_COMPONENT_GMM, TWO_COMPONENT_GMM], datasets)
    assert_array_equal(selection.index, [0, 1, 0, -1])
    assert selection.fits[1].status[2] == Status.DEGENERATE
    assert selection.fits[1].bic[2] < selection.fits[0].bic[2]
    assert [fit and fit.model.k for fit in selection.best] == [1, 2, 1, None]
    assert selection[1].best.bic == selection.scores[1, 1]


def test_select_skips_unsupported_model_but_rejects_invalid_data():
    assert jaxem.select([ONE_COMPONENT_GMM, THREE_COMPONENT_GMM], np.repeat([0, 1], 20)).index == 0
    with pytest.raises(ValueError, match="Invalid data"):
        jaxem.select([ONE_COMPONENT_GMM, THREE_COMPONENT_GMM], [0, 1, np.inf])


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "one or more models"),
        (TWO_COMPONENT_GMM, {}, "one or more models"),
        ([TWO_COMPONENT_GMM], {"criterion": "dic"}, "is unknown"),
        ([TWO_COMPONENT_GMM], {"folds": 3}, "criterion='held-out'"),
        ([TWO_COMPONENT_GMM, (THREE_COMPONENT_GMM, {"restart": 2})], {}, "not an option"),
        (
            [jaxem.HiddenMarkov(Gaussian(), 2)],
            {"criterion": "held-out"},
            "1 independent sequences.*held_out",
        ),
    ],
)
def test_select_rejects_invalid_arguments(models, options, message, faithful, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxem.select(models, faithful, **options)
    assert compilations == []


@pytest.mark.slow
def test_likelihood_ratio_test_has_nominal_size_and_power(rng):
    datasets = rng.normal(size=(600, 60, 1))
    datasets[0, :30] += 6
    result = jaxem.likelihood_ratio_test(
        ONE_COMPONENT_GMM, GaussianMixture(2, "tied"), datasets, 19, tol=1e-3
    )
    assert result.p_value[0] == 0.05
    assert 0.03 <= (result.p_value[1:] <= 0.05).mean() <= 0.07


def test_ratio_test_summary_excludes_failed_datasets():
    fit = SimpleNamespace(model=Gaussian())
    # The p-values are 1/20, NaN, 1 and NaN.
    result = jaxem.RatioTest(np.array([9, np.nan, 0, np.nan]), np.ones((4, 19)), fit, fit)
    assert repr(result).endswith("p ≤ 0.05 for 1 of 2, excluding 2 that failed")
    result = jaxem.RatioTest(np.array([9.0, 0]), np.ones((2, 19)), fit, fit)
    assert repr(result).endswith("p ≤ 0.05 for 1 of 2")


def test_likelihood_ratio_statistic_is_chi_squared_for_regular_model(rng):
    data = Data(rng.normal(size=100), rng.integers(1, 4, 100))
    null_model = Gaussian(), {"init": {"mean": [0]}, "fixed": ["mean"]}
    result = jaxem.likelihood_ratio_test(null_model, Gaussian(), data, 1999)
    x = np.repeat(data.values, data.weights)
    assert result.statistic == pytest.approx(len(x) * np.log(np.mean(x**2) / x.var()))
    assert stats.kstest(result.replicates, "chi2", (1,)).pvalue > 0.01
