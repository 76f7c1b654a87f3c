"""Quasi-Newton acceleration (Zhou, Alexander and Lange, 2011)."""

import jax.numpy as jnp
from jax import Array

from jaxem.core.accelerators.base import Accelerator
from jaxem.core.step import Step

SecantPairs = tuple[Array, Array]  # u and v, each (order, size)


class QuasiNewton(Accelerator):
    """Newton's method on θ = M(θ), from secant pairs (Zhou, Alexander and Lange, 2011).

    Two consecutive plain steps u and v show that the Jacobian of M maps u to v.

    Attributes:
        order: the number of such pairs that are stored.
    """

    order: int = 2

    def init(self, size: int) -> SecantPairs:
        zeros = jnp.zeros((min(self.order, size), size))
        return zeros, zeros

    def propose(self, state: SecantPairs, step: Step) -> tuple[Array, SecantPairs]:
        has_pair = step.plain & step.accepted & jnp.isfinite(step.previous.objective)
        u, v = (
            jnp.where(has_pair, jnp.concatenate([new[None], old[:-1]]), old)
            for new, old in zip((step.previous.residual, step.current.residual), state, strict=True)
        )
        # The ridge covers pairs that are not stored yet, or that repeat a direction.
        squared_lengths = (u * u).sum(1)
        ridge = jnp.where(squared_lengths > 0, jnp.finfo(u.dtype).eps ** 0.75 * squared_lengths, 1)
        coefficients = jnp.linalg.solve(u @ (u - v).T + jnp.diag(ridge), u @ u[0])
        return jnp.where(has_pair, step.previous.image + coefficients @ v, step.plain_step), (u, v)
