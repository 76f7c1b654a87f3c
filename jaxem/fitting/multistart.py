"""The search on one data source, from its starts to each dataset's best run."""

from typing import TypeVar

import jax
import numpy as np
from jax import Array

from jaxem.core import loop
from jaxem.core.capabilities import SupportsMisfit, supports
from jaxem.core.status import NEEDS_PRECISION, Status
from jaxem.core.types import NumpyOrJaxArray
from jaxem.fitting import ranking
from jaxem.fitting.data_sources import DataSource
from jaxem.fitting.outcome import Outcome, build_history_tables
from jaxem.fitting.plan import FitPlan
from jaxem.fitting.ranking import RunQuality, RunResults
from jaxem.fitting.run_scheduler import RunScheduler
from jaxem.fitting.search import Origin, Scores, SearchState, Wave, select_survivors
from jaxem.fitting.starts import StartArguments, compute_starts
from jaxem.inputs.array_function import array_function, get_namespace, take_rows
from jaxem.inputs.transfers import download, find_device
from jaxem.inputs.tree_utils import concatenate_trees, index_tree
from jaxem.inputs.validation import diagnose_datasets, has_issue, raise_if_invalid
from jaxem.runtime.progress import ProgressCallback
from jaxem.runtime.run_table import Indices, RunTable, TileIndices, find_indices
from jaxem.runtime.tiles import get_max_tile_size, pad_indices, split_indices
from jaxem.runtime.workers import map_concurrently, map_tiles

T = TypeVar("T")


class MultistartOptimizer:
    """Runs waves of starts, and after each the best run so far to the plan's final criteria.

    `jaxem.fitting.search` decides how many waves a dataset needs, and `jaxem.fitting.ranking` which
    run is the best. A wave overwrites every slot of a dataset but that of its best run.
    """

    def __init__(
        self, plan: FitPlan, source: DataSource, report_progress: ProgressCallback
    ) -> None:
        self._plan, self._datasets, self._report_progress = plan, source.datasets, report_progress
        self._scheduler = RunScheduler(plan, source)
        self._capacity, self._device = source.datasets.capacity, find_device(source.datasets.totals)
        not_run = RunResults.make_unstarted(plan.layout.size)
        self._results = RunTable(not_run, plan.slot_count * self._capacity, self._device)
        self._best_runs = plan.slot_count * self._capacity + np.arange(self._capacity)  # none yet
        self._reported_count = 0

    def run(self) -> Outcome:
        plan, issues = self._plan, self._datasets.issues
        n_observations = download(self._datasets.totals.n_observations)[: len(issues)]
        search = SearchState(plan.waves, n_observations, plan.layout.size)
        is_valid = ~has_issue(issues)
        self._run_wave(plan.waves[0], np.flatnonzero(is_valid), search)

        if len(failed := np.flatnonzero(search.best.quality == RunQuality.FAILED)):
            issues[failed] = diagnose_datasets(
                plan.model, plan.batch, self._datasets.indices[failed]
            )
            is_valid[failed] = ~has_issue(issues[failed])
        raise_if_invalid(plan.batch, issues)

        positions = np.flatnonzero(is_valid)
        for wave in plan.waves[1:]:
            positions = search.find_unfinished(positions, self._measure_misfits)
            self._report_finished(len(issues) - len(positions))
            if not len(positions):
                break
            self._run_wave(wave, positions, search)
        self._report_finished(len(issues))

        is_valid = np.pad(is_valid, (0, self._capacity - len(is_valid)))
        results, state = self._results.columns, self._scheduler.state
        arrays = _collect_results(results, state, self._best_runs, is_valid)
        arrays = index_tree(download(arrays), np.s_[: len(issues)])
        history = None
        if plan.options.history:
            history = self._collect_history(self._best_runs[is_valid], arrays["n_steps"])
        return Outcome(
            **arrays,
            n_observations=n_observations,
            n_starts=search.start_counts,
            n_starts_at_maximum=search.agreement_counts,
            issues=issues,
            history=history,
        )

    def _report_finished(self, dataset_count: int) -> None:
        """Advance the progress bar to `dataset_count` finished datasets."""
        self._report_runs(dataset_count * self._plan.restart_count - self._reported_count)

    def _report_runs(self, run_count: int) -> None:
        self._reported_count += run_count
        self._report_progress(run_count)

    def _report_round(self, run_count: int) -> None:
        """Count finished runs if their total is known, and otherwise only refresh the bar."""
        self._report_runs(run_count if self._plan.has_fixed_run_count else 0)

    def _run_wave(self, wave: Wave, positions: np.ndarray, search: SearchState) -> None:
        """Run `wave` on the datasets at `positions`, and update every dataset's best run."""
        slots = np.arange(wave.size)[:, None]
        runs = (slots + (slots >= self._best_runs // self._capacity)) * self._capacity
        runs += np.arange(self._capacity)  # (starts, capacity)
        if len(positions):
            first_index = search.start_counts[positions[0]]
            self._start_runs(runs, positions, first_index, wave.origin)
            self._screen_runs(runs[:, positions], wave, index_tree(search.best, positions))
        self._finish_best_runs()
        best = self._read_scores(self._best_runs[positions])
        search.record_wave(wave, positions, self._read_scores(runs[:, positions]), best)

    def _start_runs(
        self, runs: np.ndarray, positions: np.ndarray, first_index: int, origin: Origin
    ) -> None:
        parts = split_indices(positions, self._datasets.start_data.tile_size)
        tasks = [(offset, part) for offset in range(len(runs)) for part in parts]

        def start_tile(task: tuple[int, np.ndarray]) -> tuple[TileIndices, NumpyOrJaxArray]:
            offset, part = task
            points = self._compute_starts(first_index + offset, part, origin)
            return TileIndices.from_indices(runs[offset, part], len(points)), points

        with self._scheduler.precompile(runs[:, positions].ravel()):
            starts = list(map_concurrently(start_tile, tasks))
        self._scheduler.start(starts)

    def _compute_starts(self, index: int, part: np.ndarray, origin: Origin) -> NumpyOrJaxArray:
        plan, datasets = self._plan, self._datasets
        positions = pad_indices(part, datasets.start_data.tile_size)
        arguments = StartArguments(
            plan.model,
            plan.layout,
            {
                name: x[:1] if x.strides[0] == 0 else x.take(datasets.indices[positions], 0)
                for name, x in plan.init.items()
            },
            np.int64(plan.options.seed),
            np.int32(index),
            np.bool_(plan.stages[0].settings.moves_start),
            np.int32(len(part)),
        )
        tile, units = datasets.start_data.gather(positions), take_rows(datasets.units, positions)
        best_points, neighbor = None, None
        if origin is Origin.MOVE:
            best_points = take_rows(self._scheduler.state.best.point, self._best_runs[positions])
        elif plan.neighbor is not None:
            neighbor = plan.neighbor.select(datasets.indices[positions])
        points = compute_starts(
            plan.restart_count > 1, arguments, tile, units, best_points, neighbor
        )
        return points if self._device else download(points)

    def _measure_misfits(self, positions: np.ndarray) -> np.ndarray:
        """Return the `SupportsMisfit` statistics of the best runs, or infinity if it is unknown."""
        plan, start_data = self._plan, self._datasets.start_data
        if not supports(plan.model, SupportsMisfit):
            return np.full(len(positions), np.inf)

        def measure_tile(part: np.ndarray) -> np.ndarray:
            points = take_rows(self._scheduler.state.best.point, self._best_runs[part])
            tile = start_data.gather(part)
            return download(ranking.measure_misfits(plan.model, plan.layout, tile, points))

        return map_tiles(measure_tile, positions, start_data.tile_size)

    def _screen_runs(self, runs: np.ndarray, wave: Wave, best: Scores) -> None:
        """Apply successive halving to the (starts, datasets) `runs`, which compete with `best`."""
        scheduler, active = self._scheduler, runs.ravel()
        for level, criteria in enumerate(wave.screenings):
            filter_runs = None if criteria == self._plan.final else self._pause_losing_runs
            scheduler.run_until_finished(criteria, self._report_round, filter_runs)
            self._evaluate_runs(active)
            if level + 1 == len(wave.screenings):
                return
            is_continued = select_survivors(
                self._read_scores(runs), best, wave.count_survivors(level)
            )
            is_continued &= download(scheduler.state.status)[runs] == Status.MAX_STEPS
            if not len(active := runs[is_continued]):
                return
            scheduler.resume(np.isin(np.arange(len(scheduler.state.status)), active))

    def _pause_losing_runs(self, runs: Indices) -> None:
        """Keep collapsing runs out of the next stage, which may then need no compilation."""
        self._evaluate_runs(runs)
        results, state = self._results.columns, self._scheduler.state
        self._scheduler.pause(_find_imprecise_losing_runs(results, state, self._capacity))

    def _finish_best_runs(self) -> None:
        plan, scheduler = self._plan, self._scheduler
        # The best run can become DEGENERATE while it converges to tol, so rank the runs again.
        while True:
            best_runs, is_unfinished = _select_best_runs(
                self._results.columns,
                scheduler.state,
                self._capacity,
                plan.waves[0].screenings[-1] != plan.final,
                plan.final.tol,
                np.int32(plan.final.max_steps),
            )
            if not len(unfinished := find_indices(is_unfinished)):
                self._best_runs = download(best_runs)
                return
            scheduler.resume(is_unfinished)
            scheduler.run_until_finished(plan.final, self._report_round)
            self._evaluate_runs(unfinished)

    def _read_scores(self, runs: np.ndarray) -> Scores:
        results = self._results.columns
        return Scores(
            *(np.asarray(x)[runs] for x in download((results.quality, results.objective)))
        )

    def _evaluate_runs(self, runs: Indices) -> None:
        plan, datasets, state = self._plan, self._datasets, self._scheduler.state
        tile_size = self._capacity
        if not self._device:
            tile_size = self._get_tile_size(min(self._capacity * plan.restart_count, 1024))

        def evaluate_tile(part: Indices) -> None:
            tile = TileIndices.from_indices(part, tile_size)
            per_run = state.best.point, state.best.objective, state.status
            rows = _read_wrapped((per_run, datasets.units, datasets.totals), tile.indices)
            results = ranking.evaluate_runs(
                plan.model, plan.layout, *rows[0], *rows[1:], plan.sorts_components
            )
            self._results.write(tile, results)

        list(map_concurrently(evaluate_tile, split_indices(runs, tile_size)))

    def _collect_history(self, best_runs: np.ndarray, n_steps: np.ndarray) -> np.ndarray:
        """Return the history tables of `best_runs`, in the data's own units."""
        plan = self._plan
        if not len(best_runs):
            no_rows = np.zeros(0, int), np.zeros(0, int), np.zeros((0, plan.layout.size + 3))
            return build_history_tables(n_steps, *no_rows)
        chunks = self._scheduler.history_chunks
        runs, steps, record = concatenate_trees(
            [index_tree(chunk, np.isin(chunk.run_indices, best_runs)) for chunk in chunks]
        )
        positions = runs % self._capacity
        best_points, units, totals = download(
            (self._scheduler.state.best.point, self._datasets.units, self._datasets.totals)
        )

        def convert_tile(rows: np.ndarray) -> tuple[Array, Array]:
            final_points = best_points[runs[rows]]
            # Fixed entries come from the final point, as float32 has rounded the recorded ones.
            points = np.where(plan.layout.free, record.point[rows], final_points)
            tile_units = index_tree(units, positions[rows])
            return ranking.convert_to_original(
                plan.model, plan.layout, points, final_points, tile_units, plan.sorts_components
            )

        tile_size = self._get_tile_size(2**16 if self._device else 256)
        points, log_prior = map_tiles(convert_tile, np.arange(len(runs)), tile_size)
        totals = index_tree(totals, positions)
        objective, q = record.objective + totals.log_jacobian, record.q + totals.q_log_jacobian
        rows = np.column_stack([points, objective, log_prior, q])
        return build_history_tables(n_steps, positions, steps, rows)

    def _get_tile_size(self, item_count: int) -> int:
        """Return the tile size of a kernel that reads parameters and no rows."""
        return get_max_tile_size(item_count, 16 * self._plan.layout.size)


@array_function()
def _read_wrapped(tree: T, run_indices: NumpyOrJaxArray) -> T:
    """Return the rows of these runs, from arrays with a row for each run or for each dataset."""
    return jax.tree.map(lambda array: array[run_indices % len(array)], tree)


@array_function("capacity")
def _find_imprecise_losing_runs(
    results: RunResults, state: loop.State, capacity: int
) -> NumpyOrJaxArray:
    """Return the mask of runs that need precision, and are spurious or 1 nat below another."""
    xp, objective = get_namespace(state.status), state.best.objective.reshape(-1, capacity)
    is_usable = (state.status == Status.CONVERGED.value) | (state.status == Status.MAX_STEPS.value)
    best = xp.where(is_usable.reshape(-1, capacity), objective, -np.inf).max(0)
    is_losing = (objective < best[None] - 1).ravel()
    is_losing |= results.quality == RunQuality.SPURIOUS.value
    return (state.status == NEEDS_PRECISION) & is_losing


@array_function("capacity", "has_screening")
def _select_best_runs(
    results: RunResults,
    state: loop.State,
    capacity: int,
    has_screening: bool,
    tol: float,
    max_steps: np.int32,
) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
    """Return each dataset's best run, and the mask of best runs that have only been screened."""
    xp, is_converged = get_namespace(state.status), state.status == Status.CONVERGED.value
    is_only_screened = is_converged & (state.distance >= tol) & has_screening
    is_paused = (state.status == Status.MAX_STEPS.value) & (state.n_steps < max_steps)
    columns = results.quality, results.objective, is_converged, is_only_screened
    restart_indices = ranking.select_best_restarts(*(x.reshape(-1, capacity) for x in columns))
    is_best = xp.arange(len(is_paused) // capacity)[:, None] == restart_indices[None]
    best_runs = restart_indices * capacity + xp.arange(capacity)
    return best_runs, (is_only_screened | is_paused) & is_best.ravel()


@array_function()
def _collect_results(
    results: RunResults, state: loop.State, best_runs: NumpyOrJaxArray, is_valid: NumpyOrJaxArray
) -> dict[str, NumpyOrJaxArray]:
    """Return the fields of `Outcome` that come from each dataset's best run."""
    xp, status = get_namespace(state.status), state.status[best_runs]
    return {
        "point": xp.where(is_valid[:, None], results.point[best_runs], np.nan),
        "objective": xp.where(is_valid, results.objective[best_runs], np.nan),
        "log_prior": results.log_prior[best_runs],
        "status": xp.where(is_valid, status, Status.INVALID_DATA.value).astype(np.int8),
        "n_steps": xp.where(is_valid, state.n_steps[best_runs], 0).astype(int),
        "n_evaluations": xp.where(is_valid, state.n_evaluations[best_runs], 0).astype(int),
    }
