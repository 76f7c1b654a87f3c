"""Gaussian vectors in square-root form: ``mean + factor @ z``, where z ~ N(0, I).

Covariances are never subtracted or inverted, so they stay positive semidefinite, and rounding
errors grow only with the square root of their condition number.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import diagonal, product
from jaxem.core.loops import run_short_loop

_MAX_UNROLLED_ROWS = 4


def to_covariance(factor: Array) -> Array:
    """Return ``factor @ factor.T`` for (..., n, m)."""
    return product(factor, factor.mT)


def transform_covariance(matrix: Array, covariance: Array) -> Array:
    """Return ``matrix @ covariance @ matrix.T`` for (..., m, n) and (..., n, n)."""
    return product(product(matrix, covariance), matrix.mT)


def apply_matrix(matrix: Array, vector: Array) -> Array:
    """Return ``matrix @ vector`` for (..., m, n) and (..., n)."""
    return product(matrix, vector[..., None])[..., 0]


def compute_log_determinant(triangular: Array) -> Array:
    """Return the log-determinants of (..., n, n) triangular matrices with positive diagonals."""
    return reduce(jnp.add, jnp.moveaxis(jnp.log(diagonal(triangular)), -1, 0))


def decompose_lq(matrix: Array) -> tuple[Array, Array]:
    """Return L and Q with ``matrix = L @ Q``, for (n, m) with n ≤ m, by modified Gram-Schmidt.

    L is (n, n) and lower triangular, and Q is (n, m) with orthonormal rows.
    """
    size = len(matrix)
    indices = jnp.arange(size)

    def orthogonalize_against_row(
        j: int | Array, factors: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        lower, rows = factors
        inner_products = apply_matrix(rows, rows[j])
        inverse_norm = jax.lax.rsqrt(inner_products[j])
        column = jnp.where(indices >= j, inner_products * inverse_norm, 0)[:, None]
        unit_row = (rows[j] * inverse_norm)[None]
        rows = jnp.where(indices[:, None] == j, unit_row, rows - column * unit_row)
        return jnp.where(indices[None] == j, column, lower), rows

    factors = jnp.zeros((size, size), matrix.dtype), matrix
    if size > _MAX_UNROLLED_ROWS:
        return run_short_loop(size, orthogonalize_against_row, factors)
    for j in range(size):
        factors = orthogonalize_against_row(j, factors)
    return factors


def condition_standard_normal(observation_matrix: Array) -> tuple[Array, Array]:
    """Condition z ~ N(0, I) on an observation e ~ N(H @ z, I), for a (d, n) matrix H.

    Returns:
        The (n, d) gain K and the (n, n) triangular factor S of the posterior N(K @ e, S @ S.T).
    """
    n = observation_matrix.shape[1]
    identity = jnp.eye(n, dtype=observation_matrix.dtype)
    _, basis = decompose_lq(jnp.hstack([identity, observation_matrix.T]))
    factor = basis[:, :n].T
    return product(factor, basis[:, n:]), factor
