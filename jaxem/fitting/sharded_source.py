"""One dataset that is split by rows over devices, which may belong to several processes.

Every device runs the whole loop on its own rows. The devices add their statistics in one `psum`
for each step, so they all take the same steps.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import jax
import numpy as np
from jax import Array, Device
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxem.core.data import Data, DataLike, StaticFields
from jaxem.core.loop import State
from jaxem.core.model import Model, is_grouped
from jaxem.core.precision import cast_floats
from jaxem.core.units import Units
from jaxem.core.validation_issue import ValidationIssue
from jaxem.fitting.data_sources import SequentialSource, prepare_sample
from jaxem.fitting.driver import fit_source
from jaxem.fitting.options import FitOptions
from jaxem.fitting.plan import FitPlan
from jaxem.fitting.preprocessing import DatasetTotals, standardize_datasets
from jaxem.fitting.rounds import (
    RoundArguments,
    RoundRequest,
    RoundResult,
    run_round,
)
from jaxem.inputs.chunks import ChunkSurvey, pad_to_tile, parse_chunk
from jaxem.inputs.transfers import download, upload
from jaxem.inputs.tree_utils import index_tree
from jaxem.results.fit_result import Fit
from jaxem.runtime.bucketing import round_up_length
from jaxem.runtime.compilation import Kernel, use_float64, use_float64_on, use_precision
from jaxem.runtime.device_profile import get_kernel_config, resolve_devices, select_local_devices

_AXIS_NAME = "rows"
_SHARDED, _REPLICATED = PartitionSpec(_AXIS_NAME), PartitionSpec()
_INPUT_SPECS = (_REPLICATED, _SHARDED, _REPLICATED, _REPLICATED)
_ITERATIONS_PER_ROUND = 8


@use_float64
def fit_sharded(model: Model, data: DataLike, options: FitOptions) -> Fit:
    """Fit one dataset over several devices. `data` holds the rows of this process."""
    devices = resolve_devices(options.devices)
    if options.checkpoint is not None:
        raise ValueError(
            f"checkpoint={options.checkpoint!r} is not supported when one dataset is sharded "
            f"across {len(devices)} devices. Pass checkpoint=None."
        )
    with use_float64_on(select_local_devices(devices)[0]):
        dataset = DistributedDataset(model, data, devices)
        sample = dataset.survey.make_sample_batch(model)
        return fit_source(model, sample, options, partial(ShardedSource, dataset=dataset))


def _run_sharded_round(
    arguments: RoundArguments,
    shards: Data,
    units: Units,
    state: State,
    history_length: int,
    mesh: Mesh,
    is_newton: bool = False,
) -> RoundResult:
    run_shard = partial(
        run_round, history_length=history_length, is_newton=is_newton, axis_name=_AXIS_NAME
    )
    return jax.shard_map(
        run_shard, mesh=mesh, in_specs=_INPUT_SPECS, out_specs=_REPLICATED, check_vma=False
    )(arguments, shards, units, state)


def _standardize_shards(
    model: Model, shards: Data, units: Units, reference: Data, mesh: Mesh
) -> tuple[Data, DatasetTotals]:
    def standardize_shard(
        model: Model, shard: Data, units: Units, reference: Data
    ) -> tuple[Data, DatasetTotals]:
        data, _, totals = standardize_datasets(model, shard, None, units, reference)
        return data, jax.lax.psum(totals, _AXIS_NAME)

    out_specs = (_SHARDED, _REPLICATED)
    return jax.shard_map(
        standardize_shard, mesh=mesh, in_specs=_INPUT_SPECS, out_specs=out_specs, check_vma=False
    )(model, shards, units, reference)


sharded_round_kernel = Kernel(
    _run_sharded_round, "history_length", "mesh", "is_newton", is_sharded=True
)
_standardize_kernel = Kernel(_standardize_shards, "mesh", is_sharded=True)
_cast_shards = Kernel[Data](partial(cast_floats, dtype=np.float32), is_sharded=True)


class DistributedDataset:
    """The rows of this process, and a `survey` of the rows of all processes."""

    def __init__(self, model: Model, data: DataLike, devices: Sequence[Device]) -> None:
        self.mesh = Mesh(np.array(devices), (_AXIS_NAME,))
        self._local_devices = select_local_devices(devices)
        self._is_single_process = len(self._local_devices) == len(devices)
        self._local_rows = parse_chunk(model, data)
        self.survey = ChunkSurvey.from_chunks(model, [self._local_rows])
        if not self._is_single_process:
            self.survey = self._merge_surveys(model, self.survey)

    def _gather_from_processes(self, values: ArrayLike) -> np.ndarray:
        """Return the `values` of every process, as (processes, ...)."""
        array = np.asarray(values, float)
        return array[None] if self._is_single_process else process_allgather(array)

    def _merge_surveys(self, model: Model, local: ChunkSurvey) -> ChunkSurvey:
        first_row = index_tree(self._local_rows.get_dataset(0), np.s_[:1])
        placeholder = replace(index_tree(pad_to_tile(first_row, 1), 0), weights=np.zeros(1))
        sample = local.sample or placeholder
        row_sizes = [array[0].size for array in jax.tree.leaves(sample)]
        checksum = zlib.crc32(repr((row_sizes, local.metadata.columns)).encode())
        facts = [len(sample.weights), local.is_complete, local.resolution, bool(local.issue)]
        row_counts, is_complete, resolutions, has_issue, checksums = self._gather_from_processes(
            [*facts, checksum]
        ).T
        if np.ptp(checksums):
            raise ValueError(
                "The processes passed data with different arrays or columns. Pass the same in each."
            )
        if has_issue.any():
            remote_issue = ValidationIssue(f"process {has_issue.argmax()} has invalid rows")
            return replace(local, issue=local.issue or remote_issue)
        padded_sample = index_tree(pad_to_tile(sample, int(row_counts.max())), 0)
        samples = jax.tree.map(self._gather_from_processes, padded_sample)
        surveys = (
            ChunkSurvey(index_tree(samples, np.s_[i, : int(count)]), bool(complete), resolution)
            for i, (count, complete, resolution) in enumerate(
                zip(row_counts, is_complete, resolutions, strict=True)
            )
        )
        return replace(reduce(lambda a, b: a.merge(model, b), surveys), metadata=local.metadata)

    def _split_local_rows(self, model: Model) -> list[Data]:
        """Return about equally many rows for each local device. No group is split."""
        data, row_count = self._local_rows.get_dataset(0), self._local_rows.lengths[0]
        part_count = len(self._local_devices)
        if not is_grouped(model):
            edges = np.arange(part_count + 1) * row_count // part_count
            return [index_tree(data, np.s_[edges[i] : edges[i + 1]]) for i in range(part_count)]
        groups = np.nan_to_num(data.groups).astype(int)
        group_sizes = np.bincount(groups)
        parts = ((np.cumsum(group_sizes) - group_sizes / 2) * part_count // row_count)[groups]
        return [index_tree(data, np.flatnonzero(parts == i)) for i in range(part_count)]

    def make_shards(self, model: Model) -> Data:
        """Return (devices, rows, ...) arrays that are sharded over the mesh."""
        parts, has_groups = self._split_local_rows(model), model.unit == "group"
        sizes = [[len(x.values), len(np.unique(x.groups)) if has_groups else 1] for x in parts]
        max_sizes = self._gather_from_processes(np.max(sizes, 0)).max(0).astype(int)
        row_count, group_count = round_up_length(max_sizes).tolist()
        static_fields = StaticFields(
            complete=self.survey.get_complete_flag(model),
            max_group_count=group_count if has_groups else None,
            kernel_config=get_kernel_config(),
        )
        placeholder = replace(self.survey.get_reference_row(), weights=np.zeros(1))
        tiles = (
            pad_to_tile(part if len(part.values) else placeholder, row_count, static_fields)
            for part in parts
        )

        def assemble_array(*local_arrays: Array) -> Array:
            shape = (self.mesh.size, *local_arrays[0].shape[1:])
            sharding = NamedSharding(self.mesh, _SHARDED)
            return jax.make_array_from_single_device_arrays(shape, sharding, list(local_arrays))

        return jax.tree.map(assemble_array, *map(upload, tiles, self._local_devices))


class ShardedSource(SequentialSource):
    """Rows on several devices. Every process must enter the same rounds in the same order."""

    def __init__(self, plan: FitPlan, dataset: DistributedDataset) -> None:
        super().__init__(tile_size=1, max_iterations=_ITERATIONS_PER_ROUND)
        sample, self._mesh = prepare_sample(plan), dataset.mesh
        reference = index_tree(dataset.survey.get_reference_row(), None)
        self._shards, totals = _standardize_kernel(
            plan.model, dataset.make_shards(plan.model), sample.units, reference, self._mesh
        )
        self.datasets = sample._replace(totals=download(totals))

    def advance(self, request: RoundRequest, state: State) -> RoundResult:
        shards = _cast_shards(self._shards) if request.dtype == np.float32 else self._shards
        units, history_length = (
            self.datasets.get_loop_units(request.positions),
            request.history_length,
        )
        with use_precision(request.dtype):
            return sharded_round_kernel(
                request.arguments,
                shards,
                units,
                state,
                history_length,
                self._mesh,
                request.is_newton,
            )
