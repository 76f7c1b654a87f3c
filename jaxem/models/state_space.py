"""The linear Gaussian state-space model, with states of n entries and observations of d."""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.domains import Real, VarianceComponent
from jaxem.core.groups import find_group_starts, first_rows, last_rows
from jaxem.core.linalg import diagonal, invert, product, root_of, whitener
from jaxem.core.model import Model
from jaxem.core.node import parse_positive_integer
from jaxem.core.params import Params as BaseParams
from jaxem.core.prior import PseudoObservations, make_default_weak_prior
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.families.capabilities import Imputed
from jaxem.families.cells import condition_draw
from jaxem.families.diagnostics import diagnose_columns
from jaxem.families.numerics import LOG_2PI, safe_divide
from jaxem.models import kalman
from jaxem.models.linear_gaussian import (
    LinearGaussian,
    RegressionStatistics,
    estimate_covariance_rounding_error,
)
from jaxem.models.square_root_form import (
    apply_matrix,
    compute_log_determinant,
    decompose_lq,
    to_covariance,
    transform_covariance,
)
from jaxem.models.state_basis import find_basis_change

_DIFFUSE_VARIANCE_RATIO = 10  # of the initial state, to the total variance of the observations
_SUBSPACE_ITERATIONS = 8


class StateSpaceStatistics(NamedTuple):
    """The statistics of the model's three regressions."""

    initial: RegressionStatistics  # of the first state on a constant
    transition: RegressionStatistics  # of the next state on the state
    observation: RegressionStatistics  # of the observation on the state


class States(NamedTuple):
    """The posterior of `LinearGaussianSSM`.

    Attributes:
        means: (rows, n) means of the state.
        covariances: (rows, n, n) covariances of the state.
        values: (rows, d) observations, with the missing ones imputed.
        variances: (rows, d) variances of `values`, which are 0 for observed cells.
    """

    means: Array
    covariances: Array
    values: Array
    variances: Array


class Forecast(NamedTuple):
    """The forecast of `LinearGaussianSSM`. Every array has the leading axes (sequences, steps).

    Attributes:
        values: (..., d) means of the observations.
        variances: (..., d) variances of the observations.
        covariances: (..., d, d) covariances of the observations.
        state_means: (..., n) means of the state.
        state_covariances: (..., n, n) covariances of the state.
    """

    values: Array
    variances: Array
    covariances: Array
    state_means: Array
    state_covariances: Array


class _ForwardPass(NamedTuple):
    output: kalman.FilterOutput
    log_density: Array  # (rows,) of each observation, given the earlier ones
    noise_whitener: Array  # (rows, d, d) of the observed cells' noise, or (d, d) for complete data


class _SmoothedMoments(NamedTuple):
    """The posterior of the state x, and of the whitened noise η of the following transition."""

    means: Array  # (rows, n)
    covariances: Array  # (rows, n, n)
    noise_means: Array  # (rows, n)
    noise_covariances: Array  # (rows, n, n)
    cross_covariances: Array  # (rows, n, n): Cov(η, x)


class _ObservationErrors(NamedTuple):
    """Given x and the observed cells, the error is N(means - slopes @ (x - E x), covariances).

    For complete data, `slopes` and `covariances` have one row, which applies to every step.
    """

    means: Array  # (rows, d)
    slopes: Array  # (rows, d, n)
    covariances: Array  # (rows, d, d)


class LinearGaussianSSM(Model):
    """A latent Gaussian Markov chain that is observed with noise (Shumway and Stoffer, 1982).

        x[0] ~ N(initial_mean, initial_covariance)
        x[t + 1] = transition_matrix @ x[t] + N(0, transition_covariance)
        y[t] = observation_matrix @ x[t] + N(0, observation_covariance)

    Rows are steps, and NaN is a missing observation. Pass several sequences as ``Data(groups=...)``
    or with `Data.from_sequences`, and known matrices with `fixed`.

    One sequence has no information on `initial_covariance`, and fitting it makes the likelihood
    unbounded, so it keeps its starting value, which is diffuse by default. The scale of the state
    is not identified, so `transition_covariance` keeps its starting value too, unless part of it or
    of `observation_matrix` is fixed.

    Args:
        state_dim: the number n of entries of the state.
        fit_initial_covariance: whether to fit `initial_covariance` and `transition_covariance`.
    """

    class Params(BaseParams):
        """The parameters of `LinearGaussianSSM`.

        Attributes:
            initial_mean: (n,).
            initial_covariance: (n, n).
            transition_matrix: (n, n).
            transition_covariance: (n, n).
            observation_matrix: (d, n).
            observation_covariance: (d, d).
        """

        initial_mean: Real
        initial_covariance: VarianceComponent
        transition_matrix: Real
        transition_covariance: VarianceComponent
        observation_matrix: Real
        observation_covariance: VarianceComponent

    unit = "sequence"
    conjugates: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("initial_covariance", "transition_covariance", "observation_covariance"), "InverseWishart"
    )
    column_axes: ClassVar[Mapping[str, tuple[str | None, ...]]] = {
        "observation_matrix": ("values", None),
        "observation_covariance": ("values", "values"),
    }
    has_complete_data_variant = True

    # `with_fixed_entries` sets these three.
    _fully_fixed_fields: ClassVar[tuple[str, ...]] = ()
    _is_basis_free = True
    _is_scale_free = True

    def __init__(self, state_dim: int, fit_initial_covariance: bool = False) -> None:
        self.state_dim: int = parse_positive_integer("state_dim", state_dim)
        self.fit_initial_covariance: bool = bool(fit_initial_covariance)

    def init(self, key: Array, data: Data) -> Params:
        """Start from the leading principal components, each as an autoregression of order 1."""
        n, d, weights = self.state_dim, data.values.shape[1], data.weights / data.weights.sum()
        y = jnp.where(jnp.isnan(data.values), jnp.nanmean(data.values, 0)[None], data.values)
        basis = _find_principal_subspace((y.T * weights[None]) @ y, min(n, d))  # (d, min(n, d))
        extra_columns = jnp.tile(basis[:, :1] / 2, (1, n - basis.shape[1]))
        x = y @ basis @ jnp.eye(basis.shape[1], n, dtype=y.dtype)  # (rows, n)

        pair_weights = jnp.where(last_rows(data), 0, weights)[:-1]  # of steps t and t + 1
        slopes = safe_divide(pair_weights @ (x[1:] * x[:-1]), pair_weights @ x[:-1] ** 2, 0)
        extra_slopes = 0.9 * jnp.cos(1 + jnp.arange(n, dtype=y.dtype))
        slopes = jnp.where(jnp.arange(n) < d, jnp.clip(slopes, -1, 1), extra_slopes)
        squared_differences = pair_weights @ (y[1:] - y[:-1]) ** 2
        noise_variances = safe_divide(squared_differences, pair_weights.sum(), 1) / 3 + 1e-6
        first_weights = jnp.where(first_rows(data), weights, 0)
        identity = jnp.eye(n, dtype=y.dtype)
        return self.Params(
            initial_mean=first_weights @ x / first_weights.sum(),
            initial_covariance=_DIFFUSE_VARIANCE_RATIO * d * identity,
            transition_matrix=jnp.diag(slopes),
            transition_covariance=noise_variances.mean() * identity,
            observation_matrix=jnp.hstack([basis, extra_columns]),
            observation_covariance=jnp.diag(noise_variances),
        )

    # E step

    def _run_filter(self, params: Params, data: Data) -> _ForwardPass:
        y, noise, d = data.values, params.observation_covariance, data.values.shape[1]
        observed_count: int | Array = d
        if data.complete:
            noise_whitener = whitener(noise)
            log_jacobian = compute_log_determinant(noise_whitener)
        else:
            is_observed = ~jnp.isnan(y)
            is_observed_pair = is_observed[:, None] & is_observed[..., None]
            noise_whitener = whitener(jnp.where(is_observed_pair, noise[None], jnp.eye(d)[None]))
            log_jacobian = compute_log_determinant(noise_whitener)
            observed_count = is_observed.sum(1).astype(y.dtype)
            y = jnp.where(is_observed, y, 0)
            noise_whitener *= is_observed[:, None].astype(noise_whitener.dtype)
        initial_state = kalman.StateEstimate(
            params.initial_mean[:, None], root_of(params.initial_covariance)
        )
        dynamics = kalman.Dynamics(
            initial_state, params.transition_matrix, root_of(params.transition_covariance)
        )
        output = kalman.run_filter(
            dynamics,
            product(noise_whitener, params.observation_matrix),
            apply_matrix(noise_whitener, y),
            first_rows(data),
            data.kernel_config,
        )
        _, shift, contraction, residual = output.update
        mahalanobis = (product(shift.mT, shift) + product(residual.mT, residual))[:, 0, 0]
        log_jacobian += compute_log_determinant(contraction)
        log_density = log_jacobian - (observed_count * LOG_2PI + mahalanobis) / 2
        return _ForwardPass(output, log_density, noise_whitener)

    def _run_smoother(self, output: kalman.FilterOutput, data: Data) -> _SmoothedMoments:
        n, (filtered_mean, factor) = self.state_dim, output.update.state
        mean, covariance = kalman.run_smoother(output, last_rows(data), data.kernel_config)
        return _SmoothedMoments(
            means=filtered_mean[..., 0] + apply_matrix(factor, mean[:, :n]),
            covariances=transform_covariance(factor, covariance[:, :n, :n]),
            noise_means=mean[:, n:],
            noise_covariances=covariance[:, n:, n:],
            cross_covariances=product(covariance[:, n:, :n], factor.mT),
        )

    def _infer_observation_errors(
        self, params: Params, data: Data, state_means: Array, noise_whitener: Array
    ) -> _ObservationErrors:
        matrix, noise = params.observation_matrix, params.observation_covariance
        residuals = data.values - apply_matrix(matrix, state_means)
        if data.complete:
            return _ObservationErrors(residuals, matrix[None], jnp.zeros_like(noise)[None])
        # (rows, d, d) coefficients of the regression of all errors on the observed ones
        gain = product(noise, to_covariance(noise_whitener.mT))
        identity = jnp.eye(len(noise), dtype=noise.dtype)[None]
        return _ObservationErrors(
            means=apply_matrix(gain, jnp.where(jnp.isnan(data.values), 0, residuals)),
            slopes=product(gain, matrix),
            covariances=transform_covariance(identity - gain, noise),
        )

    def e_step(self, params: Params, data: Data) -> tuple[StateSpaceStatistics, Array]:
        forward = self._run_filter(params, data)
        smoothed = self._run_smoother(forward.output, data)
        errors = self._infer_observation_errors(
            params, data, smoothed.means, forward.noise_whitener
        )
        stats = StateSpaceStatistics(
            _compute_initial_statistics(params.initial_mean, data, smoothed),
            _compute_transition_statistics(params.transition_covariance, data, smoothed),
            _compute_observation_statistics(errors, data, smoothed),
        )
        return stats, data.weights @ forward.log_density

    # M step and Q

    def m_step(self, stats: StateSpaceStatistics, previous: Params) -> Params:
        initial, transition, observation = _to_conditionals(previous)
        fixed = self._fully_fixed_fields
        initial = stats.initial.maximize_q(initial, "initial_mean" in fixed)
        transition = stats.transition.maximize_q(transition, "transition_matrix" in fixed)
        observation = stats.observation.maximize_q(observation, "observation_matrix" in fixed)
        return self.Params(initial.matrix[:, 0], initial.covariance, *transition, *observation)

    def q(self, params: Params, stats: StateSpaceStatistics, previous: Params) -> Array:
        conditionals = _to_conditionals(params), _to_conditionals(previous)
        return sum(map(RegressionStatistics.compute_q, stats, *conditionals), jnp.zeros(()))

    # Using a fit

    def log_density(self, params: Params, data: Data) -> Array:
        return self._run_filter(params, data).log_density

    def posterior(self, params: Params, data: Data) -> States:
        output, _, noise_whitener = self._run_filter(params, data)
        means, covariances, *_ = self._run_smoother(output, data)
        return self._build_states(params, data, noise_whitener, means, covariances)

    def filtered_posterior(self, params: Params, data: Data) -> States:
        output, _, noise_whitener = self._run_filter(params, data)
        mean, factor = output.update.state
        return self._build_states(params, data, noise_whitener, mean[..., 0], to_covariance(factor))

    def _build_states(
        self, params: Params, data: Data, noise_whitener: Array, means: Array, covariances: Array
    ) -> States:
        """Add the imputed observations to the moments of the state."""
        matrix = params.observation_matrix
        errors = self._infer_observation_errors(params, data, means, noise_whitener)
        from_state = transform_covariance(matrix[None] - errors.slopes, covariances)
        variances = diagonal(errors.covariances + from_state)
        imputed = Imputed.from_missing(data, apply_matrix(matrix, means) + errors.means, variances)
        return States(means, (covariances + covariances.mT) / 2, *imputed)

    def forecast(self, params: Params, data: Data, last_row_indices: Array, steps: int) -> Forecast:
        matrix, noise_factor = params.observation_matrix, root_of(params.transition_covariance)

        def forecast_step(
            state: kalman.StateEstimate, _: None
        ) -> tuple[kalman.StateEstimate, Forecast]:
            state = kalman.predict_state(state, params.transition_matrix, noise_factor)[0]
            mean, factor = state
            covariance = to_covariance(product(matrix, factor)) + params.observation_covariance
            values = product(matrix, mean)[:, 0]
            return state, Forecast(
                values, diagonal(covariance), covariance, mean[:, 0], to_covariance(factor)
            )

        filtered_states = self._run_filter(params, data).output.update.state
        last_states = jax.tree.map(lambda array: array[last_row_indices], filtered_states)
        return jax.vmap(lambda x: jax.lax.scan(forecast_step, x, length=steps)[1])(last_states)

    def sample(self, key: Array, params: Params, n: int, groups: Array | None = None) -> Array:
        draws = jax.random.normal(key, (n, sum(params.observation_matrix.shape)))
        state_draws, observation_draws = jnp.split(draws, [self.state_dim], 1)
        initial_factor = root_of(params.initial_covariance)
        noise_factor = root_of(params.transition_covariance)

        def draw_state(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            draw, is_first = inputs
            x = apply_matrix(params.transition_matrix, x) + apply_matrix(noise_factor, draw)
            x = jnp.where(is_first, params.initial_mean + apply_matrix(initial_factor, draw), x)
            return x, x

        inputs = state_draws, find_group_starts(groups, n)
        _, states = jax.lax.scan(draw_state, params.initial_mean, inputs)
        errors = observation_draws @ root_of(params.observation_covariance).T
        return states @ params.observation_matrix.T + errors

    def draw_missing(self, key: Array, params: Params, data: Data) -> Array:
        draw = hooks.simulate_values(self, key, params, data)
        return condition_draw(lambda rows: self.posterior(params, rows).values, draw, data)

    # Restarts and priors

    def restart(self, key: Array, data: Data) -> Params:
        """Perturb the two matrices of `init`."""
        start, n = self.init(key, data), self.state_dim
        draws = 0.3 * jax.random.normal(key, (n + data.values.shape[1], n), data.values.dtype)
        return start.replace(
            transition_matrix=0.7 * start.transition_matrix + draws[:n] / math.sqrt(n),
            observation_matrix=start.observation_matrix + draws[n:],
        )

    def imagine(self, prior: PseudoObservations, previous: Params) -> StateSpaceStatistics:
        pairs = zip(_to_conditionals(prior.center), _to_conditionals(prior.rows), strict=True)
        stats = [
            RegressionStatistics.from_prior(mode.covariance, rows.covariance, mode.matrix.shape[1])
            for mode, rows in pairs
        ]
        return StateSpaceStatistics(*stats)

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        """A prior on the observation noise bounds the likelihood, and is invariant to the basis."""
        center = make_default_weak_prior(self, data).center
        return PseudoObservations.from_center(center, default_rows=0, observation_covariance=1)

    # Fields

    @property
    def separable_fields(self) -> tuple[str, ...]:
        return tuple(self.Params.domains)

    @property
    def constants(self) -> Mapping[str, bool]:
        if self.fit_initial_covariance:
            return {}
        if self._is_scale_free:
            return {"initial_covariance": True, "transition_covariance": True}
        return {"initial_covariance": True}

    def with_fixed_entries(self, masks: Mapping[str, np.ndarray]) -> Self:
        compatible_with_any_basis = {"observation_covariance"}
        if not self.fit_initial_covariance:
            compatible_with_any_basis.add("initial_covariance")
        return self.replace(
            _fully_fixed_fields=tuple(name for name, mask in masks.items() if mask.all()),
            _is_basis_free=masks.keys() <= compatible_with_any_basis,
            _is_scale_free=not masks.keys() & {"observation_matrix", "transition_covariance"},
        )

    def unidentified(self, params: Params) -> list[Params]:
        """Return the infinitesimal changes of the state's basis."""
        if not self._is_basis_free:
            return []
        m, v, a, q, c, r = params.as_dict().values()
        generators = jnp.eye(len(a) ** 2, dtype=a.dtype).reshape(-1, *a.shape)  # (n², n, n)
        if not self.fit_initial_covariance:  # only rotations preserve the constant fields
            upper_indices = np.ravel_multi_index(np.triu_indices(len(a), 1), a.shape)
            generators = (generators - generators.mT)[upper_indices] @ invert(q)[0][None]
        return [
            self.Params(g @ m, g @ v + v @ g.T, g @ a - a @ g, g @ q + q @ g.T, -c @ g, 0 * r)
            for g in generators
        ]

    def align(self, params: Params, final: Params, reference: Params, fixed: Params) -> Params:
        """Change the basis of the state."""
        return find_basis_change(final, reference, fixed).apply(params)

    # Units and precision

    def units(self, data: Data) -> Units:
        return Units(scale=Units.standard(data).scale)

    def convert(self, params: Params, units: Units) -> Params:
        """Scale the state by the geometric mean of the scales, so a local level keeps c = 1."""
        m, v, a, q, c, r = params.as_dict().values()
        scale = jnp.broadcast_to(units.scale, len(r))[:, None]
        state_scale = jnp.exp(jnp.log(scale).mean())
        return self.Params(
            initial_mean=m / state_scale,
            initial_covariance=v / state_scale**2,
            transition_matrix=a,
            transition_covariance=q / state_scale**2,
            observation_matrix=c * state_scale / scale,
            observation_covariance=r / scale / scale.T,
        )

    def get_q_log_jacobian(self, units: Units, data: Data) -> Array:
        n, d = self.state_dim, data.values.shape[1]
        cell_weights = n * data.weights + d * _get_observation_weights(data)
        return -cell_weights.sum() * jnp.log(units.scale).mean()

    def rounding(self, params: Params, units: Units) -> Array:
        """A fit is degenerate if it predicts an observation exactly."""
        m, v, _, q, c, r = params.as_dict().values()
        magnitude = (1 + abs(c) @ abs(m))[None]  # (1, d)
        eps = jnp.finfo(magnitude.dtype).eps
        from_state = jnp.stack([transform_covariance(c, v), transform_covariance(c, q)])
        precision = diagonal(invert(r[None] + from_state)[0])  # (2, d): first and later steps
        rounding_variance = units.get_rounding_variance(magnitude[0])[None]
        errors = eps * magnitude * precision**0.5 + rounding_variance * precision
        # The M step of `observation_matrix` uses residuals, which are near 0 if the noise is small.
        signal_to_noise = diagonal(transform_covariance(c, q)) * diagonal(invert(r)[0])
        errors += jnp.minimum(eps * signal_to_noise, 1e-6)[None]
        return sum(map(estimate_covariance_rounding_error, (v, q, r)), errors.sum())

    # Sizes and validation

    def n_columns(self, params: Params) -> int:
        return jnp.shape(params.observation_matrix)[-2]

    def diagnose(self, data: Data) -> ValidationIssue | None:
        return diagnose_columns(data.values, correlated=True, common_scale=False)


def _to_conditionals(params: LinearGaussianSSM.Params) -> tuple[LinearGaussian, ...]:
    """Return the model's three regressions, in the order of `StateSpaceStatistics`."""
    return (
        LinearGaussian(params.initial_mean[:, None], params.initial_covariance),
        LinearGaussian(params.transition_matrix, params.transition_covariance),
        LinearGaussian(params.observation_matrix, params.observation_covariance),
    )


def _compute_initial_statistics(
    initial_mean: Array, data: Data, smoothed: _SmoothedMoments
) -> RegressionStatistics:
    weights = jnp.where(first_rows(data), data.weights, 0)
    residuals = smoothed.means - initial_mean[None]
    return RegressionStatistics(
        weight=weights.sum(),
        gram=weights.sum()[None, None],
        cross=(weights @ residuals)[:, None],
        scatter=_sum_second_moments(weights, residuals, residuals, smoothed.covariances),
    )


def _compute_transition_statistics(
    transition_covariance: Array, data: Data, smoothed: _SmoothedMoments
) -> RegressionStatistics:
    weights = jnp.where(last_rows(data), 0, data.weights)
    x, noise, noise_factor = smoothed.means, smoothed.noise_means, root_of(transition_covariance)
    whitened_cross = _sum_second_moments(weights, noise, x, smoothed.cross_covariances)
    whitened_scatter = _sum_second_moments(weights, noise, noise, smoothed.noise_covariances)
    return RegressionStatistics(
        weight=weights.sum(),
        gram=_sum_second_moments(weights, x, x, smoothed.covariances),
        cross=product(noise_factor, whitened_cross),
        scatter=transform_covariance(noise_factor, whitened_scatter),
    )


def _compute_observation_statistics(
    errors: _ObservationErrors, data: Data, smoothed: _SmoothedMoments
) -> RegressionStatistics:
    weights, x = _get_observation_weights(data), smoothed.means
    term_weights, covariances = weights, smoothed.covariances
    if data.complete:  # every step has the same slopes, so average the covariances first
        term_weights = weights.sum()[None]
        covariances = safe_divide(jnp.tensordot(weights, covariances, 1), weights.sum(), 0)[None]
    weighted_errors = errors.means.T * weights[None]  # (d, rows)
    error_covariances = errors.covariances + transform_covariance(errors.slopes, covariances)
    cross_correction = jnp.tensordot(term_weights, product(errors.slopes, covariances), 1)
    return RegressionStatistics(
        weight=weights.sum(),
        gram=_sum_second_moments(weights, x, x, smoothed.covariances),
        cross=weighted_errors @ x - cross_correction,
        scatter=weighted_errors @ errors.means + jnp.tensordot(term_weights, error_covariances, 1),
    )


def _sum_second_moments(weights: Array, a: Array, b: Array, covariances: Array) -> Array:
    """Return the weighted sum of E[a bᵀ], from (rows, n) means and (rows, n, n) covariances."""
    return jnp.tensordot(weights, a[:, :, None] * b[:, None] + covariances, 1)


def _get_observation_weights(data: Data) -> Array:
    """Return the weights, with 0 for a step with no observed cell. Q does not impute it."""
    return jnp.where(jnp.isnan(data.values).all(1), 0, data.weights)


def _find_principal_subspace(moments: Array, rank: int) -> Array:
    """Return (d, rank) approximate leading eigenvectors of `moments`, by subspace iteration."""

    def iterate_basis(_: Array, basis: Array) -> Array:
        return decompose_lq((moments @ basis + 0.1 * basis).T)[1].T

    start = jnp.asarray(np.random.default_rng(0).random((len(moments), rank)), moments.dtype)
    return jax.lax.fori_loop(0, _SUBSPACE_ITERATIONS, iterate_basis, start)
