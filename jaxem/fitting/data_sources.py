"""Where the rows of a fit are. The optimizer and the scheduler see only a `DataSource`.

A source numbers its datasets from 0. That number is a dataset's position.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from jaxem.core.data import Data
from jaxem.core.loop import State
from jaxem.core.shape_cache import cache_by_shape
from jaxem.core.types import NumpyOrJaxArray
from jaxem.core.units import Units
from jaxem.fitting import rounds
from jaxem.fitting.plan import FitPlan, Stage
from jaxem.fitting.preprocessing import DatasetTotals, load_tile
from jaxem.fitting.rounds import RoundRequest, RoundResult
from jaxem.inputs.array_function import array_function, take_rows
from jaxem.inputs.arrays import allocate_aligned
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import concatenate_trees
from jaxem.runtime.bucketing import Bucket, make_buckets
from jaxem.runtime.compilation import use_precision
from jaxem.runtime.device_profile import count_workers, get_device_profile
from jaxem.runtime.executor import Task
from jaxem.runtime.run_table import Indices
from jaxem.runtime.tiles import fetch_results, pad_indices, split_indices
from jaxem.runtime.workers import map_concurrently, run_in_background, split_among_workers

T = TypeVar("T")

_TARGET_ROUND_SECONDS = 0.3  # for one call, so that Ctrl-C takes effect promptly
_MAX_ITERATIONS = 2**10
_MAX_ITERATIONS_WITH_HISTORY = 32  # a loop under vmap copies its history in every iteration

#: Takes a tile size and at most that many run indices. It advances those runs by one round, and
#: returns how many of them have finished.
TileProcessor = Callable[[int, Indices], int]

_concatenate_tiles = array_function()(concatenate_trees)
_get_compiled_tile_sizes = cache_by_shape(lambda *_: set[int]())


class TileStore:
    """The standardized data of `count` datasets, as full tiles on the device."""

    def __init__(self, tiles: Sequence[Data], count: int) -> None:
        self.tiles, self.tile_size, self._count = tiles, len(tiles[0].weights), count

    def gather(self, positions: np.ndarray, active_count: int | None = None) -> Data:
        """Return a tile of these datasets. Those after the first `active_count` are undefined."""
        tile_index, offset = divmod(positions[0], self.tile_size)
        stored_positions = np.minimum(positions[0] + np.arange(self.tile_size), self._count - 1)
        if not offset and np.array_equal(positions, stored_positions):
            return self.tiles[tile_index]
        if not get_device_profile().shares_host_memory:
            return take_rows(self.on_device, positions)

        def gather_array(array: np.ndarray) -> np.ndarray:
            result = allocate_aligned((len(positions), *array.shape[1:]), array.dtype)
            array.take(positions[:active_count], axis=0, out=result[:active_count], mode="clip")
            return result

        return jax.tree.map(gather_array, self._concatenated_on_host)

    @cached_property
    def _concatenated_on_host(self) -> Data:
        return concatenate_trees(download(self.tiles))

    @cached_property
    def on_device(self) -> Data:
        """All the tiles as one."""
        return _join_tiles(self.tiles)


def _join_tiles(trees: Sequence[T]) -> T:
    return trees[0] if len(trees) == 1 else _concatenate_tiles(trees)


class PreparedDatasets(NamedTuple):
    """What a source knows of its datasets before the first round.

    Attributes:
        indices: (datasets,) their indices in the plan's batch.
        start_data: the standardized rows from which starts are computed.
        units: their working units. On a device, they are padded to full tiles.
        totals: where `units` are, and as long.
        issues: each dataset's `ValidationIssue`, or None.
    """

    indices: np.ndarray
    start_data: TileStore
    units: Units
    totals: DatasetTotals
    issues: np.ndarray

    @property
    def capacity(self) -> int:
        """The number of positions, including any padding."""
        return len(self.totals.log_jacobian)

    def get_loop_units(self, positions: NumpyOrJaxArray | int) -> Units:
        """Return the units of these datasets with their `objective_offset`."""
        units = self.units.replace(objective_offset=self.totals.log_jacobian)
        return take_rows(units, positions)


class DataSource(Protocol):
    """Standardized datasets, and the means to run rounds of the loop on them."""

    datasets: PreparedDatasets
    #: The upper bound on the iterations of any round.
    max_iterations: int
    #: The number of iterations that the next round should not exceed.
    iteration_budget: int

    def schedule_round(
        self, process_tile: TileProcessor, run_indices: Indices, iteration_count: int
    ) -> Iterator[int]:
        """Split the runs into tiles, and yield the result of `process_tile` for each."""

    def advance(self, request: RoundRequest, state: State) -> RoundResult:
        """Run one round on one tile of runs."""

    def precompile(
        self, process_tile: TileProcessor, run_indices: np.ndarray, stage: Stage
    ) -> AbstractContextManager[None]:
        """Optionally call `process_tile` during the block, to compile the first round early."""


def prepare_datasets(
    plan: FitPlan, bucket: Bucket, tile_size: int
) -> tuple[PreparedDatasets, TileStore]:
    """Validate and standardize the datasets of `bucket`. The second result holds all their rows."""

    is_on_host = get_device_profile().shares_host_memory

    def load_part(
        indices: np.ndarray,
    ) -> tuple[Data, Data, tuple[Units, DatasetTotals], np.ndarray]:
        padded_indices = pad_indices(indices, tile_size)
        tile, start_data, issues = load_tile(plan.model, plan.batch, bucket, padded_indices)
        summary = tile.units, tile.totals
        summary = fetch_results(summary, len(indices)) if is_on_host else summary
        return tile.data, start_data, summary, issues[: len(indices)]

    parts = map_concurrently(load_part, split_indices(bucket.indices, tile_size))
    tiles, start_tiles, summaries, issues = zip(*parts, strict=True)
    store = TileStore(tiles, len(bucket.indices))
    start_data = (
        store if start_tiles[0] is tiles[0] else TileStore(start_tiles, len(bucket.indices))
    )
    units, totals = _join_tiles(summaries)
    return PreparedDatasets(
        bucket.indices, start_data, units, totals, np.concatenate(issues)
    ), store


def prepare_sample(plan: FitPlan) -> PreparedDatasets:
    """Prepare a plan's batch that is a sample of one dataset, for runs that stay on the host.

    `totals` cover only the sample.
    """
    sample, _ = prepare_datasets(plan, next(make_buckets(plan.model, plan.layout, plan.batch)), 1)
    return sample._replace(units=download(sample.units), totals=download(sample.totals))


class InMemorySource:
    """The datasets of one task, on one device. Tiles of runs advance concurrently."""

    def __init__(self, plan: FitPlan, task: Task, initial_iterations: int) -> None:
        self.datasets, self._store = prepare_datasets(plan, task.bucket, task.tile_size)
        self._max_tile_size = task.run_tile_size
        has_history = plan.options.history
        self.max_iterations = _MAX_ITERATIONS_WITH_HISTORY if has_history else _MAX_ITERATIONS
        self.iteration_budget = min(initial_iterations, self.max_iterations)

    def schedule_round(
        self, process_tile: TileProcessor, run_indices: Indices, iteration_count: int
    ) -> Iterator[int]:
        tile_size, start_time = self._choose_tile_size(len(run_indices)), time.perf_counter()
        tiles = split_among_workers(run_indices, tile_size)
        yield from map_concurrently(partial(process_tile, tile_size), tiles)
        call_seconds = (time.perf_counter() - start_time) / -(-len(tiles) // count_workers())
        budget = iteration_count * _TARGET_ROUND_SECONDS / call_seconds
        limit = min(4 * max(iteration_count, 32), self.max_iterations)
        self.iteration_budget = int(min(max(budget, 1), limit))

    def advance(self, request: RoundRequest, state: State) -> RoundResult:
        tile = self._store.gather(np.asarray(request.positions), request.active_count)
        units = self.datasets.get_loop_units(request.positions)
        tile = rounds.cast_to_float32(tile) if request.dtype == np.float32 else tile
        with use_precision(request.dtype):
            kernel = rounds.newton_kernel if request.is_newton else rounds.round_kernel
            return kernel(request.arguments, tile, units, state, request.history_length)

    def precompile(
        self, process_tile: TileProcessor, run_indices: np.ndarray, stage: Stage
    ) -> AbstractContextManager[None]:
        tile_size = self._choose_tile_size(len(run_indices))
        compiled_sizes = _get_compiled_tile_sizes(stage.model, stage.settings, self._store.tiles[0])
        if tile_size in compiled_sizes:
            return nullcontext()
        compiled_sizes.add(tile_size)
        return run_in_background(partial(process_tile, tile_size, run_indices[:tile_size]))

    def _choose_tile_size(self, run_count: int) -> int:
        return self._max_tile_size


class SequentialSource:
    """The base class of sources of one dataset, whose rounds run one at a time.

    The length of a round does not depend on a clock, so that several processes agree on it.
    """

    def __init__(self, tile_size: int, max_iterations: int) -> None:
        self._tile_size = tile_size
        self.max_iterations = self.iteration_budget = max_iterations

    def schedule_round(
        self, process_tile: TileProcessor, run_indices: Indices, iteration_count: int
    ) -> Iterator[int]:
        tiles = split_indices(run_indices, self._tile_size)
        return (process_tile(self._tile_size, tile) for tile in tiles)

    def precompile(
        self, process_tile: TileProcessor, run_indices: np.ndarray, stage: Stage
    ) -> AbstractContextManager[None]:
        return nullcontext()
