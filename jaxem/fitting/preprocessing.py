"""Validating and standardizing a tile of datasets."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.rows import normalize_rows, standardize
from jaxem.core.types import NumpyOrJaxArray
from jaxem.core.units import Units
from jaxem.inputs.batch import Batch
from jaxem.inputs.sampling import MAX_UNSAMPLED_ROWS, draw_sample
from jaxem.inputs.transfers import download, upload
from jaxem.inputs.tree_utils import assign_tree, index_tree, stack_trees
from jaxem.inputs.validation import find_issues, raise_if_invalid
from jaxem.runtime.bucketing import Bucket
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.device_profile import get_current_device, get_device_profile

_CHUNK_ROWS = 2**18


class DatasetTotals(NamedTuple):
    """Sums over a dataset's rows that depend on no parameter.

    Attributes:
        log_jacobian: converts the log-likelihood from the working units to the original ones.
        q_log_jacobian: the same for Q.
        n_observations: the sample size in the BIC.
    """

    log_jacobian: NumpyOrJaxArray
    q_log_jacobian: NumpyOrJaxArray
    n_observations: NumpyOrJaxArray


class StandardizedTile(NamedTuple):
    """Every field has a leading axis of datasets."""

    data: Data
    units: Units
    totals: DatasetTotals


def standardize_datasets(
    model: Model,
    tile: Data,
    resolution: Array | None,
    units: Units | None = None,
    reference: Data | None = None,
) -> StandardizedTile:
    """Convert each dataset to the working units, and compute its totals.

    A whole dataset takes its units from its own rows and their `resolution`. A part of a dataset is
    given `units`, and `reference` rows, because all its own weights may be 0.
    """

    def standardize_dataset(
        data: Data, resolution: Array | None, units: Units | None, reference: Data | None
    ) -> StandardizedTile:
        if units is None:
            assert resolution is not None
            data, units = standardize(model, data, resolution)
        else:
            data = units.apply(normalize_rows(model, data, reference))
        totals = DatasetTotals(
            units.log_jacobian(data),
            hooks.get_q_log_jacobian(model, units, data),
            hooks.count_observations(model, data),
        )
        return StandardizedTile(data, units, totals)

    return jax.vmap(standardize_dataset)(tile, resolution, units, reference)


standardize_tile = Kernel(standardize_datasets)


@Kernel
def _draw_samples(tile: Data) -> Data:
    return jax.vmap(lambda data: draw_sample(data, len(data.weights)))(tile)


def prepare_tile(model: Model, tile: Data, resolution: np.ndarray) -> tuple[StandardizedTile, Data]:
    """Return the standardized tile, and the standardized rows from which to compute starts.

    Long datasets take their units and starts from a sample. On the host, their `tile` is
    overwritten chunk by chunk, so that memory holds it only once.
    """
    row_count = tile.weights.shape[1]
    if row_count <= MAX_UNSAMPLED_ROWS or model.unit != "row":
        result = standardize_tile(model, tile, resolution)
        return result, result.data

    if not get_device_profile().shares_host_memory:
        sample = _draw_samples(tile)
        start_data, units, _ = standardize_tile(model, sample, resolution)
        return standardize_tile(model, tile, None, units, sample), start_data

    chunk_rows = int(np.gcd(row_count, _CHUNK_ROWS))
    samples = [draw_sample(index_tree(tile, i), chunk_rows) for i in range(len(resolution))]
    sample = stack_trees(samples)
    start_data, units, _ = standardize_tile(model, sample, resolution)
    totals = np.zeros((len(DatasetTotals._fields), len(resolution)))
    for start in range(0, row_count, chunk_rows):
        rows = np.s_[:, start : start + chunk_rows]
        chunk, _, chunk_totals = standardize_tile(
            model, index_tree(tile, rows), None, units, sample
        )
        totals += download(chunk_totals)
        assign_tree(tile, rows, download(chunk))
    tile = upload(tile, get_current_device())
    return StandardizedTile(tile, units, DatasetTotals(*totals)), start_data


def load_tile(
    model: Model, batch: Batch, bucket: Bucket, indices: np.ndarray
) -> tuple[StandardizedTile, Data, np.ndarray]:
    """Read and validate these datasets. Return the results of `prepare_tile`, and the issues."""
    tile = bucket.read_tile(batch, indices)
    issues = find_issues(model, tile)
    raise_if_invalid(batch, issues)
    return *prepare_tile(model, tile, batch.resolution[indices]), issues
