"""Replacing NumPy data by a few weighted rows that have the same sufficient statistics."""

import numpy as np

from jaxem.core.data import Data

_MAX_PATTERN_COUNT = 2**22
# With more columns, the covariance matrix can cost more than fitting a model that does not need it.
_MAX_MOMENT_COLUMNS = 256


def condense_to_distinct_rows(data: Data) -> Data | None:
    """Return each distinct row with its total weight, if all values are small counts or NaN."""
    values = data.values
    with np.errstate(invalid="ignore"):
        is_missing = values != values
        digits = values.astype(np.int64) + 1
    if not ((digits - 1 == values) | is_missing).all():
        return None
    digits[is_missing] = 0
    base, d = int(digits.max()) + 1, values.shape[1]
    if (values < 0).any() or base**d > _MAX_PATTERN_COUNT:
        return None
    # Each row is encoded as one integer with d digits.
    weight_by_code = np.bincount(digits @ base ** np.arange(d), data.weights)
    codes = np.flatnonzero(weight_by_code)
    distinct_digits = codes[:, None] // base ** np.arange(d) % base
    return Data(np.where(distinct_digits > 0, distinct_digits - 1, np.nan), weight_by_code[codes])


def condense_to_moments(data: Data) -> Data | None:
    """Return 2 d rows with the same weight, mean and covariance, or None if that is inaccurate."""
    total_weight, d = data.weights.sum(), data.values.shape[1]
    if d > _MAX_MOMENT_COLUMNS:
        return None
    with np.errstate(all="ignore"):
        mean = data.weights @ data.values / total_weight
        centered = data.values - mean
        centered *= np.sqrt(data.weights / total_weight)[:, None]
        covariance = centered.T @ centered
        deviation = np.sqrt(np.diag(covariance))
        correlation = covariance / np.outer(deviation, deviation)
    # Adding a large mean would round the offsets below.
    if not (np.isfinite(correlation).all() and (abs(mean) < 1e3 * deviation).all()):
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    if eigenvalues[0] < 1e-4:  # nearly collinear columns must be diagnosed on the original rows
        return None
    offsets = (eigenvectors * np.sqrt(d * eigenvalues)).T * deviation
    return Data(mean + np.vstack([offsets, -offsets]), np.full(2 * d, total_weight / (2 * d)))
