"""Forecasts of the steps that follow each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.fitted_batch import FittedBatch, mask_with_nan
from jaxem.core.capabilities import SupportsForecasting, require_capability, supports
from jaxem.core.data import Data, DataLike
from jaxem.core.groups import last_rows
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.rows import normalize_rows
from jaxem.core.types import PyTree
from jaxem.fitting.options import require_integer
from jaxem.inputs.memory import require_memory
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.inputs.validation import has_issue
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.tiles import round_up_to_power, vmap_tile

_ARRAYS_PER_FORECAST = 4  # the means and the variances, and a copy of each


@use_float64
def forecast(fit: Fit, data: DataLike, steps: int) -> PyTree:
    """Forecast the observations and the state after the end of each sequence.

    Args:
        fit: one fit or a batch, of a model that defines `forecast`.
        data: the sequences to continue, in any form that the function which made `fit` accepts.
        steps: the number of steps to forecast.

    Returns:
        A named tuple of means and variances, which treat the parameters as known. Each field is
        (steps, ...). With `groups` it is (sequences, steps, ...), in the order of their labels. A
        batch adds a leading axis, with NaN where a dataset has fewer sequences than others.
    """
    require_integer("steps", steps, 1)
    fitted = FittedBatch.from_fit(fit, data)
    if not supports(fit.model, SupportsForecasting):
        raise TypeError(
            f"{fit.model!r} has no forecast. For a sequence, append rows of NaN and use posterior."
        )
    sequence_count = int(fitted.batch.count_groups().max())
    element_count = len(fitted.batch) * sequence_count * int(steps) * fitted.batch.column_count
    require_memory(_ARRAYS_PER_FORECAST * element_count, f"steps={steps:,}", "Use fewer steps.")
    padded_count = round_up_to_power(sequence_count, 2)

    def process_tile(indices: np.ndarray, tile: Data) -> object:
        padded = _forecast_kernel(
            fitted.model, fitted.layout, fitted.points[indices], tile, padded_count, int(steps)
        )
        results = index_tree(download(padded), np.s_[:, :sequence_count])
        return mask_with_nan(results, has_issue(fitted.issues[indices]))

    results = fitted.map_tiles(
        process_tile,
        extra_elements=sequence_count * steps * fit.layout.size,
        requires_maximum=False,
    )
    fitted.warn_if_invalid()
    if "groups" not in fitted.batch.arrays:
        results = index_tree(results, np.s_[:, 0])
    return results if fit.batched else index_tree(results, 0)


def _forecast_tile(
    model: Model, layout: Layout, points: Array, tile: Data, sequence_count: int, steps: int
) -> object:
    def forecast_dataset(original: Data, point: Array) -> object:
        data = normalize_rows(model, original)
        (last_row_indices,) = jnp.nonzero(last_rows(data), size=sequence_count)
        # A sequence of weight 0 has no rows in `data`, but keeps its index in the result.
        groups = jnp.zeros_like(original.weights) if original.groups is None else original.groups
        has_rows = jnp.zeros(sequence_count, bool).at[groups.astype(int)].max(original.weights > 0)
        last_row_indices = last_row_indices[has_rows.astype(int).cumsum() - 1]
        results = require_capability(model, SupportsForecasting).forecast(
            layout.unflatten(point), data, last_row_indices, steps
        )

        def mask_sequences(array: Array) -> Array:
            return jnp.where(has_rows.reshape(-1, *[1] * (array.ndim - 1)), array, jnp.nan)

        return jax.tree.map(mask_sequences, results)

    return vmap_tile(forecast_dataset, model, layout, tile, points)


_forecast_kernel = Kernel(_forecast_tile, "sequence_count", "steps")
