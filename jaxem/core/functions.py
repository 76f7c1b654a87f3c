"""The pure functions of `jaxem.core`.

Each takes one dataset, as (rows, columns), (rows,) or a `Data`, and works in JAX's current
precision. Parameters are a ``model.Params``, or a dict of all its fields.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core import hooks, loop, maximization
from jaxem.core.accelerators import Accelerator, resolve_accelerator
from jaxem.core.arguments import (
    is_valid_dataset,
    parse_dataset,
    parse_differentiable_dataset,
    parse_point,
)
from jaxem.core.data import DataLike
from jaxem.core.derivatives import Information, Neighborhood
from jaxem.core.fixed import FixedOption
from jaxem.core.history import History, build_history
from jaxem.core.implicit import attach_implicit_derivative
from jaxem.core.model import Model
from jaxem.core.newton_phase import run_all_phases
from jaxem.core.newton_policy import make_newton_policy
from jaxem.core.params import Params, ParamsLike
from jaxem.core.precision import use_highest_matmul_precision
from jaxem.core.prior import shrink_toward_prior
from jaxem.core.problem import DatasetProblem, Problem
from jaxem.core.rows import standardize
from jaxem.core.status import DIVERGED, RUNNING, Status
from jaxem.core.stopping import StoppingRule, resolve_stopping_rule
from jaxem.core.types import NumpyOrJaxArray, PyTree


class Result(NamedTuple):
    """The result of `run`. Its fields are those of `jaxem.Fit`, as JAX arrays.

    `status` is an integer that compares equal to a `Status`.
    """

    params: Params
    log_likelihood: Array
    objective: Array
    status: Array
    n_steps: Array
    n_likelihood_evaluations: Array
    history: History | None

    @property
    def converged(self) -> Array:
        """Whether the stopping rule was met."""
        return self.status == Status.CONVERGED.value


class Gains(NamedTuple):
    """The gain of a step in the objective, and its two parts. Plain EM makes none negative.

    Attributes:
        q: Q(θt+1 | θt) - Q(θt | θt), of (3.21).
        h: H(θt | θt) - H(θt+1 | θt), of (3.22).
        total: their sum, of (3.23).
    """

    q: NumpyOrJaxArray
    h: NumpyOrJaxArray
    total: NumpyOrJaxArray


def compute_gains(problem: Problem, point: Array, previous: Array) -> Gains:
    stats, previous_objective = problem.e_step(previous)
    total = problem.objective(point) - previous_objective
    q_gain = problem.q(point, stats, previous) - problem.q(previous, stats, previous)
    return Gains(q_gain, total - q_gain, total)


def _make_problem(
    model: Model, params: ParamsLike, data: DataLike, fixed: FixedOption = None
) -> tuple[DatasetProblem, Array]:
    """Return the problem in the data's own units, and the flat parameters."""
    model, layout, point = parse_point(model, params, fixed)
    dataset, preserved_rows = parse_differentiable_dataset(model, layout.unflatten(point), data)
    return DatasetProblem.from_original(model, dataset, layout, preserved_rows), point


@use_highest_matmul_precision
def init(model: Model, key: Array, data: DataLike) -> Params:
    """Return automatic starting parameters for `data`, drawn with the PRNG `key`."""
    dataset, units = standardize(model, parse_dataset(model, data), 0.0)
    start = shrink_toward_prior(units.prior, model.init(key, dataset))
    params = hooks.convert_params(model, start, units.inverse())
    known = hooks.get_known_values(model)
    return params.replace(**{n: jnp.full_like(getattr(params, n), x) for n, x in known.items()})


@use_highest_matmul_precision
def e_step(model: Model, params: ParamsLike, data: DataLike) -> tuple[PyTree, Array]:
    """Return the expected statistics of `data` at `params`, and the log-likelihood."""
    problem, point = _make_problem(model, params, data)
    return problem.e_step(point)[0], problem.sum_over_rows(point)[1]


@use_highest_matmul_precision
def m_step(
    model: Model, stats: PyTree, previous: ParamsLike, *, fixed: FixedOption = None
) -> Params:
    """Return the parameters that maximize Q.

    Args:
        model: the model.
        stats: the statistics that `e_step` returned at `previous`.
        previous: the parameters of that E step.
        fixed: the entries that keep their values in `previous`, as for `jaxem.fit`.
    """
    model, layout, point = parse_point(model, previous, fixed)
    return layout.unflatten(maximization.m_step(model, layout, stats, point))


@use_highest_matmul_precision
def em_step(
    model: Model, params: ParamsLike, data: DataLike, *, fixed: FixedOption = None
) -> Params:
    """Return M(params): one E step and one M step (Dempster, Laird and Rubin, 1977).

    The entries in `fixed`, which is as for `jaxem.fit`, keep their values.
    """
    problem, point = _make_problem(model, params, data, fixed)
    return problem.layout.unflatten(problem.em_step(point))


@use_highest_matmul_precision
def log_likelihood(model: Model, params: ParamsLike, data: DataLike) -> Array:
    """Return the scalar log p(data; params): the total over the rows, with all constants."""
    problem, point = _make_problem(model, params, data)
    return problem.sum_over_rows(point)[1]


@use_highest_matmul_precision
def Q(model: Model, params: ParamsLike, previous: ParamsLike, data: DataLike) -> Array:
    """Return Q(params | previous): the expected complete log-likelihood, plus any log prior."""
    problem, previous_point = _make_problem(model, previous, data)
    stats, _ = problem.e_step(previous_point)
    return problem.q(parse_point(model, params)[2], stats, previous_point)


@use_highest_matmul_precision
def H(model: Model, params: ParamsLike, previous: ParamsLike, data: DataLike) -> Array:
    """Return H(params | previous) of (3.20), computed from (3.19)."""
    problem, point = _make_problem(model, params, data)
    return Q(model, params, previous, data) - problem.objective(point)


@use_highest_matmul_precision
def gains(model: Model, params: ParamsLike, previous: ParamsLike, data: DataLike) -> Gains:
    """Return the gain from `previous` to `params`, split into (3.21) and (3.22)."""
    problem, previous_point = _make_problem(model, previous, data)
    return compute_gains(problem, parse_point(model, params)[2], previous_point)


@use_highest_matmul_precision
def information(
    model: Model, params: ParamsLike, data: DataLike, *, fixed: FixedOption = None
) -> Information:
    """Return the complete (3.25), missing (3.26) and observed information at `params`.

    Each is (P, P), over the P coordinates that are not in `fixed`.
    """
    neighborhood = Neighborhood.from_point(*_make_problem(model, params, data, fixed))
    complete = neighborhood.compute_complete_information()
    _, observed = neighborhood.compute_observed_information()
    return Information(complete, complete - observed, observed, neighborhood.coordinates.entry)


@use_highest_matmul_precision
def jacobian(
    model: Model, params: ParamsLike, data: DataLike, *, fixed: FixedOption = None
) -> Array:
    """Return the (P, P) Jacobian of the EM map at `params`, in the coordinates of `information`."""
    neighborhood = Neighborhood.from_point(*_make_problem(model, params, data, fixed))
    return neighborhood.compute_em_jacobian()[1]


@use_highest_matmul_precision
def run(
    model: Model,
    params: ParamsLike,
    data: DataLike,
    *,
    tol: NumpyOrJaxArray | float = loop.DEFAULT_TOL,
    max_steps: int = loop.DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    history: bool = False,
) -> Result:
    """Iterate from `params` in one `lax.while_loop`, which includes any Newton steps.

    Args:
        model: the model.
        params: the start.
        data: one dataset. Invalid values raise no error, but give the status INVALID_DATA.
        tol: as for `jaxem.fit`. It may be traced.
        max_steps: as for `jaxem.fit`. It may be traced unless `history` is set.
        accelerator: as for `jaxem.fit`.
        stop: as for `jaxem.fit`.
        fixed: as for `jaxem.fit`. The values come from `params`.
        history: whether to record ``max_steps + 1`` rows of history.

    Returns:
        A `Result`. Its `params` and `log_likelihood` are differentiable with respect to the data,
        the weights, the model's numbers and the fixed entries. The derivatives are those of the
        fixed point, so they are accurate only if the run has converged. They are NaN if the
        iterative solver, which serves more than 500 free parameters, does not converge.
    """
    model, layout, original_start = parse_point(model, params, fixed)
    original, preserved_rows = parse_differentiable_dataset(
        model, layout.unflatten(original_start), data
    )
    dataset, units = standardize(
        model, original, float(jnp.finfo(original_start.dtype).eps), preserved_rows
    )
    log_jacobian = units.log_jacobian(dataset)
    units = units.replace(objective_offset=log_jacobian)
    problem = DatasetProblem.from_standardized(model, dataset, units, layout)
    start = problem.to_working(original_start)
    stop = resolve_stopping_rule(stop)
    policy = make_newton_policy(model, layout, accelerator, stop, is_start_automatic=False)
    accelerator = resolve_accelerator(accelerator, model, layout)
    settings = loop.Settings(accelerator, stop, tol, max_steps, policy)

    is_valid = is_valid_dataset(model, original)
    status = jnp.where(is_valid, jnp.int32(RUNNING), Status.INVALID_DATA.value)
    state = loop.initialize_state(
        loop.move_start_inside(layout, start, settings.moves_start), settings
    )
    state = state._replace(status=status)
    constant_problem, state = jax.lax.stop_gradient((problem, state))
    history_length = max_steps + 1 if history else 0
    state, record = run_all_phases(constant_problem, state, settings, history_length)
    solution = state.best.point, state.best.objective
    point, objective = attach_implicit_derivative(problem, start, solution)

    def to_original(point: Array) -> Array:
        return jnp.where(layout.free, problem.to_original(point), original_start)

    n_steps = jnp.maximum(state.n_steps, 0)
    path = None
    if record is not None:
        path = build_history(
            layout,
            points=jax.vmap(to_original)(record.point),
            objective=record.objective + log_jacobian,
            log_prior=jax.vmap(problem.log_prior)(record.point),
            q=record.q + hooks.get_q_log_jacobian(model, units, dataset),
            n_steps=n_steps,
        )
    return Result(
        params=layout.unflatten(to_original(point)),
        log_likelihood=objective + log_jacobian - problem.log_prior(point),
        objective=objective + log_jacobian,
        status=jnp.where(state.status == DIVERGED, Status.MAX_STEPS.value, state.status),
        n_steps=n_steps,
        n_likelihood_evaluations=state.n_evaluations,
        history=jax.lax.stop_gradient(path),
    )
