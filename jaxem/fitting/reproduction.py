"""Evaluating finished fits again, to detect a change of their data or their model."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.problem import DatasetProblem
from jaxem.core.units import Units
from jaxem.fitting.preprocessing import load_tile
from jaxem.inputs.batch import Batch
from jaxem.inputs.transfers import download
from jaxem.inputs.validation import has_issue
from jaxem.runtime.bucketing import Bucket
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.executor import map_dataset_tiles
from jaxem.runtime.tiles import vmap_tile


class Reproduction(NamedTuple):
    """The (datasets,) results of evaluating parameters as a fit does, on standardized data."""

    log_likelihood: np.ndarray
    log_prior: np.ndarray
    n_observations: np.ndarray
    rounding_error: np.ndarray
    is_invalid: np.ndarray

    def find_equal_totals(
        self, actual: np.ndarray, expected: np.ndarray, relative_tolerance: float
    ) -> np.ndarray:
        """Return a mask of the datasets whose two totals agree within tolerance and rounding."""
        with np.errstate(invalid="ignore"):
            tolerance = relative_tolerance * (abs(expected) + self.n_observations)
            tolerance += 8 * np.sqrt(self.rounding_error * self.n_observations)
            return abs(actual - expected) <= tolerance


def reproduce_fits(model: Model, layout: Layout, batch: Batch, points: np.ndarray) -> Reproduction:
    """Evaluate (datasets, size) `points`, which are in the data's own units."""

    def process_tile(bucket: Bucket, indices: np.ndarray) -> Reproduction:
        (data, units, totals), _, issues = load_tile(model, batch, bucket, indices)
        results = _evaluate_tile(model, layout, data, units, points[indices])
        (log_likelihood, log_prior, rounding_error), totals = download((results, totals))
        return Reproduction(
            log_likelihood + totals.log_jacobian,
            log_prior,
            totals.n_observations,
            rounding_error,
            has_issue(issues),
        )

    return map_dataset_tiles(process_tile, model, layout, batch)


@Kernel
def _evaluate_tile(
    model: Model, layout: Layout, tile: Data, units: Units, points: Array
) -> tuple[Array, Array, Array]:
    def evaluate_dataset(data: Data, units: Units, point: Array) -> tuple[Array, Array, Array]:
        problem = DatasetProblem.from_standardized(model, data, units, layout)
        point = problem.to_working(point)
        _, log_likelihood = problem.sum_over_rows(point)
        return log_likelihood, problem.log_prior(point), problem.estimate_rounding_error(point)

    return vmap_tile(evaluate_dataset, model, layout, tile, units, points)
