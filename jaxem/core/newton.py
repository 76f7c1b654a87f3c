"""A damped Newton solver for every M step that has no closed form. It reads no rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.coordinates import Coordinates
from jaxem.core.linalg import diagonal, product, whitener
from jaxem.core.params import Layout, is_in_domain

Arguments = TypeVar("Arguments")

MAX_COORDINATES = 2000
_MAX_ITERATIONS = 100


class _SolverState(NamedTuple):
    point: Array
    factor: Array  # F, where Fᵀ F is the inverse of the negative Hessian
    damping: Array
    iteration: Array
    is_stationary: Array  # the last step was undamped, and its gain was below rounding
    is_done: Array


def maximize(
    function: Callable[[Array, Arguments], Array],
    start: Array,
    arguments: Arguments,
    layout: Layout,
) -> Array:
    """Return the maximum of ``function(point, arguments)`` over the free entries, near `start`.

    Its derivative with respect to `arguments` and the fixed entries is implicit: it is that of one
    more Newton step from the solution, and not that of the iterations.
    """
    if not layout.n_coordinates:
        return start
    constant_start, constant_arguments = jax.lax.stop_gradient((start, arguments))
    coordinates = Coordinates.from_point(layout, constant_start)
    solution = _iterate(
        lambda point: function(point, constant_arguments), constant_start, coordinates, layout
    )
    point = layout.project(jnp.where(layout.free, solution.point, start))

    def retract(displacement: Array) -> Array:
        return layout.retract(point, coordinates.scatter(point, displacement))

    gradient = jax.grad(lambda x: function(retract(x), arguments))(coordinates.origin)
    step = _compute_step(solution.factor, gradient)
    return retract(step - jax.lax.stop_gradient(step))


def _compute_step(factor: Array, gradient: Array) -> Array:
    return product(factor.T, product(factor, gradient[:, None]))[:, 0]


def _iterate(
    function: Callable[[Array], Array], start: Array, coordinates: Coordinates, layout: Layout
) -> _SolverState:
    eps, origin = jnp.finfo(start.dtype).eps, coordinates.origin

    def retract(point: Array, displacement: Array) -> Array:
        return layout.retract(point, coordinates.scatter(point, displacement))

    def take_step(state: _SolverState) -> _SolverState:
        def evaluate_nearby(displacement: Array) -> Array:
            return function(retract(state.point, displacement))

        value, gradient = jax.value_and_grad(evaluate_nearby)(origin)
        curvature = -jax.hessian(evaluate_nearby)(origin)
        # Damping in proportion to the diagonal does not depend on the units.
        scale = abs(diagonal(curvature))
        ridge = jnp.where(scale > 0, (state.damping + 16 * eps) * scale, 1)
        factor = whitener(curvature + jnp.diag(ridge))
        step = _compute_step(factor, gradient)

        trial, noise = retract(state.point, step), 16 * eps * (abs(value) + 1)
        is_better = function(retract(trial, origin)) >= value - noise
        is_better &= is_in_domain(layout.unflatten(trial))
        is_stationary = (state.damping == 0) & (gradient @ step <= noise)
        decreased = jnp.where(state.damping > 1e-5, state.damping / 10, 0)
        increased = jnp.maximum(10 * state.damping, 1e-3)
        return _SolverState(
            point=jnp.where(is_better, trial, state.point),
            factor=jnp.where(jnp.isfinite(factor).all(), factor, state.factor),
            damping=jnp.where(is_better | is_stationary, decreased, increased),
            iteration=state.iteration + 1,
            is_stationary=is_stationary,
            # A second stationary step evaluates `factor` at the solution.
            is_done=(is_stationary & state.is_stationary) | ~jnp.isfinite(value),
        )

    def is_running(state: _SolverState) -> Array:
        return ~state.is_done & (state.iteration < _MAX_ITERATIONS)

    zero, false = jnp.zeros((), start.dtype), jnp.zeros((), bool)
    state = _SolverState(start, jnp.outer(origin, origin), zero, jnp.int32(0), false, false)
    return jax.lax.while_loop(is_running, take_step, state)
