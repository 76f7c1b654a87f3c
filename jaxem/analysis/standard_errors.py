"""Standard errors, from the observed information I_c - I_m."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.fitted_batch import mask_with_nan
from jaxem.analysis.generalized_eigen import restrict_to_face
from jaxem.analysis.local_derivatives import (
    DerivativeEvaluator,
    compile_for_tile,
    map_evaluators,
    require_dense_capacity,
)
from jaxem.analysis.report import VERDICT_MESSAGES, is_maximum
from jaxem.core import hooks
from jaxem.core.data import Data, DataLike
from jaxem.core.derivatives import Neighborhood
from jaxem.core.groups import total_by_group, weights_of_groups
from jaxem.core.model import is_grouped
from jaxem.core.params import Params
from jaxem.results.batchable import BatchableResult
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64

_FAILURE_MESSAGES = VERDICT_MESSAGES | {
    "distant": (
        "The fit is more than one standard error from its maximum. Fit for longer, with a smaller "
        "tol or a larger max_steps."
    )
}


@dataclass(frozen=True, eq=False)
class ParameterCovariance(BatchableResult):
    """The result of `parameter_covariance`. In a batch, each field has a leading axis of datasets.

    Attributes:
        matrix: (P, P) the covariance of the estimates of the free parameters.
        names: (P,) the names of those parameters, as in a `Report`.
    """

    matrix: np.ndarray
    names: np.ndarray

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]


def standard_errors(fit: Fit, data: DataLike, *, sandwich: bool = False) -> Params:
    """Compute the standard errors of the estimates, from the inverse of the observed information.

    Args:
        fit: one fit or a batch.
        data: the data that were fitted: (rows, columns), or (datasets, rows, columns) for a batch,
            or any other form that `fit` or `fit_batch` accepts.
        sandwich: whether to use the sandwich estimator (Huber, 1967; White, 1982), which remains
            valid if the model is misspecified.

    Returns:
        A ``model.Params`` with the shapes of ``fit.params``. An entry is 0 if it is fixed, and NaN
        if it is on a boundary or not identified. If a fit is not at a maximum, all its entries are
        NaN, and a `ConvergenceWarning` gives the reason.
    """
    errors, _ = _compute_uncertainty(fit, data, sandwich, as_matrix=False)
    return fit.layout.unflatten(errors)


def parameter_covariance(
    fit: Fit, data: DataLike, *, sandwich: bool = False
) -> ParameterCovariance:
    """Compute the covariance matrix of the estimates: the inverse of the observed information.

    Args:
        fit: one fit or a batch, with P free parameters.
        data: the data that were fitted, as for `standard_errors`.
        sandwich: whether to use the sandwich estimator (Huber, 1967; White, 1982), which remains
            valid if the model is misspecified.

    Returns:
        The (P, P) matrix, or (datasets, P, P) for a batch, and the names of its rows. The row and
        column of a parameter are NaN if its standard error is.
    """
    matrix, entries = _compute_uncertainty(fit, data, sandwich, as_matrix=True)
    return ParameterCovariance(matrix, np.array(fit.names, object)[entries])


@compile_for_tile
def _compute_units_jacobian(neighborhood: Neighborhood) -> Array:
    return neighborhood.compute_units_jacobian()


@compile_for_tile
def _sum_score_outer_products(neighborhood: Neighborhood) -> Array:
    """Return the (P, P) weighted sum of the outer products of the scores of the rows or groups.

    In a sequence each step contributes the score of its predictive density, because the total
    score of a single sequence is 0.
    """
    problem, model = neighborhood.problem, neighborhood.problem.model

    def add_block(total: Array, block: Data) -> tuple[Array, None]:
        def compute_log_densities(displacement: Array) -> Array:
            params = problem.layout.unflatten(neighborhood.get_point(displacement))
            weights = block.weights if is_grouped(model) else jnp.ones_like(block.weights)
            terms = hooks.compute_log_density(model, params, replace(block, weights=weights))
            return total_by_group(terms, block) if model.unit == "group" else terms

        _, scores = neighborhood.compute_jacobian(compute_log_densities)
        weights = weights_of_groups(block) if model.unit == "group" else block.weights
        return total + scores.T * weights[None] @ scores, None

    origin = neighborhood.coordinates.origin
    return jax.lax.scan(add_block, jnp.outer(origin, origin), problem.blocks)[0]


def _propagate_errors(
    covariance: np.ndarray,
    units_jacobian: np.ndarray,
    entries: np.ndarray,
    is_undetermined: np.ndarray,
) -> np.ndarray:
    """Return the (fits, size) standard errors of the flat parameters, by the delta method."""
    # Normalizing the rows first prevents overflow and underflow of the squares, in any units.
    scale = abs(units_jacobian).max(-1, keepdims=True)
    normalized = np.where(scale > 0, units_jacobian / scale, 0)
    errors = scale[..., 0] * np.sqrt((normalized @ covariance * normalized).sum(-1))
    coordinate_errors = np.take_along_axis(errors, entries, 1)
    np.put_along_axis(errors, entries, np.where(is_undetermined, np.nan, coordinate_errors), 1)
    errors[(errors == 0) & (scale[..., 0] > 0)] = np.nan  # determined by entries on a boundary
    return errors


@use_float64
def _compute_uncertainty(
    fit: Fit, data: DataLike, sandwich: bool, as_matrix: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariance matrix or the flat standard errors, and each coordinate's entry."""

    def process_tile(evaluator: DerivativeEvaluator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        refined, eigen, verdict = evaluator.refine_dense()
        on_boundary, entries = refined.on_boundary, evaluator.entries
        covariance = restrict_to_face(eigen.invert_observed_information(), on_boundary, 0)
        if sandwich:
            products = evaluator.evaluate(_sum_score_outer_products, refined.displacement)
            covariance = covariance @ restrict_to_face(products, on_boundary, 0) @ covariance
        units_jacobian = evaluator.evaluate(_compute_units_jacobian, refined.displacement)
        is_undetermined = on_boundary | refined.derivatives.unidentified.any(2)
        if as_matrix:
            to_original = np.take_along_axis(units_jacobian, entries[:, :, None], axis=1)
            covariance = to_original @ covariance @ to_original.mT
            result = restrict_to_face(covariance, is_undetermined, np.nan)
        else:
            result = _propagate_errors(covariance, units_jacobian, entries, is_undetermined)
        failure = np.where(refined.distance > 1, "distant", "")
        failure = np.where(is_maximum(verdict), failure, verdict)
        return mask_with_nan(result, failure != ""), entries, failure

    remedy = "Fix some parameters, or pass fewer fits at a time."
    require_dense_capacity(fit, matrices_per_fit=int(as_matrix), remedy=remedy)
    extra_elements = fit.layout.n_coordinates**2
    results, entries, failures = map_evaluators(process_tile, fit, data, extra_elements)
    if len(indices := np.flatnonzero(failures != "")):
        summary = "The standard errors are NaN."
        if fit.batched:
            summary = f"The standard errors of {len(indices):,} fits are NaN. Dataset {indices[0]}:"
        emit_warning(f"{summary} {_FAILURE_MESSAGES[failures[indices[0]]]}")
    return (results, entries) if fit.batched else (results[0], entries[0])
