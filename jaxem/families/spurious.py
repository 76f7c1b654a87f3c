"""The rule by which a continuous component is spurious: it is narrow, and rests on few rows.

A density is unbounded near a collapse, so any chance alignment of a few rows gives a local maximum
(McLachlan and Peel, 2000, section 3.10). Probabilities are bounded, so discrete families have none.
"""

import jax.numpy as jnp
from jax import Array

_MIN_VARIANCE_RATIO = 1e-3
_CHANCE_MARGIN = 4


def get_min_variance_ratios(counts: Array, column_count: int, dimension: int) -> Array:
    """Return the (k,) fractions of the pooled variance below which components are spurious.

    Args:
        counts: (k,) expected row counts.
        column_count: the number of location parameters of a component.
        dimension: how many of them can combine to make one variance small.
    """
    # m rows from the pooled covariance have a smallest variance ratio of about (1 - √(d / m))².
    expected = jnp.maximum(1 - jnp.sqrt(dimension / counts), 0) ** 2
    ratios = jnp.where(counts < 3 * (dimension + 1), expected / _CHANCE_MARGIN, 0)
    return jnp.where(counts < 10 * (column_count + 1), jnp.maximum(ratios, _MIN_VARIANCE_RATIO), 0)


def find_narrow_components(
    variances: Array, counts: Array, column_count: int, dimension: int
) -> Array:
    """Apply `get_min_variance_ratios` to each column of (k, columns) `variances`."""
    pooled = (counts / counts.sum()) @ variances
    ratios = get_min_variance_ratios(counts, column_count, dimension)
    return (variances < ratios[:, None] * pooled[None]).any(1)
