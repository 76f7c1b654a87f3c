"""The rate of convergence of EM, from both sides of (3.24)."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from jax import Array

from jaxem.analysis.fitted_batch import mask_with_nan
from jaxem.analysis.generalized_eigen import apply_matrix, make_projector, restrict_to_face
from jaxem.analysis.local_derivatives import (
    DerivativeEvaluator,
    compile_for_tile,
    map_evaluators,
    require_dense_capacity,
    require_information,
)
from jaxem.analysis.matrix_free import compute_matrix_free_fields
from jaxem.analysis.report import Report, is_maximum, is_within_tolerance
from jaxem.core.data import DataLike
from jaxem.core.derivatives import Neighborhood
from jaxem.fitting.options import require_integer
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64


@use_float64
def convergence(fit: Fit, data: DataLike, *, leading: int | None = None) -> Report:
    """Compute the rate of convergence of EM at a fit, in two independent ways.

    By (3.24), the Jacobian of the EM map equals I_c⁻¹ I_m, the fraction of missing information
    (Dempster, Laird and Rubin, 1977). The Jacobian comes from automatic differentiation, and the
    information from (3.25) and (3.26). Both are evaluated at the point near `fit` where the score
    is zero, which Newton's method finds. They describe plain EM, whichever accelerator was used.

    Args:
        fit: one fit or a batch, with P free parameters.
        data: the data that were fitted: (rows, columns), or (datasets, rows, columns) for a batch,
            or any other form that `fit` or `fit_batch` accepts.
        leading: the number of eigenvalues of each side to compute, from 1 to P - 2, using only
            matrix-vector products. The report then has no matrices, and its discrepancy covers
            only those directions. By default all P are computed from dense matrices.

    Returns:
        A `Report`. For a batch, each of its fields has a leading axis of datasets.
    """
    require_information(fit)
    size = fit.layout.n_coordinates
    compute_fields: Callable[[DerivativeEvaluator], dict[str, np.ndarray]]
    if leading is None:
        remedy = "Use leading=5 for the leading eigenvalues, or pass fewer fits at a time."
        require_dense_capacity(fit, matrices_per_fit=6, remedy=remedy)
        compute_fields, extra_elements = _compute_dense_fields, size**2
    else:
        require_integer("leading", leading, 1, size - 2)
        compute_fields = partial(compute_matrix_free_fields, count=leading)
        extra_elements = sys.maxsize  # forces tiles of one fit

    def process_tile(evaluator: DerivativeEvaluator) -> dict[str, np.ndarray]:
        fields = compute_fields(evaluator) | {"entries": evaluator.entries}
        return mask_with_nan(fields, fields["verdict"] == "undefined")

    fields = map_evaluators(process_tile, fit, data, extra_elements)
    names = np.array(fit.names, object)[fields.pop("entries")]
    params = fit.layout.unflatten(fields.pop("params"))
    report = Report(names=names, params=params, **fields)
    return report if fit.batched else report[0]


@compile_for_tile
def _linearize_em_map(neighborhood: Neighborhood) -> tuple[Array, ...]:
    """Return M(θ) - θ, the Jacobian of M, θ in the data's own units, and the Jacobian of that."""
    residual, jacobian = neighborhood.compute_em_jacobian()
    point = neighborhood.problem.to_original(neighborhood.point)
    return residual, jacobian, point, neighborhood.compute_units_jacobian()


def _compute_sorted_eigenvalues(matrices: np.ndarray, is_finite: np.ndarray) -> np.ndarray:
    """Return (fits, P) eigenvalues by descending modulus, or NaN unless `is_finite`."""
    values = np.linalg.eigvals(np.where(is_finite[:, None, None], matrices, 0))
    order = np.argsort(-abs(values), axis=1)
    return np.where(is_finite[:, None], np.take_along_axis(values, order, axis=1), np.nan)


def _compute_dense_fields(evaluator: DerivativeEvaluator) -> dict[str, np.ndarray]:
    """Return the fields of a `Report` for a tile of fits, with flat `params` and no `names`."""
    refined, eigen, verdict = evaluator.refine_dense()
    on_boundary, unidentified = refined.on_boundary, refined.derivatives.unidentified
    complete, observed = refined.derivatives.information
    variance = np.linalg.diagonal(eigen.invert_observed_information())
    if refined.has_small_variance.any():  # (3.24) needs the complete information without a cap
        eigen = refined.derivatives.solve_eigenproblem(on_boundary)
    em_step, jacobian, point, units_jacobian = evaluator.evaluate(
        _linearize_em_map, refined.displacement
    )
    missing = complete - observed
    fraction_rows = eigen.vectors.mT @ restrict_to_face(missing, on_boundary, 0)
    fraction = eigen.vectors @ fraction_rows

    # In the basis of eigenvectors the complete information is the identity, so the units cancel.
    to_basis = eigen.vectors.mT @ restrict_to_face(complete, on_boundary, 0)
    jacobian_rows = to_basis @ restrict_to_face(jacobian, on_boundary, 0)
    difference = (jacobian_rows - fraction_rows) @ eigen.vectors
    discrepancy = np.linalg.norm(difference, axis=(1, 2))
    residual = np.linalg.norm(apply_matrix(to_basis, em_step), axis=1)
    contributions = abs(eigen.vectors[:, :, 0] * to_basis[:, 0])

    # Deflation changes the eigenvalue of each unidentified direction from 1 to 0.
    deflated = jacobian - make_projector(unidentified, complete, on_boundary)
    spectrum = _compute_sorted_eigenvalues(deflated, np.isfinite(jacobian).all((1, 2)))

    complete_variance = np.linalg.diagonal(eigen.invert_complete_information())
    has_variance = is_maximum(verdict)[:, None] & ~on_boundary & ~unidentified.any(2)

    is_undefined, identity = verdict == "undefined", np.eye(on_boundary.shape[1])
    to_original = np.take_along_axis(units_jacobian, evaluator.entries[:, :, None], axis=1)
    to_working = np.linalg.inv(np.where(is_undefined[:, None, None], identity, to_original))
    return {
        "rate": abs(spectrum[:, 0]),
        "discrepancy": discrepancy,
        "residual": residual,
        "agrees": is_within_tolerance(discrepancy, residual, eigen.rounding_error) & ~is_undefined,
        "moved": refined.distance,
        "verdict": verdict,
        "params": point,
        "on_boundary": on_boundary,
        "eigenvalues": np.where(eigen.is_free, 1 - eigen.observed_fractions, np.nan),
        "eigenvectors": np.where(eigen.is_free[:, None], to_original @ eigen.vectors, np.nan),
        "jacobian_eigenvalues": spectrum.real,
        "slowest_direction": contributions / contributions.sum(1, keepdims=True),
        "missing_by_parameter": np.where(has_variance, 1 - complete_variance / variance, np.nan),
        "jacobian": to_original @ jacobian @ to_working,
        "missing_fraction": restrict_to_face(
            to_original @ fraction @ to_working, on_boundary, np.nan
        ),
        "complete_information": to_working.mT @ complete @ to_working,
        "missing_information": to_working.mT @ missing @ to_working,
        "observed_information": to_working.mT @ observed @ to_working,
    }
