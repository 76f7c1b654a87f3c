"""Arrays that are read only where they are indexed, such as those of Dask, HDF5 and Zarr."""

import math

import jax
import numpy as np
from scipy import sparse

from jaxem.core.frames import to_narwhals
from jaxem.core.types import ArrayInput
from jaxem.inputs.arrays import parse_array

BLOCK_ELEMENTS = 2**22


def is_lazy_array(value: ArrayInput) -> bool:
    if isinstance(value, np.ndarray | jax.Array) or sparse.issparse(value):
        return False
    is_array = isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")
    is_in_memory = hasattr(value, "__dlpack_device__")
    return is_array and not is_in_memory and len(value.shape) > 0 and to_narwhals(value) is None


def count_block_items(shape: tuple[int, ...]) -> int:
    """Return how many entries of the first axis to read at once."""
    return max(BLOCK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)


class LazyDatasets:
    """A lazy array of datasets, viewed with `shape`. Only those that are indexed are read."""

    def __init__(self, source: ArrayInput, shape: tuple[int, ...], name: str) -> None:
        self._source, self._name, self._block_length = source, name, count_block_items(shape)
        self.shape, self.dtype = shape, source.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: int | slice | np.ndarray) -> np.ndarray:
        indices = (
            np.arange(*selection.indices(len(self))) if type(selection) is slice else selection
        )
        distinct, inverse = np.unique(np.asarray(indices), return_inverse=True)
        # Every library can read a slice, but they differ in which arrays of indices they accept.
        parts = np.split(distinct, np.flatnonzero(np.diff(distinct // self._block_length)) + 1)
        datasets = [self._read_slice(x[0], x[-1] + 1)[x - x[0]] for x in parts]
        return np.concatenate(datasets)[inverse.reshape(np.shape(indices))]

    def min(self, axes: tuple[int, int]) -> np.ndarray:
        starts = range(0, len(self), self._block_length)
        return np.concatenate([self[i : i + self._block_length].min(axes) for i in starts])

    def _read_slice(self, start: int, stop: int) -> np.ndarray:
        block = parse_array(self._source[int(start) : int(stop)], self._name)
        return block.reshape(stop - start, *self.shape[1:])
