"""A pool with one thread for each core, on which compiled calls run concurrently."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from typing import TypeVar

import numpy as np
from jax import Device

from jaxem.inputs.tree_utils import concatenate_trees
from jaxem.runtime.compilation import use_float64_on
from jaxem.runtime.device_profile import count_workers, get_current_device, get_device_profile
from jaxem.runtime.tiles import IndicesT, fetch_results, pad_indices, split_indices

T = TypeVar("T")
R = TypeVar("R")


@cache
def _get_thread_pool(device: Device, worker_count: int) -> ThreadPoolExecutor:
    # The extra thread prepares the next tile while the others wait for their calls.
    return ThreadPoolExecutor(worker_count + 1, "jaxem")


def split_among_workers(indices: IndicesT, max_size: int) -> list[IndicesT]:
    """Split so that all workers finish together, in multiples of 8, which fill `vmap` groups."""
    tile_count = count_workers() * math.ceil(len(indices) / max_size / count_workers())
    return split_indices(indices, min(8 * math.ceil(len(indices) / tile_count / 8), max_size))


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function` of each item in order, reading only a few items ahead of the results."""
    device = get_current_device()

    def process_item(item: T) -> R:
        with use_float64_on(device):
            return function(item)

    # A device runs one call at a time, and its calls may update the same arrays.
    if isinstance(items, Sequence) and (
        len(items) == 1 or not get_device_profile().shares_host_memory
    ):
        yield from map(process_item, items)
        return
    worker_count = count_workers()
    pool, pending = _get_thread_pool(device, worker_count), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, process_item, item))
            if len(pending) >= 2 * worker_count + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_tiles(function: Callable[[np.ndarray], R], indices: np.ndarray, tile_size: int) -> R:
    """Return the results for `indices` of `function`, which takes exactly `tile_size` of them."""

    def process_tile(tile_indices: np.ndarray) -> R:
        return fetch_results(function(pad_indices(tile_indices, tile_size)), len(tile_indices))

    return concatenate_trees(
        list(map_concurrently(process_tile, split_indices(indices, tile_size)))
    )


@contextmanager
def run_in_background(function: Callable[[], object]) -> Iterator[None]:
    """Call `function` on another thread, and wait for it at the end of the block."""
    device = get_current_device()
    pool = _get_thread_pool(device, count_workers())
    future = pool.submit(copy_context().run, use_float64_on(device)(function))
    yield
    future.result()
