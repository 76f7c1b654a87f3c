"""The flat arrays in which fitted datasets travel from a task to a checkpoint or a `Fit`."""

from typing import NamedTuple

import numpy as np


class Outcome(NamedTuple):
    """Each dataset's best run, in the data's own units. Every array has an axis of datasets.

    Attributes:
        issues: an object array that holds a `ValidationIssue` or None.
        history: if requested, an object array of history tables. A table has one row for each of
            ``n_steps + 1`` points: the point, its objective, its log prior and its Q.
    """

    point: np.ndarray
    objective: np.ndarray
    log_prior: np.ndarray
    status: np.ndarray
    n_steps: np.ndarray
    n_evaluations: np.ndarray
    n_observations: np.ndarray
    n_starts: np.ndarray
    n_starts_at_maximum: np.ndarray
    issues: np.ndarray
    history: np.ndarray | None


def build_history_tables(
    n_steps: np.ndarray, dataset_indices: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Put each of `rows` at its step in its dataset's table. A later row replaces an earlier."""
    offsets = np.cumsum(n_steps + 1) - (n_steps + 1)
    combined = np.full(((n_steps + 1).sum(), rows.shape[1]), np.nan)
    combined[offsets[dataset_indices] + steps] = rows
    return split_history_tables(combined, n_steps)


def split_history_tables(combined: np.ndarray, n_steps: np.ndarray) -> np.ndarray:
    """Return the object array of tables whose concatenation is `combined`."""
    return np.fromiter(np.split(combined, np.cumsum(n_steps + 1)[:-1]), object, len(n_steps))


def pad_history_tables(
    tables: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the points, objectives, log priors and Q as (datasets, rows, ...), padded with NaN."""
    padded = np.full((len(tables), max(map(len, tables)), tables[0].shape[1]), np.nan)
    for target, table in zip(padded, tables, strict=True):
        target[: len(table)] = table
    return padded[..., :-3], padded[..., -3], padded[..., -2], padded[..., -1]
