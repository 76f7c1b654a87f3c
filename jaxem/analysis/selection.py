"""Model selection by information criteria or by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxem.analysis.evaluation import compute_totals
from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.analysis.nested_fits import fit_candidates
from jaxem.analysis.refit import inherit_constraints
from jaxem.analysis.resampling import require_independent_units, split_into_folds
from jaxem.core import hooks
from jaxem.core.accelerators import Accelerator
from jaxem.core.blocks import map_rows
from jaxem.core.capabilities import SupportsPrediction, require_capability
from jaxem.core.data import Data, DataLike
from jaxem.core.fixed import FixedOption
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Model, Prior
from jaxem.core.params import Layout, Params, ParamsLike
from jaxem.core.status import Status, has_usable_estimate
from jaxem.core.stopping import StoppingRule
from jaxem.fitting.driver import fit_datasets
from jaxem.fitting.options import FitOptions, require_integer, validate_keywords
from jaxem.inputs.batch import Batch
from jaxem.inputs.column_metadata import ColumnMetadata
from jaxem.inputs.parsing import parse_data
from jaxem.inputs.validation import has_issue
from jaxem.results.batchable import BatchableResult, ScalarOrArray
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit
from jaxem.results.formatting import format_html_table
from jaxem.runtime.compilation import Kernel, use_float64
from jaxem.runtime.device_profile import DevicesOption
from jaxem.runtime.fused_programs import KernelOption
from jaxem.runtime.tiles import vmap_tile

CRITERIA = ("bic", "aic", "icl", "held-out")
DEFAULT_FOLDS = 5

#: A model, or a model with the options of `fit` that apply only to it.
Candidate = Model | tuple[Model, Mapping[str, object]]


@dataclass(frozen=True, eq=False, repr=False)
class Selection(BatchableResult):
    """The result of `select`, or of `select_batch` with a leading axis of datasets.

    Attributes:
        criterion: the name of the criterion.
        scores: (models,) values of the criterion. Lower is better, and a failed fit has NaN.
        index: the index of the selected model, or -1 if every fit failed.
        fits: each model's `Fit`.
    """

    criterion: str
    scores: np.ndarray
    index: ScalarOrArray
    fits: tuple[Fit, ...]

    _shared_fields = ("criterion",)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.index)

    @property
    def best(self) -> Fit | list[Fit | None] | None:
        """The selected `Fit`, or None. For a batch it is a list, because the models differ."""
        if self.batched:
            return [None if j < 0 else self.fits[j][i] for i, j in enumerate(self.index)]
        return None if self.index < 0 else self.fits[self.index]

    def _format_title(self) -> str:
        if self.batched:
            return f"Selected by {self.criterion} for {len(self):,} datasets"
        return f"Scores by {self.criterion}; lower is better"

    def _repr_html_(self) -> str:
        columns: dict[str, Sequence[object] | np.ndarray] = {
            "model": [repr(fit.model) for fit in self.fits],
            "selected": [np.sum(self.index == j) for j in range(len(self.fits))],
        }
        if not self.batched:
            columns[self.criterion] = self.scores
            columns["status"] = [fit.status for fit in self.fits]
        return format_html_table(self._format_title(), columns)

    def __repr__(self) -> str:
        lines = [self._format_title()]
        for j, fit in enumerate(self.fits):
            if self.batched:
                lines.append(f"  {(self.index == j).sum():9,}  {fit.model!r}")
            else:
                marker = "*" if j == self.index else " "
                suffix = "" if fit.converged else f" {fit.status}"
                lines.append(f"  {marker} {self.scores[j]:12.3f}  {fit.model!r}{suffix}")
        return "\n".join(lines)


@validate_keywords()
def select(
    models: Sequence[Candidate],
    data: DataLike,
    criterion: str = "bic",
    *,
    folds: int = DEFAULT_FOLDS,
    held_out: DataLike = None,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Selection:
    """Fit each of `models` to one dataset, and select the one with the lowest score.

    The keyword arguments from `init` on are those of `fit`.

    Args:
        models: a list in which each entry is a model, or a pair of a model and a dict of options
            that apply only to it.
        data: one dataset, as for `fit`.
        criterion: "bic" (Schwarz, 1978); "aic" (Akaike, 1974); "icl", the BIC of the data with
            their most probable labels (Biernacki, Celeux and Govaert, 2000); or "held-out", -2
            times the log-likelihood of units that were not fitted.
        folds: for "held-out", the number of folds into which the independent units are split.
        held_out: for "held-out", a dataset on which to score, instead of cross-validating.

    Returns:
        A `Selection` with (models,) scores. A fit that failed is never selected.
    """
    options = FitOptions.from_arguments(locals())
    selection = _score_models(models, data, criterion, folds, held_out, options, batched=False)[0]
    if all(fit.status == Status.INVALID_DATA for fit in selection.fits):
        raise ValueError(f"Invalid data: {selection.fits[0].message}")
    _warn_if_incomplete(selection)
    return selection


@validate_keywords()
def select_batch(
    models: Sequence[Candidate],
    data: DataLike,
    criterion: str = "bic",
    *,
    folds: int = DEFAULT_FOLDS,
    held_out: DataLike = None,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    fixed: FixedOption = None,
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Selection:
    """Select a model for each dataset of a batch. The other arguments are those of `select`.

    Args:
        models: as for `select`.
        data: a (datasets, rows, columns) array or a list of datasets, as for `fit_batch`.
        held_out: for "held-out", a batch on which to score, instead of cross-validating.

    Returns:
        A `Selection` with (datasets, models) scores and a (datasets,) index.
    """
    options = FitOptions.from_arguments(locals())
    selection = _score_models(models, data, criterion, folds, held_out, options, batched=True)
    _warn_if_incomplete(selection)
    return selection


def parse_candidate(candidate: Candidate, options: FitOptions) -> tuple[Model, FitOptions]:
    """Return the model, and `options` with the candidate's overrides."""
    if isinstance(candidate, tuple) and len(candidate) == 2:
        return candidate[0], options.override(candidate[1])
    return candidate, options


def parse_as_batch(
    model: Model, data: DataLike, batched: bool, metadata: ColumnMetadata | None = None
) -> Batch:
    """Parse even one dataset as a batch, so that invalid values set a status and do not raise."""
    return replace(parse_data(model, data, batched, metadata), batched=True)


@use_float64
def _score_models(
    models: Sequence[Candidate],
    data: DataLike,
    criterion: str,
    folds: int,
    held_out: DataLike,
    options: FitOptions,
    batched: bool,
) -> Selection:
    if criterion not in CRITERIA:
        raise ValueError(f"criterion={criterion!r} is unknown. Use one of {list(CRITERIA)}.")
    if criterion != "held-out" and (held_out is not None or folds != DEFAULT_FOLDS):
        raise ValueError(f"folds and held_out require criterion='held-out', not {criterion!r}.")
    require_integer("folds", folds, 2)
    candidates = [] if isinstance(models, Model) else [parse_candidate(x, options) for x in models]
    if not candidates:
        raise TypeError("models must be a list of one or more models.")
    batches = [parse_as_batch(model, data, batched) for model, _ in candidates]
    if criterion == "held-out" and held_out is None:
        remedy = "Pass held_out=data, or fewer folds."
        for (model, _), batch in zip(candidates, batches, strict=True):
            require_independent_units(model, replace(batch, batched=batched), folds, remedy)

    fits, columns = fit_candidates(candidates, batches), []
    for (model, model_options), batch, fit in zip(candidates, batches, fits, strict=True):
        if held_out is not None:
            score = _compute_deviance(fit, parse_as_batch(model, held_out, batched, fit.naming))
        elif criterion == "held-out":
            score = _cross_validate(fit, batch, folds, model_options)
        else:
            score = _compute_icl(fit, batch) if criterion == "icl" else getattr(fit, criterion)
        columns.append(np.where(has_usable_estimate(fit.status), score, np.nan))
    scores = np.column_stack(columns)
    is_finite = np.isfinite(scores)
    index = np.where(is_finite.any(1), np.where(is_finite, scores, np.inf).argmin(1), -1)
    return Selection(criterion, scores, index, tuple(fits))


def _warn_if_incomplete(selection: Selection) -> None:
    """Warn about datasets without a selected model, and selected fits that did not converge."""
    index = np.atleast_1d(selection.index)
    if len(unscored := np.flatnonzero(index < 0)):
        cause = np.atleast_1d(selection.fits[0].message)[unscored[0]]
        emit_warning(
            f"No model has a score for {len(unscored):,} datasets. Dataset {unscored[0]}: {cause}"
        )
    unconverged_count = sum(
        np.sum((index == j) & (fit.status == Status.MAX_STEPS))
        for j, fit in enumerate(selection.fits)
    )
    if unconverged_count:
        emit_warning(
            f"{unconverged_count:,} selected fits did not converge. {Status.MAX_STEPS.advice}"
        )


def _compute_deviance(fits: Fit, batch: Batch) -> np.ndarray:
    """Return -2 times the (datasets,) log-likelihoods of `batch` under `fits`."""
    fitted = FittedBatch.from_fit(fits, batch)
    log_likelihood, _, _ = compute_totals(fitted)
    is_usable = has_usable_estimate(fits.status) & ~has_issue(fitted.issues)
    return np.where(is_usable, -2 * log_likelihood, np.nan)


def _cross_validate(fits: Fit, batch: Batch, fold_count: int, options: FitOptions) -> np.ndarray:
    """Return the (datasets,) deviances of the held-out folds."""
    training, held_out = split_into_folds(fits.model, batch, fold_count, options.seed)
    # A warm start from `fits` would leak the held-out units into each training fit.
    fold_options = inherit_constraints(fits[training.base_indices], options)
    fold_fits = fit_datasets(fits.model, training, fold_options)
    return _compute_deviance(fold_fits, held_out).reshape(-1, fold_count).sum(1)


def _compute_icl(fits: Fit, batch: Batch) -> np.ndarray:
    if "labels" not in fits.model.accepts:
        return fits.bic
    fitted = FittedBatch.from_fit(fits, batch)

    def process_tile(indices: np.ndarray, tile: Data) -> Array:
        return _classification_kernel(fits.model, fits.layout, fitted.points[indices], tile)

    return fits.bic + 2 * (fits.log_likelihood - fitted.map_tiles(process_tile))


@Kernel
def _classification_kernel(model: Model, layout: Layout, points: Array, tile: Data) -> Array:
    """Return each dataset's joint log-likelihood with its most probable labels."""

    def compute_labeled_density(params: Params, block: Data) -> Array:
        labels = require_capability(model, SupportsPrediction).predict(params, block)
        return hooks.compute_log_density(model, params, replace(block, labels=labels.astype(float)))

    def evaluate_dataset(data: Data, point: Array) -> Array:
        log_density = map_rows(model, layout.unflatten(point), data, compute_labeled_density)
        return jnp.where(data.weights > 0, data.weights * log_density, 0).sum()

    return vmap_tile(evaluate_dataset, model, layout, tile, points)
