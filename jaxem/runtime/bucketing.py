"""Grouping datasets of many lengths into a few compiled shapes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxem.core.blocks import get_row_width
from jaxem.core.data import Data, StaticFields
from jaxem.core.model import Model
from jaxem.core.params import Layout
from jaxem.core.spec import resolve_model
from jaxem.inputs.batch import Batch
from jaxem.inputs.sampling import MAX_UNSAMPLED_ROWS
from jaxem.inputs.transfers import upload
from jaxem.runtime.device_profile import get_current_device, get_device_profile, get_kernel_config
from jaxem.runtime.tiles import round_up_to_power

MAX_SHAPES = 12
_NEGLIGIBLE_ELEMENTS = 2**18  # of padding, which cost less than one more call


class Bucket(NamedTuple):
    """Datasets that are padded to the same number of rows, and share compiled programs.

    Attributes:
        indices: of the datasets in their batch.
        row_count: after padding.
        row_width: the elements of one row in the widest array of the E step.
        static_fields: the fields of `Data` that the engine sets.
    """

    indices: np.ndarray
    row_count: int
    row_width: int
    static_fields: StaticFields

    @property
    def dataset_elements(self) -> int:
        """The size of the widest array in the E step of one dataset."""
        return self.row_count * self.row_width

    @property
    def total_elements(self) -> int:
        """The same for all datasets, with their count rounded up as the size of a tile is."""
        return round_up_to_power(len(self.indices), 4) * self.dataset_elements

    def read_tile(self, batch: Batch, indices: np.ndarray) -> Data:
        """Return these datasets where the current device works on them."""
        tile = batch.read_tile(indices, self.row_count, self.static_fields)
        return (
            tile if get_device_profile().shares_host_memory else upload(tile, get_current_device())
        )


def make_buckets(model: Model, layout: Layout, batch: Batch) -> Iterator[Bucket]:
    """Group the datasets by length, and by completeness if the model is faster without NaN."""
    partitions: dict[bool | None, np.ndarray] = {None: np.arange(len(batch))}
    if resolve_model(model).has_complete_data_variant:
        mask = batch.find_complete()
        partitions = {flag: (mask == flag).nonzero()[0] for flag in (False, True)}
    for complete, indices in partitions.items():
        if not len(indices):
            continue
        common = StaticFields(complete=complete, kernel_config=get_kernel_config())
        row_width = get_row_width(model, layout, batch.make_template(static_fields=common))
        for positions, row_count in group_by_length(batch.lengths[indices], row_width, model.unit):
            static_fields = common.copy()
            if model.unit == "group":
                group_count = batch.count_groups()[indices[positions]].max()
                static_fields["max_group_count"] = round_up_length(group_count).item()
            yield Bucket(indices[positions], row_count, row_width, static_fields)


def round_up_length(lengths: ArrayLike) -> np.ndarray:
    """Round up to a multiple of 16, by at most a sixteenth for large `lengths`."""
    granularity = np.maximum(2 ** np.floor(np.log2(lengths)).astype(int) // 16, 16)
    return -(np.negative(lengths) // granularity) * granularity


def group_by_length(
    lengths: np.ndarray, row_width: int, unit: str = "row"
) -> list[tuple[np.ndarray, int]]:
    """Return (positions in `lengths`, padded length) pairs, trading padding for compilations."""
    if unit == "dataset":
        return [(np.flatnonzero(lengths == length), int(length)) for length in np.unique(lengths)]
    if (lengths == lengths[0]).all():  # the usual case, which needs no sort
        sizes, counts = round_up_length(lengths[:1]), np.array([len(lengths)])
    else:
        sizes, counts = np.unique(round_up_length(lengths), return_counts=True)
    max_padding = max(lengths.sum() / 64, _NEGLIGIBLE_ELEMENTS / row_width)
    while len(sizes) > 1:
        # Padding must not make a dataset long enough to start from a sample.
        crosses_limit = np.diff(sizes > MAX_UNSAMPLED_ROWS)
        padding = np.where(crosses_limit, np.inf, counts[:-1] * np.diff(sizes))
        merged = padding.argmin()
        if len(sizes) <= MAX_SHAPES and padding[merged] > max_padding:
            break
        counts[merged + 1] += counts[merged]
        sizes, counts = np.delete(sizes, merged), np.delete(counts, merged)

    def coarsen_length(length: int, count: int) -> int:
        """Round a small workload to a power of 2, whose program later calls can reuse."""
        coarse = max(round_up_to_power(length, 2), 128) if length > 16 else length
        return coarse if coarse * count * row_width <= _NEGLIGIBLE_ELEMENTS / 4 else length

    size_indices = np.searchsorted(sizes, lengths)
    return [
        (np.flatnonzero(size_indices == i), coarsen_length(int(length), int(count)))
        for i, (length, count) in enumerate(zip(sizes, counts, strict=True))
    ]
