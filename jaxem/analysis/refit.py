"""Fitting part of a batch again."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

import numpy as np
from numpy.typing import DTypeLike

from jaxem.analysis.data_check import pair_with_fitted_data
from jaxem.analysis.fitted_batch import require_fit
from jaxem.core.accelerators import Accelerator
from jaxem.core.data import DataLike
from jaxem.core.fixed import get_fixed_masks
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Prior, is_grouped
from jaxem.core.params import ParamsLike
from jaxem.core.spec import resolve_model
from jaxem.core.status import has_usable_estimate
from jaxem.core.stopping import StoppingRule
from jaxem.fitting.driver import fit_datasets, warn_if_not_converged
from jaxem.fitting.options import FitOptions, validate_keywords
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.parameter_labels import match_labels
from jaxem.results.batchable import BatchIndex
from jaxem.results.fit_result import Fit
from jaxem.runtime.compilation import use_float64
from jaxem.runtime.device_profile import DevicesOption
from jaxem.runtime.fused_programs import KernelOption

#: For `validate_keywords`: why a function that repeats a fit lacks these options.
INHERITED_OPTION_REASONS = {
    "fixed": "it uses the fixed entries of the original fit",
    "prior": "it uses the prior of the original fit",
}


@validate_keywords(fixed=INHERITED_OPTION_REASONS["fixed"])
@use_float64
def refit(
    fits: Fit,
    data: DataLike,
    which: BatchIndex | None = None,
    *,
    init: ParamsLike | None = None,
    restarts: int | None = None,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    accelerator: Accelerator | str | None = "auto",
    stop: StoppingRule | str = "gap",
    prior: Prior = None,
    history: bool = False,
    dtype: DTypeLike = "float64",
    devices: DevicesOption = None,
    kernel: KernelOption = "auto",
    checkpoint: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit some datasets of a batch again, and keep each new fit unless it is worse.

    The keyword arguments are those of `fit_batch`, such as ``restarts=20`` or
    ``init=fits[which].params``. The fixed entries are those of `fits`.

    Args:
        fits: a batch of fits.
        data: the data of the whole batch.
        which: indices, a slice or a (datasets,) mask. By default, the fits that did not converge.
        prior: a new prior, such as "weak". A batch has one prior, so every fit is then replaced,
            and `which` cannot be given. By default it is the prior of `fits`.

    Returns:
        A copy of `fits`. A selected fit is replaced if it had failed, or if the new fit has not
        failed and lowers the objective by less than `tol`.
    """
    options = FitOptions.from_arguments(locals())
    require_fit(fits)
    indices = np.arange(len(fits))[~fits.converged if which is None else which].reshape(-1)
    if prior is not None and which is not None:
        raise TypeError("A batch has one prior, so a new prior applies to every fit. Omit which.")
    batch = pair_with_fitted_data(fits, data).batch
    if prior is not None:
        options = replace(inherit_constraints(fits, options), prior=prior)
        result = replace(fit_datasets(fits.model, batch, options), keys=fits.keys)
        warn_if_not_converged(result, options)
        return result
    if not len(indices):
        return fits
    old_fits = fits[indices]
    view = BatchView.select(batch, indices)
    new_fits = fit_datasets(fits.model, view, inherit_constraints(old_fits, options))
    tolerance = tol if stop == "gap" else DEFAULT_TOL  # only the gap measures `tol` in nats
    is_no_worse = new_fits.objective > old_fits.objective - tolerance
    is_no_worse &= has_usable_estimate(new_fits.status)
    is_replaced = ~has_usable_estimate(old_fits.status) | is_no_worse
    result = fits.updated(indices[is_replaced], new_fits[is_replaced])
    warn_if_not_converged(result, options)
    return result


def inherit_constraints(fits: Fit, options: FitOptions) -> FitOptions:
    """Return `options` with the fixed entries and the constants of `fits`, at their values.

    The result has no prior, because ``fits.model`` carries it.
    """
    masks = get_fixed_masks(fits.model, fits.layout)
    names = list(masks)
    if is_grouped(fits.model):
        names += [
            name for name, x in resolve_model(fits.model).fields.items() if x.constant is True
        ]
    inherited = {name: getattr(fits.params, name) for name in names}
    init = match_labels(fits.model, options.init or {}, fits.layout, fits.axis_labels, "init")
    fields = init if isinstance(init, Mapping) else init.as_dict()
    return replace(options, fixed=masks, prior=None, init={**inherited, **fields})
