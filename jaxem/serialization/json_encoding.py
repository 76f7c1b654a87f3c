"""Models, priors and group keys as the JSON of a saved fit. Decoding runs no code from a file."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import jax
import numpy as np

import jaxem
from jaxem.core.accelerators import Accelerator
from jaxem.core.node import Node

Json: TypeAlias = Any

_TIME_TYPES: dict[str, type[datetime.date | datetime.time]] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}


def _get_loadable_types() -> dict[str, type[Node]]:
    """Return the only classes that a file can name: the public models, accelerators and priors."""
    public = {name: getattr(jaxem, name) for name in jaxem.__all__}
    public |= {f"priors.{name}": getattr(jaxem.priors, name) for name in jaxem.priors.__all__}
    return {name: x for name, x in public.items() if isinstance(x, type) and issubclass(x, Node)}


def encode_built_in(node: Node) -> Json:
    """Return None for an object with custom code. The base `Accelerator` stands for such code."""
    try:
        return None if type(node) is Accelerator else encode_value(node)
    except TypeError:
        return None


def encode_value(value: object) -> Json:
    """Return `value` as JSON in which every object has one key: the type of its content."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"scalar": [value.dtype.name, encode_value(value.item())]}
    if isinstance(value, frozenset):
        return {"set": encode_value(list(value))}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    if isinstance(value, dict):
        return {"dict": {name: encode_value(item) for name, item in value.items()}}
    if isinstance(value, np.ndarray | jax.Array):
        return {"array": [value.dtype.name, encode_value(value.tolist())]}
    if isinstance(value, datetime.datetime) and isinstance(value.tzinfo, ZoneInfo):
        return {"zoned": [encode_value(value.astimezone(datetime.UTC)), value.tzinfo.key]}
    if arguments := _get_pandas_arguments(value):
        return {"pandas": [type(value).__name__, encode_value(arguments)]}
    for name, time_type in _TIME_TYPES.items():
        if isinstance(value, time_type):
            return {name: value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"duration": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, Decimal):
        return {"decimal": str(value)}
    if isinstance(value, UUID):
        return {"uuid": value.hex}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for name, node_type in _get_loadable_types().items():
        if isinstance(value, Node) and type(value) is node_type:
            return {name: {key: encode_value(x) for key, x in value.get_arguments().items()}}
    raise TypeError(
        f"A {type(value).__name__} cannot be saved. Use numbers, strings or datetimes as keys."
    )


def _get_pandas_arguments(value: Json) -> dict[str, object] | None:
    """Return the constructor's arguments of a pandas scalar that no standard type can hold."""
    match type(value).__name__ if type(value).__module__.startswith("pandas") else None:
        case "Timestamp" if value.nanosecond:
            return {"ts_input": value.isoformat()}
        case "Timedelta" if value.nanoseconds:
            return {"value": value.value}
        case "Period":
            return {"ordinal": value.ordinal, "freq": value.freqstr}
        case "Interval":
            return {"left": value.left, "right": value.right, "closed": value.closed}
    return None


def _make_pandas_scalar(type_name: str, arguments: dict[str, object]) -> object:
    import pandas as pd

    if type_name == "Interval" and isinstance(
        arguments["left"], datetime.date | datetime.timedelta
    ):
        is_duration = isinstance(arguments["left"], datetime.timedelta)
        for end in ("left", "right"):
            arguments[end] = (pd.Timedelta if is_duration else pd.Timestamp)(arguments[end])
    types = pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval
    return {x.__name__: x for x in types}[type_name](**arguments)


def _decode_array(dtype: str, items: Json) -> np.ndarray:
    if dtype == "object":
        return np.fromiter(map(decode_label, items), object, len(items))
    return np.array(decode_value(items), dtype)


def decode_label(encoded: Json) -> object:
    """Decode a key or a column name, in which a list stands for a tuple."""
    return tuple(map(decode_label, encoded)) if isinstance(encoded, list) else decode_value(encoded)


def decode_value(encoded: Json) -> Any:
    """Invert `encode_value`."""
    if not isinstance(encoded, dict):
        return [decode_value(item) for item in encoded] if isinstance(encoded, list) else encoded
    ((type_name, content),) = encoded.items()
    decoders: dict[str, Callable[[Json], object]] = {
        **{name: time_type.fromisoformat for name, time_type in _TIME_TYPES.items()},
        "decimal": Decimal,
        "uuid": UUID,
        "set": lambda items: frozenset(map(decode_label, items)),
        "scalar": lambda parts: _decode_array(*parts)[()],
        "zoned": lambda parts: decode_value(parts[0]).astimezone(ZoneInfo(parts[1])),
        "pandas": lambda parts: _make_pandas_scalar(parts[0], decode_value(parts[1])),
        "bytes": bytes.fromhex,
        "duration": lambda parts: datetime.timedelta(*parts),
        "array": lambda parts: _decode_array(*parts),
    }
    if type_name in decoders:
        return decoders[type_name](content)
    arguments = {name: decode_value(item) for name, item in content.items()}
    return arguments if type_name == "dict" else _get_loadable_types()[type_name](**arguments)
