"""Newton iterations on the observed information, for runs whose EM steps do not show the gap.

EM's steps are small wherever most of the information is missing, however far the maximum is. The
loop therefore passes a run to this phase if it is slow, or if its convergence needs a verification.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.chart import Chart
from jaxem.core.loop import (
    MAX_ROUNDING_ERROR,
    Record,
    Settings,
    State,
    allocate_history,
    iterate_while,
    run_loop,
)
from jaxem.core.newton_policy import NewtonPolicy, NewtonState
from jaxem.core.params import Layout, is_in_domain
from jaxem.core.problem import Problem
from jaxem.core.quadratic_model import QuadraticModel, build_quadratic_model
from jaxem.core.spec import resolve_model
from jaxem.core.status import DIVERGED, NEEDS_NEWTON, NEEDS_PRECISION, RUNNING, Status
from jaxem.core.step import Evaluation
from jaxem.core.trust_region import (
    Search,
    Trial,
    estimate_gap,
    find_escape_direction,
    get_flat_curvature,
    get_min_curvature,
    search_trust_region,
)

_INITIAL_RADIUS = 4.0
_DIVERGENCE_INTERVAL = 32  # Newton steps, over which the growth of the parameters is measured
_MIN_DIVERGENT_GROWTH, _MIN_DIVERGENT_MAGNITUDE = 1.1, 30
_MIN_CONVEXITY = 0.1
_MAX_CONSECUTIVE_STEPS = 16
_MAX_NEWTON_STEPS = 300  # after these, Newton steps are as rare as failed verifications
_PRECISION_LIMIT = MAX_ROUNDING_ERROR / 256  # the rounding error at which constraints are active


def run_newton_phase(
    problem: Problem,
    state: State,
    settings: Settings,
    max_iterations: ArrayLike,
    history_length: int = 0,
) -> tuple[State, Record | None]:
    """Iterate until the run ends, returns to EM, or has made `max_iterations` iterations."""
    term_magnitude = problem.get_term_magnitude()

    @jax.jit  # so that `vmap` transforms it once, and not once for each enclosing loop
    def run_iteration(state: State) -> State:
        state = _run_iteration(problem, state, settings, term_magnitude)
        if history_length and resolve_model(problem.model).has_q:
            point = state.best.point
            stats, _ = problem.e_step(point)
            state = state._replace(q=problem.q(problem.m_step(stats, point), stats, point))
        return state

    return iterate_while(NEEDS_NEWTON, run_iteration, state, max_iterations, history_length)


def run_all_phases(
    problem: Problem, state: State, settings: Settings, history_length: int
) -> tuple[State, Record | None]:
    """Alternate between the loop of EM steps and the Newton phase, until the run ends."""
    Carry = tuple[State, Record | None]
    max_iterations = jnp.minimum(settings.max_steps, 2**31 - 2) + 1

    def run_phases(carry: Carry) -> Carry:
        state, history = carry
        for run_phase in (run_loop, run_newton_phase):
            previous_steps = state.n_steps
            state, record = run_phase(problem, state, settings, max_iterations, history_length)
            if history is not None:
                offsets = jnp.arange(history_length, dtype=jnp.int32) - previous_steps - 1
                history = jax.tree.map(partial(_merge_rows, offsets), history, record)
        return state, history

    if settings.newton is None:
        return run_loop(problem, state, settings, max_iterations, history_length)
    carry = state, allocate_history(state, history_length)
    return jax.lax.while_loop(lambda carry: carry[0].status == RUNNING, run_phases, carry)


def _merge_rows(offsets: Array, old_rows: Array, new_rows: Array) -> Array:
    is_new = (offsets >= 0).reshape(-1, *[1] * (old_rows.ndim - 1))
    return jnp.where(is_new, new_rows[offsets], old_rows)


class _Verdict(NamedTuple):
    """The result of one iteration's search, and what it implies for the run."""

    search: Search
    gap: Array  # by the Newton decrement
    is_converged: Array
    is_moved: Array
    is_collapsing: Array
    pass_count: Array


def _run_iteration(
    problem: Problem, state: State, settings: Settings, term_magnitude: Array
) -> State:
    policy, newton, dtype = settings.newton, state.newton_state, state.point.dtype
    assert policy is not None
    tol = jnp.asarray(settings.tol, dtype)
    verdict = _search_better_point(problem, state, policy, tol, term_magnitude)
    moved = _move_to(state, verdict.search, problem.layout)
    state = jax.tree.map(partial(jnp.where, verdict.is_moved), moved, state)

    continues = verdict.is_moved & policy.takes_steps & (newton.step_count < _MAX_NEWTON_STEPS)
    # EM follows a collapse much faster than a quadratic model can.
    continues &= ~verdict.is_collapsing & ((newton.step_count + 1) % _MAX_CONSECUTIVE_STEPS != 0)
    status = jnp.where(continues, jnp.int32(NEEDS_NEWTON), RUNNING)
    if settings.is_provisional:
        max_error = settings.get_max_rounding_error(float(jnp.finfo(dtype).eps))
        is_precise = problem.estimate_rounding_error(state.best.point) < max_error
        status = jnp.where(is_precise & verdict.search.is_found, status, NEEDS_PRECISION)
    status = jnp.where(verdict.is_converged, Status.CONVERGED.value, status)
    status = jnp.where(state.n_steps >= settings.max_steps, Status.MAX_STEPS.value, status)
    status = jnp.where(_is_diverging(newton, state.newton_state), DIVERGED, status)

    # Counts under another accelerator stay comparable with those of its published algorithm.
    pass_count = jnp.where(policy.takes_steps, verdict.pass_count, verdict.is_moved.astype("int32"))
    return state._replace(
        n_evaluations=state.n_evaluations + pass_count,
        status=status,
        distance=jnp.where(verdict.is_converged & (verdict.gap < tol), verdict.gap, state.distance),
        newton_state=state.newton_state._replace(
            next_step=state.n_steps + jnp.where(continues, 0, state.n_steps // 4 + 4),
            radius=jnp.where(continues, state.newton_state.radius, 0),
        ),
    )


def _search_better_point(
    problem: Problem, state: State, policy: NewtonPolicy, tol: Array, term_magnitude: Array
) -> _Verdict:
    """Search along the Newton step, or along the escape from a saddle if the run is stationary."""
    point, newton, eps = state.best.point, state.newton_state, float(jnp.finfo(tol.dtype).eps)
    magnitude = abs(state.best.objective) + term_magnitude
    # A variance at the precision limit cannot shrink further, however small `tol` is.
    is_at_precision_limit = problem.estimate_rounding_error(point) > _PRECISION_LIMIT
    unreachable_gain = jnp.where(is_at_precision_limit, magnitude * eps / _PRECISION_LIMIT, 0)
    chart = Chart(problem, point)
    model = build_quadratic_model(chart, tol, unreachable_gain)
    gap = estimate_gap(model, newton.step_count)
    is_stationary, noise = gap < tol, 16 * eps * magnitude

    needs_escape = _has_nonpositive_curvature(model, problem.layout)
    needs_escape &= policy.leaves_saddles | ~_is_stable_under_em(model)
    search = search_trust_region(
        model,
        jax.jit(lambda z: _evaluate_step(problem, chart, model, is_stationary, z)),
        point,
        radius=jnp.where(newton.radius > 0, newton.radius, _INITIAL_RADIUS),
        min_gain=jnp.maximum(tol / 256, noise),
        noise=noise,
        is_stationary=is_stationary,
        is_needed=jnp.where(is_stationary, needs_escape, jnp.isfinite(gap)),
    )
    # Where the derivatives are inaccurate or undefined, only EM's own estimate remains.
    is_converged = is_stationary | ((state.distance < tol) & ~search.is_blocked)
    if not resolve_model(problem.model).has_q:
        # A bound can lie at infinity, as for a logit. The objective is convex as the map leaves it.
        is_convex = is_stationary & (model.curvatures[0] < -_MIN_CONVEXITY)
        is_converged &= ~(is_convex & (state.best.relative_step > eps**0.5))
    may_move = jnp.where(is_stationary, policy.leaves_saddles, policy.takes_steps)
    return _Verdict(
        search=search,
        gap=gap,
        is_converged=is_converged & ~search.is_found,
        is_moved=search.is_found & may_move,
        is_collapsing=search.is_blocked & is_at_precision_limit & ~is_stationary,
        pass_count=model.pass_count + search.evaluation_count,
    )


def _evaluate_step(
    problem: Problem, chart: Chart, model: QuadraticModel, is_escape: Array, z: Array
) -> Trial:
    u = model.scale * (z @ model.vectors)
    # A flat parameter has a huge scale, which would carry an escape out of the local model.
    escape = u / (1 + (u / chart.magnitudes) ** 2)
    u = jnp.where(is_escape, escape, jnp.where(model.is_active, 0, u))
    point, (objective, gradient, _) = chart.get_point(u), chart.differentiate(u)
    is_valid = is_in_domain(problem.layout.unflatten(point))
    is_valid &= problem.estimate_rounding_error(point) < MAX_ROUNDING_ERROR
    if not resolve_model(problem.model).has_q:
        # The map may impose constraints that no domain declares, and would then undo the gain.
        objective = jnp.minimum(objective, problem.objective(problem.em_step(point)))
    objective = jnp.where(jnp.isfinite(objective), objective, jnp.nan)
    return Trial(z, point, jnp.where(is_valid, objective, -jnp.inf), gradient)


def _has_nonpositive_curvature(model: QuadraticModel, layout: Layout) -> Array:
    """Return whether a curvature is negative, or 0 in more directions than the model declares."""
    threshold = get_flat_curvature(model)
    flat_count = (model.curvatures < threshold).sum()
    return (model.curvatures[0] < -threshold) | (flat_count > layout.n_unidentified)


def _is_stable_under_em(model: QuadraticModel) -> Array:
    """Return whether a symmetry keeps plain EM from leaving a saddle in the interior."""
    direction = find_escape_direction(model)
    boundary_fraction = jnp.where(model.is_near_boundary, direction @ model.vectors, 0) ** 2
    is_symmetric = abs(direction @ model.slopes) < get_min_curvature(model)
    return is_symmetric & (boundary_fraction.sum() < 0.5)


def _move_to(state: State, search: Search, layout: Layout) -> State:
    """Return the run after a step. If it returns to EM, that evaluates the new point first."""
    _, point, objective, _ = search.trial
    newton = state.newton_state
    magnitude = jnp.where(layout.free & np.isinf(layout.bounds).all(0), abs(point), 0).max()
    is_measured = (newton.step_count + 1) % _DIVERGENCE_INTERVAL == 0
    magnitude = jnp.where(is_measured, magnitude, newton.magnitude)
    return state._replace(
        point=point,
        is_plain=jnp.ones((), bool),
        best=Evaluation(point, point, objective),
        n_steps=state.n_steps + 1,
        distance=jnp.full_like(state.distance, jnp.inf),
        newton_state=NewtonState(newton.next_step, newton.step_count + 1, search.radius, magnitude),
    )


def _is_diverging(old: NewtonState, new: NewtonState) -> Array:
    """Return whether the largest parameter keeps growing, long after a maximum would be found."""
    has_grown = new.magnitude > _MIN_DIVERGENT_GROWTH * old.magnitude
    return has_grown & (new.magnitude > _MIN_DIVERGENT_MAGNITUDE)
