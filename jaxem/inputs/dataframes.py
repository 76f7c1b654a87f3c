"""Converting the data frames and series of any library that narwhals supports to NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.data import Data, get_arrays
from jaxem.core.frames import Frame, Series, read_tables
from jaxem.core.types import ArrayInput
from jaxem.inputs.arrays import parse_array
from jaxem.inputs.column_metadata import ColumnMetadata, ColumnName


def parse_numeric_series(series: Series, argument_name: str) -> np.ndarray:
    """Return the numbers in `series`, with NaN for nulls."""
    import narwhals as nw

    dtype, name = series.dtype, f"column {series.name!r} of {argument_name}"
    if dtype.is_numeric() or dtype == nw.Boolean:
        return (series if dtype.is_float() else series.cast(nw.Float64)).to_numpy()
    if dtype in (nw.Object, nw.Unknown) or series.null_count() == len(series):
        return parse_array(parse_label_series(series), name)
    raise TypeError(f"{name} holds {dtype}, and not numbers. Omit the column, or convert it.")


def parse_label_series(series: Series) -> np.ndarray:
    """Return the labels in `series` without rounding them, with None for nulls."""
    if series.dtype.is_numeric() and not series.null_count():
        return series.to_numpy()
    labels = np.fromiter(series.to_list(), object, len(series))
    labels[series.is_null().to_numpy()] = None
    return labels


def convert_frames(
    data: ArrayInput, metadata: ColumnMetadata, argument_name: str = "data", is_strict: bool = False
) -> tuple[ArrayInput, ColumnMetadata]:
    """Replace the frames in one dataset by arrays, matching columns by name to `metadata`.

    Other columns are ignored, unless `is_strict` is set because `metadata` only repeats the names
    of an earlier dataset.
    """
    arrays = get_arrays(data)
    if not (tables := read_tables(arrays, argument_name)):
        return data, metadata
    import narwhals as nw

    values = tables.get("values")
    if metadata.roles and not isinstance(data, Data) and isinstance(values, nw.DataFrame):
        return convert_frames(_select_roles(values, metadata.roles), metadata, argument_name)

    columns = dict(metadata.columns)
    value_indices: list[int] | None = None  # of the modeled columns in the frame of values
    value_column_count = len(values.columns) if isinstance(values, nw.DataFrame) else 0
    for name, table in tables.items():
        spec = ARRAY_SPECS[name]
        label = argument_name if name == "values" else f"{name} of {argument_name}"
        if isinstance(table, nw.Series):
            is_labels = spec.holds_labels
            arrays[name] = (
                parse_label_series(table) if is_labels else parse_numeric_series(table, label)
            )
            if spec.has_own_columns and table.name not in (None, ""):
                columns.setdefault(name, [str(table.name)])
            continue
        names = expected = [str(x) for x in table.columns]
        if spec.has_own_columns:
            expected = columns.setdefault(name, names)
        elif spec.follows_value_columns:
            if "values" in columns and set(columns["values"]) <= set(names):
                expected = columns["values"]
            elif value_indices is not None and len(names) == value_column_count:
                expected = [names[j] for j in value_indices]
        indices = _find_columns(names, expected, label)
        if is_strict and spec.has_own_columns and len(indices) < len(names):
            raise ValueError(
                f"{label} has the columns {names}, but an earlier one has only {expected}. Give "
                "all of them the same columns."
            )
        parts = [parse_numeric_series(table.get_column(table.columns[j]), label) for j in indices]
        arrays[name] = np.column_stack(parts) if parts else np.empty((len(table), 0))
        value_indices = indices if name == "values" else value_indices

    # A plain array with an entry for each cell follows the columns of the frame as it was given.
    for name in arrays.keys() - tables.keys():
        if value_indices is not None and ARRAY_SPECS[name].follows_value_columns:
            array = parse_array(arrays[name], f"{name} of {argument_name}")
            for axis in range(1, array.ndim):
                if array.shape[axis] == value_column_count:
                    arrays[name] = array = array.take(value_indices, axis)
    backend = metadata.backend or str(next(iter(tables.values())).implementation)
    return Data.from_arrays(arrays), replace(metadata, columns=columns, backend=backend)


def has_default_names(names: list[str]) -> bool:
    """Return whether `names` are the integers that pandas gives to unnamed entries."""
    return names == [str(j) for j in range(len(names))]


def _find_columns(names: list[str], expected: list[str], argument_name: str) -> list[int]:
    """Match by name, or by position if one side has only pandas's default integer names."""
    if not (missing := [name for name in expected if name not in names]):
        return [names.index(name) for name in expected]
    if has_default_names(names) or (has_default_names(expected) and len(names) == len(expected)):
        return list(range(len(names)))
    raise ValueError(f"{argument_name} lacks the columns {missing}. Pass {expected}, in any order.")


def require_columns(frame: Frame, names: Iterable[ColumnName]) -> None:
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(f"The frame has no columns {missing}. It has {frame.columns}.")


def select_columns(frame: Frame, names: Sequence[ColumnName]) -> Frame:
    """Select by position, because narwhals would read an integer name as a position."""
    all_names: Sequence[ColumnName] = frame.columns
    return frame[:, [all_names.index(name) for name in names]]


def _select_roles(frame: Frame, roles: Mapping[str, ColumnName | list[ColumnName]]) -> Data:
    arrays: dict[str, ArrayInput] = {}
    for name, columns in roles.items():
        if ARRAY_SPECS[name].is_optional_in_new_data and columns not in frame.columns:
            continue
        names = columns if isinstance(columns, list) else [columns]
        require_columns(frame, names)
        selected = select_columns(frame, names)
        arrays[name] = selected if isinstance(columns, list) else next(selected.iter_columns())
    return Data.from_arrays(arrays)
