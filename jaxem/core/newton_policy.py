"""When a run leaves the loop of EM steps for `jaxem.core.newton_phase`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxem.core.capabilities import SupportsExactGap, supports
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.problem import Problem
from jaxem.core.quadratic_model import MAX_DENSE_COORDINATES
from jaxem.core.spec import resolve_model
from jaxem.core.status import NEEDS_NEWTON, RUNNING, Status
from jaxem.core.step import Step
from jaxem.core.stopping import Gap, GapState, StoppingRule

_MIN_SLOW_STEPS = 40
_STALLED_STEP_DIVISOR = 3  # of `slow_step_count`, for a run whose rate is nearly 1
_MIN_RELIABLE_STEPS = 4  # fewer steps do not determine the rate
_UNVERIFIED_MARGIN = 8


class NewtonPolicy(NamedTuple):
    """When a run enters the Newton phase, and what it may do there.

    Attributes:
        is_enabled: false while runs are screened. An unverified run then has an infinite distance.
        is_start_automatic: false for a user's start, which may lie on a saddle's stable manifold.
        slow_step_count: the number of steps after which a run is slow.
        takes_steps: whether to take Newton steps, and not only to verify convergence.
        leaves_saddles: whether to move off a saddle.
    """

    is_enabled: ArrayLike
    is_start_automatic: ArrayLike
    slow_step_count: ArrayLike
    takes_steps: ArrayLike
    leaves_saddles: ArrayLike


class NewtonState(NamedTuple):
    """What a run keeps between its Newton iterations."""

    next_step: Array  # the earliest step at which to enter the Newton phase again
    step_count: Array
    radius: Array  # of the trust region, or 0 before the first step
    magnitude: Array  # of the largest unbounded parameter, when it was last measured, or NaN


class RunProgress(NamedTuple):
    """The fields of the loop's state that `request_newton` reads, after the latest step."""

    status: Array
    distance: Array
    n_steps: Array
    stop_state: GapState
    newton_state: NewtonState


def make_newton_policy(
    model: Model, layout: Layout, accelerator: object, stop: StoppingRule, is_start_automatic: bool
) -> NewtonPolicy | None:
    """Return the policy for the `accelerator` option, or None if the gap cannot be verified."""
    spec = resolve_model(model)
    if not (isinstance(stop, Gap) and spec.is_monotone and layout.n_coordinates):
        return None
    return NewtonPolicy(
        is_enabled=np.array(True),
        is_start_automatic=np.array(is_start_automatic),
        slow_step_count=np.array(_MIN_SLOW_STEPS + estimate_iteration_cost(layout), np.int32),
        takes_steps=np.array(accelerator == "auto" and spec.has_q),
        leaves_saddles=np.array(accelerator is not None),
    )


def estimate_iteration_cost(layout: Layout) -> int:
    """Return roughly how many EM steps take as long as one Newton iteration."""
    return 2 * min(layout.n_coordinates, MAX_DENSE_COORDINATES)


def request_newton(
    policy: NewtonPolicy, problem: Problem, step: Step, run: RunProgress, tol: ArrayLike
) -> tuple[Array, Array]:
    """Return the run's status and distance, changed if it is slow or needs a verification."""
    status, distance = run.status, run.distance
    is_reliable = jnp.ones((), bool)
    if not supports(problem.model, SupportsExactGap):
        # A few more steps cost less than a verification, and expose a slower direction. Any other
        # method than "auto" stops at the step that its own estimate gives, and is always verified.
        is_reliable = _is_estimate_reliable(problem.layout, step, run) & policy.takes_steps
        distance *= jnp.where(is_reliable, _UNVERIFIED_MARGIN, 1)
        is_reliable &= policy.is_start_automatic
    is_premature = (status == Status.CONVERGED.value) & (distance >= tol)
    status = jnp.where(is_premature & policy.is_enabled, RUNNING, status)
    needs_verification = (status == Status.CONVERGED.value) & ~is_reliable

    divisor = jnp.where(run.stop_state.is_stalling, jnp.int32(_STALLED_STEP_DIVISOR), 1)
    is_slow = run.n_steps >= policy.slow_step_count // divisor
    is_slow &= (status == RUNNING) & step.accepted & policy.takes_steps

    is_requested = (needs_verification | is_slow) & policy.is_enabled & jnp.greater(tol, 0)
    is_due = run.n_steps >= run.newton_state.next_step
    status = jnp.where(is_requested, jnp.where(is_due, jnp.int32(NEEDS_NEWTON), RUNNING), status)
    return status, jnp.where(needs_verification & ~is_requested, jnp.inf, distance)


def _is_estimate_reliable(layout: Layout, step: Step, run: RunProgress) -> Array:
    """Return whether the rate is known and low and no boundary is near, as `Gap` assumes."""
    is_rate_known = run.n_steps >= _MIN_RELIABLE_STEPS
    if layout.n_coordinates > MAX_DENSE_COORDINATES:
        # A start in closed form needs no verification, which would take far longer than the fit.
        eps = jnp.finfo(step.current.point.dtype).eps
        is_rate_known |= step.current.relative_step < eps**0.75
    is_reliable = is_rate_known & run.stop_state.is_fast & (run.newton_state.next_step == 0)
    for field in layout.iterate_fields():
        if field.free.any():
            point, image = map(field.extract, step.current[:2])
            is_reliable &= ~field.domain.may_underestimate_gap(point, image)
    return is_reliable
