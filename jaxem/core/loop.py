"""The EM loop: in each iteration, one EM map evaluation, the safeguard and the stopping rule."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.accelerators import Accelerator
from jaxem.core.capabilities import SupportsExpandedStep, supports
from jaxem.core.newton_policy import NewtonPolicy, NewtonState, RunProgress, request_newton
from jaxem.core.node import Node
from jaxem.core.params import Layout, is_in_domain
from jaxem.core.precision import cast_floats
from jaxem.core.problem import Problem
from jaxem.core.spec import resolve_model
from jaxem.core.status import NEEDS_PRECISION, RUNNING, Status
from jaxem.core.step import Evaluation, Step
from jaxem.core.stopping import StoppingRule
from jaxem.core.types import NumpyOrJaxArray, PyTree

DEFAULT_TOL = 1e-5
DEFAULT_MAX_STEPS = 5000
MAX_ROUNDING_ERROR = 1 / 256  # a run whose model reports this relative error is DEGENERATE
_MAX_FLOAT32_STEPS = 200  # rounding can trap a run in a cycle that no other test detects


class Settings(Node):
    """How to iterate.

    A provisional run uses a fast variant or float32. It never reports a failure, but ends as
    NEEDS_PRECISION so that a more precise stage can continue it.
    """

    accelerator: Accelerator | None
    stop: StoppingRule
    tol: NumpyOrJaxArray | float
    max_steps: NumpyOrJaxArray | int
    newton: NewtonPolicy | None = None
    is_provisional: bool = False

    @property
    def moves_start(self) -> ArrayLike:
        """Whether to apply `move_start_inside`. Plain EM and fixed step counts keep the start."""
        if self.accelerator is None or self.newton is None:
            return False
        return (self.tol > 0) & (self.max_steps > 0)

    def get_max_rounding_error(self, eps: float) -> float:
        """Return the rounding error of a model at which a run ends."""
        return min(eps**0.5, 1e6 * eps) if self.is_provisional else MAX_ROUNDING_ERROR


class State(NamedTuple):
    """The state of one run between two iterations."""

    point: Array  # the next point to evaluate
    is_plain: Array  # whether `point` is `best.image`
    was_rejected: Array  # whether the latest evaluation was rejected
    best: Evaluation  # the last accepted evaluation; its objective is NaN until there is one
    q: Array  # Q(best.image | best.point), computed only for a history
    n_steps: Array  # the evaluations before the latest, so -1 at the start
    n_evaluations: Array  # all evaluations, including failed and repeated ones
    status: Array
    distance: Array  # from `best` to the solution, by the stopping rule
    accelerator_state: PyTree
    stop_state: PyTree
    newton_state: NewtonState


class Record(NamedTuple):
    """One row of history for each evaluation. A rejected evaluation repeats the previous row."""

    point: Array
    objective: Array
    q: Array


def move_start_inside(layout: Layout, start: Array, is_moved: ArrayLike) -> Array:
    """Return `start`, off the boundaries that EM could not leave if `is_moved` is set."""
    inside = layout.move_inside(start, float(jnp.finfo(start.dtype).eps) ** 0.5)
    return jnp.where(is_moved, inside, start)


def initialize_state(point: Array, settings: Settings) -> State:
    nan = jnp.full((), jnp.nan, point.dtype)
    state = State(
        point=point,
        is_plain=jnp.ones((), bool),
        was_rejected=jnp.zeros((), bool),
        best=Evaluation(point * nan, point * nan, nan),
        q=nan,
        n_steps=jnp.int32(-1),
        n_evaluations=jnp.int32(0),
        status=jnp.int32(RUNNING),
        distance=nan,
        accelerator_state=settings.accelerator.init(len(point)) if settings.accelerator else (),
        stop_state=settings.stop.init(),
        newton_state=NewtonState(jnp.int32(0), jnp.int32(0), jnp.zeros(()), nan),
    )
    return cast_floats(state, point.dtype)


def run_loop(
    problem: Problem,
    state: State,
    settings: Settings,
    max_iterations: ArrayLike,
    history_length: int = 0,
) -> tuple[State, Record | None]:
    """Iterate until the run ends or has made `max_iterations` further evaluations."""
    term_magnitude = problem.get_term_magnitude()
    # A point from float32 violates its sums and symmetries by more than a final step gains.
    is_new = jnp.isnan(state.best.objective)
    return iterate_while(
        RUNNING,
        lambda x: _run_iteration(problem, x, settings, term_magnitude, history_length > 0),
        state._replace(point=jnp.where(is_new, problem.layout.project(state.point), state.point)),
        max_iterations,
        history_length,
    )


def iterate_while(
    status: int,
    run_iteration: Callable[[State], State],
    state: State,
    max_iterations: ArrayLike,
    history_length: int,
) -> tuple[State, Record | None]:
    """Apply `run_iteration` while the run has `status`, and record a row for each iteration."""
    Carry = tuple[Array, State, Record | None]

    def is_running(carry: Carry) -> Array:
        iteration, state, _ = carry
        return (state.status == status) & (iteration < jnp.asarray(max_iterations, jnp.int32))

    def iterate(carry: Carry) -> Carry:
        iteration, state, history = carry
        state = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), run_iteration(state), state)
        if history is not None:
            record = _make_record(state)
            history = jax.tree.map(lambda rows, row: rows.at[iteration].set(row), history, record)
        return iteration + 1, state, history

    carry = jnp.int32(0), state, allocate_history(state, history_length)
    return jax.lax.while_loop(is_running, iterate, carry)[1:]


def allocate_history(state: State, length: int) -> Record | None:
    """Return `length` rows of NaN, or None if `length` is 0."""
    if not length:
        return None
    row = _make_record(state)
    return jax.tree.map(lambda x: jnp.full((length, *x.shape), jnp.nan, x.dtype), row)


def _make_record(state: State) -> Record:
    return Record(state.best.point, state.best.objective, state.q)


def _run_iteration(
    problem: Problem, state: State, settings: Settings, term_magnitude: Array, records_q: bool
) -> State:
    point, model = state.point, problem.model
    stats, objective = problem.e_step(point)
    is_expanded = settings.accelerator is not None and supports(model, SupportsExpandedStep)
    image = (problem.expanded_step if is_expanded else problem.m_step)(stats, point)
    current = Evaluation(point, image, objective.astype(point.dtype))
    rounding_error = problem.estimate_rounding_error(point)

    failure = _detect_failure(problem, state, settings, current, rounding_error, term_magnitude)
    score = cache(lambda: jax.grad(problem.q)(point, stats, point))
    step = Step(current, state.best, failure == RUNNING, state.is_plain, stats, score)
    has_failed = state.is_plain & ~step.accepted
    is_kept = step.accepted | jnp.isnan(state.best.objective)  # a start is kept even if it fails
    best = jax.tree.map(lambda new, old: jnp.where(is_kept, new, old), current, state.best)
    n_steps = state.n_steps + (is_kept | ~has_failed).astype(jnp.int32)

    # A slope involves no difference of likelihoods, so it stays accurate as it approaches 0.
    slope = problem.compute_slope(point, stats, current.residual)
    gain = jnp.where((current.residual == 0).all(), 0, abs(slope))
    distance, stop_state = settings.stop.distance(state.stop_state, step, gain, problem)

    status = jnp.int32(RUNNING)
    if settings.is_provisional:
        is_at_limit = _is_at_precision_limit(step, gain, rounding_error, term_magnitude, n_steps)
        needs_precision = step.accepted & is_at_limit & jnp.greater(settings.tol, 0)
        status = jnp.where(needs_precision, NEEDS_PRECISION, status)
        failure = jnp.int32(NEEDS_PRECISION)
    status = jnp.where(step.accepted & (distance < settings.tol), Status.CONVERGED.value, status)
    if settings.newton is not None:
        run = RunProgress(status, distance, n_steps, stop_state, state.newton_state)
        status, distance = request_newton(settings.newton, problem, step, run, settings.tol)
    is_last_step = n_steps >= jnp.asarray(settings.max_steps, jnp.int32)
    status = jnp.where(is_last_step, Status.MAX_STEPS.value, status)
    status = jnp.where(has_failed, failure, status)

    next_point, is_plain, accelerator_state = _propose_point(problem, settings, state, step, best)
    q = state.q
    if records_q and resolve_model(model).has_q:
        plain_image = problem.m_step(stats, point) if is_expanded else image
        q = jnp.where(is_kept, problem.q(plain_image, stats, point), q)
    return State(
        point=next_point,
        is_plain=is_plain,
        was_rejected=~step.accepted,
        best=best,
        q=q,
        n_steps=n_steps,
        n_evaluations=state.n_evaluations + 1,
        status=status,
        distance=distance,
        accelerator_state=accelerator_state,
        stop_state=stop_state,
        newton_state=state.newton_state,
    )


def _detect_failure(
    problem: Problem,
    state: State,
    settings: Settings,
    current: Evaluation,
    rounding_error: Array,
    term_magnitude: Array,
) -> Array:
    """Return the status with which `current` would end the run, or RUNNING if it is valid."""
    eps = float(jnp.finfo(current.point.dtype).eps)
    # In well-conditioned fits, rounding alone has lowered the likelihood by up to 157 eps times
    # this magnitude. A proposal gets a tighter tolerance, because rejecting one costs little.
    magnitude = abs(current.objective) + term_magnitude
    tolerance = jnp.where(state.is_plain, 1000 * eps + 4 * rounding_error, 4 * eps) * magnitude
    has_decreased = current.objective < state.best.objective - tolerance
    has_decreased &= resolve_model(problem.model).is_monotone
    is_finite = jnp.isfinite(current.objective) & jnp.isfinite(current.point).all()
    is_outside = ~state.is_plain & ~is_in_domain(problem.layout.unflatten(current.point))
    max_error = settings.get_max_rounding_error(eps)

    failure = jnp.where(has_decreased, Status.LIKELIHOOD_FELL.value, jnp.int32(RUNNING))
    failure = jnp.where(~is_finite | is_outside, Status.NON_FINITE.value, failure)
    return jnp.where(rounding_error < max_error, failure, Status.DEGENERATE.value)


def _is_at_precision_limit(
    step: Step, gain: Array, rounding_error: Array, term_magnitude: Array, n_steps: Array
) -> Array:
    """Return whether rounding dominates the steps, or the safeguard's test of the objective."""
    dtype, objective = step.current.point.dtype, step.current.objective
    eps = jnp.finfo(dtype).eps
    is_at_limit = gain < term_magnitude * jnp.maximum(rounding_error, 4 * eps) ** 2
    if dtype == jnp.float32:
        resolution = eps * (abs(objective) + term_magnitude)
        is_at_limit |= (step.previous.objective - objective > resolution) | (
            gain < resolution / 100
        )
        is_at_limit |= n_steps >= _MAX_FLOAT32_STEPS
    return is_at_limit


def _propose_point(
    problem: Problem, settings: Settings, state: State, step: Step, best: Evaluation
) -> tuple[Array, Array, PyTree]:
    """Return the next point, whether it is a plain step, and the accelerator's next state."""
    if settings.accelerator is None:
        return best.image, state.is_plain, ()
    proposal, accelerator_state = settings.accelerator.propose(state.accelerator_state, step)
    is_plain = (
        (~step.accepted & state.was_rejected)
        | (proposal == best.image).all()
        | ~jnp.isfinite(proposal).all()
    )
    # Clipping an entry that passes its bound lets the other entries keep their extrapolation.
    bounds, image = problem.layout.bounds.astype(proposal.dtype), best.image[None]
    lower, upper = image + 0.99 * (bounds - image)
    proposal = jnp.clip(proposal, lower, upper)
    # Extrapolation magnifies rounding, and weights that sum to more than 1 inflate the likelihood.
    proposal = problem.layout.project(jnp.where(problem.layout.free, proposal, best.image))
    return jnp.where(is_plain, best.image, proposal), is_plain, accelerator_state
