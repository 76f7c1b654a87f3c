"""Invalid input raises an error that states the cause and the fix, before any compilation."""

import jax
import numpy as np
import pytest

import jaxem
from jaxem import Coin, Data, GroupedMultinomial, fit, fit_batch
from tests.helpers import TWO_COMPONENT_GMM
from tests.reference_values import FAITHFUL_REFERENCE, LINKAGE_MODEL

X = np.random.default_rng(0).normal(size=(37, 2))
START = FAITHFUL_REFERENCE["full"]["start"]
ASYMMETRIC_COVARIANCES = [[[1, 0.5], [0, 1]]] * 2


def make_corrupted_data(value):
    x = X.copy()
    x[3, 1] = value
    return x


INVALID_CALLS = {
    "row 3, column 1: values must not be infinite": lambda: fit(
        TWO_COMPONENT_GMM, make_corrupted_data(np.inf)
    ),
    "data holds text. Convert": lambda: fit(TWO_COMPONENT_GMM, [["1", "2"]]),
    "data holds text or other objects": lambda: fit(
        TWO_COMPONENT_GMM, np.array([1.0, "2"], object)
    ),
    "data holds complex numbers": lambda: fit(TWO_COMPONENT_GMM, X + 0j),
    "dataset 1 holds text": lambda: fit_batch(TWO_COMPONENT_GMM, [X, ["a"]]),
    "data has no rows": lambda: fit(TWO_COMPONENT_GMM, X[:0]),
    "data has no columns": lambda: fit(TWO_COMPONENT_GMM, X[:, :0]),
    "data has no datasets": lambda: fit_batch(TWO_COMPONENT_GMM, X[None][:0]),
    "dataset 1 has no rows": lambda: fit_batch(TWO_COMPONENT_GMM, [X, X[:0]]),
    "empty list": lambda: fit_batch(TWO_COMPONENT_GMM, []),
    "Several go to fit_batch": lambda: fit(TWO_COMPONENT_GMM, X[None]),
    "rows of different lengths": lambda: fit(TWO_COMPONENT_GMM, [X, X[:5]]),
    r"x\[:, :, None\] for 37 datasets.*x\[None\] for one": lambda: fit_batch(TWO_COMPONENT_GMM, X),
    "A batch is": lambda: fit_batch(TWO_COMPONENT_GMM, X[:, 0]),
    "dataset 1 has 1 columns, but dataset 0 has 2": lambda: fit_batch(
        TWO_COMPONENT_GMM, [X, X[:, 0]]
    ),
    "row 0: weights must be finite and not negative": lambda: fit(
        TWO_COMPONENT_GMM, Data(X, -np.ones(37))
    ),
    "row 3: weights must be finite": lambda: fit(
        TWO_COMPONENT_GMM, Data(X, abs(make_corrupted_data(np.nan)[:, 1]))
    ),
    "all weights are 0": lambda: fit(TWO_COMPONENT_GMM, Data(X, np.zeros(37))),
    r"weights of data has shape \(5,\).*37 rows": lambda: fit(
        TWO_COMPONENT_GMM, Data(X, np.ones(5))
    ),
    r"\(1, 37\) to share": lambda: fit_batch(TWO_COMPONENT_GMM, Data(X[None], np.ones(37))),
    "different numbers of datasets": lambda: fit_batch(
        TWO_COMPONENT_GMM, Data([X, X], np.ones((3, 37)))
    ),
    "censored, which GaussianMixture.* does not use": lambda: fit(
        TWO_COMPONENT_GMM, Data(X, censored=X[:, 0])
    ),
    "row 1, column 0: a toss must be": lambda: fit(Coin(), [1, 2]),
    "data has 2 columns, but Coin takes one column": lambda: fit(Coin(), X),
    "every value is missing": lambda: fit(Coin(), [np.nan]),
    "column 1: counts must be non-negative integers": lambda: fit(LINKAGE_MODEL, [1, -2, 3, 4]),
    "column 2: counts must be non-negative integers": lambda: fit(LINKAGE_MODEL, [1, 2, 3.5, 4]),
    "a count is missing": lambda: fit(LINKAGE_MODEL, [1, np.nan, 3, 4]),
    "3 counts, but groups defines 4": lambda: fit(LINKAGE_MODEL, [1, 2, 3]),
    r"init\['means'\] has shape \(2,\). Give it \(2, 2\)": lambda: fit(
        TWO_COMPONENT_GMM, X, init={"means": [0, 1]}
    ),
    r"init\['weights'\] must be probabilities that sum": lambda: fit(
        TWO_COMPONENT_GMM, X, init={"weights": [1, 1]}
    ),
    r"init\['covariances'\] must be symmetric": lambda: fit(
        TWO_COMPONENT_GMM, X, init={"covariances": ASYMMETRIC_COVARIANCES}
    ),
    "positive definite": lambda: fit(
        TWO_COMPONENT_GMM, X, init={"covariances": np.ones((2, 2, 2))}
    ),
    "of dataset 1 must be between": lambda: fit_batch(Coin(), [[1], [0]], init={"p": [0.5, 2]}),
    "is for 3 datasets, but data has 2": lambda: fit_batch(
        Coin(), [[1], [0]], init={"p": [0.5] * 3}
    ),
    "unknown field 'mean'.*'means'": lambda: fit(TWO_COMPONENT_GMM, X, init={"mean": 0}),
    "init must be model.Params": lambda: fit(Coin(), [1], init=0.5),
    "would repeat one start": lambda: fit(TWO_COMPONENT_GMM, X, init=START, restarts=5),
    "'max_iter' is not an option.*max_steps": lambda: fit(TWO_COMPONENT_GMM, X, max_iter=5),
    "restarts must be an integer from 1": lambda: fit(TWO_COMPONENT_GMM, X, restarts=0),
    "max_steps must be an integer": lambda: fit(TWO_COMPONENT_GMM, X, max_steps=2.5),
    "seed must be an integer": lambda: fit(TWO_COMPONENT_GMM, X, seed=None),
    "tol must be a finite number": lambda: fit(TWO_COMPONENT_GMM, X, tol=np.nan),
    "dtype must be float64 or float32": lambda: fit(TWO_COMPONENT_GMM, X, dtype="float16"),
    "accelerator='aitken' is unknown": lambda: fit(TWO_COMPONENT_GMM, X, accelerator="aitken"),
    "1,280,000,064 numbers.*Lower max_steps": lambda: fit_batch(
        TWO_COMPONENT_GMM, np.stack([X] * 4), init=START, history=True, max_steps=20_000_000
    ),
    "model must be a model": lambda: fit(jaxem.GaussianMixture, X),
    "covariance='banded' is unknown": lambda: jaxem.GaussianMixture(2, "banded"),
    "must be a positive integer": lambda: jaxem.GaussianMixture(0),
    "family must be a family": lambda: jaxem.Mixture(Coin(), 2),
    "sum to 1 for every p": lambda: GroupedMultinomial([0, 1], [1, 2], np.eye(2)),
    "groups must be integers": lambda: GroupedMultinomial([0, 2], [1, 1], np.eye(2)),
    r"params lacks \['means'": lambda: jaxem.evaluate(
        TWO_COMPONENT_GMM, {"weights": [0.5, 0.5]}, X
    ),
    "n must be an integer": lambda: jaxem.sample(Coin(), {"p": 0.5}, 0),
    "fit must be a result": lambda: jaxem.predict(START, X),
    "data is being traced.*jaxem.core": lambda: jax.eval_shape(
        lambda x: fit(TWO_COMPONENT_GMM, x), X
    ),
    r"init\['p'\] is being traced|An option is being traced": lambda: jax.eval_shape(
        lambda p: fit(Coin(), [1], init={"p": p}), 0.5
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_before_compilation(message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
    assert compilations == []


def test_convergence_rejects_oversized_dense_jacobian():
    model = jaxem.Gaussian("diag")
    column_count = 50_000
    x = np.random.default_rng(0).normal(size=(4, column_count))
    large_fit = jaxem.evaluate(
        model, {"mean": np.zeros(column_count), "covariance": np.ones(column_count)}, x
    )
    with pytest.raises(ValueError, match=r"100,000 parameters.*GiB"):
        jaxem.convergence(large_fit, x)


def test_predict_rejects_mismatched_column_count():
    with pytest.raises(ValueError, match="data has 1 columns"):
        jaxem.predict(jaxem.evaluate(TWO_COMPONENT_GMM, START, X), X[:, 0])
