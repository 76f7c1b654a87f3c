"""The binomial distribution."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import Probability
from jaxem.core.logarithms import log_dot, xlogy
from jaxem.core.node import parse_positive_integer
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import NumpyOrJaxArray, ValidationRule
from jaxem.families.cells import Cells
from jaxem.families.counts import (
    CountFamily,
    estimate_log_factorial_sum,
    impute_means,
    is_count,
    log_factorial,
    sum_finite_terms,
)
from jaxem.families.numerics import safe_divide


class BinomialFeatures(NamedTuple):
    """The counts, with 0 for a missing cell, and their binomial coefficients."""

    successes: Array  # (d, rows)
    failures: Array  # (d, rows)
    constant: Array  # (rows,) sums of the logarithms of the binomial coefficients


class BinomialStatistics(NamedTuple):
    """Weighted sums over the observed cells."""

    weight: Array
    successes: Array  # (d,)
    failures: Array  # (d,)
    constant: Array  # the terms of Q that depend on no parameter


class Binomial(CountFamily):
    """x[j] ~ Binomial(trials, p[j]), independently in each of d columns.

    Hasselblad (1969) derives the iteration for a mixture.

    Args:
        trials: the number of trials of every cell, unless ``Data(trials=...)`` gives one for each
            row or cell. The default of 1 is the Bernoulli distribution.

    Parameter fields:
        p: (d,) probabilities of success.
    """

    class Params(BaseParams):
        p: Probability

    conjugates: ClassVar[dict[str, str]] = {"p": "Beta"}
    accepts = ("trials",)

    def __init__(self, trials: int = 1) -> None:
        self.trials: int = parse_positive_integer("trials", trials)

    def _get_trials(self, data: Data) -> NumpyOrJaxArray | int:
        return self.trials if data.trials is None else data.trials

    # E step, M step and Q

    def features(self, data: Data) -> BinomialFeatures:
        cells = Cells.from_data(data)
        successes, failures = cells.x, cells.mask_missing((self._get_trials(data) - data.values).T)
        if data.trials is None and self.trials == 1:
            log_coefficients = jnp.where(successes * failures == 0, 0, -jnp.inf)
        else:
            log_coefficients = -log_factorial(successes) - log_factorial(failures)
            log_coefficients += log_factorial(successes + failures)
        return BinomialFeatures(successes, failures, log_coefficients.sum(0))

    def infer(self, params: Params, data: Data) -> tuple[Array, None]:
        successes, failures, constant = data.features(self.features)
        return log_dot(params.p, successes) + log_dot(1 - params.p, failures) + constant, None

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: None
    ) -> BinomialStatistics:
        successes, failures, constant = data.features(self.features)
        return BinomialStatistics(
            weight=weights.sum(),
            successes=successes @ weights,
            failures=failures @ weights,
            constant=sum_finite_terms(constant, weights),
        )

    def m_step(self, stats: BinomialStatistics, previous: Params) -> Params:
        trials = stats.successes + stats.failures  # (d,)
        return self.Params(safe_divide(stats.successes, trials, previous.p))

    def q(self, params: Params, stats: BinomialStatistics, previous: Params) -> Array:
        terms = xlogy(stats.successes, params.p) + xlogy(stats.failures, 1 - params.p)  # (d,)
        return terms.sum() + stats.constant

    # Starts, priors and sampling

    def make_default_params(self, data: Data) -> Params:
        return self.Params(jnp.full(data.values.shape[1], 0.5))

    def get_clustering_points(self, data: Data) -> Array:
        return impute_means((data.values / self._get_trials(data)).T, data.weights)

    def imagine(self, prior: PseudoObservations, previous: Params) -> BinomialStatistics:
        trials, p, zero = prior.rows.p, prior.center.p, jnp.zeros(())
        return BinomialStatistics(zero, trials * p, trials * (1 - p), zero)

    def sample(self, key: Array, params: Params, n: int, trials: ArrayLike | None = None) -> Array:
        trials = self.trials if trials is None else trials
        return jax.random.binomial(key, trials, params.p, (n, len(params.p)))

    # Precision and validation

    def get_term_magnitude(self, data: Data) -> Array:
        successes, failures, _ = self.features(data)
        return estimate_log_factorial_sum(successes + failures, data.weights)

    def check_arrays(self, data: Data) -> Iterable[ValidationRule]:
        if data.trials is not None:
            is_observed = data.values == data.values
            yield is_observed & ~is_count(data.trials), "trials must be non-negative integers"

    def check(self, data: Data) -> Iterable[ValidationRule]:
        yield from super().check(data)
        message = "a count exceeds its trials. Pass Binomial(trials) or Data(trials=...)"
        yield data.values > self._get_trials(data), message
