"""Random divisions of one group of rows into two, from which mixtures start and search.

Directions and thresholds come from rows that are drawn by cumulative weight. A split is therefore
invariant to the units and the order of the columns, and to replacing weights by repeated rows.
"""

from enum import IntEnum

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import linalg
from jaxem.families.kmeans import draw_row_indices

_MAX_WHITENED_COORDINATES = 64
_DIRECTION_COUNT, _LLOYD_STEP_COUNT = 4, 2
_NEIGHBOR_DRAW_COUNT = 6  # the nearest of these rows bounds a neighborhood
_TIE_TOLERANCE = 1e-6
DRAW_COUNT = 2 * _DIRECTION_COUNT + _NEIGHBOR_DRAW_COUNT


class SplitKind(IntEnum):
    """What distinguishes the two parts. All but the last are measured on whitened points."""

    BIMODAL = 0  # the side of a plane, across the most bimodal of several directions
    SCALE = 1  # the distance from the mean
    QUANTILE = 2  # the side of a plane, at a random quantile of a random projection
    NEIGHBORHOOD = 3  # the distance from a random row
    SPREAD = 4  # the distance from the mean, along a random direction
    TAIL = 5  # the distance from the mean, at a high quantile
    SEGMENT = 6  # the time, for sequences


def split_points(
    draws: Array, points: Array, weights: Array, times: Array | None, kind: Array
) -> Array:
    """Return a (rows,) mask of one part.

    Args:
        draws: `DRAW_COUNT` uniform random numbers.
        points: (coordinates, rows) points.
        weights: (rows,) weights of the group.
        times: (rows,) positions in a sequence, from 0 to 1; or None.
        kind: a `SplitKind`.
    """
    fractions = weights / weights.sum()
    z = _whiten_points(points, fractions)
    firsts, seconds, others = jnp.split(
        draw_row_indices(draws, weights), [_DIRECTION_COUNT, 2 * _DIRECTION_COUNT]
    )
    directions = (z[:, firsts] - z[:, seconds]).T  # (directions, coordinates)

    def find_bimodal_side() -> Array:
        return _project_on_bimodal_direction(z, fractions, directions) > _TIE_TOLERANCE

    def apply_threshold() -> Array:
        projection = directions[0] @ z
        center = jnp.where(kind == SplitKind.NEIGHBORHOOD.value, z[:, firsts[0]], 0)
        score = ((z - center[:, None]) ** 2).sum(0)
        score = jnp.where(kind == SplitKind.QUANTILE.value, projection, score)
        score = jnp.where(kind == SplitKind.SPREAD.value, abs(projection), score)
        if times is not None:
            score = jnp.where(kind == SplitKind.SEGMENT.value, times, score)
        quantiles = score[others]
        median = quantiles[:3].sum() - quantiles[:3].min() - quantiles[:3].max()
        nearest = jnp.where(quantiles > _TIE_TOLERANCE, quantiles, quantiles.max()).min()
        threshold = jnp.where(kind == SplitKind.NEIGHBORHOOD.value, nearest, median)
        threshold = jnp.where(kind == SplitKind.TAIL.value, quantiles.max(), threshold)
        return score > threshold + _TIE_TOLERANCE

    return jax.lax.cond(kind == SplitKind.BIMODAL.value, find_bimodal_side, apply_threshold)


def draw_row_factors(draw: Array, points: Array, weights: Array) -> Array:
    """Return (rows,) pseudorandom factors from 0 to 1, which are equal for equal rows."""
    z = _whiten_points(points, weights / weights.sum())
    row_index = draw_row_indices(draw[None], weights)[0]
    return jnp.cos(100 * jnp.sqrt(1 + ((z - z[:, row_index, None]) ** 2).sum(0))) ** 8


def _whiten_points(points: Array, fractions: Array) -> Array:
    """Return centered points of covariance I, or of mean variance 1 if that would be slow."""
    x = points - (points @ fractions)[:, None]
    x /= jnp.sqrt((x**2 @ fractions).mean() + jnp.finfo(x.dtype).tiny)
    if len(x) > _MAX_WHITENED_COORDINATES:
        return x
    ridge = 1e-6 * jnp.eye(len(x), dtype=x.dtype)  # indicators are linearly dependent
    return linalg.product(linalg.whitener((x * fractions[None]) @ x.T + ridge), x)


def _project_on_bimodal_direction(z: Array, fractions: Array, directions: Array) -> Array:
    """Improve `directions` by 2-means, and return the (rows,) distances from the best plane."""

    def take_lloyd_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        side = jnp.where(state[0] > _TIE_TOLERANCE, fractions[None], 0)  # (directions, rows)
        share = jnp.clip(side.sum(1, keepdims=True), 1e-9, 1 - 1e-9)
        difference = side @ z.T / (share * (1 - share))  # of the two means
        squared_length = (difference**2).sum(1, keepdims=True)
        offsets = linalg.product(difference, z) - (0.5 - share) * squared_length
        return offsets, (share * (1 - share) * squared_length)[:, 0]

    state = linalg.product(directions, z), jnp.zeros(len(directions), z.dtype)
    offsets, explained = jax.lax.fori_loop(0, _LLOYD_STEP_COUNT + 1, take_lloyd_step, state)
    return offsets[jnp.argmax(explained >= explained.max() - _TIE_TOLERANCE)]
