"""Recognizing data frames, and pairing the rows of those that have an index."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

from jaxem.core.types import ArrayInput

if TYPE_CHECKING:  # narwhals is imported on first use, which keeps `import jaxem` fast
    import narwhals as nw

Frame: TypeAlias = "nw.DataFrame[Any]"
Series: TypeAlias = "nw.Series[Any]"


def to_narwhals(value: object) -> "Frame | Series | None":
    """Return `value` as an eager narwhals frame or series, or None if it is neither."""
    if isinstance(value, np.ndarray | jax.Array | list | tuple | float | int | None):
        return None
    import narwhals as nw

    result: object = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(result, nw.LazyFrame):
        result = result.collect()
    elif result is value and hasattr(value, "__arrow_c_array__") and hasattr(value, "num_columns"):
        result = nw.from_arrow(value, backend="pyarrow")
    if isinstance(result, nw.DataFrame):
        for name, count in Counter(map(str, result.columns)).items():
            if count > 1:
                raise ValueError(
                    f"{count} columns have the string name {name!r}. Give them distinct names."
                )
    return result if isinstance(result, nw.DataFrame | nw.Series) else None


def to_frame(value: object) -> "Frame | None":
    """Return `value` as an eager narwhals frame, or None if it is not a frame."""
    result = to_narwhals(value)
    return result if hasattr(result, "columns") else None  # type: ignore[return-value]


def read_tables(arrays: Mapping[str, ArrayInput], argument_name: str) -> dict[str, ArrayInput]:
    """Return the frames and series among the `arrays` of a dataset, with their rows paired.

    Those that have an index are put in the order of the index of the values.
    """
    tables = {name: table for name, x in arrays.items() if (table := to_narwhals(x)) is not None}
    if len(tables) < 2:
        return tables
    import narwhals as nw

    indexes = {name: x for name in tables if (x := nw.maybe_get_index(tables[name])) is not None}
    first_name = next(iter(indexes), "")
    for name, index in indexes.items():
        if index.equals(expected := indexes[first_name]):
            continue
        can_align = first_name == "values" and len(index) == len(expected)
        can_align = can_align and index.is_unique and expected.is_unique
        if not can_align or (order := index.get_indexer(expected)).min() < 0:
            raise ValueError(
                f"{name} and {first_name} of {argument_name} have different indexes. Give all "
                "arrays the same distinct row labels, or use .to_numpy() to pair rows by position."
            )
        tables[name] = tables[name][order]
    return tables
