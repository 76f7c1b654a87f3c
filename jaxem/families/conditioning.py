"""The distribution of a Gaussian vector given its observed cells, which may have known noise.

Rows lie on the last axis, and each row has its own pattern of missing cells.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.loops import run_short_loop
from jaxem.families.numerics import LOG_2PI

_MAX_UNROLLED_COLUMNS = 3


class Conditional(NamedTuple):
    """Each row's posterior. Its observed cells have log-density -(distance + normalizer) / 2."""

    shift: Array  # (d, rows): the conditional mean minus the unconditional mean
    covariance: Array  # (d, d, rows), or its (d, rows) diagonal
    distance: Array  # (rows,): the squared Mahalanobis distance of the observed cells
    normalizer: Array  # (rows,): log det(2π · the covariance of the observed cells)


class _Observation(NamedTuple):
    """The terms with which one observed coordinate updates a `Conditional`."""

    cross_covariance: Array  # (coordinates, rows)
    innovation: Array  # (rows,)
    precision: Array  # (rows,)
    normalizer: Array  # (rows,)


def condition_on_observed(
    covariance: Array, residual: Array, is_observed: Array, noise: Array | None
) -> Conditional:
    """Return the posterior of the true values.

    Args:
        covariance: the (d, d) covariance of the true values, or its (d,) diagonal.
        residual: (d, rows) observations minus the mean, with 0 for a missing cell.
        is_observed: a (d, rows) mask.
        noise: (d, rows) variances or (d, d, rows) covariances of the measurement errors, or None.
    """
    d, is_dense = len(residual), covariance.ndim == 2
    zero_noise = jnp.zeros((d, 1), residual.dtype)
    if noise is not None and noise.ndim == 3:
        # Condition the joint vector (observations, true values) on its first d coordinates.
        dense = covariance if is_dense else jnp.diag(covariance)
        joint = jnp.tile(dense, (2, 2))[..., None] + jnp.pad(noise, [(0, d), (0, d), (0, 0)])
        posterior = _condition_sequentially(joint, residual, is_observed, zero_noise)
        true_covariance = posterior.covariance[d:, d:]
        if not is_dense:
            true_covariance = jnp.diagonal(true_covariance).T
        return posterior._replace(shift=posterior.shift[d:], covariance=true_covariance)

    noise = zero_noise if noise is None else noise
    if is_dense:
        return _condition_sequentially(covariance[..., None], residual, is_observed, noise)
    prior_variance = covariance[:, None]
    precision, normalizer = _invert_variance(prior_variance + noise, is_observed)
    gain, distance = prior_variance * precision, (residual**2 * precision).sum(0)
    return Conditional(gain * residual, prior_variance * (1 - gain), distance, normalizer.sum(0))


def _invert_variance(variance: Array, is_observed: Array) -> tuple[Array, Array]:
    """Return the precision and the normalizer of each observation, with 0 for a missing one."""
    precision = jnp.where(is_observed, 1 / variance, 0)
    return precision, jnp.where(is_observed, LOG_2PI + jnp.log(variance), 0)


def _condition_sequentially(
    covariance: Array, residual: Array, is_observed: Array, noise: Array
) -> Conditional:
    """Condition on the first d coordinates one at a time, which needs no matrix inverse."""
    d, coordinate_count = len(residual), len(covariance)

    def read_observation(index: int | Array, state: Conditional) -> _Observation:
        j, is_in_range = index % d, index < d
        cross_covariance = state.covariance[j]
        # The read after the last coordinate is unused, but its derivative must not be 0 / 0.
        variance = jnp.where(is_in_range, cross_covariance[j] + noise[j], 1)
        innovation = residual[j] - state.shift[j]
        return _Observation(
            cross_covariance, innovation, *_invert_variance(variance, is_observed[j])
        )

    # Each observation is read one iteration early, because XLA does not vectorize an update that
    # slices its own input.
    def apply_observation(
        index: int | Array, carry: tuple[Conditional, _Observation]
    ) -> tuple[Conditional, _Observation]:
        state, (cross_covariance, innovation, precision, normalizer) = carry
        gain = cross_covariance * precision[None]
        state = Conditional(
            state.shift + gain * innovation[None],
            state.covariance - gain[:, None] * cross_covariance[None],
            state.distance + innovation**2 * precision,
            state.normalizer + normalizer,
        )
        return state, read_observation(index + 1, state)

    # Under `shard_map`, the initial carry must vary over the same devices as the inputs.
    zeros = jnp.zeros_like(residual[0] + covariance[0, 0] + noise[0])  # (rows,)
    shift = jnp.tile(zeros, (coordinate_count, 1))
    prior = Conditional(shift, covariance + zeros[None, None], zeros, zeros)
    carry = prior, read_observation(0, prior)
    if d <= _MAX_UNROLLED_COLUMNS:
        return jax.lax.fori_loop(0, d, apply_observation, carry, unroll=True)[0]
    return run_short_loop(d, apply_observation, carry)[0]
