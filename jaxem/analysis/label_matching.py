"""Matching many fits to a reference fit, over the labels of components and other symmetries."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import linear_sum_assignment

from jaxem.analysis.fitted_batch import FittedBatch, require_fit
from jaxem.core import hooks
from jaxem.core.capabilities import (
    SupportsAlignment,
    SupportsComponentMatching,
    SupportsRelabeling,
    require_capability,
    supports,
)
from jaxem.core.data import Data, DataLike
from jaxem.core.fixed import get_fixed_masks
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.prior import get_field_priors
from jaxem.core.rows import normalize_rows
from jaxem.fitting.plan import has_component_specific_prior
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.parameter_labels import find_dataset_order
from jaxem.inputs.parameters import flatten_fields
from jaxem.inputs.transfers import download
from jaxem.results.fit_result import Fit, concatenate
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.tiles import get_max_tile_size, vmap_tile
from jaxem.runtime.workers import map_tiles

_ALIGNMENT_COPY_COUNT = 16  # a model may compare several candidate symmetries
_IMPOSSIBLE_COST = 1e100
_MAX_IDENTITY_COST = 1e90  # so that keeping a label costs less than any impossible match


@use_float64
def match_components(fits: Fit, reference: Fit, data: DataLike) -> Fit:
    """Move each of `fits` to the equivalent parameters that are nearest to `reference`.

    Components are relabeled by solving a linear assignment problem. Factors are then rotated and
    reflected, and the state of a state-space model changes its basis. The likelihood is unchanged.

    Args:
        fits: one fit or a batch.
        reference: one fit of the same model. If it is a batch, `fits` is split into equally long
            consecutive parts, one for each reference. Batches from `fit_groups` are paired by key.
        data: the data of `reference`.

    Returns:
        `fits` with transformed parameters and histories. Components keep their order if fixed
        entries, labels or a prior distinguish them. Other symmetries apply only where they
        preserve the fixed entries, and the fields that have a prior of their own.
    """
    require_fit(fits)
    references = FittedBatch.from_fit(reference, data)
    columns = fits.naming.columns, reference.naming.columns
    if all(columns) and columns[0] != columns[1]:
        raise ValueError(
            f"fits has the columns {columns[0]}, and reference has {columns[1]}. Reorder reference "
            "with evaluate(reference.model, reference.params, data), on data in the first order."
        )
    if fits.batched and fits.keys and reference.batched and reference.keys and len(reference) > 1:
        order = find_dataset_order(reference.keys, fits.keys, "reference")
        batch = BatchView.select(references.batch, order)
        references = replace(references, batch=batch, points=references.points[order])
    return match_fits(fits, references)


def match_fits(fits: Fit, references: FittedBatch) -> Fit:
    model, layout, batch = fits.model, fits.layout, concatenate([fits])
    if references.layout.shapes != layout.shapes or len(batch) % len(references.batch):
        raise ValueError("reference must be one fit of the same model, or one for each of fits.")
    can_relabel = "labels" not in references.batch.arrays
    can_relabel = can_relabel and _has_exchangeable_components(model, layout)
    can_align = supports(model, SupportsAlignment)
    if not can_relabel and not can_align:
        return fits

    # (fits, 1 + steps, size): the final point, and then the history.
    paths = flatten_fields(layout, batch.params.as_dict())[:, None]
    if batch.history:
        history = flatten_fields(layout, batch.history.params.as_dict())
        paths = np.concatenate([paths, history.reshape(len(paths), -1, layout.size)], 1)
    if can_relabel:
        orders = _find_best_orders(model, layout, paths[:, 0], references)
        paths = np.take_along_axis(paths, _get_entry_indices(model, layout, orders)[:, None], 2)
    if can_align:
        paths = _align_paths(model, layout, paths, references.points)
    batch = replace(batch, params=layout.unflatten(paths[:, 0]))
    if batch.history:
        batch = replace(
            batch, history=batch.history._replace(params=layout.unflatten(paths[:, 1:]))
        )
    return batch if fits.batched else batch[0]


def _align_paths(
    model: Model, layout: Layout, paths: np.ndarray, reference_points: np.ndarray
) -> np.ndarray:
    """Apply `align` to (fits, steps, size) `paths`, whose first step determines the symmetry."""
    is_fixed = ~layout.free
    for field in layout.iterate_fields():
        is_fixed[field.indices] |= field.name in get_field_priors(model)
    fits_per_reference = len(paths) // len(reference_points)

    def process_tile(indices: np.ndarray) -> np.ndarray:
        references = reference_points[indices // fits_per_reference]
        return download(_align_kernel(model, layout, paths[indices], references, is_fixed))

    tile_size = get_max_tile_size(max(len(paths), 64), _ALIGNMENT_COPY_COUNT * paths[0].size)
    return map_tiles(process_tile, np.arange(len(paths)), tile_size)


def _has_exchangeable_components(model: Model, layout: Layout) -> bool:
    can_match = supports(model, SupportsComponentMatching)
    return (
        can_match
        and not get_fixed_masks(model, layout)
        and not has_component_specific_prior(model, layout)
    )


def _find_best_orders(
    model: Model, layout: Layout, points: np.ndarray, references: FittedBatch
) -> np.ndarray:
    """Return the (fits, k) permutations that match (fits, size) `points` to their references."""
    points_by_reference = points.reshape(len(references.batch), -1, layout.size)

    def process_tile(indices: np.ndarray, tile: Data) -> np.ndarray:
        tile_points = references.points[indices], points_by_reference[indices]
        return download(_mismatch_kernel(model, layout, tile, *tile_points))

    costs = references.map_tiles(
        process_tile, extra_elements=points_by_reference[0].size, requires_maximum=False
    )
    costs = np.nan_to_num(np.concatenate(costs), nan=_IMPOSSIBLE_COST, posinf=_IMPOSSIBLE_COST)
    diagonal = np.arange(costs.shape[1])
    costs[:, diagonal, diagonal] = np.minimum(np.linalg.diagonal(costs), _MAX_IDENTITY_COST)
    return np.array([linear_sum_assignment(cost)[1] for cost in costs])


def _get_entry_indices(model: Model, layout: Layout, orders: np.ndarray) -> np.ndarray:
    """Convert (fits, k) permutations of components to (fits, size) ones of flat parameters."""
    distinct_orders, order_indices = np.unique(orders, axis=0, return_inverse=True)

    def process_tile(indices: np.ndarray) -> np.ndarray:
        return download(_relabel_kernel(model, layout, distinct_orders[indices]))

    tile_size = get_max_tile_size(max(len(distinct_orders), 64), layout.size)
    return map_tiles(process_tile, np.arange(len(distinct_orders)), tile_size)[order_indices]


@Kernel
def _mismatch_kernel(
    model: Model, layout: Layout, tile: Data, reference_points: Array, points: Array
) -> Array:
    mismatch = require_capability(model, SupportsComponentMatching).mismatch

    def compare_to_reference(data: Data, reference_point: Array, fit_points: Array) -> Array:
        params, reference = layout.unflatten(fit_points), layout.unflatten(reference_point)
        return jax.vmap(mismatch, (0, None, None))(params, reference, normalize_rows(model, data))

    return vmap_tile(compare_to_reference, model, layout, tile, reference_points, points)


@Kernel
def _align_kernel(
    model: Model, layout: Layout, paths: Array, reference_points: Array, is_fixed: Array
) -> Array:
    align = require_capability(model, SupportsAlignment).align

    def align_path(path: Array, reference_point: Array) -> Array:
        arguments = [layout.unflatten(x) for x in (path[0], reference_point, is_fixed)]
        aligned = jax.vmap(lambda x: layout.flatten(align(layout.unflatten(x), *arguments)))(path)
        aligned = jnp.where(is_fixed[None] & (path == path[:1]), path, aligned)  # undoes rounding
        # A custom prior need not have the symmetries of the likelihood.
        log_priors = [
            hooks.compute_custom_log_prior(model, layout.unflatten(x[0])) for x in (aligned, path)
        ]
        is_equivalent = jnp.isclose(log_priors[0], log_priors[1], rtol=1e-10, atol=1e-10)
        return jnp.where(is_equivalent & jnp.isfinite(aligned[0]).all(), aligned, path)

    return jax.vmap(align_path)(paths, reference_points)


@Kernel
def _relabel_kernel(model: Model, layout: Layout, orders: Array) -> Array:
    relabel = require_capability(model, SupportsRelabeling).relabel
    entry_indices = layout.unflatten(jnp.arange(layout.size))
    return jax.vmap(lambda order: layout.flatten(relabel(entry_indices, order)))(orders)
