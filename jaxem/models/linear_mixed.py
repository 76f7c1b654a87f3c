"""The linear mixed model, with p fixed effects and q random effects for each group."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.capabilities import SupportsLogPrior, available_if, supports
from jaxem.core.data import Data
from jaxem.core.domains import Positive, Real, VarianceComponent
from jaxem.core.groups import of_own_group, total_by_group, weights_of_groups
from jaxem.core.linalg import diagonal, invert, product, root_of, solve, whitener
from jaxem.core.model import Model
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations, make_default_weak_prior
from jaxem.core.types import ValidationRule
from jaxem.core.units import DesignBasis, Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.cells import Cells, condition_draw
from jaxem.families.diagnostics import diagnose_covariates, require_one_response
from jaxem.families.numerics import LOG_2PI, bound_cancellation_error
from jaxem.families.regression import constrain_normal_equations, regularize_fixed_columns
from jaxem.models.linear_gaussian import (
    LinearGaussian,
    RegressionStatistics,
    estimate_covariance_rounding_error,
)
from jaxem.models.square_root_form import (
    apply_matrix,
    compute_log_determinant,
    to_covariance,
    transform_covariance,
)

_RELATIVE_VARIANCE_FLOOR = 1e-10  # keeps the covariance of an expanded step positive definite


class Design(NamedTuple):
    """The design matrices and their cross products. A row with a missing response is 0."""

    y: Array  # (rows,)
    x: Array  # (p, rows)
    z: Array  # (q, rows)
    group_weights: Array  # (groups,)
    group_sizes: Array  # (groups,) numbers of observed rows
    xx: Array  # (p, p), weighted and summed over all groups
    zz: Array  # (groups, q, q)
    zx: Array  # (groups, q, p)
    zy: Array  # (groups, q)


class WhitenedEffects(NamedTuple):
    """The posterior of u, where b = L u and L is the Cholesky factor of `random_covariance`.

    Attributes:
        means: (groups, q).
        factors: (groups, q, q) triangular square roots of the covariances.
        residuals: (rows,) responses minus their fitted values at `means`.
        partial_log_density: (groups,) log-densities without the term in the squared `residuals`.
    """

    means: Array
    factors: Array
    residuals: Array
    partial_log_density: Array


class MixedModelStatistics(NamedTuple):
    """Expected weighted sums, in terms of the u of `WhitenedEffects` at the E step's parameters.

    Attributes:
        group_weight: the total weight of the groups.
        effect_scatter: (q, q) sum of u uᵀ.
        regression: the statistics of the regression of y on the p + q² columns of X and Z ⊗ u.
        score: (p,) score of `beta` with b integrated out, times the residual variance.
        information: (p, p) information of `beta`, in the same sense.
    """

    group_weight: Array
    effect_scatter: Array
    regression: RegressionStatistics
    score: Array
    information: Array


class Effects(NamedTuple):
    """The posterior of `LinearMixedModel`.

    Attributes:
        effects: (rows, q) means of the random effects of each row's group.
        covariances: (rows, q, q) their covariances.
        fitted: (rows,) fitted responses, including the random effects.
    """

    effects: Array
    covariances: Array
    fitted: Array


class LinearMixedModel(Model):
    """Linear regression with latent random effects b for each group (Laird and Ware, 1982).

        b ~ N(0, random_covariance)
        y = X @ beta + Z @ b + N(0, residual_variance)

    The data are ``Data(y, covariates=X, groups=g, random=Z)``, where `covariates` and `random` are
    optional. The estimate is maximum likelihood, and not REML.

    Args:
        intercept: whether the model prepends a column of ones to both X and Z.
    """

    class Params(BaseParams):
        """The parameters of `LinearMixedModel`.

        Attributes:
            beta: (p,) fixed effects.
            random_covariance: (q, q) covariance of the random effects.
            residual_variance: the scalar variance of the errors.
        """

        beta: Real
        random_covariance: VarianceComponent
        residual_variance: Positive

    intercept: bool = True

    unit = "group"
    accepts = ("covariates", "random")
    conjugates: ClassVar[Mapping[str, str]] = {
        "random_covariance": "InverseWishart",
        "residual_variance": "",
    }
    column_axes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "beta": ("covariates",),
        "random_covariance": ("random", "random"),
    }
    separable_fields = ("random_covariance", "residual_variance")
    has_complete_data_variant = True
    _is_residual_variance_fixed = False
    _beta_mask: ClassVar[tuple[bool, ...]] = ()  # the fixed entries, or () if there are none
    _covariance_row_mask: ClassVar[tuple[bool, ...]] = ()  # the rows that have a fixed entry

    @property
    def requires(self) -> tuple[str, ...]:
        return ("groups",) if self.intercept else ("groups", "covariates", "random")

    def features(self, data: Data) -> Design:
        cells, row_count = Cells.from_data(data), len(data.weights)
        y, observed = cells.x[0], cells.mask_missing(1.0)[0]
        x = self._build_design_matrix(data.covariates, row_count) * observed[None]
        z = self._build_design_matrix(data.random, row_count) * observed[None]
        q, columns = len(z), jnp.concatenate([z, x, y[None]]).T
        products = total_by_group(z.T[:, :, None] * columns[:, None], data)  # Zᵀ [Z, X, y]
        group_sizes = total_by_group(observed, data)
        return Design(
            y=y,
            x=x,
            z=z,
            group_weights=jnp.where(group_sizes > 0, weights_of_groups(data), 0),
            group_sizes=group_sizes,
            xx=(x * data.weights[None]) @ x.T,
            zz=products[..., :q],
            zx=products[..., q:-1],
            zy=products[..., -1],
        )

    def _build_design_matrix(self, table: Array | None, row_count: int) -> Array:
        """Return the (columns, rows) transpose of `table`, after any intercept."""
        ones = jnp.ones((int(self.intercept), row_count))
        return ones if table is None else jnp.concatenate([ones.astype(table.dtype), table.T])

    def init(self, key: Array, data: Data) -> Params:
        """Fit least squares, and split its residual variance equally between errors and effects."""
        design, weights = self.features(data), data.weights
        gram = regularize_fixed_columns(design.xx, np.array(self._beta_mask))
        beta = solve(gram, design.x @ (weights * design.y))
        total_weight = design.group_weights @ design.group_sizes
        variance = weights @ (design.y - beta @ design.x) ** 2 / total_weight / 2
        effect_variances = variance * total_weight / (design.z**2 @ weights) / len(design.z)
        return self.Params(beta, jnp.diag(effect_variances), variance)

    # E step

    def _infer_effects(self, params: Params, data: Data) -> WhitenedEffects:
        design, variance = data.features(self.features), params.residual_variance
        cholesky_factor = root_of(params.random_covariance)
        identity = jnp.eye(len(cholesky_factor))[None]
        precisions = identity + transform_covariance(cholesky_factor.T, design.zz) / variance
        factors = whitener(precisions).mT
        marginal_ze = design.zy - apply_matrix(design.zx, params.beta)  # (groups, q): Zᵀ (y - X β)
        means = apply_matrix(
            to_covariance(factors), apply_matrix(cholesky_factor.T, marginal_ze) / variance
        )
        effects = of_own_group(apply_matrix(cholesky_factor, means), data)  # (rows, q)
        residuals = design.y - params.beta @ design.x - (design.z * effects.T).sum(0)
        penalty = design.group_sizes * (LOG_2PI + jnp.log(variance)) + (means**2).sum(1)
        partial_log_density = compute_log_determinant(factors) - penalty / 2
        return WhitenedEffects(means, factors, residuals, partial_log_density)

    def e_step(self, params: Params, data: Data) -> tuple[MixedModelStatistics, Array]:
        design, variance = data.features(self.features), params.residual_variance
        means, factors, residuals, partial_log_density = self._infer_effects(params, data)
        weights, cholesky_factor = design.group_weights, root_of(params.random_covariance)
        q, covariances = len(cholesky_factor), to_covariance(factors)
        second_moments = covariances + means[:, :, None] * means[:, None]  # (groups, q, q)
        sum_of_squares = data.weights @ residuals**2

        # The regression on X and Z ⊗ u. A name such as `zu_x` is a cross product; e is a residual.
        xe = design.x @ (data.weights * residuals)  # (p,)
        ze = total_by_group((design.z * residuals[None]).T, data)  # (groups, q)
        correction = product(product(design.zz, cholesky_factor), covariances)  # Cov(Zᵀ Z b, u)
        ze_u = jnp.tensordot(weights, ze[:, :, None] * means[:, None] - correction, 1)
        zu_x = jnp.einsum("gap,gi->aip", design.zx, weights[:, None] * means).reshape(q * q, -1)
        zu_zu = jnp.einsum("gab,gij->aibj", design.zz, weights[:, None, None] * second_moments)
        effect_uncertainty = (jnp.tensordot(weights, correction, 1) * cholesky_factor).sum()
        regression = RegressionStatistics(
            weight=weights @ design.group_sizes,
            gram=jnp.block([[design.xx, zu_x.T], [zu_x, zu_zu.reshape(q * q, q * q)]]),
            cross=jnp.append(xe, ze_u)[None],
            scatter=(sum_of_squares + effect_uncertainty)[None, None],
        )

        # Generalized least squares for beta, by the Woodbury identity.
        projected_x = product(product(cholesky_factor, factors).mT, design.zx)  # (groups, q, p)
        explained = jnp.einsum("g,gap,gar->pr", weights / variance, projected_x, projected_x)
        # This is 0 except for the rounding in `means`, which matters if the effects are large.
        mean_error = apply_matrix(
            factors.mT, apply_matrix(cholesky_factor.T, ze) / variance - means
        )
        stats = MixedModelStatistics(
            group_weight=weights.sum(),
            effect_scatter=jnp.tensordot(weights, second_moments, 1),
            regression=regression,
            score=xe - jnp.einsum("g,gap,ga->p", weights, projected_x, mean_error),
            information=design.xx - explained,
        )
        return stats, weights @ partial_log_density - sum_of_squares / variance / 2

    # M step and Q

    def m_step(self, stats: MixedModelStatistics, previous: Params) -> Params:
        beta, variance = self._maximize_q(_select_fixed_effects(stats), _to_conditional(previous))
        random_covariance = _compute_effect_scatter(stats, previous) / stats.group_weight
        return self.Params(beta[0], random_covariance, variance[0, 0])

    def _maximize_q(
        self, regression: RegressionStatistics, previous: LinearGaussian
    ) -> LinearGaussian:
        """Fit a regression whose first columns are X, without changing the fixed entries."""
        is_fixed = np.zeros(len(regression.gram), bool)
        is_fixed[: len(self._beta_mask)] = self._beta_mask
        gram, cross = constrain_normal_equations(regression.gram, regression.cross[0], is_fixed)
        result = regression._replace(gram=gram, cross=cross[None]).maximize_q(previous)
        if self._is_residual_variance_fixed:
            return result._replace(covariance=previous.covariance)
        return result

    def q(self, params: Params, stats: MixedModelStatistics, previous: Params) -> Array:
        precision, log_determinant = invert(params.random_covariance)
        effect_deviance = stats.group_weight * (len(precision) * LOG_2PI + log_determinant)
        effect_deviance += (precision * _compute_effect_scatter(stats, previous)).sum()
        regression = _select_fixed_effects(stats)
        response_q = regression.compute_q(_to_conditional(params), _to_conditional(previous))
        return response_q - effect_deviance / 2

    def _can_expand(self) -> bool:
        has_prior = self.prior is not None or supports(self, SupportsLogPrior)
        return not self._covariance_row_mask and not has_prior

    @available_if(_can_expand)
    def expanded_step(
        self,
        stats: MixedModelStatistics,
        previous: Params,
        e_step: Callable[[Params], MixedModelStatistics] | None,
    ) -> Params:
        """Update `beta` by generalized least squares, then take a step of parameter-expanded EM.

        That step also fits the Cholesky factor L as a regression coefficient (Liu, Rubin and Wu,
        1998), so that a variance converges to 0 at a linear rate.
        """
        p, cholesky_factor = len(previous.beta), root_of(previous.random_covariance)
        if e_step:
            ridge = bound_cancellation_error(_select_fixed_effects(stats).gram) / 8
            is_fixed = np.array(self._beta_mask)
            equations = constrain_normal_equations(stats.information + ridge, stats.score, is_fixed)
            beta = previous.beta + solve(*equations)
            previous = previous.replace(beta=beta)
            stats = e_step(previous)
        expanded = LinearGaussian(
            jnp.append(previous.beta, cholesky_factor)[None], previous.residual_variance[None, None]
        )
        (coefficients,), variance = self._maximize_q(stats.regression, expanded)  # (p + q²,)
        loadings = coefficients[p:].reshape(cholesky_factor.shape)
        covariance = transform_covariance(loadings, stats.effect_scatter / stats.group_weight)
        floor = _RELATIVE_VARIANCE_FLOOR * diagonal(covariance)
        floor += _RELATIVE_VARIANCE_FLOOR**3 * variance[0]
        covariance = (covariance + covariance.T) / 2 + jnp.diag(floor)
        return self.Params(coefficients[:p], covariance, variance[0, 0])

    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        return self.replace(
            _is_residual_variance_fixed="residual_variance" in masks,
            _beta_mask=tuple(map(bool, masks.get("beta", ()))),
            _covariance_row_mask=tuple(map(any, masks.get("random_covariance", ()))),
        )

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        """Divide each group's log-density equally among its observed rows."""
        latent, design = self._infer_effects(params, data), data.features(self.features)
        sums_of_squares = total_by_group(latent.residuals**2, data)
        per_group = latent.partial_log_density - sums_of_squares / params.residual_variance / 2
        per_row = of_own_group(per_group / jnp.maximum(design.group_sizes, 1), data)
        return Cells.from_data(data).mask_missing(per_row)[0]

    def posterior(self, params: Params, data: Data) -> Effects:
        latent = self._infer_effects(params, data)
        cholesky_factor = root_of(params.random_covariance)
        effects = of_own_group(apply_matrix(cholesky_factor, latent.means), data)
        x = self._build_design_matrix(data.covariates, len(effects))
        z = self._build_design_matrix(data.random, len(effects))
        fitted = params.beta @ x + (z * effects.T).sum(0)
        covariances = to_covariance(product(cholesky_factor, latent.factors))
        return Effects(effects, of_own_group(covariances, data), fitted)

    def sample(
        self,
        key: Array,
        params: Params,
        n: int,
        *,
        groups: Array,
        covariates: Array | None = None,
        random: Array | None = None,
    ) -> Array:
        x, z = self._build_design_matrix(covariates, n), self._build_design_matrix(random, n)
        draws = jax.random.normal(key, (1 + len(z), n))
        effects = root_of(params.random_covariance) @ draws[1:, groups.astype(int)]  # (q, n)
        errors = jnp.sqrt(params.residual_variance) * draws[0]
        return (params.beta @ x + (z * effects).sum(0) + errors)[:, None]

    def draw_missing(self, key: Array, params: Params, data: Data) -> Array:
        draw = hooks.simulate_values(self, key, params, data)
        return condition_draw(lambda rows: self.posterior(params, rows).fitted[:, None], draw, data)

    # Priors

    def imagine(self, prior: PseudoObservations, previous: Params) -> MixedModelStatistics:
        center, rows, p = prior.center, prior.rows, len(previous.beta)
        whitening_matrix = whitener(previous.random_covariance)
        whitened_mode = transform_covariance(whitening_matrix, center.random_covariance)
        group_weight, zeros = rows.random_covariance.mean(), jnp.zeros((p, p))
        regression = RegressionStatistics.from_prior(
            _to_conditional(center).covariance, rows.residual_variance, p + whitened_mode.size
        )
        return MixedModelStatistics(
            group_weight, group_weight * whitened_mode, regression, zeros[0], zeros
        )

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """Return one row, and one group whose effects explain a tenth of the variance."""
        start, design = make_default_weak_prior(self, data).center, self.features(data)
        total_weight = design.group_weights @ design.group_sizes
        moments = jnp.tensordot(design.group_weights, design.zz, 1) / total_weight  # (q, q)
        covariance = start.residual_variance * invert(moments)[0] / (5 * len(moments))
        return PseudoObservations.from_center(start.replace(random_covariance=covariance), beta=0)

    # Units and precision

    def units(self, data: Data) -> Units:
        if self.intercept and not (self._beta_mask or self._covariance_row_mask):
            return Units.standard(data, {"shift", "scale", "covariate shift", "covariate scale"})
        # Centering needs an intercept, and would mix free entries into fixed ones.
        units = Units.standard(data, {"shift", "scale"} if self.intercept else {"scale"})
        # With a mask of its own, a random effect is only scaled, as its fixed entries require.
        effect_masks = np.diag(np.array(self._covariance_row_mask, bool))
        return units.replace(
            covariate_basis=self._choose_basis(data.covariates, data, np.array([self._beta_mask])),
            random_basis=self._choose_basis(data.random, data, effect_masks),
        )

    def _choose_basis(
        self, table: Array | None, data: Data, fixed_masks: np.ndarray
    ) -> DesignBasis | None:
        if table is None:
            return None
        padded_masks = np.zeros((len(fixed_masks), 1 + table.shape[1]), bool)
        if fixed_masks.size:
            padded_masks[:, 1 - self.intercept :] = fixed_masks
        return DesignBasis.orthogonalize(table, data, self.intercept, padded_masks)

    def convert(self, params: Params, units: Units) -> Params:
        scale, (p,), q = jnp.sum(units.scale), params.beta.shape, len(params.random_covariance)
        beta = units.get_coefficient_transform("covariate", p, self.intercept) @ params.beta
        beta -= jnp.sum(units.shift) * jnp.eye(p)[0]
        effect_transform = units.get_coefficient_transform("random", q, self.intercept)
        covariance = transform_covariance(effect_transform, params.random_covariance)
        # Centering Z cancels large terms, whose rounding must not make the result indefinite.
        magnitude = transform_covariance(abs(effect_transform), abs(params.random_covariance))
        error_bound = 4 * float(jnp.finfo(covariance.dtype).eps) * diagonal(magnitude - covariance)
        covariance = (covariance + covariance.T) / 2 + jnp.diag(error_bound)
        return self.Params(beta / scale, covariance / scale**2, params.residual_variance / scale**2)

    def get_q_log_jacobian(self, units: Units, data: Data) -> Array:
        design = self.features(data)
        # The transform is triangular up to a permutation, so its diagonal gives the determinant.
        transform = units.get_coefficient_transform("random", len(design.z), self.intercept)
        per_group = len(design.z) * jnp.log(units.scale).sum() - jnp.log(diagonal(transform)).sum()
        return units.log_jacobian(data) - design.group_weights.sum() * per_group

    def rounding(self, params: Params, units: Units) -> Array:
        """A variance of the random effects may approach 0, but `residual_variance` may not."""
        covariance, variance = params.random_covariance, params.residual_variance
        magnitude = abs(params.beta).sum() + jnp.sqrt(covariance.trace())
        variance_error = jnp.finfo(magnitude.dtype).eps * magnitude * jnp.sqrt(variance)
        variance_error += units.get_rounding_variance(magnitude).sum()
        return variance_error / variance + estimate_covariance_rounding_error(covariance)

    # Validation

    def check(self, data: Data) -> Iterable[ValidationRule]:
        require_one_response(self, data, "Data(y, covariates=X, groups=g)")
        return ()

    def check_estimable(self, data: Data) -> Iterable[ValidationRule]:
        xp = data.values.__array_namespace__()
        is_observed = (data.weights > 0) & ~xp.isnan(data.values[..., 0])  # (datasets, rows)
        groups = xp.sort(xp.where(is_observed, data.groups, np.nan), -1)
        yield (
            ~(groups[:, 1:] == groups[:, :-1]).any(1),
            "no group has two rows, so the random effects are confounded with the errors. "
            "Use Regression",
        )
        if self.intercept and data.random is not None:
            maxima = xp.where(is_observed[..., None], data.random, -np.inf).max(1)
            minima = xp.where(is_observed[..., None], data.random, np.inf).min(1)
            yield (
                (maxima - minima == 0).any(1),
                "a column of random is constant. Remove it, because the model adds the intercept",
            )

    def diagnose(self, data: Data) -> ValidationIssue | None:
        is_observed = ~np.isnan(data.values[:, 0])
        y = data.values[is_observed]
        for array_name, table in (("covariates", data.covariates), ("random", data.random)):
            x = np.empty((len(y), 0)) if table is None else table[is_observed]
            if issue := diagnose_covariates(x, y, self.intercept, array_name):
                prefix = "in random, " if array_name == "random" else ""
                return replace(issue, message=prefix + issue.message)
        return None


def _to_conditional(params: LinearMixedModel.Params) -> LinearGaussian:
    """Return the distribution of ``y - Z @ b`` given X."""
    return LinearGaussian(params.beta[None], params.residual_variance[None, None])


def _select_fixed_effects(stats: MixedModelStatistics) -> RegressionStatistics:
    """Return the statistics of the regression on X alone."""
    p, regression = len(stats.information), stats.regression
    return regression._replace(gram=regression.gram[:p, :p], cross=regression.cross[:, :p])


def _compute_effect_scatter(
    stats: MixedModelStatistics, previous: LinearMixedModel.Params
) -> Array:
    """Return the (q, q) expected sum of b bᵀ."""
    scatter = transform_covariance(root_of(previous.random_covariance), stats.effect_scatter)
    return (scatter + scatter.T) / 2
