"""Sources of one long dataset, whose round is one iteration: a sum over parts, then an M step."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxem.core import hooks, loop
from jaxem.core.capabilities import SupportsExpandedStep, supports
from jaxem.core.data import ChunkSource, Data
from jaxem.core.model import Model
from jaxem.core.newton_phase import run_newton_phase
from jaxem.core.params import Layout
from jaxem.core.problem import Derivatives, PresummedProblem, Problem
from jaxem.core.spec import resolve_model
from jaxem.core.types import PyTree
from jaxem.core.units import Units
from jaxem.fitting.data_sources import (
    PreparedDatasets,
    SequentialSource,
    prepare_datasets,
    prepare_sample,
)
from jaxem.fitting.plan import FitPlan
from jaxem.fitting.rounds import RoundArguments, RoundRequest, RoundResult, newton_kernel
from jaxem.fitting.stream_passes import (
    RowSums,
    StreamPasses,
    bind_rows,
    sum_rows,
)
from jaxem.inputs.chunks import ChunkSurvey, iterate_chunks
from jaxem.inputs.transfers import download, upload
from jaxem.inputs.tree_utils import index_tree, stack_trees
from jaxem.runtime.bucketing import Bucket
from jaxem.runtime.compilation import Kernel, use_precision
from jaxem.runtime.device_profile import count_workers, get_current_device, get_kernel_config
from jaxem.runtime.tiles import pad_indices, round_up_to_power
from jaxem.runtime.workers import map_concurrently

_MIN_MULTICORE_ELEMENTS = 2**21  # of an E step, beside which the overhead of a call is small


def _run_iteration(
    arguments: RoundArguments,
    units: Units,
    sums: RowSums,
    term_magnitude: Array,
    state: loop.State,
    history_length: int,
) -> RoundResult:
    def advance_run(sums: RowSums, state: loop.State) -> RoundResult:
        problem = PresummedProblem(arguments.model, arguments.layout, units, sums, term_magnitude)
        return loop.run_loop(problem, state, arguments.settings, 1, history_length)

    return jax.vmap(advance_run)(sums, state)


def _compute_features(model: Model, layout: Layout, data: Data, dtype: DTypeLike) -> PyTree:
    return bind_rows(model, layout, data, dtype, cache_features=True).blocks._features


_iteration_kernel = Kernel(_run_iteration, "history_length")
_features_kernel = Kernel(_compute_features, "dtype")
_sum_rows_kernel = Kernel(sum_rows, "dtype")
_term_magnitude_kernel = Kernel(hooks.get_term_magnitude)


class _StreamProblem(Problem):
    """A problem that asks its `source` for each sum over the rows, so it cannot be traced."""

    source: "StreamSource"

    def sum_over_rows(self, point: Array) -> RowSums:
        with jax.disable_jit(False):
            sums = self.source.sum_at_points(
                self.model, self.layout, download(point[None]), np.float64
            )
        return upload(index_tree(sums, 0), get_current_device())

    def differentiate_rows(self, point: Array, directions: Array) -> Derivatives:
        with jax.disable_jit(False):
            sums = self.source.sum_derivatives(self.model, self.layout, point, directions)
        return upload(sums, get_current_device())

    def get_term_magnitude(self) -> Array:
        return jnp.asarray(self.source.term_magnitude)


class SummingSource(SequentialSource):
    """A subclass sets `datasets` and `term_magnitude`, and defines the unimplemented methods."""

    datasets: PreparedDatasets
    term_magnitude: Array | float

    def sum_at_points(
        self, model: Model, layout: Layout, points: np.ndarray, dtype: DTypeLike
    ) -> RowSums:
        """Return the sums over all rows at each of the (runs, size) `points`."""
        raise NotImplementedError

    def advance_newton(self, request: RoundRequest, state: loop.State) -> RoundResult:
        """Run one iteration of the Newton phase."""
        raise NotImplementedError

    def advance(self, request: RoundRequest, state: loop.State) -> RoundResult:
        if request.is_newton:
            return self.advance_newton(request, state)
        arguments, count = request.arguments, request.active_count
        points = np.asarray(state.point[:count])
        sums = self.sum_at_points(arguments.model, arguments.layout, points, request.dtype)
        sums = index_tree(sums, pad_indices(np.arange(count), len(request.positions)))
        units = self.datasets.get_loop_units(0)
        with use_precision(request.dtype):
            return _iteration_kernel(
                arguments, units, sums, self.term_magnitude, state, request.history_length
            )


class MulticoreSource(SummingSource):
    """One part of the rows for each core, because XLA parallelizes a block's products poorly."""

    def __init__(self, plan: FitPlan, bucket: Bucket) -> None:
        super().__init__(tile_size=1, max_iterations=1)
        self.datasets, store = prepare_datasets(plan, bucket, 1)
        self._tile = store.tiles[0]
        data = index_tree(download(self._tile), 0)
        part_count = math.gcd(bucket.row_count, round_up_to_power(count_workers(), 2))
        part_rows = bucket.row_count // part_count
        starts = range(0, int(plan.batch.lengths[0]), part_rows)
        self.parts = [index_tree(data, np.s_[i : i + part_rows]) for i in starts]
        self.parts = upload(self.parts, get_current_device())
        self.term_magnitude = sum(float(_term_magnitude_kernel(plan.model, x)) for x in self.parts)
        self._caches_features = 32 * data.values.size <= get_kernel_config().resident_bytes
        self._features: list[object] = [None] * len(self.parts)
        self._features_key: object = None

    @staticmethod
    def is_suitable(plan: FitPlan, bucket: Bucket) -> bool:
        model = plan.model
        if len(plan.batch) > 1 or model.unit != "row" or count_workers() == 1:
            return False
        # An expanded step, or a slope without Q, would need a second pass over the rows.
        sums_suffice = resolve_model(model).has_q and not supports(model, SupportsExpandedStep)
        min_elements = max(_MIN_MULTICORE_ELEMENTS, 64 * plan.layout.size)
        return sums_suffice and bucket.dataset_elements >= min_elements

    def sum_at_points(
        self, model: Model, layout: Layout, points: np.ndarray, dtype: DTypeLike
    ) -> RowSums:
        key = jax.tree.structure(model), dtype
        if self._caches_features and key != self._features_key:
            compute = partial(_features_kernel, model, layout, dtype=dtype)
            self._features, self._features_key = list(map_concurrently(compute, self.parts)), key

        def sum_part(index: int) -> RowSums:
            part, features = self.parts[index], self._features[index]
            sums = [_sum_rows_kernel(model, layout, part, x, dtype, features) for x in points]
            return stack_trees(download(sums))

        part_sums = map_concurrently(sum_part, range(len(self.parts)))
        return jax.tree.map(lambda *arrays: sum(arrays), *part_sums)

    def advance_newton(self, request: RoundRequest, state: loop.State) -> RoundResult:
        units = self.datasets.get_loop_units(request.positions)
        return newton_kernel(request.arguments, self._tile, units, state, request.history_length)


class StreamSource(SummingSource):
    """Rows that are read chunk by chunk. All runs share each pass."""

    def __init__(self, plan: FitPlan, survey: ChunkSurvey, source: ChunkSource) -> None:
        super().__init__(tile_size=plan.slot_count, max_iterations=1)
        model, sample = plan.model, prepare_sample(plan)
        self._read_chunks = partial(iterate_chunks, model, source, survey.metadata)
        self._row_count = survey.row_count
        self._passes = StreamPasses(
            model, sample.units, survey.get_reference_row(), survey.get_complete_flag(model)
        )
        row_count, sums = self._passes.sum_totals(self._read_chunks())
        self._require_row_count(row_count)
        totals, self.term_magnitude = sums
        self.datasets = sample._replace(totals=totals)

    def sum_at_points(
        self, model: Model, layout: Layout, points: np.ndarray, dtype: DTypeLike
    ) -> RowSums:
        chunks = self._read_chunks()
        row_count, sums = self._passes.sum_statistics(model, layout, chunks, points, dtype)
        self._require_row_count(row_count)
        return sums

    def sum_derivatives(
        self, model: Model, layout: Layout, point: Array, directions: Array
    ) -> Derivatives:
        chunks = self._read_chunks()
        row_count, sums = self._passes.sum_derivatives(model, layout, chunks, point, directions)
        self._require_row_count(row_count)
        return sums

    def advance_newton(self, request: RoundRequest, state: loop.State) -> RoundResult:
        """Run one iteration without tracing, because its number of passes depends on their sums."""
        model, layout, settings, _ = request.arguments
        units, state = upload((self.datasets.get_loop_units(0), state), get_current_device())
        problem = _StreamProblem(model, layout, units, self)
        with jax.disable_jit():
            results = [
                run_newton_phase(problem, index_tree(state, i), settings, 1, request.history_length)
                for i in range(len(request.positions))
            ]
        return stack_trees(download(results))

    def _require_row_count(self, row_count: int) -> None:
        if row_count != self._row_count:
            raise ValueError(
                f"source gave {self._row_count:,} rows in one pass and {row_count:,} in another. "
                "It must give the same data every time, or else use online=True."
            )
