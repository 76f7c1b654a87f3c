"""The negative binomial distribution."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import CappedDomain, Positive
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule
from jaxem.families.counts import RateFamily, sum_finite_terms
from jaxem.families.gamma_functions import (
    log_gamma_remainder,
    log_minus_digamma,
    solve_shape_equation,
)
from jaxem.families.numerics import safe_divide, smooth_assignments

MAX_SIZE = 1e12  # for counts without overdispersion, the maximum is at infinity


class MultiplierExpectations(NamedTuple):
    """Posterior expectations of functions of the multiplier u. Each is (d, rows)."""

    u: Array
    log_u: Array
    half_deviance: Array  # u - 1 - log u


class NegativeBinomialStatistics(NamedTuple):
    """Weighted sums over the observed cells."""

    weight: Array
    cells: Array  # (d,): the sum of 1
    events: Array  # (d,): the sum of x
    exposure: Array  # (d,): the sum of u · exposure
    half_deviance: Array  # (d,): the sum of u - 1 - log u
    constant: Array  # the terms of Q that depend on no parameter


class Multipliers(NamedTuple):
    """The posterior of a `NegativeBinomial`.

    Attributes:
        multipliers: (rows, d) values of E[u | x].
    """

    multipliers: Array


class NegativeBinomial(RateFamily):
    """x[j] ~ Poisson(u · rate[j] · exposure), with a latent u ~ Gamma(size[j], size[j]).

    This is the Poisson-Gamma mixture of Greenwood and Yule (1920), independently in each of d
    columns. With μ = rate · exposure, the mean is μ and the variance is μ + μ² / size.

    Parameter fields:
        rate: (d,) expected counts for one unit of exposure.
        size: (d,) reciprocals of the overdispersion, at most 1e12.
    """

    class Params(BaseParams):
        rate: Positive
        size: Annotated[Any, CappedDomain(MAX_SIZE)]

    conjugates: ClassVar[dict[str, str]] = {"rate": "Gamma", "size": ""}
    separable_fields = ("rate", "size")

    # E step, M step and Q. The formulas avoid cancellation in the Poisson limit of a large `size`.

    def infer(self, params: Params, data: Data) -> tuple[Array, MultiplierExpectations]:
        (x, _), exposure, constant = data.features(self.features)  # (d, rows), (d, rows), (rows,)
        size, rate = params.size[:, None], params.rate[:, None]
        shape, mean = size + x, rate * exposure  # u | x ~ Gamma(shape, size + mean)
        excess = (x - mean) / (size + mean)  # E[u | x] - 1
        log_mean_u = jnp.where(excess > -0.5, jnp.log1p(excess), jnp.log(shape / (size + mean)))
        remainders = log_gamma_remainder(shape) - log_gamma_remainder(size)
        terms = remainders + shape * log_mean_u + x * (jnp.log(rate) - 1)
        jensen_gap = log_minus_digamma(shape)  # log E[u | x] - E[log u | x]
        latent = MultiplierExpectations(
            u=1 + excess,
            log_u=log_mean_u - jensen_gap,
            half_deviance=excess - log_mean_u + jensen_gap,
        )
        return terms.sum(0) + constant, latent

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: MultiplierExpectations
    ) -> NegativeBinomialStatistics:
        cells, exposure, constant = data.features(self.features)
        constant += cells.mask_missing((cells.x - 1) * latent.log_u).sum(0)
        return NegativeBinomialStatistics(
            weight=weights.sum(),
            cells=cells.sum_observed_weights(weights),
            events=cells.x @ weights,
            exposure=(latent.u * exposure) @ weights,
            half_deviance=cells.mask_missing(latent.half_deviance) @ weights,
            constant=sum_finite_terms(constant, weights),
        )

    def m_step(self, stats: NegativeBinomialStatistics, previous: Params) -> Params:
        target = safe_divide(stats.half_deviance, stats.cells, log_minus_digamma(previous.size))
        size = jnp.minimum(solve_shape_equation(target), MAX_SIZE)
        return self.Params(safe_divide(stats.events, stats.exposure, previous.rate), size)

    def q(self, params: Params, stats: NegativeBinomialStatistics, previous: Params) -> Array:
        rate, size = params.rate, params.size  # (d,) each
        poisson_terms = stats.events * jnp.log(rate) - stats.exposure * rate
        gamma_terms = -stats.cells * log_gamma_remainder(size) - size * stats.half_deviance
        return (poisson_terms + gamma_terms).sum() + stats.constant

    # Starts and priors

    def start(self, data: Data, groups: Array) -> Params:
        """Return the method-of-moments estimates of each group."""
        (x, _), exposure, _ = self.features(data)
        groups = smooth_assignments(groups)
        rate = (groups @ x.T + 0.5) / (groups @ exposure.T)  # (groups, d)
        mean = rate[..., None] * exposure[None]  # (groups, d, rows)
        terms = jnp.stack([(x[None] - mean) ** 2 - x[None], mean**2])
        excess_variance, squared_mean = jnp.einsum("ekdn,kn->ekd", terms, groups)
        dispersion = jnp.clip(excess_variance / squared_mean, 0.01 / (1 + mean.mean(-1)), 100)
        return self.Params(rate, 1 / dispersion)

    def imagine(self, prior: PseudoObservations, previous: Params) -> NegativeBinomialStatistics:
        center, rows, zero = prior.center, prior.rows, jnp.zeros(())
        return NegativeBinomialStatistics(
            weight=zero,
            cells=rows.size,
            events=rows.rate * center.rate,
            exposure=rows.rate,
            half_deviance=rows.size * log_minus_digamma(center.size),
            constant=zero,
        )

    # Using a fit

    def posterior(self, params: Params, data: Data) -> Multipliers:
        _, latent = self.infer(params, data)
        return Multipliers(latent.u.T)

    def sample(self, key: Array, params: Params, n: int, exposure: ArrayLike = 1) -> Array:
        multiplier_key, count_key = jax.random.split(key)
        u = jax.random.gamma(multiplier_key, params.size, (n, len(params.size))) / params.size[None]
        means = u * params.rate[None] * jnp.atleast_2d(exposure).astype(float)
        return jax.random.poisson(count_key, means).astype(float)

    # Precision and validation

    def get_term_magnitude(self, data: Data) -> Array:
        # `log_gamma_remainder` has terms of size 8 in every cell.
        return super().get_term_magnitude(data) + 8 * data.values.shape[1] * data.weights.sum()

    def check_estimable(self, data: Data) -> Iterable[ValidationRule]:
        is_positive = (data.values > 0) & (data.weights > 0)[..., None]
        yield ~is_positive.any(-2), "every count is 0, so size is not identified. Drop the column"
