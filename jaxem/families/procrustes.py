"""The orthogonal Procrustes problem (Schönemann, 1966)."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import invert, product

_HALLEY_ITERATION_COUNT = 40  # each triples a small singular value, and 3⁴⁰ > 1 / eps


def solve_procrustes(cross: Array) -> Array:
    """Return the orthogonal R that minimizes ``‖A @ R - B‖``, given the (n, n) ``cross = Aᵀ B``.

    R is the polar factor of `cross`, and keeps its block structure. It comes from Halley's
    iteration, because a batched SVD can deadlock; see `jaxem.core.linalg`.
    """
    identity, eps = jnp.eye(len(cross), dtype=cross.dtype), float(jnp.finfo(cross.dtype).eps)

    def take_halley_step(_: int, x: Array) -> Array:
        gram = product(x.T, x)
        return product(product(x, 3 * identity + gram), invert(identity + 3 * gram)[0])

    # The shift selects the identity on a null space, where every rotation is a solution.
    start = cross / abs(cross).max() + 64 * eps * identity
    rotation = jax.lax.fori_loop(0, _HALLEY_ITERATION_COUNT, take_halley_step, start)
    is_orthogonal = abs(product(rotation.T, rotation) - identity).max() < 1024 * eps
    return jnp.where(is_orthogonal, rotation, identity)
