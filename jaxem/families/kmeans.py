"""k-means++ (Arthur and Vassilvitskii, 2007), which partitions the rows for a mixture's start.

Rows are drawn by cumulative weight, and near-ties go to the first candidate. The partition is
therefore invariant to a change of units, and to replacing weights by repeated rows.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

_TIE_RATIO = 1 + 1e-5  # a cost within this factor of the minimum is tied with it
_LLOYD_STEP_COUNT = 3


def draw_row_indices(uniform_draws: Array, weights: Array) -> Array:
    """Return a row index for each uniform draw, with probability proportional to `weights`."""
    cumulative = jnp.cumsum(weights)
    thresholds = uniform_draws[..., None] * cumulative[-1]
    is_below = jax.lax.broadcast_to_rank(cumulative, thresholds.ndim) <= thresholds
    return jnp.minimum(is_below.sum(-1), len(weights) - 1)


def assign_rows(costs: Array, weights: Array, labels: Array | None) -> Array:
    """Return (k, rows) weights, with each row in the group of its label or of its lowest cost."""
    k = len(costs)
    group_index = jnp.arange(k)[:, None]
    is_lowest = costs <= costs.min(0, keepdims=True) * _TIE_RATIO
    is_member = jnp.where(is_lowest, group_index, k - 1).min(0, keepdims=True) == group_index
    return apply_labels(jnp.where(is_member, weights[None], 0), weights, labels)


def apply_labels(groups: Array, weights: Array, labels: Array | None) -> Array:
    """Return the (k, rows) `groups` with each labeled row in its own group."""
    if labels is None:
        return groups
    is_own = labels[None] == jnp.arange(len(groups), dtype=labels.dtype)[:, None]
    return jnp.where(labels[None] >= 0, jnp.where(is_own, weights[None], 0), groups)


def partition_points(
    key: Array, points: Array, weights: Array, labels: Array | None, k: int, is_first_start: bool
) -> Array:
    """Return (k, rows) weights that put each point in one group.

    Args:
        key: a PRNG key.
        points: (coordinates, rows) points.
        weights: (rows,) weights.
        labels: (rows,) group indices, with -1 where the group is unknown; or None.
        k: the number of groups.
        is_first_start: whether to seed greedily and then take Lloyd steps. That gives the best
            single start, but the partitions vary too little to serve as restarts.
    """
    candidate_count = 2 + int(math.log(k)) if is_first_start else 1
    uniform_draws = jax.random.uniform(key, (k, candidate_count))

    def compute_distances(center: Array) -> Array:  # (rows,), squared
        return ((points - center[:, None]) ** 2).sum(0)

    def compute_distances_to_means(groups: Array) -> Array:  # (k, rows), squared
        return jax.vmap(compute_distances)(groups @ points.T / groups.sum(1, keepdims=True))

    def add_center(min_distances: Array, inputs: tuple[Array, Array | None]) -> tuple[Array, Array]:
        draws, labeled_distances = inputs
        is_first_center = jnp.isinf(min_distances[0])
        sampling_weights = jnp.where(is_first_center, weights, weights * min_distances)
        row_indices = draw_row_indices(draws, sampling_weights)
        candidates = jax.vmap(compute_distances, 1)(points[:, row_indices])
        costs = jnp.minimum(candidates, min_distances[None]) @ weights
        distances = candidates[jnp.argmax((costs <= costs.min() * _TIE_RATIO) | is_first_center)]
        if labeled_distances is not None:
            distances = jnp.where(jnp.isnan(labeled_distances), distances, labeled_distances)
        return jnp.minimum(distances, min_distances), distances

    def take_lloyd_step(_: int, groups: Array) -> Array:
        reassigned = assign_rows(compute_distances_to_means(groups), weights, labels)
        return jnp.where((reassigned.sum(1) > 0).all(), reassigned, groups)

    # A group with labeled rows is centered on their mean. Any other group has NaN distances here,
    # and its center is drawn.
    labeled_distances, min_distances = None, jnp.full_like(weights, jnp.inf)
    if labels is not None:
        labeled_groups = apply_labels(jnp.zeros((k, len(weights)), weights.dtype), weights, labels)
        labeled_distances = compute_distances_to_means(labeled_groups)
        min_distances = jnp.fmin(min_distances, jnp.nanmin(labeled_distances, axis=0))
    _, distances = jax.lax.scan(add_center, min_distances, (uniform_draws, labeled_distances))
    groups = assign_rows(distances, weights, labels)
    if not is_first_start:
        return groups
    return jax.lax.fori_loop(0, _LLOYD_STEP_COUNT, take_lloyd_step, groups)
