"""Drawing datasets from a model."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.blocks import get_row_width
from jaxem.core.capabilities import SupportsSampling, require_capability
from jaxem.core.data import Data
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Layout, Params, ParamsLike
from jaxem.core.spec import resolve_model
from jaxem.core.types import ArrayInput
from jaxem.fitting.options import MAX_SEED, require_integer, validate_keywords
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.memory import require_memory
from jaxem.inputs.parameter_labels import AxisLabels, get_labels, match_labels
from jaxem.inputs.parameters import (
    broadcast_fields,
    flatten_fields,
    infer_layout,
    parse_fields,
    require_all_fields,
    stack_fields,
)
from jaxem.inputs.parsing import get_common_length, parse_data, require_model
from jaxem.inputs.transfers import download
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.tiles import choose_tile_size
from jaxem.runtime.workers import map_tiles

_WORKING_ARRAYS = 2  # of the widest size, since all rows of a dataset are drawn at once


@validate_keywords()
@use_float64
def sample(
    model: Model,
    params: ParamsLike,
    n: int,
    *,
    seed: int = 0,
    covariates: ArrayInput = None,
    exposure: ArrayInput = None,
    trials: ArrayInput = None,
    groups: ArrayInput = None,
    random: ArrayInput = None,
) -> np.ndarray:
    """Draw a dataset of `n` observations from `model`.

    The per-row arrays are those of the `Data` of one dataset. In a batch, all datasets share them.

    Args:
        model: such as ``GaussianMixture(3)``.
        params: a ``model.Params``, or a dict of all its fields. Fields with a leading axis of
            datasets give a batch of independent datasets.
        n: the number of rows or steps. For a model of counts, the total count.
        seed: the seed of the draws.
        covariates: (n, covariates).
        exposure: (n,) or (n, columns) multipliers of the rate of a count.
        trials: (n,) or (n, columns) numbers of trials of a binomial count.
        groups: (n,) labels of each row's group or sequence. A sequence's steps must be adjacent.
        random: (n, slopes) covariates whose slopes vary from group to group.

    Returns:
        An (n, columns) array, or for a model of counts its cells. A batch adds a leading axis.
    """
    arguments = dict(locals())
    require_model(model)
    require_integer("n", n, 1)
    require_integer("seed", seed, 0, MAX_SEED)
    if groups is not None and not is_grouped(model):
        raise TypeError(f"sample takes no groups for {model!r}, which has no groups or sequences.")
    inputs = {
        name: arguments[name]
        for name, spec in ARRAY_SPECS.items()
        if spec.is_sample_argument and arguments[name] is not None
    }
    model_spec = resolve_model(model)
    fields = parse_fields(model, params, "params")
    require_all_fields(model, fields, "params")
    row_count = 1 if model_spec.vector_is_row else n
    column_count = hooks.count_columns(model, model.Params(**fields))
    placeholder = np.broadcast_to(np.nan, (row_count, column_count))
    metadata = ColumnMetadata(labels.metadata.columns) if (labels := get_labels(params)) else None
    design = parse_data(model, Data.from_arrays({"values": placeholder, **inputs}), False, metadata)
    arrays = {name: download(design.arrays[name])[0].astype(float) for name in inputs}
    _validate_arrays(model, arrays)

    layout = infer_layout(model, design.make_template())
    params = match_labels(model, params, layout, AxisLabels(design.metadata), "params")
    fields = parse_fields(model, params, "params")
    stacked = stack_fields(model, fields, layout, True, "params")
    batched = any(
        value.ndim == stacked[name].ndim
        for name, value in fields.items()
        if not model_spec.fields[name].is_known
    )
    dataset_count = get_common_length({name: len(x) for name, x in stacked.items()}, "params")
    row_width = get_row_width(model, layout, design.make_template())
    element_count = int(row_count) * (
        2 * dataset_count * column_count + _WORKING_ARRAYS * row_width
    )
    require_memory(element_count, f"n={n:,} rows", "Draw fewer, in several calls with other seeds.")
    points = flatten_fields(layout, broadcast_fields(stacked, dataset_count))

    def process_tile(indices: np.ndarray) -> np.ndarray:
        return download(
            _sample_kernel(model, layout, points[indices], np.int64(seed), indices, arrays, int(n))
        )

    tile_size = choose_tile_size(dataset_count, row_count * column_count)
    values = map_tiles(process_tile, np.arange(dataset_count), tile_size)
    return values if batched else values[0]


def _validate_arrays(model: Model, arrays: Mapping[str, np.ndarray]) -> None:
    if model.unit == "sequence" and "groups" in arrays:
        groups = arrays["groups"]
        if np.count_nonzero(np.diff(groups)) > groups.max():
            raise ValueError("groups must keep each sequence's steps adjacent. Sort the rows.")
    for name, array in arrays.items():
        is_non_negative = not ARRAY_SPECS[name].is_design
        if not np.isfinite(array).all() or (is_non_negative and (array < 0).any()):
            raise ValueError(f"{name} must be finite{' and non-negative' * is_non_negative}.")


def draw_at_point(
    layout: Layout,
    point: Array,
    seed: Array,
    key_index: Array,
    draw: Callable[[Array, Params], Array],
) -> Array:
    """Return ``draw(key, params)`` with the key for `key_index`, or NaN if `point` has NaN."""
    key = jax.random.fold_in(jax.random.key(seed), key_index)
    is_finite = jnp.isfinite(point).all()
    # A rejection sampler might not terminate for parameters that are NaN.
    params = layout.unflatten(jnp.where(is_finite, point, 1))
    return jnp.where(is_finite, jnp.asarray(draw(key, params), float), jnp.nan)


def _sample_tile(
    model: Model,
    layout: Layout,
    points: Array,
    seed: Array,
    key_indices: Array,
    arrays: Mapping[str, Array],
    n: int,
) -> Array:
    def draw_values(key: Array, params: Params) -> Array:
        return require_capability(model, SupportsSampling).sample(key, params, n, **arrays)

    def sample_dataset(point: Array, key_index: Array) -> Array:
        return draw_at_point(layout, point, seed, key_index, draw_values)

    return jax.vmap(sample_dataset)(points, key_indices)


_sample_kernel = Kernel(_sample_tile, "n")
