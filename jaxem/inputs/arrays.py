"""Converting the arrays that users pass to NumPy, or to JAX if they are on a device."""

import math
from decimal import Decimal
from numbers import Real
from typing import cast

import jax
import jax.dlpack
import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from jaxem.core.types import ArrayInput
from jaxem.inputs.transfers import download, find_device

_DLPACK_GPU_TYPES = (2, 10)  # CUDA and ROCm
_NUMBER_TYPES = Real | Decimal | np.bool_ | None
_DTYPE_DESCRIPTIONS = {
    "c": "complex numbers",
    "U": "text",
    "S": "text",
    "M": "dates",
    "m": "durations",
}


def reject_tracers(tree: object, name: str) -> None:
    # Under an outer jit, float64 input would be rounded to float32 silently.
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise TypeError(
            f"{name} is being traced by jit, vmap or grad, but this function returns NumPy "
            "arrays. Use the functions of jaxem.core there."
        )


class SparseRows:
    """A sparse matrix as (datasets, rows, 1). Only the datasets that are indexed become dense."""

    ndim = 3

    def __init__(self, matrix: sparse.sparray | sparse.spmatrix, name: str) -> None:
        self.matrix = sparse.csr_array(matrix)
        if not self.matrix.has_canonical_format:  # SciPy would sort the caller's buffers in place
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()
        self.dtype = parse_array(self.matrix.data, name).dtype
        self.shape = (*matrix.shape, 1)
        self.size = math.prod(matrix.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, dataset_indices: slice | np.ndarray) -> np.ndarray:
        return self.matrix[dataset_indices].toarray()[..., None]

    def min(self, axes: tuple[int, int]) -> np.ndarray:
        return self.matrix.min(1).toarray().ravel()


def import_device_array(value: ArrayInput) -> ArrayInput:
    """Return a GPU array of another library as a JAX array, and any other `value` unchanged."""
    if isinstance(value, np.ndarray | jax.Array) or not hasattr(value, "__dlpack_device__"):
        return value
    if value.__dlpack_device__()[0] not in _DLPACK_GPU_TYPES:
        return value
    with jax.enable_x64(True):
        try:
            return jax.dlpack.from_dlpack(value)
        except jax.errors.JaxRuntimeError:  # JAX imports no view with gaps, and a product has none
            return jax.dlpack.from_dlpack(value * 1)


def parse_data_array(value: ArrayInput, name: str) -> np.ndarray:
    """Apply `parse_array`, except that an array on a device stays there."""
    value = import_device_array(value)
    if isinstance(value, jax.Array) and find_device(value):
        parse_array(np.empty(0, value.dtype), name)
        return cast(np.ndarray, value)
    return parse_array(value, name)


def parse_array(value: ArrayInput, name: str) -> np.ndarray:
    """Return real numbers, with NaN for masked cells and None. A plain array is not copied."""
    if sparse.issparse(value):
        raise TypeError(
            f"{name} is sparse, which only the values of a batch can be: each row is then a "
            "dataset of one column. For one table, use .toarray()."
        )
    if isinstance(value := import_device_array(value), jax.Array):
        reject_tracers(value, name)
        value = download(value)
    if isinstance(value, list | tuple) and any(np.ma.isMaskedArray(item) for item in value):
        value = [parse_array(item, name) for item in value]
    try:
        array = np.asanyarray(value)
        array = array if np.ma.isMaskedArray(array) else np.asarray(array)
    except jax.errors.TracerArrayConversionError:
        reject_tracers(value, name)
        raise
    except ValueError:
        raise ValueError(
            f"{name} has rows of different lengths. Give every row the same columns, or pass a "
            "list of datasets to fit_batch."
        ) from None
    if array.dtype == object and all(isinstance(x, _NUMBER_TYPES) for x in array.flat):
        array = array.astype(float)
    if array.dtype == jax.numpy.bfloat16:
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        content = _DTYPE_DESCRIPTIONS.get(array.dtype.kind, "text or other objects")
        raise TypeError(f"{name} holds {content}. Convert it to an array of real numbers.")
    if np.ma.isMaskedArray(array):
        return np.ma.filled(array.astype(float if array.dtype.kind != "f" else array.dtype), np.nan)
    return array


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """Return an uninitialized array on a 64-byte boundary, which JAX on a CPU does not copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    offset = -buffer.__array_interface__["data"][0] % 64
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)
