"""The (k, rows) weights from which a composite model starts: by division, or by split and merge."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.data import Data
from jaxem.families import splitting
from jaxem.families.capabilities import get_clustering_points
from jaxem.families.family import Family
from jaxem.families.kmeans import draw_row_indices
from jaxem.families.numerics import safe_divide

# Each call of a PRNG compiles slowly, so one draws all the numbers that a split needs.
_DRAW_COUNT = splitting.DRAW_COUNT + 2
_PERTURBATION_COUNT = 3  # in each cycle of moves
_MIN_INVERSE_TEMPERATURE = 0.02


class Splitter(NamedTuple):
    """Splits groups of the rows of `data`, on the natural scale of `family`.

    Attributes:
        times: (rows,) positions in a sequence, or None if the rows have no order.
    """

    family: Family
    data: Data
    times: Array | None

    @property
    def kind_count(self) -> int:
        return len(splitting.SplitKind) - (self.times is None)

    def divide_rows(self, key: Array, k: int, index: Array) -> Array:
        """Split k - 1 times. Each low value of `index` uses one `SplitKind` throughout."""
        draws = jax.random.uniform(key, (k, _DRAW_COUNT))

        def fill_group(target: Array, groups: Array) -> Array:
            random_kind = (draws[target, 0] * self.kind_count).astype(index.dtype)
            kind = jnp.where(index < self.kind_count, index, random_kind)
            return self._split_group(draws[target, 1:], groups, target, kind)

        groups = jnp.pad(self.data.weights[None], [(0, k - 1), (0, 0)])
        return jax.lax.fori_loop(1, k, fill_group, groups)

    def add_group(self, key: Array, groups: Array, index: Array) -> Array:
        """Return one more group. Successive values of `index` split with each `SplitKind`."""
        draws, target = jax.random.uniform(key, (_DRAW_COUNT - 1,)), jnp.asarray(len(groups))
        padded = jnp.pad(groups, [(0, 1), (0, 0)])
        return self._split_group(draws, padded, target, index % self.kind_count)

    def move_rows(self, key: Array, groups: Array, log_densities: Array, index: Array) -> Array:
        """Return a random change of the fitted `groups`, whose components have `log_densities`.

        Successive values of `index` merge and split with each `SplitKind`, and then perturb.
        """
        draws, weights = jax.random.uniform(key, (_DRAW_COUNT,)), self.data.weights
        kind = index % (self.kind_count + _PERTURBATION_COUNT)
        log_joint = _compute_log_joint(groups, log_densities)

        def merge_and_split() -> Array:
            target = draw_row_indices(draws[:1], 1 / (1 + _estimate_removal_losses(groups)))[0]
            merged = _merge_group(groups, log_joint, target)
            return self._split_group(draws[1:], merged, target, kind)

        def perturb() -> Array:
            """With few rows per parameter, a component fits its rows too well for any to leave."""
            points = get_clustering_points(self.family, self.data)
            factors = splitting.draw_row_factors(draws[1], points, weights)
            tempered = jax.nn.softmax(_MIN_INVERSE_TEMPERATURE ** draws[0] * log_joint, axis=0)
            return tempered * (weights * factors)[None]

        return jax.lax.cond(kind < self.kind_count, merge_and_split, perturb)

    def _split_group(self, draws: Array, groups: Array, target: Array, kind: Array) -> Array:
        """Move a part of a group, which is drawn by its size, to the empty group `target`."""
        source = draw_row_indices(draws[:1], groups.sum(1))[0]
        weights = groups[source]
        points = get_clustering_points(self.family, replace(self.data, weights=weights))
        is_moved = splitting.split_points(draws[1:], points, weights, self.times, kind)
        moved, indices = jnp.where(is_moved, weights, 0), jnp.arange(len(groups))[:, None]
        remaining = jnp.where(indices == source, (weights - moved)[None], groups)
        return jnp.where(indices == target, moved[None], remaining)


def remove_group(groups: Array, log_densities: Array, index: Array) -> Array:
    """Return one group less. Successive values of `index` remove more important ones."""
    target = jnp.argsort(_estimate_removal_losses(groups))[index % len(groups)]
    merged = _merge_group(groups, _compute_log_joint(groups, log_densities), target)
    indices = jnp.arange(len(groups) - 1)
    return merged[indices + (indices >= target).astype(int)]


def _compute_log_joint(groups: Array, log_densities: Array) -> Array:
    log_joint = log_densities + jnp.log(groups.sum(1, keepdims=True))
    return jnp.maximum(log_joint, jnp.finfo(log_joint.dtype).min)


def _estimate_removal_losses(groups: Array) -> Array:
    """Return the (k,) log-likelihoods that a mixture loses without each of its components."""
    weights, sizes = groups.sum(0), groups.sum(1)
    others = jnp.maximum(1 - safe_divide(groups, weights[None], 0), 1e-9)
    rescaling = sizes.sum() * jnp.log(jnp.maximum(1 - sizes / sizes.sum(), 1e-9))
    return jnp.maximum(rescaling - jnp.log(others) @ weights, 0)


def _merge_group(groups: Array, log_joint: Array, index: Array) -> Array:
    """Return `groups` with the rows of group `index` moved to the others that best explain them."""
    is_removed = (jnp.arange(len(groups)) == index)[:, None]
    shares = jax.nn.softmax(jnp.where(is_removed, -jnp.inf, log_joint), axis=0)
    return jnp.where(is_removed, 0, groups + shares * groups[index][None])
