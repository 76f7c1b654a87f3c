"""The default accelerator of `MixtureProportions`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core import linalg
from jaxem.core.accelerators import Accelerator
from jaxem.core.step import Step

_CENTERING_PARAMETER = 0.1  # the barrier parameter, relative to the mean complementarity
_FRACTION_TO_BOUNDARY = 0.98
_MIN_STEP_SCALE = 1 / 16


class InteriorPointState(NamedTuple):
    """The state of `InteriorPoint`.

    Attributes:
        multipliers: (k,) Lagrange multipliers of w ≥ 0, or 0 where they must be initialized.
        step_scale: the fraction of the Newton step to take. It is halved after a rejection.
    """

    multipliers: Array
    step_scale: Array


class InteriorPoint(Accelerator):
    """Primal-dual Newton steps that maximize ``log-likelihood - n Σ w`` over weights w ≥ 0.

    On a grid of similar components most weights are 0 at the maximum. EM then has as many slow
    directions as components, which is too many for extrapolation. See Koenker and Mizera (2014)
    for the problem, and Nocedal and Wright (2006, chapter 19) for the method.
    """

    def init(self, size: int) -> InteriorPointState:
        return InteriorPointState(jnp.zeros(size), jnp.ones(()))

    def propose(self, state: InteriorPointState, step: Step) -> tuple[Array, InteriorPointState]:
        weights, stats, scale = step.current.point, step.stats, state.step_scale
        gradient, is_positive = stats.gradient - stats.weight, weights > 0
        initial_multipliers = abs(gradient) + 0.1 * abs(gradient).mean()
        multipliers = jnp.where(state.multipliers > 0, state.multipliers, initial_multipliers)
        barrier = _CENTERING_PARAMETER * (weights * multipliers).mean()

        # Solve the perturbed KKT conditions for the positive weights. The others stay at 0.
        divisor = jnp.where(is_positive, weights, 1)
        ridge = 16 * jnp.finfo(weights.dtype).eps * linalg.diagonal(stats.curvature)
        barrier_curvature = jnp.where(is_positive, multipliers / divisor + ridge, 1)
        curvature = jnp.where(is_positive[None] & is_positive[:, None], stats.curvature, 0)
        primal_step = linalg.solve(
            curvature + jnp.diag(barrier_curvature),
            jnp.where(is_positive, gradient + barrier / divisor, 0),
        )
        dual_step = (barrier - multipliers * primal_step) / divisor - multipliers
        dual_step = jnp.where(is_positive, dual_step, 0)

        proposal = weights + scale * _find_max_step_length(weights, primal_step) * primal_step
        multipliers += scale * _find_max_step_length(multipliers, dual_step) * dual_step
        adapted_scale = jnp.where(step.accepted, jnp.minimum(2 * scale, 1), scale / 2)
        next_state = InteriorPointState(
            multipliers=jnp.where(step.accepted, multipliers, 0),
            step_scale=jnp.maximum(jnp.where(step.plain, scale, adapted_scale), _MIN_STEP_SCALE),
        )
        return jnp.where(step.accepted, proposal, step.plain_step), next_state


def _find_max_step_length(point: Array, direction: Array) -> Array:
    """Return the fraction of `direction`, at most 1, that keeps every entry of `point` positive."""
    return jnp.where(direction < 0, -_FRACTION_TO_BOUNDARY * point / direction, 1).min(initial=1)
