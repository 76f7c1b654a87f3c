"""The log-likelihood, and Q and H of (3.19), at parameters that the user passes."""

from dataclasses import replace

import numpy as np
from jax import Array

from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.core import hooks
from jaxem.core.data import Data, DataLike
from jaxem.core.model import Model
from jaxem.core.params import Layout, ParamsLike
from jaxem.core.problem import DatasetProblem
from jaxem.core.rows import normalize_rows
from jaxem.core.status import Status
from jaxem.inputs.transfers import download
from jaxem.inputs.validation import has_issue
from jaxem.results.fit_result import Fit, make_messages
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.tiles import vmap_tile


@use_float64
def evaluate(model: Model, params: ParamsLike, data: DataLike) -> Fit:
    """Return a `Fit` at `params` without taking a step, for use with any function of a fit.

    Args:
        model: such as ``GaussianMixture(3)``.
        params: a ``model.Params``, or a dict of all its fields. For a batch, a field may have a
            leading axis of datasets.
        data: one dataset, as for `fit`. It is a batch if it is (datasets, rows, columns), a list
            of tables, or a list of vectors of unequal lengths.

    Returns:
        One fit or a batch. The status is MAX_STEPS wherever the log-likelihood is finite.
    """
    fitted = FittedBatch.from_params(model, params, data)
    batch, layout = fitted.batch, fitted.layout
    log_likelihoods, log_priors, n_observations = compute_totals(fitted)
    fitted.warn_if_invalid()

    status = np.where(np.isfinite(log_likelihoods), Status.MAX_STEPS, Status.NON_FINITE)
    is_invalid = has_issue(fitted.issues)
    status[is_invalid], log_likelihoods[is_invalid] = Status.INVALID_DATA, np.nan
    messages = make_messages(status, fitted.issues, batch.metadata)
    messages[status == Status.MAX_STEPS] = "No step was taken from the given parameters."
    fits = Fit(
        model=model,
        layout=layout,
        params=layout.unflatten(fitted.points),
        log_likelihood=log_likelihoods,
        objective=log_likelihoods + log_priors,
        status=status.astype(np.int8),
        n_steps=np.zeros(len(batch), int),
        n_likelihood_evaluations=np.ones(len(batch), int),
        n_starts=np.zeros(len(batch), int),
        n_starts_at_maximum=np.zeros(len(batch), int),
        n_observations=n_observations,
        message=messages,
        naming=batch.metadata,
        keys=batch.keys,
    )
    return fits if batch.batched else fits[0]


def log_likelihood(model: Model, params: ParamsLike, data: DataLike) -> float | np.ndarray:
    """Return log p(data; params): the total over the rows, with all constants.

    Args:
        model: such as ``GaussianMixture(3)``.
        params: as for `evaluate`.
        data: one dataset or a batch, as for `evaluate`.

    Returns:
        A scalar, or a (datasets,) array for a batch.
    """
    return evaluate(model, params, data).log_likelihood


def Q(model: Model, params: ParamsLike, previous: ParamsLike, data: DataLike) -> float | np.ndarray:
    """Return Q(params | previous): the expected complete log-likelihood, plus any log prior.

    See Dempster, Laird and Rubin (1977).

    Args:
        model: such as ``GaussianMixture(3)``.
        params: the parameters of the complete log-likelihood, as for `evaluate`.
        previous: the parameters under which the expectation is taken, in the same form.
        data: one dataset or a batch, as for `evaluate`.

    Returns:
        A scalar, or a (datasets,) array for a batch.
    """
    q, _ = _compute_q_and_objective(model, params, previous, data)
    return q


def H(model: Model, params: ParamsLike, previous: ParamsLike, data: DataLike) -> float | np.ndarray:
    """Return H(params | previous) of (3.20): the expected log posterior of the latent variables.

    It is computed as Q minus the objective. See Dempster, Laird and Rubin (1977).

    Args:
        model: such as ``GaussianMixture(3)``.
        params: the parameters of the posterior, as for `evaluate`.
        previous: the parameters under which the expectation is taken, in the same form.
        data: one dataset or a batch, as for `evaluate`.

    Returns:
        A scalar, or a (datasets,) array for a batch.
    """
    q, objective = _compute_q_and_objective(model, params, previous, data)
    return q - objective


def compute_totals(fitted: FittedBatch) -> tuple[np.ndarray, ...]:
    """Return the (datasets,) log-likelihoods, log priors and numbers of observations."""

    def process_tile(indices: np.ndarray, tile: Data) -> tuple[np.ndarray, ...]:
        return download(_totals_kernel(fitted.model, fitted.layout, fitted.points[indices], tile))

    return fitted.map_tiles(process_tile, requires_maximum=False)


@Kernel
def _totals_kernel(
    model: Model, layout: Layout, points: Array, tile: Data
) -> tuple[Array, Array, Array]:
    def evaluate_dataset(data: Data, point: Array) -> tuple[Array, Array, Array]:
        problem = DatasetProblem.from_original(model, data, layout)
        n_observations = hooks.count_observations(model, normalize_rows(model, data))
        return problem.sum_over_rows(point)[1], problem.log_prior(point), n_observations

    return vmap_tile(evaluate_dataset, model, layout, tile, points)


@Kernel
def _q_kernel(
    model: Model, layout: Layout, tile: Data, points: Array, previous_points: Array
) -> tuple[Array, Array]:
    def evaluate_dataset(data: Data, point: Array, previous: Array) -> tuple[Array, Array]:
        problem = DatasetProblem.from_original(model, data, layout)
        stats, _ = problem.e_step(previous)
        return problem.q(point, stats, previous), problem.objective(point)

    return vmap_tile(evaluate_dataset, model, layout, tile, points, previous_points)


@use_float64
def _compute_q_and_objective(
    model: Model, params: ParamsLike, previous: ParamsLike, data: DataLike
) -> np.ndarray:
    """Return Q and the objective at `params`, as a (2,) or (2, datasets) array."""
    fitted = FittedBatch.from_params(model, params, data)
    previous_fitted = FittedBatch.from_params(model, previous, fitted.batch, "previous")
    if (previous_count := len(previous_fitted.batch)) > 1:
        fitted = replace(fitted, batch=fitted.batch.broadcast(previous_count, "previous"))
    shape = len(fitted.batch), fitted.layout.size
    points = np.broadcast_to(fitted.points, shape)
    previous_points = np.broadcast_to(previous_fitted.points, shape)

    def process_tile(indices: np.ndarray, tile: Data) -> tuple[Array, Array]:
        return _q_kernel(model, fitted.layout, tile, points[indices], previous_points[indices])

    results = np.stack(fitted.map_tiles(process_tile))
    fitted.warn_if_invalid()
    results = np.where(has_issue(fitted.issues), np.nan, results)
    return results if fitted.batch.batched else results[:, 0]
