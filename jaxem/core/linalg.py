"""Linear algebra on symmetric positive definite matrices. Any other matrix gives NaN.

Nothing here calls LAPACK on a batch. On a CPU, jaxlib's batched LAPACK calls wait on the thread
pool that runs them, and deadlock when as many run at once as there are cores.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from jaxem.core.loops import run_short_loop

_MAX_UNROLLED_SIZE = 4  # unrolled arithmetic fuses, and is faster than a loop or a matrix product
_MAX_ELIMINATION_SIZE = 96  # above this size, products of blocks are faster than elimination
_MAX_INLINED_SIZE = 1024  # above this size, each shape of block is traced only once


def product(a: Array, b: Array) -> Array:
    """Return ``a @ b`` for (..., n, m) and (..., m, p). Leading axes are broadcast."""
    rank = max(a.ndim, b.ndim)
    if (
        a.shape[-1] > _MAX_UNROLLED_SIZE
        and max(*a.shape[-2:], b.shape[-1]) > 2 * _MAX_UNROLLED_SIZE
    ):
        return jnp.matmul(a, b, precision="highest")
    a, b = jax.lax.broadcast_to_rank(a, rank), jax.lax.broadcast_to_rank(b, rank)
    terms = [a[..., :, j, None] * b[..., None, j, :] for j in range(a.shape[-1])]
    return sum(terms[1:], terms[0])


def dot(vector: Array, table: Array) -> Array:
    """Return ``vector @ table`` for (d,) and (d, rows)."""
    return product(vector[None], table)[0]


def constrain_row_major(table: Array) -> Array:
    """Make a CPU store (features, rows) in row-major order, so that later reads are contiguous."""
    return jax.lax.platform_dependent(
        table, cpu=lambda x: with_layout_constraint(x, Layout((0, 1))), default=lambda x: x
    )


def solve(matrix: Array, vector: Array) -> Array:
    """Return the solution x of ``matrix @ x = vector``, for (d, d) and (d,)."""
    return dot(vector, invert(matrix)[0])


def whitener(matrix: Array) -> Array:
    """Return the lower triangular W with ``W @ matrix @ W.T = I``, for (..., d, d)."""
    size = matrix.shape[-1]
    if size > _MAX_ELIMINATION_SIZE:
        half = size // 2
        whiten = jax.jit(whitener) if size > _MAX_INLINED_SIZE else whitener
        top = whiten(matrix[..., :half, :half])
        cross = product(matrix[..., half:, :half], top.mT)
        bottom = whiten(matrix[..., half:, half:] - product(cross, cross.mT))
        corner = -product(bottom, product(cross, top))
        return jnp.block([[top, jnp.zeros_like(corner.mT)], [corner, bottom]])

    row_index, column_index = jnp.arange(size)[:, None], jnp.arange(size)[None]

    # Gaussian elimination in place: a cleared column stores that column of the row operations.
    def eliminate_column(j: int | Array, reduced: Array) -> Array:
        pivot_row, is_below = reduced[..., j, None, :], row_index > j
        multiples = jnp.where(is_below, reduced[..., :, j, None] / pivot_row[..., j, None], 0)
        is_cleared = is_below & (column_index == j)
        return jnp.where(is_cleared, -multiples, reduced - multiples * pivot_row)

    if size > _MAX_UNROLLED_SIZE:
        matrix = run_short_loop(size - 1, eliminate_column, matrix)
    else:
        for j in range(size - 1):
            matrix = eliminate_column(j, matrix)
    operations = jnp.where(row_index > column_index, matrix, jnp.eye(size, dtype=matrix.dtype))
    return operations / jnp.sqrt(diagonal(matrix))[..., None]


def root_of(matrix: Array) -> Array:
    """Return the Cholesky factor: the lower triangular L with ``L @ L.T = matrix``."""
    return jnp.tril(product(matrix, whitener(matrix).mT))


def diagonal(matrix: Array) -> Array:
    """Return the diagonal of (..., d, d). It uses a slice, which XLA fuses, and not a gather."""
    size = matrix.shape[-1]
    return matrix.reshape(*matrix.shape[:-2], size * size)[..., :: size + 1]


def is_positive_definite(matrix: Array) -> Array:
    """Return whether each matrix of (..., d, d) is positive definite."""
    return jnp.isfinite(diagonal(whitener(matrix))).all(-1)


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of any symmetric (..., d, d)."""
    if matrix.shape[-1] == 1:
        return matrix[..., 0], jnp.ones_like(matrix)

    def decompose(matrix: Array) -> tuple[Array, Array]:
        eigenvectors, eigenvalues = jax.lax.linalg.eigh(matrix, symmetrize_input=False)
        return eigenvalues, eigenvectors

    one_at_a_time = jax.custom_batching.sequential_vmap(decompose)
    for _ in matrix.shape[:-2]:
        one_at_a_time = jax.vmap(one_at_a_time)
    return jax.lax.platform_dependent(jnp.nan_to_num(matrix), cpu=one_at_a_time, default=decompose)


@jax.custom_jvp
def invert(matrix: Array) -> tuple[Array, Array]:
    """Return the inverse of (..., d, d), and the logarithm of its determinant."""
    factor = whitener(matrix)
    return product(factor.mT, factor), -2 * jnp.log(diagonal(factor)).sum(-1)


@invert.defjvp
def _invert_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    inverse, log_determinant = invert(*primals)
    (change,) = tangents
    tangent = -product(product(inverse, change), inverse), (inverse * change).sum((-2, -1))
    return (inverse, log_determinant), tangent
