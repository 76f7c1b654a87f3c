"""Parameters paired with datasets, which is what every analysis works on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from jaxem.core.data import Data, DataLike
from jaxem.core.fixed import apply_fixed
from jaxem.core.frames import to_frame
from jaxem.core.model import Model
from jaxem.core.params import Layout, ParamsLike
from jaxem.core.prior import validate_prior
from jaxem.inputs.array_function import take_rows
from jaxem.inputs.batch import Batch
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.grouped_frame import GroupedFrame
from jaxem.inputs.parameter_labels import AxisLabels, get_labels
from jaxem.inputs.parameters import (
    flatten_fields,
    infer_layout,
    parse_parameters,
    require_all_fields,
)
from jaxem.inputs.parsing import is_batch, parse_data
from jaxem.inputs.validation import find_issues, has_issue, raise_if_invalid
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit
from jaxem.runtime.bucketing import Bucket
from jaxem.runtime.executor import map_dataset_tiles
from jaxem.runtime.placement import place_batch

R = TypeVar("R")


def require_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"fit must be a result of fit or fit_batch, not a {type(fit).__name__}. "
            "Use evaluate(model, params, data) to make one from parameters."
        )
    if not fit:
        raise ValueError("fit is an empty batch. Pass at least one fit.")


def mask_with_nan(results: R, mask: np.ndarray) -> R:
    """Return `results` with NaN in the floating-point rows of the datasets in `mask`."""

    def mask_array(array: np.ndarray) -> np.ndarray:
        is_masked = mask.reshape(-1, *[1] * (array.ndim - 1))
        return np.where(is_masked, np.nan, array) if array.dtype.kind == "f" else array

    return jax.tree.map(mask_array, results)


def group_frame_like(
    model: Model, labels: AxisLabels | None, data: object, requires_keys: bool
) -> GroupedFrame | None:
    """Split a frame by the key columns of `labels`, or return None if there is nothing to split.

    A frame that lacks those columns raises ValueError if the caller `requires_keys`.
    """
    if not labels or not labels.keys or (frame := to_frame(data)) is None:
        return None
    if not requires_keys and not set(labels.metadata.by) <= set(frame.columns):
        return None
    return GroupedFrame.from_frame(model, frame, labels.metadata)


def _select_groups(grouped: GroupedFrame, labels: AxisLabels) -> Batch:
    """Return the dataset of each key in `labels`."""
    if (indices := grouped.find_datasets(labels.keys)).min() < 0:
        subject = f"fit {indices.argmin()}" if labels.batched else "this fit"
        remedy = "Omit that fit" if labels.batched else f"Drop the columns {labels.metadata.by}"
        raise ValueError(f"data has no rows with the keys of {subject}. {remedy}.")
    view = BatchView.select(grouped.batch, indices)
    if labels.batched:
        return view
    arrays = take_rows(grouped.batch.get_dataset(indices[0]).arrays(), None)
    return Batch(arrays, view.lengths, view.resolution, False, None, view.metadata, view.keys)


@dataclass
class FittedBatch:
    """A batch with one set of parameters for each dataset.

    Attributes:
        points: (datasets, size) flat parameters in the data's own units.
        issues: each dataset's `ValidationIssue` or None, which `map_tiles` fills in.
    """

    model: Model
    layout: Layout
    batch: Batch
    points: np.ndarray

    def __post_init__(self) -> None:
        self.batch, self.issues = place_batch(self.batch), np.full(len(self.batch), None)

    @classmethod
    def from_fit(cls, fit: Fit, data: DataLike | Batch) -> "FittedBatch":
        require_fit(fit)
        if grouped := group_frame_like(fit.model, fit.axis_labels, data, fit.batched):
            data = _select_groups(grouped, fit.axis_labels)
        batch = parse_data(fit.model, data, fit.batched, fit.naming)
        if infer_layout(fit.model, batch.make_template()).shapes != fit.layout.shapes:
            raise ValueError(
                f"data has {batch.column_count} columns, which is not what this fit's parameters "
                "describe. Pass the columns that were fitted."
            )
        points = flatten_fields(fit.layout, fit.params.as_dict())
        if len(points) > 1:
            batch = batch.broadcast(len(points), "fit")
        points = np.broadcast_to(points, (len(batch), fit.layout.size))
        return cls(fit.model, fit.layout, batch, points)

    @classmethod
    def from_params(
        cls, model: Model, params: ParamsLike, data: DataLike | Batch, argument_name: str = "params"
    ) -> "FittedBatch":
        labels = get_labels(params)
        if labels and (grouped := group_frame_like(model, labels, data, requires_keys=False)):
            data = _select_groups(grouped, labels)
        batch = parse_data(model, data, is_batch(data))
        model, layout = apply_fixed(model, infer_layout(model, batch.make_template()), None)
        validate_prior(model, layout)
        fields, batch = parse_parameters(model, params, layout, batch, argument_name)
        require_all_fields(model, fields, argument_name)
        return cls(model, layout, batch, flatten_fields(layout, fields))

    def map_tiles(
        self,
        function: Callable[[np.ndarray, Data], R],
        *,
        extra_elements: int = 0,
        pass_count: int = 1,
        requires_maximum: bool = True,
    ) -> R:
        """Validate each tile, and return the results of `function` with an axis of datasets.

        `function` takes the dataset indices of a full tile, in which the last may repeat, and the
        tile. See `map_dataset_tiles` for the sizes, and `find_issues` for `requires_maximum`.
        """

        def process_tile(bucket: Bucket, indices: np.ndarray) -> R:
            tile = bucket.read_tile(self.batch, indices)
            self.issues[indices] = find_issues(self.model, tile, requires_maximum)
            raise_if_invalid(self.batch, self.issues)
            return function(indices, tile)

        return map_dataset_tiles(
            process_tile, self.model, self.layout, self.batch, extra_elements, pass_count
        )

    def warn_if_invalid(self) -> None:
        if len(indices := np.flatnonzero(has_issue(self.issues))):
            cause = self.issues[indices[0]].format(self.batch.metadata.columns)
            emit_warning(
                f"{len(indices):,} of {len(self.batch):,} datasets are invalid, and have no "
                f"results. Dataset {indices[0]}: {cause}."
            )
