"""Linear regression with Gaussian errors, whose response may be censored or missing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jaxem.core import hooks, linalg
from jaxem.core.data import Data
from jaxem.core.domains import Positive, Real
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations
from jaxem.core.types import ValidationRule
from jaxem.core.units import DesignBasis, Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import Imputed, partition_by_kmeans
from jaxem.families.cells import Cells
from jaxem.families.diagnostics import diagnose_covariates, require_one_response
from jaxem.families.family import Family
from jaxem.families.kmeans import assign_rows, draw_row_indices
from jaxem.families.numerics import LOG_2PI, bound_cancellation_error, smooth_assignments
from jaxem.families.spurious import find_narrow_components

_MAX_OUTER_PRODUCT_SIZE = 6  # the largest p for which each row's x xᵀ is stored as a feature


class RegressionFeatures(NamedTuple):
    """The design matrix and the response."""

    design: Array  # (p, rows)
    outer_products: Array | None  # (p², rows): each row's x xᵀ, if p is small
    response: Cells  # (1, rows)


class StandardizedErrors(NamedTuple):
    """The posterior moments of (y - X @ beta) / sigma, where y is the true response."""

    mean: Array  # (rows,)
    variance: Array  # (rows,)


class RegressionStatistics(NamedTuple):
    """Weighted sums, where e is the error of the true response at the E step's parameters."""

    weight: Array
    gram: Array  # (p, p): the sum of x xᵀ
    cross: Array  # (p,): the sum of x e
    squares: Array  # the sum of e²


class Regression(Family):
    """y ~ N(X @ beta, sigma²), for ``Data(y, covariates=X)``.

    The true response is latent where it is missing or `censored`. With censoring this is the tobit
    model (Tobin, 1958), and the algorithm is that of Aitkin (1981).

    Args:
        intercept: whether to add a column of ones before the covariates.

    Parameter fields:
        beta: (p,) coefficients, starting with the intercept if there is one.
        sigma: the standard deviation of the errors, a scalar.
    """

    class Params(BaseParams):
        beta: Real
        sigma: Positive

    intercept: bool = True

    conjugates: ClassVar[dict[str, str]] = {"beta": "", "sigma": ""}
    requires = ("covariates",)
    accepts = ("censored",)
    separable_fields = ("sigma",)
    imputes_missing_values = True
    _beta_masks: ClassVar[tuple[tuple[bool, ...], ...]] = ()  # each component's fixed entries

    def make_design(self, covariates: Array) -> Array:
        """Return the (p, rows) transposed design matrix."""
        if not self.intercept and not covariates.shape[1]:
            raise ValueError("covariates has no columns. Pass one, or use intercept=True.")
        ones = jnp.ones((int(self.intercept), len(covariates)), covariates.dtype)
        return jnp.concatenate([ones, covariates.T])

    def _get_beta_masks(self, p: int) -> np.ndarray:
        """Return the (components, p) masks of the fixed coefficients."""
        return np.array(self._beta_masks or [[False] * p])

    # E step, M step and Q

    def features(self, data: Data) -> RegressionFeatures:
        x, outer_products = self.make_design(data.covariates), None
        if len(x) <= _MAX_OUTER_PRODUCT_SIZE:
            outer_products = (x[:, None] * x[None]).reshape(-1, x.shape[1])
        return RegressionFeatures(x, outer_products, Cells.from_data(data))

    def infer(self, params: Params, data: Data) -> tuple[Array, StandardizedErrors]:
        x, _, response = data.features(self.features)
        z = (response.x[0] - params.beta @ x) * (1 / params.sigma)  # (rows,)
        log_density = -(LOG_2PI + z**2) / 2 - jnp.log(params.sigma)
        mean, variance = z, jnp.zeros_like(z)
        if data.censored is not None:  # the moments of a truncated normal distribution
            sign = data.censored.astype(z.dtype)
            limit = sign * z
            log_survival = log_ndtr(-limit, series_order=8)
            hazard = jnp.exp(-(LOG_2PI + limit**2) / 2 - log_survival)
            log_density = jnp.where(sign == 0, log_density, log_survival)
            mean = jnp.where(sign == 0, z, sign * hazard)
            variance = jnp.where(sign == 0, 0, 1 - hazard * (hazard - limit))
        if response.observed is not None:
            log_density = response.mask_missing(log_density)[0]
            mean = response.mask_missing(mean)[0]
            variance = jnp.where(response.observed[0] > 0, variance, 1)
        return log_density, StandardizedErrors(mean, variance)

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: StandardizedErrors
    ) -> RegressionStatistics:
        x, outer_products, _ = data.features(self.features)
        if outer_products is None:
            gram = (x * weights[None]) @ x.T
        else:
            gram = (outer_products @ weights).reshape(len(x), -1)
        cross = params.sigma * (x @ (weights * latent.mean))
        squares = params.sigma**2 * (weights * (latent.mean**2 + latent.variance)).sum()
        return RegressionStatistics(weights.sum(), gram, cross, squares)

    def m_step(self, stats: RegressionStatistics, previous: Params) -> Params:
        is_fixed = np.asarray(self._get_beta_masks(len(stats.cross)).all(0))
        shift = linalg.solve(*constrain_normal_equations(stats.gram, stats.cross, is_fixed))  # (p,)
        explained_squares = shift @ stats.cross
        squares = stats.squares - explained_squares + bound_cancellation_error(explained_squares)
        return self.Params(previous.beta + shift, jnp.sqrt(squares / stats.weight))

    def q(self, params: Params, stats: RegressionStatistics, previous: Params) -> Array:
        shift = params.beta - previous.beta  # (p,)
        squared_shift = shift @ stats.gram @ shift
        squares = stats.squares + squared_shift - 2 * shift @ stats.cross
        squares += bound_cancellation_error(squared_shift)
        return -stats.weight * (LOG_2PI / 2 + jnp.log(params.sigma)) - squares / params.sigma**2 / 2

    # Starts

    def _fit_least_squares(self, data: Data, weights: Array) -> tuple[Array, Array]:
        """Return (p,) coefficients and (rows,) residuals, treating censoring limits as values."""
        x, response = self.make_design(data.covariates), Cells.from_data(data)
        weights = response.mask_missing(weights)[0]
        is_fixed = np.asarray(self._get_beta_masks(len(x)).any(0))
        gram = regularize_fixed_columns((x * weights[None]) @ x.T, is_fixed)
        beta = linalg.solve(gram, x @ (weights * response.x[0]))
        return beta, response.mask_missing(response.x - (beta @ x)[None])[0]

    def start(self, data: Data, groups: Array) -> Params:
        """Return each group's least squares coefficients, and a robust estimate of its sigma."""
        # A small weight on every row keeps the design of a small group nonsingular.
        weights = groups + 1e-6 * groups.sum(0, keepdims=True)
        beta, residuals = jax.vmap(self._fit_least_squares, (None, 0))(data, weights)
        # Unlike the mean square, the mean of √|residual| lets a precise component reject outliers.
        mean_root = (groups * abs(residuals) ** 0.5).sum(1) / smooth_assignments(groups).sum(1)
        min_sigma = 1e-3 * (data.weights @ abs(residuals).min(0)) / groups.sum()
        return self.Params(beta, 1.5 * mean_root**2 + min_sigma)

    def get_clustering_points(self, data: Data) -> Array:
        """Return the (1, rows) residuals of one regression on all rows."""
        _, residuals = self._fit_least_squares(data, data.weights)
        return residuals[None]

    def partition_rows(self, key: Array, data: Data, k: int, is_first_start: bool) -> Array:
        if is_first_start:
            return partition_by_kmeans(self, key, data, k, is_first_start)
        # Clusters of residuals give parallel lines. Fits to p random rows give lines that cross.
        p, row_count = self.make_design(data.covariates).shape
        uniform_draws = jax.random.uniform(key, (k, p + 1))
        observed_weights = Cells.from_data(data).mask_missing(data.weights)[0]
        row_indices = draw_row_indices(uniform_draws[:, 1:], observed_weights)  # (k, p)
        fractions = data.weights / data.weights.sum()
        draw_counts = (row_indices[..., None] == jnp.arange(row_count)[None, None]).sum(1)
        weights = draw_counts.astype(fractions.dtype) + 1e-4 * fractions[None]  # (k, rows)
        _, residuals = jax.vmap(self._fit_least_squares, (None, 0))(data, weights)
        # Each line has a random variance, so that a narrow component can lie inside a wide one.
        log_variance = 6 * uniform_draws[:, :1] - 6
        relative_squares = residuals**2 / (residuals**2 @ fractions).min()
        costs = relative_squares / jnp.exp(log_variance) + log_variance + 6
        return assign_rows(costs, data.weights, data.labels)

    def find_spurious_components(self, components: Params, counts: Array) -> Array:
        p = components.beta.shape[1]
        return find_narrow_components(components.sigma[:, None] ** 2, counts, p, p)

    def get_sort_key(self, params: Params) -> Array:
        """Return the first slope, or the intercept if there is no covariate."""
        return params.beta[min(int(self.intercept), len(params.beta) - 1)]

    # Priors

    def imagine(self, prior: PseudoObservations, previous: Params) -> RegressionStatistics:
        """Zellner's g-prior: the pseudo-observations have the covariates of the dataset."""
        gram, rows = prior.rows.beta.mean() * prior.context, prior.rows.sigma
        shift = prior.center.beta - previous.beta
        squares = shift @ gram @ shift + rows * prior.center.sigma**2
        return RegressionStatistics(rows, gram, gram @ shift, squares)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        x, fractions = self.make_design(data.covariates), data.weights / data.weights.sum()
        beta, residuals = self._fit_least_squares(data, data.weights)
        center = self.Params(beta, jnp.sqrt(fractions @ residuals**2) / k)
        return PseudoObservations.from_center(center, (x * fractions[None]) @ x.T, beta=0.01)

    # Using a fit

    def impute(self, params: Params, data: Data) -> Imputed:
        _, (mean, variance) = self.infer(params, data)
        values = params.beta @ self.make_design(data.covariates) + params.sigma * mean
        values = jnp.where(variance == 0, data.values[:, 0], values)
        return Imputed(values[:, None], params.sigma**2 * variance[:, None])

    posterior = impute

    def sample(self, key: Array, params: Params, n: int, covariates: Array) -> Array:
        errors = params.sigma * jax.random.normal(key, (n,))
        return (params.beta @ self.make_design(covariates) + errors)[:, None]

    draw_missing = hooks.simulate_values

    # Fields

    @property
    def column_axes(self) -> Mapping[str, tuple[str, ...]]:
        return {"beta": ("covariates",)}

    def n_columns(self, params: Params) -> int:
        return 1

    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        rows = np.atleast_2d(masks["beta"]).tolist() if "beta" in masks else []
        return self.replace(_beta_masks=tuple(map(tuple, rows)))

    # Precision

    @property
    def symmetries(self) -> frozenset[str]:
        scalings = frozenset({"scale", "columns", "covariate scale"})
        # Centering the covariates would make a fixed intercept depend on the free slopes.
        can_center = not any(mask[0] and not all(mask) for mask in self._beta_masks)
        shifts = {"shift", "covariate shift"} if can_center else {"shift"}
        return scalings | shifts if self.intercept else scalings

    def units(self, data: Data) -> Units:
        return choose_shared_units([self], data, self.symmetries)

    def convert(self, params: Params, units: Units) -> Params:
        shift, scale, p = jnp.sum(units.shift), jnp.sum(units.scale), len(params.beta)
        transform = units.get_coefficient_transform("covariate", p, self.intercept)
        beta = linalg.dot(params.beta, transform.T)
        beta -= shift * jnp.eye(p, dtype=beta.dtype)[0]
        return self.Params(beta / scale, params.sigma / scale)

    def rounding(self, params: Params, units: Units) -> Array:
        magnitude, sigma = abs(params.beta).sum(), params.sigma
        # A residual has the rounding error eps · (sigma + magnitude), which enters to first order.
        residual_error = float(jnp.finfo(magnitude.dtype).eps) * (sigma + magnitude)
        variance_error = residual_error * sigma + units.get_rounding_variance(magnitude).sum()
        return jnp.where(sigma > 0, variance_error / sigma**2, jnp.inf)

    # Validation

    def check(self, data: Data) -> Iterable[ValidationRule]:
        return require_one_response(self, data, "Data(y, covariates=X)")

    def check_estimable(self, data: Data) -> Iterable[ValidationRule]:
        if data.censored is not None:
            is_ignored = (data.weights == 0) | (data.values != data.values)[..., 0]
            is_all_left_censored, is_all_right_censored = (
                ((data.censored == sign) | is_ignored).all(-1) for sign in (-1, 1)
            )
            message = "every response is censored on the same side. Include uncensored responses"
            yield is_all_left_censored | is_all_right_censored, message

    def diagnose(self, data: Data) -> ValidationIssue | None:
        is_observed = ~np.isnan(data.values[:, 0])
        x, y = data.covariates[is_observed], data.values[is_observed]
        return diagnose_covariates(x, y, self.intercept)


def choose_shared_units(
    families: Sequence[Family], data: Data, symmetries: frozenset[str]
) -> Units:
    """Return `Units.standard`, but orthogonalize covariates that cannot be centered.

    That requires each of `families` that reads the covariates to be a `Regression`.
    """
    readers = [x for x in families if "covariates" in {*x.requires, *x.accepts}]
    regressions = [family for family in readers if isinstance(family, Regression)]
    needs_basis = "covariate scale" in symmetries and "covariate shift" not in symmetries
    if not (needs_basis and regressions and len(regressions) == len(readers)):
        return Units.standard(data, symmetries) if symmetries else Units()
    covariate_count = data.covariates.shape[1]
    masks = [
        np.pad(x._get_beta_masks(covariate_count + x.intercept), ((0, 0), (1 - x.intercept, 0)))
        for x in regressions
    ]
    has_intercept = all(family.intercept for family in regressions)
    basis = DesignBasis.orthogonalize(data.covariates, data, has_intercept, np.concatenate(masks))
    return Units.standard(data, symmetries - {"covariate scale"}).replace(covariate_basis=basis)


def constrain_normal_equations(
    gram: Array, cross: Array, is_fixed: np.ndarray
) -> tuple[Array, Array]:
    """Return (p, p) and (p,) normal equations whose solution is 0 where `is_fixed` is true."""
    if not is_fixed.any():
        return gram, cross
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    is_constrained = is_fixed[:, None] | is_fixed[None]
    return jnp.where(is_constrained, identity, gram), jnp.where(is_fixed, 0, cross)


def regularize_fixed_columns(gram: Array, is_fixed: np.ndarray) -> Array:
    """Add a ridge of the size of the rounding errors to the columns with fixed coefficients.

    A start fits all coefficients, but only the free columns need to have full rank.
    """
    if not is_fixed.any():
        return gram
    ridge = bound_cancellation_error(linalg.diagonal(gram))
    return gram + jnp.diag(jnp.where(is_fixed, jnp.where(ridge > 0, ridge, 1), 0))
