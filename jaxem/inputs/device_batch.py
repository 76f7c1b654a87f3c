"""The operations of a `Batch` whose arrays are on a device. See `Batch` for the arguments."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxem.core.types import NumpyOrJaxArray
from jaxem.inputs.array_function import array_function


@array_function("row_count")
def gather_tile(
    arrays: Mapping[str, NumpyOrJaxArray],
    indices: NumpyOrJaxArray,
    lengths: NumpyOrJaxArray,
    offsets: NumpyOrJaxArray | None,
    row_count: int,
) -> dict[str, NumpyOrJaxArray]:
    """Return the datasets at `indices` in float64, padded to `row_count` with zero-weight rows."""
    rows = jnp.arange(row_count, dtype=lengths.dtype)[None]

    def gather_array(array: NumpyOrJaxArray) -> NumpyOrJaxArray:
        if offsets is not None:
            return array[offsets[:, None] + jnp.minimum(rows, lengths[:, None] - 1)].astype(float)
        padding = [(0, 0), (0, row_count - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
        return jnp.pad(array[indices % len(array)].astype(float), padding, "edge")

    tile = {name: gather_array(array) for name, array in arrays.items()}
    weights = jnp.where(rows < lengths[:, None], tile.get("weights", 1.0), 0).astype(float)
    return tile | {"weights": jnp.broadcast_to(weights, (len(indices), row_count))}


@array_function()
def find_missing(values: NumpyOrJaxArray, starts: NumpyOrJaxArray | None) -> NumpyOrJaxArray:
    """Return whether each dataset has a NaN. Datasets that are end to end begin at `starts`."""
    return _compute_maxima(jnp.isnan(values).any(-1), starts)


@array_function()
def find_last_groups(groups: NumpyOrJaxArray, starts: NumpyOrJaxArray | None) -> NumpyOrJaxArray:
    """Return each dataset's largest group number."""
    return _compute_maxima(jnp.nan_to_num(groups), starts)


def _compute_maxima(row_values: NumpyOrJaxArray, starts: NumpyOrJaxArray | None) -> NumpyOrJaxArray:
    if starts is None:
        return row_values.max(1)
    rows = jnp.arange(len(row_values), dtype=starts.dtype)
    segments = jnp.searchsorted(starts, rows, side="right") - 1
    return jax.ops.segment_max(row_values, segments, len(starts), indices_are_sorted=True)
