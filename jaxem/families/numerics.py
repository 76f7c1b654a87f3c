"""Small numerical helpers that families and models share."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

LOG_2PI = math.log(2 * math.pi)


def safe_divide(total: ArrayLike, count: Array, default: ArrayLike) -> Array:
    """Return ``total / count``, or `default` where `count` is 0."""
    return jnp.where(count > 0, total / jnp.where(count > 0, count, 1), default)


def smooth_assignments(groups: Array) -> Array:
    """Give every group some weight on every row, so that no start gives a row zero density."""
    return 0.9 * groups + 0.1 * groups.mean(0, keepdims=True)


def bound_cancellation_error(squared_shift: Array) -> Array:
    """Return what rounding can subtract from a variance whose mean has just moved this far.

    Adding it back keeps a distant start from appearing degenerate. It is 0 at a fixed point.
    """
    return 256 * float(jnp.finfo(squared_shift.dtype).eps) * squared_shift
