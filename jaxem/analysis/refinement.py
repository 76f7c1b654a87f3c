"""Trust-region Newton steps from a fit to the nearby point where the score is zero.

Away from that point, the two sides of (3.24) differ in proportion to the distance. For a correct
model that is 0.01 nat below its maximum, the discrepancy is as large as for an incorrect one.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxem.analysis.generalized_eigen import (
    EPS,
    GeneralizedEigenResult,
    apply_matrix,
    cap_complete_information,
    solve_generalized_eigenproblem,
)
from jaxem.analysis.small_variances import SmallVariances, is_variance_domain
from jaxem.core.coordinates import Coordinates
from jaxem.core.domains import CovarianceDomain
from jaxem.core.params import Layout

T = TypeVar("T")

_SINGULARITY_TOLERANCE = 1e-6  # an eigenvalue of I_c⁻¹ I_m within this distance of 1 counts as 1
_BOUND_MARGIN = 1e-12  # the minimum distance from a bound, where the derivatives are 0 / 0
_STEP_TOLERANCE = 1e-9  # in the metric of the complete information
_LOCAL_RADIUS = 0.1  # in standard errors; within it, Newton's method may converge to a saddle
_MAX_ITERATIONS = 50


class LocalDerivatives(NamedTuple):
    """The objective of each fit and its derivatives, in the working units.

    Attributes:
        objective: (fits,) NaN outside the domain.
        score: (fits, P) its gradient.
        observed_diagonal: (fits, P) the diagonal of the observed information.
        complete_diagonal: (fits, P) the diagonal of the complete information.
        unidentified: (fits, P, m) directions along which the likelihood is constant.
        information: the (fits, P, P) complete and observed information, or nothing in a
            matrix-free analysis.
    """

    objective: np.ndarray
    score: np.ndarray
    observed_diagonal: np.ndarray
    complete_diagonal: np.ndarray
    unidentified: np.ndarray
    information: tuple[np.ndarray, ...]

    def compute_curvatures(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the complete and the observed information along (fits, m, P) `directions`."""
        matrices = (np.nan_to_num(x, posinf=0, neginf=0) for x in self.information)
        complete, observed = ((directions @ x * directions).sum(-1) for x in matrices)
        return complete, observed

    def solve_eigenproblem(
        self, on_boundary: np.ndarray, is_capped: np.ndarray | None = None
    ) -> GeneralizedEigenResult:
        """`is_capped` is a (fits,) mask for `cap_complete_information`."""
        complete, observed = self.information
        if is_capped is not None and is_capped.any():
            complete = cap_complete_information(complete, observed, on_boundary, is_capped)
        return solve_generalized_eigenproblem(complete, observed, self.unidentified, on_boundary)


class NewtonStep(NamedTuple):
    """One Newton step for each fit.

    Attributes:
        displacement: (fits, P) the step.
        observed_norm: (fits,) its length in the observed information, which is in standard errors.
        complete_norm: (fits,) its length in the complete information.
    """

    displacement: np.ndarray
    observed_norm: np.ndarray
    complete_norm: np.ndarray


class RefinementResult(NamedTuple):
    """The final state of `refine_fits`.

    Attributes:
        displacement: (fits, P) from the fitted parameters.
        on_boundary: (fits, P) a mask of the coordinates that are held at a bound.
        derivatives: at the final point.
        distance: (fits,) the length of `displacement`, in standard errors.
        is_defined: (fits,) whether the fit is usable, and has finite derivatives.
        is_stationary: (fits,) whether the score of the free coordinates is zero.
        is_boundary_unstable: (fits,) whether EM would leave the boundary after a perturbation.
        is_boundary_flat: (fits,) whether the objective is flat in a variance that is held at 0.
        has_small_variance: (fits,) whether a variance near 0 inflates the complete information.
    """

    displacement: np.ndarray
    on_boundary: np.ndarray
    derivatives: LocalDerivatives
    distance: np.ndarray
    is_defined: np.ndarray
    is_stationary: np.ndarray
    is_boundary_unstable: np.ndarray
    is_boundary_flat: np.ndarray
    has_small_variance: np.ndarray

    def classify_points(
        self, min_observed_fraction: np.ndarray, rounding_error: np.ndarray
    ) -> np.ndarray:
        """Return each fit's `Report.verdict`, given the smallest of its `observed_fractions`."""
        tolerance = _SINGULARITY_TOLERANCE + rounding_error
        conditions = {
            "undefined": ~self.is_defined | np.isnan(min_observed_fraction + rounding_error),
            "unconverged": ~self.is_stationary,
            "saddle": self.is_boundary_unstable | (min_observed_fraction < -tolerance),
            "singular": self.is_boundary_flat | (min_observed_fraction <= tolerance),
            "boundary": self.on_boundary.any(1),
        }
        return np.select(list(conditions.values()), list(conditions), "maximum").astype(object)


class VarianceComponentBlock(NamedTuple):
    """A field whose boundary is the set of singular matrices.

    Attributes:
        matrix: (fits, q, q) its fitted value.
        coordinate_indices: the indices of its coordinates among all P.
        rows: the row of `matrix` of each of these coordinates.
        columns: the column of `matrix` of each.
    """

    matrix: np.ndarray
    coordinate_indices: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    def find_active_constraints(
        self, displacement: np.ndarray, derivatives: LocalDerivatives
    ) -> np.ndarray:
        """Return whether coordinate-wise Newton steps would make the matrix singular.

        The boundary is curved, so the whole matrix is then held at its fitted value. If only
        variances are free, each is tested separately.
        """
        indices = self.coordinate_indices
        values = displacement[:, indices] + self.matrix[:, self.rows, self.columns]
        score = derivatives.score[:, indices]
        proposal = values + np.nan_to_num(score / abs(derivatives.observed_diagonal[:, indices]))
        if (self.rows == self.columns).all():
            return (proposal <= 0) & (abs(score * values) < 0.1)
        matrix = self.matrix.copy()
        matrix[:, self.rows, self.columns] = matrix[:, self.columns, self.rows] = proposal
        is_singular = ~CovarianceDomain().is_valid(matrix) & (abs((score * values).sum(1)) < 0.1)
        return is_singular[:, None]


class Bounds(NamedTuple):
    """The nearer bound of each coordinate, relative to the fitted parameters.

    Attributes:
        inward_sign: (fits, P) the sign of a move away from that bound, or 0 if there is none.
        distance: (fits, P) to that bound.
        margin: (fits, P) the minimum distance to keep from it.
        variance_components: the fields whose boundary is the set of singular matrices.
        is_variance: (P,) a mask of the coordinates of positive fields and covariances.
    """

    inward_sign: np.ndarray
    distance: np.ndarray
    margin: np.ndarray
    variance_components: list[VarianceComponentBlock]
    is_variance: np.ndarray

    @classmethod
    def from_points(cls, layout: Layout, coordinates: Coordinates, points: np.ndarray) -> "Bounds":
        entries, blocks = np.asarray(coordinates.entry), []
        is_variance = np.zeros(entries.shape[1], bool)
        for _, domain, free, span in layout.iterate_fields():
            indices = np.flatnonzero((entries[0] >= span.start) & (entries[0] < span.stop))
            is_variance[indices] = is_variance_domain(domain)
            if domain.has_singular_boundary and len(indices):
                matrix = points[:, span].reshape(-1, *free.shape)
                rows, columns = np.unravel_index(entries[0, indices] - span.start, free.shape)
                blocks.append(VarianceComponentBlock(matrix, indices, rows, columns))
        values = np.take_along_axis(points, entries, axis=1)
        to_lower = values - np.asarray(coordinates.lower)
        to_upper = np.asarray(coordinates.upper) - values
        distance = np.minimum(to_lower, to_upper)
        is_bounded = np.isfinite(distance)
        # A positive parameter has units, so its margin must be relative.
        is_relative = np.isinf(to_upper) & (distance > 0)
        margin = np.where(is_relative, 1e-6 * distance, _BOUND_MARGIN)
        return cls(
            inward_sign=np.where(to_lower <= to_upper, 1, -1) * is_bounded,
            distance=np.where(is_bounded, distance, 0),
            margin=np.where(is_bounded, margin, 0),
            variance_components=blocks,
            is_variance=is_variance,
        )

    @property
    def limit(self) -> np.ndarray:
        """The displacement that puts each coordinate at `margin` from its bound."""
        return self.inward_sign * (self.margin - self.distance)

    def clip(self, displacement: np.ndarray) -> np.ndarray:
        is_outside = self.inward_sign * displacement < self.inward_sign * self.limit
        return np.where(is_outside, self.limit, displacement)

    def compute_growth_rate(
        self, displacement: np.ndarray, derivatives: LocalDerivatives
    ) -> np.ndarray:
        """Return the fraction by which an EM step would increase the distance from the bound."""
        distance = self.distance + self.inward_sign * displacement
        inward_score = self.inward_sign * derivatives.score
        return inward_score / (abs(derivatives.complete_diagonal) * distance)

    def find_active_constraints(
        self, displacement: np.ndarray, derivatives: LocalDerivatives
    ) -> np.ndarray:
        """Return a mask of the coordinates that are at a bound, or whose Newton step crosses it."""
        distance = self.distance + self.inward_sign * displacement
        gain = -self.inward_sign * derivatives.score * distance
        crosses_bound = (gain > 0.9 * abs(derivatives.observed_diagonal) * distance**2) & (
            gain < 0.1
        )
        approaches_bound = self.compute_growth_rate(displacement, derivatives) < -1e-10
        is_active = (distance <= 2 * self.margin) | (crosses_bound & approaches_bound)
        is_active &= self.inward_sign != 0
        for block in self.variance_components:
            is_block_active = block.find_active_constraints(displacement, derivatives)
            is_active[:, block.coordinate_indices] = is_block_active
        return is_active


def refine_fits(
    evaluate: Callable[[np.ndarray, np.ndarray], LocalDerivatives],
    compute_step: Callable[[LocalDerivatives, np.ndarray, np.ndarray, np.ndarray], NewtonStep],
    bounds: Bounds,
    initial: LocalDerivatives,
    small: SmallVariances,
    is_usable: np.ndarray,
) -> RefinementResult:
    """Refine the fits of a tile, each independently of the others.

    Args:
        evaluate: takes (fits, P) displacements, and a (fits,) mask of the fits to evaluate.
        compute_step: takes the derivatives, their displacements, the mask `on_boundary`, and the
            mask `has_small_variance`.
        bounds: of the coordinates.
        initial: the derivatives at `Bounds.clip` of a displacement of 0.
        small: the variances near 0 at that point.
        is_usable: (fits,) a mask of the fits to refine.
    """
    displacement = bounds.clip(np.zeros_like(bounds.distance))
    bounds = bounds._replace(margin=np.maximum(bounds.margin, small.compute_coordinate_margins()))
    current, on_boundary = initial, small.find_active_constraints()
    trust_radius, previous_norm = np.ones(len(is_usable)), np.full(len(is_usable), np.inf)
    for remaining_iterations in reversed(range(_MAX_ITERATIONS)):
        on_boundary |= bounds.find_active_constraints(displacement, current)
        has_small_variance = small.is_small.any(1) | (on_boundary & bounds.is_variance).any(1)
        step, length, norm = compute_step(current, displacement, on_boundary, has_small_variance)
        is_stalled = (norm < 1e-4) & (norm >= previous_norm)  # by rounding error
        is_converged = (norm < _STEP_TOLERANCE) | is_stalled
        is_converged &= ~(on_boundary & (displacement != bounds.limit)).any(1)
        is_defined = is_usable & np.isfinite(norm + current.objective)
        is_running = is_defined & ~is_converged & (trust_radius > 1e-12)
        if not is_running.any() or not remaining_iterations:
            break

        step *= np.minimum(1, trust_radius / length)[:, None]
        proposal = np.where(on_boundary, bounds.limit, bounds.clip(displacement + step))
        trial = evaluate(proposal, is_running)
        # The step to a nearby saddle can lower the objective.
        max_decrease = np.where(length < _LOCAL_RADIUS, length**2, 0)
        max_decrease += 1e4 * EPS * (abs(current.objective) + 1e3)
        is_accepted = is_running & (trial.objective >= current.objective - max_decrease)
        # A move onto a bound changes the optimum of the other coordinates, so reset the stall test.
        norm = np.where((on_boundary & (displacement != proposal)).any(1), np.inf, norm)
        displacement, current = _select_fits(
            is_accepted, (proposal, trial), (displacement, current)
        )
        reduced_radius = np.where(is_running, np.minimum(trust_radius, length) / 4, trust_radius)
        trust_radius = np.where(is_accepted, 2 * trust_radius, reduced_radius)
        previous_norm = np.where(is_accepted, norm, previous_norm)

    # The squared distance is twice the gain. For a tiny gain, the score gives it more accurately.
    gain = current.objective - initial.objective
    squared_distance = np.where(gain > 1e-7, 2 * gain, abs((initial.score * displacement).sum(1)))
    is_growing = bounds.compute_growth_rate(displacement, current) > _SINGULARITY_TOLERANCE
    is_rising, is_flat = small.classify_slopes(current.score, on_boundary)
    return RefinementResult(
        displacement=displacement,
        on_boundary=on_boundary & is_defined[:, None],
        derivatives=current,
        distance=np.sqrt(squared_distance),
        is_defined=is_defined,
        is_stationary=length < 1e-4,
        is_boundary_unstable=np.any(on_boundary & is_growing, axis=1) | is_rising,
        is_boundary_flat=is_flat,
        has_small_variance=has_small_variance,
    )


def compute_dense_newton_step(
    derivatives: LocalDerivatives,
    displacement: np.ndarray,
    on_boundary: np.ndarray,
    has_small_variance: np.ndarray,
) -> NewtonStep:
    """Return the Newton step in the free directions, from the dense information matrices."""
    eigen = derivatives.solve_eigenproblem(on_boundary, has_small_variance)
    score = np.where(on_boundary, 0, derivatives.score)
    slopes = np.where(eigen.is_free, apply_matrix(eigen.vectors.mT, score), 0)
    tolerance = _SINGULARITY_TOLERANCE / 100 + eigen.rounding_error[:, None]
    curvatures = np.where(abs(eigen.observed_fractions) < tolerance, 1, eigen.observed_fractions)
    observed_norm = np.sqrt((slopes**2 / abs(curvatures)).sum(1))
    # Far from a stationary point, the absolute curvature makes every direction an ascent.
    step = slopes / np.where(observed_norm[:, None] < _LOCAL_RADIUS, curvatures, abs(curvatures))
    complete_norm = np.where(np.isnan(eigen.rounding_error), np.nan, np.sqrt((step**2).sum(1)))
    return NewtonStep(apply_matrix(eigen.vectors, step), observed_norm, complete_norm)


def _select_fits(mask: np.ndarray, if_true: T, if_false: T) -> T:
    """Apply `np.where` with a (fits,) `mask` to the leaves of two pytrees."""
    return jax.tree.map(
        lambda a, b: np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), if_true, if_false
    )
