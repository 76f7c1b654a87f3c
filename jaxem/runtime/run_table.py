"""Arrays with one row for each run, which stay on the host or on a device between rounds."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Device

from jaxem.core.types import NumpyOrJaxArray
from jaxem.inputs.array_function import array_function, get_namespace
from jaxem.inputs.transfers import download, find_device, upload
from jaxem.inputs.tree_utils import assign_tree

T = TypeVar("T")


@dataclass(frozen=True)
class DeviceIndices:
    """The entries ``indices[positions]`` of an array on a device. The host knows only how many."""

    indices: Array
    positions: range

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, positions=self.positions[part])


Indices: TypeAlias = np.ndarray | DeviceIndices


class TileIndices(NamedTuple):
    """The (tile size,) `indices` of one compiled call, padded after `active_count`."""

    indices: NumpyOrJaxArray
    active_count: np.int32

    @classmethod
    def from_indices(cls, indices: Indices, tile_size: int) -> Self:
        """Repeat the last of `indices` to fill a tile."""
        count = np.int32(len(indices))
        if isinstance(indices, DeviceIndices):
            start = np.int32(indices.positions.start)
            return cls(_read_padded(indices.indices, start, count, tile_size), count)
        return cls(_read_padded(indices, np.int32(0), count, tile_size), count)

    def find_active(self) -> NumpyOrJaxArray:
        """Return the mask of the entries that are not padding."""
        return (
            get_namespace(self.indices).arange(len(self.indices), dtype=np.int32)
            < self.active_count
        )


def find_indices(mask: NumpyOrJaxArray) -> Indices:
    """Return the indices at which `mask` is true. A device sends only their number."""
    if find_device(mask) is None:
        return np.flatnonzero(mask)
    indices, count = _compact_mask(mask)
    return DeviceIndices(indices, range(int(download(count))))


class RunTable(Generic[T]):
    """A pytree of arrays with `row_count` rows like `row`, on `device` or else on the host.

    Attributes:
        columns: the arrays. On a device, `write` invalidates the previous ones.
    """

    def __init__(self, row: T, row_count: int, device: Device | None) -> None:
        self._device = device
        self.columns: T = _repeat_row(row if device is None else upload(row, device), row_count)

    def write(self, tile: TileIndices, rows: T) -> None:
        """Store a tile of `rows`. On the host, threads may write distinct rows concurrently."""
        if self._device is None:
            indices, arrays = tile.indices[: tile.active_count], download(jax.tree.leaves(rows))
            assign_tree(self.columns, np.asarray(indices), [x[: len(indices)] for x in arrays])
        else:
            self.columns = _scatter_rows(self.columns, *upload((tile, rows), self._device))


@array_function("tile_size")
def _read_padded(
    indices: NumpyOrJaxArray, start: np.int32, count: np.int32, tile_size: int
) -> NumpyOrJaxArray:
    xp = get_namespace(indices)
    return indices[start + xp.minimum(xp.arange(tile_size, dtype=np.int32), count - 1)]


@jax.jit
def _compact_mask(mask: Array) -> tuple[Array, Array]:
    ranks, indices = jnp.cumsum(mask, dtype=np.int32), jnp.arange(len(mask))
    targets = jnp.where(mask, ranks - 1, len(mask))
    return indices.at[targets].set(indices, mode="drop"), ranks[-1]


@array_function("row_count")
def _repeat_row(row: T, row_count: int) -> T:
    xp = get_namespace(row)

    def repeat_array(array: np.ndarray) -> np.ndarray:
        if xp is np and not array.any():  # takes memory only where it is written
            return np.zeros((row_count, *array.shape), array.dtype)
        return xp.full((row_count, *array.shape), array, array.dtype)

    return jax.tree.map(repeat_array, row)


@partial(jax.jit, donate_argnums=0)
def _scatter_rows(columns: T, tile: TileIndices, rows: T) -> T:
    def scatter_array(column: Array, values: Array) -> Array:
        targets = jnp.where(tile.find_active(), tile.indices, len(column))
        return column.at[targets].set(values.astype(column.dtype), mode="drop")

    return jax.tree.map(scatter_array, columns, rows)
