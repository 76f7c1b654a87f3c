"""Datasets as the user passed them, and padded tiles read from them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from jaxem.core.data import Data, StaticFields
from jaxem.inputs import device_batch
from jaxem.inputs.arrays import allocate_aligned
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.transfers import download, find_device
from jaxem.inputs.tree_utils import index_tree, to_slice

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """Any number of datasets. A single dataset is a batch of one that is not `batched`.

    Attributes:
        arrays: by name, each (datasets or 1, rows, ...), or (all rows, ...) with `offsets`. They
            may be JAX arrays on a device, and then so are the tiles.
        lengths: (datasets,) row counts.
        resolution: (datasets,) relative precision of the values as they were given.
        batched: whether results have a leading axis of datasets.
        offsets: (datasets,) first row indices, if the datasets are stored end to end.
        metadata: the names that came with data frames.
        keys: the datasets' keys, if they are the groups of one frame.
    """

    arrays: Arrays
    lengths: np.ndarray
    resolution: np.ndarray
    batched: bool
    offsets: np.ndarray | None = None
    metadata: ColumnMetadata = field(default_factory=ColumnMetadata)
    keys: dict[str, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def column_count(self) -> int:
        return self.arrays["values"].shape[-1]

    def broadcast(self, dataset_count: int, argument_name: str) -> "Batch":
        """Return the batch with the `dataset_count` that the argument `argument_name` has."""
        if dataset_count == len(self):
            return self
        if len(self) != 1:
            raise ValueError(
                f"{argument_name} is for {dataset_count} datasets, but data has {len(self)}. "
                "Pass one for each dataset, or one for all."
            )
        return replace(
            self,
            lengths=self.lengths.repeat(dataset_count),
            resolution=self.resolution.repeat(dataset_count),
            offsets=index_tree(self.offsets, np.zeros(dataset_count, int)),
            keys=index_tree(self.keys, np.zeros(dataset_count, int)),
        )

    def map_arrays(self, function: Callable[[Arrays], Arrays]) -> Self:
        """Return the same datasets with ``function(arrays)`` as their arrays."""
        return replace(self, arrays=function(self.arrays))

    def _get_starts(self) -> np.ndarray | None:
        return None if self.offsets is None else np.unique(self.offsets)

    def find_complete(self) -> np.ndarray:
        """Return a (datasets,) mask of the datasets whose values have no NaN."""
        values, starts = self.arrays["values"], self._get_starts()
        if find_device(values):
            return np.broadcast_to(~download(device_batch.find_missing(values, starts)), len(self))
        if starts is None:
            minima = values.min((1, 2))  # a minimum propagates NaN, and allocates no mask
        else:
            minima = np.minimum.reduceat(values.reshape(-1), starts * self.column_count)
        return np.broadcast_to(minima == minima, len(self))

    def count_groups(self) -> np.ndarray:
        """Return the (datasets,) numbers of groups."""
        if (groups := self.arrays.get("groups")) is None:
            return np.ones(len(self), int)
        starts = self._get_starts()
        if find_device(groups):
            maxima = download(device_batch.find_last_groups(groups, starts))
        else:
            maxima = (
                np.fmax.reduce(groups, 1) if starts is None else np.fmax.reduceat(groups, starts)
            )
        return np.broadcast_to(np.nan_to_num(maxima).astype(int) + 1, len(self))

    def get_shapes(self, row_count: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the arrays of one dataset with `row_count` rows."""
        skipped = 2 if self.offsets is None else 1
        shapes = {name: (row_count, *array.shape[skipped:]) for name, array in self.arrays.items()}
        return shapes | {"weights": (row_count,)}

    def make_template(self, row_count: int = 16, static_fields: StaticFields | None = None) -> Data:
        """Return a dataset of zeros with this batch's shapes. It allocates no memory."""
        arrays = {name: _get_zeros(shape) for name, shape in self.get_shapes(row_count).items()}
        return Data.from_arrays(arrays, static_fields)

    def get_dataset(self, index: int) -> Data:
        """Return a view of one dataset as it was given. The batch must be on the host."""
        if self.offsets is None:
            return Data.from_arrays({name: x[index % len(x)] for name, x in self.arrays.items()})
        rows = slice(self.offsets[index], self.offsets[index] + self.lengths[index])
        return Data.from_arrays({name: array[rows] for name, array in self.arrays.items()})

    def read_tile(
        self, indices: np.ndarray, row_count: int, static_fields: StaticFields | None = None
    ) -> Data:
        """Copy these datasets in float64, padded to `row_count` with zero-weight rows."""
        if find_device(self.arrays):
            positions = index_tree((self.lengths, self.offsets), indices)
            tile = device_batch.gather_tile(self.arrays, indices, *positions, int(row_count))
            return Data.from_arrays(tile, static_fields)
        lengths = self.lengths[indices, None]
        min_length, max_length = int(lengths.min()), int(lengths.max())
        arrays = {}
        for name, shape in self.get_shapes(row_count).items():
            source = self.arrays.get(name)
            target = arrays[name] = allocate_aligned((len(indices), *shape))
            if source is None:
                target[:] = 1
            elif self.offsets is not None:
                rows = self.offsets[indices, None] + np.minimum(np.arange(row_count), lengths - 1)
                target[:] = source.take(rows, axis=0)
            else:
                target[:, :max_length] = (
                    source[:1] if len(source) == 1 else source[to_slice(indices)]
                )
                target[:, max_length:] = target[:, :1]
        arrays["weights"][:, min_length:][np.arange(min_length, row_count) >= lengths] = 0
        return Data.from_arrays(arrays, static_fields)


@lru_cache(maxsize=64)
def _get_zeros(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(0.0, shape)
