"""The multivariate normal distribution, with missing values and known measurement errors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.domains import Domain
from jaxem.core.loop import MAX_ROUNDING_ERROR
from jaxem.core.params import Params as BaseParams
from jaxem.core.params import make_params_type
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import Imputed
from jaxem.families.cells import Cells, condition_draw
from jaxem.families.condensing import condense_to_moments
from jaxem.families.conditioning import Conditional, condition_on_observed
from jaxem.families.covariances import COVARIANCE_STRUCTURES, CovarianceStructure
from jaxem.families.diagnostics import diagnose_columns
from jaxem.families.family import Family
from jaxem.families.noise import check_noise, draw_noise, transpose_noise
from jaxem.families.numerics import LOG_2PI, bound_cancellation_error
from jaxem.families.spurious import get_min_variance_ratios


class Moments(NamedTuple):
    """Weighted sums over the rows, with x measured from `Gaussian.get_origin`."""

    weight: Array  # the sample size for the covariance
    mass: Array  # the sample size for the mean, which differs under a prior or in Student's t
    first: Array  # (d,): the sum of x
    second: Array  # (d, d), or its diagonal: the sum of x xᵀ


class IncompleteRows(NamedTuple):
    """The features of data whose true values are latent, because they are missing or noisy."""

    x: Array  # (d, rows), with 0 for a missing value
    observed: Array  # (d, rows), 1 where a value is observed and else 0
    noise: Array | None  # (d, rows) or (d, d, rows)


class Monomials(NamedTuple):
    """The features 1, x and x xᵀ, in which the log-density and the statistics are linear."""

    table: Array  # (features, rows)
    transpose: Array | None  # (rows, features)


#: The features of a Gaussian. A plain array holds the (d, rows) values.
GaussianFeatures = IncompleteRows | Monomials | Array


class Gaussian(Family):
    """x ~ N(mean, covariance), in d columns.

    The latent variables are the missing cells (Dempster, Laird and Rubin, 1977) and, with
    ``Data(noise=...)``, the true values (Bovy, Hogg and Roweis, 2011).

    Args:
        covariance: the structure of the covariance: "full", "tied" (one full matrix that all
            components share), "diag" or "spherical".

    Parameter fields:
        mean: (d,).
        covariance: (d, d) if it is "full" or "tied", (d,) if "diag", and a scalar if "spherical".
    """

    covariance: str = "full"

    accepts = ("noise",)
    separable_fields = ("covariance",)
    imputes_missing_values = True

    # `quick` changes these settings. Moments about 0 need no subtraction, but their relative
    # rounding error grows by the factor mean² / variance. With `Monomials` as well, an E step is
    # two matrix products, as in (3.16). The second product reads a stored transpose if there are
    # too few components to fill a SIMD vector.
    _is_centered = True
    _uses_monomials = False
    _stores_transpose = False

    def __post_init__(self) -> None:
        if self.covariance not in tuple(COVARIANCE_STRUCTURES):
            raise ValueError(
                f"covariance={self.covariance!r} is unknown. "
                "Use 'full', 'tied', 'diag' or 'spherical'."
            )

    @property
    def structure(self) -> CovarianceStructure:
        """The operations on the covariance structure that `covariance` names."""
        return COVARIANCE_STRUCTURES[self.covariance]

    @property
    def Params(self) -> type[Any]:
        return make_params_type(("mean", Domain()), ("covariance", self.structure.domain))

    def get_origin(self, params: BaseParams) -> Array:
        """Return the (d,) point about which an E step at `params` takes its moments."""
        return params.mean if self._is_centered else jnp.zeros_like(params.mean)

    def expand_covariance(self, params: BaseParams) -> Array:
        """Return the covariance as a (d, d) matrix, or as its (d,) diagonal."""
        return self.structure.expand(params.covariance, len(params.mean))

    def compute_normalizer(self, params: BaseParams) -> Array:
        """Return log det(2π · covariance)."""
        _, log_determinant = self.structure.invert(self.expand_covariance(params))
        return len(params.mean) * LOG_2PI + log_determinant

    # E step, M step and Q

    def features(self, data: Data) -> GaussianFeatures:
        if not data.complete or data.noise is not None:
            x, observed = Cells.from_data(replace(data, complete=False))
            assert observed is not None
            return IncompleteRows(x, observed, transpose_noise(data))
        x = data.values.T  # (d, rows)
        if not self._uses_monomials:
            return x
        table = self.structure.compute_monomials(x)
        return Monomials(table, table.T if self._stores_transpose else None)

    def infer(self, params: BaseParams, data: Data) -> tuple[Array, Conditional | None]:
        structure, features = self.structure, data.features(self.features)
        mean, covariance = params.mean[:, None], self.expand_covariance(params)
        if isinstance(features, IncompleteRows):
            x, observed, noise = features
            residual = (x - mean) * observed  # (d, rows)
            conditional = condition_on_observed(covariance, residual, observed > 0, noise)
            return -(conditional.distance + conditional.normalizer) / 2, conditional

        constant = self.compute_normalizer(params)
        if isinstance(features, Monomials):
            precision, _ = structure.invert(covariance)
            linear = structure.multiply(precision, mean)  # (d, 1)
            constant += (linear * mean).sum()
            quadratic = -structure.pack_quadratic_form(precision) / 2
            natural_params = jnp.concatenate([-constant[None] / 2, linear[:, 0], quadratic])
            return natural_params @ features.table, None
        whitener = structure.compute_whitener(covariance)
        whitened = structure.multiply(whitener, features - self.get_origin(params)[:, None])
        if not self._is_centered:
            whitened -= structure.multiply(whitener, mean)
        return -(constant + (whitened**2).sum(0)) / 2, None

    def statistics(
        self,
        params: BaseParams,
        data: Data,
        weights: Array,
        latent: Conditional | None,
        precisions: Array | float = 1.0,
    ) -> Moments:
        """Return the moments. Row i has the covariance divided by `precisions[i]`, if given."""
        structure, features = self.structure, data.features(self.features)
        d, origin, scaled_weights = len(params.mean), self.get_origin(params), weights * precisions
        if latent is not None:
            x = (params.mean - origin)[:, None] + latent.shift  # (d, rows)
            posterior_covariance = structure.symmetrize(latent.covariance @ weights)
            second = structure.compute_scatter(x, scaled_weights) + posterior_covariance
            return Moments(weights.sum(), scaled_weights.sum(), x @ scaled_weights, second)
        if isinstance(features, Monomials):
            if features.transpose is not None and data.has_cached_features:
                sums = scaled_weights @ features.transpose  # (features,)
            else:
                sums = features.table @ scaled_weights
            weight = weights.sum() if jnp.ndim(precisions) else sums[0]
            second = structure.unpack_entries(sums[d + 1 :], d)
            return Moments(weight, sums[0], sums[1 : d + 1], second)
        assert not isinstance(features, IncompleteRows)  # for which `infer` returns a `Conditional`
        x = features - origin[:, None]
        second = structure.compute_scatter(x, scaled_weights)
        return Moments(weights.sum(), scaled_weights.sum(), x @ scaled_weights, second)

    def m_step(self, stats: Moments, previous: BaseParams) -> BaseParams:
        structure = self.structure
        shift = stats.first / stats.mass  # (d,)
        scatter = stats.second / stats.mass - structure.compute_outer_product(shift, shift)
        if self._is_centered:
            scatter += structure.from_diagonal(bound_cancellation_error(shift**2))
        covariance = structure.constrain(scatter * (stats.mass / stats.weight))
        return self.Params(self.get_origin(previous) + shift, covariance)

    def q(self, params: BaseParams, stats: Moments, previous: BaseParams) -> Array:
        structure = self.structure
        shift = params.mean - self.get_origin(previous)  # (d,)
        cross = structure.compute_outer_product(shift, stats.mass * shift / 2 - stats.first)
        precision, _ = structure.invert(self.expand_covariance(params))
        scatter = stats.second + cross + cross.T  # about `params.mean`
        if self._is_centered:
            scatter += structure.from_diagonal(bound_cancellation_error(stats.mass * shift**2) / 16)
        distance = (precision * scatter).sum()
        return -(stats.weight * self.compute_normalizer(params) + distance) / 2

    # Starts

    def start(self, data: Data, groups: Array) -> BaseParams:
        """Return each group's mean, and the pooled within-group covariance."""
        structure, cells = self.structure, Cells.from_data(data)
        marginal = Units.standard(data, self.symmetries)
        means, residuals = cells.center_by_group(groups, marginal.shift)  # (groups, d), (d, rows)
        scatter = structure.compute_scatter(residuals, data.weights)
        if cells.observed is not None and structure.is_correlated:
            # With missing values, zero correlation can be a saddle point that EM never leaves.
            deviations = jnp.sqrt(structure.get_diagonal(scatter))
            perturbation = jnp.where((cells.observed == 0).any(), 0.1, 0.0)
            scatter += perturbation * structure.compute_outer_product(deviations, deviations)
        pooled = structure.constrain(scatter)
        # Groups that separate tied values exactly have variance 0, although a maximum may exist.
        error = self.rounding(self.Params(abs(means).max(0), pooled), Units())
        fallback = structure.constrain(structure.from_diagonal(jnp.asarray(marginal.scale) ** 2))
        covariance = jnp.where(error < MAX_ROUNDING_ERROR, pooled, fallback)
        return self.Params(means, jnp.broadcast_to(covariance, (len(means), *covariance.shape)))

    def find_spurious_components(self, components: BaseParams, counts: Array) -> Array:
        """Mark a component whose variance in some direction is too small for its row count."""
        covariances, d = jax.vmap(self.expand_covariance)(components), components.mean.shape[-1]
        pooled = jnp.tensordot(counts / counts.sum(), covariances, 1)
        ratios = get_min_variance_ratios(counts, d, d if self.structure.is_correlated else 1)
        excess = covariances - jnp.tensordot(ratios, pooled, 0)
        return ~jnp.isfinite(jax.vmap(self.structure.invert)(excess)[1]) & (ratios > 0)

    def measure_misfit(self, params: BaseParams, data: Data) -> Array:
        """Test the skewness of Móri, Rohatgi and Székely (1994) and Mardia's kurtosis (1970)."""
        if data.noise is not None:
            return jnp.asarray(jnp.nan)
        whitener = self.structure.compute_whitener(self.expand_covariance(params))
        z = self.structure.multiply(whitener, data.values.T - params.mean[:, None])  # (d, rows)
        d, radius = len(z), (z**2).sum(0)  # squared
        skewness = z @ (data.weights * (radius - (d + 2)))  # (d,)
        kurtosis = data.weights @ (radius**2 - 2 * (d + 2) * radius + d * (d + 2))
        chi_square = (skewness @ skewness / 2 + kurtosis**2 / (8 * d)) / (d + 2)
        return chi_square / data.weights.sum() / (d + 1)

    # Priors

    @property
    def conjugates(self) -> Mapping[str, str]:
        return {"mean": "", "covariance": "InverseWishart" if self.structure.is_correlated else ""}

    def imagine(self, prior: PseudoObservations, previous: BaseParams) -> Moments:
        """The prior of the mean is N(center, covariance / rows). Its normalizer adds one row."""
        mass, rows = prior.rows.mean.mean(), prior.rows.covariance.mean()
        shift = prior.center.mean - self.get_origin(previous)
        second = mass * self.structure.compute_outer_product(shift, shift)
        second += rows * self.expand_covariance(prior.center)
        return Moments(rows + (mass > 0).astype(rows.dtype), mass, mass * shift, second)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """Return one pseudo-observation whose covariance has 1 / k of the volume of the data."""
        marginal, d = Units.standard(data, self.symmetries), data.values.shape[1]
        matrix = self.structure.from_diagonal(jnp.asarray(marginal.scale) ** 2 / k ** (2 / d))
        center = self.Params(marginal.shift, self.structure.constrain(matrix))
        return PseudoObservations.from_center(center, mean=0.01)

    # Using a fit

    def impute(self, params: BaseParams, data: Data) -> Imputed:
        _, conditional = self.infer(params, data)
        if conditional is None:
            return Imputed(data.values, jnp.zeros_like(data.values))
        variances = jax.vmap(self.structure.get_diagonal, -1)(conditional.covariance)  # (rows, d)
        is_exact = ~jnp.isnan(data.values) & (data.noise is None)
        values = jnp.where(is_exact, data.values, params.mean[None] + conditional.shift.T)
        return Imputed(values, jnp.where(is_exact, 0, jnp.maximum(variances, 0)))

    posterior = impute

    def sample(self, key: Array, params: BaseParams, n: int, noise: Array | None = None) -> Array:
        structure, covariance = self.structure, self.expand_covariance(params)
        z = jax.random.normal(key, (len(params.mean), n))
        # With the whitener W, covariance @ Wᵀ is the Cholesky factor of the covariance.
        z = structure.multiply(structure.compute_whitener(covariance).T, z)
        x = params.mean[None] + structure.multiply(covariance, z).T  # (n, d)
        return x if noise is None else x + draw_noise(jax.random.fold_in(key, 1), noise, x.shape)

    def draw_missing(self, key: Array, params: BaseParams, data: Data) -> Array:
        draw = hooks.simulate_values(self, key, params, data)
        return condition_draw(lambda rows: self.impute(params, rows).values, draw, data)

    # Fields

    @property
    def shared_fields(self) -> tuple[str, ...]:
        return ("covariance",) if self.structure.is_shared else ()

    @property
    def column_axes(self) -> Mapping[str, tuple[str, ...]]:
        return {"mean": ("values",), "covariance": ("values",) * self.structure.axis_count}

    # Precision and speed

    @property
    def symmetries(self) -> frozenset[str]:
        if self.structure.has_common_scale:
            return frozenset({"shift", "scale"})
        return frozenset({"shift", "scale", "columns"})

    def convert(self, params: BaseParams, units: Units) -> BaseParams:
        scale = jnp.broadcast_to(units.scale, params.mean.shape)
        squared_scale = self.structure.constrain(self.structure.compute_outer_product(scale, scale))
        return self.Params((params.mean - units.shift) / scale, params.covariance / squared_scale)

    def rounding(self, params: BaseParams, units: Units) -> Array:
        structure, mean, covariance = self.structure, params.mean, self.expand_covariance(params)
        second_moments = structure.get_diagonal(covariance) + (mean - self.get_origin(params)) ** 2
        moment_errors = float(jnp.finfo(mean.dtype).eps) * second_moments
        precisions = structure.get_diagonal(structure.invert(covariance)[0])
        relative_errors = (moment_errors + units.get_rounding_variance(mean)) * precisions
        return jnp.where(precisions > 0, relative_errors, jnp.inf).sum()

    def quick(self, n_columns: int, k: int = 1) -> Self | None:
        # The d² / 2 monomials of a full matrix are faster only if enough components share them.
        uses_monomials = n_columns <= min(6 + k**2, 64) or not self.structure.is_correlated
        return self.replace(
            _is_centered=False, _uses_monomials=uses_monomials, _stores_transpose=2 <= k <= 4
        )

    def condense(self, data: Data) -> Data | None:
        return condense_to_moments(data)

    # Validation

    def check_arrays(self, data: Data) -> Iterable[ValidationRule]:
        return check_noise(data)

    def diagnose(self, data: Data) -> ValidationIssue | None:
        structure = self.structure
        return diagnose_columns(data.values, structure.is_correlated, structure.has_common_scale)
