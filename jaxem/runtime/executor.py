"""The executor, through which every fit and every analysis maps over the datasets of a batch."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from queue import SimpleQueue
from threading import Event
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Device

from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.inputs.batch import Batch
from jaxem.inputs.tree_utils import assign_tree, concatenate_trees, to_slice
from jaxem.runtime.bucketing import Bucket, make_buckets
from jaxem.runtime.compilation import select_compilation_mode, use_float64_on
from jaxem.runtime.device_profile import count_workers, get_current_device
from jaxem.runtime.tiles import choose_tile_size, fetch_results, pad_indices, split_indices

R = TypeVar("R")

_cancellation: ContextVar[Event | None] = ContextVar("cancellation", default=None)


class Task(NamedTuple):
    """Datasets of one bucket that one device processes together.

    Attributes:
        bucket: those datasets.
        workload_elements: the size of the work on the whole bucket, which selects the
            compilation mode.
        tile_size: the number of datasets in one compiled call.
        run_tile_size: for a fit, the number of runs in one compiled call of the loop.
    """

    bucket: Bucket
    workload_elements: int
    tile_size: int
    run_tile_size: int = 1

    def select(self, indices: np.ndarray) -> "Task":
        return self._replace(bucket=self.bucket._replace(indices=indices))


def map_datasets(
    function: Callable[[Task], R],
    batch: Batch,
    tasks: Sequence[Task],
    devices: Sequence[Device],
    tasks_per_device: int,
) -> R:
    """Run each of `tasks` on the next free device, and assemble the results in the batch's order.

    `function` returns a pytree of NumPy arrays with one row for each dataset of its task. A task
    that exhausts its device's memory is retried as two tasks with smaller tiles.
    """
    result = None
    with closing(_run_tasks(function, tasks, list(devices) * tasks_per_device)) as task_results:
        # Copying each task's rows as they arrive keeps one copy of the results in memory.
        for task, rows in zip(tasks, task_results, strict=True):
            if result is None:
                result = jax.tree.map(lambda x: np.empty((len(batch), *x.shape[1:]), x.dtype), rows)
            assign_tree(result, to_slice(task.bucket.indices), rows)
    assert result is not None
    return result


def map_dataset_tiles(
    function: Callable[[Bucket, np.ndarray], R],
    model: Model,
    layout: Layout,
    batch: Batch,
    extra_elements: int = 0,
    pass_count: int = 1,
) -> R:
    """Apply `map_datasets` on the current device, with one task for each tile.

    Args:
        function: takes a bucket and the dataset indices of a full tile, in which the last index
            may repeat. It returns a pytree of arrays with one row for each index.
        model: whose E step determines the size of a tile.
        layout: of the model's parameters.
        batch: the datasets.
        extra_elements: the size of the work on one dataset that does not depend on its rows.
        pass_count: the number of passes that `function` makes over the rows.
    """

    def process_task(task: Task) -> R:
        indices, size = task.bucket.indices, task.tile_size
        results = [  # there are several tiles only after a retry
            fetch_results(function(task.bucket, pad_indices(part, size)), len(part))
            for part in split_indices(indices, size)
        ]
        return results[0] if len(results) == 1 else concatenate_trees(results)

    tasks: list[Task] = []
    for bucket in make_buckets(model, layout, batch):
        elements = max(bucket.dataset_elements, extra_elements)
        tile_size = choose_tile_size(len(bucket.indices), elements, pass_count)
        total = bucket.total_elements
        task = Task(bucket, max(total, extra_elements, total * pass_count // 64), tile_size)
        tasks += map(task.select, split_indices(bucket.indices, tile_size))
    # The extra task reads its tile while the others wait for their calls.
    return map_datasets(process_task, batch, tasks, [get_current_device()], count_workers() + 1)


def raise_if_cancelled() -> None:
    """End the current task if the call that started it was interrupted or has failed."""
    if (event := _cancellation.get()) is not None and event.is_set():
        raise CancelledError


def _run_tasks(
    function: Callable[[Task], R], tasks: Sequence[Task], slots: Sequence[Device]
) -> Generator[R]:
    """Yield the result of each task in order. One task runs at a time for each of `slots`."""
    if len(tasks) == 1:
        with use_float64_on(slots[0]):
            result = _run_with_retry(function, tasks[0])
        yield result
        return
    free_slots, cancellation = SimpleQueue[Device](), Event()
    for device in slots:
        free_slots.put(device)

    def run_task(task: Task) -> R:
        _cancellation.set(cancellation)
        device = free_slots.get()
        try:
            with use_float64_on(device):
                return _run_with_retry(function, task)
        finally:
            free_slots.put(device)

    pool = ThreadPoolExecutor(len(slots), "jaxem-task")
    try:
        yield from pool.map(run_task, tasks)
    finally:
        cancellation.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _run_with_retry(function: Callable[[Task], R], task: Task) -> R:
    indices = task.bucket.indices
    try:
        with select_compilation_mode(task.workload_elements):
            return function(task)
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a cached call raises ValueError
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if len(indices) == task.tile_size == task.run_tile_size == 1:
            raise MemoryError(
                f"Dataset {indices[0]} does not fit in the memory of {get_current_device()}. Use "
                "fit_stream, or split it over several devices with fit(devices=...)."
            ) from error
    task = task._replace(
        tile_size=max(task.tile_size // 4, 1), run_tile_size=max(task.run_tile_size // 4, 1)
    )
    halves = split_indices(indices, -(-len(indices) // 2))
    return concatenate_trees([_run_with_retry(function, task.select(half)) for half in halves])
