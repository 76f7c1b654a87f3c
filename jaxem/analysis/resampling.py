"""Replicates of datasets: resampled, split into folds, or simulated from a fit.

With n replicates, replicate r of dataset i is dataset ``i * n + r`` of a `BatchView`. The draws of
different datasets are independent, except that folds are assigned with the same seed in each.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from jax import Array

from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.analysis.sampling import draw_at_point
from jaxem.core import hooks
from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.blocks import map_rows
from jaxem.core.data import Data, is_valid_weight
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Layout, Params
from jaxem.core.spec import resolve_model
from jaxem.core.types import NumpyOrJaxArray
from jaxem.inputs.array_function import array_function, get_namespace, take_rows
from jaxem.inputs.batch import Arrays, Batch
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.memory import count_result_elements, require_memory
from jaxem.inputs.parsing import parse_data
from jaxem.inputs.transfers import download, find_device, upload
from jaxem.inputs.tree_utils import index_tree
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.tiles import pad_indices, round_up_to_power, vmap_tile

# One generator draws a block of replicates. These limits therefore determine the random stream.
_MAX_BLOCK_ELEMENTS = 2**15
_MAX_BLOCK_REPLICATES = 64

#: Maps a dataset's (units,) counts, its index and (replicates,) indices to (replicates, units).
CountSampler = Callable[[np.ndarray, int, np.ndarray], np.ndarray]

#: Maps a model, a PRNG key, parameters and a dataset to (rows, columns) values.
ValueSampler = Callable[[Model, Array, Params, Data], Array]


# Replicates that reweight the independent units


def _count_units(model: Model, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Return each independent unit's frequency, and the unit index of each row or counted cell."""
    weights = np.ones(len(data.values)) if data.weights is None else np.asarray(data.weights, float)
    if resolve_model(model).values_are_counts:
        with np.errstate(invalid="ignore"):
            weighted = np.nan_to_num(data.values) * weights[:, None]
        cells = np.where(weights[:, None] == 0, 0, weighted)
        return cells.ravel(), np.arange(cells.size).reshape(cells.shape)
    if not is_grouped(model):
        return weights, np.arange(len(weights))
    unit_indices = np.nan_to_num(0 * weights if data.groups is None else data.groups).astype(int)
    counts = np.zeros(unit_indices.max() + 1)
    np.maximum.at(counts, unit_indices, weights)
    return counts, unit_indices


def _download_unit_arrays(model: Model, arrays: Arrays) -> Arrays:
    """Download the arrays that `_count_units` reads, and replace the others by zeros."""
    names = {"weights", "groups", *["values"] * resolve_model(model).values_are_counts}
    return {
        name: download(array) if name in names else np.broadcast_to(0.0, array.shape)
        for name, array in arrays.items()
    }


def require_replicate_memory(fitted: FittedBatch, replicate_count: int) -> None:
    fit_count = len(fitted.batch) * int(replicate_count)
    element_count = 2 * count_result_elements(fit_count, fitted.layout.size)  # with their starts
    require_memory(element_count, f"{fit_count:,} replicates", "Use fewer replicates or datasets.")


def require_independent_units(model: Model, batch: Batch, minimum: int, remedy: str) -> None:
    """Raise ValueError, ending with `remedy`, for a dataset with fewer than `minimum` units."""
    if model.unit == "row" and batch.batched:
        return  # a dataset with too few rows fails without affecting the others
    batch = batch.map_arrays(partial(_download_unit_arrays, model))
    for i in range(len(batch)):
        total = 1 if model.unit == "dataset" else _count_units(model, batch.get_dataset(i))[0].sum()
        if 0 < total < minimum - 0.5:
            name = f"dataset {i}" if batch.batched else "data"
            raise ValueError(
                f"{name} has {total:g} independent {model.unit}s, counting their weights, but at "
                f"least {minimum} are required. {remedy}"
            )


def _make_reweighted_view(
    model: Model, batch: Batch, replicate_count: int, draw_counts: CountSampler
) -> BatchView:
    values_are_counts = resolve_model(model).values_are_counts

    def reweight_tile(indices: np.ndarray, original: Data) -> Data:
        tile = Data.from_arrays(_download_unit_arrays(model, original.arrays()))
        changed = {
            name: getattr(tile, name).copy()
            for name in ["weights", *["values"] * values_are_counts]
        }
        tile = replace(tile, **changed)
        dataset_indices, replicate_indices = np.divmod(indices, replicate_count)
        for dataset_index in np.unique(dataset_indices):
            positions = np.flatnonzero(dataset_indices == dataset_index)
            counts, unit_indices = _count_units(model, index_tree(tile, positions[0]))
            if not (is_valid_weight(counts).all() and counts.any()):
                continue  # validation reports this dataset
            new_counts = np.zeros((len(positions), len(counts)))
            new_counts[:, counts > 0] = draw_counts(
                counts[counts > 0], dataset_index, replicate_indices[positions]
            )
            is_used = tile.weights[positions] > 0
            if values_are_counts:  # adding 0 * values keeps the missing cells missing
                tile.values[positions] = new_counts[:, unit_indices] + 0 * tile.values[positions]
                tile.weights[positions] = is_used
            else:
                tile.weights[positions] = new_counts[:, unit_indices] * is_used
        device = find_device(original)
        return replace(original, **(upload(changed, device) if device else changed))

    return BatchView.repeat(batch, replicate_count, reweight_tile)


def _draw_multinomial(
    rng: np.random.Generator, total: int, counts: np.ndarray, size: int
) -> np.ndarray:
    """Return (size, units) draws of `total` trials with probabilities proportional to `counts`."""
    if not (counts == 1).all():
        return rng.multinomial(total, counts / counts.sum(), size)
    # With equal probabilities, counting uniform draws avoids a binomial draw for each unit.
    draws = rng.integers(total, size=(size, total)) + total * np.arange(size)[:, None]
    return np.bincount(draws.ravel(), minlength=size * total).reshape(size, total)


def resample_units(model: Model, batch: Batch, replicate_count: int, seed: int) -> BatchView:
    """Return replicates that draw each dataset's independent units with replacement."""

    def draw_counts(
        counts: np.ndarray, dataset_index: int, replicate_indices: np.ndarray
    ) -> np.ndarray:
        block_size = min(max(_MAX_BLOCK_ELEMENTS // len(counts), 1), _MAX_BLOCK_REPLICATES)
        total, draw_count = max(round(counts.sum()), 1), min(block_size, replicate_count)
        blocks, block_positions = np.unique(replicate_indices // block_size, return_inverse=True)
        generators = (np.random.default_rng([seed, dataset_index, block]) for block in blocks)
        draws = np.stack([_draw_multinomial(rng, total, counts, draw_count) for rng in generators])
        return draws[block_positions, replicate_indices % block_size] * (counts.sum() / total)

    return _make_reweighted_view(model, batch, replicate_count, draw_counts)


def split_into_folds(
    model: Model, batch: Batch, fold_count: int, seed: int
) -> tuple[BatchView, BatchView]:
    """Return the training sets and the held-out folds. A repeated unit is divided among folds."""

    def draw_held_out_counts(
        counts: np.ndarray, dataset_index: int, fold_indices: np.ndarray
    ) -> np.ndarray:
        rng = np.random.default_rng(seed)
        if (counts % 1 == 0).all() and counts.max() > 1:
            probabilities = np.full(fold_count, 1 / fold_count)
            return rng.multinomial(counts.astype(int), probabilities).T[fold_indices]
        return counts * (rng.permutation(len(counts)) % fold_count == fold_indices[:, None])

    def draw_training_counts(
        counts: np.ndarray, dataset_index: int, fold_indices: np.ndarray
    ) -> np.ndarray:
        return counts - draw_held_out_counts(counts, dataset_index, fold_indices)

    return (
        _make_reweighted_view(model, batch, fold_count, draw_training_counts),
        _make_reweighted_view(model, batch, fold_count, draw_held_out_counts),
    )


# Replicates that are drawn from a fit


def _draw_tile(
    model: Model,
    layout: Layout,
    points: Array,
    tile: Data,
    seed: Array,
    key_indices: Array,
    sampler: ValueSampler,
) -> Array:
    """Return (datasets, rows, columns) values from `sampler`, with one key for each dataset."""

    def draw_dataset(data: Data, point: Array, key_index: Array) -> Array:
        def draw_values(key: Array, params: Params) -> Array:
            if is_grouped(model):
                return map_rows(model, params, data, partial(sampler, model, key))
            return sampler(model, key, params, data)

        return draw_at_point(layout, point, seed, key_index, draw_values)

    return vmap_tile(draw_dataset, model, layout, tile, points, key_indices)


draw_tile = Kernel(_draw_tile, "sampler")


def simulate_replicates(fitted: FittedBatch, replicate_count: int, seed: int) -> BatchView:
    """Return replicates with new values, and each dataset's other arrays and missing cells."""
    model, batch = fitted.model, fitted.batch
    for name in batch.arrays:
        if ARRAY_SPECS[name].is_outcome:
            raise ValueError(
                f"data has {name}, which the model cannot simulate. Use a nonparametric bootstrap."
            )
    if "weights" in batch.arrays and not np.isin(download(batch.arrays["weights"]), (0, 1)).all():
        batch = batch.map_arrays(download)
        datasets = [_expand_weights(model, batch.get_dataset(i)) for i in range(len(batch))]
        batch = parse_data(model, datasets, batched=True)

    def simulate_tile(indices: np.ndarray, tile: Data) -> Data:
        positions = pad_indices(np.arange(len(indices)), round_up_to_power(len(indices), 2))
        padded_indices = indices[positions]
        padded_values = draw_tile(
            model,
            fitted.layout,
            fitted.points[padded_indices // replicate_count],
            take_rows(tile, positions),
            np.int64(seed),
            padded_indices,
            hooks.simulate_values,
        )
        return _replace_observed(
            tile, padded_values if find_device(tile) else download(padded_values)
        )

    return BatchView.repeat(batch, replicate_count, simulate_tile)


@array_function()
def _replace_observed(tile: Data, padded_draws: NumpyOrJaxArray) -> Data:
    xp, draws = get_namespace(tile), padded_draws[: len(tile.weights)]
    # A failed draw must make its dataset invalid, and NaN would be read as a missing value.
    draws = xp.where(xp.isnan(draws), np.inf, draws)
    is_observed = ~xp.isnan(tile.values) & (tile.weights > 0)[..., None]
    return replace(tile, values=xp.where(is_observed, draws, tile.values))


def _expand_weights(model: Model, data: Data) -> Data:
    """Repeat each unit as many times as its weight, because each copy needs its own draws."""
    if not (is_valid_weight(data.weights) & (data.weights % 1 == 0)).all():
        raise ValueError(
            "weights must be integers to simulate from a model. Use a nonparametric bootstrap."
        )
    counts = data.weights.astype(int)
    row_indices = np.repeat(np.arange(len(counts)), counts)
    expanded = replace(index_tree(data, row_indices), weights=None)
    if not is_grouped(model):
        return expanded
    copy_indices = np.arange(len(row_indices)) - (np.cumsum(counts) - counts)[row_indices]
    group_offsets = 0 if data.groups is None else expanded.groups * counts.max()
    return replace(expanded, groups=copy_indices + group_offsets)
