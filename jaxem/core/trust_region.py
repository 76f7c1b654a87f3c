"""The search for a better point along the steps of a quadratic model."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.quadratic_model import QuadraticModel

_MAX_STEP_ATTEMPTS, _MAX_ESCAPE_ATTEMPTS, _MAX_CORRECTIONS = 12, 10, 6
_MAX_ESCAPE_LENGTH = 16
_MIN_GAP_MARGIN = 2
_DAMPING_GRID = 2.0 ** np.arange(-44, 40)


class Trial(NamedTuple):
    """The objective at the step `z`, and its (P,) gradient.

    The objective is -inf outside the domain or at a collapse, and NaN where it is undefined.
    """

    z: Array
    point: Array
    objective: Array
    gradient: Array


class Search(NamedTuple):
    """The state of `search_trust_region`.

    Attributes:
        trial: the best point of the latest attempt.
        is_found: whether it is better than the origin.
        is_blocked: whether any objective was -inf.
        is_undefined: whether any was NaN, as beyond a bound that no domain declares.
        radius: the length of the next attempt, or of the next iteration's.
        evaluation_count: the passes over the data.
    """

    trial: Trial
    is_found: Array
    is_blocked: Array
    is_undefined: Array
    radius: Array
    evaluation_count: Array
    attempt_count: Array
    correction_count: Array


def get_min_curvature(model: QuadraticModel) -> float:
    """Return the curvature below which a direction is not identified to working precision."""
    return float(jnp.finfo(model.curvatures.dtype).eps) ** 0.625


def get_flat_curvature(model: QuadraticModel) -> float:
    """Return the curvature below which higher derivatives can hide an ascent."""
    return float(jnp.finfo(model.curvatures.dtype).eps) ** 0.25


def estimate_gap(model: QuadraticModel, step_count: Array) -> Array:
    """Return half the squared Newton decrement, with a margin for a model that is not exact.

    The margin grows where the model holds for only a small part of the remaining path: along flat
    directions, and after many steps.
    """
    curvatures = abs(model.curvatures) + get_min_curvature(model)
    margins = _MIN_GAP_MARGIN + curvatures ** (-1 / 3) / 2 + step_count.astype(curvatures.dtype)
    return (margins * model.slopes**2 / curvatures).sum() / 2 + model.omitted_gain


def find_escape_direction(model: QuadraticModel) -> Array:
    """Return the (m,) unit step along which a stationary point is most likely not a maximum."""
    floor = get_min_curvature(model)
    weights = jnp.where(
        model.curvatures < get_flat_curvature(model), floor + abs(model.curvatures), 0
    )
    weights = jnp.where(model.slopes < 0, -weights, weights)
    return weights / jnp.linalg.norm(weights)


def _compute_newton_step(model: QuadraticModel, radius: Array) -> Array:
    """Return the least damped Newton step within `radius`. Negative curvatures are reflected."""
    damping = jnp.asarray(_DAMPING_GRID, radius.dtype)[:, None]
    curvatures = abs(model.curvatures) + get_min_curvature(model)
    steps = model.slopes[None] / (curvatures[None] + damping)
    return steps[((steps[:-1] ** 2).sum(1) > radius**2).sum()]


def search_trust_region(
    model: QuadraticModel,
    evaluate: Callable[[Array], Trial],
    point: Array,
    radius: Array,
    min_gain: Array,
    noise: Array,
    is_stationary: Array,
    is_needed: Array,
) -> Search:
    """Shorten a step until it raises the objective.

    Args:
        model: the quadratic model.
        evaluate: returns the trial at an (m,) step.
        point: the flat parameters at the origin.
        radius: the maximum length of the first Newton step.
        min_gain: what a step must gain to leave a stationary point, or near an undeclared bound.
        noise: the rounding error of the objective.
        is_stationary: whether to search along `find_escape_direction`, and not a Newton step.
        is_needed: false to evaluate nothing.
    """
    escape_direction = find_escape_direction(model)
    escape_length = jnp.minimum(jnp.sqrt(2 / abs(model.curvatures[0])), _MAX_ESCAPE_LENGTH)
    max_attempts = jnp.where(is_stationary, jnp.int32(_MAX_ESCAPE_ATTEMPTS), _MAX_STEP_ATTEMPTS)

    def is_searching(search: Search) -> Array:
        return is_needed & ~search.is_found & (search.attempt_count < max_attempts)

    def try_step(search: Search) -> Search:
        # Both signs are tried, because the first nonzero derivative may be the third.
        escape = escape_direction * escape_length * (-1 / 3) ** search.attempt_count.astype(float)
        step = jnp.where(is_stationary, escape, _compute_newton_step(model, search.radius))
        length = jnp.linalg.norm(step)
        expected_gain = step @ (model.slopes - model.curvatures * step / 2)

        # A long step leaves a curved ridge. A correction returns to it along the steep directions.
        damping = jnp.sqrt(abs(expected_gain)) / length / 8

        def compute_correction(trial: Trial) -> tuple[Array, Array]:
            slopes = model.project_gradient(trial.gradient)
            inverse = 1 / (abs(model.curvatures) + damping)
            # An escape keeps its length, because the model has no maximum along it.
            along = step * ((inverse * step) @ slopes) / ((inverse * step) @ step)
            correction = inverse * (slopes - jnp.where(is_stationary, along, 0))
            return trial.z + correction, correction @ slopes / 2

        corrected, _ = compute_correction(search.trial)
        is_first = search.correction_count == 0
        trial = evaluate(jnp.where(is_first, step, corrected))
        is_improved = is_first | (trial.objective > search.trial.objective)
        is_blocked = search.is_blocked | jnp.isinf(trial.objective)
        is_undefined = search.is_undefined | jnp.isnan(trial.objective)
        trial = jax.tree.map(lambda *x: jnp.where(is_improved, *x), trial, search.trial)

        gain = trial.objective - model.objective
        is_below_noise = (expected_gain < noise) & (gain > -noise) & (search.attempt_count == 0)
        is_better = jnp.where(
            is_stationary | is_undefined, gain > min_gain, (gain > noise) | is_below_noise
        )
        has_sufficient_gain = is_better & ((gain > 0.7 * expected_gain) | is_below_noise)
        # Off the ridge, the next Hessian would overstate the curvature along it.
        max_shortfall = jnp.maximum(jnp.minimum(expected_gain, 1) ** 2 / 100, 4 * noise)
        is_corrected = compute_correction(trial)[1] > max_shortfall
        is_corrected &= is_improved & jnp.isfinite(gain)
        is_corrected &= search.correction_count < _MAX_CORRECTIONS
        radius = jnp.where(
            has_sufficient_gain, jnp.maximum(search.radius, 3 * length), search.radius
        )
        radius = jnp.where((gain > expected_gain / 4) | is_below_noise, radius, length / 3)
        return Search(
            trial=trial,
            is_found=is_better & ~is_corrected,
            is_blocked=is_blocked,
            is_undefined=is_undefined,
            radius=jnp.where(is_corrected | is_stationary, search.radius, radius),
            evaluation_count=search.evaluation_count + 1,
            attempt_count=search.attempt_count + (~is_corrected).astype(jnp.int32),
            correction_count=jnp.where(is_corrected, search.correction_count + 1, 0),
        )

    origin = Trial(0 * model.slopes, point, model.objective, 0 * model.scale)
    false, zero = jnp.zeros((), bool), jnp.int32(0)
    search = Search(origin, false, false, false, radius, zero, zero, zero)
    return jax.lax.while_loop(is_searching, try_step, search)
