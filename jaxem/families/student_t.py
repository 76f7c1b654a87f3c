"""The multivariate Student's t distribution."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxem.core.data import Data
from jaxem.core.domains import CappedDomain, Domain, PositiveDomain
from jaxem.core.params import Params as BaseParams
from jaxem.core.params import make_params_type
from jaxem.core.prior import PseudoObservations
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import Imputed
from jaxem.families.cells import Cells
from jaxem.families.conditioning import Conditional
from jaxem.families.family import Family
from jaxem.families.gamma_functions import (
    GammaSums,
    compute_gamma_q,
    log_minus_digamma,
    solve_shape_equation,
)
from jaxem.families.gaussian import Gaussian, GaussianFeatures, Moments

MAX_DF = 200.0  # above this, a t is indistinguishable from a Gaussian and EM converges slowly
_DEFAULT_INITIAL_DF = 6.0


class StudentTLatent(NamedTuple):
    """The posterior of the missing cells at u = 1, and the expectations for the precision u."""

    conditional: Conditional | None
    u: Array  # (rows,): E[u | x]
    log_u: Array  # (rows,): E[log u | x]


class StudentTStatistics(NamedTuple):
    """The expected sufficient statistics of x given u, and of u."""

    weight: Array
    moments: Moments  # with each row's weight multiplied by u
    scales: GammaSums  # of u


class Scales(NamedTuple):
    """The posterior of a `StudentT`.

    Attributes:
        precision: (rows,) values of E[u | x], which is small for an outlier.
        values: (rows, d) posterior means of the cells.
        variances: (rows, d) posterior variances of the cells, which are 0 for observed ones.
    """

    precision: Array
    values: Array
    variances: Array


class StudentT(Family):
    """x | u ~ N(location, scale_matrix / u), with a latent u ~ Gamma(df / 2, df / 2).

    Missing cells are also latent. The algorithm is the EM of Liu and Rubin (1995).

    Args:
        df: the degrees of freedom. By default they are estimated, up to 200.
        covariance: the structure of `scale_matrix`, as for `Gaussian`.

    Parameter fields:
        location: (d,).
        scale_matrix: (d, d), (d,) or a scalar, depending on `covariance`.
        df: a scalar.
    """

    separable_fields = ("scale_matrix", "df")
    imputes_missing_values = True

    def __init__(self, df: float | None = None, covariance: str = "full") -> None:
        if df is not None and not (isinstance(df, Real) and 0 < float(df) < math.inf):
            raise ValueError(f"df must be positive and finite, or None to estimate it, not {df!r}.")
        self.df: float | None = None if df is None else float(df)
        self.normal: Gaussian = Gaussian(covariance)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(df={self.df}, covariance={self.normal.covariance!r})"

    def get_arguments(self) -> dict[str, float | str | None]:
        return {"df": self.df, "covariance": self.normal.covariance}

    @property
    def Params(self) -> type[Any]:
        return make_params_type(
            ("location", Domain()),
            ("scale_matrix", self.normal.structure.domain),
            ("df", CappedDomain(MAX_DF) if self.df is None else PositiveDomain()),
        )

    @property
    def _initial_df(self) -> float:
        return _DEFAULT_INITIAL_DF if self.df is None else self.df

    def _to_normal(self, params: BaseParams) -> BaseParams:
        """Return the parameters of the Gaussian distribution of x at u = 1."""
        return self.normal.Params(params.location, params.scale_matrix)

    # E step, M step and Q

    def features(self, data: Data) -> GaussianFeatures:
        return self.normal.features(data)

    def infer(self, params: BaseParams, data: Data) -> tuple[Array, StudentTLatent]:
        normal_log_density, conditional = self.normal.infer(self._to_normal(params), data)
        if conditional is None:
            normalizer = self.normal.compute_normalizer(self._to_normal(params))
            distance = jnp.maximum(-2 * normal_log_density - normalizer, 0)  # (rows,)
        else:
            normalizer, distance = conditional.normalizer, conditional.distance
        d, half_df = len(params.location), params.df / 2

        # u | x ~ Gamma(shape, (df + distance) / 2). The shape depends only on the number of
        # observed cells, so its functions are computed once for each number from 0 to d.
        shapes = half_df + jnp.arange(d + 1, dtype=distance.dtype) / 2
        constants = gammaln(shapes) - gammaln(half_df) - (shapes - half_df) * jnp.log(half_df)
        observed = Cells.from_data(data).observed
        observed_count = d if observed is None else observed.sum(0).astype(int)
        shape, log_rate_ratio = shapes[observed_count], jnp.log1p(distance / params.df)
        log_density = constants[observed_count] - normalizer / 2 - shape * log_rate_ratio

        u = shape / (half_df + distance / 2)
        log_u_at_location = jnp.log(shapes / half_df) - log_minus_digamma(shapes)
        log_u = log_u_at_location[observed_count] - log_rate_ratio
        return log_density, StudentTLatent(conditional, u, log_u)

    def statistics(
        self, params: BaseParams, data: Data, weights: Array, latent: StudentTLatent
    ) -> StudentTStatistics:
        conditional, u, log_u = latent
        moments = self.normal.statistics(self._to_normal(params), data, weights, conditional, u)
        scales = GammaSums(moments.weight, moments.mass, (weights * log_u).sum())
        return StudentTStatistics(moments.weight, moments, scales)

    def m_step(self, stats: StudentTStatistics, previous: BaseParams) -> BaseParams:
        normal, df = self.normal.m_step(stats.moments, self._to_normal(previous)), previous.df
        if self.df is None:
            count, total, log_total = stats.scales
            df = jnp.minimum(2 * solve_shape_equation((total - log_total) / count - 1), MAX_DF)
        return self.Params(normal.mean, normal.covariance, df)

    def q(self, params: BaseParams, stats: StudentTStatistics, previous: BaseParams) -> Array:
        normal_q = self.normal.q(self._to_normal(params), stats.moments, self._to_normal(previous))
        normal_q += len(params.location) * stats.scales.log_total / 2
        return normal_q + compute_gamma_q(params.df / 2, params.df / 2, stats.scales)

    # Starts

    def start(self, data: Data, groups: Array) -> BaseParams:
        """Return the start of a Gaussian, scaled so that a t with df = 6 has its covariance."""
        normal = self.normal.start(data, groups)
        df = jnp.full(len(groups), self._initial_df)
        return self.Params(normal.mean, normal.covariance * 2 / 3, df)

    def find_spurious_components(self, components: BaseParams, counts: Array) -> Array:
        return self.normal.find_spurious_components(self._to_normal(components), counts)

    # Priors

    @property
    def conjugates(self) -> Mapping[str, str]:
        return {"location": "", "scale_matrix": self.normal.conjugates["covariance"], "df": ""}

    def imagine(self, prior: PseudoObservations, previous: BaseParams) -> StudentTStatistics:
        center, rows = prior.center, prior.rows
        normal_prior = PseudoObservations(self._to_normal(center), self._to_normal(rows))
        moments = self.normal.imagine(normal_prior, self._to_normal(previous))
        scales = GammaSums(rows.df, rows.df, -rows.df * log_minus_digamma(center.df / 2))
        return StudentTStatistics(moments.weight, moments, scales)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        normal = self.normal.weak_prior(data, k).center
        center = self.Params(normal.mean, normal.covariance, jnp.full((), self._initial_df))
        return PseudoObservations.from_center(center, location=0.01)

    # Using a fit

    def impute(self, params: BaseParams, data: Data) -> Imputed:
        _, latent = self.infer(params, data)
        values, variances = self.normal.impute(self._to_normal(params), data)
        df = _compute_conditional_df(params, data)
        mean_inverse_u = jnp.where(df > 2, df / (df - 2) / latent.u, jnp.inf)  # (rows,)
        return Imputed.from_missing(data, values, variances * mean_inverse_u[:, None])

    def posterior(self, params: BaseParams, data: Data) -> Scales:
        _, latent = self.infer(params, data)
        return Scales(latent.u, *self.impute(params, data))

    def sample(self, key: Array, params: BaseParams, n: int) -> Array:
        normal_key, scale_key = jax.random.split(key)
        location = params.location[None]
        residuals = self.normal.sample(normal_key, self._to_normal(params), n) - location
        u = jax.random.gamma(scale_key, params.df / 2, (n, 1)) / (params.df / 2)
        return location + residuals / jnp.sqrt(u)

    def draw_missing(self, key: Array, params: BaseParams, data: Data) -> Array:
        normal_key, scale_key = jax.random.split(key)
        _, latent = self.infer(params, data)
        shape = _compute_conditional_df(params, data) / 2
        u = latent.u * (jax.random.gamma(scale_key, shape) / shape)  # (rows,) draws of u | x
        mean, _ = self.normal.impute(self._to_normal(params), data)
        draw = self.normal.draw_missing(normal_key, self._to_normal(params), data)
        return mean + (draw - mean) / jnp.sqrt(u)[:, None]

    # Fields

    @property
    def constants(self) -> Mapping[str, bool]:
        return {} if self.df is None else {"df": True}

    @property
    def known(self) -> Mapping[str, float]:
        return {} if self.df is None else {"df": self.df}

    @property
    def shared_fields(self) -> tuple[str, ...]:
        return ("scale_matrix",) if self.normal.shared_fields else ()

    @property
    def column_axes(self) -> Mapping[str, tuple[str, ...]]:
        axes = self.normal.column_axes
        return {"location": axes["mean"], "scale_matrix": axes["covariance"]}

    # Precision and speed

    @property
    def symmetries(self) -> frozenset[str]:
        return self.normal.symmetries

    def convert(self, params: BaseParams, units: Units) -> BaseParams:
        normal = self.normal.convert(self._to_normal(params), units)
        return self.Params(normal.mean, normal.covariance, params.df)

    def rounding(self, params: BaseParams, units: Units) -> Array:
        eps = float(jnp.finfo(params.df.dtype).eps)
        log_gamma_error = eps * params.df * abs(jnp.log(params.df))
        return self.normal.rounding(self._to_normal(params), units) + log_gamma_error

    def quick(self, n_columns: int, k: int = 1) -> Self | None:
        return self.replace(normal=self.normal.quick(n_columns, k))

    # Validation

    def diagnose(self, data: Data) -> ValidationIssue | None:
        return self.normal.diagnose(data)


def _compute_conditional_df(params: BaseParams, data: Data) -> Array:
    """Return the (rows,) degrees of freedom of the missing cells, given the observed cells."""
    return params.df + (~jnp.isnan(data.values)).sum(1).astype(data.values.dtype)
