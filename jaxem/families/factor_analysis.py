"""Factor analysis."""

from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks, linalg
from jaxem.core.data import Data
from jaxem.core.domains import Real, ResidualVarianceDomain
from jaxem.core.loops import run_short_loop
from jaxem.core.node import parse_positive_integer
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import Imputed
from jaxem.families.cells import Cells, condition_draw
from jaxem.families.condensing import condense_to_moments
from jaxem.families.diagnostics import diagnose_columns
from jaxem.families.family import Family
from jaxem.families.numerics import LOG_2PI, bound_cancellation_error
from jaxem.families.procrustes import solve_procrustes
from jaxem.families.spurious import find_narrow_components

_POWER_ITERATION_COUNT = 20


class FactorBasis(NamedTuple):
    """A basis u of the factors, in which the q most precise equations are unit vectors.

    The equations are the d columns, ``x - mean = loadings @ z + e``, and the q priors,
    ``0 = z + e``. In this basis a small uniqueness affects only the diagonal of the posterior
    precision. In the basis z it would add a rounding error of eps / uniqueness to every entry.
    """

    coefficients: Array  # (d + q, q): the loadings of u, and then the matrix that maps u to z
    pivots: Array  # (d + q, q): 1 where the equation is that unit vector, and 0 elsewhere
    log_determinant: Array  # log |det(du / dz)|


def _compute_pivoted_basis(loadings: Array, variances: Array) -> FactorBasis:
    """Run Gauss-Jordan elimination with complete pivoting, for (d + q,) variances of e."""
    factor_count = loadings.shape[1]
    equations = jnp.concatenate([loadings, jnp.eye(factor_count, dtype=loadings.dtype)])
    indices = jnp.arange(equations.size).reshape(equations.shape)

    def eliminate_pivot(_: int | Array, basis: FactorBasis) -> FactorBasis:
        coefficients, pivots, log_determinant = basis
        is_used = pivots.sum(0, keepdims=True) + pivots.sum(1, keepdims=True) > 0
        is_pivot = indices == jnp.where(is_used, -1, coefficients**2 / variances[:, None]).argmax()
        in_row, in_column = is_pivot.any(1, keepdims=True), is_pivot.any(0, keepdims=True)
        row = jnp.where(in_row, coefficients, 0).sum(0, keepdims=True)
        pivot = jnp.where(in_column, row, 0).sum()
        column = jnp.where(in_column, coefficients, 0).sum(1, keepdims=True) / pivot
        coefficients = jnp.where(in_column, column, coefficients - column * row)
        unit_row = is_pivot.astype(coefficients.dtype)
        log_determinant += jnp.log(jnp.abs(pivot))
        return FactorBasis(
            jnp.where(in_row, unit_row, coefficients), pivots + unit_row, log_determinant
        )

    basis = FactorBasis(equations, jnp.zeros_like(equations), jnp.zeros_like(equations[0, 0]))
    return run_short_loop(factor_count, eliminate_pivot, basis)


def _multiply_rows(matrices: Array, vectors: Array) -> Array:
    """Multiply (q, rows) vectors by (rows, q, q) matrices, or by one shared (1, q, q) matrix."""
    if len(matrices) == 1:
        return linalg.product(matrices[0], vectors)
    return jnp.einsum("nab,bn->an", matrices, vectors)


class FactorLatent(NamedTuple):
    """The Gaussian posterior of the factors z, and of the errors e = x - mean - loadings @ z."""

    residuals: Array  # (d, rows): E[e | x], with 0 for a missing cell
    z: Array  # (q, rows): E[z | x]
    covariance: Array  # Cov[u | x]: (1, q, q), or (rows, q, q) with missing values
    coefficients: Array  # (d + q, q): those of the `FactorBasis` u


class FactorStatistics(NamedTuple):
    """Weighted sums over the observed cells, for regressing the errors e on z̃ = [1, z]."""

    weight: Array
    gram: Array  # (d, 1 + q, 1 + q): the sum of z̃ z̃ᵀ
    cross: Array  # (d, 1 + q): the sum of e z̃
    squares: Array  # (d,): the sum of e²
    factor_squares: Array  # the sum of zᵀ z over all rows


class Factors(NamedTuple):
    """The posterior of a `FactorAnalysis`.

    Attributes:
        scores: (rows, q) values of E[z | x].
        values: (rows, d) posterior means of the cells.
        variances: (rows, d) posterior variances of the cells, which are 0 for observed ones.
    """

    scores: Array
    values: Array
    variances: Array


class FactorAnalysis(Family):
    """x ~ N(mean + loadings @ z, diag(uniquenesses)), with latent factors z ~ N(0, I).

    The algorithm is that of Rubin and Thayer (1982). The loadings are identified only up to a
    rotation. Automatic starts return the rotation in which the first row is non-negative, and
    ``loadingsᵀ diag(uniquenesses)⁻¹ loadings`` is diagonal and decreasing.

    Args:
        n_factors: the number q of factors, which must be less than the number d of columns.

    Parameter fields:
        mean: (d,).
        loadings: (d, q).
        uniquenesses: (d,) variances of x given z.
    """

    class Params(BaseParams):
        mean: Real
        loadings: Real
        uniquenesses: Annotated[Array, ResidualVarianceDomain()]

    symmetries = frozenset({"shift", "scale", "columns"})
    separable_fields = ("uniquenesses",)
    _is_rotation_invariant = True

    def __init__(self, n_factors: int) -> None:
        self.n_factors: int = parse_positive_integer("n_factors", n_factors)

    # E step, M step and Q

    def features(self, data: Data) -> Cells:
        return Cells.from_data(data)

    def infer(self, params: Params, data: Data) -> tuple[Array, FactorLatent]:
        cells, (d, q) = data.features(self.features), params.loadings.shape
        centered = cells.mask_missing(cells.x - params.mean[:, None])  # (d, rows)
        variances = jnp.pad(params.uniquenesses, (0, q), constant_values=1)  # (d + q,)
        coefficients, pivots, log_determinant = _compute_pivoted_basis(params.loadings, variances)

        # Nothing divides by a pivot's variance, so the derivatives are accurate as it approaches 0.
        is_pivot = pivots.sum(1) > 0
        other_variances = jnp.where(is_pivot, 1, variances)
        precisions = jnp.where(is_pivot, 0, 1 / other_variances)
        column_normalizers = LOG_2PI + jnp.log(other_variances[:d])
        scaled = coefficients * precisions[:, None]
        pivot_scales = jnp.sqrt(variances @ pivots)[None]  # (1, q)
        if cells.observed is None:
            precision, has_pivot = (coefficients.T @ scaled)[None], jnp.ones_like(pivot_scales)
            normalizer = column_normalizers.sum()
        else:
            terms = coefficients[..., None] * scaled[:, None]  # (d + q, q, q)
            precision = jnp.einsum("jn,jab->nab", cells.observed, terms[:d])  # (rows, q, q)
            precision += terms[d:].sum(0, keepdims=True)
            has_pivot = cells.observed.T @ pivots[:d] + pivots[d:].sum(0, keepdims=True)
            normalizer = column_normalizers @ cells.observed

        # u = pivot_values + scales * deviations, which are the pivots' standardized errors.
        scales = jnp.where(has_pivot > 0, pivot_scales, 1)  # (1 or rows, q)
        scale_products = scales[:, :, None] * scales[:, None]
        pivot_precision = has_pivot[..., None] * jnp.eye(q, dtype=centered.dtype)[None]
        covariance, log_precision = linalg.invert(precision * scale_products + pivot_precision)

        def solve_factors(x: Array) -> tuple[Array, Array]:
            """Return the posterior means of u and of the deviations, which are linear in `x`."""
            pivot_values, projections = x[:q], x[q:]
            gradients = scales.T * (projections - _multiply_rows(precision, pivot_values))
            deviations = _multiply_rows(covariance, gradients)
            return pivot_values + scales.T * deviations, deviations

        projection = jnp.concatenate([pivots[:d].T, scaled[:d].T])  # (2 q, d)
        if cells.observed is None:
            u, deviations = jnp.split(jnp.concatenate(solve_factors(projection)) @ centered, 2)
            fitted, z = linalg.product(coefficients[:d], u), linalg.product(coefficients[d:], u)
        else:  # here a fused product would recompute u for each column
            u, deviations = solve_factors(projection @ centered)
            fitted, z = coefficients[:d] @ u, coefficients[d:] @ u
        residuals = cells.mask_missing(centered - fitted)

        # This is a sum of squares. The Woodbury formula would cancel as a uniqueness approaches 0.
        distance = precisions[:d] @ residuals**2 + precisions[d:] @ z**2
        distance += (has_pivot.T * deviations**2).sum(0)
        log_density = -(normalizer + 2 * log_determinant + log_precision + distance) / 2
        return log_density, FactorLatent(residuals, z, covariance * scale_products, coefficients)

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: FactorLatent
    ) -> FactorStatistics:
        residuals, z, covariance, coefficients = latent
        observed, d = data.features(self.features).observed, len(residuals)
        design = jnp.concatenate([jnp.ones_like(z[:1]), z])  # (1 + q, rows): E[z̃ | x]
        weighted_design = design * weights[None]
        # The last of these d + 1 sums is over all rows.
        if observed is None:
            grams, covariances = (weighted_design @ design.T)[None], weights.sum() * covariance
        else:
            cell_weights = jnp.concatenate([observed * weights[None], weights[None]])
            grams = jnp.tensordot(cell_weights, design.T[:, :, None] * design.T[:, None], 1)
            covariances = jnp.tensordot(cell_weights, covariance, 1)
        to_design, loadings = jnp.pad(coefficients[d:], [(1, 0), (0, 0)]), coefficients[:d]
        grams += linalg.product(linalg.product(to_design, covariances), to_design.T)
        error_covariances = -linalg.product(loadings[:, None], covariances[:d])[:, 0]  # Cov[e, u]
        return FactorStatistics(
            weight=grams[-1, 0, 0],
            gram=jnp.broadcast_to(grams[:d], (d, *grams.shape[1:])),
            cross=residuals @ weighted_design.T + error_covariances @ to_design.T,
            squares=residuals**2 @ weights - (error_covariances * loadings).sum(1),
            factor_squares=jnp.trace(grams[-1, 1:, 1:]),
        )

    def m_step(self, stats: FactorStatistics, previous: Params) -> Params:
        inverse_gram, _ = linalg.invert(stats.gram)
        changes = linalg.product(inverse_gram, stats.cross[..., None])[..., 0]  # (d, 1 + q)
        shift = changes[:, 0]
        uniquenesses = (stats.squares - (changes * stats.cross).sum(1)) / stats.gram[:, 0, 0]
        uniquenesses += bound_cancellation_error(shift**2)
        return self.Params(previous.mean + shift, previous.loadings + changes[:, 1:], uniquenesses)

    def q(self, params: Params, stats: FactorStatistics, previous: Params) -> Array:
        changes = _subtract_coefficients(params, previous)
        column_weights = stats.gram[:, 0, 0]  # (d,)
        fitted_cross = (stats.gram * changes[:, None]).sum(-1)  # (d, 1 + q)
        squared_errors = stats.squares + (changes * (fitted_cross - 2 * stats.cross)).sum(1)
        squared_errors += bound_cancellation_error(column_weights * changes[:, 0] ** 2)
        normalizers = column_weights * (LOG_2PI + jnp.log(params.uniquenesses))
        factor_term = stats.weight * self.n_factors * LOG_2PI + stats.factor_squares
        return -((normalizers + squared_errors / params.uniquenesses).sum() + factor_term) / 2

    # Starts

    def start(self, data: Data, groups: Array) -> Params:
        """Return each group's mean, and principal components of the within-group correlations."""
        cells, marginal = Cells.from_data(data), Units.standard(data, self.symmetries)
        means, residuals = cells.center_by_group(groups, marginal.shift)  # (groups, d), (d, rows)
        variances, marginal_variances = residuals**2 @ data.weights, marginal.scale**2
        variances = jnp.where(variances > 1e-24 * marginal_variances, variances, marginal_variances)
        standardized = residuals * jnp.sqrt(data.weights[None] / variances[:, None])
        correlations = standardized @ standardized.T  # (d, d)

        def take_power_step(_: int, basis: Array) -> Array:
            basis = correlations @ basis + 0.1 * basis
            return basis @ linalg.whitener(basis.T @ basis).T

        random_basis = np.random.default_rng(0).normal(size=(len(correlations), self.n_factors))
        basis = jnp.asarray(random_basis, correlations.dtype)  # (d, q)
        basis = jax.lax.fori_loop(0, _POWER_ITERATION_COUNT, take_power_step, basis)
        eigenvalues = (basis * (correlations @ basis)).sum(0, keepdims=True)
        loadings = basis * jnp.sqrt(jnp.maximum(eigenvalues - 0.5, 0.1))
        uniquenesses = jnp.maximum(1 - (loadings**2).sum(1), 0.1)
        pooled_fields = loadings * jnp.sqrt(variances)[:, None], uniquenesses * variances
        return self.Params(means, *(jnp.stack([field] * len(groups)) for field in pooled_fields))

    def find_spurious_components(self, components: Params, counts: Array) -> Array:
        variances = (components.loadings**2).sum(-1) + components.uniquenesses  # (k, d)
        return find_narrow_components(variances, counts, variances.shape[1], self.n_factors)

    # Rotations

    def unidentified(self, params: Params) -> list[Params]:
        """Return the infinitesimal rotation of each pair of factors."""
        if not self._is_rotation_invariant:
            return []
        zeros, loadings = jax.tree.map(jnp.zeros_like, params), params.loadings
        tangents = (
            zeros.loadings.at[:, a].set(loadings[:, b]).at[:, b].set(-loadings[:, a])
            for a, b in zip(*np.triu_indices(self.n_factors, 1), strict=True)
        )
        return [zeros.replace(loadings=tangent) for tangent in tangents]

    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        return self.replace(_is_rotation_invariant="loadings" not in masks)

    def sort(self, params: Params, final: Params) -> Params:
        scaled_loadings = final.loadings.T / final.uniquenesses[None]  # (q, d)
        _, rotation = jnp.linalg.eigh(-scaled_loadings @ final.loadings)
        signs = jnp.where(final.loadings[0] @ rotation < 0, -1.0, 1.0)
        return params.replace(loadings=params.loadings @ (rotation * signs[None]))

    def align(self, params: Params, final: Params, reference: Params, fixed: Params) -> Params:
        """Rotate and reflect the factors, by Procrustes on the standardized loadings."""
        # Unlike a uniqueness, a column's total variance is never near 0.
        variances = (reference.loadings**2).sum(1) + reference.uniquenesses
        cross = final.loadings.T @ (reference.loadings / variances[:, None])  # (q, q)
        # Two factors can mix if they have the same fixed entries, and those are all 0.
        is_free = ~(fixed.loadings & (final.loadings != 0)).any(0)
        can_mix = (fixed.loadings[:, :, None] == fixed.loadings[:, None]).all(0)
        can_mix &= is_free[:, None] & is_free[None]
        rotation = solve_procrustes(jnp.where(can_mix, cross, 0))
        return params.replace(loadings=params.loadings @ rotation)

    # Priors

    def imagine(self, prior: PseudoObservations, previous: Params) -> FactorStatistics:
        center, rows = prior.center, prior.rows.mean.mean()
        coefficients = _subtract_coefficients(center, previous)
        d, size = coefficients.shape
        gram = jnp.broadcast_to(jnp.eye(size, dtype=coefficients.dtype), (d, size, size))
        squares = (coefficients**2).sum(1) + center.uniquenesses
        zero = 0 * rows
        return FactorStatistics(zero, rows * gram, rows * coefficients, rows * squares, zero)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """Return one pseudo-observation with loadings of 0, which is invariant to rotations."""
        marginal = Units.standard(data)
        variances = jnp.asarray(marginal.scale) ** 2
        loadings = jnp.zeros((len(variances), self.n_factors), variances.dtype)
        return PseudoObservations.from_center(self.Params(marginal.shift, loadings, variances))

    # Using a fit

    def impute(self, params: Params, data: Data) -> Imputed:
        _, (_, z, covariance, coefficients) = self.infer(params, data)
        loadings = coefficients[None, : -self.n_factors]
        variances = (loadings @ covariance * loadings).sum(-1) + params.uniquenesses[None]
        return Imputed.from_missing(data, params.mean[None] + z.T @ params.loadings.T, variances)

    def posterior(self, params: Params, data: Data) -> Factors:
        _, latent = self.infer(params, data)
        return Factors(latent.z.T, *self.impute(params, data))

    def sample(self, key: Array, params: Params, n: int) -> Array:
        standard_normal = jax.random.normal(key, (n, sum(params.loadings.shape)))
        z, errors = jnp.split(standard_normal, [self.n_factors], 1)  # (n, q), (n, d)
        means = params.mean[None] + z @ params.loadings.T
        return means + errors * jnp.sqrt(params.uniquenesses)[None]

    def draw_missing(self, key: Array, params: Params, data: Data) -> Array:
        draw = hooks.simulate_values(self, key, params, data)
        return condition_draw(lambda rows: self.impute(params, rows).values, draw, data)

    # Fields, precision and speed

    @property
    def column_axes(self) -> Mapping[str, tuple[str | None, ...]]:
        return {"mean": ("values",), "loadings": ("values", None), "uniquenesses": ("values",)}

    def convert(self, params: Params, units: Units) -> Params:
        scale = jnp.broadcast_to(units.scale, params.mean.shape)
        mean = (params.mean - units.shift) / scale
        return self.Params(mean, params.loadings / scale[:, None], params.uniquenesses / scale**2)

    def rounding(self, params: Params, units: Units) -> Array:
        variances = (params.loadings**2).sum(1) + params.uniquenesses
        eps = float(jnp.finfo(variances.dtype).eps)
        errors = eps * variances + units.get_rounding_variance(params.mean)
        return jnp.where(params.uniquenesses > 0, errors / params.uniquenesses, jnp.inf).sum()

    def condense(self, data: Data) -> Data | None:
        return condense_to_moments(data)

    # Validation

    def check(self, data: Data) -> Iterable[ValidationRule]:
        if self.n_factors >= (column_count := data.values.shape[-1]):
            raise ValueError(
                f"FactorAnalysis has {self.n_factors} factors for {column_count} columns. "
                "Use fewer factors than columns."
            )
        return ()

    def diagnose(self, data: Data) -> ValidationIssue | None:
        # With fewer rows than columns, the columns are collinear but a maximum can still exist.
        row_count, column_count = data.values.shape
        return diagnose_columns(data.values, row_count > column_count, common_scale=False)


def _subtract_coefficients(params: FactorAnalysis.Params, previous: FactorAnalysis.Params) -> Array:
    """Return the (d, 1 + q) change in the mean and the loadings."""
    return jnp.column_stack([params.mean - previous.mean, params.loadings - previous.loadings])
