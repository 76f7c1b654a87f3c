"""Putting a dataset's rows into the form that a model's methods expect."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core import hooks
from jaxem.core.batching import any_in_batch
from jaxem.core.data import Data
from jaxem.core.model import Model, is_grouped
from jaxem.core.prior import resolve_prior
from jaxem.core.types import ArrayInput, NumpyOrJaxArray
from jaxem.core.units import Units


def is_missing_label(label: object) -> bool:
    """Return whether `label` is None, NaN, NaT or pandas's NA, which has no truth value."""
    is_equal = label == label
    return label is None or not (is_equal is True or is_equal is np.True_)


def number_groups(labels: ArrayLike) -> np.ndarray:
    """Return each label's rank among the distinct labels on the last axis, or NaN if missing."""
    is_masked, array = np.ma.getmask(labels), np.asarray(labels)
    if isinstance(labels, list | tuple) and array.dtype.kind in "USf":
        array = np.array(labels, object)  # NumPy turns NaN into text, and rounds large integers
    if array.dtype == object:
        distinct = {x for x in array.flat if not is_missing_label(x)}
        rank = {x: i for i, x in enumerate(sorted(distinct, key=lambda x: (isinstance(x, str), x)))}
        array = np.reshape([rank.get(x, np.nan) for x in array.flat], array.shape)
    return np.where(is_masked, np.nan, rank_labels(array))


def rank_labels(labels: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Apply `number_groups` to a plain array of NumPy or JAX."""
    xp = labels.__array_namespace__()
    if not labels.ndim or not labels.size:
        return xp.zeros(labels.shape)
    order = xp.argsort(labels, stable=True)
    ordered = xp.take_along_axis(labels, order, -1)
    is_new = xp.concatenate([ordered[..., :1], ordered[..., :-1]], -1) != ordered
    ranks = undo_sort(is_new.cumsum(-1), order)
    return xp.where(labels != labels, np.nan, ranks.astype(float))


def undo_sort(ordered: NumpyOrJaxArray, order: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Invert ``take_along_axis(x, order, -1)``."""
    if isinstance(ordered, Array):
        return jnp.put_along_axis(ordered, order, ordered, -1, inplace=False)
    result = np.empty_like(ordered)
    np.put_along_axis(result, np.asarray(order), ordered, -1)
    return result


def get_group_order(data: Data) -> Array:
    """Return the permutation that sorts the rows by group, with zero-weight rows last."""
    is_unused, indices = ~(data.weights > 0), jnp.arange(len(data.weights), dtype=jnp.int32)
    labels = (
        jnp.zeros_like(indices) if data.groups is None else jnp.where(is_unused, 0, data.groups)
    )
    keys = jax.lax.stop_gradient((is_unused, labels, indices))
    is_unsorted = (~is_unused[1:] & (is_unused[:-1] | (labels[1:] < labels[:-1]))).any()
    return jax.lax.cond(
        any_in_batch(is_unsorted), lambda: jax.lax.sort(keys, num_keys=2)[2], lambda: indices
    )


def sort_by_group(data: Data, order: Array | None = None) -> Data:
    """Sort and number the groups as `jaxem.core.groups` describes."""
    order = get_group_order(data) if order is None else order
    data = jax.tree.map(lambda array: array[order], data)
    numbers = jnp.zeros_like(order)
    if data.groups is not None:
        numbers = numbers.at[1:].set(jnp.cumsum(data.groups[1:] != data.groups[:-1], dtype="int32"))
    return replace(data, groups=jnp.where(data.weights > 0, numbers, len(order)))


def fill_zero_weight_rows(
    data: Data, reference: Data | None = None, preserved_rows: Array | bool = False
) -> Data:
    """Overwrite each zero-weight row with a row of positive weight, because 0 · NaN is not 0.

    That row comes from `reference`, or by default from `data`. Rows in the mask
    `preserved_rows` are not overwritten.
    """
    is_kept = (data.weights > 0) | preserved_rows
    source = data if reference is None else reference
    source_index = jnp.argmax(source.weights > 0)
    arrays: dict[str, ArrayInput] = {
        name: jnp.where(
            is_kept.reshape(-1, *[1] * (array.ndim - 1)), array, getattr(source, name)[source_index]
        )
        for name, array in data.arrays().items()
        if name != "weights"
    }
    return replace(data, **arrays)


def normalize_rows(
    model: Model, data: Data, reference: Data | None = None, preserved_rows: Array | bool = False
) -> Data:
    """Fill the zero-weight rows, and sort the rows of a grouped model."""
    if is_grouped(model):
        return sort_by_group(fill_zero_weight_rows(data, reference))
    return fill_zero_weight_rows(data, reference, preserved_rows)


def standardize(
    model: Model, data: Data, resolution: Array | float, preserved_rows: Array | bool = False
) -> tuple[Data, Units]:
    """Return the normalized rows in the model's working units, and those units."""
    data = normalize_rows(model, data, preserved_rows=preserved_rows)
    # The fit does not depend on the units, so neither do its derivatives.
    units = hooks.choose_units(model, jax.lax.stop_gradient(data)).replace(resolution=resolution)
    data = units.apply(data)
    return data, units.replace(prior=resolve_prior(model, data, units))
