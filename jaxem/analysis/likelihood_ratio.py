"""The bootstrap likelihood-ratio test."""

from dataclasses import dataclass
from os import PathLike

import numpy as np
from numpy.typing import DTypeLike

from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.analysis.resampling import require_replicate_memory, simulate_replicates
from jaxem.analysis.selection import Candidate, parse_as_batch, parse_candidate
from jaxem.core.accelerators import Accelerator
from jaxem.core.data import DataLike
from jaxem.core.fixed import FixedOption
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Prior
from jaxem.core.params import ParamsLike
from jaxem.core.status import Status, has_usable_estimate
from jaxem.core.stopping import StoppingRule
from jaxem.fitting.driver import fit_datasets
from jaxem.fitting.options import FitOptions, require_integer, validate_keywords
from jaxem.inputs.batch import Batch
from jaxem.inputs.parsing import is_batch
from jaxem.results.batchable import BatchableResult, ScalarOrArray
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.device_profile import DevicesOption
from jaxem.runtime.fused_programs import KernelOption


@dataclass(frozen=True, eq=False, repr=False)
class RatioTest(BatchableResult):
    """The result of `likelihood_ratio_test`. For a batch, every field has an axis of datasets.

    Attributes:
        statistic: twice the log-likelihood of `alternative` minus twice that of `null`, and at
            least 0. It is NaN if either fit failed.
        replicates: (n,) statistics of the datasets that were simulated from `null`.
        null: the fit of the null model to the data.
        alternative: the fit of the alternative model to the data.
    """

    statistic: ScalarOrArray
    replicates: np.ndarray
    null: Fit
    alternative: Fit

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.statistic)

    @property
    def n_failed(self) -> ScalarOrArray:
        """The number of replicates whose fits failed, which `p_value` excludes."""
        return np.isnan(self.replicates).sum(-1)

    @property
    def p_value(self) -> ScalarOrArray:
        """(1 + the replicates that reach `statistic`) / (1 + the replicates that did not fail)."""
        exceedance_count = (self.replicates >= np.expand_dims(self.statistic, -1)).sum(-1)
        fraction = (1 + exceedance_count) / (1 + self.replicates.shape[-1] - self.n_failed)
        return np.where(np.isnan(self.statistic), np.nan, fraction)[()]

    def __repr__(self) -> str:
        title = f"{self.null.model!r} against {self.alternative.model!r}"
        if self.batched:
            rejected_count = (self.p_value <= 0.05).sum()
            failed_count = np.isnan(self.p_value).sum()
            summary = f"{title}: p ≤ 0.05 for {rejected_count:,} of {len(self) - failed_count:,}"
            return f"{summary}, excluding {failed_count:,} that failed" if failed_count else summary
        count = len(self.replicates) - self.n_failed
        return f"{title}: {self.statistic:.4g}, so p = {self.p_value:.3g} by {count:,} replicates"


@validate_keywords()
@use_float64
def likelihood_ratio_test(
    null: Candidate,
    alternative: Candidate,
    data: DataLike,
    n: int = 199,
    *,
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
) -> RatioTest:
    """Test a model against a larger one by the parametric bootstrap (McLachlan, 1987).

    The χ² approximation does not hold for an additional component, or for a variance of 0. The
    keyword arguments are those of `fit`, and apply equally to the data and to the replicates.

    Args:
        null: a model, or a pair of a model and a dict of options that apply only to it.
        alternative: a model with more parameters, or such a pair.
        data: one dataset or a batch, as for `evaluate`.
        n: the number of datasets to simulate from the fit of `null`.
        seed: the seed of the replicates and of the automatic starts.

    Returns:
        A `RatioTest`, whose `replicates` are (n,), or (datasets, n) for a batch.
    """
    options = FitOptions.from_arguments(locals())
    require_integer("n", n, 1)
    candidates = [parse_candidate(candidate, options) for candidate in (null, alternative)]
    batched = is_batch(data)
    batch, _ = (parse_as_batch(model, data, batched) for model, _ in candidates)

    def compare_models(batch: Batch) -> tuple[np.ndarray, Fit, Fit]:
        null_fits, alternative_fits = (
            fit_datasets(model, batch, model_options) for model, model_options in candidates
        )
        statistic = np.maximum(2 * (alternative_fits.log_likelihood - null_fits.log_likelihood), 0)
        is_usable = has_usable_estimate([null_fits.status, alternative_fits.status]).all(0)
        return np.where(is_usable, statistic, np.nan), null_fits, alternative_fits

    statistic, null_fits, alternative_fits = compare_models(batch)
    null_count, alternative_count = null_fits.n_parameters[0], alternative_fits.n_parameters[0]
    if alternative_count <= null_count:
        raise ValueError(
            f"alternative must have more parameters than null, but it has {alternative_count} and "
            f"null has {null_count}. Swap them."
        )
    if not batched and null_fits.status[0] == Status.INVALID_DATA:
        raise ValueError(f"Invalid data: {null_fits.message[0]}")
    require_replicate_memory(fitted := FittedBatch.from_fit(null_fits, batch), n)
    simulated = simulate_replicates(fitted, n, seed)
    replicates, _, _ = compare_models(simulated)
    result = RatioTest(statistic, replicates.reshape(-1, n), null_fits, alternative_fits)
    failed_dataset_count, failed_replicate_count = np.isnan(statistic).sum(), result.n_failed.sum()
    if failed_dataset_count or failed_replicate_count > replicates.size / 20:
        emit_warning(
            f"The fits of {failed_dataset_count:,} datasets and {failed_replicate_count:,} "
            "replicates failed, and are excluded. Use prior='weak' or more restarts."
        )
    return result if batched else result[0]
