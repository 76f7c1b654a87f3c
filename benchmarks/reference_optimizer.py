"""A local maximizer that shares only the log-likelihood with jaxem.

It is BFGS with an active set for bounds, and with a step limit that keeps it in the basin of its
start. Its coordinates can reach and leave a boundary in a finite step, as logarithms cannot. Each
dataset's search is a generator, so that one vectorized call evaluates the requests of many.
"""

from collections.abc import Generator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxem
from jaxem.core import domains
from jaxem.core.params import FieldLayout, Layout

MIN_PROBABILITY = 1e-13  # at exactly 0, the gradient is 0 or NaN
START_MARGIN = 1e-6  # the distance of the start from a boundary
# These two are relative to the variance of the data.
VARIANCE_FLOOR = 1e-10  # below this, the log-likelihood is dominated by rounding
COLLAPSED_VARIANCE = 1e-6
MAX_POSITIVE_VALUE = 1e7  # the shape of a collapsing Gamma component reaches this bound

INITIAL_RADIUS, MAX_RADIUS = 1e-3, 0.2  # step limits, relative to max(1, |coordinate|)
MIN_PREDICTED_GAIN = 1e-10
MIN_RESTART_GAIN = 1e-6
ROUNDING_ERROR = 1e-12  # of the log-likelihood
BOUND_TOLERANCE = 1e-14
MAX_ITERATIONS, MAX_RESTARTS = 200, 4  # the iterations are for each restart
VECTOR_WIDTH = 16

_VARIANCE_FIELD_PREFIXES = ("covariance", "scale_matrix", "uniquenesses", "residual_variance")


class Evaluation(NamedTuple):
    """The log-likelihood, its gradient in the coordinates, and the flat parameters."""

    value: float
    gradient: np.ndarray
    point: np.ndarray


T = TypeVar("T")

#: Yields coordinates and a relative variance floor, and receives their evaluation.
Search = Generator[tuple[np.ndarray, float], Evaluation, T]


class ReferenceResult(NamedTuple):
    """The end point of the reference optimizer, and whether a component collapsed there."""

    params: jaxem.Params
    log_likelihood: float
    is_collapsed: bool


class FieldCoordinates:
    """The coordinates of one field, in the field's shape. This base class is the identity."""

    lower, upper = -np.inf, np.inf

    def __init__(self, field: FieldLayout) -> None:
        self.field = field

    def encode(self, value: np.ndarray, data_variance: float) -> np.ndarray:
        """Return coordinates close to those of `value`, and inside the bounds."""
        return value

    def decode(self, coordinates: Array, start: Array, variance_floor: Array) -> Array:
        """Return the field. The caller restores the fixed entries from `start`."""
        return coordinates


class PositiveCoordinates(FieldCoordinates):
    lower, upper = MIN_PROBABILITY, MAX_POSITIVE_VALUE

    def encode(self, value: np.ndarray, data_variance: float) -> np.ndarray:
        return np.clip(value, START_MARGIN, self.upper - START_MARGIN)


class ProbabilityCoordinates(PositiveCoordinates):
    upper = 1 - MIN_PROBABILITY


class SimplexCoordinates(PositiveCoordinates):
    """Unnormalized weights, which share the probability that the fixed entries leave."""

    def decode(self, coordinates: Array, start: Array, variance_floor: Array) -> Array:
        weights = jnp.where(self.field.free, coordinates, 0)
        total = jnp.maximum(weights.sum(-1, keepdims=True), MIN_PROBABILITY / 2)
        return weights / total * jnp.where(self.field.free, start, 0).sum(-1, keepdims=True)


class ReciprocalCoordinates(FieldCoordinates):
    """1 / size or 1 / df, in which the log-likelihood is linear near the cap."""

    def __init__(self, field: FieldLayout) -> None:
        super().__init__(field)
        self.lower = 1 / field.domain.upper

    def encode(self, value: np.ndarray, data_variance: float) -> np.ndarray:
        return np.maximum(1 / value, self.lower + START_MARGIN)

    def decode(self, coordinates: Array, start: Array, variance_floor: Array) -> Array:
        return 1 / coordinates


class VarianceCoordinates(FieldCoordinates):
    lower = 0.0

    def encode(self, value: np.ndarray, data_variance: float) -> np.ndarray:
        return np.maximum(value, START_MARGIN * data_variance)

    def decode(self, coordinates: Array, start: Array, variance_floor: Array) -> Array:
        return coordinates + variance_floor


class CovarianceCoordinates(FieldCoordinates):
    """A square factor F of the covariance F Fᵀ, which starts as the symmetric square root.

    A triangular factor would be ill-conditioned where a leading variance is close to 0.
    """

    def __init__(self, field: FieldLayout) -> None:
        if not field.free.all():
            raise ValueError(f"The covariance {field.name!r} must be entirely fixed or free.")
        super().__init__(field)

    def encode(self, value: np.ndarray, data_variance: float) -> np.ndarray:
        eigenvalues, eigenvectors = np.linalg.eigh(value)
        roots = np.sqrt(np.maximum(eigenvalues, START_MARGIN * data_variance))
        return eigenvectors * roots[..., None, :] @ eigenvectors.mT

    def decode(self, coordinates: Array, start: Array, variance_floor: Array) -> Array:
        identity = np.broadcast_to(np.eye(start.shape[-1]), start.shape)
        return coordinates @ coordinates.mT + variance_floor * identity


def _select_coordinates(field: FieldLayout) -> FieldCoordinates:
    if not field.free.any():
        return FieldCoordinates(field)
    match field.domain:
        case domains.CovarianceDomain():
            return CovarianceCoordinates(field)
        case domains.SimplexDomain():
            return SimplexCoordinates(field)
        case domains.ProbabilityDomain():
            return ProbabilityCoordinates(field)
        case domains.CappedDomain():
            return ReciprocalCoordinates(field)
        case domains.PositiveDomain() if field.name.startswith(_VARIANCE_FIELD_PREFIXES):
            return VarianceCoordinates(field)
        case domains.PositiveDomain():
            return PositiveCoordinates(field)
    return FieldCoordinates(field)


class ReferenceOptimizer:
    """Maximizes the log-likelihood of `model` over the free entries of `layout`."""

    def __init__(self, model: jaxem.Model, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self.fields = [_select_coordinates(field) for field in layout.iterate_fields()]
        sizes = [x.field.free.size for x in self.fields]
        self.lower = np.repeat([x.lower for x in self.fields], sizes)
        self.upper = np.repeat([x.upper for x in self.fields], sizes)
        self._evaluate = jax.jit(jax.vmap(self._compute_evaluation))

    def maximize(
        self,
        starts: Sequence[jaxem.Params],
        datasets: Sequence[jaxem.Data],
        zero_masks: Sequence[Mapping[str, np.ndarray]] | None = None,
    ) -> list[ReferenceResult]:
        """Return the local maximum that is reached from each start.

        Args:
            starts: the parameters for each dataset.
            datasets: datasets of one shape, as NumPy arrays.
            zero_masks: for each dataset, by field name, the probabilities that must remain 0.
        """
        points = [_flatten(list(start.as_dict().values())) for start in starts]
        variances = [float(np.nanvar(data.values)) for data in datasets]
        searches = list(map(self._search, starts, variances, zero_masks or [{}] * len(starts)))
        pending = ((index, next(search)) for index, search in enumerate(searches))
        requests: dict[int, tuple[np.ndarray, float]] = {}
        results: dict[int, ReferenceResult] = {}
        indices: list[int] = []

        with jax.enable_x64(True):
            while len(results) < len(searches):
                requests.update(islice(pending, VECTOR_WIDTH - len(requests)))
                padded_indices = (list(requests) * VECTOR_WIDTH)[:VECTOR_WIDTH]
                if padded_indices != indices:
                    indices = padded_indices
                    constants = [(points[i], datasets[i]) for i in indices]
                    stacked = jax.device_put(jax.tree.map(lambda *x: np.stack(x), *constants))
                coordinates = np.array([requests[i][0] for i in indices])
                floors = np.array([requests[i][1] * variances[i] for i in indices])
                outputs = map(np.asarray, self._evaluate(coordinates, floors, *stacked))
                for index, *output in zip(list(requests), *outputs, strict=False):
                    try:
                        requests[index] = searches[index].send(Evaluation(*output))
                    except StopIteration as stop:
                        results[index] = stop.value
                        del requests[index]
        return [results[index] for index in range(len(searches))]

    def _compute_evaluation(
        self, coordinates: Array, variance_floor: Array, start: Array, data: jaxem.Data
    ) -> tuple[Array, Array, Array]:
        def compute_log_likelihood(coordinates: Array) -> tuple[Array, Array]:
            values = [
                x.decode(x.field.extract(coordinates), x.field.extract(start), variance_floor)
                for x in self.fields
            ]
            point = jnp.where(self.layout.free, jnp.concatenate([x.ravel() for x in values]), start)
            return jaxem.core.log_likelihood(self.model, self.layout.unflatten(point), data), point

        (value, point), gradient = jax.value_and_grad(compute_log_likelihood, has_aux=True)(
            coordinates
        )
        return value, gradient, point

    def _search(
        self, start: jaxem.Params, data_variance: float, zero_masks: Mapping[str, np.ndarray]
    ) -> Search[ReferenceResult]:
        coordinates = _flatten(
            [x.encode(getattr(start, x.field.name), data_variance) for x in self.fields]
        )
        is_zero = _flatten(
            [zero_masks.get(x.field.name, np.zeros_like(x.field.free)) for x in self.fields]
        )
        coordinates[is_zero] = 0
        is_free = self.layout.free & ~is_zero
        lower, upper = (np.where(is_free, x, coordinates) for x in (self.lower, self.upper))

        initial = current = yield coordinates, VARIANCE_FLOOR
        # An overestimate of the curvature can end a run early, so confirm its end with a restart.
        for _ in range(MAX_RESTARTS + 1):
            previous_value = current.value
            coordinates, current = yield from _run_bfgs(coordinates, current, lower, upper)
            if not current.value - previous_value > MIN_RESTART_GAIN:
                break

        # The search selects favorable rounding errors, which a perturbation resamples.
        value = current.value
        for index in range(1, 4):
            perturbed = yield coordinates * (1 - index * 1e-14), VARIANCE_FLOOR
            value = min(value, perturbed.value)

        is_collapsed = False
        if value > initial.value + 1:
            # At a finite maximum, adding COLLAPSED_VARIANCE to the variances costs almost nothing.
            regularized = yield coordinates, COLLAPSED_VARIANCE
            largest_positive = coordinates[self.upper == MAX_POSITIVE_VALUE].max(initial=0)
            is_collapsed = (
                value - regularized.value > 0.5 or largest_positive > MAX_POSITIVE_VALUE / 10
            )
        params = self.layout.unflatten(current.point)
        return ReferenceResult(params, float(value), bool(is_collapsed))


def _run_bfgs(
    x: np.ndarray, current: Evaluation, lower: np.ndarray, upper: np.ndarray
) -> Search[tuple[np.ndarray, Evaluation]]:
    """Ascend from the coordinates `x`. An entry is fixed if its `lower` equals its `upper`."""
    is_free, radius = lower < upper, INITIAL_RADIUS
    # A low initial curvature makes the search explore flat directions, where EM is slow.
    curvature = np.diag(np.maximum(abs(x), 1) ** -2.0)
    for _ in range(MAX_ITERATIONS):
        gradient = np.where(is_free, current.gradient, 0)
        at_lower, at_upper = x <= lower + BOUND_TOLERANCE, x >= upper - BOUND_TOLERANCE
        direction = _solve_direction(curvature, gradient, at_lower, at_upper)
        slope = gradient @ direction
        if not slope > MIN_PREDICTED_GAIN:
            break
        radius_length = radius / (abs(direction) / np.maximum(abs(x), 1)).max()
        bound_distances = np.where(direction > 0, upper - x, x - lower)
        bound_rate = (abs(direction) / np.maximum(bound_distances, BOUND_TOLERANCE)).max()
        length = min(radius_length, 1 / max(bound_rate, 1))

        while True:
            trial_x = np.minimum(np.maximum(x + length * direction, lower), upper)
            trial = yield trial_x, VARIANCE_FLOOR
            gradient_decrease = gradient - np.where(is_free, trial.gradient, 0)
            gain, linear_gain = trial.value - current.value, length * slope
            is_finite = np.isfinite(gain + gradient_decrease.sum())
            if is_finite and gain >= 1e-4 * linear_gain - ROUNDING_ERROR:
                break
            if linear_gain < ROUNDING_ERROR:
                return x, current
            length *= max(linear_gain / (linear_gain - gain) / 2, 0.05) if is_finite else 0.05

        if length == radius_length:
            radius = min(2 * radius, MAX_RADIUS)
        curvature = _update_curvature(curvature, trial_x - x, gradient_decrease)
        x, current = trial_x, trial
    return x, current


def _solve_direction(
    curvature: np.ndarray, gradient: np.ndarray, at_lower: np.ndarray, at_upper: np.ndarray
) -> np.ndarray:
    """Return the quasi-Newton step in the entries that it does not move beyond their bound."""
    is_blocked = (at_lower & (gradient <= 0)) | (at_upper & (gradient >= 0))
    while True:
        direction, indices = np.zeros(len(gradient)), (~is_blocked).nonzero()[0]
        try:
            direction[indices] = np.linalg.solve(curvature[indices][:, indices], gradient[indices])
        except np.linalg.LinAlgError:
            return direction  # a zero step ends the run, and the restart resets the curvature
        is_outward = (at_lower & (direction < 0)) | (at_upper & (direction > 0))
        if not is_outward.any():
            return direction
        is_blocked |= is_outward


def _update_curvature(
    curvature: np.ndarray, step: np.ndarray, gradient_decrease: np.ndarray
) -> np.ndarray:
    """Apply the BFGS update, damped so that `curvature` remains positive definite."""
    prediction = curvature @ step
    predicted, observed = step @ prediction, step @ gradient_decrease
    if not predicted > 0:
        return curvature
    if observed < 0.2 * predicted:
        weight = 0.8 * predicted / (predicted - observed)
        gradient_decrease = weight * gradient_decrease + (1 - weight) * prediction
        observed = 0.2 * predicted
    increase = gradient_decrease[:, None] * (gradient_decrease / observed)
    return curvature + increase - prediction[:, None] * (prediction / predicted)


def _flatten(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])
