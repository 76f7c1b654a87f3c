"""Dividing a plan into tasks for the executor, and fitting the datasets of one task."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxem.core.accelerators import Accelerator
from jaxem.core.maximization import needs_solver
from jaxem.core.params import Layout
from jaxem.core.shape_cache import cache_by_shape
from jaxem.fitting.checkpoint import Checkpoint
from jaxem.fitting.data_sources import DataSource, InMemorySource
from jaxem.fitting.device_source import DeviceSource
from jaxem.fitting.multistart import MultistartOptimizer
from jaxem.fitting.outcome import Outcome
from jaxem.fitting.plan import FitPlan
from jaxem.fitting.summing_sources import MulticoreSource
from jaxem.inputs.memory import VECTORS_PER_RUN
from jaxem.inputs.tree_utils import concatenate_trees, index_tree
from jaxem.runtime.bucketing import Bucket, make_buckets
from jaxem.runtime.compilation import use_float64_on
from jaxem.runtime.device_profile import get_device_profile, resolve_devices, select_local_devices
from jaxem.runtime.executor import Task, map_datasets
from jaxem.runtime.placement import place_batch
from jaxem.runtime.progress import ProgressCallback
from jaxem.runtime.tiles import choose_tile_size, get_max_tile_size, split_indices

_MIN_CHECKPOINT_TASKS = 32  # for each bucket, as far as its tiles allow
_TASKS_PER_DEVICE = 2  # one loads or compiles while the other runs


def execute_plan(plan: FitPlan, report_progress: ProgressCallback) -> Outcome:
    """Fit every dataset of the plan's batch, on the devices that its options name."""
    devices = select_local_devices(resolve_devices(plan.options.devices))
    directory = plan.options.checkpoint
    checkpoint = None if directory is None else Checkpoint(directory, plan)

    def fit_task(task: Task) -> Outcome:
        return MultistartOptimizer(plan, _make_source(plan, task), report_progress).run()

    def resume_task(task: Task) -> Outcome:
        assert checkpoint is not None
        indices = task.bucket.indices
        parts = list(checkpoint.load(indices))
        report_progress(
            sum(len(stored_indices) for stored_indices, _ in parts) * plan.restart_count
        )
        if len(unfinished := indices[~checkpoint.is_finished(indices)]):
            parts.append((unfinished, fit_task(task.select(unfinished))))
            checkpoint.store(*parts[-1])
        part_indices, outcome = concatenate_trees(parts)
        return index_tree(outcome, np.argsort(part_indices))  # the indices of a task ascend

    with use_float64_on(devices[0]):
        if len(devices) == 1 or get_device_profile().shares_host_memory:
            plan = plan._replace(batch=place_batch(plan.batch))
        tasks = list(make_tasks(plan, len(devices), _MIN_CHECKPOINT_TASKS if checkpoint else 1))
    function = resume_task if checkpoint else fit_task
    return map_datasets(function, plan.batch, tasks, devices, _TASKS_PER_DEVICE)


def _make_source(plan: FitPlan, task: Task) -> DataSource:
    if MulticoreSource.is_suitable(plan, task.bucket):
        return MulticoreSource(plan, task.bucket)
    # No round has been timed yet, so the first is sized by its number of elements.
    tile_elements = task.run_tile_size * _count_run_elements(plan, task.bucket)
    initial_iterations = 32 * get_device_profile().call_elements // tile_elements
    source_type = InMemorySource if get_device_profile().shares_host_memory else DeviceSource
    return source_type(plan, task, min(max(initial_iterations, 1), 32))


def make_tasks(plan: FitPlan, device_count: int, min_task_count: int) -> Iterator[Task]:
    """Yield tasks whose standardized data and run states fit in the device's resident memory."""
    resident_bytes = get_device_profile().kernel_config.resident_bytes
    # The host commits memory only for the runs that start.
    is_host = get_device_profile().shares_host_memory
    run_count = plan.restart_count if is_host else plan.slot_count
    state_elements = _count_state_elements(plan) * run_count
    for bucket in make_buckets(plan.stages[0].model, plan.layout, plan.batch):
        dataset_count, run_elements = len(bucket.indices), _count_run_elements(plan, bucket)
        template = plan.batch.make_template(bucket.row_count)
        dataset_bytes = 8 * (sum(x.size for x in template.arrays().values()) + state_elements)
        capacity = max(resident_bytes // dataset_bytes, 1)
        datasets_per_device = -(-dataset_count // device_count)
        resident_count = min(datasets_per_device, capacity)
        # Tile sizes do not depend on a checkpoint, so a checkpoint does not change the rounding.
        task = Task(
            bucket,
            workload_elements=bucket.total_elements,
            tile_size=choose_tile_size(resident_count, run_elements),
            run_tile_size=choose_tile_size(resident_count * plan.restart_count, run_elements),
        )
        granularity = get_max_tile_size(resident_count, run_elements)
        granule_count = min(
            capacity // granularity, -(-dataset_count // (min_task_count * granularity))
        )
        task_size = min(max(granule_count, 1) * granularity, datasets_per_device)
        yield from map(task.select, split_indices(bucket.indices, task_size))


def _count_run_elements(plan: FitPlan, bucket: Bucket) -> int:
    """Return the size of the largest thing that one run holds: its rows, state or Hessian."""
    hessian_elements = plan.layout.size**2 * needs_solver(plan.model, plan.layout)
    return max(bucket.dataset_elements, _count_state_elements(plan), hessian_elements)


def _count_state_elements(plan: FitPlan) -> int:
    accelerator = plan.stages[0].settings.accelerator
    accelerator_elements = (
        _count_accelerator_elements(accelerator, plan.layout) if accelerator else 0
    )
    return VECTORS_PER_RUN * plan.layout.size + accelerator_elements


@cache_by_shape
def _count_accelerator_elements(accelerator: Accelerator, layout: Layout) -> int:
    state = jax.eval_shape(lambda accelerator: accelerator.init(layout.size), accelerator)
    return sum(leaf.size for leaf in jax.tree.leaves(state))
