"""Batches that are derived from another one tile at a time, and never stored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from jaxem.core.data import Data, StaticFields
from jaxem.inputs.batch import Arrays, Batch
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree

#: Maps the view's dataset indices and their tile to a new tile. It must leave exactly the missing
#: cells missing.
TileTransform = Callable[[np.ndarray, Data], Data]


@dataclass(frozen=True)
class BatchView(Batch):
    """Dataset i is dataset `base_indices[i]` of `base`, after `transform`."""

    base: Batch = field(kw_only=True)
    base_indices: np.ndarray = field(kw_only=True)
    transform: TileTransform | None = field(kw_only=True)

    @classmethod
    def select(
        cls, base: Batch, indices: np.ndarray, transform: TileTransform | None = None
    ) -> "BatchView":
        return cls(
            arrays=base.arrays,
            lengths=base.lengths[indices],
            resolution=base.resolution[indices],
            batched=True,
            offsets=index_tree(base.offsets, indices),
            metadata=base.metadata,
            keys=index_tree(base.keys, indices),
            base=base,
            base_indices=indices,
            transform=transform,
        )

    @classmethod
    def repeat(cls, base: Batch, count: int, transform: TileTransform | None = None) -> "BatchView":
        """Return a view with `count` consecutive copies of each dataset."""
        return cls.select(base, np.repeat(np.arange(len(base)), count), transform)

    def map_arrays(self, function: Callable[[Arrays], Arrays]) -> Self:
        base = self.base.map_arrays(function)
        return replace(self, arrays=base.arrays, base=base)

    def find_complete(self) -> np.ndarray:
        return self.base.find_complete()[self.base_indices]

    def count_groups(self) -> np.ndarray:
        return self.base.count_groups()[self.base_indices]

    def get_dataset(self, index: int) -> Data:
        return index_tree(download(self.read_tile(np.array([index]), self.lengths[index])), 0)

    def read_tile(
        self, indices: np.ndarray, row_count: int, static_fields: StaticFields | None = None
    ) -> Data:
        tile = self.base.read_tile(self.base_indices[indices], row_count, static_fields)
        return self.transform(indices, tile) if self.transform else tile
