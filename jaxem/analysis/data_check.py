"""Checking that an analysis of a fit receives the data that were fitted."""

import numpy as np

from jaxem.analysis.evaluation import compute_totals
from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.core.data import DataLike
from jaxem.core.status import has_usable_estimate
from jaxem.fitting.reproduction import Reproduction, reproduce_fits
from jaxem.results.fit_result import Fit

_RELATIVE_TOLERANCE = 1e-6  # which admits the same values in float32


def pair_with_fitted_data(fit: Fit, data: DataLike) -> FittedBatch:
    """Return `FittedBatch.from_fit`, or raise ValueError unless `data` reproduce the fit.

    The log prior is left out, because the weak prior of a long dataset depends on its sample.
    """
    fitted = FittedBatch.from_fit(fit, data)
    expected = np.broadcast_to(fit.log_likelihood, len(fitted.batch))
    if not (is_different := np.isfinite(expected)).any():
        return fitted
    actual = reproduce_fits(fit.model, fit.layout, fitted.batch, fitted.points)
    is_different &= ~actual.is_invalid
    is_different &= ~actual.find_equal_totals(actual.log_likelihood, expected, _RELATIVE_TOLERANCE)
    # A failed fit may be too ill-conditioned to evaluate.
    is_different &= has_usable_estimate(fit.status) | (actual.rounding_error < 1e-8)
    if is_different.any():  # `evaluate` does not standardize, so its fits have other rounding
        unstandardized, _, _ = compute_totals(fitted)
        is_different &= ~actual.find_equal_totals(unstandardized, expected, _RELATIVE_TOLERANCE)
    if not is_different.any():
        return fitted
    index = int(is_different.argmax())
    raise ValueError(
        f"data is not what was fitted: {f'dataset {index}' if fit.batched else 'it'} has the "
        f"log-likelihood {actual.log_likelihood[index]:.8g}, and the fit has "
        f"{expected[index]:.8g}. {_explain_difference(fit, fitted, actual, index)} Pass the data "
        "of the fit, or use evaluate(fit.model, fit.params, data) to ask about other data."
    )


def _explain_difference(fit: Fit, fitted: FittedBatch, actual: Reproduction, index: int) -> str:
    counts = np.broadcast_to(fit.n_observations, len(fitted.batch))
    if not np.isclose(actual.n_observations[index], counts[index]):
        if np.allclose(np.sort(actual.n_observations), np.sort(counts)):
            return "The datasets seem to be reordered."
        cause = "weights or the rows differ"
        if "weights" not in fitted.batch.arrays:
            cause = "weights were left out, or the rows differ"
        return (
            f"It has {actual.n_observations[index]:,.10g} observations, not "
            f"{counts[index]:,.10g}, so the {cause}."
        )
    causes = {
        "the datasets are reordered": len(fitted.batch) > 1 and not fit.keys,
        "the columns are reordered": fitted.batch.column_count > 1,
        "the steps are reordered": fit.model.unit == "sequence",
        "the weights or another per-row array are left out": True,
    }
    likely_causes = ", ".join(cause for cause, is_possible in causes.items() if is_possible)
    return f"Perhaps {likely_causes}, or the values have changed."
