"""Sums over the chunks of a stream, with reading and computing overlapped."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxem.core import hooks
from jaxem.core.data import Data, StaticFields
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.precision import cast_floats
from jaxem.core.problem import DatasetProblem, Derivatives
from jaxem.core.rows import normalize_rows
from jaxem.core.types import PyTree
from jaxem.core.units import Units
from jaxem.fitting.preprocessing import DatasetTotals, standardize_datasets
from jaxem.inputs.batch import Batch
from jaxem.inputs.chunks import pad_to_tile, split_rows
from jaxem.inputs.transfers import download, upload
from jaxem.inputs.tree_utils import index_tree, stack_trees
from jaxem.runtime.compilation import Kernel, use_precision
from jaxem.runtime.device_profile import get_current_device, get_device_profile
from jaxem.runtime.tiles import round_up_to_power
from jaxem.runtime.workers import map_concurrently

T = TypeVar("T")

#: The statistics and the log-likelihood of some rows.
RowSums = tuple[PyTree, Array]


def bind_rows(
    model: Model, layout: Layout, data: Data, dtype: DTypeLike, cache_features: bool
) -> DatasetProblem:
    """Bind `model` to standardized rows in the precision `dtype`, with no prior."""
    data = cast_floats(data, dtype)
    with use_precision(dtype):
        model = cast_floats(model, dtype)
        return DatasetProblem.from_standardized(model, data, Units(), layout, cache_features)


def sum_rows(
    model: Model,
    layout: Layout,
    data: Data,
    point: Array,
    dtype: DTypeLike,
    features: PyTree = None,
) -> RowSums:
    """Sum over standardized rows. `features` are those of an earlier `bind_rows`."""
    problem, point = bind_rows(model, layout, data, dtype, False), cast_floats(point, dtype)
    with use_precision(dtype):
        blocks = replace(problem.blocks, _features=features)
        return problem.replace(blocks=blocks).sum_over_rows(point)


@Kernel
def _compute_chunk_totals(
    model: Model, tile: Data, units: Units, reference: Data
) -> tuple[DatasetTotals, Array]:
    data, _, totals = standardize_datasets(model, tile, None, units, index_tree(reference, None))
    return totals, hooks.get_term_magnitude(model, index_tree(data, 0))


def _sum_chunk(
    model: Model,
    layout: Layout,
    tile: Data,
    units: Units,
    reference: Data,
    point: Array,
    dtype: DTypeLike,
) -> RowSums:
    return sum_rows(model, layout, _standardize_chunk(model, tile, units, reference), point, dtype)


@Kernel
def _differentiate_chunk(
    model: Model,
    layout: Layout,
    tile: Data,
    units: Units,
    reference: Data,
    point: Array,
    directions: Array,
) -> Derivatives:
    data = _standardize_chunk(model, tile, units, reference)
    return bind_rows(model, layout, data, np.float64, False).differentiate_rows(point, directions)


def _standardize_chunk(model: Model, tile: Data, units: Units, reference: Data) -> Data:
    return index_tree(units, 0).apply(normalize_rows(model, index_tree(tile, 0), reference))


_sum_chunk_kernel = Kernel(_sum_chunk, "dtype")


class StreamPasses(NamedTuple):
    """Passes over the chunks of one dataset. Each returns the number of rows read, and its sums.

    Attributes:
        model: whose stable variant determines how chunks are split.
        units: the working units, with a leading axis of length 1.
        reference: one row of positive weight.
        complete: the value of `Data.complete` for every chunk.
    """

    model: Model
    units: Units
    reference: Data
    complete: bool | None

    def sum_totals(self, chunks: Iterable[Batch]) -> tuple[int, tuple[DatasetTotals, Array]]:
        """Sum the `DatasetTotals` and the term magnitude."""
        return self._sum_over_tiles(
            lambda tile: _compute_chunk_totals(self.model, tile, self.units, self.reference), chunks
        )

    def sum_statistics(
        self,
        variant: Model,
        layout: Layout,
        chunks: Iterable[Batch],
        points: np.ndarray,
        dtype: DTypeLike,
    ) -> tuple[int, RowSums]:
        """Sum the statistics and the log-likelihood at each of the (runs, size) `points`."""

        def process_tile(tile: Data) -> RowSums:
            arguments = (
                variant,
                layout,
                upload(tile, get_current_device()),
                self.units,
                self.reference,
            )
            sums = [_sum_chunk_kernel(*arguments, point, dtype) for point in points]
            return stack_trees(download(sums))

        return self._sum_over_tiles(process_tile, chunks)

    def sum_derivatives(
        self,
        variant: Model,
        layout: Layout,
        chunks: Iterable[Batch],
        point: Array,
        directions: Array,
    ) -> tuple[int, Derivatives]:
        """Sum the derivatives of the log-likelihood at `point`."""
        arguments = self.units, self.reference, point, directions
        return self._sum_over_tiles(
            lambda tile: _differentiate_chunk(variant, layout, tile, *arguments), chunks
        )

    def _sum_over_tiles(
        self, function: Callable[[Data], T], chunks: Iterable[Batch]
    ) -> tuple[int, T]:
        def process_tile(item: tuple[int, Data]) -> tuple[int, T]:
            row_count, tile = item
            return row_count, jax.tree.map(lambda x: np.asarray(x, float), download(function(tile)))

        total: PyTree = (0, None)
        for sums in map_concurrently(process_tile, self._iterate_tiles(chunks)):
            total = jax.tree.map(np.add, total, sums) if total[0] else sums
        return total

    def _iterate_tiles(self, chunks: Iterable[Batch]) -> Iterator[tuple[int, Data]]:
        """Copy each chunk before reading the next, because the source may reuse its buffer."""
        profile = get_device_profile()
        max_elements = min(profile.call_elements, 2**24)
        for chunk in chunks:
            fields = StaticFields(complete=self.complete, kernel_config=profile.kernel_config)
            if self.model.unit == "group":
                fields["max_group_count"] = round_up_to_power(max(chunk.count_groups()[0], 16), 2)
            max_rows = round_up_to_power(max_elements // chunk.column_count, 2)
            for data in split_rows(self.model, chunk, max_rows):
                row_count = len(data.values)
                yield (
                    row_count,
                    pad_to_tile(data, round_up_to_power(max(row_count, 256), 2), fields),
                )
