"""SQUAREM (Varadhan and Roland, 2008)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core.accelerators.base import Accelerator
from jaxem.core.step import Step

_FIRST_STEP, _EXTRAPOLATE, _STABILIZE = range(3)


class SquaremState(NamedTuple):
    phase: Array
    max_length: Array
    length: Array  # of the latest extrapolation


class Squarem(Accelerator):
    """Squared extrapolation (Varadhan and Roland, 2008).

    A cycle is two plain steps, an extrapolation along them, and a stabilizing plain step. The
    objective is tested after that step, which recovers most of an extrapolation's loss.

    Attributes:
        growth: the factor by which the bound on the step length grows when an extrapolation
            reaches it, and shrinks when one is rejected.
    """

    growth: float = 4.0

    def init(self, size: int) -> SquaremState:
        return SquaremState(jnp.int32(_FIRST_STEP), jnp.ones(()) * self.growth, jnp.ones(()))

    def propose(self, state: SquaremState, step: Step) -> tuple[Array, SquaremState]:
        phase, max_length, length = state
        extrapolates, stabilizes = phase == _EXTRAPOLATE, phase == _STABILIZE
        continues = step.accepted | (stabilizes & jnp.isfinite(step.current.objective))

        r = step.previous.residual
        v = step.current.residual - r
        length = jnp.where(extrapolates, jnp.clip(step.secant, 1, max_length), length)
        extrapolation = step.previous.point + 2 * length * r + length**2 * v
        point = jnp.where(extrapolates & (length > 1), extrapolation, step.current.image)

        is_at_bound = extrapolates & (length == max_length)
        max_length = jnp.where(is_at_bound, max_length * self.growth, max_length)
        max_length = jnp.where(continues, max_length, jnp.maximum(max_length / self.growth, length))
        phase = jnp.where(continues, (phase + 1) % 3, _EXTRAPOLATE)
        return jnp.where(continues, point, step.plain_step), SquaremState(phase, max_length, length)
