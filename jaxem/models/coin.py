"""Bernoulli trials with missing outcomes."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.domains import Probability
from jaxem.core.logarithms import xlogy
from jaxem.core.model import Model
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule


class Tosses(NamedTuple):
    """Expected numbers of heads and tails: (rows,) in a posterior, and totals as statistics."""

    heads: Array
    tails: Array


class Coin(Model):
    """Independent tosses, each of which is heads with probability `p`.

    The data are one column: 1 for heads, 0 for tails, and NaN for a missing toss. The E step
    replaces each missing toss by its expectation (Dempster, Laird and Rubin, 1977).
    """

    class Params(BaseParams):
        """The parameters of `Coin`.

        Attributes:
            p: the scalar probability of heads.
        """

        p: Probability

    conjugates: ClassVar[Mapping[str, str]] = {"p": "Beta"}

    def init(self, key: Array, data: Data) -> Params:
        return self.Params(p=jnp.full((), 0.5))

    def e_step(self, params: Params, data: Data) -> tuple[Tosses, Array]:
        heads, tails = self.posterior(params, data)  # (rows,) each
        stats = Tosses(data.weights @ heads, data.weights @ tails)
        return stats, data.weights @ self.log_density(params, data)

    def m_step(self, stats: Tosses, previous: Params) -> Params:
        return self.Params(p=stats.heads / (stats.heads + stats.tails))

    def q(self, params: Params, stats: Tosses, previous: Params) -> Array:
        return xlogy(stats.heads, params.p) + xlogy(stats.tails, 1 - params.p)

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        tosses = data.values[:, 0]
        return jnp.log(jnp.where(tosses == 1, params.p, jnp.where(tosses == 0, 1 - params.p, 1)))

    def posterior(self, params: Params, data: Data) -> Tosses:
        tosses = data.values[:, 0]
        heads = jnp.where(jnp.isnan(tosses), params.p, tosses)
        return Tosses(heads, 1 - heads)

    def predict(self, params: Params, data: Data) -> Array:
        return (self.posterior(params, data).heads > 0.5).astype(int)

    def sample(self, key: Array, params: Params, n: int) -> Array:
        return jax.random.bernoulli(key, params.p, (n, 1)).astype(float)

    def draw_missing(self, key: Array, params: Params, data: Data) -> Array:
        return hooks.simulate_values(self, key, params, data)

    # Priors and validation

    def imagine(self, prior: PseudoObservations, previous: Params) -> Tosses:
        return Tosses(prior.rows.p * prior.center.p, prior.rows.p * (1 - prior.center.p))

    def check(self, data: Data) -> Iterable[ValidationRule]:
        tosses = data.values
        if tosses.shape[-1] != 1:
            raise ValueError(f"data has {tosses.shape[-1]} columns, but Coin takes one column.")
        is_observed = tosses == tosses
        is_invalid = is_observed & (tosses != 0) & (tosses != 1)
        yield is_invalid, "a toss must be 1, 0, or NaN if it is missing"
