"""The rules for valid data. `jaxem.core` reduces them to a status, and the engine to messages."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from jax import Array

from jaxem.core import hooks
from jaxem.core.array_specs import ARRAY_SPECS, RowShape
from jaxem.core.data import Data, get_arrays, is_valid_weight
from jaxem.core.model import Model
from jaxem.core.spec import resolve_model
from jaxem.core.types import ArrayInput, ValidationRule

ArrayT = TypeVar("ArrayT", np.ndarray, Array)

# Structure


def get_model_arrays(model: Model, data: ArrayInput, argument_name: str) -> dict[str, ArrayInput]:
    """Return the arrays of `data` by name, after checking that `model` reads exactly those."""
    if data is None and model.unit == "dataset":
        return {"values": np.zeros((1, 1))}
    arrays = get_arrays(data)
    if model.unit == "sequence" and _is_list_of_arrays(arrays["values"]):
        raise ValueError(
            f"{argument_name} is a list of arrays, which is ambiguous. Pass "
            "Data.from_sequences(arrays) to fit one model to all of them, or pass the list to "
            "fit_batch to fit one model to each."
        )
    for name in model.requires:
        if name not in arrays:
            raise ValueError(
                f"{model!r} needs {name} for {argument_name}. Pass Data(values, {name}=...)."
            )
    optional = {"row": ["weights"], "dataset": []}.get(model.unit, ["weights", "groups"])
    for name in arrays.keys() - {"values", *optional, *model.requires, *model.accepts}:
        model_name = repr(model) if model.requires or model.accepts else type(model).__name__
        raise ValueError(f"{argument_name} has {name}, which {model_name} does not use. Omit it.")
    return arrays


def _is_list_of_arrays(values: object) -> bool:
    if not isinstance(values, list | tuple) or not values or not np.ndim(values[0]):
        return False
    return hasattr(values[0], "shape") or np.ndim(values[0]) > 1 or len(set(map(len, values))) > 1


def reshape_to_table(model: Model, values: ArrayT, batched: bool = False) -> ArrayT:
    """Give a vector of `values` the axes (rows, columns), as `model` interprets it."""
    if values.ndim == 1 + batched:
        values = values[..., None]
    is_row = np.shape(values)[-1] == 1 and resolve_model(model).vector_is_row
    return values.mT if is_row else values


def reshape_row_arrays(
    arrays: dict[str, ArrayT], argument_name: str, batched: bool
) -> dict[str, ArrayT]:
    """Check each array's shape against `values`, and add a missing axis of columns."""
    row_count, column_count = np.shape(arrays["values"])[-2:]
    result = {}
    for name, original in arrays.items():
        spec = ARRAY_SPECS[name]
        has_columns = spec.row_shape is not RowShape.SCALAR
        array = original[..., None] if has_columns and original.ndim == 1 + batched else original
        row_shapes = spec.get_row_shapes(column_count, np.shape(array)[-1] if array.ndim else 0)
        shape = np.shape(array)[batched:]
        if shape[:1] != (row_count,) or shape[1:] not in row_shapes:
            expected = f"({row_count},)"
            if batched:
                expected = f"(datasets, {row_count}), or (1, {row_count}) to share it"
            raise ValueError(
                f"{name} of {argument_name} has shape {np.shape(original)}, but there are "
                f"{row_count} rows. Pass one entry for each row: {expected}"
                f"{', with or without an axis of columns' * has_columns}."
            )
        result[name] = array
    return result


# Values. The arrays belong to NumPy or JAX, and may have a leading axis of datasets.


def iterate_value_rules(model: Model, data: Data) -> Iterator[ValidationRule]:
    """Yield the rules that apply to rows of positive weight, the general ones first."""
    is_infinite = hooks.find_invalid_infinities(model, data.values)
    yield is_infinite, "values must not be infinite. Remove the row"
    for name, array in data.arrays().items():
        if ARRAY_SPECS[name].is_design:
            yield ~(abs(array) < np.inf).all(-1), f"{name} must be finite. Remove the row"
    if data.groups is not None:
        yield data.groups != data.groups, "the group is missing. Assign one, or remove the row"
    if data.censored is not None:
        is_invalid = (data.censored != 0) & (abs(data.censored) != 1)
        yield is_invalid, "censored must be -1 (the true value is lower), 0 or 1 (it is higher)"
    yield from hooks.check_arrays(model, data)
    yield from hooks.check_values(model, data)


def check_weights(data: Data) -> ValidationRule:
    """Return the one rule that applies to every row, whatever its weight."""
    message = "weights must be finite and not negative. Use 0 to omit a row"
    return ~is_valid_weight(data.weights), message


def check_group_weights(model: Model, weights: ArrayT, groups: ArrayT) -> ValidationRule:
    """Return the rule for rows 1 and up, which are sorted by group with zero weights last."""
    continues_group = (groups[..., 1:] == groups[..., :-1]) & (weights[..., 1:] > 0)
    message = (
        f"the rows of a {model.unit} must have one weight, which is the frequency of the "
        f"{model.unit}. Give them equal weights, or 0 to omit a row"
    )
    return continues_group & (weights[..., 1:] != weights[..., :-1]), message
