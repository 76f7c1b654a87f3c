"""The nonparametric and the parametric bootstrap."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxem.analysis.data_check import pair_with_fitted_data
from jaxem.analysis.fitted_batch import FittedBatch, mask_with_nan
from jaxem.analysis.label_matching import match_fits
from jaxem.analysis.refit import INHERITED_OPTION_REASONS, inherit_constraints
from jaxem.analysis.resampling import (
    require_independent_units,
    require_replicate_memory,
    resample_units,
    simulate_replicates,
)
from jaxem.core.accelerators import Accelerator
from jaxem.core.data import DataLike
from jaxem.core.domains import SimplexDomain
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.params import Params, ParamsLike
from jaxem.core.status import Status
from jaxem.core.stopping import StoppingRule
from jaxem.fitting.driver import fit_datasets
from jaxem.fitting.options import FitOptions, require_integer, validate_keywords
from jaxem.inputs.tree_utils import index_tree
from jaxem.results.batchable import BatchableResult
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit, concatenate
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.device_profile import DevicesOption
from jaxem.runtime.fused_programs import KernelOption

_MIN_START_PROBABILITY = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(BatchableResult):
    """The result of `bootstrap`. For a batch of fits, every array has a leading axis of datasets.

    Attributes:
        params: a ``model.Params`` with a leading axis of replicates. It is NaN for the replicates
            that did not converge.
        status: (replicates,) integers that compare equal to a `Status`.
    """

    params: Params
    status: np.ndarray

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.status.shape[:-1]

    @property
    def n_failed(self) -> np.integer | np.ndarray:
        """The number of replicates that did not converge, which every summary excludes."""
        return (self.status != Status.CONVERGED).sum(-1)

    @property
    def standard_errors(self) -> Params:
        """The standard deviations over the replicates, shaped like the fit's parameters."""
        return self._reduce_replicates(lambda x, axis: np.nanstd(x, axis, ddof=1))

    def interval(self, level: float = 0.95) -> tuple[Params, Params]:
        """Return percentile intervals (Efron and Tibshirani, 1993).

        Args:
            level: the confidence level.

        Returns:
            The lower and the upper bounds, each shaped like the fit's parameters.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
        probabilities = (1 - level) / 2, (1 + level) / 2
        bounds = self._reduce_replicates(
            lambda x, axis: np.nanquantile(x, probabilities, axis, method="weibull")
        )
        return index_tree(bounds, 0), index_tree(bounds, 1)

    def _reduce_replicates(self, function: Callable[[np.ndarray, int], np.ndarray]) -> Params:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # where every replicate failed
            return jax.tree.map(lambda x: function(x, len(self._batch_shape)), self.params)

    def __repr__(self) -> str:
        replicates = f"{self.status.shape[-1]:,} replicates"
        failures = f"of which {np.sum(self.n_failed):,} failed"
        if self.batched:
            return f"{replicates} of each of {len(self):,} fits, {failures}"
        lines = [f"{replicates}, {failures}"]
        for name, error in self.standard_errors.as_dict().items():
            lines += [f"  {name} ± {np.array2string(np.ravel(error), precision=4, threshold=12)}"]
        return "\n".join(lines)


@validate_keywords(**INHERITED_OPTION_REASONS)
@use_float64
def bootstrap(
    fit: Fit,
    data: DataLike,
    n: int = 999,
    *,
    parametric: bool = False,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Fit `n` replicates of `data`, and align them to `fit` by `match_components` (Efron, 1979).

    The other keyword arguments are those of `fit`. The prior and the fixed entries are those of the
    original fit.

    Args:
        fit: one fit or a batch.
        data: the data that were fitted.
        n: the number of replicates of each dataset.
        parametric: whether to simulate the replicates from the fit. By default they resample the
            model's independent units: rows, groups, sequences or counted individuals.
        init: the start of every replicate. By default it is the fit's estimate, unless `restarts`
            is set. With ``{}`` the starts are automatic.
        seed: the seed of the replicates and of the automatic starts.

    Returns:
        A `Bootstrap`, whose `params` have the leading axes (n,), or (datasets, n) for a batch.
    """
    options = FitOptions.from_arguments(locals())
    fits = fit_replicates(fit, pair_with_fitted_data(fit, data), n, parametric, options)
    if not fits.converged.all():
        counts = [
            f"{count:,} {Status(status)}"
            for status, count in enumerate(np.bincount(fits.status))
            if status != Status.CONVERGED and count
        ]
        emit_warning(
            f"Of {len(fits):,} replicates, these are excluded, which can make intervals too "
            f"narrow: {', '.join(counts)}. {fits.message[fits.converged.argmin()]}"
        )
    fields = mask_with_nan(fits.params, ~fits.converged), fits.status
    result = Bootstrap(*jax.tree.map(lambda x: x.reshape(-1, n, *x.shape[1:]), fields))
    return result if fit.batched else result[0]


def fit_replicates(
    fit: Fit, fitted: FittedBatch, replicate_count: int, parametric: bool, options: FitOptions
) -> Fit:
    """Return a batch with `replicate_count` consecutive fits for each dataset."""
    require_integer("n", replicate_count, 1)
    require_replicate_memory(fitted, replicate_count)
    if parametric:
        view = simulate_replicates(fitted, replicate_count, options.seed)
    else:
        require_independent_units(fit.model, fitted.batch, 2, "Use parametric=True.")
        view = resample_units(fit.model, fitted.batch, replicate_count, options.seed)
    originals = concatenate([replace(fit, history=None)])
    originals = originals[view.base_indices % len(originals)]
    if options.init is None and options.restarts is None:
        options = replace(options, init=_make_warm_start(originals))
    fits = fit_datasets(fit.model, view, inherit_constraints(originals, options))
    return match_fits(fits, fitted)


def _make_warm_start(fits: Fit) -> dict[str, np.ndarray]:
    """Return the estimates, moved away from the boundaries that EM could not leave."""
    start = {}
    for name, domain, free, _ in fits.layout.iterate_fields():
        if not free.any() or (domain.has_singular_boundary and free.all()):
            continue
        value = getattr(fits.params, name)
        start[name] = (
            _raise_probabilities(value, free) if isinstance(domain, SimplexDomain) else value
        )
    return start


def _raise_probabilities(value: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Raise the small positive `free` entries of a simplex, and restore their sum."""
    raised = np.where(free & (value > 0), np.maximum(value, _MIN_START_PROBABILITY), value)
    free_total = np.where(free, value, 0).sum(-1, keepdims=True)
    raised_total = np.where(free, raised, 0).sum(-1, keepdims=True)
    return np.where(free, raised * free_total / np.where(raised_total > 0, raised_total, 1), value)
