"""The Gamma distribution."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.domains import Positive
from jaxem.core.linalg import dot
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import standardize_points
from jaxem.families.counts import impute_means
from jaxem.families.diagnostics import diagnose_columns
from jaxem.families.family import Family
from jaxem.families.gamma_functions import (
    DEVIANCE_SERIES_RADIUS,
    GammaSums,
    compute_gamma_q,
    compute_half_deviance,
    log_gamma_remainder,
    log_minus_digamma,
    solve_shape_equation,
)
from jaxem.families.numerics import bound_cancellation_error, safe_divide
from jaxem.families.spurious import find_narrow_components


class GammaFeatures(NamedTuple):
    """The terms in which the log-density and the statistics are linear."""

    table: Array  # (3 d, rows): 1, x and log x, with 0 for a missing cell
    constant: Array  # (rows,): -inf for a row that has a value of 0 or less, and else 0


class GammaResiduals(NamedTuple):
    """The distance of values x from a mean: (d, rows) for each cell, or (d,) weighted sums."""

    relative: Array  # e = (x - mean) / mean
    half_deviance: Array  # e - log(1 + e)

    @classmethod
    def from_values(cls, x: Array, log_x: Array, mean: Array) -> "GammaResiduals":
        relative = (x - mean) * (1 / mean)
        return cls(relative, compute_half_deviance(relative, log_x - jnp.log(mean)))


class GammaStatistics(NamedTuple):
    """Weighted sums over the observed cells."""

    weight: Array
    sums: GammaSums  # (d,) each
    residuals: GammaResiduals | None  # about the E step's mean; None in the fast variant


class Gamma(Family):
    """x[j] ~ Gamma(shape[j], rate[j]), independently in each of d columns.

    The M step solves for the shape by the generalized Newton method of Minka (2002).

    The fast variant is linear in x and log x, whose terms cancel with an error of eps · shape. The
    stable variant uses residuals about the mean, which reduces the error to eps · √shape.

    Parameter fields:
        shape: (d,).
        rate: (d,). The mean is shape / rate.
    """

    class Params(BaseParams):
        shape: Positive
        rate: Positive

    symmetries = frozenset({"scale", "columns"})
    _is_centered = True

    # E step, M step and Q

    def features(self, data: Data) -> GammaFeatures:
        x = data.values.T  # (d, rows)
        is_positive = x > 0
        positive_x = jnp.where(is_positive, x, 1)
        terms = jnp.stack([jnp.ones_like(x), positive_x, jnp.log(positive_x)])
        table = jnp.where(is_positive[None], terms, 0).reshape(-1, x.shape[1])
        return GammaFeatures(table, jnp.where((x <= 0).any(0), -jnp.inf, 0))

    def infer(self, params: Params, data: Data) -> tuple[Array, GammaResiduals | None]:
        table, constant = data.features(self.features)
        shape, rate = params.shape, params.rate
        if not self._is_centered:
            normalizers = shape * jnp.log(rate) - gammaln(shape)
            natural_params = jnp.concatenate([normalizers, -rate, shape - 1])  # (3 d,)
            return dot(natural_params, table) + constant, None
        observed, _, log_x = jnp.split(table, 3)
        residuals = self._compute_residuals(data, shape / rate)
        deviance_terms = dot(shape, residuals.half_deviance) + log_x.sum(0)
        return constant - dot(log_gamma_remainder(shape), observed) - deviance_terms, residuals

    def _compute_residuals(self, data: Data, mean: Array) -> GammaResiduals:
        """Return the residuals about the (d,) `mean`, with 0 for a missing cell."""
        observed, x, log_x = jnp.split(data.features(self.features).table, 3)
        x = jnp.where(observed > 0, x, mean[:, None])
        return GammaResiduals.from_values(x, log_x, mean[:, None])

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: GammaResiduals | None
    ) -> GammaStatistics:
        residuals = jax.tree.map(lambda cells: cells @ weights, latent)
        return GammaStatistics(weights.sum(), self._compute_sums(data, weights), residuals)

    def _compute_sums(self, data: Data, weights: Array) -> GammaSums:
        sums = data.features(self.features).table @ weights
        return GammaSums(*sums.reshape(3, -1))

    def _compute_moments(self, stats: GammaStatistics, previous: Params) -> tuple[Array, Array]:
        """Return the (d,) weighted means, and the sums of the half deviances about them."""
        count, total, log_total = stats.sums  # (d,) each
        previous_mean = previous.shape / previous.rate
        mean = safe_divide(total, count, previous_mean)
        half_deviance = count * jnp.log(mean) - log_total
        if stats.residuals is None:
            return mean, half_deviance
        # The residuals are more precise than the raw sums, unless the mean has moved far.
        half_deviance += bound_cancellation_error(count * (1 + abs(jnp.log(mean))))
        shift = safe_divide(stats.residuals.relative, count, 0)
        explained = count * compute_half_deviance(shift, jnp.log(mean / previous_mean))
        centered = stats.residuals.half_deviance - explained + bound_cancellation_error(explained)
        is_near = abs(shift) < DEVIANCE_SERIES_RADIUS / 2
        return (
            jnp.where(is_near, previous_mean + previous_mean * shift, mean),
            jnp.where(is_near, centered, half_deviance),
        )

    def m_step(self, stats: GammaStatistics, previous: Params) -> Params:
        mean, half_deviance = self._compute_moments(stats, previous)
        target = safe_divide(half_deviance, stats.sums.weight, log_minus_digamma(previous.shape))
        shape = solve_shape_equation(target)
        return self.Params(shape, shape / mean)

    def q(self, params: Params, stats: GammaStatistics, previous: Params) -> Array:
        if not self._is_centered:
            return compute_gamma_q(params.shape, params.rate, stats.sums)
        count, _, log_total = stats.sums
        mean, half_deviance = self._compute_moments(stats, previous)
        shift = GammaResiduals.from_values(mean, jnp.log(mean), params.shape / params.rate)
        deviance_terms = params.shape * (half_deviance + count * shift.half_deviance) + log_total
        return -(count * log_gamma_remainder(params.shape) + deviance_terms).sum()

    def quick(self, n_columns: int, k: int = 1) -> Self:
        return self.replace(_is_centered=False)

    # Starts

    def start(self, data: Data, groups: Array) -> Params:
        """Return each group's mean, and the pooled within-group shape."""

        def summarize_group(weights: Array) -> tuple[Array, Array, Array]:
            count, total, _ = self._compute_sums(data, weights)
            mean = total / count
            return count, mean, self._compute_residuals(data, mean).half_deviance @ weights

        groups = groups + 1e-9 * groups.sum(0, keepdims=True)
        count, mean, half_deviance = jax.vmap(summarize_group)(groups)  # (groups, d) each
        min_target = (1e4 * float(jnp.finfo(mean.dtype).eps)) ** 2  # for a constant column
        target = jnp.maximum(half_deviance.sum(0) / count.sum(0), min_target)
        shape = jnp.broadcast_to(solve_shape_equation(target), count.shape)
        return self.Params(shape, shape / mean)

    def get_clustering_points(self, data: Data) -> Array:
        """Return the logarithms of the values, standardized if there are several columns."""
        x = data.values.T
        log_x = impute_means(jnp.log(jnp.where(x > 0, x, jnp.nan)), data.weights)
        return standardize_points(self, Data(log_x.T, data.weights)) if len(log_x) > 1 else log_x

    def find_spurious_components(self, components: Params, counts: Array) -> Array:
        relative_variances = 1 / components.shape  # (k, d) squared coefficients of variation
        return find_narrow_components(relative_variances, counts, 1, 1)

    def get_sort_key(self, params: Params) -> Array:
        """Return the mean of the first column."""
        return params.shape[0] / params.rate[0]

    # Priors and sampling

    def imagine(self, prior: PseudoObservations, previous: Params) -> GammaStatistics:
        shape, rate, rows = prior.center.shape, prior.center.rate, prior.rows.shape
        mean, half_deviance = shape / rate, log_minus_digamma(shape)
        sums = GammaSums(rows, rows * mean, rows * (jnp.log(mean) - half_deviance))
        if not self._is_centered:
            return GammaStatistics(jnp.zeros(()), sums, None)
        shift = GammaResiduals.from_values(mean, jnp.log(mean), previous.shape / previous.rate)
        half_deviance += shift.half_deviance
        residuals = GammaResiduals(rows * shift.relative, rows * half_deviance)
        return GammaStatistics(jnp.zeros(()), sums, residuals)

    def sample(self, key: Array, params: Params, n: int) -> Array:
        return jax.random.gamma(key, params.shape, (n, len(params.shape))) / params.rate[None]

    draw_missing = hooks.simulate_values

    # Fields and precision

    @property
    def column_axes(self) -> Mapping[str, tuple[str, ...]]:
        return dict.fromkeys(self.Params.domains, ("values",))

    def convert(self, params: Params, units: Units) -> Params:
        return self.Params(params.shape, params.rate * units.scale)

    def rounding(self, params: Params, units: Units) -> Array:
        shape, rate = params.shape, params.rate
        if self._is_centered:
            magnitude = (1 + abs(jnp.log(shape / rate))) * (1 + jnp.sqrt(shape))
        else:
            magnitude = (1 + abs(jnp.log(shape)) + abs(jnp.log(rate))) * shape
        eps = float(jnp.finfo(magnitude.dtype).eps)
        return (eps * magnitude + units.resolution**2 * shape).sum()

    # Validation

    def check(self, data: Data) -> Iterable[ValidationRule]:
        message = "a Gamma takes positive values. For rows that are all 0, mix it with PointMass(0)"
        yield data.values <= 0, message

    def diagnose(self, data: Data) -> ValidationIssue | None:
        return diagnose_columns(data.values, correlated=False, common_scale=False)
