"""`check_model`, which tests a custom model against the properties that EM requires."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.convergence import convergence
from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.analysis.local_derivatives import require_dense_capacity
from jaxem.core import hooks
from jaxem.core.capabilities import SupportsAlignment, supports
from jaxem.core.data import Data, DataLike, StaticFields
from jaxem.core.derivatives import Neighborhood
from jaxem.core.domains import Domain
from jaxem.core.functions import compute_gains
from jaxem.core.maximization import solve_m_step
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Layout, Params, ParamsLike, is_in_domain
from jaxem.core.problem import DatasetProblem
from jaxem.core.rows import sort_by_group, standardize
from jaxem.core.spec import resolve_model
from jaxem.core.types import NumpyOrJaxArray
from jaxem.fitting.api import fit
from jaxem.inputs.array_function import take_rows
from jaxem.inputs.transfers import download
from jaxem.results.convergence_warning import ConvergenceWarning
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.device_profile import get_kernel_config

_TOLERANCE = 1e-8
_STEP_COUNT = 4  # the number of plain EM steps at which the model is tested


class _CheckSpec(NamedTuple):
    claim: str
    method_name: str | None  # the method that is incorrect if the check fails, if that is known


_CHECK_SPECS = {
    "start": _CheckSpec("the start is in the domain, with a finite likelihood", "init"),
    "weights": _CheckSpec(
        "a weight of 2 equals two copies of the row, group or sequence", "e_step"
    ),
    "padding": _CheckSpec("rows of weight 0 contribute nothing", "e_step"),
    "blocks": _CheckSpec("statistics and log-likelihoods are sums over those units", "e_step"),
    "rows": _CheckSpec("log_density sums to the log-likelihood", "log_density"),
    "units": _CheckSpec("a change of units only shifts the log-likelihood and Q", "convert"),
    "quick": _CheckSpec("the fast variant takes the same step", "quick"),
    "alignment": _CheckSpec("alignment preserves the likelihood and the constants", "align"),
    "score": _CheckSpec("the gradient of Q is the score", "e_step"),
    "maximum": _CheckSpec("the M step maximizes Q within the domain", "m_step"),
    "q": _CheckSpec("(3.21) a step does not lower Q", "m_step"),
    "h": _CheckSpec("(3.22) a step does not raise H", "e_step"),
    "likelihood": _CheckSpec("(3.23) a step does not lower the likelihood", None),
    "rate": _CheckSpec("(3.24) the Jacobian is I_c⁻¹ I_m", None),
}


class Check(NamedTuple):
    """The result of one test of a model.

    Attributes:
        claim: the property that was tested.
        error: its largest relative violation.
        passed: whether the error is within the tolerance, or None if it could not be tested.
    """

    claim: str
    error: float
    passed: bool | None


@dataclass(frozen=True, repr=False)
class ModelCheck:
    """The result of `check_model`. It is true if the model passed.

    Attributes:
        checks: the result of each test, by name.
        wrong: the names of the model's methods that the failed tests identify as incorrect.
    """

    checks: dict[str, Check]
    wrong: list[str]

    @property
    def passed(self) -> bool:
        """Whether no test failed."""
        return not self.wrong

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        labels = {True: "ok  ", False: "FAIL", None: "n/a "}
        lines = [f"  {labels[x.passed]} {x.claim} ({x.error:.1e})" for x in self.checks.values()]
        summary = f"Wrong: {', '.join(self.wrong)}." if self.wrong else "The model passed."
        return "\n".join([summary, *lines])


@use_float64
def check_model(
    model: Model, data: DataLike, *, init: ParamsLike | None = None, seed: int = 0
) -> ModelCheck:
    """Test a model's methods against each other, on the first steps of EM and at the maximum.

    The log-likelihood that `e_step` returns is taken as the definition of the model. The tests
    cover row weights, changes of units, the M step, and (3.21) to (3.24) (Dempster, Laird and
    Rubin, 1977). A model without `q`, such as `FixedPoint`, gets only the tests that need no Q.

    Args:
        model: the model to test.
        data: one small dataset: (rows, columns), (rows,), a data frame or a `Data`. Choose data
            that suit the model, because (3.24) cannot be tested if the fit is degenerate or does
            not converge.
        init: the starting parameters, as for `fit`.
        seed: the seed of the automatic starts.

    Returns:
        A `ModelCheck`. It is true if the model passed, and otherwise names the incorrect methods.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        start = fit(model, data, init=init, seed=seed, restarts=1, max_steps=0)
        if has_information := resolve_model(model).has_q and start.layout.n_coordinates > 0:
            remedy = "Check a smaller instance of the model."
            require_dense_capacity(start, matrices_per_fit=0, remedy=remedy)
        errors = _compute_path_errors(start, data)
        checks = {
            name: Check(spec.claim, errors[name], errors[name] < _TOLERANCE)
            for name, spec in _CHECK_SPECS.items()
            if name in errors
        }
        if has_information:
            # Any maximum serves, so the default search is compiled only if one start finds none.
            for restarts in (1, None):
                result = fit(model, data, init=init, seed=seed, restarts=restarts)
                report = convergence(result, data)
                if is_testable := report.verdict not in ("undefined", "unconverged"):
                    break
            passed = bool(report.agrees) if is_testable else None
            error = max(report.discrepancy, report.residual)
            checks["rate"] = Check(_CHECK_SPECS["rate"].claim, error, passed)
    failed_checks = {name for name, check in checks.items() if check.passed is False}
    return ModelCheck(checks, sorted(set(_find_incorrect_methods(failed_checks))))


def _find_incorrect_methods(failed_checks: set[str]) -> Iterator[str]:
    if "start" in failed_checks:
        yield "init"
    elif failed_checks & {"weights", "padding", "blocks"}:
        yield "e_step"
    elif {"score", "maximum"} <= failed_checks:  # Q disagrees with both the E step and the M step
        yield "q"
    elif methods := [x for name in failed_checks if (x := _CHECK_SPECS[name].method_name)]:
        yield from methods
    elif failed_checks:
        yield "e_step or m_step"


def _compute_path_errors(start: Fit, data: DataLike) -> dict[str, float]:
    """Return the largest error of each check over the first plain EM steps from `start`."""
    fitted = FittedBatch.from_fit(start, data)
    batch, point = fitted.batch, fitted.points[0]
    static_fields = StaticFields(
        complete=bool(batch.find_complete()[0]), kernel_config=get_kernel_config()
    )
    dataset = take_rows(
        batch.read_tile(np.zeros(1, int), batch.lengths[0], static_fields), np.int32(0)
    )
    max_errors: dict[str, float] = {}
    for step in range(_STEP_COUNT):
        point, errors = download(_check_step(start.model, start.layout, dataset, point))
        if step:
            del errors["start"]
        for name, error in errors.items():
            max_errors[name] = float(np.max([error, max_errors.get(name, 0)]))
        # After a failure the next point can be invalid, and would make correct methods fail too.
        if not all(error < _TOLERANCE for error in max_errors.values()):
            break
    return max_errors


def _compute_relative_error(expected: object, actual: object) -> Array:
    """Return the largest difference between two pytrees, relative to the size of each leaf."""
    errors = jax.tree.map(lambda a, b: abs(a - b).max() / (1 + abs(a).max()), expected, actual)
    return jnp.stack([error.astype(float) for error in jax.tree.leaves(errors)]).max()


def _check_additivity(model: Model, params: Params, data: Data, sums: object) -> dict[str, Array]:
    """Return the errors of the checks that the E step, which gave `sums`, is a weighted sum."""
    row_count = len(data.weights)
    unit_indices = data.groups if is_grouped(model) else jnp.arange(row_count)
    parity = (unit_indices % 2).astype(data.weights.dtype)

    @jax.jit
    def sum_doubled_rows(weights: Array) -> object:
        doubled = replace(jax.tree.map(lambda x: jnp.concatenate([x, x]), data), weights=weights)
        if is_grouped(model):
            groups = jnp.append(data.groups, data.groups + row_count)
            doubled = sort_by_group(replace(doubled, groups=groups))
        return model.e_step(params, doubled)

    def sum_copies(first_factor: Array | int, second_factor: Array | int) -> object:
        """Return the E step of two copies of `data`, with their weights times these factors."""
        weights = jnp.append(data.weights * first_factor, data.weights * second_factor)
        return sum_doubled_rows(weights)

    sum_of_halves = jax.tree.map(jnp.add, sum_copies(parity, 0), sum_copies(0, 1 - parity))
    return {
        "weights": _compute_relative_error(sum_copies(1, 1 - parity), sum_copies(2 - parity, 0)),
        "padding": _compute_relative_error(sums, sum_copies(1, 0)),
        "blocks": _compute_relative_error(sums, sum_of_halves),
    }


def _compute_score_error(neighborhood: Neighborhood, objective_scale: Array) -> Array:
    """Return the largest difference between the gradient of Q and the score, without units."""
    origin = neighborhood.coordinates.origin
    score = jax.grad(neighborhood.objective)(origin)
    q_gradient = jax.grad(neighborhood.make_q_function())(origin)
    scale = jnp.sqrt(abs(jnp.diag(neighborhood.compute_complete_information())) * objective_scale)
    return jnp.where(q_gradient == score, 0, abs(q_gradient - score) / scale).max(initial=0)


def _check_q(problem: DatasetProblem, point: Array, image: Array) -> dict[str, NumpyOrJaxArray]:
    """Return the errors of the checks that compare Q with the E step and the M step."""
    stats, objective = problem.e_step(point)
    scale, gains = 1 + abs(objective), compute_gains(problem, image, point)
    maximizer = solve_m_step(problem.model, problem.layout, stats, point, image)
    q_gap = problem.q(maximizer, stats, point) - problem.q(image, stats, point)
    is_valid = is_in_domain(problem.layout.unflatten(image))
    return {
        "score": _compute_score_error(Neighborhood.from_point(problem, point), scale),
        # The gap is quadratic in the distance from the maximum, so it needs a tighter tolerance.
        "maximum": jnp.where(is_valid, 1e3 * q_gap / scale, jnp.inf),
        "q": -gains.q / scale,
        "h": -gains.h / scale,
    }


def _compute_alignment_error(problem: DatasetProblem, point: Array) -> Array:
    """Align `point` to random references, and return the change in what `align` must preserve."""
    model, layout = problem.model, problem.layout
    params, fixed = layout.unflatten(point), layout.unflatten(jnp.asarray(~layout.free))

    def compute_invariants(x: Array) -> tuple[Array, Array]:
        return problem.sum_over_rows(x)[1], jnp.where(layout.free, 0, x)

    def align_to_reference(displacement: Array) -> Array:
        reference = layout.unflatten(point + displacement)
        return layout.flatten(hooks.align_params(model, params, params, reference, fixed))

    # Only unconstrained entries move, so that the references stay in the domain.
    is_real = np.concatenate(
        [x.free.ravel() & (x.domain == Domain()) for x in layout.iterate_fields()]
    )
    draws = np.random.default_rng(0).normal(size=layout.size).astype(point.dtype)
    displacements = jnp.where(is_real[None], jnp.stack([draws, draws / 4 - 2 * point]), 0)
    points = jnp.concatenate([point[None], jax.vmap(align_to_reference)(displacements)])
    invariants = jax.vmap(compute_invariants)(points)
    return _compute_relative_error(jax.tree.map(lambda x: x[:1], invariants), invariants)


@Kernel
def _check_step(
    model: Model, layout: Layout, original_data: Data, original_point: Array
) -> tuple[Array, dict[str, NumpyOrJaxArray]]:
    """Return the next point of plain EM, and the error of each check at `original_point`."""
    data, units = standardize(model, original_data, 0.0)
    problem = DatasetProblem.from_standardized(model, data, units, layout)
    point = problem.to_working(original_point)
    params, (stats, objective) = layout.unflatten(point), problem.e_step(point)
    image = problem.m_step(stats, point)
    errors: dict[str, NumpyOrJaxArray] = {
        "start": jnp.where(is_in_domain(params) & jnp.isfinite(objective), 0.0, jnp.inf),
        "likelihood": (objective - problem.objective(image)) / (1 + abs(objective)),
    }
    if model.unit != "dataset":
        sums = problem.sum_over_rows(point)
        errors |= _check_additivity(model, params, data, sums)
        log_densities = hooks.compute_log_density(model, params, data)
        errors["rows"] = _compute_relative_error(sums[1], data.weights @ log_densities)

    original_problem = DatasetProblem.from_original(model, original_data, layout)
    original_stats, original_objective = original_problem.e_step(original_point)
    original, converted = [original_objective], [objective + units.log_jacobian(data)]
    if resolve_model(model).has_q:
        errors |= _check_q(problem, point, image)
        original += [original_problem.q(original_point, original_stats, original_point)]
        converted += [problem.q(point, stats, point) + hooks.get_q_log_jacobian(model, units, data)]
    errors["units"] = _compute_relative_error(original, converted)

    if supports(model, SupportsAlignment):
        errors["alignment"] = _compute_alignment_error(problem, point)
    if fast_variant := hooks.get_fast_variant(model, data.values.shape[1]):
        fast_problem = DatasetProblem.from_standardized(fast_variant, data, units, layout)
        errors["quick"] = _compute_relative_error(image, fast_problem.em_step(point))
    return problem.to_original(image), errors
