"""The sets in which parameters lie.

A field's domain determines its valid values, its number of parameters, its coordinates and its
behavior near a boundary. Leading axes of a field are independent copies of its domain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.linalg import decompose_symmetric, diagonal, is_positive_definite, product
from jaxem.core.types import NumpyOrJaxArray

_EQUALITY_TOLERANCE = 1e-6  # for a sum or a symmetry that was rounded to float32
_MIN_SCALE_FACTOR = 1 / 32  # one move in a chart keeps this fraction of the distance to a boundary
_NEAR_BOUNDARY = 1e-3
_FAST_DECAY_RATE = 0.9


class CoordinateAxes(NamedTuple):
    """Coordinate i moves entry `entry[i]` by 1, and entry `partner[i]` by `sign[i]`."""

    entry: NumpyOrJaxArray
    partner: NumpyOrJaxArray
    sign: np.ndarray


@dataclass(frozen=True)
class Domain:
    """The real numbers, and the base class of the other domains.

    Attributes:
        requirement: completes the error message "... must be".
        is_symmetric: whether the last two axes form a symmetric matrix.
        has_singular_boundary: whether a singular matrix is a valid maximum.
    """

    requirement: ClassVar[str] = "finite"
    lower: ClassVar[float] = -np.inf
    upper: ClassVar[float] = np.inf
    is_symmetric: ClassVar[bool] = False
    has_singular_boundary: ClassVar[bool] = False

    def contains(self, x: NumpyOrJaxArray) -> NumpyOrJaxArray:
        """Return whether the entries of `x` meet the domain's inequalities."""
        return (x > self.lower) & (x < self.upper)

    def is_valid(self, x: np.ndarray) -> np.ndarray:
        """Return whether a user's values also meet its equalities. This compiles nothing."""
        return np.asarray(self.contains(x))

    def project(self, x: NumpyOrJaxArray, free: np.ndarray | None = None) -> NumpyOrJaxArray:
        """Restore the equalities after rounding, by changing only the `free` entries."""
        return x

    def retract(self, x: Array, displacement: Array) -> Array:
        """Move along a curve that never reaches a bound. Entries at a bound stay there."""
        return x + displacement

    def count_coordinates(self, free: np.ndarray) -> int:
        """Return the number of coordinates, given the mask of `free` entries."""
        return int(free.sum())

    def get_coordinate_axes(self, x: Array, free: np.ndarray) -> CoordinateAxes:
        """Return the coordinates near `x`, as indices into its flattened entries."""
        entry = np.flatnonzero(free)
        return CoordinateAxes(entry, entry, np.zeros(len(entry)))

    def move_inside(self, x: Array, margin: float) -> Array:
        """Return `x` with no entry on a boundary, which EM could not leave."""
        return x

    def make_chart(self, x: Array, free: np.ndarray) -> Callable[[Array], Array]:
        """Return the field as a function of coordinates u that are shaped like `x` and 0 at `x`.

        The distance to a boundary is quadratic in u, so the likelihood is smooth across it. A
        maximum on the boundary is then an ordinary maximum, and any other point on it is a saddle.
        """
        return lambda u: x + u

    def find_radial_coordinates(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask of the chart's coordinates that approach a boundary and never reach it."""
        return np.full(shape, np.isfinite(self.lower))

    def get_coordinate_range(self, x: Array) -> Array:
        """Return how far each coordinate of a chart moves before it has crossed the domain."""
        return jnp.full_like(x, np.inf)

    def may_underestimate_gap(self, x: Array, image: Array) -> Array:
        """Return whether a small step of EM from `x` to `image` can conceal a large gain."""
        return jnp.asarray(self.has_singular_boundary)


class PositiveDomain(Domain):
    requirement = "positive and finite"
    lower = 0.0

    def retract(self, x: Array, displacement: Array) -> Array:
        return x * jnp.exp(displacement)

    def make_chart(self, x: Array, free: np.ndarray) -> Callable[[Array], Array]:
        return lambda u: x * _compute_scale_factor(u)


class ResidualVarianceDomain(PositiveDomain):
    """A variance that competes with a latent one, so that its maximum can lie at 0."""

    def may_underestimate_gap(self, x: Array, image: Array) -> Array:
        return jnp.asarray(True)


class NonNegativeDomain(PositiveDomain):
    requirement = "finite, and 0 or more"

    def contains(self, x: NumpyOrJaxArray) -> NumpyOrJaxArray:
        return (x >= 0) & (x < np.inf)

    def move_inside(self, x: Array, margin: float) -> Array:
        return jnp.maximum(x, jnp.finfo(x.dtype).eps ** 2)  # `margin` would depend on the units

    def may_underestimate_gap(self, x: Array, image: Array) -> Array:
        return _converges_slowly_to_boundary(x, image)


@dataclass(frozen=True)
class CappedDomain(PositiveDomain):
    """The interval (0, cap], for a parameter whose maximum can lie at infinity."""

    cap: float

    def __post_init__(self) -> None:
        vars(self).update(upper=self.cap, requirement=f"positive, and at most {self.cap:g}")

    def contains(self, x: NumpyOrJaxArray) -> NumpyOrJaxArray:
        return (x > 0) & (x <= self.cap)

    def retract(self, x: Array, displacement: Array) -> Array:
        return x * (jnp.exp(displacement) / (1 + x / self.cap * jnp.expm1(displacement)))

    def move_inside(self, x: Array, margin: float) -> Array:
        return jnp.minimum(x, 1 / margin)

    def make_chart(self, x: Array, free: np.ndarray) -> Callable[[Array], Array]:
        # The likelihood is smooth in 1 / x. A move that ends near the cap is rounded onto it.
        distance = jnp.maximum(self.cap / x - 1, 1024 * jnp.finfo(x.dtype).eps)

        def move(u: Array) -> Array:
            factor = (1 + _MIN_SCALE_FACTOR) * (1 + u) ** 2 - _MIN_SCALE_FACTOR
            return self.cap / (1 + distance * jnp.maximum(factor, 0))

        return move

    def find_radial_coordinates(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape, bool)

    def may_underestimate_gap(self, x: Array, image: Array) -> Array:
        return jnp.asarray(True)


class ProbabilityDomain(Domain):
    requirement = "between 0 and 1"
    lower, upper = 0.0, 1.0

    def contains(self, x: NumpyOrJaxArray) -> NumpyOrJaxArray:
        return (x >= 0) & (x <= 1)

    def retract(self, x: Array, displacement: Array) -> Array:
        return x * jnp.exp(displacement) / (1 + x * jnp.expm1(displacement))

    def move_inside(self, x: Array, margin: float) -> Array:
        return jnp.clip(x, margin, 1 - max(margin, float(jnp.finfo(x.dtype).eps)))

    def make_chart(self, x: Array, free: np.ndarray) -> Callable[[Array], Array]:
        distance = jnp.minimum(x, 1 - x)

        def move(u: Array) -> Array:  # by scaling the odds of the less probable outcome
            scaled = distance * _compute_scale_factor(u)
            moved = scaled / (1 - distance + scaled)
            return jnp.where(x <= 0.5, moved, 1 - moved)

        return move

    def get_coordinate_range(self, x: Array) -> Array:
        return jax.lax.rsqrt(jnp.minimum(x, 1 - x))

    def may_underestimate_gap(self, x: Array, image: Array) -> Array:
        # A probability rounds to 1 long before it underflows to 0.
        is_slow = _converges_slowly_to_boundary(x, image) | _converges_slowly_to_boundary(
            1 - x, 1 - image
        )
        return is_slow | (x == 1).any()


class SimplexDomain(ProbabilityDomain):
    requirement = "probabilities that sum to 1 along the last axis"

    def is_valid(self, x: np.ndarray) -> np.ndarray:
        return super().is_valid(x).all(-1) & (abs(x.sum(-1) - 1) < _EQUALITY_TOLERANCE)

    def project(self, x: NumpyOrJaxArray, free: np.ndarray | None = None) -> NumpyOrJaxArray:
        if free is None or free.all():
            return x / x.sum(-1, keepdims=True)
        free_total = jnp.where(free, x, 0).sum(-1, keepdims=True)
        fixed_total = jnp.where(free, 0, x).sum(-1, keepdims=True)
        uniform = (1 / np.maximum(free.sum(-1, keepdims=True), 1)).astype(x.dtype)
        fractions = jnp.where(free_total > 0, x / jnp.where(free_total > 0, free_total, 1), uniform)
        return jnp.where(free, fractions * jnp.maximum(1 - fixed_total, 0), x)

    def retract(self, x: Array, displacement: Array) -> Array:
        return x * jnp.exp(displacement)  # `project` normalizes the result

    def move_inside(self, x: Array, margin: float) -> Array:
        return jnp.maximum(x, margin)

    def make_chart(self, x: Array, free: np.ndarray) -> Callable[[Array], Array]:
        return lambda u: jnp.asarray(self.project(x * _compute_scale_factor(u), free))

    def may_underestimate_gap(self, x: Array, image: Array) -> Array:
        return _converges_slowly_to_boundary(x, image)

    def count_coordinates(self, free: np.ndarray) -> int:
        return int(np.maximum(free.sum(-1) - 1, 0).sum())

    def get_coordinate_axes(self, x: Array, free: np.ndarray) -> CoordinateAxes:
        # The largest free entry keeps the sum at 1, because it is the farthest from a boundary.
        size = free.shape[-1]
        free = free.reshape(-1, size)
        rows, columns = np.nonzero(free)
        has_next = rows[:-1] == rows[1:]
        row, column, next_column = (a[has_next] for a in (rows[:-1], columns[:-1], columns[1:]))
        largest = jnp.argmax(jnp.where(free, x.reshape(-1, size), -1), axis=-1)[row]
        entry = jnp.where(column < largest, column, next_column)
        return CoordinateAxes(row * size + entry, row * size + largest, -np.ones(len(row)))


class SparseSimplexDomain(SimplexDomain):
    """A simplex in which an entry that starts at exactly 0 stays 0."""

    def move_inside(self, x: Array, margin: float) -> Array:
        return jnp.where(x == 0, 0, super().move_inside(x, margin))


class CovarianceDomain(Domain):
    requirement = "symmetric and positive definite in the last two axes"
    is_symmetric = True

    def contains(self, x: NumpyOrJaxArray) -> Array:
        return is_positive_definite(jnp.asarray(x))

    def is_valid(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            deviations = np.sqrt(np.diagonal(x, axis1=-2, axis2=-1))
            correlation = x / deviations[..., :, None] / deviations[..., None, :]
            is_symmetric = (abs(correlation - correlation.mT) < _EQUALITY_TOLERANCE).all((-2, -1))
        correlation = np.where(is_symmetric[..., None, None], correlation, 0)
        return np.linalg.eigvalsh(correlation)[..., 0] > 0

    def project(self, x: NumpyOrJaxArray, free: np.ndarray | None = None) -> NumpyOrJaxArray:
        return (x + x.mT) / 2

    def count_coordinates(self, free: np.ndarray) -> int:
        return int(np.tril(free).sum())

    def get_coordinate_axes(self, x: Array, free: np.ndarray) -> CoordinateAxes:
        entry = np.flatnonzero(np.tril(free))
        transposed = np.arange(free.size).reshape(free.shape).mT.ravel()[entry]
        return CoordinateAxes(entry, transposed, (entry != transposed).astype(float))

    def make_chart(self, x: Array, free: np.ndarray) -> Callable[[Array], Array]:
        is_fully_free = free.all((-2, -1), keepdims=True)
        identity = jax.lax.broadcast_to_rank(jnp.eye(x.shape[-1], dtype=x.dtype), x.ndim)
        # With the largest eigenvalue first, a triangular factor can also rotate the null space.
        eigenvalues, eigenvectors = decompose_symmetric(-x)
        eigenvalues = jnp.maximum(-eigenvalues, -jnp.finfo(x.dtype).eps * eigenvalues[..., :1])
        factor = eigenvectors * jnp.sqrt(eigenvalues)[..., None, :]

        def move_factor(u: Array) -> Array:
            change = (1 - _MIN_SCALE_FACTOR) * (u + u.mT + product(u, u.mT))
            return x + self.project(product(product(factor, change), factor.mT))

        def move_entries(u: Array) -> Array:
            deviations = jnp.sqrt(diagonal(x))
            moved = x + (u + u.mT) * (1 - identity) * _multiply_outer(deviations)
            return moved * _multiply_outer(jnp.sqrt(_compute_scale_factor(diagonal(u))))

        if is_fully_free.all():
            return move_factor
        return lambda u: jnp.where(is_fully_free, move_factor(u), move_entries(u))

    def find_radial_coordinates(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(np.eye(shape[-1], dtype=bool), shape)


class VarianceComponentDomain(CovarianceDomain):
    """A covariance for which a singular maximum is a boundary, and not a degenerate fit."""

    has_singular_boundary = True


def _compute_scale_factor(u: Array) -> Array:
    return _MIN_SCALE_FACTOR + (1 - _MIN_SCALE_FACTOR) * (1 + u) ** 2


def _multiply_outer(vector: Array) -> Array:
    return vector[..., :, None] * vector[..., None, :]


def _converges_slowly_to_boundary(distance: Array, next_distance: Array) -> Array:
    """Return whether an entry is near its boundary, but does not converge to it quickly."""
    is_near = (distance > 0) & (distance < _NEAR_BOUNDARY)
    return (is_near & (next_distance > _FAST_DECAY_RATE * distance)).any()


# A field stores what it is given: a JAX array in a model, and NumPy or a list in user code.
Real = Annotated[Any, Domain()]
Positive = Annotated[Any, PositiveDomain()]
NonNegative = Annotated[Any, NonNegativeDomain()]
Probability = Annotated[Any, ProbabilityDomain()]
Simplex = Annotated[Any, SimplexDomain()]
Covariance = Annotated[Any, CovarianceDomain()]
VarianceComponent = Annotated[Any, VarianceComponentDomain()]
