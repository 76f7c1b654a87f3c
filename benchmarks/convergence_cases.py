"""Seeded datasets for the convergence benchmark, for every built-in model.

The scenarios of a case share one model and one data shape, and therefore the compiled programs.
A scenario describes the true parameters. If they lie on a boundary, the maximum of a sample lies
either on that boundary or close to it.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

import jaxem
from jaxem import Data, Mixture

Scenario = Literal["interior", "boundary", "overspecified", "warm"]
SCENARIOS: tuple[Scenario, ...] = get_args(Scenario)

ROW_COUNT = 150


class Case(NamedTuple):
    """A model, a generator of one dataset, and the scenarios that the generator supports."""

    model: jaxem.Model
    generate_dataset: Callable[[Generator, Scenario], Data]
    scenarios: tuple[Scenario, ...] = ("interior", "boundary", "overspecified")


def generate_batch(case: Case, scenario: Scenario, dataset_count: int) -> Data:
    """Return a batch of datasets, each of which depends only on `scenario` and its index."""
    seeds = ([SCENARIOS.index(scenario), index] for index in range(dataset_count))
    datasets = [case.generate_dataset(np.random.default_rng(seed), scenario) for seed in seeds]
    return jax.tree.map(lambda *arrays: np.stack(arrays).astype(float), *datasets)


def _insert_missing(rng: Generator, values: np.ndarray, fraction: float) -> np.ndarray:
    return np.where(rng.random(values.shape) < fraction, np.nan, values)


def _draw_component_count(rng: Generator, scenario: Scenario, k: int) -> int:
    return int(rng.integers(1, k)) if scenario == "overspecified" else k


def _draw_labels(rng: Generator, scenario: Scenario, k: int) -> np.ndarray:
    weights = rng.dirichlet(np.full(_draw_component_count(rng, scenario, k), 10))
    return rng.choice(len(weights), ROW_COUNT, p=weights)


def _generate_tosses(rng: Generator, scenario: Scenario) -> Data:
    p = rng.integers(2) if scenario == "boundary" else rng.uniform(0.2, 0.8)
    return Data(_insert_missing(rng, rng.random((ROW_COUNT, 1)) < p, rng.uniform(0.1, 0.9)))


def _generate_linkage_counts(rng: Generator, scenario: Scenario) -> Data:
    p = 0 if scenario == "boundary" else rng.uniform(0.2, 0.8)
    return Data(rng.multinomial(ROW_COUNT, np.array([2 + p, 1 - p, 1 - p, p]) / 4))


def _generate_likelihoods(rng: Generator, scenario: Scenario) -> Data:
    grid = np.arange(8) * (0.5 if scenario == "overspecified" else 2.5)
    support_size = {"interior": 8, "boundary": 5, "overspecified": 2}[scenario]
    x = rng.normal(rng.choice(rng.permutation(grid)[:support_size], (ROW_COUNT, 1)))
    return Data(np.exp(-((x - grid) ** 2) / 2))


def _generate_incomplete_gaussian(rng: Generator, scenario: Scenario) -> Data:
    values = rng.normal(size=(ROW_COUNT, 3)) + rng.normal(size=(ROW_COUNT, 1)) * rng.normal(size=3)
    return Data(_insert_missing(rng, values, rng.uniform(0.1, 0.5)))


def _generate_noisy_gaussian(rng: Generator, scenario: Scenario) -> Data:
    rank = rng.integers(2) if scenario == "boundary" else 2
    factor = np.array([[1, rng.uniform(-1, 1)], [0, 1]])[:rank]
    noise = rng.uniform(0.2, 1, (ROW_COUNT, 2))
    return Data(rng.normal(rng.normal(size=(ROW_COUNT, rank)) @ factor, noise**0.5), noise=noise)


def _generate_student_t(rng: Generator, scenario: Scenario) -> Data:
    values = rng.normal(size=(ROW_COUNT, 2)) @ [[1, rng.uniform(-1, 1)], [0, 1]]
    if scenario == "boundary":
        return Data(values)
    df = rng.uniform(3, 6)
    return Data(values / np.sqrt(rng.chisquare(df, (ROW_COUNT, 1)) / df))


def _generate_factor_data(rng: Generator, scenario: Scenario) -> Data:
    loadings = np.repeat([[1, 0.2], [0.2, 1]], 3, axis=1) + rng.normal(0, 0.15, (2, 6))
    loadings = loadings[: _draw_component_count(rng, scenario, 2)]
    deviations = rng.uniform(0.5, 0.9, 6)
    if scenario == "boundary":
        deviations[rng.integers(6)] = 0
    return Data(rng.normal(rng.normal(size=(ROW_COUNT, len(loadings))) @ loadings, deviations))


def _generate_censored_responses(rng: Generator, scenario: Scenario) -> Data:
    covariates = rng.normal(size=(ROW_COUNT, 2))
    y = rng.normal(1 + covariates @ rng.normal(size=2))
    limit = np.quantile(y, rng.uniform(0.2, 0.8))
    return Data(np.maximum(y, limit)[:, None], covariates=covariates, censored=-1 * (y < limit))


def _generate_poisson_mixture(rng: Generator, scenario: Scenario) -> Data:
    rates = np.array([2, 9, 22]) * rng.uniform(0.8, 1.2, 3)
    if scenario == "boundary":
        rates[0] = 0
    return Data(rng.poisson(rates[_draw_labels(rng, scenario, 3), None]))


def _draw_counts(rng: Generator, is_overdispersed: bool) -> np.ndarray:
    size = rng.uniform(2, 5)
    multipliers = rng.gamma(size, 1 / size, (ROW_COUNT, 1)) if is_overdispersed else 1
    return rng.poisson(rng.uniform(3, 8) * multipliers, (ROW_COUNT, 1))


def _generate_negative_binomial(rng: Generator, scenario: Scenario) -> Data:
    return Data(_draw_counts(rng, scenario == "interior"))


def _generate_zero_inflated_counts(rng: Generator, scenario: Scenario) -> Data:
    zero_weight = 0 if scenario == "overspecified" else rng.uniform(0.2, 0.4)
    is_overdispersed = rng.random() < 0.5 if scenario == "overspecified" else scenario == "interior"
    return Data(_draw_counts(rng, is_overdispersed) * (rng.random((ROW_COUNT, 1)) >= zero_weight))


def _generate_binomial_mixture(rng: Generator, scenario: Scenario) -> Data:
    p = np.array([0.15, 0.5, 0.85]) + rng.uniform(-0.05, 0.05, 3)
    if scenario == "boundary":
        p[0], p[2] = 0, rng.choice([p[2], 1])
    return Data(rng.binomial(20, p[_draw_labels(rng, scenario, 3), None]))


def _generate_latent_classes(rng: Generator, scenario: Scenario) -> Data:
    probabilities = 0.4 * np.eye(3)[:2, None] + 0.6 * rng.dirichlet(np.full(3, 20), (2, 5))
    if scenario == "boundary":
        probabilities[0, :2, 1] = probabilities[1, 2:4, 0] = 0
        probabilities /= probabilities.sum(-1, keepdims=True)
    return Data(rng.multinomial(1, probabilities[_draw_labels(rng, scenario, 2)]).argmax(-1))


def _generate_gamma_mixture(rng: Generator, scenario: Scenario) -> Data:
    shapes, means = rng.uniform(4, 10, 2), np.array([1, rng.uniform(3, 5)])
    labels = _draw_labels(rng, scenario, 2)[:, None]
    return Data(rng.gamma(shapes[labels], (means / shapes)[labels]))


def _generate_outliers(rng: Generator, scenario: Scenario) -> Data:
    outlier_weight = 0 if scenario == "boundary" else rng.uniform(0.1, 0.3)
    is_outlier = rng.random((ROW_COUNT, 1)) < outlier_weight
    shape = (ROW_COUNT, 2)
    return Data(np.where(is_outlier, rng.uniform(-6, 6, shape), rng.normal(size=shape)))


def _generate_gaussian_mixture(rng: Generator, scenario: Scenario) -> Data:
    means = rng.normal([[0, 0], [4, 0], [1, 4]], 0.3)
    return Data(rng.normal(means[_draw_labels(rng, scenario, 3)]))


def _generate_hidden_markov(rng: Generator, scenario: Scenario) -> Data:
    # The estimate of `initial` can be interior only if there are several sequences.
    sequence_count, step_count = 10, 20
    k = _draw_component_count(rng, scenario, 3)
    transition = 0.5 * np.eye(k) + 0.5 * rng.dirichlet(np.full(k, 10), k)
    if scenario == "boundary":
        transition[[0, 1, 2], [2, 0, 1]] = 0
        transition /= transition.sum(-1, keepdims=True)
    states = [rng.integers(k, size=sequence_count)]
    for _ in range(step_count - 1):
        states.append(rng.multinomial(1, transition[states[-1]]).argmax(-1))
    values = rng.normal(rng.uniform(3, 4) * np.transpose(states).reshape(-1, 1))
    return Data(values, groups=np.repeat(np.arange(sequence_count), step_count))


def _generate_repeated_measurements(rng: Generator, scenario: Scenario) -> Data:
    group_count = 25
    groups = np.repeat(np.arange(group_count), ROW_COUNT // group_count)
    rank = {"interior": 2, "boundary": 1, "overspecified": 0}[scenario]
    factor = np.array([[1, rng.uniform(-0.5, 0.5)], [0, 0.8]])[:rank]
    effects = (rng.normal(size=(group_count, rank)) @ factor)[groups]
    x = rng.normal(size=(ROW_COUNT, 1))
    y = rng.normal(1 + effects[:, :1] + (0.5 + effects[:, 1:]) * x)
    return Data(y, covariates=x, random=x, groups=groups)


def _generate_state_space(rng: Generator, scenario: Scenario) -> Data:
    step_count, state_dim = 100, _draw_component_count(rng, scenario, 2)
    coefficients = rng.uniform([0.7, -0.8], [0.95, -0.6])[:state_dim]
    states = rng.normal(size=(step_count, state_dim))
    for t in range(1, step_count):
        states[t] += coefficients * states[t - 1]
    observation_matrix = rng.normal([[1, 0.5], [-0.5, 1]], 0.2)[:state_dim]
    deviations = np.array([1, 0 if scenario == "boundary" else 1])
    return Data(rng.normal(states @ observation_matrix, deviations))


def _generate_two_poisson_mixture(rng: Generator, scenario: Scenario) -> Data:
    rates = rng.uniform([2, 7], [4, 10])
    return Data(rng.poisson(rates[_draw_labels(rng, scenario, 2), None]))


def _compute_toss_psi(theta: Array, row: Array) -> Array:
    return jnp.where(jnp.isnan(row[0]), jax.nn.softplus(theta), theta * jnp.nan_to_num(row[0]))


def _compute_poisson_log_joint(x: Array, counts: Array) -> Array:
    """Return the (rows, 2) log joint of two Poissons at x = (logit weight, log rate, log rate)."""
    log_weights = jax.nn.log_sigmoid(jnp.stack([x[0], -x[0]]))
    return (log_weights - jnp.exp(x[1:]))[None] + counts * x[None, 1:]


def _update_poisson_mixture(x: Array, counts: Array) -> Array:
    responsibilities = jax.nn.softmax(_compute_poisson_log_joint(x, counts), axis=1)
    log_totals = jnp.log(responsibilities.sum(0))
    log_rates = jnp.log((responsibilities * counts).sum(0)) - log_totals
    return jnp.concatenate([log_totals[:1] - log_totals[1:], log_rates])


def _compute_poisson_objective(x: Array, counts: Array) -> Array:
    return jax.nn.logsumexp(_compute_poisson_log_joint(x, counts), axis=1).sum()


_LINKAGE_MODEL = jaxem.GroupedMultinomial(
    groups=[0, 0, 1, 2, 3],
    coefficients=[1 / 2, 1 / 4, 1 / 4, 1 / 4, 1 / 4],
    exponents=[[0, 0], [1, 0], [0, 1], [0, 1], [1, 0]],
)
_WITH_BOUNDARY: tuple[Scenario, ...] = ("interior", "boundary")
_WITH_OVERSPECIFIED: tuple[Scenario, ...] = ("interior", "overspecified")

# The slowest cases come first, so that the worker processes finish at about the same time.
CASES = {
    "state_space": Case(jaxem.LinearGaussianSSM(2), _generate_state_space),
    "hidden_markov": Case(jaxem.HiddenMarkov(jaxem.Gaussian(), 3), _generate_hidden_markov),
    "linear_mixed": Case(jaxem.LinearMixedModel(), _generate_repeated_measurements),
    "factor_analysis": Case(jaxem.FactorAnalysis(2), _generate_factor_data),
    "gaussian_mixture": Case(
        jaxem.GaussianMixture(3), _generate_gaussian_mixture, _WITH_OVERSPECIFIED
    ),
    "latent_classes": Case(Mixture(jaxem.Categorical(3), 2), _generate_latent_classes),
    "gamma_mixture": Case(Mixture(jaxem.Gamma(), 2), _generate_gamma_mixture, _WITH_OVERSPECIFIED),
    "poisson_mixture": Case(Mixture(jaxem.Poisson(), 3), _generate_poisson_mixture),
    "binomial_mixture": Case(Mixture(jaxem.Binomial(20), 3), _generate_binomial_mixture),
    "zero_inflated": Case(
        Mixture([jaxem.PointMass(0), jaxem.NegativeBinomial()]), _generate_zero_inflated_counts
    ),
    "negative_binomial": Case(
        jaxem.NegativeBinomial(), _generate_negative_binomial, _WITH_BOUNDARY
    ),
    "gaussian_uniform": Case(
        Mixture([jaxem.Gaussian(), jaxem.Uniform()]), _generate_outliers, _WITH_BOUNDARY
    ),
    "student_t": Case(jaxem.StudentT(), _generate_student_t, _WITH_BOUNDARY),
    "gaussian_noise": Case(jaxem.Gaussian(), _generate_noisy_gaussian, _WITH_BOUNDARY),
    "gaussian_missing": Case(jaxem.Gaussian(), _generate_incomplete_gaussian, ("interior",)),
    "censored_regression": Case(jaxem.Regression(), _generate_censored_responses, ("interior",)),
    "mixture_proportions": Case(jaxem.MixtureProportions(), _generate_likelihoods),
    "fixed_point": Case(
        jaxem.FixedPoint(_update_poisson_mixture, _compute_poisson_objective, [0, 0.5, 2]),
        _generate_two_poisson_mixture,
        _WITH_OVERSPECIFIED,
    ),
    # On the boundary theta is infinite, and the gap is the distance to the supremum.
    "exponential_family": Case(
        jaxem.ExponentialFamily(jax.nn.softplus, 0.0, psi=_compute_toss_psi),
        _generate_tosses,
        _WITH_BOUNDARY,
    ),
    "grouped_multinomial": Case(_LINKAGE_MODEL, _generate_linkage_counts, _WITH_BOUNDARY),
    "coin": Case(jaxem.Coin(), _generate_tosses, _WITH_BOUNDARY),
}
