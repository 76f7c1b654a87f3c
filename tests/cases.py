"""Test cases: a (model, data) pair for every built-in model and example model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from examples.censored_exponential import AML_DATA, CensoredExponential
from examples.gene_counting import ABO_MODEL, BLOOD_GROUP_COUNTS
from jaxem import Data, Mixture
from tests.helpers import COVARIANCE_TYPES
from tests.reference_values import LINKAGE_COUNTS, LINKAGE_MODEL, TOSSES

FAITHFUL_DATA = jaxem.datasets.faithful()


def compute_toss_psi(theta, row):
    return jnp.where(jnp.isnan(row[0]), jax.nn.softplus(theta), theta * jnp.nan_to_num(row[0]))


def compute_toss_expectation(theta, row):
    return jnp.where(jnp.isnan(row[0]), jax.nn.sigmoid(theta), row[0])


EXPONENTIAL_FAMILY_COINS = {
    "psi": jaxem.ExponentialFamily(jax.nn.softplus, 0.0, psi=compute_toss_psi),
    "expectation": jaxem.ExponentialFamily(
        jax.nn.softplus, 0.0, expectation=compute_toss_expectation
    ),
    "inverse": jaxem.ExponentialFamily(
        jax.nn.softplus, 0.0, psi=compute_toss_psi, inverse=jax.scipy.special.logit
    ),
}

CASES = {
    "coin": (jaxem.Coin(), TOSSES),
    "linkage": (LINKAGE_MODEL, np.array([LINKAGE_COUNTS, [30, 5, 7, 9]])),
    "exponential family coin": (EXPONENTIAL_FAMILY_COINS["psi"], TOSSES),
    "gaussian": (jaxem.Gaussian(), FAITHFUL_DATA),
    **{
        f"{covariance_type} mixture": (jaxem.GaussianMixture(2, covariance_type), FAITHFUL_DATA)
        for covariance_type in COVARIANCE_TYPES
    },
    "gene counting": (ABO_MODEL, BLOOD_GROUP_COUNTS),
    "censored exponential": (CensoredExponential(), AML_DATA),
}


def _make_family_cases():
    """Return a case per family, with 400 rows drawn from two well-separated components."""
    rng = np.random.default_rng(1)
    in_second = (rng.random(400) < 0.6)[:, None]

    def insert_missing(x, fraction=0.1):
        return np.where(rng.random(x.shape) < fraction, np.nan, x)

    normal = rng.normal(size=(400, 2)) @ [[1, 0.4], [0, 1]] + 6 * in_second
    heavy_tailed = (
        rng.normal(size=(400, 2)) / np.sqrt(rng.gamma(2, 1 / 2, (400, 1))) + 12 * in_second
    )
    factor_values = rng.normal(size=(400, 1)) * [1, 0.8, 1.2, 0.9] + 0.6 * rng.normal(size=(400, 4))
    x = rng.normal(5, 2, (400, 2))
    y = np.where(in_second, 2 * x[:, :1], 20 - x[:, 1:]) + rng.normal(size=(400, 1))
    exposure = rng.uniform(0.5, 2, (400, 1))
    trials = rng.integers(5, 20, (400, 1))
    rates = np.where(in_second, [20, 4], [2, 9])
    noise_factors = rng.normal(0, 0.3, (400, 2, 2))
    items = np.where(rng.random((400, 4)) < 0.7, in_second, rng.integers(0, [2, 3, 2, 3], (400, 4)))
    regression_arrays = {"covariates": x, "censored": (y[:, 0] > 17) * 1 - (y[:, 0] < 6)}
    return {
        "gaussian with missing values": (jaxem.Gaussian(), insert_missing(normal)),
        "diagonal with noise": (
            jaxem.Gaussian("diag"),
            Data(insert_missing(normal), noise=rng.uniform(0, 0.3, (400, 2))),
        ),
        "gaussian with noise": (
            jaxem.Gaussian(),
            Data(insert_missing(normal), noise=noise_factors @ noise_factors.mT),
        ),
        "student t": (jaxem.StudentT(), insert_missing(heavy_tailed)),
        "factor analysis": (jaxem.FactorAnalysis(1), insert_missing(factor_values + 5 * in_second)),
        "regression": (
            jaxem.Regression(),
            Data(insert_missing(y.clip(6, 17), 0.02), **regression_arrays),
        ),
        "poisson": (
            jaxem.Poisson(),
            Data(insert_missing(rng.poisson(rates * exposure)), exposure=exposure),
        ),
        "negative binomial": (
            jaxem.NegativeBinomial(),
            Data(
                insert_missing(rng.poisson(rng.gamma(3, rates / 3) * exposure)), exposure=exposure
            ),
        ),
        "binomial": (
            jaxem.Binomial(),
            Data(insert_missing(rng.binomial(trials, rates / 25)), trials=trials),
        ),
        "categorical": (jaxem.Categorical((2, 3, 2, 3)), insert_missing(items)),
        "gamma": (jaxem.Gamma(), insert_missing(rng.gamma(6, rates))),
    }


def _make_special_mixture_cases():
    rng = np.random.default_rng(2)
    is_zero, is_outlier = rng.random((2, 300, 1)) < 0.25
    normal = np.where(is_outlier, rng.uniform(-9, 9, (300, 2)), rng.normal(size=(300, 2)))
    labels = np.where(np.arange(272) % 10 == 0, FAITHFUL_DATA[:, 0] < 3, -1)
    return {
        "point mass": (jaxem.PointMass(3), np.full(5, 3)),
        "uniform": (jaxem.Uniform(), normal),
        "zero inflation": (
            Mixture([jaxem.PointMass(0), jaxem.Poisson()]),
            ~is_zero * rng.poisson(2, (300, 1)),
        ),
        "hurdle": (
            Mixture([jaxem.PointMass(0), jaxem.Gamma()]),
            ~is_zero * rng.gamma(2, 9, (300, 1)),
        ),
        "outliers": (Mixture([jaxem.Gaussian(), jaxem.Uniform()]), normal * [1, 50]),
        "labels": (jaxem.GaussianMixture(2), Data(FAITHFUL_DATA, labels=labels)),
        "proportions": (
            jaxem.MixtureProportions(),
            np.exp(-((normal[:, :1] - [-5, 0, 5]) ** 2) / 8),
        ),
    }


FAMILY_CASES = _make_family_cases()
CASES |= FAMILY_CASES | _make_special_mixture_cases()
CASES |= {
    f"{name} mixture": (Mixture(family, 2), data) for name, (family, data) in FAMILY_CASES.items()
}


def _make_grouped_cases():
    rng = np.random.default_rng(3)
    groups = np.sort(rng.integers(0, 20, 400))
    states = np.zeros(400)
    for t in range(1, 400):
        states[t] = rng.normal() + (0.8 * states[t - 1] if groups[t] == groups[t - 1] else 0)
    observations = states[:, None] * [1, 2] + rng.normal(size=(400, 2))
    incomplete = np.where(rng.random((400, 2)) < 0.15, np.nan, observations)
    x = rng.normal(3, 2, 400)
    effects = rng.normal(size=(20, 2))[groups]
    y = effects[:, 0] + (1 + effects[:, 1]) * x + incomplete[:, 0]
    free_initial_model = jaxem.LinearGaussianSSM(1, fit_initial_covariance=True)
    return {
        "state space": (jaxem.LinearGaussianSSM(1), observations),
        "state space with missing values": (free_initial_model, Data(incomplete, groups=groups)),
        "linear mixed model": (
            jaxem.LinearMixedModel(),
            Data(y, covariates=x, random=x, groups=groups),
        ),
        "hidden markov": (
            jaxem.HiddenMarkov(jaxem.Gaussian("tied"), 2),
            Data(observations, groups=groups),
        ),
    }


CASES |= _make_grouped_cases()
HMM_CASES = {
    f"{name} hmm": (jaxem.HiddenMarkov(family, 2), data)
    for name, (family, data) in FAMILY_CASES.items()
}


def get_case_marks(name):
    """Return the pytest marks for the case `name`. All but four cases are marked slow."""
    runs_by_default = name in ("coin", "linkage", "full mixture", "zero inflation")
    return () if runs_by_default else pytest.mark.slow
