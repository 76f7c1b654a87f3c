"""Saved fits and checkpoints that release 0.1.0 wrote. The files must never be rewritten."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem import Data, Status

DATA_DIRECTORY = Path(__file__).parent / "data" / "format_1"
LOG_LIKELIHOODS = json.loads((DATA_DIRECTORY / "log_likelihoods.json").read_text())
UNIT_NORMAL = jaxem.ExponentialFamily(
    lambda theta: jnp.sum(theta**2) / 2,
    [0.0],
    psi=lambda theta, row: jnp.sum(theta * row - row**2 / 2),
)


def make_datasets():
    """The data of each saved fit. RandomState gives the same draws in every NumPy version."""
    rng = np.random.RandomState(0)
    groups = np.arange(120) // 10
    labels = groups % 2
    covariate = rng.normal(size=120)
    table = rng.normal(size=(120, 2)) + 5 * labels[:, None]
    incomplete = np.where(rng.rand(120, 2) < 0.1, np.nan, table)
    counts = rng.poisson(1 + 6 * labels)
    response = 1 + 2 * covariate + rng.normal(size=120)
    items = rng.rand(120, 3) < 0.2 + 0.6 * labels[:, None]
    items = items + [0, 0, 1] * (rng.rand(120, 3) < 0.5)
    factors = covariate[:, None] + rng.normal(size=(120, 4))
    level = rng.normal(size=120).cumsum() + rng.normal(size=120)
    effects = rng.normal(size=12)[groups]
    frame = pd.DataFrame(table, columns=["a", "b"]).assign(site=np.repeat(["north", None], 60))
    return {
        "coin_beta_prior_history": [1] * 5 + [0] * 2 + [np.nan] * 3,
        "gaussian_fixed_mask": incomplete,
        "gaussian_groups": frame,
        "gaussian_mixture_weak_prior": table,
        "student_t": table,
        "factor_analysis": factors,
        "regression_censored": Data(
            np.maximum(response, 0), covariates=covariate, censored=-1 * (response < 0)
        ),
        "poisson_batch": counts.reshape(2, 60, 1),
        "negative_binomial": counts,
        "binomial": counts,
        "categorical_mixture": items,
        "gamma": np.exp(covariate),
        "point_mass_mixture": counts,
        "uniform": table,
        "hidden_markov": counts,
        "state_space": level,
        "mixed_model": Data(response + effects, covariates=covariate, groups=groups),
        "mixture_proportions": -0.5 * (table[:, :1] - [0, 2, 5]) ** 2,
        "exponential_family": response,
        "grouped_multinomial": [125, 18, 20, 34],
    }


DATASETS = make_datasets()


def read_archive(path):
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize("name", LOG_LIKELIHOODS)
def test_load_restores_a_format_1_fit(name, tmp_path):
    path = DATA_DIRECTORY / f"{name}.npz"
    fit = jaxem.load(path, model=UNIT_NORMAL if name == "exponential_family" else None)
    assert_array_equal(fit.log_likelihood, LOG_LIKELIHOODS[name])
    recomputed = np.sum(jaxem.log_density(fit, DATASETS[name]))
    assert_allclose(recomputed, np.sum(LOG_LIKELIHOODS[name]), 1e-9)

    # Saving it again gives the same content, so `load` dropped nothing.
    jaxem.save(tmp_path / "copy.npz", fit)
    expected, actual = read_archive(path), read_archive(tmp_path / "copy.npz")
    assert json.loads(actual.pop("jaxem").tobytes()) == json.loads(expected.pop("jaxem").tobytes())
    np.testing.assert_equal(actual, expected)


BATCH = np.random.RandomState(0).normal(size=(4, 60, 1)) + 5 * (np.arange(60) % 2)[:, None]
# The last dataset is invalid, and the missing value puts the second in a file of its own.
RAGGED_BATCH = [BATCH[0, :35], np.vstack([BATCH[1], [np.nan]]), BATCH[2], np.inf * BATCH[3]]
RAGGED_OPTIONS = {"prior": "weak", "history": True, "accelerator": None, "restarts": 1}


def copy_checkpoint(name, tmp_path):
    return shutil.copytree(DATA_DIRECTORY / name, tmp_path / name)


def test_fit_batch_resumes_a_format_1_checkpoint(tmp_path):
    directory = copy_checkpoint("checkpoint", tmp_path)
    stored = read_archive(next(directory.glob("jaxem-pool-*.npz")))
    fits = jaxem.fit_batch(jaxem.GaussianMixture(2), BATCH, checkpoint=directory)
    assert_allclose(fits.log_likelihood.sum(), -500.32398980797575, 1e-9)
    assert_array_equal(fits.params.weights, stored["point"][:, :2])
    assert_array_equal(fits.n_steps, stored["n_steps"])


@pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
def test_fit_batch_resumes_a_format_1_checkpoint_with_histories(tmp_path):
    directory = copy_checkpoint("ragged_checkpoint", tmp_path)
    model = jaxem.GaussianMixture(2)
    resumed = jaxem.fit_batch(model, RAGGED_BATCH, checkpoint=directory, **RAGGED_OPTIONS)
    expected = jaxem.fit_batch(model, RAGGED_BATCH, **RAGGED_OPTIONS)
    assert resumed.status.tolist() == [0, 0, 0, Status.INVALID_DATA]
    assert_array_equal(resumed.message, expected.message)
    assert_allclose(resumed.history.params.means, expected.history.params.means, 1e-9)
    for name in ("log_likelihood", "q", "objective"):
        assert_allclose(getattr(resumed.history, name), getattr(expected.history, name), 1e-9)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_format_1_checkpoint_keeps_stored_fits_regardless_of_options(tmp_path):
    directory = copy_checkpoint("checkpoint", tmp_path)
    fits = jaxem.fit_batch(jaxem.GaussianMixture(2), BATCH, checkpoint=directory, max_steps=0)
    assert_allclose(fits.log_likelihood.sum(), -500.32398980797575, 1e-9)
    assert read_directory(directory) == read_directory(DATA_DIRECTORY / "checkpoint")


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (jaxem.GaussianMixture(2), BATCH + 1e-9, {}, "other data"),
        (jaxem.GaussianMixture(3), BATCH, {}, "other parameters"),
        (jaxem.GaussianMixture(2), BATCH, {"prior": "weak"}, "does not reproduce"),
        (jaxem.Mixture([jaxem.Gaussian(), jaxem.Gaussian()]), BATCH, {}, "does not reproduce"),
        (jaxem.GaussianMixture(2), BATCH, {"history": True}, "no history"),
    ],
)
def test_format_1_checkpoint_rejects_mismatched_arguments(model, data, options, message, tmp_path):
    directory = copy_checkpoint("checkpoint", tmp_path)
    with pytest.raises(ValueError, match=message):
        jaxem.fit_batch(model, data, checkpoint=directory, **options)
    assert read_directory(directory) == read_directory(DATA_DIRECTORY / "checkpoint")


@pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
def test_unfinished_format_1_checkpoint_checks_options_of_new_results(tmp_path):
    directory = copy_checkpoint("ragged_checkpoint", tmp_path)
    for path in directory.glob("jaxem-pool-*.npz"):
        if 1 in read_archive(path)["ids"]:
            path.unlink()
    model, options = jaxem.GaussianMixture(2), RAGGED_OPTIONS | {"checkpoint": directory}
    for _ in range(2):
        fits = jaxem.fit_batch(model, RAGGED_BATCH, max_steps=1, **options)
        assert fits.status.tolist() == [0, Status.MAX_STEPS, 0, Status.INVALID_DATA]
    with pytest.raises(ValueError, match="other options"):
        jaxem.fit_batch(model, RAGGED_BATCH, max_steps=2, **options)
