"""Damped Anderson acceleration with restarts: DAAREM (Henderson and Varadhan, 2019)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.accelerators.base import Accelerator
from jaxem.core.linalg import invert
from jaxem.core.step import Step


class AndersonState(NamedTuple):
    image_differences: Array  # (order, size), between successive images
    residual_differences: Array  # (order, size), between their residuals
    stored_count: Array
    success_count: Array


class Anderson(Accelerator):
    """DAAREM (Henderson and Varadhan, 2019), except that no fall in the objective is accepted.

    It combines recent images so as to cancel the residual. The damping decreases as it succeeds.

    Attributes:
        order: the number of differences that are stored before it restarts.
        base: the mixing coefficients keep the fraction
            ``1 / (1 + base ** (half_life - successes))`` of their squared length.
        half_life: see `base`.
    """

    order: int = 6
    base: float = 1.2
    half_life: float = 25.0

    def init(self, size: int) -> AndersonState:
        zeros = jnp.zeros((min(self.order, -(-size // 2)), size))
        return AndersonState(zeros, zeros, jnp.int32(0), jnp.zeros(()))

    def propose(self, state: AndersonState, step: Step) -> tuple[Array, AndersonState]:
        current, previous, order = step.current, step.previous, len(state.image_differences)
        is_usable = step.accepted & jnp.isfinite(previous.objective)
        slot, rows = state.stored_count % order, jnp.arange(order, dtype=jnp.int32)[:, None]

        def store_difference(differences: Array, new: Array) -> Array:
            updated = jnp.where(rows == slot, new, jnp.where(rows < slot, differences, 0))
            return jnp.where(is_usable, updated, differences)

        images = store_difference(state.image_differences, current.image - previous.image)
        residuals = store_difference(
            state.residual_differences, current.residual - previous.residual
        )
        increment = jnp.where(step.accepted, jnp.where(step.plain, 0.0, 1.0), -order / 2)
        successes = state.success_count + increment
        successes = jnp.clip(successes, -2 * self.half_life, 4 * self.half_life)

        fraction = 1 / (1 + self.base ** (self.half_life - successes))
        coefficients = _solve_damped(
            residuals @ residuals.T, residuals @ current.residual, fraction
        )
        stored_count = state.stored_count + is_usable.astype(jnp.int32)
        point = jnp.where(is_usable, current.image - coefficients @ images, step.plain_step)
        return point, AndersonState(images, residuals, stored_count, successes)


def _solve_damped(gram: Array, right_side: Array, fraction: Array) -> Array:
    """Return the ridge solution whose squared length is `fraction` of the undamped solution's."""
    min_ridge = jnp.finfo(gram.dtype).eps ** 0.75 * jnp.trace(gram)

    def update_ridge(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ridge, target, _solution = carry
        inverse = invert(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype))[0]
        solution = inverse @ right_side
        squared_length = solution @ solution
        target = jnp.where(target > 0, target, fraction * squared_length)
        # Newton's method on the reciprocal of the length, which is nearly linear in the ridge.
        excess = jnp.sqrt(squared_length / target) - 1
        ridge += excess * squared_length / (solution @ inverse @ solution)
        return jnp.maximum(ridge, min_ridge), target, solution

    carry = min_ridge, jnp.zeros_like(min_ridge), right_side
    return jax.lax.fori_loop(0, 4, update_ridge, carry)[2]
