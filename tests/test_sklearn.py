import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxem
from jaxem.sklearn import GaussianMixture, Imputer
from tests.helpers import COVARIANCE_TYPES

EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "15 rows in 30 columns have no maximum",
}


@parametrize_with_checks(
    [GaussianMixture(), Imputer()],
    expected_failed_checks=lambda x: (
        EXPECTED_FAILED_CHECKS if isinstance(x, GaussianMixture) else {}
    ),
    xfail_strict=True,
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("covariance_type", "reg_covar"),
    [
        *((covariance_type, 0) for covariance_type in COVARIANCE_TYPES),
        ("full", 0.5),
        ("spherical", 9),
    ],
)
def test_gaussian_mixture_matches_sklearn_estimator(faithful, covariance_type, reg_covar):
    options = {
        "covariance_type": covariance_type,
        "reg_covar": reg_covar,
        "tol": 1e-13,
        "max_iter": 999,
        "random_state": 0,
    }
    options["means_init"] = np.array([[2, 55], [4, 80]])
    actual = GaussianMixture(2, **options).fit(faithful)
    expected = mixture.GaussianMixture(2, **options).fit(faithful)
    assert {x for x in vars(expected) if not x.startswith("_")} <= vars(actual).keys()
    for name in (
        "weights_",
        "means_",
        "covariances_",
        "precisions_",
        "precisions_cholesky_",
        "lower_bound_",
    ):
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-5, 1e-12, err_msg=name)
    for name in ("predict", "predict_proba", "score", "score_samples", "bic", "aic"):
        assert_allclose(
            getattr(actual, name)(faithful),
            getattr(expected, name)(faithful),
            1e-5,
            1e-5,
            err_msg=name,
        )
    samples, labels = actual.sample(20_000)
    assert_allclose(samples[labels == 1].mean(0), expected.means_[1], 0.05)


def test_estimators_support_pipeline_grid_search_clone_and_pickle(faithful):
    frame = pd.DataFrame(faithful, columns=["length", "wait"])
    frame.iloc[::10, 0] = np.nan
    pipeline = make_pipeline(Imputer(), StandardScaler(), GaussianMixture()).set_output(
        transform="pandas"
    )
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 2]}, cv=2).fit(frame)
    best_pipeline = search.best_estimator_
    assert best_pipeline[-1].n_components == 2
    assert_array_equal(
        pickle.loads(pickle.dumps(best_pipeline)).predict(frame),
        clone(best_pipeline).fit(frame).predict(frame),
    )


def test_warm_start_with_sample_weight_matches_repeated_rows(faithful):
    weights = 1 + np.arange(272) % 3
    expected = GaussianMixture(2, tol=1e-12).fit(faithful.repeat(weights, 0))
    model = GaussianMixture(2, max_iter=1, warm_start=True)
    with pytest.warns(ConvergenceWarning):
        for _ in range(30):
            model.fit(faithful, sample_weight=weights)
    assert_allclose(model.means_, expected.means_, 1e-6)


def test_imputer_equals_regression_on_observed_values(faithful):
    slope, intercept = np.polyfit(*faithful.T, 1)
    new_rows = np.array([[3, np.nan], [2, 50]])
    assert_allclose(
        Imputer(prior=None).fit(faithful).transform(new_rows), [[3, intercept + 3 * slope], [2, 50]]
    )
    assert np.isnan(new_rows[0, 1])
    with pytest.raises(TypeError, match="imputes no values"):
        Imputer(jaxem.Poisson()).fit(faithful[:, 1:])


@pytest.mark.parametrize(
    "arguments",
    [
        {"init_params": "random"},
        {"verbose_interval": 1},
        {"reg_covar": -1},
        {"reg_covar": 1, "prior": "weak"},
    ],
)
def test_gaussian_mixture_rejects_unsupported_arguments(faithful, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        GaussianMixture(**arguments).fit(faithful)
