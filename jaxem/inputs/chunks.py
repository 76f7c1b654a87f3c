"""One dataset that is never in memory all at once: its chunks, and a survey of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from jaxem.core.data import Data, SequenceIndices, StaticFields, get_arrays
from jaxem.core.frames import to_narwhals
from jaxem.core.model import Model, is_grouped
from jaxem.core.spec import resolve_model
from jaxem.core.types import ArrayInput
from jaxem.core.validation_issue import ValidationIssue
from jaxem.inputs.batch import Batch
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.dataframes import convert_frames
from jaxem.inputs.lazy_arrays import count_block_items, is_lazy_array
from jaxem.inputs.parsing import parse_data
from jaxem.inputs.sampling import MAX_UNSAMPLED_ROWS, draw_sample
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import concatenate_trees, index_tree
from jaxem.inputs.validation import find_issues


def parse_chunk(model: Model, chunk: ArrayInput, metadata: ColumnMetadata | None = None) -> Batch:
    """Parse one chunk. For a grouped model, a chunk without `groups` is one group."""
    batch = parse_data(model, chunk, False, metadata).map_arrays(download)
    if is_grouped(model) and "groups" not in batch.arrays:
        return replace(batch, arrays=batch.arrays | {"groups": np.zeros((1, batch.lengths[0]))})
    return batch


def iterate_chunks(
    model: Model, source: ArrayInput, metadata: ColumnMetadata | None = None
) -> Iterator[Batch]:
    """Yield the non-empty chunks of any `source` that `fit_stream` accepts."""
    is_strict, metadata = metadata is None, metadata or ColumnMetadata()
    earlier_groups: set[object] = set()
    for index, chunk in enumerate(split_source(model, source)):
        is_whole = chunk is source  # which is rejected, and not skipped, if it is empty
        chunk, metadata = convert_frames(chunk, metadata, f"chunk {index}", is_strict)
        arrays = get_arrays(chunk)
        if is_whole or len(arrays["values"]):
            batch = parse_chunk(model, chunk, metadata)
            groups = _find_group_labels(arrays.get("groups"), batch)
            for label in groups & earlier_groups:
                raise ValueError(
                    f"Group {label!r} is in chunk {index} and in an earlier one. Put all rows of a "
                    "group in one chunk, and give distinct groups distinct labels."
                )
            earlier_groups |= groups
            yield batch


def split_source(model: Model, source: ArrayInput) -> Iterable[ArrayInput]:
    """Return the chunks of `source`, as they are."""
    arrays = get_arrays(source)
    if is_lazy_array(arrays["values"]) and model.unit == "row":
        return _read_lazy_blocks(source)
    if isinstance(source, Data) or hasattr(source, "shape") or to_narwhals(source) is not None:
        return [source]
    return source() if callable(source) else source


def _read_lazy_blocks(source: ArrayInput) -> Iterator[Data]:
    arrays = get_arrays(source)
    shape = arrays["values"].shape
    for start in range(0, shape[0], row_count := count_block_items(shape)):
        # The last slice is open, so that a per-row array with excess rows fails validation.
        rows = slice(start, start + row_count if start + row_count < shape[0] else None)
        yield Data.from_arrays(
            {name: x if np.isscalar(x) else x[rows] for name, x in arrays.items()}
        )


def _find_group_labels(labels: ArrayInput, chunk: Batch) -> set[object]:
    """Return the distinct `labels` of the rows of `chunk` that have a positive weight."""
    if labels is None or isinstance(labels, SequenceIndices):
        return set()
    data = chunk.get_dataset(0)
    ranks = data.groups if data.weights is None else np.where(data.weights > 0, data.groups, np.nan)
    distinct_ranks, rows = np.unique(ranks, return_index=True)
    labels = np.array(labels, object) if isinstance(labels, list | tuple) else labels
    return set(np.asarray(download(labels))[rows[~np.isnan(distinct_ranks)]].tolist())


def split_rows(model: Model, chunk: Batch, max_rows: int) -> Iterator[Data]:
    """Yield views of at most `max_rows` rows. The chunk of a grouped model is not split."""
    data, row_count = chunk.get_dataset(0), int(chunk.lengths[0])
    step = row_count if is_grouped(model) else max_rows
    return (index_tree(data, np.s_[start : start + step]) for start in range(0, row_count, step))


def pad_to_tile(data: Data, row_count: int, static_fields: StaticFields | None = None) -> Data:
    """Return a float64 copy of `data` with `row_count` rows, as a tile of one dataset."""
    arrays = {name: array[None] for name, array in data.arrays().items()}
    batch = Batch(arrays, np.array([len(data.values)]), np.zeros(1), False)
    return batch.read_tile(np.zeros(1, int), row_count, static_fields)


@dataclass(frozen=True)
class ChunkSurvey:
    """What one pass over the chunks of a dataset finds.

    Attributes:
        sample: the rows that determine the units and the starts. None if no weight is positive.
        is_complete: whether no value is NaN.
        resolution: the coarsest relative precision of the values.
        issue: the first invalid value, at which the pass stopped.
        row_count: the number of rows.
        metadata: the names that came with data frames.
    """

    sample: Data | None = None
    is_complete: bool = True
    resolution: float = 0.0
    issue: ValidationIssue | None = None
    row_count: int = 0
    metadata: ColumnMetadata = field(default_factory=ColumnMetadata)

    @classmethod
    def from_chunks(
        cls, model: Model, chunks: Iterable[Batch], first_row_index: int = 0
    ) -> "ChunkSurvey":
        survey = cls()
        for chunk in chunks:
            for rows in split_rows(model, chunk, 4 * MAX_UNSAMPLED_ROWS):
                tile = pad_to_tile(rows, len(rows.values))
                part = cls(row_count=len(rows.values), metadata=chunk.metadata)
                if tile.weights.any():
                    part = replace(
                        part,
                        sample=index_tree(tile, 0),
                        is_complete=not np.isnan(tile.values).any(),
                        resolution=chunk.resolution[0],
                        issue=find_issues(model, tile, False, first_row_index + survey.row_count)[
                            0
                        ],
                    )
                if (survey := survey.merge(model, part)).issue:
                    return survey
        return survey

    def merge(self, model: Model, later: "ChunkSurvey") -> "ChunkSurvey":
        """Return the survey of these chunks followed by those of `later`."""
        issue = self.issue or later.issue
        if self.sample is None or later.sample is None or issue:
            sample = self.sample or later.sample
        else:
            sample = _join_samples(model, self.sample, later.sample)
        if sample and len(sample.weights) > MAX_UNSAMPLED_ROWS and not is_grouped(model):
            sample = draw_sample(sample, len(sample.weights))
        return ChunkSurvey(
            sample=sample,
            is_complete=self.is_complete and later.is_complete,
            resolution=max(self.resolution, later.resolution),
            issue=issue,
            row_count=self.row_count + later.row_count,
            metadata=later.metadata,
        )

    def get_sample(self) -> Data:
        """Return the sample, or raise ValueError if the dataset is invalid."""
        if self.issue or self.sample is None:
            issue = self.issue or ValidationIssue("no row has a positive weight")
            raise ValueError(f"Invalid data: {issue.format(self.metadata.columns)}.")
        return self.sample

    def make_sample_batch(self, model: Model) -> Batch:
        batch = parse_data(model, self.get_sample(), False, self.metadata)
        return replace(batch, resolution=np.array([self.resolution]))

    def get_reference_row(self) -> Data:
        """Return one row of positive weight, with which to fill the zero-weight rows of a chunk."""
        sample = self.get_sample()
        return index_tree(sample, np.argmax(sample.weights, keepdims=True))

    def get_complete_flag(self, model: Model) -> bool | None:
        """Return the value of `Data.complete` for every chunk."""
        return self.is_complete if resolve_model(model).has_complete_data_variant else None


def _join_samples(model: Model, first: Data, second: Data) -> Data:
    """Groups cannot be split, so a sample of groups consists of the first ones."""
    shapes = [{name: x.shape[1:] for name, x in data.arrays().items()} for data in (first, second)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"One chunk has rows of shapes {shapes[0]}, and another {shapes[1]}. Give every chunk "
            "the same arrays and columns."
        )
    if is_grouped(model):
        if len(first.weights) >= MAX_UNSAMPLED_ROWS:
            return first
        second = replace(second, groups=second.groups + np.nanmax(first.groups) + 1)
    return concatenate_trees([first, second])
