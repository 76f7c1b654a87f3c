"""Converting the `data` argument, in any of its forms, to a `Batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import jax
import numpy as np
from scipy.sparse import issparse

from jaxem.core import hooks
from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.core.data import Data, get_arrays
from jaxem.core.frames import to_frame
from jaxem.core.model import Model
from jaxem.core.rows import number_groups, rank_labels
from jaxem.core.spec import resolve_model
from jaxem.core.types import ArrayInput
from jaxem.core.validation import get_model_arrays, reshape_row_arrays, reshape_to_table
from jaxem.inputs.array_function import array_function, take_rows
from jaxem.inputs.arrays import SparseRows, import_device_array, parse_data_array, reject_tracers
from jaxem.inputs.batch import Arrays, Batch
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.dataframes import convert_frames
from jaxem.inputs.lazy_arrays import LazyDatasets, is_lazy_array
from jaxem.inputs.transfers import download, find_device

_rank_labels = array_function()(rank_labels)


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a model such as GaussianMixture(2), not {model!r}.")
    reject_tracers(model, "model")


def is_batch(data: ArrayInput) -> bool:
    """Return whether `data` cannot be one dataset, for a function that has no fit to tell it."""
    values = get_arrays(data)["values"]
    if not isinstance(values, list | tuple) or not values:
        return issparse(values) or len(getattr(values, "shape", ())) == 3
    if isinstance(values[0], Data) or to_frame(values[0]) is not None or np.ndim(values[0]) == 2:
        return True
    return np.ndim(values[0]) == 1 and len({np.size(dataset) for dataset in values}) > 1


def parse_data(
    model: Model, data: ArrayInput, batched: bool, metadata: ColumnMetadata | None = None
) -> Batch:
    """Validate the structure of `data`. Its values are validated later, tile by tile.

    The columns of frames are matched by name to `metadata`, or else to those of the first frame.
    """
    require_model(model)
    if not isinstance(data, Batch):
        parse = _parse_single_dataset if not batched or data is None else _parse_batch
        with jax.enable_x64(True):  # otherwise reshaping a float64 array on a device rounds it
            data = replace(parse(model, data, metadata or ColumnMetadata()), batched=batched)
    # The model's check raises ValueError for a number of columns that it does not support.
    list(hooks.check_values(model, data.make_template(row_count=0)))
    return data


def get_common_length(lengths: Mapping[str, int], argument_name: str) -> int:
    """Return the number of datasets, from the `lengths` of leading axes that may be shared."""
    dataset_count = max(lengths.values())
    if set(lengths.values()) - {1, dataset_count}:
        raise ValueError(
            f"The arrays of {argument_name} are for different numbers of datasets: {lengths}. "
            "Give each one entry for every dataset, or one entry to share."
        )
    return dataset_count


def _parse_single_dataset(model: Model, data: ArrayInput, metadata: ColumnMetadata) -> Batch:
    data, metadata = convert_frames(data, metadata)
    arrays = _parse_dataset_arrays(model, data, "data")
    return _make_stacked_batch(take_rows(arrays, None), metadata)


def _parse_batch(model: Model, data: ArrayInput, metadata: ColumnMetadata) -> Batch:
    inputs, vector_is_row = get_arrays(data), resolve_model(model).vector_is_row
    if not isinstance(inputs["values"], list | tuple):
        data, own_metadata = convert_frames(data, ColumnMetadata())
        if own_metadata.backend and not vector_is_row and np.ndim(data.values) == 2:
            raise ValueError(
                "data is one frame. Split it with fit_groups, or pass a list of frames."
            )
        return _make_stacked_batch(_parse_stacked_arrays(model, data), metadata)
    if not len(inputs["values"]):
        raise ValueError("data is an empty list. Pass at least one dataset.")
    if not vector_is_row and not isinstance(data, Data) and _differ_only_in_length(data):
        _parse_dataset_arrays(model, data[0], "dataset 0")  # whose checks then cover all of them
        lengths = np.array([len(dataset) for dataset in data])
        values = reshape_to_table(model, np.concatenate(data))
        resolution = np.full(len(data), _get_resolution(values))
        offsets = lengths.cumsum() - lengths
        return Batch({"values": values}, lengths, resolution, True, offsets, metadata)
    datasets, is_strict = [], not metadata.columns
    for i, dataset in enumerate(_split_lists(inputs) if isinstance(data, Data) else data):
        dataset, metadata = convert_frames(dataset, metadata, f"dataset {i}", is_strict)
        # Joining many arrays of different lengths on a device would compile a program for each.
        datasets.append(download(_parse_dataset_arrays(model, dataset, f"dataset {i}")))
    return _make_ragged_batch(datasets, metadata)


def _differ_only_in_length(datasets: Sequence[np.ndarray]) -> bool:
    """Return whether all `datasets` are NumPy arrays with one floating dtype and equal columns."""
    if not all(type(x) is np.ndarray and x.size for x in datasets):
        return False
    signatures = {(x.dtype, x.ndim, x.shape[1:]) for x in datasets}
    return len(signatures) == 1 and datasets[0].dtype.kind == "f"


def _parse_dataset_arrays(model: Model, data: ArrayInput, argument_name: str) -> Arrays:
    arrays = _parse_arrays(model, data, argument_name)
    if arrays["values"].ndim not in (1, 2):
        raise ValueError(
            f"{argument_name} has shape {arrays['values'].shape}. One dataset is (rows, columns) "
            "or (rows,). Several go to fit_batch, as (datasets, rows, columns) or as a list."
        )
    return _validate_shapes(model, arrays, argument_name, batched=False)


def _parse_stacked_arrays(model: Model, data: ArrayInput) -> Arrays:
    data = data if isinstance(data, Data) else Data(data)
    if issparse(data.values) and data.values.ndim == 2:
        arrays = _parse_arrays(model, replace(data, values=0), "data")
        arrays["values"] = cast(np.ndarray, SparseRows(data.values, "data"))
        return _validate_shapes(model, arrays, "data", batched=True)
    lazy_arrays = {
        name: x
        for name, x in data.arrays().items()
        if is_lazy_array(x) and not ARRAY_SPECS[name].holds_labels
    }
    zeros = {
        name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in lazy_arrays.items()
    }
    arrays = _parse_arrays(model, replace(data, **zeros), "data")
    shape = arrays["values"].shape
    if len(shape) == 2 and not resolve_model(model).vector_is_row:
        raise ValueError(
            f"data of shape {shape} is ambiguous as a batch. Pass x[:, :, None] for {shape[0]} "
            f"datasets of one column, or x[None] for one dataset of {shape[1]} columns."
        )
    if len(shape) not in (2, 3):
        raise ValueError(
            f"data has shape {shape}. A batch is (datasets, rows, columns) or a list of "
            "datasets. Pass x[None, :, None] to share one dataset of one column."
        )
    arrays = _validate_shapes(model, arrays, "data", batched=True)
    for name, source in lazy_arrays.items():
        arrays[name] = cast(np.ndarray, LazyDatasets(source, arrays[name].shape, name))
    return arrays


def _parse_arrays(model: Model, data: ArrayInput, argument_name: str) -> Arrays:
    arrays = {}
    for name, value in get_model_arrays(model, data, argument_name).items():
        label = argument_name if name == "values" else f"{name} of {argument_name}"
        if not ARRAY_SPECS[name].holds_labels:
            arrays[name] = parse_data_array(value, label)
        elif isinstance(value := import_device_array(value), jax.Array) and find_device(value):
            arrays[name] = cast(np.ndarray, _rank_labels(value))
        else:
            arrays[name] = number_groups(value)
    return arrays


def _validate_shapes(model: Model, arrays: Arrays, argument_name: str, batched: bool) -> Arrays:
    values = arrays["values"] = reshape_to_table(model, arrays["values"], batched)
    if not values.size:
        axis_name = ("datasets", "rows", "columns")[-values.ndim :][values.shape.index(0)]
        raise ValueError(f"{argument_name} has no {axis_name}. Pass at least one.")
    return reshape_row_arrays(arrays, argument_name, batched)


def _split_lists(inputs: Mapping[str, Sequence[object]]) -> list[Data]:
    """Convert the arrays of ``Data([x1, x2], weights=[w1, w2])`` to a list of datasets."""
    dataset_count = get_common_length({name: len(x) for name, x in inputs.items()}, "data")
    return [
        Data.from_arrays({name: items[i % len(items)] for name, items in inputs.items()})
        for i in range(dataset_count)
    ]


def _get_resolution(values: np.ndarray) -> float:
    is_low_precision = values.dtype.kind not in "biu" and values.dtype.itemsize < 8
    return float(np.finfo(np.float32 if is_low_precision else np.float64).eps)


def _make_stacked_batch(arrays: Arrays, metadata: ColumnMetadata) -> Batch:
    dataset_count = get_common_length({name: len(x) for name, x in arrays.items()}, "data")
    lengths = np.full(dataset_count, arrays["values"].shape[1])
    resolution = np.full(dataset_count, _get_resolution(arrays["values"]))
    return Batch(arrays, lengths, resolution, True, None, metadata)


def _make_ragged_batch(datasets: list[Arrays], metadata: ColumnMetadata) -> Batch:
    lengths = np.array([len(dataset["values"]) for dataset in datasets])
    arrays = {}
    for name in {name: None for dataset in datasets for name in dataset}:
        if name != "weights" and (missing := [i for i, x in enumerate(datasets) if name not in x]):
            raise ValueError(f"dataset {missing[0]} has no {name}, but others do. Give it to all.")
        parts = [x[name] if name in x else np.ones(len(x["values"])) for x in datasets]
        for i, part in enumerate(parts):
            if part.shape[1:] != parts[0].shape[1:]:
                raise ValueError(
                    f"{name} of dataset {i} has {part.shape[1]} columns, but dataset 0 has "
                    f"{parts[0].shape[1]}. Give every dataset the same columns."
                )
        arrays[name] = np.concatenate(parts)
    resolution = np.array([_get_resolution(dataset["values"]) for dataset in datasets])
    return Batch(arrays, lengths, resolution, True, np.cumsum(lengths) - lengths, metadata)
