"""Converting the arguments of `jaxem.core` to JAX arrays in the current precision."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.blocks import map_rows
from jaxem.core.data import Data, DataLike, StaticFields
from jaxem.core.fixed import FixedOption, apply_fixed
from jaxem.core.frames import read_tables
from jaxem.core.model import Model, is_grouped
from jaxem.core.params import Layout, Params, ParamsLike
from jaxem.core.rows import fill_zero_weight_rows, number_groups, sort_by_group
from jaxem.core.validation import (
    check_group_weights,
    check_weights,
    get_model_arrays,
    iterate_value_rules,
    reshape_row_arrays,
    reshape_to_table,
)


def parse_point(
    model: Model, params: ParamsLike, fixed: FixedOption = None
) -> tuple[Model, Layout, Array]:
    """Return the model adapted to `fixed`, the layout, and the flat parameters."""
    fields = params if isinstance(params, Mapping) else params.as_dict()
    if missing := [name for name in model.Params.domains if fields.get(name) is None]:
        raise ValueError(f"params lacks {missing}. Pass every field; core.init can provide them.")
    arrays = model.Params(**{name: jnp.asarray(value, float) for name, value in fields.items()})
    model, layout = apply_fixed(model, Layout.from_params(arrays), fixed)
    return model, layout, layout.flatten(arrays)


def parse_dataset(model: Model, data: DataLike) -> Data:
    inputs = get_model_arrays(model, data, "data")
    static_fields: StaticFields = {}
    if isinstance(data, Data):
        static_fields["kernel_config"] = data.kernel_config
    inputs |= {name: x.to_numpy() for name, x in read_tables(inputs, "data").items()}
    groups = inputs.pop("groups", None)
    arrays = {name: jnp.asarray(array, float) for name, array in inputs.items()}
    if isinstance(groups, jax.core.Tracer):
        arrays["groups"] = groups
    elif groups is not None:
        groups = number_groups(groups)
        arrays["groups"] = jnp.asarray(groups)
        static_fields["max_group_count"] = int(np.nanmax(groups, initial=0)) + 1
    values = arrays["values"] = reshape_to_table(model, arrays["values"])
    if values.ndim != 2:
        raise ValueError(
            f"data has shape {values.shape}, but jaxem.core takes one dataset of "
            "(rows, columns). Use jax.vmap for a batch."
        )
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs["values"])):
        static_fields["complete"] = not np.isnan(np.asarray(inputs["values"], float)).any()
    arrays = {"weights": jnp.ones(len(values))} | reshape_row_arrays(arrays, "data", batched=False)
    return Data.from_arrays(arrays, static_fields)


def parse_differentiable_dataset(
    model: Model, params: Params, data: DataLike
) -> tuple[Data, Array | bool]:
    """Return the dataset, and a mask of the rows that need no filling if their weight is 0.

    The derivative with respect to such a weight is then that of the row itself.
    """
    dataset = parse_dataset(model, data)
    if not isinstance(data, Data) or data.weights is None or is_grouped(model):
        return dataset, False
    model, params, rows = jax.lax.stop_gradient((model, params, dataset))
    log_density = map_rows(model, params, rows, partial(hooks.compute_log_density, model))
    return dataset, (abs(log_density) < 1e30) & ~_find_invalid_rows(model, rows)


def _find_invalid_rows(model: Model, data: Data) -> Array:
    masks = [mask.reshape(len(mask), -1).any(1) for mask, _ in iterate_value_rules(model, data)]
    return jnp.stack(masks).any(0)


def is_valid_dataset(model: Model, data: Data) -> Array:
    """Return whether `data` meet every rule of `jaxem.core.validation`."""
    data = fill_zero_weight_rows(jax.lax.stop_gradient(data))
    is_invalid = (_find_invalid_rows(model, data) | check_weights(data)[0]).any()
    if is_grouped(model):
        rows = sort_by_group(data)
        is_invalid |= check_group_weights(model, rows.weights, rows.groups)[0].any()
    return ~is_invalid & (hooks.count_observations(model, data) > 0)
