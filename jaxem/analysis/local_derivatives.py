"""Derivatives with respect to the free coordinates, for a tile of fits."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.data_check import pair_with_fitted_data
from jaxem.analysis.fitted_batch import FittedBatch, require_fit
from jaxem.analysis.generalized_eigen import GeneralizedEigenResult
from jaxem.analysis.refinement import (
    Bounds,
    LocalDerivatives,
    NewtonStep,
    RefinementResult,
    compute_dense_newton_step,
    refine_fits,
)
from jaxem.analysis.small_variances import SmallVariances, VarianceDirections
from jaxem.core import hooks
from jaxem.core.coordinates import Coordinates
from jaxem.core.data import Data, DataLike
from jaxem.core.derivatives import Neighborhood
from jaxem.core.loop import MAX_ROUNDING_ERROR
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Layout, is_in_domain
from jaxem.core.problem import DatasetProblem, convert_point
from jaxem.core.spec import resolve_model
from jaxem.core.status import Status
from jaxem.core.units import Units
from jaxem.fitting.preprocessing import prepare_tile
from jaxem.inputs.memory import require_memory
from jaxem.inputs.transfers import download
from jaxem.inputs.validation import has_issue
from jaxem.results.fit_result import Fit
from jaxem.runtime.blas_threads import limit_blas_threads
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.device_profile import count_cores
from jaxem.runtime.tiles import vmap_tile

R = TypeVar("R")

_MAX_FAST_VARIANT_ROUNDING_ERROR = 1e-11  # a smaller error does not affect a report's discrepancy
_MAX_DENSE_BYTES = 2**32
_WORKING_MATRIX_COUNT = 24
# LIKELIHOOD_FELL is absent, because the derivatives at such a fit reveal the model's error.
_STATUSES_WITHOUT_DERIVATIVES = (Status.DEGENERATE, Status.NON_FINITE, Status.INVALID_DATA)


@Kernel
def _convert_points(
    model: Model, layout: Layout, points: Array, units: Units
) -> tuple[Array, Coordinates, Array]:
    """Return the points in the working units, their coordinates, and their rounding errors."""

    def convert_fit(point: Array, units: Units) -> tuple[Array, Coordinates, Array]:
        point = convert_point(model, layout, point, units)
        rounding_error = hooks.estimate_rounding_error(model, layout.unflatten(point), units)
        return point, Coordinates.from_point(layout, point), rounding_error

    return jax.vmap(convert_fit)(points, units)


def compile_for_tile(function: Callable[..., R]) -> Kernel[R]:
    """Compile ``function(neighborhood, *arrays)`` of one fit for `DerivativeEvaluator.evaluate`."""

    def process_tile(
        model: Model, layout: Layout, is_active: Array, tile: Data, *arguments: object
    ) -> R:
        def process_fit(
            data: Data,
            units: Units,
            point: Array,
            coordinates: Coordinates,
            displacement: Array,
            *arrays: Array,
        ) -> R:
            problem = DatasetProblem.from_standardized(model, data, units, layout)
            neighborhood = Neighborhood(problem, coordinates, point).recenter(displacement)
            return function(neighborhood, *arrays)

        copies = layout.n_coordinates
        return vmap_tile(
            process_fit, model, layout, tile, *arguments, is_active=is_active, copy_count=copies
        )

    return Kernel(process_tile)


def compute_checked_objective(neighborhood: Neighborhood) -> Array:
    """Return the objective, or NaN at a point that is outside the domain or degenerate."""
    problem, _, point = neighborhood
    is_valid = is_in_domain(problem.layout.unflatten(point))
    is_valid &= problem.estimate_rounding_error(point) < MAX_ROUNDING_ERROR
    return jnp.where(is_valid, problem.objective(point), jnp.nan)


@compile_for_tile
def _compute_dense_derivatives(neighborhood: Neighborhood) -> tuple[Array, ...]:
    """Return the arrays of `LocalDerivatives`."""
    score, observed = neighborhood.compute_observed_information()
    complete = neighborhood.compute_complete_information()
    unidentified = neighborhood.get_unidentified_directions()
    objective = compute_checked_objective(neighborhood)
    return (
        objective,
        score,
        jnp.diag(observed),
        jnp.diag(complete),
        unidentified,
        complete,
        observed,
    )


class DerivativeEvaluator:
    """A tile of fits and their data, in the working units.

    Attributes:
        is_usable: (fits,) a mask of the fits that have valid data and non-degenerate parameters,
            and are not padding.
        entries: (fits, P) the index of each coordinate in the flat parameters.
    """

    def __init__(
        self, fitted: FittedBatch, indices: np.ndarray, tile: Data, has_derivatives: np.ndarray
    ) -> None:
        model, self.layout = fitted.model, fitted.layout
        is_padding = np.append(False, indices[1:] == indices[:-1])
        self.is_usable = has_derivatives[indices] & ~has_issue(fitted.issues[indices]) & ~is_padding
        (self.data, self.units, _), _ = prepare_tile(model, tile, fitted.batch.resolution[indices])

        fast_variant = model
        # Along a sequence, the accuracy of a fast variant also depends on the data.
        if not is_grouped(model):
            fast_variant = hooks.get_fast_variant(model, fitted.batch.column_count) or model
        converted = _convert_points(fast_variant, self.layout, fitted.points[indices], self.units)
        self.points, self.coordinates, rounding_error = download(converted)
        self.entries: np.ndarray = self.coordinates.entry
        is_accurate = (rounding_error[self.is_usable] < _MAX_FAST_VARIANT_ROUNDING_ERROR).all()
        self.model = fast_variant if is_accurate else model

    @overload
    def evaluate(
        self,
        kernel: Kernel[Array],
        displacement: np.ndarray,
        *arrays: np.ndarray,
        is_active: np.ndarray | bool = True,
    ) -> np.ndarray: ...

    @overload
    def evaluate(
        self,
        kernel: Kernel[tuple[Array, ...]],
        displacement: np.ndarray,
        *arrays: np.ndarray,
        is_active: np.ndarray | bool = True,
    ) -> tuple[np.ndarray, ...]: ...

    def evaluate(
        self,
        kernel: Callable[..., object],
        displacement: np.ndarray,
        *arrays: np.ndarray,
        is_active: np.ndarray | bool = True,
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """Call a `kernel` from `compile_for_tile`, at the (fits, P) `displacement` from the fits.

        The results are undefined for a fit unless both `is_usable` and `is_active` are true.
        """
        arguments = self.data, self.units, self.points, self.coordinates, displacement, *arrays
        results = kernel(self.model, self.layout, self.is_usable & is_active, *arguments)
        return download(results)

    def evaluate_derivatives(
        self, kernel: Kernel[tuple[Array, ...]], displacement: np.ndarray, is_active: np.ndarray
    ) -> LocalDerivatives:
        """Call a `kernel` that returns the arrays of `LocalDerivatives` in order."""
        arrays = self.evaluate(kernel, displacement, is_active=is_active)
        return LocalDerivatives._make((*arrays[:5], arrays[5:]))

    def refine(
        self,
        kernel: Kernel[tuple[Array, ...]],
        compute_step: Callable[[LocalDerivatives, np.ndarray, np.ndarray, np.ndarray], NewtonStep],
        compute_curvatures: Callable[
            [LocalDerivatives, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]
        ],
    ) -> RefinementResult:
        """Raise the variances of 0 in `points` to their margins, and then call `refine_fits`.

        Args:
            kernel: as for `evaluate_derivatives`.
            compute_step: as for `refine_fits`.
            compute_curvatures: takes the derivatives, their displacements, and the directions of a
                `CurvatureFunction`.
        """
        evaluate = partial(self.evaluate_derivatives, kernel)

        def evaluate_start() -> tuple[Bounds, LocalDerivatives, SmallVariances]:
            bounds = Bounds.from_points(self.layout, self.coordinates, self.points)
            displacement = bounds.clip(np.zeros_like(bounds.distance))
            derivatives = evaluate(displacement, self.is_usable)
            usable_points = np.where(self.is_usable[:, None], self.points, np.nan)
            variances = VarianceDirections.from_points(self.layout, self.entries, usable_points)
            curvatures = partial(compute_curvatures, derivatives, displacement)
            small = SmallVariances.from_derivatives(variances, derivatives.score, curvatures)
            return bounds, derivatives, small

        bounds, initial, small = evaluate_start()
        if (displacement := small.compute_displacement_to_margins()).any():
            fit_indices, self.points = np.arange(len(self.points))[:, None], self.points.copy()
            entry, partner, sign, *_ = map(np.asarray, self.coordinates)
            np.add.at(self.points, (fit_indices, entry), displacement)
            np.add.at(self.points, (fit_indices, partner), sign * displacement)
            bounds, initial, small = evaluate_start()
        return refine_fits(evaluate, compute_step, bounds, initial, small, self.is_usable)

    def refine_dense(self) -> tuple[RefinementResult, GeneralizedEigenResult, np.ndarray]:
        """Refine with dense matrices. Return the result, its eigenproblem, and the verdicts.

        The complete information in the eigenproblem is capped for a fit with a small variance.
        """
        refined = self.refine(
            _compute_dense_derivatives,
            compute_dense_newton_step,
            lambda derivatives, _, directions: derivatives.compute_curvatures(directions),
        )
        eigen = refined.derivatives.solve_eigenproblem(
            refined.on_boundary, refined.has_small_variance
        )
        verdict = refined.classify_points(eigen.min_observed_fraction, eigen.rounding_error)
        return refined, eigen, verdict


def map_evaluators(
    function: Callable[[DerivativeEvaluator], R], fit: Fit, data: DataLike, extra_elements: int
) -> R:
    """Apply `function` to each tile of fits, and return its results with an axis of datasets.

    `extra_elements` is the size of the work on one fit that does not depend on its rows.
    """
    fitted = pair_with_fitted_data(fit, data)
    dataset_count = len(fitted.batch)
    has_derivatives = ~np.isin(fit.status, _STATUSES_WITHOUT_DERIVATIVES)
    has_derivatives = np.broadcast_to(has_derivatives, dataset_count)

    def process_tile(indices: np.ndarray, tile: Data) -> R:
        with np.errstate(all="ignore"):  # unusable fits are computed too, and then masked
            return function(DerivativeEvaluator(fitted, indices, tile, has_derivatives))

    # Tiles already run on all cores, so BLAS's own threads would only compete with them.
    with limit_blas_threads() if dataset_count >= count_cores() > 1 else nullcontext():
        results = fitted.map_tiles(
            process_tile, extra_elements=extra_elements, pass_count=8 * fit.layout.n_coordinates
        )
    fitted.warn_if_invalid()
    return results


def require_information(fit: Fit) -> None:
    """Raise an error unless `fit` has an information matrix over at least one free parameter."""
    require_fit(fit)
    if not resolve_model(fit.model).has_q:
        raise TypeError(
            f"{type(fit.model).__name__} has no q, so it has no information matrix. "
            "Use jaxem.core.jacobian and jaxem.observed_rate for its rate."
        )
    if not fit.layout.n_coordinates:
        raise ValueError("This fit has no free parameters. Remove some entries from fixed.")


def require_dense_capacity(fit: Fit, matrices_per_fit: int, remedy: str) -> None:
    """Raise ValueError if this many (P, P) matrices for each fit exceed the memory limit."""
    require_information(fit)
    size, fit_count = fit.layout.n_coordinates, np.size(fit.status)
    required_bytes = 8 * size**2 * (matrices_per_fit * fit_count + _WORKING_MATRIX_COUNT)
    if required_bytes > _MAX_DENSE_BYTES:
        raise ValueError(
            f"Dense matrices of {size:,} parameters for {fit_count:,} fits need "
            f"{required_bytes / 2**30:,.1f} GiB, and the limit is {_MAX_DENSE_BYTES >> 30} GiB. "
            f"{remedy}"
        )
    require_memory(required_bytes / 8, f"Dense matrices of {size:,} parameters", remedy)
