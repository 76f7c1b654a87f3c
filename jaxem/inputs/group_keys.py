"""The keys of `fit_groups`, compared by value whichever library they came from."""

import datetime
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from jaxem.core.rows import is_missing_label

#: For each key column by its name, the (datasets,) keys.
GroupKeys = Mapping[str, np.ndarray]


def find_keys(available: GroupKeys, requested: GroupKeys) -> np.ndarray:
    """Return the index in `available` of each of the `requested` keys, or -1."""
    index_by_key = {key: i for i, key in enumerate(_iterate_key_tuples(available))}
    return np.array([index_by_key.get(key, -1) for key in _iterate_key_tuples(requested)], int)


def make_key_columns(keys: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Return the keys of one dataset as those of a batch of one."""
    return {
        name: np.array([key]) if isinstance(key, np.generic) else np.fromiter([key], object)
        for name, key in keys.items()
    }


def _iterate_key_tuples(keys: GroupKeys) -> Iterator[tuple[Hashable, ...]]:
    columns = (keys[name] for name in sorted(keys))
    items = (x if x.dtype.kind in "mM" else x.tolist() for x in columns)
    return zip(*(map(_normalize_key, x) for x in items), strict=True)


def _normalize_key(key: object) -> Hashable:
    if isinstance(key, str | int | None):
        return key
    if isinstance(key, list | tuple):
        return tuple(map(_normalize_key, key))
    if isinstance(key, dict):
        return _normalize_key(list(key.items()))
    if is_missing_label(key):
        return None
    key = getattr(key, "asm8", key)  # a time of pandas, with its nanoseconds
    if isinstance(key, np.datetime64 | np.timedelta64):
        microseconds = key.astype(f"{key.dtype.kind}8[us]")
        return microseconds.item() if microseconds == key else key
    if isinstance(key, datetime.datetime) and key.tzinfo:
        return key.astimezone(datetime.UTC).replace(tzinfo=None)
    return key
