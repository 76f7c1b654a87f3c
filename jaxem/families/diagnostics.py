"""Checks of NumPy data for the rank deficiencies that make a Gaussian likelihood unbounded."""

import numpy as np

from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.validation_issue import ValidationIssue


def diagnose_columns(
    values: np.ndarray, correlated: bool, common_scale: bool
) -> ValidationIssue | None:
    """Report a column whose variance is 0, to the precision of `values`.

    Args:
        values: (rows, columns), with NaN for a missing value.
        correlated: whether the model has correlations, so that collinear columns are an issue.
        common_scale: whether all columns share one variance, so that some may be constant.
    """
    eps = _get_machine_epsilon(values)
    magnitude = np.nanmax(abs(values), axis=0).astype(float)
    scaled = values / np.where(magnitude > 0, magnitude, 1)
    deviation = np.nanstd(scaled, axis=0)
    is_constant = deviation <= 16 * eps

    if is_constant.all() if common_scale else is_constant.any():
        message = "column $column is constant, so its variance is 0. Drop the column"
        return ValidationIssue(message, column_indices=(int(is_constant.argmax()),))
    is_out_of_range = ~is_constant & ((magnitude > 1e150) | (magnitude * deviation < 1e-150))
    if is_out_of_range.any():
        message = "the variance of column $column is outside the float64 range. Rescale the column"
        return ValidationIssue(message, column_indices=(int(is_out_of_range.argmax()),))
    if not correlated:
        return None

    complete_rows = scaled[~np.isnan(scaled).any(1)]
    row_count, column_count = complete_rows.shape
    if row_count <= column_count:
        return ValidationIssue(
            f"{row_count} complete rows cannot span {column_count} columns. "
            "Use covariance='diag', or fewer columns"
        )
    if indices := _find_collinear_columns(complete_rows - complete_rows.mean(0), eps):
        message = (
            "column $column is collinear with column $other_columns. "
            "Drop one of them, or use a diagonal Gaussian"
        )
        return ValidationIssue(message, column_indices=indices)
    return None


def diagnose_covariates(
    x: np.ndarray, y: np.ndarray, intercept: bool, array_name: str = "covariates"
) -> ValidationIssue | None:
    """Report a design matrix that is rank deficient, or that fits the response exactly.

    Args:
        x: (rows, covariates), without a column for the intercept.
        y: (rows,) or (rows, 1) responses, none of them missing.
        intercept: whether the model adds an intercept.
        array_name: the array of `Data` that `x` comes from.
    """
    row_count, covariate_count = x.shape
    if row_count <= (coefficient_count := covariate_count + intercept):
        message = (
            f"{row_count} rows are too few for {coefficient_count} coefficients. "
            "Use fewer covariates"
        )
        return ValidationIssue(message, array_name)
    table = np.column_stack([x, y])
    magnitude = abs(table).max(0)
    table = table / np.where(magnitude > 0, magnitude, 1)
    indices = _find_collinear_columns(table - intercept * table.mean(0), _get_machine_epsilon(y))
    if not indices:
        return None
    if indices[0] == covariate_count:
        message = (
            "the covariates fit the response exactly, so the residual variance is 0. "
            "Check the covariates"
        )
        return ValidationIssue(message, array_name)
    if len(indices) == 1 and not intercept:
        message = "covariate $column is 0 in every row. Drop it"
    elif len(indices) == 1:
        message = "covariate $column is constant. Drop it, because the model adds the intercept"
    else:
        message = "covariate $column is collinear with $other_columns. Drop one of them"
    return ValidationIssue(message, array_name, column_indices=indices)


def require_one_response(model: Model, data: Data, example: str) -> tuple[()]:
    """Implement `check` for a regression: there must be one column, which may have any value.

    `example` is a valid `Data` expression for the error message.
    """
    if (column_count := data.values.shape[-1]) != 1:
        raise ValueError(
            f"{type(model).__name__} takes one response, but data has {column_count} columns. "
            f"Pass {example}."
        )
    return ()


def _get_machine_epsilon(values: np.ndarray) -> float:
    return float(np.finfo(np.result_type(values, np.float32)).eps)


def _find_collinear_columns(table: np.ndarray, eps: float) -> tuple[int, ...]:
    """Return the first column that is a linear combination of earlier ones, followed by those.

    The result is empty if `table` has full rank. The entries of `table` must be of order 1.
    """
    # A QR decomposition resolves residuals of order eps, which a covariance matrix would square.
    r = np.linalg.qr(table, mode="r") / np.sqrt(len(table))
    norms = np.linalg.norm(r, axis=0)
    for j in range(table.shape[1]):
        slopes = np.linalg.solve(r[:j, :j], r[:j, j])
        if abs(r[j, j]) <= 16 * eps * (1 + abs(slopes).sum()):
            contributes = abs(slopes) * norms[:j] > max(1e-3 * norms[j], 16 * eps)
            return j, *np.flatnonzero(contributes).tolist()
    return ()
