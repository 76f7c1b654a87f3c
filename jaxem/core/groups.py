"""Helpers for a model whose independent unit is a group or a sequence.

Such a model receives its rows sorted by group. `data.groups` numbers the groups from 0 in the order
of their labels, and each group's rows keep the order in which they were given. Rows of weight 0
come last and belong to no group.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.data import Data


def find_group_starts(groups: Array | None, row_count: int) -> Array:
    """Return a (rows,) mask of the rows at which a run of equal `groups` begins."""
    if groups is None:
        return jnp.arange(row_count) == 0
    return jnp.append(True, groups[1:] != groups[:-1])


def first_rows(data: Data) -> Array:
    """Return a (rows,) mask of each group's first row. A row of weight 0 counts as a group."""
    return find_group_starts(data.groups, len(data.weights)) | (data.weights == 0)


def last_rows(data: Data) -> Array:
    """Return a (rows,) mask of each group's last row. A row of weight 0 counts as a group."""
    return jnp.append(first_rows(data)[1:], True)


def total_by_group(terms: Array, data: Data) -> Array:
    """Return the (groups, ...) sums of (rows, ...) `terms`. Sums past the last group are 0."""
    group_count = data.max_group_count or len(terms)
    return jax.ops.segment_sum(terms, data.groups, group_count, indices_are_sorted=True)


def of_own_group(results: Array, data: Data) -> Array:
    """Return for each row the entry of its group in the (groups, ...) `results`."""
    return jnp.take(results, data.groups, axis=0, mode="clip")


def weights_of_groups(data: Data) -> Array:
    """Return the (groups,) weights."""
    return total_by_group(jnp.where(first_rows(data), data.weights, 0), data)
