"""One frame as a batch, with a dataset for each distinct value of its key columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.frames import Frame, Series
from jaxem.core.model import Model
from jaxem.inputs.batch import Batch
from jaxem.inputs.column_metadata import ColumnMetadata, ColumnName
from jaxem.inputs.dataframes import parse_label_series, require_columns, select_columns
from jaxem.inputs.group_keys import GroupKeys, find_keys
from jaxem.inputs.parsing import parse_data

#: One column name, or several.
ColumnSelection = ColumnName | Sequence[ColumnName]


class GroupedFrame(NamedTuple):
    """The datasets are in the order in which their keys first appear. Null is a valid key.

    Attributes:
        batch: the datasets, stored end to end, with their keys.
        row_indices: the frame's row for each row of `batch`.
    """

    batch: Batch
    row_indices: np.ndarray

    @classmethod
    def from_frame(cls, model: Model, frame: Frame, metadata: ColumnMetadata) -> "GroupedFrame":
        import narwhals as nw

        require_columns(frame, metadata.by)
        ungrouped = parse_data(model, frame, False, metadata)
        keys = select_columns(frame, metadata.by)
        keys = keys.rename({name: f"key {j}" for j, name in enumerate(keys.columns)})
        # Some libraries separate NaN from null, and -0.0 from 0.0.
        floats = [nw.col(name) for name, dtype in keys.schema.items() if dtype.is_float()]
        keys = keys.with_columns(x.fill_nan(None) + 0.0 for x in floats) if floats else keys
        first_row = keys.with_row_index("row").select(nw.col("row").min().over(keys.columns))
        first_rows = first_row["row"].to_numpy()
        row_indices, row_counts = np.argsort(first_rows, kind="stable"), np.bincount(first_rows)
        key_rows, lengths = np.flatnonzero(row_counts), row_counts[row_counts > 0]
        offsets = np.cumsum(lengths) - lengths

        arrays = {name: array[0].take(row_indices, 0) for name, array in ungrouped.arrays.items()}
        if (groups := arrays.get("groups")) is not None:  # renumber from 0 in each dataset
            datasets = np.repeat(np.arange(len(lengths)), lengths)
            codes = datasets * len(row_indices) + np.nan_to_num(groups).astype(int)
            _, ranks = np.unique(codes, return_inverse=True)
            arrays["groups"] = ranks - np.minimum.reduceat(ranks, offsets)[datasets] + 0 * groups
        resolution = ungrouped.resolution.repeat(len(lengths))
        key_columns = {
            str(name): _read_keys(column[key_rows], name)
            for name, column in zip(metadata.by, keys.iter_columns(), strict=True)
        }
        batch = Batch(arrays, lengths, resolution, True, offsets, ungrouped.metadata, key_columns)
        return cls(batch, row_indices)

    def find_datasets(self, keys: GroupKeys | None) -> np.ndarray:
        """Return the index of the dataset that has each of these `keys`, or -1."""
        return find_keys(self.batch.keys or {}, keys or {})


def _read_keys(column: Series, name: ColumnName) -> np.ndarray:
    """Return Python objects, or NumPy times for the nanoseconds of Polars."""
    has_nanoseconds = getattr(column.dtype, "time_unit", None) == "ns"
    has_time_zone = getattr(column.dtype, "time_zone", None)
    if has_nanoseconds and not has_time_zone and column.implementation.is_polars():
        return column.to_numpy()
    keys = parse_label_series(column)
    if column.dtype.is_temporal() and len(set(keys)) < column.n_unique():
        raise ValueError(f"The keys in {name!r} differ by under a microsecond. Cast them to int.")
    return keys


def assign_columns(
    frame: Frame,
    by: ColumnSelection,
    columns: ColumnSelection | None,
    array_columns: Mapping[str, ColumnSelection],
) -> ColumnMetadata:
    """Validate the column arguments of `fit_groups`, and record the role of each column."""
    key_names, roles = _to_list(by), dict[str, ColumnName | list[ColumnName]]()
    used_names = list(key_names)
    for name, selection in array_columns.items():
        names = _to_list(selection)
        if not all(isinstance(x, ColumnName) for x in names):
            raise TypeError(f"{name} must name columns of the frame.")
        is_series = (
            isinstance(selection, ColumnName | np.generic) and not ARRAY_SPECS[name].has_own_columns
        )
        roles[name] = names[0] if is_series else names
        used_names += names
    unused_names: list[ColumnName] = [x for x in _to_list(frame.columns) if x not in used_names]
    value_names = unused_names if columns is None else _to_list(columns)
    require_columns(frame, used_names + value_names)
    if not key_names:
        raise ValueError("by must name at least one column. For one fit of all the rows, use fit.")
    return ColumnMetadata(by=key_names, roles={"values": value_names, **roles})


def _to_list(selection: ColumnSelection) -> list[ColumnName]:
    names = [selection] if isinstance(selection, ColumnName | np.generic) else selection
    return [x.item() if isinstance(x, np.generic) else x for x in names]
