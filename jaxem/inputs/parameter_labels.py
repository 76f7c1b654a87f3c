"""Reordering parameters that carry column names or group keys, to match those of the data."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from jaxem.core.frames import to_frame
from jaxem.core.model import Model
from jaxem.core.params import Layout, Params
from jaxem.core.spec import resolve_model
from jaxem.core.types import ArrayInput
from jaxem.inputs.arrays import parse_array
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.dataframes import has_default_names
from jaxem.inputs.group_keys import GroupKeys, find_keys

_INTERCEPT_NAMES = ("intercept", "(intercept)", "const", "constant")
_BY_POSITION = "To pair them by position, pass plain arrays, as .as_dict() or .to_numpy() gives."


class AxisLabels(NamedTuple):
    """The column names of a fit or of data, and the keys of its datasets if it has any."""

    metadata: ColumnMetadata
    keys: GroupKeys | None = None
    batched: bool = True


def attach_labels(params: Params, labels: AxisLabels) -> Params:
    """Return a copy of `params` with `labels`, which are not a part of the pytree."""
    vars(result := copy(params))["_labels"] = labels
    return result


def get_labels(params: object) -> AxisLabels | None:
    return vars(params).get("_labels") if isinstance(params, Params) else None


def match_labels(
    model: Model, params: ArrayInput, layout: Layout, target: AxisLabels, argument_name: str
) -> ArrayInput:
    """Return the fields of `params` in the order of `target`, and anything else unchanged.

    A field is labeled if it is a frame or a pandas series, or if `params` comes from a fit.
    """
    fields = params.as_dict() if isinstance(params, Params) else params
    if not isinstance(fields, Mapping):
        return params
    source, result = get_labels(params) or AxisLabels(ColumnMetadata()), dict(fields)
    target_columns = dict(target.metadata.columns)
    for (name, spec), shape in zip(resolve_model(model).fields.items(), layout.shapes, strict=True):
        value, label = fields.get(name), f"{argument_name}[{name!r}]"
        indexes, frame = getattr(value, "axes", None), to_frame(value)
        if value is None or not (indexes or frame is not None or get_labels(params)):
            continue
        array = parse_array(value, label)
        axes = range(array.ndim)[::-1][: len(shape)]
        for axis, array_name in zip(axes, spec.column_axes[::-1], strict=False):
            names = source.metadata.columns.get(array_name or "")
            if indexes:
                names = [str(x) for x in indexes[axis]]
            elif frame is not None and array_name == spec.column_axes[-1]:
                names = frame.columns
            if not names or array.shape[axis] < len(names):  # one entry may serve all columns
                continue
            if array_name == "values":  # without names in data, the fields must agree
                target_columns.setdefault("values", names)
            if expected := target_columns.get(array_name or ""):
                array = array.take(_find_order(names, expected, array.shape[axis], label), axis)
        if array.ndim > len(shape) and target.keys and target.batched:
            keys = source.keys if source.batched else None
            keys = _read_index_keys(indexes[0], target.keys) if indexes else keys
            if keys and all(len(x) == len(array) for x in keys.values()):
                array = array[find_dataset_order(keys, target.keys, label)]
        result[name] = array
    return result


def _find_order(names: list[str], expected: list[str], size: int, label: str) -> Sequence[int]:
    """Return the order of an axis of `size` entries, of which the first may be an intercept."""
    others = [i for i, name in enumerate(names) if name not in expected]
    if len(names) - len(others) == len(set(names) & set(expected)) == len(expected):
        order = [names.index(name) for name in expected]
        if not others and size - len(names) in (0, 1):  # the names of a fit omit the intercept
            return [*range(size - len(names)), *(i + size - len(names) for i in order)]
        if len(others) == 1 and names[others[0]].lower() in _INTERCEPT_NAMES:
            return others + order
    if has_default_names(names) or has_default_names(expected):
        return range(size)
    raise ValueError(f"{label} is for the columns {names}, but data has {expected}. {_BY_POSITION}")


def _read_index_keys(index: ArrayInput, expected: GroupKeys) -> GroupKeys | None:
    """Return the keys in a pandas index, or None if it only counts the rows."""
    is_unnamed = all(name is None for name in index.names)
    names = expected if is_unnamed and index.nlevels == len(expected) else map(str, index.names)
    keys = {name: np.fromiter(index.get_level_values(i), object) for i, name in enumerate(names)}
    if is_unnamed and index.tolist() == list(range(len(index))):
        return keys if find_keys(keys, expected).min() >= 0 else None
    return keys


def find_dataset_order(keys: GroupKeys, expected: GroupKeys, label: str) -> np.ndarray:
    """Return the index in `keys` of each of the `expected` keys, or raise ValueError."""
    if keys.keys() != expected.keys():
        raise ValueError(
            f"{label} has the keys {list(keys)}, not {list(expected)}. Use the same ones."
        )
    if len(np.unique(own_indices := find_keys(keys, keys))) < len(own_indices):
        raise ValueError(f"{label} has several entries for one key. Keep one entry for each group.")
    if (order := find_keys(keys, expected)).min() < 0:
        missing = ", ".join(f"{name}={x[order.argmin()]}" for name, x in expected.items())
        raise ValueError(f"{label} has no entry for {missing}. Add one, or omit that group's rows.")
    return order
