"""Tiles. A tile holds the datasets of one compiled call, as a pytree with a leading axis."""

import math
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.batching import any_in_batch, map_in_batches
from jaxem.core.blocks import get_row_width
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.runtime.device_profile import count_workers, get_device_profile

T = TypeVar("T")
IndicesT = TypeVar("IndicesT", bound="Sliceable")

_MAX_COARSE_ITEMS = 256  # up to here a tile size is a power of 4, so that programs are reused


class Sliceable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> Self: ...


def round_up_to_power(value: int, base: int) -> int:
    power = 1
    while power < value:
        power *= base
    return power


def _count_fitting_items(item_elements: int, capacity: int) -> int:
    """Return the largest power of 2 of items that fit in `capacity`, and at least 1."""
    return 1 << int(math.log2(max(capacity // item_elements, 1)))


def get_max_tile_size(item_count: int, item_elements: int) -> int:
    capacity = get_device_profile().call_elements
    if item_count > _MAX_COARSE_ITEMS and not get_device_profile().shares_host_memory:
        # On a device, padding costs as much as work. So use equal tiles, rounded up by 1/16.
        max_size = max(capacity // item_elements * 16 // 17, 1)
        size = math.ceil(item_count / math.ceil(item_count / max_size))
        granularity = _count_fitting_items(16, size)
        return math.ceil(size / granularity) * granularity
    return min(_count_fitting_items(item_elements, capacity), round_up_to_power(item_count, 4))


def choose_tile_size(item_count: int, item_elements: int, pass_count: int = 1) -> int:
    """Return how many of `item_count` items to compile a call for.

    The call makes `pass_count` passes over each item. Small tiles cost more calls, and large ones
    cost padding and idle workers.
    """
    if (max_size := get_max_tile_size(item_count, item_elements)) == 1:
        return 1
    if not get_device_profile().shares_host_memory:
        return max_size
    worker_count, call_cost = count_workers(), get_device_profile().call_elements // 16

    def estimate_cost(size: int) -> int:
        call_count = math.ceil(item_count / size / worker_count)
        return call_count * (size * item_elements * pass_count + call_cost)

    best = min((4**i for i in range(max_size.bit_length() // 2)), key=estimate_cost)
    # More batch sizes can reuse the program of the largest tile, which is worth a few calls.
    return best if estimate_cost(best) + 4 * call_cost < estimate_cost(max_size) else max_size


def vmap_tile(
    function: Callable[..., T],
    model: Model,
    layout: Layout,
    tile: Data,
    *arguments: object,
    is_active: Array | None = None,
    copy_count: int = 1,
) -> T:
    """Return ``vmap(function)(tile, *arguments)``, computed in groups that stay in cache.

    A group in which no dataset `is_active` is skipped, and gives zeros. `function` holds
    `copy_count` copies of the E step's arrays at once.
    """
    tile_size, row_count = tile.weights.shape
    first = index_tree(tile, 0)
    if tile_size == 1:  # vmap would copy the data
        return index_tree(function(first, *index_tree(arguments, 0)), None)
    row_width = get_row_width(model, layout, first)
    row_width = -(-row_width * tile.weights.dtype.itemsize // 8)  # twice as much fits in float32
    capacity = tile.kernel_config.group_elements
    if model.unit == "sequence":  # sharing a scan's fixed cost is worth some cache misses
        capacity += capacity // 3
    dataset_elements = row_count * row_width * max(copy_count, 1)
    group_size = math.gcd(_count_fitting_items(dataset_elements, capacity), tile_size)
    if tile_size * dataset_elements <= capacity:
        return jax.vmap(function)(tile, *arguments)
    if is_active is None:
        return map_in_batches(lambda x: function(*x), (tile, *arguments), group_size)

    traced_once = jax.jit(function)

    def call_if_active(item: tuple[Array, tuple[object, ...]]) -> T:
        flag, operands = item
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced_once, *operands))
        return jax.lax.cond(any_in_batch(flag), lambda: traced_once(*operands), lambda: zeros)

    return map_in_batches(call_if_active, (is_active, (tile, *arguments)), group_size)


def split_indices(indices: IndicesT, max_size: int) -> list[IndicesT]:
    return [indices[start : start + max_size] for start in range(0, len(indices), max_size)]


def pad_indices(indices: np.ndarray, tile_size: int) -> np.ndarray:
    """Repeat the last of `indices` to fill a tile."""
    return indices[np.minimum(np.arange(tile_size), len(indices) - 1)]


def fetch_results(tree: T, count: int) -> T:
    """Return the first `count` results of a tile as NumPy arrays."""
    return index_tree(download(tree), np.s_[:count])
