"""Per-row results of a fit: log-densities, labels and posteriors."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.fitted_batch import FittedBatch, group_frame_like, require_fit
from jaxem.analysis.row_kernels import apply_to_rows
from jaxem.core import hooks
from jaxem.core.capabilities import (
    SupportsFiltering,
    SupportsPosterior,
    SupportsPrediction,
    require_capability,
)
from jaxem.core.data import Data, DataLike
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Params
from jaxem.core.types import ArrayInput, NumpyOrJaxArray, PyTree
from jaxem.fitting.options import require_integer
from jaxem.fusion.tracing import RowFunction
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.chunks import iterate_chunks, split_rows, split_source
from jaxem.inputs.grouped_frame import GroupedFrame
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.inputs.validation import has_issue
from jaxem.results.fit_result import Fit, concatenate
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.fused_programs import (
    KernelOption,
    validate_kernel_option,
)

R = TypeVar("R")


def log_density(
    fit: Fit, data: DataLike, *, kernel: KernelOption = "auto"
) -> np.ndarray | list[np.ndarray]:
    """Return the log-density of each row, without its weight.

    In a sequence, each step's density is conditional on the earlier steps.

    Args:
        fit: one fit or a batch.
        data: new or fitted data, in any form that the function which made `fit` accepts.
        kernel: as for `jaxem.fit`. It applies to sequence models on a GPU.

    Returns:
        A (rows,) array. For a batch it is (datasets, rows), or a list if `data` is a list. For the
        result of `fit_groups` and one frame it is (rows,), in the frame's order.
    """
    return _compute_per_row(fit, data, hooks.compute_log_density, kernel)


def predict(
    fit: Fit, data: DataLike, *, kernel: KernelOption = "auto"
) -> np.ndarray | list[np.ndarray]:
    """Return the most probable label of each row, or for a sequence the most probable path.

    Args:
        fit: one fit or a batch.
        data: as for `log_density`.
        kernel: as for `log_density`.

    Returns:
        Integers shaped like the result of `log_density`. A row that has no label gets -1.
    """
    return _compute_per_row(fit, data, _predict_labels, kernel)


def posterior(
    fit: Fit, data: DataLike, *, filtered: bool = False, kernel: KernelOption = "auto"
) -> PyTree:
    """Return the posterior of each row's latent variables.

    Args:
        fit: one fit or a batch.
        data: as for `log_density`.
        filtered: whether to condition each step of a sequence on no later step. By default it is
            conditioned on the whole sequence.
        kernel: as for `log_density`.

    Returns:
        A named tuple whose fields have the leading axes of `log_density`. The model determines the
        fields: a mixture has `responsibilities`, a `Coin` has `heads` and `tails`, and a
        `GroupedMultinomial` has the expected `counts` of its latent cells.
    """
    if filtered and isinstance(fit, Fit) and fit.model.unit != "sequence":
        raise TypeError(f"{fit.model!r} has no sequences to filter. Pass filtered=False.")
    return _compute_per_row(
        fit, data, _filter_sequences if filtered else _compute_posterior, kernel
    )


def in_chunks(
    function: Callable[[Fit, ArrayInput], R], fit: Fit, data: DataLike, rows: int = 2**20
) -> Iterator[tuple[slice, R]]:
    """Compute per-row results that do not fit in memory, one chunk at a time.

    Args:
        function: `predict`, `posterior` or `log_density`.
        fit: one fit or a batch.
        data: as for `log_density`. For one fit, it may be any `source` of `fit_stream`.
        rows: the approximate number of rows in a chunk.

    Yields:
        A slice, and that slice of ``function(fit, data)``. It selects rows for one fit, and
        datasets for a batch.
    """
    require_integer("rows", rows, 1)
    if isinstance(fit, Fit) and not fit.batched:
        start = 0
        for row_count, result in _iterate_row_results(function, fit, data, rows):
            yield slice(start, start + row_count), result
            start += row_count
        return
    batch = use_float64(FittedBatch.from_fit)(fit, data).batch
    datasets_per_chunk = max(rows // int(batch.lengths.max()), 1)
    for start in range(0, len(batch), datasets_per_chunk):
        stop = min(start + datasets_per_chunk, len(batch))
        indices = np.arange(start, stop)
        view = BatchView.select(batch, indices)
        yield slice(start, stop), function(fit[indices % len(fit)], view)


def _iterate_row_results(
    function: Callable[[Fit, ArrayInput], R], fit: Fit, data: DataLike, max_rows: int
) -> Iterator[tuple[int, R]]:
    """Yield the row count and the result of each chunk of one dataset."""
    for source in split_source(fit.model, data) if fit.keys else [data]:
        if grouped := group_frame_like(fit.model, fit.axis_labels, source, requires_keys=False):
            result, row_count = function(fit, source), len(grouped.row_indices)
            for start in range(0, row_count, max_rows):
                part = index_tree(result, np.s_[start : start + max_rows])
                yield min(max_rows, row_count - start), part
            continue
        for source_chunk in iterate_chunks(fit.model, source, fit.naming):
            for chunk in split_rows(fit.model, source_chunk, max_rows):
                yield len(chunk.values), function(fit, chunk)


def _predict_labels(model: Model, params: Params, block: Data) -> Array:
    labels = require_capability(model, SupportsPrediction).predict(params, block)
    if is_grouped(model):
        return labels
    return jnp.where(jnp.isfinite(hooks.compute_log_density(model, params, block)), labels, -1)


def _compute_posterior(model: Model, params: Params, block: Data) -> object:
    return require_capability(model, SupportsPosterior).posterior(params, block)


def _filter_sequences(model: Model, params: Params, block: Data) -> object:
    return require_capability(model, SupportsFiltering).filtered_posterior(params, block)


@use_float64
def _compute_per_row(
    fit: Fit, data: DataLike | BatchView, function: RowFunction, kernel: KernelOption
) -> PyTree:
    require_fit(fit)
    validate_kernel_option(kernel)
    if grouped := group_frame_like(fit.model, fit.axis_labels, data, fit.batched):
        return _compute_per_frame_row(concatenate([fit]), grouped, function, kernel)
    fitted = FittedBatch.from_fit(fit, data)
    if fit.model.unit == "dataset":
        raise TypeError(f"{type(fit.model).__name__} has no per-row results.")

    def process_tile(indices: np.ndarray, tile: Data) -> object:
        return apply_to_rows(function, fit.model, fit.layout, fitted.points[indices], tile, kernel)

    results = collect_rows(fitted, process_tile)
    fitted.warn_if_invalid()
    if not fitted.batch.batched:
        return index_tree(results, 0)
    return results if fitted.batch.offsets is None else jax.tree.map(list, results)


def _compute_per_frame_row(
    fits: Fit, grouped: GroupedFrame, function: RowFunction, kernel: KernelOption
) -> object:
    """Return the results in the frame's order, with NaN or -1 for a row whose keys have no fit."""
    dataset_indices = grouped.find_datasets(fits.keys)
    has_rows = dataset_indices >= 0
    if not has_rows.any():
        raise ValueError(f"No row of data has the keys of any fit. Check {fits.naming.by}.")
    view = BatchView.select(grouped.batch, dataset_indices[has_rows])
    results = _compute_per_row(fits[has_rows], view, function, kernel)
    shifts = np.repeat(view.offsets - (np.cumsum(view.lengths) - view.lengths), view.lengths)
    row_indices = grouped.row_indices[shifts + np.arange(len(shifts))]

    def scatter_rows(parts: list[np.ndarray]) -> np.ndarray:
        values = np.concatenate(parts)
        result = np.full((len(grouped.row_indices), *values.shape[1:]), _get_fill_value(values))
        result[row_indices] = values
        return result

    return jax.tree.map(scatter_rows, results, is_leaf=lambda x: isinstance(x, list))


def collect_rows(fitted: FittedBatch, function: Callable[[np.ndarray, Data], R]) -> R:
    """Apply `FittedBatch.map_tiles` to a per-row `function`, and remove the padding.

    If the datasets are stored end to end, each leaf is a (datasets,) object array of arrays.
    """
    batch = fitted.batch

    def process_tile(indices: np.ndarray, tile: Data) -> R:
        lengths = batch.lengths[indices]
        is_invalid = has_issue(fitted.issues[indices]) | ~np.isfinite(fitted.points[indices]).all(1)

        def remove_padding(padded: NumpyOrJaxArray) -> np.ndarray:
            array = download(padded)[:, : lengths.max()]
            if is_invalid.any():
                array = array.copy()
                array[is_invalid] = _get_fill_value(array)
            if batch.offsets is None:
                return array
            parts = (rows[:length].copy() for rows, length in zip(array, lengths, strict=True))
            return np.fromiter(parts, object, len(indices))

        return jax.tree.map(remove_padding, function(indices, tile))

    return fitted.map_tiles(process_tile, requires_maximum=False)


def _get_fill_value(array: np.ndarray) -> float:
    return np.nan if array.dtype.kind == "f" else -1
