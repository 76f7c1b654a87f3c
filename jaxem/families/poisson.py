"""The Poisson distribution."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.data import Data
from jaxem.core.domains import NonNegative
from jaxem.core.linalg import dot
from jaxem.core.logarithms import log_dot, xlogy
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.families.counts import RateFamily, sum_finite_terms
from jaxem.families.numerics import safe_divide


class PoissonStatistics(NamedTuple):
    """Weighted sums over the observed cells."""

    weight: Array
    events: Array  # (d,)
    exposure: Array  # (d,)
    constant: Array  # the terms of Q that depend on no parameter


class Poisson(RateFamily):
    """x[j] ~ Poisson(rate[j] · exposure), independently in each of d columns.

    The exposure is 1 unless ``Data(exposure=...)`` is given. Hasselblad (1969) derives the
    iteration for a mixture.

    Parameter fields:
        rate: (d,) expected counts for one unit of exposure.
    """

    class Params(BaseParams):
        rate: NonNegative

    conjugates: ClassVar[dict[str, str]] = {"rate": "Gamma"}

    # E step, M step and Q

    def infer(self, params: Params, data: Data) -> tuple[Array, None]:
        cells, exposure, constant = data.features(self.features)  # (d, rows), (d, rows), (rows,)
        return log_dot(params.rate, cells.x) - dot(params.rate, exposure) + constant, None

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: None
    ) -> PoissonStatistics:
        cells, exposure, constant = data.features(self.features)
        return PoissonStatistics(
            weight=weights.sum(),
            events=cells.x @ weights,
            exposure=exposure @ weights,
            constant=sum_finite_terms(constant, weights),
        )

    def m_step(self, stats: PoissonStatistics, previous: Params) -> Params:
        return self.Params(safe_divide(stats.events, stats.exposure, previous.rate))

    def q(self, params: Params, stats: PoissonStatistics, previous: Params) -> Array:
        terms = xlogy(stats.events, params.rate) - stats.exposure * params.rate  # (d,)
        return terms.sum() + stats.constant

    # Starts, priors and sampling

    def make_default_params(self, data: Data) -> Params:
        return self.Params(jnp.ones(data.values.shape[1]))

    def imagine(self, prior: PseudoObservations, previous: Params) -> PoissonStatistics:
        exposure, zero = prior.rows.rate, jnp.zeros(())
        return PoissonStatistics(zero, exposure * prior.center.rate, exposure, zero)

    def sample(self, key: Array, params: Params, n: int, exposure: ArrayLike = 1) -> Array:
        means = params.rate[None] * jnp.atleast_2d(exposure).astype(float)
        return jax.random.poisson(key, means, (n, len(params.rate))).astype(float)
