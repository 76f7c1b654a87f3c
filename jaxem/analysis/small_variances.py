"""Variances that are 0 at a maximum, or nearly so.

The complete information grows without bound as a variance approaches 0, while the observed
information stays finite. Their ratio then vanishes for parameters that are well identified, such as
the mean of a column whose uniqueness is 0. The rounding errors of the derivatives grow too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxem.core.domains import Domain
from jaxem.core.params import FieldLayout, Layout

_MAX_CANDIDATE_VARIANCE = 0.05  # in the working units
_MAX_CANDIDATE_COUNT = 64  # a matrix-free analysis needs two Hessian-vector products for each
_MAX_OBSERVED_FRACTION = 1e-4
_MARGIN = 1e-8  # derivatives at a variance v differ from their limit by v, and by eps / v
_MIN_GROWTH_RATE = 1e-13  # at the margin, a smaller rate is rounding error

#: Takes (fits, m, P) directions, and returns the complete and the observed information along each.
CurvatureFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class VarianceDirections(NamedTuple):
    """Positive entries and eigenvalues of covariance matrices: m of them for each fit.

    Attributes:
        values: (fits, m) the variances, with NaN as padding.
        directions: (fits, m, P) the displacement that raises each by 1.
        held_coordinates: (fits, m, P) a mask of the coordinates to hold if it is on the boundary.
        is_scalar: (fits, m) whether it is a positive entry, and not an eigenvalue.
    """

    values: np.ndarray
    directions: np.ndarray
    held_coordinates: np.ndarray
    is_scalar: np.ndarray

    @classmethod
    def from_points(
        cls, layout: Layout, entries: np.ndarray, points: np.ndarray
    ) -> "VarianceDirections":
        """Return the smallest variances of (fits, size) `points`, with (fits, P) `entries`."""
        fields = [
            x for x in layout.iterate_fields() if x.free.any() and is_variance_domain(x.domain)
        ]
        spectra = [_decompose_field(field, points) for field in fields]
        all_values = np.hstack([points[:, :0], *(values for values, _ in spectra)])
        all_values = np.where(all_values < _MAX_CANDIDATE_VARIANCE, all_values, np.nan)
        count = min(np.isfinite(all_values).sum(1).max(), _MAX_CANDIDATE_COUNT)
        order = np.argsort(all_values, axis=1)[:, :count]
        directions = np.zeros((*order.shape, entries.shape[1]))
        held_coordinates, is_scalar = directions.astype(bool), np.zeros(order.shape, bool)
        start = 0
        for field, (values, vectors) in zip(fields, spectra, strict=True):
            fit, slot = np.nonzero((order >= start) & (order < start + values.shape[1]))
            index, size = order[fit, slot] - start, vectors.shape[-1]
            start += values.shape[1]
            offsets = entries[0] - field.indices.start
            coordinates = np.flatnonzero((offsets >= 0) & (offsets < field.free.size))
            matrix, row, column = np.unravel_index(
                offsets[coordinates], (field.free.size // size**2, size, size)
            )
            vector, is_held = vectors[fit, index], matrix[None] == index[:, None] // size
            selection = fit[:, None], slot[:, None], coordinates[None]
            directions[selection] = is_held * vector[:, row] * vector[:, column]
            if (row == column).all():  # only variances are free, so each is held separately
                is_held &= vector[:, row] ** 2 > 0.5
            held_coordinates[selection], is_scalar[fit, slot] = is_held, size == 1
        values = np.take_along_axis(all_values, order, 1)
        return cls(values, directions, held_coordinates, is_scalar)


def is_variance_domain(domain: Domain) -> bool:
    """Return whether `domain` holds covariance matrices, or is the open interval (0, ∞)."""
    is_half_line = domain.lower == 0 and domain.upper == np.inf
    return domain.is_symmetric or (is_half_line and not domain.contains(np.zeros(())))


def _decompose_field(field: FieldLayout, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (fits, m) eigenvalues, with NaN for fixed ones, and (fits, m, size) eigenvectors."""
    size = field.free.shape[-1] if field.domain.is_symmetric else 1
    matrices = np.nan_to_num(points[:, field.indices], posinf=0, neginf=0)
    values, vectors = np.linalg.eigh(matrices.reshape(len(points), -1, size, size))
    is_fixed = ~field.free.reshape(-1, size, size)
    is_free = (vectors**2 * (is_fixed @ vectors**2)).sum(-2) < _MARGIN
    values = np.where(is_free & (values > 0), values, np.nan).reshape(len(points), -1)
    return values, vectors.mT.reshape(len(points), -1, size)


class SmallVariances(NamedTuple):
    """The variances whose observed information is a negligible fraction of the complete one.

    Attributes:
        variances: the m candidates of each fit.
        is_small: (fits, m) a mask of the candidates for which that is true.
        margins: (fits, m) the values that represent the boundary.
        weights: (fits, m) the complete information of the logarithms: half the number of rows.
        crosses_bound: (fits, m) whether the Newton step of the variance alone would reach 0.
    """

    variances: VarianceDirections
    is_small: np.ndarray
    margins: np.ndarray
    weights: np.ndarray
    crosses_bound: np.ndarray

    @classmethod
    def from_derivatives(
        cls, variances: VarianceDirections, score: np.ndarray, curvatures: CurvatureFunction
    ) -> "SmallVariances":
        steps = variances.directions * np.nan_to_num(variances.values)[..., None]
        complete, observed = map(abs, curvatures(steps))
        gains = -(steps * score[:, None]).sum(-1)
        is_small = observed < _MAX_OBSERVED_FRACTION * complete
        # The rate at which EM changes a variance is its ratio to the scale of the likelihood.
        scales = variances.values / np.fmax(abs(gains) / complete, observed / complete)
        margins = _MARGIN * np.fmin(scales, 1)
        return cls(variances, is_small, margins, complete, (gains > 0.9 * observed) & (gains < 0.1))

    @property
    def is_at_margin(self) -> np.ndarray:
        """A (fits, m) mask of the variances that are 0, up to the margin."""
        return self.is_small & (self.variances.values <= 2 * self.margins)

    def compute_displacement_to_margins(self) -> np.ndarray:
        """Return the (fits, P) move that raises the variances that are far below their margins."""
        values, directions, *_ = self.variances
        changes = np.where(self.is_small & (values < self.margins / 2), self.margins - values, 0)
        return (changes[..., None] * directions).sum(1)

    def compute_coordinate_margins(self) -> np.ndarray:
        """Return the (fits, P) minimum value of each small positive entry, and 0 elsewhere."""
        values, directions, _, is_scalar = self.variances
        margins = np.where(self.is_small & is_scalar, np.minimum(self.margins, values), 0)
        return (margins[..., None] * directions).sum(1)

    def find_active_constraints(self) -> np.ndarray:
        """Return a (fits, P) mask of the coordinates to hold, because a variance is 0."""
        is_active = self.is_at_margin | (self.is_small & self.crosses_bound)
        return (is_active[..., None] & self.variances.held_coordinates).any(1)

    def classify_slopes(
        self, score: np.ndarray, on_boundary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whether the objective rises, and whether it is flat, in some variance of 0."""
        _, directions, held_coordinates, is_scalar = self.variances
        is_held = (held_coordinates & on_boundary[:, None]).any(-1)
        is_zero = is_held & (self.is_at_margin | (self.is_small & is_scalar))
        rates = (directions * score[:, None]).sum(-1) * self.margins / self.weights
        is_rising, is_flat = rates > _MIN_GROWTH_RATE, abs(rates) <= _MIN_GROWTH_RATE
        return (is_zero & is_rising).any(1), (is_zero & is_flat).any(1)
