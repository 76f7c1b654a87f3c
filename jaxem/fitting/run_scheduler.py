"""Running many starts in bounded rounds, between which the unfinished runs are repacked.

A run is one start on one dataset. A loop under `vmap` iterates until its last run has finished,
and the slowest run can take fifty times as long as the median.

The runs stay where the source's datasets are. From a device, a round downloads only counters.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxem.core import loop
from jaxem.core.newton_policy import estimate_iteration_cost
from jaxem.core.status import DIVERGED, NEEDS_NEWTON, NEEDS_PRECISION, RUNNING, Status
from jaxem.core.types import NumpyOrJaxArray
from jaxem.fitting.data_sources import DataSource
from jaxem.fitting.plan import FitPlan, Stage
from jaxem.fitting.rounds import RoundArguments, RoundRequest
from jaxem.fitting.search import StoppingCriteria
from jaxem.inputs.array_function import array_function, get_namespace, take_rows
from jaxem.inputs.transfers import download, find_device
from jaxem.inputs.tree_utils import concatenate_trees, index_tree
from jaxem.runtime.compilation import Kernel
from jaxem.runtime.progress import ProgressCallback
from jaxem.runtime.run_table import Indices, RunTable, TileIndices, find_indices
from jaxem.runtime.tiles import fetch_results, split_indices

_initialize_state = Kernel(loop.initialize_state)


class HistoryChunk(NamedTuple):
    """Row i of `record` is the state of run `run_indices[i]` after `steps[i]` steps."""

    run_indices: np.ndarray
    steps: np.ndarray
    record: loop.Record


class _Progress(NamedTuple):
    """What the scheduler knows of each run, besides the state of its loop."""

    start: NumpyOrJaxArray
    stage_index: NumpyOrJaxArray  # -1 until the run is started


class RunScheduler:
    """The runs on one source. Each dataset has the runs ``slot * capacity + position``.

    Attributes:
        history_chunks: the history so far, if the plan requests one.
    """

    def __init__(self, plan: FitPlan, source: DataSource) -> None:
        self._plan, self._source, self._capacity = plan, source, source.datasets.capacity
        self._history_length = source.max_iterations if plan.options.history else 0
        self._device = find_device(source.datasets.totals)
        run_count, origin = plan.slot_count * self._capacity, np.zeros(plan.layout.size)
        initial_state = _initialize_state(origin, plan.stages[0].settings)
        self._initial_state = initial_state if self._device else download(initial_state)
        unstarted = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), initial_state)
        unstarted.status[()] = Status.INVALID_DATA
        self._states = RunTable(unstarted, run_count, self._device)
        self._progress = RunTable(
            _Progress(origin, np.array(-1, np.int32)), run_count, self._device
        )
        self.history_chunks: list[HistoryChunk] = []

    @property
    def state(self) -> loop.State:
        """The state of every run, in float64."""
        return self._states.columns

    def precompile(self, run_indices: np.ndarray) -> AbstractContextManager[None]:
        """Compile the first round of these runs, which are not started yet, during the block."""
        stage = self._plan.stages[0]
        return self._source.precompile(partial(self._process_tile, stage, 0), run_indices, stage)

    def start(self, starts: list[tuple[TileIndices, NumpyOrJaxArray]]) -> None:
        """Start each tile of runs at its (tile size, size) points."""
        if not self._device:  # one write is faster than many
            indices, points = concatenate_trees(
                [fetch_results((tile.indices, x), int(tile.active_count)) for tile, x in starts]
            )
            starts = [(TileIndices(indices, np.int32(len(indices))), points)]
        for tile, points in starts:
            state, progress = _start_runs(self._initial_state, points)
            self._states.write(tile, state)
            self._progress.write(tile, progress)
            self.history_chunks = [
                index_tree(chunk, ~np.isin(chunk.run_indices, download(tile.indices)))
                for chunk in self.history_chunks
            ]

    def resume(self, mask: NumpyOrJaxArray) -> None:
        """Let finished runs continue under stricter criteria, as if they had never stopped."""
        self._set_status(mask, RUNNING)

    def pause(self, mask: NumpyOrJaxArray) -> None:
        """Stop runs as if they had reached a limit of steps, so that they can be resumed."""
        self._set_status(mask, Status.MAX_STEPS.value)

    def _set_status(self, mask: NumpyOrJaxArray, status: int) -> None:
        statuses = _replace_status(self.state.status, mask, status)
        self._states.columns = self.state._replace(status=statuses)

    def run_until_finished(
        self,
        criteria: StoppingCriteria,
        report_progress: ProgressCallback,
        before_promotion: Callable[[Indices], None] | None = None,
    ) -> None:
        """Iterate until no run is running. Each stage continues what the last left unresolved.

        `before_promotion` receives the runs that need more precision, and may pause some.
        """
        max_steps = np.array(criteria.max_steps, np.int32)
        for stage_index, stage in enumerate(self._plan.stages):
            settings = stage.settings.replace(tol=criteria.tol, max_steps=max_steps)
            if settings.newton is not None:
                is_enabled = np.array(criteria == self._plan.final and stage.dtype == np.float64)
                settings = settings.replace(newton=settings.newton._replace(is_enabled=is_enabled))
            stage = stage._replace(settings=settings)
            self._run_em_rounds(stage_index, stage, criteria, report_progress)
            while self._run_newton_rounds(stage_index, stage, report_progress):
                self._run_em_rounds(stage_index, stage, criteria, report_progress)
            if stage.settings.is_provisional:
                if before_promotion and len(runs := self._find_runs(stage_index, NEEDS_PRECISION)):
                    before_promotion(runs)
                self._promote_runs(stage_index, criteria)

    def _find_runs(self, stage_index: int, status: int, is_inverted: bool = False) -> Indices:
        columns = self._progress.columns.stage_index, self.state.status
        return find_indices(_match_runs(*columns, stage_index, status, is_inverted))

    def _run_em_rounds(
        self,
        stage_index: int,
        stage: Stage,
        criteria: StoppingCriteria,
        report_progress: ProgressCallback,
    ) -> None:
        completed_iterations = 0
        while len(running := self._find_runs(stage_index, RUNNING)):
            iteration_count = self._source.iteration_budget
            if criteria.tol > 0 and len(running) > 4:  # short rounds drop finished runs early
                iteration_count = min(iteration_count, max(10, completed_iterations // 3))
            process_tile = partial(self._process_tile, stage, iteration_count)
            for count in self._source.schedule_round(process_tile, running, iteration_count):
                report_progress(count)
            completed_iterations += iteration_count

    def _run_newton_rounds(
        self, stage_index: int, stage: Stage, report_progress: ProgressCallback
    ) -> int:
        """Iterate until no run is in the Newton phase, and return the number of iterations."""
        cost, completed_iterations = estimate_iteration_cost(self._plan.layout), 0
        while len(runs := self._find_runs(stage_index, NEEDS_NEWTON)):
            budget = max(self._source.iteration_budget // cost, 1)
            iteration_count = min(budget, 2 + completed_iterations // 3)
            process_tile = partial(self._process_tile, stage, iteration_count, is_newton=True)
            for count in self._source.schedule_round(process_tile, runs, iteration_count * cost):
                report_progress(count)
            completed_iterations += iteration_count
        return completed_iterations

    def _promote_runs(self, stage_index: int, criteria: StoppingCriteria) -> None:
        """Move the runs that need more precision to the next stage.

        That is every finished run in float32, because rounding shifts its fixed point undetectably.
        """
        if self._plan.stages[stage_index].dtype == np.float32:
            is_pausing = criteria.max_steps < self._plan.final.max_steps
            unfinished_status = Status.MAX_STEPS.value if is_pausing else RUNNING
            indices = self._find_runs(stage_index, unfinished_status, is_inverted=True)
        else:
            indices = self._find_runs(stage_index, NEEDS_PRECISION)
        if not len(indices):
            return
        tile_size = self._capacity if self._device else len(indices)
        for part in split_indices(indices, tile_size):
            tile = TileIndices.from_indices(part, tile_size)
            rows = take_rows((self.state, self._progress.columns), tile.indices)
            state, progress = _enter_next_stage(self._initial_state, *rows, self._plan.layout.free)
            self._states.write(tile, state)
            self._progress.write(tile, progress)

    def _process_tile(
        self,
        stage: Stage,
        iteration_count: int,
        tile_size: int,
        run_indices: Indices,
        is_newton: bool = False,
    ) -> int:
        """Advance these runs by one round, and return how many have finished."""
        tile = TileIndices.from_indices(run_indices, tile_size)
        old_state, positions = _read_runs(self.state, tile, self._capacity)
        arguments = RoundArguments(
            stage.model, self._plan.layout, stage.settings, np.int32(iteration_count)
        )
        request = RoundRequest(
            arguments, stage.dtype, self._history_length, positions, len(run_indices), is_newton
        )
        new_state, record = self._source.advance(request, old_state)
        self._states.write(tile, new_state)
        if record is not None:
            rows = download((tile.indices, old_state.n_steps, new_state.n_steps, record))
            self._append_history(*index_tree(rows, np.s_[: len(run_indices)]))
        return int(download(_count_finished(self.state.status, tile)))

    def _append_history(
        self, runs: np.ndarray, old_steps: np.ndarray, new_steps: np.ndarray, record: loop.Record
    ) -> None:
        steps = old_steps[:, None] + 1 + np.arange(self._history_length)
        is_reached = steps <= new_steps[:, None]
        rows = runs[is_reached.nonzero()[0]], steps[is_reached]
        self.history_chunks.append(HistoryChunk(*rows, index_tree(record, is_reached)))


def _repeat_state(state: loop.State, points: NumpyOrJaxArray) -> loop.State:
    """Return a copy of one run's `state` at each of the (runs, size) `points`."""
    xp = get_namespace(points)
    states = jax.tree.map(lambda x: xp.broadcast_to(x, (len(points), *x.shape)), state)
    return states._replace(point=points)


@array_function()
def _start_runs(initial: loop.State, points: NumpyOrJaxArray) -> tuple[loop.State, _Progress]:
    stage_indices = get_namespace(points).zeros(len(points), np.int32)
    return _repeat_state(initial, points), _Progress(points, stage_indices)


@array_function()
def _enter_next_stage(
    initial: loop.State, state: loop.State, progress: _Progress, is_free: NumpyOrJaxArray
) -> tuple[loop.State, _Progress]:
    """Return the runs at the beginning of their next stage."""
    # An entry that has not moved keeps its exact start, which float32 has rounded.
    has_moved = (state.n_steps[:, None] > 0) & is_free[None]
    points = get_namespace(has_moved).where(has_moved, state.best.point, progress.start)
    promoted = _repeat_state(initial, points)._replace(
        n_steps=state.n_steps - 1,
        n_evaluations=state.n_evaluations,
        stop_state=state.stop_state,
        newton_state=state.newton_state,
    )
    return promoted, progress._replace(stage_index=progress.stage_index + 1)


@array_function("status")
def _replace_status(statuses: jax.Array, mask: NumpyOrJaxArray, status: int) -> jax.Array:
    return get_namespace(statuses).where(mask, status, statuses)


@array_function("stage_index", "status", "is_inverted")
def _match_runs(
    stage_indices: NumpyOrJaxArray,
    statuses: NumpyOrJaxArray,
    stage_index: int,
    status: int,
    is_inverted: bool,
) -> NumpyOrJaxArray:
    """Return the mask of the runs in this stage that have `status`, or else any other status."""
    return (stage_indices == stage_index) & ((statuses == status) != is_inverted)


@array_function("capacity")
def _read_runs(
    state: loop.State, tile: TileIndices, capacity: int
) -> tuple[loop.State, NumpyOrJaxArray]:
    """Return the states of a tile, in which the padding has ended, and the datasets' positions."""
    rows = index_tree(state, tile.indices)
    status = get_namespace(rows.status).where(
        tile.find_active(), rows.status, Status.MAX_STEPS.value
    )
    return rows._replace(status=status), tile.indices % capacity


@array_function()
def _count_finished(statuses: NumpyOrJaxArray, tile: TileIndices) -> NumpyOrJaxArray:
    status = statuses[tile.indices]
    return (((status >= 0) | (status == DIVERGED)) & tile.find_active()).sum()
